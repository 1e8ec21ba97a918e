"""What the rows can tell apart: which effects, by their `Linkage`, and which slopes, by the within transformation."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from .._design.dataset import Part, spread_rows
from .._errors import ConvergenceError
from .._estimate.rank import SUM_NOISE, independent_columns
from .._optimize.cholesky import square_root
from ..backends.arrays import Array
from ..backends.caching import cached_property
from .equations import Equations, LevelSolver
from .panel import Panel, codes_of, slopes_of, with_slopes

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


# The error that may stay in a column, as a share of its length. It must be well under what counts as aliased.
_PRECISION = 1e-10
_SHORTFALL = 100  # so many times that error is accepted, if rounding stands in the way
_ROUNDING = 1e-6  # of an aliased column's length. A smaller share of another column in it is noise


class Within(NamedTuple):
    panel: Panel
    means: Array  # (levels, slopes): what was taken from each column at each level
    squares: Array  # of each column beforehand

    @classmethod
    def of(cls, panel: Panel, equations: Equations, solver: LevelSolver, precision: float = _PRECISION) -> Within:
        """The equations give the rows' weights."""
        sums, of_levels = equations.slope_columns(), equations.without_slopes()
        if not np.isfinite(sums).all():
            raise panel.data.explain()

        squares, means = sums[panel.slopes].diagonal(), np.empty((panel.n_slopes, panel.factors[-1].stop))
        for own, target, length in zip(means, sums[panel.levels].T, np.sqrt(squares), strict=True):
            solution, error = of_levels.solve(np.r_[0.0, target], solver.with_intercept, precision * length)
            if not error <= _SHORTFALL * precision * length:
                raise ConvergenceError(
                    "the fixed effects could not be solved for, most likely as too few rows link their levels; "
                    "merge levels, or absorb fewer factors"
                )
            own[:] = solution[1:]
        return cls(panel.derive(less_means, means), means.T, squares)


class Rank(NamedTuple):
    is_kept: Array
    is_absorbed: Array  # the levels alone determine the slope
    null_directions: Array  # a column for each slope: if it is left out, a direction that the levels can make up for

    @classmethod
    def of(cls, within: Within, equations: Equations, order: Array, noise: Array, is_exact: bool) -> Rank:
        """Of slopes that determine each other, the last in this ``order`` goes.

        ``noise`` is what rounding may have put in each one's squares. An infinite one leaves a slope out. If the rank
        ``is_exact``, slopes that are only very much alike all stay: among some rows, a loss would mean separation.
        """
        gram, loose = equations.slope_gram(), noise + SUM_NOISE * within.squares
        is_kept, order = np.zeros(order.size, bool), order[np.isfinite(noise[order])]
        is_kept[order] = independent_columns(gram[np.ix_(order, order)], loose[order])
        is_absorbed, directions = gram.diagonal() <= loose, np.diag(1.0 * ~is_kept)
        if is_kept.any() and (~is_kept & ~is_absorbed).any():
            root, lengths = square_root(gram, equations.slope_products), np.sqrt(gram.diagonal())
            if is_exact:
                order, least = order[~is_absorbed[order]], noise + (_SHORTFALL * _PRECISION) ** 2 * within.squares
                is_kept[order] = _independent_in(root[:, order], least[order])
            is_mixed, directions = ~is_kept & ~is_absorbed, np.diag(1.0 * ~is_kept)
            shares = np.linalg.lstsq(root[:, is_kept] / lengths[is_kept], root[:, is_mixed], 0)[0]
            shares[np.abs(shares) < _ROUNDING * lengths[is_mixed]] = 0.0
            directions[np.ix_(is_kept, is_mixed)] = -shares / lengths[is_kept, None]
        return cls(is_kept, is_absorbed, directions)


def _independent_in(columns: Array, noise: Array) -> Array:
    """As `independent_columns`, from a root of the Gram matrix, which keeps twice the digits."""
    is_kept, basis = np.zeros(noise.size, bool), np.empty((0, len(columns)))
    for place, column in enumerate(columns.T):
        for _ in range(2):  # the second round removes the rounding of the first
            column = column - basis @ column @ basis
        if column @ column > noise[place]:
            is_kept[place], basis = True, np.vstack([basis, column / np.linalg.norm(column)])
    return is_kept


def only_slopes(part: Part, kept: Array) -> Part:
    return with_slopes(part, slopes_of(part)[kept])


def less_means(part: Part, means: Array) -> Part:
    codes, slopes = codes_of(part), np.empty(slopes_of(part).shape)
    for cells, own, left in zip(slopes_of(part), means, slopes, strict=True):
        np.subtract(cells, codes.times(own), out=left)
    return with_slopes(part, slopes)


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
