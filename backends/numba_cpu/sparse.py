"""Tile loops for a sparse block: (values, columns, row_starts) of a CSR array.

The columns are viewed as unsigned, which spares Numba's test for a negative index.
"""

from __future__ import annotations

from typing import Any

from numba import int64

from ..rows import Array
from .compiler import helper
from .simd import LANES, add_to, address, item, load, prefetch, store

_AHEAD = 2048  # entries: about a tile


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
        add_to(margins, row, even + odd)


@helper
def _scatter(block: Any, entry: int, end: int, factor: float, squared: bool, sums: Array, start: int) -> None:
    """Add a run of entries, or their squares, times a factor.

    Four columns are read before any sum is written, as a read can be held up by an earlier scattered write.
    """
    values, columns, _ = block
    while entry + 3 < end:
        prefetch(address(values, entry + _AHEAD))
        prefetch(address(columns, entry + _AHEAD))
        at0, at1 = start + int64(item(columns, entry)), start + int64(item(columns, entry + 1))
        at2, at3 = start + int64(item(columns, entry + 2)), start + int64(item(columns, entry + 3))
        add_to(sums, at0, _term(values, entry, factor, squared))
        add_to(sums, at1, _term(values, entry + 1, factor, squared))
        add_to(sums, at2, _term(values, entry + 2, factor, squared))
        add_to(sums, at3, _term(values, entry + 3, factor, squared))
        entry += 4
    if entry + 1 < end:
        at0, at1 = start + int64(item(columns, entry)), start + int64(item(columns, entry + 1))
        add_to(sums, at0, _term(values, entry, factor, squared))
        add_to(sums, at1, _term(values, entry + 1, factor, squared))
        entry += 2
    if entry < end:
        add_to(sums, start + int64(item(columns, entry)), _term(values, entry, factor, squared))


@helper
def _term(values: Array, entry: int, factor: float, squared: bool) -> Any:
    return item(values, entry) * factor * item(values, entry) if squared else item(values, entry) * factor


@helper
def add_columns(block: Any, first: int, count: int, factors: Array, squared: bool, sums: Array) -> None:
    row_starts = block[2]
    for row in range(count):
        begin, end = int64(item(row_starts, first + row)), int64(item(row_starts, first + row + 1))
        _scatter(block, begin, end, item(factors, row), squared, sums, 0)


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
            _scatter(block, begin, entry + 1, weighted, False, hessian, line + n_dense)
