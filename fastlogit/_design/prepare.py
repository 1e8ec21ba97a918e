"""`prepare`: the caller's data, checked, encoded and assigned to a backend."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from .. import backends
from .._errors import listing
from .._input.batch import Batch, Request, fault_error, read_for_fitting, tally
from .._input.columns import Factor, match
from .._input.parts import Parts
from .._input.sources import batches, split_roles, watch
from .._options import Options
from ..backends.blas import serial_blas
from ..backends.rows import Design, Rows
from ..backends.threads import limited_to
from .dataset import Dataset, Part
from .encoding import Encoding, describe_unseen
from .schema import Survey

# BLAS keeps to one thread by itself on so little, and finding its libraries takes far longer than such a fit.
_TINY_WIDTH, _TINY_ROWS = 16, 2_000


class NotFinite(ArithmeticError):
    """A pass gave NaN or infinity where it should not. `Prepared.working` finds out why."""


@dataclass(frozen=True)
class Prepared:
    data: Dataset
    encoding: Encoding
    classes: tuple[Any, Any]
    backend: str
    threads: int | None
    dropped: int
    roles: dict[str, str | None]  # each role that was given, and its column's name if it had one
    require_unchanged: Callable[[], None]
    #: Whether the weights are read as survey weights, whose scale means nothing, and not as frequencies.
    has_survey_weights: bool = False
    #: What a weight of 1 in `data` is in the caller's units. Survey weights are scaled to a mean of 1.
    weight_unit: float = 1.0

    @contextmanager
    def working(self) -> Iterator[None]:
        """The conditions for passes over the rows. Solvers check their own sums, so NumPy need not warn."""
        is_tiny = self.data.width <= _TINY_WIDTH and self.data.totals.n_rows <= _TINY_ROWS
        with np.errstate(all="ignore"), limited_to(self.threads), nullcontext() if is_tiny else serial_blas():
            try:
                yield
            except NotFinite:
                raise self._explain() from None
        self.require_unchanged()

    def _explain(self) -> ValueError:
        names = self.encoding.names_by_position()
        found = sorted(self.data.add_up(_bad_cells).items())
        if found:
            return fault_error(Counter({(names[1 + column], kind): count for (column, kind), count in found}))
        squares = self.data.gram(np.zeros(self.data.n_dense), "outline")[1]
        huge = [names[position] for position in np.flatnonzero(~np.isfinite(squares))]
        return ValueError(f"the values of {listing(huge) or 'X or offset'} are too large for float64; rescale them")


def prepare(X: Any, roles: Mapping[str, Any], options: Options) -> Prepared:
    """Data for a new fit. ``roles`` holds ``y`` and any of fit's other per-row arguments."""
    backend = backends.requested(options.backend)
    require_unchanged = watch(X)
    given, named = split_roles(roles)
    raw, survey = _survey(X, given, Request(named, drop_missing=options.missing == "drop", progress=options.progress))
    classes = survey.classes(options.positive)
    encoding = survey.encoding(bool(options.alpha), options.fit_intercept)
    if options.fit_intercept and "Intercept" in (survey.columns or ()):
        raise ValueError("X has a column named 'Intercept'; drop or rename it, or pass fit_intercept=False")
    is_survey = survey.has_fractional_weights and options.covariance != "classical"
    unit = _mean_weight(raw) if is_survey else 1.0
    data, backend = _encode_all(raw, survey, encoding, classes, backend, options.threads, unit)
    if not data.totals.events or not data.totals.non_events:
        raise ValueError(f"y must have two classes, but {'every' if data.totals.events else 'no'} trial is an event")
    return Prepared(
        data,
        encoding,
        classes,
        backend,
        options.threads,
        survey.dropped,
        survey.roles,
        require_unchanged,
        is_survey,
        unit,
    )


