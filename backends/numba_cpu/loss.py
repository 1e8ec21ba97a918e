"""From a tile's linear predictors to its loss, residuals and curvatures, eight rows at a time.

`numpy_cpu.loss_and_derivatives` is the specification. libm's exp and log1p take one number at a time, so both are
written here as polynomials that are good to the last bit or two.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from ..arrays import Array
from ..softmax import LARGEST_MARGIN
from .compiler import helper, snippet
from .simd import LANES, if_less, load, low_bits_as_exponent, magnitude, polynomial, prefetch, splat, store, total


def _shortened(series: list[float], low: float, high: float, terms: int) -> list[float]:
    """The polynomial with fewer terms that is closest to a power series over a range (Chebyshev's economisation)."""
    return [
        float(term)
        for term in Polynomial(series).convert([low, high], Chebyshev).truncate(terms).convert(kind=Polynomial).coef
    ]


LOG_2 = math.log(2.0)
# Adding this rounds a number to an integer, and leaves that plus the exponent's bias in the last bits.
ROUNDER = 1.5 * 2.0**52 + 1023.0
# Of 2 ** x for x within a half of zero, where it is exactly 1.
_POWER_SERIES = (1.0, *_shortened([LOG_2**power / math.factorial(power) for power in range(1, 18)], -0.5, 0.5, 10))
ATANH_SERIES = tuple(_shortened([2.0 / (2 * power + 1) for power in range(14)], 0.0, 0.0295, 7))
_ONES = np.ones(LANES)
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
    labels, shares, weights, offsets = response
    if offsets.size:
        for row in range(0, count, LANES):
            store(etas, row, load(etas, row, LANES) + load(offsets, first + row, count - row))
    # Several short loops, because the processor overlaps the steps of a short loop far better.
    for row in range(0, count, 2 * LANES):
        ahead = _fetch(ahead, step, FETCHES)
        store(curvatures, row, _odds_against(load(etas, row, LANES) + intercept))
        store(curvatures, row + LANES, _odds_against(load(etas, row + LANES, LANES) + intercept))
    last = (count - 1) // LANES * LANES
    store(etas, last, load(etas, last, count - last))
    store(curvatures, last, load(curvatures, last, count - last))

    loss = product = splat(0.0)
    if weights.size:
        for row in range(0, count, LANES):
            loss += load(weights, first + row, count - row) * _log1p(load(curvatures, row, LANES))
    for row in range(0, count, LANES):
        ahead = _fetch(ahead, step, FETCHES // 2)
        eta, odds_against = load(etas, row, LANES) + intercept, load(curvatures, row, LANES)
        outcome = load(shares, first + row, count - row) if shares.size else load(labels, first + row, count - row)
        weight = row_weights(weights, first + row, count - row)
        product = product * (1.0 + odds_against) + odds_against
        likely = 1.0 / (1.0 + odds_against)
        # Signed so that it is the whole residual but for the chance of the less likely class.
        wrong = weight * (if_less(eta, 0.0, 0.0, 1.0) - outcome)
        unlikely = weight * odds_against * likely
        loss += wrong * eta
        store(residuals, row, if_less(eta, 0.0, wrong + unlikely, wrong - unlikely))
        store(curvatures, row, unlikely * likely)
    return total(loss) if weights.size else total(loss) + _log1p_of_product(product, etas)


@snippet
def row_weights(weights: Array, at: int, left: int) -> Any:
    return load(weights, at, left) if weights.size else load(_ONES, 0, left)


@snippet
def _fetch(ahead: int, step: int, steps: int) -> int:
    for place in range(steps):
        prefetch(ahead + place * step)
    return ahead + steps * step


@snippet
def _odds_against(eta: Any) -> Any:
    size = magnitude(eta)
    return power_of_two(if_less(size, LARGEST_MARGIN, size, LARGEST_MARGIN) * (-1.0 / LOG_2))


@snippet
def power_of_two(power: Any) -> Any:
    """For powers that leave a normal number."""
    rounded = power + ROUNDER
    return polynomial(power - (rounded - ROUNDER), _POWER_SERIES) * low_bits_as_exponent(rounded)


@snippet
def _log1p(value: Any) -> Any:
    """For values from 0 to 1. Halving 1 + value above the root of two keeps the series short."""
    halved = if_less(value, 0.4142, 0.0, 1.0)
    ratio = (value - halved) / (value + halved + 2.0)
    return halved * LOG_2 + ratio * polynomial(ratio * ratio, ATANH_SERIES)


@snippet
def _log1p_of_product(product: Any, scratch: Array) -> float:
    """Without weights one logarithm serves a whole tile. Each row at most doubles the product, so it cannot overflow.

    The product is kept less one, which preserves losses far below the rounding of one.
    """
    store(scratch, 0, product)
    combined = 0.0
    for lane in range(LANES):
        combined = combined * (scratch[lane] + 1.0) + scratch[lane]
    return math.log1p(combined)
