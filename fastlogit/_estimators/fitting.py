"""One fit for an estimator. scikit-learn always answers, so this answers where `fit` would refuse.

Its coefficients are finite, even where the optimum lies at infinity, and in scikit-learn's form: a matrix with the
intercepts in its first column, and one row for two classes, or else a row for each class.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from operator import methodcaller
from typing import NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from .._errors import ConvergenceError, SeparationWarning, TooManyTerms, advising, counted, warn
from .._fit import Fitter
from .._model.fitted import Fitted
from .._model.record import Limit, Record
from .._options import Options
from .._prepare import Prepared
from ..backends.arrays import Array
from .parameters import max_steps

# In log-odds. This leaves a separated row a loss of 2e-9, within what a fit promises. Going farther would only
# give float32 more to round.
_SEPARATED = 20.0
#: In log-odds, for a class with no weight. Its probability is then under the 2e-16 at which metrics clip.
RULED_OUT = 40.0

# The faintest in scikit-learn's default grid. Light weights and small values of X make it fainter in proportion.
_FAINT_STRENGTH = 1e-4
_NEARLY_WHOLE = 0.1  # of that strength; unless some column needs less, all get the same
_QUICKLY_CHECKED = 500  # rows times rival classes of wide data: about a second's search, which grows as their cube


class Fit(NamedTuple):
    model: Fitted
    coefficients: Array
    iterations: int

    @classmethod
    def of(cls, model: Fitted, prepared: Prepared, max_iter: int) -> Fit:
        """Its iterations are the passes after the one at the start, but at least one."""
        if not model.converged:
            _warn_of_shortfall(max_iter)
        finite = np.atleast_2d(model.coef_with_intercept) if model.limit is None else _far_along(model.limit, prepared)
        if not model.record.alpha:  # with many classes each column sums to zero, where the model has a reference class
            finite = model.family.relative(finite, 0)
        return cls(model, finite, min(max(model.epochs - 1, 1), max_iter))


def fit_at(prepared: Prepared, options: Options, strength: float, max_iter: int, start: Array | None) -> Fit:
    """``start`` is in the form of the result's coefficients."""
    totals = prepared.data.totals
    options = replace(options, alpha=strength / totals.weight)
    if not max_iter:
        _warn_of_shortfall(max_iter)
        unfitted = stated_fit(prepared, options, _zeros(prepared) if start is None else start)
        return unfitted._replace(model=replace(unfitted.model, converged=False))
    if options.fit_intercept and not totals.has_every_class:
        return _fit_with_empty_classes(prepared, options, max_iter, start)
    return _fit(prepared, options, max_iter, start)


def stated_fit(prepared: Prepared, options: Options, coefficients: Array) -> Fit:
    """For coefficients that are no solver's result, and so have no likelihood to report."""
    prepared.data.require_finite()
    family, totals, layout = prepared.data.family, prepared.data.totals, prepared.layout
    reported = coefficients.reshape(*family.shape, -1)
    record = Record(options.alpha, options.l1_ratio, fit_intercept=bool(options.fit_intercept))
    record = record._replace(class_weights=(0.0,) * family.n_classes)
    model = Fitted.of(family, layout, reported if options.alpha else layout.against_reference(reported), record)
    if totals.has_every_class:
        record = record._replace(weight=totals.weight, class_weights=tuple(totals.class_weights.tolist()))
        model = replace(model, backend=prepared.backend, solver="auto", n_rows=totals.n_rows, record=record)
    return Fit(model, coefficients, 0)


def _fit_with_empty_classes(prepared: Prepared, options: Options, max_iter: int, start: Array | None) -> Fit:
    """Its intercept rules out a class with no weight at no cost, which leaves a fit among the others."""
    has_weight = prepared.data.totals.class_weights > 0
    family, whole = prepared.data.family, _zeros(prepared)
    if np.count_nonzero(has_weight) == 1:  # where one class has all the weight, intercepts alone predict it
        whole[:, 0] = family.null_intercept(np.exp(RULED_OUT * has_weight))
        return stated_fit(prepared, options, family.relative(whole, 0))._replace(iterations=1)
    fit = _fit(prepared.without_empty_classes(), options, max_iter, None if start is None else start[has_weight])
    whole[has_weight] = fit.coefficients  # the other classes get no slopes
    least_lead = linear_predictors(prepared, whole)[:, has_weight].max(axis=1).min()
    whole[~has_weight, 0] = min(least_lead, 0.0) - RULED_OUT
    whole[:, 0] -= whole[:, 0].mean()
    return fit._replace(coefficients=whole)


