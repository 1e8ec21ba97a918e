"""`evaluate` and `cross_validate`: how well a model, or the fits of folds, predict known outcomes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._errors import listing, option, withholding
from .._families import Family
from .._fit import fit, read_arguments
from .._input.batch import Batch, fault_error
from .._input.sources import map_once
from .._input.usable import read_for_fitting
from .._model.fitted import Fitted
from .._model.model import Model, fitted_of, request_like
from .._model.scoring import Scores, is_unscored
from .._options import require_choice, require_number
from ..backends.arrays import Array
from ..backends.softmax import Softmax
from .splits import NOTHING_SCORED, Splits

# Calibration: the intercept and the slope that a new fit gives to a model's own log-odds.
#
# They come as *scores*, with a column for each class: its log-probability, or that plus any number for each row.

_TIED = 1e-12  # linear predictors that differ by this share of the largest may differ by rounding alone
_FLAT = 1e-9  # a gradient of the mean loss, in scaled coefficients, at which the slope has about eight digits
_MOST_STEPS = 2000  # of a search for an intercept; bisection alone crosses the range of float64 in about half as many
_CERTAIN = math.log(1e5 - 1)  # the log-odds of a probability 1e-5 from certain, which is cv.glmnet's bound


def bounded(scores: Array, bound: float = _CERTAIN) -> Array:
    """With each class that is ruled out this far behind its row's likeliest."""
    return np.where(np.isneginf(scores), scores.max(axis=1, keepdims=True) - bound, scores)


def answerable(scores: Array, outcome: Array) -> Array:
    """Scores whose certainties count against them, if any proved wrong.

    A new fit must leave out infinite log-odds. That costs nothing while they are right, but it would excuse the worst
    mistakes. They then become finite, and no less sure than any other row.
    """
    if (is_finite := np.isfinite(scores)).all():
        return scores
    if not np.isneginf(scores[np.arange(len(scores)), outcome]).any():
        return scores
    log_odds = scores - scores.max(axis=1, keepdims=True)
    return bounded(scores, np.abs(log_odds).max(where=is_finite, initial=_CERTAIN))


def calibration_intercept(scores: Array, outcome: Array, weight: Array) -> float:
    """Calibration-in-the-large: the intercept of a new fit with the log-odds as an offset.

    Three or more classes have no event to give it a sign. Each has its own intercept against the rest, and this
    is their mean distance from zero. The scores must be `answerable`.
    """
    if scores.shape[1] == 2:
        return _intercept(scores[:, 1] - scores[:, 0], outcome == 1, weight)
    log_odds = _against_the_rest(scores)
    sizes = np.abs([_intercept(log_odds[:, place], outcome == place, weight) for place in np.unique(outcome)])
    return math.nan if np.isnan(sizes).all() else float(np.nanmean(sizes))


def _against_the_rest(scores: Array) -> Array:
    """The log-odds of each class."""
    log_odds, is_possible = Softmax.of(scores).against_the_rest(), np.isfinite(scores)
    return np.where(is_possible & (is_possible.sum(axis=1, keepdims=True) == 1), np.inf, log_odds)


def _intercept(log_odds: Array, is_event: Array, weight: Array) -> float:
    """A row that is certain and right has no say. NaN unless the others have both outcomes."""
    from scipy.optimize import brentq
    from scipy.special import expit

    finite = np.isfinite(log_odds)
    events, others = log_odds[finite & is_event], log_odds[finite & ~is_event]
    if not events.size or not others.size:
        return math.nan
    of_events, of_others = weight[finite & is_event], weight[finite & ~is_event]

    def excess_of_events(intercept: float) -> float:
        return float(of_events @ expit(-intercept - events) - of_others @ expit(intercept + others))

    # A shift this far from the observed log-odds leaves every row's on one side of them.
    observed, reach = math.log(of_events.sum() / of_others.sum()), 1 + 2 * np.abs(log_odds[finite]).max()
    return float(brentq(excess_of_events, observed - reach, observed + reach, maxiter=_MOST_STEPS))


def shared_slope(scores: Array, outcome: Array, weight: Array) -> float:
    """For many classes: the ``b`` in a new fit of ``softmax(a + b * scores)``, with an ``a`` for each.

    It is infinite if ``scores`` separates the classes, and NaN if it does not vary. ``scores`` must be `answerable`.
    """
    present, outcome = np.unique(outcome, return_inverse=True)
    if present.size < 2:
        return math.nan
    scores = scores[:, present]
    is_possible = np.isfinite(scores)
    rises, falls = (_separates(np.where(is_possible, sign * scores, -np.inf), outcome) for sign in (1, -1))
    if rises or falls:
        return math.nan if rises and falls else math.inf if rises else -math.inf
    return _best_slope(np.where(is_possible, scores, 0.0), is_possible, outcome, weight / weight.sum())


