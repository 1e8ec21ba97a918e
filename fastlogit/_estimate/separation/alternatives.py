"""Three ways to find either a direction that some rows allow, or a combination of them that rules it out."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag

from ..._optimize.cholesky import Cholesky
from ...backends.arrays import Array
from ...backends.block_matrix import BlockMatrix
from ..room import CELL_COST, Budget

# Non-negative least squares (Lawson and Hanson 1974), with its answer checked.
#
# Where many columns lie exactly in the span of a few, as the rows of a factor do, SciPy's routine can stop far from the
# optimum without saying so. A little noise in the matrix breaks those ties. In SciPy 1.15 it can also fail where
# there are no ties, and then the slower bounded-variable method (Stark and Parker 1995) takes over.

LONGEST_CALL = 3e10  # about a second; callers give a greater `cost` to other methods
_STEPS = 30  # for each row and column; SciPy's default of 3 is too few for rows that are nearly tied
_NOISES = (0, 1e-15, 1e-14, 1e-13, 1e-12, 1e-11)  # tried in turn, from the columns' own rounding upwards
_STATIONARY = 1e-9  # of the terms that make up the residual: far above their rounding, and far below a fault
_SHORT_ROUNDS, _JOINING = 12, 24  # enough for a proof that links a few levels
_ROUND_COST = 4e6  # Python's share


def cost(n_rows: int, n_columns: int) -> float:
    """The most work that a fit usually takes. It is one call, which cannot be interrupted."""
    return CELL_COST * n_rows * n_columns * min(n_rows, n_columns)


def non_negative_fit(matrix: Array, target: Array, work: Budget | None = None) -> Array:
    """The combination of the columns that comes nearest the target. Both have unit length.

    Once any ``work`` is spent, the best so far is returned, though it may not be the nearest.
    """
    found = []
    for shares in _attempts(matrix, target):
        found.append(shares)
        best = min(found, key=lambda one: float(np.linalg.norm(matrix @ one - target)))
        if work is not None:
            work.spend(CELL_COST * matrix.size * int(np.count_nonzero(shares)))
        if _is_optimal(matrix, target, best) or (work is not None and work.is_spent):
            break
    return best


def short_fit(rows: Any, target: Array, work: Budget) -> Array | None:
    """What the nearest combination of some sparse rows leaves of the target, or None if that takes many rows.

    Rows join a few at a time, and each fit has only the columns that they touch.
    """
    chosen, left = np.empty(0, int), target
    for _ in range(_SHORT_ROUNDS):
        pulls = rows @ left
        joining = np.flatnonzero(pulls > _STATIONARY * np.linalg.norm(left))
        if not joining.size or np.linalg.norm(left) < _STATIONARY:
            return left
        chosen = np.union1d(chosen, joining[np.argsort(-pulls[joining])[:_JOINING]])
        cells = rows[chosen].toarray()
        is_touched = cells.any(axis=0)
        shares = non_negative_fit(cells[:, is_touched].T, target[is_touched])
        work.spend(_ROUND_COST + CELL_COST * (rows.nnz + cells.size) + cost(chosen.size, int(is_touched.sum())))
        chosen, left = chosen[shares > 0], target - shares @ cells
    return None


def _attempts(matrix: Array, target: Array) -> Iterator[Array]:
    from scipy.optimize import lsq_linear, nnls

    steps = _STEPS * sum(matrix.shape)
    for seed, noise in enumerate(_NOISES, -1):
        with suppress(RuntimeError):  # it ran out of steps
            noisy = matrix + np.random.default_rng(seed).normal(0, noise, matrix.shape) if noise else matrix
            yield nnls(noisy, target, maxiter=steps)[0]
    yield np.maximum(lsq_linear(matrix, target, (0, np.inf), "bvls", max_iter=steps).x, 0)


def _is_optimal(matrix: Array, target: Array, shares: Array) -> bool:
    pulls = (target - matrix @ shares) @ matrix
    return bool(np.where(shares > 0, np.abs(pulls), pulls).max() <= _STATIONARY * (1 + shares.sum()))


# Ties and the widest margin among many rows, by Mehrotra's (1992) interior-point method.
#
# An active-set method takes a step for each row that binds, so hundreds of directions make it slow. This one takes a
# few dozen Cholesky factors however many bind, and it gains from rows that are mostly zeros. The caller checks its
# answers.

_MOST_STEPS = 60  # it seldom needs over 30
_TO_BOUNDARY = 0.995  # the share of the way that a step goes; the usual choice
_GAP = 1e-10  # of the squared length, at which the direction is as good as an active set's
_CLEAR = 1e4  # once each row's slack or share is so many times the other, it is plain which goes to zero
_LEAST_GAP = 1e-18  # for each row; past it, rounding decides
_REFINEMENTS = 4  # of a tie, each of which gains several digits
_DAMPING = 1e-14  # of the diagonal, since the rows may span only some directions
_ROUNDING = 1e-14  # of a row's length; smaller cells are left out
_FLAT = 1e-10  # a combination of columns with less spread than this is not stretched further
_RELAPSE = 2  # times its least, at which the gap of a search for ties shows that rounding has taken over
_FULL_COLUMN = 0.1  # with a greater share of cells, a column is quicker in a dense block


class _Iterate(NamedTuple):
    direction: Array
    slack: Array  # each margin's excess over its floor
    shares: Array  # the rows' multipliers

    def moved(self, step: _Iterate, share: float = 1.0) -> _Iterate:
        """By the whole step, or by a share of the way to the nearest zero among the slacks and the shares."""
        steepest = max(-(step.slack / self.slack).min(), -(step.shares / self.shares).min())
        length = share / max(steepest, share)
        return _Iterate(*(value + length * change for value, change in zip(self, step, strict=True)))

    @property
    def gap(self) -> float:
        return float(self.slack @ self.shares)


class UnitRows:
    """Rows scaled to unit length. The columns that are mostly zeros go in a sparse block.

    The others are made orthogonal, since a Cholesky factor would lose the difference between near copies.
    """

    def __init__(self, rows: Array, work: Budget) -> None:
        from scipy.sparse import csr_array

        self._lengths, self._work = np.linalg.norm(rows, axis=1), work
        is_cell = np.abs(rows) > _ROUNDING * self._lengths[:, None]
        is_full = is_cell.mean(axis=0) > _FULL_COLUMN
        self._order, n_full = np.argsort(np.argsort(~is_full, kind="stable")), int(is_full.sum())
        down, across = np.nonzero(is_cell & ~is_full)
        cells = (rows[down, across] / self._lengths[down], (down, self._order[across] - n_full))
        full = rows[:, is_full] / self._lengths[:, None]
        self._whitening = np.linalg.inv(np.linalg.qr(np.vstack([full, _FLAT * np.eye(n_full)]), mode="r"))
        self._matrix = BlockMatrix([full @ self._whitening, csr_array(cells, (len(rows), is_full.size - n_full))])
        self._metric = block_diag(self._whitening.T @ self._whitening, np.eye(is_full.size - n_full))
        sparse_cost = min(CELL_COST * down.size**2 / len(rows), rows.size * is_full.size / 2)
        self._step_cost = sparse_cost + len(rows) * n_full**2 / 2 + is_full.size**2 * (is_full.size / 6 + 4 * CELL_COST)

    def ties(self) -> Array | None:
        """Shares that combine as many of the original rows as can be into zero. None if a direction separates all.

        With margins held to zero or more, each row ends with a positive margin or a positive share, and not both.
        """
        for at in self._path(np.zeros(self._lengths.size), curvature=0.0):
            if (self._matrix @ at.direction).min() > _ROUNDING * np.linalg.norm(at.direction):
                return None
            is_clear = (np.maximum(at.shares / at.slack, at.slack / at.shares) > _CLEAR).all()
            if is_clear or at.gap < _LEAST_GAP * at.slack.size:
                break
        return self._cancelling(at.shares * (at.shares > at.slack)) / self._lengths

    def widest_margin(self) -> Array:
        """The shortest direction that gives the original rows margins of 1, if there is any."""
        for at in self._path(1 / self._lengths, curvature=1.0):
            if at.gap < _GAP * (at.direction @ self._metric @ at.direction):
                break
        full, sparse = np.split(at.direction, [len(self._whitening)])
        return np.asarray(np.r_[self._whitening @ full, sparse][self._order])

    def _cancelling(self, shares: Array) -> Array:
        """The nearest shares, each relative to its size, whose combination is zero."""
        factor = self._factor(weights := shares**2, 0.0)
        for _ in range(_REFINEMENTS):
            shares = shares - weights * (self._matrix @ factor.solve(self._matrix.transposed_times(shares)))
        return np.asarray(np.maximum(shares, 0))

    def _path(self, floor: Array, curvature: float) -> Iterator[_Iterate]:
        """Towards the least ``curvature`` times the squared length, with no margin under its ``floor``."""
        start = np.full(floor.size, max(1.0, floor.max()))
        at = _Iterate(np.zeros(self._order.size), start, start)
        least_gap = math.inf
        for _ in range(_MOST_STEPS):
            yield (at := self._stepped(at, floor, curvature))
            if not curvature and at.gap > _RELAPSE * (least_gap := min(least_gap, at.gap)):
                return

    def _stepped(self, at: _Iterate, floor: Array, curvature: float) -> _Iterate:
        """A Newton step towards a gap of zero shows how far to aim, and a second with the same factor goes there."""
        matrix, weights = self._matrix, at.shares / at.slack
        factor, shortfall = self._factor(weights, curvature), floor + at.slack - matrix @ at.direction

        def towards(products: Array | float) -> _Iterate:
            pulls = products / at.slack + weights * shortfall
            change = factor.solve(matrix.transposed_times(pulls) - curvature * (self._metric @ at.direction))
            moves = matrix @ change
            return _Iterate(change, moves - shortfall, pulls - weights * moves - at.shares)

        trial = towards(0.0)
        aim = (at.moved(trial).gap / at.gap) ** 3 * at.gap / floor.size
        return at.moved(towards(aim - trial.slack * trial.shares), _TO_BOUNDARY)

    def _factor(self, weights: Array, curvature: float) -> Cholesky:
        self._work.spend(self._step_cost)
        system = self._matrix.gram(weights)
        if curvature:
            system += self._metric
        diagonal = system.diagonal() * (1 + _DAMPING)
        np.fill_diagonal(system, np.where(diagonal > 0, diagonal, 1.0))
        return Cholesky(system)


# Farkas' alternative for many targets at once, by Douglas-Rachford splitting (Lions and Mercier 1979).
#
# Either a target is a non-negative combination of some rows, or a direction that puts none of them on the wrong side
# has a negative product with it. All targets share one factorisation, so a step is two matrix products. Each verdict
# comes with its combination or its direction. So slow convergence can leave a target open, but cannot mislead.

_STEPS_PER_LOOK = 10  # a look for verdicts costs as much as two steps
_UNINFORMED = 1e-10  # of the greatest singular value; the rows say nothing of a direction with less
# Of the greatest sum of squares. Smaller pivots leave a Cholesky factor under six digits, and may be mere rounding.
_PRECISE = 1e-10


class Screen:
    def __init__(self, rows: Array, inside: Array, work: Budget) -> None:
        """``inside`` is a direction that gives every row a positive margin."""
        self.rows, self._inside, self._work = rows / (rows @ inside)[:, None], inside, work
        self._whitening = even_spread(self.rows, _UNINFORMED * np.linalg.norm(self.rows), work)[0]
        self._even = self.rows @ self._whitening
        work.spend(rows.size * inside.size)

    def verdicts(self, targets: Array, tolerance: float, most_steps: int) -> tuple[Array, Array]:
        """A mask of the unit targets that are combinations, and directions that go against most of the others."""
        even, places = self._even, np.arange(len(targets))
        aims, state = targets @ self._whitening, np.zeros((len(targets), len(even)))
        is_combination, found = np.zeros(len(targets), bool), [np.empty((0, self._inside.size))]
        for step in range(most_steps + 1):
            self._work.spend(2 * even.size * (len(state) + CELL_COST / 2) + CELL_COST * state.size)
            shares = np.maximum(state, 0)
            candidates = np.abs(state) @ even - aims
            margins = candidates @ even.T
            state = shares - margins
            if step % _STEPS_PER_LOOK:
                continue
            is_combination[places] = np.linalg.norm(shares @ self.rows - targets[places], axis=1) < tolerance
            candidates = candidates @ self._whitening.T + np.outer(np.maximum(-margins.min(axis=1), 0), self._inside)
            is_against = targets[places] @ candidates.T < -tolerance * np.linalg.norm(candidates, axis=1)
            found.append(candidates[is_against.any(axis=0)])
            is_open = ~(is_combination[places] | is_against.any(axis=1))
            if not is_open.any() or self._work.is_spent:
                break
            places, aims, state = places[is_open], aims[is_open], state[is_open]
        return is_combination, np.vstack(found)


def even_spread(rows: Array, least_spread: float, work: Budget) -> tuple[Array, Array]:
    """Columns along which the rows are orthonormal, and the inverse matrix. Those with less spread keep unit length."""
    factor = Cholesky(gram := rows.T @ rows)
    work.spend(gram.size * sum(rows.shape) / 2)
    if not factor.is_ill_conditioned(np.full(len(gram), _PRECISE * gram.diagonal().max() + least_spread**2)):
        return factor.inverse_root, factor.root
    work.spend(gram.size * (3 * len(rows) + CELL_COST / 2 * len(gram)))
    _, sizes, turned = np.linalg.svd(np.linalg.qr(rows, mode="r"))
    stretch = np.ones(len(turned))
    stretch[: sizes.size] = np.where(sizes > least_spread, sizes, 1.0)
    return turned.T / stretch, turned * stretch[:, None]
