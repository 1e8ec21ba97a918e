"""Copies of a penalised problem that are smaller or quicker, and serve under any strength of its penalty."""

from __future__ import annotations

from dataclasses import replace
from operator import iadd
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack, solve_triangular

from ..._design.dataset import Dataset, Part
from ..._design.free import Free
from ...backends import threads
from ...backends.arrays import ALL, Array, Index
from ...backends.blocks import Sparse
from ...backends.rows import Design
from ..penalty import Penalty, Ridge
from ..plan import Plan, log
from ..problem import Problem
from ..stopping import Solution

_LEAST_GAIN = 4  # times as quick that its passes must become, for a dense block to be copied to a sparse one
_ENTRY_COST = 4  # dense cells, so a column is worth copying if under a quarter of it is filled
_LEAST_IDLE = 0.08  # share of the rows, with no weight, that is worth leaving out
#: Columns, past which their coefficients and gradient overflow a processor's own cache.
OUT_OF_CACHE = 30_000


class Subproblem(NamedTuple):
    problem: Problem
    entries: Index  # where each entry of its ``x`` is in the whole problem's. The others are zero.
    size: int  # of the whole problem's ``x``

    @classmethod
    def whole(cls, problem: Problem) -> Subproblem:
        return cls(problem, ALL, problem.free.size)

    def under(self, penalty: Penalty) -> Problem:
        """With the whole problem's ``penalty``."""
        if penalty is self.problem.penalty and self.entries is ALL:
            return self.problem
        return replace(self.problem, penalty=penalty if self.entries is ALL else penalty.restricted(self.entries))

    def expanded(self, solution: Solution) -> Solution:
        if self.entries is ALL:
            return solution
        x = np.zeros(self.size)
        x[self.entries] = solution.x
        return solution._replace(x=x, model=None)


def repacked(problem: Problem, route: Plan, weakest: float) -> Subproblem:
    """On a copy of the rows whose passes are quicker, if the plan has one and the rows bear it out.

    The last fit that it serves has this share of the problem's penalty.
    """
    data = problem.data
    if route.copy == "sparse" and (mostly_zero := _mostly_zero(data)) is not None:
        log.debug("a sparse copy, as %d dense columns are mostly zeros", mostly_zero[data.centrable].sum())
        return _sparsified(problem, mostly_zero)
    if route.copy != "trimmed":
        return Subproblem.whole(problem)
    log.debug("a copy without any idle rows and columns, as a path of fits repays it")
    if data.totals.n_rows < (1 - _LEAST_IDLE) * data.totals.costs.n_rows:
        problem = replace(problem, data=data.derive(_rows_with_weight))
    return _needed_columns(problem, weakest) if data.width > OUT_OF_CACHE else Subproblem.whole(problem)


def _needed_columns(problem: Problem, weakest: float) -> Subproblem:
    """Without the sparse columns whose gradient can never pass their l1 weight, such as empty ones.

    The busiest come first, to share cache lines. But indicators keep their order, by which a border finds factors.
    """
    data, free = problem.data, problem.free
    columns, places = np.unique(free.columns, return_index=True)
    first = int(np.searchsorted(columns, data.centrable.stop))
    sizes = data.add_up(_magnitudes)[columns[first:] - data.centrable.stop]
    l1 = np.broadcast_to(problem.penalty.l1, free.size)[places[first:]]
    kept = np.flatnonzero(sizes > l1 * (weakest / data.family.max_residual))
    sums, squares = data.sums_and_squares[:, data.centrable.stop :]
    if not np.array_equal(sums, squares):  # as they are for indicators
        kept = kept[np.argsort(-sizes[kept])]
    if not kept.size:
        return Subproblem.whole(problem)
    entries = free.entries_of(columns[np.r_[:first, first + kept]])
    return Subproblem(problem.restricted(entries).copied(), entries, free.size)


def _magnitudes(part: Part) -> Array:
    return np.concatenate([block.magnitudes(part.rows.weights()) for block in part.rows.design.blocks[1:]])


def _rows_with_weight(part: Part) -> Part:
    rows = part.rows.take(part.rows.with_weight())
    return part.with_rows(replace(rows, weight=None) if (rows.weights() == 1).all() else rows)


