"""`odds_ratios`: a forest plot, between a column of names and a column of values."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .._model.model import Model, fitted_of
from ..backends.arrays import Array
from ._canvas import GUIDE, POINTS_PER_INCH, axes, make_room, size_in_points, widest, wrapped
from ._choice import chosen
from ._forest_rows import LARGEST_DRAWN, Row, notes, rows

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
    groups = chosen(fitted.design_terms, terms)
    title = "Odds ratio" + ("" if fitted.packed_covariance is None else f" ({100 * level:g}% CI)")
    table = [Row("", "title", title), *rows(fitted, groups, level, per)]
    is_new, ax, bottoms = ax is None, axes(ax), np.cumsum([*map(_height, table)])
    places = bottoms - np.array([_text_height(row) for row in table]) / 2
    _draw(ax, table, places)
    ax.set(ylim=(bottoms[-1] + _ROW / 4, 0), xlabel="Odds ratio (log scale)")
    _lay_out(ax, _names(ax, table, places), _values(ax, table, places), [*notes(fitted, groups)], is_new)
    return ax


def _text_height(row: Row) -> float:
    return _ROW + _FURTHER_LINE * wrapped(row.label).count("\n")


def _height(row: Row) -> float:
    return _text_height(row) + _ABOVE_CLASS * (row.kind == "class")


def _draw(ax: Any, table: list[Row], places: Array) -> None:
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
    low = lower.min(initial=low, where=lower > max(low - _FURTHEST_LIMIT, -LARGEST_DRAWN))
    high = upper.max(initial=high, where=upper < min(high + _FURTHEST_LIMIT, LARGEST_DRAWN))
    margin = _MARGIN * (high - low) if high - low > _LEAST_SPAN else 1
    return low - margin, high + margin


def _names(ax: Any, table: list[Row], places: Array) -> list[Any]:
    indents = [_INDENT * row.is_indented for row in table[1:]]
    labels = [pad + wrapped(row.label).replace("\n", "\n" + pad) for pad, row in zip(indents, table[1:], strict=True)]
    ax.set_yticks(places[1:], labels, ha="left", va="center")
    for text, row in zip(ax.get_yticklabels(), table[1:], strict=False):  # axes that share their rows have none
        text.set_fontweight("bold" if row.kind == "class" else "normal")
    return list(ax.get_yticklabels())


def _values(ax: Any, table: list[Row], places: Array) -> list[Any]:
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
