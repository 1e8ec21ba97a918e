"""Batches of small binomial fits with an intercept and no penalty, each batch in one compiled call."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array, flat
from . import kernels
from .column_major import ColumnMajor, add_gradient, pack, set_eta
from .compiler import Kernel, helper, routine
from .layout import floats, response_of
from .loss import derivatives
from .simd import LANES, LINE, address, item, load, root, splat, store, total

# Newton's method from start to finish, for one small fit after another. `small_fits.py` says what goes in and out.
#
# It does only what a regular fit needs. A fit that it cannot prove regular, and near enough to its optimum, it gives
# up.

#: How much of the Hessian a pass sums, and so which variances a fit ends with: none, the last coefficient's, or all.
NONE, LAST, ALL = range(3)
TILE = 256
MOST_PASSES = 24  # a regular fit seldom takes half as many
# Of a column's curvature. With less left of it, the general solver sums again from the rows and looks for aliasing.
_LEAST_PIVOT = 1e-8
_ROUNDING = 1e-11  # of the loss
_SAFE_MOVE = 0.5  # see `stopping.SAFE_MOVE`
_STALE = 0.5  # a drift that leaves a Hessian too loose a bound to end on
_STEADY_MOVE, _VARIANCE_ERROR = 1e-7, 1e-4  # how far ALL and LAST may be from their values at the optimum
_LONGEST_FIRST_STEP = 4.0  # times Newton's: see `Binomial.first_step_length`


@Kernel
def fit_each(dense: Any, response: Any, fits: Any, goal: Any, scratch: Array, out: Any) -> None:
    (labels, shares, weights, offsets), (spans, weight_step, column_step, centres, ranges, totals) = response, fits
    thetas, sums, roots, variances, histories, passes = out
    n_columns = dense.starts.size
    width, size = 1 + n_columns, 2 + n_columns + (1 + n_columns) ** 2
    for fit in range(passes.size):
        own_weights = weights[fit * weight_step :]
        centre, reach = centres[fit * n_columns :][:n_columns], ranges[fit * n_columns :][:n_columns]
        rows = (dense, (labels, shares, own_weights, offsets), spans[2 * fit], spans[2 * fit + 1], centre)
        state = (thetas[fit * width :][:width], sums[fit * size :], roots[fit * width**2 :], variances[fit:])
        passes[fit] = _newton(rows, reach, totals[fit], goal, state, histories[fit * MOST_PASSES :], scratch)
        dense.starts[n_columns - 1] += column_step


@helper
def _newton(rows: Any, ranges: Array, weight: float, goal: Any, state: Any, history: Array, scratch: Array) -> int:
    """Returns the number of passes, or 0 to give up. A *move* is bounded through the columns' ``ranges``."""
    (target, wanted, has_sums), (theta, sums, inverse, variance) = goal, state
    width = theta.size
    step, solved, last_row, rest = scratch, scratch[width:], scratch[2 * width :], scratch[3 * width :]
    order, previous, drift, reach = ALL, math.inf, 0.0, 0.0
    for turn in range(MOST_PASSES):
        if turn or not has_sums:
            _sum_rows(rows, theta, order, sums, last_row, rest)
        loss = sums[0]
        history[turn] = min(loss, previous)
        if not loss <= previous * (1 + _ROUNDING):
            if not turn:
                return 0
            for entry in range(width):
                step[entry] /= 2
                theta[entry] -= step[entry]
            order = ALL
            continue
        if order == ALL:
            if not _invert_root(sums[1 + width :], inverse, width):
                return 0
            drift, reach = 0.0, _reach(inverse, ranges)
        distance = math.sqrt(_half_solve(inverse, sums[1:], solved, width, width))
        stretch = 1.0 if turn else 1 / max(1 / _LONGEST_FIRST_STEP, 1 - distance**2 / weight)
        move, previous = _take_step(inverse, solved, stretch, ranges, step, theta), loss

        # A row's curvature is within exp(drift) of the one in the Hessian. The first test proves an optimum finite.
        growth = math.exp(drift)
        is_near = distance * reach * growth < _SAFE_MOVE and distance * growth * math.expm1(drift + move) <= target
        is_settled = is_near and (wanted != ALL or move <= _STEADY_MOVE) and (turn > 0 or weight == math.inf)
        if is_settled and wanted == LAST:
            explained = 0.0 if order == ALL else _half_solve(inverse, last_row, solved, width - 1, width)
            variance[0] = inverse[width**2 - 1] ** 2 if order == ALL else 1 / (last_row[width - 1] - explained)
            is_settled = move <= 10 * _VARIANCE_ERROR and 0 <= explained * (growth - 1) * variance[0] <= _VARIANCE_ERROR
        if is_settled:
            sums[0] = loss - distance**2 / 2
            return turn + 1
        drift += move
        can_wait = has_sums and turn == 0 and wanted == NONE  # a given Hessian is good for a second step
        order = ALL if wanted == ALL or is_near or (drift > _STALE and not can_wait) else wanted
    return 0


