"""The loops over tiles. Each is serial, releases the GIL and writes into its arguments.

A tile is few enough rows to stay in cache between its linear predictors and its gradient, so X comes from
memory once. ``dense`` is a block from `row_major`, `column_major` or `narrow`, and ``entries`` one
from `sparse`. Either may be None, and Numba then compiles its branches away.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..arrays import Array
from . import sparse
from .compiler import Kernel, helper, method, snippet
from .loss import MOST_TALLIED, add_offsets, add_rows, derivatives, empty_tally, less_likely, loss_of, row_weights
from .simd import HAS_AVX512, LANES, LINE, address, item, load, prefetch, root, splat, store, total

# Second-order sums of a dense tile, whatever order its block is stored in.
#
# The tile is first packed into panels of eight columns, centred and scaled by the root of each row's
# curvature. Cell (row, column) lies at ``column // 8 * panel_size + row * 8 + column % 8``, and the
# lanes past the last column are zero.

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


#: How far a sweep goes, and so what ``out`` takes. ETA: each row's linear predictor. The others add to lines of
#: ``theta.size + LANES`` cells: the gradient, the Hessian's first row, then its diagonal or its other rows.
#: BORDER cuts those rows short, at the dense columns and the sparse ones that have ``places``.
ETA, GRADIENT, DIAGONAL, HESSIAN, BORDER = range(5)
NO_PLACES = np.empty(0, np.int32)

# Each layout's module defines these four.
_set_eta, _upcoming, _add_gradient, _pack = map(method, ("set_eta", "upcoming", "add_gradient", "pack"))


def _sweep(
    dense: Any,
    entries: Any,
    response: Any,
    span: Any,
    theta: Array,
    centre: Array,
    scratch: Array,
    ledger: Array,
    goal: int,
    is_gram: bool,
    places: Array,
    out: Array,
) -> float:
    """Returns the loss. ``span`` is (first row, end, rows in a tile). One kernel serves every goal, to compile once.

    For a Gram matrix the weights stand in for the curvatures, and there is no loss. With the goal GRADIENT, that
    line takes the matrix times ``theta``; with any other it stays empty.
    """
    start, stop, tile = span
    pitch, n_dense, panel_size = theta.size + LANES, centre.size, tile * LANES
    etas = scratch[-address(scratch, 0) % LINE // 8 :]  # on a cache line, as are the next three
    residuals, curvatures, panels = etas[tile:], etas[2 * tile :], etas[3 * tile :]
    rest_pitch, loss = (out.size - 2 * pitch) // pitch if goal == BORDER else pitch, 0.0
    slopes, stride = theta[1 + n_dense :], 1
    if entries is not None and goal > GRADIENT:
        ledger = ledger[-address(ledger, 0) % LINE // 8 :]
        sparse.open_ledger(slopes, ledger)
        slopes, stride = ledger, sparse.LEDGER
    for first in range(start, stop, tile):
        count = min(tile, stop - first)
        if dense is not None:
            _set_eta(dense, first, count, theta[1:], centre, etas)
        else:
            for row in range(0, count, LANES):
                store(etas, row, splat(0.0))
        if entries is not None and (goal == GRADIENT or not is_gram):
            sparse.add_eta(entries, first, count, slopes, stride, etas)
        if goal == ETA:
            _copy(etas, count, theta[0], out[first:])
            continue

        if is_gram:
            for row in range(0, count, LANES):
                weights = row_weights(response[2], first + row, count - row)
                store(curvatures, row, weights)
                store(residuals, row, weights * (load(etas, row, count - row) + theta[0]))
        else:
            ahead, step = (address(theta, 0), 0) if dense is None else _upcoming(dense, first, count)
            loss += derivatives(response, first, count, theta[0], etas, residuals, curvatures, ahead, step)
        for line in range(1 if is_gram and goal != GRADIENT else 0, 1 if goal == GRADIENT else 2):
            factors, sums = curvatures if line else residuals, out[line * pitch :]
            sums[0] += _sum(factors, count)
            if dense is not None:
                _add_gradient(dense, first, count, factors, centre, sums[1:])
        if entries is not None:
            if goal == GRADIENT:
                sparse.add_gradient(entries, first, count, residuals, out[1 + n_dense :])
            else:
                sparse.add_moments(entries, first, count, curvatures if is_gram else residuals, curvatures, ledger)
        if goal == GRADIENT:
            continue

        scales, rest = residuals, out[2 * pitch + 1 :]
        if dense is not None:
            for row in range(0, count, LANES):
                store(scales, row, root(load(curvatures, row, LANES)))
            _pack(dense, first, count, scales, centre, panels, panel_size)
            if goal == DIAGONAL:
                add_squares(panels, panel_size, count, n_dense, rest)
            else:
                add_products(panels, panel_size, count, n_dense, rest, rest_pitch)
        if entries is not None and goal != DIAGONAL:
            lines = rest[n_dense * rest_pitch :]
            if dense is not None:
                sparse.add_dense_products(entries, first, count, scales, panels, n_dense, tile, lines, rest_pitch)
            if goal == HESSIAN:
                sparse.add_products(entries, first, count, curvatures, lines[n_dense:], rest_pitch)
            else:
                sparse.add_border(entries, first, count, curvatures, places, lines[n_dense:], rest_pitch)
    if entries is not None and goal > GRADIENT:
        sparse.close_ledger(ledger, theta.size - 1 - n_dense, 3 if goal == DIAGONAL else 2, out[1 + n_dense :], pitch)
    return loss


sweep, _inner_sweep = Kernel(_sweep), helper(_sweep)


@snippet
def _copy(etas: Array, count: int, intercept: float, out: Array) -> None:
    row = 0
    while row < count:
        out[row] = etas[row] + intercept
        row += 1


@snippet
def _sum(values: Array, count: int) -> Any:
    sums = splat(0.0)
    for row in range(0, count, LANES):
        sums += load(values, row, LANES)
    return total(sums)


@Kernel
def descend(
    dense: Any,
    entries: Any,
    response: Any,
    span: Any,
    theta: Array,
    centre: Array,
    scratch: Array,
    ledger: Array,
    gradient: Array,
    descent: Any,
    history: Array,
) -> None:
    """`Descent.advance`, once for each cell of ``history``, with no return to Python between."""
    rate, ridge, lasso, total_weight = descent
    for epoch in range(history.size):
        loss = _inner_sweep(
            dense, entries, response, span, theta, centre, scratch, ledger, GRADIENT, False, NO_PLACES, gradient
        )
        objective = loss / total_weight
        for column in range(theta.size):
            value = theta[column]
            objective += ridge[column] * value * value / 2 + lasso[column] * abs(value)
            moved = value - rate[column] * (gradient[column] / total_weight + ridge[column] * value)
            shrunk = abs(moved) - rate[column] * lasso[column]
            theta[column] = 0.0 if shrunk <= 0 else math.copysign(shrunk, moved)
            gradient[column] = 0.0
        history[epoch] = objective


# The pass for the loss and gradient of a large dense block, which runs at about the speed of reading it.
#
# `kernels.sweep` takes a tile through one step after another, and memory stands idle during some of them. Here one
# loop, a layout's ``advance``, reads a new tile for its linear predictors while it adds the gradient of the tile
# before, which is still in cache. The demand on memory is then steady, as the processor's own prefetcher needs.

# Each layout's module defines these two. A step of `advance` is: the first rows of the new tile and of the old one,
# the rows that a tile takes from each stream, and the rows in a stream.
_advance, _fetch_rows = map(method, ("advance", "fetch_rows"))


@Kernel
def epoch(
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
