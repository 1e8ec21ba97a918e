"""`Part`: some encoded rows on their backend, with what solvers and statistics compute row by row."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from .. import backends
from .._families.family import Derivatives, Family
from .._input.columns import Factor
from ..backends.arrays import CELLS_IN_CACHE, Array, Index
from ..backends.block_matrix import BlockMatrix
from ..backends.protocol import GRADIENT, HESSIAN, Backend, Order, Sums
from ..backends.rows import Rows

_RUN = 8 * CELLS_IN_CACHE  # cells: enough for BLAS to reach its speed
_SATURATED = 100.0  # past this linear predictor a row's curvature is under 1e-43, which no leverage can make up for


class Binding:
    """A backend for some rows, made on first use."""

    def __init__(self, name: str, threads: int | None, backend: Backend | None = None) -> None:
        self.name, self.threads, self.backend = name, threads, backend

    def __reduce__(self) -> tuple[Any, ...]:
        return Binding, (self.name, self.threads)  # a backend holds addresses in this process or its GPU


class Part:
    """`Dataset.map` hands a part over with the dataset's `centre`. Coefficients are those of the centred columns."""

    centre: Array

    def __init__(
        self, rows: Rows, family: Family, binding: Binding, trials: Array | None = None, cluster: Factor | None = None
    ) -> None:
        self.rows, self.family, self._binding, self.trials, self.cluster = rows, family, binding, trials, cluster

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
    def _dense_centre(self) -> Array:
        """The centre as backends take it."""
        return self.centre[self.rows.design.centrable]

    def centred(self, centre: Array) -> Part:
        part = Part(self.rows, self.family, self._binding, self.trials, self.cluster)
        part.centre = centre
        return part

    def with_rows(self, rows: Rows) -> Part:
        """Other rows on the same kind of backend."""
        return Part(rows, self.family, Binding(self._binding.name, self._binding.threads))

    def reweighted(self, weight: Array | None, offset: Array | None = None) -> Part:
        """The same design, still bound, with other weights, and other offsets if any are given."""
        rows = replace(self.rows, weight=weight, offset=self.rows.offset if offset is None else offset)
        binding = Binding(self._binding.name, self._binding.threads, self.backend.rebind(rows))
        return Part(rows, self.family, binding, self.trials, self.cluster)

    def frequencies(self) -> Array:
        """The rows' weights without their trials."""
        return self.rows.weights() if self.trials is None else self.rows.weights() / self.trials

    def unweighted(self) -> Part:
        """With each row that has any weight counted once."""
        return self.reweighted((self.rows.weights() > 0) * (1.0 if self.trials is None else self.trials))

    def times(self, theta: Array) -> Array:
        return self.backend.margins(theta, self._dense_centre)

    def linear_predictor(self, theta: Array) -> Array:
        return self.times(theta) if self.rows.offset is None else self.times(theta) + self.rows.offset

    def derivatives(self, theta: Array) -> Derivatives:
        return self.family.derivatives(self.linear_predictor(theta), self.rows.outcome)

    def curvatures(self, theta: Array) -> Array:
        """Weighted, as a Hessian sums them."""
        return np.asarray(self.rows.weights() * self.derivatives(theta).curvature)

    def evaluate(self, theta: Array, order: Order) -> Sums:
        if self.family.is_fused:
            return self.backend.evaluate(theta, self._dense_centre, order)
        loss, residual, curvature = self.rows.weights() * self.derivatives(theta)
        hessian = None if order == GRADIENT else self.gram(curvature, order)
        return Sums(float(loss.sum()), self.transposed_times(residual), hessian)

    def gram(self, weights: Array | None, order: Order = HESSIAN) -> Array:
        return self.backend.gram(weights, self._dense_centre, order)

    def border(self, weights: Array, columns: Array) -> Array:
        return self.backend.border(weights, self._dense_centre, columns)

    def transposed_times(self, values: Array) -> Array:
        return np.asarray(sum(matrix.transposed_times(values[run]) for run, matrix in self.runs()))

    def variances(self, root: Array) -> Array:
        """Of the rows' linear predictors, where that of the coefficients is ``root @ root.T``."""
        return np.concatenate([np.square(matrix @ root).sum(1) for _, matrix in self.runs(root.shape[1])])

    def largest_move(self, step: Array, start: Array | None) -> float:
        moves = self.times(step)
        if start is not None:
            moves = moves * (np.abs(self.linear_predictor(start)) < _SATURATED)
        if self.rows.weight is not None:
            moves = moves * (self.rows.weight > 0)
        return float(max(moves.max(), -moves.min()))

    def runs(self, more_per_row: int = 0, columns: Array | None = None) -> Iterator[tuple[slice, BlockMatrix]]:
        """Runs of centred rows, short enough that so many more cells for each stay small.

        Given some ascending ``columns``, each run has only the ones and those.
        """
        design, centre = self.rows.design, self.centre if columns is None else self.centre[np.union1d(0, columns)]
        for run in design.slices(_RUN, more_per_row):
            piece = design.take(run) if columns is None else design.take(run).select(columns)
            yield run, piece.centred(centre[piece.centrable])

    def cells(self, rows: Index) -> Array:
        """Some centred rows, as an array."""
        return self.rows.design.take(rows).centred(self._dense_centre).toarray()
