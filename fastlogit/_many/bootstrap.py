"""`bootstrap`: a model fitted again to resamples of its rows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .._design.dataset import Part
from .._errors import counted, flag, warn, withholding
from .._estimate.small_fits import SmallFits, columns_of
from .._fit import Fitter
from .._inference.covariance import count_clusters, warn_of_few_clusters
from .._inference.likelihood_ratio import require_own_rows
from .._input.arrays import is_on_device
from .._input.sources import is_partitioned
from .._model.fitted import Fitted
from .._model.model import Model, fitted_of, prepare_like, require_no_fixed_effects
from .._optimize.plan import compiled_rows
from .._options import SECOND_CLUSTER, Options, require_count, require_number
from .._prepare import Prepared
from .._progress import Progress
from .._validate.validation import Labelled, auc, brier, calibration_slope
from ..backends.arrays import ALL, Array
from ..backends.caching import cached_property
from ..backends.threads import runs, serial_blas
from .running import DISTANCE, FAILURES, backend_for, in_batches

# Validation by the bootstrap (Efron 1983; Harrell, Lee and Mark 1996).
#
# A fit does better on its own rows than on new ones. Each resample's fit is scored on that resample and on all the
# rows, and the mean difference, the optimism, is taken from the model's own apparent score.


def class_shares(part: Part) -> Array:
    """(rows, classes): the share of each row's weight that is in each class."""
    return np.column_stack(part.family.shares(part.rows.outcome))


def split_by_class(prepared: Prepared, weights: Array) -> Prepared:
    """A copy of a row for each class in which it has weight, and no trials. ``weights`` is (rows, classes)."""
    rows, classes = np.nonzero(weights)
    return prepared.relabelled(rows, classes, weights[rows, classes])


def as_observations(prepared: Prepared) -> Prepared:
    """The rows to resample. Trials become frequencies, unless a cluster or a survey's row keeps them together."""
    part = prepared.part()
    if part.trials is not None and not (prepared.has_survey_weights or "cluster" in part.groupings):
        return split_by_class(prepared, class_shares(part) * part.rows.weights()[:, None])
    if part.rows.weight is None or part.rows.weight.all():
        return prepared
    return replace(prepared, data=prepared.data.derive(lambda part: part.take(part.rows.with_weight())))


_METRICS = ("auc", "brier", "calibration_slope")
# Of each row's weight. It leaves separated rows at log-odds of about 10, near where other programs' solvers stop.
# In the limit of none, one wrong row among any number would bring the calibration slope to zero.
_TRACE = 1e-4


def validation(part: Part, eta: Array, resamples: Iterable[tuple[Array, Array]]) -> dict[str, Any]:
    """``resamples`` gives each fit's linear predictors for all the rows, and its own weights."""
    family, outcome, weight = part.family, part.rows.outcome, part.rows.weights()

    def scores(eta: Array, weight: Array) -> Array:
        rows = Labelled.of(eta, outcome, weight, weight)
        return np.array([auc(rows, family), brier(rows, family), calibration_slope(rows, family, part.backend_name)])

    apparent = scores(eta, weight)
    pairs = np.reshape([(scores(fit, own), scores(fit, weight)) for fit, own in resamples], (-1, 2, len(_METRICS)))
    # A fit that separates its own resample has no finite slope there, so the model's own stands in for it.
    gaps = np.where(np.isinf(pairs[:, 0]), apparent, pairs[:, 0]) - pairs[:, 1]
    optimism = gaps.sum(axis=0, where=np.isfinite(gaps)) / np.isfinite(gaps).sum(axis=0)
    return {"metric": list(_METRICS), "apparent": apparent, "optimism": optimism, "corrected": apparent - optimism}


