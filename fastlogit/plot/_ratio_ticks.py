"""Ticks for a log scale of ratios. This needs Matplotlib, so it is imported on first use."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
from matplotlib import ticker

from ..backends.arrays import Array
from ._canvas import size_in_points

_MOST_TICKS = 7
_NARROW = 3  # a view whose ends are within this ratio is nearly linear, and gets evenly spaced numbers
_IN_A_DECADE = ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3))
_DECADES_APART = (1, 2, 3, 5, 10, 20, 50, 100)
_DIGIT_WIDTH = 0.65  # as a share of the font's size


def label_ratios(ax: Any) -> None:
    ax.xaxis.set_major_locator(_RatioLocator())
    ax.xaxis.set_major_formatter(ticker.FuncFormatter(_label))
    ax.xaxis.set_minor_locator(ticker.NullLocator())


def _label(ratio: float, _position: int | None = None) -> str:
    return f"{ratio:.10g}" if 1 / _NARROW < ratio < _NARROW else f"{ratio:g}"


class _RatioLocator(ticker.Locator):
    """Round numbers that include 1, and as many as have room, whatever the limits and the size come to be."""

    axis: Any

    def __call__(self) -> Any:
        low, high = sorted(self.axis.get_view_interval())
        in_view = (ticks[(low <= ticks) & (ticks <= high)] for ticks in _finest_first(low, high))
        return next((ticks for ticks in in_view if self._have_room(ticks, np.log(high) - np.log(low))), [1.0])

    def _have_room(self, ticks: Array, span: float) -> bool:
        if not 0 < ticks.size <= _MOST_TICKS:
            return False
        digit = _DIGIT_WIDTH * self.axis.majorTicks[0].label1.get_size()
        widths = digit * np.array([len(_label(tick)) + 1 for tick in ticks])
        gaps = np.diff(np.log(ticks)) / span * size_in_points(self.axis.axes)[0]
        return bool((gaps >= (widths[1:] + widths[:-1]) / 2).all())


def _finest_first(low: float, high: float) -> Iterator[Array]:
    if high < _NARROW * low:
        for power, multiple in product(np.floor(np.log10(high - low)) + np.array([-1, 0]), (1, 2, 5)):
            step = multiple * 10**power
            yield 1 + step * np.arange(np.floor((low - 1) / step), (high - 1) / step + 1)
    powers = np.arange(np.floor(np.log10(low)), np.log10(high) + 1)
    yield from (np.outer(10**powers, multiples).ravel() for multiples in _IN_A_DECADE)
    yield from (10 ** powers[powers % apart == 0] for apart in _DECADES_APART)
