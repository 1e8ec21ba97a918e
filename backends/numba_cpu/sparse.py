"""Tile loops for a sparse block: (values, columns, row_starts) of a CSR array.

The columns are viewed as unsigned, which spares Numba's test for a negative index.
"""

from __future__ import annotations

from typing import Any

from numba import float64, int64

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
    for row in range(count):
        begin, end = int64(item(row_starts, first + row)), int64(item(row_starts, first + row + 1))
        column = 0
        while column < n_dense:
            cells = load(panels, column // LANES * panel_size + row * LANES, LANES) * item(scales, row)
            entry = begin
            while entry < end:
                at = (n_dense + int64(item(columns, entry))) * pitch + column
                store(hessian, at, load(hessian, at, LANES) + cells * float64(item(values, entry)))
                entry += 1
            column += LANES
    for row in range(count):
        begin, end = int64(item(row_starts, first + row)), int64(item(row_starts, first + row + 1))
        while begin < end:  # eight entries stay in registers while they and all later ones pass by
            held_columns, held_values = _eight(columns, begin, end - 1), _eight(values, begin, end - 1)
            entry = begin
            while entry < end:
                line = (n_dense + int64(item(columns, entry))) * pitch + n_dense
                weighted = item(values, entry) * item(curvatures, row)
                for held in range(8):
                    add_to(hessian, line + int64(held_columns[held]), held_values[held] * weighted)
                    if begin + held == entry:
                        break
                entry += 1
            begin += 8


@helper
def _eight(array: Array, first: int, last: int) -> Any:
    return (
        item(array, first),
        item(array, min(first + 1, last)),
        item(array, min(first + 2, last)),
        item(array, min(first + 3, last)),
        item(array, min(first + 4, last)),
        item(array, min(first + 5, last)),
        item(array, min(first + 6, last)),
        item(array, min(first + 7, last)),
    )
