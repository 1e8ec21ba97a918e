"""A batch: the rows of one array, table or partition, read and checked but not yet encoded.

Encoding has to wait, since the levels of a column are known only when every batch has been seen.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from .._errors import advice, counted, listing, option
from ..backends.arrays import Array, Index
from ..backends.rows import Design
from .arrays import read_matrix
from .columns import Column, Factor, as_factor, as_numbers, is_missing
from .counts import rounded_counts
from .vectors import read_vector

if TYPE_CHECKING:
    from .tables import Table

#: Counts of bad cells by (what holds them, "missing" or "infinite").
Faults: TypeAlias = Counter[tuple[str, str]]


@dataclass(frozen=True)
class Request:
    """What to read from each batch."""

    named: Mapping[str, str] = field(default_factory=dict)  # role -> the column that plays it
    optional: Mapping[str, str] = field(default_factory=dict)  # the same, where the table has that column
    features: Sequence[str] | None = None  # the predictors; None for every column without a role
    drop_missing: bool = False
    categorical: Sequence[str] = ()  # the features that a model knows to have levels
    progress: bool | None = None
    first_row: int | None = 0  # of the batch, in the whole; None if that is not known
    required: Sequence[str] = ()  # roles that the model was fitted with, and cannot do without
    listed: Sequence[str] = ()  # columns that the caller listed as predictors, whatever role they also play
    has_text_outcome: bool = False  # the model's classes are text, even those that look like numbers or dates


@dataclass(frozen=True)
class Batch:
    predictors: Design | dict[str, Column]
    roles: dict[str, Column]  # by fit's argument: y, sample_weight, offset, trials, cluster
    names: dict[str, str]  # role -> the column that played it
    n_rows: int
    dropped: int = 0
    blank: tuple[str, ...] = ()  # columns with no value at all, for which every row was dropped

    def __sizeof__(self) -> int:
        """Roughly. Dask asks, to decide whether a task should go to the data or the data to a task."""
        cells = self.predictors.stored if isinstance(self.predictors, Design) else self.n_rows * len(self.predictors)
        return 8 * (cells + self.n_rows)

    def keep(self, mask: Array) -> Batch:
        rows: Index = np.flatnonzero(mask)
        if isinstance(self.predictors, Design):
            predictors: Design | dict[str, Column] = self.predictors.take(rows)
        else:
            predictors = {name: column[rows] for name, column in self.predictors.items()}
        roles = {role: column[rows] for role, column in self.roles.items()}
        return Batch(predictors, roles, self.names, int(np.count_nonzero(mask)))

    def numbers(self, role: str) -> Array | None:
        column = self.roles.get(role)
        return None if isinstance(column, Factor) else column

    def describe(self, role: str) -> str:
        return _describe(role, self.names)

    def columns(self) -> Iterator[tuple[str, Column]]:
        """Every role, and a table's predictors."""
        yield from ((self.describe(role), column) for role, column in self.roles.items())
        if not isinstance(self.predictors, Design):
            yield from self.predictors.items()

    def has_faulty_roles(self) -> bool:
        return self.n_rows > 0 and any(
            column.codes.min() < 0 if isinstance(column, Factor) else not np.isfinite(column).all()
            for column in self.roles.values()
        )

    def has_missing_levels(self) -> bool:
        columns = () if isinstance(self.predictors, Design) or not self.n_rows else self.predictors.values()
        return any(isinstance(column, Factor) and column.codes.min() < 0 for column in columns)

    def missing_rows(self) -> Array:
        missing = np.zeros(self.n_rows, bool)
        for _, column in self.columns():
            missing |= is_missing(column)
        if isinstance(self.predictors, Design):
            for rows, _, _ in self.predictors.cells_where(np.isnan):
                missing[rows] = True
        return missing

    def faults(self) -> Faults:
        """A scan of every cell, for the error message once something is known to be wrong."""
        found: Faults = Counter()
        for name, column in self.columns():
            found[name, "missing"] = int(is_missing(column).sum())
            found[name, "infinite"] = 0 if isinstance(column, Factor) else int(np.isinf(column).sum())
        if isinstance(self.predictors, Design):
            cells = bad_cells(self.predictors)
            found.update({(f"x{column - 1}", kind): count for (column, kind), count in cells.items()})
        return +found


def read_batch(X: Any, given: Mapping[str, Any], request: Request) -> Batch:
    """``given`` holds the roles that came as values and not as the name of a column."""
    table = _as_table(X)
    batch = _read_array(X, given, request) if table is None else _read_table(table, given, request)
    for role in request.required:
        if role not in batch.roles:
            column = f", or include the column {request.optional[role]!r}" if role in request.optional else ""
            raise ValueError(f"the model was fitted with an {role}; pass {option(role)}{column}")
    return batch


def _read_array(X: Any, given: Mapping[str, Any], request: Request) -> Batch:
    for role, name in request.named.items():
        raise ValueError(f"{role}={name!r} names a column, but X is not a table")
    design = read_matrix(X)
    return _with_roles(design, design.n_rows, given, {}, {})


def _read_table(table: Table, given: Mapping[str, Any], request: Request) -> Batch:
    names = {role: name for role, name in request.optional.items() if name in table.names and role not in given}
    names.update(request.named)
    for role, name in names.items():
        if name not in table.names:
            raise ValueError(f"{role}={name!r} is not a column; the columns are {listing(map(repr, table.names), 30)}")
    for role, values in given.items():
        table.require_aligned(values, role)
    features = request.features
    if features is None:
        features = [name for name in table.names if name in request.listed or name not in names.values()]
    elif absent := sorted(set(features) - set(table.names)):
        raise ValueError(f"X lacks columns that the model needs: {listing(map(repr, absent))}")
    from_table = {role: table.column(name) for role, name in names.items()}
    return _with_roles(_predictors(table, features, request), table.n_rows, given, from_table, names)


