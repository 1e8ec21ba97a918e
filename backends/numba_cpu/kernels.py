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
from . import cross_products, sparse
from .compiler import Kernel, helper, method, snippet
from .loss import derivatives, row_weights
from .simd import LANES, LINE, address, load, root, splat, store, total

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
                cross_products.add_squares(panels, panel_size, count, n_dense, rest)
            else:
                cross_products.add_products(panels, panel_size, count, n_dense, rest, rest_pitch)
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
