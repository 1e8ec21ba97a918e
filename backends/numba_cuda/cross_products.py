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
from llvmlite import ir
from numba import float64, int64, types, uint64

from .kernels import own_thread, tree_total
from .matrix import DeviceMatrix
from .memory import allocate, nothing, upload
from .runtime import SIMULATED, THREADS, CudaKernel, cuda, current_card, helper, tensor_generation

# The float64 product of the tensor cores, which Numba has no function for.
#
# A warp multiplies 16 by 4 cells with 4 by 8. Its thread ``4 * g + t`` holds cells ``[g, t]`` and ``[g + 8, t]`` of the
# first factor, ``[t, g]`` of the second, and columns ``2 * t`` and ``2 * t + 1`` of rows ``g`` and ``g + 8`` of the
# sum. Rounding is that of ordinary float64 arithmetic.

_MMA = "mma.sync.aligned.{}.row.col.f64.f64.f64.f64 "
_AT_ONCE = _MMA.format("m16n8k4") + "{$0, $1, $2, $3}, {$4, $5}, {$6}, {$0, $1, $2, $3};"
_BY_HALVES = "".join(
    _MMA.format("m8n8k4") + f"{{{sums}}}, {{{a}}}, {{$6}}, {{{sums}}};"
    for sums, a in (("$0, $1", "$4"), ("$2, $3", "$5"))
)


def _instruction(assembly: str) -> Any:
    """A function of the first factor's two cells, the second's one and the four sums, which returns the new sums."""
    if SIMULATED:
        return None
    from numba.cuda.extending import intrinsic

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        double = ir.DoubleType()
        kind = ir.FunctionType(ir.LiteralStructType([double] * 4), [double] * 7)
        sums = builder.asm(kind, assembly, "=d,=d,=d,=d,d,d,d,0,1,2,3", arguments, side_effect=True)
        return context.make_tuple(builder, signature.return_type, [builder.extract_value(sums, i) for i in range(4)])

    def multiply_add(typing: Any, a0: Any, a1: Any, b: Any, c0: Any, c1: Any, c2: Any, c3: Any) -> Any:
        return types.UniTuple(float64, 4)(*[float64] * 7), lower

    return intrinsic(multiply_add)


_at_once, _by_halves = _instruction(_AT_ONCE), _instruction(_BY_HALVES)


@helper
def multiply_add(generation: Any, upper: Any, lower: Any, other: Any, sums: Any) -> Any:
    """``generation`` must be a constant, as the 8th has no instruction for all 16 rows."""
    if generation == 8:
        return _by_halves(upper, lower, other, sums[0], sums[1], sums[2], sums[3])
    return _at_once(upper, lower, other, sums[0], sums[1], sums[2], sums[3])


