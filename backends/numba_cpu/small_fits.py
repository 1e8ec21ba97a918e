"""Batches of small binomial fits with an intercept and no penalty, each batch in one compiled call."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..arrays import Array, flat
from .column_major import ColumnMajor
from .layout import floats, response_of
from .simd import LANES
from .small_kernels import ALL, LAST, MOST_PASSES, NONE, TILE, fit_each

__all__ = ["ALL", "LAST", "NONE", "Cells", "Fits", "Results", "solve"]


class Cells(NamedTuple):
    """The rows that the fits share."""

    columns: Array  # (columns, rows). Anything but float64 in C order is copied at each call
    outcome: Array  # as in `Rows`
    weight: Array | None = None  # (rows,), or (fits, rows) to give each fit its own
    offset: Array | None = None
    candidates: Array | None = None  # (fits, rows): a last column for each fit


class Fits(NamedTuple):
    """Each array has a row for each fit. The coefficients are those of the centred columns."""

    spans: Array  # its first row and its end
    centres: Array
    ranges: Array  # the farthest that each column lies from its centre
    starts: Array
    null_weights: Array | None = None  # each fit's total weight, if it starts with no slopes
    sums: Array | None = None  # the loss, the gradient and the flat Hessian at the start, if they are known


class Results(NamedTuple):
    """Each array has a row for each fit. Only those that `are_regular` mean anything."""

    thetas: Array
    sums: Array  # as in `Fits`. The loss is that at the end
    inverse_roots: Array  # lower triangular. ``root.T @ root`` is the inverse of the Hessian
    variances: Array  # of the last coefficient, if that was wanted
    histories: Array  # the least loss so far at each pass
    passes: Array

    @property
    def are_regular(self) -> Array:
        """Whether each is proved to have one finite optimum, and to be within the target of it."""
        return self.passes > 0


def solve(cells: Cells, fits: Fits, target: float, wanted: int) -> Results:
    """To within ``target`` standard errors. The variances that are ``wanted`` are NONE, LAST or ALL."""
    count, width = fits.starts.shape
    sums = np.empty((count, 1 + width + width**2)) if fits.sums is None else fits.sums.copy()
    roots, history, passes = np.empty((count, width, width)), np.empty((count, MOST_PASSES)), np.empty(count, np.int64)
    results = Results(fits.starts.astype(np.float64, order="C"), sums, roots, np.empty(count), history, passes)
    n_rows, has_own_weights = cells.outcome.size, cells.weight is not None and cells.weight.ndim > 1
    weights = np.full(count, math.inf) if fits.null_weights is None else _flat(fits.null_weights)
    steps = (n_rows * has_own_weights, n_rows * (cells.candidates is not None))
    each = (flat(fits.spans, np.int64).ravel(), *steps, _flat(fits.centres), _flat(fits.ranges), weights)
    scratch = np.empty((3 + width + LANES) * (TILE + 2 * (width + LANES)))
    goal, out = (float(target), wanted, fits.sums is not None), tuple(values.ravel() for values in results)
    columns = _flat(cells.columns)  # held here, since beside candidates the block has only its address
    response = response_of(cells.outcome, _flat(cells.weight), cells.offset)
    fit_each(None, _block(columns, _flat(cells.candidates), n_rows), response, each, goal, scratch, out)
    return results


def _block(columns: Array, candidates: Array, n_rows: int) -> ColumnMajor:
    starts = np.arange(0, columns.size, n_rows, dtype=np.int64)
    if not candidates.size:
        return ColumnMajor(columns, starts)
    return ColumnMajor(candidates, np.r_[starts + (columns.ctypes.data - candidates.ctypes.data) // 8, 0])


def _flat(values: Array | None) -> Array:
    return floats(values).ravel()
