"""The directions in which aliasing leaves a model's coefficients free, so that some questions have no answer.

A main effect that is wholly aliased makes none: the model is simply one without it. But where a factor is nested in
another, or a cell of an interaction is empty, the choice of what to leave out is arbitrary. So is any prediction or
test that moves along such a direction.
"""

from __future__ import annotations

import numpy as np

from .._design.part import Part
from .._design.terms import Terms
from .._optimize.cholesky import Cholesky
from .._optimize.problem import WIDEST_HESSIAN, Problem
from ..backends.arrays import Array

_ROUNDING = 1e-7  # of an aliased column's length. A smaller share of another column in it is noise
_ROUNDS = 3  # of least squares on what is left in the rows. Beside a column that lies far from zero, one is too rough


def null_directions(terms: Terms, problem: Problem, is_aliased: Array) -> Array | None:
    """A row for each term that has any, in the caller's order. Every training row is orthogonal to it.

    A term's directions are mixed at random, so that a row which is orthogonal to the mix is so to each of them.
    ``problem`` has no aliased terms, and ``is_aliased`` is a mask of the design's columns.
    """
    lost, data, kept = arbitrary_losses(terms, is_aliased), problem.data, problem.free.by_column.columns
    if not lost or not kept.size or data.width > WIDEST_HESSIAN:
        return None
    gram, directions, random = data.gram(), np.zeros((data.width, len(lost))), np.random.default_rng(0)
    lengths = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal() / data.totals.weight, 1.0))
    for direction, columns in zip(directions.T, lost, strict=True):
        direction[columns] = random.uniform(1, 2, columns.size) / lengths[columns]
    inverse_root = Cholesky(gram[np.ix_(kept, kept)]).inverse_root
    for _ in range(_ROUNDS):
        directions[kept] -= inverse_root @ (inverse_root.T @ data.add_up(_gram_times, directions)[kept])
    directions[np.abs(directions) * lengths[:, None] < _ROUNDING] = 0.0
    uncentred = directions[0] - data.centre @ directions
    directions[0] = uncentred * (np.abs(uncentred) > _ROUNDING)
    return np.ascontiguousarray(directions[terms.columns].T)


def arbitrary_losses(terms: Terms, is_aliased: Array) -> list[Array]:
    """The aliased columns of each term that has any, unless it is a main effect and they are all its columns."""
    by_term = ((term, terms.columns[places]) for term, places in terms.whole())
    lost = [at[is_aliased[at]] for term, at in by_term if len(term.variables) > 1 or not is_aliased[at].all()]
    return [columns for columns in lost if columns.size]


def _gram_times(part: Part, directions: Array) -> Array:
    weight, runs = part.rows.weights(), part.runs(directions.shape[1])
    return np.asarray(sum(rows.transposed_times(weight[run, None] * (rows @ directions)) for run, rows in runs))
