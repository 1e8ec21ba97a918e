"""A dense block on the device, which may be an array that CuPy, PyTorch or another library has put there."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numba import float64, int64, uint64

from ..arrays import ALL, Array, Columns, Index, Matrix, OnDevice
from .memory import allocate, download, nothing, upload
from .runtime import CudaKernel, card_of, cuda, current_card
from .vectors import CudaVector


class DeviceMatrix(OnDevice):
    def __init__(self, array: Any) -> None:
        self.array, self.dtype = array, np.dtype(array.dtype)
        self.shape = (int(array.shape[0]), int(array.shape[1]))
        self.by_rows = abs(array.strides[1]) <= abs(array.strides[0])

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
        taken = self.gathered(rows, columns, self.dtype)
        return taken if all(taken.shape) else np.empty(taken.shape, self.dtype)

    def gathered(self, rows: Index, columns: Index, dtype: Any) -> DeviceMatrix:
        """A copy, in row-major order."""
        (n_rows, *by_row), (width, *by_column) = map(_places, (rows, columns), self.shape)
        out = allocate((n_rows, width), dtype)
        if out.size:
            gather(self.array, *by_row, *by_column, out)
        return DeviceMatrix(out)

    def rows_with_nan(self, or_infinity: bool) -> Array:
        marks = upload(np.zeros(self.shape[0], np.uint8))
        mark_rows(self.array, self.by_rows, or_infinity, marks)
        return download(marks).view(bool)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        is_contiguous = self.array.is_c_contiguous() or self.array.is_f_contiguous()
        return np.asarray(download((self if is_contiguous else self.gathered(ALL, ALL, self.dtype)).array), dtype)


def _places(index: Index, size: int) -> tuple[int, Any, int, int]:
    """How many there are. Then a list of them on the device, or else the start and step of a range."""
    if isinstance(index, slice):
        span = range(size)[index]
        return len(span), nothing(np.int64), span.start, span.step
    placed = index.array if isinstance(index, CudaVector) else upload(index.astype(np.int64, copy=False))
    return index.size, placed, 0, 0


@CudaKernel
def gather(source: Any, rows: Any, top: Any, down: Any, columns: Any, left: Any, across: Any, out: Any) -> None:
    """``out[:] = source[rows][:, columns]``, in ``out``'s dtype. See `_places`."""
    for cell in range(int64(cuda.grid(1)), out.size, int64(cuda.gridsize(1))):
        row, column = cell // out.shape[1], cell % out.shape[1]
        from_row = rows[row] if rows.size else top + row * down
        out[row, column] = source[from_row, columns[column] if columns.size else left + column * across]


@CudaKernel
def mark_rows(X: Any, by_rows: Any, or_infinity: Any, marks: Any) -> None:
    """Threads that meet in a row all write the same mark, so their order does not matter."""
    length = X.shape[1] if by_rows else X.shape[0]
    for cell in range(int64(cuda.grid(1)), X.size, int64(cuda.gridsize(1))):
        row, column = (cell // length, cell % length) if by_rows else (cell % length, cell // length)
        value = float64(X[uint64(row), uint64(column)])
        if value != value or (or_infinity and abs(value) == math.inf):
            marks[row] = 1


_VECTOR_TYPES = [np.dtype(code) for code in "?bhiqBHIQefd"]  # booleans, integers and floats, in the native byte order


def adopt(foreign: Any) -> DeviceMatrix:
    """Where it lies, if it is float32 or float64."""
    array = _wrapped(foreign)
    if (card := card_of(array)) != (current := current_card()):
        raise ValueError(
            f"X is on GPU {card}, but the current one is GPU {current}; move X, or make the call inside "
            f"`with torch.cuda.device({card})`, `cupy.cuda.Device({card})` or `numba.cuda.gpus[{card}]`"
        )
    matrix = DeviceMatrix(array)
    if matrix.dtype.kind not in "biuf":
        raise ValueError(f"X must hold real numbers, but its dtype is {matrix.dtype}")
    if matrix.dtype in (np.float32, np.float64):
        return matrix
    return matrix.gathered(ALL, ALL, np.float32 if matrix.dtype.itemsize <= 2 else np.float64)


def adopt_vector(values: Any) -> CudaVector | None:
    """Real numbers from the host, or from the current card, where they stay. None for anything else."""
    array = values if isinstance(values, np.ndarray) else _wrapped(values)
    if array.ndim != 1 or not array.size or array.dtype not in _VECTOR_TYPES:
        return None
    if isinstance(values, np.ndarray):
        return CudaVector.of(values)
    return CudaVector(array) if card_of(array) == current_card() else None


def copied_to_host(foreign: Any) -> Array:
    return download(_wrapped(foreign))


def _wrapped(foreign: Any) -> Any:
    """PyTorch does not say which stream is writing an array, so this waits for them all."""
    array = cuda.from_cuda_array_interface({**foreign.__cuda_array_interface__, "stream": None}, owner=foreign)
    cuda.synchronize()
    return array
