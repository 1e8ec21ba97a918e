"""The pass over a dense block: one read of X gives the linear predictors, the loss and the gradient.

A block of threads is `lanes` threads across a row by `groups` threads down the rows, and takes a *tile* of rows at
a time. Each thread holds a few cells of a few rows in registers. It adds their part of those rows' linear predictors
through shared memory, and then uses the same registers for its columns' share of the gradient. Meanwhile its cells
of the next tile are on their way, so the memory bus is never idle. Neighbouring threads read neighbouring cells, in
either order of X.

All arithmetic is float64 on purpose: float32 data must get the answer that its numbers get in
float64. On a data-centre card that is hidden behind the wait for memory.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any, NamedTuple

from numba import float64, int64, uint64

from ..softmax import LARGEST_MARGIN
from .compiler import Kernel, helper
from .kernels import tree_total
from .runtime import THREADS, cuda

#: What a sweep does. FUSED: linear predictors, loss and gradient. ETA: only add to the linear predictors.
#: SUMS and SQUARES: only sum each column, or its square, times a given factor for each row.
FUSED, ETA, SUMS, SQUARES = range(4)
#: Each block's row of partial sums is the loss, the intercept's sum, then the columns'.
LEADING = 2

_CELLS = 16  # in each thread's registers
_FAN_IN = 2 if THREADS < 32 else 16


def widest_panel(by_rows: bool) -> int:
    """The most columns in one sweep. Wider data is cut into panels, and all but the first are read twice."""
    return THREADS * _CELLS


class Tiling(NamedTuple):
    lanes: int
    columns: int  # for each thread, as is the next
    rows: int
    by_rows: bool
    threads: int
    resident: int

    @classmethod
    def of(cls, width: int, by_rows: bool, itemsize: int) -> Tiling:
        # Down a column it is the groups that read neighbouring cells, so there lanes are spent sparingly.
        wanted = -(-max(width, 1) // 4)
        lanes = min(THREADS, 1 << (wanted - 1).bit_length())
        columns = -(-width // lanes)
        rows = 2 if lanes == 1 else max(1, min(4, (_CELLS if itemsize == 4 else 12) // columns))
        return cls(lanes, columns, rows, by_rows, THREADS, 2 if columns <= 4 else 1)

    def narrowed(self, width: int) -> Tiling:
        """For a last panel, which must be launched as the others are."""
        return self._replace(columns=-(-width // self.lanes))


@helper
def _load(cells: Any, X: Any, n_rows: Any, stop: Any, top: Any, left: Any, down: Any, across: Any) -> None:
    """``down`` and ``across`` are each a count and a step.

    Past the edge the last row or column is read again, and then counts for nothing. With no branch
    between them, all of a thread's loads are in flight at once.
    """
    (rows, groups), (columns, lanes) = down, across
    for line in range(rows):
        row = uint64(min(top + line * groups, n_rows - 1))
        for place in range(columns):
            column = left + place * lanes
            cells[line * columns + place] = X[row, uint64(column if place < columns - 1 else min(column, stop - 1))]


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
def sweep_kernel(tiling: Tiling, mode: int) -> Kernel:
    """Sizes are compile-time constants, so that loops unroll and the small arrays become registers."""
    lanes, columns, rows, by_rows, threads, resident = tiling
    groups = threads // lanes
    tile = groups * rows
    pitch = tile + max(1, 16 // lanes if by_rows else 1)  # keeps a row's lanes in different banks of shared memory
    row_factors, n_cells, n_sums = lanes * pitch, max(rows * columns, 1), max(columns, 1)
    # With many lanes and few rows, several threads share a row's sum. Each adds up one strand of the lanes.
    strands = 1 if lanes <= _FAN_IN else 1 << (lanes.bit_length() - 1) // 2
    last_lanes, turns = lanes if strands == 1 else strands, -(-tile // threads)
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
        factors: Any,
        curvatures: Any,
        partial: Any,
    ) -> None:
        """Columns ``first`` to ``stop``. Of the per-row arrays, an empty one is neither read nor written.

        ``earlier`` is what the linear predictors have so far. ``factors`` takes them (ETA) or the
        residuals (FUSED), or else gives each row's factor.
        """
        shared = cuda.shared.array(0, float64)  # each lane's part of each linear predictor, then each row's factor
        cells, next_cells = cuda.local.array(n_cells, float64), cuda.local.array(n_cells, X.dtype)
        outcomes, next_outcomes = cuda.local.array(turns, float64), cuda.local.array(turns, outcome.dtype)
        middles, slopes = cuda.local.array(n_sums, float64), cuda.local.array(n_sums, float64)
        sums, thread = cuda.local.array(n_sums, float64), int64(cuda.threadIdx.x) & (threads - 1)
        lane = thread % lanes if by_rows else thread // groups
        group = thread // lanes if by_rows else thread % groups
        for across in range(columns):
            column = first + lane + across * lanes
            sums[across] = 0.0
            middles[across] = centre[column] if column < stop else 0.0
            slopes[across] = theta[1 + column] if column < stop and needs_eta else 0.0
        intercept, loss, factor_sum = theta[0] if needs_eta and first == 0 else 0.0, 0.0, 0.0

        top, step = int64(cuda.blockIdx.x) * tile, int64(cuda.gridDim.x) * tile
        if top < n_rows:
            _load(next_cells, X, n_rows, stop, top + group, first + lane, (rows, groups), (columns, lanes))
            for turn in range(turns if is_fused else 0):
                next_outcomes[turn] = outcome[uint64(min(top + (thread + turn * threads) % tile, n_rows - 1))]
        while top < n_rows:
            for place in range(rows * columns):
                cells[place] = float64(next_cells[place]) - middles[place % n_sums]
            for turn in range(turns if is_fused else 0):
                outcomes[turn] = float64(next_outcomes[turn])
                next_outcomes[turn] = outcome[uint64(min(top + step + (thread + turn * threads) % tile, n_rows - 1))]
            _load(next_cells, X, n_rows, stop, top + step + group, first + lane, (rows, groups), (columns, lanes))

            for down in range(rows if needs_eta else 0):
                eta = 0.0
                for across in range(columns):
                    eta += cells[down * columns + across] * slopes[across]
                shared[lane * pitch + down * groups + group] = eta
            if lanes > 1:  # otherwise a thread has its rows to itself
                cuda.syncthreads()

            if needs_eta and strands > 1:
                for task in range(thread, strands * tile, threads):
                    at, eta = task // tile * pitch + task % tile, 0.0
                    for other in range(lanes // strands):
                        eta += shared[uint64(at + other * strands * pitch)]
                    shared[uint64(at)] = eta
                cuda.syncthreads()

            odds = 0.0  # one less than the product of one plus each row's, so that one logarithm serves them all
            for turn in range(turns):
                slot = thread + turn * threads
                if slot < tile:
                    row, factor = uint64(top + slot), 0.0
                    if top + slot < n_rows and needs_eta:
                        factor = intercept + (earlier[row] if earlier.size else 0.0)
                        for other in range(last_lanes):
                            factor += shared[other * pitch + slot]
                        if is_fused:
                            row_weight = weight[row] if weight.size else 1.0
                            row_odds, linear_loss, residual, curvature = _row_terms(factor, outcomes[turn])
                            loss, factor = loss + row_weight * linear_loss, row_weight * residual
                            if weight.size:
                                loss += row_weight * math.log1p(row_odds)
                            else:
                                odds += row_odds + odds * row_odds
                            if curvatures.size:
                                curvatures[row] = row_weight * curvature
                        if factors.size:
                            factors[row] = factor
                    elif top + slot < n_rows:
                        factor = factors[row]
                    shared[row_factors + slot] = factor
                    factor_sum += factor
            if lanes > 1:
                cuda.syncthreads()

            for down in range(rows if needs_sums else 0):
                factor = shared[row_factors + down * groups + group]
                for across in range(columns):
                    cell = cells[down * columns + across]
                    sums[across] += factor * (cell * cell if is_squared else cell)
            if odds != 0:
                loss += math.log1p(odds)
            top += step

        if needs_sums:
            for across in range(columns):
                total = tree_total(shared, sums[across], thread, group, groups, lanes if by_rows else 1)
                if group == 0 and first + lane + across * lanes < stop:
                    partial[cuda.blockIdx.x, LEADING + first + lane + across * lanes] = total
            loss = tree_total(shared, loss, thread, thread, threads, 1)
            factor_sum = tree_total(shared, factor_sum, thread, thread, threads, 1)
            if thread == 0 and first == 0:
                partial[cuda.blockIdx.x, 0], partial[cuda.blockIdx.x, 1] = loss, factor_sum

    return Kernel(sweep, resident, max(threads, row_factors + tile), threads)
