"""`fit_groups`: a fit for each group of rows, in the compiled loop where it has all the terms and is regular."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from .._design.terms import Terms
from .._errors import CollinearityWarning, Notice, SeparationWarning, counted, listing, warn, withholding
from .._estimate.estimation import FULL_PRECISION
from .._estimate.small_fits import SmallFits, columns_of
from .._fit import as_several, fit_prepared, read_arguments
from .._inference.assembly import Regular, needs_no_assembly, record_of
from .._input.batch import BY, Batch, Request, fault_error
from .._input.columns import Factor
from .._input.sources import column_names, read_whole, split_roles
from .._input.usable import for_fitting, usable
from .._model.fitted import Fitted, with_limits
from .._model.model import Model
from .._model.record import Record
from .._optimize.plan import compiled_rows
from .._options import Options
from .._prepare import Prepared, prepare, request_for
from .._progress import Progress
from ..backends.arrays import Array
from ..backends.rows import Design
from .grouping import (
    Grouping,
    as_subpopulation,
    other_events,
    other_references,
    survey_sizes,
    with_settled_weights,
    without_groups,
    without_weightless,
)
from .running import FAILURES, backend_for, in_batches

if TYPE_CHECKING:
    from ..backends.numba_cpu.small_fits import Results

_PRODUCTS_PER_BATCH = 1_000_000  # a millisecond or two, beside which Python's share is small
_MOST_CELLS = 2**28  # of the dense copy of all the rows


class CompiledGroups(NamedTuple):
    """Arrays have an entry for each fit."""

    fits: dict[int, int]  # the place of each group that has one
    regular: Regular
    record: Record  # of all the rows
    counts: Array  # (rows, weight, events, log-constant, dropped)
    is_zero_or_one: dict[str, Array]  # for each numeric column that holds no other number in some group

    def model(self, group: int) -> Fitted:
        fit = self.fits[group]
        n_rows, weight, events, log_constant, dropped = self.counts[:, fit].tolist()
        record = self.record._replace(weight=weight, class_weights=(weight - events, events), dropped=int(dropped))
        return self.regular._replace(terms=self._terms(fit)).model(fit, record, int(n_rows), log_constant)

    def _terms(self, fit: int) -> Terms:
        terms, own = self.regular.terms, tuple(name for name, marks in self.is_zero_or_one.items() if marks[fit])
        return terms if own == (terms.zero_or_one or ()) else replace(terms, zero_or_one=own)


def compiled_groups(
    batch: Batch, grouping: Grouping, request: Request, options: Options, progress: Progress
) -> CompiledGroups | None:
    """None if the options, or the whole table, are more than the loop can take."""
    if not _is_suitable(batch, options):
        return None
    batch = batch.take(grouping.order)
    batch = replace(batch, roles={**batch.roles, "groups": Factor(grouping.keys, grouping.members())})
    try:
        rows = usable(batch, request)
        prepared = prepare(rows, {}, replace(options, backend="numba"))
    except FAILURES:  # each group will then say whether the fault is its own
        return None
    if not _most_rows(prepared) or batch.n_rows * prepared.terms.size > _MOST_CELLS:
        return None
    with np.errstate(all="ignore"):
        return _fit(prepared, rows, options, _dropped(batch, options, len(grouping.keys)), progress)


def _is_suitable(batch: Batch, options: Options) -> bool:
    """The groups must share one design. A curve would need knots for each, and an offset a null fit for each."""
    operands = options.formula.operands if options.formula else ()
    has_curves = any(one.function not in (None, "C") for one in operands)
    is_remote = isinstance(batch.predictors, Design) and batch.predictors.on_device
    has_plain_roles = batch.roles.keys() <= {"y", "sample_weight", "trials"}
    return needs_no_assembly(options) and has_plain_roles and not (has_curves or is_remote)


def _dropped(batch: Batch, options: Options, n_groups: int) -> Array:
    """The rows of each group that have weight and a missing value."""
    groups, weight = batch.roles["groups"], batch.weight_with_trials()
    assert isinstance(groups, Factor)
    if options.missing != "drop":
        return np.zeros(n_groups)
    return np.bincount(groups.codes, batch.missing_rows() & (True if weight is None else weight != 0), n_groups)


def _fit(prepared: Prepared, batch: Batch, options: Options, dropped: Array, progress: Progress) -> CompiledGroups:
    part = prepared.part()
    rows, members = part.rows, part.groupings["groups"].codes
    starts = np.r_[0, 1 + np.flatnonzero(members[1:] != members[:-1])]
    groups = members[starts]
    weights, constants = rows.weights(), np.zeros(members.size)
    if part.trials is not None:
        constants = part.frequencies() * part.family.log_constant(rows.outcome, part.trials)
    by_row = weights > 0, weights, weights * rows.outcome, constants
    n_rows, weight, events, log_constant = (np.add.reduceat(one, starts, dtype=float) for one in by_row)
    counts = np.array([n_rows, weight, events, log_constant, dropped[groups]])
    loop = SmallFits(columns_of(part), rows.outcome, firsts=starts)
    thetas = np.zeros((groups.size, prepared.data.width))
    thetas[:, 0] = np.log(events / (weight - events))
    # A group that is too large gets no rows here. It is then not regular, and so is left to the general solver.
    loop.spans[:, 1] = np.where(np.diff(loop.spans).ravel() <= _most_rows(prepared), loop.spans[:, 1], starts)
    results = _solve(loop, thetas, rows.weight, weight, options, progress)
    regular = Regular.of(prepared.terms, prepared.classes, results, loop, options.covariance_kind is not None)
    roles = {role: name for role, name in prepared.roles.items() if role != "groups"}
    record = record_of(replace(prepared, roles=roles), options, options.covariance_kind, ())
    places = np.flatnonzero(results.are_regular)
    fits = dict(zip(groups[places].tolist(), places.tolist(), strict=True))
    return CompiledGroups(fits, regular, record, counts, _zero_or_one(batch, starts))


def _zero_or_one(batch: Batch, starts: Array) -> dict[str, Array]:
    """See `CompiledGroups.is_zero_or_one`. For most columns, the groups' first values settle it."""
    columns = batch.predictors if isinstance(batch.predictors, dict) else {}
    return {
        name: np.logical_and.reduceat((column == 0) | (column == 1), starts)
        for name, column in columns.items()
        if not isinstance(column, Factor) and np.isin(column[starts], (0, 1)).any()
    }


