"""The calibration slope of many classes: the ``b`` in a new fit of ``softmax(a + b * eta)``, with an ``a`` for each."""

from __future__ import annotations

import math

import numpy as np

from ..backends.arrays import Array
from ..backends.softmax import Softmax

_TIED = 1e-12  # linear predictors that differ by this share of the largest may differ by rounding alone
_FLAT = 1e-9  # a gradient of the mean loss, in scaled coefficients, at which the slope has about eight digits


def shared_slope(eta: Array, outcome: Array, weight: Array) -> float:
    """Infinite if ``eta`` separates the classes, and NaN if it does not vary. What it rules out has no say."""
    counts = np.isfinite(eta[np.arange(len(eta)), outcome])
    present, outcome = np.unique(outcome[counts], return_inverse=True)
    if present.size < 2:
        return math.nan
    eta, weight = eta[np.ix_(counts, present)], weight[counts]
    is_possible = np.isfinite(eta)
    rises, falls = (_separates(np.where(is_possible, sign * eta, -np.inf), outcome) for sign in (1, -1))
    if rises or falls:
        return math.nan if rises and falls else math.inf if rises else -math.inf
    return _best_slope(np.where(is_possible, eta, 0.0), is_possible, outcome, weight / weight.sum())


def _separates(eta: Array, outcome: Array) -> bool:
    """Whether some intercepts would leave no row's class behind a rival.

    Each pair of classes bounds the difference of their intercepts. Such bounds can all be met unless they
    add up to less than zero around some cycle, and Bellman and Ford's method settles only if there is none.
    """
    n_classes, slack = eta.shape[1], _TIED * np.abs(eta).max(where=np.isfinite(eta), initial=0.0)
    order = np.argsort(outcome, kind="stable")
    leads = eta[order, outcome[order], None] - eta[order]
    bounds = np.minimum.reduceat(leads, np.searchsorted(outcome[order], np.arange(n_classes))) + slack
    if (bounds + bounds.T < 0).any():  # two classes overlap, as they nearly always do
        return False
    intercepts = np.zeros(n_classes)
    for _ in range(n_classes):
        if np.array_equal(lowered := (intercepts[:, None] + bounds).min(axis=0).clip(max=intercepts), intercepts):
            return True
        intercepts = lowered
    return False


def _best_slope(eta: Array, is_possible: Array, outcome: Array, weight: Array) -> float:
    from scipy.optimize import minimize

    shares, offset = np.bincount(outcome, weight), np.where(is_possible, 0.0, -np.inf)
    # The intercepts absorb each class's mean, and the softmax each row's. What is left is scaled to unit size.
    centred = eta - weight @ eta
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
