"""`evaluate` and `cross_validate`: labelled rows, scored by a model or by the fits of folds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from .._errors import option
from .._families import Family
from .._fit import read_arguments
from .._input.batch import Batch, fault_error
from .._input.sources import map_once
from .._input.usable import read_for_fitting
from .._model.fitted import Fitted
from .._model.model import Model, fitted_of, request_like
from .._model.scoring import Scores, is_unscored
from .._options import require_choice, require_number
from ..backends.arrays import Array
from .metrics import CrossValidation, Labelled, Metrics, measure
from .splits import NOTHING_SCORED, Splits


def evaluate(
    model: Model,
    X: Any,
    y: Any,
    *,
    threshold: float = 0.5,
    sample_weight: Any = None,
    survey_weight: Any = None,
    offset: Any = None,
    trials: Any = None,
    unseen: str | None = None,
    missing: str | None = None,
) -> Metrics[float]:
    """Score a model's predictions against known outcomes.

    ``unseen="drop"`` and ``missing="drop"`` leave out rows with a new level or a missing value. By
    default ``missing`` is as in the fit, and a new level is an error, or under a penalty a warning.

    If the fit had weights or trials, they must be given again or be columns of X. ``sample_weight=1`` counts each row
    once.

    For a multinomial model, f1, sensitivity, specificity and auc are means of each class against the rest.
    """
    require_number("threshold", threshold, 0, 1)
    require_choice("unseen", unseen, (None, "raise", "drop"))
    require_choice("missing", missing, (None, "raise", "drop"))
    roles = {"y": y, "sample_weight": sample_weight, "survey_weight": survey_weight, "offset": offset, "trials": trials}
    return measure(labelled_rows(fitted := fitted_of(model), X, roles, unseen, missing), fitted.family, threshold)


def labelled_rows(
    model: Fitted, X: Any, roles: Mapping[str, Any], unseen: str | None = None, missing: str | None = None
) -> Labelled:
    """Each row's linear predictors, outcome and weight. The options are those of `evaluate`."""
    given, request = request_like(model, roles)
    request = replace(request, missing=missing or request.missing)
    unseen = "nan" if unseen == "drop" else unseen
    scores, batches = zip(*map_once(X, given, request, read_for_fitting, _score, model, unseen), strict=True)
    model.scorer.report(list(scores), unseen, "raise", _to_evaluate_the_rest)
    if not (rows := Labelled.joined(batches)).n_rows:
        reason = "none has a weight, all its values, and a prediction that training determines"
        raise ValueError(f"X has no rows to evaluate: {reason}")
    return rows


def _to_evaluate_the_rest(name: str) -> str:
    return f"pass {option(name, 'drop')} to evaluate the other rows"


def _score(batch: Batch, model: Fitted, unseen: str | None) -> tuple[Scores, Labelled]:
    """What there is to report about a batch, and its rows."""
    if batch.has_faulty_roles():
        raise fault_error(batch.faults(bool(model.design_terms.fills)), _to_evaluate_the_rest("missing"))
    scores = model.scorer.score(batch, unseen)
    per_row = (*model.family.outcome_and_weight(batch, model.classes), batch.weight)
    rows = Labelled.of(scores.eta, *(np.ones(batch.n_rows) if values is None else values for values in per_row))
    return scores._replace(eta=np.empty(0)), rows._replace(dropped=rows.dropped + batch.dropped)


def cross_validate(
    X: Any, y: Any, *, folds: Any = 10, seed: int = 1, groups: Any = None, **fit_options: Any
) -> CrossValidation:
    """Hold out each fold in turn, and score it with a fit to the others.

    Args:
        X, y, fit_options: As in `fit`. X must be in memory.
        folds: A number of shuffled, stratified folds, up to that of the observations or groups, which leaves one out.
            Or a scikit-learn splitter, or an iterable of (train, test) positions among the rows of X.
        seed: For the shuffle, if ``folds`` is a number.
        groups: Each row's group, which is kept within one fold. By default, its ``cluster``.

    Whole-number ``sample_weight`` and ``trials`` count observations, and it is these that are dealt into the folds.

    Returns:
        `evaluate`'s metrics with a value for each fold; ``pooled``, the metrics of all the held-out predictions
        together; and ``predictions``, each row's held-out probabilities, averaged if several folds held it out.

    Example:
        ``cross_validate(patients, "died ~ age + sex", groups="hospital").pooled.auc``
    """
    roles, options = read_arguments(X, y, fit_options, {"groups": groups})
    splits = Splits.of(X, roles, options, folds, seed, "cross_validate")
    options, family = splits.whole.effective(options), splits.whole.data.family
    etas = [fit.eta for fit in splits.held_out(options, [options.alpha])]
    outcomes, weights = zip(*map(splits.outcome_and_weight, range(len(etas))), strict=True)
    by_fold = list(map(Labelled.of, etas, outcomes, weights, weights))
    if not any(rows.n_rows for rows in by_fold):
        raise ValueError(NOTHING_SCORED)
    places = np.concatenate([splits.places(number) for number in range(len(etas))])
    predictions = _mean_probabilities(family, np.concatenate(etas), np.concatenate(weights), places, splits.n_rows)
    n_rows = int(np.count_nonzero(~is_unscored(predictions)))
    dropped = splits.whole.dropped + int(np.count_nonzero(np.bincount(places))) - n_rows
    pooled = measure(Labelled.joined(by_fold)._replace(n_rows=n_rows, dropped=dropped), family, 0.5)
    results = [measure(rows, family, 0.5) if rows.n_rows else dict.fromkeys(pooled, np.nan) for rows in by_fold]
    columns = {name: np.array([result[name] for result in results]) for name in pooled}
    return CrossValidation(**columns, n_rows=n_rows, dropped=dropped, predictions=predictions, pooled=pooled)


def _mean_probabilities(family: Family, eta: Array, weight: Array, places: Array, n_rows: int) -> Array:
    """For each of the caller's rows, over the predictions that have its place. NaN where there is none."""
    is_scored = ~is_unscored(eta)
    places, weight = places[is_scored], weight[is_scored]
    totals = np.bincount(places, weight, n_rows)
    shares = weight / totals[places]
    means = np.column_stack(
        [np.bincount(places, shares * one, n_rows) for one in family.probabilities(eta[is_scored]).T]
    )
    means[totals == 0] = np.nan
    return means
