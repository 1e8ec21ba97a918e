"""`effects`, which are average marginal effects on the probability, and the average risk along one variable."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from .._errors import listing
from .._model.covariance import critical_values, wald_columns
from .._model.estimands import Estimands
from .._model.fitted import Fitted
from .._model.model import Model
from .._options import require_number
from ..backends.arrays import Array
from .averages import Averages, Population, Quantity, Risk, Slope, UnitSlope


class _Effect(NamedTuple):
    variable: str
    level: Any
    value: Array  # (events,)
    gradient: Array  # see `Averages`
    cells: Array  # the two mean rows of the design that it rests on: see `Averages`
    is_moved: Array  # a mask of the design's columns
    is_slope: bool


def effects(
    model: Model,
    X: Any,
    *,
    level: float = 0.95,
    sample_weight: Any = None,
    survey_weight: Any = None,
    offset: Any = None,
    trials: Any = None,
) -> dict[str, Any]:
    """Columns for ``pd.DataFrame``: variable, level, effect, stderr, z, p, lower, upper.

    Each effect is a change in the probability of the event, averaged over the rows of X: a slope for a numeric
    column, and a difference from the reference for a factor's level or a 0/1 column. It covers every term that
    the column enters. A multinomial model's table starts with a column ``class``, and has every class.
    """
    require_number("level", level, 0, 1, inclusive=False)
    roles = {"sample_weight": sample_weight, "survey_weight": survey_weight, "offset": offset, "trials": trials}
    population = Population.read(model, X, roles)
    fitted, found = population.model, list(_effects(population))
    value, columns = _with_errors(fitted, found, level)
    labels, n_events = fitted.family.event_labels(fitted.classes), len(fitted.family.events)
    return {
        **({"class": [label for label in labels for _ in found]} if labels else {}),
        "variable": [effect.variable for effect in found] * n_events,
        "level": [effect.level for effect in found] * n_events,
        "effect": value,
        **columns,
    }


def _with_errors(model: Fitted, found: list[_Effect], level: float) -> tuple[Array, dict[str, Array]]:
    """Event by event. A separated term has no slope."""
    if not found:
        return np.empty(0), wald_columns(np.empty(0), np.empty(0), level, None)
    values, gradients, cells, is_moved, is_slope = map(np.array, zip(*(effect[2:] for effect in found), strict=True))
    estimands = Estimands.of_means(values, gradients, cells.swapaxes(0, 1), is_moved, known := model.uncertainty)
    values[(is_slope & known.is_separated(estimands)) | ~np.isfinite(values).all(axis=1)] = np.nan
    values, stderr, tails = known.wald(estimands)
    columns = wald_columns(values, stderr, level, tails)
    return values.T.ravel(), {name: column.T.ravel() for name, column in columns.items()}


def _effects(population: Population) -> Iterator[_Effect]:
    model, linear = population.model, _linear_columns(population)
    settings = {name: population.categories(name) for name in population.columns if name not in linear}
    quantities: list[Quantity] = [*map(UnitSlope, range(model.family.n_predictors if linear else 0))]
    firsts = {}
    for name, values in settings.items():
        firsts[name] = len(quantities)
        quantities += [Risk({name: value}) for value in values] if values else [Slope(name)]
    if not quantities:
        return
    means = population.average(quantities)
    for name in population.columns:
        if name in linear:
            yield _linear_slope(name, model, means)
        elif values := settings[name]:
            for place, value in enumerate(values[1:], firsts[name] + 1):
                yield _difference(name, value if name in population.levels else None, means, place, firsts[name])
        else:
            at = firsts[name]
            cells = np.array([means.cells[at], means.observed])
            yield _Effect(name, None, means.values[at], means.gradients[at], cells, means.cells[at] != 0, True)


def _linear_columns(population: Population) -> set[str]:
    """Those with a slope that enter only as themselves."""
    terms = population.model.design_terms.table or ()
    others = {name for term in terms if term.column is None for one in term.variables for name in one.columns}
    return {*population.columns} - others - population.indicators


def _difference(name: str, level: Any, means: Averages, place: int, reference: int) -> _Effect:
    value, gradient = (one[place] - one[reference] for one in (means.values, means.gradients))
    cells = means.cells[[place, reference]]
    return _Effect(name, level, value, gradient, cells, cells[0] != cells[1], False)


def _linear_slope(name: str, model: Fitted, means: Averages) -> _Effect:
    """The first of the ``means`` are the `UnitSlope` of each linear predictor."""
    column, n_predictors = model.design_terms.column_of[name], model.family.n_predictors
    coef, by_eta = np.atleast_1d(model.scorer.theta[column]), means.values[:n_predictors].T
    gradient, is_moved = np.tensordot(coef, means.gradients[:n_predictors], 1), np.arange(means.observed.size) == column
    if gradient.size:
        gradient[:, column] += by_eta
    return _Effect(name, None, by_eta @ coef, gradient, np.array([is_moved, means.observed]), is_moved, True)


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
    fills, known = population.model.design_terms.fills, population.model.uncertainty
    present = {fill.indicator: 0 for fill in fills if fill.indicator and fill.column in (variable, by)}
    settings = ({variable: at} | ({} if by is None else {by: one}) for one, at in product(groups, points))
    means = population.average([Risk(present | setting) for setting in settings])
    is_set = (means.cells != means.observed) & (means.cells != 0)
    estimands = Estimands.of_means(means.values, means.gradients, means.cells[None], is_set, known)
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
