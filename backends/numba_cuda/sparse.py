"""A sparse block on the device, and its products with itself."""

from __future__ import annotations

from typing import Any

from numba import float64, int64, uint64

from ..arrays import Array
from .class_sparse import sparse_margins, sparse_sums
from .compiler import Kernel
from .kernels import summed
from .memory import allocate, download, upload
from .runtime import cuda
from .segments import SparseColumns, cut, lanes_for, segment_dots, segment_sums

# A thread sums a piece of the rows or of a column into cells of its own. So that there are many, pieces are short.
_ROWS_IN_PIECE, _ENTRIES_IN_PIECE = 256, 16
# But all the pieces' cells together get only 64 MiB in a gradient of many classes, and 256 MiB in a Hessian.
_MOST_PARTIAL_SUMS, _MOST_PARTIAL_PRODUCTS = 1 << 23, 1 << 25


class DeviceSparse:
    """It is kept both by rows and by columns."""

    def __init__(self, matrix: Any) -> None:
        self._by_rows = [upload(part) for part in (matrix.data, matrix.indices, matrix.indptr)]
        self.columns, self._lanes = SparseColumns(matrix.tocsc()), lanes_for(matrix.nnz, matrix.shape[0])

    def add_eta(self, theta: Any, first: int, earlier: Any, out: Any) -> None:
        segment_dots(*self._by_rows, self._lanes, theta, first, False, earlier, out)

    def products(self, weights: Any, chosen: Array) -> Array:
        """These rows of the block's weighted Gram matrix."""
        columns, width = self.columns, self.columns.width
        starts, ends = columns.bounds[chosen], columns.bounds[chosen + 1]
        longest = max(_ENTRIES_IN_PIECE, int((ends - starts).sum()) * width // _MOST_PARTIAL_PRODUCTS)
        begins, ends, firsts = cut(starts, ends, longest)
        partial, total = allocate((begins.size * width,)), allocate((chosen.size * width,))
        clear(partial)
        pieces = (columns.values, columns.rows, upload(begins), upload(ends))
        piece_products(*pieces, *self._by_rows, weights, width, partial)
        segment_sums(partial, upload(firsts), width, lanes_for(begins.size, chosen.size), total, 0)
        return download(total).reshape(chosen.size, width)

    def class_margins(self, theta: Any, first: int, n_classes: int, run: range, earlier: Any) -> Any:
        """Adds to ``earlier`` in place, unless that is empty. The block's coefficients start at row ``first``."""
        out = earlier if earlier.size else allocate((len(run) * n_classes,))
        sparse_margins(*self._by_rows, run.start, theta, first, n_classes, earlier, out)
        return out

    def class_sums(self, factors: Any, n_classes: int, run: range, squared: bool) -> Any:
        columns, n_sums = self.columns, self.columns.width * n_classes
        partial = allocate((max(1, min(-(-len(run) // _ROWS_IN_PIECE), _MOST_PARTIAL_SUMS // n_sums)), n_sums))
        entries = (columns.values, columns.rows, columns.starts)
        sparse_sums(*entries, run.start, len(run), factors, n_classes, squared, partial)
        return summed(partial)


@Kernel
def clear(cells: Any) -> None:
    for cell in range(int64(cuda.grid(1)), cells.size, int64(cuda.gridsize(1))):
        cells[cell] = 0.0


@Kernel
def piece_products(
    column_values: Any,
    rows: Any,
    begins: Any,
    ends: Any,
    row_values: Any,
    columns: Any,
    row_starts: Any,
    weights: Any,
    width: Any,
    partial: Any,
) -> None:
    """Each piece of a column adds up the rows that it has an entry in, times that entry and their weight."""
    # Neighbouring pieces go to different blocks, so that a few of them still use the whole card.
    first = int64(cuda.threadIdx.x) * int64(cuda.gridDim.x) + int64(cuda.blockIdx.x)
    for piece in range(first, begins.size, int64(cuda.gridsize(1))):
        for own in range(begins[piece], ends[piece]):
            row = int64(rows[own])
            factor = float64(column_values[own]) * weights[row]
            for entry in range(row_starts[row], row_starts[row + 1]):
                partial[uint64(piece * width + columns[entry])] += factor * float64(row_values[entry])
