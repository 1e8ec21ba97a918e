"""From linear predictors to the multinomial loss and its derivatives, as `backends/softmax.py` specifies them."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

from numba import float64, int64, uint64

from ..softmax import LARGEST_MARGIN
from .kernels import greater, keep_largest, tree_total
from .memory import allocate
from .runtime import THREADS, CudaKernel, cuda, helper

# The threads that share a row. Four neighbouring cells fill the 32 bytes that the card reads at a time.
_LANES = min(4, THREADS // 2)
#: The rows that a block takes through `row_softmax` at once, and the cells of shared memory that it needs.
ROWS_AT_ONCE, SCRATCH = THREADS // _LANES, 3 * THREADS


class Labels(NamedTuple):
    """Device vectors. The weights and the offsets are empty if there are none."""

    outcome: Any  # for all the rows, as is the next
    weight: Any
    offset: Any  # for one run of rows


def to_residuals(cells: Any, curvatures: Any, shares: Any, run: range, n_classes: int, labels: Labels) -> Any:
    """Turns a run's linear predictors into its weighted residuals. Returns each block's loss, on the device.

    Unless they are empty, ``curvatures`` and ``shares`` take the weighted curvatures and the probabilities.
    """
    losses = allocate((softmax_rows.blocks,))
    softmax_rows(cells, curvatures, shares, run.start, len(run), n_classes, *labels, losses)
    return losses


@partial(CudaKernel, shared=SCRATCH)
def softmax_rows(
    cells: Any,
    curvatures: Any,
    shares: Any,
    first: Any,
    n_rows: Any,
    n_classes: Any,
    outcome: Any,
    weight: Any,
    offset: Any,
    losses: Any,
) -> None:
    shared = cuda.shared.array(0, float64)
    thread, loss = int64(cuda.threadIdx.x), 0.0
    for top in range(int64(cuda.blockIdx.x) * ROWS_AT_ONCE, n_rows, int64(cuda.gridDim.x) * ROWS_AT_ONCE):
        start, stop, own, row_weight = own_row(top, n_rows, first, n_classes, outcome, weight)
        if offset.size:
            for cell in range(start, stop, _LANES):
                cells[cell] += offset[cell]
        loss += row_softmax(cells, (curvatures, shares, 0), start, stop, own, row_weight, shared)
    loss = tree_total(shared, loss, thread, thread, THREADS, 1)
    if thread == 0:
        losses[cuda.blockIdx.x] = loss


@helper
def own_row(top: Any, n_rows: Any, first: Any, n_classes: Any, outcome: Any, weight: Any) -> Any:
    """This thread's first cell among the rows from ``top``, and its row's end, own class's cell and weight.

    Rows are counted from ``first``. Past the last of them a thread has no cells.
    """
    thread = int64(cuda.threadIdx.x)
    row = top + thread // _LANES
    if row >= n_rows:
        return 0, 0, 0, 0.0
    left, row_weight = row * n_classes, weight[first + row] if weight.size else 1.0
    return left + thread % _LANES, left + n_classes, left + int64(outcome[first + row]), row_weight


@helper
def row_softmax(cells: Any, kept: Any, start: Any, stop: Any, own: Any, weight: Any, shared: Any) -> Any:
    """Overwrites this thread's cells with their residuals, and returns its part of the loss.

    Every thread of the block must call it. It works in the first `SCRATCH` cells of ``shared``. ``kept`` has the
    curvatures and the shares of `to_residuals`, and how much further on a cell's place is in those.
    """
    curvatures, shares, shift = kept
    greatest = _greatest(cells, start, stop, shared)
    rest = _odds_against(cells, start, stop, greatest, shared)
    if start >= stop:
        return 0.0
    likeliest, loss = 1.0 / (1.0 + rest), 0.0
    for cell in range(start, stop, _LANES):
        behind = cells[cell] - greatest
        probability = _odds(behind) * likeliest
        complement = rest * likeliest if behind == 0 else 1.0 - probability
        cells[cell] = weight * (-complement if cell == own else probability)
        if curvatures.size:
            curvatures[cell + shift] = weight * probability * complement
        if shares.size:  # a check of rank would see the least trace of a class that is ruled out
            shares[cell + shift] = 0.0 if behind == -math.inf else probability
        if cell == own:
            loss = weight * (math.log1p(rest) - behind)
    return loss


@helper
def _odds(behind: Any) -> Any:
    """A NaN stays one, which it would not through `max`."""
    return math.exp(-LARGEST_MARGIN if behind < -LARGEST_MARGIN else behind)


@helper
def _greatest(cells: Any, start: Any, stop: Any, shared: Any) -> Any:
    thread, greatest = int64(cuda.threadIdx.x), -math.inf
    for cell in range(start, stop, _LANES):
        greatest = max(greatest, cells[cell])
    shared[thread] = greatest
    cuda.syncthreads()
    for lane in range(_LANES):
        greatest = max(greatest, shared[thread - thread % _LANES + lane])
    return greatest


@helper
def _odds_against(cells: Any, start: Any, stop: Any, greatest: Any, shared: Any) -> Any:
    """Against a likeliest class. Those that tie for it are counted apart, so that tiny odds are not added to 1."""
    thread, below, ties = int64(cuda.threadIdx.x), 0.0, 0.0
    for cell in range(start, stop, _LANES):
        behind = cells[cell] - greatest
        if behind == 0:
            ties += 1.0
        else:
            below += _odds(behind)
    shared[THREADS + thread], shared[2 * THREADS + thread] = below, ties
    cuda.syncthreads()
    below = ties = 0.0
    for lane in range(_LANES):
        below += shared[THREADS + thread - thread % _LANES + lane]
        ties += shared[2 * THREADS + thread - thread % _LANES + lane]
    return below + (ties - 1.0)


# What Newton's method needs of each row's classes, beside the loss. A thread takes a row.
#
# Each array holds a run of rows from ``first``, one row after another. Only the weights are those of all the rows.


@helper
def _eta(cells: Any, offset: Any, cell: Any) -> Any:
    return cells[uint64(cell)] + (offset[uint64(cell)] if offset.size else 0.0)


@helper
def _likeliest(cells: Any, offset: Any, start: Any, n_classes: Any) -> Any:
    """The first cell with the row's greatest value."""
    best = start
    for cell in range(start + 1, start + n_classes):
        if _eta(cells, offset, cell) > _eta(cells, offset, best):
            best = cell
    return best


