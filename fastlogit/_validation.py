"""`evaluate` and `cross_validate`, over scikit-learn's metrics and folds."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Generic, TypeVar

import numpy as np

from ._data.batch import Batch, Request, fault_error, read_for_fitting
from ._data.columns import Factor
from ._data.prepare import outcome_and_weight, prepare
from ._data.sources import is_partitioned, map_once, split_roles
from ._data.survey import Survey
from ._errors import FitWarning, counted, warn
from ._fit import Fitter, fit
from ._model import Model
from ._model.model import is_event, require_model
from ._model.scoring import Scores, probabilities
from ._options import require_choice, require_count, require_number, split_arguments
from ._progress import Progress
from .backends.numpy_cpu import link
from .backends.rows import Array

Value = TypeVar("Value", float, Array)


@dataclass(frozen=True, eq=False)
class Metrics(Mapping[str, Value], Generic[Value]):
    """Read them as attributes or as a mapping. One that the rows leave undefined is NaN."""

    accuracy: Value
    f1: Value
    sensitivity: Value
    specificity: Value
    auc: Value
    log_loss: Value
    brier: Value
    calibration_slope: Value  # 1 is ideal; below 1, the predictions are too confident

    def __getitem__(self, name: str) -> Value:
        value: Value = self.__dict__[name]
        return value

    def __iter__(self) -> Iterator[str]:
        return (field.name for field in fields(self))

    def __len__(self) -> int:
        return len(fields(self))


def evaluate(
    model: Model,
    X: Any,
    y: Any,
    *,
    threshold: float = 0.5,
    sample_weight: Any = None,
    offset: Any = None,
    trials: Any = None,
    unseen: str = "raise",
    missing: str | None = None,
) -> Metrics[float]:
    """Score a model's predictions against known outcomes.

    ``unseen="drop"`` and ``missing="drop"`` leave out rows with a new level or a missing value. By
    default ``missing`` is as in the fit.
    """
    require_number("threshold", threshold, 0, 1)
    require_choice("unseen", unseen, ("raise", "drop"))
    require_choice("missing", missing, (None, "raise", "drop"))
    roles = {"y": y, "sample_weight": sample_weight, "offset": offset, "trials": trials}
    return _metrics(*labelled_margins(model, X, roles, unseen == "drop", missing), threshold)


def labelled_margins(
    model: Model, X: Any, roles: Mapping[str, Any], drop_unseen: bool = False, missing: str | None = None
) -> tuple[Array, Array, Array]:
    """Each row's log-odds, outcome and weight. A row of trials becomes two: its events and its non-events."""
    require_model(model)
    given, named = split_roles(roles)
    request = replace(model._request(roles), named=named, drop_missing=(missing or model._record.missing) == "drop")
    unseen = "nan" if drop_unseen else "raise"
    found = list(map_once(X, given, request, read_for_fitting, _score, model, unseen))
    model._scorer.report(
        [scores for scores, _, _ in found], unseen, "raise", "pass {}='drop' to evaluate the other rows"
    )
    margins, outcome, weight = map(np.concatenate, zip(*((one.margins, *rest) for one, *rest in found), strict=True))
    if outcome.dtype != bool:
        margins, weight = np.tile(margins, 2), np.r_[weight * outcome, weight * (1 - outcome)]
        outcome = np.repeat([True, False], outcome.size)
    if not (kept := (weight > 0) & ~np.isnan(margins)).any():
        raise ValueError(
            "X has no rows to evaluate: none has a weight, all its values, and only levels seen in training"
        )
    return margins[kept], outcome[kept], weight[kept]


def _score(batch: Batch, model: Model, unseen: str) -> tuple[Scores, Array, Array]:
    if batch.has_faulty_roles():
        raise fault_error(batch.faults(), "pass missing='drop' to evaluate the other rows")
    outcome, weight = outcome_and_weight(batch, model.classes)
    return model._scorer.score(batch, unseen), outcome, np.ones(batch.n_rows) if weight is None else weight


