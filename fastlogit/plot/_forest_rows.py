"""What a forest plot says: its rows, and the notes below them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from itertools import product
from typing import NamedTuple

import numpy as np

from .._design.variables import Term
from .._errors import listing
from .._model.contrasts import reported_terms
from .._model.fitted import Fitted
from .._model.steps import step_sizes, stepped
from ..backends.arrays import Array
from ._canvas import MOST_ROWS
from ._choice import REFERENCE, Group

LARGEST_DRAWN = 200  # log-odds; beyond that, the margins of a log scale could overflow
_MOST_DECIMALS = 6  # a ratio that is nearer to 1 wants a larger step, from ``per``
_WRITTEN_OUT = 1e-3, 1e5  # other ratios have too many zeros to count, and get an exponent
_TIMES, _DAGGER = " \N{MULTIPLICATION SIGN} ", "\N{DAGGER}"


class Row(NamedTuple):
    label: str
    kind: str  # "class" or "heading" for a label alone; "ratio", "reference", or "undrawn"
    printed: str = ""
    log_odds: tuple[float, float, float] = (math.nan, math.nan, math.nan)  # the estimate and its limits
    is_indented: bool = False


def rows(model: Fitted, groups: list[Group], level: float, per: Mapping[str, float] | None) -> list[Row]:
    """A multinomial model has them all for each class but the reference."""
    headings = model.layout.headings()
    count = len(headings) * sum(member != REFERENCE for group in groups for member in group.members)
    if count > MOST_ROWS:
        advice = "choose some with terms=, or use its table()"
        raise ValueError(f"odds_ratios draws up to {MOST_ROWS} ratios, but the model has {count:,}; {advice}")
    steps, interacting, found = step_sizes(model.design_terms, per)[1:], _interacting(model, groups), []
    reported = reported_terms(model.design_terms, model.record.fit_intercept) if model.record.alpha else ()
    contrasts = {name for term in reported for name in term.names} or {*model.terms}
    for (row, heading), log_odds in zip(headings.items(), _log_odds(model, level, per), strict=True):
        found += [Row(heading, "class")] * bool(heading)
        for group in groups:
            members = [_member(model, row, group, member, log_odds, contrasts) for member in group.members]
            found += _labelled(group, members, steps[group.start], _DAGGER * (group.term in interacting))
    return found


def notes(model: Fitted, groups: list[Group]) -> Iterator[str]:
    shown = {group.term for group in groups}
    if others := [_title(term) for term, _ in model.design_terms.whole() if term.size and term not in shown]:
        yield f"Also adjusted for {listing(others)}."
    if _interacting(model, groups):
        yield f"{_DAGGER} Where the terms that it interacts with are 0 or at their reference level."
    if model.record.alpha:
        yield "Penalised estimates, which have no intervals."
    if any(
        term.factor and not term.factor.has_reference
        for term in shown & {*reported_terms(model.design_terms, model.record.fit_intercept)}
    ):
        yield "Levels with no reference compare only with each other."


def _interacting(model: Fitted, groups: list[Group]) -> set[Term]:
    """Those that are part of a larger term, and so have no one odds ratio for all rows."""
    products = [term.key for term in model.design_terms.table or () if len(term.variables) > 1]
    return {group.term for group in groups if any(group.term.key < key for key in products)}


def _log_odds(model: Fitted, level: float, per: Mapping[str, float] | None) -> Array:
    """(classes but the reference, terms, 3), as in `Row`."""
    is_shown = model.layout.listed(fit_intercept=False, is_penalised=False)
    table = model.table(level, per, is_shown)
    ratios = (model.log_odds_ratios(model.coef_with_intercept) * step_sizes(model.design_terms, per))[is_shown]
    return np.column_stack([ratios, *(model.family.log_odds_scale * table[end] for end in ("lower", "upper"))]).reshape(
        -1, len(model.terms), 3
    )


def _member(model: Fitted, row: int, group: Group, member: int, log_odds: Array, contrasts: set[str]) -> Row:
    """Its row, as yet without a label. A coefficient that is not among the ``contrasts`` is a penalised reference's."""
    if member == REFERENCE:
        return Row("", "reference", "reference")
    term, (coef, lower, upper) = model.terms[group.start + member], log_odds[group.start + member]
    if term not in contrasts:
        return Row("", "reference", "reference")
    if term in model.aliased:
        return Row("", "undrawn", "aliased")
    if model.layout.name(row, term) in model.undetermined:
        return Row("", "undrawn", "undetermined")
    if math.isinf(coef):
        return Row("", "undrawn", "separated: " + ("\N{INFINITY}" if coef > 0 else "0"))
    if not abs(coef) < LARGEST_DRAWN:
        return Row("", "undrawn", f"off the scale: exp({coef:.3g})")
    return Row("", "ratio", _printed(coef, lower, upper), (coef, lower, upper))


def _labelled(group: Group, members: list[Row], step: float, mark: str) -> list[Row]:
    """A term's levels are indented under its name. A term with one coefficient needs only one row."""
    term = group.term
    if term.size == 1 and not term.factor:
        name = _TIMES.join(variable.names[0] for variable in term.variables)
        return [members[0]._replace(label=stepped(name, step) + mark)]
    levels = _levels(term)
    indented = (
        row._replace(label=levels[member], is_indented=True) for member, row in zip(group.members, members, strict=True)
    )
    return [Row(stepped(_title(term), step) + mark, "heading"), *indented]


def _title(term: Term) -> str:
    return _TIMES.join(variable.name for variable in term.variables)


def _levels(term: Term) -> dict[int, str]:
    """What tells each of a term's members from the others."""
    parts = [
        one.levels[one.has_reference :] if one.levels else [f"basis {number + 1}" for number in range(one.size)]
        for one in term.variables
        if one.levels or one.basis
    ]
    labels = dict(enumerate(_TIMES.join(map(str, levels[::-1])) for levels in product(*parts[::-1])))
    return labels | ({REFERENCE: str(term.factor.levels[0])} if term.factor and term.factor.levels else {})


def _printed(coef: float, lower: float, upper: float) -> str:
    """With two decimals, or enough to tell the limits apart; or if it has none, to tell the ratio from 1."""
    has_limits = not math.isnan(lower)
    detail = upper - lower if has_limits else abs(coef)
    decimals = int(np.clip(np.ceil(-np.log10(detail or 1)), 2, _MOST_DECIMALS))
    with np.errstate(over="ignore"):
        ratio, low, high = (_number(value, decimals) for value in np.exp([coef, lower, upper]))
    return f"{ratio} ({low} to {high})" if has_limits else ratio


def _number(ratio: float, decimals: int) -> str:
    if not _WRITTEN_OUT[0] <= ratio < _WRITTEN_OUT[1]:
        return f"{ratio:.2g}".replace("inf", "\N{INFINITY}")
    if ratio < 0.1:  # where decimals would keep too few digits
        return f"{ratio:#.{decimals}g}"
    return f"{ratio:,.{decimals if ratio < 100 else 0}f}"
