"""Products with a few rows of a design, in NumPy and SciPy."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from .arrays import CELLS_IN_CACHE, Array

# A sparse product costs the square of the entries in a row. From this share of entries on, BLAS is faster.
_DENSE_SHARE = 0.05
# With this many rows for each group in a run, a sum for every group costs less than a sort to find those that occur.
_ROWS_PER_GROUP = 8


class BlockMatrix:
    """NumPy or SciPy CSR arrays of float64, side by side."""

    def __init__(self, matrices: Sequence[Any]) -> None:
        self.matrices, self._spans = matrices, spans([matrix.shape[1] for matrix in matrices])

    def runs(self) -> Iterator[tuple[slice, BlockMatrix]]:
        """Runs of rows, each long enough to outweigh a Gram matrix that is added up after it."""
        step = max(self._spans[-1].stop, CELLS_IN_CACHE // self._spans[-1].stop)
        runs = (slice(start, start + step) for start in range(0, self.matrices[0].shape[0], step))
        return ((run, BlockMatrix([matrix[run] for matrix in self.matrices])) for run in runs)

    def __matmul__(self, theta: Array) -> Array:
        """``theta`` may be a vector or a matrix, as may the ``values`` of `transposed_times`."""
        product: Array = self.matrices[0] @ theta[self._spans[0]]
        for matrix, span in zip(self.matrices[1:], self._spans[1:], strict=True):
            product += matrix @ theta[span]
        return product

    def transposed_times(self, values: Array) -> Array:
        return np.concatenate([matrix.T @ values for matrix in self.matrices])

    def mapped(self, function: Callable[[Array], Array]) -> BlockMatrix:
        """Cell by cell. The function must keep zeros as they are."""
        return BlockMatrix([_mapped(matrix, function) for matrix in self.matrices])

    def select(self, columns: Array) -> BlockMatrix:
        """Ascending columns, which may repeat."""
        inside = by_span(columns, self._spans)
        return BlockMatrix([matrix[:, some] for matrix, some in zip(self.matrices, inside, strict=True)])

    def scaled(self, factors: Array, groups: Array) -> BlockMatrix:
        """With cell (i, j) multiplied by ``factors[i, groups[j]]``."""
        pairs = zip(self.matrices, self._spans, strict=True)
        return BlockMatrix([_scaled(matrix, factors, groups[span]) for matrix, span in pairs])

    def cross(self, other: BlockMatrix) -> Array:
        """``X.T @ other``."""
        return np.block([[_as_array(left.T @ right) for right in other.matrices] for left in self.matrices])

    def gram(self, weights: Array | None = None) -> Array:
        """``X.T @ diag(weights) @ X``."""
        roots, width = None if weights is None else np.sqrt(weights)[:, None], self._spans[-1].stop
        if len(scaled := [matrix if roots is None else matrix * roots for matrix in self.matrices]) == 1:
            return _own_products(scaled[0])
        gram = np.empty((width, width))
        for (left, down), (right, across) in combinations_with_replacement(zip(scaled, self._spans, strict=True), 2):
            gram[across, down] = _own_products(left) if left is right else _as_array(right.T @ left)
            if left is not right:
                gram[down, across] = gram[across, down].T
        return gram

    def toarray(self) -> Array:
        first, *rest = map(_as_array, self.matrices)
        return np.hstack([first, *rest]) if rest else first


def summed_by_group(pieces: Iterable[tuple[Array, Array | float, BlockMatrix]], n_groups: int) -> BlockMatrix:
    """A row of weighted sums for each group, from runs of (groups, weights, rows). Sparse blocks stay sparse."""
    from scipy.sparse import csr_array, vstack

    dense, met, others = np.empty(0), list[Array](), []
    for groups, weights, rows in pieces:
        is_few = _ROWS_PER_GROUP * n_groups <= groups.size
        distinct, places = (np.arange(n_groups), groups) if is_few else np.unique(groups, return_inverse=True)
        adder = summing(places, weights, distinct.size, "csr" if rows.matrices[1:] else "csc")
        first, *rest = (adder @ matrix for matrix in rows.matrices)
        dense = dense if met else np.zeros((n_groups, first.shape[1]))
        dense[distinct] += first
        met.append(distinct if rest else distinct[:0])
        others.append([csr_array(matrix) for matrix in rest])
    groups = np.concatenate(met)
    adder = summing(groups, 1.0, n_groups)
    return BlockMatrix([dense, *(adder @ vstack(block, "csr") for block in zip(*others, strict=True))])


def summing(groups: Array, weights: Array | float, n_groups: int, layout: str = "csr") -> Any:
    """The sparse array that adds up each group's weighted rows. For dense rows, "csc" serves and spares a sort."""
    from scipy.sparse import csc_array

    entries = (np.full(groups.size, weights), groups, np.arange(groups.size + 1))
    return csc_array(entries, (n_groups, groups.size)).asformat(layout)


def spans(widths: Sequence[int], start: int = 0) -> list[slice]:
    """The columns of each of some adjacent blocks."""
    return [slice(start, start := start + width) for width in widths]


def by_span(columns: Array, block_spans: Sequence[slice]) -> list[Array]:
    """Those of some columns that are in each block, counted from its start."""
    return [columns[(columns >= span.start) & (columns < span.stop)] - span.start for span in block_spans]


def _mapped(matrix: Any, function: Callable[[Array], Array]) -> Any:
    if isinstance(matrix, np.ndarray):
        return function(matrix)
    return type(matrix)((function(matrix.data), matrix.indices, matrix.indptr), matrix.shape)


def _scaled(matrix: Any, factors: Array, groups: Array) -> Any:
    if isinstance(matrix, np.ndarray):
        return matrix * factors[:, groups]
    rows = np.repeat(np.arange(len(factors)), np.diff(matrix.indptr))
    return _mapped(matrix, lambda values: values * factors[rows, groups[matrix.indices]])


def _as_array(matrix: Any) -> Array:
    return matrix if isinstance(matrix, np.ndarray) else np.asarray(matrix.toarray())


def _own_products(matrix: Any) -> Array:
    n_rows, width = matrix.shape
    if isinstance(matrix, np.ndarray) or matrix.nnz <= _DENSE_SHARE * n_rows * width:
        return _as_array(matrix.T @ matrix)
    return np.asarray(sum(_own_products(rows.toarray()) for _, rows in BlockMatrix([matrix.tocsr()]).runs()))
