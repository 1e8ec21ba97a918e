"""What a family computes from the rows of one part: its `Loss` with the derivatives, and its `Comparisons`.

These classes serve any family whose rows are independent and have one linear predictor each, on any backend. Their
methods take a whole part, so a subclass may give a row several linear predictors, or couple the rows of a set.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._design.dataset import Part
from .._design.free import Free
from ..backends import threads
from ..backends.arrays import ALL, Array
from ..backends.block_matrix import BlockMatrix
from ..backends.protocol import DIAGONAL, GRADIENT, HESSIAN, Descent, Order, Sums
from ..backends.vectors import fetched

_ROWS_IN_CACHE = 1 << 15  # with the temporary arrays of their derivatives
_FULL_LEVERAGE = 1 - 1e-8  # 1, but for rounding


class Derivatives(NamedTuple):
    """Each row's loss, and its first two derivatives by the linear predictor ``eta``."""

    loss: Array
    residual: Array  # fitted less observed, as a gradient has it
    curvature: Array


class Bread(NamedTuple):
    """The fit that a sandwich is made for. Scores times ``root`` are whitened: their classical covariance is 1."""

    theta: Array
    anchor: Array  # where the Hessian was taken, a step before. A leverage near 1 needs its curvature from there too
    root: Array  # ``root @ root.T`` is the inverse Hessian
    is_ill_conditioned: bool  # scores must then be whitened before they are multiplied, or rounding swamps them

    def products(self, runs: Iterable[BlockMatrix]) -> Array:
        """The sum of each whitened score times itself, from runs of scores."""
        if self.is_ill_conditioned:
            return np.asarray(sum(whitened.T @ whitened for whitened in (rows @ self.root for rows in runs)))
        return np.asarray(self.root.T @ sum(rows.gram() for rows in runs) @ self.root)


class Loss:
    """Minus the log-likelihood, weighted and summed."""

    def __init__(self, part: Part) -> None:
        self.part, self.rows, self.family = part, part.rows, part.family

    def evaluate(self, theta: Array, order: Order, free: Free | None = None) -> Sums:
        """A whole Hessian is that of the ``free`` coefficients, if they are given."""
        loss, gradient, second = self._sums(theta, order)
        return Sums(loss, gradient, second if free is None or second is None else free.gather_square(second))

    def _sums(self, theta: Array, order: Order) -> Sums:
        losses, residual, curvature = self.rows.weights() * self.derivatives(theta)
        second = None if order == GRADIENT else self.part.gram(curvature, order)
        return Sums(float(losses.sum()), self.part.transposed_times(residual), second)

    def hessian(self, theta: Array, free: Free | None) -> Array:
        return np.asarray(self.evaluate(theta, HESSIAN, free).hessian)

    def hessian_times(self, theta: Array, direction: Array) -> Array:
        return self.part.gram_times(self.curvatures(theta), direction)

    def curvature_change(self, theta: Array, step: Array, skips_saturated: bool) -> float:
        """A bound on how far a step from ``theta`` changes the logarithm of any curvature (Bach 2010).

        It must also bound each row's predicted change in its residual, as a share of that residual. The stopping rule
        rests on both. Rows whose curvature has died away may be skipped if that is allowed. A family with no finite
        `curvature_rate` must override this.
        """
        start = theta if skips_saturated else None
        return self.family.curvature_rate * self.part.backend.largest_move(step, self.part.dense_centre, start)

    def descend(self, theta: Array, descent: Descent, epochs: int) -> tuple[Array, Array] | None:
        """As `Backend.descend`, or None if the backend's loop is not for this loss."""
        return None

    def derivatives(self, theta: Array) -> Derivatives:
        eta, outcome = self.part.linear_predictor(theta), fetched(self.rows.outcome)
        if len(eta) <= _ROWS_IN_CACHE:
            return self.family.derivatives(eta, outcome)
        whole = Derivatives(np.empty(len(eta)), np.empty(eta.shape), np.empty(eta.shape))

        def fill(run: slice) -> None:
            for values, some in zip(whole, self.family.derivatives(eta[run], outcome[run]), strict=True):
                values[run] = some

        threads.in_runs(fill, len(eta), _ROWS_IN_CACHE)
        return whole

    def residuals(self, theta: Array) -> Array:
        return self.derivatives(theta).residual

    def curvatures(self, theta: Array) -> Array:
        """Weighted, as a Hessian sums them."""
        curvatures, outcome = self.part.linear_predictor(theta), fetched(self.rows.outcome)

        def fill(run: slice) -> None:
            curvatures[run] = self.family.curvatures(curvatures[run], outcome[run])

        threads.in_runs(fill, len(curvatures), _ROWS_IN_CACHE)
        return self.rows.weighted(curvatures)

    def curved(self, theta: Array, directions: Array) -> Iterator[tuple[BlockMatrix, Array, Array]]:
        """Runs of rows, how far each direction moves their linear predictors, and the same times their curvatures."""
        curvature = self.curvatures(theta)
        for run, matrix in self.part.runs(directions.shape[1]):
            moves = matrix @ directions
            yield matrix, moves, curvature[run, None] * moves

    def score_squares(self, theta: Array) -> Array:
        """For each coefficient, the size of the terms that make up its gradient."""
        residuals = self.residuals(theta)
        return np.asarray(self.part.gram(self.rows.weighted(residuals * residuals), DIAGONAL)[1])

    def leverages(self, bread: Bread) -> Array:
        return np.asarray(self.curvatures(bread.anchor) * self.part.variances(bread.root))

    def meat(self, bread: Bread, size: Array | float, power: int) -> Array:
        """The sum of each observation's whitened score times itself, over one less its leverage to a power.

        ``size`` is the weight of one observation in each row.
        """
        residual = self.residuals(bread.theta)
        weight = self.rows.weighted(size * residual * residual)
        if power:
            leverage = size * self.derivatives(bread.anchor).curvature * self.part.variances(bread.root)
            weight = weight / unexplained(np.where(self.rows.weights() > 0, leverage, 0.0)) ** power
        return self.part.whitened_gram(weight, bread.root, bread.is_ill_conditioned)


