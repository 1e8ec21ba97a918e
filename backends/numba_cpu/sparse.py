"""Tile loops for a sparse block: (values, columns, row_starts, per_row).

A CSR array has the first three. Integer codes have no values, as all are 1, and no row starts, as each row has
``per_row`` entries. The columns are viewed as unsigned, which spares Numba's test for a negative index.
A row's entries may come in any order, but no column may come twice.
"""

from __future__ import annotations

from typing import Any

from numba import float64, int64

from ..arrays import Array
from .compiler import helper
from .simd import LANES, add_to, address, item, load, prefetch, store

_AHEAD = 2048  # entries: about a tile


@helper
def value_of(values: Any, entry: int) -> Any:
    return 1.0 if values is None else item(values, entry)


@helper
def start_of(row_starts: Any, per_row: int, row: int) -> Any:
    return row * per_row if row_starts is None else int64(item(row_starts, row))


@helper
def _fetch_ahead(array: Any, entry: int) -> None:
    if array is not None:
        prefetch(address(array, entry + _AHEAD))


@helper
def add_eta(block: Any, first: int, count: int, slopes: Array, etas: Array) -> None:
    values, columns, row_starts, per_row = block
    entry = start_of(row_starts, per_row, first)
    for row in range(count):
        end = start_of(row_starts, per_row, first + row + 1)
        sum0 = sum1 = sum2 = sum3 = 0.0  # four, as one alone would wait on itself
        while entry + 3 < end:
            sum0 += value_of(values, entry) * slopes[item(columns, entry)]
            sum1 += value_of(values, entry + 1) * slopes[item(columns, entry + 1)]
            sum2 += value_of(values, entry + 2) * slopes[item(columns, entry + 2)]
            sum3 += value_of(values, entry + 3) * slopes[item(columns, entry + 3)]
            entry += 4
        if entry + 1 < end:
            sum0 += value_of(values, entry) * slopes[item(columns, entry)]
            sum1 += value_of(values, entry + 1) * slopes[item(columns, entry + 1)]
            entry += 2
        if entry < end:
            sum2 += value_of(values, entry) * slopes[item(columns, entry)]
            entry += 1
        add_to(etas, row, (sum0 + sum1) + (sum2 + sum3))


@helper
def _scatter(block: Any, entry: int, end: int, factor: float, squared: bool, sums: Array, start: int) -> None:
    """Add a run of entries, or their squares, times a factor.

    Four columns are read before any sum is written, as a read can be held up by an earlier scattered write.
    """
    values, columns, _, _ = block
    while entry + 3 < end:
        _fetch_ahead(values, entry)
        _fetch_ahead(columns, entry)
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
def _term(values: Any, entry: int, factor: float, squared: bool) -> Any:
    return value_of(values, entry) * factor * value_of(values, entry) if squared else value_of(values, entry) * factor


@helper
def add_columns(block: Any, first: int, count: int, factors: Array, squared: bool, sums: Array) -> None:
    _, _, row_starts, per_row = block
    for row in range(count):
        begin, end = start_of(row_starts, per_row, first + row), start_of(row_starts, per_row, first + row + 1)
        _scatter(block, begin, end, item(factors, row), squared, sums, 0)


@helper
def add_dense_products(
    block: Any, first: int, count: int, scales: Array, panels: Array, n_dense: int, tile: int, out: Array, pitch: int
) -> None:
    """Add each sparse column's products with the dense panels to its line of ``out``."""
    values, columns, row_starts, per_row = block
    for row in range(count):
        begin, end = start_of(row_starts, per_row, first + row), start_of(row_starts, per_row, first + row + 1)
        column = 0
        while column < n_dense:
            cells = load(panels, column * tile + row * LANES, LANES) * item(scales, row)
            entry = begin
            while entry < end:
                at = int64(item(columns, entry)) * pitch + column
                store(out, at, load(out, at, LANES) + cells * float64(value_of(values, entry)))
                entry += 1
            column += LANES


@helper
def add_border(block: Any, first: int, count: int, curvatures: Array, places: Array, out: Array, pitch: int) -> None:
    """Add to each column's line its products with those that have ``places`` in a line. The others have -1."""
    values, columns, row_starts, per_row = block
    for row in range(count):
        begin, end = start_of(row_starts, per_row, first + row), start_of(row_starts, per_row, first + row + 1)
        chosen = begin
        while chosen < end:
            place = item(places, int64(item(columns, chosen)))
            if place >= 0:
                weighted, entry = value_of(values, chosen) * item(curvatures, row), begin
                while entry < end:
                    add_to(out, int64(item(columns, entry)) * pitch + place, value_of(values, entry) * weighted)
                    entry += 1
            chosen += 1


@helper
def add_products(block: Any, first: int, count: int, curvatures: Array, out: Array, pitch: int) -> None:
    """Add each product of two columns to the line of the one that comes later in its row."""
    values, columns, row_starts, per_row = block
    for row in range(count):
        begin, end = start_of(row_starts, per_row, first + row), start_of(row_starts, per_row, first + row + 1)
        while begin < end:  # eight entries stay in registers while they and all later ones pass by
            held_columns, held_values = _eight(columns, begin, end - 1), _eight(values, begin, end - 1)
            entry = begin
            while entry < end:
                line = int64(item(columns, entry)) * pitch
                weighted = value_of(values, entry) * item(curvatures, row)
                for held in range(8):
                    add_to(out, line + int64(held_columns[held]), held_values[held] * weighted)
                    if begin + held == entry:
                        break
                entry += 1
            begin += 8


@helper
def _eight(array: Any, first: int, last: int) -> Any:
    return (
        value_of(array, first),
        value_of(array, min(first + 1, last)),
        value_of(array, min(first + 2, last)),
        value_of(array, min(first + 3, last)),
        value_of(array, min(first + 4, last)),
        value_of(array, min(first + 5, last)),
        value_of(array, min(first + 6, last)),
        value_of(array, min(first + 7, last)),
    )
