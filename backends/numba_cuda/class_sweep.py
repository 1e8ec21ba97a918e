"""The pass over a dense block for many classes: one read of X gives the linear predictors, loss and gradient.

A block of threads copies a tile of rows into shared memory and takes it through all three. Each thread keeps
one class's gradient for a few columns in registers. That limits the columns and classes, as `Tile.of` says.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

from numba import float64, int64, uint32, uint64

from .compiler import Kernel, helper
from .kernels import design_cell, tree_total
from .matrix import DeviceMatrix
from .memory import allocate
from .runtime import SIMULATED, THREADS, cuda
from .softmax import ROWS_AT_ONCE, SCRATCH, Labels, own_row, row_softmax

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
def class_sweep_kernel(n_classes: int, n_sums: int, by_rows: bool) -> Kernel:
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

    return Kernel(sweep, 1 if n_sums > 16 else 2 if n_sums > 4 else 3, _SHARED_CELLS)
