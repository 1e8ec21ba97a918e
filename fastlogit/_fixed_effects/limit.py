"""Where the coefficients go when some rows are predicted perfectly, and which slopes could go to either infinity."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from .._design.dataset import Binding, Dataset, Part
from .._design.free import Free
from .._estimate import maximum as ordinary
from .._estimate.separation import limit
from .._estimate.separation.search import SEPARATED, margins
from .._inference.aliasing import column_lengths
from .._model.record import FixedEffects
from .._optimize.objective import UNMETERED, Goal
from .._optimize.problem import Problem
from ..backends.arrays import Array
from ..backends.rows import Design, Rows
from .maximum import Maximum, maximise
from .panel import ConstantLevels, Panel

#: A row that the direction moves by less than this stays where it is. Separated rows lie at 1 or more.
TOLERANCE = 1e-3


def finite_part(data: Dataset, fit: Maximum) -> Array:
    """The fit is ``finite + t * direction`` as t grows. Both are for the columns as they are; ``data`` is centred."""
    return _to_raw(data, fit, fit.tied.to_source(fit.ending.theta)) if fit.tied else np.zeros(data.width)


def separating_direction(data: Dataset, constant: ConstantLevels, maximum: Maximum) -> Array:
    """Each part of it must outweigh those that were found after it.

    So of the levels whose outcome never varies, those of an earlier round have larger entries, and those of one round
    have entries of one size.
    """
    panel, direction = maximum.whole.source, np.zeros(data.width)
    is_moving = np.r_[False, maximum.is_separated, np.ones(panel.factors[-1].stop, bool)]
    for found in maximum.directions[::-1]:
        direction += found * is_moving * _outweighing(data, found * is_moving, direction)
    direction, size = _to_raw(data, maximum, direction), 0.0
    direction[panel.levels] *= constant.is_used
    for earlier in _rounds(constant, data.width):
        size = max(size + 1, _outweighing(data.uncentred(), earlier, direction))
        direction += earlier * size
    return direction


def mix_of_directions(data: Dataset, maximum: Maximum) -> Array | None:
    """Of those that move separated rows alone. See `Limit`."""
    if not maximum.directions or (tied := maximum.tied) is None:
        return None
    panel, random = maximum.whole.source, np.random.default_rng(0)
    shares = maximum.is_separated * random.uniform(1, 2, panel.n_slopes) / column_lengths(panel.data)[panel.slopes]
    mix = tied.null_direction(shares)
    if not tied.linkage.is_linked:
        mix[panel.levels] += tied.linkage.null_direction(random)
    return _to_raw(data, maximum, mix)


def _outweighing(data: Dataset, direction: Array, so_far: Array) -> float:
    return max(data.map(_multiple, direction, so_far)) if so_far.any() else 1.0


def _to_raw(data: Dataset, maximum: Maximum, theta: Array) -> Array:
    """The first factor takes up what centring moved to the intercept."""
    panel, raw = maximum.whole.source, data.to_raw(theta)
    raw[panel.levels][panel.factors[0]] += raw[0]
    raw[0] = 0.0
    return raw


def fixed_effects(finite: Array, direction: Array, constant: ConstantLevels, maximum: Maximum) -> FixedEffects:
    """In each factor but the first, the first level that has an estimate is at zero."""
    panel, tied = maximum.whole.source, maximum.tied
    values, is_known = finite[panel.levels].copy(), constant.is_used
    if maximum.directions:
        is_known = tied.linkage.is_used if tied else np.zeros(values.size, bool)
    for factor in panel.factors[1:]:
        base = values[factor][is_known[factor].argmax()]
        values[factor] -= base
        values[panel.factors[0]] += base
    values[~is_known] = np.where(constant.signs, constant.signs * np.inf, np.nan)[~is_known]
    return FixedEffects(values, direction[panel.levels] if direction.any() else None, TOLERANCE)


def _rounds(constant: ConstantLevels, width: int) -> Iterator[Array]:
    """A direction for each round's levels, from the last round to the first."""
    for found in range(constant.rounds.max(), 0, -1):
        yield np.r_[np.zeros(width - constant.signs.size), constant.signs * (constant.rounds == found)]


def _multiple(part: Part, direction: Array, so_far: Array) -> float:
    """How much of a direction must be added to take the rows that it separates to 1."""
    sides = part.comparisons.sides()
    gains, starts = (margins(part.times(theta), *sides) for theta in (direction, so_far))
    is_gaining = (gains > SEPARATED) & np.isfinite(gains)
    return float(np.max((1 - starts[is_gaining]) / gains[is_gaining], initial=1.0))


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
    return limit.either_way(whole, separation, limit.infinite_signs(whole, separation))[1:]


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
