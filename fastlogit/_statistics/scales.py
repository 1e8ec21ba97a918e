"""The size of each column and row, judged so that a few far-out values cannot squash the rest together."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .._data.dataset import Dataset, Part
from .._solvers import Problem
from ..backends.rows import Array

_ENOUGH_FOR_A_MEDIAN = 5  # values; two of them may be far out
_BULK = 3  # typical distances hold about as many values as a standard deviation or two
# Rows are evened out only for a column whose standard deviation is this many times its typical distance.
_FAR_OUT = 10
# The intercept's column is stretched, so that widening the margin hardly weighs where the hyperplane lies.
_INTERCEPT_STRETCH = 10.0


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
        logarithms, counts = data.add_up(_log_distances, centre, np.flatnonzero(is_rare))
        typical[is_rare] = np.exp(logarithms / np.maximum(counts, 1))
    return typical


def _log_distances(part: Part, centre: Array, positions: Array) -> Array:
    """For some columns, the sum of the logarithms of the distances that are not zero, and their number."""
    from scipy.sparse import coo_array

    design, weighty, sums = part.rows.design, part.rows.weights() > 0, np.zeros((2, 1 + positions.size))
    centre = centre[positions[positions <= centre.size] - 1]
    for run in design.slices(1 << 20):
        cells = coo_array(design.take(run).select(positions).explicit(centre))
        kept = weighty[run][cells.row] & (cells.data != 0)
        for line, values in enumerate((np.log(np.abs(cells.data[kept])), None)):
            sums[line] += np.bincount(cells.col[kept], values, sums.shape[1])
    return sums[:, 1:]
