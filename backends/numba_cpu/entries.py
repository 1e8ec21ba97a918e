"""The blocks after the dense one, as `sparse` takes them, and copies of some of their columns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numba import int64, uint64

from .. import threads
from ..arrays import Array, flat
from ..blocks import Codes, Sparse
from ..rows import Design
from .compiler import Kernel
from .simd import item
from .sparse import start_of, value_of

#: (values, columns, row_starts, per_row)
Entries: TypeAlias = tuple[Array | None, Array, Array | None, int]

_CHECKED_AT_ONCE = 500_000  # entries, which is worth a hand-over to another thread


def entries_of(design: Design) -> Entries | None:
    """Any mix of blocks can go as one CSR array."""
    block = design.blocks[1] if len(design.blocks) == 2 else None
    if isinstance(block, Codes):
        return None, _unsigned(flat(block.codes).ravel()), None, block.codes.shape[1]
    if isinstance(block, Sparse):
        entries = _of_csr(block.entries)
        if not block.may_repeat or not _repeats_a_column(entries, *block.shape):
            return entries
    return None if design.sparse is None else _of_csr(design.sparse)


def _of_csr(matrix: Any) -> Entries:
    index = np.promote_types(matrix.indices.dtype, matrix.indptr.dtype)
    return flat(matrix.data), _unsigned(flat(matrix.indices, index)), _unsigned(flat(matrix.indptr, index)), 0


def _unsigned(indices: Array) -> Array:
    return indices.view(f"u{indices.itemsize}")


def _repeats_a_column(entries: Entries, n_rows: int, width: int) -> bool:
    _, columns, row_starts, _ = entries
    step = max(1, n_rows * max(_CHECKED_AT_ONCE, width) // max(1, columns.size))

    def check(start: int) -> bool:
        last_rows = np.full(width, -1, np.int32)
        return bool(_find_repeat(columns.dtype, columns, row_starts, start, min(start + step, n_rows), last_rows))

    return threads.fold(check, range(0, n_rows, step), max, None)


@Kernel
def _find_repeat(columns: Array, row_starts: Array, start: int, stop: int, last_rows: Array) -> bool:
    repeats = 0
    for row in range(stop - start):
        for entry in range(int64(row_starts[start + row]), int64(row_starts[start + row + 1])):
            repeats += last_rows[item(columns, entry)] == row
            last_rows[item(columns, entry)] = row
    return repeats > 0


def selected(entries: Entries, width: int, chosen: Array, spans: Sequence[Any], n_threads: int | None) -> Sparse:
    """The ``chosen`` columns, in that order."""
    from scipy.sparse import csr_array

    values, columns, _, _ = entries
    kind, index = (None if values is None else values.dtype, columns.dtype), np.dtype(f"i{columns.itemsize}")
    places, starts = np.full(width + 1, -1, index), np.zeros(spans[-1][1] + 1, index)  # a code may be `width`
    places[chosen] = np.arange(chosen.size)
    threads.each(lambda span: _count(kind, entries, span, places, starts[1:]), spans, n_threads)
    size = np.cumsum(starts, out=starts)[-1]
    copy = np.empty(size, np.float32 if values is None else values.dtype), np.empty(size, index), starts
    threads.each(lambda span: _copy(kind, entries, span, places, copy), spans, n_threads)
    return Sparse(csr_array(copy, (starts.size - 1, chosen.size)), may_repeat=False)


@Kernel
def _count(entries: Any, span: Any, places: Array, counts: Array) -> None:
    _, columns, row_starts, per_row = entries
    for row in range(span[0], span[1]):
        count = 0
        for entry in range(start_of(row_starts, per_row, row), start_of(row_starts, per_row, row + 1)):
            count += places[item(columns, entry)] >= 0
        counts[row] = count


@Kernel
def _copy(entries: Any, span: Any, places: Array, copy: Any) -> None:
    """Every entry is written, and the next overwrites one that is not wanted. A branch would be hard to predict."""
    (values, columns, row_starts, per_row), (new_values, new_columns, new_starts) = entries, copy
    entry, at, end = start_of(row_starts, per_row, span[0]), uint64(new_starts[span[0]]), uint64(new_starts[span[1]])
    while at < end:
        place = places[item(columns, entry)]
        new_values[at], new_columns[at] = value_of(values, entry), place
        entry, at = entry + 1, at + uint64(place >= 0)
