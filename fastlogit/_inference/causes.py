"""Saying in the caller's own words what separates the classes."""

from __future__ import annotations

import json
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from .._design.dataset import Dataset, Part
from .._design.prepare import Prepared
from .._errors import counted, listing
from .._estimate.maximum import Estimate
from .._estimate.separation import find_separation, without_separated_rows
from ..backends.rows import Array

_MOST_FINDINGS = 8


class _Cause(NamedTuple):
    condition: str
    valueless: str  # the same, with no value of a numeric column
    weight: float  # of the rows that meet it
    all_events: bool  # or else none
    is_reference: bool = False


def describe_separation(
    prepared: Prepared, estimate: Estimate, undetermined: tuple[str, ...], signs: Array
) -> tuple[str, str]:
    """With the training values at which the classes part, and without them."""
    names, data, tied = prepared.encoding.names_by_position(), prepared.data, estimate.problem.data
    if prepared.has_survey_weights:  # these count nothing, so count the rows
        data, tied = data.derive(_unweighted), tied.derive(_unweighted) if tied.totals.n_rows else tied
        prepared = replace(prepared, data=data)
    unit = "trial" if "trials" in prepared.roles else "row"
    causes = sorted([*_pure_levels(prepared), *_pure_ranges(prepared, signs, names)], key=_others_last)
    separated, combination = data.totals.weight - tied.totals.weight, []
    if sum(cause.weight for cause in causes) < separated * (1 - 1e-9):
        columns = listing(names[position] for position in _fewest_columns(estimate))
        rows = f"{separated:,.10g} of {counted(data.totals.weight, unit)}"
        combination.append(f"a combination of {columns} predicts the outcome perfectly in {rows}")
    infinite = [names[position] for position in prepared.encoding.positions if signs[position]]
    # Where every row is separated, no other reference would do better.
    references = [cause.condition for cause in causes if cause.is_reference and tied.totals.n_rows]
    rest = _consequences(infinite, undetermined, references)

    def message(conditions: list[str]) -> str:
        findings = [
            f"{condition} has {counted(cause.weight * cause.all_events, 'event')} in {counted(cause.weight, unit)}"
            for condition, cause in zip(conditions, causes, strict=True)
        ] + combination
        if len(findings) > _MOST_FINDINGS:
            findings[_MOST_FINDINGS - 1 :] = [f"and {len(findings) - _MOST_FINDINGS + 1} more"]
        return f"Separation: {'; '.join(findings)}. {rest}"

    return message([cause.condition for cause in causes]), message([cause.valueless for cause in causes])


def _others_last(cause: _Cause) -> bool:
    return not cause.is_reference


def _unweighted(part: Part) -> Part:
    return part.reweighted((part.rows.weights() > 0) * (1.0 if part.trials is None else part.trials), None)


def _consequences(infinite: list[str], undetermined: tuple[str, ...], references: list[str]) -> str:
    sentences = [f"No finite estimate exists for {listing(infinite)}."]
    if undetermined:
        sentences.append(f"Even the sign of {listing(undetermined)} is undetermined.")
    if references:
        sentences.append(
            f"One cause is the reference level, {listing(references)}: no contrast with it is finite, "
            "so make a level with both outcomes the first category."
        )
    remedy = "For finite estimates use firth=True or a penalty (alpha > 0), or merge or drop what separates."
    return " ".join([*sentences, remedy])


def _pure_levels(prepared: Prepared) -> Iterator[_Cause]:
    data, encoding = prepared.data, prepared.encoding
    factors = [(feature, span) for feature, span in encoding.spans() if feature.levels and feature.terms]
    if not factors:
        return
    tallies = data.add_up(_tally_levels)
    for feature, span in factors:
        tally = tallies[:, encoding.positions[span] - data.n_dense]
        tally = np.column_stack([tallies[:, 0] - tally.sum(1), tally]) if feature.has_reference else tally
        for level, (weight, event_rows, non_event_rows) in zip(feature.levels or (), tally.T, strict=True):
            if bool(event_rows) != bool(non_event_rows):
                is_reference = feature.has_reference and level == (feature.levels or ())[0]
                condition = f"{feature.name} = {json.dumps(level, ensure_ascii=False)}"
                yield _Cause(condition, condition, weight, bool(event_rows), is_reference)