def _mostly_zero(data: Dataset) -> Array | None:
    """A mask of the design's columns that are better kept sparse, if that is enough of its dense block."""
    n_dense = data.centrable.stop - 1
    costs = np.minimum(_ENTRY_COST * np.count_nonzero(cells := data.probe(), axis=0) / len(cells), 1.0)
    if _LEAST_GAIN * costs.sum() > n_dense:
        return None
    return np.r_[False, (costs < 1) & (data.centre[data.centrable] == 0), np.ones(data.width - 1 - n_dense, bool)]


def _sparsified(problem: Problem, is_sparse: Array) -> Subproblem:
    is_free = np.isin(np.arange(problem.data.width), problem.free.columns)
    dense, sparse = np.flatnonzero(is_free & ~is_sparse), np.flatnonzero(is_free & is_sparse)
    entries = problem.free.entries_of(np.r_[dense, sparse])
    data = problem.data.derive(_as_sparse, dense, sparse)
    data = replace(data, centre=data.centre[np.r_[0, dense[dense > 0], sparse]])
    compact = replace(problem, data=data, free=problem.free.restricted(entries).compacted())
    return Subproblem(compact, entries, problem.free.size)


def _as_sparse(part: Part, dense: Array, sparse: Array) -> Part:
    from scipy.sparse import csr_array

    design, places = part.rows.design, np.full(part.rows.design.width, -1)
    places[sparse] = np.arange(sparse.size)
    rows, columns, values = map(np.concatenate, zip(*design.cells_where(_is_filled), strict=True))
    kept = places[columns] >= 0
    index = np.int32 if design.stored + design.width < 2**31 else np.int64
    cells = rows[kept].astype(index), places[columns[kept]].astype(index)
    matrix = csr_array((values[kept], cells), (design.n_rows, sparse.size))
    copy = Design(design.select(dense).dense, blocks=[Sparse(matrix, may_repeat=False)])
    return part.with_rows(replace(part.rows, design=copy))


def _is_filled(cells: Array) -> Array:
    return np.asarray(cells != 0)


# A ridge on more columns than rows, solved in as many dimensions as there are rows (Hastie and Tibshirani 2004).
#
# The ridge's optimum is a combination of the rows. So any columns whose rows have the same inner products give the
# same fit, and a Cholesky factor of those products has few.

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
        free, n_predictors = problem.free.by_column, problem.free.n_predictors
        curvature = problem.penalty.curvature[problem.free.slopes][::n_predictors]
        rows, scale = free.gather(next(problem.data.map(_cells)).T)[free.slopes].T, np.sqrt(curvature[0] / curvature)
        rows = rows if (scale == 1).all() else rows * scale
        pieces = np.array_split(rows, min(1 + rows.size * len(rows) // _PIECE, _MOST_PIECES), axis=1)
        products = threads.fold(lambda piece: piece @ piece.T, pieces, iadd, None)
        if not 0 < products.trace() < np.inf:
            return None
        lower, order, rank, _ = lapack.dpstrf(products, lower=True)
        lower = np.tril(lower[:, :rank])
        parts = problem.data.parts.derive(_with_columns, lower[np.argsort(order)])
        indices = np.r_[problem.free.indices[: problem.free.n_intercepts], n_predictors : n_predictors * (1 + rank)]
        data = Dataset.of(parts, problem.data.explain)
        reduced = replace(problem, data=data, free=Free(indices, 1 + rank, indices // n_predictors, n_predictors))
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
        (intercepts, slopes), shares = self._split(x), np.zeros((len(self.rows), self.reduced.free.n_predictors))
        shares[self.pivots] = solve_triangular(self.lower, slopes, lower=True, trans="T", check_finite=False)
        return np.r_[intercepts, (shares.T @ self.rows * self.scale).T.ravel()]

    def _split(self, x: Array) -> tuple[Array, Array]:
        """The slopes come with a column for each linear predictor."""
        free = self.reduced.free
        return x[: free.n_intercepts], x[free.slopes].reshape(-1, free.n_predictors)


def _cells(part: Part) -> Array:
    return part.cells(part.rows.with_weight())


def _with_columns(part: Part, columns: Array) -> Part:
    rows = replace(part.rows, design=Design(np.empty((part.rows.design.n_rows, 0)))).take(part.rows.with_weight())
    return part.with_rows(replace(rows, design=Design(columns)))
