"""`effect`: the average predicted risk along one variable."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from .._inference.effects import RiskCurves, risk_curves
from .._model.fitted import Fitted
from .._model.model import Model, fitted_of
from ..backends.arrays import Array
from ._canvas import MOST_NAMES, MOST_ROWS, UNNAMED, axes, make_room, size_in_points, wrapped

# Where colours are taken by the classes, these tell the groups apart.
_DASHES: tuple[Any, ...] = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)))
_MARKERS = ("o", "s", "^", "D", "v")
_BAND_ALPHA, _MOST_SHADE = 0.2, 0.7  # of one band, and summed over all, which may overlap
_DODGE, _WIDEST_DODGE = 0.15, 0.7  # between one level's points, and across them all; levels are 1 apart
_LETTERS_ACROSS = 50  # of levels' names that fit side by side. With more, the levels run down the side
_ROW_INCHES, _POINT_INCHES = 0.2, 0.1  # there, for each line of a name, or each point of a level
_LEGEND_LETTERS = 25  # on a line, to leave most of the width to the plot
_ROWS_SHARE = 0.7  # of the axes' height that names may fill, leaving room between them and for the axis below
_HIGH_RISK = 0.5  # if everything drawn lies above this, a scale from 0 would be mostly empty


class _Series(NamedTuple):
    """One group's curve for one class."""

    risk: Array
    lower: Array
    upper: Array
    colour: str
    pattern: int  # a place in `_DASHES` and `_MARKERS`


def effect(
    model: Model,
    X: Any,
    variable: str,
    by: str | None = None,
    ax: Any = None,
    *,
    level: float = 0.95,
    sample_weight: Any = None,
    survey_weight: Any = None,
    offset: Any = None,
    trials: Any = None,
) -> Any:
    """The probability of the event, averaged over the rows of X as if all had each value of ``variable`` in turn.

    A numeric column gets a line and a pointwise band; a factor or a 0/1 column gets points and bars. ``by`` repeats
    them for each level of another column, or for its quartiles. A multinomial model has a colour for each of its ten
    likeliest classes, with any others in grey, and a line style or a marker for each value of ``by``.
    """
    fitted = fitted_of(model)
    variable, by = str(variable), None if by is None else str(by)  # as a table's names are read
    roles = {"sample_weight": sample_weight, "survey_weight": survey_weight, "offset": offset, "trials": trials}
    curves = risk_curves(model, X, variable, by, level, roles, len(_DASHES) if fitted.family.events[1:] else MOST_NAMES)
    if len(curves.points) > MOST_ROWS:
        raise ValueError(f"effect draws up to {MOST_ROWS} levels, but {variable!r} has {len(curves.points):,}")
    named = np.sort(np.argsort(-curves.risk.mean(axis=(0, 1)), kind="stable")[:MOST_NAMES])
    series, labels = list(_series(curves, named)), [wrapped(point) for point in curves.points]
    is_sideways = not curves.is_numeric and len(labels) * (max(map(len, labels)) + 1) > _LETTERS_ACROSS
    ax = axes(ax, figsize=_figure_size(labels, len(series)) if is_sideways else None)
    if curves.is_numeric:
        _draw_curves(ax, curves.points, series)
    else:
        _draw_points(ax, labels, series, is_sideways)
    _draw_unnamed(ax, curves, named, is_sideways)
    interval = "" if np.isnan(curves.lower).all() else f" ({100 * level:g}% CI)"
    events = fitted.family.describe_events(dict(fitted.record.roles).get("y"), fitted.classes)
    _label_axes(ax, variable, f"Average probability of {events}{interval}", is_sideways)
    _scale_risk(ax, curves, is_sideways)
    _add_legend(ax, fitted, curves, named, by)
    if is_sideways or ax.get_legend():
        make_room(ax)
    return ax


def _series(curves: RiskCurves, named: Array) -> Iterator[_Series]:
    has_classes = curves.risk.shape[2] > 1
    for (rank, place), group in product(enumerate(named), range(len(curves.groups))):
        risk, lower, upper = (one[group, :, place] for one in (curves.risk, curves.lower, curves.upper))
        yield _Series(risk, lower, upper, f"C{rank if has_classes else group}", group if has_classes else 0)


def _figure_size(labels: list[str], n_series: int) -> tuple[float, float]:
    lines = max(label.count("\n") + 1 for label in labels)
    return 7.5, max(3.5, 1 + len(labels) * max(_ROW_INCHES * lines, _POINT_INCHES * n_series))


def _draw_curves(ax: Any, points: list[float], series: list[_Series]) -> None:
    alpha = min(_BAND_ALPHA, _MOST_SHADE / len(series))
    for one in series:
        ax.plot(points, one.risk, color=one.colour, linestyle=_DASHES[one.pattern])
        if not np.isnan(one.lower).all():
            ax.fill_between(points, one.lower, one.upper, color=one.colour, alpha=alpha, linewidth=0)
    ax.margins(x=0)


