"""Where the coefficients go when some rows are predicted perfectly."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from .._design.dataset import Dataset
from .._design.part import Part
from .._estimate.separation import margins
from ..backends.arrays import Array

#: A row that a combined direction moves by less than this stays where it is. Separated rows lie at 1 or more.
TOLERANCE = 1e-3


def combined(data: Dataset, last_first: Iterable[Array]) -> Array:
    """One direction that separates all the rows that some do in turn. Each must outweigh those found after it."""
    total = np.zeros(data.width)
    for direction in last_first:
        total += direction * (max(data.map(_multiple, direction, total)) if total.any() else 1.0)
    return total


def _multiple(part: Part, direction: Array, total: Array) -> float:
    sides = part.sides()
    gains, so_far = (margins(part.times(theta), *sides) for theta in (direction, total))
    is_gaining = (gains > 0.5) & np.isfinite(gains)
    return float(np.max((1 - so_far[is_gaining]) / gains[is_gaining], initial=1.0))
