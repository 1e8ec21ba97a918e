"""The schema: what all the batches hold between them, and the classes that follow from it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from .._errors import counted, listing
from .._input.batch import Batch
from .._input.columns import Factor, is_zero_or_one
from .._input.counts import has_fraction
from .._input.levels import Levels
from .._input.survey import Units
from ..backends.rows import Design
from .dataset import spread_rows

if TYPE_CHECKING:
    from .._families.family import Family

# A column this many median deviations from zero, which is ten standard ones, loses two digits unless it is centred.
_OFF_CENTRE = 15
# Past these counts a column is checked at once, before a stream of distinct values fills the memory.
_MANY_LABELS, _MANY_LEVELS = 100_000, 1_000_000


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
