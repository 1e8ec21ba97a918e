"""A sparse block on the device: sums over its rows and columns, and its products with coefficients and with itself."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import float64, int64, uint64

from ..arrays import Array
from .kernels import design_cell, summed, tree_total
from .memory import allocate, download, nothing, upload
from .runtime import THREADS, CudaKernel, cuda, helper

# The most entries of one column that are summed together. An indicator can have millions.
_PIECE = 256
_MOST_LANES = min(32, THREADS)  # a warp
_ENTRIES_PER_LANE = 4  # fewer do not repay the adding up of the lanes' sums


def lanes_for(n_entries: int, n_segments: int) -> int:
    """The threads that share a segment, so that neighbours read neighbouring entries. A power of two."""
    return min(_MOST_LANES, 1 << max(0, (n_entries // (_ENTRIES_PER_LANE * max(1, n_segments))).bit_length() - 1))


def cut(starts: Array, ends: Array, longest: int) -> tuple[Array, Array, Array]:
    """Segments in pieces: where each piece starts and ends, and where each segment's pieces start."""
    counts = -(-(ends - starts) // longest)
    firsts = np.r_[0, np.cumsum(counts)]
    begins = np.repeat(starts - firsts[:-1] * longest, counts) + np.arange(firsts[-1]) * longest
    return begins, np.minimum(begins + longest, np.repeat(ends, counts)), firsts


class SparseColumns:
    """A CSC matrix on the device. Its products need no atomics, so their sums come in a fixed order."""

    def __init__(self, matrix: Any) -> None:
        self.bounds, self.width = matrix.indptr.astype(np.int64), int(matrix.shape[1])
        self.values, self.rows, self.starts = map(upload, (matrix.data, matrix.indices, matrix.indptr))
        begins, _, firsts = cut(self.bounds[:-1], self.bounds[1:], _PIECE)
        self._pieces, self._firsts = upload(np.r_[begins, matrix.nnz].astype(matrix.indptr.dtype)), upload(firsts)
        self._n_pieces, self._most_pieces = begins.size, int(np.diff(firsts).max(initial=0))

    def sums(self, factors: Any, squared: bool, out: Any, first: int) -> None:
        """Each column, or its square, times the rows' factors, into ``out[first:]``."""
        partial, lanes = allocate((self._n_pieces,)), lanes_for(self.values.size, self._n_pieces)
        segment_dots(self.values, self.rows, self._pieces, lanes, factors, 0, squared, nothing(), partial)
        segment_sums(partial, self._firsts, 1, lanes_for(self._most_pieces, 1 + self.width // THREADS), out, first)

    def times_dense(self, weights: Any, X: Any, centre: Any) -> Any:
        """``self.T @ diag(weights) @ [1 | X - centre]``, one row after another."""
        depth = 1 + X.shape[1]
        partial, total = allocate((self._n_pieces * depth,)), allocate((self.width * depth,))
        segment_rows(self.values, self.rows, self._pieces, weights, X, centre, depth, partial)
        segment_sums(partial, self._firsts, depth, lanes_for(self._n_pieces, self.width), total, 0)
        return total


@CudaKernel
def segment_dots(
    values: Any, indices: Any, starts: Any, lanes: Any, vector: Any, shift: Any, squared: Any, earlier: Any, out: Any
) -> None:
    """Each segment's products with ``vector[shift + index]``, plus any ``earlier``."""
    shared, thread, at_once = cuda.shared.array(0, float64), int64(cuda.threadIdx.x), THREADS // lanes
    own, lane = thread // lanes, thread % lanes
    for top in range(int64(cuda.blockIdx.x) * at_once, starts.size - 1, int64(cuda.gridDim.x) * at_once):
        segment, total = top + own, 0.0
        if segment < starts.size - 1:
            entry, end = starts[segment] + lane, starts[segment + 1]
            while entry < end:
                value = float64(values[uint64(entry)])
                total += (value * value if squared else value) * vector[uint64(shift + indices[uint64(entry)])]
                entry += lanes
        total = tree_total(shared, total, thread, lane, lanes, 1)
        if lane == 0 and segment < starts.size - 1:
            out[segment] = total + (earlier[segment] if earlier.size else 0.0)


@CudaKernel
def segment_sums(values: Any, starts: Any, depth: Any, lanes: Any, out: Any, shift: Any) -> None:
    """Add up each segment's entries, which are ``depth`` values each, into ``out[shift:]``."""
    shared, thread, at_once = cuda.shared.array(0, float64), int64(cuda.threadIdx.x), THREADS // lanes
    lane, own, n_sums = thread // at_once, thread % at_once, (starts.size - 1) * depth
    for top in range(int64(cuda.blockIdx.x) * at_once, n_sums, int64(cuda.gridDim.x) * at_once):
        cell, total = top + own, 0.0
        if cell < n_sums:
            for entry in range(starts[cell // depth] + lane, starts[cell // depth + 1], lanes):
                total += values[uint64(entry * depth + cell % depth)]
        total = tree_total(shared, total, thread, lane, lanes, at_once)
        if lane == 0 and cell < n_sums:
            out[shift + cell] = total


@CudaKernel
def segment_rows(values: Any, rows: Any, starts: Any, weights: Any, X: Any, centre: Any, depth: Any, out: Any) -> None:
    """For each segment, the rows of ``[1 | X - centre]`` that it names, times their values and weights, added up."""
    for cell in range(int64(cuda.grid(1)), out.size, int64(cuda.gridsize(1))):
        segment, column, total = cell // depth, cell % depth, 0.0
        for entry in range(starts[segment], starts[segment + 1]):
            row = uint64(rows[entry])
            total += float64(values[entry]) * weights[row] * design_cell(X, row, column, depth, centre)
        out[cell] = total


# Products of a sparse block with a matrix that has a column for each class.
#
# Neighbouring threads take neighbouring classes. So they share the read of an entry, and read adjacent factors.


@CudaKernel
def sparse_margins(
    values: Any, columns: Any, starts: Any, first: Any, theta: Any, shift: Any, n_classes: Any, earlier: Any, out: Any
) -> None:
    """The rows from ``first`` times ``theta[shift:]``, plus any ``earlier``."""
    for cell in range(int64(cuda.grid(1)), out.size, int64(cuda.gridsize(1))):
        row, label = first + cell // n_classes, cell % n_classes
        total = earlier[cell] if earlier.size else 0.0
        for entry in range(starts[row], starts[row + 1]):
            total += float64(values[entry]) * theta[(shift + int64(columns[entry])) * n_classes + label]
        out[cell] = total


@CudaKernel
def sparse_sums(
    values: Any,
    rows: Any,
    starts: Any,
    first: Any,
    n_rows: Any,
    factors: Any,
    n_classes: Any,
    squared: Any,
    partial: Any,
) -> None:
    """Each column times the factors of the rows from ``first``. A row of ``partial`` takes an equal share of those."""
    pieces, n_sums = partial.shape
    for task in range(int64(cuda.grid(1)), partial.size, int64(cuda.gridsize(1))):
        piece, cell = task // n_sums, task % n_sums
        column, label = cell // n_classes, cell % n_classes
        end = int64(starts[column + 1])
        start = _first_from(rows, int64(starts[column]), end, first + n_rows * piece // pieces)
        total = 0.0
        for entry in range(start, _first_from(rows, start, end, first + n_rows * (piece + 1) // pieces)):
            value, factor = float64(values[entry]), factors[(int64(rows[entry]) - first) * n_classes + label]
            total += (value * value if squared else value) * factor
        partial[piece, cell] = total


@helper
def _first_from(rows: Any, start: Any, stop: Any, row: Any) -> Any:
    """The first of a column's entries that is in this row or a later one."""
    while start < stop:
        middle = (start + stop) // 2
        if rows[middle] < row:
            start = middle + 1
        else:
            stop = middle
    return start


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


@CudaKernel
def clear(cells: Any) -> None:
    for cell in range(int64(cuda.grid(1)), cells.size, int64(cuda.gridsize(1))):
        cells[cell] = 0.0


@CudaKernel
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
