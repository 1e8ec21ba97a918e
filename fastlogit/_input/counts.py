"""Telling whole numbers from fractions, when arithmetic such as 0.29 * 100 has left them a little off."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

import numpy as np

from ..backends.arrays import Array
from ..backends.vectors import DeviceVector

# A few roundings in float32, relative to the value. A float64 count may have come from a float32 rate.
_ROUNDING = 4 * float(np.finfo(np.float32).eps)
# A small count that is a difference, such as trials less failures, carries the noise of the larger numbers.
_CANCELLATION = 1e-5
# However large a weight, more than this is a fraction: to take survey weights for counts is the costlier mistake.
_MOST_WEIGHT_NOISE = 0.01
# What float64 leaves of a weight of zero that is a difference of millions. A weight above this was meant.
_ZERO = 1e-9
_RUN = 1 << 15  # weights looked at together, so that the search ends soon after the first fraction


def rounded_counts(values: Array) -> Array:
    """Values that are whole but for rounding become whole. The others stay as they are."""
    whole = np.rint(values)
    if np.array_equal(whole, values):
        return values
    return np.where(np.isclose(values, whole, rtol=_ROUNDING, atol=_CANCELLATION), whole, values)


def rounded_weights(weights: Array) -> Array:
    """Weights that are all counts but for rounding become whole. Any others stay as they are."""
    if next(_inexact_runs(weights), None) is None or has_fraction(weights):
        return weights
    return np.asarray(np.rint(weights))


def has_fraction(weights: Array) -> bool:
    """Whether the weights cannot be counts: one is too far from a whole number, or none reaches 1."""
    runs = _inexact_runs(weights)
    if (first := next(runs, None)) is None:
        return False
    return any(map(_is_any_fractional, chain([first], runs))) or are_all_tiny(weights)


def are_all_tiny(weights: Array) -> bool:
    """Such weights are zeros beside counts. On their own they are weights in a small unit."""
    return bool(0 < np.fmax.reduce(weights, initial=0) <= _ZERO)


def _inexact_runs(weights: Array) -> Iterator[Array]:
    runs: Iterator[Array] = (weights[start : start + _RUN] for start in range(0, weights.size, _RUN))
    if isinstance(weights, DeviceVector):  # its extremes settle all but weights that are nearly whole
        runs = chain([weights.extremes], runs if _is_inexact(weights.extremes) else [])
    return filter(_is_inexact, runs)


def _is_inexact(weights: Array) -> bool:
    return bool((weights != np.rint(weights)).any())


def _is_any_fractional(weights: Array) -> bool:
    weights = weights[np.isfinite(weights)]
    return bool((np.abs(weights - np.rint(weights)) > np.clip(_ROUNDING * weights, _ZERO, _MOST_WEIGHT_NOISE)).any())
