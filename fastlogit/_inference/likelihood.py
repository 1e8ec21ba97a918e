"""The parts of the log-likelihood that no solver needs, and the likelihood-ratio test."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._design.dataset import WEIGHT_ROUNDING
from .._design.part import Part
from .._design.prepare import Prepared
from .._errors import listing, warn
from .._model.model import Model, require_model
from .._options import SANDWICHES

# A likelihood-ratio statistic may fall below zero by what the fits' tolerance leaves, and by rounding in their sums.
_TOLERATED, _LOGLIK_ROUNDING = 1e-5, 1e-10


def log_constant(prepared: Prepared) -> float:
    """The log-likelihood is this less the loss."""
    return float(prepared.data.add_up(_log_constant)) if "trials" in prepared.roles else 0.0


def _log_constant(part: Part) -> float:
    assert part.trials is not None
    return float(np.sum(part.frequencies() * part.scalar_family.log_constant(part.rows.outcome, part.trials)))


def require_likelihood(model: Model, name: str) -> None:
    """Refuse a fit whose own standard errors say that its likelihood is not to be believed."""
    record = model.record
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
        if model.record.alpha or model.record.firth or not model.converged or not model.n_rows:
            raise ValueError(f"{name} must be a converged fit without a penalty or firth=True")
        require_likelihood(model, name)
    _require_same_outcome(smaller, larger)
    df, statistic = larger.n_parameters - smaller.n_parameters, 2 * (larger.loglik - smaller.loglik)
    if df <= 0:
        raise ValueError(f"larger must have more terms than smaller, but has {-df} fewer" if df else _SAME_SIZE)
    if statistic < -_TOLERATED - _LOGLIK_ROUNDING * abs(larger.loglik):
        raise ValueError("smaller fits better than larger, so it is not nested in it")
    if extra := [name for name in _columns(smaller) if name not in _columns(larger)]:
        warn(f"larger lacks {listing(extra)}, so the test holds only if its own columns determine them")
    statistic = max(statistic, 0.0)
    return Comparison(statistic, df, float(chdtrc(df, statistic)))


_SAME_SIZE = "larger must have more terms than smaller, but they have as many; compare their aic instead"


def _columns(model: Model) -> list[str]:
    return [term.name for term in model.design_terms.table or ()]


def _require_same_outcome(smaller: Model, larger: Model) -> None:
    if smaller.family.name != larger.family.name:
        raise ValueError(
            f"smaller and larger must be of one family, but are {smaller.family.name} and {larger.family.name}"
        )
    ours, theirs = _class_weights(smaller), _class_weights(larger)
    if (smaller.n_rows, len(ours)) != (larger.n_rows, len(theirs)) or not np.allclose(ours, theirs, WEIGHT_ROUNDING, 0):
        found = f"{_describe_rows(smaller)} and {_describe_rows(larger)}"
        raise ValueError(f"smaller and larger must be fitted to the same rows and outcome, but have {found}")


def _class_weights(model: Model) -> list[float]:
    """Sorted, since neither the order nor the names of the classes change a likelihood."""
    record = model.record
    return sorted(record.class_weights or [record.events, record.weight - record.events])


def _describe_rows(model: Model) -> str:
    if model.is_multinomial:
        return f"{model.n_rows:,} rows in classes of {listing(f'{size:,.10g}' for size in model.record.class_weights)}"
    return f"{model.n_rows:,} rows with {model.record.events:,.10g} events"
