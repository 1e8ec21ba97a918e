"""Products of a sparse block with a matrix that has a column for each class.

Neighbouring threads take neighbouring classes. So they share the read of an entry, and read adjacent factors.
"""

from __future__ import annotations

from typing import Any

from numba import float64, int64

from .compiler import Kernel, helper
from .runtime import cuda


@Kernel
def sparse_margins(
    values: Any, columns: Any, starts: Any, first: Any, theta: Any, shift: Any, n_classes: Any, earlier: Any, out: Any
) -> None:
    """The rows from ``first`` times ``theta[shift:]``, plus any ``earlier``."""
    for cell in range(int64(cuda.grid(1)), out.size, int64(cuda.gridsize(1))):
        row, label = first + cell // n_classes, cell % n_classes
        total = earlier[cell] if earlier.size else 0.0
        for entry in range(starts[row], starts[row + 1]):
            total += float64(values[entry]) * theta[(shift + int64(columns[entry])) * n_classes + label]
        out[cell] = total


@Kernel
def sparse_sums(
    values: Any,
    rows: Any,
    starts: Any,
    first: Any,
    n_rows: Any,
    factors: Any,
    n_classes: Any,
    squared: Any,
    partial: Any,
) -> None:
    """Each column times the factors of the rows from ``first``. A row of ``partial`` takes an equal share of those."""
    pieces, n_sums = partial.shape
    for task in range(int64(cuda.grid(1)), partial.size, int64(cuda.gridsize(1))):
        piece, cell = task // n_sums, task % n_sums
        column, label = cell // n_classes, cell % n_classes
        end = int64(starts[column + 1])
        start = _first_from(rows, int64(starts[column]), end, first + n_rows * piece // pieces)
        total = 0.0
        for entry in range(start, _first_from(rows, start, end, first + n_rows * (piece + 1) // pieces)):
            value, factor = float64(values[entry]), factors[(int64(rows[entry]) - first) * n_classes + label]
            total += (value * value if squared else value) * factor
        partial[piece, cell] = total


@helper
def _first_from(rows: Any, start: Any, stop: Any, row: Any) -> Any:
    """The first of a column's entries that is in this row or a later one."""
    while start < stop:
        middle = (start + stop) // 2
        if rows[middle] < row:
            start = middle + 1
        else:
            stop = middle
    return start