def _tally_levels(part: Part) -> Array:
    """Weight, rows with an event and rows with a non-event: in all, then for each indicator."""
    weight, outcome = part.rows.weights(), part.rows.outcome
    measures = (weight, 1.0 * ((weight > 0) & (outcome > 0)), 1.0 * ((weight > 0) & (outcome < 1)))
    return np.array([np.r_[measure.sum(), part.rows.design.sparse.T @ measure] for measure in measures])


def _pure_ranges(prepared: Prepared, signs: Array, names: list[str]) -> Iterator[_Cause]:
    """Numeric columns on which the two classes do not overlap."""
    data = prepared.data
    numeric = data.width if prepared.encoding.features is None else 1 + data.n_dense
    positions = 1 + np.flatnonzero(signs[1:numeric])
    if not positions.size:
        return
    ends = reduce(np.maximum, data.parts.map(_class_ends, positions))
    (lowest_non_event, highest_non_event), (lowest_event, highest_event) = ends * np.array([[-1], [1]])
    for events_above, floor, ceiling in (
        (True, lowest_event, highest_non_event),
        (False, lowest_non_event, highest_event),
    ):
        if (apart := ceiling <= floor).any():
            weights = data.add_up(_weights_beyond, positions[apart], floor[apart], ceiling[apart])
            for position, low, high, below, above in zip(
                positions[apart], floor[apart], ceiling[apart], *weights, strict=True
            ):
                if above:
                    yield _beyond(names[position], ">", high, above, events_above)
                if below:
                    yield _beyond(names[position], "<", low, below, not events_above)


def _beyond(name: str, comparison: str, value: float, weight: float, all_events: bool) -> _Cause:
    condition, end = f"{name} {comparison} {value:.10g}", "upper" if comparison == ">" else "lower"
    is_private = value not in (0, 1)  # an indicator's values are nobody's own
    return _Cause(condition, f"the {end} range of {name}" if is_private else condition, weight, all_events)


def _cells(part: Part, positions: Array) -> Iterator[tuple[slice, Array]]:
    """Some columns as they are, a run of rows at a time."""
    design = part.rows.design
    step = max(1, (1 << 18) // positions.size)
    for start in range(0, design.n_rows, step):
        piece = design.take(slice(start, start + step)).select(positions)
        blocks = [np.asarray(piece.dense), *([] if piece.sparse is None else [piece.sparse.toarray()])]
        yield slice(start, start + step), np.hstack(blocks, dtype=np.float64)


def _class_ends(part: Part, positions: Array) -> Array:
    """For non-events then events, minus the least and the greatest value of each column."""
    ends, weighty = np.full((2, 2, positions.size), -np.inf), part.rows.weights() > 0
    for run, cells in _cells(part, positions):
        for place, present in enumerate((part.rows.outcome[run] < 1, part.rows.outcome[run] > 0)):
            values = cells.compress(present & weighty[run], axis=0)
            ends[place] = np.maximum(ends[place], [-values.min(0, initial=np.inf), values.max(0, initial=-np.inf)])
    return ends


def _weights_beyond(part: Part, positions: Array, floor: Array, ceiling: Array) -> Array:
    weight = part.rows.weights()
    runs = _cells(part, positions)
    return np.sum([[weight[run] @ (cells < floor), weight[run] @ (cells > ceiling)] for run, cells in runs], axis=0)


def _fewest_columns(estimate: Estimate) -> list[int]:
    """A short list of columns that separate as many rows as all do. None of the last dozen can be spared."""
    problem, separation = estimate.whole, estimate.separation
    assert separation is not None
    always = [0] if problem.has_intercept else []
    importance = np.abs(separation.direction * separation.scale)
    ranked = [int(entry) for entry in np.argsort(-importance) if importance[entry] and entry not in always]

    def suffice(entries: list[int]) -> bool:
        kept = np.sort([*always, *entries])
        fewer = problem.restricted(kept)
        found = find_separation(fewer, separation.direction[kept], separation.scale[kept])
        if found is None:
            return False
        tied: Dataset = fewer.data.derive(without_separated_rows, fewer.theta(found.direction), fewer.centre)
        return tied.totals.n_rows <= estimate.problem.data.totals.n_rows

    chosen = ranked[: 1 + bisect_left(range(1, len(ranked)), True, key=lambda count: suffice(ranked[:count]))]
    for entry in chosen[-2:-14:-1]:
        if suffice(others := [other for other in chosen if other != entry]):
            chosen = others
    return sorted(problem.free[chosen].tolist())
