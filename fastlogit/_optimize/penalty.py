"""Penalties. Each is a sum over the entries of ``x``: a quadratic part, plus ``l1 @ |x|``."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from scipy.linalg.blas import daxpy

from ..backends.arrays import Array, Index
from .cholesky import Cholesky

# Copies of a column leave many optima. This much more on the diagonal keeps rounding from steering among them.
_LEAST_DAMPING = 1e-12
# A round is damped after one in which so many coefficients would cross zero, and under this share stopped there.
_MANY_CROSSING, _FEW_STOPPED = 16, 0.05
_FIRST_DAMPING, _LAST_DAMPING, _DAMPING_STEP = 1e-4, 1e-6, 10  # shares of the diagonal, and their ratio between rounds
_DAMPED_ROUNDS = 100  # only undamped ones are sure to end
_ENTERS_AT = 1 + 1e-10  # times its l1 weight; a slope that passes it by less may do so by rounding
_ROUNDS, _ROUNDS_PER_ENTRY = 100, 10  # only a cycle, which rounding can cause, takes so many
# Zeros that a round may let in: at first so many, or this share of the support. It doubles if they all stay, and halves
# if not. Too many at once make the system singular, and must then leave one by one.
_FIRST_ENTRANTS, _ENTRANTS_PER_SUPPORT, _FEWEST_ENTRANTS = 32, 0.25, 4
_ROUND_COST, _CELL_COST, _CUBE_COST = 300_000, 10, 1 / 30  # Python's share, each cell of a factor, its size cubed
_TRIED_SHARES = (0, 0.1, 0.25, 0.5, 0.75, 1)  # of the coefficients that would change sign, to stop at zero


class Quadratic:
    """A Hessian, with what the active-set method asks of it."""

    def __init__(self, matrix: Array) -> None:
        self.matrix = matrix
        self.spent = 0.0  # on factors, in reads of a dense cell
        self._latest: tuple[tuple[bytes, float], Cholesky] | None = None

    def times(self, vectors: Array) -> Array:
        """Of a vector, or of each row of a matrix."""
        return np.asarray(vectors @ self.matrix)

    def solve(self, moving: Array, vector: Array, damping: float = 0.0) -> Array:
        """With the entries outside a mask held at zero, and this share added to the diagonal."""
        solved, chosen = np.zeros(vector.size), np.flatnonzero(moving)
        if chosen.size:
            solved[chosen] = self.factor(chosen, damping).solve(vector[chosen])
        return solved

    def factor(self, chosen: Array, damping: float = 0.0) -> Cholesky:
        """Of some rows and columns. The latest is kept, as a support that has settled asks for it at every step."""
        key = chosen.tobytes(), damping
        if self._latest is None or self._latest[0] != key:
            self.spent += _ROUND_COST + chosen.size**2 * (_CELL_COST + _CUBE_COST * chosen.size)
            self._latest = key, self._factor(chosen, damping)
        return self._latest[1]

    def _factor(self, chosen: Array, damping: float) -> Cholesky:
        return _damped(self.matrix.take(chosen, 0).take(chosen, 1), damping)


class RootedQuadratic(Quadratic):
    """The same for the Hessian ``matrix.T @ matrix``, which is never formed."""

    def times(self, vectors: Array) -> Array:
        return np.asarray(vectors @ self.matrix.T @ self.matrix)

    def _factor(self, chosen: Array, damping: float) -> Cholesky:
        columns = self.matrix[:, chosen]
        return _damped(columns.T @ columns, damping) if damping else Cholesky.of_root(columns)


def _damped(block: Array, damping: float) -> Cholesky:
    block.flat[:: len(block) + 1] *= 1 + max(damping, _LEAST_DAMPING)
    return Cholesky(block)


def minimise_with_l1(hessian: Quadratic, gradient: Array, x: Array, l1: Array) -> Array:
    """The change that minimises ``gradient @ change + change @ hessian @ change / 2 + l1 @ |x + change|``.

    With the signs fixed the model is smooth, and one linear solve minimises it. Each round lets in
    the zeros that want to move, solves, and stops at zero those that would change sign.
    """
    change, is_settled, damping = np.zeros(x.size), False, 0.0
    room = max(_FIRST_ENTRANTS, int(_ENTRANTS_PER_SUPPORT * np.count_nonzero(x)))
    for number in range(_ROUNDS + _ROUNDS_PER_ENTRY * x.size):
        at, slope = x + change, gradient + hessian.times(change)
        entering = _entrants(at, slope, l1, room)
        if is_settled and not entering.any():
            break
        signs = np.where(entering, -np.sign(slope), np.sign(at)) * (l1 > 0)
        slope += l1 * signs
        move, entered = _smooth_move(hessian, slope, signs, (signs != 0) | (l1 == 0), entering, damping)
        if is_settled and not entered:
            break
        if crossing := int(np.count_nonzero((at + move) * signs < 0)):
            move = _stopped_at_zero(hessian, slope, at, signs, move)
        is_settled, room = not (crossing or damping), max(room // 2, _FEWEST_ENTRANTS) if crossing else 2 * room
        stopped = int(np.count_nonzero((at + move == 0) & (at != 0)))
        damping = _next_damping(damping, crossing, stopped) if number < _DAMPED_ROUNDS else 0.0
        change = np.where(at + move == 0, -x, change + move)
    return change


def _entrants(at: Array, slope: Array, l1: Array, room: int) -> Array:
    """A mask of the zeros whose slopes most exceed their weights."""
    entering = (at == 0) & (l1 > 0) & (np.abs(slope) > l1 * _ENTERS_AT)
    if np.count_nonzero(entering) > room:
        excess = np.where(entering, np.abs(slope) / l1, 0.0)
        entering &= excess >= np.partition(excess, -room)[-room]
    return np.asarray(entering)


def _next_damping(damping: float, crossing: int, stopped: int) -> float:
    """A singular system sends many coefficients far past zero, and only one can stop there. Damping lets many."""
    if crossing > _MANY_CROSSING and stopped < _FEW_STOPPED * crossing:
        return min(max(damping * _DAMPING_STEP, _FIRST_DAMPING), 1.0)
    if crossing > _MANY_CROSSING:
        return damping
    return damping / _DAMPING_STEP if damping > _LAST_DAMPING else 0.0


def _smooth_move(
    hessian: Quadratic, slope: Array, signs: Array, moving: Array, entering: Array, damping: float
) -> tuple[Array, bool]:
    """The Newton move, and whether any entrant took part. Those that would set off the wrong way stay out."""
    for _ in range(np.count_nonzero(entering) + 1):  # each round but the last shuts one out
        move = -hessian.solve(moving, slope, damping)
        contrary = entering & moving & (move * signs <= 0)
        if not contrary.any():
            break
        moving = moving & ~contrary
    return move, bool((entering & moving).any())


def _stopped_at_zero(hessian: Quadratic, slope: Array, at: Array, signs: Array, move: Array) -> Array:
    """Stopping at the first zero is sure to descend. Going on, with each stopped at its own, often does better."""
    crossing = (at + move) * signs < 0
    zero_at = np.where(crossing, -at / np.where(crossing, move, 1.0), np.inf)
    lengths = np.unique(np.r_[np.quantile(zero_at[crossing], _TRIED_SHARES, method="lower"), 1.0])
    moves = np.where(zero_at <= lengths[:, None], -at, lengths[:, None] * move)
    return np.asarray(moves[np.argmin(moves @ slope + (hessian.times(moves) * moves).sum(1) / 2)])


class Penalty:
    """What solvers ask of a penalty. This class itself is no penalty at all.

    A subclass is a dataclass whose fields have a value for each entry of ``x``. The columns whose weights are zero
    must be independent, and must not separate the classes: see `_estimate/estimation.py`.
    """

    curvature: Any = 0.0  # the quadratic part's second derivative. The stopping rule relies on its being constant.
    l1: Any = 0.0
    is_smooth = True
    #: Whether there is a finite optimum whatever the data, so that rank and separation need no check.
    ensures_optimum = False

    def value(self, x: Array) -> float:
        return 0.0

    def add_gradient(self, gradient: Array, x: Array) -> Array:
        """The loss's gradient plus the quadratic part's. `add_hessian` does the same for the Hessian."""
        return gradient

    def add_hessian(self, hessian: Array) -> Array:
        return hessian

    def l1_change(self, x: Array, change: Array) -> float:
        """What a step adds to the part that is not smooth."""
        return 0.0

    def kkt_violation(self, gradient: Array, x: Array) -> Array:
        """The objective's least subgradient, given its smooth part's gradient. It is zero at the optimum."""
        return gradient

    def proximal_step(self, hessian: Quadratic, gradient: Array, x: Array) -> Array:
        """The change that minimises a quadratic model of all that is smooth, plus the part that is not.

        A smooth penalty is never asked for it.
        """
        raise NotImplementedError

    def duality_gap(self, gradient: Array, x: Array, value: float, penalised: Index) -> float:
        """The most that the objective's ``value`` can be above its minimum, if the other entries are at their best."""
        return math.inf

    def continued(self, factor: float) -> Self:
        """With the part that is not smooth so many times stronger."""
        return type(self)(**{**vars(self), "l1": self.l1 * factor})

    def restricted(self, kept: Index) -> Self:
        return type(self)(**{name: values[kept] for name, values in vars(self).items()})


