"""A batch: the rows of one array, table or partition, read and checked but not yet encoded.

Encoding has to wait, since the levels of a column are known only when every batch has been seen.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from .._errors import advice, counted, flag, listing, option
from .._options import SECOND_CLUSTER
from ..backends.arrays import Array, Index
from ..backends.rows import Design
from ..backends.vectors import extremes
from .arrays import read_for_device, read_matrix, read_vector
from .columns import Column, Factor, as_factor, as_numbers, distinct, is_missing, label_column, trim, trimmed

if TYPE_CHECKING:
    from .tables import Table

#: The rows at each (stratum, cluster). Either is None where the design has none.
Units: TypeAlias = Counter[tuple[Any, Any]]
#: Counts of bad cells by (what holds them, "missing" or "infinite").
Faults: TypeAlias = Counter[tuple[str, str]]

_MOST_BY = 8  # each needs a role of its own, named in advance
#: The roles of the columns that split the rows among separate fits.
BY = ("by", *(f"by[{place}]" for place in range(1, _MOST_BY)))
#: The roles whose values are labels that group rows, and those that give a row its weight.
GROUPINGS, WEIGHTS = ("cluster", SECOND_CLUSTER, "groups", "strata", *BY), ("sample_weight", "survey_weight")
_KEPT_ON_DEVICE = ("y", *WEIGHTS, "offset")  # beside an X that is there. Work with any other role is on the host


class Origin(NamedTuple):
    first: int = 0  # the rows before the batch, in its file or table
    path: str | None = None
    partition: int | None = None  # of a Dask collection
    kept: Array | None = None  # the rows that are left, counted from `first`, if any were left out

    def take(self, rows: Index) -> Origin:
        if self.kept is not None:
            return self._replace(kept=self.kept[rows])
        return self._replace(first=self.first + rows.start) if isinstance(rows, slice) else self._replace(kept=rows)

    def row(self, place: int) -> str:
        """A file's rows count from 1, below its header. Others count from 0, as Python does."""
        number = self.first + (place if self.kept is None else int(self.kept[place]))
        if self.path is not None:
            return f"data row {number + 1}"
        return f"row {number}" if self.partition is None else f"row {number} of partition {self.partition}"

    def describe(self, place: int) -> str:
        """As `row`, and with the name of any file."""
        return self.row(place) if self.path is None else f"{self.row(place)} of {self.path}"


_WHOLE = Origin()


@dataclass(frozen=True)
class Request:
    """What to read from each batch."""

    named: Mapping[str, str] = field(default_factory=dict)  # role -> the column that plays it
    optional: Mapping[str, str] = field(default_factory=dict)  # the same, where the table has that column
    features: Sequence[str] | None = None  # the predictors; None for every column without a role
    missing: str = "raise"  # as fit's argument
    categorical: Sequence[str] = ()  # the predictors that a model or a formula knows to have levels
    progress: bool | None = None
    origin: Origin = _WHOLE
    required: Sequence[str] = ()  # roles that the model was fitted with, and cannot do without
    listed: Sequence[str] | None = None  # the caller's own choice of predictors, whatever role they also play
    has_text_outcome: bool = False  # the model's classes are text, even those that look like numbers or dates
    anchored: Container[str] | None = None  # in a new fit, the columns whose order of categories decides nothing

    @property
    def predictors(self) -> Sequence[str] | None:
        """Their names, if those are known in advance."""
        return self.listed if self.features is None else self.features

    def require_order(self, lost: Mapping[str, bool]) -> None:
        """``lost`` has the ordered categoricals whose order a file did not keep, and says of each if it is text.

        A factor's numbers and dates can be sorted without harm, as its terms name their levels.
        """
        for name, is_text in lost.items():
            is_outcome = name == self.named.get("y")
            is_factor = name not in self.named.values() if self.predictors is None else name in self.predictors
            if self.anchored is not None and name not in self.anchored and (is_outcome or (is_factor and is_text)):
                first = f"name its first level with {flag('reference')}"
                event = f"name the event with {flag('positive')}, or the first of many classes with {flag('reference')}"
                raise ValueError(
                    f"column {name!r} was saved as ordered categories, but Parquet did not keep their order; "
                    f"{event if is_outcome else first}"
                )


