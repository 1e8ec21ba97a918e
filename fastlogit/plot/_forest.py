"""`odds_ratios`: a forest plot. Which coefficients it shows, what its rows say, and how they are drawn."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby, product
from typing import Any, NamedTuple

import numpy as np

from .._design.terms import Term, Terms, Variable
from .._errors import listing
from .._model.fitted import Fitted, reported_terms, step_sizes, stepped
from .._model.model import Model, fitted_of
from ..backends.arrays import Array
from ._canvas import GUIDE, MOST_ROWS, POINTS_PER_INCH, axes, make_room, size_in_points, widest, wrapped

_REFERENCE = -1
_Pick = tuple[int, int]  # the number of a term, and one of its members
_LARGEST_DRAWN = 200  # log-odds; beyond that, the margins of a log scale could overflow
_MOST_DECIMALS = 6  # a ratio that is nearer to 1 wants a larger step, from ``per``
_WRITTEN_OUT = 1e-3, 1e5  # other ratios have too many zeros to count, and get an exponent
_TIMES, _DAGGER = " \N{MULTIPLICATION SIGN} ", "\N{DAGGER}"

_FURTHEST_LIMIT = math.log(100)  # beyond all estimates. A longer interval gets an arrow, lest it squash the others
_MARGIN, _LEAST_SPAN = 0.06, 1e-6  # of the view, on the log scale: as a share of its span, and the span that is none
_INDENT = "\N{EM SPACE}"
_INK, _FAINT = "0.1", "0.4"

# These lengths are in units of the font's size.
_ROW, _LEAST_ROW = 1.7, 1.45  # the height of a row; and the least at which those of several lines stay clear
_FURTHER_LINE, _ABOVE_CLASS = 1.3, 0.8  # what a long name's next line adds, and a class's heading
_PLOT_WIDTH, _LEAST_PLOT_WIDTH, _GAP = 22, 11, 1  # room for seven ticks, or for three; and between the columns
_AXIS_HEIGHT = 4  # the ticks and the label below the rows
_NOTE_SIZE, _NOTE_LETTER = 0.8, 0.48  # a note's font, and a generous width for its average letter


class _Group(NamedTuple):
    """Some of one term's coefficients."""

    term: Term
    start: int  # the place of the term's first coefficient in `Terms.names`
    members: list[int]  # counted from there; or `_REFERENCE`


class _Row(NamedTuple):
    label: str
    kind: str  # "class" or "heading" for a label alone; "ratio", "reference", or "undrawn"
    printed: str = ""
    log_odds: tuple[float, float, float] = (math.nan, math.nan, math.nan)  # the estimate and its limits
    is_indented: bool = False


def odds_ratios(
    model: Model,
    ax: Any = None,
    *,
    level: float = 0.95,
    per: Mapping[str, float] | None = None,
    terms: str | Iterable[str] | None = None,
) -> Any:
    """A forest plot of the odds ratios, with their Wald intervals where there are any, and their values beside it.

    ``terms`` chooses and orders the rows, by whole term (``"education"``, ``"sex:age"``) or by coefficient
    (``"education[2]"``). By default splines and polynomials are left out, as their coefficients mean nothing one by
    one; `effect` draws their curves. A note names what is left out. ``per`` is as in `Model.table`.

    A multinomial model's ratios are those of each class against the reference class, under a penalty too.
    """
    fitted = fitted_of(model)
    groups = _chosen(fitted.design_terms, terms)
    title = "Odds ratio" + ("" if fitted.packed_covariance is None else f" ({100 * level:g}% CI)")
    table = [_Row("", "title", title), *_rows(fitted, groups, level, per)]
    heights = np.array([_ROW + _FURTHER_LINE * wrapped(row.label).count("\n") for row in table])
    bottoms = np.cumsum(heights + _ABOVE_CLASS * np.array([row.kind == "class" for row in table]))
    places = bottoms - heights / 2
    is_new, ax = ax is None, axes(ax)
    _draw(ax, table, places)
    ax.set(ylim=(bottoms[-1] + _ROW / 4, 0), xlabel="Odds ratio (log scale)")
    _lay_out(ax, _names(ax, table, places), _values(ax, table, places), [*_notes(fitted, groups)], is_new)
    return ax


