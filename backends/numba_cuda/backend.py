"""`CudaBackend`: which kernels a pass launches, and in what order."""

from __future__ import annotations

from copy import copy
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from ..arrays import ALL, Array
from ..block_matrix import BlockMatrix, summing
from ..caching import cached_property
from ..protocol import DIAGONAL, GRADIENT, HESSIAN, SATURATED, Backend, Descent, Order, Sums
from ..rows import Rows
from .class_passes import RUN_CELLS, ClassPass
from .cross_products import partial_grams
from .kernels import add_rows, advance, both_summed, largest_of, summed
from .matrix import DeviceMatrix
from .memory import allocate, download, nothing, upload
from .softmax import Labels
from .sparse import DeviceSparse, SparseColumns
from .sweep import ETA, FUSED, LEADING, SQUARES, SUMS, Tiling, sweep_kernel, widest_panel
from .vectors import CudaVector, floats


class Response(NamedTuple):
    """Device vectors. The weights and the offsets are empty if there are none."""

    outcome: Any
    weight: Any
    offset: Any


class Passes:
    """Arguments and results are on the device, and the next pass overwrites a result.

    The first panel of the dense block is read once. Further panels and other blocks are read twice: once to
    add to a vector of linear predictors, and once to multiply a vector of residuals.
    """

    def __init__(self, dense: DeviceMatrix, sparse: DeviceSparse | None, width: int) -> None:
        self._dense, self._sparse, self._width, n_dense = dense, sparse, width, dense.shape[1]
        step = min(max(n_dense, 1), widest_panel(dense.by_rows))
        self._panels = range(0, max(n_dense, 1), step)
        self._tiling = Tiling.of(min(step, n_dense), dense.by_rows, dense.dtype.itemsize)

    def gradient(self, theta: Any, centre: Any, response: Response, curvatures: Any) -> Any:
        """The loss and then the gradient. ``curvatures`` takes the rows' own, unless it is empty."""
        residuals = self._per_row if self._panels[1:] or self._sparse is not None else nothing()
        self._first_panel(theta, centre, response, curvatures, residuals)
        return self._sum_columns(SUMS, self._panels[1:], centre, residuals)

    def with_hessian(self, theta: Any, centre: Any, response: Response) -> tuple[Array, Array]:
        """The same and the Hessian's cells, on the host. There must be no sparse block."""
        residuals = self._per_row if self._panels[1:] else nothing()
        self._first_panel(theta, centre, response, self.spare, residuals)
        self._sweep_columns(SUMS, self._panels[1:], centre, residuals)
        return both_summed(self._partial, partial_grams(self._dense, centre, self.spare))

    def residuals(self, theta: Any, centre: Any, response: Response) -> Any:
        """In a vector of their own."""
        self._first_panel(theta, centre, response, nothing(), out := allocate((self._dense.shape[0],)))
        return out

    def margins(self, theta: Any, centre: Any, offset: Any, out: Any = None) -> Any:
        return self._add_eta(theta, centre, offset, self._panels, self._per_row if out is None else out)

    def sums(self, factors: Any, centre: Any, mode: int = SUMS) -> Array:
        """Of each column, times the rows' factors, on the host."""
        return download(self._sum_columns(mode, self._panels, centre, factors))[1:]

    def outline(self, weights: Any, centre: Any) -> Array:
        return np.array([self.sums(weights, centre, mode) for mode in (SUMS, SQUARES)])

    def _first_panel(self, theta: Any, centre: Any, response: Response, curvatures: Any, residuals: Any) -> None:
        earlier = self._add_eta(theta, centre, response.offset, self._panels[1:], residuals)
        self._sweep(FUSED, 0, theta, centre, earlier, response.outcome, response.weight, residuals, curvatures)

    def _add_eta(self, theta: Any, centre: Any, earlier: Any, panels: range, out: Any) -> Any:
        if self._sparse is not None:
            self._sparse.add_eta(theta, 1 + self._dense.shape[1], earlier, out)
            earlier = out
        for first in panels:
            self._sweep(ETA, first, theta, centre, earlier, nothing(np.uint8), nothing(), out, nothing())
            earlier = out
        return earlier

    def _sweep_columns(self, mode: int, panels: range, centre: Any, factors: Any) -> None:
        for first in panels:
            self._sweep(mode, first, nothing(), centre, factors, nothing(np.uint8), nothing(), nothing(), nothing())

    def _sum_columns(self, mode: int, panels: range, centre: Any, factors: Any) -> Any:
        self._sweep_columns(mode, panels, centre, factors)
        add_rows(self._partial, nothing(ndim=2), self._sums)
        if self._sparse is not None:
            self._sparse.columns.sums(factors, mode == SQUARES, self._sums, LEADING + self._dense.shape[1])
        return self._sums

    def _sweep(self, mode: int, first: int, *vectors: Any) -> None:
        n_rows, n_dense = self._dense.shape
        stop = min(n_dense, first + self._panels.step)
        kernel = sweep_kernel(self._tiling.narrowed(stop - first), mode)
        kernel(self._dense.array, n_rows, first, stop, *vectors, self._partial)

    @cached_property
    def _partial(self) -> Any:
        return allocate((sweep_kernel(self._tiling, FUSED).blocks, LEADING + self._dense.shape[1]))

    @cached_property
    def _sums(self) -> Any:
        return allocate((1 + self._width,))

    @cached_property
    def _per_row(self) -> Any:
        return allocate((self._dense.shape[0],))

    @cached_property
    def spare(self) -> Any:
        """A second vector of the rows, which no pass touches unless it is handed it."""
        return allocate((self._dense.shape[0],))


