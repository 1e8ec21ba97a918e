"""The loop over tiles for many classes. It is serial, releases the GIL and writes into its arguments.

A tile's dense cells are centred and widened to float64 a *band* of columns at a time, into a buffer that stays in cache
while every class passes by. The first band also has the column of ones. Each band overwrites the last, so a wide tile
is copied again for its sums, from the cache and not from memory.
"""

from __future__ import annotations

from typing import Any

from ..arrays import Array
from . import class_loss, products
from .class_plan import Plan
from .compiler import Kernel, helper, method, routine
from .products import Strided
from .simd import LANES, LINE, address, load, splat, store

#: What a sweep does. MARGINS writes each row's linear predictors. SUMS multiplies by given values in place of
#: residuals. The others add to the gradient, and DIAGONAL also to the Hessian's first row and its diagonal.
MARGINS, SUMS, GRADIENT, DIAGONAL = range(4)

_copy_band, _upcoming = map(method, ("copy_band", "upcoming"))


def scratch_size(plan: Plan) -> int:
    """Room for four matrices of a tile's classes and for a band, and to start them on a cache line."""
    band = (LANES + plan.band + products.OVERHANG) * plan.across + (plan.tile + products.OVERHANG) * plan.down
    return 4 * plan.tile * plan.padded + band + 2 * LANES


@Kernel
def sweep(
    dense: Any,
    entries: Any,
    response: Any,
    span: tuple[int, int],
    plan: Plan,
    goal: int,
    theta: Array,
    centre: Array,
    scratch: Array,
    out: Array,
) -> float:
    """Returns the loss. One kernel serves every goal, to compile once. ``scratch`` must start as zeros.

    ``response`` is (classes, weights, offsets), where an empty array stands for none. The offsets start at the span's
    first row, and so does ``out`` for MARGINS. For SUMS the given values take the offsets' place.
    """
    (start, stop), (labels, weights, offsets) = span, response
    n_classes, size, loss = plan.n_classes, plan.tile * plan.padded, 0.0
    scratch = scratch[-address(scratch, 0) % LINE // 8 :]
    etas, curvatures = (scratch, plan.padded, 1), (scratch[size:], plan.padded, 1)
    odds, turned, band = scratch[2 * size :], scratch[3 * size :], scratch[4 * size :]
    lines, first_sparse = 3 if goal == DIAGONAL else 1, (1 + centre.size) * plan.pitch
    for row in range(plan.tile):
        band[(LANES - 1) * plan.across + row * plan.down] = 1.0
    for first in range(start, stop, plan.tile):
        count, done = min(plan.tile, stop - first), (first - start) * n_classes
        ahead = 0 if dense is None else _upcoming(dense, first, count)[0]
        _start_etas(offsets[done:], count, plan, scratch)
        if goal != SUMS:
            ahead = _add_etas(dense, first, count, plan, theta, centre, band, etas, ahead)
            if entries is not None:
                products.add_sparse(entries, first, count, (theta[first_sparse:], plan.pitch, 1), etas)
        if goal == MARGINS:
            _copy_rows(etas, count, n_classes, out[done:])
            continue

        if goal != SUMS:
            own, weight = labels[first:], weights[first:]
            loss += class_loss.set_odds(own, weight, count, n_classes, etas, odds)
            if goal == DIAGONAL:
                class_loss.set_curvatures(weight, count, n_classes, odds, turned, curvatures)
            loss += class_loss.set_residuals(own, weight, count, n_classes, odds, etas)
        for line in range(lines):
            factors, sums = curvatures if line else etas, out[line * (out.size // lines) :]
            is_stale = goal == SUMS or centre.size > plan.band
            _add_sums(dense, first, count, plan, is_stale, line == 2, centre, band, factors, sums, ahead)
            if entries is not None:
                rest = (sums[first_sparse:], plan.pitch, 1)
                products.add_sparse_transposed(entries, first, count, line == 2, factors, rest)
    return loss


@helper
def _start_etas(offsets: Array, count: int, plan: Plan, etas: Array) -> None:
    for cell in range(0, plan.tile * plan.padded, LANES):
        store(etas, cell, splat(0.0))
    for row in range(count if offsets.size else 0):
        products.add_row(etas, row * plan.padded, offsets, row * plan.n_classes, plan.n_classes, 1.0)


@helper
def _add_etas(
    dense: Any, first: int, count: int, plan: Plan, theta: Array, centre: Array, band: Array, etas: Strided, ahead: int
) -> Any:
    """``etas += [1 | dense - centre] @ theta``. Returns how far the next tile has been fetched."""
    for column in range(0, max(1, centre.size), plan.band):
        width, ones = min(plan.band, centre.size - column), 0 if column else 1
        _fill(dense, first, count, column, width, centre, _from_column(band, plan, 0))
        slopes, shape = (theta[(1 + column - ones) * plan.pitch :], plan.pitch, 1), (count, ones + width, plan.padded)
        ahead = products.add_dense(_from_column(band, plan, -ones), slopes, etas, shape, ahead, plan.pace)
    return ahead


@helper
def _add_sums(
    dense: Any,
    first: int,
    count: int,
    plan: Plan,
    is_stale: bool,
    is_squared: bool,
    centre: Array,
    band: Array,
    factors: Strided,
    out: Array,
    ahead: int,
) -> None:
    """``out += [1 | dense - centre].T @ factors``. Unless it is stale, the buffer holds the tile's only band."""
    for column in range(0, max(1, centre.size), plan.band):
        width, ones = min(plan.band, centre.size - column), 0 if column else 1
        if is_stale:
            _fill(dense, first, count, column, width, centre, _from_column(band, plan, 0))
        if is_squared:
            _square(_from_column(band, plan, 0), count, width)
        transposed = (_from_column(band, plan, -ones)[0], plan.across, plan.down)
        sums, shape = (out[(1 + column - ones) * plan.pitch :], plan.pitch, 1), (ones + width, count, plan.padded)
        ahead = products.add_dense(transposed, factors, sums, shape, ahead, plan.pace)


@routine
def _fill(dense: Any, first: int, count: int, column: int, width: int, centre: Array, band: Strided) -> None:
    if dense is not None:
        _copy_band(dense, first, count, column, width, centre, band)


@helper
def _square(band: Strided, count: int, width: int) -> None:
    cells, down, across = band
    for cell in range(0, (count - 1) * down + (width - 1) * across + 1, LANES):
        store(cells, cell, load(cells, cell, LANES) * load(cells, cell, LANES))


@helper
def _from_column(band: Array, plan: Plan, column: int) -> Strided:
    """The dense cells start a vector into the buffer, which aligns them and leaves column -1 for the ones."""
    return band[(LANES + column) * plan.across :], plan.down, plan.across


@helper
def _copy_rows(source: Strided, count: int, n_classes: int, out: Array) -> None:
    for row in range(count):
        for column in range(n_classes):
            out[row * n_classes + column] = source[0][row * source[1] + column]
