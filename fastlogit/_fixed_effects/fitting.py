"""From prepared data whose terms absorb some factors to a `Model`."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .._design.dataset import Dataset
from .._design.terms import Terms
from .._errors import advising, listing
from .._estimate.estimation import goal_for, null_fit, report_shortfall
from .._estimate.rank import storage_noise
from .._inference.aliasing import arbitrary_losses, column_lengths, indeterminacy, shares_apart, stretches
from .._inference.assembly import Findings, assemble, warn_of_aliasing
from .._model.fitted import Fitted
from .._model.record import FixedEffects, Indeterminacy
from .._optimize.objective import Goal, Meter
from .._options import Options
from .._prepare import Prepared
from .._progress import Progress
from ..backends.arrays import Array
from ..backends.block_matrix import spans
from . import bias
from .advice import with_many_levels
from .bias import Reported, beside_fixed_effects, corrected, uncorrected
from .limit import TOLERANCE, either_way, finite_part, fixed_effects, mix_of_directions, separating_direction
from .maximum import Maximum, maximise
from .panel import ConstantLevels, Panel
from .profile import estimate_of_slopes
from .within import Reduced

# Each slope takes a dense column, of which a fit holds three copies, and a solve of its own for the levels.
# With more slopes than this, even a small table takes tens of seconds.
_MOST_SLOPES, _MOST_CELLS = 1000, 2**31
# A null direction moves a row of unlinked levels by about the first, and so by far more than any tolerance for a slope.
# It moves a row of linked levels by well under the second.
_UNLINKED, _LINKED = 1e3, 1e-3


def fit_absorbing(prepared: Prepared, options: Options) -> Fitted:
    with prepared.working(), Progress(options.progress, "fitting", "epochs") as progress:
        prepared, meter = replace(prepared, data=prepared.data.centred()), Meter(progress, options.max_epochs)
        constant, whole = _usable_rows(prepared.data, prepared.terms)
        goal = goal_for(whole.source.data, options, prepared.has_survey_weights)
        maximum = maximise(whole, goal, meter)
        reported = _reported(maximum, prepared, options, goal)
        found = _examine(prepared, constant, maximum, reported, goal)
        estimate, used = estimate_of_slopes(maximum, reported.fit, reported.profile), whole.source.data
        history, null_loss = np.array(meter.history), null_fit(used, fit_intercept=True)[1]
        return assemble(
            replace(prepared, data=used), replace(options, fit_intercept=False), estimate, found, history, null_loss
        )


def _reported(maximum: Maximum, prepared: Prepared, options: Options, goal: Goal) -> Reported:
    """A fit that was cut short has no bias to judge."""
    reported = Reported(maximum, None)
    if maximum.ending.outcome == "converged":
        reported = corrected(maximum, prepared, goal) if options.bias_correction else uncorrected(maximum, prepared)
    with advising(ridge="the factors as terms"):
        report_shortfall(reported.fit.ending.outcome, options)
    of_terms = beside_fixed_effects(with_many_levels(prepared.terms), prepared, reported.fit, reported.profile)
    return reported._replace(notes=(*reported.notes, *of_terms))


def _usable_rows(data: Dataset, terms: Terms) -> tuple[ConstantLevels, Reduced]:
    factors = spans([factor.size for factor in terms.absorbed])
    if terms.size > _MOST_SLOPES or terms.size * (data.totals.n_rows // len(data.parts) + data.width) > _MOST_CELLS:
        largest = max(terms.table or (), key=lambda term: term.size)
        raise ValueError(
            f"beside fixed effects each of the {terms.size:,} other terms takes a dense column, and they are too many; "
            f"the largest is {largest.name}, with {largest.size:,}, and if that is a factor, absorb it too, after the |"
        )
    constant = ConstantLevels.of(data, factors[-1].stop)
    if not constant.is_used.any():
        names = listing(repr(factor.name) for factor in terms.absorbed)
        raise ValueError(f"no rows are left to fit, as the outcome never varies within a level of {names}")
    panel = Panel.of(data, factors, constant.signs != 0)
    return constant, Reduced.of(panel, np.argsort(terms.precedence[1:]), storage_noise(data)[panel.slopes])


def _examine(
    prepared: Prepared, constant: ConstantLevels, maximum: Maximum, reported: Reported, goal: Goal
) -> Findings:
    """As `assembly.examine`."""
    terms, rank, n_used = prepared.terms, maximum.whole.rank, maximum.whole.source.data.totals.n_rows
    masks = (~rank.is_kept, rank.is_absorbed & ~rank.is_kept, maximum.is_separated, either_way(maximum, goal))
    aliased, absorbed, separated, undetermined = (terms.named(np.r_[False, mask]) for mask in masks)
    others = [name for name in aliased if name not in absorbed]
    warnings = warn_of_aliasing({"the fixed effects": absorbed, "earlier terms and the fixed effects": others})
    warnings += bias.of_separation(separated, undetermined, n_used - maximum.n_tied)
    direction = separating_direction(prepared.data, constant, maximum)
    signs = np.r_[0.0, maximum.is_separated * np.copysign(1.0, direction[1 : 1 + terms.size])]
    record = {"effects": maximum.whole.linkage.n_effects, "left_out": prepared.data.totals.n_rows - n_used}
    return Findings(
        is_aliased=np.r_[False, ~rank.is_kept],
        signs=signs,
        direction=direction if separated else None,
        tolerance=TOLERANCE,
        aliased=aliased,
        separated=separated,
        undetermined=undetermined,
        notes=(*warnings, *reported.notes),
        null_directions=_null_directions(terms, maximum.whole),
        indeterminacy=_indeterminacy(prepared, maximum.whole),
        absorbed=_effects(prepared, constant, maximum, reported, direction, signs),
        record={**record, "bias_correction": "analytical" if reported.is_corrected else None},
    )


def _effects(
    prepared: Prepared, constant: ConstantLevels, maximum: Maximum, reported: Reported, direction: Array, signs: Array
) -> FixedEffects:
    terms, data = prepared.terms, prepared.data
    effects = fixed_effects(finite_part(data, reported.fit), direction, constant, maximum)
    if (mix := mix_of_directions(data, maximum)) is not None:
        effects = effects._replace(mix=np.r_[terms.to_caller(mix), mix[1 + terms.size :]])
    if reported.is_corrected:
        plain = np.where(signs, signs * np.inf, finite_part(data, maximum)[: signs.size])
        effects = effects._replace(uncorrected=terms.to_caller(plain)[1:])
    return effects._replace(adjustment=reported.adjustment, leverage=reported.leverage)


def _indeterminacy(prepared: Prepared, whole: Reduced) -> Indeterminacy | None:
    panel = whole.source
    direction = np.zeros(panel.data.width)
    if not whole.linkage.is_linked:
        direction[panel.levels] = _UNLINKED * whole.linkage.null_direction(np.random.default_rng(0))
    if whole.rank.is_kept.all():
        return Indeterminacy(direction, _LINKED) if direction.any() else None
    lengths = column_lengths(panel.data)[panel.slopes]
    shares = shares_apart(~whole.rank.is_kept, lengths)
    direction += whole.null_direction(shares @ stretches(whole.rank.null_directions @ shares * lengths[:, None]))
    # The tolerance goes by the least entry. With a constant that the intercept makes up for, no level's is mere noise.
    constant = 1 + 2 * np.abs(direction[panel.levels]).max()
    direction[panel.levels] += constant
    direction[0] = -constant * len(panel.factors)
    found = indeterminacy(prepared.terms, panel.data, direction)
    found.direction[0] -= prepared.data.centre @ direction  # a panel's columns were centred as they were copied
    return found


def _null_directions(terms: Terms, whole: Reduced) -> Array | None:
    """As `aliasing.null_directions`, but of the slopes alone."""
    random, losses = np.random.default_rng(0), arbitrary_losses(terms, np.r_[False, ~whole.rank.is_kept])
    mixes = [whole.rank.null_directions[:, lost - 1] @ random.uniform(1, 2, lost.size) for lost in losses]
    return np.array([terms.to_caller(np.r_[0.0, mix]) for mix in mixes]) if mixes else None
