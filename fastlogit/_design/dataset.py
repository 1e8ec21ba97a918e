"""Encoded rows in any number of parts. Sums over rows add across parts, so solvers see one whole."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from .. import backends
from .._input.columns import Factor
from .._input.parts import Parts
from ..backends.protocol import Backend, Order, Sums
from ..backends.rows import Array, Design, Rows
from .encoding import spread_rows

# Past this margin a row's curvature is under 1e-43, which no distance from the other rows can make up for.
_SATURATED = 100.0


class Part:
    """Rows, what the statistics need beside them, and the backend that sums over them."""

    def __init__(
        self, rows: Rows, backend: str, threads: int | None, trials: Array | None = None, cluster: Factor | None = None
    ) -> None:
        self.rows, self.trials, self.cluster = rows, trials, cluster
        self._name, self._threads = backend, threads
        self._bound: Backend | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_bound": None}  # a binding holds addresses in this process or its GPU

    def __sizeof__(self) -> int:
        return 8 * (self.rows.design.stored + self.rows.design.n_rows)  # see `Batch.__sizeof__`

    @property
    def backend(self) -> Backend:
        if self._bound is None:
            self._bound = backends.load(self._name)(self.rows, self._threads)
        return self._bound

    def with_rows(self, rows: Rows) -> Part:
        """Other rows on the same kind of backend."""
        return Part(rows, self._name, self._threads)

    def reweighted(self, weight: Array | None, offset: Array | None) -> Part:
        """The same design, still bound, with other weights and offsets."""
        rows = replace(self.rows, weight=weight, offset=offset)
        part = Part(rows, self._name, self._threads, self.trials, self.cluster)
        part._bound = self.backend.rebind(rows)
        return part

    def margins(self, theta: Array, centre: Array) -> Array:
        """Offsets included."""
        margins = self.backend.margins(theta, centre)
        return margins if self.rows.offset is None else margins + self.rows.offset

    def explicit_runs(self, centre: Array, cells: int = 1 << 20) -> Iterator[tuple[slice, Any]]:
        """Runs of rows with their float64 matrices, few enough rows that a dense copy would stay small."""
        design = self.rows.design
        step = max(16, cells // design.width)
        for start in range(0, design.n_rows, step):
            run = slice(start, start + step)
            yield run, design.take(run).explicit(centre)


class Totals(NamedTuple):
    n_rows: int  # those with some weight
    stored: int
    weight: float
    events: float  # weighted, as is the next
    non_events: float
    event_rows: int  # rows with any event
    non_event_rows: int


@dataclass(frozen=True)
class Dataset:
    parts: Parts
    totals: Totals
    n_dense: int
    width: int
    has_offset: bool

    @classmethod
    def of(cls, parts: Parts) -> Dataset:
        found = list(parts.map(_tally))
        totals = [totals for totals, _ in found]
        if not all(one.n_rows for one in totals):
            parts = parts.keep([position for position, one in enumerate(totals) if one.n_rows])
        return cls(parts, Totals(*map(sum, zip(*totals, strict=True))), *found[0][1])

    def derive(self, function: Callable[..., Part], *arguments: Any) -> Dataset:
        return Dataset.of(self.parts.derive(function, *arguments))

    def add_up(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return reduce(add, self.parts.map(function, *arguments))

    def evaluate(self, theta: Array, centre: Array, order: Order = "gradient") -> Sums:
        return reduce(Sums.plus, self.parts.map(_evaluate, theta, centre, order))

    def gram(self, centre: Array, order: Order = "hessian") -> Array:
        """The weighted sums of products of the columns, or their outline."""
        gram: Array = self.add_up(_gram, centre, order)
        return gram

    def reach(self, step: Array, centre: Array, start: Array | None = None) -> float:
        """The most that a step moves any row's margin. Rows that are saturated at ``start`` do not count."""
        return max(self.parts.map(_reach, step, centre, start))

    def probe(self) -> Array:
        """The dense cells of a few rows from all over the data."""
        return np.concatenate(list(self.parts.map(_probe, self.totals.n_rows)), dtype=np.float64)

    def centre(self) -> Array:
        """A typical value of each dense column. Being a value that occurs, it makes a constant column exactly zero."""
        cells = self.probe()
        return np.sort(cells, axis=0)[len(cells) // 2]

    def select(self, positions: Array) -> Dataset:
        """A copy with the columns at these ascending positions, and the intercept's."""
        return self.derive(_select, positions)


def _tally(part: Part) -> tuple[Totals, tuple[int, int, bool]]:
    design, outcome, weight = part.rows.design, part.rows.outcome, part.rows.weight
    layout = (design.n_dense, design.width, part.rows.offset is not None)
    if weight is None:
        events = int(np.count_nonzero(outcome))
        rest = design.n_rows - events
        return Totals(design.n_rows, design.stored, float(design.n_rows), events, rest, events, rest), layout
    weighty = weight > 0
    shares = (outcome, ~outcome if outcome.dtype == bool else 1 - outcome)
    sums = [float(np.einsum("i,i", weight, share)) for share in shares]
    rows = [int(np.count_nonzero(np.logical_and(weighty, share))) for share in shares]
    return Totals(int(np.count_nonzero(weighty)), design.stored, sum(sums), sums[0], sums[1], rows[0], rows[1]), layout


def _evaluate(part: Part, theta: Array, centre: Array, order: Order) -> Sums:
    return part.backend.evaluate(theta, centre, order)


def _gram(part: Part, centre: Array, order: Order) -> Array:
    level = part if part.rows.offset is None else part.reweighted(part.rows.weight, None)
    return products(level, centre, order)


def products(part: Part, centre: Array, order: Order = "hessian") -> Array:
    """Weighted sums of products, from the backend's Hessian: at a margin of zero every curvature is 1/4."""
    hessian = part.backend.evaluate(np.zeros(part.rows.design.width), centre, order).hessian
    assert hessian is not None
    return 4 * hessian


def _reach(part: Part, step: Array, centre: Array, start: Array | None) -> float:
    moves = part.backend.margins(step, centre)
    if start is not None:
        moves = moves * (np.abs(part.margins(start, centre)) < _SATURATED)
    if part.rows.weight is not None:
        moves = moves * (part.rows.weight > 0)
    return float(max(moves.max(), -moves.min()))


def _probe(part: Part, all_rows: int) -> Array:
    design, weight = part.rows.design, part.rows.weight
    candidates = None if weight is None or weight.all() else np.flatnonzero(weight)
    n_rows = design.n_rows if candidates is None else candidates.size
    rows = spread_rows(n_rows, -(-63 * n_rows // all_rows))
    return np.asarray(Design(design.dense).take(rows if candidates is None else candidates[rows]).dense)


def _select(part: Part, positions: Array) -> Part:
    return part.with_rows(replace(part.rows, design=part.rows.design.select(positions)))
