"""From what all the batches hold, their `Schema`, to a model's terms: its variables, their levels, bases and fills."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from .._errors import counted, flag, listing, option
from .._input.batch import Batch, Units
from .._input.columns import Factor, Levels, as_factor, is_zero_or_one, match, plain
from .._input.parts import Parts
from .._input.usable import has_fraction
from .._options import Options
from ..backends.caching import cached_property
from ..backends.rows import Design
from .dataset import spread_rows
from .fills import Fill, learn_fills
from .terms import Term, Terms, Variable, with_references

if TYPE_CHECKING:
    from .._families.family import Family
    from .._formula.calls import Operand
    from .._formula.formula import Formula

# A column this many median deviations from zero, which is ten standard ones, loses two digits unless it is centred.
_OFF_CENTRE = 15
# Past these counts a column is checked at once, before a stream of distinct values fills the memory.
_MANY_LABELS, _MANY_LEVELS = 100_000, 1_000_000
# What a formula's interactions and curves may add: cells to each row of the design, and coefficients. More would fill
# the memory before any fit could refuse them.
_MOST_CELLS_PER_ROW, _MOST_COEFFICIENTS = 10_000, 1_000_000


@dataclass
class Schema:
    family: Family
    n_rows: int
    dropped: int
    blank: set[str]  # columns with no value in some batch that therefore lost all its rows
    roles: dict[str, str | None]  # each role that was given, and its column's name if it had one
    labels: Levels | None  # None when y counts events
    has_faulty_roles: bool  # one has a value that is missing or infinite
    units: Units | None  # a survey's
    stored: int = 0  # the predictors' cells
    columns: dict[str, Levels | None] | None = None  # a table's; None marks a numeric column
    width: int = 0  # an array's
    on_device: bool = False
    off_centre: set[int] = field(default_factory=set)
    has_fractional_weights: bool = False
    zero_or_one: set[str] = field(default_factory=set)  # a table's columns that hold no other number

    @classmethod
    def of(cls, batch: Batch, family: Family) -> Schema:
        y, predictors = batch.roles["y"], batch.predictors
        schema = cls(
            family=family,
            n_rows=batch.n_rows,
            dropped=batch.dropped,
            blank=set(batch.blank),
            roles={role: batch.names.get(role) for role in batch.roles},
            labels=Levels.of(y) if isinstance(y, Factor) else None,
            has_faulty_roles=batch.has_faulty_roles(),
            units=None if batch.units is None else batch.units.copy(),  # `add` changes it
        )
        if not schema.has_faulty_roles and (weights := batch.numbers("sample_weight")) is not None:
            schema.has_fractional_weights = has_fraction(weights)
        if isinstance(predictors, Design):
            schema.stored, schema.width = predictors.stored, predictors.width - 1
            schema.on_device, schema.off_centre = predictors.on_device, _off_centre(predictors)
            return schema
        schema.stored = batch.n_rows * len(predictors)
        schema.columns = {name: Levels.of(one) if isinstance(one, Factor) else None for name, one in predictors.items()}
        schema.zero_or_one = {name for name, column in predictors.items() if is_zero_or_one(column)}
        return schema

    @property
    def has_missing_levels(self) -> bool:
        return any(levels and levels.rows.total() < self.n_rows for levels in (self.columns or {}).values())

    def add(self, other: Schema) -> Schema:
        """The schema of both. Either may be changed and returned, so neither is of any use afterwards."""
        self.dropped, self.blank = self.dropped + other.dropped, self.blank | other.blank
        if self.units is not None:
            self.units.update(other.units)
        if not other.n_rows:
            return self
        if not self.n_rows:
            other.dropped, other.blank, other.units = self.dropped, self.blank, self.units
            return other
        self.n_rows, self.stored = self.n_rows + other.n_rows, self.stored + other.stored
        if different := {*(self.columns or ())} ^ {*(other.columns or ())}:
            raise ValueError(f"the partitions of X disagree on columns: {listing(map(repr, sorted(different)))}")
        self.has_faulty_roles |= other.has_faulty_roles
        self.has_fractional_weights |= other.has_fractional_weights
        self.off_centre &= other.off_centre
        self.zero_or_one &= other.zero_or_one
        if self.labels and other.labels:
            self.labels.add(other.labels)
            if len(self.labels.rows) > _MANY_LABELS:
                self.classes(None)  # for its error, if these labels cannot be classes
        for name, theirs in (other.columns or {}).items():
            self._add_column(name, theirs)
        return self

    def _add_column(self, name: str, theirs: Levels | None) -> None:
        assert self.columns is not None
        ours = self.columns[name]
        if ours and theirs:
            ours.add(theirs)
            if len(ours.rows) > _MANY_LEVELS and not ours.declared:
                ours.require_categories(name, self.n_rows)
        elif (ours and ours.rows) or (theirs and theirs.rows):
            raise ValueError(f"column {name!r} is numeric in some partitions and text in others")
        else:
            self.columns[name] = None

    def classes(self, positive: Any) -> tuple[Any, ...]:
        return self.family.classes(self.labels, self._outcome, positive)

    def family_among(self, classes: tuple[Any, ...], references: Mapping[str, Any] | None) -> Family:
        """``references`` may give the outcome's reference class."""
        given = [references[name] for name in self._outcome_names if name in references] if references else []
        return self.family.among(classes, given[0] if given else None, self._outcome)

    def predictor_references(self, references: Mapping[str, Any] | None) -> dict[str, Any]:
        return {str(name): level for name, level in (references or {}).items() if name not in self._outcome_names}

    @property
    def _outcome_names(self) -> list[str]:
        """Its column's, and "y" unless a predictor has that name."""
        return [self.roles["y"] or "y", *["y"] * ("y" not in (self.columns or ()))]

    @property
    def _outcome(self) -> str:
        """What messages call y."""
        return f"y (column {self.roles['y']!r})" if self.roles["y"] else "y"

    def require_rows(self) -> None:
        if not self.n_rows:
            reason = f": {counted(self.dropped, 'row')} with missing values had to go" if self.dropped else ""
            reason += f", and there is no value at all in {listing(sorted(self.blank))}" if self.blank else ""
            raise ValueError(f"X has no rows to fit, or none with a weight or trials above zero{reason}")


