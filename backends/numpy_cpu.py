"""The NumPy backend, which is also the specification of the others."""

from __future__ import annotations

from functools import reduce

import numpy as np

from .arrays import CELLS_IN_CACHE, Array
from .block_matrix import BlockMatrix
from .protocol import GRADIENT, LARGEST_MARGIN, Backend, Order, Sums, runs_for, second_order
from .rows import Design, Rows


class NumpyBackend(Backend):
    _kept: tuple[bytes, BlockMatrix] | None = None

    def evaluate(self, theta: Array, centre: Array, order: Order = GRADIENT) -> Sums:
        runs = map(self.rows.take, runs_for(self.rows.design, order))
        return reduce(Sums.plus, (_evaluate(rows, self._centred(rows.design, centre), theta, order) for rows in runs))

    def margins(self, theta: Array, centre: Array) -> Array:
        design = self.rows.design
        return np.concatenate([self._centred(design.take(run), centre) @ theta for run in design.slices()])

    def _centred(self, run: Design, centre: Array) -> BlockMatrix:
        """Where all the rows fit in the cache, their copy is kept from pass to pass."""
        if run is not self.rows.design or run.stored > CELLS_IN_CACHE:
            return run.centred(centre)
        if (kept := self._kept) is None or kept[0] != centre.tobytes():
            kept = self._kept = centre.tobytes(), run.centred(centre)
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
