"""Sums over the entries of sparse rows or columns. Each such run of entries is a *segment*."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import float64, int64, uint64

from ..arrays import Array
from .compiler import Kernel
from .kernels import design_cell, tree_total
from .memory import allocate, nothing, upload
from .runtime import THREADS, cuda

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


@Kernel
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


@Kernel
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


@Kernel
def segment_rows(values: Any, rows: Any, starts: Any, weights: Any, X: Any, centre: Any, depth: Any, out: Any) -> None:
    """For each segment, the rows of ``[1 | X - centre]`` that it names, times their values and weights, added up."""
    for cell in range(int64(cuda.grid(1)), out.size, int64(cuda.gridsize(1))):
        segment, column, total = cell // depth, cell % depth, 0.0
        for entry in range(starts[segment], starts[segment + 1]):
            row = uint64(rows[entry])
            total += float64(values[entry]) * weights[row] * design_cell(X, row, column, depth, centre)
        out[cell] = total
