"""How a design is shown to the kernels: its blocks as flat arrays, cut into spans and tiles."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from ..arrays import Array, Columns, flat
from ..caching import cached_property
from ..protocol import GRADIENT, HESSIAN, Order
from ..rows import Design
from .column_major import ColumnMajor
from .loss import MOST_TALLIED
from .narrow import Narrow
from .row_major import STREAMS, RowMajor
from .simd import LANES
from .sparse import entries_of

NO_VALUES, NO_LABELS = np.empty(0), np.empty(0, np.uint8)
#: A task for a thread: (first row, end, rows in a tile).
Span: TypeAlias = tuple[int, int, int]

# A hand-over to another thread costs about as much as reading this many cells.
_SMALLEST_SPAN = 250_000
# Between these two, a pass is cut into _SPANS spans. The larger takes under a tenth of a second.
_LARGEST_SPAN = 50_000_000
_SPANS = 64
_WORK_PER_OUTPUT = 16  # each span clears and adds a whole output, which must stay a small part of its work
_DENSE_PRODUCTS = 16  # from the cache, in the time of a cell from memory; sparse ones are eight times slower
_FIRST_LEVEL_CACHE = 24_000  # bytes of it that a tile may take
_TILE = 128  # rows: enough to pay for touching the whole Hessian
_LONG_TILE = {4: 1008, 8: 512}  # rows, by the bytes in a cell, where each column should be read in long runs

# The rest are for `epoch`. Up to so many columns, by the bytes in a cell, a processor's prefetcher can follow them all
# at once, and tiles are short. With more columns, tiles are long.
_FEW_COLUMNS = {4: 28, 8: 16}
_SHORT_RUN = 256  # bytes of each column in a short tile, or twice that if a row would not fill a vector
_LONG_RUN = 1024  # the fewest bytes of each column in a long tile
_LONG_TILE_BYTES = 1_000_000  # what a long tile aims for, so that two stay in cache
_FEWEST_TILES = 16  # in a span, since `epoch` takes one step more than it has tiles
_FEWEST_SPANS = 8  # spans are lengthened to hold those tiles only while so many remain, as each occupies one core


class KernelLayout:
    def __init__(self, design: Design) -> None:
        self._design = design
        self._dense = dense = _dense_block(design.dense)
        self.entries = entries = entries_of(design)
        #: Kernels take the code that stands for no column as one more column, whose coefficient is zero.
        self.spare_columns = int(entries is not None and entries[0] is None)
        #: Designs of the same kind can share compiled kernels.
        self.kind: tuple[Any, Any] = (
            None if dense is None else (type(dense), dense.values.dtype, isinstance(dense, Narrow) and dense.places),
            None if entries is None else (None if entries[0] is None else entries[0].dtype, entries[1].dtype),
        )
        #: Places in a span that `epoch` reads at once.
        self.streams = STREAMS if isinstance(dense, RowMajor) else 1
        self._spans: dict[str, list[Span]] = {}

    def blocks(self, tile: int) -> tuple[Any, Any]:
        """The dense and sparse blocks, for one thread's use."""
        if isinstance(self._dense, Narrow):
            return Narrow(*self._dense[:2], np.zeros(tile * LANES)), self.entries
        return self._dense, self.entries

    def plain_dense(self) -> RowMajor | ColumnMajor | None:
        """The dense block, for kernels that take narrow rows like any others."""
        dense = self._dense
        return RowMajor(dense.values, len(dense.places)) if isinstance(dense, Narrow) else dense

    def spans(self, order: Order) -> list[Span]:
        """The thread count has no say in them."""
        if order not in self._spans:
            design, products, output = self._design, 0, self._design.width
            if order == HESSIAN:
                products, output = design.stored**2 // (2 * design.n_rows), design.width**2 // 4
            self._spans[order] = self._cut(products, output, self._tile(order))
        return self._spans[order]

    @cached_property
    def epoch_spans(self) -> list[Span]:
        """Spans of whole tiles, which may leave the last few rows out. There are none unless `epoch` suits the design.

        A design that fits a single span comes from the cache, and would not repay compiling a second kernel.
        """
        usual = len(self.spans(GRADIENT))
        if self.entries is not None or self._dense is None or usual == 1:
            return []
        tile = self._epoch_tile()
        tiles = self._design.n_rows // tile
        count = min(usual, tiles // _FEWEST_TILES // 2 * 2)
        if count < min(usual, _FEWEST_SPANS):
            return []
        return [(tiles * span // count * tile, tiles * (span + 1) // count * tile, tile) for span in range(count)]

    def _epoch_tile(self) -> int:
        width, size = self._design.n_dense, self._design.dense.dtype.itemsize
        if isinstance(self._dense, RowMajor):
            return STREAMS * LANES
        if width <= _FEW_COLUMNS[size]:
            return _SHORT_RUN // size * (2 if width < LANES else 1)
        rows = min(MOST_TALLIED, _LONG_TILE_BYTES // (width * size))
        return max(_LONG_RUN // size, rows // LANES * LANES)

    def border_spans(self, size: int) -> list[Span]:
        """For so many of the Hessian's columns."""
        design = self._design
        return self._cut(design.stored * min(size, design.stored // design.n_rows), design.width * size // 4, _TILE)

    def _cut(self, products: int, output: int, tile: int) -> list[Span]:
        n_rows, stored = self._design.n_rows, self._design.stored
        work = stored + 4 * n_rows + products // (_DENSE_PRODUCTS if 2 * n_rows * self._design.n_dense > stored else 2)
        count = max(min(work // _SMALLEST_SPAN, _SPANS), work // _LARGEST_SPAN)
        count = min(count, work // (_WORK_PER_OUTPUT * output + 1))
        step = -(-n_rows // (max(1, count - count % 2) * LANES)) * LANES
        return [(start, min(start + step, n_rows), tile) for start in range(0, n_rows, step)]

    def _tile(self, order: Order) -> int:
        """Rows in a tile: a multiple of `LANES`, and at most `MOST_TALLIED`."""
        design = self._design
        by_columns, size = isinstance(self._dense, ColumnMajor), design.dense.dtype.itemsize
        if by_columns and self.entries is None and order == GRADIENT:
            return _LONG_TILE[size]
        if order == HESSIAN or (by_columns and self.entries is None):
            return _TILE
        row_bytes = design.n_dense * size + 12 * (design.stored // design.n_rows - design.n_dense)  # value and index
        fewest = _TILE // 2 if by_columns else LANES
        return min(_TILE, max(fewest, _FIRST_LEVEL_CACHE // (row_bytes + 1) // LANES * LANES))


def floats(values: Array | None) -> Array:
    """Kernels take an empty array for none."""
    return NO_VALUES if values is None else flat(values, np.float64)


def response_of(outcome: Array, weight: Array | None, offset: Array | None) -> tuple[Array, Array, Array, Array]:
    """For two classes, as `loss.derivatives` takes it."""
    if outcome.dtype == bool:
        return flat(outcome).view(np.uint8), NO_VALUES, floats(weight), floats(offset)
    return NO_LABELS, floats(outcome), floats(weight), floats(offset)


def add_in_place(total: tuple[float, Array], part: tuple[float, Array]) -> tuple[float, Array]:
    """Two spans' losses and sums."""
    return total[0] + part[0], np.add(total[1], part[1], out=total[1])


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
