"""Where the coefficients go when some rows are predicted perfectly."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from .._design.dataset import Dataset
from .._design.part import Part
from .._estimate.separation import SEPARATED, margins
from .._inference.aliasing import column_lengths
from .._model.record import FixedEffects
from ..backends.arrays import Array
from .constant_levels import ConstantLevels
from .maximum import Maximum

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
