"""From a solver's estimate, or the compiled loop's results, to a model in the caller's terms and units."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .. import backends
from .._design.free import Free
from .._design.terms import Terms, unpenalised_terms
from .._errors import CollinearityWarning, SeparationWarning, flag, listing, noted, warn
from .._estimate.estimation import FULL_PRECISION, Unpenalised
from .._estimate.maximum import Estimate
from .._estimate.rank import Coordinates
from .._estimate.separation.limit import either_way, evenhanded, infinite_signs
from .._estimate.separation.search import SEPARATED
from .._estimate.small_fits import SmallFits
from .._families import BINOMIAL
from .._families.layout import Layout
from .._model.covariance import PackedCovariance
from .._model.fitted import Fitted
from .._model.record import FixedEffects, Indeterminacy, Limit, Record
from .._optimize.plan import compiled_rows, log
from .._options import SECOND_CLUSTER, Options
from .._prepare import Prepared
from ..backends.arrays import Array
from .aliasing import indeterminacy, null_directions
from .covariance import count_clusters, count_strata, covariance, covariance_kind, warn_of_few_clusters

if TYPE_CHECKING:
    from ..backends.numba_cpu.small_fits import Results

# Overlapping rows lie at zero but for rounding: this share of the direction's length, this share of the largest sum of
# its terms, and this much at least. Separated rows lie at 1 or more.
_TIE_BY_LENGTH, _TIE_BY_TERMS, _LEAST_TIE = 1e-9, 1e-13, 1e-8
_INTERCEPT_SHARE = 1e-4  # in that length; far from zero, columns give it a large intercept that cancels
_MIX_ALLOWANCE = 100  # times the rounding. A row that a mix of directions truly moves is moved far more than that
_MOST_NAMED = 20  # aliased terms in a warning


class Findings(NamedTuple):
    """What a fit shows of aliasing and separation. Vectors are in the design's order."""

    is_aliased: Array
    signs: Array  # of the infinite coefficients, and zero for the others
    direction: Array | None  # see `Limit`
    tolerance: float
    aliased: tuple[str, ...]
    separated: tuple[str, ...]
    undetermined: tuple[str, ...]
    notes: tuple[str, ...]
    null_directions: Array | None = None  # this and the next are as `Fitted` has them
    indeterminacy: Indeterminacy | None = None
    mix: Array | None = None  # see `Limit`
    absorbed: FixedEffects | None = None
    record: Mapping[str, Any] = MappingProxyType({})  # further fields of the model's `Record`


def examine(prepared: Prepared, free: Free, estimate: Estimate) -> Findings:
    """Warns of what it finds. ``free`` holds the coefficients that the fit set out with."""
    terms, is_aliased = prepared.terms, free.expand(np.ones(free.size, bool))
    is_aliased[estimate.whole.free.indices] = is_aliased[: free.n_predictors] = False
    signs, is_undetermined, direction, tolerance = _limit(estimate, prepared.layout)
    lost_columns = np.asarray(is_aliased.reshape(free.width, -1).any(axis=1))  # for all classes or for none
    aliased = terms.named(lost_columns)
    separated, undetermined = map(prepared.layout.named, (signs, is_undetermined))
    notes = _warn(prepared, estimate, aliased, undetermined, signs)
    found = Findings(is_aliased, signs, direction, tolerance, aliased, separated, undetermined, notes)
    found = found._replace(mix=_mix(estimate, signs, tolerance, bool(terms.categorical)))
    if not aliased:
        return found
    losses, mix = null_directions(terms, estimate.whole, lost_columns)
    directions = losses[:, terms.columns] if len(losses) else None
    return found._replace(null_directions=directions, indeterminacy=indeterminacy(terms, estimate.whole.data, mix))


