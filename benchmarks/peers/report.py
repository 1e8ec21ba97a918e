"""The races as a Markdown table and as a figure. Every ratio is the other's time over fastlogit's."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .race import Finish, Race

_HEADINGS = ("Problem", "Shape", "fastlogit, ms", "Fastest peer", "ms", "Ratio")
_DEFAULTS_HEADINGS = ("scikit-learn's defaults, ms", "Ratio", "Above the optimum")
_WIN, _LOSS = "tab:blue", "tab:red"


def table(races: list[Race]) -> str:
    headings = _HEADINGS + _DEFAULTS_HEADINGS
    lines = ["| " + " | ".join(cells) + " |" for cells in (headings, *map(_cells, races))]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])


def _cells(race: Race) -> list[str]:
    peer, defaults = race.fastest_peer, race.defaults
    return [
        race.name,
        "{:,} \N{MULTIPLICATION SIGN} {:,}".format(*race.shape),
        _milliseconds(race.ours),
        *([peer, *_against(race, race.peers[peer])] if peer else ["none finished", "", ""]),
        *([*_against(race, defaults), f"{race.excess(defaults):.0e}"] if defaults else ["", "", ""]),
    ]


def _against(race: Race, finish: Finish) -> list[str]:
    return [_milliseconds(finish), _ratio(race.ratio(finish))]


def _milliseconds(finish: Finish) -> str:
    return f"{finish.seconds * 1e3:,.{1 if finish.seconds < 0.01 else 0}f}"


def _ratio(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 1 else 1}f}"


def draw(races: list[Race], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 1.2 + 0.27 * len(races)), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True, sharey=True)
    for row, race in enumerate(races):
        if peer := race.fastest_peer:
            _bar(left, row, race.ratio(race.peers[peer]), peer)
        if race.defaults:
            _bar(right, row, race.ratio(race.defaults), f"{race.excess(race.defaults):.0e} above the optimum")
    _frame(left, "The fastest peer, to the same optimum")
    _frame(right, "scikit-learn's defaults, wherever they stop")
    least, most = left.get_xlim()
    left.set(xlim=(min(least / 2, 1 / 30), max(most * 2, 30)), ylim=(len(races) - 0.4, -0.6))
    left.set_yticks(range(len(races)), [race.name for race in races])
    figure.supxlabel("Their time over fastlogit's. Red is a loss for fastlogit.", fontsize="medium")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def _bar(ax: Any, row: int, ratio: float, note: str) -> None:
    """It grows from 1, so that a loss is as long as the like win. The note takes the empty side."""
    side = 1 if ratio >= 1 else -1
    ax.barh(row, ratio - 1, left=1, color=_WIN if ratio >= 1 else _LOSS)
    _write(ax, f"{_ratio(ratio)}x", (ratio, row), side, "black")
    _write(ax, note, (1, row), -side, "dimgrey")


def _write(ax: Any, text: str, at: tuple[float, int], side: int, colour: str) -> None:
    style = {"ha": "left" if side > 0 else "right", "va": "center", "fontsize": "small", "color": colour}
    ax.annotate(text, at, (4 * side, 0), textcoords="offset points", **style)


def _frame(ax: Any, title: str) -> None:
    ax.set(title=title, xscale="log")
    ax.xaxis.set_major_formatter("{x:g}")
    ax.axvline(1, color="black", linewidth=1)