@routine
def _sum_rows(rows: Any, theta: Array, order: int, sums: Array, last_row: Array, scratch: Array) -> None:
    """``sums`` takes the loss, the gradient and for ALL the Hessian."""
    dense, response, start, stop, centre = rows
    width, pitch, loss = theta.size, theta.size + LANES, 0.0
    etas = scratch[-address(scratch, 0) % LINE // 8 :]
    residuals, curvatures, panels = etas[TILE:], etas[2 * TILE :], etas[3 * TILE :]
    lines = panels[TILE * pitch :]  # the gradient, the Hessian's first or last row, then its other rows
    for cell in range(pitch * (1 + pitch if order == ALL else 2)):
        lines[cell] = 0.0
    for first in range(start, stop, TILE):
        count = min(TILE, stop - first)
        set_eta(dense, first, count, theta[1:], centre, etas)
        loss += derivatives(response, first, count, theta[0], etas, residuals, curvatures, address(theta, 0), 0)
        if order == LAST:
            at = item(dense.starts, width - 2) + first
            for row in range(0, count, LANES):
                cells = load(dense.values, at + row, count - row) - item(centre, width - 2)
                store(curvatures, row, load(curvatures, row, LANES) * cells)
        for line in range(1 if order == NONE else 2):
            factors, running = curvatures if line else residuals, splat(0.0)
            for row in range(0, count, LANES):
                running += load(factors, row, LANES)
            lines[line * pitch] += total(running)
            add_gradient(dense, first, count, factors, centre, lines[line * pitch + 1 :])
        if order == ALL:
            for row in range(0, count, LANES):
                store(residuals, row, root(load(curvatures, row, LANES)))
            pack(dense, first, count, residuals, centre, panels, TILE * LANES)
            kernels.add_products(panels, TILE * LANES, count, width - 1, lines[2 * pitch + 1 :], pitch)
    sums[0] = loss
    for line in range(width):
        sums[1 + line], last_row[line] = lines[line], lines[pitch + line]
        for column in range(line + 1 if order == ALL else 0):
            cell = lines[(1 + line) * pitch + column] if column else lines[pitch + line]
            sums[1 + width + line * width + column] = sums[1 + width + column * width + line] = cell


@helper
def _invert_root(hessian: Array, inverse: Array, width: int) -> bool:
    """The inverse of the lower Cholesky factor, a row at a time. False if a pivot is too small."""
    for line in range(width):
        own, pivot = inverse[line * width :], hessian[line * width + line]
        for column in range(width):
            own[column] = 0.0
        for earlier in range(line):
            cell = 0.0  # of the factor itself
            for column in range(earlier + 1):
                cell += inverse[earlier * width + column] * hessian[line * width + column]
            pivot -= cell * cell
            for column in range(earlier + 1):
                own[column] -= cell * inverse[earlier * width + column]
        own[line], cancelled = 1.0, 0.0
        for column in range(line + 1):
            cancelled += own[column] ** 2 * hessian[column * width + column]
        if not _LEAST_PIVOT * cancelled < pivot < math.inf:
            return False
        for column in range(line + 1):
            own[column] /= math.sqrt(pivot)
    return True


@helper
def _reach(inverse: Array, ranges: Array) -> float:
    """A bound on the standard error of any row's linear predictor."""
    width, reach = 1 + ranges.size, 0.0
    for column in range(width):
        variance = 0.0
        for line in range(column, width):
            variance += inverse[line * width + column] ** 2
        reach += math.sqrt(variance) * (ranges[column - 1] if column else 1.0)
    return reach


@helper
def _half_solve(inverse: Array, vector: Array, solved: Array, size: int, width: int) -> float:
    """Through the leading part of the inverse factor. Returns the result's squared length."""
    squares = 0.0
    for line in range(size):
        cell = 0.0
        for column in range(line + 1):
            cell += inverse[line * width + column] * vector[column]
        solved[line], squares = cell, squares + cell * cell
    return squares


@helper
def _take_step(inverse: Array, solved: Array, length: float, ranges: Array, step: Array, theta: Array) -> float:
    """Returns a bound on its move."""
    width, move = theta.size, 0.0
    for column in range(width):
        change = 0.0
        for line in range(column, width):
            change -= length * inverse[line * width + column] * solved[line]
        step[column], theta[column] = change, theta[column] + change
        move += abs(change) * (ranges[column - 1] if column else 1.0)
    return move


class SharedRows(NamedTuple):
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


def solve(cells: SharedRows, fits: Fits, target: float, wanted: int) -> Results:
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