def _separates(scores: Array, outcome: Array) -> bool:
    """Whether some intercepts would leave no row's class behind a rival.

    Each pair of classes bounds the difference of their intercepts. Such bounds can all be met unless they
    add up to less than zero around some cycle, and Bellman and Ford's method settles only if there is none.
    """
    n_classes, slack = scores.shape[1], _TIED * np.abs(scores).max(where=np.isfinite(scores), initial=0.0)
    order = np.argsort(outcome, kind="stable")
    leads = scores[order, outcome[order], None] - scores[order]
    bounds = np.minimum.reduceat(leads, np.searchsorted(outcome[order], np.arange(n_classes))) + slack
    if (bounds + bounds.T < 0).any():  # two classes overlap, as they nearly always do
        return False
    intercepts = np.zeros(n_classes)
    for _ in range(n_classes):
        if np.array_equal(lowered := (intercepts[:, None] + bounds).min(axis=0).clip(max=intercepts), intercepts):
            return True
        intercepts = lowered
    return False


def _best_slope(scores: Array, is_possible: Array, outcome: Array, weight: Array) -> float:
    from scipy.optimize import minimize

    shares, offset = np.bincount(outcome, weight), np.where(is_possible, 0.0, -np.inf)
    # The intercepts absorb each class's mean, and the softmax each row's. What is left is scaled to unit size.
    centred = scores - weight @ scores
    centred -= centred.mean(axis=1, where=is_possible, keepdims=True)
    spread, units = math.sqrt(weight @ np.mean(centred**2, axis=1, where=is_possible)), 1 / np.sqrt(shares)
    centred /= spread

    def loss_and_gradient(x: Array) -> tuple[float, Array]:
        losses, residuals = Softmax.of(x[0] * centred + x[1:] * units + offset).loss_and_residuals(outcome)
        by_slope = np.einsum("i,ik,ik", weight, residuals, centred)
        return float(weight @ losses), np.r_[by_slope, weight @ residuals * units]

    start = np.r_[0.0, np.log(shares) / units]
    best = minimize(loss_and_gradient, start, method="L-BFGS-B", jac=True, options={"ftol": 0.0, "gtol": _FLAT})
    return float(best.x[0] / spread)


# Separated rows have infinite log-odds, which scikit-learn's metrics refuse. This ranks the same.
_HUGE = 1e300
Value = TypeVar("Value", float, Array)
_NO_METRICS = ("n_rows", "dropped", "predictions", "pooled")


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
    calibration_intercept: Value  # 0 is ideal; above 0, the model predicts too few events
    n_rows: int  # that were scored, over all folds
    dropped: int  # rows left out for a missing value, a new level, or a prediction that the fit does not determine

    def __post_init__(self) -> None:
        self.update({name: value for name, value in vars(self).items() if name not in _NO_METRICS})

    def __missing__(self, name: str) -> Any:
        return vars(self)[name]


@dataclass(frozen=True, eq=False, repr=False)
class CrossValidation(Metrics[Array]):
    """Each metric has a value for each fold. Like the counts, the two further fields are left out of iteration."""

    predictions: Array  # held-out probabilities, (rows, classes), and NaN for a row that no fold scored
    pooled: Metrics[float]  # of all the held-out predictions together

    def __repr__(self) -> str:
        width, n_folds = max(map(len, self)), self.auc.size
        lines = [f"{'':{width}}  {'pooled':>7}  {'in the fold' if n_folds == 1 else f'in the {n_folds:,} folds'}"]
        for name, values in self.items():
            lines.append(f"{name:{width}}  {self.pooled[name]:7.3f} {listing((f'{one:6.3f}' for one in values), 5)}")
        return "\n".join([*lines, f"n_rows={self.n_rows}, dropped={self.dropped}"])


class Labelled(NamedTuple):
    """The rows that could be scored. A row of trials is here twice: as its events and as its non-events."""

    eta: Array  # with a column for each class of a multinomial model
    outcome: Array  # true for an event, or the place of the row's class
    weight: Array  # trials included
    sample_weight: Array
    n_rows: int
    dropped: int

    @classmethod
    def of(cls, eta: Array, outcome: Array, weight: Array, sample_weight: Array) -> Labelled:
        """From all the rows, with ``outcome`` in the family's coding. Those whose ``eta`` is NaN count as dropped."""
        unscored = int(np.count_nonzero((weight > 0) & is_unscored(eta)))
        n_rows = int(np.count_nonzero(weight)) - unscored
        if outcome.dtype.kind == "f":  # shares of trials
            eta, sample_weight = np.tile(eta, 2), np.tile(sample_weight, 2)
            weight, outcome = np.r_[weight * outcome, weight * (1 - outcome)], np.repeat([True, False], outcome.size)
        kept = np.flatnonzero((weight > 0) & ~is_unscored(eta))
        return cls(eta[kept], outcome[kept], weight[kept], sample_weight[kept], n_rows, unscored)

    @classmethod
    def joined(cls, parts: Iterable[Labelled]) -> Labelled:
        *columns, n_rows, dropped = zip(*parts, strict=True)
        return cls._make([*map(np.concatenate, columns), sum(n_rows), sum(dropped)])


