"""The small kernels around the sweeps, and what they share. None uses an atomic, so sums come in a fixed order."""

from __future__ import annotations

import math
from typing import Any

from numba import float64, int64, uint64

from .runtime import THREADS, allocate, cuda, launch

_SIDE = math.isqrt(THREADS)


@cuda.jit(device=True)
def design_cell(X: Any, row: Any, column: Any, width: Any, centre: Any) -> Any:
    """A cell of ``[1 | X - centre]``, which has ``width`` columns. Past them it is 1."""
    if column == 0 or column >= width:
        return 1.0
    return float64(X[uint64(row), uint64(column - 1)]) - centre[column - 1]


@cuda.jit(device=True)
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


@cuda.jit
def add_rows(partial: Any, out: Any) -> None:
    """Sum the rows of ``partial`` into the start of ``out``. Several threads share each column."""
    shared = cuda.shared.array(0, float64)
    thread = int64(cuda.threadIdx.x)
    for left in range(int64(cuda.blockIdx.x) * _SIDE, partial.shape[1], int64(cuda.gridDim.x) * _SIDE):
        column, total = left + thread % _SIDE, 0.0
        if column < partial.shape[1]:
            for row in range(thread // _SIDE, partial.shape[0], _SIDE):
                total += partial[row, column]
        shared[thread] = total
        cuda.syncthreads()
        if thread < _SIDE and column < partial.shape[1]:
            for strand in range(1, _SIDE):
                total += shared[thread + strand * _SIDE]
            out[column] = total
        cuda.syncthreads()


def summed(partial: Any) -> Any:
    """The sum of the rows of ``partial``, on the device."""
    if partial.shape[0] == 1:
        return partial[0]
    total = allocate((partial.shape[1],))
    launch(add_rows, partial, total)
    return total


@cuda.jit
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


@cuda.jit
def segment_dots(
    values: Any, indices: Any, starts: Any, vector: Any, shift: Any, squared: Any, earlier: Any, out: Any
) -> None:
    """For each run of sparse entries, their products with ``vector[shift + index]``, plus any ``earlier``."""
    for segment in range(int64(cuda.grid(1)), starts.size - 1, int64(cuda.gridsize(1))):
        total = earlier[segment] if earlier.size else 0.0
        for entry in range(starts[segment], starts[segment + 1]):
            value = float64(values[entry])
            total += (value * value if squared else value) * vector[shift + indices[entry]]
        out[segment] = total


@cuda.jit
def segment_sums(values: Any, starts: Any, out: Any, shift: Any) -> None:
    for segment in range(int64(cuda.grid(1)), starts.size - 1, int64(cuda.gridsize(1))):
        total = 0.0
        for entry in range(starts[segment], starts[segment + 1]):
            total += values[entry]
        out[shift + segment] = total


@cuda.jit
def gather(source: Any, rows: Any, columns: Any, out: Any) -> None:
    """``out[:] = source[rows][:, columns]``, in ``out``'s dtype."""
    for cell in range(int64(cuda.grid(1)), out.size, int64(cuda.gridsize(1))):
        row, column = cell // columns.size, cell % columns.size
        out[row, column] = source[rows[row], columns[column]]
