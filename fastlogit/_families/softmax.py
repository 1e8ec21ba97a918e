"""The multinomial `Loss` and `Comparisons`.

An offset of minus infinity rules a class out of a row, which is how separation is taken away.

Between two classes the Hessian is minus a Gram matrix, weighted by the product of their probabilities. So few
classes take one Gram matrix for each pair, on the backend. Many classes, or few coefficients of each, take one product
of wider rows. Neither route subtracts one sum from another, so a class that is all but certain keeps its curvature.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import combinations
from operator import iadd
from typing import TYPE_CHECKING

import numpy as np

from .._design.dataset import Costs, Part
from .._design.free import Free
from ..backends import threads
from ..backends.arrays import ALL, CELLS_IN_CACHE, Array
from ..backends.block_matrix import BlockMatrix
from ..backends.protocol import DIAGONAL, GRADIENT, HESSIAN, SATURATED, Order, Sums
from ..backends.rows import Rows
from ..backends.softmax import Softmax
from .loss import Bread, Comparisons, Loss, unexplained

if TYPE_CHECKING:
    from ..backends.numba_cuda.backend import CudaBackend

_MOST_HELD = 16 * CELLS_IN_CACHE  # linear predictors, or 16 MB, so that memory need not grow with rows times classes
# Costs, in reads of a dense cell. A pair of classes: Python's share, each row's weight, and each cell of its sums.
_PAIR_COST, _WEIGHT_COST, _PAIR_CELL_COST = 300_000, 8, 20
# The wider rows: each of their cells, a product of two dense cells, and of two sparse entries.
_CELL_COST, _DENSE_PRODUCT_COST, _SPARSE_PRODUCT_COST = 20, 1 / 20, 40
_MOST_PAIR_CELLS = 1 << 24  # in the Gram matrices of all the pairs, where they are held at once
_NARROWEST = 16  # columns; on a GPU a Gram matrix of fewer costs as much


class SoftmaxLoss(Loss):
    def evaluate(self, theta: Array, order: Order, free: Free | None = None) -> Sums:
        in_kernel = GRADIENT if order == HESSIAN else order
        sums = self.part.backend.softmax(self._by_class(theta), self.part.dense_centre, in_kernel)
        second = sums.hessian.reshape(2, -1) if order == DIAGONAL and sums.hessian is not None else None
        return Sums(sums.loss, sums.gradient.ravel(), self.hessian(theta, free) if order == HESSIAN else second)

    def hessian(self, theta: Array, free: Free | None) -> Array:
        design, weight = self.rows.design, self.rows.weights()
        free = free or Free.of_columns(np.arange(design.width), design.width, self.family.n_classes)
        if not free.size:
            return np.empty((0, 0))
        pairs_cost, wide_cost = route_costs(self.part.costs, free)[:2]
        if pairs_cost < wide_cost:
            return by_pairs(self.part.gram, weight, self.softmax(theta).probabilities, free)
        return reduce(iadd, (self._by_wide_rows(theta, free, long_run) for long_run in self._long_runs()))

    def _by_wide_rows(self, theta: Array, free: Free, long_run: slice) -> Array:
        design, weight = self.rows.design.take(long_run), self.rows.weights()[long_run]
        columns, softmax = free.by_column.columns, self.softmax(theta, long_run)
        is_all = columns.size + (columns[0] != 0) == design.width
        compact = free if is_all else free.compacted()
        centre = self.part.centre if is_all else self.part.centre[np.union1d(0, columns)]

        def of_run(run: slice) -> Array:
            piece = design.take(run) if is_all else design.take(run).select(columns)
            at = Softmax._make(values[run] for values in softmax)
            with np.errstate(all="ignore"):  # the setting is each thread's own
                return by_wide_rows(piece.centred(centre[piece.centrable]), weight[run], at, compact)

        per_row = free.size * (design.n_rows + design.stored) // (design.n_rows * design.width)
        runs = design.slices(max(CELLS_IN_CACHE, free.size**2), per_row + free.n_predictors)  # each outweighs its sum
        return threads.fold(of_run, runs, iadd, 1 if design.on_device else self.part.threads)

    def softmax(self, theta: Array, run: slice = ALL) -> Softmax:
        eta = self._times(theta, run)
        if self.rows.offset is None:
            return Softmax.of(eta)
        softmax = Softmax.of(eta + self.rows.offset[run])
        softmax.probabilities[np.isinf(softmax.behind)] = 0.0  # a check of rank would see the least trace
        return softmax._replace(rest=softmax.rest * (np.isfinite(softmax.behind).sum(axis=1, keepdims=True) > 1))

    def _long_runs(self) -> list[slice]:
        """Runs of rows whose linear predictors can be held at once."""
        n_rows, step = self.rows.design.n_rows, 1 + _MOST_HELD // self.family.n_classes
        return threads.runs(n_rows, step) if step < n_rows else [ALL]

    def hessian_times(self, theta: Array, direction: Array) -> Array:
        """For one direction, on the backend."""
        total, weight = np.zeros((self.rows.design.width, self.family.n_classes)), self.rows.weights()
        for run in self._long_runs():
            softmax = self.softmax(theta, run)
            moves = softmax.relative(self._times(direction, run)[:, :, None])[:, :, 0]
            values = np.ascontiguousarray(moves * softmax.probabilities * weight[run, None])
            total += self.part.backend.class_sums(values, self.part.dense_centre, run)
        return total.ravel()

    def curved(self, theta: Array, directions: Array) -> Iterator[tuple[BlockMatrix, Array, Array]]:
        n_classes, count, weight = self.family.n_classes, directions.shape[1], self.rows.weights()
        for run, matrix, softmax in self._runs_at(theta, n_classes * count):
            moves = softmax.relative((matrix @ directions.reshape(-1, n_classes * count)).reshape(-1, n_classes, count))
            weighted = moves * (softmax.probabilities * weight[run, None])[:, :, None]
            yield matrix, moves.reshape(-1, count), weighted.reshape(-1, count)

    def score_squares(self, theta: Array) -> Array:
        weight, outcome, total = self.rows.weights(), self.rows.outcome, np.zeros(theta.size)
        for run, matrix, softmax in self._runs_at(theta, self.family.n_classes):
            squares = weight[run, None] * softmax.loss_and_residuals(outcome[run])[1] ** 2
            total += matrix.mapped(np.square).transposed_times(squares).ravel()
        return total

    def curvature_change(self, theta: Array, step: Array, skips_saturated: bool) -> float:
        """The largest change in the difference between two of a row's linear predictors."""
        largest = 0.0
        for run in self._long_runs():
            moves, counts = np.asfortranarray(self._times(step, run)), _is_possible(self.rows, run)
            if skips_saturated:
                counts = counts & (self.softmax(theta, run).behind > -SATURATED)
            most = moves.max(axis=1, where=counts, initial=-np.inf)
            largest = np.maximum(largest, (most - moves.min(axis=1, where=counts, initial=np.inf)).max())
        return float(largest)

    def leverages(self, bread: Bread) -> Array:
        by_class = [np.einsum("ij,ij->i", *pair) for _, *pair in self.curved(bread.anchor, bread.root)]
        return np.asarray(np.concatenate(by_class).reshape(-1, self.family.n_classes).sum(axis=1))

    def meat(self, bread: Bread, size: Array | float, power: int) -> Array:
        residuals, weight = self.residuals(bread.theta), self.rows.weights()
        if power:
            residuals = self._inflated(residuals, bread, size * (weight > 0), power)
        scores = self.rows.design.times_classes(residuals * np.sqrt(weight * size)[:, None], self.part.dense_centre)
        return bread.products(rows for _, rows in scores)

    def _inflated(self, residuals: Array, bread: Bread, size: Array, power: int) -> Array:
        """A row's leverage is a matrix, and each of its directions counts alone."""
        n_classes, count, inflated = self.family.n_classes, bread.root.shape[1], []
        for run, matrix, softmax in self._runs_at(bread.anchor, n_classes * count):
            roots, residual = np.sqrt(softmax.probabilities), residuals[run]
            moves = (matrix @ bread.root.reshape(-1, n_classes * count)).reshape(-1, n_classes, count)
            whitened = softmax.relative(moves) * roots[:, :, None]
            leverage, turn = np.linalg.eigh(whitened @ whitened.swapaxes(1, 2) * size[run, None, None])
            pearson = np.divide(residual, roots, out=np.zeros(roots.shape), where=roots > 0)
            excess = np.einsum("ik,ikj->ij", pearson, turn) * (unexplained(leverage) ** (-power / 2) - 1)
            inflated.append(residual + roots * np.einsum("ikj,ij->ik", turn, excess))
        return np.concatenate(inflated)

    def _times(self, theta: Array, run: slice) -> Array:
        return self.part.backend.class_margins(self._by_class(theta), self.part.dense_centre, run)

    def _by_class(self, theta: Array) -> Array:
        return np.ascontiguousarray(theta).reshape(-1, self.family.n_classes)

    def _runs_at(self, theta: Array, more_per_row: int) -> Iterator[tuple[slice, BlockMatrix, Softmax]]:
        return ((run, matrix, self.softmax(theta, run)) for run, matrix in self.part.runs(more_per_row))


