"""Tile loops for a dense block whose columns are contiguous. Vectors run down a column.

While one tile is worked on, `set_eta` and `add_gradient` each fetch half of the next one's columns.
A wide tile is too large for the cache to hold two, so there each loop fetches the columns that it will
itself need next. `advance` does the work of both in one loop.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ..arrays import Array
from .compiler import helper, snippet
from .simd import (
    FETCH_DISTANCE,
    LANES,
    LINE,
    add_totals,
    address,
    cells_per_line,
    item,
    load,
    prefetch,
    splat,
    store,
    total,
    transpose,
)

_WIDE = 110  # columns


class ColumnMajor(NamedTuple):
    """Cell (i, j) is ``values[starts[j] + i]``: an array in Fortran order, or a table's separate columns."""

    values: Array
    starts: Array


@helper
def _column(block: ColumnMajor, first: int, count: int, column: int, centre: Array) -> Any:
    """Where a column's tile starts, its centre, and where to fetch from. Past the last column, that one repeats."""
    last = centre.size - 1
    at = item(block.starts, min(column, last)) + first
    ahead = item(block.starts, min(column + 4, last)) + first if centre.size > _WIDE else at + count
    return at, item(centre, min(column, last)), ahead


@helper
def set_eta(block: ColumnMajor, first: int, count: int, slopes: Array, centre: Array, etas: Array) -> None:
    values = block.values
    for column in range(0, centre.size, 4):
        at0, middle0, ahead0 = _column(block, first, count, column, centre)
        at1, middle1, ahead1 = _column(block, first, count, column + 1, centre)
        at2, middle2, ahead2 = _column(block, first, count, column + 2, centre)
        at3, middle3, ahead3 = _column(block, first, count, column + 3, centre)
        slope0 = item(slopes, column)
        slope1 = item(slopes, column + 1) if column + 1 < centre.size else 0.0
        slope2 = item(slopes, column + 2) if column + 2 < centre.size else 0.0
        slope3 = item(slopes, column + 3) if column + 3 < centre.size else 0.0
        for row in range(0, count, LANES):
            prefetch(address(values, ahead0 + row))
            prefetch(address(values, ahead1 + row))
            if centre.size > _WIDE:
                prefetch(address(values, ahead2 + row))
                prefetch(address(values, ahead3 + row))
            left = count - row
            eta = load(etas, row, LANES) if column else splat(0.0)
            eta += (load(values, at0 + row, left) - middle0) * slope0
            eta += (load(values, at1 + row, left) - middle1) * slope1
            eta += (load(values, at2 + row, left) - middle2) * slope2
            eta += (load(values, at3 + row, left) - middle3) * slope3
            store(etas, row, eta)


@helper
def upcoming(block: ColumnMajor, first: int, count: int) -> tuple[int, int]:
    """No one run of memory comes next, so `loss.derivatives` is given nothing new to fetch."""
    return address(block.starts, 0), 0


@helper
def add_gradient(block: ColumnMajor, first: int, count: int, residuals: Array, centre: Array, gradient: Array) -> None:
    values = block.values
    for column in range(0, centre.size, 4):
        at0, middle0, ahead0 = _column(block, first, count, column, centre)
        at1, middle1, ahead1 = _column(block, first, count, column + 1, centre)
        at2, middle2, ahead2 = _column(block, first, count, column + 2, centre)
        at3, middle3, ahead3 = _column(block, first, count, column + 3, centre)
        sum0 = sum1 = sum2 = sum3 = splat(0.0)
        for row in range(0, count, LANES):
            prefetch(address(values, ahead2 + row))
            prefetch(address(values, ahead3 + row))
            if centre.size > _WIDE:
                prefetch(address(values, ahead0 + row))
                prefetch(address(values, ahead1 + row))
            left = count - row
            residual = load(residuals, row, left)
            sum0 += (load(values, at0 + row, left) - middle0) * residual
            sum1 += (load(values, at1 + row, left) - middle1) * residual
            sum2 += (load(values, at2 + row, left) - middle2) * residual
            sum3 += (load(values, at3 + row, left) - middle3) * residual
        spare, zero = column + 4 - centre.size, splat(0.0)
        sum1, sum2, sum3 = sum1 if spare < 3 else zero, sum2 if spare < 2 else zero, sum3 if spare < 1 else zero
        add_totals(gradient, column, (sum0, sum1, sum2, sum3))


@helper
def _scaled(block: ColumnMajor, first: int, left: int, column: int, centre: Array, scale: Any) -> Any:
    at, middle, _ = _column(block, first, 0, column, centre)
    return (load(block.values, at, left) - middle) * scale if column < centre.size else splat(0.0)


