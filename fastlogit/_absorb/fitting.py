"""From prepared data whose terms absorb some factors to a `Model`."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .._design.dataset import Dataset
from .._design.prepare import Prepared
from .._design.terms import Terms
from .._errors import advising, listing
from .._estimate.estimation import goal_for, null_fit, report_shortfall
from .._estimate.rank import storage_noise
from .._inference.aliasing import arbitrary_losses
from .._inference.assembly import record_of
from .._inference.covariance import covariance_kind
from .._inference.likelihood import log_constant
from .._model.fitted import Limit, Record
from .._model.model import Model
from .._optimize.meter import Meter
from .._options import Options
from .._progress import Progress
from ..backends.arrays import Array
from ..backends.block_matrix import spans
from . import notes
from .constant_levels import ConstantLevels
from .counting import count_effects
from .errors import slope_covariance
from .limit import TOLERANCE, finite_and_direction, fixed_effects
from .maximum import Maximum, either_way, maximise
from .notes import Findings
from .panel import Panel
from .reduced import Reduced

_MOST_CELLS = 2**31  # of the slopes' dense columns, of which a fit holds three copies


def fit_absorbing(prepared: Prepared, options: Options) -> Model:
    terms = prepared.terms
    with prepared.working(), Progress(options.progress, "fitting", "epochs") as progress:
        data, meter = prepared.data.centred(), Meter(progress, options.max_epochs)
        constant, whole = _usable_rows(data, terms)
        goal = goal_for(whole.source.data, options, prepared.has_survey_weights)
        maximum = maximise(whole, goal, meter)
        with advising(ridge="the factors as terms"):
            report_shortfall(maximum.ending.outcome, options)
        masks = (~whole.rank.is_kept, whole.rank.is_absorbed, maximum.is_separated, either_way(maximum, goal))
        found = Findings._make(terms.named(np.r_[False, mask]) for mask in masks)
        return _model(replace(prepared, data=data), options, constant, maximum, found, np.array(meter.history))


def _usable_rows(data: Dataset, terms: Terms) -> tuple[ConstantLevels, Reduced]:
    factors = spans([factor.size for factor in terms.absorbed])
    if terms.size * (data.totals.n_rows // len(data.parts) + data.width) > _MOST_CELLS:
        largest = max(terms.table or (), key=lambda term: term.size).name
        raise ValueError(
            f"beside fixed effects each of the {terms.size:,} other terms takes a dense column, and they are too "
            f"many; the largest is {largest}, and if that is a factor, absorb it too"
        )
    constant = ConstantLevels.of(data, factors[-1].stop)
    if not constant.is_used.any():
        names = listing(repr(factor.name) for factor in terms.absorbed)
        raise ValueError(f"no rows are left to fit, as the outcome never varies within a level of {names}")
    panel = Panel.of(data, factors, constant.signs != 0)
    return constant, Reduced.of(panel, terms.columns[1:] - 1, storage_noise(data)[panel.slopes])


def _model(
    prepared: Prepared, options: Options, constant: ConstantLevels, maximum: Maximum, found: Findings, history: Array
) -> Model:
    terms, used = prepared.terms, replace(prepared, data=maximum.whole.source.data)
    record = _record(used, options, constant, maximum, found)
    finite, direction = finite_and_direction(prepared.data, constant, maximum)
    limit = Limit(terms.to_caller(finite), terms.to_caller(direction), TOLERANCE)
    is_infinite, log_orders = terms.to_caller(np.r_[False, maximum.is_separated]), log_constant(used)
    return Model(
        coef=np.where(is_infinite, np.copysign(np.inf, limit.direction), limit.finite)[1:],
        intercept=0.0,
        classes=prepared.classes,
        backend=prepared.backend,
        solver=options.solver,
        converged=maximum.ending.outcome == "converged",
        loss_history=history,
        n_rows=used.data.totals.n_rows,
        loglik=(log_orders - maximum.loss()) * prepared.weight_unit,
        null_loglik=(log_orders - null_fit(used.data, fit_intercept=True)[1]) * prepared.weight_unit,
        aliased=found.aliased,
        separated=found.separated,
        undetermined=found.undetermined,
        packed_covariance=slope_covariance(maximum, record, prepared.stratum_sizes) if record.covariance else None,
        design_terms=terms,
        record=record._replace(left_out=prepared.data.totals.n_rows - used.data.totals.n_rows),
        limit=limit if found.separated else None,
        null_directions=_null_directions(terms, maximum.whole),
        absorbed=fixed_effects(finite, direction, constant, maximum),
    )


def _record(used: Prepared, options: Options, constant: ConstantLevels, maximum: Maximum, found: Findings) -> Record:
    totals, whole = used.data.totals, maximum.whole
    n_effects = count_effects(whole.source, whole.solver, constant.is_used)
    warnings = (
        *notes.of_aliasing(found),
        *notes.of_separation(found, totals.n_rows - maximum.n_tied),
        *notes.of_bias(totals.weight, n_effects, whole.panel.n_slopes),
    )
    kind = covariance_kind(options, used.has_survey_weights) if maximum.ending.outcome == "converged" else None
    return record_of(used, options, kind, warnings)._replace(fit_intercept=False, effects=n_effects)


def _null_directions(terms: Terms, whole: Reduced) -> Array | None:
    """As `aliasing.null_directions`, but of the slopes alone."""
    random, losses = np.random.default_rng(0), arbitrary_losses(terms, np.r_[False, ~whole.rank.is_kept])
    mixes = [whole.rank.null_directions[:, lost - 1] @ random.uniform(1, 2, lost.size) for lost in losses]
    return np.array([terms.to_caller(np.r_[0.0, mix]) for mix in mixes]) if mixes else None
