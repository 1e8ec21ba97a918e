"""The parts of the log-likelihood that no solver needs, and the likelihood-ratio test."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .._design.dataset import Dataset, Part
from .._errors import listing, warn
from .._model import Model, require_model
from .._optimize import Goal, Problem, solve
from .._options import SANDWICHES


def binomial_constant(part: Part) -> float:
    """The log of the number of orders in which each row's events could have come."""
    from scipy.special import gammaln

    assert part.trials is not None
    events = np.rint(part.rows.outcome * part.trials)
    orders = gammaln(part.trials + 1) - gammaln(events + 1) - gammaln(part.trials - events + 1)
    return float(part.rows.weights() / part.trials @ orders)


def null_fit(data: Dataset, fit_intercept: bool) -> tuple[float, float | None]:
    """The loss with no predictors, and where there are offsets, the intercept that goes with it."""
    totals = data.totals
    if data.has_offset:
        problem = Problem(data.select(np.array([0])), np.empty(0), np.arange(int(fit_intercept)))
        precise = 1e-6 * math.sqrt(min(1.0, totals.weight / totals.n_rows))
        solution = solve(problem, Goal(precise, math.inf))
        return solution.loss, float(solution.x[0]) if fit_intercept else None
    if not fit_intercept:
        return totals.weight * math.log(2), None
    events, others = totals.events, totals.non_events
    return events * math.log1p(others / events) + others * math.log1p(events / others), None


def require_likelihood(model: Model, name: str) -> None:
    """Refuse a fit whose own standard errors say that its likelihood is not to be believed."""
    record = model._record
    if record.clusters:
        fault, other = (
            "has clustered rows, which a likelihood takes to be independent",
            "refit without cluster if they are",
        )
    elif record.has_survey_weights:
        fault = "has fractional weights, which are read as survey weights and give no true likelihood"
        other = "refit with covariance='classical' if the weights are frequencies"
    elif record.covariance in SANDWICHES:
        fault = f"has robust standard errors ({record.covariance}), which a likelihood would ignore"
        other = "refit with covariance='classical'"
    else:
        return
    wald = "the Wald tests and limits in table()" + ("" if record.covariance else " of a fit with covariance='auto'")
    raise ValueError(f"{name} {fault}; use {wald}, or {other}")


class Comparison(NamedTuple):
    statistic: float
    df: int
    p: float


def compare(smaller: Model, larger: Model) -> Comparison:
    """The likelihood-ratio test of a model against a larger one that contains it, fitted to the same rows."""
    from scipy.special import chdtrc

    for name, model in (("smaller", smaller), ("larger", larger)):
        require_model(model)
        if model._record.alpha or model._record.firth or not model.converged or not model.n_rows:
            raise ValueError(f"{name} must be a converged fit without a penalty or firth=True")
        require_likelihood(model, name)
    if smaller.n_rows != larger.n_rows or not np.allclose(_outcomes(smaller), _outcomes(larger), rtol=1e-9, atol=0):
        raise ValueError(
            f"smaller and larger must be fitted to the same rows and outcome, but have {smaller.n_rows:,} rows with "
            f"{smaller._record.events:,.10g} events and {larger.n_rows:,} rows with {larger._record.events:,.10g}"
        )
    df, statistic = larger._n_parameters - smaller._n_parameters, 2 * (larger.loglik - smaller.loglik)
    if df <= 0:
        raise ValueError(f"larger must have more terms than smaller, but has {-df} fewer" if df else _SAME_SIZE)
    if statistic < -1e-5 - 1e-10 * abs(larger.loglik):
        raise ValueError("smaller fits better than larger, so it is not nested in it")
    if extra := [name for name in _columns(smaller) if name not in _columns(larger)]:
        warn(f"larger lacks {listing(extra)}, so the test holds only if its own columns determine them")
    statistic = max(statistic, 0.0)
    return Comparison(statistic, df, float(chdtrc(df, statistic)))


_SAME_SIZE = "larger must have more terms than smaller, but they have as many; compare their aic instead"


def _columns(model: Model) -> list[str]:
    return [feature.name for feature in model._encoding.features or ()]


def _outcomes(model: Model) -> list[float]:
    record = model._record
    return sorted([record.events, record.weight - record.events])
