"""`effects`: average marginal effects on the probability; and the average risk along a variable."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from .._design.terms import Terms
from .._errors import listing
from .._model.fitted import critical_value, wald_columns
from .._model.model import Model, require_model
from ..backends.arrays import Array
from .averages import Quantity, Risk, Slope, Totals, UnitSlope
from .population import Population

_POINTS = 61  # along a curve: enough to look smooth, and each costs a pass
_SAME = 1e-9  # as a share: two means of the same cells, added up in different orders


class _Effect(NamedTuple):
    variable: str
    level: Any
    value: Array  # (classes,)
    gradient: Array  # see `Totals`
    relies_on: Array  # a mask of the design's columns that the change moves; empty if all have estimates
    is_slope: bool


def effects(
    model: Model, X: Any, *, level: float = 0.95, sample_weight: Any = None, offset: Any = None, trials: Any = None
) -> dict[str, Any]:
    """Columns for ``pd.DataFrame``: variable, level, effect, stderr, z, p, lower, upper.

    Each effect is a change in the probability of the event, averaged over the rows of X: a slope for a numeric
    column, and a difference from the reference for a factor's level or a 0/1 column. It covers every term that
    the column enters. A multinomial model's table starts with a column ``class``, and has every class.
    """
    require_model(model)
    critical_value(level, None)
    population = Population.read(model, X, {"sample_weight": sample_weight, "offset": offset, "trials": trials})
    found, depth = list(_effects(population)), model.family.depth
    estimates = np.array([_estimate(model, effect) for effect in found]).reshape(len(found), 2, depth)
    value, stderr = estimates.transpose(1, 2, 0).reshape(2, -1)
    return {
        **({"class": [label for label in model.classes for _ in found]} if model.is_multinomial else {}),
        "variable": [effect.variable for effect in found] * depth,
        "level": [effect.level for effect in found] * depth,
        "effect": value,
        **wald_columns(value, stderr, level, model.degrees_of_freedom),
    }


def _effects(population: Population) -> Iterator[_Effect]:
    terms, depth = population.model.design_terms, population.model.family.depth
    levels, linear = _levels(terms), _linear_columns(terms)
    values = {name: levels.get(name, (0, 1) if name in population.indicators else ()) for name in _columns(terms)}
    quantities: list[Quantity] = [*map(UnitSlope, range(depth if any(not values[name] for name in linear) else 0))]
    firsts = {}
    for name, settings in values.items():
        firsts[name] = len(quantities)
        quantities += [Risk({name: one}) for one in settings] if settings or name in linear else [Slope(name)]
    if not quantities:
        return
    means = population.average(quantities)
    entangled = _entangled(population.model, means)
    for name, first in firsts.items():
        if name in entangled:
            means.values[first : first + max(1, len(values[name]))] = np.nan
        if values[name]:
            for place, value in enumerate(values[name][1:], first + 1):
                yield _difference(name, value if name in levels else None, means, place, first)
        elif name in linear:
            yield _linear_slope(name, population.model, means)
        else:
            yield _Effect(name, None, means.values[first], means.gradients[first], means.reliance[first] != 0, True)


def _columns(terms: Terms) -> list[str]:
    names = (name for variable in terms.variables for name in variable.columns)
    return list(terms.names if terms.table is None else dict.fromkeys(names))


def _levels(terms: Terms) -> dict[str, tuple[Any, ...]]:
    return {variable.columns[0]: variable.levels for variable in terms.variables if variable.levels}


def _linear_columns(terms: Terms) -> set[str]:
    """Those that enter only as themselves."""
    others = (variable for term in terms.table or () if term.column is None for variable in term.variables)
    return {*_columns(terms)} - {name for variable in others for name in variable.columns}


def _entangled(model: Model, means: Totals) -> set[str]:
    """The columns of interactions with an aliased term that is not simply empty, as when a reference's cell is.

    Which of their coefficients was left out is then arbitrary, and so is a prediction for the cell that has no rows.
    """
    if not model.aliased:
        return set()
    terms, is_lost = model.design_terms, model.aliased_columns & (means.occupancy > 0)
    lost = (term for term, at in terms.whole() if len(term.variables) > 1 and is_lost[terms.columns[at]].any())
    return {name for term in lost for variable in term.variables for name in variable.columns}


def _difference(name: str, level: Any, means: Totals, place: int, reference: int) -> _Effect:
    value, gradient = (one[place] - one[reference] for one in (means.values, means.gradients))
    is_moved = ~np.isclose(means.reliance[place], means.reliance[reference], _SAME, 0)
    return _Effect(name, level, value, gradient, is_moved, False)


def _linear_slope(name: str, model: Model, means: Totals) -> _Effect:
    """The first of the ``means`` are the `UnitSlope` of each linear predictor."""
    column, depth = model.design_terms.column_of[name], model.family.depth
    coef, by_eta = np.atleast_1d(model.scorer.theta[column]), means.values[:depth].T
    gradient = np.tensordot(coef, means.gradients[:depth], 1)
    if gradient.size:
        gradient[:, column] += by_eta
    return _Effect(name, None, by_eta @ coef, gradient, np.arange(means.reliance.shape[1]) == column, True)


def _estimate(model: Model, effect: _Effect) -> tuple[Array, Array]:
    """Its value and standard error. There is no value if it moves an aliased term, or is a separated one's slope."""
    unknown = np.full(effect.value.shape, np.nan)
    is_separated = bool(effect.relies_on.size and (effect.relies_on & model.separated_columns).any())
    if (effect.relies_on.size and (effect.relies_on & model.aliased_columns).any()) or (
        is_separated and effect.is_slope
    ):
        return unknown, unknown
    has_error = model.packed_covariance is not None and not is_separated and not np.isnan(effect.value).any()
    return effect.value, model.uncertainty.stderr(effect.gradient) if has_error else unknown


