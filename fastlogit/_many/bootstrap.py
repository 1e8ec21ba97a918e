"""`bootstrap`: a model fitted again to resamples of its rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._design.part import Part
from .._design.prepare import Prepared
from .._errors import counted, flag, option, warn, withholding
from .._estimate.compiled import WIDEST
from .._fit import Fitter
from .._inference.likelihood import require_own_rows
from .._input.sources import is_partitioned
from .._input.vectors import is_on_device
from .._model.model import Model, prepare_like, require_model, require_no_fixed_effects
from .._options import SECOND_CLUSTER, Options, require_count, require_number
from .._progress import Progress
from ..backends.arrays import Array
from ..backends.caching import cached_property
from .optimism import validation
from .resamples import CompiledResamples, Resampler
from .running import FAILURES, MOST_PRODUCTS, backend_for, in_batches


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap:
    """The fits to the resamples. In one with no finite fit, a separated term is infinite and one with no estimate NaN.

    It refers to the rows, which `validation` needs.
    """

    model: Model
    _coefficients: Array  # (resamples, ..., 1 + terms), with the intercepts first
    _rows: tuple[Prepared, Resampler]
    _progress: bool | None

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
        in which infinite estimates count and NaN does not.
        """
        require_number("level", level, 0, 1, inclusive=False)
        own, aliased = self.model.table(), set(self.model.aliased)
        spreads = [_spread(draws, level) for draws in self._coefficients[:, self.model.is_listed].T]
        stderr, lower, upper = np.where([term in aliased for term in own["term"]], np.nan, np.transpose(spreads))
        names = {name: own[name] for name in ("class", "term", "coef") if name in own}
        with np.errstate(over="ignore"):
            odds = {"odds_ratio": own["odds_ratio"], "odds_lower": np.exp(lower), "odds_upper": np.exp(upper)}
        return {**names, "stderr": stderr, "lower": lower, "upper": upper, **odds}

    @cached_property
    def validation(self) -> dict[str, Any]:
        """Columns for ``pd.DataFrame``: metric, apparent, optimism, corrected. They are computed on first use."""
        (prepared, resampler), grid = self._rows, self.model.grid
        part = prepared.part()

        def eta(coefficients: Array) -> Array:
            return part.linear_predictor(grid.to_design(coefficients).ravel())

        def each(bar: Progress) -> Iterator[tuple[Array, Array]]:
            for place, weights in resampler.each(self._is_finite):
                yield eta(self._coefficients[place]), weights
                bar.advance()

        with prepared.working(), Progress(self._progress, "validating", "fits", int(self._is_finite.sum())) as bar:
            return validation(part, eta(self.model.coef_with_intercept), each(bar))


def _spread(draws: Array, level: float) -> tuple[float, float, float]:
    """Next to an infinite estimate there is nothing to interpolate, so the outer of the two is taken."""
    known, finite = draws[~np.isnan(draws)], draws[np.isfinite(draws)]
    if not known.size:
        return np.nan, np.nan, np.nan
    tails = ((1 - level) / 2, "lower"), ((1 + level) / 2, "higher")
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
    offset: Any = None,
    trials: Any = None,
    cluster: Any = None,
    backend: str | None = None,
    threads: int | None = None,
    progress: bool | None = None,
) -> Bootstrap:
    """Fit the model again to resamples of the rows that it was fitted to, or of its clusters if it had any.

    Each fit has the model's terms, knots and penalty. Weights, offsets, trials and clusters that the fit took from
    named columns are taken from them again; any that it was given as values must be given here too, and
    survey weights as ``sample_weight``.
    """
    require_count("resamples", resamples)
    require_count("seed", seed, 0)
    _require_resamplable(model, X)
    # The options check ``progress``. The fits then show no bars of their own, as one bar counts them all.
    options = replace(_options_of(model, threads, progress), progress=False)
    chosen = backend_for(backend, model.n_rows, model.coef_with_intercept.size, resamples, is_on_device(X))
    roles = {"y": y, "sample_weight": sample_weight, "offset": offset, "trials": trials, "cluster": cluster}
    prepared = replace(prepare_like(model, X, roles, chosen, threads), multipliers=model.record.penalty_factor)
    _require_same_rows(model, prepared)
    part = prepared.part()
    resampler = Resampler.of(part, prepared.has_survey_weights, seed)
    coefficients, is_left = np.zeros((resamples, *model.coef_with_intercept.shape)), np.ones(resamples, bool)
    with Progress(progress, "resampling", "fits", resamples) as bar:
        if chosen == "numba" and _is_small_and_plain(model):
            _fit_compiled(model, part, resampler, coefficients, is_left, threads, bar)
        for place, weights in resampler.each(is_left):
            coefficients[place] = _fit_one(model, prepared, options, weights)
            bar.advance()
    result = Bootstrap(model, coefficients, (prepared, resampler), progress)
    if result.n_failed:
        warn(
            f"{result.n_failed:,} of the {counted(resamples, 'resample')} had no finite fit, as they were separated or "
            "lacked some class or level. Infinite estimates count in the limits, but not in the errors"
        )
    return result