@dataclass(frozen=True)
class Batch:
    predictors: Design | dict[str, Column]
    roles: dict[str, Column]  # by fit's argument: y, sample_weight, offset and so on
    names: dict[str, str]  # role -> the column that played it
    n_rows: int
    dropped: int = 0
    blank: tuple[str, ...] = ()  # columns with no value at all, for which every row was dropped
    origin: Origin = _WHOLE
    units: Units | None = None  # a survey's, counted before any row was left out

    def __sizeof__(self) -> int:
        """Roughly. Dask asks, to decide whether a task should go to the data or the data to a task."""
        cells = self.predictors.stored if isinstance(self.predictors, Design) else self.n_rows * len(self.predictors)
        return 8 * (cells + self.n_rows)

    def keep(self, mask: Array) -> Batch:
        return self.take(np.flatnonzero(mask))

    def take(self, rows: Array) -> Batch:
        if isinstance(self.predictors, Design):
            predictors: Design | dict[str, Column] = self.predictors.take(rows)
        else:
            predictors = {name: column[rows] for name, column in self.predictors.items()}
        roles = {role: column[rows] for role, column in self.roles.items()}
        return replace(self, predictors=predictors, roles=roles, n_rows=rows.size, origin=self.origin.take(rows))

    def as_table(self, names: Sequence[str]) -> Batch:
        """A matrix's columns under these names, so that their missing values can be filled in."""
        design = self.predictors
        assert isinstance(design, Design)
        if design.on_device or design.n_dense < design.width - 1:
            raise ValueError(
                f"{option('missing', 'indicate')} needs a table or a dense array in host memory, as it adds columns; "
                "fill in the missing values of a sparse matrix or a GPU array yourself"
            )
        return replace(self, predictors=dict(zip(names, np.asarray(design.dense).T, strict=True)))

    @property
    def weight_role(self) -> str:
        return "survey_weight" if "survey_weight" in self.roles else "sample_weight"

    @property
    def weight(self) -> Array | None:
        """The sample or survey weights, not multiplied by any trials."""
        return self.numbers(self.weight_role)

    def weight_with_trials(self) -> Array | None:
        weight, trials = self.weight, self.numbers("trials")
        return weight if trials is None else trials if weight is None else weight * trials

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
            extremes(column.codes).min() < 0 if isinstance(column, Factor) else not np.isfinite(extremes(column)).all()
            for column in self.roles.values()
        )

    def has_missing_levels(self) -> bool:
        columns = () if isinstance(self.predictors, Design) or not self.n_rows else self.predictors.values()
        return any(isinstance(column, Factor) and column.codes.min() < 0 for column in columns)

    def has_faulty_numbers(self) -> bool:
        """Whether a table's numeric predictors have a value that is missing or infinite."""
        columns = () if isinstance(self.predictors, Design) else self.predictors.values()
        return not all(isinstance(one, Factor) or one.dtype.kind != "f" or np.isfinite(one).all() for one in columns)

    def missing_rows(self) -> Array:
        missing = np.zeros(self.n_rows, bool)
        for _, column in self.columns():
            missing |= is_missing(column)
        if isinstance(self.predictors, Design):
            missing |= self.predictors.rows_with_nan()
        return missing

    def faults(self, is_filled: bool = False) -> Faults:
        """A scan of every cell. A predictor's missing values are no fault if they will be filled in."""
        found: Faults = Counter()
        for name, column in self.columns():
            found[name, "missing"] = int(is_missing(column).sum())
            found[name, "infinite"] = 0 if isinstance(column, Factor) else int(np.isinf(column).sum())
        if isinstance(self.predictors, Design):
            cells = bad_cells(self.predictors)
            found.update({(f"x{column - 1}", kind): count for (column, kind), count in cells.items()})
        if is_filled:
            for predictor in {name for name, _ in found} - {*map(self.describe, self.roles)}:
                found[predictor, "missing"] = 0
        return +found


