"""Saying in the caller's own words what separates the classes."""

from __future__ import annotations

import json
from bisect import bisect_left
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from .._design.dataset import WEIGHT_ROUNDING, Dataset
from .._design.part import Part
from .._design.prepare import Prepared
from .._design.terms import Terms
from .._errors import counted, keyword, listing, option
from .._estimate.maximum import Estimate
from .._estimate.separation import find_separation, without_separated_rows
from .._estimate.wide import narrowed
from ..backends.arrays import Array

_MOST_FINDINGS = 8  # in one warning, which should still be read
_MOST_SPARED = 12  # columns that are tried for being needless, at a search for separation each


class _Cause(NamedTuple):
    condition: str
    valueless: str  # the same, with no value of a numeric column
    weight: float  # of the rows that meet it
    is_high: bool  # the side that they are all on
    is_reference: bool = False


def describe_separation(
    prepared: Prepared, estimate: Estimate, undetermined: tuple[str, ...], signs: Array
) -> tuple[str, str]:
    """With the training values at which the classes part, and without them."""
    terms, data, tied = prepared.terms, prepared.data, estimate.problem.data
    if prepared.has_survey_weights:  # these count nothing, so count the rows
        data, tied = data.derive(Part.unweighted), tied.derive(Part.unweighted) if tied.totals.n_rows else tied
    unit = "trial" if "trials" in prepared.roles else "row"
    causes = sorted([*_pure_levels(data, terms), *_pure_ranges(data, terms, signs)], key=_others_last)
    separated, combination = data.totals.weight - tied.totals.weight, []
    if sum(cause.weight for cause in causes) < separated * (1 - WEIGHT_ROUNDING):
        columns = listing(terms.design_names()[_fewest_columns(estimate)])
        rows = f"{separated:,.10g} of {counted(data.totals.weight, unit)}"
        combination.append(f"a combination of {columns} predicts the outcome perfectly in {rows}")
    # Where every row is separated, no other reference would do better.
    references = [cause.condition for cause in causes if cause.is_reference and tied.totals.n_rows]
    consequences = _consequences(terms.named(signs), undetermined, references)

    def message(conditions: list[str], firth: str) -> str:
        findings = [
            f"{condition} has {data.family.describe_side(cause.is_high, cause.weight, unit)}"
            for condition, cause in zip(conditions, causes, strict=True)
        ] + combination
        if len(findings) > _MOST_FINDINGS:
            findings[_MOST_FINDINGS - 1 :] = [f"and {len(findings) - _MOST_FINDINGS + 1} more"]
        remedy = f"For finite estimates use {firth} or a penalty (alpha > 0), or merge or drop what separates."
        return f"Separation: {'; '.join(findings)}. {consequences} {remedy}"

    with_values = message([cause.condition for cause in causes], option("firth", True))
    return with_values, message([cause.valueless for cause in causes], keyword("firth", True))


def _others_last(cause: _Cause) -> bool:
    return not cause.is_reference


def _consequences(infinite: tuple[str, ...], undetermined: tuple[str, ...], references: list[str]) -> str:
    sentences = [f"No finite estimate exists for {listing(infinite)}."]
    if undetermined:
        sentences.append(f"Even the sign of {listing(undetermined)} is undetermined.")
    if references:
        sentences.append(
            f"One cause is the reference level, {listing(references)}: no contrast with it is finite, "
            "so make a level with both outcomes the first category."
        )
    return " ".join(sentences)


def _pure_levels(data: Dataset, terms: Terms) -> Iterator[_Cause]:
    tallies = data.add_up(_tally) if (factors := terms.factors()) else np.empty(0)
    for term, columns in factors:
        tally = np.vstack([tallies[0] - tallies[columns].sum(0), tallies[columns]])[not term.has_reference :]
        first = tally[:, 1:].any(axis=1).argmax()  # in a fold, the table's first level may have no rows
        for place, (level, (weight, low_rows, high_rows)) in enumerate(zip(term.levels or (), tally, strict=True)):
            if bool(low_rows) != bool(high_rows):
                condition = f"{term.name} = {json.dumps(level, ensure_ascii=False)}"
                yield _Cause(condition, condition, weight, bool(high_rows), term.has_reference and place == first)