def finite_stand_in(prepared: Prepared, options: Options, weights: Array) -> Array | None:
    """Coefficients that score every row, for a resample with no finite fit. None if it has only one class.

    Such resamples overfit most, so they must count. Every row is added with a trace of its weight, shared among the
    classes as the whole data is. Whatever the coding, a level that the resample lacks then gets that overall risk.
    """
    part, totals = prepared.part(), prepared.data.totals
    drawn = class_shares(part) * weights[:, None]
    if np.count_nonzero(drawn.any(axis=0)) < 2:
        return None
    added = np.outer(_TRACE * part.rows.weights(), totals.class_weights / totals.weight)
    try:
        with withholding([]):
            return Fitter(split_by_class(prepared, drawn + added), options).fit().coef_with_intercept
    except FAILURES:
        return None


_CELLS_PER_BATCH = 1 << 17  # rows times resamples, whose weights then stay in cache
_MOST_KEPT_PRODUCTS = 1 << 22  # of the rows' columns with each other, or 32 MiB


class Resampler(NamedTuple):
    """Each batch has a random stream of its own, so no resample depends on the threads or the backend."""

    n_rows: int
    seed: int
    clusters: Array | None  # each row's, numbered from 0 with none unused
    frequencies: Array | None  # the copies that each row stands for
    scale: Array | None  # what each copy weighs

    @classmethod
    def of(cls, part: Part, has_survey_weights: bool, seed: int) -> Resampler:
        """It draws clusters if there are any, and otherwise observations. The rows come from `as_observations`."""
        n_rows, weight = part.rows.design.n_rows, part.rows.weight
        if "cluster" in part.groupings:
            return cls(n_rows, seed, np.unique(part.groupings["cluster"].codes, return_inverse=True)[1], None, weight)
        if has_survey_weights:
            return cls(n_rows, seed, None, None, weight)
        return cls(n_rows, seed, None, None if weight is None or (weight == 1).all() else weight, None)

    def effective_clusters(self) -> float | None:
        """Kish's count: as many clusters of equal weight would give a mean the same variance. It is at least two."""
        if self.clusters is None:
            return None
        sizes = np.bincount(self.clusters, self.scale)
        return max(2.0, float(1 / np.square(sizes / sizes.sum()).sum()))

    def batches(self, count: int) -> list[slice]:
        return runs(count, _CELLS_PER_BATCH // self.n_rows)

    def weights(self, batch: slice) -> Array:
        """(resamples, rows)."""
        random, count = np.random.default_rng([self.seed, batch.start]), batch.stop - batch.start
        if self.frequencies is not None:
            total = self.frequencies.sum()
            copies = random.multinomial(max(1, round(total)), self.frequencies / total, count)
        else:
            size = self.n_rows if self.clusters is None else int(self.clusters.max()) + 1
            draws = random.integers(size, size=(count, size)) + size * np.arange(count)[:, None]
            copies = np.bincount(draws.ravel(), minlength=count * size).reshape(count, size)
            copies = copies if self.clusters is None else copies[:, self.clusters]
        return copies.astype(np.float64) if self.scale is None else copies * self.scale

    def each(self, is_wanted: Array) -> Iterator[tuple[int, Array]]:
        """The resamples that a mask marks: the place of each, and its weights."""
        for batch in self.batches(is_wanted.size):
            if is_wanted[batch].any():
                weights = self.weights(batch)
                yield from ((batch.start + own, weights[own]) for own in np.flatnonzero(is_wanted[batch]).tolist())


class CompiledResamples:
    """Each starts from the whole fit. Its sums there are its weights times each row's own, which one product gives."""

    def __init__(self, part: Part, theta: Array, kept: Array) -> None:
        """``kept`` are the design's columns that are free, beside the intercept."""
        self._loop = SmallFits(columns_of(part)[kept - 1], (rows := part.rows).outcome, rows.offset)
        self._start, self._row_sums = self._loop.centred(theta[np.r_[0, kept]]), None
        down, across = self._lower = np.tril_indices(self._start.size)
        if rows.design.n_rows * down.size <= _MOST_KEPT_PRODUCTS:
            design = self._loop.design()
            eta = self._start @ design + (0.0 if rows.offset is None else rows.offset)
            loss, residual, curvature = part.family.derivatives(eta, rows.outcome)
            self._row_sums = np.vstack([loss, design * residual, design[down] * (design * curvature)[across]])

    def fit(self, weights: Array) -> tuple[Array, Array]:
        """Each resample's intercept and kept coefficients, and a mask of those that are regular."""
        starts = np.tile(self._start, (len(weights), 1))
        results = self._loop.solve(starts, DISTANCE, weight=weights, sums=self._sums(weights))
        return self._loop.uncentred(results.thetas[:, :, None])[:, :, 0], results.are_regular

    def _sums(self, weights: Array) -> Array | None:
        if self._row_sums is None:
            return None
        width, (down, across) = self._start.size, self._lower
        first, lower = np.split(weights @ self._row_sums.T, [1 + width], axis=1)
        hessians = np.empty((len(weights), width, width))
        hessians[:, down, across] = hessians[:, across, down] = lower
        return np.hstack([first, hessians.reshape(len(weights), -1)])


class _Refits(NamedTuple):
    """What it takes to fit any of the resamples."""

    given: Prepared  # the caller's rows, of which X is not a copy
    rows: Prepared  # those that are drawn
    resampler: Resampler
    options: Options
    progress: bool | None


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap:
    """The fits to the resamples. In one with no finite fit, a separated term is infinite and one with no estimate NaN.

    It refers to the rows, which `validation` needs. A pickle holds `validation` in their place.
    """

    model: Model
    _coefficients: Array  # (resamples, ..., 1 + terms), with the intercepts first
    _effective_clusters: float | None
    _refits: _Refits

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_refits"}
        return state | {"validation": self.validation}

    def __repr__(self) -> str:
        return f"<fastlogit bootstrap: {counted(len(self.coefs), 'resample')}, {self.n_failed:,} with no finite fit>"

    @property
    def coefs(self) -> Array:
        return self._coefficients[..., 1:]

    @property
    def intercepts(self) -> Array:
        return self._coefficients[..., 0]

    @property
    def n_failed(self) -> int:
        """The resamples with no finite fit."""
        return int(np.count_nonzero(~self._is_finite))

    @property
    def _is_finite(self) -> Array:
        return np.asarray(np.isfinite(self._coefficients.reshape(len(self._coefficients), -1)).all(axis=1))

    def table(self, level: float = 0.95) -> dict[str, Any]:
        """Columns for ``pd.DataFrame``: term, coef, stderr, lower, upper, odds_ratio, odds_lower, odds_upper.

        ``coef`` is the model's own, and ``stderr`` the deviation of the finite estimates. The limits are percentiles,
        in which infinite estimates count and NaN does not. With clusters they lie farther out, to allow for how few
        those are. The odds ratios mean what those of `Model.table` do.
        """
        model, tail = fitted_of(self.model), _tail(level, self._effective_clusters)
        own, aliased = model.table(), set(model.aliased)

        def spreads(coefficients: Array) -> Array:
            found = [_spread(draws, tail) for draws in coefficients[:, model.is_listed].T]
            return np.where([term in aliased for term in own["term"]], np.nan, np.transpose(found))

        stderr, lower, upper = spreads(self._coefficients)
        with np.errstate(over="ignore"):
            odds_lower, odds_upper = np.exp(spreads(model.log_odds_ratios(self._coefficients))[1:])
        names = {name: own[name] for name in ("class", "term", "coef") if name in own}
        odds = {"odds_ratio": own["odds_ratio"], "odds_lower": odds_lower, "odds_upper": odds_upper}
        return {**names, "stderr": stderr, "lower": lower, "upper": upper, **odds}

    @cached_property
    def validation(self) -> dict[str, Any]:
        """Columns for ``pd.DataFrame``: metric, apparent, optimism, corrected. They are computed on first use."""
        (given, rows, resampler, options, progress), is_finite = self._refits, self._is_finite
        _require_unchanged(model := fitted_of(self.model), given)
        part = rows.part()

        def eta(coefficients: Array) -> Array:
            return part.linear_predictor(model.layout.to_design(coefficients))

        def each(bar: Progress) -> Iterator[tuple[Array, Array]]:
            for place, weights in resampler.each(np.ones(is_finite.size, bool)):
                fitted = self._coefficients[place] if is_finite[place] else finite_stand_in(rows, options, weights)
                if fitted is not None:
                    yield eta(fitted), weights
                bar.advance()

        with rows.working(), serial_blas(), Progress(progress, "validating", "fits", is_finite.size) as bar:
            return validation(part, eta(model.coef_with_intercept), each(bar))


def _require_unchanged(model: Fitted, given: Prepared) -> None:
    """The rows are bound afresh, as a backend may have kept a copy of them."""
    try:
        require_own_rows(model, replace(given, data=given.data.derive(Part.take, ALL)), "the model")
    except ValueError:
        raise ValueError("validation needs the data, which has changed since bootstrap ran; run it again") from None


def _tail(level: float, clusters: float | None) -> float:
    """The share of the resamples beyond each limit.

    Resamples of a few clusters vary too little, and their spread is itself uncertain. The expanded percentile interval
    (Hesterberg 2015) allows for both, as Student's t does.
    """
    from scipy.special import ndtr, stdtrit

    require_number("level", level, 0, 1, inclusive=False)
    tail = (1 - level) / 2
    return tail if clusters is None else float(ndtr(stdtrit(clusters - 1, tail) * math.sqrt(clusters / (clusters - 1))))


def _spread(draws: Array, tail: float) -> tuple[float, float, float]:
    """Next to an infinite estimate there is nothing to interpolate, so the outer of the two is taken."""
    known, finite = draws[~np.isnan(draws)], draws[np.isfinite(draws)]
    if not known.size:
        return np.nan, np.nan, np.nan
    tails = (tail, "lower"), (1 - tail, "higher")
    with np.errstate(invalid="ignore"):
        between = [np.quantile(known, share) for share, _ in tails]
    outer = [np.quantile(known, share, method=method) for share, method in tails]  # type: ignore[call-overload]
    lower, upper = np.where(np.isfinite(between), between, outer).tolist()
    return float(finite.std(ddof=1)) if finite.size > 1 else np.nan, lower, upper


def bootstrap(
    model: Model,
    X: Any,
    y: Any,
    *,
    resamples: int = 1000,
    seed: int = 1,
    sample_weight: Any = None,
    survey_weight: Any = None,
    offset: Any = None,
    trials: Any = None,
    cluster: Any = None,
    backend: str | None = None,
    threads: int | None = None,
    progress: bool | None = None,
) -> Bootstrap:
    """Fit the model again to resamples of the rows that it was fitted to, or of its clusters if it had any.

    Each fit has the model's terms, knots and penalty. Counts are resampled as the observations that they stand for.
    Weights, offsets, trials and clusters that the fit took from named columns are taken from them again; any that it
    was given as values must be given here too.
    """
    fitted = fitted_of(model)
    require_count("resamples", resamples)
    require_count("seed", seed, 0)
    _require_resamplable(fitted, X)
    # The options check ``progress``. The fits then show no bars of their own, as one bar counts them all.
    options = replace(_options_of(fitted, threads, progress), progress=False)
    chosen = backend_for(backend, fitted.n_rows, fitted.coef_with_intercept.size, resamples, is_on_device(X))
    weights = {"sample_weight": sample_weight, "survey_weight": survey_weight}
    roles = {"y": y, **weights, "offset": offset, "trials": trials, "cluster": cluster}
    given = replace(prepare_like(fitted, X, roles, chosen, threads), multipliers=fitted.record.penalty_factor)
    _check_clusters(fitted, given)
    require_own_rows(fitted, given, "the model")
    rows = as_observations(given)
    refits = _Refits(given, rows, Resampler.of(rows.part(), rows.has_survey_weights, seed), options, progress)
    result = Bootstrap(model, _fit_all(fitted, refits, resamples), refits.resampler.effective_clusters(), refits)
    if result.n_failed:
        warn(
            f"{result.n_failed:,} of the {counted(resamples, 'resample')} had no finite fit, as they were separated or "
            "lacked some class or level. Infinite estimates count in the limits, but not in the errors"
        )
    return result


def _require_resamplable(model: Fitted, X: Any) -> None:
    require_no_fixed_effects(model, "bootstrap")
    roles = dict(model.record.roles)
    if is_partitioned(X):
        raise ValueError("bootstrap needs X in memory; it cannot run over scanned files or Dask partitions")
    if not (model.converged and model.n_rows):
        raise ValueError("bootstrap needs a model that was fitted to rows, and that converged")
    if model.separated:
        raise ValueError(f"the model is separated, and so is every resample; fit with {model.family.remedy()}")
    if "strata" in roles or SECOND_CLUSTER in roles:
        raise ValueError("bootstrap cannot resample within strata, or two kinds of cluster; use the model's own errors")


def _check_clusters(model: Fitted, given: Prepared) -> None:
    if "cluster" in given.roles:
        warn_of_few_clusters({"cluster": count_clusters(given.data, "cluster")})
    elif "cluster" in dict(model.record.roles):
        raise ValueError(f"the model was fitted with {flag('cluster')}, so bootstrap needs it too")


def _options_of(model: Fitted, threads: int | None, progress: bool | None) -> Options:
    names = ("alpha", "l1_ratio", "standardize", "firth", "fit_intercept")
    settings = {name: getattr(model.record, name) for name in names}
    return Options(family=model.family.name, covariance=None, threads=threads, progress=progress, **settings)


def _fit_all(model: Fitted, refits: _Refits, resamples: int) -> Array:
    """Those that the compiled loop cannot prove regular are left to the general solver."""
    _, rows, resampler, options, progress = refits
    coefficients, is_left = np.zeros((resamples, *model.coef_with_intercept.shape)), np.ones(resamples, bool)
    with Progress(progress, "resampling", "fits", resamples) as bar:
        most_rows = compiled_rows(options.family, rows.backend, len(model.terms), in_batch=True)
        if options.is_plain and resampler.n_rows <= most_rows and len(model.aliased) < len(model.terms):
            _fit_compiled(model, rows.part(), resampler, coefficients, is_left, options.threads, bar)
        for place, weights in resampler.each(is_left):
            coefficients[place] = _fit_one(model, rows, options, weights)
            bar.advance()
    return coefficients


def _fit_compiled(
    model: Fitted, part: Part, resampler: Resampler, out: Array, is_left: Array, threads: int | None, bar: Progress
) -> None:
    kept = 1 + np.flatnonzero(~model.aliased_columns[1:])
    loop = CompiledResamples(part, model.scorer.theta, kept)
    places = np.argsort(model.design_terms.columns)[np.r_[0, kept]]

    def fit(batch: slice) -> int:
        out[batch, places], is_regular = loop.fit(resampler.weights(batch))
        is_left[batch] = ~is_regular
        return int(is_regular.sum())

    in_batches(fit, resampler.batches(is_left.size), threads, bar)


def _fit_one(model: Fitted, prepared: Prepared, options: Options, weights: Array) -> Array | float:
    """NaN for what the resample cannot estimate: a term that it alone aliases, and any that then stands in for it."""
    free = prepared.free(options)
    free = free.restricted(~free.gather_columns(model.aliased_columns))
    try:
        with withholding([]):
            resample = prepared.training_rows(weights / prepared.rows().weights())
            fitted = Fitter(resample, options, free).fit(start=None if options.firth else model.scorer.theta.ravel())
    except FAILURES:
        return np.nan
    is_lost = False if fitted.indeterminacy is None else fitted.indeterminacy.direction != 0
    names = np.reshape(model.names(np.ones(shape := model.coef_with_intercept.shape)), shape)
    return np.where(is_lost | np.isin(names, fitted.undetermined), np.nan, fitted.coef_with_intercept)
