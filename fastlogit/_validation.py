"""`evaluate` and `cross_validate`, over scikit-learn's metrics for two classes."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ._errors import FitWarning, option
from ._families import BINOMIAL
from ._fit import fit
from ._folds import held_out_fits
from ._input.batch import Batch, fault_error, read_for_fitting
from ._input.sources import map_once, split_roles
from ._model.model import Model, request_like, require_model
from ._model.scoring import Scores
from ._options import require_choice, require_number, split_arguments
from ._splits import Splits
from .backends.arrays import ALL, Array, Index

#: Separated rows have infinite log-odds, which scikit-learn's metrics refuse. This ranks the same.
HUGE = 1e300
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

    eta: Array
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
    return _metrics(labelled_rows(model, X, roles, unseen, missing), threshold)


def labelled_rows(
    model: Model, X: Any, roles: Mapping[str, Any], unseen: str | None = None, missing: str | None = None
) -> Labelled:
    """Each row's log-odds, outcome and weight. The options are those of `evaluate`."""
    require_model(model)
    given, named = split_roles(roles)
    request = replace(request_like(model, roles), named=named, drop_missing=(missing or model.record.missing) == "drop")
    unseen = "nan" if unseen == "drop" else unseen
    scores, batches = zip(*map_once(X, given, request, read_for_fitting, _score, model, unseen), strict=True)
    model.scorer.report(list(scores), unseen, "raise", is_labelled=True)
    *columns, n_rows, dropped = zip(*batches, strict=True)
    return _require_rows(Labelled._make([*map(np.concatenate, columns), sum(n_rows), sum(dropped)]))


def _require_rows(rows: Labelled) -> Labelled:
    if not rows.n_rows:
        reason = "none has a weight, all its values, and only levels seen in training"
        raise ValueError(f"X has no rows to evaluate: {reason}")
    return rows


def _score(batch: Batch, model: Model, unseen: str | None) -> tuple[Scores, Labelled]:
    """What there is to report about a batch, and its rows."""
    if batch.has_faulty_roles():
        raise fault_error(batch.faults(), f"pass {option('missing', 'drop')} to evaluate the other rows")
    scores = model.scorer.score(batch, unseen)
    rows = _labelled(batch, ALL, scores.eta, model)
    return scores._replace(eta=np.empty(0)), rows._replace(dropped=rows.dropped + batch.dropped)


def _labelled(batch: Batch, rows: Index, eta: Array, model: Model) -> Labelled:
    """``eta`` is that of some of the batch's ``rows``, and is NaN for those that could not be scored."""
    per_row = (*model.family.outcome_and_weight(batch, model.classes), batch.numbers("sample_weight"))
    outcome, weight, sample_weight = (np.ones(eta.size) if values is None else values[rows] for values in per_row)
    unscored = int(np.count_nonzero((weight > 0) & np.isnan(eta)))
    n_rows = int(np.count_nonzero(weight)) - unscored
    if outcome.dtype != bool:
        eta, sample_weight = np.tile(eta, 2), np.tile(sample_weight, 2)
        weight, outcome = np.r_[weight * outcome, weight * (1 - outcome)], np.repeat([True, False], outcome.size)
    kept = (weight > 0) & ~np.isnan(eta)
    return Labelled(eta[kept], outcome[kept], weight[kept], sample_weight[kept], n_rows, unscored)


def _metrics(rows: Labelled, threshold: float) -> Metrics[float]:
    from sklearn.metrics import confusion_matrix, roc_auc_score

    eta, outcome, weight = rows.eta, rows.outcome, rows.weight
    predicted = BINOMIAL.predicted(eta, threshold)
    table = confusion_matrix(outcome.view(np.int8), predicted, labels=[0, 1], sample_weight=weight)
    (true_negative, false_positive), (false_negative, true_positive) = table.tolist()
    has_both = outcome.any() and not outcome.all()
    bounded = np.clip(eta, -HUGE, HUGE)
    losses = -BINOMIAL.log_probabilities(eta)[np.arange(eta.size), outcome.view(np.int8)]
    return Metrics(
        accuracy=(true_positive + true_negative) / float(table.sum()),
        f1=_ratio(2 * true_positive, false_positive + false_negative),
        sensitivity=_ratio(true_positive, false_negative),
        specificity=_ratio(true_negative, false_positive),
        auc=float(roc_auc_score(outcome, bounded, sample_weight=weight)) if has_both else math.nan,
        log_loss=float(np.average(losses, weights=weight)),
        brier=float(np.average((BINOMIAL.probabilities(eta)[:, 1] - outcome) ** 2, weights=weight)),
        calibration_slope=_calibration_slope(eta, outcome, weight),
        n_rows=rows.n_rows,
        dropped=rows.dropped,
    )


def _ratio(hits: float, misses: float) -> float:
    return hits / (hits + misses) if hits + misses else math.nan


def _calibration_slope(eta: Array, outcome: Array, weight: Array) -> float:
    """The coefficient of the model's log-odds in a new fit. Rows at infinite log-odds have no say."""
    finite = np.isfinite(eta)
    if outcome[finite].all() or not outcome[finite].any():
        return math.nan
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        refit = fit(eta[finite, None], outcome[finite], sample_weight=weight[finite], covariance=None, backend="auto")
    return math.nan if refit.aliased else float(refit.coef[0])


def cross_validate(
    X: Any, y: Any, *, folds: int = 10, seed: int = 1, groups: Any = None, **fit_options: Any
) -> Metrics[Array]:
    """`evaluate` on each of scikit-learn's shuffled, stratified folds. Rows of one group share a fold."""
    roles, options = split_arguments(fit_options)
    splits = Splits.of(X, {"y": y, **roles, "groups": groups}, options, folds, seed, "cross_validate")
    options, results = splits.prepared.effective(options), []
    unscorable = splits.unscorable(options)
    for fold, _, model, eta in held_out_fits(splits.prepared, options, splits.folds, lambda _: [options.alpha]):
        rows = _labelled(splits.batch, splits.folds[fold].test, np.where(unscorable[fold], np.nan, eta), model)
        results.append(_metrics(_require_rows(rows), 0.5))
    return Metrics(
        **{name: np.array([result[name] for result in results]) for name in results[0]},
        n_rows=sum(result.n_rows for result in results),
        dropped=splits.batch.dropped + sum(result.dropped for result in results),
    )
