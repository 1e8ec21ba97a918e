"""Dense matrices that are used where they lie, and taking rows and columns from them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from . import threads

Array: TypeAlias = NDArray[Any]
Index: TypeAlias = slice | Array
ALL = slice(0, None)
#: Cells worked on at once, so that temporary arrays stay in cache.
CELLS_IN_CACHE = 1 << 17


class Matrix(ABC):
    """A float32 or float64 matrix that is not one NumPy array."""

    shape: tuple[int, int]
    dtype: np.dtype[Any]

    @abstractmethod
    def take(self, rows: Index, columns: Index) -> Array | Matrix:
        """Some rows and columns. ``np.asarray`` of the result is in host memory."""


class OnDevice(Matrix):
    """A matrix on a GPU. Fetching it takes as long as hundreds of passes over it there."""

    @abstractmethod
    def rows_with_nan(self, or_infinity: bool) -> Array:
        """A mask of the rows."""


class Columns(Matrix):
    """Contiguous columns of one dtype, each in a buffer of its own, as tables keep them."""

    def __init__(self, columns: list[Array]) -> None:
        self.columns = [flat(column) for column in columns]
        self.shape = (len(columns[0]), len(columns))
        self.dtype = columns[0].dtype

    def take(self, rows: Index, columns: Index) -> Array | Columns:
        chosen = [self.columns[position][rows] for position in np.arange(self.shape[1])[columns]]
        return Columns(chosen) if chosen else np.empty((len(self.columns[0][rows]), 0), self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.columns, dtype=dtype).T


def flat(values: Array, dtype: Any = None) -> Array:
    """Contiguous and aligned, as kernels take every array to be. One that is so already is not copied."""
    values = np.ascontiguousarray(values, dtype)
    return values if values.flags.aligned else values.copy()


def take(dense: Array | Matrix, rows: Index, columns: Index) -> Array | Matrix:
    if isinstance(dense, Matrix):
        return dense.take(rows, columns)
    if not (dense.shape[1] or isinstance(rows, slice | np.ndarray)):  # the rows are on a GPU, and can stay there
        return np.empty((len(rows), 0), dense.dtype)
    # NumPy's `take` is several times faster than indexing, but first copies whatever is not in C order.
    if dense.flags.f_contiguous and not dense.flags.c_contiguous:
        return _along(_along(dense.T, columns, 0), rows, 1).T
    return _along(_along(dense, rows, 0), columns, 1)


def _along(matrix: Array, index: Index, axis: int) -> Array:
    if isinstance(index, slice) or not matrix.flags.c_contiguous or matrix.size <= CELLS_IN_CACHE:
        return matrix[:, index] if axis else matrix[index]
    out = np.empty((len(matrix), index.size) if axis else (index.size, matrix.shape[1]), matrix.dtype)

    def gather(run: slice) -> None:
        # In its default mode `take` writes to a buffer and then copies that.
        (matrix[run] if axis else matrix).take(index if axis else index[run], axis, out[run], mode="clip")

    threads.in_runs(gather, len(out), CELLS_IN_CACHE // max(1, out.shape[1]))
    return out