def unexplained(leverage: Array) -> Array:
    if (leverage > _FULL_LEVERAGE).any():
        raise ValueError("covariance 'HC2' and 'HC3' are undefined here, as a row has a leverage of 1; use 'HC0'")
    return 1 - leverage


class Comparisons:
    """A *comparison* sets a row's outcome against a rival. The search for separation sees nothing else of a family.

    Here each row makes one. It is on the high side if it has an event, and on the low side if it has a non-event.
    """

    def __init__(self, part: Part) -> None:
        self.part, self.rows, self.family = part, part.rows, part.family

    def moves(self, theta: Array) -> Array:
        """How far these coefficients move each comparison."""
        return self.part.times(theta)

    def values(self, theta: Array) -> Array:
        """The `moves` with their offsets."""
        return self.part.linear_predictor(theta)

    def sides(self) -> tuple[Array, Array]:
        """Masks of those that count: on the low side, whose loss grows as they rise, and on the high side."""
        low, high = self.outcomes()
        return (low, high) if self.rows.weight is None else (low & (weighty := self.rows.weight > 0), high & weighty)

    def outcomes(self, run: slice = ALL) -> Any:
        """For each class, a mask of the rows that have any of it."""
        return [share.astype(bool, copy=False) for share in self.family.shares(self.rows.outcome[run])]

    def cells(self, chosen: Array) -> Array:
        """The rows whose products with ``theta`` are these `moves`."""
        return self.part.cells(chosen)

    def keeping(self, is_kept: Array) -> Part:
        """With only the comparisons that a mask marks."""
        return self.part.reweighted(self.rows.weights() * is_kept)

    def gram(self, free: Free) -> Array:
        """A Gram matrix of the `cells`, with some positive weight on each that counts."""
        return free.gather_square(self.part.gram(self.rows.weight))
