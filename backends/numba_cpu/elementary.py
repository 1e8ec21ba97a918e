"""Exponentials and logarithms of eight lanes at once, since libm's take one number at a time.

Each is good to a few units in the last place. An exponential's error grows with its argument, as if that had been
rounded once more.
"""

from __future__ import annotations

import math
from typing import Any

from numpy.polynomial import Chebyshev, Polynomial

from ..softmax import LARGEST_MARGIN
from .compiler import helper, snippet
from .simd import exponent, if_less, low_bits_as_exponent, magnitude, multiply_add, polynomial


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