def _most_rows(prepared: Prepared) -> int:
    return compiled_rows(prepared.data.family.name, prepared.backend, prepared.terms.size, in_batch=True)


def _solve(
    loop: SmallFits, starts: Array, weight: Array | None, totals: Array, options: Options, progress: Progress
) -> Results:
    """In batches of about equal work. ``totals`` are the groups' weights."""
    work = np.cumsum(np.diff(loop.spans).ravel() * starts.shape[1] ** 2) // _PRODUCTS_PER_BATCH
    firsts, with_errors = np.flatnonzero(np.diff(work, prepend=-1)).tolist(), options.covariance_kind is not None
    found: dict[int, Results] = {}

    def solve(runs: slice) -> int:
        results = loop.solve(starts[runs], FULL_PRECISION, with_errors, weight, runs=runs, null_weights=totals[runs])
        found[runs.start] = results
        return int(found[runs.start].are_regular.sum())

    in_batches(solve, list(map(slice, firsts, [*firsts[1:], work.size])), options.threads, progress)
    return type(found[0])(*map(np.concatenate, zip(*(found[first] for first in firsts), strict=True)))


#: What is wrong with a group: each kind of finding, as the warning counts them, and its note.
Remarks: TypeAlias = dict[str, str]


class Groups(Mapping[Any, Model]):
    """Each group's `Model`, in the groups' order. One that could not be fitted has none, and `notes` says why."""

    def __init__(
        self, keys: list[Any], models: dict[int, Fitted], notes: dict[int, str], compiled: CompiledGroups | None
    ) -> None:
        """The dicts go by each group's place among the keys."""
        self._keys, self._notes, self._compiled = keys, notes, compiled
        self._models = {place: Model(model) for place, model in models.items()}
        self._regular = compiled.fits if compiled else {}
        self._places = {key: place for place, key in enumerate(keys) if place in models or place in self._regular}
        self._others = sorted(models)

    @property
    def notes(self) -> dict[Any, str]:
        """For each group that is separated, aliased, lacks a reference or could not be fitted, what happened."""
        return {self._keys[place]: note for place, note in self._notes.items()}

    def __getitem__(self, key: Any) -> Model:
        if key not in self._places:
            raise KeyError(f"group {key!r} has no model: {self.notes[key]}" if key in self.notes else key)
        if (place := self._places[key]) not in self._models:
            assert self._compiled is not None
            self._models[place] = Model(self._compiled.model(place))
        return self._models[place]

    def __contains__(self, key: Any) -> bool:
        return key in self._places

    def __iter__(self) -> Iterator[Any]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def __repr__(self) -> str:
        return f"<fastlogit groups: {counted(len(self), 'model')}, {counted(len(self._notes), 'note')}>"

    def table(self, level: float = 0.95) -> dict[str, Any]:
        """Each `Model.table` in turn, between the columns group and note. A group with no model has rows of NaN."""
        tables = {place: self._models[place].table(level) for place in self._others}
        pieces = [(np.full(len(table["term"]), place), table) for place, table in tables.items()]
        pieces += [self._regular_table(level)] if self._regular else []
        first = self[next(iter(self))].table(level)
        blank = {name: column if isinstance(column, list) else column * np.nan for name, column in first.items()}
        unfitted = (place for place in self._notes if self._keys[place] not in self)
        pieces += [(np.full(len(blank["term"]), place), blank) for place in unfitted]
        places = np.concatenate([places for places, _ in pieces])
        order = np.argsort(places, kind="stable")
        columns = {name: _stacked([table[name] for _, table in pieces], order) for name in first}
        groups = places[order].tolist()
        notes = [self._notes.get(at, "") for at in groups]
        return {"group": [self._keys[at] for at in groups], **columns, "note": notes}

    def _regular_table(self, level: float) -> tuple[Any, dict[str, Any]]:
        assert self._compiled is not None
        regular, fits = self._compiled.regular, list(self._regular.values())
        coef, names = regular.coefficients[fits], ["Intercept", *regular.terms.names]
        stderr = np.full(coef.shape, np.nan) if regular.roots is None else np.linalg.norm(regular.roots[fits], axis=2)
        table = {"term": names * len(fits), **with_limits(coef.ravel(), stderr.ravel(), level, None)}
        return np.repeat(list(self._regular), len(names)), table