def _as_table(X: Any) -> Table | None:
    if isinstance(X, np.ndarray | list) or hasattr(X, "tocsr"):
        return None  # without importing the table machinery
    from .tables import as_table

    return as_table(X)


def _predictors(table: Table, features: Sequence[str], request: Request) -> dict[str, Column]:
    from .tables import as_predictor

    if request.features is not None:  # a model's encoding decides what each column is
        columns = {name: table.column(name) for name in features}
        return columns | {name: as_factor(columns[name]) for name in request.categorical}
    return {name: as_predictor(table.column(name), name) for name in features}


def _with_roles(
    predictors: Any, n_rows: int, given: Mapping[str, Any], from_table: dict[str, Column], names: dict[str, str]
) -> Batch:
    roles = {**{role: read_vector(values, role) for role, values in given.items()}, **from_table}
    for role, column in roles.items():
        if len(column) != n_rows:
            raise ValueError(f"{role} has {counted(len(column), 'value')}, but X has {counted(n_rows, 'row')}")
        is_label = role in ("cluster", "groups") or (role == "y" and "trials" not in roles)
        roles[role] = as_factor(column) if is_label else as_numbers(column, _describe(role, names))
    return Batch(predictors, roles, names, n_rows)


def _describe(role: str, names: Mapping[str, str]) -> str:
    return f"{role} (column {names[role]!r})" if role in names else role


def read_for_fitting(X: Any, given: Mapping[str, Any], request: Request) -> Batch:
    batch = read_batch(X, given, request)
    if "y" not in batch.roles:
        raise ValueError("y is required: the outcome of each row, or the name of its column")
    if "trials" in batch.roles:
        batch = _with_rounded_counts(batch)
    _require_valid_counts(batch, request.first_row)
    batch = _without_weightless(batch)
    if request.drop_missing and (missing := batch.missing_rows()).any():
        weight = batch.numbers("sample_weight")
        blank = tuple(name for name, column in batch.columns() if is_missing(column).all()) if missing.all() else ()
        dropped = int(np.count_nonzero(missing if weight is None else missing & (weight != 0)))
        batch = replace(batch.keep(~missing), dropped=dropped, blank=blank)
    return batch


def _with_rounded_counts(batch: Batch) -> Batch:
    counts = {role: rounded_counts(values) for role in ("y", "trials") if (values := batch.numbers(role)) is not None}
    return replace(batch, roles=batch.roles | counts)


def _require_valid_counts(batch: Batch, first_row: int | None) -> None:
    def refuse(wrong: Array, values: Array, rule: str) -> None:
        if wrong.any():
            row = "a row" if first_row is None else f"row {first_row + wrong.argmax()}"
            raise ValueError(f"{rule}, but {row} has {values[wrong.argmax()]:.10g}")

    weight, trials, events = (batch.numbers(role) for role in ("sample_weight", "trials", "y"))
    if weight is not None:
        refuse(weight < 0, weight, f"{batch.describe('sample_weight')} must not be negative")
    if trials is not None and events is not None:
        refuse((trials < 0) | (trials > np.floor(trials)), trials, f"{batch.describe('trials')} must hold counts")
        impossible = (events < 0) | (events > trials) | (events > np.floor(events))
        rule = "must count events (a proportion times the trials), from 0 to the trials"
        refuse(impossible, events, f"with trials, {batch.describe('y')} {rule}")


def _without_weightless(batch: Batch) -> Batch:
    """A row of weight zero is no row. In an array it stays, to spare a copy, unless it could do harm."""
    weights = [values for role in ("sample_weight", "trials") if (values := batch.numbers(role)) is not None]
    if all(values.all() for values in weights):
        return batch
    weighty = np.logical_and.reduce([values != 0 for values in weights])
    labels = batch.roles["y"]
    if (
        isinstance(batch.predictors, Design)
        and isinstance(labels, Factor)
        and not {"cluster", "groups"} & {*batch.roles}
    ):
        harmless = np.array_equal(labels.counts() > 0, labels[weighty].counts() > 0) and not batch.faults()
        if harmless:
            return batch
    return batch.keep(weighty)


def bad_cells(design: Design) -> Counter[tuple[int, str]]:
    """How many cells of each column are "missing" or "infinite"."""
    found: Counter[tuple[int, str]] = Counter()
    for _, columns, values in design.cells_where(lambda cells: ~np.isfinite(cells)):
        for kind, chosen in (("missing", np.isnan(values)), ("infinite", np.isinf(values))):
            for column, count in zip(*np.unique(columns[chosen], return_counts=True), strict=True):
                found[int(column), kind] += int(count)
    return found


def fault_error(faults: Faults, remedy: str | None = None) -> ValueError:
    words = {"missing": "missing (NaN) value", "infinite": "infinite value"}
    found = listing(f"{name} has {counted(count, words[kind])}" for (name, kind), count in faults.items())
    if any(kind == "missing" for _, kind in faults):
        remedy = remedy or advice("missing", f"leave those rows out, as fit does with {option('missing', 'drop')}")
        return ValueError(f"{found}; fill in what is missing, or {remedy}")
    return ValueError(f"{found}; replace them or remove their rows")
