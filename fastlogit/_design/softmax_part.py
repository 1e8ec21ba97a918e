"""`SoftmaxPart`: a `Part` whose rows have a linear predictor for each class."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from operator import iadd

import numpy as np

from ..backends import threads
from ..backends.arrays import ALL, CELLS_IN_CACHE, Array
from ..backends.block_matrix import BlockMatrix
from ..backends.protocol import DIAGONAL, GRADIENT, HESSIAN, SATURATED, Order, Sums
from ..backends.softmax import Softmax
from . import class_hessian
from .free import Free
from .part import Costs, Part

_MOST_HELD = 16 * CELLS_IN_CACHE  # linear predictors, or 16 MB, so that memory need not grow with rows times classes
_CLASSES_PER_READ = 5  # a kernel works through so many in the time that it takes to read a cell
_CLASS_COST = 4  # of each class's exponential, in reads of a dense cell


class SoftmaxPart(Part):
    """A row makes a *comparison* of its own class with each rival. An offset of minus infinity takes one away."""

    @property
    def costs(self) -> Costs:
        design, depth = self.rows.design, self.family.depth
        reading, gram = design.costs
        return Costs(reading * (1 + depth / _CLASSES_PER_READ) + _CLASS_COST * depth * design.n_rows, gram)

    def times(self, theta: Array, run: slice = ALL) -> Array:
        return self.backend.class_margins(self._by_class(theta), self._dense_centre, run)

    def evaluate(self, theta: Array, order: Order, free: Free | None = None) -> Sums:
        sums = self.backend.softmax(self._by_class(theta), self._dense_centre, GRADIENT if order == HESSIAN else order)
        second = sums.hessian.reshape(2, -1) if order == DIAGONAL and sums.hessian is not None else None
        return Sums(sums.loss, sums.gradient.ravel(), self.hessian(theta, free) if order == HESSIAN else second)

    def hessian(self, theta: Array, free: Free | None) -> Array:
        design, weight = self.rows.design, self.rows.weights()
        free = free or Free.of_columns(np.arange(design.width), design.width, self.family.depth)
        if not free.size:
            return np.empty((0, 0))
        pairs_cost, wide_cost = class_hessian.costs(free, design.n_rows, design.stored, self.costs.gram)
        if pairs_cost < wide_cost:
            return class_hessian.by_pairs(self.gram, weight, self.softmax(theta).probabilities, free)
        return reduce(iadd, (self._by_wide_rows(theta, free, stretch) for stretch in self.stretches()))

    def _by_wide_rows(self, theta: Array, free: Free, stretch: slice) -> Array:
        design, weight = self.rows.design.take(stretch), self.rows.weights()[stretch]
        columns, softmax = free.by_column.columns, self.softmax(theta, stretch)
        is_all = columns.size + (columns[0] != 0) == design.width
        compact, centre = (free, self.centre) if is_all else (free.compacted(), self.centre[np.union1d(0, columns)])

        def of_run(run: slice) -> Array:
            piece = design.take(run) if is_all else design.take(run).select(columns)
            at = Softmax._make(values[run] for values in softmax)
            with np.errstate(all="ignore"):  # the setting is each thread's own
                return class_hessian.by_wide_rows(piece.centred(centre[piece.centrable]), weight[run], at, compact)

        per_row = free.size * (design.n_rows + design.stored) // (design.n_rows * design.width)
        runs = design.slices(max(CELLS_IN_CACHE, free.size**2), per_row + free.depth)  # each outweighs its sum
        return threads.fold(of_run, runs, iadd, 1 if design.on_device else self._binding.threads)

    def softmax(self, theta: Array, run: slice = ALL) -> Softmax:
        eta = self.times(theta, run)
        if self.rows.offset is None:
            return Softmax.of(eta)
        softmax = Softmax.of(eta + self.rows.offset[run])
        softmax.probabilities[np.isinf(softmax.behind)] = 0.0  # a check of rank would see the least trace
        return softmax._replace(rest=softmax.rest * (np.isfinite(softmax.behind).sum(axis=1, keepdims=True) > 1))

    def stretches(self) -> list[slice]:
        """Runs of rows whose linear predictors can be held at once."""
        n_rows, step = self.rows.design.n_rows, 1 + _MOST_HELD // self.family.depth
        return [slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step)] if step < n_rows else [ALL]

    def hessian_times(self, theta: Array, direction: Array) -> Array:
        """For one direction, on the backend."""
        total, weight = np.zeros((self.rows.design.width, self.family.depth)), self.rows.weights()
        for run in self.stretches():
            softmax = self.softmax(theta, run)
            moves = softmax.relative(self.times(direction, run)[:, :, None])[:, :, 0]
            values = np.ascontiguousarray(moves * softmax.probabilities * weight[run, None])
            total += self.backend.class_sums(values, self._dense_centre, run)
        return total.ravel()

    def curved(self, theta: Array, directions: Array) -> Iterator[tuple[BlockMatrix, Array, Array]]:
        depth, count, weight = self.family.depth, directions.shape[1], self.rows.weights()
        for run, matrix, softmax in self._runs_at(theta, depth * count):
            moves = softmax.relative((matrix @ directions.reshape(-1, depth * count)).reshape(-1, depth, count))
            weighted = moves * (softmax.probabilities * weight[run, None])[:, :, None]
            yield matrix, moves.reshape(-1, count), weighted.reshape(-1, count)

    def score_squares(self, theta: Array) -> Array:
        weight, outcome, total = self.rows.weights(), self.rows.outcome, np.zeros(theta.size)
        for run, matrix, softmax in self._runs_at(theta, self.family.depth):
            squares = weight[run, None] * softmax.loss_and_residuals(outcome[run])[1] ** 2
            total += matrix.mapped(np.square).transposed_times(squares).ravel()
        return total

    def scores(self, residuals: Array) -> Iterator[BlockMatrix]:
        """Each row's share of the gradient, in runs."""
        return (rows for _, rows in self.rows.design.times_classes(residuals, self._dense_centre))

    def largest_move(self, step: Array, start: Array | None) -> float:
        """In the difference between two of a row's linear predictors."""
        largest = 0.0
        for run in self.stretches():
            moves, counts = np.asfortranarray(self.times(step, run)), self._is_possible(run)
            if start is not None:
                counts = counts & (self.softmax(start, run).behind > -SATURATED)
            most = moves.max(axis=1, where=counts, initial=-np.inf)
            largest = np.maximum(largest, (most - moves.min(axis=1, where=counts, initial=np.inf)).max())
        return float(largest)

    def contrasts(self, theta: Array) -> Array:
        return self._against_rivals(self.times(theta))

    def log_odds(self, theta: Array) -> Array:
        return self._against_rivals(self.linear_predictor(theta))

    def sides(self) -> tuple[Array, Array]:
        is_rival = (self.rows.outcome[:, None] != np.arange(self.family.depth)) & self._is_possible(ALL)
        return np.zeros(is_rival.size, bool), is_rival.ravel()

    def comparisons(self, chosen: Array) -> Array:
        (rows, rivals), each = np.divmod(chosen, self.family.depth), np.arange(chosen.size)
        cells = self.cells(rows)
        signed = np.zeros((*cells.shape, self.family.depth))
        signed[each, :, self.rows.outcome[rows]], signed[each, :, rivals] = cells, -cells
        return signed.reshape(chosen.size, cells.shape[1] * self.family.depth)

    def keeping(self, is_kept: Array) -> Part:
        """A row with no rival left loses its weight."""
        is_rival = (is_kept & self.sides()[1]).reshape(-1, self.family.depth)
        is_possible = is_rival | (self.rows.outcome[:, None] == np.arange(self.family.depth))
        offset = np.where(is_possible, 0.0 if self.rows.offset is None else self.rows.offset, -np.inf)
        return self.reweighted(self.rows.weights() * is_rival.any(axis=1), offset)

    def comparison_gram(self, free: Free) -> Array:
        """The Hessian where all of a row's possible classes are as likely as each other."""
        offset = None if self.rows.offset is None else np.where(np.isfinite(self.rows.offset), 0.0, -np.inf)
        even = self.reweighted(self.rows.weight, offset).centred(self.centre)
        return even.hessian(np.zeros(free.width * free.depth), free)

    def _against_rivals(self, eta: Array) -> Array:
        return np.asarray(np.take_along_axis(eta, self.rows.outcome[:, None], 1) - eta).ravel()

    def _by_class(self, theta: Array) -> Array:
        return np.ascontiguousarray(theta).reshape(-1, self.family.depth)

    def _is_possible(self, run: slice) -> Array:
        """A mask of the classes that count in each row, or one that broadcasts to it."""
        weight, offset = self.rows.weight, self.rows.offset
        is_possible = np.array(True) if weight is None else weight[run, None] > 0
        return is_possible if offset is None else is_possible & np.isfinite(offset[run])

    def _runs_at(self, theta: Array, more_per_row: int) -> Iterator[tuple[slice, BlockMatrix, Softmax]]:
        return ((run, matrix, self.softmax(theta, run)) for run, matrix in self.runs(more_per_row))
