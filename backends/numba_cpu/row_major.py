"""Tile loops for a dense block whose rows are contiguous and fill a vector. Vectors run along a row.

A row's last vector ends where the row does, overlapping the one before, because a masked load is
slow on many processors. `set_eta` and `add_gradient` each fetch a share of the next tile while they
work on this one. `advance` does the work of both in one loop.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ..arrays import Array
from .compiler import helper, snippet
from .loss import FETCHES
from .simd import (
    FETCH_DISTANCE,
    LANES,
    LINE,
    address,
    cells_per_line,
    item,
    last_lanes,
    load,
    prefetch,
    splat,
    store,
    store_totals,
)

#: Places in a span that `advance` reads at once. A core draws more from memory on several than on one.
#: Its loops are written out for four.
STREAMS = 4


class RowMajor(NamedTuple):
    """Cell (i, j) lies ``i * stride + j`` cells from the start of ``values``.

    The stride may be negative, so cells are read with `item` or `load`: indexing would wrap around.
    """

    values: Array
    stride: int


@helper
def set_eta(block: RowMajor, first: int, count: int, slopes: Array, centre: Array, etas: Array) -> None:
    values, stride = block
    last, fresh = centre.size - LANES, (centre.size - 1) % LANES + 1
    last_middle, last_slope = load(centre, last, LANES), last_lanes(load(slopes, last, LANES), fresh)
    ahead, pace = _share(block, first, count, centre.size, 0)
    for row in range(0, count - 3, 4):
        at = (first + row) * stride
        ahead = _fetch(values, ahead, pace)
        sum0 = (load(values, at + last, LANES) - last_middle) * last_slope
        sum1 = (load(values, at + last + stride, LANES) - last_middle) * last_slope
        sum2 = (load(values, at + last + 2 * stride, LANES) - last_middle) * last_slope
        sum3 = (load(values, at + last + 3 * stride, LANES) - last_middle) * last_slope
        column = 0
        while column < last:
            ahead = _fetch(values, ahead, pace)
            middle, slope = load(centre, column, LANES), load(slopes, column, LANES)
            sum0 += (load(values, at, LANES) - middle) * slope
            sum1 += (load(values, at + stride, LANES) - middle) * slope
            sum2 += (load(values, at + 2 * stride, LANES) - middle) * slope
            sum3 += (load(values, at + 3 * stride, LANES) - middle) * slope
            column, at = column + LANES, at + LANES
        store_totals(etas, row, 1, (sum0, sum1, sum2, sum3))
    for row in range(count - count % 4, count):
        etas[row] = 0.0
        for column in range(centre.size):
            etas[row] += (item(values, (first + row) * stride + column) - centre[column]) * slopes[column]


@helper
def add_gradient(block: RowMajor, first: int, count: int, residuals: Array, centre: Array, gradient: Array) -> None:
    values, stride = block
    ahead, pace = _share(block, first, count, centre.size, 1)
    for start in range(0, centre.size, LANES):
        column = min(start, centre.size - LANES)
        at, middle = first * stride + column, load(centre, column, LANES)
        sum0 = sum1 = sum2 = sum3 = splat(0.0)
        row = 0
        while row < count - 3:
            ahead = _fetch(values, ahead, pace)
            sum0 += (load(values, at, LANES) - middle) * item(residuals, row)
            sum1 += (load(values, at + stride, LANES) - middle) * item(residuals, row + 1)
            sum2 += (load(values, at + 2 * stride, LANES) - middle) * item(residuals, row + 2)
            sum3 += (load(values, at + 3 * stride, LANES) - middle) * item(residuals, row + 3)
            row, at = row + 4, at + 4 * stride
        while row < count:
            sum0 += (load(values, at, LANES) - middle) * item(residuals, row)
            row, at = row + 1, at + stride
        sums = last_lanes((sum0 + sum1) + (sum2 + sum3), centre.size - start)
        store(gradient, column, load(gradient, column, LANES) + sums)


@helper
def upcoming(block: RowMajor, first: int, count: int) -> tuple[int, int]:
    return address(block.values, (first + count) * block.stride), LINE


@snippet
def _share(block: RowMajor, first: int, count: int, width: int, half: int) -> tuple[int, int]:
    """Where a loop starts to fetch its half of what `loss` leaves of the next tile, and how far it moves each step."""
    fetched = FETCHES * cells_per_line(block.values) // LANES  # for each row
    rest, vectors = max(0, width - fetched), (width + LANES - 1) // LANES
    start = (first + count) * block.stride + count * fetched + half * count * rest // 2
    return start, (2 * rest + vectors - 1) // vectors


@snippet
def _fetch(values: Array, ahead: int, pace: int) -> int:
    prefetch(address(values, ahead))
    if cells_per_line(values) == LANES:
        prefetch(address(values, ahead + LANES))
    return ahead + pace


@helper
def pack(block: RowMajor, first: int, count: int, scales: Array, centre: Array, panels: Array, panel_size: int) -> None:
    """Write each ``(x - centre) * scale`` where `cross_products` expects it."""
    values, stride = block
    for column in range(0, centre.size, LANES):
        left, panel = centre.size - column, column // LANES * panel_size
        middle = load(centre, column, left)
        for row in range(count):
            cells = load(values, (first + row) * stride + column, left) - middle
            store(panels, panel + row * LANES, cells * item(scales, row))


@helper
def copy_band(block: RowMajor, first: int, count: int, column: int, width: int, centre: Array, band: Any) -> None:
    """Write ``x - centre``, for so many columns from this one on, to a `products.Strided` with contiguous rows."""
    (values, stride), (cells, pitch, _) = block, band
    for row in range(count):
        source, target, at = (first + row) * stride + column, row * pitch, 0
        while at + LANES <= width:
            store(cells, target + at, load(values, source + at, LANES) - load(centre, column + at, LANES))
            at += LANES
        if at < width:
            store(cells, target + at, load(values, source + at, width - at) - load(centre, column + at, width - at))


@helper
def advance(
    block: RowMajor, step: Any, slopes: Array, centre: Any, etas: Array, residuals: Array, gradient: Array
) -> None:
    """Set the linear predictors of a tile, and add the gradient of the one before, for `epoch`.

    The four rows that are worked on together come from four `STREAMS`, so each is read straight through.
    """
    (values, stride), (new, old, count, length) = block, step
    apart, back = length * stride, (new - old) * stride
    last, fresh = slopes.size - LANES, (slopes.size - 1) % LANES + 1
    last_slope, last_sums = last_lanes(load(slopes, last, LANES), fresh), splat(0.0)
    for row in range(count):
        at, sums = (new + row) * stride, (splat(0.0), splat(0.0), splat(0.0), splat(0.0))
        factors = (
            item(residuals, row),
            item(residuals, row + count),
            item(residuals, row + 2 * count),
            item(residuals, row + 3 * count),
        )
        column = 0
        while column < last:
            middle = _middle(centre, column)
            sums = _add_cells(values, at + column, apart, middle, load(slopes, column, LANES), sums)
            before = load(gradient, column, LANES)
            store(gradient, column, _add_rows(values, at + column - back, apart, middle, factors, before))
            column += LANES
        middle = _middle(centre, last)
        store_totals(etas, row, count, _add_cells(values, at + last, apart, middle, last_slope, sums))
        last_sums += _add_rows(values, at + last - back, apart, middle, factors, splat(-0.0))
    store(gradient, last, load(gradient, last, LANES) + last_lanes(last_sums, fresh))


@helper
def _middle(centre: Any, column: int) -> Any:
    return splat(0.0) if centre is None else load(centre, column, LANES)


@helper
def _add_cells(values: Array, at: int, apart: int, middle: Any, slope: Any, sums: Any) -> Any:
    """Add a vector of each stream's row to that row's sum."""
    if cells_per_line(values) == LANES:  # float32 is bound by arithmetic, where a prefetch costs more than it saves
        for stream in range(STREAMS):
            prefetch(address(values, at + stream * apart) + FETCH_DISTANCE)
    return (
        sums[0] + (load(values, at, LANES) - middle) * slope,
        sums[1] + (load(values, at + apart, LANES) - middle) * slope,
        sums[2] + (load(values, at + 2 * apart, LANES) - middle) * slope,
        sums[3] + (load(values, at + 3 * apart, LANES) - middle) * slope,
    )


@helper
def _add_rows(values: Array, at: int, apart: int, middle: Any, factors: Any, sums: Any) -> Any:
    """Add a vector of each stream's row, times that row's factor, to one sum."""
    for stream in range(STREAMS):
        sums += (load(values, at + stream * apart, LANES) - middle) * factors[stream]
    return sums


@helper
def fetch_rows(block: RowMajor, row: int, count: int, half: int) -> None:
    """Tiles are so short that the streams run on by themselves."""