def prepare_like(
    X: Any,
    roles: Mapping[str, Any],
    request: Request,
    encoding: Encoding,
    classes: tuple[Any, Any],
    has_survey_weights: bool,
) -> Prepared:
    """Data in the terms of an existing model."""
    given, named = split_roles(roles)
    raw, survey = _survey(X, given, replace(request, named=named))
    is_survey = has_survey_weights and "sample_weight" in survey.roles
    unit = _mean_weight(raw) if is_survey else 1.0
    data, backend = _encode_all(raw, survey, encoding, classes, backends.requested(None), None, unit)
    return Prepared(data, encoding, classes, backend, None, survey.dropped, survey.roles, watch(X), is_survey, unit)


def _survey(X: Any, given: Mapping[str, Any], request: Request) -> tuple[Parts, Survey]:
    raw = batches(X, given, request, read_for_fitting)
    survey = reduce(Survey.add, raw.map(Survey.of))
    survey.require_rows()
    if survey.faulty:
        raise fault_error(reduce(add, raw.map(Batch.faults)))
    return raw, survey


def _mean_weight(raw: Parts) -> float:
    """Over the rows that have any."""
    total, n_rows = map(sum, zip(*raw.map(_weight_and_rows), strict=True))
    return float(total / n_rows) if n_rows else 1.0


def _weight_and_rows(batch: Batch) -> tuple[float, int]:
    weight = batch.numbers("sample_weight")
    assert weight is not None
    with np.errstate(over="ignore"):  # `_encode_all` names the cause
        return float(weight.sum()), int(np.count_nonzero(weight))


def _encode_all(
    raw: Parts,
    survey: Survey,
    encoding: Encoding,
    classes: tuple[Any, Any],
    backend: str,
    threads: int | None,
    weight_unit: float,
) -> tuple[Dataset, str]:
    if backend == "auto":
        backend = "cuda" if survey.on_device else backends.for_host(survey.n_rows, survey.stored)
        if survey.columns is None and raw.is_local:
            backend = next(raw.map(_suited_backend))
    if raw.is_local:
        backends.load(backend)
    else:  # a worker runs one task on each of its cores
        threads = threads or 1
    data = Dataset.of(raw.derive(_encode, encoding, classes, backend, threads, weight_unit))
    if not math.isfinite(data.totals.weight * weight_unit):
        raise ValueError("sample_weight adds up to more than float64 can hold")
    return data, backend


def _suited_backend(batch: Batch) -> str:
    assert isinstance(batch.predictors, Design)
    return backends.for_design(batch.predictors)


def _encode(
    batch: Batch, encoding: Encoding, classes: tuple[Any, Any], backend: str, threads: int | None, weight_unit: float
) -> Part:
    design, unseen, _ = encoding.encode(batch.predictors, batch.n_rows)
    if unseen:
        raise ValueError(describe_unseen(unseen))
    if design.on_device and backend != "cuda":
        design = Design(np.asarray(design.dense))
    outcome, weight = outcome_and_weight(batch, classes)
    cluster = batch.roles.get("cluster", batch.roles.get("groups"))
    rows = Rows(design, outcome, weight if weight_unit == 1 else weight / weight_unit, batch.numbers("offset"))
    return Part(rows, backend, threads, batch.numbers("trials"), cluster if isinstance(cluster, Factor) else None)


def outcome_and_weight(batch: Batch, classes: tuple[Any, Any]) -> tuple[Any, Any]:
    """Each row's share of events, and its weight with its trials multiplied in."""
    y, weight, trials = batch.roles["y"], batch.numbers("sample_weight"), batch.numbers("trials")
    if not isinstance(y, Factor):
        assert trials is not None
        return y / trials, trials if weight is None else weight * trials
    places = match(y.levels, classes)
    if strangers := [
        level for level, place in zip(y.levels, places, strict=True) if place < 0 and y.is_level(level).any()
    ]:
        raise ValueError(
            f"{batch.describe('y')} has {listing(map(repr, strangers))}, but the model's classes are {classes!r}"
        )
    events = [code for code, place in enumerate(places) if place == 1]
    return y.codes == events[0] if len(events) == 1 else np.isin(y.codes, events), weight


def _bad_cells(part: Part) -> Counter[tuple[int, str]]:
    return tally(part.rows.design)
