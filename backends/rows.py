"""The rows that a backend is given: predictors in two blocks, outcomes, weights and offsets."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from . import threads

Array: TypeAlias = NDArray[Any]
Index: TypeAlias = slice | Array
ALL = slice(None)
_GATHERED_AT_ONCE = 1 << 17  # cells


class Matrix(ABC):
    """A float32 or float64 matrix that is not one NumPy array, and is used where it lies."""

    shape: tuple[int, int]
    dtype: np.dtype[Any]
    on_device = False

    @abstractmethod
    def take(self, rows: Index, columns: Index) -> Array | Matrix:
        """Some rows and columns. ``np.asarray`` of the result is in host memory."""


class Columns(Matrix):
    """Contiguous columns of one dtype, each in a buffer of its own, as tables keep them.

    A column that is strided or unaligned is copied.
    """

    def __init__(self, columns: list[Array]) -> None:
        self.columns = [
            column if column.flags.contiguous and column.flags.aligned else column.copy() for column in columns
        ]
        self.shape = (len(columns[0]), len(columns))
        self.dtype = columns[0].dtype

    def take(self, rows: Index, columns: Index) -> Array | Columns:
        chosen = [self.columns[position][rows] for position in np.arange(self.shape[1])[columns]]
        return Columns(chosen) if chosen else np.empty((len(self.columns[0][rows]), 0), self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.columns, dtype=dtype).T


@dataclass(frozen=True)
class Design:
    """The matrix ``[1 | dense | sparse]``. The column of ones is implicit.

    Vectors of coefficients, gradients and Hessians all follow this order, so position 0 is
    always the intercept's.
    """

    dense: Array | Matrix  # float32 or float64, native byte order, any strides; may have no columns
    sparse: Any = None  # a SciPy CSR array with sorted, distinct indices in each row

    @property
    def n_rows(self) -> int:
        return int(self.dense.shape[0])

    @property
    def n_dense(self) -> int:
        return int(self.dense.shape[1])

    @property
    def width(self) -> int:
        return 1 + self.n_dense + (0 if self.sparse is None else int(self.sparse.shape[1]))

    @property
    def stored(self) -> int:
        return self.n_rows * self.n_dense + (0 if self.sparse is None else int(self.sparse.nnz))

    @property
    def on_device(self) -> bool:
        return isinstance(self.dense, Matrix) and self.dense.on_device

    def take(self, rows: Index) -> Design:
        return Design(_take(self.dense, rows, ALL), None if self.sparse is None else self.sparse[rows])

    def select(self, positions: Array) -> Design:
        """Keep the columns at these ascending positions. The ones stay in any case."""
        first_sparse = 1 + self.n_dense
        dense = positions[(positions > 0) & (positions < first_sparse)] - 1
        sparse = positions[positions >= first_sparse] - first_sparse
        return Design(_take(self.dense, ALL, dense), self.sparse[:, sparse] if sparse.size else None)

    def slices(self, cells: int = 1 << 17) -> Iterator[slice]:
        """Runs of rows with about this many stored cells each, which bounds temporary arrays."""
        step = max(64, max(cells, self.width) * self.n_rows // max(1, self.stored + self.n_rows))
        return (slice(start, start + step) for start in range(0, self.n_rows, step))

    def centred(self, centre: Array) -> Array:
        """``[1 | dense - centre]`` in float64. For a few rows at a time."""
        cells = np.asarray(self.dense)
        is_by_rows = self.n_dense > 16 and cells.strides[1] < cells.strides[0]  # NumPy is slow along short rows
        matrix = np.empty((self.n_rows, 1 + self.n_dense), order="C" if is_by_rows else "F")
        matrix[:, 0] = 1.0
        np.subtract(cells, centre, out=matrix[:, 1:])
        return matrix

    def explicit(self, centre: Array) -> Any:
        """The whole design in float64: an array, or a CSR array if there is a sparse block."""
        if self.sparse is None:
            return self.centred(centre)
        from scipy.sparse import csr_array, hstack

        return hstack([csr_array(self.centred(centre)), self.sparse], format="csr")


@dataclass(frozen=True)
class Rows:
    design: Design
    outcome: Array  # bool; or float64, the share of each row's trials that are events
    weight: Array | None = None  # float64, trials included
    offset: Array | None = None  # float64

    def take(self, rows: Index) -> Rows:
        weight, offset = take_optional(self.weight, rows), take_optional(self.offset, rows)
        return Rows(self.design.take(rows), self.outcome[rows], weight, offset)

    def weights(self) -> Array:
        return np.ones(len(self.outcome)) if self.weight is None else self.weight


def take_optional(values: Array | None, rows: Index) -> Array | None:
    return None if values is None else values[rows]


def _take(dense: Array | Matrix, rows: Index, columns: Index) -> Array | Matrix:
    if isinstance(dense, Matrix):
        return dense.take(rows, columns)
    # `take` is several times faster than indexing, but first copies whatever is not in C order.
    if dense.flags.f_contiguous and not dense.flags.c_contiguous:
        return _along(_along(dense.T, columns, 0), rows, 1).T
    return _along(_along(dense, rows, 0), columns, 1)


def _along(matrix: Array, index: Index, axis: int) -> Array:
    if isinstance(index, slice) or not matrix.flags.c_contiguous or matrix.size <= _GATHERED_AT_ONCE:
        return matrix[:, index] if axis else matrix[index]
    out = np.empty((len(matrix), index.size) if axis else (index.size, matrix.shape[1]), matrix.dtype)
    step = max(1, _GATHERED_AT_ONCE // max(1, out.shape[1]))

    def gather(start: int) -> None:
        run = slice(start, start + step)
        # In its default mode `take` writes to a buffer and then copies that.
        (matrix[run] if axis else matrix).take(index if axis else index[run], axis, out[run], mode="clip")

    threads.each(gather, range(0, max(1, len(out)), step), None)
    return out
