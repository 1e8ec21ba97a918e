"""The Hessian along chosen directions, summed from the rows without forming it."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._design.dataset import Dataset
from .._design.free import Free
from .._design.part import Part
from ..backends.arrays import Array
from ..backends.caching import cached_property
from .penalty import Penalty

# A penalised fit keeps columns that differ by nothing but rounding. So does the gradient along their difference,
# which with no floor under the curvature would send steps anywhere. This share of a column's size is that floor.
_RESOLUTION = 1e-11
# Where the columns are known to be independent: for the steps, and for standard errors, which a floor makes too small.
_RESOLUTION_OF_STEPS, _RESOLUTION_OF_ERRORS = 3e-13, 1e-14
_SMALLEST = 1e-250  # the floor for a column of zeros


class HessianProducts:
    def __init__(self, data: Dataset, free: Free, penalty: Penalty, x: Array, for_steps: bool = False) -> None:
        unpenalised = _RESOLUTION_OF_STEPS if for_steps else _RESOLUTION_OF_ERRORS
        self._resolution = _RESOLUTION if penalty.ensures_optimum else unpenalised
        self._data, self._free, self._penalty, self._theta = data, free, penalty, free.expand(x)

    def times(self, directions: Array) -> Array:
        """``hessian @ directions``."""
        times = self._free.gather(self._data.add_up(_times, self._theta, self._free.expand(directions)))
        return np.asarray(times + (directions.T * self._penalty.curvature).T)

    def rows(self, entries: Array) -> Array:
        """``hessian[entries]``. All the rows for the dense block are summed, so that should be narrow."""
        columns, first = self._free.columns[entries], self._data.centrable.stop
        is_sparse = columns >= first
        border = self._data.add_up(_border, self._theta, columns[is_sparse])
        rows = self._free.gather(border).T[np.where(is_sparse, first + np.cumsum(is_sparse) - 1, columns)]
        rows[np.arange(entries.size), entries] += np.broadcast_to(self._penalty.curvature, self._free.size)[entries]
        return np.asarray(rows)

    def along(self, directions: Array) -> Array:
        """``directions.T @ hessian @ directions``, with a floor for rounding."""
        sums = self._data.add_up(_products, self._theta, self._free.expand(directions))
        return np.asarray(sums + directions.T * self._added_diagonal @ directions)

    def among(self, entries: Array, directions: Array) -> Array:
        """`along`, for directions that have only these entries."""
        return self.along(embedded(directions, entries, self._free.size))

    @cached_property
    def _added_diagonal(self) -> Array:
        floor = self._resolution**2 * self._free.gather(self._data.sum_of("score_squares", self._theta))
        return np.asarray(np.maximum(floor, _SMALLEST) + self._penalty.curvature)


def embedded(directions: Array, entries: Array, size: int) -> Array:
    whole = np.zeros((size, directions.shape[1]))
    whole[entries] = directions
    return whole


def _border(part: Part, theta: Array, columns: Array) -> Array:
    return part.border(part.loss.curvatures(theta), columns)


def _products(part: Part, theta: Array, directions: Array) -> Any:
    return sum(moves.T @ weighted for _, moves, weighted in part.loss.curved(theta, directions))


def _times(part: Part, theta: Array, directions: Array) -> Any:
    per_row, runs = part.family.depth * directions.shape[1], part.loss.curved(theta, directions)
    sums = sum(matrix.transposed_times(weighted.reshape(-1, per_row)) for matrix, _, weighted in runs)
    return np.reshape(sums, directions.shape)
