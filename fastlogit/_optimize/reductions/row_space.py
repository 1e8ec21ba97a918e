"""A ridge on more columns than rows, solved in as many dimensions as there are rows (Hastie and Tibshirani 2004).

The ridge's optimum is a combination of the rows. So any columns whose rows have the same inner products give the
same fit, and a Cholesky factor of those products has few.
"""

from __future__ import annotations

from dataclasses import replace
from operator import iadd
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack, solve_triangular

from ..._design.dataset import Dataset, Part
from ..._design.free import Free
from ...backends import threads
from ...backends.arrays import Array
from ...backends.rows import Design
from ..penalty import Ridge
from ..problem import Problem

_PIECE = 50_000_000  # products, which are worth a thread of their own
_MOST_PIECES = 8


class RowSpace(NamedTuple):
    reduced: Problem
    rows: Array  # (n, slopes), scaled so that the ridge is the same for every column
    scale: Array
    pivots: Array  # the rows that span the others
    lower: Array  # their reduced columns

    @classmethod
    def of(cls, problem: Problem) -> RowSpace | None:
        """None if the rows are all zero, or not finite."""
        free, depth = problem.free.by_column, problem.free.depth
        curvature = problem.penalty.curvature[problem.free.slopes][::depth]
        rows, scale = free.gather(next(problem.data.map(_cells)).T)[free.slopes].T, np.sqrt(curvature[0] / curvature)
        rows = rows if (scale == 1).all() else rows * scale
        pieces = np.array_split(rows, min(1 + rows.size * len(rows) // _PIECE, _MOST_PIECES), axis=1)
        products = threads.fold(lambda piece: piece @ piece.T, pieces, iadd, None)
        if not 0 < products.trace() < np.inf:
            return None
        lower, order, rank, _ = lapack.dpstrf(products, lower=True)
        lower = np.tril(lower[:, :rank])
        parts = problem.data.parts.derive(_with_columns, lower[np.argsort(order)])
        indices = np.r_[problem.free.indices[: problem.free.n_intercepts], depth : depth * (1 + rank)]
        data = Dataset.of(parts, problem.data.explain)
        reduced = replace(problem, data=data, free=Free(indices, 1 + rank, indices // depth, depth))
        return cls(reduced, rows, scale, order[:rank] - 1, lower[:rank])

    def under(self, problem: Problem) -> Problem:
        """With the whole problem's ridge, which may have another strength by now."""
        strength = problem.penalty.curvature[problem.free.slopes][0]
        return replace(self.reduced, penalty=Ridge(strength * (self.reduced.free.columns > 0)))

    def reduce(self, x: Array) -> Array:
        intercepts, slopes = self._split(x)
        products = (self.rows @ (slopes / self.scale[:, None]))[self.pivots]
        return np.r_[intercepts, solve_triangular(self.lower, products, lower=True, check_finite=False).ravel()]

    def expand(self, x: Array) -> Array:
        (intercepts, slopes), shares = self._split(x), np.zeros((len(self.rows), self.reduced.free.depth))
        shares[self.pivots] = solve_triangular(self.lower, slopes, lower=True, trans="T", check_finite=False)
        return np.r_[intercepts, (shares.T @ self.rows * self.scale).T.ravel()]

    def _split(self, x: Array) -> tuple[Array, Array]:
        """The slopes come with a column for each linear predictor."""
        free = self.reduced.free
        return x[: free.n_intercepts], x[free.slopes].reshape(-1, free.depth)


def _cells(part: Part) -> Array:
    return part.cells(part.rows.with_weight())


def _with_columns(part: Part, columns: Array) -> Part:
    rows = replace(part.rows, design=Design(np.empty((part.rows.design.n_rows, 0)))).take(part.rows.with_weight())
    return part.with_rows(replace(rows, design=Design(columns)))
