"""The maximum of the likelihood with fixed effects, or its limit where rows are separated."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._design.part import Part
from .._optimize.meter import UNMETERED, Meter
from .._optimize.state import Goal
from ..backends.arrays import Array
from .equations import Equations, LevelSolver, with_own_weights
from .newton import Ending, minimise
from .panel import Panel
from .within import Rank, Within, only_slopes


@dataclass(frozen=True)
class Reduced:
    """A panel after the within transformation, without the slopes that its rows cannot tell apart."""

    source: Panel
    panel: Panel
    rank: Rank
    means: Array  # see `Within`
    solver: LevelSolver

    @classmethod
    def of(cls, source: Panel, order: Array, noise: Array) -> Reduced:
        """``order`` and ``noise`` are as for `Rank`. An infinite noise leaves a slope out."""
        equations = Equations(source.data.held(with_own_weights))
        solver = LevelSolver(source, equations.without_slopes())
        within = Within.of(source, equations, solver)
        rank = Rank.of(within, Equations(within.panel.data.held(with_own_weights)), order, noise)
        panel = within.panel if rank.is_kept.all() else within.panel.derive(only_slopes, np.flatnonzero(rank.is_kept))
        return cls(source, panel, rank, within.means[:, rank.is_kept], solver)

    def to_source(self, theta: Array) -> Array:
        """The coefficients that give the same fit with the columns as they were."""
        restored, slopes = np.zeros(self.source.data.width), theta[self.panel.slopes]
        restored[self.source.slopes][self.rank.is_kept] = slopes
        restored[self.source.levels] = theta[self.panel.levels] - self.means @ slopes
        return restored


class Maximum(NamedTuple):
    tied: Reduced | None  # the rows that are not separated, if there are any
    ending: Ending
    directions: list[Array]  # for the source's columns. Each separates some of the rows that those before it left

    @property
    def n_tied(self) -> int:
        return self.tied.panel.data.totals.n_rows if self.tied else 0


def maximise(reduced: Reduced, order: Array, noise: Array, goal: Goal, meter: Meter) -> Maximum:
    noise, directions = np.where(reduced.rank.is_kept, noise, np.inf), []
    while (ending := minimise(reduced.panel, reduced.solver, goal, meter)).direction is not None:
        directions.append(reduced.to_source(ending.direction))
        rest = reduced.source.derive(_tied_rows, directions[-1])
        if not rest.data.totals.n_rows:
            return Maximum(None, ending, directions)
        reduced = Reduced.of(rest, order, noise)
    return Maximum(reduced, ending, directions)


def is_needed(slope: int, whole: Reduced, found: Maximum, order: Array, noise: Array, goal: Goal) -> bool:
    """Whether fewer rows are separated without a slope. If as many are, it could go to either infinity."""
    noise = np.where(whole.rank.is_kept & (np.arange(noise.size) != slope), noise, np.inf)
    return maximise(Reduced.of(whole.source, order, noise), order, noise, goal, UNMETERED).n_tied > found.n_tied


def _tied_rows(part: Part, direction: Array) -> Part:
    return part.take(np.flatnonzero(np.abs(part.times(direction)) < 0.5))
