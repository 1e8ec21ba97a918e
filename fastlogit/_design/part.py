"""`Part`: some encoded rows on their backend, and the products of their columns. The loss is their family's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from operator import add
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from .. import backends
from .._input.columns import Factor
from ..backends.arrays import ALL, Array, Index
from ..backends.block_matrix import BlockMatrix
from ..backends.protocol import HESSIAN, Backend, Order
from ..backends.rows import CELLS_FOR_BLAS, Rows
from ..backends.vectors import DeviceVector

if TYPE_CHECKING:
    from .._families.family import Family
    from .._families.loss import Comparisons, Loss
    from ..backends.numba_cuda.backend import CudaBackend

# How many times as fast as the host a data-centre card reads cells, multiplies dense ones, and multiplies sparse ones.
# These and the next are estimates, from an H200's rates. They steer only the speed.
_READING, _DENSE_PRODUCTS, _SPARSE_PRODUCTS = 100, 300, 10
_ROUND_TRIP = 800_000  # in the host's reads of a dense cell: a pass's launches and copies, or 0.2 ms


class Binding:
    """A backend for some rows, made on first use."""

    def __init__(self, name: str, threads: int | None, backend: Backend | None = None) -> None:
        self.name, self.threads, self.backend = name, threads, backend

    def __reduce__(self) -> tuple[Any, ...]:
        return Binding, (self.name, self.threads)  # a backend holds addresses in this process or its GPU


class Costs(NamedTuple):
    """Of passes over some rows, in the host's reads of a dense cell; and the sizes that a family prices its own by."""

    reading: float  # for a gradient with one linear predictor
    gram: float
    of_rows: float  # handling one number for each row
    round_trip: float  # what any pass adds, if the rows are on a GPU
    n_rows: int
    stored: int
    n_dense: int

    def plus(self, other: Costs) -> Costs:
        return Costs._make(map(add, self, other))._replace(n_dense=self.n_dense)


