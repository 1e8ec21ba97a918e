"""What all the pictures share."""

from __future__ import annotations

from typing import Any

GUIDE = {"color": "0.6", "linestyle": "--", "linewidth": 1, "zorder": 1}
UNNAMED = {"color": "0.8", "linewidth": 0.8, "zorder": 1}
MOST_NAMES = 10  # in a legend, which is as many as Matplotlib's cycle has colours


def axes(ax: Any, **figure_options: Any) -> Any:
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("fastlogit.plot needs Matplotlib; install fastlogit with its 'plot' extra") from error
    return pyplot.subplots(layout="constrained", **figure_options)[1]


def literal(label: Any) -> str:
    """Matplotlib would read what lies between two dollar signs as a formula."""
    return str(label).replace("$", r"\$")
