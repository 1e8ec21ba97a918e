"""Saying in the caller's own words what separates the classes."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np

from .._design.dataset import WEIGHT_ROUNDING, Dataset
from .._design.part import Part
from .._errors import advice, counted, keyword, listing, option
from .._estimate.maximum import Estimate
from .._estimate.separation import find_separation, without_separated_rows
from .._estimate.wide import narrowed
from .._families.layout import Layout
from .._families.multinomial import name_classes
from .._prepare import Prepared
from ..backends.arrays import Array
from .consequences import lost_estimates, poor_references
from .pure_groups import PureGroup, pure_groups

_MOST_SPARED = 12  # columns that are tried for being needless, at a search for separation each
# Coefficients. With more, those searches would take longer than the fit, and the list would be too long to show.
_MOST_SEARCHED = 80


def describe_separation(
    prepared: Prepared, estimate: Estimate, undetermined: tuple[str, ...], signs: Array
) -> tuple[str, str]:
    """With the training values at which the classes part, and without them."""
    layout, data, tied = prepared.layout, prepared.data, estimate.problem.data
    if prepared.has_survey_weights:  # these count nothing, so count the rows
        data, tied = data.derive(Part.unweighted), tied.derive(Part.unweighted) if tied.totals.n_rows else tied
    unit = "trial" if "trials" in prepared.roles else "row"
    groups, most = pure_groups(data, layout, signs), data.family.words.most_findings
    if not tied.totals.n_rows and len(groups) > most and any(group.has.sum() > 1 for group in groups):
        groups = []  # so many that only lack some class would hide that all is separated
    combination = _combination(layout, estimate, data, tied, groups, unit)
    references = [group.condition for group in groups if group.is_reference]
    describe = partial(data.family.describe_group, layout.classes)
    losses = lost_estimates(prepared, estimate.whole.free, signs, undetermined)

    def message(conditions: list[str], spell: Callable[..., str]) -> str:
        consequences = " ".join(losses + poor_references(layout, tied, references, spell("reference")))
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
    layout: Layout, estimate: Estimate, data: Dataset, tied: Dataset, groups: list[PureGroup], unit: str
) -> list[str]:
    """What is left to say, if the groups do not account for all that is separated."""
    rivals = layout.n_rivals
    left = tied.add_up(_weight_of_comparisons) if tied.totals.n_rows else 0.0
    separated = rivals * data.totals.weight - left
    if sum(group.weight * np.count_nonzero(~group.has) for group in groups) >= separated * (1 - WEIGHT_ROUNDING):
        return []
    columns, total = listing(layout.terms.design_names()[_fewest_columns(estimate)]), counted(data.totals.weight, unit)
    affected = _partly_separated(data, tied) if left else data.totals.weight
    if np.isclose(rivals * affected, separated, WEIGHT_ROUNDING, WEIGHT_ROUNDING * data.totals.weight):
        return [f"a combination of {columns} predicts the outcome perfectly in {separated / rivals:,.10g} of {total}"]
    is_apart = tied.totals.class_weights == 0
    if np.isclose(left, data.totals.class_weights[~is_apart].sum() * (rivals - is_apart.sum()), WEIGHT_ROUNDING, 0):
        return [f"a combination of {columns} tells {name_classes(layout.classes, is_apart)} apart from the others"]
    return [f"a combination of {columns} rules out some class in {affected:,.10g} of {total}"]


def _weight_of_comparisons(part: Part) -> float:
    return float(part.rows.weights() @ _rivals(part))


def _rivals(part: Part) -> Array:
    """The comparisons that each row has left."""
    return np.asarray(np.logical_or(*part.comparisons.sides()).reshape(part.rows.design.n_rows, -1).sum(axis=1))


def _partly_separated(data: Dataset, tied: Dataset) -> float:
    return float(data.totals.weight - tied.add_up(_weight_with_every_rival))


def _weight_with_every_rival(part: Part) -> float:
    return float(part.rows.weights() @ (_rivals(part) == part.family.n_classes - 1))


def _fewest_columns(estimate: Estimate) -> list[int]:
    """A short list of columns that separate as many rows as all do."""
    problem, separation = narrowed(estimate.whole), estimate.separation
    assert separation is not None
    columns, tied = estimate.whole.free.columns, estimate.problem.data
    importance = np.bincount(columns, np.abs(separation.direction * separation.scale))
    ranked = [int(column) for column in np.argsort(-importance) if importance[column] and column]
    n_tied, most = _count_comparisons(tied), _MOST_SEARCHED // (tied.family.n_classes - 1) - 1

    def suffice(chosen: list[int]) -> bool:
        fewer = problem.restricted(kept := np.flatnonzero(np.isin(columns, [0, *chosen])))
        found = find_separation(fewer, separation.direction[kept], separation.scale[kept])
        if found is None:
            return False
        left = fewer.data.derive(without_separated_rows, fewer.free.expand(found.direction))
        return _count_comparisons(left) <= n_tied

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