def _fit(prepared: Prepared, options: Options, max_iter: int, start: Array | None) -> Fit:
    if options.alpha:
        return _solved(prepared, options, max_iter, start)
    if prepared.terms.size + options.fit_intercept > prepared.data.totals.n_rows:
        return _fit_wide(prepared, options, max_iter, start)
    try:
        return _solved(prepared, options, max_iter, start)
    except TooManyTerms:
        cause = f"{_size(prepared)} are too many to check for separation"
    except ConvergenceError:
        cause = "the optimum could not be reached"
    return _with_faint_ridge(prepared, options, max_iter, start, cause)


def _fit_wide(prepared: Prepared, options: Options, max_iter: int, start: Array | None) -> Fit:
    """The exact fit leaves out all the later columns, however telling, so it is only for ``model_``."""
    n_rows = prepared.data.totals.n_rows
    cause = f"{_size(prepared)} are too many for {counted(n_rows, 'row')} to determine"
    fit = _with_faint_ridge(prepared, options, max_iter, start, cause)
    if n_rows * (len(prepared.classes) - 1) <= _QUICKLY_CHECKED:
        with suppress(ConvergenceError), advising(separation="That is the fit in model_, and not the one in coef_."):
            return fit._replace(model=Fitter(prepared, options).fit(max_steps=max_steps(max_iter)))
    return fit


def _with_faint_ridge(prepared: Prepared, options: Options, max_iter: int, start: Array | None, cause: str) -> Fit:
    """Where no exact fit can be had. It keeps the coefficients finite, and barely moves one that the data determines.

    The columns keep their own scales, as they do where scikit-learn's solvers stop. But a column of small values says
    little for each unit of its coefficient, so its penalty is held to the same faint share of its sum of squares.
    """
    totals = prepared.data.totals
    with prepared.working():
        sums, squares = (prepared.data.centred() if options.fit_intercept else prepared.data).sums_and_squares
    squares = np.maximum(squares - options.fit_intercept * sums**2 / totals.weight, 0)
    spread = float(squares[1:].sum() / totals.weight)
    strength = _FAINT_STRENGTH * totals.row_weight * (spread if 0 < spread < 1 else 1.0)
    shares = np.where(squares > 0, np.minimum(_FAINT_STRENGTH * squares / strength, 1.0), 1.0)
    if (multipliers := prepared.terms.to_caller(shares)[1:]).min(initial=1.0) < _NEARLY_WHOLE:
        prepared = replace(prepared, multipliers=tuple(multipliers.tolist()))
    fit = _solved(prepared, replace(options, alpha=strength / totals.weight, l1_ratio=0.0), max_iter, start)
    warn(
        f"With no penalty, {cause}, and there may be no finite estimates. So coef_ is from a very faint ridge, "
        f"as with C={1 / strength:.3g} or more. To choose the penalty yourself, give a finite C.",
        SeparationWarning,
        about="faint ridge",
    )
    return fit


def _solved(prepared: Prepared, options: Options, max_iter: int, start: Array | None) -> Fit:
    theta = None if start is None else prepared.layout.to_design(start)
    return Fit.of(Fitter(prepared, options).fit(start=theta, max_steps=max_steps(max_iter)), prepared, max_iter)


def _far_along(limit: Limit, prepared: Prepared) -> Array:
    """The first point on the way to the limit where every class that a training row rules out is far behind."""
    finite, direction = np.atleast_2d(limit.finite, limit.direction)
    has_weight = prepared.rows().weights() > 0
    eta, moves = (_by_class(linear_predictors(prepared, one)[has_weight]) for one in (finite, direction))
    behind = moves.max(axis=1, keepdims=True) - moves
    is_out = behind > limit.tolerance
    head_start = eta - np.where(is_out, -np.inf, eta).max(axis=1, keepdims=True)
    distance = (_SEPARATED + np.maximum(head_start[is_out], 0)) / behind[is_out]
    return np.asarray(finite + distance.max(initial=0.0) * direction)


def _by_class(eta: Array) -> Array:
    return np.column_stack([np.zeros(eta.size), eta]) if eta.ndim == 1 else eta


def linear_predictors(prepared: Prepared, coefficients: Array) -> Array:
    """Of all the rows, as the family takes them."""
    with prepared.working():
        return next(prepared.data.map(methodcaller("times", prepared.layout.to_design(coefficients))))


def _zeros(prepared: Prepared) -> Array:
    return np.zeros((prepared.data.n_predictors, 1 + prepared.terms.size))


def _size(prepared: Prepared) -> str:
    return f"{counted(prepared.terms.size, 'term')} and {len(prepared.classes):,} classes"


def _warn_of_shortfall(max_iter: int) -> None:
    """In scikit-learn's own category, which its users filter on."""
    warn(f"max_iter={max_iter} ended the fit short of the optimum", ConvergenceWarning)