#: `read_batch`, or a function like it that also leaves out some rows.
Reader: TypeAlias = Callable[[Any, Mapping[str, Any], Request], Batch]


def read_batch(X: Any, given: Mapping[str, Any], request: Request) -> Batch:
    """``given`` holds the roles that came as values and not as the name of a column."""
    if (table := as_table(X)) is not None:
        batch = _read_table(table, given, request)
    else:
        for role, name in request.named.items():
            raise ValueError(f"{role}={name!r} names a column, but X is not a table")
        design = read_matrix(X)
        batch = _with_roles(design, design.n_rows, given, {}, {})
    for role in request.required:
        if role not in batch.roles:
            column = f", or include the column {request.optional[role]!r}" if role in request.optional else ""
            once = "" if role == "offset" else f"; if each row of X counts once, pass {option(role, 1)}"
            what = "an offset" if role == "offset" else flag(role)
            raise ValueError(f"the model was fitted with {what}; pass {option(role)}{column}{once}")
    return batch if request.origin is _WHOLE else replace(batch, origin=request.origin)


def as_table(X: Any) -> Table | None:
    if isinstance(X, np.ndarray | list) or hasattr(X, "tocsr"):
        return None  # without importing the table machinery
    from . import tables

    return tables.as_table(X)


def _read_table(table: Table, given: Mapping[str, Any], request: Request) -> Batch:
    names = {role: name for role, name in request.optional.items() if name in table.names and role not in given}
    names.update(request.named)
    for role, name in names.items():
        if name not in table.names:
            raise ValueError(f"{role}={name!r} is not a column; the columns are {listing(map(repr, table.names), 30)}")
    for role, values in given.items():
        table.require_aligned(values, role)
    features = request.predictors
    if features is None:
        features = [name for name in table.names if name not in names.values()]
    elif absent := sorted(set(features) - set(table.names)):
        raise ValueError(f"X lacks columns that the model needs: {listing(map(repr, absent))}")
    elif request.features is None:
        features = list(filter(set(features).__contains__, table.names))  # in the table's order
    request.require_order(table.lost_orders())
    of_roles = {names[role] for role in _label_roles([*given, *names]) if role in names}
    labels = {*request.categorical, *(of_roles - {*features})}
    columns = {name: table.column(name, name in labels) for name in dict.fromkeys([*names.values(), *features])}
    predictors = _predictors({name: columns[name] for name in features}, request)
    # A predictor's decimals are floats, but as clusters they keep every digit.
    columns |= {name: table.column(name, as_labels=True) for name in of_roles - labels}
    return _with_roles(predictors, table.n_rows, given, {role: columns[name] for role, name in names.items()}, names)


def _label_roles(roles: Container[str]) -> tuple[str, ...]:
    """With trials, y is a count."""
    return GROUPINGS if "trials" in roles else ("y", *GROUPINGS)


def _predictors(columns: dict[str, Column], request: Request) -> dict[str, Column]:
    from .tables import as_predictor

    categorical = set(request.categorical)

    def read(name: str, column: Column) -> Column:
        if name in categorical:
            return label_column(column, f"column {name!r}")
        column = trimmed(column) if isinstance(column, Factor) else column
        return as_predictor(column, name) if request.features is None else column  # or else a model decides its kind

    return {name: read(name, column) for name, column in columns.items()}


