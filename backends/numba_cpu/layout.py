"""How a design is shown to the kernels: its blocks as flat arrays, cut into spans and tiles."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..arrays import Array, Columns, flat
from ..blocks import Codes
from ..protocol import GRADIENT, HESSIAN, Order
from ..rows import Design
from .column_major import ColumnMajor
from .narrow import Narrow
from .row_major import RowMajor
from .simd import LANES

# A hand-over to another thread costs about as much as reading this many cells.
_SMALLEST_SPAN = 250_000
# Between these two, a pass is cut into _SPANS spans. The larger takes under a tenth of a second.
_LARGEST_SPAN = 50_000_000
_SPANS = 64
_WORK_PER_OUTPUT = 16  # each span clears and adds a whole output, which must stay a small part of its work
_FIRST_LEVEL_CACHE = 24_000  # bytes of it that a tile may take
_TILE = 128  # rows: enough to pay for touching the whole Hessian
_LONG_TILE = {4: 1008, 8: 512}  # rows, by the bytes in a cell, where each column should be read in long runs


class Layout:
    def __init__(self, design: Design) -> None:
        self._design = design
        self._dense = dense = _dense_block(design.dense)
        self._entries = entries = _sparse_block(design)
        #: Kernels take the code that stands for no column as one more column, whose coefficient is zero.
        self.spare_columns = int(entries is not None and entries[0] is None)
        #: Designs of the same kind can share compiled kernels.
        self.kind = (
            None if dense is None else (type(dense), dense.values.dtype, isinstance(dense, Narrow) and dense.places),
            None if entries is None else (None if entries[0] is None else entries[0].dtype, entries[1].dtype),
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
        if order == HESSIAN:  # a product from cache costs a sixteenth of a cell from memory
            work, output = work + design.stored**2 // (32 * design.n_rows), design.width**2 // 4
        count = max(min(work // _SMALLEST_SPAN, _SPANS), work // _LARGEST_SPAN)
        count = min(count, work // (_WORK_PER_OUTPUT * output + 1))
        return max(1, count - count % 2)

    def _tile(self, order: Order) -> int:
        """Rows in a tile: a multiple of `LANES`, and under 1,024 for the sake of `loss.derivatives`."""
        design = self._design
        by_columns, size = isinstance(self._dense, ColumnMajor), design.dense.dtype.itemsize
        if by_columns and self._entries is None and order == GRADIENT:
            return _LONG_TILE[size]
        if order == HESSIAN or (by_columns and self._entries is None):
            return _TILE
        row_bytes = design.n_dense * size + 12 * (design.stored // design.n_rows - design.n_dense)  # value and index
        fewest = _TILE // 2 if by_columns else LANES
        return min(_TILE, max(fewest, _FIRST_LEVEL_CACHE // (row_bytes + 1) // LANES * LANES))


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


def _sparse_block(design: Design) -> tuple[Array | None, Array, Array | None, int] | None:
    """The blocks after the dense one, as `sparse` takes them. Any mix of blocks can go as one CSR array."""
    if len(design.blocks) == 2 and isinstance(block := design.blocks[1], Codes):
        return None, flat(block.codes).ravel().view(f"u{block.codes.itemsize}"), None, block.codes.shape[1]
    if (matrix := design.sparse) is None:
        return None
    signed = np.promote_types(matrix.indices.dtype, matrix.indptr.dtype)
    columns, row_starts = (flat(part, signed).view(f"u{signed.itemsize}") for part in (matrix.indices, matrix.indptr))
    return flat(matrix.data), columns, row_starts, 0
