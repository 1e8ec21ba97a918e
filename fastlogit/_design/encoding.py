"""How the caller's columns become the terms of a design, in training and in scoring alike."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .._errors import counted, listing
from .._input.arrays import side_by_side
from .._input.columns import Column, Factor, as_factor, as_numbers, match
from ..backends import threads
from ..backends.rows import Array, Design

_GOLDEN = np.arange(63) * 0.6180339887498949 % 1.0
_RUN = 1 << 15  # rows encoded at once
_REFERENCE, _UNSEEN, _MISSING = -1, -2, -3


class Feature(NamedTuple):
    """A column of the table."""

    name: str
    levels: tuple[Any, ...] | None = None  # None for a numeric column
    has_reference: bool = False  # the first level has no term

    @property
    def terms(self) -> list[str]:
        if self.levels is None:
            return [self.name]
        return [f"{self.name}[{level}]" for level in self.levels[self.has_reference :]]


class Encoded(NamedTuple):
    design: Design
    unseen: Counter[tuple[str, Any]]  # rows at each (column, level) that training never saw
    unseen_rows: Array | None


@dataclass(frozen=True)
class Encoding:
    """Terms come in the caller's order. A design puts its dense columns first; `positions` links the two."""

    features: tuple[Feature, ...] | None  # None for an array
    n_terms: int
    densified: tuple[int, ...] = ()  # the columns of a sparse matrix that move to the dense block

    @classmethod
    def of_features(cls, features: tuple[Feature, ...]) -> Encoding:
        terms = Counter(term for feature in features for term in feature.terms)
        if repeated := [term for term, count in terms.items() if count > 1]:
            raise ValueError(f"two columns or levels give the same term, {listing(map(repr, repeated))}; rename one")
        return cls(features, len(terms))

    @cached_property
    def terms(self) -> tuple[str, ...]:
        if self.features is None:
            return tuple(f"x{column}" for column in range(self.n_terms))
        return tuple(term for feature in self.features for term in feature.terms)

    @cached_property
    def positions(self) -> Array:
        """Where the intercept, then each term, lies in the design."""
        if self.features is None and not self.densified:
            return np.arange(1 + self.n_terms)
        is_sparse = np.ones(1 + self.n_terms, bool)
        is_sparse[[0, *(1 + column for column in self.densified)]] = False
        for feature, terms in self.spans():
            is_sparse[terms] = feature.levels is not None
        return np.argsort(np.argsort(is_sparse, kind="stable"))

    def spans(self) -> Iterator[tuple[Feature, slice]]:
        """Each feature's stretch of `positions`."""
        start = 1
        for feature in self.features or ():
            stop = start + (1 if feature.levels is None else len(feature.levels) - feature.has_reference)
            yield feature, slice(start, stop)
            start = stop

    def names_by_position(self) -> list[str]:
        names = ("Intercept", *self.terms)
        return [names[term] for term in np.argsort(self.positions)]

    def encode(self, predictors: Design | dict[str, Column], n_rows: int) -> Encoded:
        if isinstance(predictors, Design):
            return Encoded(self._encode_matrix(predictors), Counter(), None)
        features = self.features
        if features is None:  # fitted to an array: by position, unless the table uses the model's own names
            features = tuple(map(Feature, self.terms if predictors.keys() >= {*self.terms} else predictors))
        numeric = [_numeric(predictors[one.name], one.name) for one in features if one.levels is None]
        dense = side_by_side(numeric, n_rows)
        factors = [(one, as_factor(predictors[one.name])) for one in features if one.levels is not None]
        if not factors:
            return Encoded(self._encode_matrix(Design(dense)), Counter(), None)
        return _with_indicators(dense, factors)

    def _encode_matrix(self, design: Design) -> Design:
        if categorical := [one.name for one in self.features or () if one.levels is not None]:
            raise ValueError(f"X must be a table, as in training, to supply the levels of {listing(categorical)}")
        if design.width - 1 != self.n_terms:
            raise ValueError(f"X has {counted(design.width - 1, 'column')}, but the model has {self.n_terms:,}")
        if not self.densified:
            return design
        moved = np.array(self.densified)
        others = np.setdiff1d(np.arange(self.n_terms), moved)
        if design.sparse is None:
            return Design(np.asarray(design.dense)[:, np.r_[moved, others]])
        return Design(design.sparse[:, moved].toarray(), design.sparse[:, others] if others.size else None)


def _numeric(column: Column, name: str) -> Array:
    return as_numbers(column, f"column {name!r}") if isinstance(column, Factor) else column


def _with_indicators(dense: Any, factors: list[tuple[Feature, Factor]]) -> Encoded:
    """A sparse block with at most one entry a row for each factor."""
    from scipy.sparse import csr_array

    n_rows, width = dense.shape[0], 0
    index_type = np.int32 if n_rows * len(factors) < 2**31 else np.int64
    columns: Array = np.empty((n_rows, len(factors)), index_type)
    unseen: Counter[tuple[str, Any]] = Counter()
    lookups = []
    for feature, factor in factors:
        lookup = _lookup(feature, factor.levels, width).astype(index_type)
        lookups.append(lookup)
        if (strangers := np.flatnonzero(lookup == _UNSEEN)).size:
            counts = factor.counts()
            unseen.update(
                {(feature.name, factor.levels[code]): int(counts[code]) for code in strangers if counts[code]}
            )
        width += len(feature.terms)

    def look_up(start: int) -> None:
        for place, (_, factor) in enumerate(factors):
            columns[start : start + _RUN, place] = lookups[place].take(factor.codes[start : start + _RUN])

    threads.each(look_up, range(0, max(n_rows, 1), _RUN), None)
    unseen_rows = (columns == _UNSEEN).any(1) if unseen else None
    if not width:
        return Encoded(Design(dense), unseen, unseen_rows)
    indices, starts = columns.ravel(), np.arange(0, columns.size + 1, len(factors), dtype=index_type)
    if indices.size and indices.min() < 0:
        has_term = indices >= 0
        indices, starts = indices[has_term], np.r_[index_type(0), np.cumsum(has_term, dtype=index_type)][starts]
    block = csr_array((np.ones(indices.size, np.uint8), indices, starts), shape=(n_rows, width))
    return Encoded(Design(dense, block), unseen, unseen_rows)


def _lookup(feature: Feature, levels: list[Any], first: int) -> Array:
    """The sparse column of each of a batch's levels, and last, for code -1, the mark of a missing value."""
    places = np.array(match(levels, feature.levels or ()), int)
    columns = np.where(places < feature.has_reference, _REFERENCE, first + places - feature.has_reference)
    return np.r_[np.where(places < 0, _UNSEEN, columns), _MISSING]


def describe_unseen(unseen: Counter[tuple[str, Any]]) -> str:
    found = (f"column {name!r} has {level!r} in {counted(count, 'row')}" for (name, level), count in unseen.items())
    return f"levels not seen in training: {listing(found)}"


def spread_rows(n_rows: int, count: int = 63) -> Array:
    """A few rows from all over, at golden-ratio steps so that no period in the data can line up with them."""
    if n_rows <= count:
        return np.arange(n_rows)
    return (_GOLDEN[:count] * n_rows).astype(np.intp)
