"""The pass over a dense block: one read of X gives the linear predictors, the loss and the gradient.

A block of threads is `lanes` threads across a row by `groups` threads down the rows. Each thread
loads a few cells of a few rows into registers, contributes to those rows' linear predictors through shared
memory, and then uses the same registers for its columns' share of the gradient. Neighbouring
threads read neighbouring cells, in either order of X.

All arithmetic is float64 on purpose: float32 data must get the answer that its numbers get in
float64. On a data-centre card that is hidden behind the wait for memory.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any, NamedTuple

from numba import float64, int64, uint64

from ..softmax import LARGEST_MARGIN
from .kernels import tree_total
from .runtime import THREADS, cuda

#: What a sweep does. FUSED: linear predictors, loss and gradient. ETA: only add to the linear predictors.
#: SUMS and SQUARES: only sum each column, or its square, times a given factor for each row.
FUSED, ETA, SUMS, SQUARES = range(4)
#: Each block's row of partial sums is the loss, the intercept's sum, then the columns'.
LEADING = 2

_CELLS = 16  # in each thread's registers
#: The most columns in one sweep. Wider data is cut into panels, and all but the first are read twice.
WIDEST_PANEL = THREADS * _CELLS
_FAN_IN = 2 if THREADS < 32 else 16


class Tiling(NamedTuple):
    lanes: int
    columns: int  # for each thread, as is the next
    rows: int
    by_rows: bool

    @classmethod
    def of(cls, width: int, by_rows: bool) -> Tiling:
        # Down a column it is the groups that read neighbouring cells, so there lanes are spent sparingly.
        wanted = -(-max(width, 1) // (4 if by_rows else 8))
        lanes = min(THREADS, 1 << (wanted - 1).bit_length())
        columns = -(-width // lanes)
        return cls(lanes, columns, min(4, _CELLS // max(columns, 1)), by_rows)


@cuda.jit(device=True)
def _loss_and_derivatives(eta: Any, outcome: Any, weight: Any) -> Any:
    """`numpy_cpu.loss_and_derivatives`, weighted."""
    size = abs(eta)
    odds_against = math.exp(-LARGEST_MARGIN if size > LARGEST_MARGIN else -size)
    likely = 1.0 / (1.0 + odds_against)
    unlikely = odds_against * likely
    wrong = outcome if eta < 0 else 1.0 - outcome
    residual = unlikely - wrong if eta < 0 else wrong - unlikely
    return weight * (math.log1p(odds_against) + wrong * size), weight * residual, weight * unlikely * likely


@cache
def sweep_kernel(tiling: Tiling, mode: int) -> Any:
    """Sizes are compile-time constants, so that loops unroll and the small arrays become registers."""
    lanes, columns, rows, by_rows = tiling
    groups = THREADS // lanes
    tile = groups * rows
    pitch = tile + 1  # keeps the lanes of a row in different banks of shared memory
    row_factors, n_cells, n_sums = lanes * pitch, max(rows * columns, 1), max(columns, 1)
    strands = max(1, lanes // _FAN_IN)
    last_lanes = lanes if strands == 1 else strands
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
        cells, sums = cuda.local.array(n_cells, float64), cuda.local.array(n_sums, float64)
        middles, slopes = cuda.local.array(n_sums, float64), cuda.local.array(n_sums, float64)
        thread = int64(cuda.threadIdx.x)
        lane = thread % lanes if by_rows else thread // groups
        group = thread // lanes if by_rows else thread % groups
        for across in range(columns):
            column = first + lane + across * lanes
            sums[across] = 0.0
            middles[across] = centre[column] if column < stop else 0.0
            slopes[across] = theta[1 + column] if column < stop and needs_eta else 0.0
        loss = factor_sum = 0.0

        for top in range(int64(cuda.blockIdx.x) * tile, n_rows, int64(cuda.gridDim.x) * tile):
            # Past the edge the last row or column is read again, and then counts for nothing. With no
            # branch between them, all of a thread's loads are in flight at once.
            for down in range(rows):
                row, eta = uint64(min(top + down * groups + group, n_rows - 1)), 0.0
                for across in range(columns):
                    column = uint64(min(first + lane + across * lanes, stop - 1))
                    cell = float64(X[row, column]) - middles[across]
                    cells[down * columns + across] = cell
                    eta += cell * slopes[across]
                if needs_eta:
                    shared[lane * pitch + down * groups + group] = eta
            cuda.syncthreads()

            if needs_eta and strands > 1:  # with many lanes and few rows, several threads share a row's sum
                for task in range(thread, strands * tile, THREADS):
                    at, eta = task // tile * pitch + task % tile, 0.0
                    for step in range(_FAN_IN):
                        eta += shared[at + step * strands * pitch]
                    shared[at] = eta
                cuda.syncthreads()

            for slot in range(thread, tile, THREADS):
                row, factor = top + slot, 0.0
                if row < n_rows and needs_eta:
                    eta = (theta[0] if first == 0 else 0.0) + (earlier[row] if earlier.size else 0.0)
                    for other in range(last_lanes):
                        eta += shared[other * pitch + slot]
                    factor = eta
                    if is_fused:
                        row_weight = weight[row] if weight.size else 1.0
                        row_loss, factor, curvature = _loss_and_derivatives(eta, float64(outcome[row]), row_weight)
                        loss += row_loss
                        if curvatures.size:
                            curvatures[row] = curvature
                    if factors.size:
                        factors[row] = factor
                elif row < n_rows:
                    factor = factors[row]
                shared[row_factors + slot] = factor
                factor_sum += factor
            cuda.syncthreads()

            if needs_sums:
                for down in range(rows):
                    factor = shared[row_factors + down * groups + group]
                    for across in range(columns):
                        cell = cells[down * columns + across]
                        sums[across] += factor * (cell * cell if is_squared else cell)

        if needs_sums:
            for across in range(columns):
                total = tree_total(shared, sums[across], thread, group, groups, lanes if by_rows else 1)
                if group == 0 and first + lane + across * lanes < stop:
                    partial[cuda.blockIdx.x, LEADING + first + lane + across * lanes] = total
            loss = tree_total(shared, loss, thread, thread, THREADS, 1)
            factor_sum = tree_total(shared, factor_sum, thread, thread, THREADS, 1)
            if thread == 0 and first == 0:
                partial[cuda.blockIdx.x, 0], partial[cuda.blockIdx.x, 1] = loss, factor_sum

    return cuda.jit(sweep)
