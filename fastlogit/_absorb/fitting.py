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
from .._inference.assembly import record_of
from .._inference.covariance import covariance_kind
from .._inference.likelihood import log_constant
from .._model.fitted import Fitted
from .._model.record import Indeterminacy, Limit, Record
from .._optimize.meter import Meter
from .._optimize.state import Goal
from .._options import Options
from .._prepare import Prepared
from .._progress import Progress
from ..backends.arrays import Array
from ..backends.block_matrix import spans
from . import notes
from .advice import with_many_levels
from .as_terms import beside_fixed_effects
from .constant_levels import ConstantLevels
from .correction import Reported, corrected, uncorrected
from .either_way import either_way
from .limit import TOLERANCE, finite_part, fixed_effects, mix_of_directions, separating_direction
from .maximum import Maximum, maximise
from .notes import Findings
from .panel import Panel
from .profile import slope_covariance
from .reduced import Reduced

# Each slope takes a dense column, of which a fit holds three copies, and a solve of its own for the levels.
# With more slopes than this, even a small table takes tens of seconds.
_MOST_SLOPES, _MOST_CELLS = 1000, 2**31
# A null direction moves a row of unlinked levels by about the first, and so by far more than any tolerance for a slope.
# It moves a row of linked levels by well under the second.
_UNLINKED, _LINKED = 1e3, 1e-3


def fit_absorbing(prepared: Prepared, options: Options) -> Fitted:
    terms = prepared.terms
    with prepared.working(), Progress(options.progress, "fitting", "epochs") as progress:
        data, meter = prepared.data.centred(), Meter(progress, options.max_epochs)
        constant, whole = _usable_rows(data, terms)
        goal = goal_for(whole.source.data, options, prepared.has_survey_weights)
        maximum = maximise(whole, goal, meter)
        reported = _reported(maximum, prepared, options, goal)
        masks = (~whole.rank.is_kept, whole.rank.is_absorbed, maximum.is_separated, either_way(maximum, goal))
        found = Findings._make(terms.named(np.r_[False, mask]) for mask in masks)
        return _model(replace(prepared, data=data), options, constant, maximum, reported, found, meter)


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


def _model(
    prepared: Prepared,
    options: Options,
    constant: ConstantLevels,
    maximum: Maximum,
    reported: Reported,
    found: Findings,
    meter: Meter,
) -> Fitted:
    terms, used = prepared.terms, replace(prepared, data=maximum.whole.source.data)
    record, log_orders = _record(used, options, reported, found), log_constant(used)
    finite, direction = finite_part(prepared.data, reported.fit), separating_direction(prepared.data, constant, maximum)
    effects = fixed_effects(finite, direction, constant, maximum)
    effects = effects._replace(adjustment=reported.adjustment, leverage=reported.leverage)
    if (mix := mix_of_directions(prepared.data, maximum)) is not None:
        effects = effects._replace(mix=np.r_[terms.to_caller(mix), mix[1 + terms.size :]])
    if reported.is_corrected:
        effects = effects._replace(uncorrected=_coef(terms, finite_part(prepared.data, maximum), direction, maximum))
    covariance = None
    if record.covariance:
        covariance = slope_covariance(maximum, reported.profile, terms.columns[1:] - 1, record, prepared.stratum_sizes)
    return Fitted(
        family=prepared.data.family,
        coef=_coef(terms, finite, direction, maximum),
        intercept=0.0,
        classes=prepared.classes,
        backend=prepared.backend,
        solver=options.solver,
        converged=maximum.ending.outcome == "converged",
        loss_history=np.array(meter.history),
        n_rows=used.data.totals.n_rows,
        loglik=(log_orders - maximum.loss()) * prepared.weight_unit,
        null_loglik=(log_orders - null_fit(used.data, fit_intercept=True)[1]) * prepared.weight_unit,
        aliased=found.aliased,
        separated=found.separated,
        undetermined=found.undetermined,
        packed_covariance=covariance,
        design_terms=terms,
        record=record._replace(left_out=prepared.data.totals.n_rows - used.data.totals.n_rows),
        limit=Limit(terms.to_caller(finite), terms.to_caller(direction), TOLERANCE) if found.separated else None,
        null_directions=_null_directions(terms, maximum.whole),
        indeterminacy=_indeterminacy(prepared, maximum.whole),
        absorbed=effects,
    )


def _coef(terms: Terms, finite: Array, direction: Array, maximum: Maximum) -> Array:
    is_infinite = terms.to_caller(np.r_[False, maximum.is_separated])
    return np.where(is_infinite, np.copysign(np.inf, terms.to_caller(direction)), terms.to_caller(finite))[1:]


def _record(used: Prepared, options: Options, reported: Reported, found: Findings) -> Record:
    fit = reported.fit
    warnings = (*notes.of_aliasing(found), *notes.of_separation(found, used.data.totals.n_rows - fit.n_tied))
    kind = covariance_kind(options, used.has_survey_weights) if fit.ending.outcome == "converged" else None
    return record_of(used, options, kind, (*warnings, *reported.notes))._replace(
        fit_intercept=False,
        effects=fit.whole.linkage.n_effects,
        bias_correction="analytical" if reported.is_corrected else None,
    )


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
