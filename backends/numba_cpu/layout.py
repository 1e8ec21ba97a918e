"""How a design is shown to the kernels: its blocks as flat arrays, cut into spans and tiles."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..protocol import Order
from ..rows import Array, Columns, Design
from .column_major import ColumnMajor
from .narrow import Narrow
from .row_major import RowMajor
from .simd import LANES

# A hand-over to another thread costs about as much as reading this many cells.
_SMALLEST_SPAN = 250_000
# Between these two, a pass is cut into _SPANS spans. The larger takes under a tenth of a second.
_LARGEST_SPAN = 50_000_000
_SPANS = 64


class Layout:
    def __init__(self, design: Design) -> None:
        self._design = design
        self._dense = dense = _dense_block(design.dense)
        self._entries = entries = None if design.sparse is None else _sparse_block(design.sparse)
        #: Designs of the same kind can share compiled kernels.
        self.kind = (
            None if dense is None else (type(dense), dense.values.dtype, isinstance(dense, Narrow) and dense.places),
            None if entries is None else (entries[0].dtype, entries[1].dtype),
        )
        self._spans: dict[str, list[tuple[int, int, int]]] = {}

    def blocks(self, tile: int) -> tuple[Any, Any]:
        """The dense and sparse blocks, for one thread's use."""
        if isinstance(self._dense, Narrow):
            return Narrow(*self._dense[:2], np.empty(tile * LANES + LANES)), self._entries
        return self._dense, self._entries

    def spans(self, order: Order) -> list[tuple[int, int, int]]:
        """(first row, end, rows in a tile) for each task. The thread count has no say in them."""
        if order not in self._spans:
            n_rows, tile = self._design.n_rows, self._tile(order)
            step = -(-n_rows // (self._count_spans(order) * LANES)) * LANES
            self._spans[order] = [(start, min(start + step, n_rows), tile) for start in range(0, n_rows, step)]
        return self._spans[order]

    def _count_spans(self, order: Order) -> int:
        design = self._design
        work, output = design.stored + 4 * design.n_rows, design.width
        if order == "hessian":  # a product from cache costs a sixteenth of a cell from memory
            work, output = work + design.stored**2 // (32 * design.n_rows), design.width**2 // 4
        # Each span clears and adds a whole output, which must stay a small part of its work.
        count = max(min(work // _SMALLEST_SPAN, _SPANS), work // _LARGEST_SPAN)
        count = min(count, work // (16 * output + 1))
        return max(1, count - count % 2)

    def _tile(self, order: Order) -> int:
        """Rows in a tile: a multiple of `LANES`, and under 1,024 for the sake of `link`."""
        design = self._design
        if order == "hessian":  # long enough to pay for touching the whole Hessian
            return 128
        if isinstance(self._dense, ColumnMajor) and self._entries is None:  # long runs of each column
            return 128 if order == "outline" else 1008 if design.dense.dtype.itemsize == 4 else 512
        row_bytes = design.n_dense * design.dense.dtype.itemsize + 12 * (
            design.stored // design.n_rows - design.n_dense
        )
        fewest = 64 if isinstance(self._dense, ColumnMajor) else LANES
        return min(128, max(fewest, 24_000 // (row_bytes + 1) // LANES * LANES))  # within the first-level cache


def flat(values: Array, dtype: Any = None) -> Array:
    """Contiguous and aligned, as kernels take every array to be. One that is so already is not copied."""
    values = np.ascontiguousarray(values, dtype)
    return values if values.flags.aligned else values.copy()


def _dense_block(dense: Any) -> RowMajor | ColumnMajor | Narrow | None:
    n_rows, width = dense.shape
    if width == 0:
        return None
    size = dense.dtype.itemsize
    if isinstance(dense, Columns):
        addresses = np.array([column.ctypes.data for column in dense.columns], np.int64)
        return ColumnMajor(dense.columns[0], (addresses - addresses[0]) // size)
    if not dense.flags.aligned:  # kernels count in cells, and a record array's strides may be no whole number of them
        return _dense_block(dense.copy())
    if dense.strides[1] == size and width >= LANES:
        return RowMajor(dense[0], dense.strides[0] // size)
    if dense.strides[0] == size or (n_rows == 1 and width == 1):
        return ColumnMajor(dense[:, 0], np.arange(width, dtype=np.int64) * (dense.strides[1] // size))
    if dense.flags.c_contiguous:
        return Narrow(dense.ravel(), tuple(range(width)), np.empty(0))
    return _dense_block(dense.copy())


def _sparse_block(matrix: Any) -> tuple[Array, Array, Array]:
    """The values, columns and row starts, with both index arrays of one unsigned type."""
    signed = np.promote_types(matrix.indices.dtype, matrix.indptr.dtype)
    columns, row_starts = (flat(part, signed).view(f"u{signed.itemsize}") for part in (matrix.indices, matrix.indptr))
    return flat(matrix.data), columns, row_starts