@helper
def pack(
    block: ColumnMajor, first: int, count: int, scales: Array, centre: Array, panels: Array, panel_size: int
) -> None:
    """Write each ``(x - centre) * scale`` where `cross_products` expects it."""
    for column in range(0, centre.size, LANES):
        for row in range(0, count, LANES):
            at, scale = column // LANES * panel_size + row * LANES, load(scales, row, count - row)
            for lane in range(LANES):
                store(panels, at + lane * LANES, _scaled(block, first + row, count - row, column + lane, centre, scale))
            transpose(panels, at)


@helper
def copy_band(block: ColumnMajor, first: int, count: int, column: int, width: int, centre: Array, band: Any) -> None:
    """Write ``x - centre``, for so many columns from this one on, to a `products.Strided` with contiguous columns."""
    (values, starts), (cells, _, pitch) = block, band
    for place in range(width):
        source, middle, row = item(starts, column + place) + first, item(centre, column + place), 0
        while row < count:
            prefetch(address(values, source + count + row))
            store(cells, place * pitch + row, load(values, source + row, count - row) - middle)
            row += LANES


@helper
def advance(
    block: ColumnMajor, step: Any, slopes: Array, centre: Any, etas: Array, residuals: Array, gradient: Array
) -> None:
    """Set the linear predictors of a tile, and add the gradient of the one before, for `epoch`."""
    values, (new, old, count, _) = block.values, step
    back, grouped = new - old, slopes.size - slopes.size % 4
    for row in range(0, count, LANES):
        store(etas, row, splat(0.0))
    for column in range(0, grouped, 4):
        at0, middle0, slope0, ahead0 = _term(block, new, count, column, slopes, centre)
        at1, middle1, slope1, ahead1 = _term(block, new, count, column + 1, slopes, centre)
        at2, middle2, slope2, ahead2 = _term(block, new, count, column + 2, slopes, centre)
        at3, middle3, slope3, ahead3 = _term(block, new, count, column + 3, slopes, centre)
        sum0 = sum1 = sum2 = sum3 = splat(0.0)
        for row in range(0, count, LANES):
            for ahead in (ahead0, ahead1, ahead2, ahead3):
                prefetch(address(values, ahead + row))
            eta = load(etas, row, LANES)
            eta += (load(values, at0 + row, LANES) - middle0) * slope0
            eta += (load(values, at1 + row, LANES) - middle1) * slope1
            eta += (load(values, at2 + row, LANES) - middle2) * slope2
            eta += (load(values, at3 + row, LANES) - middle3) * slope3
            store(etas, row, eta)
            residual = load(residuals, row, LANES)
            sum0 += (load(values, at0 + row - back, LANES) - middle0) * residual
            sum1 += (load(values, at1 + row - back, LANES) - middle1) * residual
            sum2 += (load(values, at2 + row - back, LANES) - middle2) * residual
            sum3 += (load(values, at3 + row - back, LANES) - middle3) * residual
        add_totals(gradient, column, (sum0, sum1, sum2, sum3))
    for column in range(grouped, slopes.size):
        (at, middle, slope, ahead), sums = _term(block, new, count, column, slopes, centre), splat(0.0)
        for row in range(0, count, LANES):
            prefetch(address(values, ahead + row))
            eta = load(etas, row, LANES)
            store(etas, row, eta + (load(values, at + row, LANES) - middle) * slope)
            sums += (load(values, at + row - back, LANES) - middle) * load(residuals, row, LANES)
        gradient[column] += total(sums)


@helper
def _term(block: ColumnMajor, first: int, count: int, column: int, slopes: Array, centre: Any) -> Any:
    """Where a column's tile starts, its centre, its slope, and where to fetch from."""
    at = item(block.starts, column) + first
    if _is_long(block, count):
        ahead = item(block.starts, min(column + 4, slopes.size - 1)) + first
    else:
        ahead = at + FETCH_DISTANCE // LINE * cells_per_line(block.values)
    return at, 0.0 if centre is None else item(centre, column), item(slopes, column), ahead


@snippet
def _is_long(block: ColumnMajor, count: int) -> bool:
    """With short tiles all the columns are in effect read side by side, and with long ones four at a time."""
    return count > FETCH_DISTANCE // LINE * cells_per_line(block.values)


@helper
def fetch_rows(block: ColumnMajor, row: int, count: int, half: int) -> None:
    """With long tiles, fetch these eight rows for half of the four columns that `advance` starts with."""
    if _is_long(block, count):
        for column in (2 * half, 2 * half + 1):
            prefetch(address(block.values, item(block.starts, min(column, block.starts.size - 1)) + row))