def _require_resamplable(model: Model, X: Any) -> None:
    require_model(model)
    require_no_fixed_effects(model, "bootstrap")
    roles = dict(model.record.roles)
    if is_partitioned(X):
        raise ValueError("bootstrap needs X in memory; it cannot run over scanned files or Dask partitions")
    if not (model.converged and model.n_rows):
        raise ValueError("bootstrap needs a model that was fitted to rows, and that converged")
    if model.separated:
        raise ValueError("the model is separated, and so is every resample; fit with firth=True or a penalty")
    if "strata" in roles or SECOND_CLUSTER in roles:
        raise ValueError("bootstrap cannot resample within strata, or two kinds of cluster; use the model's own errors")


def _require_same_rows(model: Model, prepared: Prepared) -> None:
    for role, _ in model.record.roles:
        argument = "sample_weight" if role == "survey_weight" else role
        if argument not in prepared.roles:
            raise ValueError(
                f"the model was fitted with {flag(role)}, so bootstrap needs it too, as {option(argument)}"
            )
    require_own_rows(model, prepared, "the model")


def _options_of(model: Model, threads: int | None, progress: bool | None) -> Options:
    names = ("alpha", "l1_ratio", "standardize", "firth", "fit_intercept")
    settings = {name: getattr(model.record, name) for name in names}
    return Options(family=model.family, covariance=None, threads=threads, progress=progress, **settings)


def _is_small_and_plain(model: Model) -> bool:
    record, size = model.record, len(model.terms) - len(model.aliased)
    is_plain = record.fit_intercept and not (record.alpha or record.firth or model.is_multinomial)
    return is_plain and size > 0 and len(model.terms) <= WIDEST and model.n_rows * size**2 <= MOST_PRODUCTS


def _fit_compiled(
    model: Model, part: Part, resampler: Resampler, out: Array, is_left: Array, threads: int | None, bar: Progress
) -> None:
    kept = 1 + np.flatnonzero(~model.aliased_columns[1:])
    loop = CompiledResamples(part, model.scorer.theta, kept)
    places = np.argsort(model.design_terms.columns)[np.r_[0, kept]]

    def fit(batch: slice) -> int:
        out[batch, places], is_regular = loop.fit(resampler.weights(batch))
        is_left[batch] = ~is_regular
        return int(is_regular.sum())

    in_batches(fit, resampler.batches(is_left.size), threads, bar)


def _fit_one(model: Model, prepared: Prepared, options: Options, weights: Array) -> Array | float:
    """NaN for what the resample cannot estimate: a term that it alone aliases, and any that then stands in for it."""
    own = prepared.rows().weights()
    try:
        with withholding([]):
            resample = prepared.training_rows(np.divide(weights, own, out=np.zeros(own.size), where=own > 0))
            fitted = Fitter(resample, options).fit(start=None if options.firth else model.scorer.theta.ravel())
    except FAILURES:
        return np.nan
    is_lost = np.r_[False, np.isin(model.terms, [*{*fitted.aliased} - {*model.aliased}])]
    if is_lost.any() and fitted.null_directions is not None:
        is_lost |= fitted.null_directions[(fitted.null_directions[:, is_lost] != 0).any(axis=1)].any(axis=0)
    names = np.reshape(model.grid.named(np.ones(model.coef_with_intercept.size)), model.coef_with_intercept.shape)
    return np.where(is_lost | np.isin(names, fitted.undetermined), np.nan, fitted.coef_with_intercept)
