"""`fit_path`: fits along a sequence of penalties, each started from the last, and the choice among them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np

from .._errors import each_finding_once
from .._families.family import Family
from .._fit import Fitter, read_arguments
from .._model.model import Model
from .._model.scoring import is_unscored
from .._options import Options, require_count
from .._prepare import Prepared, prepare
from .._progress import Progress
from ..backends.arrays import Array
from ..backends.softmax import Softmax
from .folds import first_best
from .splits import NOTHING_SCORED, Splits
from .validation import bounded

# A ridge never reaches zero, so its path starts where this share of lasso would.
_LEAST_L1_RATIO = 1e-3
# The last penalty as a share of the first, as in glmnet. With more terms than rows it ends before the fit is perfect.
_LAST_SHARE, _LAST_SHARE_IF_WIDE = 1e-4, 1e-2
# These keep a coefficient from coming in at the very first penalty: by rounding, or by the last digits of a fit of
# unpenalised terms.
_NUDGE, _NUDGE_AFTER_A_FIT = 1 + 1e-12, 1 + 1e-8


@dataclass(frozen=True, eq=False)
class Path:
    """The last four are None without ``folds``."""

    alphas: Array  # (k,)
    coefs: Array  # (k, d), or for the multinomial family (k, classes, d)
    intercepts: Array  # (k,), or (k, classes)
    terms: tuple[str, ...]
    models: tuple[Model, ...] = field(repr=False)
    cv_loss: Array | None = None  # (k,), the weighted mean log-loss of the held-out rows
    cv_stderr: Array | None = None  # (k,), its standard error across the folds, or NaN from a single split
    best: Model | None = None  # at the least cv_loss
    best_1se: Model | None = None  # at the strongest penalty within one standard error of that


def fit_path(
    X: Any,
    y: Any,
    *,
    l1_ratio: float = 1.0,
    alphas: Any = 100,
    folds: Any = None,
    seed: int = 1,
    groups: Any = None,
    **fit_options: Any,
) -> Path:
    """Fit at each of ``alphas``, or at that many values from the least that zeroes every penalised term downwards.

    With ``folds``, also cross-validate each penalty, on the folds that `cross_validate` would use.
    """
    if "alpha" in fit_options:
        raise ValueError("fit_path takes alphas, not alpha")
    if folds is None and groups is not None:
        raise ValueError("groups keeps rows together in a fold, so it needs folds")
    roles, options = read_arguments(X, y, {**fit_options, "alpha": 1.0, "l1_ratio": l1_ratio}, {"groups": groups})
    alphas = _checked(alphas)
    count = alphas if isinstance(alphas, int) else alphas.size
    if folds is None:
        return _path(prepare(X, roles, options, fits=count), options, alphas)
    splits = Splits.of(X, roles, options, folds, seed, "fit_path with folds", count)
    with each_finding_once():
        path = _path(splits.whole, options, alphas)
        return _with_best(path, *_held_out_loss(splits, options, path.alphas))


def _path(prepared: Prepared, options: Options, alphas: int | Array) -> Path:
    if not prepared.effective(options).alpha:
        raise ValueError("penalty_factor is 0 for every term, so every alpha gives the same model; use fit")
    fitter = Fitter(prepared, replace(options, progress=False))
    chosen = _grid(fitter, alphas) if isinstance(alphas, int) else alphas
    models: dict[int, Model] = {}
    with Progress(options.progress, "fitting the path", "fits", chosen.size) as progress:
        for place, model in fitter.path(chosen):
            models[place] = Model(model)
            progress.advance()
    ordered = tuple(models[place] for place in range(chosen.size))
    coefs, intercepts = np.array([model.coef for model in ordered]), np.array([model.intercept for model in ordered])
    return Path(chosen, coefs, intercepts, prepared.terms.names, ordered)


def _held_out_loss(splits: Splits, options: Options, alphas: Array) -> tuple[Array, Array]:
    """The mean at each alpha, and its standard error. As in cv.glmnet, a fold counts by the weight of its rows.

    Where unpenalised terms separate a fold, one row on the wrong side would make every loss infinite, unless bounded.
    """
    family, (sums, totals) = splits.whole.data.family, np.zeros((2, len(splits.folds), alphas.size))
    for fold, place, _, eta in splits.held_out(options, alphas):
        (outcome, weight), is_scored = splits.outcome_and_weight(fold), ~is_unscored(eta)
        losses = _losses(family, eta[is_scored], outcome[is_scored])
        sums[fold, place], totals[fold, place] = weight[is_scored] @ losses, weight[is_scored].sum()
    if not (n_scored := np.count_nonzero(has_rows := totals.all(axis=1))):
        raise ValueError(NOTHING_SCORED)
    losses, totals = sums[has_rows] / totals[has_rows], totals[has_rows]
    mean = np.average(losses, axis=0, weights=totals)
    return mean, np.sqrt(np.average((losses - mean) ** 2, axis=0, weights=totals) / (n_scored - 1 or math.nan))


def _losses(family: Family, eta: Array, outcome: Array) -> Array:
    if np.isfinite(eta).all():
        return family.derivatives(eta, outcome).loss
    softmax = Softmax.of(bounded(family.log_probabilities(eta)))
    return np.asarray(np.einsum("ki,ik->i", family.shares(outcome), np.log1p(softmax.rest) - softmax.behind))


def _with_best(path: Path, loss: Array, stderr: Array) -> Path:
    """Of penalties that do as well as each other, the strongest wins."""
    order = np.argsort(-path.alphas, kind="stable")
    best = order[first_best(-loss[order])]
    simplest = order[(loss[order] <= loss[best] + np.nan_to_num(stderr[best])).argmax()]
    return replace(path, cv_loss=loss, cv_stderr=stderr, best=path.models[best], best_1se=path.models[simplest])


def _checked(alphas: Any) -> int | Array:
    if isinstance(alphas, Integral):
        require_count("alphas", alphas)
        return int(alphas)
    values = np.array(alphas)
    is_list = values.dtype.kind in "iuf" and values.ndim == 1 and values.size
    if not (is_list and (np.isfinite(values) & (values > 0)).all()):
        raise ValueError(f"alphas must be a count, or a list of finite numbers above 0, not {alphas!r}")
    return values.astype(np.float64)


def _grid(fitter: Fitter, count: int) -> Array:
    """Evenly spaced in logarithm."""
    data, nudge = fitter.prepared.data, _NUDGE if all(fitter.prepared.multipliers or ()) else _NUDGE_AFTER_A_FIT
    largest = (fitter.least_zeroing_penalty() or 1.0) / max(fitter.options.l1_ratio, _LEAST_L1_RATIO) * nudge
    observations = data.totals.n_rows if fitter.prepared.has_survey_weights else data.totals.weight
    last_share = _LAST_SHARE if max(observations, data.totals.n_rows) > data.width else _LAST_SHARE_IF_WIDE
    return np.asarray(largest * np.geomspace(1, last_share, count))