class RiskCurves(NamedTuple):
    """The arrays are (groups, points, classes). A binomial model has one class here, the event."""

    points: list[Any]  # the variable's values
    is_numeric: bool  # or else they are levels, or 0 and 1
    groups: list[Any]  # the values of ``by``, or just None
    risk: Array
    lower: Array  # NaN where there is no standard error
    upper: Array


def risk_curves(
    model: Model, X: Any, variable: str, by: str | None, level: float, roles: Mapping[str, Any], most_groups: int
) -> RiskCurves:
    """The mean probability if every row had each value of the variable, and each level or quartile of ``by``."""
    require_model(model)
    z, columns = critical_value(level, model.degrees_of_freedom), _columns(model.design_terms)
    for argument, name in (("variable", variable), ("by", by))[: 1 if by is None else 2]:
        if name not in columns:
            raise ValueError(f"{argument}={name!r} is not a predictor; the model's are {listing(map(repr, columns))}")
    if by == variable:
        raise ValueError(f"by must be another column than {variable!r}")
    population = Population.read(model, X, roles)
    categories = _categories(population, variable)
    points = categories or _evenly_across(population.quartiles(variable))
    groups = [None] if by is None else _categories(population, by) or np.unique(population.quartiles(by)[1:-1]).tolist()
    if len(groups) > most_groups:
        raise ValueError(f"by={by!r} has {len(groups):,} levels, but at most {most_groups} can be drawn")
    known = {fill.indicator: 0 for fill in model.design_terms.fills if fill.indicator and fill.column in (variable, by)}
    pairs = product(groups, points)
    means = population.average([Risk(known | {variable: at} | ({} if by is None else {by: one})) for one, at in pairs])
    if model.aliased:
        means.values[means.reliance[:, model.aliased_columns].any(axis=1)] = np.nan
        if np.isnan(means.values).all() or _entangled(model, means) & {variable, by}:
            raise ValueError(f"the risk along {variable!r} rests on aliased terms, which are {listing(model.aliased)}")
    arrays = (one.reshape(len(groups), len(points), -1) for one in (means.values, *_limits(model, means, z)))
    return RiskCurves(points, not categories, groups, *arrays)


def _evenly_across(quartiles: Array) -> list[float]:
    return list(np.linspace(quartiles[0], quartiles[-1], _POINTS).tolist())


def _categories(population: Population, name: str) -> list[Any]:
    return list(_levels(population.model.design_terms).get(name, (0, 1) if name in population.indicators else ()))


def _limits(model: Model, means: Totals, z: float) -> tuple[Array, Array]:
    """From Wald limits for the log-odds of the mean, so that they stay between 0 and 1."""
    from scipy.special import expit, logit

    risk, stderr = means.values, np.full(means.values.shape, np.nan)
    if model.packed_covariance is not None:
        stderr = model.uncertainty.stderr(means.gradients)
    if model.separated:
        stderr[means.reliance[:, model.separated_columns].any(axis=1)] = np.nan
    with np.errstate(all="ignore"):
        half_width = z * stderr / (risk * (1 - risk))
        return expit(logit(risk) - half_width), expit(logit(risk) + half_width)
