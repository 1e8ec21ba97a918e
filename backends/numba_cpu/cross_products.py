"""Second-order sums of a dense tile, whatever order its block is stored in.

The tile is first packed into panels of eight columns, centred and scaled by the root of each row's
curvature. Cell (row, column) lies at ``column // 8 * panel_size + row * 8 + column % 8``, and the
lanes past the last column are zero.
"""

from __future__ import annotations

from ..arrays import Array
from .compiler import helper, snippet
from .simd import HAS_AVX512, LANES, address, item, load, prefetch, splat, store

# Eight running sums fill AVX-512's pipelines, but would not fit in AVX2's registers.
_EIGHT_SUMS_FIT = HAS_AVX512
_BAND = 16 * LANES  # columns whose panels stay in the second-level cache while all later ones pass by


@helper
def add_squares(panels: Array, panel_size: int, count: int, width: int, diagonal: Array) -> None:
    for column in range(0, width, LANES):
        squares = load(diagonal, column, LANES)
        for row in range(count):
            cells = load(panels, column // LANES * panel_size + row * LANES, LANES)
            squares += cells * cells
        store(diagonal, column, squares)


@helper
def add_products(panels: Array, panel_size: int, count: int, width: int, hessian: Array, pitch: int) -> None:
    """Add to the lower triangle of a matrix with ``pitch`` cells to a row, in squares of eight."""
    for band in range(0, width, _BAND):
        for top in range(band, width, LANES):
            for column in range(band, min(top + 1, band + _BAND), LANES):
                for line in range(top, min(top + LANES, width), 8 if _EIGHT_SUMS_FIT else 4):
                    down, across = top // LANES * panel_size + line - top, column // LANES * panel_size
                    _add_square(panels, down, across, count, hessian, line * pitch + column, pitch)


@snippet
def _add_square(panels: Array, down: int, across: int, count: int, hessian: Array, at: int, pitch: int) -> None:
    sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = sum6 = sum7 = splat(0.0)
    for line in range(8 if _EIGHT_SUMS_FIT else 4):
        prefetch(address(hessian, at + line * pitch + LANES))
    row = 0
    while row < count * LANES:
        cells = load(panels, across + row, LANES)
        sum0 += cells * item(panels, down + row)
        sum1 += cells * item(panels, down + row + 1)
        sum2 += cells * item(panels, down + row + 2)
        sum3 += cells * item(panels, down + row + 3)
        if _EIGHT_SUMS_FIT:
            sum4 += cells * item(panels, down + row + 4)
            sum5 += cells * item(panels, down + row + 5)
            sum6 += cells * item(panels, down + row + 6)
            sum7 += cells * item(panels, down + row + 7)
        row += LANES
    sums = (sum0, sum1, sum2, sum3, sum4, sum5, sum6, sum7)
    for line in range(8 if _EIGHT_SUMS_FIT else 4):
        store(hessian, at + line * pitch, load(hessian, at + line * pitch, LANES) + sums[line])
