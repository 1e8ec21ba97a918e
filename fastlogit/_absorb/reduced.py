"""`Reduced`: a panel made ready for Newton's method."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .._design.dataset import spread_rows
from .._design.part import Part
from ..backends.arrays import Array
from ..backends.caching import cached_property
from .equations import Equations
from .level_solver import LevelSolver
from .linkage import Linkage
from .panel import Panel, slopes_of
from .within import Rank, Within, less_means, only_slopes

_FAR_OUT = 100.0  # times a column's usual size


@dataclass(frozen=True)
class Reduced:
    """A panel after the within transformation, without the slopes that its rows cannot tell apart."""

    source: Panel
    order: Array  # this and the noise are as `Rank.of` takes them
    noise: Array
    panel: Panel
    rank: Rank
    means: Array  # of all the source's slopes: see `Within`
    solver: LevelSolver

    @classmethod
    def of(cls, source: Panel, order: Array, noise: Array, is_exact: bool = False) -> Reduced:
        equations = Equations(source.data.held(_evened))
        solver = LevelSolver(source, equations)
        within = Within.of(source, equations, solver)
        rank = Rank.of(within, Equations(equations.parts.derive(less_means, within.means.T)), order, noise, is_exact)
        panel = within.panel if rank.is_kept.all() else within.panel.derive(only_slopes, np.flatnonzero(rank.is_kept))
        return cls(source, order, noise, panel, rank, within.means, solver)

    def again(self, source: Panel, is_wanted: Array) -> Reduced:
        """For other rows, and at most the slopes that a mask marks."""
        return Reduced.of(source, self.order, np.where(is_wanted, self.noise, np.inf), is_exact=True)

    def to_source(self, theta: Array) -> Array:
        """The coefficients that give the same fit with the columns as they were."""
        slopes = np.zeros(self.source.n_slopes)
        slopes[self.rank.is_kept] = theta[self.panel.slopes]
        return np.r_[0.0, slopes, theta[self.panel.levels] - self.means @ slopes]

    def null_direction(self, shares: Array) -> Array:
        """For the source's columns: these shares of the slopes that are left out, and what makes up for them."""
        slopes = self.rank.null_directions @ shares
        return np.r_[0.0, slopes, -self.means @ slopes]

    @cached_property
    def linkage(self) -> Linkage:
        return Linkage(self.source, self.solver)


def _evened(part: Part) -> Part:
    """With far-out rows given little weight. Any weights will do for the rank.

    Such a row would otherwise drag its levels' means with it, and make its column look like theirs.
    """
    excess = None
    for cells in slopes_of(part):
        sample = np.abs(cells[spread_rows(cells.size)])
        sample = sample[sample > 0] if sample.any() else np.abs(cells[cells != 0])
        if sample.size and max(cells.max(), -cells.min()) > (limit := _FAR_OUT * np.median(sample)):
            excess = np.maximum(1.0 if excess is None else excess, np.abs(cells) / limit)
    return part if excess is None else part.reweighted(part.rows.weights() / excess**2).centred(part.centre)
