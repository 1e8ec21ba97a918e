"""The within transformation: what is left of each slope's column once the levels have explained all they can."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._design.dataset import Part, spread_rows
from .._errors import ConvergenceError
from .._estimate.rank import SUM_NOISE, independent_columns
from .._optimize.cholesky import square_root
from ..backends.arrays import Array
from ..backends.caching import cached_property
from .equations import Equations, LevelSolver
from .linkage import Linkage
from .panel import Panel, codes_of, slopes_of, with_slopes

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
