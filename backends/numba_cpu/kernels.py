"""The loops over tiles. Each is serial, releases the GIL and writes into its arguments.

A tile is few enough rows to stay in cache between its margins and its gradient, so X comes from
memory once. ``by_rows``, ``by_columns`` and ``entries`` are the blocks of `row_major`,
`column_major` and `sparse`, or None; Numba compiles away the branches for those that are absent.
Every output has at least `LANES` cells of padding at its end.
"""

from __future__ import annotations

import math
from typing import Any

from ..rows import Array
from . import column_major, cross_products, row_major, sparse
from .compiler import Kernel, helper
from .link import link
from .simd import LANES, load, root, splat, store, total


@helper
def _set_margins(
    by_rows: Any, by_columns: Any, entries: Any, first: int, count: int, theta: Array, centre: Array, margins: Array
) -> None:
    """All but the intercept."""
    if by_rows is not None:
        row_major.set_margins(by_rows, first, count, theta[1:], centre, margins)
    if by_columns is not None:
        column_major.set_margins(by_columns, first, count, theta[1:], centre, margins)
    if centre.size == 0:
        for row in range(0, count, LANES):
            store(margins, row, splat(0.0))
    if entries is not None:
        sparse.add_margins(entries, first, count, theta[1 + centre.size :], margins)


@helper
def _add_columns(
    by_rows: Any, by_columns: Any, entries: Any, first: int, count: int, factors: Array, centre: Array, sums: Array
) -> None:
    """Add each column's sum, row by row times ``factors``."""
    ones = splat(0.0)
    for row in range(0, count, LANES):
        ones += load(factors, row, LANES)
    sums[0] += total(ones)
    if by_rows is not None:
        row_major.add_gradient(by_rows, first, count, factors, centre, sums[1:])
    if by_columns is not None:
        column_major.add_gradient(by_columns, first, count, factors, centre, sums[1:])
    if entries is not None:
        sparse.add_gradient(entries, first, count, factors, sums[1 + centre.size :])


@helper
def _carve(scratch: Array, tile: int) -> Any:
    """Margins, residuals, curvatures and panels, each starting on a cache line."""
    aligned = scratch[-int(scratch.ctypes.data >> 3 & 7) % LANES :]
    return aligned, aligned[tile:], aligned[2 * tile :], aligned[3 * tile :]


@helper
def _first_order(
    by_rows: Any,
    by_columns: Any,
    entries: Any,
    response: Any,
    span: Any,
    theta: Array,
    centre: Array,
    scratch: Array,
    gradient: Array,
) -> float:
    start, stop, tile = span
    margins, residuals, curvatures, _ = _carve(scratch, tile)
    loss = 0.0
    for first in range(start, stop, tile):
        count = min(tile, stop - first)
        _set_margins(by_rows, by_columns, entries, first, count, theta, centre, margins)
        loss += link(response, first, count, theta[0], margins, residuals, curvatures)
        _add_columns(by_rows, by_columns, entries, first, count, residuals, centre, gradient)
    return loss


@Kernel
def first_order(
    by_rows: Any,
    by_columns: Any,
    entries: Any,
    response: Any,
    span: Any,
    theta: Array,
    centre: Array,
    scratch: Array,
    gradient: Array,
) -> float:
    """Add to the gradient and return the loss. ``span`` is (first row, end, rows in a tile)."""
    return _first_order(by_rows, by_columns, entries, response, span, theta, centre, scratch, gradient)


@Kernel
def second_order(
    by_rows: Any,
    by_columns: Any,
    entries: Any,
    response: Any,
    span: Any,
    theta: Array,
    centre: Array,
    scratch: Array,
    sums: Array,
    whole: bool,
) -> float:
    """As `first_order`, into lines of ``sums``: the gradient, the Hessian's first row, then either
    its diagonal or, if ``whole``, the rest of its lower triangle.
    """
    start, stop, tile = span
    pitch, n_dense, panel_size = theta.size + LANES, centre.size, tile * LANES
    margins, scales, curvatures, panels = _carve(scratch, tile)
    rest = sums[2 * pitch + 1 :]
    loss = 0.0
    for first in range(start, stop, tile):
        count = min(tile, stop - first)
        _set_margins(by_rows, by_columns, entries, first, count, theta, centre, margins)
        loss += link(response, first, count, theta[0], margins, scales, curvatures)
        for line in range(2):
            factors = curvatures if line else scales
            _add_columns(by_rows, by_columns, entries, first, count, factors, centre, sums[line * pitch :])
        for row in range(0, count, LANES):
            store(scales, row, root(load(curvatures, row, LANES)))
        if by_rows is not None:
            row_major.pack(by_rows, first, count, scales, centre, panels, panel_size)
        if by_columns is not None:
            column_major.pack(by_columns, first, count, scales, centre, panels, panel_size)
        if whole:
            cross_products.add_products(panels, panel_size, count, n_dense, rest, pitch)
            if entries is not None:
                sparse.add_products(entries, first, count, scales, panels, panel_size, n_dense, rest, pitch)
        else:
            cross_products.add_squares(panels, panel_size, count, n_dense, rest)
            if entries is not None:
                sparse.add_squares(entries, first, count, curvatures, rest[n_dense:])
    return loss


@Kernel
def unfold(sums: Array, width: int, hessian: Array) -> None:
    """Fill a flat symmetric matrix from the lines that `second_order` wrote."""
    pitch = width + LANES
    for row in range(width):
        hessian[row] = hessian[row * width] = sums[pitch + row]
        for column in range(1, row + 1):
            hessian[row * width + column] = hessian[column * width + row] = sums[(row + 1) * pitch + column]


@Kernel
def margins_of(
    by_rows: Any, by_columns: Any, entries: Any, span: Any, theta: Array, centre: Array, scratch: Array, out: Array
) -> None:
    start, stop, tile = span
    margins = _carve(scratch, tile)[0]
    for first in range(start, stop, tile):
        count = min(tile, stop - first)
        _set_margins(by_rows, by_columns, entries, first, count, theta, centre, margins)
        part, intercept = out[first:], theta[0]
        for row in range(count):
            part[row] = margins[row] + intercept


@Kernel
def descend(
    by_rows: Any,
    by_columns: Any,
    entries: Any,
    response: Any,
    span: Any,
    theta: Array,
    centre: Array,
    scratch: Array,
    gradient: Array,
    descent: Any,
    history: Array,
) -> None:
    """`Descent.advance`, once for each cell of ``history``, with no return to Python between."""
    rate, ridge, lasso, total_weight = descent
    for epoch in range(history.size):
        objective = (
            _first_order(by_rows, by_columns, entries, response, span, theta, centre, scratch, gradient) / total_weight
        )
        for column in range(theta.size):
            value = theta[column]
            objective += ridge[column] * value * value / 2 + lasso[column] * abs(value)
            moved = value - rate[column] * (gradient[column] / total_weight + ridge[column] * value)
            shrunk = abs(moved) - rate[column] * lasso[column]
            theta[column] = 0.0 if shrunk <= 0 else math.copysign(shrunk, moved)
            gradient[column] = 0.0
        history[epoch] = objective
