"""The separating direction that predictions use: the widest margin, by a length that no reference level affects.

The search in `separation.py` measures length column by column. That is quick, but a reference level or class has no
column, so it is favoured. Here the terms that other references would mix are measured together, by the variance that
they give the linear predictor. Each class is measured from the mean of the classes.
"""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from .._design.terms import Terms
from .._errors import ConvergenceError
from .._families.layout import Layout
from .._optimize.problem import Problem
from ..backends.arrays import Array
from .scales import INTERCEPT_STRETCH, Coordinates
from .separation import MOST_ROUNDS, Cone, Separation, short_rows, widest_margin
from .wide import narrowed
from .work import Work

# The rows are dense here, so 300 directions take a tenth of a second and 1,000 take ten seconds.
_MOST_DIRECTIONS, _MOST_MARGIN_WORK = 300, 5e9
_LEAST_SQUARE = 1e-8  # of the greatest. Far-out rows or light ones can give less, and rounding would then decide
_FETCHING, _SHORT = 0.9, 1 - 1e-7  # a direction so shrunk fetches every row that binds; a margin this short is not met


def evenhanded(problem: Problem, found: Separation, layout: Layout) -> Separation:
    """With that direction in place of the search's own, if there are references and it can be afforded."""
    if not layout.has_references or not 1 < found.directions.shape[1] <= _MOST_DIRECTIONS:
        return found
    squares, axes = np.linalg.eigh(_inner_products(problem, found.directions, layout.terms))
    if squares[0] > _LEAST_SQUARE * squares[-1]:
        with suppress(ConvergenceError):
            return _shortest(narrowed(problem), found, found.directions @ axes / np.sqrt(squares))
    return found


def _inner_products(problem: Problem, directions: Array, terms: Terms) -> Array:
    """By the columns' covariances within `_groups`, and a little for the mean of the linear predictor."""
    is_involved = directions.any(axis=1)
    involved = problem.restricted(np.flatnonzero(is_involved))
    groups, involved = _groups(terms)[np.union1d(0, involved.free.columns)], involved.copied()
    theta = involved.free.expand(directions[is_involved]).reshape(groups.size, problem.data.depth, -1)
    theta = problem.data.family.relative(theta, 1)
    metric = involved.data.gram() / involved.data.totals.weight
    of_means = np.outer(metric[0], metric[0])
    metric = (metric - of_means) * (groups[:, None] == groups) + of_means / INTERCEPT_STRETCH**2
    return np.tensordot(theta, np.tensordot(metric, theta, 1), ((0, 1), (0, 1)))


def _groups(terms: Terms) -> Array:
    """A number for each column of the design, which terms share if they have the same numeric variables."""
    numbers: dict[frozenset[str], int] = {frozenset(): 0}
    groups = np.zeros(1 + terms.size, int)
    for term, places in terms.whole():
        numeric = frozenset(variable.name for variable in term.variables if not variable.levels)
        groups[places] = numbers.setdefault(numeric, len(numbers))
    return terms.to_design(groups)


def _shortest(problem: Problem, found: Separation, axes: Array) -> Separation:
    """The shortest combination of the ``axes`` that gives every separated row a margin of 1."""
    coordinates, work, rows = Coordinates.of(problem, found.scale), Work(problem, _MOST_MARGIN_WORK), found.nearest
    cone, basis = Cone(coordinates.from_x(found.directions)), coordinates.from_x(axes)
    for _ in range(MOST_ROUNDS):
        seen = rows @ basis
        if work.is_spent or (shares := widest_margin(seen, np.linalg.norm(seen, axis=1), work)[0]) is None:
            break
        binding = short_rows(problem, coordinates, _FETCHING * (direction := basis @ shares), cone)
        if not len(short := binding[binding @ direction < _SHORT * (seen @ shares).min()]):
            return found._replace(direction=coordinates.to_x(direction))
        rows = np.vstack([rows, np.unique(short, axis=0)])
    return found