class CudaSoftmaxLoss(SoftmaxLoss):
    """A pass is cheap on a GPU and a round trip is dear, so work for each row stays on the card."""

    def __init__(self, part: Part, card: CudaBackend) -> None:
        super().__init__(part)
        self._card = card

    def evaluate(self, theta: Array, order: Order, free: Free | None = None) -> Sums:
        sums = self._by_pairs(theta, free) if order == HESSIAN else None
        return super().evaluate(theta, order, free) if sums is None else sums

    def hessian(self, theta: Array, free: Free | None) -> Array:
        sums = self._by_pairs(theta, free)
        return super().hessian(theta, free) if sums is None else np.asarray(sums.hessian)

    def hessian_times(self, theta: Array, direction: Array) -> Array:
        by_class = self._by_class
        return self._card.class_hessian_times(by_class(theta), self.part.dense_centre, by_class(direction)).ravel()

    def curvature_change(self, theta: Array, step: Array, skips_saturated: bool) -> float:
        start = self._by_class(theta) if skips_saturated else None
        return self._card.class_largest_move(self._by_class(step), self.part.dense_centre, start)

    def _by_pairs(self, theta: Array, free: Free | None) -> Sums | None:
        """With the Hessian summed on the card. None if that cannot be, or if the host would be quicker."""
        width, centre = self.rows.design.width, self.part.dense_centre
        free = free or Free.of_columns(np.arange(width), width, self.family.n_classes)
        *on_host, on_card = route_costs(self.part.costs, free)
        if not free.size or on_card > min(on_host):
            return None
        dense = np.setdiff1d(free.by_column.columns, 0) - 1
        loss, gradient, grams = self._card.softmax_with_pairs(self._by_class(theta), centre, dense)
        return Sums(loss, gradient.ravel(), of_pair_grams(np.asarray(grams), free.compacted()))


