"""Tile loops for a sparse block: (values, columns, row_starts, per_row).

A CSR array has the first three. Integer codes have no values, as all are 1, and no row starts, as each row has
``per_row`` entries. The columns are viewed as unsigned, which spares Numba's test for a negative index.
A row's entries may come in any order, but no column may come twice.

A second-order sweep has three sums for each column. It keeps them in a *ledger*, side by side with the column's slope,
so that one cache line serves all four.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numba import float64, int64, uint64

from .. import threads
from ..arrays import Array, flat
from ..blocks import Codes, Sparse
from ..rows import Design
from .compiler import Kernel, helper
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


#: (values, columns, row_starts, per_row)
Entries: TypeAlias = tuple[Array | None, Array, Array | None, int]

_CHECKED_AT_ONCE = 500_000  # entries, which is worth a hand-over to another thread


def entries_of(design: Design) -> Entries | None:
    """Any mix of blocks can go as one CSR array."""
    block = design.blocks[1] if len(design.blocks) == 2 else None
    if isinstance(block, Codes):
        return None, _unsigned(flat(block.codes).ravel()), None, block.codes.shape[1]
    if isinstance(block, Sparse):
        entries = _of_csr(block.entries)
        if not block.may_repeat or not _repeats_a_column(entries, *block.shape):
            return entries
    return None if design.sparse is None else _of_csr(design.sparse)


def _of_csr(matrix: Any) -> Entries:
    index = np.promote_types(matrix.indices.dtype, matrix.indptr.dtype)
    return flat(matrix.data), _unsigned(flat(matrix.indices, index)), _unsigned(flat(matrix.indptr, index)), 0


def _unsigned(indices: Array) -> Array:
    return indices.view(f"u{indices.itemsize}")


def _repeats_a_column(entries: Entries, n_rows: int, width: int) -> bool:
    _, columns, row_starts, _ = entries
    step = max(1, n_rows * max(_CHECKED_AT_ONCE, width) // max(1, columns.size))

    def check(start: int) -> bool:
        last_rows = np.full(width, -1, np.int32)
        return bool(_find_repeat(columns.dtype, columns, row_starts, start, min(start + step, n_rows), last_rows))

    return threads.fold(check, range(0, n_rows, step), max, None)


@Kernel
def _find_repeat(columns: Array, row_starts: Array, start: int, stop: int, last_rows: Array) -> bool:
    repeats = 0
    for row in range(stop - start):
        for entry in range(int64(row_starts[start + row]), int64(row_starts[start + row + 1])):
            repeats += last_rows[item(columns, entry)] == row
            last_rows[item(columns, entry)] = row
    return repeats > 0


def selected(entries: Entries, width: int, chosen: Array, spans: Sequence[Any], n_threads: int | None) -> Sparse:
    """The ``chosen`` columns, in that order."""
    from scipy.sparse import csr_array

    values, columns, _, _ = entries
    kind, index = (None if values is None else values.dtype, columns.dtype), np.dtype(f"i{columns.itemsize}")
    places, starts = np.full(width + 1, -1, index), np.zeros(spans[-1][1] + 1, index)  # a code may be `width`
    places[chosen] = np.arange(chosen.size)
    threads.each(lambda span: _count(kind, entries, span, places, starts[1:]), spans, n_threads)
    size = np.cumsum(starts, out=starts)[-1]
    copy = np.empty(size, np.float32 if values is None else values.dtype), np.empty(size, index), starts
    threads.each(lambda span: _copy(kind, entries, span, places, copy), spans, n_threads)
    return Sparse(csr_array(copy, (starts.size - 1, chosen.size)), may_repeat=False)


@Kernel
def _count(entries: Any, span: Any, places: Array, counts: Array) -> None:
    _, columns, row_starts, per_row = entries
    for row in range(span[0], span[1]):
        count = 0
        for entry in range(start_of(row_starts, per_row, row), start_of(row_starts, per_row, row + 1)):
            count += places[item(columns, entry)] >= 0
        counts[row] = count


@Kernel
def _copy(entries: Any, span: Any, places: Array, copy: Any) -> None:
    """Every entry is written, and the next overwrites one that is not wanted. A branch would be hard to predict."""
    (values, columns, row_starts, per_row), (new_values, new_columns, new_starts) = entries, copy
    entry, at, end = start_of(row_starts, per_row, span[0]), uint64(new_starts[span[0]]), uint64(new_starts[span[1]])
    while at < end:
        place = places[item(columns, entry)]
        new_values[at], new_columns[at] = value_of(values, entry), place
        entry, at = entry + 1, at + uint64(place >= 0)
