"""The Hessian of a dense block: ``A.T @ diag(weights) @ A`` for ``A = [1 | X - centre]``, in float64.

A block of threads sums one square of the lower triangle. It stages a few rows in shared memory at a time,
while the next ones are on their way.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import float64, int64, uint64

from ..arrays import Array
from .compiler import Kernel, helper
from .kernels import own_thread, summed
from .matrix import DeviceMatrix
from .memory import allocate, download
from .runtime import SIDE, THREADS, cuda

# The edge of a square, in threads' edges. A lone square needs only its own lower triangle, and so half the registers.
_LARGEST_LONE, _USUAL = 7, 4
_RESIDENT = 2  # blocks. With three, each has too few registers to gain
_MOST_STAGED = 8  # cells that each thread loads ahead


class Square(NamedTuple):
    each: int  # a thread keeps so many by so many of its sums in registers
    is_lone: bool
    deep: int  # the rows that a thread loads at a time

    @classmethod
    def of(cls, width: int) -> Square:
        each = -(-width // SIDE)
        if each > _LARGEST_LONE:
            return cls(_USUAL, False, 1)
        return cls(each, True, max(1, min(4, _MOST_STAGED // each)))


def hessian(dense: DeviceMatrix, centre: Any, weights: Any) -> Array:
    """The block must have a column."""
    width = 1 + dense.shape[1]
    if not dense.shape[0]:  # the kernel would read a last row
        return np.zeros((width, width))
    square = Square.of(width)
    kernel, squares = products_kernel(square, dense.by_rows), -(-width // (square.each * SIDE))
    # A task is one square over one stretch of the rows; there are enough to fill the card.
    stretches = min(2 * kernel.blocks // (squares * (squares + 1)), dense.shape[0] // (square.deep * SIDE))
    partial = allocate((max(1, stretches), width * width))
    kernel(dense.array, dense.shape[0], width, centre, weights, partial)
    return download(summed(partial)).reshape(width, width)


@helper
def _load(cells: Any, X: Any, n_rows: Any, width: Any, top: Any, left: Any, deep: Any, each: Any) -> None:
    """For columns of A. Past an edge of X its last row or column is read again, so that no load waits on a branch."""
    for down in range(deep):
        row = uint64(min(top + down * SIDE, n_rows - 1))
        for across in range(each):
            cells[down * each + across] = X[row, uint64(_in_x(left + across * SIDE, width))]


@helper
def _in_x(column: Any, width: Any) -> Any:
    return max(0, min(column, width - 1) - 1)


@helper
def _centred(cell: Any, column: Any, width: Any, centre: Any) -> Any:
    return 1.0 if column == 0 else float64(cell) - centre[uint64(_in_x(column, width))]


@helper
def _add_products(sums: Any, shared: Any, lines: Any, columns: Any, each: Any, is_lone: Any) -> None:
    """Of one staged row. This thread's cells of it start at ``lines`` and at ``columns``."""
    for line in range(each):
        cell = shared[uint64(lines + line * SIDE)]
        for column in range(each):
            if column <= line or not is_lone:
                sums[line * each + column] += cell * shared[uint64(columns + column * SIDE)]


@cache
def products_kernel(square: Square, by_rows: bool) -> Kernel:
    each, is_lone, deep = square
    edge, depth = each * SIDE, deep * SIDE
    pitch = edge + 1  # keeps a column's cells in different banks of shared memory
    staged, n_sums, n_cells = depth * pitch, each * each, deep * each

    def products(X: Any, n_rows: Any, width: Any, centre: Any, weights: Any, partial: Any) -> None:
        shared = cuda.shared.array(0, float64)  # the weighted cells of the square's lines, then those of its columns
        sums, next_weights = cuda.local.array(n_sums, float64), cuda.local.array(deep, float64)
        next_lines, next_columns = cuda.local.array(n_cells, X.dtype), cuda.local.array(n_cells, X.dtype)
        thread, stretches = own_thread(THREADS), partial.shape[0]
        slow, fast, squares = thread // SIDE, thread % SIDE, (width + edge - 1) // edge
        row, column = (slow, fast) if by_rows else (fast, slow)  # neighbouring threads read neighbouring cells
        pairs = squares * (squares + 1) // 2
        for task in range(int64(cuda.blockIdx.x), stretches * pairs, int64(cuda.gridDim.x)):
            stretch, top, left = task // pairs, 0, task % pairs
            while left > top:
                top += 1
                left -= top
            top, left = (0, 0) if is_lone else (top * edge, left * edge)
            for place in range(n_sums):
                sums[place] = 0.0

            first, is_loaded = stretch * depth, False
            while first < n_rows + stretches * depth:  # one turn more than it has rows for, as the first only loads
                if is_loaded:
                    for place in range(n_cells):
                        down, across = place // each, column + place % each * SIDE
                        at = (row + down * SIDE) * pitch + across
                        cell = _centred(next_lines[place], top + across, width, centre)
                        shared[at] = cell * next_weights[down]
                        if not is_lone:
                            cell = _centred(next_columns[place], left + across, width, centre)
                        shared[staged + at] = cell
                _load(next_lines, X, n_rows, width, first + row, top + column, deep, each)
                if not is_lone:
                    _load(next_columns, X, n_rows, width, first + row, left + column, deep, each)
                for down in range(deep):
                    own = first + row + down * SIDE
                    next_weights[down] = weights[uint64(own)] if own < n_rows else 0.0
                if is_loaded:
                    cuda.syncthreads()
                    for down in range(depth):
                        _add_products(sums, shared, down * pitch + slow, staged + down * pitch + fast, each, is_lone)
                    cuda.syncthreads()
                first, is_loaded = first + stretches * depth, True

            for place in range(n_sums):
                line, other = top + slow + place // each * SIDE, left + fast + place % each * SIDE
                if (place % each <= place // each or not is_lone) and other <= line < width:
                    total = partial[stretch]
                    total[uint64(line * width + other)] = total[uint64(other * width + line)] = sums[place]

    return Kernel(products, _RESIDENT, 2 * staged)