def _off_centre(design: Design) -> set[int]:
    """Columns of a sparse matrix that are really dense and far from zero, such as a year. They need centring."""
    if design.centrable.stop == design.width or not design.n_rows:
        return set()
    probe = design.take(spread_rows(design.n_rows))
    if not (full := np.flatnonzero(probe.counts()[1:] == probe.n_rows)).size:
        return set()
    values = probe.select(1 + full).centred().toarray()[:, 1:]
    with np.errstate(all="ignore"):
        middle = np.median(values, axis=0)  # a far-out value must not hide where the others lie
        return set(full[np.abs(middle) > _OFF_CENTRE * np.median(np.abs(values - middle), axis=0)].tolist())


def specify(batches: Parts, schema: Schema, options: Options) -> Terms:
    """Under a penalty no factor has a reference level."""
    references = schema.predictor_references(options.reference)
    if schema.columns is None:
        _require_factors(references, [])
        return Terms(None, schema.width, tuple(sorted(schema.off_centre)))
    fills = learn_fills(batches, schema.columns, schema.n_rows) if options.missing == "indicate" else ()
    table = _Specifier(batches, schema, schema.columns, fills, references)
    terms = table.plain_terms() if options.formula is None else table.formula_terms(options.formula)
    absorbed = tuple(map(table.absorbed, options.formula.absorbed)) if options.formula else ()
    variables = [*(one for term in terms for one in term.variables), *absorbed]
    _require_factors(references, [one.columns[0] for one in variables if one.levels])
    if fills:
        terms = sorted(_with_indicators(terms, fills), key=lambda term: len(term.variables))
    if options.fit_intercept and "Intercept" in schema.columns:
        remedy = f"drop or rename it, or pass {option('fit_intercept', False)}"
        raise ValueError(f"X has a column named 'Intercept'; {remedy}")
    if not options.alpha:
        with_absorbed = [*(Term((factor,)) for factor in absorbed), *terms]
        terms = list(with_references(with_absorbed, {*with_absorbed}, options.fit_intercept))[len(absorbed) :]
    if options.formula is not None:
        _require_room([term for term in terms if not (term.column or term.factor)])
    zero_or_one = tuple(name for name, levels in schema.columns.items() if name in schema.zero_or_one and not levels)
    return Terms.of_table(terms, options.formula.text if options.formula else None, fills, zero_or_one, absorbed)


