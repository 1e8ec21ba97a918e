"""The separated slopes that could go to either infinity."""

from __future__ import annotations

import numpy as np

from .._design.dataset import Dataset
from .._design.free import Free
from .._design.part import Binding, Part
from .._estimate import maximum as ordinary
from .._estimate import signs
from .._estimate.separation import SEPARATED
from .._optimize.meter import UNMETERED
from .._optimize.objective import Goal
from .._optimize.problem import Problem
from ..backends.arrays import Array
from ..backends.rows import Design, Rows
from .maximum import Maximum, maximise
from .panel import Panel

# Effects that only separated rows tell apart. With more in all, or for each separated slope, refits are quicker.
_MOST_LOOSE, _LOOSE_FOR_A_REFIT = 500, 30
_NOISE = 1e-8  # of a column's length in the tied rows: a hundred times what the within transformation leaves
_ROUNDING = 1e-9  # in a sum of random effects of about 1
_ROUGH = Goal(1e-3, 1e-3)  # only the separation is wanted


def either_way(maximum: Maximum, goal: Goal) -> Array:
    """A mask of the slopes."""
    mask, whole, tied = maximum.is_separated, maximum.whole, maximum.tied
    if not (n_slopes := int(np.count_nonzero(mask))):
        return mask
    n_loose = whole.linkage.n_effects - (tied.linkage.n_effects if tied else 0)
    if n_loose <= min(_MOST_LOOSE, _LOOSE_FOR_A_REFIT * n_slopes):
        mask[mask] = _turned(_small_problem(maximum, n_loose))[:n_slopes]
        return mask
    for slope in np.flatnonzero(mask).tolist():  # it can, if as many rows are separated without it
        without = whole.again(whole.source, whole.rank.is_kept & (np.arange(mask.size) != slope))
        mask[slope] = maximise(without, goal, UNMETERED).n_tied == maximum.n_tied
    return mask


def _turned(problem: Problem) -> Array:
    _, _, whole, separation, _ = ordinary.maximise(problem, _ROUGH)
    if separation is None:
        return np.zeros(problem.free.size, bool)
    return signs.either_way(whole, separation, signs.infinite_signs(whole, separation))[1:]


def _small_problem(maximum: Maximum, n_loose: int) -> Problem:
    """An ordinary one with the same separating directions. Its columns are the separated slopes and the loose effects.

    Each column is what the separated rows do along a direction that moves no tied row. The slopes that the tied rows
    keep must follow the others, and a row at even odds holds each of them to that.
    """
    panel, tied, mask = maximum.whole.source, maximum.tied, maximum.is_separated
    random, n_slopes = np.random.default_rng(0), int(np.count_nonzero(mask))
    basis, noise = np.zeros((n_slopes + n_loose, panel.data.width)), np.full(n_slopes + n_loose, _ROUNDING)
    for direction, slope in zip(basis, np.flatnonzero(mask), strict=False):
        shares = 1.0 * (np.arange(mask.size) == slope)
        direction[:] = tied.null_direction(shares) if tied else np.r_[0.0, shares, np.zeros(panel.factors[-1].stop)]
    for effects in basis[n_slopes:, panel.levels]:
        effects[:] = tied.linkage.null_direction(random) if tied else random.standard_normal(effects.size)
    slopes, spreads = basis[:, panel.slopes], _lengths(panel) / np.sqrt(panel.data.totals.weight)
    noise[:n_slopes] = np.abs(slopes[:n_slopes]) @ _lengths(tied.source) * _NOISE if tied else 0.0
    ties = (np.eye(n_slopes, len(basis)) - slopes.T[mask]) * spreads[mask, None]
    parts = panel.data.held(_separated_moves, maximum.directions, basis, noise, ties[ties.any(axis=1)])
    data = Dataset.of(parts, panel.data.explain)
    return Problem(data, Free.of_columns(np.arange(1, data.width), data.width))


def _lengths(panel: Panel) -> Array:
    return np.sqrt(panel.data.sums_and_squares[1, panel.slopes])


def _separated_moves(part: Part, directions: list[Array], basis: Array, noise: Array, ties: Array) -> Part:
    is_separated = np.logical_or.reduce([np.abs(part.times(direction)) >= SEPARATED for direction in directions])
    rows = part.rows.take(np.flatnonzero(is_separated))
    moves = rows.design.times(basis.T)
    cells = np.vstack([moves * (np.abs(moves) > noise), ties])
    return Part(Rows(Design(cells), np.r_[rows.outcome, np.full(len(ties), 0.5)]), part.family, Binding("numpy", None))
