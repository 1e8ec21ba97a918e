"""`CudaBackend`: which kernels a pass launches, and in what order."""

from __future__ import annotations

from copy import copy
from functools import reduce
from typing import Any

import numpy as np

from ..arrays import ALL, Array
from ..block_matrix import BlockMatrix, summing
from ..caching import cached_property
from ..protocol import DIAGONAL, GRADIENT, HESSIAN, SATURATED, Backend, Descent, Order, Sums
from ..rows import Rows
from .class_passes import RUN_CELLS, ClassPass
from .cross_products import partial_grams
from .kernels import advance, largest_of, summed
from .matrix import DeviceMatrix
from .memory import allocate, download, nothing, upload
from .passes import Passes, Response
from .softmax import Labels
from .sparse import DeviceSparse, SparseColumns
from .vectors import CudaVector, floats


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