def _draw_points(ax: Any, labels: list[str], series: list[_Series], is_sideways: bool) -> None:
    places, step = np.arange(len(labels)), min(_DODGE, _WIDEST_DODGE / len(series))
    for number, one in enumerate(series):
        dodged = places + step * (number - (len(series) - 1) / 2)
        pair = (one.risk, dodged) if is_sideways else (dodged, one.risk)
        ax.plot(*pair, _MARKERS[one.pattern], color=one.colour, markersize=5, clip_on=False, zorder=3)
        if not np.isnan(one.lower).all():
            (ax.hlines if is_sideways else ax.vlines)(dodged, one.lower, one.upper, color=one.colour)
    if is_sideways:
        ax.set_ylim(len(labels) - 0.5, -0.5)
        ax.set_yticks(places, labels)
        _thin_out(ax, labels)
    else:
        ax.set_xlim(-0.5, len(labels) - 0.5)
        ax.set_xticks(places, labels)


def _thin_out(ax: Any, labels: list[str]) -> None:
    """Shrink the names down the side until they clear each other."""
    line = _ROWS_SHARE * size_in_points(ax)[1] / len(labels) / max(label.count("\n") + 1 for label in labels)
    for text in ax.get_yticklabels():
        text.set_size(min(text.get_size(), line))


def _draw_unnamed(ax: Any, curves: RiskCurves, named: Array, is_sideways: bool) -> None:
    risks = np.concatenate(np.delete(curves.risk, named, axis=2), axis=1)
    places = curves.points if curves.is_numeric else np.arange(len(curves.points))
    if risks.size:
        ax.plot(*((risks, places) if is_sideways else (places, risks)), "-" if curves.is_numeric else ".", **UNNAMED)


def _label_axes(ax: Any, variable: str, risk: str, is_sideways: bool) -> None:
    across, up = (risk, variable) if is_sideways else (variable, risk)
    ax.set(xlabel=wrapped(across, _LETTERS_ACROSS), ylabel=wrapped(up, _LETTERS_ACROSS))
    ax.grid(axis="x" if is_sideways else "y", color="0.92")
    ax.set_axisbelow(True)
    ax.spines[["top", "right"]].set_visible(False)


def _scale_risk(ax: Any, curves: RiskCurves, is_sideways: bool) -> None:
    """From 0, unless all is high, and never beyond 1. The scale still grows for what is drawn later."""
    if (np.fmin(curves.risk, curves.lower) < _HIGH_RISK).any():
        ax.update_datalim([(0, 0)], updatex=is_sideways, updatey=not is_sideways)
    edges = ax.lines[-1].sticky_edges
    (edges.x if is_sideways else edges.y).extend([0, 1])
    ax.autoscale_view()


def _add_legend(ax: Any, model: Fitted, curves: RiskCurves, named: Array, by: str | None) -> None:
    """Beside the axes, where it covers no band."""
    from matplotlib.lines import Line2D

    title, entries = _legend_entries(model, curves, named, by)
    if not entries:
        return
    handles = [
        Line2D([], [], color=colour, linestyle=_DASHES[pattern])
        if curves.is_numeric
        else Line2D([], [], color=colour, marker=_MARKERS[pattern], markersize=5, linestyle="none")
        for _, colour, pattern in entries
    ]
    place = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    labels = [wrapped(label, _LEGEND_LETTERS) for label, _, _ in entries]
    ax.legend(handles, labels, title=wrapped(title, _LEGEND_LETTERS), frameon=False, alignment="left", **place)


def _legend_entries(
    model: Fitted, curves: RiskCurves, named: Array, by: str | None
) -> tuple[str, list[tuple[str, str, int]]]:
    """Its title; and each entry's label, colour and pattern."""
    are_quartiles = curves.are_quartiles
    groups = [] if by is None else _rounded(curves.groups) if are_quartiles else [*map(str, curves.groups)]
    if not (labels := model.family.event_labels(model.classes)):
        return f"{by}" + " (quartiles)" * are_quartiles, [(name, f"C{place}", 0) for place, name in enumerate(groups)]
    title = dict(model.record.roles).get("y") or "Class"
    title += f" (likeliest of {len(model.classes):,})" if len(model.classes) > MOST_NAMES else ""
    classes = [(str(labels[place]), f"C{rank}", 0) for rank, place in enumerate(named)]
    return title, classes + [(f"{by} = {name}", "0.3", place) for place, name in enumerate(groups)]


def _rounded(quartiles: list[float]) -> list[str]:
    """To four digits, unless two would then look the same."""
    names = [np.format_float_positional(one, 4, fractional=False, trim="-") for one in quartiles]
    return names if len(set(names)) == len(names) else [*map(str, quartiles)]
