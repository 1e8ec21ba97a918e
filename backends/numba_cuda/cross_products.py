"""Gram matrices of a dense block: ``A.T @ diag(weights) @ A`` for ``A = [1 | X - centre]``, in float64.

A block of threads sums one *square* of the lower triangle, and each of its warps one *patch* of that square. Where
the warps outnumber the patches, several share a patch and take turns at the rows. The block stages a few rows in
shared memory at a time, while the next ones are on their way. The row of the ones is summed on the side, so that 64
columns need a square of 64.

Threads hold their sums as `tensor_cores` needs them. On a card that has none, each computes the same sums by itself.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import float64, int64, uint64

from ..arrays import Array
from .compiler import Kernel, helper
from .kernels import own_thread, summed, tree_total
from .matrix import DeviceMatrix
from .memory import allocate, download, nothing
from .runtime import SIMULATED, THREADS, cuda, current_card, tensor_generation
from .tensor_cores import multiply_add, multiply_add_by_halves

# A warp takes _TERMS rows at a time, and a *strip* of columns with one cell for each of its threads.
_TERMS = 1 if SIMULATED else 4
_STRIP = 2 * _TERMS
_WARP = _STRIP * _TERMS
_MOST_STRIPS = 4  # along a patch. Its sums then take half of a thread's registers
_MOST_PATCHES = math.isqrt(2 * THREADS // _WARP)  # along a square
_CELLS = 8  # that each thread loads ahead
_FEWEST_STAGES = 4  # in a stretch of rows, to repay the writing of its sums


class Square(NamedTuple):
    strips: int  # along a patch
    patches: int  # along the square
    is_lone: bool  # it covers all the columns
    cells: int = _CELLS
    resident: int = 2

    @classmethod
    def of(cls, n_columns: int) -> Square:
        strips = _MOST_STRIPS if 2 * n_columns > _MOST_STRIPS * _STRIP else _MOST_STRIPS // 2
        patches = min(_MOST_PATCHES, 1 << (-(-n_columns // (strips * _STRIP)) - 1).bit_length())
        square = cls(strips, patches, n_columns <= patches * strips * _STRIP)
        return square._replace(cells=min(_CELLS, square.span), resident=2 * THREADS // square.threads)

    @property
    def edge(self) -> int:
        return self.patches * self.strips * _STRIP

    @property
    def span(self) -> int:
        """The columns that are staged: those of the square's lines, and then its own if they can be others."""
        return self.edge if self.is_lone else 2 * self.edge

    @property
    def threads(self) -> int:
        return max(THREADS, self.patches**2 * _WARP)

    @property
    def depth(self) -> int:
        """The rows that are staged."""
        return self.threads * self.cells // self.span


def gram(dense: DeviceMatrix, centre: Any, weights: Any) -> Array:
    return np.asarray(_grams(dense, centre, range(dense.shape[0]), weights, nothing(), 0)[0])


def pair_grams(dense: DeviceMatrix, centre: Any, run: range, weights: Any, shares: Any, n_classes: int) -> Array:
    """Over a run of rows, whose weights are multiplied by two of their ``shares``: (1, 0), (2, 0), (2, 1) and so on."""
    return _grams(dense, centre, run, weights, shares, n_classes)


