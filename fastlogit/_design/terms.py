"""The terms of a model, and the only maps between the three orders that coefficients come in.

- The caller's order: the intercept, then the table's columns, or a formula's terms. A `Model` reports in it.
- The design's order, ``theta``: the intercept, the dense block, then the others. Backends sum in it.
- The free order, ``x``: the design's, without the coefficients that are held at zero. Solvers move in it.

A family's `Layout` extends these maps to all its coefficients.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from itertools import compress, product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._errors import counted, flag, listing
from .._formula.calls import Expression, columns_in
from .._options import PenaltyFactor
from ..backends.arrays import Array
from ..backends.caching import cached_property
from .dataset import WEIGHT_ROUNDING
from .fills import Fill
from .free import Free

if TYPE_CHECKING:
    from .._formula.bases import Basis

#: How a design stores its terms, in the order of its columns.
BLOCKS = ("dense", "coded", "sparse")
# An interaction of numbers with so few levels is quicker as dense columns, zeros and all, than as sparse ones.
_FEW_LEVELS = 4


class Variable(NamedTuple):
    """A numeric column, a factor, or a function of columns, as it enters one term."""

    name: str
    levels: tuple[Any, ...] | None = None  # a factor's
    has_reference: bool = False  # which is the first level, and has no coefficient in this term
    formula: Expression | None = None  # None for the column of this name
    basis: Basis | None = None  # what makes a curve of the expression

    @property
    def expression(self) -> Expression:
        return self.name if self.formula is None else self.formula

    @property
    def columns(self) -> tuple[str, ...]:
        return columns_in(self.expression)

    @property
    def size(self) -> int:
        if self.levels is None:
            return self.basis.size if self.basis else 1
        return len(self.levels) - self.has_reference

    @property
    def names(self) -> list[str]:
        if self.levels is None:
            return [f"{self.name}[{number}]" for number in range(1, self.size + 1)] if self.basis else [self.name]
        return [f"{self.name}[{level}]" for level in self.levels[self.has_reference :]]


class Term(NamedTuple):
    """A whole term: one variable, or an interaction. As in R, the first variable runs fastest in its coefficients."""

    variables: tuple[Variable, ...]

    @classmethod
    def numeric(cls, name: str) -> Term:
        return cls((Variable(name),))

    @property
    def name(self) -> str:
        return ":".join([variable.name for variable in self.variables])

    @property
    def size(self) -> int:
        return math.prod([variable.size for variable in self.variables])

    @property
    def names(self) -> list[str]:
        if len(self.variables) == 1:
            return self.variables[0].names
        return [":".join(names[::-1]) for names in product(*(variable.names for variable in self.variables[::-1]))]

    @property
    def factor(self) -> Variable | None:
        """The factor, if that is all that the term is."""
        return self.variables[0] if len(self.variables) == 1 and self.variables[0].levels else None

    @property
    def column(self) -> str | None:
        """The name of the numeric column, if that is all that the term is."""
        first = self.variables[0]
        return first.name if len(self.variables) == 1 and first.levels is first.formula is first.basis is None else None

    @property
    def block(self) -> str:
        """One of `BLOCKS`. It is coded if it has only factors."""
        sizes = [variable.size for variable in self.variables if variable.levels]
        if len(sizes) == len(self.variables):
            return "coded"
        return "dense" if math.prod(sizes) <= _FEW_LEVELS else "sparse"

    @property
    def cells_per_row(self) -> int:
        """The cells that a design stores for this term in each row."""
        return self.size if self.block == "dense" else math.prod(one.size for one in self.variables if not one.levels)

    @property
    def codes(self) -> list[int]:
        """The place of the first coefficient for each combination of its factors' levels."""
        codes, stride = [0], 1
        for variable in self.variables:
            if variable.levels:
                codes = [code + stride * place for place in range(variable.size) for code in codes]
            stride *= variable.size
        return codes

    @property
    def at_reference(self) -> list[int]:
        """For each coefficient, how many of its factors are at their first level, which is their reference."""
        counts = [0]
        for variable in self.variables:
            has_first = bool(variable.levels) and not variable.has_reference
            counts = [count + (has_first and not place) for place in range(variable.size) for count in counts]
        return counts

    @property
    def key(self) -> frozenset[str]:
        """One term contains another if its key does."""
        return frozenset(variable.name for variable in self.variables)


