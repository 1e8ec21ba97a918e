"""Calibration: the intercept and the slope that a new fit gives to a model's own log-odds.

They come as *scores*, with a column for each class: its log-probability, or that plus any number for each row.
"""

from __future__ import annotations

import math

import numpy as np

from ..backends.arrays import Array
from ..backends.softmax import Softmax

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
