"""The lasso on a quadratic model, solved exactly by an active-set method."""

from __future__ import annotations

import numpy as np

from ..backends.rows import Array
from .cholesky import Cholesky

# Copies of a column leave many optima. This much more on the diagonal keeps rounding from steering among them.
_DAMPING = 1e-12


class Quadratic:
    """A Hessian, with what the active-set method asks of it."""

    def __init__(self, matrix: Array) -> None:
        self.matrix = matrix

    def times(self, vectors: Array) -> Array:
        """Of a vector, or of each row of a matrix."""
        return np.asarray(vectors @ self.matrix)

    def factor(self, chosen: Array) -> Cholesky:
        block = self.matrix.take(chosen, 0).take(chosen, 1)
        block.flat[:: chosen.size + 1] *= 1 + _DAMPING
        return Cholesky(block)


class RootedQuadratic(Quadratic):
    """The same for the Hessian ``matrix.T @ matrix``, which is never formed."""

    def times(self, vectors: Array) -> Array:
        return np.asarray(vectors @ self.matrix.T @ self.matrix)

    def factor(self, chosen: Array) -> Cholesky:
        return Cholesky.of_root(self.matrix[:, chosen])


def proximal_step(hessian: Quadratic, gradient: Array, x: Array, lasso: Array) -> Array:
    """The change that minimises ``gradient @ change + change @ hessian @ change / 2 + lasso @ |x + change|``.

    With the signs fixed the model is smooth, and one linear solve minimises it. Each round lets in
    the zeros that want to move, solves, and stops at zero those that would change sign.
    """
    change, is_settled = np.zeros(x.size), False
    for _ in range(100 + 10 * x.size):
        at, slope = x + change, gradient + hessian.times(change)
        entering = (at == 0) & (lasso > 0) & (np.abs(slope) > lasso * (1 + 1e-10))
        if is_settled and not entering.any():
            break
        signs = np.where(entering, -np.sign(slope), np.sign(at)) * (lasso > 0)
        slope += lasso * signs
        move, entered = _smooth_move(hessian, slope, signs, (signs != 0) | (lasso == 0), entering)
        if is_settled and not entered:
            break
        is_settled = not ((at + move) * signs < 0).any()
        if not is_settled:
            move = _stopped_at_zero(hessian, slope, at, signs, move)
        change = np.where(at + move == 0, -x, change + move)
    return change


def _smooth_move(hessian: Quadratic, slope: Array, signs: Array, moving: Array, entering: Array) -> tuple[Array, bool]:
    """The Newton move, and whether any entrant took part. Those that would set off the wrong way stay out."""
    while True:
        move, chosen = np.zeros(slope.size), np.flatnonzero(moving)
        if chosen.size:
            move[chosen] = -hessian.factor(chosen).solve(slope[chosen])
        contrary = entering & moving & (move * signs <= 0)
        if not contrary.any():
            return move, bool((entering & moving).any())
        moving = moving & ~contrary


def _stopped_at_zero(hessian: Quadratic, slope: Array, at: Array, signs: Array, move: Array) -> Array:
    """Stopping at the first zero is sure to descend. Going on, with each stopped at its own, often does better."""
    crossing = (at + move) * signs < 0
    zero_at = np.where(crossing, -at / np.where(crossing, move, 1.0), np.inf)
    lengths = np.unique(np.r_[np.quantile(zero_at[crossing], [0, 0.1, 0.25, 0.5, 0.75, 1], method="lower"), 1.0])
    moves = np.where(zero_at <= lengths[:, None], -at, lengths[:, None] * move)
    return np.asarray(moves[np.argmin(moves @ slope + (hessian.times(moves) * moves).sum(1) / 2)])


def lasso_change(lasso: Array, x: Array, change: Array) -> float:
    """``lasso @ (|x + change| - |x|)``, without the cancellation that would drown a small step."""
    keeps_sign = np.sign(x) == np.sign(x + change)
    return float(lasso @ np.where(keeps_sign, np.sign(x) * change, np.abs(x + change) - np.abs(x)))


def least_subgradient(gradient: Array, x: Array, lasso: Array | None) -> Array:
    """The objective's steepest slope, which is zero at the optimum."""
    if lasso is None:
        return gradient
    return gradient + np.where(x != 0, lasso * np.sign(x), -np.clip(gradient, -lasso, lasso))
