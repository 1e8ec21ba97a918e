"""Finding the groups whose coefficients have the same names as the others', but another meaning."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from .._input.batch import Batch
from .._input.columns import Column, as_factor
from .._input.levels import Levels
from .._model.fitted import Fitted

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