def examine_unpenalised(prepared: Prepared, unpenalised: Unpenalised) -> Findings:
    """`examine` for the terms that a penalty leaves alone, as if X had no others."""
    assert prepared.multipliers is not None
    alone, columns = unpenalised.alone, unpenalised.columns
    terms = prepared.terms.selected(columns.by_column.columns, unpenalised_terms(prepared.terms, prepared.multipliers))
    found = examine(replace(prepared, data=alone.whole.data.uncentred(), terms=terms), unpenalised.free, alone)
    direction, mix = (None if one is None else columns.expand(one) for one in (found.direction, found.mix))
    is_aliased, signs = columns.expand(found.is_aliased), columns.expand(found.signs)
    if (unknown := found.indeterminacy) is not None:
        widened = prepared.terms.to_caller(columns.by_column.expand(terms.to_design(unknown.direction)))
        found = found._replace(indeterminacy=unknown._replace(direction=widened))
    return found._replace(is_aliased=is_aliased, signs=signs, direction=direction, null_directions=None, mix=mix)


def assemble(
    prepared: Prepared, options: Options, estimate: Estimate, found: Findings, history: Array, null_loss: float
) -> Fitted:
    """Every fit that a solver makes becomes a model here."""
    layout, solution, theta = prepared.layout, estimate.solution, estimate.problem.to_raw(estimate.solution.x)
    converged = solution.outcome in ("proved", "converged")
    kind = covariance_kind(options, prepared.has_survey_weights) if converged else None
    record = record_of(prepared, options, kind, found.notes)._replace(**found.record)
    matrix = None
    if kind is not None:
        listed = layout.entries()[layout.listed(record.fit_intercept, is_penalised=False)]
        matrix = covariance(estimate, record, listed, found.is_aliased | (found.signs != 0), prepared.stratum_sizes)
    if options.alpha:
        is_lasso = options.l1_ratio == 1 and not options.only_descends
        theta = layout.balanced(theta, prepared.design_multipliers(), found.signs, is_lasso)

    constant, reported, limit = prepared.log_constant(), layout.to_caller(theta), None
    if found.direction is not None:
        limit = Limit(reported, layout.to_caller(found.direction), found.tolerance)
        if found.mix is not None:
            limit = limit._replace(exclusions=_exclusions(prepared, options), mix=layout.to_caller(found.mix))
        reported = np.where(signs := layout.to_caller(found.signs), signs * np.inf, reported)
    return Fitted.of(
        prepared.data.family,
        layout,
        reported,
        record,
        backend=prepared.backend,
        solver=options.solver,
        converged=converged,
        loss_history=history,
        n_rows=prepared.data.totals.n_rows,
        loglik=(constant - solution.loss) * prepared.weight_unit,
        null_loglik=(constant - null_loss) * prepared.weight_unit,
        aliased=found.aliased,
        separated=found.separated,
        undetermined=found.undetermined,
        packed_covariance=matrix,
        limit=limit,
        null_directions=found.null_directions,
        indeterminacy=found.indeterminacy,
        absorbed=found.absorbed,
    )


def _exclusions(prepared: Prepared, options: Options) -> Array | None:
    """For a `Limit`. A penalised level excludes nothing, as its coefficient stays finite."""
    from .separation import exclusions

    penalties = prepared.design_multipliers() * options.alpha
    counts = exclusions(prepared.data, [pair for pair in prepared.terms.factors() if not penalties[pair[1]].any()])
    return None if counts is None else np.ascontiguousarray(counts[prepared.terms.columns].T)


def _limit(estimate: Estimate, layout: Layout) -> tuple[Array, Array, Array | None, float]:
    """The infinite coefficients' signs, a mask of those that could have either, the direction and its tolerance."""
    whole, separation, overlap = estimate.whole, estimate.separation, estimate.problem.data
    if separation is None:
        return np.zeros(overlap.size), np.zeros(overlap.size, bool), None, 0.0
    signs = infinite_signs(whole, used := evenhanded(whole, separation, layout))
    direction, length, rounding = _measured(estimate, used.direction, separation.scale, signs)
    # At its own length the direction would give away the training values that lie at 1, so that is not kept.
    tolerance = float(min(10.0 ** np.ceil(np.log10(rounding / length)), SEPARATED / length))
    return signs, either_way(whole, separation, signs), direction / length, tolerance


