"""Products of a tile's dense and sparse cells with matrices that have a column for each class.

Vectors run along the classes and the cells of X are taken one at a time, so the same loops serve every layout, and both
``X @ theta`` and ``X.T @ residuals``.
"""

from __future__ import annotations

from typing import Any, TypeAlias

from numba import float64, int64

from ..arrays import Array
from .compiler import helper, routine
from .quads import QUAD, add_quad, patch_product
from .simd import HAS_AVX512, LINE, add_to, address, item, prefetch
from .sparse import start_of, value_of

#: (cells, down, across): cell (i, j) is ``cells[i * down + j * across]``. Where columns are classes, ``across`` is 1.
Strided: TypeAlias = tuple[Array, int, int]

# The (rows, classes) of patches whose sums just fill the registers, for many classes and for what is left of them.
_WIDE, _MIDDLING, _SLIM = ((8, 16), (8, 8), (8, 4)) if HAS_AVX512 else ((4, 12), (6, 8), (8, 4))
_add_wide, _add_middling, _add_slim = (patch_product(*shape) for shape in (_WIDE, _MIDDLING, _SLIM))
#: `add_dense` may read this many rows past the end of its left operand.
OVERHANG = 8
_AHEAD = 8  # entries, whose work takes about as long as a read from the last-level cache
_LINES_FETCHED = 3  # the processor follows a longer row by itself


@routine
def add_dense(left: Strided, right: Strided, out: Strided, shape: tuple[int, int, int], ahead: int, pace: int) -> int:
    """``out += left @ right``, where ``shape`` is (rows, depth, classes) and the classes are whole quads.

    So that memory is never idle, it fetches ``pace`` bytes from the address ``ahead`` on for each cell of ``left``.
    Returns where that ends.
    """
    (rows, depth, classes), column = shape, 0
    end = ahead + pace * rows * depth
    while column < classes:
        rest, row = classes - column, 0
        is_wide = rest >= _WIDE[1] and rest != _WIDE[1] + QUAD  # two middling patches beat a wide and a slim one
        height, width = _WIDE if is_wide else _MIDDLING if rest > QUAD else _SLIM
        while row < rows:
            due = min(end, ahead + pace * height * depth)
            while ahead < due:
                prefetch(ahead)
                ahead += LINE
            if is_wide:
                _add_wide(left, right, out, row, column, rows - row, depth)
            elif rest > QUAD:
                _add_middling(left, right, out, row, column, rows - row, depth)
            else:
                _add_slim(left, right, out, row, column, rows - row, depth)
            row += height
        column += width
    return end


@helper
def add_row(target: Array, to: int, source: Array, at: int, size: int, factor: float) -> None:
    """``target[to : to + size] += factor * source[at : at + size]``."""
    done = 0
    while done + QUAD <= size:
        add_quad(target, to + done, source, at + done, factor)
        done += QUAD
    for _ in range(QUAD - 1):  # a bound that is compiled in, so that LLVM unrolls the loop and does not vectorise it
        if done == size:
            break
        add_to(target, to + done, factor * item(source, at + done))
        done += 1


@routine
def add_sparse(block: Any, first: int, count: int, slopes: Strided, etas: Strided) -> None:
    """``etas += X @ slopes``, for a block from `sparse`."""
    values, columns, row_starts, per_row = block
    entry, pitch = start_of(row_starts, per_row, first), slopes[1]
    for row in range(count):
        end = start_of(row_starts, per_row, first + row + 1)
        while entry < end:
            _fetch(values, columns, entry, slopes)
            at, value = int64(item(columns, entry)) * pitch, float64(value_of(values, entry))
            add_row(etas[0], row * etas[1], slopes[0], at, pitch, value)
            entry += 1


@routine
def add_sparse_transposed(block: Any, first: int, count: int, is_squared: bool, factors: Strided, out: Strided) -> None:
    """``out += X.T @ factors``, or the same for the squares of X."""
    values, columns, row_starts, per_row = block
    entry, pitch = start_of(row_starts, per_row, first), out[1]
    for row in range(count):
        end = start_of(row_starts, per_row, first + row + 1)
        while entry < end:
            _fetch(values, columns, entry, out)
            to, value = int64(item(columns, entry)) * pitch, float64(value_of(values, entry))
            add_row(out[0], to, factors[0], row * factors[1], pitch, value * value if is_squared else value)
            entry += 1


@helper
def _fetch(values: Any, columns: Array, entry: int, matrix: Strided) -> None:
    """Fetch the start of the row that a later entry will need. Codes seldom have enough columns to leave the cache."""
    if values is not None:
        start = address(matrix[0], int64(item(columns, min(entry + _AHEAD, columns.size - 1))) * matrix[1])
        for line in range(_LINES_FETCHED):
            prefetch(start + line * LINE)
