"""Tile loops for contiguous rows that are shorter than a vector, and would leave its lanes idle.

`set_eta` or `advance` turns each tile into centred columns, which the other loops then read.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ..arrays import Array
from .compiler import helper
from .loss import FETCHES
from .simd import (
    LANES,
    LINE,
    add_totals,
    address,
    cells_per_line,
    item,
    load,
    load_columns,
    prefetch,
    splat,
    store,
    transpose,
)


class Narrow(NamedTuple):
    values: Array
    #: (0, 1, ...) for the columns. A tuple's length is compiled in, so the turn is a few shuffles.
    places: tuple[int, ...]
    #: The tile in runs of eight rows: row i of column j is at ``i // 8 * 8 * width + j * 8 + i % 8``.
    turned: Array


@helper
def set_eta(block: Narrow, first: int, count: int, slopes: Array, centre: Array, etas: Array) -> None:
    values, places, turned = block
    width, row = len(places), 0
    while row + LANES <= count:
        if width * LANES > FETCHES * cells_per_line(values):  # the one line that `loss.derivatives` leaves
            prefetch(address(values, (first + 2 * count) * width - row - 1))
        _turn(block, first, row, slopes, centre, etas)
        row += LANES
    for lane in range(LANES if row < count else 0):
        etas[row + lane] = 0.0
        for column in range(width):
            cell = values[(first + row + lane) * width + column] - centre[column] if row + lane < count else 0.0
            turned[row * width + column * LANES + lane] = cell
            etas[row + lane] += cell * slopes[column]


@helper
def upcoming(block: Narrow, first: int, count: int) -> tuple[int, int]:
    width = len(block.places)
    step = width * LANES * LINE // (cells_per_line(block.values) * FETCHES)
    return address(block.values, (first + count) * width), min(LINE, step + 1)


@helper
def add_gradient(block: Narrow, first: int, count: int, residuals: Array, centre: Array, gradient: Array) -> None:
    width = len(block.places)
    for column in range(0, width, 4):  # four at a time, as one sum alone would wait on itself
        sum0 = sum1 = sum2 = sum3 = splat(0.0)
        for row in range(0, count, LANES):
            at, residual = row * width + column * LANES, load(residuals, row, LANES)
            sum0 += load(block.turned, at, LANES) * residual
            if column + 1 < width:
                sum1 += load(block.turned, at + LANES, LANES) * residual
            if column + 2 < width:
                sum2 += load(block.turned, at + 2 * LANES, LANES) * residual
            if column + 3 < width:
                sum3 += load(block.turned, at + 3 * LANES, LANES) * residual
        add_totals(gradient, column, (sum0, sum1, sum2, sum3))


@helper
def pack(block: Narrow, first: int, count: int, scales: Array, centre: Array, panels: Array, panel_size: int) -> None:
    """Write each ``(x - centre) * scale`` where `cross_products` expects it."""
    width = len(block.places)
    for row in range(0, count, LANES):
        for column in range(LANES):
            cells = load(block.turned, row * width + column * LANES, LANES) if column < width else splat(0.0)
            store(panels, (row + column) * LANES, cells * load(scales, row, LANES))
        transpose(panels, row * LANES)


@helper
def advance(
    block: Narrow, step: Any, slopes: Array, centre: Any, etas: Array, residuals: Array, gradient: Array
) -> None:
    """Set the linear predictors of a tile, and add the gradient of the one before, for `epoch`."""
    new, old, count, _ = step
    add_gradient(block, old, count, residuals, centre, gradient)  # first, while `turned` holds the old tile
    for row in range(0, count, LANES):
        _turn(block, new, row, slopes, centre, etas)


@helper
def _turn(block: Narrow, first: int, row: int, slopes: Array, centre: Any, etas: Array) -> None:
    """Turn and centre eight rows of the tile, and set their linear predictors."""
    values, places, turned = block
    width = len(places)
    columns, eta = load_columns(values, (first + row) * width, places), splat(0.0)
    for column in range(width):
        cells = columns[column] if centre is None else columns[column] - item(centre, column)
        store(turned, row * width + column * LANES, cells)
        eta += cells * item(slopes, column)
    store(etas, row, eta)


@helper
def fetch_rows(block: Narrow, row: int, count: int, half: int) -> None:
    """Fetch one half of these eight rows."""
    cells = len(block.places) * LANES // 2
    for cell in range(0, cells, cells_per_line(block.values)):
        prefetch(address(block.values, row * len(block.places) + half * cells + cell))
