"""The kinds of block that a design is made of: dense, sparse, and factors kept as integer codes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from . import threads
from .arrays import ALL, CELLS_IN_CACHE, Array, Index, Matrix, take
from .block_matrix import BlockMatrix
from .caching import cached_property


class Block(ABC):
    """Adjacent columns of a design. A new kind needs the first four members to work on every backend."""

    shape: tuple[int, int]
    stored: int  # the cells that a pass reads

    @abstractmethod
    def take(self, rows: Index) -> Block:
        """Some of the rows."""

    @abstractmethod
    def matrix(self) -> Any:
        """As a SciPy CSR array with sorted, distinct indices in each row. `Dense` alone gives a NumPy array."""

    def select(self, columns: Array) -> Block:
        """Some of the columns, in the order given."""
        return Sparse(self.matrix()[:, columns])

    def times(self, vector: Array) -> Array:
        """In float64. It may be a matrix, with a vector in each column."""
        return np.asarray(self.matrix() @ vector)

    def magnitudes(self, weights: Array) -> Array:
        """Each column's weighted sum of absolute values, or a little more."""
        return np.asarray(weights @ abs(self.matrix()))

    def counts(self) -> Array:
        """The rows with a stored cell in each column."""
        return np.bincount(self.matrix().indices, minlength=self.shape[1])

    def cells_where(self, test: Callable[[Array], Array]) -> tuple[Array, Array, Array]:
        """The rows, columns and values of the stored cells that pass a test."""
        matrix = self.matrix()
        entries = np.flatnonzero(test(matrix.data))
        return np.searchsorted(matrix.indptr, entries, "right") - 1, matrix.indices[entries], matrix.data[entries]


class Dense(Block):
    """Cells in float32 or float64, in native byte order, with any strides. There may be no columns."""

    def __init__(self, cells: Array | Matrix) -> None:
        self.cells, self.shape = cells, (int(cells.shape[0]), int(cells.shape[1]))
        self.stored = self.shape[0] * self.shape[1]

    def take(self, rows: Index) -> Dense:
        return Dense(take(self.cells, rows, ALL))

    def matrix(self) -> Array:
        return np.asarray(self.cells)

    def select(self, columns: Array) -> Dense:
        return Dense(take(self.cells, ALL, columns))

    def times(self, vector: Array) -> Array:
        cells = self.cells
        if isinstance(cells, np.ndarray) and cells.dtype == np.float64 and cells.flags.forc:
            return np.asarray(cells @ vector)  # BLAS takes it as it is
        product = np.empty((self.shape[0], *vector.shape[1:]))

        def multiply(run: slice) -> None:
            np.dot(np.asarray(take(cells, run, ALL), np.float64), vector, out=product[run])

        threads.in_runs(multiply, len(product), 2 * CELLS_IN_CACHE // (1 + self.shape[1]))
        return product

    def counts(self) -> Array:
        return np.full(self.shape[1], self.shape[0])

    def cells_where(self, test: Callable[[Array], Array]) -> tuple[Array, Array, Array]:
        passes = test(cells := self.matrix())
        order: Any = "F" if passes.flags.f_contiguous else "C"  # a flat search is several times quicker
        rows, columns = np.unravel_index(np.flatnonzero(passes.ravel(order)), passes.shape, order)
        return rows, columns, cells[rows, columns]


class Sparse(Block):
    """``entries`` is a CSR array whose rows may be in any order and repeat a column.

    scikit-learn's vectorisers leave theirs unsorted, and a sort takes longer than many a fit. So it waits for `matrix`.
    """

    def __init__(self, entries: Any, may_repeat: bool = True) -> None:
        self.entries, self.may_repeat, self.shape, self.stored = entries, may_repeat, entries.shape, int(entries.nnz)

    def take(self, rows: Index) -> Sparse:
        if not isinstance(rows, slice):
            return Sparse(self.entries[rows], self.may_repeat)
        run = self.matrix()[rows]  # runs are taken again and again, so one sort serves them all
        run.has_canonical_format = True
        return Sparse(run, may_repeat=False)

    def matrix(self) -> Any:
        return self._sorted

    @cached_property
    def _sorted(self) -> Any:
        if self.entries.has_canonical_format:
            return self.entries
        matrix = self.entries.copy()  # it may share the caller's arrays
        matrix.sum_duplicates()
        return matrix

    def select(self, columns: Array) -> Sparse:
        return Sparse(self.entries[:, columns])

    def times(self, vector: Array) -> Array:
        return np.asarray(self.entries @ vector)

    def magnitudes(self, weights: Array) -> Array:
        return BlockMatrix([self.entries]).mapped(np.abs).transposed_times(weights)

    def counts(self) -> Array:
        return super().counts() if self.may_repeat else np.bincount(self.entries.indices, minlength=self.shape[1])


class Codes(Block):
    """The indicator columns of some factors.

    ``codes[row, factor]`` is the column that holds a 1, and later factors have later columns. The code ``width``
    stands for no column, as at a reference level.
    """

    def __init__(self, codes: Array, width: int) -> None:
        self.codes, self.shape, self.stored = codes, (len(codes), width), codes.size

    def take(self, rows: Index) -> Codes:
        return Codes(np.asarray(take(self.codes, rows, ALL)), self.shape[1])

    def times(self, vector: Array) -> Array:
        padded = np.concatenate([vector, np.zeros((1, *vector.shape[1:]))])
        return np.asarray(sum(padded.take(factor, 0) for factor in self.codes.T))

    def matrix(self) -> Any:
        from scipy.sparse import csr_array

        has_column, starts = self.codes < self.shape[1], np.zeros(len(self.codes) + 1, self.codes.dtype)
        for factor in has_column.T:
            starts[1:] += factor
        np.cumsum(starts, out=starts)
        columns = self.codes.ravel() if starts[-1] == self.codes.size else _where(has_column, self.codes, starts)
        return csr_array((np.ones(columns.size, np.uint8), columns, starts), shape=self.shape)


def _where(mask: Array, codes: Array, starts: Array) -> Array:
    """``codes[mask]``, given where each row's begin. By runs, as `np.compress` makes an index of all that it takes."""
    kept = np.empty(starts[-1], codes.dtype)

    def fill(run: slice) -> None:
        some = codes[run].compress(mask[run].ravel())
        kept[starts[run.start] :][: some.size] = some

    threads.in_runs(fill, len(codes), CELLS_IN_CACHE // codes.shape[1])
    return kept
