"""The small kernels around the sweeps, and what they share. None uses an atomic, so sums come in a fixed order."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from numba import float64, int64, uint64

from ..arrays import Array
from .memory import allocate, download, nothing
from .runtime import SIDE, THREADS, CudaKernel, cuda, helper


@helper
def own_thread(threads: Any) -> Any:
    """The mask shows the compiler that it is not negative, which spares a check of every index made from it."""
    return int64(cuda.threadIdx.x) & (threads - 1)


@helper
def design_cell(X: Any, row: Any, column: Any, width: Any, centre: Any) -> Any:
    """A cell of ``[1 | X - centre]``, which has ``width`` columns. Past them it is 1."""
    if column == 0 or column >= width:
        return 1.0
    return float64(X[uint64(row), uint64(column - 1)]) - centre[column - 1]


@helper
def tree_total(shared: Any, value: Any, thread: Any, place: Any, count: Any, stride: Any) -> Any:
    """The sum over ``count`` threads, ``stride`` apart, in a fixed tree. Right in the one whose ``place`` is 0."""
    cuda.syncthreads()
    shared[thread] = value
    while count > 1:
        count //= 2
        cuda.syncthreads()
        if place < count:
            shared[thread] += shared[thread + count * stride]
    return shared[thread]


@partial(CudaKernel, resident=2)
def add_rows(first: Any, second: Any, out: Any) -> None:
    """The column sums of two matrices, one after the other, into the start of ``out``. Threads share each column."""
    shared, thread = cuda.shared.array(0, float64), int64(cuda.threadIdx.x)
    width = first.shape[1] + second.shape[1]
    for left in range(int64(cuda.blockIdx.x) * SIDE, width, int64(cuda.gridDim.x) * SIDE):
        column, total = left + thread % SIDE, 0.0
        if column < first.shape[1]:
            total = _strand_total(first, thread // SIDE, column)
        elif column < width:
            total = _strand_total(second, thread // SIDE, column - first.shape[1])
        shared[thread] = total
        cuda.syncthreads()
        if thread < SIDE and column < width:
            for strand in range(1, SIDE):
                total += shared[thread + strand * SIDE]
            out[column] = total
        cuda.syncthreads()


@helper
def _strand_total(cells: Any, strand: Any, column: Any) -> Any:
    total = 0.0
    for row in range(strand, cells.shape[0], SIDE):
        total += cells[uint64(row), uint64(column)]
    return total


def summed(rows: Any) -> Any:
    """On the device."""
    if rows.shape[0] == 1:
        return rows[0]
    add_rows(rows, nothing(ndim=2), total := allocate((rows.shape[1],)))
    return total


def both_summed(first: Any, second: Any) -> tuple[Array, Array]:
    """On the host, for one launch and one copy."""
    add_rows(first, second, totals := allocate((first.shape[1] + second.shape[1],)))
    sums = download(totals)
    return sums[: first.shape[1]], sums[first.shape[1] :]


@CudaKernel
def advance(theta: Any, sums: Any, constants: Any, total_weight: Any, history: Any, epoch: Any) -> None:
    """`Descent.advance`, in the first block. ``constants`` has the rows rate, ridge and lasso."""
    shared = cuda.shared.array(0, float64)
    if cuda.blockIdx.x:
        return
    penalty = 0.0
    for column in range(cuda.threadIdx.x, theta.size, THREADS):
        value, rate, ridge, lasso = theta[column], constants[0, column], constants[1, column], constants[2, column]
        penalty += ridge * value * value / 2 + lasso * abs(value)
        moved = value - rate * (sums[1 + column] / total_weight + ridge * value)
        shrunk = abs(moved) - rate * lasso
        theta[column] = 0.0 if shrunk <= 0 else math.copysign(shrunk, moved)
    shared[cuda.threadIdx.x] = penalty
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        for thread in range(1, theta.size if theta.size < THREADS else THREADS):
            penalty += shared[thread]
        history[epoch] = sums[0] / total_weight + penalty


@CudaKernel
def largest_of(moves: Any, weight: Any, eta: Any, limit: Any, out: Any) -> None:
    """Each block's largest size of a move, or NaN. Rows count if they have weight and an ``eta`` within the limit."""
    largest = 0.0
    for row in range(int64(cuda.grid(1)), moves.size, int64(cuda.gridsize(1))):
        counts = (not weight.size or weight[row] > 0) and (not eta.size or abs(eta[row]) < limit)
        largest = greater(largest, abs(moves[row]) * (1.0 if counts else 0.0))
    keep_largest(largest, out)


@helper
def keep_largest(value: Any, out: Any) -> None:
    """Over the block's threads, in the block's place."""
    shared, thread, half = cuda.shared.array(0, float64), int64(cuda.threadIdx.x), THREADS
    shared[thread] = value
    while half > 1:
        half //= 2
        cuda.syncthreads()
        if thread < half:
            shared[thread] = greater(shared[thread], shared[thread + half])
    if thread == 0:
        out[cuda.blockIdx.x] = shared[0]


@helper
def greater(first: Any, second: Any) -> Any:
    """A NaN stays one, which it would not through `max`."""
    return second if second > first or second != second else first


@CudaKernel
def squared_rows(cells: Any, depth: Any, out: Any) -> None:
    """The sum of the squares of each row, where ``cells`` holds one row after another."""
    for row in range(int64(cuda.grid(1)), out.size, int64(cuda.gridsize(1))):
        total = 0.0
        for cell in range(row * depth, (row + 1) * depth):
            total += cells[cell] * cells[cell]
        out[row] = total
