"""The NumPy backend, which is also the specification of the others."""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np

from .protocol import LARGEST_MARGIN, Backend, Order, Sums
from .rows import Array, Rows


class NumpyBackend(Backend):
    def evaluate(self, theta: Array, centre: Array, order: Order = "gradient") -> Sums:
        design = self.rows.design
        # A run of rows should outweigh the Hessian that is added up after it.
        cells = max(1 << 17, design.width**2 if order == "hessian" else 0)
        runs = (self.rows.take(run) for run in design.slices(cells))
        return reduce(Sums.plus, (_evaluate(rows, theta, centre, order) for rows in runs))

    def margins(self, theta: Array, centre: Array) -> Array:
        design = self.rows.design
        return np.concatenate([design.take(run).explicit(centre) @ theta for run in design.slices()])


def _evaluate(rows: Rows, theta: Array, centre: Array, order: Order) -> Sums:
    matrix = rows.design.explicit(centre)
    margin = matrix @ theta if rows.offset is None else matrix @ theta + rows.offset
    loss, residual, curvature = link(margin, rows.outcome)
    weight = rows.weights()
    return Sums(float(weight @ loss), matrix.T @ (weight * residual), second_order(matrix, weight * curvature, order))


def link(margin: Array, outcome: Array) -> tuple[Array, Array, Array]:
    """Each row's log-loss and its two derivatives, all to full relative precision in the tails."""
    size = np.abs(margin)
    odds_against = np.exp(-np.minimum(size, LARGEST_MARGIN))
    unlikely = odds_against / (1.0 + odds_against)  # the probability of the less likely class
    negative = np.signbit(margin)
    wrong = np.abs(~negative - outcome.astype(np.float64))  # the share of outcomes in that class
    residual = (wrong - unlikely) * np.copysign(1.0, margin)
    return np.log1p(odds_against) + wrong * size, residual, unlikely * (1.0 - unlikely)


def second_order(matrix: Any, curvature: Array, order: Order) -> Array | None:
    """``matrix.T @ diag(curvature) @ matrix``, or as much of it as the order asks for."""
    if order == "gradient":
        return None
    if order == "outline":
        return np.array([matrix.T @ curvature, (matrix * matrix).T @ curvature])
    scaled = matrix * np.sqrt(curvature)[:, None]
    product = scaled.T @ scaled
    return product if isinstance(product, np.ndarray) else np.asarray(product.toarray())
