"""The pass for the loss and gradient of a large dense block, which runs at about the speed of reading it.

`kernels.sweep` takes a tile through one step after another, and memory stands idle during some of them. Here one
loop, a layout's ``advance``, reads a new tile for its linear predictors while it adds the gradient of the tile
before, which is still in cache. The demand on memory is then steady, as the processor's own prefetcher needs.
"""

from __future__ import annotations

from typing import Any

from ..arrays import Array
from .compiler import Kernel, method
from .loss import MOST_TALLIED, add_offsets, add_rows, empty_tally, less_likely, loss_of
from .simd import LANES, LINE, address, load, splat, store, total

# Each layout's module defines these two. A step of `advance` is: the first rows of the new tile and of the old one,
# the rows that a tile takes from each stream, and the rows in a stream.
_advance, _fetch_rows = map(method, ("advance", "fetch_rows"))


@Kernel
def run(
    dense: Any, response: Any, span: Any, streams: int, theta: Array, centre: Any, scratch: Array, gradient: Array
) -> float:
    """Returns the loss. ``span`` is (first row, end, rows in a tile), and holds whole tiles.

    The span is cut into so many equal ``streams``, and a tile takes its rows from them in equal parts.
    A ``centre`` of None stands for zeros, and compiles the subtractions away.
    ``scratch`` has room for three tiles and a vector. It must start as zeros, as must a `Narrow` block's own.
    """
    start, stop, tile = span
    length, count = (stop - start) // streams, tile // streams
    etas = scratch[-address(scratch, 0) % LINE // 8 :]  # on a cache line, as are the next two
    residuals, denominators = etas[tile:], etas[2 * tile :]
    intercept, slopes, slope_sums = theta[0], theta[1:], gradient[1:]
    loss, tally, tallied, residual_sum = 0.0, empty_tally(), 0, splat(0.0)
    for first in range(start, start + length + 1, count):
        # At each end one tile stands for both, since branches would slow the loops. The first tile's residuals
        # are still zero then, and the linear predictors after the last are not used.
        new, old = min(first, start + length - count), max(first - count, start)
        _advance(dense, (new, old, count, length), slopes, centre, etas, residuals, slope_sums)
        if new < first:
            break
        if tallied + tile > MOST_TALLIED:
            loss, tally, tallied = loss + loss_of(tally), empty_tally(), 0
        tallied += tile
        for stream in range(streams if response[3].size else 0):
            add_offsets(response, first + stream * length, count, etas, stream * count)
        for place in range(0, tile, LANES):
            _fetch_rows(dense, first + count + place, count, 0)
            numerator, denominator = less_likely(load(etas, place, LANES) + intercept)
            store(residuals, place, numerator)
            store(denominators, place, denominator)
        row, end = first, count
        for place in range(0, tile, LANES):
            if place == end:
                row, end = row + length - count, end + count
            _fetch_rows(dense, row + count, count, 1)
            unlikely = load(residuals, place, LANES) / load(denominators, place, LANES)
            residual, _, tally = add_rows(response, row, LANES, load(etas, place, LANES) + intercept, unlikely, tally)
            store(residuals, place, residual)
            row, residual_sum = row + LANES, residual_sum + residual
    gradient[0] = total(residual_sum)
    return loss + loss_of(tally)
