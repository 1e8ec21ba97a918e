"""Predictions averaged over rows, as they would be with some columns changed, and their gradients.

Arrays here have the rows last. Their "events" are the classes whose probabilities the family reports.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from .._design.curves import SortedValues, even_quantiles, observation_counts
from .._design.encoding import Cells, Frame, completed, encode, matrix_of, unseen_levels
from .._design.fills import left_missing
from .._design.terms import Term, Terms
from .._errors import flag, listing, warn
from .._input.batch import Batch, bad_cells
from .._input.parts import Parts
from .._input.sources import batches
from .._input.usable import read_usable
from .._model.fitted import Fitted
from .._model.model import Model, fitted_of, request_like, require_no_fixed_effects
from .._model.scoring import Scorer, Scores
from ..backends import threads
from ..backends.arrays import Array
from ..backends.block_matrix import BlockMatrix
from ..backends.caching import cached_property
from ..backends.rows import Design
from ..backends.threads import serial_blas

_MOST_VECTORS = 16  # of weights that share one product with the design


class Risk(NamedTuple):
    """The probabilities, with these columns at these values in every row."""

    settings: Mapping[str, Any]


class Slope(NamedTuple):
    """Their derivatives by a column."""

    column: str


class UnitSlope(NamedTuple):
    """Their derivatives by one linear predictor. Any column that enters only as itself has a combination of these."""

    predictor: int


Quantity = Risk | Slope | UnitSlope


class Averages(NamedTuple):
    """Weighted sums over rows. The first axis runs through the quantities."""

    weight: float
    values: Array  # (quantities, events)
    gradients: Array  # (quantities, events, columns of the design, linear predictors); or with no columns
    # The last two have no columns unless some coefficient lacks an estimate.
    cells: Array  # (quantities, columns): the design as a risk has it, or its slopes
    observed: Array  # (columns,): the design as it is

    def plus(self, other: Averages) -> Averages:
        for ours, theirs in zip(self[1:], other[1:], strict=True):
            ours += theirs
        return self._replace(weight=self.weight + other.weight)


class Averager:
    """What all runs of rows share."""

    def __init__(self, scorer: Scorer, quantities: Sequence[Quantity], with_gradients: bool, with_cells: bool):
        self.scorer, self.quantities = scorer, quantities
        self.with_gradients, self.with_cells = with_gradients, with_cells
        vectors = [one for one in (scorer.theta, scorer.direction, scorer.probes) if one is not None]
        #: A row for each linear predictor. Under separation, as many more for its direction, and then any probes.
        self.coefficients = np.ascontiguousarray(np.column_stack(vectors).T)
        self.n_predictors, self.n_events = scorer.family.n_predictors, len(scorer.family.events)
        self._terms: defaultdict[str, dict[int, tuple[Term, Array]]] = defaultdict(dict)
        for number, (term, places) in enumerate(scorer.terms.whole()):
            for name in (name for variable in term.variables for name in variable.columns):
                self._terms[name][number] = term, scorer.terms.columns[places]

    def terms_using(self, names: tuple[str, ...]) -> list[tuple[Term, Array]]:
        """Each with its columns in the design."""
        return list({number: pair for name in names for number, pair in self._terms[name].items()}.values())

    def totals(self, frame: Frame, matrix: BlockMatrix, weight: Array, offset: Array | None) -> Averages:
        """Over one run of rows."""
        count, n_predictors, run = len(self.quantities), self.n_predictors, _Run(self, frame, matrix, weight, offset)
        gradients = np.zeros((count, self.n_events, self.coefficients.shape[1] * self.with_gradients, n_predictors))
        observed = matrix.transposed_times(run.uneven_weight) if self.with_cells else np.empty(0)
        cells = np.outer([isinstance(quantity, Risk) for quantity in self.quantities], observed)
        totals = Averages(float(weight.sum()), np.zeros((count, self.n_events)), gradients, cells, observed)
        step = max(1, _MOST_VECTORS // (self.n_events * n_predictors))
        for first in range(0, count, step):
            run.fill(totals, range(first, min(first + step, count)))
        return totals


class _Change(NamedTuple):
    """One quantity in each row, with its derivatives by the linear predictors. All are weighted."""

    values: Array  # (events, rows)
    by_eta: Array  # (events, linear predictors, rows)
    cells: list[tuple[Cells, Array]]  # of the terms that are changed or differentiated, and their columns


class _Run:
    def __init__(
        self, shared: Averager, frame: Frame, matrix: BlockMatrix, weight: Array, offset: Array | None
    ) -> None:
        self._shared, self._frame, self._weight, self._matrix = shared, frame, weight, matrix
        self._products = np.ascontiguousarray((self._matrix @ shared.coefficients.T).T)
        if offset is not None:
            self._products[0] += offset
        self._family = shared.scorer.family
        self._removed: tuple[tuple[str, ...], Array] | None = None

    def fill(self, totals: Averages, numbers: range) -> None:
        shared, n_predictors = self._shared, self._shared.n_predictors
        quantities = [shared.quantities[number] for number in numbers]
        changes = [self._risk(one) if isinstance(one, Risk) else self._slope(one) for one in quantities]
        totals.values[numbers] = [change.values.sum(axis=1) for change in changes]
        if shared.with_gradients:
            sums = self._matrix.transposed_times(np.concatenate([_flat(change.by_eta) for change in changes]).T)
            by_column = sums.reshape(-1, len(numbers), shared.n_events, n_predictors)
            totals.gradients[numbers] = by_column.transpose(1, 2, 0, 3)
        for number, quantity, change in zip(numbers, quantities, changes, strict=True):
            self._amend(totals.gradients[number], totals.cells[number], change, isinstance(quantity, Risk))

    def _amend(self, gradient: Array, sums: Array, change: _Change, is_risk: bool) -> None:
        """A risk has its own cells in place of the design's. A slope depends on its cells beside the design's."""
        for cells, columns in change.cells:
            if self._shared.with_cells:
                own = cells.transposed_times(self.uneven_weight[None])[0]
                sums[columns] = own if is_risk else sums[columns] + own
            if self._shared.with_gradients:
                own = cells.transposed_times(_flat(change.by_eta if is_risk else self._jacobian))
                own = own.reshape(self._shared.n_events, self._shared.n_predictors, columns.size).transpose(0, 2, 1)
                gradient[:, columns] = own if is_risk else gradient[:, columns] + own

    def _risk(self, risk: Risk) -> _Change:
        terms = self._shared.terms_using(names := tuple(risk.settings))
        frame = self._frame.setting(risk.settings, (one for term, _ in terms for one in term.variables))
        cells = [(frame.cells(term), columns) for term, columns in terms]
        eta, risks = self._response(self._without(names) + self._times(cells))
        by_eta = self._family.jacobian(eta, risks)
        by_eta *= self._weight
        return _Change(risks * self._weight, by_eta, cells)

    def _slope(self, slope: Slope | UnitSlope) -> _Change:
        if isinstance(slope, UnitSlope):
            cells, rates = [], np.eye(self._shared.n_predictors)[slope.predictor, :, None]
        else:
            cells = [
                (self._frame.cells(term, (variable, slope.column)), columns)
                for term, columns in self._shared.terms_using((slope.column,))
                for variable in term.variables
                if slope.column in variable.columns
            ]
            rates = self._times(cells)[: self._shared.n_predictors]
        by_eta = self._family.slope_jacobian(*self._observed, rates * self._weight)
        return _Change((self._jacobian * rates).sum(axis=1), by_eta, cells)

    @cached_property
    def uneven_weight(self) -> Array:
        """In a balanced design, cells that are not zero would add up to zero with the weights themselves."""
        return np.asarray(self._weight * (2 + np.cos(np.arange(self._weight.size))))

    @cached_property
    def _observed(self) -> tuple[Array, Array]:
        return self._response(self._products)

    def _response(self, products: Array) -> tuple[Array, Array]:
        """The linear predictors and the risks, from the rows' products with the `Averager.coefficients`."""
        family, scorer = self._family, self._shared.scorer
        if scorer.direction is None:
            return products, family.risks(products)
        eta, moves, probed = np.split(products, [family.n_predictors, 2 * family.n_predictors])
        risks = family.risks(eta := family.in_the_limit(eta.T, moves.T, scorer.tolerance).T)
        return eta, np.where(scorer.is_unsettled(probed.T), np.nan, risks) if len(probed) else risks

    @cached_property
    def _jacobian(self) -> Array:
        """Of the probabilities by the linear predictors, weighted."""
        return np.asarray(self._family.jacobian(*self._observed) * self._weight)

    def _without(self, names: tuple[str, ...]) -> Array:
        """The products without the terms that use these columns. The last are kept, for a factor's next level."""
        if self._removed is None or names != self._removed[0]:
            cells = [(self._frame.cells(term), columns) for term, columns in self._shared.terms_using(names)]
            self._removed = names, self._products - self._times(cells)
        return self._removed[1]

    def _times(self, cells: list[tuple[Cells, Array]]) -> Array:
        first, *rest = (one.times(self._shared.coefficients[:, columns]) for one, columns in cells)
        return np.asarray(sum(rest, first))


