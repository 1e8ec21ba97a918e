"""A preconditioner for many columns: the Hessian's exact rows for a few, and its diagonal for the others.

Those few are the border. It always has the terms with no penalty, such as the intercept, which centres the others.
It may add the heaviest columns, those whose curvature most exceeds their penalty: common levels, common words, and
numbers in large units. The diagonal is that of the border's Schur complement.
"""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack
from scipy.linalg.blas import daxpy

from ...backends.arrays import Array
from ..cholesky import Cholesky, square_root
from ..objective import HessianDiagonal, Point
from ..problem import Problem, embedded

# Large factors in a preconditioner.
#
# No row has two levels of one factor, so a factor's own block of the Hessian is diagonal, and what a border leaves of
# it can be inverted exactly (Woodbury's identity). That covers the directions which move no row, and which only the
# ridge holds: raising all of a factor's levels while lowering the intercept, or those of a coarser factor that it is
# nested in.

_ALIKE = 1e-10  # share by which two sums of the same curvatures may differ
_FEWEST_LEVELS, _MOST_FACTORS = 32, 8  # others would cost Python more time than they save
_FACTOR_DAMPING = 1e-10  # keeps rounding from making a matrix indefinite under a very faint ridge
# With more columns than rows, most directions move no row, and only the ridge holds them. The diagonal overstates
# their curvature, and it pays to count the loss's part down to this share.
_LEAST_TRUST = 0.1


class FactorBlock(NamedTuple):
    """Adjacent entries of ``x``."""

    span: slice
    rows: Array  # the border's, over these entries
    lifted: Array  # the same, through the middle term of Woodbury's identity and the inverse diagonal

    @classmethod
    def of(cls, span: slice, rows: Array, inverse: Array) -> FactorBlock | None:
        """None if the columns prove to share rows after all."""
        scaled = rows * inverse
        lower, failed = lapack.dpotrf((1 + _FACTOR_DAMPING) * np.eye(len(rows)) - scaled @ rows.T, lower=True)
        if failed:
            return None
        half = lapack.dtrtri(lower, lower=True)[0]
        return cls(span, rows, half.T @ half @ scaled)

    def correct(self, solved: Array) -> None:
        """In place, a vector that has been divided by the diagonal."""
        solved[self.span] += (self.rows @ solved[self.span]) @ self.lifted


def factor_spans(diagonal: HessianDiagonal, ridge: Array) -> list[slice]:
    """The largest runs of indicator columns whose curvatures add up to that of all the rows.

    A matrix from a one-hot encoder does not say where its factors are, but these sums do.
    """
    total, sums, squares, _ = diagonal
    is_indicator = np.abs(squares - ridge - sums) <= _ALIKE * squares
    if np.count_nonzero(is_indicator) < _FEWEST_LEVELS:
        return []
    running = np.r_[0.0, np.cumsum(sums * is_indicator)] / total
    ends = np.minimum(np.searchsorted(running, running + 1 - _ALIKE), sums.size)
    others = np.r_[0, np.cumsum(~is_indicator)]
    starts = np.flatnonzero((np.abs(running[ends] - running - 1) <= _ALIKE) & (others[ends] == others))
    spans, place = [], 0
    for _ in starts:
        if (at := np.searchsorted(starts, place)) == starts.size:
            break
        spans.append(slice(int(starts[at]), place := int(ends[starts[at]])))
    large = [span for span in spans if span.stop - span.start >= _FEWEST_LEVELS]
    return sorted(large, key=lambda span: span.start - span.stop)[:_MOST_FACTORS]


# The penalty bounds a column's distance a thousand times too loosely once its curvature is this many times greater.
_VERY_HEAVY = 1e6
_MOST_VERY_HEAVY = 64  # columns; an accurate row of the Hessian for each costs about a pass
_LEAST_HEAVY = 4.0  # a column with no more curvature than so many times its penalty slows nothing
_LEAST_SPREAD = 1e-12  # of a column's curvature; a smaller remainder is rounding
# A lasso has no ridge to hold a column that the border determines, so that is given this share of its curvature.
_LEAST_SPREAD_IF_SHARP = 1e-3
# A column of which earlier ones leave a smaller share stays out of the border, whose factor would lose its digits.
_LEAST_NOVELTY = 1e-8
_DAMPING = 1e-11  # share of the diagonal that is added while those are sought, so that copies can be factorised


