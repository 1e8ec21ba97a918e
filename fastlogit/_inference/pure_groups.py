"""Groups of rows that a single column picks out, and in which some outcome never occurs."""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from .._design.dataset import Dataset
from .._design.part import Part
from .._design.variables import Variable
from .._families.layout import Layout
from ..backends.arrays import Array


class PureGroup(NamedTuple):
    condition: str
    valueless: str  # the same, with no value of a numeric column
    weight: float  # of the rows that meet it
    has: Array  # a mask of the outcomes that occur in them: see `Comparisons.outcomes`
    is_reference: bool = False


def pure_groups(data: Dataset, layout: Layout, signs: Array) -> list[PureGroup]:
    """Reference levels come first."""
    groups = {group.condition: group for group in (*_pure_levels(data, layout), *_pure_ranges(data, layout, signs))}
    return sorted(groups.values(), key=lambda group: not group.is_reference)


def _pure_levels(data: Dataset, layout: Layout) -> Iterator[PureGroup]:
    for term, _, tally in _level_tallies(data, layout.terms.factors()):
        occurs = tally[:, 1:] > 0
        first = occurs.any(axis=1).argmax()  # in a fold, the table's first level may have no rows
        for place, (level, weight, has) in enumerate(zip(term.levels or (), tally[:, 0], occurs, strict=True)):
            if has.any() and (has != occurs.any(axis=0)).any():
                condition = f"{term.name} = {json.dumps(level, ensure_ascii=False)}"
                yield PureGroup(condition, condition, weight, has, term.has_reference and place == first)


def exclusions(data: Dataset, factors: list[tuple[Variable, Array]]) -> Array | None:
    """(columns, outcomes): its product with a row counts the row's levels at which each outcome never occurred.

    None unless two factors have such levels, which is what it takes to exclude every outcome from some row.
    """
    counts, n_factors = np.zeros((data.width, data.family.n_classes)), 0
    for factor, columns, tally in _level_tallies(data, factors if factors[1:] else []):
        is_absent = (tally[:, 1:] == 0) & tally[:, 1:].any(axis=1, keepdims=True)
        at_reference = 1.0 * is_absent[0] * factor.has_reference
        counts[0] += at_reference
        counts[columns] = is_absent[factor.has_reference :] - at_reference
        n_factors += is_absent.any()
    return counts if n_factors > 1 else None


def _level_tallies(data: Dataset, factors: list[tuple[Variable, Array]]) -> Iterator[tuple[Variable, Array, Array]]:
    """Each factor and its columns, with a row of `_tally` for every level, the reference included."""
    tallies = data.add_up(_tally) if factors else np.empty(0)
    for factor, columns in factors:
        with_rest = np.vstack([tallies[0] - tallies[columns].sum(0), tallies[columns]])
        yield factor, columns, with_rest[not factor.has_reference :]


def _tally(part: Part) -> Array:
    """Each column's sum of the weights, and then of the rows with each outcome."""
    weight, masks = part.rows.weights(), part.comparisons.outcomes()
    return part.transposed_times(np.column_stack([weight, *(masks & (weight > 0))]))


def _pure_ranges(data: Dataset, layout: Layout, signs: Array) -> Iterator[PureGroup]:
    """Numeric columns on which some outcomes do not overlap the others."""
    levels, names = [columns for _, columns in layout.terms.factors()], layout.terms.design_names()
    columns = np.setdiff1d(np.flatnonzero(signs) // data.depth, np.concatenate([[0], *levels]))
    if not columns.size:
        return
    ends = reduce(np.maximum, data.map(_ends, columns))
    gaps = [(column, *gap) for at, column in enumerate(columns) for gap in _gaps(-ends[:, 0, at], ends[:, 1, at])]
    if not gaps:
        return
    places, ceilings, floors, lower, upper = map(np.array, zip(*gaps, strict=True))
    below, above = data.add_up(_weights_beyond, places, floors, ceilings)
    for at, name in enumerate(names[places]):
        if above[at]:
            yield _beyond(name, ">", ceilings[at], above[at], upper[at])
        if below[at]:
            yield _beyond(name, "<", floors[at], below[at], lower[at])


def _gaps(least: Array, most: Array) -> Iterator[tuple[float, float, Array, Array]]:
    """From each outcome's range in a column: where each gap starts and ends, and masks of the outcomes beyond it."""
    order = [place for place in np.lexsort((most, least)) if least[place] <= most[place]]
    gaps = ((most[order[:count]].max(), least[order[count]]) for count in range(1, len(order)))
    for ceiling, floor in dict.fromkeys(gaps):
        if ceiling <= floor:
            yield ceiling, floor, least < floor, most > ceiling


def _beyond(name: str, comparison: str, value: float, weight: float, has: Array) -> PureGroup:
    condition, end = f"{name} {comparison} {value:.10g}", "upper" if comparison == ">" else "lower"
    is_private = value not in (0, 1)  # an indicator's values are nobody's own
    return PureGroup(condition, f"the {end} range of {name}" if is_private else condition, weight, has)


def _cells(part: Part, columns: Array) -> Iterator[tuple[slice, Array]]:
    distinct, places = np.unique(columns, return_inverse=True)
    return ((run, matrix.toarray()[:, 1 + places]) for run, matrix in part.runs(columns.size, distinct))


def _ends(part: Part, columns: Array) -> Array:
    """For the rows with each outcome, minus the least and the greatest value of each column."""
    ends, weighty = np.full((part.family.n_classes, 2, columns.size), -np.inf), part.rows.weights() > 0
    for run, cells in _cells(part, columns):
        for place, present in enumerate(part.comparisons.outcomes(run)):
            values = cells.compress(present & weighty[run], axis=0)
            ends[place] = np.maximum(ends[place], [-values.min(0, initial=np.inf), values.max(0, initial=-np.inf)])
    return ends


def _weights_beyond(part: Part, columns: Array, floor: Array, ceiling: Array) -> Array:
    weight, runs = part.rows.weights(), _cells(part, columns)
    return np.sum([[weight[run] @ (cells < floor), weight[run] @ (cells > ceiling)] for run, cells in runs], axis=0)
