"""The NumPy backend, which is also the specification of the others."""

from __future__ import annotations

from functools import reduce

import numpy as np

from .arrays import ALL, CELLS_IN_CACHE, Array
from .block_matrix import BlockMatrix
from .protocol import GRADIENT, HESSIAN, Backend, Order, Sums, runs_for, second_order, softmax_sums
from .rows import Rows
from .softmax import LARGEST_MARGIN

# Cutting a sparse matrix into runs copies it. One with so few cells is better kept whole, as is a small dense block.
_MOST_KEPT, _MOST_KEPT_DENSE = 32 * CELLS_IN_CACHE, 4 * CELLS_IN_CACHE
_CELLS_PER_ROW = 4  # its one, and the temporary arrays of its loss


class NumpyBackend(Backend):
    _kept: tuple[bytes, BlockMatrix] | None = None

    def evaluate(self, theta: Array, centre: Array, order: Order = GRADIENT) -> Sums:
        if self._is_small:
            return _evaluate(self.rows, self._centred(centre), theta, order)
        runs = map(self.rows.take, runs_for(self.rows.design, order))
        return reduce(Sums.plus, (_evaluate(rows, rows.design.centred(centre), theta, order) for rows in runs))

    def margins(self, theta: Array, centre: Array) -> Array:
        if self._is_small:
            return self._centred(centre) @ theta
        design = self.rows.design
        return np.concatenate([design.take(run).centred(centre) @ theta for run in design.slices()])

    def gram(self, weights: Array | None, centre: Array, order: Order = HESSIAN) -> Array:
        if self._is_small and weights is not None:
            return second_order(self._centred(centre), weights, order)
        return super().gram(weights, centre, order)

    def softmax(self, theta: Array, centre: Array, order: Order = GRADIENT) -> Sums:
        if self._is_small and self.rows.design.n_rows * theta.shape[1] <= _MOST_KEPT_DENSE:
            return softmax_sums(self.rows, self._centred(centre), theta, order)
        return super().softmax(theta, centre, order)

    def class_margins(self, theta: Array, centre: Array, run: slice) -> Array:
        if self._is_small and run is ALL:
            return self._centred(centre) @ theta
        return super().class_margins(theta, centre, run)

    @property
    def _is_small(self) -> bool:
        design = self.rows.design
        return design.stored <= _MOST_KEPT and design.n_rows * (_CELLS_PER_ROW + design.n_dense) <= _MOST_KEPT_DENSE

    def _centred(self, centre: Array) -> BlockMatrix:
        """A copy of all the rows, which is kept from pass to pass."""
        if (kept := self._kept) is None or kept[0] != centre.tobytes():
            kept = self._kept = centre.tobytes(), self.rows.design.centred(centre)
        return kept[1]


def _evaluate(rows: Rows, matrix: BlockMatrix, theta: Array, order: Order) -> Sums:
    weight = rows.weights()
    eta = matrix @ theta if rows.offset is None else matrix @ theta + rows.offset
    loss, residual, curvature = loss_and_derivatives(eta, rows.outcome)
    hessian = None if order == GRADIENT else second_order(matrix, weight * curvature, order)
    return Sums(float(weight @ loss), matrix.transposed_times(weight * residual), hessian)


def loss_and_derivatives(eta: Array, outcome: Array) -> tuple[Array, Array, Array]:
    """Each row's log-loss and its two derivatives by the linear predictor, to full relative precision in the tails."""
    size = np.abs(eta)
    odds_against = np.exp(-np.minimum(size, LARGEST_MARGIN))
    unlikely = odds_against / (1.0 + odds_against)  # the probability of the less likely class
    negative = np.signbit(eta)
    wrong = np.abs(~negative - outcome.astype(np.float64))  # the share of outcomes in that class
    residual = (wrong - unlikely) * np.copysign(1.0, eta)
    return np.log1p(odds_against) + wrong * size, residual, unlikely * (1.0 - unlikely)
