"""Which fixed effects the rows can tell apart."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from .._design.dataset import Part
from ..backends.arrays import Array
from ..backends.caching import cached_property
from .equations import Equations, LevelSolver
from .panel import Panel, codes_of

_MOST_PROBES = 32  # each costs as much as projecting the levels out of one slope, and most panels need one
_PROBE_PRECISION = 1e-11  # of a probe's length
_PROBE_NOISE = 1e-4  # what that error can leave at a weakly linked level, where a true entry is about 1


class _Branch(NamedTuple):
    """A factor, and the larger one with which it falls into the most groups."""

    levels: slice
    parent: slice
    groups: Array  # of every level
    leaders: Array  # one of the factor's levels in each group


class Linkage:
    """Two factors lose one effect for each group of their levels that no row links with another.

    That is all that two can lose (Abowd, Creecy and Kramarz 2002). More factors can lose more, as age, year and cohort
    do, and those directions are found by least squares.
    """

    def __init__(self, panel: Panel, solver: LevelSolver) -> None:
        self._panel, self._solver = panel, solver
        self.is_used: Array = panel.data.sums_and_squares[0, panel.levels] > 0
        self._most = int(np.count_nonzero(self.is_used)) - len(panel.factors) + 1
        self._is_plain = len(panel.factors) == 1 or (solver.is_exact and solver.rank == self._most)

    @cached_property
    def n_effects(self) -> int:
        return self._solver.rank if self._solver.is_exact else self._n_by_branches - len(self._further)

    @property
    def is_linked(self) -> bool:
        """Whether every combination of levels has one sum of effects."""
        return self.n_effects == self._most

    def null_direction(self, random: np.random.Generator) -> Array:
        """A random mix of the changes to the effects that move no row. Levels with no rows are free to change."""
        direction = random.standard_normal(self.is_used.size) * ~self.is_used
        for branch in self._branches:
            self._trade(direction, branch, random.standard_normal(direction.size))
        return np.asarray(direction + random.standard_normal(len(self._further)) @ self._further)

    def partitions(self) -> Iterator[tuple[int, slice, Array]]:
        """The ways in which the factors divide the rows: a sign, one factor, and the group of each of its levels.

        Each factor counts once. What several share, as firms and their sectors share the sectors, is taken off again by
        inclusion and exclusion. A single group is no division.
        """
        factors = self._panel.factors
        subsets: list[tuple[int, ...]] = [(place,) for place in range(len(factors))]
        for subset in subsets:  # it grows, by subsets that add a later factor
            levels = factors[subset[0]]
            groups = self._groups(subset)[levels] if subset[1:] else np.arange(levels.stop - levels.start)
            if np.ptp(groups[self.is_used[levels]]):
                yield -((-1) ** len(subset)), levels, groups
                subsets += [] if self._is_plain else [(*subset, more) for more in range(subset[-1] + 1, len(factors))]

    @cached_property
    def _links(self) -> dict[tuple[int, int], Array]:
        pairs = combinations(range(len(self._panel.factors)), 2)
        return {pair: np.concatenate(list(self._panel.data.map(_links, *pair)), axis=1) for pair in pairs}

    def _groups(self, factors: tuple[int, ...]) -> Array:
        """For every level, its group under these factors."""
        links = [self._links[pair] for pair in combinations(sorted(factors), 2)]
        return _components(np.concatenate(links, axis=1), self.is_used.size)

    @cached_property
    def _branches(self) -> list[_Branch]:
        factors = self._panel.factors
        order = sorted(range(len(factors)), key=lambda place: factors[place].start - factors[place].stop)
        choices = ([self._branch(own, parent) for parent in order[:place]] for place, own in enumerate(order) if place)
        return [max(branches, key=lambda branch: branch.leaders.size) for branches in choices]

    def _branch(self, own: int, parent: int) -> _Branch:
        levels, groups = self._panel.factors[own], self._groups((own, parent))
        used = levels.start + np.flatnonzero(self.is_used[levels])
        return _Branch(levels, self._panel.factors[parent], groups, used[np.unique(groups[used], return_index=True)[1]])

    @property
    def _n_by_branches(self) -> int:
        return int(np.count_nonzero(self.is_used)) - sum(branch.leaders.size for branch in self._branches)

    def _trade(self, direction: Array, branch: _Branch, by_group: Array) -> None:
        """Move an amount in each group from the parent's levels to the branch's own."""
        amounts = by_group[branch.groups] * self.is_used
        direction[branch.levels] += amounts[branch.levels]
        direction[branch.parent] -= amounts[branch.parent]

    @cached_property
    def _further(self) -> Array:
        """Orthonormal rows: the null directions that the branches do not account for."""
        found = np.empty((0, self.is_used.size))
        if len(self._panel.factors) <= 2 or (self._solver.is_exact and self._solver.rank >= self._n_by_branches):
            return found
        for probe in self._probes():
            for branch in reversed(self._branches):
                by_group = np.zeros(probe.size)
                by_group[branch.groups[branch.leaders]] = -probe[branch.leaders]
                self._trade(probe, branch, by_group)
            probe -= found @ probe @ found
            if np.abs(probe).max() < _PROBE_NOISE:
                break
            found = np.vstack([found, probe / np.linalg.norm(probe)])
        return found

    def _probes(self) -> Iterator[Array]:
        """What is left of random effects once they move no row."""
        panel, random = self._panel, np.random.default_rng(0)
        equations = Equations(panel.data.held(_unweighted))
        solver, of_levels = LevelSolver(panel, equations), equations.without_slopes()
        for _ in range(_MOST_PROBES):
            probe = np.r_[0.0, random.standard_normal(self.is_used.size) * self.is_used]
            solved = of_levels.solve(of_levels.times(probe), solver.with_intercept, 0.0, _PROBE_PRECISION)
            yield (probe - solved.solution)[1:]


def _unweighted(part: Part) -> Part:
    return part.reweighted(None).centred(part.centre)


def _links(part: Part, first: int, second: int) -> Array:
    """Pairs of levels that link the same groups as the part's rows do, but are fewer."""
    block = codes_of(part)
    groups = _components(block.codes[:, [first, second]].T, block.shape[1])
    leaders = np.unique(groups, return_index=True)[1][groups]
    followers = np.flatnonzero(leaders != np.arange(groups.size))
    return np.array([followers, leaders[followers]])


def _components(links: Array, n_levels: int) -> Array:
    graph = coo_array((np.ones(links.shape[1], bool), tuple(links)), (n_levels, n_levels))
    return np.asarray(connected_components(graph, directed=False)[1])