def _metrics(margins: Array, outcome: Array, weight: Array, threshold: float) -> Metrics[float]:
    from sklearn.metrics import confusion_matrix, roc_auc_score

    table = confusion_matrix(outcome, is_event(margins, threshold), labels=[False, True], sample_weight=weight)
    (true_negative, false_positive), (false_negative, true_positive) = table.tolist()
    has_both = outcome.any() and not outcome.all()
    bounded = np.clip(margins, -1e300, 1e300)  # separated rows are infinite
    losses = np.where(np.isinf(margins), np.where((margins > 0) == outcome, 0, np.inf), link(bounded, outcome)[0])
    return Metrics(
        accuracy=(true_positive + true_negative) / float(table.sum()),
        f1=_ratio(2 * true_positive, false_positive + false_negative),
        sensitivity=_ratio(true_positive, false_negative),
        specificity=_ratio(true_negative, false_positive),
        auc=float(roc_auc_score(outcome, bounded, sample_weight=weight)) if has_both else math.nan,
        log_loss=float(np.average(losses, weights=weight)),
        brier=float(np.average((probabilities(margins)[:, 1] - outcome) ** 2, weights=weight)),
        calibration_slope=_calibration_slope(margins, outcome, weight),
    )


def _ratio(hits: float, misses: float) -> float:
    return hits / (hits + misses) if hits + misses else math.nan


def _calibration_slope(margins: Array, outcome: Array, weight: Array) -> float:
    """The coefficient of the model's log-odds in a new fit. Rows at infinite log-odds have no say."""
    finite = np.isfinite(margins)
    if outcome[finite].all() or not outcome[finite].any():
        return math.nan
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        refit = fit(
            margins[finite, None], outcome[finite], sample_weight=weight[finite], covariance=None, backend="auto"
        )
    return math.nan if refit.aliased else float(refit.coef[0])


def cross_validate(
    X: Any, y: Any, *, folds: int = 10, seed: int = 1, groups: Any = None, **fit_options: Any
) -> Metrics[Array]:
    """`evaluate` on each of scikit-learn's shuffled, stratified folds. Rows of one group share a fold."""
    require_count("folds", folds, 2)
    if is_partitioned(X):
        raise ValueError("cross_validate needs X in memory; it cannot run over scanned files or Dask partitions")
    roles, options = split_arguments(fit_options)
    # A cluster is a group, and no fold's standard errors are ever looked at.
    cluster = roles.pop("cluster")
    given, named = split_roles({"y": y, **roles, "cluster": cluster, "groups": groups})
    batch = read_for_fitting(X, given, Request(named, drop_missing=options.missing == "drop"))
    survey = Survey.of(batch)
    survey.require_rows()
    if survey.faulty:
        raise fault_error(batch.faults())
    classes = survey.classes(options.positive)
    quiet = replace(options, covariance=None, clustered=False, progress=False, positive=classes[1])
    results, strangers = [], 0
    with Progress(options.progress, "cross-validating", "folds", folds) as progress:
        for held_out in _folds(batch, classes, folds, seed):
            model = Fitter(prepare(batch.keep(~held_out), {}, quiet), quiet).fit()
            test = batch.keep(held_out)
            with warnings.catch_warnings(action="ignore", category=FitWarning):  # said once, below
                results.append(_metrics(*labelled_margins(model, test, {}, drop_unseen=not options.alpha), 0.5))
            if isinstance(test.predictors, dict):
                strangers += model._encoding.encode(test.predictors, test.n_rows).unseen.total()
            progress.advance()
    if strangers:
        fate = "which counted as zero" if options.alpha else "and went unscored"
        warn(f"{counted(strangers, 'row')} had a level found in no other fold, {fate}")
    return Metrics(**{name: np.array([result[name] for result in results]) for name in results[0]})


def _folds(batch: Batch, classes: tuple[Any, Any], folds: int, seed: int) -> Iterator[Array]:
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

    strata = outcome_and_weight(batch, classes)[0] >= 0.5
    groups = batch.roles.get("groups", batch.roles.get("cluster"))
    codes = groups.codes if isinstance(groups, Factor) else None
    if codes is not None and np.unique(codes).size < folds:
        raise ValueError(f"folds={folds} needs at least as many groups, but there are {np.unique(codes).size}")
    rarer = min(np.count_nonzero(strata), np.count_nonzero(~strata))
    if "trials" not in batch.roles and rarer < folds:
        raise ValueError(f"folds={folds} needs at least as many rows of each class, but one has {rarer}")
    splitter = (StratifiedKFold if codes is None else StratifiedGroupKFold)(folds, shuffle=True, random_state=seed)
    for _, test in splitter.split(strata, strata, codes):
        yield np.isin(np.arange(batch.n_rows), test)