def _mix(estimate: Estimate, signs: Array, tolerance: float, has_factors: bool) -> Array | None:
    """For a `Limit`. Where numbers part all the rows, a new row in the very middle of the gap keeps its even odds."""
    separation, has_ties = estimate.separation, estimate.problem.data.totals.n_rows > 0
    if separation is None or separation.directions.shape[1] < 2 or not (has_ties or has_factors):
        return None
    basis = Coordinates.of(estimate.whole, separation.scale).from_x(separation.directions)
    shares = np.random.default_rng(0).standard_normal(len(basis)) @ basis  # so that any basis gives the same mix
    mix, _, rounding = _measured(estimate, separation.directions @ shares, separation.scale, signs)
    return np.asarray(mix * tolerance / (_MIX_ALLOWANCE * rounding))


def _measured(estimate: Estimate, x: Array, scale: Array, signs: Array) -> tuple[Array, float, float]:
    """A direction for the uncentred design, its length, and the most that rounding lets it move an overlapping row."""
    direction, overlap = estimate.whole.to_raw(x) * (signs != 0), estimate.problem.data
    length = np.abs(x) @ scale + np.abs(direction[: overlap.n_predictors]).sum() * _INTERCEPT_SHARE
    sizes = np.sqrt(overlap.sums_and_squares[1]) if overlap.totals.n_rows else np.zeros(overlap.width)
    farthest = np.abs(direction) @ np.repeat(sizes, overlap.n_predictors)
    return direction, length, max(_TIE_BY_LENGTH * length + _TIE_BY_TERMS * farthest, _LEAST_TIE)


def _warn(
    prepared: Prepared, estimate: Estimate, aliased: tuple[str, ...], undetermined: tuple[str, ...], signs: Array
) -> tuple[str, ...]:
    """Returns the warnings in the form that a model may keep, which has no value of a numeric column."""
    notes = warn_of_aliasing({"earlier terms": aliased})
    if estimate.separation is not None:
        from .separation import describe_separation

        with_values, without_values = describe_separation(prepared, estimate, undetermined, signs)
        is_spared = any(prepared.multipliers or ())
        reminder = " The penalty does not reach terms whose {} is 0." if is_spared else ""
        warn(with_values + reminder.format(flag("penalty_factor")), SeparationWarning, prepared.layout.named(signs))
        notes.append(without_values + reminder.format("penalty_factor"))
    return tuple(notes)


def warn_of_aliasing(by_cause: Mapping[str, Sequence[str]]) -> list[str]:
    """Returns the warning, if one is due."""
    found = [f"{listing(names, _MOST_NAMED)}, which {cause} determine" for cause, names in by_cause.items() if names]
    message = f"Collinearity: left out {'; and '.join(found)}. To choose what stays, drop or reorder columns."
    return noted(message, CollinearityWarning) if found else []


def record_of(prepared: Prepared, options: Options, kind: str | None, notes: tuple[str, ...]) -> Record:
    totals, sizes = prepared.data.totals, prepared.stratum_sizes or {}
    strata = count_strata(prepared.data, sizes, options.clustered) if kind and "strata" in prepared.roles else None
    roles = [role for role in ("cluster", SECOND_CLUSTER) if kind and role in prepared.roles]
    counts = {role: count_clusters(prepared.data, role) for role in roles}
    return Record(
        alpha=float(options.alpha),
        l1_ratio=float(options.l1_ratio),
        standardize=bool(options.standardize),
        firth=bool(options.firth),
        fit_intercept=bool(options.fit_intercept),
        missing=options.missing,
        covariance=kind,
        clusters=counts.get("cluster"),
        second_clusters=counts.get(SECOND_CLUSTER),
        cluster_freedom=min(counts.values()) - 1 if kind == "cluster" else None,
        strata=strata,
        dropped=prepared.dropped,
        weight=float(totals.weight * prepared.weight_unit),
        roles=tuple(prepared.roles.items()),
        notes=notes + warn_of_few_clusters(counts),
        has_survey_weights=prepared.has_survey_weights,
        penalty_factor=prepared.multipliers if options.alpha else None,
        class_weights=tuple((totals.class_weights * prepared.weight_unit).tolist()),
    )


