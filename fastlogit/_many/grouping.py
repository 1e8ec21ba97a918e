"""Sorting rows into the groups that ``by`` gives, and what the whole table means for each group."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._errors import option
from .._input.batch import BY, Batch, fault_error, nested, sampling_units, stratum_sizes
from .._input.columns import Column, Factor, Levels, as_factor, is_missing
from .._input.usable import has_fraction, with_rounded_counts
from .._model.fitted import Fitted
from .._options import SECOND_CLUSTER, Options
from .._prepare import Prepared
from ..backends.arrays import Array


class Grouping(NamedTuple):
    keys: list[Any]  # in order; tuples if there were several columns
    order: Array  # the rows, group by group
    bounds: Array  # where each group starts in that order, and where the last ends

    @classmethod
    def of(cls, batch: Batch, may_drop: bool) -> Grouping:
        """A row with no group is left out if that is allowed."""
        factors: list[Any] = [batch.roles[role] for role in BY if role in batch.roles]
        gaps = {role: int(is_missing(batch.roles[role]).sum()) for role in BY if role in batch.roles}
        if any(gaps.values()) and not may_drop:
            faults: Any = {(batch.describe(role), "missing"): count for role, count in gaps.items() if count}
            raise fault_error(faults, f"leave those rows out with {option('missing', 'drop')}")
        ranked = [_ranked(factor) for factor in factors]
        order = np.lexsort([one.codes for one in ranked[::-1]])
        if any(gaps.values()):
            order = order[np.logical_and.reduce([one.codes[order] >= 0 for one in ranked])]
        if not order.size:
            raise ValueError("X has no rows to fit")
        is_new = np.logical_or.reduce([np.diff(one.codes[order]) != 0 for one in ranked])
        starts = np.r_[0, 1 + np.flatnonzero(is_new)]
        labels = [[one.levels[code] for code in one.codes[order[starts]].tolist()] for one in ranked]
        return cls(labels[0] if len(labels) == 1 else list(zip(*labels, strict=True)), order, np.r_[starts, order.size])

    def rows(self, batch: Batch, group: int) -> Batch:
        """With only their own levels, so that a group's time does not go by those of the others."""
        own = batch.take(self.order[self.bounds[group] : self.bounds[group + 1]])
        predictors = _with_own_levels(own.predictors) if isinstance(own.predictors, dict) else own.predictors
        return replace(own, predictors=predictors, roles=_with_own_levels(own.roles))

    def members(self) -> Array:
        """The group of each row in the `order`."""
        return np.repeat(np.arange(len(self.keys), dtype=np.int32), np.diff(self.bounds))


def without_groups(batch: Batch) -> Batch:
    return replace(batch, roles={role: column for role, column in batch.roles.items() if role not in BY})


def _with_own_levels(columns: Mapping[str, Column]) -> dict[str, Column]:
    return {name: _own_levels(one) if isinstance(one, Factor) else one for name, one in columns.items()}


def _own_levels(factor: Factor) -> Factor:
    used = np.unique(factor.codes[factor.codes >= 0])
    if used.size == len(factor.levels):
        return factor
    codes = np.where(factor.codes < 0, -1, used.searchsorted(factor.codes)).astype(np.int32)
    return replace(factor, levels=[factor.levels[code] for code in used.tolist()], codes=codes)


def _ranked(factor: Factor) -> Factor:
    """With its levels in order, and codes so small that NumPy sorts them by counting."""
    levels = Levels.of(factor).in_order()
    places = {level: place for place, level in enumerate(levels)}
    ranks = np.array([*(places.get(level, -1) for level in factor.levels), -1], np.min_scalar_type(-1 - len(levels)))
    return Factor(levels, ranks.take(factor.codes))