def _flat(by_eta: Array) -> Array:
    return by_eta.reshape(-1, by_eta.shape[-1])


# A run has so many cells, which stay in cache, but enough rows for NumPy's work on them to outweigh Python's.
_RUN_CELLS, _FEWEST_ROWS, _MOST_ROWS = 1 << 20, 1 << 10, 1 << 15


@dataclass(frozen=True)
class Population:
    model: Fitted
    batches: Parts
    n_rows: int

    @classmethod
    def read(cls, given: Model, X: Any, roles: Mapping[str, Any]) -> Population:
        """Rows are read and checked as for prediction, but left out for a missing value if the fit left them out."""
        require_no_fixed_effects(model := fitted_of(given), "an average effect")
        values, request = request_like(model, roles)
        offset = None if "offset" in values else {**request.optional, **request.named}.get("offset")
        if offset in (request.features or ()):
            raise ValueError(
                f"column {offset!r} is both a predictor and the offset, so its effect is unclear; "
                f"to hold the offset fixed, pass its values as {flag('offset')}"
            )
        read = batches(X, values, request, read_usable)
        scores, n_rows = zip(*read.map(_inspect, model.scorer), strict=True)
        model.scorer.report(list(scores), None, "raise", lambda _: "leave those rows out of X")
        if not sum(n_rows):
            raise ValueError("X has no rows to average over, or none with a weight and all its values")
        return cls(model, read.keep([place for place, count in enumerate(n_rows) if count]), sum(n_rows))

    def average(self, quantities: Sequence[Quantity]) -> Averages:
        model = self.model
        with_gradients, with_cells = model.packed_covariance is not None, bool(model.aliased or model.separated)
        averager = Averager(model.scorer, quantities, with_gradients, with_cells)
        with serial_blas():
            weight, *sums = reduce(Averages.plus, self.batches.map(_totals, averager))
        return Averages(weight, *(np.divide(one, weight, out=one) for one in sums))

    @cached_property
    def columns(self) -> list[str]:
        """The predictors, and any indicators of their missing values."""
        terms = self.model.design_terms
        names = (name for variable in terms.variables for name in variable.columns)
        return list(terms.names if terms.table is None else dict.fromkeys(names))

    @cached_property
    def levels(self) -> dict[str, tuple[Any, ...]]:
        return {one.columns[0]: one.levels for one in self.model.design_terms.variables if one.levels}

    def categories(self, column: str) -> list[Any]:
        """A factor's levels, or 0 and 1. Any other column has none."""
        return list(self.levels.get(column, (0, 1) if column in self.indicators else ()))

    @cached_property
    def indicators(self) -> set[str]:
        """The numeric columns that hold only 0 and 1: in training, or here if the model does not know."""
        terms = self.model.design_terms
        if terms.zero_or_one is not None:
            return {*terms.zero_or_one, *(fill.indicator for fill in terms.fills if fill.indicator)}
        ones, others = reduce(add, self.batches.map(_ones_and_others, terms))
        is_indicator = others == 0
        # A model from a version 1 file may have factors.
        is_indicator[np.concatenate([[0], *(columns for _, columns in terms.factors())])] = False
        if doubtful := terms.named(is_indicator & np.isin(ones, (0, self.n_rows))):
            warn(
                f"X has only 0s or only 1s in {listing(doubtful)}, and each is taken for a 0/1 column; "
                "a model that is fitted to a table knows which of its columns are such"
            )
        return {*terms.named(is_indicator)}

    def quartiles(self, column: str) -> Array:
        """Of the observations, with the least and the greatest value."""
        samples = self.batches.derive(_sample, self.model.design_terms, column, observation_counts(self.batches))
        if not any(samples.map(SortedValues.total)):
            raise ValueError(f"column {column!r} has no values in X")
        return even_quantiles(samples, 4)


