"""What a backend does: bind some rows once, then return sums over those rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Final, Literal, NamedTuple, TypeAlias

import numpy as np

from .arrays import CELLS_IN_CACHE, Array
from .block_matrix import BlockMatrix
from .rows import Design, Rows

#: How much of the Hessian a pass returns.
Order: TypeAlias = Literal["gradient", "outline", "hessian"]
GRADIENT: Final = "gradient"  # none of it
DIAGONAL: Final = "outline"  # its first row above its diagonal, shape (2, width), for when there are very many columns
HESSIAN: Final = "hessian"

#: Beyond this linear predictor a row's residual and curvature stop shrinking. They are then 1e-130, too
#: small to matter, yet never zero or subnormal, which would stall both solver and processor.
LARGEST_MARGIN = 300.0


class BackendError(RuntimeError, ValueError):
    """The backend that was asked for is unknown, or cannot run here."""


class Sums(NamedTuple):
    """Weighted sums over rows, in float64, with no penalty and no division by their number."""

    loss: float
    gradient: Array
    hessian: Array | None = None

    def plus(self, other: Sums) -> Sums:
        hessian = None if self.hessian is None or other.hessian is None else self.hessian + other.hessian
        return Sums(self.loss + other.loss, self.gradient + other.gradient, hessian)


class Descent(NamedTuple):
    """The constants of gradient descent. Each array has an entry for every column of the design."""

    rate: Array  # the learning rate; zero holds a coefficient still
    ridge: Array
    lasso: Array
    total_weight: float

    def advance(self, theta: Array, sums: Sums) -> tuple[Array, float]:
        """One epoch of Algorithm 1: the next coefficients, and the mean objective at these."""
        objective = sums.loss / self.total_weight + self.ridge @ theta**2 / 2 + self.lasso @ np.abs(theta)
        moved = theta - self.rate * (sums.gradient / self.total_weight + self.ridge * theta)
        return np.sign(moved) * np.maximum(np.abs(moved) - self.rate * self.lasso, 0.0), float(objective)


class Backend(ABC):
    """Rows bound to the hardware that will sum over them.

    A row's linear predictor, ``eta``, is ``[1 | dense - centre | sparse] @ theta`` plus its offset. The centre is
    subtracted cell by cell, so a column of timestamps loses no digits. A cell that is NaN or infinite must leave
    the gradient non-finite: that is how bad data is found at no cost.

    A subclass needs only `evaluate` and `margins`. Each other method is the specification for a faster one.
    """

    def __init__(self, rows: Rows, threads: int | None = None) -> None:
        self.rows = rows
        self.threads = threads

    @abstractmethod
    def evaluate(self, theta: Array, centre: Array, order: Order = GRADIENT) -> Sums:
        """The binomial log-loss and its derivatives, from one pass over the rows."""

    @abstractmethod
    def margins(self, theta: Array, centre: Array) -> Array:
        """Every row's linear predictor, without its offset."""

    def gram(self, weights: Array | None, centre: Array, order: Order = HESSIAN) -> Array:
        """``X.T @ diag(weights) @ X``, or as much of it as the order asks for. The rows' own weights play no part."""
        design = self.rows.design
        weights = np.ones(design.n_rows) if weights is None else weights
        runs = runs_for(design, order)
        return np.asarray(sum(second_order(design.take(run).centred(centre), weights[run], order) for run in runs))

    def border(self, weights: Array, centre: Array, columns: Array) -> Array:
        """The `gram` matrix's columns for the ones, for the whole dense block, and then for these later columns."""
        design = self.rows.design
        chosen = np.r_[np.arange(design.centrable.stop), columns]
        total = np.zeros((design.width, chosen.size))
        for run in design.slices(max(CELLS_IN_CACHE, total.size), chosen.size):
            rows = design.take(run)
            weighted = rows.select(chosen).centred(centre).toarray() * weights[run, None]
            total += rows.centred(centre).transposed_times(weighted)
        return total

    def select(self, columns: Array) -> Design:
        """A copy of some columns, as `Design.select` makes it."""
        return self.rows.design.select(columns)

    def rebind(self, rows: Rows) -> Backend:
        """The same design with other weights or offsets. Override it where binding a design is costly."""
        return type(self)(rows, self.threads)

    def descend(self, theta: Array, descent: Descent, epochs: int) -> tuple[Array, Array]:
        """Run epochs on the raw columns. Returns the coefficients and each epoch's opening objective."""
        centre, history = np.zeros(self.rows.design.n_dense), np.empty(epochs)
        for epoch in range(epochs):
            theta, history[epoch] = descent.advance(theta, self.evaluate(theta, centre))
        return theta, history


def runs_for(design: Design, order: Order) -> list[slice]:
    """A run of rows should outweigh the Hessian that is added up after it."""
    return design.slices(max(CELLS_IN_CACHE, design.width**2 if order == HESSIAN else 0))


def second_order(matrix: BlockMatrix, weights: Array, order: Order) -> Array:
    if order == HESSIAN:
        return matrix.gram(weights)
    return np.array([matrix.transposed_times(weights), matrix.mapped(np.square).transposed_times(weights)])
