"""The directions in which aliasing leaves a model's coefficients free, so that some questions have no answer.

A prediction has none if its row moves along any such direction, as one does that breaks a collinearity.

For tests and effects, a main effect that is wholly aliased does not count: the model is simply one without it. But
where a factor is nested in another, or a cell of an interaction is empty, the choice of what to leave out is arbitrary.
"""

from __future__ import annotations

import math

import numpy as np

from .._design.dataset import Dataset, Part
from .._design.terms import Terms
from .._estimate.rank import narrowed
from .._model.record import Indeterminacy
from .._optimize.cholesky import Cholesky
from .._optimize.problem import Problem
from ..backends.arrays import Array

_ROUNDING = 1e-7  # of an aliased column's length. A smaller share of another column in it is noise
_ROUNDS = 3  # of least squares on what is left in the rows. Beside a column that lies far from zero, one is too rough
# A row may break a collinearity by this share of the spread of its least column. Another coding would then change its
# log-odds by about as little, and values that were stored with six or seven digits stay well within it.
_IMMATERIAL = 1e-3
_MOST_APART = 32  # aliased columns whose collinearities are each judged by their own columns. More share that in groups
_MOST_STRETCH = 1e3  # of one collinearity in a mix. With more, what rounding leaves of it could hide the others


def null_directions(terms: Terms, problem: Problem, is_aliased: Array) -> tuple[Array, Array]:
    """Directions that move no training row, in the design's order: a row for each arbitrary loss, and a mix of all.

    They are mixed at random, so that a row which is orthogonal to a mix is so to each direction in it.
    ``problem`` has no aliased terms, and ``is_aliased`` is a mask of the design's columns.
    """
    lost, data, lengths = arbitrary_losses(terms, is_aliased), problem.data, column_lengths(problem.data)
    shares = shares_apart(is_aliased, lengths)
    directions = np.column_stack([np.zeros((data.width, len(lost))), shares])
    for place, columns in enumerate(lost):
        directions[columns, place] = shares[columns].sum(axis=1)
    if (kept := problem.free.by_column.columns).size:
        compact = narrowed(problem)
        inverse_root = Cholesky(compact.free.by_column.gather_square(compact.data.gram())).inverse_root
        for _ in range(_ROUNDS):
            directions[kept] -= inverse_root @ (inverse_root.T @ data.add_up(_gram_times, directions)[kept])
    directions[np.abs(directions) * lengths[:, None] < _ROUNDING] = 0.0
    uncentred = directions[0] - data.centre @ directions
    directions[0] = uncentred * (np.abs(uncentred) > _ROUNDING)
    apart = directions[:, len(lost) :]
    return directions.T[: len(lost)], apart @ stretches(apart[1:] * lengths[1:, None])


def shares_apart(is_aliased: Array, lengths: Array) -> Array:
    """Random coefficients for the aliased columns, each of which has a column of the result if they are few."""
    aliased = np.flatnonzero(is_aliased)
    shares = np.zeros((is_aliased.size, min(aliased.size, _MOST_APART)))
    sizes = np.random.default_rng(0).uniform(1, 2, aliased.size) / lengths[aliased]
    shares[aliased, np.arange(aliased.size) % _MOST_APART] = sizes
    return shares


def stretches(standardised: Array) -> Array:
    """For null directions in columns, the multiples that make the least entries alike, so one tolerance suits all."""
    least = np.abs(standardised).min(axis=0, where=standardised != 0, initial=1.0)
    return np.asarray(np.random.default_rng(1).uniform(1, 2, least.size) / np.maximum(least, 1 / _MOST_STRETCH))


def arbitrary_losses(terms: Terms, is_aliased: Array) -> list[Array]:
    """The aliased columns of each term that has any, unless it is a main effect and they are all its columns."""
    by_term = ((term, terms.columns[places]) for term, places in (terms.whole() if terms.table else ()))
    lost = [at[is_aliased[at]] for term, at in by_term if len(term.variables) > 1 or not is_aliased[at].all()]
    return [columns for columns in lost if columns.size]


def indeterminacy(terms: Terms, data: Dataset, direction: Array) -> Indeterminacy:
    """``direction`` is a mix of the null directions, for the design's columns as they are, and so with any levels."""
    sizes = (np.abs(direction) * column_lengths(data))[1:]
    farthest = max(data.map(_largest_product, np.r_[direction[0] + data.centre @ direction, direction[1:]]))
    tolerance = max(_IMMATERIAL * sizes[sizes > 0].min(), 2 * farthest)
    ordered = np.r_[terms.to_caller(direction), direction[1 + terms.size :]]
    return Indeterminacy(ordered, 2.0 ** math.ceil(math.log2(tolerance)))  # rounded, as it may come from one row


def column_lengths(data: Dataset) -> Array:
    """Each centred column's root mean square, or 1 if that is zero."""
    squares = data.sums_and_squares[1] / data.totals.weight
    return np.sqrt(np.where(squares > 0, squares, 1.0))


def _gram_times(part: Part, directions: Array) -> Array:
    weight, runs = part.rows.weights(), part.runs(directions.shape[1])
    return np.asarray(sum(rows.transposed_times(weight[run, None] * (rows @ directions)) for run, rows in runs))


def _largest_product(part: Part, direction: Array) -> float:
    has_weight = part.rows.weights() > 0
    return max(float(np.abs(rows @ direction).max(where=has_weight[run], initial=0.0)) for run, rows in part.runs())
