"""`profile_intervals`: how far each coefficient can go before the likelihood falls by so much."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from .._design.dataset import Dataset, Part
from .._design.free import Free
from .._errors import ConvergenceError
from .._estimate.estimation import PRECISE
from .._estimate.firth import Firth, local_maxima, minimise_within
from .._estimate.maximum import Estimate, maximise, maximise_firth
from .._estimate.rank import narrowed
from .._model.covariance import normal_quantile
from .._model.fitted import Fitted
from .._model.model import Model, fitted_of, prepare_like, require_no_fixed_effects
from .._optimize.objective import Objective
from .._optimize.problem import Problem
from .._optimize.stopping import Solution
from .._prepare import Prepared
from ..backends.arrays import Array
from ..backends.blocks import Sparse
from ..backends.protocol import HESSIAN
from ..backends.rows import Design
from .likelihood_ratio import is_same_size, require_likelihood

_ON_THE_LEVEL = 1e-5  # in log-likelihood; one more Newton step then squares the error
_NARROW = 1e-2  # a bracket's width, as a share of the way that has been come
_MOST_STEPS = 200  # bisection alone would need fewer
_RIVAL = 10 * _ON_THE_LEVEL  # another maximum must beat the level by this to count
_MOST_STRIDE = 3  # times the way that has been come, where nothing brackets the end yet


class Profile:
    """Firth's objective is not convex. Its interval spans every value that reaches the level, from any maximum."""

    def __init__(self, objective: Objective, x: Array, drop: float) -> None:
        self._objective, self._drop = objective, drop
        point = objective.evaluate(x, HESSIAN)
        self._root, self._level = objective.factorise(point).inverse_root, point.value + drop
        others = self._rivals(Solution.at(point, "converged"), None)
        self._inside = [x, *(one.x for one in others if one.point.value < self._level)]

    def interval(self, combination: Array) -> tuple[float, float]:
        """For the coefficient ``combination @ x``."""
        return -self._greatest(-combination), self._greatest(combination)

    def _rivals(self, solution: Solution, across: Array | None) -> list[Solution]:
        return local_maxima(self._objective, solution, across) if isinstance(self._objective, Firth) else []

    def _greatest(self, combination: Array) -> float:
        turned = np.linalg.qr((combination @ self._root)[:, None], mode="complete")[0]
        along, across = self._root @ turned[:, 0], self._root @ turned[:, 1:]  # a unit of each is a standard error
        along *= np.sign(combination @ along)
        x = max(self._inside, key=lambda inside: combination @ inside)
        for _ in range(_MOST_STEPS):
            end, beyond = self._crossing(x, along, across)
            best = next(iter(self._rivals(end, across)), end)
            if best.point.value > self._level - _RIVAL:
                return float(combination @ (end.x + beyond * along))
            x = best.x
        raise ConvergenceError("a profile interval's end could not be found")

    def _crossing(self, x: Array, along: Array, across: Array) -> tuple[Solution, float]:
        """From a point inside, Newton's method within a bracket. Returns where it ends, and its last, untaken move."""
        inner, outer, at = 0.0, math.inf, math.sqrt(2 * self._drop)
        for _ in range(_MOST_STEPS):
            end = minimise_within(self._objective, x + (at - inner) * along, across, PRECISE)
            point = self._objective.evaluate(end.x)
            room, slope = self._level - point.value, point.gradient @ along
            move = room / slope if slope > 0 else math.inf
            if abs(room) < _ON_THE_LEVEL and slope > 0:
                return end, move
            if room > 0:
                x, inner = end.x, at
                if outer - inner < min(move, _NARROW * inner):  # the point beyond lay on another, higher branch
                    outer = math.inf
            else:
                outer = at
            is_usable = inner < at + move < outer or outer == math.inf
            at = min(at + move, _MOST_STRIDE * at) if is_usable else (inner + outer) / 2
        raise ConvergenceError("a profile interval's end could not be found")


# Two fits to the same rows differ in log-likelihood by rounding, and by what their tolerance leaves. Firth's
# estimates are off the likelihood's own peak, where that error is not squared.
_LOGLIK_ROUNDING, _TOLERATED, _TOLERATED_FOR_FIRTH = 1e-9, 1e-5, 2e-2
_MOST_STRIDES, _STRIDE_GROWTH = 12, 3  # in search of a finite end, which come to 250,000 standard deviations
_END_PRECISION = 1e-7  # of a stride


def profile_intervals(
    model: Model,
    X: Any,
    y: Any,
    *,
    level: float = 0.95,
    sample_weight: Any = None,
    survey_weight: Any = None,
    offset: Any = None,
    trials: Any = None,
) -> Array:
    """For each row of ``model.table()``, the values that a likelihood-ratio test would not reject.

    The data must be the fit's own. An aliased term gets NaN, and a separated one an infinite end.
    A Firth fit is profiled on its penalised likelihood.
    """
    fitted = fitted_of(model)
    require_no_fixed_effects(fitted, "profile_intervals")
    drop = normal_quantile(level) ** 2 / 2
    if fitted.record.alpha or not fitted.converged or not fitted.n_rows:
        raise ValueError("model must be a converged fit without a penalty (alpha=0) to have profile intervals")
    require_likelihood(fitted, "model")
    roles = {"y": y, "sample_weight": sample_weight, "survey_weight": survey_weight, "offset": offset, "trials": trials}
    prepared = prepare_like(fitted, X, roles)
    with prepared.working():
        return np.array(list(_intervals(fitted, _refit(fitted, prepared), drop)))


