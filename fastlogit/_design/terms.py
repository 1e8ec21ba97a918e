"""The terms of a model, and the only maps between the three orders that coefficients come in.

- The caller's order: the intercept, then the table's columns from left to right. A `Model` reports in it.
- The design's order, ``theta``: the intercept, the dense block, then the others. Backends sum in it.
- The free order, ``x``: the design's, without the coefficients that are held at zero. Solvers move in it.

`Grid` extends these maps to a model with a linear predictor for each class.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from .._errors import listing
from ..backends.arrays import Array
from .dataset import WEIGHT_ROUNDING
from .free import Free


class Term(NamedTuple):
    """A whole term: a numeric column with one coefficient, or a factor with one for each level but its reference."""

    name: str
    levels: tuple[Any, ...] | None = None  # None for a numeric column
    has_reference: bool = False  # which is the first level

    @property
    def size(self) -> int:
        return 1 if self.levels is None else len(self.levels) - self.has_reference

    @property
    def names(self) -> list[str]:
        if self.levels is None:
            return [self.name]
        return [f"{self.name}[{level}]" for level in self.levels[self.has_reference :]]


@dataclass(frozen=True)
class Terms:
    """Vectors and matrices here have the intercept first, whether or not the model has one."""

    table: tuple[Term, ...] | None  # None for an array, whose terms are its columns
    size: int  # the coefficients beside the intercept
    densified: tuple[int, ...] = ()  # the columns of a sparse matrix that move to the dense block

    @classmethod
    def of_table(cls, table: tuple[Term, ...]) -> Terms:
        names = Counter(name for term in table for name in term.names)
        if repeated := [name for name, count in names.items() if count > 1]:
            raise ValueError(f"two columns or levels give the same term, {listing(map(repr, repeated))}; rename one")
        return cls(table, len(names))

    @classmethod
    def with_references(cls, table: Sequence[Term], names: Container[str], fit_intercept: bool) -> Terms:
        """With a reference level for each factor among ``names``. With no intercept the first has none, as in R."""
        factors = [term.name for term in table if term.levels and term.name in names]
        chosen = set(factors if fit_intercept else factors[1:])
        return cls.of_table(tuple(term._replace(has_reference=True) if term.name in chosen else term for term in table))

    def selected(self, columns: Array, factors: Container[str]) -> Terms:
        """Those of a design with only these ascending columns. Levels of all but these factors stand alone."""
        is_kept = np.isin(self.columns, columns)
        table: list[Term] = []
        for term, places in self.whole():
            table += [term] if term.name in factors else map(Term, compress(term.names, is_kept[places]))
        return _Selection(tuple(table), columns.size - 1, order=np.searchsorted(columns, self.columns[is_kept]))

    @cached_property
    def predictors(self) -> list[str] | None:
        """The names of a table's columns."""
        return None if self.table is None else [term.name for term in self.table]

    @cached_property
    def categorical(self) -> list[str]:
        """The names of the factors."""
        return [term.name for term in self.table or () if term.levels]

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Of the coefficients, in the caller's order and without the intercept."""
        if self.table is None:
            return tuple(f"x{column}" for column in range(self.size))
        return tuple(name for term in self.table for name in term.names)

    def whole(self) -> Iterator[tuple[Term, slice]]:
        """Each term, and its coefficients' places in the caller's order."""
        start = 1
        for term in map(Term, self.names) if self.table is None else self.table:
            yield term, slice(start, start := start + term.size)

    def factors(self) -> list[tuple[Term, Array]]:
        """Each factor, and its columns in the design."""
        return [(term, self.columns[places]) for term, places in self.whole() if term.levels] if self.table else []

    @cached_property
    def columns(self) -> Array:
        """The design's column for each place in the caller's order."""
        if not self.categorical and not self.densified:
            return np.arange(1 + self.size)
        comes_last = np.ones(1 + self.size, bool)
        comes_last[[0, *(1 + column for column in self.densified)]] = False
        for term, places in self.whole() if self.table else ():
            comes_last[places] = term.levels is not None
        return np.argsort(np.argsort(comes_last, kind="stable"))

    def to_caller(self, values: Array) -> Array:
        """A vector, or a square matrix, from the design's order."""
        ordered = values.take(self.columns, 0)
        return ordered if values.ndim == 1 else ordered.take(self.columns, 1)

    def to_design(self, values: Array) -> Array:
        """A vector from the caller's order. A row for each class becomes a column for each."""
        ordered = np.empty(values.T.shape, values.dtype)
        ordered[self.columns] = values.T
        return ordered

    def design_names(self) -> Array:
        """Of each column of the design."""
        return self.to_design(np.array(["Intercept", *self.names], object))

    def named(self, mask: Array) -> tuple[str, ...]:
        """The names of the design's columns where a vector is not zero, in the caller's order."""
        return tuple(self.to_caller(self.design_names())[self.to_caller(mask) != 0]) if np.count_nonzero(mask) else ()

    def free(self, fit_intercept: bool) -> Free:
        """All the coefficients of one linear predictor."""
        first = int(not fit_intercept)
        return Free(np.arange(first, 1 + self.size), 1 + self.size, self.to_design(np.arange(1 + self.size))[first:])

    def contrasts(self, sums: Array, keep_full_sets: bool = False) -> Array:
        """A mask of the design's columns, given their sums over some rows, without two kinds of level.

        Those are the levels that have no rows, and the first of those that between them have all: such levels
        sum to one by design and not by collinearity. ``keep_full_sets`` spares factors that have no reference.
        """
        is_used = np.ones(sums.size, bool)
        for term, columns in self.factors():
            is_used[columns] = sums[columns] > 0
            has_all_rows = np.isclose(sums[columns].sum(), sums[0], WEIGHT_ROUNDING, 0)
            if has_all_rows and (term.has_reference or not keep_full_sets):
                is_used[columns[is_used[columns].argmax()]] = False
        return is_used


@dataclass(frozen=True)
class _Selection(Terms):
    """Some of a model's terms, whose columns keep the order that they had in its design."""

    order: Array = field(kw_only=True)

    @cached_property
    def columns(self) -> Array:
        return self.order