@CudaKernel
def to_curved(moves: Any, probabilities: Any, weight: Any, first: Any, n_classes: Any) -> None:
    """Multiplies each row's moves by its Hessian, in place, as `Softmax.relative` does."""
    for row in range(int64(cuda.grid(1)), moves.size // n_classes, int64(cuda.gridsize(1))):
        start, row_weight = row * n_classes, weight[uint64(first + row)] if weight.size else 1.0
        anchor, mean = moves[uint64(_likeliest(probabilities, probabilities[:0], start, n_classes))], 0.0
        for cell in range(start, start + n_classes):
            mean += probabilities[uint64(cell)] * (moves[uint64(cell)] - anchor)
        for cell in range(start, start + n_classes):
            moves[uint64(cell)] = (moves[uint64(cell)] - anchor - mean) * probabilities[uint64(cell)] * row_weight


@CudaKernel
def largest_spread(
    moves: Any, eta: Any, offset: Any, weight: Any, first: Any, n_classes: Any, limit: Any, out: Any
) -> None:
    """Each block's largest difference between two of a row's moves.

    A class counts if it is possible, its row has weight, and any ``eta`` is within the limit of the row's greatest.
    """
    largest = 0.0
    for row in range(int64(cuda.grid(1)), moves.size // n_classes, int64(cuda.gridsize(1))):
        start, most, less = row * n_classes, -math.inf, -math.inf
        greatest = _eta(eta, offset, _likeliest(eta, offset, start, n_classes)) if eta.size else 0.0
        for cell in range(start, start + n_classes if not weight.size or weight[uint64(first + row)] > 0 else 0):
            is_possible = not offset.size or offset[uint64(cell)] > -math.inf
            if is_possible and (not eta.size or _eta(eta, offset, cell) - greatest > -limit):
                most, less = greater(most, moves[uint64(cell)]), greater(less, -moves[uint64(cell)])
        largest = greater(largest, most + less)
    keep_largest(largest, out)