# A warp takes _TERMS rows at a time, and a *strip* of columns with one cell for each of its threads.
_TERMS = 1 if SIMULATED else 4
_STRIP = 2 * _TERMS
_WARP = _STRIP * _TERMS
_FEWEST_STRIPS, _MOST_STRIPS = 2, 4  # along a patch. With the most, its sums take half of a thread's registers
_MOST_PATCHES = math.isqrt(2 * THREADS // _WARP)  # along a square
_CELLS = 8  # that each thread loads ahead
# If one task for each block would leave more than this share of them idle, each takes several shorter tasks.
_IDLE_SHARE, _WAVES = 0.1, 4
_FEWEST_STAGES = 4  # in a stretch of rows, to repay the writing of its sums


class Square(NamedTuple):
    strips: int  # along a patch
    patches: int  # along the square
    is_lone: bool  # it covers all the columns
    threads: int
    resident: int
    cells: int  # that each thread loads ahead

    @classmethod
    def of(cls, n_columns: int) -> Square:
        """A lone square has small patches, and waits on memory. Large patches read shared memory half as often."""
        patches = 1 << (-(-n_columns // (_FEWEST_STRIPS * _STRIP)) - 1).bit_length()
        if patches > _MOST_PATCHES:  # three such blocks have just the registers that they need
            return cls(_MOST_STRIPS, 2, False, 4 * _WARP, 3, 2 * _CELLS)
        threads, edge = max(THREADS, patches**2 * _WARP), patches * _FEWEST_STRIPS * _STRIP
        return cls(_FEWEST_STRIPS, patches, True, threads, 2 * THREADS // threads, min(_CELLS, edge))

    @property
    def edge(self) -> int:
        return self.patches * self.strips * _STRIP

    @property
    def span(self) -> int:
        """The columns that are staged: those of the square's lines, and then its own if they can be others."""
        return self.edge if self.is_lone else 2 * self.edge

    @property
    def depth(self) -> int:
        """The rows that are staged."""
        return self.threads * self.cells // self.span


class Pairs(NamedTuple):
    """For a Gram matrix of each pair of classes, in which a row's weight is multiplied by both its shares."""

    shares: Any  # for a run of rows, one after another
    n_classes: int
    run: range


def partial_grams(dense: DeviceMatrix, centre: Any, weights: Any, pairs: Pairs | None = None) -> Any:
    """Rows that add up to the matrix's cells, or to those of each pair's: (1, 0), (2, 0), (2, 1) and so on.

    Empty ``weights`` are all 1.
    """
    shares, n_classes, run = pairs or (nothing(), 0, range(dense.shape[0]))
    n_columns, n_grams = max(1, dense.shape[1]), max(1, math.comb(n_classes, 2))
    n_sums, square = n_grams * (1 + dense.shape[1]) ** 2, Square.of(n_columns)
    if not run:  # the kernel would read a last row
        return upload(np.zeros((1, n_sums)))
    kernel = products_kernel(square, dense.by_rows, pairs is not None, tensor_generation(current_card()))
    # A task is one square of one matrix over one stretch of the rows; there are enough to fill the card.
    n_squares = n_grams * math.comb(1 + -(-n_columns // square.edge), 2)
    n_tasks = kernel.blocks * (1 if kernel.blocks % n_squares <= _IDLE_SHARE * kernel.blocks else _WAVES)
    stretches = max(1, min(n_tasks // n_squares, len(run) // (_FEWEST_STAGES * square.depth)))
    partial = allocate((stretches, n_sums))
    kernel(dense.array, run.start, len(run), centre, weights, shares, n_classes, partial)
    return partial


@helper
def _in_triangle(place: Any) -> Any:
    """The line and column of a cell in a lower triangle, counted line by line."""
    line = 0
    while place > line:
        line += 1
        place -= line
    return line, place


@helper
def _staged(place: Any, staging: Any, corner: Any, X: Any) -> Any:
    """For one of this thread's cells: its row and column among those staged, and its column in X.

    Neighbouring threads read neighbouring cells, in either order. Past X's edge its last column is read again, so that
    no load waits on a branch.
    """
    (threads, edge, span, depth, by_rows), (top, left) = staging, corner
    cell = own_thread(threads) + place * threads
    row, column = (cell // span, cell % span) if by_rows else (cell % depth, cell // depth)
    return row, column, uint64(min(top + column if column < edge else left + column - edge, X.shape[1] - 1))


@helper
def _plain_products(sums: Any, shared: Any, weights: Any, lines: Any, columns: Any, steps: Any, strips: Any) -> None:
    """Over `_TERMS` staged rows. The next three arguments say where this thread's part of the first one starts."""
    down, across = steps
    for term in range(_TERMS):
        for line in range(strips):
            cell = shared[uint64(weights + term)] * shared[uint64(lines + term * down + line * _STRIP * across)]
            for place in range(2 * strips):
                column = place // 2 * _STRIP + place % 2
                sums[2 * line * strips + place] += cell * shared[uint64(columns + term * down + column * across)]


@helper
def _tensor_products(
    sums: Any, weighted: Any, shared: Any, columns: Any, step: Any, strips: Any, generation: Any
) -> None:
    """The same sums, from the one cell of each strip that this thread brings to its warp."""
    for column in range(strips):
        cell = shared[uint64(columns + column * step)]
        for line in range(0, strips, 2):
            a, b = 2 * (line * strips + column), 2 * ((line + 1) * strips + column)
            so_far = sums[a], sums[a + 1], sums[b], sums[b + 1]
            sums[a], sums[a + 1], sums[b], sums[b + 1] = multiply_add(
                generation, weighted[line], weighted[line + 1], cell, so_far
            )


@helper
def _write_twice(matrix: Any, width: Any, line: Any, column: Any, value: Any) -> None:
    if column <= line < width:
        matrix[uint64(line * width + column)] = matrix[uint64(column * width + line)] = value


@cache
def products_kernel(square: Square, by_rows: bool, has_shares: bool, generation: int) -> CudaKernel:
    """``generation`` is that of the tensor cores, or 0."""
    strips, patches, is_lone, threads, resident, cells = square
    edge, span, depth = square.edge, square.span, square.depth
    # The padding keeps the cells that a warp reads together in different banks of shared memory.
    down, across = (span + _TERMS, 1) if by_rows else (1, depth + _TERMS)
    staged, sharers = depth * down if by_rows else span * across, threads // _WARP // patches**2
    n_sums, is_plain = 2 * strips * strips, generation == 0

    def products(
        X: Any, first: Any, n_rows: Any, centre: Any, weights: Any, shares: Any, n_classes: Any, partial: Any
    ) -> None:
        """``partial`` has a row for each stretch, with one matrix after another."""
        shared = cuda.shared.array(0, float64)  # the centred cells, then their rows' weights
        sums, border = cuda.local.array(n_sums, float64), cuda.local.array(strips, float64)
        weighted, next_cells = cuda.local.array(strips, float64), cuda.local.array(cells, X.dtype)
        thread, staging = own_thread(threads), (threads, edge, span, depth, by_rows)
        group, term = thread % _WARP // _TERMS, thread % _TERMS
        patch, sharer = thread // _WARP // sharers, thread // _WARP % sharers
        # The turn spreads the patches above a diagonal, which are idle, over the multiprocessor's schedulers.
        patch_top = patch // patches * strips * _STRIP
        patch_left = (patch + (patches - 1) * (patch // patches)) % patches * strips * _STRIP
        lines, columns = (patch_top + group) * across, (span - edge + patch_left) * across
        along, n_grams = max(1, (X.shape[1] + edge - 1) // edge), n_classes * (n_classes - 1) // 2 if has_shares else 1
        n_squares, step = 1 if is_lone else along * (along + 1) // 2, partial.shape[0] * depth

        for task in range(int64(cuda.blockIdx.x), partial.shape[0] * n_grams * n_squares, int64(cuda.gridDim.x)):
            top, left = _in_triangle(task % n_squares)
            top, left = top * edge, left * edge
            later, earlier = _in_triangle(task // n_squares % n_grams)
            is_busy = left + patch_left <= top + patch_top < X.shape[1]
            for place in range(n_sums):
                sums[place] = border[place % strips] = 0.0
            total = next_weight = 0.0
            later_share = earlier_share = 1.0

            start, is_loaded = task // n_squares // n_grams * depth, False
            while start < n_rows + step:  # one turn more than it has rows for, as the first only loads
                if is_loaded and X.shape[1]:
                    for place in range(cells):
                        row, column, in_x = _staged(place, staging, (top, left), X)
                        shared[row * down + column * across] = float64(next_cells[place]) - centre[in_x]
                if X.shape[1]:
                    for place in range(cells):
                        row, column, in_x = _staged(place, staging, (top, left), X)
                        next_cells[place] = X[uint64(first + min(start + row, n_rows - 1)), in_x]
                if thread < depth:
                    shared[staged + thread] = next_weight * later_share * earlier_share
                    total, next_weight = total + next_weight * later_share * earlier_share, 0.0
                    if start + thread < n_rows:
                        next_weight = weights[uint64(first + start + thread)] if weights.size else 1.0
                    if has_shares and start + thread < n_rows:
                        later_share = shares[uint64((start + thread) * n_classes + later + 1)]
                        earlier_share = shares[uint64((start + thread) * n_classes + earlier)]
                cuda.syncthreads()
                for turn in range(depth // _TERMS // sharers if is_loaded and is_busy else 0):
                    row = (turn * sharers + sharer) * _TERMS
                    for line in range(strips):
                        cell = shared[uint64((row + term) * down + lines + line * _STRIP * across)]
                        weighted[line] = shared[uint64(staged + row + term)] * cell
                        border[line] += weighted[line]
                    if is_plain:
                        own = row * down + columns + 2 * term * across
                        _plain_products(sums, shared, staged + row, row * down + lines, own, (down, across), strips)
                    else:
                        own = (row + term) * down + columns + group * across
                        _tensor_products(sums, weighted, shared, own, _STRIP * across, strips, generation)
                cuda.syncthreads()
                start, is_loaded = start + step, True

            width, (stretch, pair) = 1 + X.shape[1], (task // n_squares // n_grams, task // n_squares % n_grams)
            matrix = partial[uint64(stretch)][pair * width * width :]
            line, column = 1 + top + patch_top + group, 1 + left + patch_left + 2 * term
            for place in range(n_sums):
                value = tree_total(shared, sums[place], thread, sharer, sharers, _WARP) if sharers > 1 else sums[place]
                if sharer == 0:
                    own_line, own_column = place // (2 * strips) * _STRIP, place // 2 % strips * _STRIP + place % 2
                    _write_twice(matrix, width, line + own_line, column + own_column, value)
            for place in range(strips):
                value = tree_total(shared, border[place], thread, sharer, sharers, _WARP)
                value = tree_total(shared, value, thread, term, _TERMS, 1)
                if sharer == term == left + patch_left == 0:
                    _write_twice(matrix, width, line + place * _STRIP, 0, value)
            total = tree_total(shared, total, thread, thread, threads, 1)
            if thread == top == 0:
                matrix[0] = total
            cuda.syncthreads()

    return CudaKernel(products, resident, max(threads, staged + depth), threads)
