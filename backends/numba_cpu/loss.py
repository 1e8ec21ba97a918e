"""From a tile's linear predictors to its loss, residuals and curvatures, eight rows at a time.

`numpy_cpu.loss_and_derivatives` is the specification.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from ..arrays import Array
from ..softmax import LARGEST_MARGIN
from .compiler import helper, snippet
from .simd import (
    LANES,
    exponent,
    if_less,
    lane_of,
    load,
    low_bits_as_exponent,
    magnitude,
    multiply_add,
    polynomial,
    prefetch,
    splat,
    store,
    total,
)

# Exponentials and logarithms of eight lanes at once, since libm's take one number at a time.
#
# Each is good to a few units in the last place. An exponential's error grows with its argument, as if that had been
# rounded once more.


def _shortened(series: list[float], low: float, high: float, terms: int) -> list[float]:
    """The polynomial with fewer terms that is closest to a power series over a range (Chebyshev's economisation)."""
    return [
        float(term)
        for term in Polynomial(series).convert([low, high], Chebyshev).truncate(terms).convert(kind=Polynomial).coef
    ]


_LOG_2 = math.log(2.0)
# Adding this rounds a number to an integer, and leaves that plus the exponent's bias in the last bits.
_ROUNDER = 1.5 * 2.0**52 + 1023.0
# Of 2 ** x for x within a half of zero. Its constant is exactly 1, so that exp(0) is too.
_POWER_SERIES = (1.0, *_shortened([_LOG_2**power / math.factorial(power) for power in range(1, 18)], -0.5, 0.5, 10))
_ATANH_SERIES = tuple(_shortened([2.0 / (2 * power + 1) for power in range(14)], 0.0, 0.0295, 7))
# The [6/6] Padé fraction for 2 ** x is (even + odd) / (even - odd). Within a half of zero it is off by under 1e-18.
_PADE = [math.comb(6, power) / math.perm(12, power) * _LOG_2**power for power in range(7)]
_PADE_EVEN, _PADE_ODD = tuple(_PADE[::2]), tuple(_PADE[1::2])
_ROOT_2 = math.sqrt(2.0)


@helper
def less_likely(eta: Any) -> Any:
    """The probability of the less likely class, 1 / (1 + exp(|eta|)), as a numerator and a denominator.

    The exponential is a power of two times a Padé fraction, which then shares the probability's one division.
    """
    size = magnitude(eta)
    size = if_less(LARGEST_MARGIN, size, LARGEST_MARGIN, size)  # in this order, NaN stays NaN
    rounded = multiply_add(size, -1.0 / _LOG_2, _ROUNDER)
    rest = multiply_add(size, -1.0 / _LOG_2, _ROUNDER - rounded)
    square = rest * rest
    even, odd = polynomial(square, _PADE_EVEN), polynomial(square, _PADE_ODD)
    numerator = multiply_add(rest, odd, even) * low_bits_as_exponent(rounded)
    return numerator, even - rest * odd + numerator


@snippet
def minus_log(likely: Any, unlikely: Any) -> Any:
    """Of ``likely``, which is from a half to one. Doubling it below the root of a half keeps the series short."""
    doubled = if_less(likely, 0.7071, 1.0, 0.0)
    ratio = (unlikely - doubled * likely) / (unlikely + (doubled + 2.0) * likely)
    return doubled * _LOG_2 + ratio * polynomial(ratio * ratio, _ATANH_SERIES)


@snippet
def exp(behind: Any) -> Any:
    """For values up to 0. NaN stays NaN."""
    return _power_of_two(if_less(behind, -LARGEST_MARGIN, -LARGEST_MARGIN, behind) * (1.0 / _LOG_2))


@snippet
def log1p(value: Any) -> Any:
    """For values from 0 up. Dividing 1 + value by the nearest power of two keeps the series short."""
    halvings = exponent((value + 1.0) * _ROOT_2)
    nearest = low_bits_as_exponent(halvings + _ROUNDER)
    ratio = (value - (nearest - 1.0)) / (value + (nearest + 1.0))
    return halvings * _LOG_2 + ratio * polynomial(ratio * ratio, _ATANH_SERIES)


@snippet
def _power_of_two(power: Any) -> Any:
    """For powers that leave a normal number."""
    rounded = power + _ROUNDER
    return polynomial(power - (rounded - _ROUNDER), _POWER_SERIES) * low_bits_as_exponent(rounded)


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
