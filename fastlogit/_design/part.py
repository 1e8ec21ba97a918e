"""`Part`: some encoded rows on their backend, with what solvers and statistics compute row by row."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from .. import backends
from .._families import BINOMIAL
from .._families.family import Derivatives, Family, ScalarFamily
from .._input.columns import Factor
from ..backends import threads
from ..backends.arrays import ALL, Array, Index
from ..backends.block_matrix import BlockMatrix
from ..backends.protocol import DIAGONAL, GRADIENT, HESSIAN, Backend, Order, Sums
from ..backends.rows import CELLS_FOR_BLAS, Rows
from ..backends.vectors import fetched
from .free import Free

_ROWS_IN_CACHE = 1 << 15  # with the temporary arrays of their derivatives


class Binding:
    """A backend for some rows, made on first use."""

    def __init__(self, name: str, threads: int | None, backend: Backend | None = None) -> None:
        self.name, self.threads, self.backend = name, threads, backend

    def __reduce__(self) -> tuple[Any, ...]:
        return Binding, (self.name, self.threads)  # a backend holds addresses in this process or its GPU


class Costs(NamedTuple):
    """In the host's reads of a dense cell."""

    gradient: float
    gram: float
    round_trip: float = 0.0  # what any pass adds, if the rows are on a GPU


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
    def scalar_family(self) -> ScalarFamily:
        """For work that is defined only for one linear predictor."""
        assert isinstance(self.family, ScalarFamily)
        return self.family

    @property
    def costs(self) -> Costs:
        return Costs(*self.rows.design.costs)

    def class_totals(self) -> tuple[Array, Array]:
        """The weight in each class, and the rows that have any."""
        return self.family.class_totals(self.rows.outcome, self.rows.weight)

    @property
    def _dense_centre(self) -> Array:
        """The centre as backends take it."""
        return self.centre[self.rows.design.centrable]

    def centred(self, centre: Array) -> Self:
        part = type(self)(self.rows, self.family, self._binding, self.trials, self.groupings)
        part.centre = centre
        return part

    def with_rows(self, rows: Rows) -> Self:
        """Other rows on the same kind of backend."""
        return type(self)(rows, self.family, Binding(self._binding.name, self._binding.threads))

    def with_columns(self, rows: Rows) -> Self:
        """The same observations, with their trials and groupings, in another design."""
        binding = Binding(self._binding.name, self._binding.threads)
        return type(self)(rows, self.family, binding, self.trials, self.groupings)

    def take(self, rows: Index) -> Self:
        """Some of the observations, with their trials and groupings."""
        part = self.with_columns(self.rows.take(rows))
        part.trials = None if self.trials is None else self.trials[rows]
        part.groupings = {role: groups[rows] for role, groups in self.groupings.items()}
        return part

    def reweighted(self, weight: Array | None, offset: Array | None = None) -> Self:
        """The same design, still bound, with other weights, and other offsets if any are given."""
        rows = replace(self.rows, weight=weight, offset=self.rows.offset if offset is None else offset)
        binding = Binding(self._binding.name, self._binding.threads, self.backend.rebind(rows))
        return type(self)(rows, self.family, binding, self.trials, self.groupings)

    def with_curvatures(self, curvatures: Array) -> Part:
        """For a preconditioner: the same design with one linear predictor, whose Hessian is the same everywhere."""
        binding = Binding(self._binding.name, self._binding.threads, self.backend)
        return _FixedCurvatures(Rows(self.rows.design, np.zeros(curvatures.size, bool), curvatures), BINOMIAL, binding)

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
        eta, outcome = self.linear_predictor(theta), fetched(self.rows.outcome)
        if len(eta) <= _ROWS_IN_CACHE:
            return self.family.derivatives(eta, outcome)
        whole = Derivatives(np.empty(len(eta)), np.empty(eta.shape), np.empty(eta.shape))

        def fill(run: slice) -> None:
            for values, some in zip(whole, self.family.derivatives(eta[run], outcome[run]), strict=True):
                values[run] = some

        threads.in_runs(fill, len(eta), _ROWS_IN_CACHE)
        return whole

    def residuals(self, theta: Array) -> Array:
        return self.derivatives(theta).residual

    def curvatures(self, theta: Array) -> Array:
        """Weighted, as a Hessian sums them."""
        curvatures, outcome = self.linear_predictor(theta), fetched(self.rows.outcome)

        def fill(run: slice) -> None:
            curvatures[run] = self.family.curvatures(curvatures[run], outcome[run])

        threads.in_runs(fill, len(curvatures), _ROWS_IN_CACHE)
        return self.rows.weighted(curvatures)

    def evaluate(self, theta: Array, order: Order, free: Free | None = None) -> Sums:
        """A whole Hessian is that of the ``free`` coefficients, if they are given."""
        if self.family.is_fused:
            loss, gradient, second = self.backend.evaluate(theta, self._dense_centre, order)
        else:
            losses, residual, curvature = self.rows.weights() * self.derivatives(theta)
            loss, gradient = float(losses.sum()), self.transposed_times(residual)
            second = None if order == GRADIENT else self.gram(curvature, order)
        return Sums(loss, gradient, second if free is None or second is None else free.gather_square(second))

    def curved(self, theta: Array, directions: Array) -> Iterator[tuple[BlockMatrix, Array, Array]]:
        """Runs of rows, how far each direction moves their linear predictors, and the same times their curvatures."""
        curvature = self.curvatures(theta)
        for run, matrix in self.runs(directions.shape[1]):
            moves = matrix @ directions
            yield matrix, moves, curvature[run, None] * moves

    def score_squares(self, theta: Array) -> Array:
        """For each coefficient, the size of the terms that make up its gradient."""
        residuals = self.residuals(theta)
        return np.asarray(self.gram(self.rows.weighted(residuals * residuals), DIAGONAL)[1])

    def group_scores(self, residuals: Array, groups: Array, n_groups: int) -> BlockMatrix:
        """A row for each group of rows: its share of the gradient."""
        return self.backend.group_sums(residuals, self._dense_centre, groups, n_groups)

    def gram(self, weights: Array | None, order: Order = HESSIAN) -> Array:
        return self.backend.gram(weights, self._dense_centre, order)

    def gram_times(self, weights: Array | None, vector: Array) -> Array:
        return self.backend.gram_times(weights, self._dense_centre, vector)

    def border(self, weights: Array, columns: Array) -> Array:
        return self.backend.border(weights, self._dense_centre, columns)

    def transposed_times(self, values: Array) -> Array:
        return np.asarray(sum(matrix.transposed_times(values[run]) for run, matrix in self.runs()))

    def variances(self, root: Array) -> Array:
        """Of the rows' linear predictors, where that of the coefficients is ``root @ root.T``."""
        return self.backend.squared_lengths(root, self._dense_centre)

    def largest_move(self, step: Array, start: Array | None) -> float:
        return self.backend.largest_move(step, self._dense_centre, start)

    def contrasts(self, theta: Array) -> Array:
        """Without offsets, the log-odds of each *comparison* of two outcomes. Here each row makes one."""
        return self.times(theta)

    def log_odds(self, theta: Array) -> Array:
        """The `contrasts` with their offsets."""
        return self.linear_predictor(theta)

    def sides(self) -> tuple[Array, Array]:
        """Masks of the comparisons that count, on the low side and on the high side: see `ScalarFamily.sides`."""
        low, high = self.scalar_family.sides(self.rows.outcome)
        return (low, high) if self.rows.weight is None else (low & (weighty := self.rows.weight > 0), high & weighty)

    def outcome_masks(self, run: slice = ALL) -> Any:
        """Of the rows on the low side and on the high side, or of those in each of many classes."""
        family, outcome = self.family, self.rows.outcome[run]
        return family.sides(outcome) if isinstance(family, ScalarFamily) else family.shares(outcome)

    def comparisons(self, chosen: Array) -> Array:
        """The rows whose products with ``theta`` are these `contrasts`."""
        return self.cells(chosen)

    def keeping(self, is_kept: Array) -> Part:
        """With only the comparisons that a mask marks."""
        return self.reweighted(self.rows.weights() * is_kept)

    def comparison_gram(self, free: Free) -> Array:
        """A Gram matrix of the `comparisons`, with some positive weight on each that counts."""
        return free.gather_square(self.gram(self.rows.weight))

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
        return self.rows.design.take(rows).centred(self._dense_centre).toarray()


class _FixedCurvatures(Part):
    """A part whose weights are its rows' curvatures at every ``theta``.

    It borrows another part's backend, so it serves only for products of the columns, which take their own weights.
    """

    def curvatures(self, theta: Array) -> Array:
        return self.rows.weights()

    def score_squares(self, theta: Array) -> Array:
        return np.asarray(self.gram(self.rows.weight, DIAGONAL)[1])