def _chosen(terms: Terms, names: str | Iterable[str] | None) -> list[_Group]:
    """By default, all but the curves. A factor's levels always come with their reference."""
    whole = [_Group(term, at.start - 1, _members(term)) for term, at in terms.whole()]
    if names is None:
        curves = _curves(terms)
        groups = [group for group in whole if group.term.size and not group.term.key & curves]
    else:
        picks = dict.fromkeys(_named(whole, [names] if isinstance(names, str) else names))
        runs = groupby(picks, lambda pick: pick[0])
        groups = [_part(whole[number], [member for _, member in run]) for number, run in runs]
    if not groups:
        hint = "; a curve has no single one, so see plot.effect" if names is None and terms.size else ""
        raise ValueError(f"odds_ratios has no odds ratio to draw{hint}")
    return groups


def _by_column(variable: Variable) -> Variable:
    """So that ``age`` can name ``ns(age, 4)``."""
    return variable._replace(name=variable.columns[0]) if len(variable.columns) == 1 else variable


def _members(term: Term) -> list[int]:
    return [_REFERENCE] * bool(term.factor and term.factor.has_reference) + [*range(term.size)]


def _part(whole: _Group, members: list[int]) -> _Group:
    lacks_reference = _REFERENCE in whole.members and _REFERENCE not in members
    return whole._replace(members=[_REFERENCE] * lacks_reference + members)


def _curves(terms: Terms) -> set[str]:
    """The variables whose coefficients cannot change one at a time: a basis, or such as ``age + I(age^2)``."""
    numeric = [variable for variable in terms.variables if not variable.levels]
    uses = Counter(variable.columns for variable in numeric)
    return {one.name for one in numeric if (one.basis and one.size > 1) or uses[one.columns] > 1}


def _named(whole: list[_Group], names: Iterable[str]) -> Iterator[_Pick]:
    exact: dict[str, list[_Pick]] = {}
    loose: defaultdict[frozenset[str], list[_Pick]] = defaultdict(list)
    for number, group in enumerate(whole):
        for term in (group.term, Term(tuple(map(_by_column, group.term.variables)))):
            for name, members in _spellings(term, group.members):
                picks = [(number, member) for member in members]
                loose[_loosely(name)] += picks
                if term is group.term:
                    exact[name] = picks
    for name in names:
        if not isinstance(name, str) or not (picks := exact.get(name) or loose[_loosely(name)]):
            known = listing((repr(group.term.name) for group in whole), 30)
            raise ValueError(f"terms names {name!r}, which is no term or coefficient; the model's terms are {known}")
        yield from picks


def _spellings(term: Term, members: list[int]) -> Iterator[tuple[str, list[int]]]:
    """Of the whole term and of each member."""
    names = Term((term.variables[0]._replace(has_reference=False),)).names if _REFERENCE in members else term.names
    yield term.name, members
    yield from ((name, [member]) for name, member in zip(names, members, strict=True))


def _loosely(name: str) -> frozenset[str]:
    """Spaces do not count, nor the ``C()`` around a factor, nor the order within an interaction."""
    return frozenset(re.sub(r"\s|\bC\((.*?)\)", r"\1", name).split(":"))


def _rows(model: Fitted, groups: list[_Group], level: float, per: Mapping[str, float] | None) -> list[_Row]:
    """A multinomial model has them all for each class but the reference."""
    headings = model.layout.headings()
    count = len(headings) * sum(member != _REFERENCE for group in groups for member in group.members)
    if count > MOST_ROWS:
        advice = "choose some with terms=, or use its table()"
        raise ValueError(f"odds_ratios draws up to {MOST_ROWS} ratios, but the model has {count:,}; {advice}")
    steps, interacting, found = step_sizes(model.design_terms, per)[1:], _interacting(model, groups), []
    reported = reported_terms(model.design_terms, model.record.fit_intercept) if model.record.alpha else ()
    contrasts = {name for term in reported for name in term.names} or {*model.terms}
    for (row, heading), log_odds in zip(headings.items(), _log_odds(model, level, per), strict=True):
        found += [_Row(heading, "class")] * bool(heading)
        for group in groups:
            members = [_member(model, row, group, member, log_odds, contrasts) for member in group.members]
            found += _labelled(group, members, steps[group.start], _DAGGER * (group.term in interacting))
    return found


