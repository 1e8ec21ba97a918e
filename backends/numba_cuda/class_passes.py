"""Which kernels a pass over many classes launches, for one run of rows at a time.

On the device, whatever has a column for each class is a vector that holds one row after another.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import float64, int64, uint32, uint64

from ..arrays import Array
from ..protocol import GRADIENT, SATURATED, Order, Sums
from .cross_products import Pairs, partial_grams
from .kernels import both_summed, design_cell, squared_rows, summed, tree_total
from .matrix import DeviceMatrix
from .memory import allocate, download, nothing
from .runtime import SIDE, SIMULATED, THREADS, CudaKernel, cuda, helper
from .softmax import ROWS_AT_ONCE, SCRATCH, Labels, largest_spread, own_row, row_softmax, to_curved, to_residuals
from .sparse import DeviceSparse

# Products of ``A = [1 | X - centre]`` with a matrix that has a column for each class, at any size, in float64.
#
# A block of threads computes a patch of the product, from slices of both factors that it stages in shared memory.
# One read of X serves up to 64 classes. Patches for further classes run side by side, to find it in the cache.

#: MARGINS is ``A @ factors``, SUMS is ``A.T @ factors``, and SQUARES is that with each cell of A squared.
MARGINS, SUMS, SQUARES = range(3)

_EACH = 4  # a thread sums this many lines of a patch, for up to as many classes, in its registers
_LINES = _EACH * SIDE
_DEPTH = 16  # terms of each sum that are staged at a time
_PITCH = _LINES + 1  # keeps the terms of a line in different banks of shared memory
_STAGED = _DEPTH * _PITCH


def dense_product(mode: int, dense: DeviceMatrix, centre: Any, run: range, factors: Any, n_classes: int) -> Any:
    """Over a run of rows. The product stays on the device."""
    width = 1 + dense.shape[1]
    n_lines, n_terms = (len(run), width) if mode == MARGINS else (width, len(run))
    each = min(_EACH, -(-n_classes // SIDE))
    patches = -(-n_lines // _LINES) * -(-n_classes // (each * SIDE))
    # A task is one patch over one stretch of the terms; there are enough to fill the card.
    kernel = class_products_kernel(mode, each, dense.by_rows)
    stretches = max(1, min(kernel.blocks // patches, -(-n_terms // _DEPTH)))
    partial = allocate((stretches, n_lines * n_classes))
    kernel(dense.array, centre, run.start, n_lines, n_terms, factors, n_classes, partial)
    return summed(partial)


@helper
def _stage_cells(
    shared: Any, X: Any, centre: Any, first: Any, top: Any, n_lines: Any, start: Any, n_terms: Any, how: Any
) -> None:
    """Neighbouring threads read neighbouring cells, in either order of X. Past an edge a cell is 0."""
    mode, terms_are_adjacent = how
    for turn in range(_DEPTH * _LINES // THREADS):
        place = int64(cuda.threadIdx.x) + turn * THREADS
        depth = place % _DEPTH if terms_are_adjacent else place // _LINES
        down = place // _DEPTH if terms_are_adjacent else place % _LINES
        line, term, cell = top + down, start + depth, 0.0
        if line < n_lines and term < n_terms:
            row, column, width = (line, term, n_terms) if mode == MARGINS else (term, line, n_lines)
            cell = design_cell(X, first + row, column, width, centre)
        shared[depth * _PITCH + down] = cell * cell if mode == SQUARES else cell


@helper
def _stage_factors(shared: Any, factors: Any, left: Any, edge: Any, n_classes: Any, start: Any, n_terms: Any) -> None:
    for turn in range(_DEPTH * edge // THREADS):
        place = int64(cuda.threadIdx.x) + turn * THREADS
        term, label = start + place // edge, left + place % edge
        is_inside = term < n_terms and label < n_classes
        shared[_STAGED + place] = factors[uint64(term * n_classes + label)] if is_inside else 0.0


@cache
def class_products_kernel(mode: int, each: int, by_rows: bool) -> CudaKernel:
    """Each thread sums for ``each`` classes."""
    edge, n_sums, terms_are_adjacent = each * SIDE, _EACH * each, by_rows == (mode == MARGINS)

    def products(
        X: Any, centre: Any, first: Any, n_lines: Any, n_terms: Any, factors: Any, n_classes: Any, partial: Any
    ) -> None:
        shared = cuda.shared.array(0, float64)  # the staged cells of A, then the staged factors
        sums, stretches = cuda.local.array(n_sums, float64), partial.shape[0]
        down, across = int64(cuda.threadIdx.x) // SIDE, int64(cuda.threadIdx.x) % SIDE
        tall, wide = (n_lines + _LINES - 1) // _LINES, (n_classes + edge - 1) // edge
        for task in range(int64(cuda.blockIdx.x), stretches * tall * wide, int64(cuda.gridDim.x)):
            stretch, top, left = task // wide // tall, task // wide % tall * _LINES, task % wide * edge
            for place in range(n_sums):
                sums[place] = 0.0
            for start in range(stretch * _DEPTH, n_terms, stretches * _DEPTH):
                _stage_cells(shared, X, centre, first, top, n_lines, start, n_terms, (mode, terms_are_adjacent))
                _stage_factors(shared, factors, left, edge, n_classes, start, n_terms)
                cuda.syncthreads()
                for depth in range(_DEPTH):
                    for place in range(n_sums):
                        cell = shared[depth * _PITCH + down + place // each * SIDE]
                        sums[place] += cell * shared[_STAGED + depth * edge + across + place % each * SIDE]
                cuda.syncthreads()
            for place in range(n_sums):
                line, label = top + down + place // each * SIDE, left + across + place % each * SIDE
                if line < n_lines and label < n_classes:
                    partial[uint64(stretch), uint64(line * n_classes + label)] = sums[place]

    return CudaKernel(products, 2 if each > 1 else 3, _STAGED + _DEPTH * edge)


# The pass over a dense block for many classes: one read of X gives the linear predictors, loss and gradient.
#
# A block of threads copies a tile of rows into shared memory and takes it through all three. Each thread keeps
# one class's gradient for a few columns in registers. That limits the columns and classes, as `Tile.of` says.

_SHARED_CELLS = 24 * THREADS  # 48 KiB, which every card gives a block
_MOST_SUMS = 32  # in each thread; they take 64 of its registers
# A tile has a multiple of this many rows. Down a float32 column they fill the 32 bytes that the card reads at a time.
_ROW_MULTIPLE = 2 if SIMULATED else 8


class Tile(NamedTuple):
    n_classes: int
    rows: int
    sums: int  # in each thread: a power of two, so that few kernels are compiled

    @classmethod
    def of(cls, width: int, n_classes: int) -> Tile | None:
        """None if the rows do not fit in shared memory, or the gradient in registers."""
        rows = (_SHARED_CELLS - SCRATCH) // (n_classes + (width | 1)) // _ROW_MULTIPLE * _ROW_MULTIPLE
        lanes = THREADS // n_classes
        if not rows or width > lanes * _MOST_SUMS:
            return None
        return cls(n_classes, rows, 1 << (-(-width // lanes) - 1).bit_length())


def class_sweep(
    tile: Tile, dense: DeviceMatrix, centre: Any, run: range, theta: Any, labels: Labels, others: Any, shares: Any
) -> Any:
    """Rows that add up to a run's loss, and then its gradient for the ones and the dense block.

    Unless it is empty, ``others`` brings the other blocks' part of the linear predictors and takes the residuals,
    and ``shares`` takes the probabilities.
    """
    width, kernel = 1 + dense.shape[1], class_sweep_kernel(tile.n_classes, tile.sums, dense.by_rows)
    partial = allocate((kernel.blocks, 1 + width * tile.n_classes))
    kernel(dense.array, centre, run.start, len(run), width, tile.rows, theta, *labels, others, shares, partial)
    return partial


@helper
def _divided(place: Any, count: Any) -> Any:
    """`divmod` in 32 bits, where it is several times cheaper."""
    quotient = int64(uint32(place) // uint32(count))
    return quotient, place - quotient * count


@helper
def _stage(shared: Any, cells: Any, X: Any, centre: Any, first: Any, n_rows: Any, width: Any, by_rows: Any) -> None:
    """Neighbouring threads read neighbouring cells, in either order of X."""
    for place in range(int64(cuda.threadIdx.x), n_rows * width, THREADS):
        slow, fast = _divided(place, width if by_rows else n_rows)
        row, column = (slow, fast) if by_rows else (fast, slow)
        shared[cells + row * (width | 1) + column] = design_cell(X, first + row, column, width, centre)


@helper
def _eta(shared: Any, cells: Any, place: Any, width: Any, theta: Any, n_classes: Any) -> Any:
    row, label = _divided(place, n_classes)
    eta = 0.0
    for column in range(width):
        eta += shared[uint64(cells + row * (width | 1) + column)] * theta[uint64(column * n_classes + label)]
    return eta


@cache
def class_sweep_kernel(n_classes: int, n_sums: int, by_rows: bool) -> CudaKernel:
    """Sizes are compile-time constants, so that the sums become registers and their addresses need none."""
    lanes = THREADS // n_classes  # the threads for each class; they take the columns in turn

    def sweep(
        X: Any,
        centre: Any,
        first: Any,
        n_rows: Any,
        width: Any,
        tile: Any,
        theta: Any,
        outcome: Any,
        weight: Any,
        offset: Any,
        others: Any,
        shares: Any,
        partial: Any,
    ) -> None:
        # Shared memory has the softmax's scratch, a value for each row and class, and then the rows' cells.
        # Those rows have an odd length, which keeps a column's cells in different banks.
        shared, cells = cuda.shared.array(0, float64), SCRATCH + tile * n_classes
        sums, thread, loss = cuda.local.array(n_sums, float64), int64(cuda.threadIdx.x), 0.0
        lane, label = _divided(thread, n_classes)
        n_own = (width - lane + lanes - 1) // lanes if lane < lanes else 0
        for across in range(n_sums):
            sums[across] = 0.0

        for top in range(int64(cuda.blockIdx.x) * tile, n_rows, int64(cuda.gridDim.x) * tile):
            rows, corner = min(tile, n_rows - top), top * n_classes
            _stage(shared, cells, X, centre, first + top, rows, width, by_rows)
            cuda.syncthreads()

            for place in range(thread, rows * n_classes, THREADS):
                eta = _eta(shared, cells, place, width, theta, n_classes)
                eta += others[corner + place] if others.size else 0.0
                shared[SCRATCH + place] = eta + (offset[corner + place] if offset.size else 0.0)
            cuda.syncthreads()

            for row in range(0, rows, ROWS_AT_ONCE):
                start, stop, own, row_weight = own_row(row, rows, first + top, n_classes, outcome, weight)
                start, stop, own = SCRATCH + start, SCRATCH + stop, SCRATCH + own
                loss += row_softmax(
                    shared, (shares[:0], shares, corner - SCRATCH), start, stop, own, row_weight, shared
                )
            cuda.syncthreads()

            if others.size:
                for place in range(thread, rows * n_classes, THREADS):
                    others[corner + place] = shared[SCRATCH + place]
            for row in range(rows):
                residual = shared[SCRATCH + row * n_classes + label]
                for across in range(n_sums):
                    if across < n_own:
                        sums[across] += residual * shared[uint64(cells + row * (width | 1) + lane + across * lanes)]
            cuda.syncthreads()

        for across in range(n_sums):
            if across < n_own:
                partial[cuda.blockIdx.x, 1 + (lane + across * lanes) * n_classes + label] = sums[across]
        loss = tree_total(shared, loss, thread, thread, THREADS, 1)
        if thread == 0:
            partial[cuda.blockIdx.x, 0] = loss

    return CudaKernel(sweep, 1 if n_sums > 16 else 2 if n_sums > 4 else 3, _SHARED_CELLS)


#: A run's rows times its classes. These 128 MiB bound a pass's memory, yet are work enough to hide its launches.
RUN_CELLS = 1 << 24


class ClassPass(NamedTuple):
    dense: DeviceMatrix
    sparse: DeviceSparse | None
    width: int
    centre: Any
    n_classes: int

    def runs(self, rows: slice) -> list[range]:
        """Runs of rows, each long enough to outweigh the gradient that is copied back after it."""
        whole, step = range(self.dense.shape[0])[rows], max(RUN_CELLS // self.n_classes, self.width)
        return [whole[start : start + step] for start in range(0, len(whole), step)]

    def softmax(self, theta: Any, run: range, labels: Labels, order: Order) -> Sums:
        if order == GRADIENT and (tile := self._tile) is not None:
            others = self._plus_sparse_margins(theta, run, nothing())
            partial = class_sweep(tile, self.dense, self.centre, run, theta, labels, others, nothing())
            return self._of_sweep(download(summed(partial)), others, run)
        return self._in_stages(theta, run, labels, order, nothing())

    def with_pair_grams(self, theta: Any, run: range, labels: Labels, dense: DeviceMatrix, centre: Any) -> Sums:
        """In the Hessian's place are the cells of `partial_grams` for these columns."""
        pairs = Pairs(allocate((len(run) * self.n_classes,)), self.n_classes, run)
        if (tile := self._tile) is None:
            sums = self._in_stages(theta, run, labels, GRADIENT, pairs.shares)
            return sums._replace(hessian=download(summed(partial_grams(dense, centre, labels.weight, pairs))))
        others = self._plus_sparse_margins(theta, run, nothing())
        partial = class_sweep(tile, self.dense, self.centre, run, theta, labels, others, pairs.shares)
        swept, grams = both_summed(partial, partial_grams(dense, centre, labels.weight, pairs))
        return self._of_sweep(swept, others, run)._replace(hessian=grams)

    def margins(self, theta: Any, run: range) -> Any:
        eta = dense_product(MARGINS, self.dense, self.centre, run, theta, self.n_classes)
        return self._plus_sparse_margins(theta, run, eta)

    def squared_margins(self, theta: Any, run: range) -> Array:
        """Each row's squared linear predictors, added up over the classes."""
        squared_rows(self.margins(theta, run), self.n_classes, totals := allocate((len(run),)))
        return download(totals)

    def largest_move(self, step: Any, start: Any, run: range, labels: Labels) -> float:
        """``start`` may be empty."""
        eta, sizes = self.margins(start, run) if start.size else start, allocate((largest_spread.blocks,))
        moves = self.margins(step, run)
        largest_spread(moves, eta, labels.offset, labels.weight, run.start, self.n_classes, SATURATED, sizes)
        return float(download(sizes).max())

    def hessian_times(self, theta: Any, direction: Any, run: range, labels: Labels) -> Array:
        moves, shares = self.margins(direction, run), allocate((len(run) * self.n_classes,))
        to_residuals(self.margins(theta, run), nothing(), shares, run, self.n_classes, labels)
        to_curved(moves, shares, labels.weight, run.start, self.n_classes)
        return self.sums(moves, run)

    def sums(self, factors: Any, run: range, squared: bool = False) -> Array:
        dense = dense_product(SQUARES if squared else SUMS, self.dense, self.centre, run, factors, self.n_classes)
        return self._with_sparse_sums(download(dense), factors, run, squared)

    @property
    def _tile(self) -> Tile | None:
        """If one read of the dense block is enough."""
        return Tile.of(1 + self.dense.shape[1], self.n_classes)

    def _of_sweep(self, swept: Array, residuals: Any, run: range) -> Sums:
        return Sums(float(swept[0]), self._with_sparse_sums(swept[1:], residuals, run, squared=False))

    def _in_stages(self, theta: Any, run: range, labels: Labels, order: Order, shares: Any) -> Sums:
        """Two reads of the dense block, and two more for an outline."""
        cells = self.margins(theta, run)
        curvatures = allocate((0 if order == GRADIENT else cells.size,))
        loss = float(download(to_residuals(cells, curvatures, shares, run, self.n_classes, labels)).sum())
        if order == GRADIENT:
            return Sums(loss, self.sums(cells, run))
        outline = np.array([self.sums(curvatures, run), self.sums(curvatures, run, squared=True)])
        return Sums(loss, self.sums(cells, run), outline)

    def _plus_sparse_margins(self, theta: Any, run: range, earlier: Any) -> Any:
        if self.sparse is None:
            return earlier
        return self.sparse.class_margins(theta, 1 + self.dense.shape[1], self.n_classes, run, earlier)

    def _with_sparse_sums(self, dense: Array, factors: Any, run: range, squared: bool) -> Array:
        sparse = [] if self.sparse is None else [self.sparse.class_sums(factors, self.n_classes, run, squared)]
        return np.concatenate([dense, *map(download, sparse)]).reshape(self.width, self.n_classes)