def route_costs(costs: Costs, free: Free) -> tuple[float, float, float]:
    """Of a Hessian `by_pairs`, `by_wide_rows`, and with all the pairs in one launch, which needs dense columns."""
    n_rows, pairs, on_card = costs.n_rows, math.comb(free.n_predictors, 2), math.inf
    pair = _PAIR_COST + costs.gram + _WEIGHT_COST * n_rows + _PAIR_CELL_COST * free.width**2
    cells = free.size * min(1.0, (1 + costs.stored / max(1, n_rows)) / free.width)
    products = min(_DENSE_PRODUCT_COST * free.size**2, _SPARSE_PRODUCT_COST * cells**2)
    is_dense_on_card = costs.round_trip and free.columns.max(initial=0) <= costs.n_dense
    if is_dense_on_card and pairs * (1 + (width := free.by_column.size)) ** 2 <= _MOST_PAIR_CELLS:
        on_card = pairs * costs.gram * max(width, _NARROWEST) / max(free.width, _NARROWEST)
    return pairs * pair, n_rows * (_CELL_COST * (cells + free.n_predictors) + products), on_card


def by_pairs(gram: Callable[[Array], Array], weight: Array, probabilities: Array, free: Free) -> Array:
    hessian, by_class = np.zeros((free.size, free.size)), np.ascontiguousarray(probabilities.T)
    entries = [np.flatnonzero(free.classes == place) for place in range(free.n_predictors)]
    own = [np.zeros((some.size, some.size)) for some in entries]
    for first, second in combinations(range(free.n_predictors), 2):
        down, across = free.columns[entries[first]], free.columns[entries[second]]
        if down.size or across.size:
            sums = gram(weight * by_class[first] * by_class[second])
            rows = sums.take(down, 0)
            own[first] += rows.take(down, 1)
            own[second] += sums.take(across, 0).take(across, 1)
            hessian[np.ix_(entries[first], entries[second])] = -rows.take(across, 1)
    hessian += hessian.T
    for some, block in zip(entries, own, strict=True):
        hessian[np.ix_(some, some)] = block
    return hessian


