"""The Hessian of a dense block: ``A.T @ diag(curvature) @ A`` for ``A = [1 | X - centre]``, in float64."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

from numba import float64, int64

from ..arrays import Array
from .kernels import add_rows, design_cell
from .runtime import THREADS, allocate, cuda, download, launch, most_blocks

_SIDE = math.isqrt(THREADS)
_DEPTH = 16  # rows staged in shared memory at a time


def hessian(X: Any, shape: tuple[int, int], by_rows: bool, centre: Any, curvatures: Any) -> Array:
    width = 1 + shape[1]
    each = 2 if width <= 2 * _SIDE else 4
    squares = -(-width // (each * _SIDE))
    # A task is one square of the lower triangle over one stretch of the rows; there are enough to fill the card.
    stretches = max(1, 2 * most_blocks() // (squares * (squares + 1)))
    partial, total = allocate((stretches, width * width)), allocate((width * width,))
    launch(products_kernel(each, by_rows), X, shape[0], width, centre, curvatures, partial)
    launch(add_rows, partial, total)
    return download(total).reshape(width, width)


@cache
def products_kernel(each: int, by_rows: bool) -> Any:
    """Each thread keeps ``each`` by ``each`` sums of a square in registers."""
    edge = each * _SIDE
    pitch = edge + 1
    staged, n_sums = _DEPTH * pitch, each * each

    def products(X: Any, n_rows: Any, width: Any, centre: Any, curvatures: Any, partial: Any) -> None:
        shared = cuda.shared.array(0, float64)  # the staged cells of the square's lines, then of its columns
        sums = cuda.local.array(n_sums, float64)
        thread, stretches, squares = int64(cuda.threadIdx.x), partial.shape[0], (width + edge - 1) // edge
        for task in range(int64(cuda.blockIdx.x), stretches * squares * (squares + 1) // 2, int64(cuda.gridDim.x)):
            stretch, top, left = task % stretches, 0, task // stretches
            while left > top:
                top += 1
                left -= top
            top, left = top * edge, left * edge
            for place in range(n_sums):
                sums[place] = 0.0
            for first in range(stretch * _DEPTH, n_rows, stretches * _DEPTH):
                for cell in range(thread, _DEPTH * edge, THREADS):
                    depth = cell // edge if by_rows else cell % _DEPTH
                    column = cell % edge if by_rows else cell // _DEPTH
                    down = across = 0.0
                    if first + depth < n_rows:
                        down = design_cell(X, first + depth, top + column, width, centre) * curvatures[first + depth]
                        across = design_cell(X, first + depth, left + column, width, centre)
                    shared[depth * pitch + column], shared[staged + depth * pitch + column] = down, across
                cuda.syncthreads()
                for depth in range(_DEPTH):
                    for place in range(n_sums):
                        down = shared[depth * pitch + thread // _SIDE + place // each * _SIDE]
                        sums[place] += down * shared[staged + depth * pitch + thread % _SIDE + place % each * _SIDE]
                cuda.syncthreads()
            for place in range(n_sums):
                line, column = (
                    top + thread // _SIDE + place // each * _SIDE,
                    left + thread % _SIDE + place % each * _SIDE,
                )
                if column <= line < width:
                    partial[stretch, line * width + column] = partial[stretch, column * width + line] = sums[place]

    return cuda.jit(products)
