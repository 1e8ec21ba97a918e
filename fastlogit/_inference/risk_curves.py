"""The average risk along one variable, for `plot.effect` to draw."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from .._errors import listing
from .._model.estimands import Estimands
from .._model.model import Model
from .._model.tails import critical_values
from ..backends.arrays import Array
from .averages import Risk
from .population import Population

_POINTS = 61  # along a curve: enough to look smooth, and each costs a pass


class RiskCurves(NamedTuple):
    """The arrays are (groups, points, events)."""

    points: list[Any]  # the variable's values
    is_numeric: bool  # or else they are levels, or 0 and 1
    groups: list[Any]  # the values of ``by``, or just None
    are_quartiles: bool
    risk: Array
    lower: Array  # NaN where there is no standard error
    upper: Array


def risk_curves(
    model: Model, X: Any, variable: str, by: str | None, level: float, roles: Mapping[str, Any], most_groups: int
) -> RiskCurves:
    """The mean probability if every row had each value of the variable, and each level or quartile of ``by``."""
    population = Population.read(model, X, roles)
    _require_predictors(population.columns, variable, by)
    categories, groups = population.categories(variable), [None] if by is None else population.categories(by)
    points = categories or _evenly_across(population.quartiles(variable))
    if are_quartiles := not groups:
        groups = np.unique(population.quartiles(str(by))[1:-1]).tolist()
    if len(groups) > most_groups:
        raise ValueError(f"by={by!r} has {len(groups):,} levels, but at most {most_groups} can be drawn")
    fitted = population.model
    present = {
        fill.indicator: 0 for fill in fitted.design_terms.fills if fill.indicator and fill.column in (variable, by)
    }
    pairs = product(groups, points)
    means = population.average(
        [Risk(present | {variable: at} | ({} if by is None else {by: one})) for one, at in pairs]
    )
    is_set = (means.cells != means.observed) & (means.cells != 0)
    estimands = Estimands.of_means(
        means.values, means.gradients, means.cells[None], is_set, known := fitted.uncertainty
    )
    risk, stderr, tails = known.wald(estimands)
    if model.aliased and np.isnan(risk).all():
        raise ValueError(f"the risk along {variable!r} rests on aliased terms, which are {listing(model.aliased)}")
    limits = _limits(risk, stderr * critical_values(level, tails))
    arrays = (one.reshape(len(groups), len(points), -1) for one in (risk, *limits))
    return RiskCurves(points, not categories, groups, are_quartiles, *arrays)


def _require_predictors(columns: list[str], variable: str, by: str | None) -> None:
    for argument, name in (("variable", variable), ("by", by))[: 1 if by is None else 2]:
        if name not in columns:
            raise ValueError(f"{argument}={name!r} is not a predictor; the model's are {listing(map(repr, columns))}")
    if by == variable:
        raise ValueError(f"by must be another column than {variable!r}")


def _evenly_across(quartiles: Array) -> list[float]:
    return list(np.linspace(quartiles[0], quartiles[-1], _POINTS).tolist())


def _limits(risk: Array, half_width: Array) -> tuple[Array, Array]:
    """From Wald limits for the log-odds of the mean, so that they stay between 0 and 1."""
    from scipy.special import expit, logit

    with np.errstate(all="ignore"):
        half_width = half_width / (risk * (1 - risk))
        return expit(logit(risk) - half_width), expit(logit(risk) + half_width)