def _stacked(columns: list[Any], order: Any) -> Any:
    if not isinstance(columns[0], list):
        return np.concatenate(columns)[order]
    labels = [label for column in columns for label in column]
    return [labels[place] for place in order.tolist()]


def fit_groups(X: Any, y: Any, *, by: Any, **fit_options: Any) -> Groups:
    """Fit a model to each group of rows, as `fit` would to those rows alone.

    ``by`` gives each row's group, or names its column, or is a list of several such. The other arguments are `fit`'s.
    A group of a survey is a subpopulation: all the survey's sampling units count in its standard errors.

    A group that is separated, aliased or cannot be fitted does not stop the rest. It gets a note, as does one that
    lacks a reference level, and one warning counts the notes. All the rows are held in memory, even those of files.
    """
    batch, request, options = _read(X, y, by, fit_options)
    sizes, batch = survey_sizes(batch), without_weightless(batch)
    grouping, batch = Grouping.of(batch, options.missing == "drop"), without_groups(batch)
    if options.missing == "raise":
        _require_no_gaps(batch)
    backend, count = _backend(batch, len(grouping.keys), options), len(grouping.keys)
    compiled, models, errors = None, dict[int, Fitted](), list[Exception]()
    findings: dict[int, Remarks] = {}
    with Progress(options.progress, "fitting", "groups", count) as progress:
        if backend == "numba":
            compiled = compiled_groups(batch, grouping, request, options, progress)
        each = replace(options, backend=backend, progress=False)
        for place in sorted({*range(count)} - {*(compiled.fits if compiled else ())}):
            rows = grouping.rows(batch, place)
            try:
                models[place], findings[place] = _fit_one(rows, request, each, sizes)
            except FAILURES as error:
                errors.append(error)
                findings[place] = _describe_failure(rows, error)
            progress.advance()
    if len(errors) == count:
        raise type(errors[0])(f"no group could be fitted. In the first, {grouping.keys[0]!r}: {errors[0]}")
    for kind, place, note in _changes_of_meaning(models, compiled, batch):
        findings[place][kind] = note
    _warn(findings.values(), count)
    notes = {place: "; ".join(found.values()) for place, found in findings.items() if found}
    return Groups(grouping.keys, models, notes, compiled)


