"""Freeing the slopes of the bias that fixed effects give them."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .._errors import listing, option
from .._optimize.objective import Goal
from .._prepare import Prepared
from ..backends.arrays import Array
from . import notes
from .bias import TOLERATED, Bias, Partition
from .maximum import Maximum
from .newton import with_slopes_held
from .profile import ProfileLikelihood
from .reduced import Reduced

# A correction of over a third of the slopes shows that they rest on pairs or triples, however long the other groups
# are. That is judged only if it is also over one standard error.
_MOST_SHARE, _NOTICEABLE = 1 / 3, 1.0


class Reported(NamedTuple):
    """The estimates that a model gives."""

    fit: Maximum  # which ends at the corrected slopes, if they are
    profile: ProfileLikelihood | None
    is_corrected: bool = False
    notes: tuple[str, ...] = ()
    adjustment: float = math.nan  # this and the leverage are for `FixedEffects`
    leverage: float = 0.0


def corrected(maximum: Maximum, prepared: Prepared, goal: Goal) -> Reported:
    """One step, which is exact for weak slopes. Repeating it until it settles would leave them more bias."""
    if (tied := maximum.tied) is None:
        return Reported(maximum, None)
    profile, theta = ProfileLikelihood.of(maximum), maximum.ending.theta
    bias = _bias(tied, profile, theta, prepared)
    if profile is None:
        return Reported(maximum, None, adjustment=bias.log_information / 2, leverage=bias.leverage)
    if cause := _obstacle(bias, profile, prepared):
        raise ValueError(
            f"the groups are too short to correct the bias that fixed effects give the slopes: {cause}. "
            f"Merge levels or absorb fewer factors; or {notes.CONDITIONAL}; "
            f"or pass {option('bias_correction', False)} for the plain estimates, which are too far from zero"
        )
    change, size = profile.step(bias.score)
    del profile  # it holds a copy of the slopes' columns
    start = np.r_[0.0, theta[tied.panel.slopes] + change, theta[tied.panel.levels]]
    fit = maximum._replace(ending=with_slopes_held(tied, start, goal))
    adjustment = math.nan if maximum.is_separated.any() else (bias.log_information + size**2) / 2
    return Reported(fit, ProfileLikelihood.of(fit), True, (), adjustment, bias.leverage)


def uncorrected(maximum: Maximum, prepared: Prepared) -> Reported:
    if (profile := ProfileLikelihood.of(maximum)) is None or maximum.tied is None:
        return Reported(maximum, None)
    bias = _bias(maximum.tied, profile, maximum.ending.theta, prepared)
    remedy = (
        notes.CONDITIONAL if _obstacle(bias, profile, prepared) else f"leave out {option('bias_correction', False)}"
    )
    warnings = notes.of_bias(bias, profile.step(bias.score)[1], _factors(prepared), remedy)
    return Reported(maximum, profile, notes=tuple(warnings))


def _bias(tied: Reduced, profile: ProfileLikelihood | None, theta: Array, prepared: Prepared) -> Bias:
    """With scores for the slopes alone. Without a profile there are none."""
    (panel, theta), partitions = (profile.panel, profile.theta) if profile else (tied.panel, theta), []
    for sign, levels, groups in tied.linkage.partitions():
        partitions.append(Partition(np.zeros(panel.data.width), sign))
        partitions[-1].numbering[panel.levels][levels] = groups
    bias = Bias.of(panel.data, theta, partitions, prepared.has_survey_weights)
    return bias._replace(score=bias.score[panel.slopes], remainders=bias.remainders[:, panel.slopes])


def _obstacle(bias: Bias, profile: ProfileLikelihood, prepared: Prepared) -> str | None:
    """Why the groups are too short for the correction, if they are. Sizes are in standard errors."""
    size, *remainders = (profile.step(score)[1] for score in (bias.score, *bias.remainders))
    few = f"levels of {_factors(prepared)} have so few informative observations that"
    if bias.has_short_groups:
        return f"{notes.shortness(bias, _factors(prepared))}, as in matched sets or pairs"
    if size > max(_NOTICEABLE, _MOST_SHARE * profile.distance_from_zero):
        return f"{few} the bias is about {size:.2g} standard errors, and over a third of the slopes"
    if sum(remainders) > TOLERATED:
        return f"{few} the corrected slopes could still be off by {sum(remainders):.2g} standard errors"
    return None


def _factors(prepared: Prepared) -> str:
    return listing(repr(factor.name) for factor in prepared.terms.absorbed)
