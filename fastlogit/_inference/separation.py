"""Saying in the caller's own words what separates the classes, and what that does to the coefficients."""

from __future__ import annotations

import json
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from .._design.dataset import WEIGHT_ROUNDING, Dataset, Part
from .._design.free import Free
from .._design.terms import Variable
from .._errors import advice, counted, keyword, listing, option
from .._estimate.maximum import Estimate
from .._estimate.rank import narrowed
from .._estimate.separation.search import find_separation, without_separated_rows
from .._families.layout import Layout
from .._families.multinomial import name_classes
from .._prepare import Prepared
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
    columns = np.setdiff1d(np.flatnonzero(signs) // data.n_predictors, np.concatenate([[0], *levels]))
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


_MOST_SURELY_SETTLED = 100  # infinite coefficients. With more, the work allowed for their signs may run out


def lost_estimates(prepared: Prepared, free: Free, signs: Array, undetermined: tuple[str, ...]) -> list[str]:
    """``free`` holds the coefficients that are not aliased."""
    term, n_infinite = "unpenalised term" if any(prepared.multipliers or ()) else "term", int(np.count_nonzero(signs))
    sentence = f"No finite estimate exists for {prepared.layout.describe_infinite(free, signs, term)}."
    if not undetermined:
        return [sentence]
    if n_infinite > _MOST_SURELY_SETTLED:
        return [sentence, f"For {len(undetermined):,} of these, even the sign is undetermined, or could not be proved."]
    return [sentence, prepared.layout.describe_signs(undetermined, n_infinite)]


def poor_references(layout: Layout, overlap: Dataset, levels: list[str], chooser: str) -> list[str]:
    """``levels`` are the reference levels that lack an outcome, and ``chooser`` is the option for them."""
    if not overlap.totals.n_rows:  # where every row is separated, no other reference would do better
        return []
    sentences, cause = [], f"One cause is the reference level{'s' * (len(levels) > 1)}, {listing(levels)}"
    how = advice("level", f"with {chooser}")
    if levels:
        sentences += [f"{cause}{overlap.family.words.other_level}, {how}."]
    if (reference := overlap.family.reference) is not None and not overlap.totals.class_weights[reference]:
        label, remedy = layout.classes[reference], advice("reference", f", so choose another with {chooser}")
        sentences += [f"The reference class, {label!r}, is told apart from all the others{remedy}."]
    return sentences


_MOST_SPARED = 12  # columns that are tried for being needless, at a search for separation each
# Coefficients. With more, those searches would take longer than the fit, and the list would be too long to show.
_MOST_SEARCHED = 80


def describe_separation(
    prepared: Prepared, estimate: Estimate, undetermined: tuple[str, ...], signs: Array
) -> tuple[str, str]:
    """With the training values at which the classes part, and without them."""
    layout, data, overlap = prepared.layout, prepared.data, estimate.problem.data
    if prepared.has_survey_weights:  # these count nothing, so count the rows
        data = data.derive(Part.unweighted)
        overlap = overlap.derive(Part.unweighted) if overlap.totals.n_rows else overlap
    unit = "trial" if "trials" in prepared.roles else "row"
    groups, most = pure_groups(data, layout, signs), data.family.words.most_findings
    if not overlap.totals.n_rows and len(groups) > most and any(group.has.sum() > 1 for group in groups):
        groups = []  # so many that only lack some class would hide that all is separated
    combination = _combination(layout, estimate, data, overlap, groups, unit)
    references = [group.condition for group in groups if group.is_reference]
    describe = partial(data.family.describe_group, layout.classes)
    losses = lost_estimates(prepared, estimate.whole.free, signs, undetermined)

    def message(conditions: list[str], spell: Callable[..., str]) -> str:
        consequences = " ".join(losses + poor_references(layout, overlap, references, spell("reference")))
        pairs = zip(conditions, groups, strict=True)
        findings = [f"{condition} has {describe(group.has, group.weight, unit)}" for condition, group in pairs]
        findings += combination
        if len(findings) > most:
            findings[most - 1 :] = [f"and {len(findings) - most + 1} more"]
        remedy = f"For finite estimates use {data.family.remedy(spell)} (alpha > 0), or merge or drop what separates."
        return f"Separation: {'; '.join(findings)}. {consequences} {advice('separation', remedy)}"

    with_values = message([group.condition for group in groups], option)
    return with_values, message([group.valueless for group in groups], keyword)


def _combination(
    layout: Layout, estimate: Estimate, data: Dataset, overlap: Dataset, groups: list[PureGroup], unit: str
) -> list[str]:
    """What is left to say, if the groups do not account for all that is separated."""
    rivals = layout.n_rivals
    left = overlap.add_up(_weight_of_comparisons) if overlap.totals.n_rows else 0.0
    separated = rivals * data.totals.weight - left
    if sum(group.weight * np.count_nonzero(~group.has) for group in groups) >= separated * (1 - WEIGHT_ROUNDING):
        return []
    columns, total = listing(layout.terms.design_names()[_fewest_columns(estimate)]), counted(data.totals.weight, unit)
    affected = _partly_separated(data, overlap) if left else data.totals.weight
    if np.isclose(rivals * affected, separated, WEIGHT_ROUNDING, WEIGHT_ROUNDING * data.totals.weight):
        return [f"a combination of {columns} predicts the outcome perfectly in {separated / rivals:,.10g} of {total}"]
    is_apart = overlap.totals.class_weights == 0
    if np.isclose(left, data.totals.class_weights[~is_apart].sum() * (rivals - is_apart.sum()), WEIGHT_ROUNDING, 0):
        return [f"a combination of {columns} tells {name_classes(layout.classes, is_apart)} apart from the others"]
    return [f"a combination of {columns} rules out some class in {affected:,.10g} of {total}"]


def _weight_of_comparisons(part: Part) -> float:
    return float(part.rows.weights() @ _rivals(part))


def _rivals(part: Part) -> Array:
    """The comparisons that each row has left."""
    return np.asarray(np.logical_or(*part.comparisons.sides()).reshape(part.rows.design.n_rows, -1).sum(axis=1))


def _partly_separated(data: Dataset, overlap: Dataset) -> float:
    return float(data.totals.weight - overlap.add_up(_weight_with_every_rival))


def _weight_with_every_rival(part: Part) -> float:
    return float(part.rows.weights() @ (_rivals(part) == part.family.n_classes - 1))


def _fewest_columns(estimate: Estimate) -> list[int]:
    """A short list of columns that separate as many rows as all do."""
    problem, separation = narrowed(estimate.whole), estimate.separation
    assert separation is not None
    columns, overlap = estimate.whole.free.columns, estimate.problem.data
    importance = np.bincount(columns, np.abs(separation.direction * separation.scale))
    ranked = [int(column) for column in np.argsort(-importance) if importance[column] and column]
    n_overlapping, most = _count_comparisons(overlap), _MOST_SEARCHED // (overlap.family.n_classes - 1) - 1

    def suffice(chosen: list[int]) -> bool:
        fewer = problem.restricted(kept := np.flatnonzero(np.isin(columns, [0, *chosen])))
        found = find_separation(fewer, separation.direction[kept], separation.scale[kept])
        if found is None:
            return False
        left = fewer.data.derive(without_separated_rows, fewer.free.expand(found.direction))
        return _count_comparisons(left) <= n_overlapping

    if len(ranked) > most and (most < 1 or not suffice(ranked[:most])):
        return ranked
    counts = range(1, min(most, len(ranked)))
    chosen = ranked[: 1 + bisect_left(counts, True, key=lambda count: suffice(ranked[:count]))]
    for column in chosen[-2::-1][:_MOST_SPARED]:
        if suffice(others := [other for other in chosen if other != column]):
            chosen = others
    return sorted(chosen)


def _count_comparisons(data: Dataset) -> int:
    return sum(int(rivals.sum()) for rivals in data.map(_rivals)) if data.totals.n_rows else 0