def _grams(dense: DeviceMatrix, centre: Any, run: range, weights: Any, shares: Any, n_classes: int) -> Array:
    width, n_grams = 1 + dense.shape[1], max(1, math.comb(n_classes, 2))
    if not run:  # the kernel would read a last row
        return np.zeros((n_grams, width, width))
    square = Square.of(n_columns := max(1, width - 1))
    kernel = products_kernel(square, dense.by_rows, n_classes > 0, tensor_generation(current_card()))
    # A task is one square of one matrix over one stretch of the rows; there are enough to fill the card.
    n_squares = n_grams * math.comb(1 + -(-n_columns // square.edge), 2)
    stretches = max(1, min(kernel.blocks // n_squares, len(run) // (_FEWEST_STAGES * square.depth)))
    partial = allocate((stretches, n_grams * width * width))
    kernel(dense.array, run.start, len(run), centre, weights, shares, n_classes, n_squares, partial)
    return download(summed(partial)).reshape(n_grams, width, width)


@helper
def _in_triangle(place: Any) -> Any:
    """The line and column of a cell in a lower triangle, counted line by line."""
    line = 0
    while place > line:
        line += 1
        place -= line
    return line, place


@helper
def _staged(place: Any, span: Any, depth: Any, by_rows: Any) -> Any:
    """A cell's row and column among those staged. Neighbouring threads read neighbouring cells, in either order."""
    return (place // span, place % span) if by_rows else (place % depth, place // depth)


@helper
def _in_x(column: Any, top: Any, left: Any, edge: Any, X: Any) -> Any:
    """Past X's edge its last column is read again, so that no load waits on a branch."""
    return uint64(min(top + column if column < edge else left + column - edge, X.shape[1] - 1))


@helper
def _plain_products(sums: Any, shared: Any, weights: Any, lines: Any, columns: Any, steps: Any, strips: Any) -> None:
    """Over `_TERMS` staged rows. ``lines`` and ``columns`` are where this thread's first cells are in the first."""
    down, across = steps
    for term in range(_TERMS):
        for line in range(strips):
            cell = shared[uint64(weights + term)] * shared[uint64(lines + term * down + line * _STRIP * across)]
            for place in range(2 * strips):
                column = place // 2 * _STRIP + place % 2
                sums[2 * line * strips + place] += cell * shared[uint64(columns + term * down + column * across)]


@helper
def _write_twice(partial: Any, stretch: Any, start: Any, width: Any, line: Any, column: Any, value: Any) -> None:
    if column <= line < width:
        partial[uint64(stretch), uint64(start + line * width + column)] = value
        partial[uint64(stretch), uint64(start + column * width + line)] = value


@cache
def products_kernel(square: Square, by_rows: bool, has_shares: bool, generation: int) -> Kernel:
    """``generation`` is that of the tensor cores, or 0."""
    strips, patches, is_lone, cells, resident = square
    edge, span, depth, threads = square.edge, square.span, square.depth, square.threads
    # The padding keeps the cells that a warp reads together in different banks of shared memory.
    down, across = (span + _TERMS, 1) if by_rows else (1, depth + _TERMS)
    staged, sharers = depth * down if by_rows else span * across, threads // _WARP // patches**2
    n_sums, is_plain, is_by_halves = 2 * strips * strips, generation == 0, generation == 8

    def products(
        X: Any,
        first: Any,
        n_rows: Any,
        centre: Any,
        weights: Any,
        shares: Any,
        n_classes: Any,
        count: Any,
        partial: Any,
    ) -> None:
        shared = cuda.shared.array(0, float64)  # the centred cells, then their rows' weights
        sums, border = cuda.local.array(n_sums, float64), cuda.local.array(strips, float64)
        weighted, next_cells = cuda.local.array(strips, float64), cuda.local.array(cells, X.dtype)
        thread, stretches, width = own_thread(threads), partial.shape[0], 1 + X.shape[1]
        group, term = thread % _WARP // _TERMS, thread % _TERMS
        patch, sharer = thread // _WARP // sharers, thread // _WARP % sharers
        # The turn spreads the patches above a diagonal, which are idle, over the multiprocessor's schedulers.
        patch_top = patch // patches * strips * _STRIP
        patch_left = (patch + (patches - 1) * (patch // patches)) % patches * strips * _STRIP
        lines, columns = (patch_top + group) * across, (span - edge + patch_left) * across
        along = max(1, (X.shape[1] + edge - 1) // edge)

        for task in range(int64(cuda.blockIdx.x), stretches * count, int64(cuda.gridDim.x)):
            stretch, matrix = task // count, task % count // (along * (along + 1) // 2)
            top, left = (0, 0) if is_lone else _in_triangle(task % (along * (along + 1) // 2))
            top, left = top * edge, left * edge
            later, earlier = _in_triangle(matrix) if has_shares else (0, 0)
            is_busy = left + patch_left <= top + patch_top < X.shape[1]
            for place in range(n_sums):
                sums[place] = border[place % strips] = 0.0
            total = next_weight = 0.0
            later_share = earlier_share = 1.0

            start, is_loaded = stretch * depth, False
            while start < n_rows + stretches * depth:  # one turn more than it has rows for, as the first only loads
                if is_loaded:
                    for place in range(cells if X.shape[1] else 0):
                        row, column = _staged(thread + place * threads, span, depth, by_rows)
                        cell = float64(next_cells[place]) - centre[_in_x(column, top, left, edge, X)]
                        shared[row * down + column * across] = cell
                    if thread < depth:
                        shared[staged + thread] = next_weight * later_share * earlier_share
                        total += next_weight * later_share * earlier_share
                for place in range(cells if X.shape[1] else 0):
                    row, column = _staged(thread + place * threads, span, depth, by_rows)
                    next_cells[place] = X[
                        uint64(first + min(start + row, n_rows - 1)), _in_x(column, top, left, edge, X)
                    ]
                next_weight = 0.0
                if thread < depth and start + thread < n_rows:
                    next_weight = weights[uint64(first + start + thread)] if weights.size else 1.0
                    if has_shares:
                        later_share = shares[uint64((start + thread) * n_classes + later + 1)]
                        earlier_share = shares[uint64((start + thread) * n_classes + earlier)]
                if is_loaded:
                    cuda.syncthreads()
                    for turn in range(depth // _TERMS // sharers if is_busy else 0):
                        row = (turn * sharers + sharer) * _TERMS
                        own = (row + term) * down
                        for line in range(strips):
                            cell = shared[uint64(own + lines + line * _STRIP * across)]
                            weighted[line] = shared[uint64(staged + row + term)] * cell
                            border[line] += weighted[line]
                        if is_plain:
                            own_columns = row * down + columns + 2 * term * across
                            _plain_products(
                                sums, shared, staged + row, row * down + lines, own_columns, (down, across), strips
                            )
                        else:
                            for place in range(strips * strips // 2):
                                line, column = place % (strips // 2) * 2, place // (strips // 2)
                                cell = shared[uint64(own + columns + (group + column * _STRIP) * across)]
                                a, b = 2 * (line * strips + column), 2 * ((line + 1) * strips + column)
                                given = (
                                    weighted[line],
                                    weighted[line + 1],
                                    cell,
                                    sums[a],
                                    sums[a + 1],
                                    sums[b],
                                    sums[b + 1],
                                )
                                if is_by_halves:
                                    sums[a], sums[a + 1], sums[b], sums[b + 1] = multiply_add_by_halves(*given)
                                else:
                                    sums[a], sums[a + 1], sums[b], sums[b + 1] = multiply_add(*given)
                    cuda.syncthreads()
                start, is_loaded = start + stretches * depth, True

            corner = matrix * width * width
            for place in range(n_sums):
                line = 1 + top + patch_top + group + place // (2 * strips) * _STRIP
                column = 1 + left + patch_left + place // 2 % strips * _STRIP + 2 * term + place % 2
                value = tree_total(shared, sums[place], thread, sharer, sharers, _WARP) if sharers > 1 else sums[place]
                if sharer == 0:
                    _write_twice(partial, stretch, corner, width, line, column, value)
            for place in range(strips):
                value = tree_total(shared, border[place], thread, sharer, sharers, _WARP)
                value = tree_total(shared, value, thread, term, _TERMS, 1)
                if sharer == term == left + patch_left == 0:
                    _write_twice(
                        partial, stretch, corner, width, 1 + top + patch_top + group + place * _STRIP, 0, value
                    )
            total = tree_total(shared, total, thread, thread, threads, 1)
            if thread == top == 0:
                partial[uint64(stretch), uint64(corner)] = total
            cuda.syncthreads()

    return Kernel(products, resident, max(threads, staged + depth), threads)
