"""The schema: what all the batches hold between them, and the terms and classes that follow from it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._errors import counted, flag, listing
from .._families import Family
from .._input.batch import Batch
from .._input.columns import Factor
from .._input.counts import has_fraction
from .._input.levels import Levels
from ..backends.rows import Design
from .dataset import spread_rows
from .terms import Term, Terms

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
    stored: int
    roles: dict[str, str | None]  # each role that was given, and its column's name if it had one
    labels: Levels | None  # None when y counts events
    faulty: bool  # something is missing. Numeric predictors are not scanned: the first pass will tell.
    columns: dict[str, Levels | None] | None = None  # a table's; None marks a numeric column
    width: int = 0  # an array's
    on_device: bool = False
    off_centre: set[int] = field(default_factory=set)
    has_fractional_weights: bool = False

    @classmethod
    def of(cls, batch: Batch, family: Family) -> Schema:
        y, predictors = batch.roles["y"], batch.predictors
        labels = Levels.of(y) if isinstance(y, Factor) else None
        roles = {role: batch.names.get(role) for role in batch.roles}
        schema = cls(family, batch.n_rows, batch.dropped, set(batch.blank), 0, roles, labels, batch.has_faulty_roles())
        if not schema.faulty and (weights := batch.numbers("sample_weight")) is not None:
            schema.has_fractional_weights = has_fraction(weights)
        if isinstance(predictors, Design):
            schema.stored, schema.width = predictors.stored, predictors.width - 1
            schema.on_device, schema.off_centre = predictors.on_device, _off_centre(predictors)
            return schema
        schema.stored = batch.n_rows * len(predictors)
        schema.columns = {name: Levels.of(one) if isinstance(one, Factor) else None for name, one in predictors.items()}
        schema.faulty |= any(levels and levels.rows.total() < batch.n_rows for levels in schema.columns.values())
        return schema

    def add(self, other: Schema) -> Schema:
        self.dropped, self.blank = self.dropped + other.dropped, self.blank | other.blank
        if not other.n_rows:
            return self
        if not self.n_rows:
            other.dropped, other.blank = self.dropped, self.blank
            return other
        self.n_rows, self.stored = self.n_rows + other.n_rows, self.stored + other.stored
        if different := {*(self.columns or ())} ^ {*(other.columns or ())}:
            raise ValueError(f"the partitions of X disagree on columns: {listing(map(repr, sorted(different)))}")
        self.faulty |= other.faulty
        self.has_fractional_weights |= other.has_fractional_weights
        self.off_centre &= other.off_centre
        if self.labels and other.labels:
            self.labels.add(other.labels)
            if len(self.labels.rows) > _MANY_LABELS:
                self.classes(None)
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

    def terms(self, is_penalised: bool, fit_intercept: bool) -> Terms:
        """Under a penalty no factor has a reference level."""
        if self.columns is None:
            return Terms(None, self.width, tuple(sorted(self.off_centre)))
        for name, levels in self.columns.items():
            if levels and not levels.declared and self.labels:  # with trials, one row a level is natural
                levels.require_categories(name, self.n_rows)
        table = [Term(name, tuple(levels.in_order()) if levels else None) for name, levels in self.columns.items()]
        return Terms.with_references(table, () if is_penalised else self.columns, fit_intercept)

    def classes(self, positive: Any) -> tuple[Any, ...]:
        return self.family.classes(self.labels, self._outcome, positive)

    def family_among(self, classes: tuple[Any, ...], references: Mapping[str, Any] | None) -> Family:
        """``references`` may give the outcome's reference class, under its column's name or under "y"."""
        name, references = self.roles["y"] or "y", references or {}
        names = {name} if "y" in (self.columns or ()) else {name, "y"}
        if others := references.keys() - names:
            found = listing(map(repr, sorted(others, key=str)))
            raise ValueError(
                f"{flag('reference')} names {found}, but takes only the outcome, {name!r}. "
                "To choose a predictor's reference level, make it the first category"
            )
        return self.family.among(classes, references.get(name, references.get("y")), self._outcome)

    @property
    def _outcome(self) -> str:
        """What messages call y."""
        return f"y (column {self.roles['y']!r})" if self.roles["y"] else "y"

    def require_rows(self) -> None:
        if not self.n_rows:
            reason = f": {counted(self.dropped, 'row')} with missing values had to go" if self.dropped else ""
            reason += f", and there is no value at all in {listing(sorted(self.blank))}" if self.blank else ""
            raise ValueError(f"X has no rows to fit, or none with a weight (sample_weight, trials) above zero{reason}")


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
