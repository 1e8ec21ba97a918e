"""`compare`: the likelihood-ratio test of two fits."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._design.dataset import WEIGHT_ROUNDING, Dataset
from .._errors import ConvergenceError, listing
from .._estimate.estimation import PRECISE
from .._estimate.firth import Firth, local_maxima, minimise_within
from .._estimate.rank import narrowed
from .._model.fitted import Fitted
from .._model.model import Model, fitted_of, prepare_like
from .._optimize.stopping import Solution
from .._options import SANDWICHES
from .._prepare import Prepared
from ..backends.arrays import Array
from ..backends.threads import serial_blas
from .nesting import nesting

# The penalised likelihood ratio of two Firth fits (Heinze and Schemper 2002).
#
# Both maxima are taken under the larger model's penalty. The two fits' own penalties are determinants of different
# sizes, so their difference would change with the units of the columns.


def penalised_ratio(smaller: Fitted, smaller_rows: Dataset, larger: Fitted, larger_rows: Dataset) -> float:
    """Twice the penalised log-likelihood that the larger model loses when it is confined to the smaller one."""
    with np.errstate(all="ignore"), serial_blas():
        inner, outer, through, across = nesting(smaller, smaller_rows, larger, larger_rows)
        firth = Firth(narrowed(outer))
        overall = _climb(firth, outer.from_raw(larger.scorer.theta), None)
        confined = _highest_within(firth, through + across @ inner.from_raw(smaller.scorer.theta), across)
        return 2 * (firth.evaluate(confined.x).value - firth.evaluate(overall.x).value)


def _highest_within(firth: Firth, start: Array, across: Array) -> Solution:
    """The penalised likelihood can have several maxima there, as it can overall."""
    first = _climb(firth, start, across)
    best = next(iter(local_maxima(firth, first, across)), first)
    return first if best is first else _climb(firth, best.x, across)


def _climb(firth: Firth, start: Array, across: Array | None) -> Solution:
    solution = minimise_within(firth, start, across, PRECISE)
    if solution.outcome == "gave up":
        raise ConvergenceError("the penalised likelihood's maximum could not be reached; use the Wald tests in anova()")
    return solution


# A likelihood-ratio statistic may fall below zero by what the fits' tolerance leaves, and by rounding in their sums.
_TOLERATED, _LOGLIK_ROUNDING = 1e-5, 1e-10
# Summed again from the same rows, a fit's log-likelihood differs by rounding, and by the fit's last step.
_RESUMMED, _LAST_STEP = 1e-9, 1e-3


def require_likelihood(model: Fitted, name: str) -> None:
    """Refuse a fit whose own standard errors say that its likelihood is not to be believed."""
    record = model.record
    if "survey_weight" in dict(record.roles):
        fault, other = "has survey weights, which give no true likelihood", ""
    elif record.clusters:
        fault = "has clustered rows, which a likelihood takes to be independent"
        other = ", or refit without cluster if they are"
    elif record.has_survey_weights:
        fault = "has fractional weights, which are read as survey weights and give no true likelihood"
        other = ", or refit with covariance='classical' if the weights are frequencies"
    elif record.covariance in SANDWICHES:
        fault = f"has robust standard errors ({record.covariance}), which a likelihood would ignore"
        other = ", or refit with covariance='classical'"
    else:
        return
    source = "" if record.covariance else " of a fit with covariance='auto'"
    raise ValueError(f"{name} {fault}; use the Wald tests and limits in anova() and table(){source}{other}")


class Comparison(NamedTuple):
    statistic: float
    df: int
    p: float


def compare(
    smaller: Model,
    larger: Model,
    X: Any = None,
    y: Any = None,
    *,
    sample_weight: Any = None,
    survey_weight: Any = None,
    offset: Any = None,
    trials: Any = None,
) -> Comparison:
    """The likelihood-ratio test of a model against a larger one that contains it, fitted to the same rows.

    Plain fits need the data only if the smaller model has a term that the larger lacks, as the rows must then show
    that the larger one's terms determine it. Two Firth fits are tested on the larger one's penalised likelihood,
    which takes their rows. Small ones that were made in this process have theirs at hand.
    """
    from scipy.special import chdtrc

    if (X is None) != (y is None):
        raise ValueError("X and y must be given together")
    _require_comparable(inner := fitted_of(smaller), outer := fitted_of(larger))
    if (df := outer.n_parameters - inner.n_parameters) <= 0:
        raise ValueError(f"larger must have more terms than smaller, but has {-df} fewer" if df else _SAME_SIZE)
    roles = {"y": y, "sample_weight": sample_weight, "survey_weight": survey_weight, "offset": offset, "trials": trials}
    statistic = max((_firth_ratio if outer.record.firth else _ratio)(inner, outer, X, roles), 0.0)
    return Comparison(statistic, df, float(chdtrc(df, statistic)))


_SAME_SIZE = "larger must have more terms than smaller, but they have as many; compare their aic instead"


def _ratio(smaller: Fitted, larger: Fitted, X: Any, roles: Mapping[str, Any]) -> float:
    from .nesting import not_evidently_nested

    statistic = 2 * (larger.loglik - smaller.loglik)
    if statistic < -_TOLERATED - _LOGLIK_ROUNDING * abs(larger.loglik):
        raise ValueError("smaller fits better than larger, so it is not nested in it")
    if lacks := not_evidently_nested(smaller, larger):
        _require_determined(lacks, smaller, larger, X, roles)
    return _beside_fixed_effects(statistic, smaller, larger)


def _beside_fixed_effects(statistic: float, smaller: Fitted, larger: Fitted) -> float:
    """The plain ratio shares the slopes' bias: with T observations a level, it is too large by one part in T or more.

    Modified profile likelihoods are free of that, but can be set against each other only beside the same effects.
    """
    ours, theirs = smaller.absorbed, larger.absorbed
    if ours is None or theirs is None:
        return statistic
    change = theirs.adjustment - ours.adjustment
    if smaller.record.effects == larger.record.effects and math.isfinite(change):
        return statistic + 2 * change
    return statistic * (1 - ours.leverage)


def _require_determined(lacks: list[str], smaller: Fitted, larger: Fitted, X: Any, roles: Mapping[str, Any]) -> None:
    from .nesting import is_spanned, nesting

    fault = f"larger lacks {listing(lacks)}, so smaller does not seem to be nested in it; compare their aic instead"
    if _are_unlike_arrays(smaller, larger):
        raise ValueError(f"{fault}, or add that to larger")
    if X is None:
        raise ValueError(f"{fault}. If larger's own terms determine what it lacks, pass X and y to show that")
    ours, theirs = _own_rows(smaller, "smaller", X, roles), _own_rows(larger, "larger", X, roles)
    if not (smaller.absorbed or larger.absorbed):
        nesting(smaller, ours, larger, theirs)
    elif not is_spanned(ours, theirs):
        raise ValueError(f"smaller is not nested in larger, whose terms and effects do not determine {listing(lacks)}")


def _firth_ratio(smaller: Fitted, larger: Fitted, X: Any, roles: Mapping[str, Any]) -> float:
    from .kept_rows import MOST_KEPT, kept_rows

    if X is None and (ours := kept_rows(smaller)) and (theirs := kept_rows(larger)):
        return penalised_ratio(smaller, ours, larger, theirs)
    rule = f"a test of Firth fits needs their rows, which are kept only for fits of up to {MOST_KEPT:,} cells"
    rule += " that were made in this process"
    if _are_unlike_arrays(smaller, larger):
        fault = "One X cannot stand for two arrays of different widths"
        raise ValueError(f"{rule}. {fault}, so leave out X and y for such fits, or else fit both models to tables")
    if X is None:
        raise ValueError(f"{rule}; pass X and y, with any weights, offset and trials")
    theirs = _own_rows(larger, "larger", X, roles)
    return penalised_ratio(smaller, _own_rows(smaller, "smaller", X, roles), larger, theirs)


def _are_unlike_arrays(smaller: Fitted, larger: Fitted) -> bool:
    are_arrays = smaller.design_terms.predictors is None and larger.design_terms.predictors is None
    return are_arrays and len(smaller.terms) != len(larger.terms)


def _own_rows(model: Fitted, name: str, X: Any, roles: Mapping[str, Any]) -> Dataset:
    """The data in the model's terms."""
    has_offset = "offset" in dict(model.record.roles)  # perhaps only the other model has
    prepared = prepare_like(model, X, roles if has_offset else {**roles, "offset": None})
    if not prepared.data.parts.is_local:
        raise ValueError(
            "this test sets the two fits' rows side by side in this process, so X cannot be Dask partitions; "
            "pass a table, or fastlogit.scan(path)"
        )
    require_own_rows(model, prepared, name)
    return prepared.data


