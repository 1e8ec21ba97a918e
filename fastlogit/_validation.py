"""`evaluate` and `cross_validate`, over scikit-learn's metrics and folds."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ._design.prepare import outcome_and_weight, prepare
from ._design.schema import Survey
from ._errors import FitWarning, counted, warn
from ._fit import Fitter, fit
from ._input.batch import Batch, Request, fault_error, read_for_fitting
from ._input.columns import Factor
from ._input.sources import is_partitioned, map_once, split_roles
from ._model import Model
from ._model.model import is_event, require_model
from ._model.scoring import Scores, probabilities
from ._options import require_choice, require_count, require_number, split_arguments
from ._progress import Progress
from .backends.numpy_cpu import link
from .backends.rows import Array

Value = TypeVar("Value", float, Array)
_COUNTS = ("n_rows", "dropped")


@dataclass(frozen=True, eq=False)
class Metrics(dict[str, Value]):
    """Read them as attributes or as a mapping. One that the rows leave undefined is NaN.

    The two counts can be read either way too, but are no metrics, so iteration leaves them out.
    """

    accuracy: Value
    f1: Value
    sensitivity: Value
    specificity: Value
    auc: Value
    log_loss: Value
    brier: Value
    calibration_slope: Value  # 1 is ideal; below 1, the predictions are too confident
    n_rows: int  # that were scored, over all folds
    dropped: int  # rows left out for a missing value or a level not seen in training

    def __post_init__(self) -> None:
        self.update({name: value for name, value in vars(self).items() if name not in _COUNTS})

    def __missing__(self, name: str) -> int:
        count: int = vars(self)[name]
        return count


class Labelled(NamedTuple):
    """The rows that could be scored. A row of trials is here twice: as its events and as its non-events."""

    margins: Array
    outcome: Array
    weight: Array  # trials included
    sample_weight: Array
    n_rows: int
    dropped: int


def evaluate(
    model: Model,
    X: Any,
    y: Any,
    *,
    threshold: float = 0.5,
    sample_weight: Any = None,
    offset: Any = None,
    trials: Any = None,
    unseen: str | None = None,
    missing: str | None = None,
) -> Metrics[float]:
    """Score a model's predictions against known outcomes.

    ``unseen="drop"`` and ``missing="drop"`` leave out rows with a new level or a missing value. By
    default ``missing`` is as in the fit, and a new level is an error, or under a penalty a warning.
    """
    require_number("threshold", threshold, 0, 1)
    require_choice("unseen", unseen, (None, "raise", "drop"))
    require_choice("missing", missing, (None, "raise", "drop"))
    roles = {"y": y, "sample_weight": sample_weight, "offset": offset, "trials": trials}
    return _metrics(labelled_margins(model, X, roles, unseen, missing), threshold)


def labelled_margins(
    model: Model, X: Any, roles: Mapping[str, Any], unseen: str | None = None, missing: str | None = None
) -> Labelled:
    """Each row's log-odds, outcome and weight. The options are those of `evaluate`."""
    require_model(model)
    given, named = split_roles(roles)
    request = replace(model._request(roles), named=named, drop_missing=(missing or model._record.missing) == "drop")
    unseen = "nan" if unseen == "drop" else unseen
    scores, batches = zip(*map_once(X, given, request, read_for_fitting, _score, model, unseen), strict=True)
    model._scorer.report(list(scores), unseen, "raise", "pass {}='drop' to evaluate the other rows")
    *columns, n_rows, dropped = zip(*batches, strict=True)
    if not sum(n_rows):
        raise ValueError(
            "X has no rows to evaluate: none has a weight, all its values, and only levels seen in training"
        )
    return Labelled._make([*map(np.concatenate, columns), sum(n_rows), sum(dropped)])


def _score(batch: Batch, model: Model, unseen: str | None) -> tuple[Scores, Labelled]:
    """What there is to report about a batch, and its rows."""
    if batch.has_faulty_roles():
        raise fault_error(batch.faults(), "pass missing='drop' to evaluate the other rows")
    scores = model._scorer.score(batch, unseen)
    margins, (outcome, weight) = scores.margins, outcome_and_weight(batch, model.classes)
    weight, sample_weight = (
        np.ones(batch.n_rows) if one is None else one for one in (weight, batch.numbers("sample_weight"))
    )
    unscored = int(np.count_nonzero((weight > 0) & np.isnan(margins)))
    n_rows = int(np.count_nonzero(weight)) - unscored
    if outcome.dtype != bool:
        margins, sample_weight = np.tile(margins, 2), np.tile(sample_weight, 2)
        weight, outcome = np.r_[weight * outcome, weight * (1 - outcome)], np.repeat([True, False], outcome.size)
    kept = (weight > 0) & ~np.isnan(margins)
    rows = Labelled(margins[kept], outcome[kept], weight[kept], sample_weight[kept], n_rows, batch.dropped + unscored)
    return scores._replace(margins=np.empty(0)), rows


def _metrics(rows: Labelled, threshold: float) -> Metrics[float]:
    from sklearn.metrics import confusion_matrix, roc_auc_score

    margins, outcome, weight = rows.margins, rows.outcome, rows.weight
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
        n_rows=rows.n_rows,
        dropped=rows.dropped,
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
    # "classical" stays, as it also says how to read fractional weights, on which Firth's estimates depend.
    covariance = "classical" if options.covariance == "classical" else None
    quiet = replace(options, covariance=covariance, clustered=False, progress=False, positive=classes[1])
    results, strangers = [], 0
    with Progress(options.progress, "cross-validating", "folds", folds) as progress:
        for held_out in _folds(batch, classes, folds, seed):
            model = Fitter(prepare(batch.keep(~held_out), {}, quiet), quiet).fit()
            test = batch.keep(held_out)
            with warnings.catch_warnings(action="ignore", category=FitWarning):  # said once, below
                results.append(_metrics(labelled_margins(model, test, {}, None if options.alpha else "drop"), 0.5))
            strangers += _count_strangers(model, test)
            progress.advance()
    if strangers:
        fate = "which counted as zero" if options.alpha else "and went unscored"
        warn(f"{counted(strangers, 'row')} had a level found in no other fold, {fate}")
    return Metrics(
        **{name: np.array([result[name] for result in results]) for name in results[0]},
        n_rows=sum(result.n_rows for result in results),
        dropped=batch.dropped + sum(result.dropped for result in results),
    )


def _count_strangers(model: Model, test: Batch) -> int:
    """The rows with a level that the model never saw."""
    if not isinstance(test.predictors, dict):
        return 0
    is_strange = model._encoding.encode(test.predictors, test.n_rows).unseen_rows
    return 0 if is_strange is None else int(np.count_nonzero(is_strange))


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
