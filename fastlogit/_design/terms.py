"""The terms of a model, and the only maps between the three orders that coefficients come in.

- The caller's order: the intercept, then the table's columns, or a formula's terms. A `Model` reports in it.
- The design's order, ``theta``: the intercept, the dense block, then the others. Backends sum in it.
- The free order, ``x``: the design's, without the coefficients that are held at zero. Solvers move in it.

A family's `Layout` extends these maps to all its coefficients.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from .._errors import listing
from ..backends.arrays import Array
from ..backends.caching import cached_property
from .dataset import WEIGHT_ROUNDING
from .fills import Fill
from .free import Free
from .variables import BLOCKS, Term, Variable


@dataclass(frozen=True)
class Terms:
    """Vectors and matrices here have the intercept first, whether or not the model has one."""

    table: tuple[Term, ...] | None  # None for an array, whose terms are its columns
    size: int  # the coefficients beside the intercept
    densified: tuple[int, ...] = ()  # the columns of a sparse matrix that move to the dense block
    formula: str | None = None
    fills: tuple[Fill, ...] = ()  # for each predictor whose missing values are indicated
    #: The numeric predictors that held only 0 and 1 in training. None if that is not known, as a matrix is not scanned.
    zero_or_one: tuple[str, ...] | None = None
    #: Factors whose levels follow all the terms in a design, and have no place in the caller's order.
    absorbed: tuple[Variable, ...] = ()

    @classmethod
    def of_table(
        cls,
        table: Sequence[Term],
        formula: str | None = None,
        fills: tuple[Fill, ...] = (),
        zero_or_one: tuple[str, ...] | None = None,
        absorbed: tuple[Variable, ...] = (),
    ) -> Terms:
        names = Counter(name for term in table for name in term.names)
        repeated = [name for name, count in names.items() if count > 1]
        if formula is not None:
            variables = {one._replace(has_reference=False) for term in table for one in term.variables}
            repeated += [name for name, count in Counter(one.name for one in variables).items() if count > 1]
        if repeated:
            raise ValueError(f"two columns or levels give the same term, {listing(map(repr, repeated))}; rename one")
        return cls(tuple(table), len(names), (), formula, fills, zero_or_one, absorbed)

    def with_table(self, table: Sequence[Term]) -> Terms:
        return Terms.of_table(table, self.formula, self.fills, self.zero_or_one, self.absorbed)

    def selected(self, columns: Array, whole: Container[Term]) -> Terms:
        """Those of a design with only these ascending columns. Only ``whole`` terms that lose none stay together."""
        is_kept = np.isin(self.columns, columns)
        table: list[Term] = []
        for term, places in self.whole():
            is_whole = term in whole and is_kept[places].all()
            table += [term] if is_whole else map(Term.numeric, compress(term.names, is_kept[places]))
        return _Selection(tuple(table), columns.size - 1, order=np.searchsorted(columns, self.columns[is_kept]))

    @cached_property
    def variables(self) -> list[Variable]:
        """Each once, as it first appears."""
        first: dict[str, Variable] = {}
        for term in self.table or ():
            for variable in term.variables:
                first.setdefault(variable.name, variable)
        return list(first.values())

    @cached_property
    def predictors(self) -> list[str] | None:
        """The names of the columns that a table must have."""
        used = (name for variable in (*self.variables, *self.absorbed) for name in variable.columns)
        indicators = {fill.indicator for fill in self.fills}
        return None if self.table is None else [name for name in dict.fromkeys(used) if name not in indicators]

    @cached_property
    def categorical(self) -> list[str]:
        """Those that are used only as factors."""
        factors = [variable.columns[0] for variable in (*self.variables, *self.absorbed) if variable.levels]
        numeric = {name for one in self.variables if not one.levels for name in one.columns} if factors else ()
        return [name for name in factors if name not in numeric]

    @cached_property
    def by_block(self) -> tuple[list[Term], ...]:
        """The terms in each of `BLOCKS`."""
        blocks: dict[str, list[Term]] = {block: [] for block in BLOCKS}
        for term in self.table or ():
            blocks[term.block].append(term)
        return tuple(blocks.values())

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Of the coefficients, in the caller's order and without the intercept."""
        if self.table is None:
            return tuple(f"x{column}" for column in range(self.size))
        return tuple(name for term in self.table for name in term.names)

    def whole(self) -> Iterator[tuple[Term, slice]]:
        """Each term, and its coefficients' places in the caller's order."""
        start = 1
        for term in map(Term.numeric, self.names) if self.table is None else self.table:
            yield term, slice(start, start := start + term.size)

    def factors(self) -> list[tuple[Variable, Array]]:
        """Each factor that is a term by itself, and its columns in the design."""
        return [(term.factor, self.columns[at]) for term, at in self.whole() if term.factor] if self.table else []

    @cached_property
    def columns(self) -> Array:
        """The design's column for each place in the caller's order."""
        if not (self.densified or (self.table and any(self.by_block[1:]))):
            return np.arange(1 + self.size)
        blocks = np.ones(1 + self.size, int)
        blocks[[0, *(1 + column for column in self.densified)]] = 0
        for term, places in self.whole() if self.table else ():
            blocks[places] = BLOCKS.index(term.block)
        return np.argsort(np.argsort(blocks, kind="stable"))

    @cached_property
    def column_of(self) -> dict[str, int]:
        """The design's column for each of the `names`."""
        return dict(zip(self.names, self.columns[1:].tolist(), strict=True))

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

    @cached_property
    def precedence(self) -> Array:
        """A rank for each column of the design. Of those that determine each other, the last is left out.

        It is the caller's order, but an interaction's reference levels come last in it. So they are the ones to go if
        its margin is not in the formula, and other terms or the fixed effects determine that margin.
        """
        ranks = np.arange(1 + self.size)
        for term, places in self.whole() if any(term.variables[1:] for term in self.table or ()) else ():
            if term.variables[1:]:
                ranks[places.start + np.argsort(term.at_reference, kind="stable")] = ranks[places].copy()
        return self.to_design(ranks)

    def free(self, fit_intercept: bool) -> Free:
        """All the coefficients of one linear predictor."""
        first = int(not fit_intercept)
        return Free(np.arange(first, 1 + self.size), 1 + self.size, self.precedence[first:])

    def usable_columns(self, sums: Array, keep_full_sets: bool = False) -> Array:
        """A mask of the design's columns to use on some rows, given the columns' sums over those rows.

        It leaves out each level that has no rows. Where a factor's other columns cover every row, they add up to the
        intercept's by design and not by collinearity, so it leaves out the first of them too. With ``keep_full_sets``,
        a factor that has no reference level keeps that one.
        """
        is_used = np.ones(sums.size, bool)
        for factor, columns in self.factors():
            is_used[columns] = sums[columns] > 0
            has_all_rows = np.isclose(sums[columns].sum(), sums[0], WEIGHT_ROUNDING, 0)
            if has_all_rows and (factor.has_reference or not keep_full_sets):
                is_used[columns[is_used[columns].argmax()]] = False
        return is_used


@dataclass(frozen=True)
class _Selection(Terms):
    """Some of a model's terms, whose columns keep the order that they had in its design."""

    order: Array = field(kw_only=True)

    @cached_property
    def columns(self) -> Array:
        return self.order
