"""Tile loops for a sparse block: (values, columns, row_starts, per_row).

A CSR array has the first three. Integer codes have no values, as all are 1, and no row starts, as each row has
``per_row`` entries. The columns are viewed as unsigned, which spares Numba's test for a negative index.
A row's entries may come in any order, but no column may come twice.

A second-order sweep has three sums for each column. It keeps them in a *ledger*, side by side with the column's slope,
so that one cache line serves all four.
"""

from __future__ import annotations

from typing import Any

from numba import float64, int64

from ..arrays import Array
from .compiler import helper
from .simd import LANES, add_to, address, item, load, prefetch, splat, store

_AHEAD = 2048  # entries: about a tile
LEDGER = 4  # cells for each column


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
def open_ledger(slopes: Array, ledger: Array) -> None:
    for cell in range(0, slopes.size * LEDGER, LANES):
        store(ledger, cell, splat(0.0))
    for column in range(slopes.size):
        add_to(ledger, column * LEDGER, item(slopes, column))


@helper
def close_ledger(ledger: Array, width: int, lines: int, out: Array, pitch: int) -> None:
    """Add each column's first sums to so many lines of ``out``."""
    for line in range(lines):
        for column in range(width):
            add_to(out, line * pitch + column, item(ledger, column * LEDGER + 1 + line))


@helper
def _product(block: Any, entry: int, slopes: Array, stride: int) -> Any:
    return value_of(block[0], entry) * item(slopes, int64(item(block[1], entry)) * stride)


@helper
def add_eta(block: Any, first: int, count: int, slopes: Array, stride: int, etas: Array) -> None:
    _, _, row_starts, per_row = block
    entry = start_of(row_starts, per_row, first)
    for row in range(count):
        end = start_of(row_starts, per_row, first + row + 1)
        sum0 = sum1 = sum2 = sum3 = 0.0  # four, as one alone would wait on itself
        while entry + 3 < end:
            sum0 += _product(block, entry, slopes, stride)
            sum1 += _product(block, entry + 1, slopes, stride)
            sum2 += _product(block, entry + 2, slopes, stride)
            sum3 += _product(block, entry + 3, slopes, stride)
            entry += 4
        if entry + 1 < end:
            sum0 += _product(block, entry, slopes, stride)
            sum1 += _product(block, entry + 1, slopes, stride)
            entry += 2
        if entry < end:
            sum2 += _product(block, entry, slopes, stride)
            entry += 1
        add_to(etas, row, (sum0 + sum1) + (sum2 + sum3))


@helper
def add_gradient(block: Any, first: int, count: int, residuals: Array, gradient: Array) -> None:
    """Four columns are read before any sum is written, as a read can be held up by an earlier scattered write."""
    values, columns, row_starts, per_row = block
    entry = start_of(row_starts, per_row, first)
    for row in range(count):
        end, residual = start_of(row_starts, per_row, first + row + 1), item(residuals, row)
        while entry + 3 < end:
            _fetch_ahead(values, entry)
            _fetch_ahead(columns, entry)
            at0, at1 = int64(item(columns, entry)), int64(item(columns, entry + 1))
            at2, at3 = int64(item(columns, entry + 2)), int64(item(columns, entry + 3))
            add_to(gradient, at0, value_of(values, entry) * residual)
            add_to(gradient, at1, value_of(values, entry + 1) * residual)
            add_to(gradient, at2, value_of(values, entry + 2) * residual)
            add_to(gradient, at3, value_of(values, entry + 3) * residual)
            entry += 4
        if entry + 1 < end:
            at0, at1 = int64(item(columns, entry)), int64(item(columns, entry + 1))
            add_to(gradient, at0, value_of(values, entry) * residual)
            add_to(gradient, at1, value_of(values, entry + 1) * residual)
            entry += 2
        if entry < end:
            add_to(gradient, int64(item(columns, entry)), value_of(values, entry) * residual)
            entry += 1


@helper
def add_moments(block: Any, first: int, count: int, residuals: Array, curvatures: Array, ledger: Array) -> None:
    """The gradient, and the Hessian's first row and diagonal."""
    values, columns, row_starts, per_row = block
    entry = start_of(row_starts, per_row, first)
    for row in range(count):
        end, residual, curvature = start_of(row_starts, per_row, first + row + 1), residuals[row], curvatures[row]
        while entry < end:
            _fetch_ahead(values, entry)
            at, value = int64(item(columns, entry)) * LEDGER, float64(value_of(values, entry))
            add_to(ledger, at + 1, value * residual)
            add_to(ledger, at + 2, value * curvature)
            add_to(ledger, at + 3, value * curvature * value)
            entry += 1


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
