"""The rows that a backend is given: a design, outcomes, weights and offsets."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .arrays import ALL, CELLS_IN_CACHE, Array, Index, Matrix, OnDevice
from .block_matrix import BlockMatrix, by_span, spans
from .blocks import Block, Dense, Sparse
from .caching import cached_property

#: Cells in a run of rows that is long enough for BLAS to reach its speed.
CELLS_FOR_BLAS = 8 * CELLS_IN_CACHE
_FEWEST_ROWS = 64  # in a run, so that Python's share of its time stays small
_SHORT_ROW = 16  # cells; NumPy is slow along shorter rows, so their copies are in Fortran order
# Costs, in reads of a dense cell: a row's loss, a sparse entry, a product of two dense cells, of two entries,
# and of one of each. They are rough figures for the Numba kernels.
_ROW_COST, _ENTRY_COST = 8, 3
_DENSE_PRODUCT_COST, _SPARSE_PRODUCT_COST, _MIXED_PRODUCT_COST = 1 / 24, 1.5, 1 / 3


class Design:
    """A column of ones, which is implicit, then a `Dense` block, then any other blocks.

    Coefficients, gradients and Hessians all follow this order, so column 0 is always the intercept's.
    A backend that has no use for blocks can read any design as the matrix ``[1 | dense | sparse]``.
    A ``centre`` has a value for each column of the dense block, and is subtracted from it.
    """

    def __init__(self, dense: Array | Matrix, sparse: Any = None, *, blocks: Sequence[Block] = ()) -> None:
        """``sparse`` is a SciPy CSR array, which becomes a block before the further ``blocks``."""
        others = blocks if sparse is None else [Sparse(sparse), *blocks]
        self.blocks = [Dense(dense), *(block for block in others if block.shape[1])]
        self._spans = spans([block.shape[1] for block in self.blocks], start=1)
        self.dense, (self.n_rows, self.n_dense) = dense, self.blocks[0].shape
        self.width, self.stored = self._spans[-1].stop, sum(block.stored for block in self.blocks)
        #: The columns that can be centred. The others would lose their zeros.
        self.centrable = self._spans[0]
        self.on_device = isinstance(dense, OnDevice)

    @cached_property
    def sparse(self) -> Any:
        """The blocks after the dense one as a SciPy CSR array, or None if there are none."""
        return _side_by_side([block.matrix() for block in self.blocks[1:]]) if self.blocks[1:] else None

    @property
    def costs(self) -> tuple[float, float]:
        """Of a gradient, and what a Hessian adds to that, in reads of a dense cell."""
        n_dense, entries = self.n_dense, self.stored / max(1, self.n_rows) - self.n_dense
        with_entries = entries * (_SPARSE_PRODUCT_COST * entries + _MIXED_PRODUCT_COST * n_dense)
        gradient = _ROW_COST + n_dense + _ENTRY_COST * entries
        return self.n_rows * gradient, self.n_rows * (gradient + _DENSE_PRODUCT_COST * n_dense**2 + with_entries)

    def take(self, rows: Index) -> Design:
        return self if rows is ALL else _of([block.take(rows) for block in self.blocks])

    def select(self, columns: Array) -> Design:
        """Keep these columns: any of the dense block's, and then any others, in order. The ones stay in any case."""
        if self.blocks[2:] and (np.diff(columns) < 0).any():
            return Design(self.dense, self.sparse).select(columns)
        return _of([block.select(kept) for block, kept in zip(self.blocks, self.by_block(columns), strict=True)])

    def by_block(self, columns: Array) -> list[Array]:
        """Those of some columns that are in each block, counted from its start."""
        return by_span(columns, self._spans)

    def slices(self, cells: int = CELLS_IN_CACHE, more_per_row: int = 0) -> list[slice]:
        """Runs of rows with about this many cells each, stored or made by the caller. That bounds temporary arrays."""
        in_all = self.stored + self.n_rows * (1 + more_per_row)
        step = max(_FEWEST_ROWS, max(cells, self.width) * self.n_rows // max(1, in_all))
        return [slice(start, start + step) for start in range(0, self.n_rows, step)] if step < self.n_rows else [ALL]

    def times(self, theta: Array) -> Array:
        """With the columns as they are, and no copy of them. ``theta`` may be (width, classes)."""
        product, *rest = (block.times(theta[span]) for block, span in zip(self.blocks, self._spans, strict=True))
        for addition in (*rest, theta[0]):
            product += addition
        return product

    def counts(self) -> Array:
        """The rows with a stored cell in each column."""
        return np.concatenate([[self.n_rows], *(block.counts() for block in self.blocks)])

    def cells_where(self, test: Callable[[Array], Array]) -> Iterator[tuple[Array, Array, Array]]:
        """The rows, columns and values of the stored cells that pass a test, some at a time."""
        for run in self.slices():
            for block, span in zip(self.take(run).blocks, self._spans, strict=True):
                rows, columns, values = block.cells_where(test)
                yield run.start + rows, span.start + columns, values

    def rows_with_nan(self) -> Array:
        """A mask of the rows."""
        if isinstance(self.dense, OnDevice):
            return self.dense.rows_with_nan(or_infinity=False)
        mask = np.zeros(self.n_rows, bool)
        for rows, _, _ in self.cells_where(np.isnan):
            mask[rows] = True
        return mask

    def non_finite_cells(self) -> Iterator[tuple[Array, Array]]:
        """The columns and values of the cells that are NaN or infinite, some at a time."""
        rows = np.flatnonzero(self.dense.rows_with_nan(or_infinity=True)) if isinstance(self.dense, OnDevice) else ALL
        return (found[1:] for found in self.take(rows).cells_where(lambda cells: ~np.isfinite(cells)))

    def centred(self, centre: Array | float = 0.0) -> BlockMatrix:
        """A copy in float64, with its ones. For a few rows at a time."""
        cells, *others = (block.matrix() for block in self.blocks)
        is_by_rows = self.n_dense > _SHORT_ROW and cells.strides[1] < cells.strides[0]
        first = np.empty((self.n_rows, 1 + self.n_dense), order="C" if is_by_rows else "F")
        first[:, 0] = 1.0
        np.subtract(cells, centre, out=first[:, 1:], dtype=np.float64)
        return BlockMatrix([first, *(matrix.astype(np.float64, copy=False) for matrix in others)])

    def centred_runs(self, centre: Array, more_per_row: int = 0) -> Iterator[tuple[slice, BlockMatrix]]:
        """Runs of `centred` rows, short enough that so many more cells for each stay small."""
        return ((run, self.take(run).centred(centre)) for run in self.slices(CELLS_FOR_BLAS, more_per_row))

    def times_classes(self, factors: Array, centre: Array) -> Iterator[tuple[slice, BlockMatrix]]:
        """Runs of `centred` rows, with each column once for each column of ``factors``, and multiplied by it."""
        columns, classes = np.divmod(np.arange(self.width * factors.shape[1]), factors.shape[1])
        runs = self.centred_runs(centre, factors.shape[1] * (1 + self.stored // self.n_rows))
        return ((run, matrix.select(columns).scaled(factors[run], classes)) for run, matrix in runs)


def _of(blocks: Sequence[Any]) -> Design:
    return Design(blocks[0].cells, blocks=blocks[1:])


def _side_by_side(matrices: Sequence[Any]) -> Any:
    from scipy.sparse import csr_array, hstack

    first, *rest = map(csr_array, matrices)
    return hstack([first, *rest], format="csr") if rest else first


@dataclass(frozen=True)
class Rows:
    design: Design
    #: bool; or float64, the share of each row's trials that are events; or for `Backend.softmax` int32, its class
    outcome: Array
    weight: Array | None = None  # float64, trials included
    #: float64. For `Backend.softmax` it is (rows, classes), and may be minus infinity but for a row's own class.
    offset: Array | None = None

    def take(self, rows: Index) -> Rows:
        if rows is ALL:
            return self
        weight, offset = (None if values is None else values[rows] for values in (self.weight, self.offset))
        return Rows(self.design.take(rows), self.outcome[rows], weight, offset)

    def with_weight(self) -> Index:
        """The rows whose weight is not zero."""
        return ALL if self.weight is None or self.weight.all() else np.flatnonzero(self.weight)

    def weighted(self, values: Array) -> Array:
        """A value for each row, times its weight."""
        return values if self.weight is None else self.weight * values

    def weights(self) -> Array:
        return np.ones(len(self.outcome)) if self.weight is None else self.weight