def require_own_rows(model: Fitted, prepared: Prepared, name: str) -> None:
    if model.absorbed:  # its likelihood is of the rows that were not left out, and before any correction
        is_own = prepared.data.totals.n_rows == model.n_rows + model.record.left_out
    else:
        is_own = is_same_size(model, prepared) and (bool(model.separated) or _gives_own_likelihood(model, prepared))
    if not is_own:
        raise ValueError(f"X and y, with any weights, offset and trials, must be the data that {name} was fitted to")


def _gives_own_likelihood(model: Fitted, prepared: Prepared) -> bool:
    with prepared.working():
        loglik = prepared.log_constant() - prepared.data.evaluate(model.scorer.theta.ravel()).loss
    return math.isclose(loglik, model.loglik / prepared.weight_unit, rel_tol=_RESUMMED, abs_tol=_LAST_STEP)


def is_same_size(model: Fitted, prepared: Prepared) -> bool:
    """Whether there are as many rows, with as much weight, as the model was fitted to."""
    totals = prepared.data.totals
    return totals.n_rows == model.n_rows and math.isclose(totals.weight * prepared.weight_unit, model.record.weight)


def _require_comparable(smaller: Fitted, larger: Fitted) -> None:
    for name, model in (("smaller", smaller), ("larger", larger)):
        if model.record.alpha or not model.converged or not model.n_rows:
            raise ValueError(f"{name} must be a converged fit without a penalty (alpha=0)")
        require_likelihood(model, name)
    if smaller.record.firth != larger.record.firth:
        firth, plain = ("smaller", "larger") if smaller.record.firth else ("larger", "smaller")
        raise ValueError(f"{firth} is a Firth fit and {plain} is not; fit both with firth=True, or neither")
    _require_same_outcome(smaller, larger)


def _require_same_outcome(smaller: Fitted, larger: Fitted) -> None:
    if (one := smaller.family.name) != (other := larger.family.name):
        raise ValueError(f"smaller and larger must be of one family, but are {one} and {other}")
    ours, theirs = (sorted(model.record.class_weights) for model in (smaller, larger))  # their order changes nothing
    if (smaller.n_rows, len(ours)) != (larger.n_rows, len(theirs)) or not np.allclose(ours, theirs, WEIGHT_ROUNDING, 0):
        found = f"{_describe_rows(smaller)} and {_describe_rows(larger)}"
        if smaller.record.left_out != larger.record.left_out:
            found += ". Fixed effects leave out the levels whose outcome never varies, so drop those rows from both"
        raise ValueError(f"smaller and larger must be fitted to the same rows and outcome, but have {found}")


def _describe_rows(model: Fitted) -> str:
    return f"{model.n_rows:,} rows {model.family.describe_totals(model.record.class_weights, True)}"