def _read(X: Any, y: Any, by: Any, fit_options: dict[str, Any]) -> tuple[Batch, Request, Options]:
    if by is None:
        raise ValueError("by is required: each row's group, or the name of its column")
    if isinstance(by, list | tuple) and len(by) > len(BY) and _are_columns(by, X):
        raise ValueError(f"by takes up to {len(BY)} columns, but was given {len(by)}; combine some of them into one")
    roles, options = read_arguments(X, y, fit_options, dict(zip(BY, as_several(X, by), strict=False)))
    given, named = split_roles(roles)
    request = request_for(options, named)
    return with_settled_weights(read_whole(X, given, request), options), request, options


def _are_columns(names: Sequence[Any], X: Any) -> bool:
    return all(isinstance(name, str) for name in names) and {*names} <= {*column_names(X, ())[0]}


def _require_no_gaps(batch: Batch) -> None:
    """Missing values call for one decision about the whole table. An infinite value is its own group's fault."""
    is_matrix = isinstance(batch.predictors, Design)
    if is_matrix or batch.has_faulty_roles() or batch.has_missing_levels() or batch.has_faulty_numbers():
        gaps = Counter({fault: count for fault, count in batch.faults().items() if fault[1] == "missing"})
        if gaps:
            raise fault_error(gaps)


def _backend(batch: Batch, n_groups: int, options: Options) -> str:
    cells = batch.predictors
    width, on_device = (cells.width, cells.on_device) if isinstance(cells, Design) else (len(cells), False)
    return backend_for(options.backend, batch.n_rows // n_groups, width, n_groups, on_device)


def _fit_one(
    rows: Batch, request: Request, options: Options, sizes: Mapping[Any, int] | None
) -> tuple[Fitted, Remarks]:
    """``sizes`` are the `survey_sizes`."""
    notices: list[Notice] = []
    with withholding(notices):
        model = fit_prepared(as_subpopulation(prepare(for_fitting(rows, request), {}, options), sizes), options)
    names = {"separated": model.separated, "aliased": model.aliased}
    findings = {kind: f"{kind}: {listing(terms)}" for kind, terms in names.items() if terms}
    others = [one.message for one in notices if one.category not in (SeparationWarning, CollinearityWarning)]
    return model, findings | ({"with another warning": " ".join(others)} if others else {})


def _describe_failure(rows: Batch, error: Exception) -> Remarks:
    y = rows.roles["y"]
    if isinstance(y, Factor) and np.count_nonzero(y.counts()) == 1:
        return {"with one class": f"one class: every outcome is {y.levels[y.counts().argmax()]!r}"}
    return {"that could not be fitted": f"not fitted: {error}"}


def _changes_of_meaning(
    models: dict[int, Fitted], compiled: CompiledGroups | None, batch: Batch
) -> Iterator[tuple[str, int, str]]:
    """The kind of each finding, its group's place, and its note."""
    for place, note in other_events(models):  # the compiled loop runs only if the whole table has two classes
        yield "with other classes", place, note
    if models and compiled:  # its groups have every level, so one of them stands for all
        models = models | {place: compiled.model(place) for place in islice(compiled.fits, 1)}
    for place, note in other_references(models, batch):
        yield "with another reference", place, note


def _warn(findings: Iterable[Remarks], n_groups: int) -> None:
    if noted := [found for found in findings if found]:
        kinds = Counter(kind for found in noted for kind in found)
        found = listing(f"{number:,} {kind}" for kind, number in kinds.items())
        share = f"{len(noted):,} of the {counted(n_groups, 'group')}"
        warn(f"{share} have a note: {found}. See the column 'note' of the table")
