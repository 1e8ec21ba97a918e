"""Finding the terms that earlier terms determine."""

from __future__ import annotations

import numpy as np

from .._data.prepare import NotFinite
from .._solvers import Problem
from .._solvers.factor import Cholesky
from ..backends.rows import Array

# A sum of squares carries errors of a few parts in 1e16. A residual not well clear of that is no residual.
_SUM_NOISE = 1e-13
# Likewise each value was rounded before we saw it, in proportion to its size and not to its spread.
_VALUE_NOISE = 1e-29
_BLOCK = 128


def storage_noise(problem: Problem) -> Array:
    """The sum of squares that rounding alone could give each free column."""
    noise = np.zeros(problem.data.width)
    noise[1 : 1 + problem.centre.size] = _VALUE_NOISE * problem.data.totals.weight * problem.centre**2
    return noise[problem.free]


def independent(problem: Problem, positions: Array) -> Array:
    """The entries of ``x`` to keep. ``positions`` lists the design's columns in the caller's order, which decides."""
    rank_of = np.argsort(positions)
    order = np.argsort(rank_of[problem.free])
    gram = problem.data.gram(problem.centre)[np.ix_(problem.free[order], problem.free[order])]
    kept = independent_columns(gram, storage_noise(problem)[order])
    return np.sort(order[kept])


def null_space(problem: Problem, kept: Array) -> Array | None:
    """For each entry of ``x`` that the kept ones determine, a direction that moves no margin.

    None if the kept columns are too nearly collinear for those directions to be precise.
    """
    gram = problem.data.gram(problem.centre)[np.ix_(problem.free, problem.free)]
    directions = np.eye(len(gram))[:, ~kept]
    if kept.any():
        factor = Cholesky(gram[np.ix_(kept, kept)])
        if factor.is_frail(1e-6 * gram.diagonal()[kept]):
            return None
        directions[kept] = -factor.inverse() @ gram[np.ix_(kept, ~kept)]
    return directions


def independent_columns(gram: Array, noise: Array) -> Array:
    """Gram-Schmidt from left to right, on coefficients. Returns a mask of the columns that add something."""
    if not np.isfinite(gram).all():
        raise NotFinite
    # In these units a combination of columns is lost in the noise if its square is under its coefficients'.
    scale = np.sqrt(_SUM_NOISE * gram.diagonal() + noise)
    scale[scale == 0] = 1.0
    gram = gram / scale / scale[:, None]
    kept, basis = np.zeros(len(gram), bool), np.zeros((0, len(gram)))
    for start in range(0, len(gram), _BLOCK):
        block = slice(start, min(start + _BLOCK, len(gram)))
        shares = gram[block] @ basis.T
        residuals = np.eye(block.stop - start, len(gram), start) - shares @ basis
        kept[block] = _orthonormalise(residuals, gram[block, block] - shares @ shares.T)
        basis = np.vstack([basis, residuals[kept[block]]])
    return kept


def _orthonormalise(residuals: Array, products: Array) -> Array:
    kept = np.zeros(len(products), bool)
    for column, residual in enumerate(residuals):
        kept[column] = products[column, column] > residual @ residual
        if kept[column]:
            length, later = np.sqrt(products[column, column]), slice(column + 1, None)
            residual /= length
            shares = products[later, column] / length
            residuals[later] -= np.outer(shares, residual)
            products[later, later] -= np.outer(shares, shares)
    return kept
