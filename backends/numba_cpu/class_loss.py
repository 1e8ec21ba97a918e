"""From a tile's linear predictors for many classes to its loss, residuals and curvatures, eight rows at a time.

`softmax.Softmax` is the specification. The tile is first *turned*, so that a vector holds one class for eight rows:
row i and class k are at ``i // 8 * 8 * pitch + k * 8 + i % 8``. Then no lane is idle, however few the classes.
"""

from __future__ import annotations

from typing import Any

from numba import float64

from ..arrays import Array
from .across import total
from .compiler import routine
from .elementary import exp, log1p
from .loss import row_weights
from .products import Strided
from .quads import QUAD, turn
from .simd import LANES, if_equal, if_less, load, splat, store


@routine
def set_odds(labels: Array, weights: Array, count: int, n_classes: int, etas: Strided, odds: Array) -> Any:
    """Fill the turned ``odds`` of each class against a row's likeliest.

    Returns the part of the loss that comes from how far each row's own class is behind that one.
    """
    cells, pitch, _ = etas
    loss = splat(0.0)
    # Several short loops, because the processor overlaps the steps of a short loop far better.
    for row in range(0, count, LANES):
        for column in range(0, pitch, QUAD):
            turn(odds, row * pitch + column * LANES, LANES, cells, row * pitch + column, pitch)
            turn(odds, row * pitch + column * LANES + QUAD, LANES, cells, (row + QUAD) * pitch + column, pitch)
    for row in range(0, count, LANES):
        label, top = load(labels, row, count - row), load(odds, row * pitch, LANES)
        own = top
        for column in range(1, n_classes):
            eta = load(odds, row * pitch + column * LANES, LANES)
            top, own = if_less(top, eta, eta, top), if_equal(label, float64(column), eta, own)
        loss += row_weights(weights, row, count - row) * (top - own)
        store(cells, row, top)  # the etas are spent, and lend their room
    for column in range(n_classes):
        for row in range(0, count, LANES):
            at = row * pitch + column * LANES
            store(odds, at, exp(load(odds, at, LANES) - load(cells, row, LANES)))
    return total(loss)


@routine
def set_residuals(labels: Array, weights: Array, count: int, n_classes: int, odds: Array, out: Strided) -> Any:
    """Fill ``out``, and spoil the ``odds``. Returns the rest of the loss.

    The odds of a row's other classes are summed apart from its own, so that a small residual keeps its precision.
    """
    cells, pitch, _ = out
    loss = splat(0.0)
    for row in range(0, count, LANES):
        label, start = load(labels, row, count - row), row * pitch
        own = others = splat(0.0)
        for column in range(n_classes):
            these = load(odds, start + column * LANES, LANES)
            mine = if_equal(label, float64(column), these, 0.0)
            own, others = own + mine, others + (these - mine)
        store(cells, row, others + (own - 1.0))  # the odds against a likeliest class, kept for the next loop
        scale, against = row_weights(weights, row, count - row) / (own + others), 0.0 - others
        for column in range(n_classes):
            at = start + column * LANES
            store(odds, at, if_equal(label, float64(column), against, load(odds, at, LANES)) * scale)
    for row in range(0, count, LANES):
        loss += row_weights(weights, row, count - row) * log1p(load(cells, row, LANES))
    _turn_back(odds, count, n_classes, out)
    return total(loss)


@routine
def set_curvatures(weights: Array, count: int, n_classes: int, odds: Array, turned: Array, out: Strided) -> None:
    """Fill ``out``, by way of ``turned``. The odds below 1 are summed apart from the others, for their precision."""
    for row in range(0, count, LANES):
        start, below, tied = row * out[1], splat(0.0), splat(0.0)
        for at in range(start, start + n_classes * LANES, LANES):
            these = load(odds, at, LANES)
            below, tied = below + if_less(these, 1.0, these, 0.0), tied + if_less(these, 1.0, 0.0, these)
        scale = row_weights(weights, row, count - row) / ((tied + below) * (tied + below))
        for at in range(start, start + n_classes * LANES, LANES):
            these = load(odds, at, LANES)
            store(turned, at, these * ((tied - these) + below) * scale)
    _turn_back(turned, count, n_classes, out)


@routine
def _turn_back(turned: Array, count: int, n_classes: int, out: Strided) -> None:
    """The cells past the last class become zero."""
    cells, pitch, _ = out
    for column in range(n_classes, pitch):
        for row in range(0, count, LANES):
            store(turned, row * pitch + column * LANES, splat(0.0))
    for row in range(0, count, LANES):
        for column in range(0, pitch, QUAD):
            turn(cells, row * pitch + column, pitch, turned, row * pitch + column * LANES, LANES)
            turn(cells, (row + QUAD) * pitch + column, pitch, turned, row * pitch + column * LANES + QUAD, LANES)