class Part:
    """`Dataset.map` hands a part over with the dataset's `centre`. Coefficients are those of the centred columns."""

    centre: Array

    def __init__(
        self,
        rows: Rows,
        family: Family,
        binding: Binding,
        trials: Array | None = None,
        groupings: Mapping[str, Factor] | None = None,
    ) -> None:
        """``groupings`` go by their roles, such as "cluster"."""
        self.rows, self.family, self._binding = rows, family, binding
        self.trials, self.groupings = trials, groupings or {}

    def __sizeof__(self) -> int:
        return 8 * (self.rows.design.stored + self.rows.design.n_rows)  # see `Batch.__sizeof__`

    @property
    def backend(self) -> Backend:
        if self._binding.backend is None:
            self._binding.backend = backends.load(self._binding.name)(self.rows, self._binding.threads)
        return self._binding.backend

    @property
    def backend_name(self) -> str:
        return self._binding.name

    @property
    def threads(self) -> int | None:
        return self._binding.threads

    @property
    def card(self) -> CudaBackend | None:
        """The backend, if it is a GPU's."""
        return cast("CudaBackend", self.backend) if self._binding.name == "cuda" else None

    @property
    def loss(self) -> Loss:
        return self.family.loss(self)

    @property
    def comparisons(self) -> Comparisons:
        return self.family.comparisons(self)

    @property
    def costs(self) -> Costs:
        design = self.rows.design
        (reading, gram), sizes = design.costs, (design.n_rows, design.stored, design.n_dense)
        if self._binding.name != "cuda":
            return Costs(reading, gram, design.n_rows, 0.0, *sizes)
        products = (gram - reading) / (_SPARSE_PRODUCTS if design.blocks[1:] else _DENSE_PRODUCTS)
        return Costs(reading / _READING, reading / _READING + products, design.n_rows / _READING, _ROUND_TRIP, *sizes)

    def class_totals(self) -> tuple[Array, Array]:
        """The weight in each class, and the rows that have any."""
        if isinstance(outcome := self.rows.outcome, DeviceVector):
            return outcome.class_totals(self.rows.weight, self.family.n_classes)
        return self.family.class_totals(outcome, self.rows.weight)

    @property
    def dense_centre(self) -> Array:
        """The centre as backends take it."""
        return self.centre[self.rows.design.centrable]

    def centred(self, centre: Array) -> Part:
        part = Part(self.rows, self.family, self._binding, self.trials, self.groupings)
        part.centre = centre
        return part

    def with_rows(self, rows: Rows) -> Part:
        """Other rows on the same kind of backend."""
        return Part(rows, self.family, Binding(self._binding.name, self._binding.threads))

    def with_columns(self, rows: Rows) -> Part:
        """The same observations, with their trials and groupings, in another design."""
        binding = Binding(self._binding.name, self._binding.threads)
        return Part(rows, self.family, binding, self.trials, self.groupings)

    def take(self, rows: Index) -> Part:
        """Some of the observations, with their trials and groupings."""
        part = self.with_columns(self.rows.take(rows))
        part.trials = None if self.trials is None else self.trials[rows]
        part.groupings = {role: groups[rows] for role, groups in self.groupings.items()}
        return part

    def reweighted(self, weight: Array | None, offset: Array | None = None) -> Part:
        """The same design, still bound, with other weights, and other offsets if any are given."""
        rows = replace(self.rows, weight=weight, offset=self.rows.offset if offset is None else offset)
        binding = Binding(self._binding.name, self._binding.threads, self.backend.rebind(rows))
        return Part(rows, self.family, binding, self.trials, self.groupings)

    def borrowed(self, weight: Array, family: Family) -> Part:
        """The same design with other weights and no outcome. It shares the backend, so only its products serve."""
        binding = Binding(self._binding.name, self._binding.threads, self.backend)
        return Part(Rows(self.rows.design, np.zeros(weight.size, bool), weight), family, binding)

    def frequencies(self) -> Array:
        """The rows' weights without their trials."""
        return self.rows.weights() if self.trials is None else self.rows.weights() / self.trials

    def unweighted(self) -> Part:
        """With each row that has any weight counted once."""
        return self.reweighted((self.rows.weights() > 0) * (1.0 if self.trials is None else self.trials))

    def times(self, theta: Array) -> Array:
        """The rows' linear predictors without their offsets, in the family's shape."""
        if not self.family.shape:
            return self.backend.margins(theta, self.dense_centre)
        return self.backend.class_margins(
            np.ascontiguousarray(theta).reshape(-1, *self.family.shape), self.dense_centre, ALL
        )

    def linear_predictor(self, theta: Array) -> Array:
        return self.times(theta) if self.rows.offset is None else self.times(theta) + self.rows.offset

    def group_scores(self, residuals: Array, groups: Array, n_groups: int) -> BlockMatrix:
        """A row for each group of rows: its share of the gradient."""
        return self.backend.group_sums(residuals, self.dense_centre, groups, n_groups)

    def gram(self, weights: Array | None, order: Order = HESSIAN) -> Array:
        return self.backend.gram(weights, self.dense_centre, order)

    def gram_times(self, weights: Array | None, vector: Array) -> Array:
        return self.backend.gram_times(weights, self.dense_centre, vector)

    def whitened_gram(self, weights: Array, root: Array, is_ill_conditioned: bool) -> Array:
        """The weighted Gram matrix of ``X @ root``. If that product cancels much, it must be done row by row."""
        if not is_ill_conditioned:
            return np.asarray(root.T @ self.gram(weights) @ root)
        runs = (matrix @ root * np.sqrt(weights[run, None]) for run, matrix in self.runs(root.shape[1]))
        return np.asarray(sum(rows.T @ rows for rows in runs))

    def border(self, weights: Array, columns: Array) -> Array:
        return self.backend.border(weights, self.dense_centre, columns)

    def transposed_times(self, values: Array) -> Array:
        return np.asarray(sum(matrix.transposed_times(values[run]) for run, matrix in self.runs()))

    def variances(self, root: Array) -> Array:
        """Of the rows' linear predictors, where that of the coefficients is ``root @ root.T``."""
        return self.backend.squared_lengths(root, self.dense_centre)

    def runs(self, more_per_row: int = 0, columns: Array | None = None) -> Iterator[tuple[slice, BlockMatrix]]:
        """Runs of centred rows, short enough that so many more cells for each stay small.

        Given some ascending ``columns``, each run has only the ones and those.
        """
        design, centre = self.rows.design, self.centre if columns is None else self.centre[np.union1d(0, columns)]
        for run in design.slices(CELLS_FOR_BLAS, more_per_row):
            piece = design.take(run) if columns is None else design.take(run).select(columns)
            yield run, piece.centred(centre[piece.centrable])

    def cells(self, rows: Index) -> Array:
        """Some centred rows, as an array."""
        return self.rows.design.take(rows).centred(self.dense_centre).toarray()
