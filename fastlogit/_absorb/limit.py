"""Where the coefficients go when some rows are predicted perfectly."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

import numpy as np

from .._design.dataset import Dataset
from .._design.part import Part
from .._estimate.separation import SEPARATED, margins
from .._model.fitted import FixedEffects
from ..backends.arrays import Array
from .constant_levels import ConstantLevels
from .maximum import Maximum

#: A row that the direction moves by less than this stays where it is. Separated rows lie at 1 or more.
TOLERANCE = 1e-3


def finite_and_direction(data: Dataset, constant: ConstantLevels, maximum: Maximum) -> tuple[Array, Array]:
    """The fit is ``finite + t * direction`` as t grows. Both are for the columns as they are; ``data`` is centred."""
    panel, tied, direction = maximum.whole.source, maximum.tied, np.zeros(data.width)
    is_moving = np.r_[False, maximum.is_separated, np.ones(panel.factors[-1].stop, bool)]
    by_slopes = (found * is_moving for found in maximum.directions[::-1])
    for earlier in chain(by_slopes, _rounds(constant, data.width)):  # each must outweigh those found after it
        direction += earlier * (max(data.map(_multiple, earlier, direction)) if direction.any() else 1.0)
    finite = tied.to_source(maximum.ending.theta) if tied else np.zeros(data.width)
    raw = data.to_raw(np.column_stack([finite, direction]))
    raw[panel.levels][panel.factors[0]] += raw[0]  # the first factor takes up what centring moved to the intercept
    raw[0] = 0.0
    return raw[:, 0].copy(), raw[:, 1].copy()


def fixed_effects(finite: Array, direction: Array, constant: ConstantLevels, maximum: Maximum) -> FixedEffects:
    """In each factor but the first, the first level that has an estimate is at zero."""
    panel, tied = maximum.whole.source, maximum.tied
    values, is_known = finite[panel.levels].copy(), constant.is_used
    if maximum.directions:
        is_known = tied.source.data.sums_and_squares[0, panel.levels] > 0 if tied else np.zeros(values.size, bool)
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
    sides = part.sides()
    gains, starts = (margins(part.times(theta), *sides) for theta in (direction, so_far))
    is_gaining = (gains > SEPARATED) & np.isfinite(gains)
    return float(np.max((1 - starts[is_gaining]) / gains[is_gaining], initial=1.0))
