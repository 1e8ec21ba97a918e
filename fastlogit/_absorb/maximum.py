"""The maximum of the likelihood with fixed effects, or its limit where rows are separated."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._design.part import Part
from .._optimize.meter import UNMETERED, Meter
from .._optimize.state import Goal
from ..backends.arrays import Array
from .equations import Equations, with_own_weights
from .level_solver import LevelSolver
from .newton import Ending, minimise
from .panel import Panel
from .within import Rank, Within, only_slopes


@dataclass(frozen=True)
class Reduced:
    """A panel after the within transformation, without the slopes that its rows cannot tell apart."""

    source: Panel
    order: Array  # with the noise, as for `Rank`
    noise: Array
    panel: Panel
    rank: Rank
    means: Array  # see `Within`
    solver: LevelSolver

    @classmethod
    def of(cls, source: Panel, order: Array, noise: Array) -> Reduced:
        equations = Equations(source.data.held(with_own_weights))
        solver = LevelSolver(source, equations)
        within = Within.of(source, equations, solver)
        rank = Rank.of(within, Equations(within.panel.data.held(with_own_weights)), order, noise)
        panel = within.panel if rank.is_kept.all() else within.panel.derive(only_slopes, np.flatnonzero(rank.is_kept))
        return cls(source, order, noise, panel, rank, within.means[:, rank.is_kept], solver)

    def again(self, source: Panel, is_wanted: Array) -> Reduced:
        """For other rows, and at most the slopes that a mask marks."""
        return Reduced.of(source, self.order, np.where(is_wanted, self.noise, np.inf))

    def to_source(self, theta: Array) -> Array:
        """The coefficients that give the same fit with the columns as they were."""
        restored, slopes = np.zeros(self.source.data.width), theta[self.panel.slopes]
        restored[self.source.slopes][self.rank.is_kept] = slopes
        restored[self.source.levels] = theta[self.panel.levels] - self.means @ slopes
        return restored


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
    while (ending := minimise(tied.panel, tied.solver, goal, meter)).direction is not None:
        directions.append(tied.to_source(ending.direction))
        rest = tied.source.derive(_tied_rows, directions[-1])
        if not rest.data.totals.n_rows:
            return Maximum(whole, None, ending, directions)
        tied = whole.again(rest, whole.rank.is_kept)
    return Maximum(whole, tied, ending, directions)


def either_way(maximum: Maximum, goal: Goal) -> Array:
    """A mask of the separated slopes that could go to either infinity: as many rows are separated without them."""
    whole, mask = maximum.whole, maximum.is_separated
    for slope in np.flatnonzero(mask).tolist():
        without = whole.again(whole.source, whole.rank.is_kept & (np.arange(mask.size) != slope))
        mask[slope] = maximise(without, goal, UNMETERED).n_tied == maximum.n_tied
    return mask


def _tied_rows(part: Part, direction: Array) -> Part:
    return part.take(np.flatnonzero(np.abs(part.times(direction)) < 0.5))
