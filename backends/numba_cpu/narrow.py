"""Tile loops for contiguous rows that are shorter than a vector, and would leave its lanes idle.

`set_eta` turns each tile into centred columns, which the other loops then read.
"""

from __future__ import annotations

from typing import NamedTuple

from ..arrays import Array
from .compiler import helper
from .loss import FETCHES
from .simd import (
    LANES,
    LINE,
    address,
    cells_per_line,
    item,
    load,
    load_columns,
    prefetch,
    splat,
    store,
    total,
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
        columns, eta = load_columns(values, (first + row) * width, places), splat(0.0)
        for column in range(width):
            cells = columns[column] - item(centre, column)
            store(turned, row * width + column * LANES, cells)
            eta += cells * item(slopes, column)
        store(etas, row, eta)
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
    for column in range(0, width, 2):  # two at a time, as one sum alone would wait on itself
        sum0 = sum1 = splat(0.0)
        for row in range(0, count, LANES):
            at, residual = row * width + column * LANES, load(residuals, row, LANES)
            sum0 += load(block.turned, at, LANES) * residual
            sum1 += load(block.turned, at + LANES, LANES) * residual
        gradient[column] += total(sum0)
        gradient[column + 1] += total(sum1) if column + 1 < width else 0.0


@helper
def pack(block: Narrow, first: int, count: int, scales: Array, centre: Array, panels: Array, panel_size: int) -> None:
    """Write each ``(x - centre) * scale`` where `cross_products` expects it."""
    width = len(block.places)
    for row in range(0, count, LANES):
        for column in range(LANES):
            cells = load(block.turned, row * width + column * LANES, LANES) if column < width else splat(0.0)
            store(panels, (row + column) * LANES, cells * load(scales, row, LANES))
        transpose(panels, row * LANES)
