"""`CudaBackend`: which kernels a pass launches, and in what order."""

from __future__ import annotations

from copy import copy
from functools import reduce
from typing import Any

import numpy as np

from ..arrays import ALL, Array
from ..caching import cached_property
from ..protocol import DIAGONAL, GRADIENT, HESSIAN, Backend, Descent, Order, Sums
from ..rows import Rows
from .class_passes import RUN_CELLS, ClassPass
from .cross_products import hessian
from .kernels import add_rows, advance
from .matrix import DeviceMatrix, DeviceSparse
from .runtime import allocate, download, launch, most_blocks, upload
from .softmax import Labels
from .sweep import ETA, FUSED, LEADING, SQUARES, SUMS, WIDEST_PANEL, Tiling, sweep_kernel


class CudaBackend(Backend):
    def __init__(self, rows: Rows, threads: int | None = None) -> None:
        super().__init__(rows, threads)
        design = rows.design
        self._dense = DeviceMatrix.of(design.dense)
        self._sparse = None if design.sparse is None else DeviceSparse(design.sparse)
        self._panels = range(0, max(design.n_dense, 1), WIDEST_PANEL)
        self._nothing = allocate((0,))
        self._partial, self._sums = allocate((most_blocks(), LEADING + design.n_dense)), allocate((1 + design.width,))
        self._outcome = upload(rows.outcome.view(np.uint8) if rows.outcome.dtype == bool else rows.outcome)
        self._weight, self._offset = self._floats(rows.weight), self._kept(rows.offset)

    def rebind(self, rows: Rows) -> Backend:
        twin = copy(self)
        vars(twin).update(rows=rows, _weight=self._floats(rows.weight), _offset=self._kept(rows.offset))
        return twin

    def evaluate(self, theta: Array, centre: Array, order: Order = GRADIENT) -> Sums:
        curvatures = self._nothing if order == GRADIENT else self._curvatures
        self._first_order(self._floats(theta), self._floats(centre), curvatures)
        sums = download(self._sums)
        return Sums(float(sums[0]), sums[1:], None if order == GRADIENT else self._gram(curvatures, centre, order))

    def gram(self, weights: Array | None, centre: Array, order: Order = HESSIAN) -> Array:
        return self._gram(self._floats(np.ones(self.rows.design.n_rows) if weights is None else weights), centre, order)

    def margins(self, theta: Array, centre: Array) -> Array:
        return download(self._add_eta(self._floats(theta), self._floats(centre), self._nothing, self._panels))

    def descend(self, theta: Array, descent: Descent, epochs: int) -> tuple[Array, Array]:
        """Launches only: nothing is copied, and the host does not wait, until the last epoch is queued."""
        slopes, origin = self._floats(theta), self._floats(np.zeros(self.rows.design.n_dense))
        constants, history = upload(np.array(descent[:3])), allocate((epochs,))
        for epoch in range(epochs):
            self._first_order(slopes, origin, self._nothing)
            launch(advance, slopes, self._sums, constants, float(descent.total_weight), history, epoch)
        return download(slopes), download(history)

    def softmax(self, theta: Array, centre: Array, order: Order = GRADIENT) -> Sums:
        work, slopes = self._class_pass(centre, theta.shape[1]), self._floats(theta)
        return reduce(Sums.plus, (work.softmax(slopes, run, self._labels(run), order) for run in work.runs(ALL)))

    def class_margins(self, theta: Array, centre: Array, run: slice) -> Array:
        work, slopes = self._class_pass(centre, theta.shape[1]), self._floats(theta)
        pieces = [download(work.margins(slopes, piece)) for piece in work.runs(run)]
        return np.concatenate([np.empty(0), *pieces]).reshape(-1, work.n_classes)

    def class_sums(self, values: Array, centre: Array, run: slice) -> Array:
        work, first = self._class_pass(centre, values.shape[1]), run.indices(self.rows.design.n_rows)[0]
        total = np.zeros((self.rows.design.width, work.n_classes))
        for piece in work.runs(run):
            total += work.sums(self._floats(values[piece.start - first : piece.stop - first]), piece)
        return total

    def _class_pass(self, centre: Array, n_classes: int) -> ClassPass:
        return ClassPass(self._dense, self._sparse, self.rows.design.width, self._floats(centre), n_classes)

    def _labels(self, run: range) -> Labels:
        if self.rows.offset is None or self._offset.size:
            return Labels(self._outcome, self._weight, self._offset)
        return Labels(self._outcome, self._weight, self._floats(self.rows.offset[run.start : run.stop]))

    def _first_order(self, theta: Any, centre: Any, curvatures: Any) -> None:
        """Leave the loss and gradient in `_sums`. Whatever is not the first panel works through per-row vectors."""
        others = self._panels[1:]
        earlier = self._add_eta(theta, centre, self._offset, others)
        residuals = self._per_row if others or self._sparse is not None else self._nothing
        self._sweep(FUSED, 0, theta, centre, earlier, residuals, curvatures)
        self._sum_columns(SUMS, others, centre, residuals)

    def _add_eta(self, theta: Any, centre: Any, earlier: Any, panels: range) -> Any:
        if self._sparse is not None:
            self._sparse.add_eta(theta, 1 + self.rows.design.n_dense, earlier, self._per_row)
            earlier = self._per_row
        for first in panels:
            self._sweep(ETA, first, theta, centre, earlier, self._per_row, self._nothing)
            earlier = self._per_row
        return earlier

    def _sum_columns(self, mode: int, panels: range, centre: Any, factors: Any) -> None:
        for first in panels:
            self._sweep(mode, first, self._nothing, centre, self._nothing, factors, self._nothing)
        launch(add_rows, self._partial, self._sums)
        if self._sparse is not None:
            self._sparse.sum_columns(factors, mode == SQUARES, self._sums, LEADING + self.rows.design.n_dense)

    def _sweep(
        self, mode: int, first: int, theta: Any, centre: Any, earlier: Any, factors: Any, curvatures: Any
    ) -> None:
        n_rows, n_dense = self._dense.shape
        stop = min(n_dense, first + WIDEST_PANEL)
        kernel = sweep_kernel(Tiling.of(stop - first, self._dense.by_rows), mode)
        per_row = (earlier, self._outcome, self._weight, factors, curvatures)
        launch(kernel, self._dense.array, n_rows, first, stop, theta, centre, *per_row, self._partial)

    def _gram(self, weights: Any, centre: Array, order: Order) -> Array:
        if order == DIAGONAL:
            lines, middles = [], self._floats(centre)
            for mode in (SUMS, SQUARES):
                self._sum_columns(mode, self._panels, middles, weights)
                lines.append(download(self._sums)[1:])
            return np.array(lines)
        if self._sparse is None:
            return hessian(self._dense.array, self._dense.shape, self._dense.by_rows, self._floats(centre), weights)
        # Scattered sums in a fixed order suit a GPU badly, and a sparse block always came from the host.
        return super().gram(download(weights), centre, order)

    def _floats(self, values: Array | None) -> Any:
        """A matrix becomes a vector, row after row."""
        return self._nothing if values is None else upload(np.asarray(values, np.float64).ravel())

    def _kept(self, offset: Array | None) -> Any:
        """Offsets for each class stay on the device only if they make one run. Otherwise each pass sends them."""
        is_too_large = offset is not None and offset.ndim > 1 and offset.size > RUN_CELLS
        return self._floats(None if is_too_large else offset)

    @cached_property
    def _per_row(self) -> Any:
        return allocate((self.rows.design.n_rows,))

    @cached_property
    def _curvatures(self) -> Any:
        return allocate((self.rows.design.n_rows,))