def _inspect(batch: Batch, scorer: Scorer) -> tuple[Scores, int]:
    """What there is to report about a batch, and its rows."""
    terms, undetermined = scorer.terms, scorer.score(batch, None).undetermined if scorer.may_withhold else 0
    batch = _completed(terms, batch)
    if isinstance(design := batch.predictors, Design):
        unseen, is_sound = Counter[tuple[str, Any]](), not bad_cells(design)
    else:
        unseen = unseen_levels(terms.variables, Frame.of(terms.variables, design, batch.origin))[0]
        is_sound = not (batch.has_missing_levels() or batch.has_faulty_numbers())
    faults = Counter() if is_sound and not batch.has_faulty_roles() else batch.faults()
    return Scores(np.empty(0), unseen, faults, undetermined), batch.n_rows


def _completed(terms: Terms, batch: Batch) -> Batch:
    """A matrix is already a design, and is in the design's order."""
    batch = completed(terms, batch)
    if terms.table is None or isinstance(batch.predictors, Design):
        return replace(batch, predictors=encode(terms, batch).design)
    return batch


def _frame(terms: Terms, batch: Batch) -> Frame:
    if isinstance(batch.predictors, Design):
        return Frame(_DesignColumns(terms, batch.predictors), {}, batch.origin)
    return Frame.of(terms.variables, batch.predictors, batch.origin)


