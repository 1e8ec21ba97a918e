"""What Newton's method needs of each row's classes, beside the loss. A thread takes a row.

Each array holds a run of rows from ``first``, one row after another. Only the weights are those of all the rows.
"""

from __future__ import annotations

import math
from typing import Any

from numba import int64, uint64

from .compiler import Kernel, helper
from .kernels import greater, keep_largest
from .runtime import cuda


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


@Kernel
def to_curved(moves: Any, probabilities: Any, weight: Any, first: Any, n_classes: Any) -> None:
    """Multiplies each row's moves by its Hessian, in place, as `Softmax.relative` does."""
    for row in range(int64(cuda.grid(1)), moves.size // n_classes, int64(cuda.gridsize(1))):
        start, row_weight = row * n_classes, weight[uint64(first + row)] if weight.size else 1.0
        anchor, mean = moves[uint64(_likeliest(probabilities, probabilities[:0], start, n_classes))], 0.0
        for cell in range(start, start + n_classes):
            mean += probabilities[uint64(cell)] * (moves[uint64(cell)] - anchor)
        for cell in range(start, start + n_classes):
            moves[uint64(cell)] = (moves[uint64(cell)] - anchor - mean) * probabilities[uint64(cell)] * row_weight


@Kernel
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