def _notes(model: Fitted, groups: list[_Group]) -> Iterator[str]:
    shown = {group.term for group in groups}
    if others := [_title(term) for term, _ in model.design_terms.whole() if term.size and term not in shown]:
        yield f"Also adjusted for {listing(others)}."
    if _interacting(model, groups):
        yield f"{_DAGGER} Where the terms that it interacts with are 0 or at their reference level."
    if model.record.alpha:
        yield "Penalised estimates, which have no intervals."
    reported = shown & {*reported_terms(model.design_terms, model.record.fit_intercept)}
    if any(term.factor and not term.factor.has_reference for term in reported):
        yield "Levels with no reference compare only with each other."


def _interacting(model: Fitted, groups: list[_Group]) -> set[Term]:
    """Those that are part of a larger term, and so have no one odds ratio for all rows."""
    products = [term.key for term in model.design_terms.table or () if len(term.variables) > 1]
    return {group.term for group in groups if any(group.term.key < key for key in products)}


def _log_odds(model: Fitted, level: float, per: Mapping[str, float] | None) -> Array:
    """(classes but the reference, terms, 3), as in `_Row`."""
    is_shown = model.layout.listed(fit_intercept=False, is_penalised=False)
    table = model.table(level, per, is_shown)
    ratios = (model.log_odds_ratios(model.coef_with_intercept) * step_sizes(model.design_terms, per))[is_shown]
    limits = (model.family.log_odds_scale * table[end] for end in ("lower", "upper"))
    return np.column_stack([ratios, *limits]).reshape(-1, len(model.terms), 3)


def _member(model: Fitted, row: int, group: _Group, member: int, log_odds: Array, contrasts: set[str]) -> _Row:
    """Its row, as yet without a label. A coefficient that is not among the ``contrasts`` is a penalised reference's."""
    if member == _REFERENCE or (term := model.terms[group.start + member]) not in contrasts:
        return _Row("", "reference", "reference")
    coef, lower, upper = log_odds[group.start + member]
    if term in model.aliased:
        return _Row("", "undrawn", "aliased")
    if model.layout.name(row, term) in model.undetermined:
        return _Row("", "undrawn", "undetermined")
    if math.isinf(coef):
        return _Row("", "undrawn", "separated: " + ("\N{INFINITY}" if coef > 0 else "0"))
    if not abs(coef) < _LARGEST_DRAWN:
        return _Row("", "undrawn", f"off the scale: exp({coef:.3g})")
    return _Row("", "ratio", _printed(coef, lower, upper), (coef, lower, upper))


def _labelled(group: _Group, members: list[_Row], step: float, mark: str) -> list[_Row]:
    """A term's levels are indented under its name. A term with one coefficient needs only one row."""
    term = group.term
    if term.size == 1 and not term.factor:
        name = _TIMES.join(variable.names[0] for variable in term.variables)
        return [members[0]._replace(label=stepped(name, step) + mark)]
    levels = _levels(term)
    indented = (
        row._replace(label=levels[member], is_indented=True) for member, row in zip(group.members, members, strict=True)
    )
    return [_Row(stepped(_title(term), step) + mark, "heading"), *indented]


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
    return labels | ({_REFERENCE: str(term.factor.levels[0])} if term.factor and term.factor.levels else {})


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