@dataclass(frozen=True)
class _Specifier:
    batches: Parts
    schema: Schema
    columns: Mapping[str, Levels | None]
    fills: tuple[Fill, ...]
    references: Mapping[str, Any]

    def plain_terms(self) -> list[Term]:
        return [Term((self._column(name),)) for name in self.columns]

    def formula_terms(self, formula: Formula) -> list[Term]:
        declared = {one.expression for one in formula.operands if one.function == "C"}
        variables = {one: self._variable(one, one.expression in declared) for one in formula.operands}
        # A column of text is the same variable with C() and without.
        products = (Term(tuple(dict.fromkeys(variables[one] for one in term))) for term in formula.terms)
        distinct = {frozenset(term.variables): term for term in products}
        return sorted(distinct.values(), key=lambda term: len(term.variables))

    def absorbed(self, operand: Operand) -> Variable:
        return self._variable(operand, is_declared=True)._replace(formula=None)

    def _variable(self, operand: Operand, is_declared: bool) -> Variable:
        name, expression = operand.name, operand.expression
        if operand.function == "C":
            assert isinstance(expression, str)
            if self.columns[expression]:
                return self._column(expression, is_declared)
            return Variable(name, self._ordered(expression, self._levels_of_numbers(expression)), formula=expression)
        if operand.function is not None:
            from .curves import learn_basis

            basis = learn_basis(operand, self.batches, self.fills)
            return Variable(name, formula=expression, basis=basis)
        return self._column(name, is_declared) if name == expression else Variable(name, formula=expression)

    @cached_property
    def _missing_levels(self) -> dict[str, Any]:
        return {fill.column: fill.value for fill in self.fills if fill.is_level}

    def _column(self, name: str, is_declared: bool = False) -> Variable:
        if (levels := self.columns[name]) is None:
            return Variable(name)
        if not (levels.declared or is_declared) and self.schema.labels:  # with trials, one row a level is natural
            levels.require_categories(name, self.schema.n_rows)
        return Variable(name, self._ordered(name, levels))

    def _levels_of_numbers(self, name: str) -> Levels:
        """For a column that a formula uses both as a factor and as numbers."""
        if any(fill.column == name for fill in self.fills):
            raise ValueError(
                f"{option('missing', 'indicate')} cannot fill column {name!r} both as a factor and as numbers; "
                "give one of the two a copy of the column"
            )
        return reduce(Levels.add, self.batches.map(_levels, name))

    def _ordered(self, name: str, found: Levels) -> tuple[Any, ...]:
        """The reference comes first, and the level for missing values last."""
        levels = found.in_order() if found.declared else [_whole(name, level) for level in found.in_order()]
        levels += [self._missing_levels[name]] if name in self._missing_levels else []
        if name in self.references:
            if (place := match([plain(self.references[name])], levels)[0]) < 0:
                raise ValueError(
                    f"{flag('reference')} gives {self.references[name]!r}, which no row of column {name!r} has; "
                    f"its levels are {listing(map(repr, levels))}"
                )
            levels.insert(0, levels.pop(place))
        return tuple(levels)


def _levels(batch: Batch, name: str) -> Levels:
    assert isinstance(batch.predictors, dict)
    return Levels.of(as_factor(batch.predictors[name]))


def _whole(name: str, level: Any) -> Any:
    """Codes become floats beside a missing value, and should name the same terms all the same."""
    if isinstance(level, float) and abs(level) == float("inf"):
        raise ValueError(f"column {name!r} has an infinite value; replace it or remove its rows")
    return int(level) if isinstance(level, float) and level.is_integer() else level


def _with_indicators(terms: list[Term], fills: tuple[Fill, ...]) -> Iterator[Term]:
    """Each follows the first term that uses its column."""
    waiting = {fill.column: fill.indicator for fill in fills if fill.indicator}
    for term in terms:
        yield term
        used = (name for variable in term.variables for name in variable.columns)
        yield from (Term.numeric(waiting.pop(name)) for name in used if name in waiting)


def _require_factors(references: Mapping[str, Any], factors: list[str]) -> None:
    if others := sorted(references.keys() - {*factors}, key=str):
        known = f"those are {listing(map(repr, dict.fromkeys(factors)))}" if factors else "the model has none"
        raise ValueError(
            f"{flag('reference')} names {listing(map(repr, others))}, which is neither the outcome nor a factor in "
            f"the model; {known}. A numeric column becomes a factor with C() in a formula"
        )


def _require_room(terms: list[Term]) -> None:
    for sizes, most, unit in (
        ([term.size for term in terms], _MOST_COEFFICIENTS, "coefficient"),
        ([term.cells_per_row for term in terms], _MOST_CELLS_PER_ROW, "computed column"),
    ):
        if sum(sizes) > most:
            raise ValueError(
                f"the formula expands to {counted(sum(sizes), unit)}, and the limit is {most:,}; "
                f"the largest term is {terms[sizes.index(max(sizes))].name}"
            )
