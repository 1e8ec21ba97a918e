"""The groups that the compiled loop can fit: those that have all the terms of the whole table, and are regular."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .._design.terms import Terms
from .._estimate.compiled import SmallFits, columns_of
from .._estimate.estimation import FULL_PRECISION
from .._inference.assembly import record_of
from .._inference.regular import Regular, needs_no_assembly
from .._input.batch import Batch, Request
from .._input.columns import Factor
from .._input.usable import usable
from .._model.fitted import Fitted
from .._model.record import Record
from .._optimize.plan import compiled_rows
from .._options import Options
from .._prepare import Prepared, prepare
from .._progress import Progress
from ..backends.arrays import Array
from ..backends.rows import Design
from .grouping import Grouping
from .running import FAILURES, in_batches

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
    has_curves = options.formula is not None and any(
        one.function not in (None, "C") for one in options.formula.operands
    )
    is_remote = isinstance(batch.predictors, Design) and batch.predictors.on_device
    return (
        needs_no_assembly(options)
        and not (has_curves or is_remote)
        and batch.roles.keys() <= {"y", "sample_weight", "trials"}
    )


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
    n_rows, weight, events, log_constant = (
        np.add.reduceat(one, starts, dtype=float) for one in (weights > 0, weights, weights * rows.outcome, constants)
    )
    counts = np.array([n_rows, weight, events, log_constant, dropped[groups]])
    loop, thetas = (
        SmallFits(columns_of(part), rows.outcome, firsts=starts),
        np.zeros((groups.size, prepared.data.width)),
    )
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
        found[runs.start] = loop.solve(
            starts[runs], FULL_PRECISION, with_errors, weight, runs=runs, null_weights=totals[runs]
        )
        return int(found[runs.start].are_regular.sum())

    in_batches(solve, list(map(slice, firsts, [*firsts[1:], work.size])), options.threads, progress)
    return type(found[0])(*map(np.concatenate, zip(*(found[first] for first in firsts), strict=True)))
