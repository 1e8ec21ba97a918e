"""From new rows to their log-odds."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .. import backends
from .._design.encoding import Encoding, describe_unseen
from .._errors import warn
from .._input.batch import Batch, Faults, Request, fault_error, read_batch
from .._input.sources import map_once, split_roles
from .._options import require_choice
from ..backends import threads
from ..backends.rows import Array, Columns, Design, Rows
from .record import Limit, Record

_RUN = 1 << 16  # cells worked on at once, so that temporary arrays stay in cache


class Scores(NamedTuple):
    margins: Array
    unseen: Counter[tuple[str, Any]]
    faults: Faults


@dataclass(frozen=True)
class Scorer:
    encoding: Encoding
    request: Request
    theta: Array  # in the design's order, as is the next
    direction: Array | None
    tolerance: float
    is_penalised: bool

    @classmethod
    def of(cls, coefficients: Array, limit: Limit | None, encoding: Encoding, record: Record) -> Scorer:
        features = None if encoding.features is None else [feature.name for feature in encoding.features]
        offsets = {role: name for role, name in record.roles if role == "offset"}
        request = Request(
            optional={role: name for role, name in offsets.items() if name},
            features=features,
            categorical=[feature.name for feature in encoding.features or () if feature.levels],
            required=tuple(offsets),
        )
        order = np.argsort(encoding.positions)
        if limit is None:
            return cls(encoding, request, coefficients[order], None, 0.0, bool(record.alpha))
        return cls(encoding, request, limit.finite[order], limit.direction[order], limit.tolerance, False)

    def along_direction(self) -> _WithoutOffset:
        assert self.direction is not None
        return _WithoutOffset(self.encoding, self.request, self.direction, None, 0.0, False)

    def request_with(self, offset: Any) -> Request:
        return replace(self.request, named={"offset": offset}) if isinstance(offset, str) else self.request

    def margins(self, X: Any, offset: Any = None, unseen: str | None = None, missing: str = "raise") -> Array:
        require_choice("unseen", unseen, (None, "raise", "nan"))
        require_choice("missing", missing, ("raise", "nan"))
        given = split_roles({"offset": offset})[0]
        scores = list(map_once(X, given, self.request_with(offset), read_batch, self.score, unseen))
        self.report(scores, unseen, missing)
        return scores[0].margins if len(scores) == 1 else np.concatenate([one.margins for one in scores])

    def score(self, batch: Batch, unseen: str | None) -> Scores:
        design, strangers, strange_rows = self.encoding.encode(batch.predictors, batch.n_rows)
        with np.errstate(all="ignore"):
            margins = self._with_offset(linear(design, self.theta), batch)
            is_sound = np.isfinite(margins.sum()) and not batch.has_missing_levels()
            if self.direction is not None:
                lean = linear(design, self.direction)
                margins = np.where(np.abs(lean) > self.tolerance, np.copysign(np.inf, lean), margins)
        if not is_sound:
            margins[batch.missing_rows()] = np.nan
        if strange_rows is not None and unseen == "nan":
            margins[strange_rows] = np.nan
        return Scores(margins, strangers, Counter() if is_sound else batch.faults())

    def _with_offset(self, margins: Array, batch: Batch) -> Array:
        offset = batch.numbers("offset")
        return margins if offset is None else margins + offset

    def report(
        self,
        scores: list[Scores],
        unseen: str | None,
        missing: str,
        remedy: str = "pass {}='nan' to score the other rows",
    ) -> None:
        """Raise or warn, once, for all the batches."""
        if not any(one.faults or one.unseen for one in scores):
            return
        faults: Faults = sum((one.faults for one in scores), Counter())
        if missing == "nan":
            faults = Counter({fault: count for fault, count in faults.items() if fault[1] != "missing"})
        if faults:
            raise fault_error(faults, remedy.format("missing"))
        strangers = sum((one.unseen for one in scores), Counter[tuple[str, Any]]())
        if strangers and unseen != "nan":
            if unseen == "raise" or not self.is_penalised:
                raise ValueError(f"{describe_unseen(strangers)}; {remedy.format('unseen')}")
            warn(f"{describe_unseen(strangers)}; each contributes zero")


class _WithoutOffset(Scorer):
    def _with_offset(self, margins: Array, batch: Batch) -> Array:
        return margins


def linear(design: Design, theta: Array) -> Array:
    """``design @ theta`` in float64. One product is not worth loading a compiler for."""
    if design.on_device and design.n_rows:
        backend = backends.load("cuda")(Rows(design, np.zeros(design.n_rows, bool)))
        return backend.margins(theta, np.zeros(design.n_dense))
    dense, slopes = design.dense, theta[1 : 1 + design.n_dense]
    if isinstance(dense, np.ndarray) and (dense.size <= _RUN or (dense.dtype == np.float64 and dense.flags.forc)):
        margins = dense @ slopes
    else:
        margins = np.empty(design.n_rows)
        _in_runs(_multiply, design.n_rows, max(1, 4 * _RUN // design.width), dense, slopes, margins)
    if design.sparse is not None:
        margins += design.sparse @ theta[1 + design.n_dense :]
    margins += theta[0]
    return np.asarray(margins)


def _multiply(run: slice, dense: Any, slopes: Array, margins: Array) -> None:
    if isinstance(dense, Columns):
        np.dot(slopes, np.array([column[run] for column in dense.columns], np.float64), out=margins[run])
    else:
        np.dot(dense[run].astype(np.float64), slopes, out=margins[run])


def probabilities(margins: Array) -> Array:
    """Of the non-event and the event, each to full relative precision."""
    both = np.empty((margins.size, 2))
    _in_runs(_fill_probabilities, margins.size, _RUN, margins, both)
    return both


def _fill_probabilities(run: slice, margins: Array, both: Array) -> None:
    odds = np.exp(margins[run])
    np.divide(1.0, 1.0 + odds, out=both[run, 0])
    np.divide(1.0, 1.0 + 1.0 / odds, out=both[run, 1])


def _in_runs(work: Any, n_rows: int, step: int, *arguments: Any) -> None:
    def quietly(start: int) -> None:
        with np.errstate(all="ignore"):  # the setting is each thread's own
            work(slice(start, start + step), *arguments)

    threads.each(quietly, range(0, max(n_rows, 1), step), None)
