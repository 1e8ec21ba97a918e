"""Tile loops for a sparse block: (values, columns, row_starts) of a CSR array.

The columns are viewed as unsigned, which spares Numba's test for a negative index.
"""

from __future__ import annotations

from typing import Any

from numba import int64

from ..rows import Array
from .compiler import helper
from .simd import LANES, add_to, item, load, prefetch, store


@helper
def add_margins(block: Any, first: int, count: int, slopes: Array, margins: Array) -> None:
    values, columns, row_starts = block
    entry = int64(item(row_starts, first))
    for row in range(count):
        end, even, odd = int64(item(row_starts, first + row + 1)), 0.0, 0.0
        while entry + 1 < end:  # two sums, as one alone would wait on itself
            even += item(values, entry) * slopes[item(columns, entry)]
            odd += item(values, entry + 1) * slopes[item(columns, entry + 1)]
            entry += 2
        if entry < end:
            even += item(values, entry) * slopes[item(columns, entry)]
            entry += 1
        margins[row] += even + odd


@helper
def add_gradient(block: Any, first: int, count: int, residuals: Array, gradient: Array) -> None:
    """The tile's entries are in cache by now, so memory is free to bring the next tile's."""
    values, columns, row_starts = block
    entry = int64(item(row_starts, first))
    size = int64(item(row_starts, first + count)) - entry
    for row in range(count):
        end, residual = int64(item(row_starts, first + row + 1)), item(residuals, row)
        for ahead in range(entry + size, end + size, LANES):
            prefetch(values, ahead)
            prefetch(columns, ahead)
        while entry < end:
            gradient[item(columns, entry)] += item(values, entry) * residual
            entry += 1


@helper
def add_squares(block: Any, first: int, count: int, curvatures: Array, diagonal: Array) -> None:
    values, columns, row_starts = block
    entry = int64(item(row_starts, first))
    for row in range(count):
        end, curvature = int64(item(row_starts, first + row + 1)), item(curvatures, row)
        while entry < end:
            diagonal[item(columns, entry)] += item(values, entry) * curvature * item(values, entry)
            entry += 1


@helper
def add_products(
    block: Any,
    first: int,
    count: int,
    curvatures: Array,
    scales: Array,
    panels: Array,
    panel_size: int,
    n_dense: int,
    hessian: Array,
    pitch: int,
) -> None:
    """Add to the sparse columns' rows of the lower triangle: products with the dense panels, then with each other."""
    values, columns, row_starts = block
    whole = n_dense // LANES * LANES  # a vector past the dense columns would stall the sparse ones that it overlaps
    for row in range(count):
        begin, end = int64(item(row_starts, first + row)), int64(item(row_starts, first + row + 1))
        for entry in range(begin, end):
            line = (n_dense + int64(item(columns, entry))) * pitch
            scaled, weighted = item(values, entry) * item(scales, row), item(values, entry) * item(curvatures, row)
            column, at = 0, row * LANES
            while column < whole:
                store(hessian, line + column, load(hessian, line + column, LANES) + load(panels, at, LANES) * scaled)
                column, at = column + LANES, at + panel_size
            while column < n_dense:
                add_to(hessian, line + column, item(panels, at) * scaled)
                column, at = column + 1, at + 1
            earlier = begin
            while earlier <= entry:
                add_to(hessian, line + n_dense + int64(item(columns, earlier)), item(values, earlier) * weighted)
                earlier += 1
