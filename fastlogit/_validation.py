"""`evaluate` and `cross_validate`: labelled rows, scored by a model or by the fits of folds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ._arguments import read_arguments
from ._errors import option
from ._folds import held_out_fits
from ._input.batch import Batch, fault_error
from ._input.sources import map_once
from ._input.usable import read_for_fitting
from ._metrics import Labelled, Metrics, measure
from ._model.model import Model, request_like, require_model
from ._model.scoring import Scores
from ._options import require_choice, require_number
from ._splits import Splits
from .backends.arrays import ALL, Array, Index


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

    For a multinomial model, f1, sensitivity, specificity and auc are means of each class against the rest.
    """
    require_number("threshold", threshold, 0, 1)
    require_choice("unseen", unseen, (None, "raise", "drop"))
    require_choice("missing", missing, (None, "raise", "drop"))
    roles = {"y": y, "sample_weight": sample_weight, "offset": offset, "trials": trials}
    return measure(labelled_rows(model, X, roles, unseen, missing), model.outcome_family, threshold)


def labelled_rows(
    model: Model, X: Any, roles: Mapping[str, Any], unseen: str | None = None, missing: str | None = None
) -> Labelled:
    """Each row's linear predictors, outcome and weight. The options are those of `evaluate`."""
    require_model(model)
    given, request = request_like(model, roles)
    request = replace(request, missing=missing or request.missing)
    unseen = "nan" if unseen == "drop" else unseen
    scores, batches = zip(*map_once(X, given, request, read_for_fitting, _score, model, unseen), strict=True)
    model.scorer.report(list(scores), unseen, "raise", _to_evaluate_the_rest)
    *columns, n_rows, dropped = zip(*batches, strict=True)
    return _require_rows(Labelled._make([*map(np.concatenate, columns), sum(n_rows), sum(dropped)]))


def _to_evaluate_the_rest(name: str) -> str:
    return f"pass {option(name, 'drop')} to evaluate the other rows"


def _require_rows(rows: Labelled) -> Labelled:
    if not rows.n_rows:
        reason = "none has a weight, all its values, and only levels seen in training"
        raise ValueError(f"X has no rows to evaluate: {reason}")
    return rows


def _score(batch: Batch, model: Model, unseen: str | None) -> tuple[Scores, Labelled]:
    """What there is to report about a batch, and its rows."""
    if batch.has_faulty_roles():
        raise fault_error(batch.faults(bool(model.design_terms.fills)), _to_evaluate_the_rest("missing"))
    scores = model.scorer.score(batch, unseen)
    rows = _labelled(batch, ALL, scores.eta, model)
    return scores._replace(eta=np.empty(0)), rows._replace(dropped=rows.dropped + batch.dropped)


def _labelled(batch: Batch, rows: Index, eta: Array, model: Model) -> Labelled:
    """``eta`` is that of some of the batch's ``rows``, and is NaN for those that could not be scored."""
    per_row = (*model.outcome_family.outcome_and_weight(batch, model.classes), batch.weight)
    outcome, weight, sample_weight = (np.ones(len(eta)) if values is None else values[rows] for values in per_row)
    return Labelled.of(eta, outcome, weight, sample_weight)


def cross_validate(
    X: Any, y: Any, *, folds: int = 10, seed: int = 1, groups: Any = None, **fit_options: Any
) -> Metrics[Array]:
    """`evaluate` on each of scikit-learn's shuffled, stratified folds. Rows of one group share a fold."""
    roles, options = read_arguments(X, y, fit_options, {"groups": groups})
    splits = Splits.of(X, roles, options, folds, seed, "cross_validate")
    options, results = splits.prepared.effective(options), []
    unscorable = splits.unscorable(options)
    for fold, _, model, eta in held_out_fits(splits.prepared, options, splits.folds, lambda _: [options.alpha]):
        eta[unscorable[fold]] = np.nan
        rows = _labelled(splits.batch, splits.folds[fold].test, eta, model)
        results.append(measure(_require_rows(rows), model.outcome_family, 0.5))
    return Metrics(
        **{name: np.array([result[name] for result in results]) for name in results[0]},
        n_rows=sum(result.n_rows for result in results),
        dropped=splits.batch.dropped + sum(result.dropped for result in results),
    )
