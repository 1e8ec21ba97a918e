"""What a backend does: bind some rows once, then return sums over those rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import reduce
from typing import Final, Literal, NamedTuple, TypeAlias

import numpy as np

from .arrays import ALL, CELLS_IN_CACHE, Array
from .block_matrix import BlockMatrix, summed_by_group
from .rows import Design, Rows
from .softmax import Softmax

#: How much of the Hessian a pass returns.
Order: TypeAlias = Literal["gradient", "outline", "hessian"]
GRADIENT: Final = "gradient"  # none of it
DIAGONAL: Final = "outline"  # its first row above its diagonal, shape (2, width), for when there are very many columns
HESSIAN: Final = "hessian"
#: Past this linear predictor a row's curvature is under 1e-43, which no leverage can make up for.
SATURATED = 100.0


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

    def gram_times(self, weights: Array | None, centre: Array, vector: Array) -> Array:
        """The `gram` matrix times a vector, without forming it."""
        moves = self.margins(vector, centre)
        return np.asarray(self.gram(moves if weights is None else moves * weights, centre, DIAGONAL)[0])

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

    def largest_move(self, step: Array, centre: Array, start: Array | None) -> float:
        """The most that a step changes a linear predictor. Rows count if they have weight and are not `SATURATED`."""
        moves, rows = self.margins(step, centre), self.rows
        if start is not None:
            eta = self.margins(start, centre)
            moves = moves * (np.abs(eta if rows.offset is None else eta + rows.offset) < SATURATED)
        if rows.weight is not None:
            moves = moves * (rows.weight > 0)
        return float(max(moves.max(), -moves.min()))

    def squared_lengths(self, root: Array, centre: Array) -> Array:
        """Of the rows of ``X @ root``."""
        runs = self.rows.design.centred_runs(centre, 2 * root.shape[1])  # the sum so far, and a block's product
        products = (matrix @ root for _, matrix in runs)
        return np.concatenate([np.einsum("ij,ij->i", rows, rows) for rows in products])

    def group_sums(self, factors: Array, centre: Array, groups: Array, n_groups: int) -> BlockMatrix:
        """A row for each group: its rows times their factors, added up. See `Design.times_classes` for several."""
        design = self.rows.design
        if factors.ndim == 1:
            return summed_by_group(((groups[run], factors[run], X) for run, X in design.centred_runs(centre)), n_groups)
        return summed_by_group(((groups[run], 1.0, X) for run, X in design.times_classes(factors, centre)), n_groups)

    def softmax(self, theta: Array, centre: Array, order: Order = GRADIENT) -> Sums:
        """The multinomial log-loss and its derivatives, from one pass over the rows.

        ``theta`` and the gradient are (width, classes). The order is never `HESSIAN`. For `DIAGONAL` there is the
        outline of each class's own block of the Hessian, in the shape (2, width, classes).
        """
        runs = map(self.rows.take, runs_for_classes(self.rows.design, theta.shape[1]))
        return reduce(Sums.plus, (softmax_sums(rows, rows.design.centred(centre), theta, order) for rows in runs))

    def class_margins(self, theta: Array, centre: Array, run: slice) -> Array:
        """`margins` for each column of ``theta``, over a run of adjacent rows: (rows, classes)."""
        design = self.rows.design.take(run)
        runs = runs_for_classes(design, theta.shape[1])
        return np.concatenate([design.take(piece).centred(centre) @ theta for piece in runs])

    def class_sums(self, values: Array, centre: Array, run: slice) -> Array:
        """``X[run].T @ values``, which is the transpose of `class_margins`: (width, classes)."""
        design = self.rows.design.take(run)
        runs = runs_for_classes(design, values.shape[1])
        return np.asarray(sum(design.take(piece).centred(centre).transposed_times(values[piece]) for piece in runs))

    def times(self, theta: Array, centre: Array) -> Array:
        """`margins` for a vector, or `class_margins` of all the rows for a matrix."""
        return self.margins(theta, centre) if theta.ndim == 1 else self.class_margins(theta, centre, ALL)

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


def runs_for_classes(design: Design, n_classes: int) -> list[slice]:
    """The same for a gradient with a column for each class."""
    return design.slices(max(CELLS_IN_CACHE, design.width * n_classes), n_classes)


def softmax_sums(rows: Rows, matrix: BlockMatrix, theta: Array, order: Order) -> Sums:
    softmax = Softmax.of(matrix @ theta if rows.offset is None else matrix @ theta + rows.offset)
    weight, (loss, residuals) = rows.weights(), softmax.loss_and_residuals(rows.outcome)
    outline = None if order == GRADIENT else second_order(matrix, weight[:, None] * softmax.curvatures(), DIAGONAL)
    return Sums(float(weight @ loss), matrix.transposed_times(weight[:, None] * residuals), outline)


def second_order(matrix: BlockMatrix, weights: Array, order: Order) -> Array:
    if order == HESSIAN:
        return matrix.gram(weights)
    return np.array([matrix.transposed_times(weights), matrix.mapped(np.square).transposed_times(weights)])