class _DesignColumns(Mapping[str, Array]):
    """A matrix's columns by name. A sparse one is made dense only a column at a time."""

    def __init__(self, terms: Terms, design: Design) -> None:
        self._terms, self._design = terms, design

    def __getitem__(self, name: str) -> Array:
        design, place = self._design, self._terms.column_of[name] - 1
        if place < design.n_dense:
            return np.asarray(design.blocks[0].select(np.array([place])).matrix()[:, 0])
        return np.asarray(self._by_columns[:, [place - design.n_dense]].toarray()[:, 0])

    @cached_property
    def _by_columns(self) -> Any:
        return self._design.sparse.tocsc()

    def __iter__(self) -> Iterator[str]:
        return iter(self._terms.names)

    def __len__(self) -> int:
        return self._terms.size


def _totals(batch: Batch, averager: Averager) -> Averages:
    terms = averager.scorer.terms
    batch = _completed(terms, batch)
    source = batch.predictors if isinstance(batch.predictors, Design) else _frame(terms, batch)
    weight, offset = batch.weight_with_trials(), batch.numbers("offset")

    def of_run(run: slice) -> Averages:
        weights, rows = np.ones(run.stop - run.start) if weight is None else weight[run], source.take(run)
        with np.errstate(all="ignore"):  # the setting is each thread's own
            if isinstance(rows, Design):
                frame, cells = Frame(_DesignColumns(terms, rows), {}, batch.origin), rows.centred()
            else:
                frame, cells = rows, matrix_of(terms, rows, weights.size)
            return averager.totals(frame, cells, weights, None if offset is None else offset[run])

    if isinstance(source, Design):
        per_row, most_threads = source.stored // batch.n_rows, 1 if source.on_device else None
    else:
        per_row, most_threads = sum(term.cells_per_row for term in terms.table or ()), None
    per_row += 1 + averager.n_predictors * averager.n_events
    step = int(np.clip(_RUN_CELLS // per_row, _FEWEST_ROWS, _MOST_ROWS))
    return threads.fold(of_run, threads.runs(batch.n_rows, step), Averages.plus, most_threads)


def _ones_and_others(batch: Batch, terms: Terms) -> Array:
    """For each column of the design, the cells that are 1, and those that are neither 0 nor 1."""
    design = encode(terms, batch).design
    runs = (design.take(run).centred() for run in design.slices())
    tests = (lambda cells: cells == 1, lambda cells: (cells != 0) & (cells != 1))
    return np.asarray(sum(np.array([_count(rows, test) for test in tests]) for rows in runs))


def _count(rows: BlockMatrix, test: Callable[[Array], Array]) -> Array:
    """The cells in each column that pass a test, which zeros must fail."""
    return rows.mapped(lambda cells: test(cells) * 1.0).transposed_times(np.ones(rows.matrices[0].shape[0]))


def _sample(batch: Batch, terms: Terms, column: str, counts: Callable[[Batch], Array | None]) -> SortedValues:
    """Without any that would be filled in."""
    known = replace(terms, fills=left_missing(terms.fills, (column,)))
    return SortedValues.of(np.array(_frame(terms, _completed(known, batch)).numbers[column], np.float64), counts(batch))
