"""``per=``: coefficients for a step of some other size than 1, such as ten years of age."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Real

import numpy as np

from .._design.terms import Terms
from .._errors import flag, listing
from ..backends.arrays import Array


def step_sizes(terms: Terms, per: Mapping[str, float] | None) -> Array:
    """What multiplies each coefficient, intercept first. A variable's step also counts in its interactions."""
    steps = np.ones(1 + terms.size)
    if per is None:
        return steps
    if not isinstance(per, Mapping):
        raise ValueError(f"{flag('per')} must be a mapping from names to steps, such as {{'age': 10}}, not {per!r}")
    _require_valid(terms, per := {str(name): step for name, step in per.items()})
    for term, places in terms.whole():
        steps[places] = math.prod(float(per.get(variable.name, 1)) for variable in term.variables)
    return steps


def stepped(name: str, step: float) -> str:
    """A coefficient's name, for a person to read."""
    return name if step == 1 else f"{name} (per {step:,.10g})"


def _require_valid(terms: Terms, per: Mapping[str, float]) -> None:
    linear = {one.name: None for term, _ in terms.whole() for one in term.variables if not (one.levels or one.basis)}
    for name, step in per.items():
        curves = [one.name for one in terms.variables if one.formula and name in one.columns and not one.levels]
        if curves or name not in linear:
            reason = f"enters through {listing(curves)}, where a step has no single odds ratio; see plot.effect"
            known = f"is no numeric term; those are {listing(map(repr, linear)) or 'none'}"
            raise ValueError(f"{flag('per')} names {name!r}, which {reason if curves else known}")
        if isinstance(step, bool) or not isinstance(step, Real) or not 0 < abs(float(step)) < math.inf:
            raise ValueError(f"{flag('per')} must be a finite number other than 0 for {name!r}, not {step!r}")
