"""`Population`: the rows that a model's predictions are averaged over, wherever they lie."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from .._design.encoding import completed, encode, matrix_of, unseen_levels
from .._design.fills import left_missing
from .._design.frame import Frame
from .._design.quantiles import Sample, even_quantiles, observation_counts
from .._design.terms import Terms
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
from ..backends.blas import serial_blas
from ..backends.block_matrix import BlockMatrix
from ..backends.caching import cached_property
from ..backends.rows import Design
from .averages import Averager, Averages, Quantity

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
        averager = Averager(
            model.scorer, quantities, model.packed_covariance is not None, bool(model.aliased or model.separated)
        )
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
        if not any(samples.map(Sample.total)):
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
    step = int(np.clip(_RUN_CELLS // (1 + per_row + averager.depth * averager.n_events), _FEWEST_ROWS, _MOST_ROWS))
    runs = [slice(start, min(start + step, batch.n_rows)) for start in range(0, batch.n_rows, step)]
    return threads.fold(of_run, runs, Averages.plus, most_threads)


def _ones_and_others(batch: Batch, terms: Terms) -> Array:
    """For each column of the design, the cells that are 1, and those that are neither 0 nor 1."""
    design = encode(terms, batch).design
    runs = (design.take(run).centred() for run in design.slices())
    tests = (lambda cells: cells == 1, lambda cells: (cells != 0) & (cells != 1))
    return np.asarray(sum(np.array([_count(rows, test) for test in tests]) for rows in runs))


def _count(rows: BlockMatrix, test: Callable[[Array], Array]) -> Array:
    """The cells in each column that pass a test, which zeros must fail."""
    return rows.mapped(lambda cells: test(cells) * 1.0).transposed_times(np.ones(rows.matrices[0].shape[0]))


def _sample(batch: Batch, terms: Terms, column: str, counts: Callable[[Batch], Array | None]) -> Sample:
    """Without any that would be filled in."""
    known = replace(terms, fills=left_missing(terms.fills, (column,)))
    return Sample.of(np.array(_frame(terms, _completed(known, batch)).numbers[column], np.float64), counts(batch))
