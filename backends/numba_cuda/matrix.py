"""The blocks of a design, on the device."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..arrays import ALL, Array, Columns, Index, Matrix
from .class_sparse import sparse_margins, sparse_sums
from .kernels import gather, segment_dots, segment_sums, summed
from .runtime import allocate, cuda, download, launch, upload

# The most entries of one sparse column that one thread sums. An indicator can have millions.
_PIECE = 256
# With many classes, each piece of the rows has a whole gradient of its own. Together they get 64 MiB.
_MOST_PARTIAL_SUMS = 1 << 23


class DeviceMatrix(Matrix):
    on_device = True

    def __init__(self, array: Any) -> None:
        self.array, self.dtype = array, np.dtype(array.dtype)
        self.shape = (int(array.shape[0]), int(array.shape[1]))
        self.by_rows = abs(array.strides[1]) <= abs(array.strides[0])

    @classmethod
    def adopt(cls, foreign: Any) -> DeviceMatrix:
        matrix = cls(cuda.as_cuda_array(foreign))
        if matrix.dtype.kind not in "biuf":
            raise ValueError(f"X must hold real numbers, but its dtype is {matrix.dtype}")
        if matrix.dtype in (np.float32, np.float64):
            return matrix
        return matrix._gather(ALL, ALL, np.float32 if matrix.dtype.itemsize <= 2 else np.float64)

    @classmethod
    def of(cls, dense: Array | Matrix) -> DeviceMatrix:
        if isinstance(dense, DeviceMatrix):
            return dense
        if not isinstance(dense, Columns):
            return cls(upload(np.asarray(dense)))
        array = allocate(dense.shape, dense.dtype, "F")
        for position, column in enumerate(dense.columns):
            upload(column, into=array[:, position])
        return cls(array)

    def take(self, rows: Index, columns: Index) -> Array | DeviceMatrix:
        taken = self._gather(rows, columns, self.dtype)
        return taken if all(taken.shape) else np.empty(taken.shape, self.dtype)

    def _gather(self, rows: Index, columns: Index, dtype: Any) -> DeviceMatrix:
        indices = [
            np.arange(*index.indices(size), dtype=np.int64) if isinstance(index, slice) else index.astype(np.int64)
            for index, size in zip((rows, columns), self.shape, strict=True)
        ]
        out = allocate((indices[0].size, indices[1].size), dtype)
        if out.size:
            launch(gather, self.array, *map(upload, indices), out)
        return DeviceMatrix(out)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        is_contiguous = self.array.is_c_contiguous() or self.array.is_f_contiguous()
        return np.asarray(download((self if is_contiguous else self._gather(ALL, ALL, self.dtype)).array), dtype)


class DeviceSparse:
    """A sparse block, kept both by rows and by columns, so that neither of its products needs atomics."""

    def __init__(self, matrix: Any) -> None:
        self._by_rows = [upload(part) for part in (matrix.data, matrix.indices, matrix.indptr)]
        columns = matrix.tocsc()
        counts = -(-np.diff(columns.indptr) // _PIECE)
        first_pieces = np.r_[0, np.cumsum(counts)]
        within = np.arange(first_pieces[-1]) - np.repeat(first_pieces[:-1], counts)
        starts = np.r_[np.repeat(columns.indptr[:-1], counts) + within * _PIECE, columns.nnz]
        self._by_pieces = [
            upload(part) for part in (columns.data, columns.indices, starts.astype(columns.indptr.dtype))
        ]
        self._first_pieces, self._piece_sums = upload(first_pieces), allocate((starts.size - 1,))
        self._by_columns = [*self._by_pieces[:2], upload(columns.indptr)]
        self._width, self._nothing = int(matrix.shape[1]), allocate((0,))

    def add_eta(self, theta: Any, first: int, earlier: Any, out: Any) -> None:
        launch(segment_dots, *self._by_rows, theta, first, False, earlier, out)

    def sum_columns(self, factors: Any, squared: bool, out: Any, first: int) -> None:
        launch(segment_dots, *self._by_pieces, factors, 0, squared, self._nothing, self._piece_sums)
        launch(segment_sums, self._piece_sums, self._first_pieces, out, first)

    def class_margins(self, theta: Any, first: int, n_classes: int, run: range, earlier: Any) -> Any:
        """Adds to ``earlier`` in place, unless that is empty. The block's coefficients start at row ``first``."""
        out = earlier if earlier.size else allocate((len(run) * n_classes,))
        launch(sparse_margins, *self._by_rows, run.start, theta, first, n_classes, earlier, out)
        return out

    def class_sums(self, factors: Any, n_classes: int, run: range, squared: bool) -> Any:
        n_sums = self._width * n_classes
        partial = allocate((max(1, min(-(-len(run) // _PIECE), _MOST_PARTIAL_SUMS // n_sums)), n_sums))
        launch(sparse_sums, *self._by_columns, run.start, len(run), factors, n_classes, squared, partial)
        return summed(partial)