def _with_roles(
    predictors: Any, n_rows: int, given: Mapping[str, Any], from_table: dict[str, Column], names: dict[str, str]
) -> Batch:
    labels = _label_roles([*given, *from_table])
    on_device = isinstance(predictors, Design) and predictors.on_device and "trials" not in given
    roles = {
        role: (read_for_device if on_device and role in _KEPT_ON_DEVICE else read_vector)(values, role, role in labels)
        for role, values in given.items()
    }
    roles |= from_table
    for role, column in roles.items():
        if len(column) != n_rows:
            raise ValueError(f"{role} has {counted(len(column), 'value')}, but X has {counted(n_rows, 'row')}")
        if role not in labels:
            roles[role] = as_numbers(column, _describe(role, names))
        elif role != "y":
            roles[role] = label_column(column, _describe(role, names))
        elif not isinstance(given.get(role), Factor):  # the estimators settle their own classes
            roles[role] = _outcome(as_factor(column))
    return Batch(predictors, roles, names, n_rows)


def _outcome(y: Factor) -> Factor:
    """Classes keep their spaces, so that a prediction equals its label, unless nothing else tells two apart."""
    return y if len({*map(trim, y.levels)}) == len(y.levels) else trimmed(y)


def _describe(role: str, names: Mapping[str, str]) -> str:
    return f"{role} (column {names[role]!r})" if role in names else role


def bad_cells(design: Design) -> Counter[tuple[int, str]]:
    """How many cells of each column are "missing" or "infinite"."""
    found: Counter[tuple[int, str]] = Counter()
    for columns, values in design.non_finite_cells():
        for kind, chosen in (("missing", np.isnan(values)), ("infinite", np.isinf(values))):
            for column, count in zip(*np.unique(columns[chosen], return_counts=True), strict=True):
                found[int(column), kind] += int(count)
    return found


def fault_error(faults: Faults, remedy: str | None = None) -> ValueError:
    words = {"missing": "missing (NaN) value", "infinite": "infinite value"}
    found = listing(f"{name} has {counted(count, words[kind])}" for (name, kind), count in faults.items())
    if any(kind == "missing" for _, kind in faults):
        drop, indicate = option("missing", "drop"), option("missing", "indicate")
        usual = (
            f"leave those rows out, as fit does with {drop}. Where only predictors are missing, {indicate} keeps them"
        )
        remedy = remedy or advice("missing", usual)
        return ValueError(f"{found}; fill in what is missing, or {remedy}")
    remedy = "replace it or remove its row" if faults.total() == 1 else "replace them or remove their rows"
    return ValueError(f"{found}; {remedy}")


def nested(strata: Factor, cluster: Factor) -> Factor:
    """Clusters labelled (stratum, cluster), since surveys number theirs from 1 again in each stratum."""
    base = 1 + len(cluster.levels)
    pairs, codes = distinct((strata.codes.astype(np.int64) + 1) * base + cluster.codes + 1)
    outer, inner = [None, *strata.levels], [None, *cluster.levels]
    labels = [(outer[pair // base], inner[pair % base]) for pair in pairs.tolist()]
    return Factor(labels, np.where(cluster.codes < 0, -1, codes))


def sampling_units(roles: Mapping[str, Column], n_rows: int) -> Units:
    """Clusters must be `nested` if there are strata. A row with either missing is in no unit."""
    strata, cluster = roles.get("strata"), roles.get("cluster")
    if isinstance(cluster, Factor):
        labels = [(None, label) for label in cluster.levels] if strata is None else cluster.levels
        return +Counter(dict(zip(labels, cluster.counts().tolist(), strict=True)))
    if isinstance(strata, Factor):
        return +Counter(dict(zip(((label, None) for label in strata.levels), strata.counts().tolist(), strict=True)))
    return Counter({(None, None): n_rows})


def stratum_sizes(units: Units) -> Counter[Any]:
    """The number of sampling units in each stratum."""
    sizes: Counter[Any] = Counter()
    for (stratum, cluster), rows in units.items():
        sizes[stratum] += rows if cluster is None else 1
    return sizes
