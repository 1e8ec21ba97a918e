"""From prepared data whose terms absorb some factors to a `Model`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from .._design.dataset import Dataset
from .._design.free import Free
from .._design.part import Part
from .._design.prepare import Prepared
from .._errors import listing
from .._estimate.estimation import goal_for, null_fit, report_shortfall
from .._estimate.maximum import Estimate
from .._estimate.rank import storage_noise
from .._inference.assembly import record_of
from .._inference.covariance import covariance, covariance_kind
from .._inference.likelihood import log_constant
from .._model.fitted import FixedEffects, Limit, Record
from .._model.model import Model
from .._model.packing import PackedCovariance
from .._optimize.meter import Meter
from .._optimize.problem import Problem
from .._optimize.state import Goal, Solution
from .._options import Options
from .._progress import Progress
from ..backends.arrays import Array
from ..backends.block_matrix import spans
from ..backends.caching import cached_property
from ..backends.protocol import HESSIAN
from . import notes
from .constant_levels import ConstantLevels
from .counting import count_effects
from .equations import Equations, with_curvatures
from .limit import TOLERANCE, combined
from .maximum import Maximum, Reduced, is_needed, maximise
from .panel import Panel, design_of, slopes_of
from .within import Within

_COVARIANCE_PRECISION = 1e-7  # of the within transformation, and so of a robust standard error
_MOST_CELLS = 2**31  # of the slopes' dense columns, of which a fit holds three copies


def fit_absorbing(prepared: Prepared, options: Options) -> Model:
    with prepared.working(), Progress(options.progress, "fitting", "epochs") as progress:
        return _Fit(prepared, options, Meter(progress, options.max_epochs)).model()


@dataclass(frozen=True)
class _Fit:
    """Masks of the slopes are in the design's order, and a ``theta`` is for its columns as they are."""

    prepared: Prepared
    options: Options
    meter: Meter

    @cached_property
    def data(self) -> Dataset:
        return self.prepared.data.centred()

    @cached_property
    def factors(self) -> list[slice]:
        return spans([factor.size for factor in self.prepared.terms.absorbed])

    @cached_property
    def constant(self) -> ConstantLevels:
        found = ConstantLevels.of(self.data, self.factors[-1].stop)
        if not found.is_used.any():
            names = listing(repr(factor.name) for factor in self.prepared.terms.absorbed)
            raise ValueError(f"no rows are left to fit, as the outcome never varies within a level of {names}")
        return found

    @cached_property
    def how_to_rank(self) -> tuple[Array, Array]:
        """The order and the noise, for `Rank`."""
        terms = self.prepared.terms
        return terms.columns[1:] - 1, storage_noise(self.data)[1 : 1 + terms.size]

    @cached_property
    def whole(self) -> Reduced:
        """The rows that are used."""
        terms, n_rows = self.prepared.terms, self.data.totals.n_rows
        if terms.size * (n_rows // len(self.data.parts) + terms.size + self.factors[-1].stop) > _MOST_CELLS:
            largest = max(terms.table or (), key=lambda term: term.size).name
            raise ValueError(
                f"beside fixed effects each of the {terms.size:,} other terms takes a dense column, and they are too "
                f"many; the largest is {largest}, and if that is a factor, absorb it too"
            )
        return Reduced.of(Panel.of(self.data, self.factors, self.constant.signs != 0), *self.how_to_rank)

    @cached_property
    def goal(self) -> Goal:
        return goal_for(self.whole.source.data, self.options, self.prepared.has_survey_weights)

    @cached_property
    def maximum(self) -> Maximum:
        found = maximise(self.whole, *self.how_to_rank, self.goal, self.meter)
        report_shortfall(found.ending.outcome, self.options)
        return found

    @cached_property
    def is_separated(self) -> Array:
        tied = self.maximum.tied
        is_lost = bool(self.maximum.directions) and (tied.rank.is_entangled if tied else True)
        return np.asarray(self.whole.rank.is_kept & is_lost)

    @cached_property
    def finite(self) -> Array:
        tied = self.maximum.tied
        return self._raw(tied.to_source(self.maximum.ending.theta)) if tied else np.zeros(self.data.width)

    @cached_property
    def direction(self) -> Array:
        direction = combined(self.prepared.data, chain(map(self._raw, self.maximum.directions[::-1]), self._rounds()))
        direction[self.whole.source.slopes] *= self.is_separated
        return direction

    def _rounds(self) -> Iterator[Array]:
        for levels, signs in self.constant.directions()[::-1]:
            direction = np.zeros(self.data.width)
            direction[self.whole.source.levels][levels] = signs
            yield direction

    def _raw(self, theta: Array) -> Array:
        """The first factor takes up what centring moved to the intercept."""
        raw = self.data.to_raw(theta)
        raw[self.whole.source.levels][self.factors[0]] += raw[0]
        raw[0] = 0.0
        return raw

    def model(self) -> Model:
        prepared, terms, maximum = self.prepared, self.prepared.terms, self.maximum
        used, converged = replace(prepared, data=self.whole.source.data), maximum.ending.outcome == "converged"
        aliased, separated, undetermined = (
            terms.named(np.r_[False, mask])
            for mask in (~self.whole.rank.is_kept, self.is_separated, self._either_way())
        )
        record = self._record(used, converged, aliased, separated, undetermined)
        finite, direction = (terms.to_caller(theta[: 1 + terms.size]) for theta in (self.finite, self.direction))
        is_infinite, constant = terms.to_caller(np.r_[False, self.is_separated]), log_constant(used)
        loss = maximum.tied.panel.data.evaluate(maximum.ending.theta).loss if maximum.tied else 0.0
        return Model(
            coef=np.where(is_infinite, np.copysign(np.inf, direction), finite)[1:],
            intercept=0.0,
            classes=prepared.classes,
            backend=prepared.backend,
            solver=self.options.solver,
            converged=converged,
            loss_history=np.array(self.meter.history),
            n_rows=used.data.totals.n_rows,
            loglik=(constant - loss) * prepared.weight_unit,
            null_loglik=(constant - null_fit(used.data, fit_intercept=True)[1]) * prepared.weight_unit,
            aliased=aliased,
            separated=separated,
            undetermined=undetermined,
            packed_covariance=self._covariance(record) if record.covariance else None,
            design_terms=terms,
            record=record,
            limit=Limit(finite, direction, TOLERANCE) if separated else None,
            absorbed=self._effects(),
        )

    def _either_way(self) -> Array:
        mask = self.is_separated.copy()
        for slope in np.flatnonzero(mask).tolist():
            mask[slope] = not is_needed(slope, self.whole, self.maximum, *self.how_to_rank, self.goal)
        return mask

    def _record(self, used: Prepared, converged: bool, *names: tuple[str, ...]) -> Record:
        totals, terms = used.data.totals, self.prepared.terms
        n_effects = count_effects(self.whole.source, self.whole.solver, self.constant.is_used)
        found = (
            *notes.of_aliasing(names[0], terms.named(np.r_[False, self.whole.rank.is_absorbed])),
            *notes.of_separation(totals.n_rows - self.maximum.n_tied, *names[1:]),
            *notes.of_bias(totals.weight, n_effects, self.whole.panel.n_slopes),
        )
        kind = covariance_kind(self.options, used.has_survey_weights) if converged else None
        left_out = self.data.totals.n_rows - totals.n_rows
        return record_of(used, self.options, kind, found)._replace(
            fit_intercept=False, effects=n_effects, left_out=left_out
        )

    def _effects(self) -> FixedEffects:
        levels, tied = self.whole.source.levels, self.maximum.tied
        values, signs = self.finite[levels].copy(), self.constant.signs.copy()
        is_known = self.constant.is_used if tied else np.zeros(values.size, bool)
        if tied and self.maximum.directions:
            is_known = tied.source.data.sums_and_squares[0, levels] > 0
        for factor in self.factors[1:] if tied else ():
            base = values[factor][is_known[factor].argmax()]
            values[factor] -= base
            values[self.factors[0]] += base
        values[~is_known] = np.where(signs, signs * np.inf, np.nan)[~is_known]
        return FixedEffects(values, self.direction[levels] if self.direction.any() else None, TOLERANCE)

    def _covariance(self, record: Record) -> PackedCovariance:
        """That of a fit to the slopes alone, once the levels are projected out under the rows' curvatures."""
        tied, ending, n_slopes = self.maximum.tied, self.maximum.ending, self.prepared.terms.size
        if tied is None or not tied.panel.n_slopes:
            return PackedCovariance.of_root(n_slopes, np.empty(0, int), np.zeros((0, 0)))
        equations, slopes = (
            Equations(tied.panel.data.held(with_curvatures, ending.theta)),
            ending.theta[tied.panel.slopes],
        )
        within = Within.of(tied.panel, equations, ending.solver, _COVARIANCE_PRECISION)
        effects = ending.theta[tied.panel.levels] + within.means @ slopes
        problem = _of_slopes(within.panel.derive(_with_effects_as_offset, effects))
        estimate = Estimate(
            problem, Solution.at(problem.evaluate(slopes, HESSIAN), "converged"), _of_slopes(self.whole.panel)
        )
        columns = (np.cumsum(tied.rank.is_kept) * (tied.rank.is_kept & ~self.is_separated))[self.how_to_rank[0]]
        return covariance(estimate, record, columns, np.arange(1 + slopes.size) == 0, self.prepared.stratum_sizes)


def _of_slopes(panel: Panel) -> Problem:
    return Problem(panel.data, Free.of_columns(np.r_[panel.slopes], panel.data.width))


def _with_effects_as_offset(part: Part, effects: Array) -> Part:
    design = part.rows.design
    offset = part.log_odds(np.r_[np.zeros(design.centrable.stop), effects])
    return part.with_columns(replace(part.rows, design=design_of(slopes_of(part), design.n_rows), offset=offset))