def _refit(model: Fitted, prepared: Prepared) -> Estimate:
    data, record = prepared.data, model.record
    problem = Problem(data.centred() if record.fit_intercept else data, prepared.layout.free(record.fit_intercept))
    if is_same_size(model, prepared):
        estimate = maximise_firth(problem, PRECISE) if record.firth else maximise(problem, PRECISE)
        if _is_same_fit(model, estimate, prepared.log_constant()):
            return estimate
    raise ValueError("X and y, with any weights, offset and trials, must be the data that model was fitted to")


def _is_same_fit(model: Fitted, estimate: Estimate, constant: float) -> bool:
    """Both the maximum and the model's own coefficients must give the model's likelihood on these rows."""
    overlap = estimate.problem.data
    at_model = overlap.uncentred().evaluate(model.scorer.theta.ravel()).loss if overlap.totals.n_rows else 0.0
    slack = _LOGLIK_ROUNDING * abs(model.loglik) + (_TOLERATED_FOR_FIRTH if model.record.firth else _TOLERATED)
    return all(abs(constant - loss - model.loglik) <= slack for loss in (estimate.solution.loss, at_model))


def _intervals(model: Fitted, estimate: Estimate, drop: float) -> Iterator[tuple[float, float]]:
    core, table = estimate.problem, model.table()
    objective = Firth(narrowed(core)) if model.record.firth else narrowed(core)
    profile = Profile(objective, estimate.solution.x, drop) if core.free.size else None
    combinations = core.to_raw(np.eye(core.free.size))  # each reported coefficient, from the centred ones
    entries = model.layout.entries()[model.is_listed]
    for entry, name, coef in zip(entries, model.names(model.is_listed), table["coef"], strict=True):
        if entry not in estimate.whole.free.indices:
            yield math.nan, math.nan
        elif name in model.undetermined:
            yield -math.inf, math.inf
        elif math.isinf(coef):
            end = _finite_end(estimate, entry, math.copysign(1, coef), drop)
            yield (end, coef) if coef > 0 else (coef, end)
        else:
            assert profile is not None
            yield profile.interval(combinations[entry])


def _finite_end(estimate: Estimate, entry: int, sign: float, drop: float) -> float:
    """Hold a separated term at a value, by an offset, and let the others go where they will."""
    from scipy.optimize import brentq

    whole, separation = estimate.whole, estimate.separation
    assert separation is not None
    stride = 1.0 if entry < whole.free.n_predictors else 1 / separation.scale[whole.free.indices.searchsorted(entry)]
    if entry < whole.free.n_predictors:
        whole, entry = _with_ones_as_a_term(whole), whole.data.size + entry
    is_held = whole.free.indices == entry
    others = whole.restricted(~is_held)

    def excess(value: float) -> float:
        held = replace(others, data=whole.data.derive(_with_offset, whole.free.expand(value * is_held)))
        return maximise(held, PRECISE).solution.loss - estimate.solution.loss - drop

    # Away from its infinite estimate the excess only rises, so walk the way that brings it to zero.
    inner, is_inside = 0.0, excess(0.0) < 0
    step = (-sign if is_inside else sign) * stride
    for _ in range(_MOST_STRIDES):
        if (excess(inner + step) < 0) != is_inside:
            return float(brentq(excess, inner, inner + step, xtol=_END_PRECISION * abs(step)))
        inner, step = inner + step, _STRIDE_GROWTH * step
    return math.copysign(math.inf, step)


def _with_ones_as_a_term(problem: Problem) -> Problem:
    """The same, with a last column of ones in place of the intercepts, so that one class's can be held.

    A fit that has any intercept centres its columns, and that would move the one that is held.
    """
    free, data = problem.free, Dataset.of(problem.data.parts.derive(_with_ones), problem.data.explain)
    indices = np.r_[free.indices[free.slopes], problem.data.size + free.indices[: free.n_intercepts]]
    return Problem(data, Free(indices, data.width, indices // free.n_predictors, free.n_predictors))


def _with_ones(part: Part) -> Part:
    from scipy.sparse import csr_array

    design = part.rows.design
    blocks = [*design.blocks[1:], Sparse(csr_array(np.ones((design.n_rows, 1))))]
    return part.with_rows(replace(part.rows, design=Design(design.dense, blocks=blocks)))


def _with_offset(part: Part, theta: Array) -> Part:
    return part.reweighted(part.rows.weight, part.linear_predictor(theta))
