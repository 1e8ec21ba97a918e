"""Encoded rows in any number of parts. Sums over rows add across parts, so solvers see one whole."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._input.parts import Parts, Result
from ..backends.arrays import Array
from ..backends.caching import cached_property
from ..backends.protocol import DIAGONAL, GRADIENT, HESSIAN, Order, Sums
from ..backends.vectors import extremes
from .free import Free
from .part import Costs, Part

if TYPE_CHECKING:
    from .._families.family import Family

#: The share of a sum of weights by which two ways of adding it up may differ.
WEIGHT_ROUNDING = 1e-9
#: A column whose variance is under this share of its mean square is constant but for rounding.
LEAST_VARIANCE = 1e-13
_PROBED = 63  # rows: enough for a median, and odd so that it is a value that occurs
_GOLDEN_STEPS = np.arange(_PROBED) * (math.sqrt(5) - 1) / 2 % 1.0


class Totals(NamedTuple):
    n_rows: int  # those with some weight
    stored: int
    weight: float
    class_weights: Array
    class_rows: Array  # the rows with any weight in each class
    costs: Costs

    def plus(self, other: Totals) -> Totals:
        return Totals._make([*map(add, self[:-1], other[:-1]), self.costs.plus(other.costs)])

    @property
    def has_every_class(self) -> bool:
        return all(self.class_weights.tolist())

    @property
    def row_weight(self) -> float:
        """The mean, but at most 1. Weights far below that make every standard error huge, so goals scale with it."""
        return min(1.0, self.weight / self.n_rows)


@dataclass(frozen=True)
class Dataset:
    parts: Parts
    totals: Totals
    family: Family
    backend: str
    has_offset: bool
    centrable: slice  # the columns that can be centred
    centre: Array  # what is subtracted from each column, so that a timestamp loses no digits
    #: Nothing scans X in advance. Once a sum is not finite, this looks for the cause and names it.
    explain: Callable[[], ValueError]

    @classmethod
    def of(cls, parts: Parts, explain: Callable[[], ValueError]) -> Dataset:
        """With the columns as they are."""
        totals, ((family, backend, has_offset, centrable, width), *_) = zip(*parts.map(_tally), strict=True)
        if not all(one.n_rows for one in totals):
            parts = parts.keep([position for position, one in enumerate(totals) if one.n_rows])
        return cls(parts, reduce(Totals.plus, totals), family, backend, has_offset, centrable, np.zeros(width), explain)

    @property
    def width(self) -> int:
        return self.centre.size

    @property
    def depth(self) -> int:
        """The linear predictors of a row, and so the coefficients of a column."""
        return self.family.depth

    @property
    def size(self) -> int:
        """The length of ``theta``."""
        return self.centre.size * self.family.depth

    def map(self, function: Callable[..., Result], *arguments: Any) -> Iterator[Result]:
        """``function(part, *arguments)`` for each part."""
        return self.parts.map(_centred_call, self.centre, function, *arguments)

    def add_up(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return reduce(add, self.map(function, *arguments))

    def derive(self, function: Callable[..., Part], *arguments: Any) -> Dataset:
        """Other rows or weights, with the same columns and centre."""
        return replace(Dataset.of(self.held(function, *arguments), self.explain), centre=self.centre)

    def held(self, function: Callable[..., Any], *arguments: Any) -> Parts:
        """As `map`, but each result stays where its part is."""
        return self.parts.derive(_centred_call, self.centre, function, *arguments)

    def select(self, columns: Array) -> Dataset:
        """A copy with the intercept's column and these, of which any dense ones come first."""
        return replace(self.derive(_select, columns), centre=self.centre[np.r_[0, columns[columns > 0]]])

    def evaluate(self, theta: Array, order: Order = GRADIENT, free: Free | None = None) -> Sums:
        """A whole Hessian is that of the ``free`` coefficients, if they are given."""
        return reduce(Sums.plus, self.of_loss("evaluate", theta, order, free if order == HESSIAN else None))

    def sum_of(self, method: str, *arguments: Any) -> Array:
        """A method of `Loss`, added up over the parts."""
        return np.asarray(self.add_up(_of_loss, method, *arguments))

    def of_loss(self, method: str, *arguments: Any) -> Iterator[Any]:
        """A method of each part's `Loss`."""
        return self.map(_of_loss, method, *arguments)

    def comparison_gram(self, free: Free) -> Array:
        """Its null space holds the directions that change no probability."""
        return np.asarray(self.add_up(_comparison_gram, free))

    def gram(self, order: Order = HESSIAN) -> Array:
        """The weighted sums of products of the centred columns."""
        gram: Array = self.add_up(weighted_gram, order)
        if not np.isfinite(gram).all():
            raise self.explain()
        return gram

    @cached_property
    def sums_and_squares(self) -> Array:
        """Of each centred column, weighted."""
        return self.gram(DIAGONAL)

    def require_finite(self) -> None:
        """Raise the error that explains a NaN or an infinity in the rows. It takes a pass, which is then kept."""
        _ = self.sums_and_squares

    def probe(self) -> Array:
        """A few rows from all over the data, uncentred, with only the `centrable` columns."""
        return np.concatenate(list(self.parts.map(_probe, self.totals.n_rows)), dtype=np.float64)

    def centred(self) -> Dataset:
        """At a median of each column. Being a value that occurs, it makes a constant column exactly zero."""
        cells, centre = self.probe(), np.zeros(self.width)
        centre[self.centrable] = np.sort(np.ascontiguousarray(cells.T))[:, len(cells) // 2]
        return self._at(centre)

    def uncentred(self) -> Dataset:
        return self._at(np.zeros(self.width))

    def _at(self, centre: Array) -> Dataset:
        return replace(self, centre=centre)

    def to_raw(self, theta: Array) -> Array:
        """The coefficients that give the same fit with the columns as they are. ``theta`` may be a matrix."""
        return self._shifted(theta, -1.0)

    def from_raw(self, raw: Array) -> Array:
        return self._shifted(raw, 1.0)

    def _shifted(self, theta: Array, sign: float) -> Array:
        shifted = theta.copy()
        by_column = shifted.reshape(self.width, theta.size // self.width)
        by_column[0] += sign * (self.centre[self.centrable] @ by_column[self.centrable])
        return shifted


def _of_loss(part: Part, method: str, *arguments: Any) -> Any:
    return getattr(part.loss, method)(*arguments)


def _comparison_gram(part: Part, free: Free) -> Array:
    return part.comparisons.gram(free)


def weighted_gram(part: Part, order: Order) -> Array:
    return part.gram(part.rows.weight, order)


def spread_rows(n_rows: int, count: int = _PROBED) -> Array:
    """A few rows from all over, at golden-ratio steps so that no period in the data can line up with them."""
    return np.arange(n_rows) if n_rows <= count else (_GOLDEN_STEPS[:count] * n_rows).astype(np.intp)


def _centred_call(part: Part, centre: Array, function: Callable[..., Result], *arguments: Any) -> Result:
    return function(part.centred(centre), *arguments)


def _tally(part: Part) -> tuple[Totals, tuple[Family, str, bool, slice, int]]:
    design, (weights, class_rows) = part.rows.design, part.class_totals()
    has_shares = part.rows.outcome.dtype.kind == "f"  # so that a row may be in both classes
    n_rows = int(np.count_nonzero(part.rows.weights() > 0) if has_shares else class_rows.sum())
    totals = Totals(n_rows, design.stored, sum(weights.tolist()), weights, class_rows, part.costs)
    return totals, (part.family, part.backend_name, part.rows.offset is not None, design.centrable, design.width)


def _probe(part: Part, all_rows: int) -> Array:
    design, weight = part.rows.design, part.rows.weight
    candidates = None if weight is None or extremes(weight).all() else np.flatnonzero(weight)
    n_rows = design.n_rows if candidates is None else candidates.size
    rows = spread_rows(n_rows, -(-_PROBED * n_rows // all_rows))
    return design.centrable_cells(rows if candidates is None else candidates[rows])


def _select(part: Part, columns: Array) -> Part:
    return part.with_columns(replace(part.rows, design=part.backend.select(columns)))
