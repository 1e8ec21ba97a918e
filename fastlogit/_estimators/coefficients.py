"""Finite coefficients in scikit-learn's form, for fits whose optimum may lie at infinity.

They are a matrix with the intercepts in its first column: one row for two classes, or else a row for each class.
"""

from __future__ import annotations

from operator import methodcaller

import numpy as np

from .._model.fitted import Fitted
from .._model.record import Limit
from .._prepare import Prepared
from ..backends.arrays import Array

# In log-odds. This leaves a separated row a loss of 2e-9, within what a fit promises. Going farther would only
# give float32 more to round.
_SEPARATED = 20.0
#: In log-odds, for a class with no weight. Its probability is then under the 2e-16 at which metrics clip.
RULED_OUT = 40.0


def finite_coefficients(model: Fitted, prepared: Prepared) -> Array:
    """With many classes and no penalty each column sums to zero, where the model has a reference class."""
    coefficients = (
        np.atleast_2d(model.coef_with_intercept) if model.limit is None else _far_along(model.limit, prepared)
    )
    return coefficients if model.record.alpha else model.family.relative(coefficients, 0)


def with_empty_classes(coefficients: Array, prepared: Prepared) -> Array:
    """From the rows of the classes that have weight. The others get no slopes, and intercepts that rule them out."""
    has_weight = prepared.data.totals.class_weights > 0
    whole = np.zeros((has_weight.size, coefficients.shape[1]))
    whole[has_weight] = coefficients
    least_lead = linear_predictors(prepared, whole)[:, has_weight].max(axis=1).min()
    whole[~has_weight, 0] = min(least_lead, 0.0) - RULED_OUT
    whole[:, 0] -= whole[:, 0].mean()
    return whole


def of_only_class(prepared: Prepared) -> Array:
    """Where one class has all the weight, intercepts alone predict it."""
    family, coefficients = prepared.data.family, zeros(prepared)
    coefficients[:, 0] = family.null_intercept(np.exp(RULED_OUT * (prepared.data.totals.class_weights > 0)))
    return family.relative(coefficients, 0)


def zeros(prepared: Prepared) -> Array:
    return np.zeros((prepared.data.depth, 1 + prepared.terms.size))


def linear_predictors(prepared: Prepared, coefficients: Array) -> Array:
    """Of all the rows, as the family takes them."""
    with prepared.working():
        return next(prepared.data.map(methodcaller("times", prepared.layout.to_design(coefficients))))


def _far_along(limit: Limit, prepared: Prepared) -> Array:
    """The first point on the way to the limit where every class that a training row rules out is far behind."""
    finite, direction = np.atleast_2d(limit.finite, limit.direction)
    has_weight = prepared.rows().weights() > 0
    eta, lean = (_by_class(linear_predictors(prepared, one)[has_weight]) for one in (finite, direction))
    behind = lean.max(axis=1, keepdims=True) - lean
    is_out = behind > limit.tolerance
    head_start = eta - np.where(is_out, -np.inf, eta).max(axis=1, keepdims=True)
    distance = (_SEPARATED + np.maximum(head_start[is_out], 0)) / behind[is_out]
    return np.asarray(finite + distance.max(initial=0.0) * direction)


def _by_class(eta: Array) -> Array:
    return np.column_stack([np.zeros(eta.size), eta]) if eta.ndim == 1 else eta
