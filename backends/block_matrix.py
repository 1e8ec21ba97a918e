"""Products with a few rows of a design, in NumPy and SciPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from .arrays import CELLS_IN_CACHE, Array

# A sparse product costs the square of the entries in a row. From this share of entries on, BLAS is faster.
_DENSE_SHARE = 0.05


class BlockMatrix:
    """NumPy or SciPy CSR arrays of float64, side by side."""

    def __init__(self, matrices: Sequence[Any]) -> None:
        self.matrices, self._spans = matrices, spans([matrix.shape[1] for matrix in matrices])

    @classmethod
    def stacked(cls, pieces: Sequence[BlockMatrix]) -> BlockMatrix:
        """One above another."""
        from scipy.sparse import vstack

        blocks = zip(*(piece.matrices for piece in pieces), strict=True)
        return cls([np.vstack(block) if isinstance(block[0], np.ndarray) else vstack(block, "csr") for block in blocks])

    def take(self, rows: slice) -> BlockMatrix:
        return BlockMatrix([matrix[rows] for matrix in self.matrices])

    def __matmul__(self, theta: Array) -> Array:
        """With a vector or a matrix; and so for `transposed_times`."""
        first, *rest = (matrix @ theta[span] for matrix, span in zip(self.matrices, self._spans, strict=True))
        return np.asarray(sum(rest, first))

    def transposed_times(self, values: Array) -> Array:
        return np.concatenate([matrix.T @ values for matrix in self.matrices])

    def mapped(self, function: Callable[[Array], Array]) -> BlockMatrix:
        """Cell by cell. The function must keep zeros as they are."""
        return BlockMatrix([_mapped(matrix, function) for matrix in self.matrices])

    def gram(self, weights: Array) -> Array:
        """``X.T @ diag(weights) @ X``."""
        roots, width = np.sqrt(weights)[:, None], self._spans[-1].stop
        scaled, gram = [matrix * roots for matrix in self.matrices], np.empty((width, width))
        for (left, down), (right, across) in combinations_with_replacement(zip(scaled, self._spans, strict=True), 2):
            gram[across, down] = _own_products(left) if left is right else _as_array(right.T @ left)
            if left is not right:
                gram[down, across] = gram[across, down].T
        return gram

    def toarray(self) -> Array:
        return np.hstack([_as_array(matrix) for matrix in self.matrices])


def spans(widths: Sequence[int], start: int = 0) -> list[slice]:
    """The columns of each of some adjacent blocks."""
    return [slice(start, start := start + width) for width in widths]


def _mapped(matrix: Any, function: Callable[[Array], Array]) -> Any:
    if isinstance(matrix, np.ndarray):
        return function(matrix)
    return type(matrix)((function(matrix.data), matrix.indices, matrix.indptr), matrix.shape)


def _as_array(matrix: Any) -> Array:
    return matrix if isinstance(matrix, np.ndarray) else np.asarray(matrix.toarray())


def _own_products(matrix: Any) -> Array:
    n_rows, width = matrix.shape
    if isinstance(matrix, np.ndarray) or matrix.nnz <= _DENSE_SHARE * n_rows * width:
        return _as_array(matrix.T @ matrix)
    by_rows, step = matrix.tocsr(), max(width, CELLS_IN_CACHE // width)  # a run should outweigh the square after it
    return np.asarray(sum(_own_products(by_rows[at : at + step].toarray()) for at in range(0, n_rows, step)))
