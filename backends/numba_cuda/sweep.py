"""The pass over a dense block: one read of X gives the linear predictors, the loss and the gradient.

A block of threads is `lanes` threads across a row by `groups` threads down the rows, and takes a *tile* of rows at
a time. Each thread holds a few cells of a few rows in registers. It adds their part of those rows' linear predictors
through shared memory, and then uses the same registers for its columns' share of the gradient. Meanwhile its cells
of the next tile are on their way, so the memory bus is never idle. Neighbouring threads read neighbouring cells, in
either order of X.

All arithmetic is float64 on purpose: float32 data must get the answer that its numbers get in
float64. On a data-centre card the wait for memory hides that for float64 data, and most of it for float32.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any, NamedTuple

from numba import float64, int64, uint64

from ..softmax import LARGEST_MARGIN
from .kernels import own_thread, tree_total
from .runtime import THREADS, CudaKernel, cuda, helper

#: What a sweep does. FUSED: linear predictors, loss and gradient. ETA: only add to the linear predictors.
#: SUMS and SQUARES: only sum each column, or its square, times a given factor for each row.
FUSED, ETA, SUMS, SQUARES = range(4)
#: Each block's row of partial sums is the loss, the intercept's sum, then the columns'.
LEADING = 2

_CELLS = 16  # in each thread's registers
_USUAL_COLUMNS = 4  # of each thread, until there are no more lanes to be had
# Down a column it is the groups that read neighbouring cells, so there lanes are spent sparingly.
_MOST_LANES_BY_COLUMNS = max(1, THREADS // 8)
_LARGEST_ODDS = 1e300  # for a product of rows' 1 + odds, which one more row can at most double
_FAN_IN = 2 if THREADS < 32 else 16


def widest_panel(by_rows: bool) -> int:
    """The most columns in one sweep. Wider data is cut into panels, and all but the first are read twice."""
    return THREADS * _CELLS if by_rows else max(8, THREADS)


class Tiling(NamedTuple):
    lanes: int
    columns: int  # for each thread, as is the next
    rows: int
    by_rows: bool
    threads: int
    resident: int

    @classmethod
    def of(cls, width: int, by_rows: bool, itemsize: int) -> Tiling:
        """The sizes were tuned on an H200. With many more cells than these, the registers overflow."""
        wanted = 1 << (-(-max(width, 1) // _USUAL_COLUMNS) - 1).bit_length()
        threads = _threads_by_rows(width, wanted, itemsize) if by_rows else _threads_by_columns(wanted)
        lanes = min(wanted, threads if by_rows else _MOST_LANES_BY_COLUMNS)
        columns = -(-width // lanes)
        is_cramped = itemsize == 8 and columns >= 2 * _USUAL_COLUMNS and not (by_rows and lanes > 1)
        rows = min(2 if lanes == 1 else 4, (_CELLS // 2 if is_cramped else _CELLS) // max(1, columns))
        return cls(lanes, columns, max(1, rows), by_rows, threads, 2 * THREADS // threads)

    def narrowed(self, width: int) -> Tiling:
        """For a last panel, which must be launched as the others are."""
        return self._replace(columns=-(-width // self.lanes))


def _threads_by_rows(width: int, lanes: int, itemsize: int) -> int:
    """float32 is bound by arithmetic. In smaller blocks, one can work while another waits at a barrier."""
    if width > THREADS * _CELLS // 2:
        return 2 * THREADS
    return THREADS // 2 if itemsize == 4 and 1 < lanes <= THREADS // 2 else THREADS


def _threads_by_columns(lanes: int) -> int:
    """With many lanes, only a larger block still reads long stretches of each column."""
    return 2 * THREADS if lanes >= _MOST_LANES_BY_COLUMNS else THREADS


@helper
def _load(cells: Any, X: Any, n_rows: Any, stop: Any, top: Any, left: Any, down: Any, across: Any) -> None:
    """``down`` and ``across`` are each a count and a step. Past an edge a cell stays as it was."""
    (rows, groups), (columns, lanes) = down, across
    for line in range(rows):
        if line * groups < n_rows - top:
            for place in range(columns):
                if place < columns - 1 or left + place * lanes < stop:
                    cells[line * columns + place] = X[uint64(top + line * groups), uint64(left + place * lanes)]


@helper
def _load_columns(
    middles: Any, slopes: Any, centre: Any, theta: Any, stop: Any, left: Any, across: Any, needs_eta: Any
) -> None:
    columns, lanes = across
    for place in range(columns):
        is_inside = place < columns - 1 or left + place * lanes < stop
        middles[place] = centre[uint64(left + place * lanes)] if is_inside else 0.0
        slopes[place] = theta[uint64(1 + left + place * lanes)] if is_inside and needs_eta else 0.0


@helper
def _load_row(
    starts: Any, outcomes: Any, weights: Any, place: Any, row: Any, earlier: Any, outcome: Any, weight: Any
) -> None:
    """A value also stays as it was if its vector is empty."""
    if row < earlier.size:
        starts[place] = earlier[uint64(row)]
    if row < outcome.size:
        outcomes[place] = outcome[uint64(row)]
    if row < weight.size:
        weights[place] = weight[uint64(row)]


@helper
def _with_log1p(loss: Any, odds: Any, row_odds: Any, weight: Any) -> Any:
    """Adds ``weight * log1p(row_odds)`` to a total that is ``loss + log1p(odds)``.

    A logarithm costs as much as the rest of a row, so one serves hundreds of rows whose weight is 1.
    """
    if weight == 1 and odds < _LARGEST_ODDS:
        return loss, odds + (row_odds + odds * row_odds)
    if weight == 1:
        return loss + math.log1p(odds), row_odds
    return loss + weight * math.log1p(row_odds), odds


@helper
def _row_terms(eta: Any, outcome: Any) -> Any:
    """As in `numpy_cpu.loss_and_derivatives`. The loss is ``log1p`` of the first term, plus the second."""
    size = abs(eta)
    odds_against = math.exp(-LARGEST_MARGIN if size > LARGEST_MARGIN else -size)
    likely = 1.0 / (1.0 + odds_against)
    unlikely = odds_against * likely
    wrong = outcome if eta < 0 else 1.0 - outcome
    return odds_against, wrong * size, unlikely - wrong if eta < 0 else wrong - unlikely, unlikely * likely


@cache
def sweep_kernel(tiling: Tiling, mode: int) -> CudaKernel:
    """Sizes are compile-time constants, so that loops unroll and the small arrays become registers."""
    lanes, columns, rows, by_rows, threads, resident = tiling
    groups = threads // lanes
    tile = groups * rows
    pitch = tile + max(1, 16 // lanes if by_rows else 1)  # keeps a row's lanes in different banks of shared memory
    row_factors, n_cells, n_sums = lanes * pitch, max(rows * columns, 1), max(columns, 1)
    # With many lanes and few rows, several threads share a row's sum. Each adds up one strand of the lanes.
    strands = 1 if lanes <= _FAN_IN else 1 << (lanes.bit_length() - 1) // 2
    last_lanes, turns = lanes if strands == 1 else strands, -(-tile // threads)
    strand_turns = -(-strands * tile // threads)
    needs_eta, needs_sums = mode in (FUSED, ETA), mode != ETA
    is_fused, is_squared = mode == FUSED, mode == SQUARES

    def sweep(
        X: Any,
        n_rows: Any,
        first: Any,
        stop: Any,
        theta: Any,
        centre: Any,
        earlier: Any,
        outcome: Any,
        weight: Any,
        out: Any,
        curvatures: Any,
        partial: Any,
    ) -> None:
        """Columns ``first`` to ``stop``. Of the per-row arrays, an empty one is neither read nor written.

        ``earlier`` is what the linear predictors have so far, or else each row's factor. ``out`` takes
        the linear predictors (ETA) or the residuals (FUSED).
        """
        shared = cuda.shared.array(0, float64)  # each lane's part of each linear predictor, then each row's factor
        cells, next_cells = cuda.local.array(n_cells, float64), cuda.local.array(n_cells, X.dtype)
        middles, slopes = cuda.local.array(n_sums, float64), cuda.local.array(n_sums, float64)
        starts, weights = cuda.local.array(turns, float64), cuda.local.array(turns, float64)
        outcomes, sums = cuda.local.array(turns, outcome.dtype), cuda.local.array(n_sums, float64)
        thread, top, step = own_thread(threads), int64(cuda.blockIdx.x) * tile, int64(cuda.gridDim.x) * tile
        lane = thread % lanes if by_rows else thread // groups
        group = thread // lanes if by_rows else thread % groups
        for across in range(columns):
            sums[across] = 0.0
        intercept = theta[0] if needs_eta and first == 0 else 0.0
        loss = odds = factor_sum = 0.0

        for place in range(n_cells):
            next_cells[place] = 0
        _load(next_cells, X, n_rows, stop, top + group, first + lane, (rows, groups), (columns, lanes))
        for turn in range(turns):
            starts[turn], outcomes[turn], weights[turn] = 0.0, 0, 1.0
            if thread + turn * threads < tile:
                _load_row(starts, outcomes, weights, turn, top + thread + turn * threads, earlier, outcome, weight)

        while top < n_rows:
            # From the cache for each tile, which leaves the registers to the cells.
            _load_columns(middles, slopes, centre, theta, stop, first + lane, (columns, lanes), needs_eta)
            for place in range(rows * columns):
                cells[place] = float64(next_cells[place]) - middles[place % n_sums]
            _load(next_cells, X, n_rows, stop, top + step + group, first + lane, (rows, groups), (columns, lanes))
            for down in range(rows if needs_eta else 0):
                eta = 0.0
                for across in range(columns):
                    eta += cells[down * columns + across] * slopes[across]
                shared[lane * pitch + down * groups + group] = eta
            if lanes > 1:  # otherwise a thread has its rows to itself
                cuda.syncthreads()

            if needs_eta and strands > 1:
                for turn in range(strand_turns):
                    task, eta = thread + turn * threads, 0.0
                    if task < strands * tile:
                        for other in range(lanes // strands):
                            eta += shared[(task // tile + other * strands) * pitch + task % tile]
                        shared[task // tile * pitch + task % tile] = eta
                cuda.syncthreads()

            for turn in range(turns):
                slot = thread + turn * threads
                if slot < tile:
                    row, factor = top + slot, starts[turn] + intercept
                    row_outcome, row_weight = float64(outcomes[turn]), weights[turn]
                    _load_row(starts, outcomes, weights, turn, row + step, earlier, outcome, weight)
                    for other in range(last_lanes if needs_eta else 0):
                        factor += shared[other * pitch + slot]
                    if row >= n_rows:
                        factor = 0.0
                    elif is_fused:
                        row_odds, linear_loss, residual, curvature = _row_terms(factor, row_outcome)
                        loss, odds = _with_log1p(loss + row_weight * linear_loss, odds, row_odds, row_weight)
                        factor = row_weight * residual
                        if row < curvatures.size:
                            curvatures[uint64(row)] = row_weight * curvature
                    if needs_eta and row < out.size:
                        out[uint64(row)] = factor
                    shared[row_factors + slot] = factor
                    factor_sum += factor
            if lanes > 1:
                cuda.syncthreads()

            for down in range(rows if needs_sums else 0):
                factor = shared[row_factors + down * groups + group]
                for across in range(columns):
                    cell = cells[down * columns + across]
                    sums[across] += (factor * cell if is_squared else factor) * cell
            top += step

        if needs_sums:
            for across in range(columns):
                total = tree_total(shared, sums[across], thread, group, groups, lanes if by_rows else 1)
                if group == 0 and first + lane + across * lanes < stop:
                    partial[cuda.blockIdx.x, LEADING + first + lane + across * lanes] = total
            loss = tree_total(shared, loss + math.log1p(odds), thread, thread, threads, 1)
            factor_sum = tree_total(shared, factor_sum, thread, thread, threads, 1)
            if thread == 0 and first == 0:
                partial[cuda.blockIdx.x, 0], partial[cuda.blockIdx.x, 1] = loss, factor_sum

    return CudaKernel(sweep, resident, max(threads, row_factors + tile), threads)
