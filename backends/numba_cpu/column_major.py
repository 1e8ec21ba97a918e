"""Tile loops for a dense block whose columns are contiguous. Vectors run down a column.

While one tile is worked on, each of the two loops fetches half of the next one's columns, so that
memory is never idle.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ..rows import Array
from .compiler import helper
from .simd import LANES, item, load, prefetch, splat, store, store_totals, transpose


class ColumnMajor(NamedTuple):
    """Cell (i, j) is ``values[starts[j] + i]``: an array in Fortran order, or a table's separate columns."""

    values: Array
    starts: Array


@helper
def _column(block: ColumnMajor, first: int, column: int, centre: Array) -> Any:
    """Where a column's tile starts, and its centre. Past the last column, that one is repeated."""
    column = min(column, centre.size - 1)
    return item(block.starts, column) + first, item(centre, column)


@helper
def set_margins(block: ColumnMajor, first: int, count: int, slopes: Array, centre: Array, margins: Array) -> None:
    values = block.values
    for column in range(0, centre.size, 4):
        at0, middle0 = _column(block, first, column, centre)
        at1, middle1 = _column(block, first, column + 1, centre)
        at2, middle2 = _column(block, first, column + 2, centre)
        at3, middle3 = _column(block, first, column + 3, centre)
        slope0 = item(slopes, column)
        slope1 = item(slopes, column + 1) if column + 1 < centre.size else 0.0
        slope2 = item(slopes, column + 2) if column + 2 < centre.size else 0.0
        slope3 = item(slopes, column + 3) if column + 3 < centre.size else 0.0
        for row in range(0, count, LANES):
            prefetch(values, at0 + count + row)
            prefetch(values, at1 + count + row)
            left = count - row
            one = (load(values, at0 + row, left) - middle0) * slope0 + (
                load(values, at1 + row, left) - middle1
            ) * slope1
            two = (load(values, at2 + row, left) - middle2) * slope2 + (
                load(values, at3 + row, left) - middle3
            ) * slope3
            store(margins, row, load(margins, row, LANES) + one + two if column else one + two)


@helper
def add_gradient(block: ColumnMajor, first: int, count: int, residuals: Array, centre: Array, gradient: Array) -> None:
    values = block.values
    for column in range(0, centre.size, 4):
        at0, middle0 = _column(block, first, column, centre)
        at1, middle1 = _column(block, first, column + 1, centre)
        at2, middle2 = _column(block, first, column + 2, centre)
        at3, middle3 = _column(block, first, column + 3, centre)
        sum0 = sum1 = sum2 = sum3 = splat(0.0)
        for row in range(0, count, LANES):
            prefetch(values, at2 + count + row)
            prefetch(values, at3 + count + row)
            left = count - row
            residual = load(residuals, row, left)
            sum0 += (load(values, at0 + row, left) - middle0) * residual
            sum1 += (load(values, at1 + row, left) - middle1) * residual
            sum2 += (load(values, at2 + row, left) - middle2) * residual
            sum3 += (load(values, at3 + row, left) - middle3) * residual
        before = load(gradient, column, LANES)
        store_totals(gradient, column, sum0, sum1, sum2, sum3)
        store(gradient, column, before + load(gradient, column, min(4, centre.size - column)))


@helper
def _scaled(block: ColumnMajor, first: int, left: int, column: int, centre: Array, scale: Any) -> Any:
    at, middle = _column(block, first, column, centre)
    return (load(block.values, at, left) - middle) * scale if column < centre.size else splat(0.0)


@helper
def pack(block: ColumnMajor, first: int, count: int, scales: Array, centre: Array, panels: Array, panel_size: int) -> None:
    """Write each ``(x - centre) * scale`` where `cross_products` expects it."""
    for column in range(0, centre.size, LANES):
        for row in range(0, count, LANES):
            at, scale = column // LANES * panel_size + row * LANES, load(scales, row, count - row)
            for lane in range(LANES):
                store(panels, at + lane * LANES, _scaled(block, first + row, count - row, column + lane, centre, scale))
            transpose(panels, at)
