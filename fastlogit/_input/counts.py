"""Telling whole numbers from fractions, when arithmetic such as 0.29 * 100 has left them a little off."""

from __future__ import annotations

import numpy as np

from ..backends.arrays import Array

# A few roundings in float32, relative to the value. A float64 count may have come from a float32 rate.
_ROUNDING = 4 * float(np.finfo(np.float32).eps)
# A small count that is a difference, such as trials less failures, carries the noise of the larger numbers.
_CANCELLATION = 1e-5
# However large a weight, more than this is a fraction: to take survey weights for counts is the costlier mistake.
_MOST_WEIGHT_NOISE = 0.01
_RUN = 1 << 15  # weights looked at together, so that the search ends soon after the first fraction


def rounded_counts(values: Array) -> Array:
    """Values that are whole but for rounding become whole. The others stay as they are."""
    whole = np.rint(values)
    if np.array_equal(whole, values):
        return values
    return np.where(np.isclose(values, whole, rtol=_ROUNDING, atol=_CANCELLATION), whole, values)


def has_fraction(weights: Array) -> bool:
    """Whether any weight is too far from a whole number to count rows."""
    runs = (weights[start : start + _RUN] for start in range(0, weights.size, _RUN))
    return any((np.abs(run - np.rint(run)) > np.minimum(_ROUNDING * run, _MOST_WEIGHT_NOISE)).any() for run in runs)
