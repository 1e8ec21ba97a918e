"""The within transformation: what is left of each slope's column once the levels have explained all they can."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._design.part import Part
from .._estimate.rank import SUM_NOISE, independent_columns
from .._optimize.cholesky import Cholesky
from ..backends.arrays import Array
from .equations import Equations, LevelSolver
from .panel import Panel, codes_of, design_of, slopes_of

# The error that may stay in a column, as a share of its length. It must be well under what counts as aliased.
_PRECISION = 1e-10
_ROUNDING = 1e-6  # of an aliased column's length. A smaller share of another column in it is noise


class Within(NamedTuple):
    panel: Panel
    means: Array  # (levels, slopes): what was taken from each column at each level
    squares: Array  # of each column beforehand

    @classmethod
    def of(cls, panel: Panel, equations: Equations, solver: LevelSolver, precision: float = _PRECISION) -> Within:
        """The equations give the rows' weights."""
        sums, of_levels = equations.border(np.empty(0, int)), equations.without_slopes()
        if not np.isfinite(sums).all():
            raise panel.data.explain()
        squares, means = sums[panel.slopes, 1:].diagonal(), np.empty((panel.n_slopes, panel.factors[-1].stop))
        for own, target, size in zip(means, sums[panel.levels, 1:].T, np.sqrt(squares), strict=True):
            own[:] = of_levels.solve(
                np.r_[0.0, target], lambda rest: np.r_[0.0, solver.solve(rest[1:])], precision * size
            )[1:]
        return cls(panel.derive(_less_means, means), means.T, squares)


class Rank(NamedTuple):
    """Masks of the slopes."""

    is_kept: Array
    is_entangled: Array  # it is left out, or is among those that determine one that is
    is_absorbed: Array  # the levels alone determine it

    @classmethod
    def of(cls, within: Within, equations: Equations, order: Array, noise: Array) -> Rank:
        """Of slopes that determine each other, the last in this ``order`` goes. ``noise`` is in each one's squares."""
        gram, noise = equations.slope_gram(), noise + SUM_NOISE * within.squares
        is_kept, order = np.zeros(order.size, bool), order[np.isfinite(noise[order])]
        is_kept[order] = independent_columns(gram[np.ix_(order, order)], noise[order])
        is_entangled, is_absorbed, lengths = ~is_kept, gram.diagonal() <= noise, np.sqrt(gram.diagonal())
        if is_kept.any() and (is_mixed := ~is_kept & ~is_absorbed).any():
            shares = Cholesky(gram[np.ix_(is_kept, is_kept)]).inverse() @ gram[np.ix_(is_kept, is_mixed)]
            is_entangled[is_kept] = (np.abs(shares) * lengths[is_kept, None] > _ROUNDING * lengths[is_mixed]).any(
                axis=1
            )
        return cls(is_kept, is_entangled, is_absorbed)


def only_slopes(part: Part, kept: Array) -> Part:
    return _with_slopes(part, [slopes_of(part)[place] for place in kept])


def _less_means(part: Part, means: Array) -> Part:
    codes = codes_of(part)
    return _with_slopes(part, [cells - codes.times(own) for cells, own in zip(slopes_of(part), means, strict=True)])


def _with_slopes(part: Part, slopes: list[Array]) -> Part:
    return part.with_columns(replace(part.rows, design=design_of(slopes, part.rows.design.n_rows, codes_of(part))))
