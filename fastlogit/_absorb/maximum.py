"""The maximum of the likelihood with fixed effects, or its limit where rows are separated."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._design.part import Part
from .._estimate.separation import SEPARATED
from .._optimize.meter import Meter
from .._optimize.objective import Goal
from ..backends.arrays import Array
from .newton import Ending, minimise
from .reduced import Reduced


class Maximum(NamedTuple):
    whole: Reduced
    tied: Reduced | None  # the rows that are not separated, if there are any
    ending: Ending
    directions: list[Array]  # for the source's columns. Each separates some of the rows that those before it left

    @property
    def n_tied(self) -> int:
        return self.tied.panel.data.totals.n_rows if self.tied else 0

    @property
    def is_separated(self) -> Array:
        """A mask of the slopes that all the rows can tell apart, and the tied rows cannot."""
        if not self.directions or self.tied is None:
            return np.asarray(self.whole.rank.is_kept & bool(self.directions))
        return np.asarray(self.whole.rank.is_kept & self.tied.rank.null_directions.any(axis=1))

    def loss(self) -> float:
        return self.tied.panel.data.evaluate(self.ending.theta).loss if self.tied else 0.0


def maximise(whole: Reduced, goal: Goal, meter: Meter) -> Maximum:
    tied, directions = whole, []
    while (ending := minimise(tied, goal, meter)).direction is not None:
        directions.append(ending.direction)
        rest = tied.source.derive(_tied_rows, directions[-1])
        if not rest.data.totals.n_rows:
            return Maximum(whole, None, ending, directions)
        if rest.data.totals.n_rows == tied.source.data.totals.n_rows:  # so each round leaves fewer, and they must end
            return Maximum(whole, tied, ending._replace(outcome="gave up"), directions[:-1])
        tied = whole.again(rest, whole.rank.is_kept)
    return Maximum(whole, tied, ending, directions)


def _tied_rows(part: Part, direction: Array) -> Part:
    return part.take(np.flatnonzero(np.abs(part.times(direction)) < SEPARATED))