def of_pair_grams(grams: Array, free: Free) -> Array:
    """What `by_pairs` gives, from all its Gram matrices at once, in the order of ``np.tril_indices``."""
    (later, earlier), each = np.tril_indices(free.n_predictors, -1), np.arange(free.n_predictors)
    blocks = np.zeros((free.n_predictors, free.n_predictors, *grams.shape[1:]))
    blocks[later, earlier] = blocks[earlier, later] = -grams
    blocks[each, each] = -blocks.sum(axis=1)
    return free.gather_square(blocks.transpose(2, 0, 3, 1).reshape(free.width * free.n_predictors, -1))


def by_wide_rows(matrix: BlockMatrix, weight: Array, softmax: Softmax, free: Free) -> Array:
    """For a run of rows whose columns are those of ``free``."""
    wide = matrix.select(free.columns)
    hessian = wide.scaled(softmax.probabilities * np.sqrt(weight)[:, None], free.classes).gram()
    within = matrix.cross(wide.scaled(softmax.curvatures() * weight[:, None], free.classes))
    np.negative(hessian, out=hessian)
    down, across = free.same_class
    hessian[down, across] = (within[free.columns[down], across] + within[free.columns[across], down]) / 2
    return hessian


class ClassComparisons(Comparisons):
    """A row sets its own class against each of the classes, and is on the high side of those that are its rivals."""

    def moves(self, theta: Array) -> Array:
        return self._against_rivals(self.part.times(theta))

    def values(self, theta: Array) -> Array:
        return self._against_rivals(self.part.linear_predictor(theta))

    def sides(self) -> tuple[Array, Array]:
        is_rival = (self.rows.outcome[:, None] != np.arange(self.family.n_classes)) & _is_possible(self.rows, ALL)
        return np.zeros(is_rival.size, bool), is_rival.ravel()

    def cells(self, chosen: Array) -> Array:
        (rows, rivals), each = np.divmod(chosen, self.family.n_classes), np.arange(chosen.size)
        cells = self.part.cells(rows)
        signed = np.zeros((*cells.shape, self.family.n_classes))
        signed[each, :, self.rows.outcome[rows]], signed[each, :, rivals] = cells, -cells
        return signed.reshape(chosen.size, cells.shape[1] * self.family.n_classes)

    def keeping(self, is_kept: Array) -> Part:
        """A row with no rival left loses its weight."""
        is_rival = (is_kept & self.sides()[1]).reshape(-1, self.family.n_classes)
        is_possible = is_rival | (self.rows.outcome[:, None] == np.arange(self.family.n_classes))
        offset = np.where(is_possible, 0.0 if self.rows.offset is None else self.rows.offset, -np.inf)
        return self.part.reweighted(self.rows.weights() * is_rival.any(axis=1), offset)

    def gram(self, free: Free) -> Array:
        """The Hessian where all of a row's possible classes are as likely as each other."""
        offset = None if self.rows.offset is None else np.where(np.isfinite(self.rows.offset), 0.0, -np.inf)
        even = self.part.reweighted(self.rows.weight, offset).centred(self.part.centre)
        return even.loss.hessian(np.zeros(free.width * free.n_predictors), free)

    def _against_rivals(self, eta: Array) -> Array:
        return np.asarray(np.take_along_axis(eta, self.rows.outcome[:, None], 1) - eta).ravel()


def _is_possible(rows: Rows, run: slice) -> Array:
    """A mask of the classes that count in each row, or one that broadcasts to it."""
    is_possible = np.array(True) if rows.weight is None else rows.weight[run, None] > 0
    return is_possible if rows.offset is None else is_possible & np.isfinite(rows.offset[run])
