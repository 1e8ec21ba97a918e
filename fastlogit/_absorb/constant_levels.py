"""The levels whose outcome never varies. Their effects are infinite, and their rows say nothing of any other."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._design.dataset import Dataset
from .._design.part import Part
from ..backends.arrays import Array
from .panel import codes_of, rows_without


class ConstantLevels(NamedTuple):
    """Leaving out the rows of some can make others constant, so they are found in rounds."""

    signs: Array  # for each level: 1 if all its rows are events, -1 if none is, and otherwise 0
    rounds: Array  # the one in which it was found, from 1
    is_used: Array  # whether it has any row left

    @classmethod
    def of(cls, data: Dataset, n_levels: int) -> ConstantLevels:
        signs, rounds = np.zeros(n_levels), np.zeros(n_levels, int)
        for current in range(1, n_levels + 2):  # each round but the last finds a level
            has_low, has_high = data.add_up(_sides, signs != 0) > 0
            if not (found := has_low != has_high).any():
                break
            signs[found], rounds[found] = np.where(has_high[found], 1.0, -1.0), current
        return cls(signs, rounds, has_low)


def _sides(part: Part, is_left_out: Array) -> Array:
    """For each level, 1 if it has a row on the low side, and then the same for the high side."""
    is_kept, found = np.zeros(part.rows.design.n_rows, bool), np.zeros((2, is_left_out.size), np.int32)
    is_kept[rows_without(part, is_left_out)] = True
    for side, is_on_it in zip(found, part.comparisons.sides(), strict=True):
        side[codes_of(part).codes.compress(is_on_it & is_kept, axis=0)] = 1
    return found
