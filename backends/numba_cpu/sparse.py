"""Tile loops for a sparse block: (values, columns, row_starts, per_row).

A CSR array has the first three. Integer codes have no values, as all are 1, and no row starts, as each row has
``per_row`` entries. The columns are viewed as unsigned, which spares Numba's test for a negative index.
"""

from __future__ import annotations

from typing import Any

from numba import float64, int64

from ..arrays import Array
from .compiler import helper
from .simd import LANES, add_to, address, item, load, prefetch, store

_AHEAD = 2048  # entries: about a tile


@helper
def _value(values: Any, entry: int) -> Any:
    return 1.0 if values is None else item(values, entry)


@helper
def _start(row_starts: Any, per_row: int, row: int) -> Any:
    return row * per_row if row_starts is None else int64(item(row_starts, row))


@helper
def _fetch_ahead(array: Any, entry: int) -> None:
    if array is not None:
        prefetch(address(array, entry + _AHEAD))


@helper
def add_eta(block: Any, first: int, count: int, slopes: Array, etas: Array) -> None:
    values, columns, row_starts, per_row = block
    entry = _start(row_starts, per_row, first)
    for row in range(count):
        end, even, odd = _start(row_starts, per_row, first + row + 1), 0.0, 0.0
        while entry + 1 < end:  # two sums, as one alone would wait on itself
            even += _value(values, entry) * slopes[item(columns, entry)]
            odd += _value(values, entry + 1) * slopes[item(columns, entry + 1)]
            entry += 2
        if entry < end:
            even += _value(values, entry) * slopes[item(columns, entry)]
            entry += 1
        add_to(etas, row, even + odd)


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
    return _value(values, entry) * factor * _value(values, entry) if squared else _value(values, entry) * factor


@helper
def add_columns(block: Any, first: int, count: int, factors: Array, squared: bool, sums: Array) -> None:
    _, _, row_starts, per_row = block
    for row in range(count):
        begin, end = _start(row_starts, per_row, first + row), _start(row_starts, per_row, first + row + 1)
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
    values, columns, row_starts, per_row = block
    for row in range(count):
        begin, end = _start(row_starts, per_row, first + row), _start(row_starts, per_row, first + row + 1)
        column = 0
        while column < n_dense:
            cells = load(panels, column // LANES * panel_size + row * LANES, LANES) * item(scales, row)
            entry = begin
            while entry < end:
                at = (n_dense + int64(item(columns, entry))) * pitch + column
                store(hessian, at, load(hessian, at, LANES) + cells * float64(_value(values, entry)))
                entry += 1
            column += LANES
    for row in range(count):
        begin, end = _start(row_starts, per_row, first + row), _start(row_starts, per_row, first + row + 1)
        while begin < end:  # eight entries stay in registers while they and all later ones pass by
            held_columns, held_values = _eight(columns, begin, end - 1), _eight(values, begin, end - 1)
            entry = begin
            while entry < end:
                line = (n_dense + int64(item(columns, entry))) * pitch + n_dense
                weighted = _value(values, entry) * item(curvatures, row)
                for held in range(8):
                    add_to(hessian, line + int64(held_columns[held]), held_values[held] * weighted)
                    if begin + held == entry:
                        break
                entry += 1
            begin += 8


@helper
def _eight(array: Any, first: int, last: int) -> Any:
    return (
        _value(array, first),
        _value(array, min(first + 1, last)),
        _value(array, min(first + 2, last)),
        _value(array, min(first + 3, last)),
        _value(array, min(first + 4, last)),
        _value(array, min(first + 5, last)),
        _value(array, min(first + 6, last)),
        _value(array, min(first + 7, last)),
    )