def with_settled_weights(batch: Batch, options: Options) -> Batch:
    """A fraction in any group's ``sample_weight`` makes the weights of every group survey weights."""
    batch = with_rounded_counts(batch)
    weights = batch.numbers("sample_weight")
    if weights is None or options.covariance == "classical" or not has_fraction(weights):
        return batch
    return replace(batch, roles=_as_survey(batch.roles), names=_as_survey(batch.names))


def _as_survey(by_role: Mapping[str, Any]) -> dict[str, Any]:
    return {"survey_weight" if role == "sample_weight" else role: value for role, value in by_role.items()}


def without_weightless(batch: Batch) -> Batch:
    """A row that stands for no observation is no row. One with events but no trials stays, to be refused."""
    weight, trials, events = batch.weight, batch.numbers("trials"), batch.numbers("y")
    is_empty = np.zeros(batch.n_rows, bool) if weight is None else weight == 0
    if trials is not None and events is not None:
        is_empty |= (trials == 0) & ~(np.abs(events) > 0)
    return batch.keep(~is_empty) if is_empty.any() else batch


def survey_sizes(batch: Batch) -> Mapping[Any, int] | None:
    """The sampling units in each stratum of the whole survey, or None if there is no survey."""
    if "survey_weight" not in batch.roles or SECOND_CLUSTER in batch.roles:
        return None
    roles, strata, cluster = dict(batch.roles), batch.roles.get("strata"), batch.roles.get("cluster")
    if isinstance(strata, Factor) and isinstance(cluster, Factor):
        roles["cluster"] = nested(strata, cluster)
    return stratum_sizes(sampling_units(roles, batch.n_rows))


def as_subpopulation(group: Prepared, sizes: Mapping[Any, int] | None) -> Prepared:
    """In each stratum that the group has, the units where it is absent count in its variance too."""
    if sizes is None or group.stratum_sizes is None:
        return group
    return replace(group, stratum_sizes={stratum: sizes[stratum] for stratum in group.stratum_sizes})


_OUTCOME = None  # its place among the names of the factors, where no column's name can clash with it


def other_references(models: Mapping[int, Fitted], batch: Batch) -> Iterator[tuple[int, str]]:
    """The groups that lack a reference level or class which another group has, each with its note."""
    own = {place: _references(model) for place, model in models.items()}
    used: defaultdict[str | None, set[Any]] = defaultdict(set)
    for references in own.values():
        for name, level in references.items():
            used[name].add(level)
    usual = {name: _first(_column(batch, name), levels) for name, levels in used.items() if len(levels) > 1}
    for place, references in own.items():
        found = [
            f"{name or 'the outcome'} is measured against {level!r}, as the group has no {usual[name]!r}"
            for name, level in references.items()
            if usual.get(name, level) != level
        ]
        if found:
            yield place, f"another reference: {', and '.join(found)}"


def other_events(models: Mapping[int, Fitted]) -> Iterator[tuple[int, str]]:
    """The groups whose two classes are not those of most groups, each with its note."""
    pairs = {place: model.classes for place, model in models.items() if model.family.reference is None}
    counts = Counter(pairs.values())
    for place, (other, event) in pairs.items():
        if 2 * counts[other, event] <= len(pairs):
            yield place, f"other classes: the event is {event!r} against {other!r}, which not all groups share"


def _references(model: Fitted) -> dict[str | None, Any]:
    """Under a penalty every level has a coefficient, but the odds ratios are still against the first."""
    variables = (variable for term in model.design_terms.table or () for variable in term.variables)
    references: dict[str | None, Any] = {
        one.columns[0]: one.levels[0] for one in variables if one.levels and (one.has_reference or model.record.alpha)
    }
    return references | {_OUTCOME: model.family.reference_class(model.classes)}


def _column(batch: Batch, name: str | None) -> Column:
    if name is _OUTCOME:
        return batch.roles["y"]
    assert isinstance(batch.predictors, dict)
    return batch.predictors[name]


def _first(column: Column, levels: set[Any]) -> Any:
    return next(level for level in Levels.of(as_factor(column)).in_order() if level in levels)