def needs_no_assembly(options: Options) -> bool:
    return options.is_plain and options.covariance_kind in ("classical", None) and options.missing != "indicate"


class Regular(NamedTuple):
    """Fits of the same terms. Each array has a row for each, and is in the caller's order and units."""

    terms: Terms
    classes: tuple[Any, ...]
    coefficients: Array
    roots: Array | None  # of the covariances
    results: Results

    @classmethod
    def of(
        cls, terms: Terms, classes: tuple[Any, ...], results: Results, fits: SmallFits, with_errors: bool
    ) -> Regular:
        both = results.thetas[:, :, None]
        both = np.concatenate([both, results.inverse_roots.swapaxes(1, 2)], axis=2) if with_errors else both.copy()
        both = fits.uncentred(both).take(terms.columns, axis=1)
        return cls(terms, classes, both[:, :, 0], both[:, :, 1:] if with_errors else None, results)

    def model(self, fit: int, record: Record, n_rows: int, log_constant: float = 0.0) -> Fitted:
        """The record gives the weight of each class."""
        results, coefficients = self.results, self.coefficients[fit]
        class_weights, size = np.array(record.class_weights), coefficients.size
        null_loss = BINOMIAL.constant_loss(BINOMIAL.null_intercept(class_weights), class_weights)
        packed = None if self.roots is None else PackedCovariance.of_root(size, np.arange(size), self.roots[fit].copy())
        return Fitted.of(
            BINOMIAL,
            Layout(self.terms, self.classes),
            coefficients,
            record,
            backend="numba",
            solver="auto",
            loss_history=results.histories[fit, : results.passes[fit]] / record.weight,
            n_rows=n_rows,
            loglik=log_constant - float(results.sums[fit, 0]),
            null_loglik=log_constant - null_loss,
            packed_covariance=packed,
        )


def small_array_fit(X: Any, roles: dict[str, Any], options: Options) -> Fitted | None:
    """A small array and labels of 0 and 1 on Numba, with none of the work that other input needs. Otherwise None.

    Bad input is never regular, so it too is left to the general path, which names the fault.
    """
    y = roles["y"]
    if not (type(X) is type(y) is np.ndarray and X.ndim == 2 and y.shape == X.shape[:1]):
        return None
    if not 0 < len(X) <= compiled_rows(options.family, backends.requested(options.backend), X.shape[1]):
        return None
    is_bare = not (options.reference or options.progress) and options.positive is None and needs_no_assembly(options)
    if not is_bare or sum(value is not None for value in roles.values()) > 1:
        return None
    if X.dtype.kind not in "biuf" or y.dtype.kind not in "biuf":
        return None
    events = int(np.count_nonzero(outcome := y == 1))
    if not 0 < events == np.count_nonzero(y) < y.size:
        return None
    backends.load("numba")
    with np.errstate(all="ignore"):
        fits, with_errors = SmallFits(X.T, outcome), options.covariance_kind is not None
        start = np.zeros((1, 1 + X.shape[1]))
        start[0, 0] = math.log(events / (y.size - events))
        results = fits.solve(start, FULL_PRECISION, with_errors, null_weights=np.array([float(y.size)]))
    if not results.passes[0]:
        return None
    log.debug("a small array: the compiled loop, as the fit is small and plain")
    classes = tuple(np.array([0, 1], y.dtype).tolist())
    record = Record(
        l1_ratio=float(options.l1_ratio),
        standardize=bool(options.standardize),
        missing=options.missing,
        covariance=options.covariance_kind,
        weight=float(y.size),
        class_weights=(float(y.size - events), float(events)),
        roles=(("y", None),),
    )
    return Regular.of(Terms(None, X.shape[1]), classes, results, fits, with_errors).model(0, record, y.size)
