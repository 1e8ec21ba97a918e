"""The size of each column and row, judged so that a few far-out values cannot squash the rest together."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._design.dataset import Dataset, Part
from .._optimize import Problem
from ..backends.rows import Array, Design

_ENOUGH_FOR_A_MEDIAN = 5  # values; two of them may be far out
_BULK = 3  # typical distances hold about as many values as a standard deviation or two
# Rows are evened out only for a column whose standard deviation is this many times its typical distance.
_FAR_OUT = 10
# The intercept's column is stretched, so that widening the margin hardly weighs where the hyperplane lies.
_INTERCEPT_STRETCH = 10.0
_OFF_CENTRE = 0.1  # a column's spread as a share of its size, under which it is much like a constant
_ROUNDING = 1e-12  # of the terms that cancel; what is left of them is then nothing


class Frame(NamedTuple):
    """Standardised coordinates for rows and directions.

    With no intercept, columns cannot be centred, so a year, its square and a constant all point one way.
    The most constant of them then stands in for the intercept: multiples of it are taken from the others.
    """

    scale: Array
    pivot: int
    multiples: Array

    @classmethod
    def of(cls, problem: Problem, scale: Array) -> Frame:
        multiples, dense = np.zeros(scale.size), problem.free[problem.free <= problem.data.n_dense] - 1
        if problem.has_intercept or not dense.size:
            return cls(scale, 0, multiples)
        cells = problem.data.probe()[:, dense]
        middle = np.sort(cells, axis=0)[len(cells) // 2]
        spread = np.median(np.abs(cells - middle), axis=0) / np.abs(middle)
        if (shifted := np.flatnonzero(spread < _OFF_CENTRE)).size < 2:
            return cls(scale, 0, multiples)
        pivot = int(shifted[spread[shifted].argmin()])
        shifted, scale = shifted[shifted != pivot], scale.copy()
        multiples[shifted] = middle[shifted] / middle[pivot]
        left = _BULK * np.median(np.abs(cells[:, shifted] - np.outer(cells[:, pivot], multiples[shifted])), axis=0)
        scale[shifted] = np.where(left > _ROUNDING * scale[shifted], left, scale[shifted])
        return cls(scale, pivot, multiples)

    def rows(self, raw: Array) -> Array:
        return np.asarray((raw - np.outer(raw[:, self.pivot], self.multiples)) / self.scale)

    def to_x(self, directions: Array) -> Array:
        """Of one direction, or of each column of a matrix; and so for `from_x`."""
        x = (directions.T / self.scale).T
        x[self.pivot] -= self.multiples @ x
        x[self.pivot] *= np.linalg.norm(x[self.pivot]) > _ROUNDING * np.linalg.norm(np.abs(self.multiples) @ np.abs(x))
        return np.asarray(x)

    def from_x(self, x: Array) -> Array:
        directions = x.copy()
        directions[self.pivot] += self.multiples @ x
        return np.asarray((directions.T * self.scale).T)


def column_scales(problem: Problem) -> Array:
    """For each entry of ``x``, its column's standard deviation, or the spread of its bulk if that is less."""
    data, centre = problem.data, problem.centre
    scale = np.minimum(_deviations(data, centre), _BULK * _typical_distances(data, centre))
    scale[0] = 1 / _INTERCEPT_STRETCH
    return np.where(scale > 0, scale, 1.0)[problem.free]


def evened_out(problem: Problem) -> Problem | None:
    """With weights under which every row has the same length. None if no row can drown the others as it is."""
    data, centre = problem.data, problem.centre
    typical = _typical_distances(data, centre)
    if data.totals.weight == data.totals.n_rows and (_deviations(data, centre) <= _FAR_OUT * typical).all():
        return None
    return replace(problem, data=data.derive(_with_unit_rows, centre, typical))


def _with_unit_rows(part: Part, centre: Array, typical: Array) -> Part:
    weight = 1.0 * (part.rows.weights() > 0)
    for run in part.rows.design.slices():
        matrix = part.rows.design.take(run).explicit(centre)
        weight[run] /= (matrix * matrix) @ typical**-2
    return part.reweighted(weight, None)


def _deviations(data: Dataset, centre: Array) -> Array:
    return np.asarray(np.sqrt(data.gram(centre, "outline")[1] / data.totals.weight))


def _typical_distances(data: Dataset, centre: Array) -> Array:
    """Of each column's values from its centre, among those that are off it."""
    typical, is_rare = np.ones(data.width), np.arange(data.width) > 0
    for position, distances in enumerate(np.abs(data.probe() - centre).T, start=1):
        if np.count_nonzero(distances) >= _ENOUGH_FOR_A_MEDIAN:
            typical[position], is_rare[position] = np.median(distances[distances > 0]), False
    if is_rare.any():  # a few rows say nothing of these, so take the geometric mean of them all
        logarithms, counts = data.add_up(_log_distances, centre, np.flatnonzero(is_rare[1 : 1 + centre.size]))
        typical[is_rare] = np.exp(logarithms / np.maximum(counts, 1))[is_rare]
    return typical


def _log_distances(part: Part, centre: Array, dense: Array) -> Array:
    """For these dense columns and all sparse ones, the sum of the logarithms of the distances, and their number."""
    design, weight, sums = part.rows.design, part.rows.weight, np.zeros((2, part.rows.design.width))

    def add(positions: Array, distances: Array) -> None:
        sums[0] += np.bincount(positions, np.log(np.abs(distances, dtype=np.float64)), design.width)
        sums[1] += np.bincount(positions, minlength=design.width)

    for run in design.slices(1 << 20) if dense.size else ():
        cells = np.asarray(Design(design.dense).take(run).select(1 + dense).dense) - centre[dense]
        rows, columns = np.nonzero(cells if weight is None else cells * (weight[run, None] > 0))
        add(1 + dense[columns], cells[rows, columns])
    if design.sparse is not None and (design.sparse.data != 1).any():  # an indicator's logarithms are all zero
        entries = design.sparse.tocoo()
        kept = (entries.data != 0) & (part.rows.weights()[entries.row] > 0)
        add(1 + design.n_dense + entries.col[kept], entries.data[kept])
    return sums