def with_references(terms: Sequence[Term], unpenalised: Set[Term], fit_intercept: bool) -> Iterator[Term]:
    """By R's rule, among the terms that have no penalty. In the others, every level has a coefficient.

    A factor has a reference level if the rest of its term lies within an earlier one, or is nothing. With no intercept
    the first factor has none.
    """
    earlier: dict[str, list[frozenset[str]]] = {}  # the keys of the terms that each variable is in
    has_constant = fit_intercept
    for term in terms:
        if term not in unpenalised:
            yield term
            continue
        key, variables = term.key, list(term.variables)
        for place, variable in enumerate(term.variables):
            if variable.levels:
                rest = key - {variable.name}
                is_spanned = not rest or any(rest <= other for other in earlier.get(min(rest), ()))
                variables[place] = variable._replace(has_reference=is_spanned and has_constant)
                has_constant = True
        for name in key:
            earlier.setdefault(name, []).append(key)
        yield Term(tuple(variables))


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
        return _SelectedTerms(tuple(table), columns.size - 1, order=np.searchsorted(columns, self.columns[is_kept]))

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
class _SelectedTerms(Terms):
    """Some of a model's terms, whose columns keep the order that they had in its design."""

    order: Array = field(kw_only=True)

    @cached_property
    def columns(self) -> Array:
        return self.order


def with_multipliers(terms: Terms, given: PenaltyFactor, fit_intercept: bool) -> tuple[Terms, tuple[float, ...]]:
    """The model's terms and the multiplier of each, given ``terms`` in which every level has a coefficient.

    A factor with no penalty on any level gets a reference level, as in a fit with no penalty.
    """
    values = _by_name(terms, given) if isinstance(given, Mapping) else _by_position(terms, given, fit_intercept)
    if terms.table is None:
        return terms, tuple(values.tolist())
    final = terms.with_table(list(with_references(terms.table, unpenalised_terms(terms, values), fit_intercept)))
    by_name = dict(zip(terms.names, values.tolist(), strict=True))
    return final, tuple(by_name[name] for name in final.names)


def unpenalised_terms(terms: Terms, multipliers: Sequence[float] | Array) -> set[Term]:
    """Those of a table whose coefficients all have a multiplier of zero."""
    values = np.r_[0.0, multipliers]
    return {term for term, places in terms.whole() if not values[places].any()} if terms.table else set()


def unpenalised_factors(terms: Terms, multipliers: Sequence[float] | Array) -> set[str]:
    """The names of the columns that are factors in such terms."""
    return {one.columns[0] for term in unpenalised_terms(terms, multipliers) for one in term.variables if one.levels}


def _by_name(terms: Terms, given: Mapping[str, float]) -> Array:
    """A level's own name counts before its factor's."""
    columns = [term.name for term, _ in terms.whole()]
    if unknown := sorted(given.keys() - {*columns, *terms.names}):
        raise ValueError(
            f"{flag('penalty_factor')} names {listing(map(repr, unknown))}, which is no predictor or term of X; "
            f"the predictors are {listing(map(repr, columns))}"
        )
    return np.array([given.get(name, given.get(term.name, 1.0)) for term, _ in terms.whole() for name in term.names])


def _by_position(terms: Terms, given: Array, fit_intercept: bool) -> Array:
    """There may be a value for each level, for each column, or for each term that the model will have."""
    if given.size == terms.size:
        return given
    table, wanted = terms.table or (), f"each of X's {counted(terms.size, 'term')}"
    if any(term.size != 1 or term.factor for term in table):
        if given.size == len(table):
            return np.repeat(given, [term.size for term in table])
        if (values := _with_zeros_for_references(terms, given, fit_intercept)) is not None:
            return values
        wanted += f" ({listing(terms.names)}) or each of its {counted(len(table), 'predictor')}"
    raise ValueError(
        f"{flag('penalty_factor')} has {counted(given.size, 'value')}, but needs one for {wanted}; "
        "or give a mapping from names to values"
    )


def _with_zeros_for_references(terms: Terms, given: Array, fit_intercept: bool) -> Array | None:
    """None unless the values line up, and each factor has all zeros or none, which leaves no doubt where it ends."""
    values, needs_reference = given, fit_intercept
    for term, places in terms.whole():
        levels = slice(places.start - 1, places.stop - 1)  # there is no value for the intercept
        if term.factor and not values[levels].all():
            values = np.insert(values, levels.start, 0.0) if needs_reference else values
            if values[levels].any():
                return None
            needs_reference = True
    return values if values.size == terms.size else None