class Border(NamedTuple):
    """The Hessian's rows for some entries of ``x``, in a basis that makes their own block the identity."""

    entries: Array  # (k,)
    basis: Array  # (k, k)
    rows: Array  # (k, size of x)


class Bordered(NamedTuple):
    """Takes the columns to be uncorrelated but for what they share with the border."""

    border: Border
    inverse: Array  # of the diagonal, and zero in the border
    diagonal: Array  # the Hessian's own
    ones: Array  # the row that an intercept would have
    factors: tuple[FactorBlock, ...]
    held: Array | None = None  # orthonormal columns: the directions, in the border's basis, that may not be taken

    @classmethod
    def of(cls, problem: Problem, point: Point, border: Border) -> Bordered:
        assert point.diagonal is not None
        (corner, first_row, diagonal, _), penalty = point.diagonal, problem.penalty
        ones = first_row / math.sqrt(corner)
        spread = diagonal - (np.einsum("ij,ij->j", border.rows, border.rows) if border.entries.size else ones**2)
        least = _LEAST_SPREAD * diagonal
        if not penalty.is_smooth:
            # A column whose rows have been overshot has no curvature left. Where its gradient meets an l1 weight,
            # it has about that weight's square over the total weight at least, by Cauchy-Schwarz.
            least = np.maximum(least, penalty.l1**2 / problem.data.totals.weight)
            least = np.maximum(least, _LEAST_SPREAD_IF_SHARP * (diagonal - ones**2) * (penalty.curvature == 0))
        spread = np.maximum(spread, least)
        if penalty.is_smooth and penalty.ensures_optimum and point.x.size > problem.data.totals.n_rows:
            ridge, loss = penalty.curvature, np.maximum(spread - penalty.curvature, 0.0)
            spread = ridge + loss * np.clip(_LEAST_TRUST * ridge.sum() / loss.sum(), _LEAST_TRUST, 1.0)
        inverse = np.divide(1.0, spread, out=np.zeros(spread.size), where=spread > 0)
        inverse[border.entries] = 0.0
        factors, may_have_factors = [], border.entries.size and penalty.is_smooth
        for span in factor_spans(point.diagonal, penalty.curvature) if may_have_factors else ():
            plain = (inverse[span] > 0) / diagonal[span]
            if levels := FactorBlock.of(span, border.rows[:, span], plain):
                inverse[span] = plain
                factors.append(levels)
        return cls(border, inverse, diagonal, ones, tuple(factors))

    def within(self, moving: Array) -> Bordered:
        """For the entries that a mask marks. It ignores the others."""
        still = self.border.basis[~moving[self.border.entries]]
        return self._replace(inverse=self.inverse * moving, held=np.linalg.qr(still.T)[0] if still.size else None)

    def solve(self, vector: Array) -> Array:
        (entries, basis, rows), inverse = self.border, self.inverse
        if not entries.size:  # with no intercept, their means still tie the columns together (Sherman-Morrison)
            means = self.ones * inverse
            return np.asarray(vector * inverse - (means @ vector) / (1 + means @ self.ones) * means)
        shares = self._allowed(vector[entries] @ basis)
        solved = self._rest_solved(self._rest(vector, shares))
        solved[entries] = basis @ self._allowed(shares - rows @ solved)
        return solved

    def inverse_form(self, vector: Array) -> float:
        """``vector @ solve(vector)``, for half the work."""
        entries, basis, _ = self.border
        if not entries.size:
            return float(vector @ self.solve(vector))
        shares = self._allowed(vector[entries] @ basis)
        rest = self._rest(vector, shares)
        return float(shares @ shares + rest @ self._rest_solved(rest))

    def form(self, entries: Array, vectors: Array) -> Array:
        """``vector @ hessian @ vector``, roughly, for each row of a matrix that has only these entries."""
        rows = self.border.rows[:, entries]
        spread = np.maximum(self.diagonal[entries] - np.einsum("ij,ij->j", rows, rows), 0.0)
        return np.asarray(np.square(vectors) @ spread + np.square(vectors @ rows.T).sum(1))

    def _rest(self, vector: Array, shares: Array) -> Array:
        """What the border does not account for."""
        return np.asarray(daxpy(vector, (-shares).dot(self.border.rows)))

    def _rest_solved(self, rest: Array) -> Array:
        solved: Array = rest * self.inverse
        for levels in self.factors:
            levels.correct(solved)
        return solved

    def _allowed(self, shares: Array) -> Array:
        return shares if self.held is None else shares - self.held @ (shares @ self.held)


