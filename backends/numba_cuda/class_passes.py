"""Which kernels a pass over many classes launches, for one run of rows at a time.

On the device, whatever has a column for each class is a vector that holds one row after another.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array
from ..protocol import GRADIENT, SATURATED, Order, Sums
from .class_products import MARGINS, SQUARES, SUMS, dense_product
from .class_sweep import Tile, class_sweep
from .cross_products import Pairs, partial_grams
from .kernels import both_summed, squared_rows, summed
from .matrix import DeviceMatrix
from .memory import allocate, download, nothing
from .softmax import Labels, largest_spread, to_curved, to_residuals
from .sparse import DeviceSparse

#: A run's rows times its classes. These 128 MiB bound a pass's memory, yet are work enough to hide its launches.
RUN_CELLS = 1 << 24


class ClassPass(NamedTuple):
    dense: DeviceMatrix
    sparse: DeviceSparse | None
    width: int
    centre: Any
    n_classes: int

    def runs(self, rows: slice) -> list[range]:
        """Runs of rows, each long enough to outweigh the gradient that is copied back after it."""
        whole, step = range(self.dense.shape[0])[rows], max(RUN_CELLS // self.n_classes, self.width)
        return [whole[start : start + step] for start in range(0, len(whole), step)]

    def softmax(self, theta: Any, run: range, labels: Labels, order: Order) -> Sums:
        if order == GRADIENT and (tile := self._tile) is not None:
            others = self._plus_sparse_margins(theta, run, nothing())
            partial = class_sweep(tile, self.dense, self.centre, run, theta, labels, others, nothing())
            return self._of_sweep(download(summed(partial)), others, run)
        return self._in_stages(theta, run, labels, order, nothing())

    def with_pair_grams(self, theta: Any, run: range, labels: Labels, dense: DeviceMatrix, centre: Any) -> Sums:
        """In the Hessian's place are the cells of `partial_grams` for these columns."""
        pairs = Pairs(allocate((len(run) * self.n_classes,)), self.n_classes, run)
        if (tile := self._tile) is None:
            sums = self._in_stages(theta, run, labels, GRADIENT, pairs.shares)
            return sums._replace(hessian=download(summed(partial_grams(dense, centre, labels.weight, pairs))))
        others = self._plus_sparse_margins(theta, run, nothing())
        partial = class_sweep(tile, self.dense, self.centre, run, theta, labels, others, pairs.shares)
        swept, grams = both_summed(partial, partial_grams(dense, centre, labels.weight, pairs))
        return self._of_sweep(swept, others, run)._replace(hessian=grams)

    def margins(self, theta: Any, run: range) -> Any:
        eta = dense_product(MARGINS, self.dense, self.centre, run, theta, self.n_classes)
        return self._plus_sparse_margins(theta, run, eta)

    def squared_margins(self, theta: Any, run: range) -> Array:
        """Each row's squared linear predictors, added up over the classes."""
        squared_rows(self.margins(theta, run), self.n_classes, totals := allocate((len(run),)))
        return download(totals)

    def largest_move(self, step: Any, start: Any, run: range, labels: Labels) -> float:
        """``start`` may be empty."""
        eta, sizes = self.margins(start, run) if start.size else start, allocate((largest_spread.blocks,))
        moves = self.margins(step, run)
        largest_spread(moves, eta, labels.offset, labels.weight, run.start, self.n_classes, SATURATED, sizes)
        return float(download(sizes).max())

    def hessian_times(self, theta: Any, direction: Any, run: range, labels: Labels) -> Array:
        moves, shares = self.margins(direction, run), allocate((len(run) * self.n_classes,))
        to_residuals(self.margins(theta, run), nothing(), shares, run, self.n_classes, labels)
        to_curved(moves, shares, labels.weight, run.start, self.n_classes)
        return self.sums(moves, run)

    def sums(self, factors: Any, run: range, squared: bool = False) -> Array:
        dense = dense_product(SQUARES if squared else SUMS, self.dense, self.centre, run, factors, self.n_classes)
        return self._with_sparse_sums(download(dense), factors, run, squared)

    @property
    def _tile(self) -> Tile | None:
        """If one read of the dense block is enough."""
        return Tile.of(1 + self.dense.shape[1], self.n_classes)

    def _of_sweep(self, swept: Array, residuals: Any, run: range) -> Sums:
        return Sums(float(swept[0]), self._with_sparse_sums(swept[1:], residuals, run, squared=False))

    def _in_stages(self, theta: Any, run: range, labels: Labels, order: Order, shares: Any) -> Sums:
        """Two reads of the dense block, and two more for an outline."""
        cells = self.margins(theta, run)
        curvatures = allocate((0 if order == GRADIENT else cells.size,))
        loss = float(download(to_residuals(cells, curvatures, shares, run, self.n_classes, labels)).sum())
        if order == GRADIENT:
            return Sums(loss, self.sums(cells, run))
        outline = np.array([self.sums(curvatures, run), self.sums(curvatures, run, squared=True)])
        return Sums(loss, self.sums(cells, run), outline)

    def _plus_sparse_margins(self, theta: Any, run: range, earlier: Any) -> Any:
        if self.sparse is None:
            return earlier
        return self.sparse.class_margins(theta, 1 + self.dense.shape[1], self.n_classes, run, earlier)

    def _with_sparse_sums(self, dense: Array, factors: Any, run: range, squared: bool) -> Array:
        sparse = [] if self.sparse is None else [self.sparse.class_sums(factors, self.n_classes, run, squared)]
        return np.concatenate([dense, *map(download, sparse)]).reshape(self.width, self.n_classes)