class CudaBackend(Backend):
    def __init__(self, rows: Rows, threads: int | None = None) -> None:
        super().__init__(rows, threads)
        design = rows.design
        self._dense = DeviceMatrix.of(design.dense)
        self._sparse = None if design.sparse is None else DeviceSparse(design.sparse)
        self._passes = Passes(self._dense, self._sparse, design.width)
        self._theta, self._centre = _Mirror(design.width), _Mirror(design.n_dense)

    def rebind(self, rows: Rows) -> Backend:
        twin = copy(self)
        twin.rows = rows
        vars(twin).pop("_response", None)
        return twin

    @cached_property
    def _response(self) -> Response:
        """Offsets for each class stay on the device only if they make one run. Otherwise each pass sends them."""
        outcome, offset = self.rows.outcome, self.rows.offset
        is_too_large = offset is not None and offset.ndim > 1 and offset.size > RUN_CELLS
        return Response(
            CudaVector.of(outcome).array, floats(self.rows.weight), floats(None if is_too_large else offset)
        )

    def evaluate(self, theta: Array, centre: Array, order: Order = GRADIENT) -> Sums:
        if order == HESSIAN and self._sparse is None:
            sums, cells = self._passes.with_hessian(self._theta(theta), self._centre(centre), self._response)
            return Sums(float(sums[0]), sums[1:], cells.reshape(theta.size, theta.size))
        curvatures = nothing() if order == GRADIENT else self._passes.spare
        sums = download(self._passes.gradient(self._theta(theta), self._centre(centre), self._response, curvatures))
        return Sums(float(sums[0]), sums[1:], None if order == GRADIENT else self._gram(curvatures, centre, order))

    def margins(self, theta: Array, centre: Array) -> Array:
        return download(self._passes.margins(self._theta(theta), self._centre(centre), nothing()))

    def largest_move(self, step: Array, centre: Array, start: Array | None) -> float:
        passes, middles, eta = self._passes, self._centre(centre), nothing()
        if start is not None:
            eta = passes.margins(self._theta(start), middles, self._response.offset, out=passes.spare)
        moves, sizes = passes.margins(self._theta(step), middles, nothing()), allocate((largest_of.blocks,))
        largest_of(moves, self._response.weight, eta, SATURATED, sizes)
        return float(download(sizes).max())

    def gram(self, weights: Array | None, centre: Array, order: Order = HESSIAN) -> Array:
        return self._gram(self._per_row(weights), centre, order)

    def gram_times(self, weights: Array | None, centre: Array, vector: Array) -> Array:
        middles = self._centre(centre)
        moves = CudaVector(self._passes.margins(self._theta(vector), middles, nothing()))
        moves = moves if weights is None else moves.scaled(CudaVector(floats(weights)))
        return self._passes.sums(moves.array, middles)

    def residuals(self, theta: Array, centre: Array) -> CudaVector:
        """Each row's, without its weight."""
        unweighted = self._response._replace(weight=nothing())
        return CudaVector(self._passes.residuals(self._theta(theta), self._centre(centre), unweighted))

    def border(self, weights: Array, centre: Array, columns: Array) -> Array:
        return self._border(self._per_row(weights), centre, columns)

    def squared_lengths(self, root: Array, centre: Array) -> Array:
        if not root.shape[1]:
            return np.zeros(self.rows.design.n_rows)
        work, directions = self._class_pass(centre, root.shape[1]), floats(root)
        return np.concatenate([work.squared_margins(directions, run) for run in work.runs(ALL)])

    def group_sums(self, factors: Array, centre: Array, groups: Array, n_groups: int) -> BlockMatrix:
        if self._sparse is not None:  # its sums must stay sparse, and it came from the host
            return super().group_sums(factors, centre, groups, n_groups)
        members, X = SparseColumns(summing(groups, 1.0, n_groups).T), self._dense.array
        by_class = factors.reshape(len(factors), -1).T
        sums = [download(members.times_dense(self._per_row(own), X, self._centre(centre))) for own in by_class]
        return BlockMatrix([np.stack(sums, axis=1).reshape(n_groups, -1)])

    def descend(self, theta: Array, descent: Descent, epochs: int) -> tuple[Array, Array]:
        """Launches only: nothing is copied, and the host does not wait, until the last epoch is queued."""
        slopes, origin = floats(theta), self._centre(np.zeros(self.rows.design.n_dense))
        constants, history = upload(np.array(descent[:3])), allocate((epochs,))
        for epoch in range(epochs):
            sums = self._passes.gradient(slopes, origin, self._response, nothing())
            advance(slopes, sums, constants, float(descent.total_weight), history, epoch)
        return download(slopes), download(history)

    def softmax(self, theta: Array, centre: Array, order: Order = GRADIENT) -> Sums:
        work, slopes = self._class_pass(centre, theta.shape[1]), floats(theta)
        return reduce(Sums.plus, (work.softmax(slopes, run, self._labels(run), order) for run in work.runs(ALL)))

    def class_margins(self, theta: Array, centre: Array, run: slice) -> Array:
        work, slopes = self._class_pass(centre, theta.shape[1]), floats(theta)
        pieces = [download(work.margins(slopes, piece)) for piece in work.runs(run)]
        return np.concatenate([np.empty(0), *pieces]).reshape(-1, work.n_classes)

    def class_sums(self, values: Array, centre: Array, run: slice) -> Array:
        work, first = self._class_pass(centre, values.shape[1]), run.indices(self.rows.design.n_rows)[0]
        total = np.zeros((self.rows.design.width, work.n_classes))
        for piece in work.runs(run):
            total += work.sums(floats(values[piece.start - first : piece.stop - first]), piece)
        return total

    def class_largest_move(self, step: Array, centre: Array, start: Array | None) -> float:
        """As `largest_move`, for the difference between two of a row's linear predictors."""
        work, given = self._class_pass(centre, step.shape[1]), (floats(step), floats(start))
        return float(np.max([work.largest_move(*given, run, self._labels(run)) for run in work.runs(ALL)]))

    def class_hessian_times(self, theta: Array, centre: Array, direction: Array) -> Array:
        work, given = self._class_pass(centre, theta.shape[1]), (floats(theta), floats(direction))
        return np.asarray(sum(work.hessian_times(*given, run, self._labels(run)) for run in work.runs(ALL)))

    def softmax_with_pairs(self, theta: Array, centre: Array, columns: Array) -> Sums:
        """In the Hessian's place is a `gram` matrix of the ones and these dense columns for each pair of classes.

        A row's weight is multiplied by both its probabilities. The pairs are in the order of ``np.tril_indices``.
        """
        work, slopes, width = self._class_pass(centre, theta.shape[1]), floats(theta), 1 + columns.size
        chosen = self._dense, work.centre
        if columns.size < self._dense.shape[1]:
            chosen = self._dense.gathered(ALL, columns, self._dense.dtype), floats(centre[columns])
        sums = reduce(
            Sums.plus, (work.with_pair_grams(slopes, run, self._labels(run), *chosen) for run in work.runs(ALL))
        )
        return sums._replace(hessian=np.asarray(sums.hessian).reshape(-1, width, width))

    def _class_pass(self, centre: Array, n_classes: int) -> ClassPass:
        return ClassPass(self._dense, self._sparse, self.rows.design.width, self._centre(centre), n_classes)

    def _labels(self, run: range) -> Labels:
        outcome, weight, offset = self._response
        if self.rows.offset is None or offset.size:
            return Labels(outcome, weight, offset)
        return Labels(outcome, weight, floats(self.rows.offset[run.start : run.stop]))

    def _per_row(self, weights: Array | None) -> Any:
        if isinstance(weights, CudaVector):
            return floats(weights)
        values = np.ones(self.rows.design.n_rows) if weights is None else np.asarray(weights, np.float64)
        return upload(values, into=self._passes.spare)

    def _gram(self, weights: Any, centre: Array, order: Order) -> Array:
        design = self.rows.design
        if order == DIAGONAL:
            return self._passes.outline(weights, self._centre(centre))
        whole = self._border(weights, centre, np.arange(design.centrable.stop, design.width))
        return whole if self._sparse is None else np.where(np.tri(design.width, dtype=bool), whole, whole.T)

    def _border(self, weights: Any, centre: Array, columns: Array) -> Array:
        middles, first = self._centre(centre), self.rows.design.centrable.stop
        corner = download(summed(partial_grams(self._dense, middles, weights))).reshape(first, first)
        if self._sparse is None:
            return corner
        edge = download(self._sparse.columns.times_dense(weights, self._dense.array, middles)).reshape(-1, first)
        return np.block([[corner, edge[columns - first].T], [edge, self._sparse.products(weights, columns - first).T]])


class _Mirror:
    """A vector on the device that is copied there only when it has changed."""

    def __init__(self, size: int) -> None:
        self._array, self._bytes = allocate((size,)), b""

    def __call__(self, values: Array) -> Any:
        values = np.asarray(values, np.float64)
        if (given := values.tobytes()) != self._bytes:
            upload(values, into=self._array)
            self._bytes = given
        return self._array