def least_border(problem: Problem, point: Point) -> Border:
    """Of the terms with no penalty. The intercept's row comes with every diagonal."""
    assert point.diagonal is not None
    if (entries := problem.unpenalised).size > problem.free.has_intercept:
        is_narrow = problem.data.centrable.stop <= _MOST_VERY_HEAVY
        return (_quick(problem, point.x, entries) if is_narrow else None) or _accurate(problem, point.x, entries)
    length, first_row = math.sqrt(point.diagonal.corner), point.diagonal.first_row
    return Border(entries, np.eye(entries.size) / length, first_row[None][: entries.size] / length)


def wide_border(problem: Problem, point: Point, size: int) -> Border:
    """With so many heavy columns, less any that are all but redundant."""
    needed = problem.unpenalised
    entries = np.r_[needed, _heaviest(problem, point, size, _LEAST_HEAVY, point.x != 0)]
    return (_quick(problem, point.x, entries) if entries.size > needed.size else None) or least_border(problem, point)


def careful_border(problem: Problem, point: Point) -> Border | None:
    """With the columns, such as timestamps, whose curvature dwarfs their penalty, however nearly collinear."""
    heavy = very_heavy(problem, point, _MOST_VERY_HEAVY)
    return _accurate(problem, point.x, np.r_[problem.unpenalised, heavy]) if heavy.size else None


def very_heavy(problem: Problem, point: Point, count: int) -> Array:
    """At most so many of those entries of ``x``, ascending."""
    is_moving = (point.x != 0) | (np.abs(point.gradient) > problem.penalty.l1)
    return np.sort(_heaviest(problem, point, count, _VERY_HEAVY, is_moving))


def _heaviest(problem: Problem, point: Point, count: int, least: float, candidates: Array) -> Array:
    """Penalised entries of ``x``, the heaviest first."""
    assert point.diagonal is not None
    if not problem.penalty.ensures_optimum or problem.unpenalised.size == point.x.size:
        return np.empty(0, int)
    weights = problem.penalty.curvature + problem.penalty.l1**2
    # A common level slows a fit even if, as under `standardize`, its penalty has grown with it.
    weights = np.minimum(weights, np.median(weights[problem.penalised]))
    heaviness = np.where(candidates & (weights > 0), point.diagonal.values / weights, 0.0)
    heavy = np.flatnonzero(heaviness > least)
    return np.asarray(heavy[np.argsort(-heaviness[heavy], kind="stable")[:count]])


def _quick(problem: Problem, x: Array, entries: Array) -> Border | None:
    """From one pass. None if the unpenalised entries, which come first and must stay, are too nearly collinear."""
    rows = problem.hessian_products(x).rows(entries)
    block = rows[:, entries]
    damped = Cholesky(block + np.diag(_DAMPING * block.diagonal()))
    kept = damped.root.diagonal() ** 2 > _LEAST_NOVELTY * block.diagonal()
    if not kept[: problem.unpenalised.size].all() or not kept.any():
        return None
    basis = Cholesky(block[np.ix_(kept, kept)]).inverse_root
    return Border(entries[kept], basis, basis.T @ (rows if kept.all() else rows[kept]))


def _accurate(problem: Problem, x: Array, entries: Array) -> Border:
    """From several passes, which keep the difference between columns that agree to many digits."""
    products = problem.hessian_products(x)
    along = partial(products.among, entries)
    basis = Cholesky.of_root(square_root(along(np.eye(entries.size)), along)).inverse_root
    return Border(entries, basis, np.ascontiguousarray(products.times(embedded(basis, entries, x.size)).T))
