"""From a tile's margins to its loss, residuals and curvatures, eight rows at a time.

`numpy_cpu.link` is the specification. libm's exp and log1p take one number at a time, so both are
written here as polynomials that are good to the last bit or two.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..protocol import LARGEST_MARGIN
from ..rows import Array
from .compiler import helper
from .simd import LANES, if_less, load, low_bits_as_exponent, magnitude, polynomial, splat, store, total

_LOG_2 = math.log(2.0)
_LOG_2_REST = 2.3190468138462996e-17  # what float64 drops from log 2
# Adding this rounds a number to an integer, and leaves that plus the exponent's bias in the last bits.
_ROUNDER = 1.5 * 2.0**52 + 1023.0
_EXP_SERIES = tuple(1.0 / math.factorial(power) for power in range(13))
_ATANH_SERIES = tuple(2.0 / (2 * power + 1) for power in range(10))
_ONES = np.ones(LANES)


@helper
def _exp_of_minus(size: Any) -> Any:
    rounded = _ROUNDER - size * (1.0 / _LOG_2)
    halvings = _ROUNDER - rounded
    remainder = halvings * _LOG_2 - size + halvings * _LOG_2_REST
    return polynomial(remainder, _EXP_SERIES) * low_bits_as_exponent(rounded)


@helper
def _log1p(value: Any) -> Any:
    """For values from 0 to 1. Halving 1 + value above the root of two keeps the series short."""
    halved = if_less(value, 0.4142, 0.0, 1.0)
    ratio = (value - halved) / (value + halved + 2.0)
    return halved * _LOG_2 + ratio * polynomial(ratio * ratio, _ATANH_SERIES)


@helper
def link(
    response: Any, first: int, count: int, intercept: float, margins: Array, residuals: Array, curvatures: Array
) -> Any:
    """Fill ``residuals`` and ``curvatures``. Both are zero past the last row. Returns the loss.

    ``response`` is (labels, shares, weights, offsets), where an empty array stands for none.
    """
    labels, shares, weights, offsets = response
    if offsets.size:
        for row in range(0, count, LANES):
            store(margins, row, load(margins, row, LANES) + load(offsets, first + row, count - row))
    # Several short loops, because the processor overlaps the steps of a short loop far better.
    for row in range(0, count, LANES):
        size = magnitude(load(margins, row, count - row) + intercept)
        store(curvatures, row, _exp_of_minus(if_less(size, LARGEST_MARGIN, size, LARGEST_MARGIN)))
    logarithms = (
        _weighted_log1p(curvatures, weights, first, count) if weights.size else _sum_log1p(curvatures, count, residuals)
    )
    loss = splat(0.0)
    for row in range(0, count, LANES):
        left = count - row
        margin, odds_against = load(margins, row, left) + intercept, load(curvatures, row, left)
        outcome = load(shares, first + row, left) if shares.size else load(labels, first + row, left)
        weight = load(weights, first + row, left) if weights.size else load(_ONES, 0, left)
        likely = 1.0 / (1.0 + odds_against)
        unlikely = odds_against * likely
        wrong = if_less(margin, 0.0, outcome, 1.0 - outcome)
        residual = weight * if_less(margin, 0.0, unlikely - wrong, wrong - unlikely)
        loss += weight * wrong * magnitude(margin)
        store(residuals, row, residual)
        store(curvatures, row, weight * unlikely * likely)
    return total(loss) + logarithms


@helper
def _weighted_log1p(values: Array, weights: Array, first: int, count: int) -> Any:
    sums = splat(0.0)
    for row in range(0, count, LANES):
        sums += load(weights, first + row, count - row) * _log1p(load(values, row, LANES))
    return total(sums)


@helper
def _sum_log1p(values: Array, count: int, scratch: Array) -> float:
    """One logarithm of a product. Each value at most doubles it, so under 1,024 cannot overflow.

    The product is kept less one, which preserves losses far below the rounding of one.
    """
    product = splat(0.0)
    for row in range(0, count, LANES):
        value = load(values, row, count - row)
        product = product * (value + 1.0) + value
    store(scratch, 0, product)
    combined = 0.0
    for lane in range(LANES):
        combined = combined * (scratch[lane] + 1.0) + scratch[lane]
    return math.log1p(combined)
