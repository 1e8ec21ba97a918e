"""The NumPy backend, which is also the specification of the others."""

from __future__ import annotations

from functools import reduce

import numpy as np

from .arrays import Array
from .protocol import GRADIENT, LARGEST_MARGIN, Backend, Order, Sums, runs_for, second_order
from .rows import Rows


class NumpyBackend(Backend):
    def evaluate(self, theta: Array, centre: Array, order: Order = GRADIENT) -> Sums:
        runs = map(self.rows.take, runs_for(self.rows.design, order))
        return reduce(Sums.plus, (_evaluate(rows, theta, centre, order) for rows in runs))

    def margins(self, theta: Array, centre: Array) -> Array:
        design = self.rows.design
        return np.concatenate([design.take(run).centred(centre) @ theta for run in design.slices()])


def _evaluate(rows: Rows, theta: Array, centre: Array, order: Order) -> Sums:
    matrix, weight = rows.design.centred(centre), rows.weights()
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
