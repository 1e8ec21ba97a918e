"""Profile-likelihood confidence intervals."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from .._design.dataset import Part
from .._design.prepare import Prepared
from .._estimate.firth import FirthProblem
from .._estimate.maximum import Estimate, maximise, maximise_firth
from .._model import Model, normal_quantile, require_model
from .._optimize import Problem
from ..backends.rows import Array
from .likelihood import binomial_constant, require_likelihood
from .profile import PRECISE, Profile


def profile_intervals(
    model: Model,
    X: Any,
    y: Any,
    *,
    level: float = 0.95,
    sample_weight: Any = None,
    offset: Any = None,
    trials: Any = None,
) -> Array:
    """For each row of ``model.table()``, the values that a likelihood-ratio test would not reject.

    The data must be the fit's own. An aliased term gets NaN, and a separated one an infinite end.
    A Firth fit is profiled on its penalised likelihood.
    """
    require_model(model)
    drop = normal_quantile(level) ** 2 / 2
    if model._record.alpha or not model.converged or not model.n_rows:
        raise ValueError("model must be a converged fit without a penalty (alpha=0) to have profile intervals")
    require_likelihood(model, "model")
    prepared = model._prepare(X, {"y": y, "sample_weight": sample_weight, "offset": offset, "trials": trials})
    with prepared.working():
        return np.array(list(_intervals(model, _refit(model, prepared), drop)))


def _refit(model: Model, prepared: Prepared) -> Estimate:
    data, record = prepared.data, model._record
    centre = data.centre() if record.fit_intercept else np.zeros(data.n_dense)
    problem = Problem(data, centre, np.arange(model._first_term, data.width))
    if data.totals.n_rows == model.n_rows and math.isclose(data.totals.weight, record.weight):
        estimate = (maximise_firth if record.firth else maximise)(problem, PRECISE, prepared.encoding.positions)
        constant = data.add_up(binomial_constant) if "trials" in prepared.roles else 0.0
        if _is_same_fit(model, estimate, constant):
            return estimate
    raise ValueError("X and y, with any sample_weight, offset and trials, must be the data that model was fitted to")


def _is_same_fit(model: Model, estimate: Estimate, constant: float) -> bool:
    """Both the maximum and the model's own coefficients must give the model's likelihood on these rows."""
    core, theta = estimate.problem, model._finite_theta
    at_model = core.data.evaluate(theta, np.zeros(core.data.n_dense)).loss if core.data.totals.n_rows else 0.0
    slack = 1e-9 * abs(model.loglik) + (2e-2 if model._record.firth else 1e-5)
    return all(abs(constant - loss - model.loglik) <= slack for loss in (estimate.solution.loss, at_model))


def _intervals(model: Model, estimate: Estimate, drop: float) -> Iterator[tuple[float, float]]:
    core, table = estimate.problem, model.table()
    if model._record.firth:
        core = FirthProblem(core.data, core.centre, core.free)
    profile = Profile(core, estimate.solution.x, drop) if core.free.size else None
    combinations = core.raw(np.eye(core.free.size))  # each reported coefficient, from the centred ones
    positions = model._encoding.positions[model._first_term :]
    for position, term, coef in zip(positions, table["term"], table["coef"], strict=True):
        if position not in estimate.whole.free:
            yield math.nan, math.nan
        elif term in model.undetermined:
            yield -math.inf, math.inf
        elif math.isinf(coef):
            end = _finite_end(model, estimate, position, math.copysign(1, coef), drop)
            yield (end, coef) if coef > 0 else (coef, end)
        else:
            assert profile is not None
            yield profile.interval(combinations[position])


def _finite_end(model: Model, estimate: Estimate, position: int, sign: float, drop: float) -> float:
    """Hold a separated term at a value, by an offset, and let the others go where they will."""
    from scipy.optimize import brentq

    whole, separation = estimate.whole, estimate.separation
    assert separation is not None
    entry = int(np.searchsorted(whole.free, position))
    others = whole.restricted(np.delete(np.arange(whole.free.size), entry))
    others = replace(others, centre=others.centre * others.has_intercept)

    def excess(value: float) -> float:
        held = replace(others, data=whole.data.derive(_held, position, value, others.centre))
        return maximise(held, PRECISE, model._encoding.positions).solution.loss - estimate.solution.loss - drop

    # Away from its infinite estimate the excess only rises, so walk the way that brings it to zero.
    inner, is_inside = 0.0, excess(0.0) < 0
    step = (-sign if is_inside else sign) * (1.0 if position == 0 else 1 / separation.scale[entry])
    for _ in range(12):
        if (excess(inner + step) < 0) != is_inside:
            return float(brentq(excess, inner, inner + step, xtol=1e-7 * abs(step)))
        inner, step = inner + step, 3 * step
    return math.copysign(math.inf, step)


def _held(part: Part, position: int, value: float, centre: Array) -> Part:
    theta = np.zeros(part.rows.design.width)
    theta[position] = value
    return part.reweighted(part.rows.weight, part.margins(theta, centre))