def _draw(ax: Any, table: list[_Row], places: Array) -> None:
    from ._ratio_ticks import label_ratios

    kinds = np.array([row.kind for row in table])
    is_drawn, references = kinds == "ratio", places[kinds == "reference"]
    coefs, lower, upper = np.array([row.log_odds for row in table])[is_drawn].T
    drawn, (left, right) = places[is_drawn], _view(coefs, lower, upper)
    ax.set(xscale="log", xlim=np.exp([left, right]))
    ax.plot(np.exp(coefs), drawn, "s", color=_INK, markersize=5, zorder=3)
    ax.plot(np.ones(references.size), references, "s", color=_INK, markerfacecolor="white", markersize=5)
    ax.hlines(drawn, *np.exp(np.clip([lower, upper], left, right)), color=_INK, linewidth=1.2)
    for end, cut, arrow in ((left, drawn[lower < left], "<"), (right, drawn[upper > right], ">")):
        if cut.size:
            ax.plot(np.full(cut.size, np.exp(end)), cut, arrow, color=_INK, markersize=4, clip_on=False)
    ax.axvline(1, **GUIDE)
    ax.spines[["left", "top", "right"]].set_visible(False)
    label_ratios(ax)


def _view(coefs: Array, lower: Array, upper: Array) -> tuple[float, float]:
    """In log-odds. It holds 0, every estimate, and the limits that are not far beyond them."""
    low, high = coefs.min(initial=0), coefs.max(initial=0)
    low = lower.min(initial=low, where=lower > max(low - _FURTHEST_LIMIT, -_LARGEST_DRAWN))
    high = upper.max(initial=high, where=upper < min(high + _FURTHEST_LIMIT, _LARGEST_DRAWN))
    margin = _MARGIN * (high - low) if high - low > _LEAST_SPAN else 1
    return low - margin, high + margin


def _names(ax: Any, table: list[_Row], places: Array) -> list[Any]:
    indents = [_INDENT * row.is_indented for row in table[1:]]
    labels = [pad + wrapped(row.label).replace("\n", "\n" + pad) for pad, row in zip(indents, table[1:], strict=True)]
    ax.set_yticks(places[1:], labels, ha="left", va="center")
    for text, row in zip(ax.get_yticklabels(), table[1:], strict=False):  # axes that share their rows have none
        text.set_fontweight("bold" if row.kind == "class" else "normal")
    return list(ax.get_yticklabels())


def _values(ax: Any, table: list[_Row], places: Array) -> list[Any]:
    beside = {"xycoords": ("axes fraction", "data"), "xytext": (_GAP, 0), "textcoords": "offset fontsize"}
    styles: dict[str, dict[str, str]] = {"title": {"weight": "bold"}, "ratio": {}}
    return [
        ax.annotate(row.printed, (1, place), va="center", **beside, **styles.get(row.kind, {"color": _FAINT}))
        for row, place in zip(table, places, strict=True)
        if row.printed
    ]


def _lay_out(ax: Any, names: list[Any], values: list[Any], remarks: list[str], is_new: bool) -> None:
    """A new figure takes the size that its text needs. On the caller's axes, the text shrinks if it has to."""
    _resize(ax, [*names, *values], font := values[0].get_size())
    width = (widest(names) + widest(values)) / font + 2 * _GAP + (_PLOT_WIDTH if is_new else _LEAST_PLOT_WIDTH)
    note = "\n".join(wrapped(remark, int(width / _NOTE_LETTER)) for remark in remarks)
    below = _AXIS_HEIGHT + _NOTE_SIZE * _FURTHER_LINE * len(note.splitlines())
    if is_new:
        ax.figure.set_size_inches(np.array([width, ax.get_ylim()[0] + below]) * font / POINTS_PER_INCH)
    else:
        least = np.array([width, ax.get_ylim()[0] * _LEAST_ROW / _ROW + below])
        _resize(ax, [*names, *values], font := min(font, *(size_in_points(ax) / least)))
        make_room(ax)
    ax.tick_params(axis="y", length=0, pad=(indent := widest(names) + _GAP * font))
    if note:
        under = {"xycoords": ("axes fraction", ax.xaxis.label), "textcoords": "offset points", "va": "top"}
        ax.annotate(note, (0, 0), (-indent, -font / 2), size=_NOTE_SIZE * font, color=_FAINT, **under)


def _resize(ax: Any, texts: list[Any], font: float) -> None:
    ax.tick_params(axis="x", labelsize=font)
    for text in (*texts, ax.xaxis.label):
        text.set_size(font)
    for line in ax.lines:
        line.set_markersize(min(line.get_markersize(), font / 2))
