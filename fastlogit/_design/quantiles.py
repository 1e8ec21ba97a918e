"""Exact quantiles of values that lie in many parts, in memory that does not grow with their number."""

from __future__ import annotations

from functools import reduce
from operator import add

import numpy as np

from .._input.parts import Parts
from ..backends.arrays import Array

_BITS = 8  # of a value that each round of the search settles
_SIGN = np.uint64(1 << 63)


def even_quantiles(sorted_parts: Parts, n_values: int, pieces: int) -> Array:
    """From the least value to the greatest, with so many even steps between. They are R's default, type 7."""
    ranks, remainders = np.divmod(np.arange(pieces + 1) * (n_values - 1), pieces)
    below, above = order_statistics(sorted_parts, np.r_[ranks, ranks + (remainders > 0)]).reshape(2, -1)
    return np.asarray(below + remainders / pieces * (above - below))


def order_statistics(sorted_parts: Parts, ranks: Array) -> Array:
    """Each is the greatest float with at most ``rank`` values below it, and its bits are found a few at a time."""
    if len(sorted_parts) == 1:
        return next(sorted_parts.map(np.take, ranks))
    keys = np.zeros(ranks.size, np.uint64)
    for shift in range(64 - _BITS, -1, -_BITS):
        candidates = keys[:, None] + (np.arange(1 << _BITS, dtype=np.uint64) << np.uint64(shift))
        counts = reduce(add, sorted_parts.map(np.searchsorted, _floats(candidates)))
        keys = np.where(counts <= ranks[:, None], candidates, 0).max(axis=1)
    return _floats(keys)


def _floats(keys: Array) -> Array:
    """Keys are in the order of the floats that they stand for. Those past either infinity count as that."""
    floats = np.where(keys & _SIGN, keys ^ _SIGN, ~keys).view(np.float64)
    return np.where(np.isnan(floats), np.copysign(np.inf, floats), floats)