def _tally(part: Part) -> Array:
    """Each column's sums of the weights, of the rows on the low side, and of those on the high side."""
    weight = part.rows.weights()
    return part.transposed_times(np.column_stack([weight, *(part.family.sides(part.rows.outcome) & (weight > 0))]))


def _pure_ranges(data: Dataset, terms: Terms, signs: Array) -> Iterator[_Cause]:
    """Numeric columns on which the two sides do not overlap."""
    levels = [columns for _, columns in terms.factors()]
    columns, names = np.setdiff1d(np.flatnonzero(signs), np.concatenate([[0], *levels])), terms.design_names()
    if not columns.size:
        return
    ends = reduce(np.maximum, data.map(_ends, columns))
    (least_low, most_low), (least_high, most_high) = ends * np.array([[-1], [1]])
    for high_is_above, floor, ceiling in ((True, least_high, most_low), (False, least_low, most_high)):
        if (apart := ceiling <= floor).any():
            limits = (columns[apart], floor[apart], ceiling[apart])
            for column, low, high, below, above in zip(*limits, *data.add_up(_weights_beyond, *limits), strict=True):
                if above:
                    yield _beyond(names[column], ">", high, above, high_is_above)
                if below:
                    yield _beyond(names[column], "<", low, below, not high_is_above)


def _beyond(name: str, comparison: str, value: float, weight: float, is_high: bool) -> _Cause:
    condition, end = f"{name} {comparison} {value:.10g}", "upper" if comparison == ">" else "lower"
    is_private = value not in (0, 1)  # an indicator's values are nobody's own
    return _Cause(condition, f"the {end} range of {name}" if is_private else condition, weight, is_high)


def _cells(part: Part, columns: Array) -> Iterator[tuple[slice, Array]]:
    return ((run, matrix.toarray()[:, 1:]) for run, matrix in part.runs(columns.size, columns))


def _ends(part: Part, columns: Array) -> Array:
    """For the rows of each side, minus the least and the greatest value of each column."""
    ends, weighty = np.full((2, 2, columns.size), -np.inf), part.rows.weights() > 0
    for run, cells in _cells(part, columns):
        for place, present in enumerate(part.family.sides(part.rows.outcome[run])):
            values = cells.compress(present & weighty[run], axis=0)
            ends[place] = np.maximum(ends[place], [-values.min(0, initial=np.inf), values.max(0, initial=-np.inf)])
    return ends


def _weights_beyond(part: Part, columns: Array, floor: Array, ceiling: Array) -> Array:
    weight, runs = part.rows.weights(), _cells(part, columns)
    return np.sum([[weight[run] @ (cells < floor), weight[run] @ (cells > ceiling)] for run, cells in runs], axis=0)


def _fewest_columns(estimate: Estimate) -> list[int]:
    """A short list of columns that separate as many rows as all do."""
    problem, separation = narrowed(estimate.whole), estimate.separation
    assert separation is not None
    always = [0] if problem.free.has_intercept else []
    importance = np.abs(separation.direction * separation.scale)
    ranked = [int(entry) for entry in np.argsort(-importance) if importance[entry] and entry not in always]

    def suffice(entries: list[int]) -> bool:
        kept = np.sort([*always, *entries])
        fewer = problem.restricted(kept)
        found = find_separation(fewer, separation.direction[kept], separation.scale[kept])
        if found is None:
            return False
        tied = fewer.data.derive(without_separated_rows, fewer.free.expand(found.direction))
        return tied.totals.n_rows <= estimate.problem.data.totals.n_rows

    chosen = ranked[: 1 + bisect_left(range(1, len(ranked)), True, key=lambda count: suffice(ranked[:count]))]
    for entry in chosen[-2::-1][:_MOST_SPARED]:
        if suffice(others := [other for other in chosen if other != entry]):
            chosen = others
    return sorted(estimate.whole.free.columns[chosen].tolist())
