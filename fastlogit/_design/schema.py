"""What all the batches hold between them, and the encoding and classes that follow from it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._errors import counted, listing
from .._input.batch import Batch
from .._input.columns import Factor, match, plain
from .._input.counts import has_fraction
from .._input.levels import Levels
from ..backends.rows import Design
from .encoding import Encoding, Feature, spread_rows

# A column this many median deviations from zero, which is ten standard ones, loses two digits unless it is centred.
_OFF_CENTRE = 15


@dataclass
class Survey:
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
    def of(cls, batch: Batch) -> Survey:
        y, predictors = batch.roles["y"], batch.predictors
        labels = Levels.of(y) if isinstance(y, Factor) else None
        roles = {role: batch.names.get(role) for role in batch.roles}
        survey = cls(batch.n_rows, batch.dropped, set(batch.blank), 0, roles, labels, batch.has_faulty_roles())
        if not survey.faulty and (weights := batch.numbers("sample_weight")) is not None:
            survey.has_fractional_weights = has_fraction(weights)
        if isinstance(predictors, Design):
            survey.stored, survey.width = predictors.stored, predictors.width - 1
            survey.on_device, survey.off_centre = predictors.on_device, _off_centre(predictors)
            return survey
        survey.stored = batch.n_rows * len(predictors)
        survey.columns = {name: Levels.of(one) if isinstance(one, Factor) else None for name, one in predictors.items()}
        survey.faulty |= any(levels and levels.rows.total() < batch.n_rows for levels in survey.columns.values())
        return survey

    def add(self, other: Survey) -> Survey:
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
            if len(self.labels.rows) > 100_000:  # stop before a stream of distinct values fills the memory
                self.classes(None)
        for name, theirs in (other.columns or {}).items():
            self._add_column(name, theirs)
        return self

    def _add_column(self, name: str, theirs: Levels | None) -> None:
        assert self.columns is not None
        ours = self.columns[name]
        if ours and theirs:
            ours.add(theirs)
            if len(ours.rows) > 1_000_000 and not ours.declared:
                ours.require_categories(name, self.n_rows)
        elif (ours and ours.rows) or (theirs and theirs.rows):
            raise ValueError(f"column {name!r} is numeric in some partitions and text in others")
        else:
            self.columns[name] = None

    def encoding(self, is_penalised: bool, fit_intercept: bool) -> Encoding:
        """Under a penalty no factor has a reference level. With no intercept the first has none, as in R."""
        if self.columns is None:
            return Encoding(None, self.width, tuple(sorted(self.off_centre)))
        for name, levels in self.columns.items():
            if levels and not levels.declared and self.labels:  # with trials, one row a level is natural
                levels.require_categories(name, self.n_rows)
        factors = [name for name, levels in self.columns.items() if levels]
        with_reference = set() if is_penalised else set(factors if fit_intercept else factors[1:])
        return Encoding.of_features(
            tuple(
                Feature(name, tuple(levels.in_order()), name in with_reference) if levels else Feature(name)
                for name, levels in self.columns.items()
            )
        )

    def classes(self, positive: Any) -> tuple[Any, Any]:
        """(non-event, event)."""
        if self.labels is None:
            if positive not in (None, 1):
                raise ValueError(f"positive={positive!r} has no meaning with trials, where y counts the events")
            return 0, 1
        found = self.labels.in_order()
        name = f"y (column {self.roles['y']!r})" if self.roles["y"] else "y"
        if (positive is None or len(found) != 2) and not self.labels.declared and are_proportions(found):
            labels = ". If they are only labels, name the event with positive=" if len(found) == 2 else ""
            raise ValueError(
                f"{name} holds proportions ({listing(found, 3)}), not two classes; "
                f"pass trials, with y as the count of events (the proportion times the trials){labels}"
            )
        if len(found) != 2:
            hint = "; if it counts events, pass trials" if len(found) > 2 and not isinstance(found[-1], str) else ""
            classes = "only one class" if len(found) == 1 else f"{len(found):,} classes"
            raise ValueError(f"{name} must have two classes, but has {classes}: {listing(map(repr, found))}{hint}")
        if not all(isinstance(label, str) or np.isfinite(label) for label in found):
            raise ValueError(f"{name} has an infinite value among its labels: {listing(found)}")
        if positive is None:
            return found[0], found[1]
        if (event := match([plain(positive)], found)[0]) < 0:
            raise ValueError(f"positive={positive!r} is not a class of {name}, which has {listing(map(repr, found))}")
        return found[1 - event], found[event]

    def require_rows(self) -> None:
        if not self.n_rows:
            reason = f": {counted(self.dropped, 'row')} with missing values had to go" if self.dropped else ""
            reason += f", and there is no value at all in {listing(sorted(self.blank))}" if self.blank else ""
            raise ValueError(f"X has no rows to fit, or none with a weight (sample_weight, trials) above zero{reason}")


def are_proportions(labels: list[Any]) -> bool:
    """Whether all are numbers from 0 to 1, and some lie between. Codes such as -0.5 and 0.5 are labels."""
    in_range = all(not isinstance(label, str) and 0 <= label <= 1 for label in labels)
    return in_range and any(0 < label < 1 for label in labels)


def _off_centre(design: Design) -> set[int]:
    """Sparse columns that are really dense and far from zero, such as a year. They need centring."""
    if design.sparse is None or not design.n_rows:
        return set()
    probe = design.sparse[spread_rows(design.n_rows)]
    columns, counts = np.unique(probe.indices, return_counts=True)
    full = columns[counts == probe.shape[0]]
    if not full.size:
        return set()
    values = probe[:, full].toarray()
    with np.errstate(all="ignore"):
        middle = np.median(values, axis=0)  # a far-out value must not hide where the others lie
        return set(full[np.abs(middle) > _OFF_CENTRE * np.median(np.abs(values - middle), axis=0)].tolist())
