"""Counting a fit's passes over all its rows."""

from __future__ import annotations

import math

from .._progress import Progress
from ..backends.arrays import Array
from ..backends.protocol import GRADIENT, Order
from .objective import Objective, Point


class Meter:
    """Keeps the model's loss history, the caller's limits and the progress bar."""

    def __init__(self, progress: Progress, max_passes: int | None = None, max_steps: float = math.inf) -> None:
        """Passes and steps have a limit each, since a step of Newton's method may take several passes."""
        self._progress, self.max_passes, self.steps_left = progress, max_passes, max_steps
        self.history: list[float] = []

    @property
    def is_spent(self) -> bool:
        """Whether the limits allow no further pass."""
        return self.steps_left <= 0 or len(self.history) >= (self.max_passes or math.inf)

    @property
    def is_limited(self) -> bool:
        return self.max_passes is not None or self.steps_left < math.inf

    def evaluate(self, objective: Objective, x: Array, order: Order = GRADIENT) -> Point:
        point = objective.evaluate(x, order)
        if not self.is_spent:
            self.record(min([*self.history[-1:], objective.recorded(point) / objective.data.totals.weight]))
        return point

    def record(self, *objectives: float) -> None:
        self.history.extend(objectives)
        self._progress.advance(len(objectives), objective=objectives[-1])


class _Unmetered(Meter):
    def record(self, *objectives: float) -> None:
        pass


#: For work that does not count, such as the fit of a sample.
UNMETERED = _Unmetered(Progress(False, "", ""))
