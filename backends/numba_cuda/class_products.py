"""Products of ``A = [1 | X - centre]`` with a matrix that has a column for each class, at any size, in float64.

A block of threads computes a patch of the product, from slices of both factors that it stages in shared memory.
One read of X serves up to 64 classes. Patches for further classes run side by side, to find it in the cache.
"""

from __future__ import annotations

from functools import cache
from typing import Any

from numba import float64, int64, uint64

from .compiler import Kernel, helper
from .kernels import design_cell, summed
from .matrix import DeviceMatrix
from .memory import allocate
from .runtime import SIDE, THREADS, cuda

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
def class_products_kernel(mode: int, each: int, by_rows: bool) -> Kernel:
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

    return Kernel(products, 2 if each > 1 else 3, _STAGED + _DEPTH * edge)
