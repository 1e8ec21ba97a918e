"""`effects`: average marginal effects on the probability."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._model.estimands import Estimands
from .._model.fitted import Fitted
from .._model.model import Model
from .._model.tails import wald_columns
from .._options import require_number
from ..backends.arrays import Array
from .averages import Averages, Quantity, Risk, Slope, UnitSlope
from .population import Population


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
    population = Population.read(
        model, X, {"sample_weight": sample_weight, "survey_weight": survey_weight, "offset": offset, "trials": trials}
    )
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
    quantities: list[Quantity] = [*map(UnitSlope, range(model.family.depth if linear else 0))]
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
    column, depth = model.design_terms.column_of[name], model.family.depth
    coef, by_eta = np.atleast_1d(model.scorer.theta[column]), means.values[:depth].T
    gradient, is_moved = np.tensordot(coef, means.gradients[:depth], 1), np.arange(means.observed.size) == column
    if gradient.size:
        gradient[:, column] += by_eta
    return _Effect(name, None, by_eta @ coef, gradient, np.array([is_moved, means.observed]), is_moved, True)
