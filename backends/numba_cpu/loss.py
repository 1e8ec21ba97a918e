"""From a tile's linear predictors to its loss, residuals and curvatures, eight rows at a time.

`numpy_cpu.loss_and_derivatives` is the specification.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..arrays import Array
from .across import lane_of, total
from .compiler import helper, snippet
from .elementary import less_likely, minus_log
from .simd import LANES, if_less, load, prefetch, splat, store

#: Each row at most halves a tally's product. After this many rows, the product is still a normal float64.
MOST_TALLIED = 1016
_ONES = np.ones(LANES)
#: Cache lines that `derivatives` prefetches for every eight rows, which is about what memory delivers meanwhile.
FETCHES = 6


@helper
def derivatives(
    response: Any,
    first: int,
    count: int,
    intercept: float,
    etas: Array,
    residuals: Array,
    curvatures: Array,
    ahead: int,
    step: int,
) -> Any:
    """Fill ``residuals`` and ``curvatures``. Both are zero past the last row. Returns the loss.

    ``response`` is (labels, shares, weights, offsets), where an empty array stands for none.
    The next tile's cells start at the address ``ahead``, and `FETCHES` steps of them are fetched for
    every eight rows. Without that, memory would stand idle during this arithmetic.
    """
    add_offsets(response, first, count, etas, 0)
    # Two short loops, because the processor overlaps the steps of a short loop far better.
    for row in range(0, count, LANES):
        ahead = _fetch(ahead, step)
        numerator, denominator = less_likely(load(etas, row, count - row) + intercept)
        store(residuals, row, numerator)
        store(curvatures, row, denominator)
    tally = empty_tally()
    for row in range(0, count, LANES):
        ahead = _fetch(ahead, step)
        eta, unlikely = load(etas, row, count - row) + intercept, load(residuals, row, LANES)
        unlikely = unlikely / load(curvatures, row, LANES)
        residual, curvature, tally = add_rows(response, first + row, count - row, eta, unlikely, tally)
        store(residuals, row, residual)
        store(curvatures, row, curvature)
    return loss_of(tally)


@snippet
def add_offsets(response: Any, first: int, count: int, etas: Array, place: int) -> None:
    """Add the offsets of so many rows to ``etas[place:]``."""
    for row in range(0, count if response[3].size else 0, LANES):
        store(etas, place + row, load(etas, place + row, LANES) + load(response[3], first + row, count - row))


@snippet
def empty_tally() -> Any:
    """The running loss: a plain sum, a product of probabilities, and 1 minus that product.

    Rows without weights join the product, so that one logarithm serves them all. Its complement keeps the digits
    of a loss that is far below the rounding of one.
    """
    return splat(0.0), splat(1.0), splat(0.0)


@helper
def add_rows(response: Any, at: int, left: int, eta: Any, unlikely: Any, tally: Any) -> Any:
    """The residuals and curvatures of eight rows from ``at`` on, of which ``left`` exist, and the tally with them."""
    (labels, shares, weights, _), (loss, product, complement) = response, tally
    likely, predicted = 1.0 - unlikely, if_less(eta, 0.0, 0.0, 1.0)
    # The residual is the predicted class minus the outcome, moved by the chance of the less likely class.
    wrong = predicted - (load(shares, at, left) if shares.size else load(labels, at, left))
    residual, curvature = wrong + (1.0 - 2.0 * predicted) * unlikely, unlikely * likely
    if weights.size or left < LANES:
        weight = row_weights(weights, at, left)
        loss += weight * (wrong * eta + minus_log(likely, unlikely))
        return weight * residual, weight * curvature, (loss, product, complement)
    return residual, curvature, (loss + wrong * eta, product * likely, complement * likely + unlikely)


@helper
def loss_of(tally: Any) -> Any:
    """For a tally of at most `MOST_TALLIED` rows."""
    product, complement = 1.0, 0.0
    for lane in range(LANES):
        factor = lane_of(tally[1], lane)
        product, complement = product * factor, complement * factor + lane_of(tally[2], lane)
    return total(tally[0]) - (math.log1p(-complement) if complement < 0.5 else math.log(product))


@snippet
def row_weights(weights: Array, at: int, left: int) -> Any:
    return load(weights, at, left) if weights.size else load(_ONES, 0, left)


@snippet
def _fetch(ahead: int, step: int) -> int:
    for place in range(FETCHES // 2):
        prefetch(ahead + place * step)
    return ahead + FETCHES // 2 * step