NO_PENALTY = Penalty()


@dataclass(frozen=True)
class Ridge(Penalty):
    curvature: Array = field()
    ensures_optimum = True

    def value(self, x: Array) -> float:
        return float(self.curvature @ (x * x) / 2)

    def add_gradient(self, gradient: Array, x: Array) -> Array:
        return np.asarray(daxpy(gradient, self.curvature * x))

    def add_hessian(self, hessian: Array) -> Array:
        return np.asarray(hessian + np.diag(self.curvature))

    def duality_gap(self, gradient: Array, x: Array, value: float, penalised: Index) -> float:
        """A ridge is a floor under the curvature."""
        subgradient = self.kkt_violation(gradient, x)[penalised]
        return float(subgradient @ (subgradient / self.curvature[penalised])) / 2


@dataclass(frozen=True)
class Lasso(Penalty):
    l1: Array = field()
    is_smooth, ensures_optimum = False, True

    def value(self, x: Array) -> float:
        return float(self.l1 @ np.abs(x))

    def l1_change(self, x: Array, change: Array) -> float:
        """Without the cancellation that would drown a small step."""
        after = np.copysign(1.0, x + change)  # any sign will do for a zero
        return float(self.l1 @ (after * change + (after * x - np.abs(x))))

    def kkt_violation(self, gradient: Array, x: Array) -> Array:
        pull = np.copysign(self.l1, x)
        return np.where(x != 0, gradient + pull, gradient - np.minimum(np.maximum(gradient, -self.l1), self.l1))

    def proximal_step(self, hessian: Quadratic, gradient: Array, x: Array) -> Array:
        return minimise_with_l1(hessian, gradient, x, self.l1)

    def duality_gap(self, gradient: Array, x: Array, value: float, penalised: Index) -> float:
        """The dual point is the residuals, shrunk until no gradient exceeds its weight.

        The gap is convex in the share that is kept, and is ``value`` where none is. So the chord bounds it.
        """
        x, gradient, l1 = x[penalised], gradient[penalised], self.l1[penalised]
        kept = 1 / (np.abs(gradient) / l1).max(initial=1.0)
        return max(0.0, float(kept * (np.abs(x) @ (l1 + np.sign(x) * gradient)) + (1 - kept) * value))


@dataclass(frozen=True)
class ElasticNet(Ridge, Lasso):
    def value(self, x: Array) -> float:
        return Ridge.value(self, x) + Lasso.value(self, x)


def elastic_net(strength: float, l1_ratio: float, scales: Array, multipliers: Array | float = 1.0) -> Penalty:
    """The penalty that `fit` describes, on ``scales * x``. A multiplier applies once to each of its two parts."""
    if not strength:
        return NO_PENALTY
    weights = strength * scales * multipliers
    curvature, l1 = (1 - l1_ratio) * weights * scales, l1_ratio * weights
    return Ridge(curvature) if l1_ratio == 0 else Lasso(l1) if l1_ratio == 1 else ElasticNet(l1=l1, curvature=curvature)