def measure(rows: Labelled, family: Family, threshold: float) -> Metrics[float]:
    """With many classes, a metric that needs an event is the mean of each class against the rest."""
    eta, weight, own = rows.eta, rows.weight, (np.arange(len(rows.eta)), rows.outcome.astype(np.intp))
    predicted, events = family.predicted(eta, threshold), family.events
    hits, misses, false_alarms, rejections = _confusion(own[1], predicted, weight, family.n_classes)[:, events]
    # Of many, a class that is neither seen nor predicted has no say.
    counts = (hits + misses + false_alarms > 0) | (len(hits) == 1)
    return Metrics(
        accuracy=float(np.average(predicted == own[1], weights=weight)),
        f1=_mean_share(2 * hits, false_alarms + misses),
        sensitivity=_mean_share(hits, misses),
        specificity=_mean_share(rejections[counts], false_alarms[counts]),
        auc=auc(rows, family),
        log_loss=float(np.average(-family.log_probabilities(eta)[own], weights=weight)),
        brier=brier(rows, family),
        calibration_slope=calibration_slope(rows, family),
        calibration_intercept=calibration_intercept(_answerable(rows, family), own[1], weight),
        n_rows=rows.n_rows,
        dropped=rows.dropped,
    )


def contests(rows: Labelled, family: Family) -> Iterator[tuple[int, Array, Array]]:
    """For the event, or for each class that has rows: its place, a mask of its rows, and scores that rank them."""
    for place, scores in zip(family.events, family.rankings(rows.eta).T, strict=True):
        if (is_event := rows.outcome == place).any() or len(family.events) == 1:
            yield place, is_event, np.clip(scores, -_HUGE, _HUGE)


def auc(rows: Labelled, family: Family) -> float:
    if rows.outcome.min() == rows.outcome.max():
        return math.nan
    return float(np.mean([_area(is_event, scores, rows.weight) for _, is_event, scores in contests(rows, family)]))


def _area(is_event: Array, scores: Array, weight: Array) -> float:
    """The chance that an event outranks a non-event, where a tie counts half."""
    ranks = np.unique(scores, return_inverse=True)[1]
    events, others = (np.bincount(ranks, weight * mask) for mask in (is_event, ~is_event))
    return float(events @ (np.cumsum(others) - others / 2) / events.sum() / others.sum())


def brier(rows: Labelled, family: Family) -> float:
    own = np.arange(len(rows.eta)), rows.outcome.astype(np.intp)
    return float(np.average(_squared_errors(family.probabilities(rows.eta), own), weights=rows.weight))


def calibration_slope(rows: Labelled, family: Family, backend: str = "auto") -> float:
    if (scores := _answerable(rows, family)).shape[1] > 2:
        return shared_slope(scores, rows.outcome, rows.weight)
    return _calibration_slope(scores[:, 1] - scores[:, 0], rows.outcome == 1, rows.weight, backend)


def _answerable(rows: Labelled, family: Family) -> Array:
    return answerable(family.log_probabilities(rows.eta), rows.outcome.astype(np.intp))


def _confusion(actual: Array, predicted: Array, weight: Array, n_classes: int) -> Array:
    """For each class, the weight of its true positives, false negatives, false positives and true negatives."""
    is_right = actual == predicted
    hits, misses = (np.bincount(actual, weight * mask, n_classes) for mask in (is_right, ~is_right))
    false_alarms = np.bincount(predicted, weight * ~is_right, n_classes)
    return np.array([hits, misses, false_alarms, (hits.sum() - hits) + (misses.sum() - misses - false_alarms).clip(0)])


def _mean_share(hits: Array, misses: Array) -> float:
    """Over the classes that have either."""
    totals = hits + misses
    return float(np.mean(hits[totals > 0] / totals[totals > 0])) if totals.any() else math.nan


def _squared_errors(probabilities: Array, own: tuple[Array, Array]) -> Array:
    """Summed over the classes. Two have the same error, which by convention counts once."""
    probabilities[own] -= 1
    errors = probabilities[:, 1:] if probabilities.shape[1] == 2 else probabilities
    return np.asarray(np.einsum("ij,ij->i", errors, errors))


def _calibration_slope(eta: Array, outcome: Array, weight: Array, backend: str) -> float:
    """The coefficient of the model's log-odds in a new fit. A row that is certain and right has no say."""
    finite = np.isfinite(eta)
    if outcome[finite].all() or not outcome[finite].any():
        return math.nan
    with withholding([]):
        refit = fit(eta[finite, None], outcome[finite], sample_weight=weight[finite], covariance=None, backend=backend)
    return math.nan if refit.aliased else float(refit.coef[0])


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
    by_class = family.probabilities(eta[is_scored]).T
    means = np.column_stack([np.bincount(places, shares * one, n_rows) for one in by_class])
    means[totals == 0] = np.nan
    return means
