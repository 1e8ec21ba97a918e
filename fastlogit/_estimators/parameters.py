"""scikit-learn's parameters, in the spellings of all its supported versions, as a fit's options.

A *strength* weighs the penalty against the summed loss. It is ``1 / C``, which scikit-learn 1.10 calls ``alpha``.
"""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from .._errors import warn
from .._options import Options, require_choice, require_count, require_number
from ..backends.arrays import Array

_SOLVERS = ("auto", "lbfgs", "liblinear", "newton-cd", "newton-cd-gram", "newton-cg", "newton-cholesky", "sag", "saga")
_PENALTIES = ("deprecated", "l1", "l2", "elasticnet", None)
# scikit-learn's limits exist to let its solvers stop short. Only fewer iterations than its default apply,
# and only a tol so far under its default of 1e-4 that it asks for more than ours.
_DEFAULT_MAX_ITER, _STRICT_TOL = 100, 1e-6
_DEFAULT_STRENGTH, _DEFAULT_GRID, _GRID_DECADES = 1, 10, 4  # scikit-learn's, in either spelling
# A fainter penalty is lost in the rounding of the loss's curvature. People write C=1e42 to mean that there is none.
_LEAST_STRENGTH = 1e-15


def is_unset(value: Any) -> bool:
    """scikit-learn's ``get_params`` gives these two words for defaults that are about to change."""
    return value is None or (isinstance(value, str) and value in ("deprecated", "warn"))


def options_of(estimator: Any, is_penalised: bool, l1_ratio: float) -> Options:
    """The options' ``alpha`` is only 0 or 1. Its true size depends on the rows' weight, so each fit sets it."""
    require_choice("solver", estimator.solver, _SOLVERS)
    require_count("max_iter", estimator.max_iter, least=0)
    require_number("tol", estimator.tol, 0)
    return Options(
        alpha=float(is_penalised),
        l1_ratio=l1_ratio,
        fit_intercept=estimator.fit_intercept,
        covariance=None,
        tol=estimator.tol if 0 < estimator.tol < _STRICT_TOL else None,
        backend=estimator.backend,
        progress=True if estimator.verbose else None,
    )


def max_steps(max_iter: int) -> float:
    return max_iter if max_iter < _DEFAULT_MAX_ITER else math.inf


def strength_of(penalty: str | None, C: Any, alpha: Any) -> float:
    name, value = _chosen_spelling({"C": C, "alpha": alpha}, _DEFAULT_STRENGTH)
    if name == "alpha":
        require_number("alpha", value, 0)
    elif not (isinstance(value, Real) and float(value) > 0):
        raise ValueError(f"C must be a number above 0, or np.inf for no penalty, not {value!r}")
    strength = float(value) if name == "alpha" else 1 / float(value)
    if strength < _LEAST_STRENGTH:
        return 0.0
    if penalty is None and strength != _DEFAULT_STRENGTH:
        warn(f"{name}={value!r} has no effect, since penalty=None")
    return 0.0 if penalty is None else strength


def grid_of(Cs: Any, alphas: Any) -> tuple[Array, Array]:
    """The values of C, and their strengths."""
    name, given = _chosen_spelling({"Cs": Cs, "alphas": alphas}, _DEFAULT_GRID)
    if isinstance(given, Integral):
        require_count(name, given)
        decades = np.linspace(-_GRID_DECADES, _GRID_DECADES, int(given))
        return 10**decades, 10**-decades
    values = _numbers(given)
    with np.errstate(divide="ignore"):
        Cs, strengths = (values, 1 / values) if name == "Cs" else (1 / values, values)
    if not (Cs.size and (Cs > 0).all()):
        wanted = "numbers above 0" if name == "Cs" else "finite numbers of at least 0"
        raise ValueError(f"{name} must be a count or a list of {wanted}, not {given!r}")
    return Cs, np.where(strengths < _LEAST_STRENGTH, 0.0, strengths)


def l1_ratio_of(penalty: str | None, given: Any) -> float:
    require_choice("penalty", penalty, _PENALTIES)
    if given is not None:
        require_number("l1_ratio", given, 0, 1)
    elif penalty == "elasticnet":
        raise ValueError("l1_ratio must be given when penalty is 'elasticnet'")
    l1_ratio = {"l1": 1.0, "l2": 0.0, None: 0.0}.get(penalty, float(given or 0))
    if given and given != l1_ratio:
        warn(f"l1_ratio={given!r} has no effect, since penalty={penalty!r}; leave penalty out")
    return l1_ratio


def l1_ratios_of(penalty: str | None, given: Any) -> list[float]:
    require_choice("penalty", penalty, _PENALTIES)
    if penalty is None:
        raise ValueError("penalty=None leaves nothing to tune; use LogisticRegression, or put np.inf among Cs")
    if penalty in ("l1", "l2") or (is_unset(given) and penalty != "elasticnet"):
        return [float(penalty == "l1")]
    ratios = _numbers(np.atleast_1d(given))
    if not (ratios.size and ((ratios >= 0) & (ratios <= 1)).all()):
        raise ValueError(f"l1_ratios must be a list of numbers from 0 to 1, not {given!r}")
    return list(map(float, ratios))


def _chosen_spelling(spellings: dict[str, Any], default: int) -> tuple[str, Any]:
    """The name and value of whichever is not at the default that they share."""
    chosen = [(name, value) for name, value in spellings.items() if not _is_default(value, default)]
    if len(chosen) > 1:
        raise ValueError(f"{' and '.join(spellings)} both set the penalty, each as 1 over the other; give only one")
    return chosen[0] if chosen else (next(iter(spellings)), default)


def _is_default(value: Any, default: int) -> bool:
    return value == "deprecated" if isinstance(value, str) else np.isscalar(value) and bool(value == default)


def _numbers(given: Any) -> Array:
    """Empty unless a list of numbers is given."""
    values = np.asarray(given)
    return values.astype(np.float64) if values.ndim == 1 and values.dtype.kind in "iuf" else np.empty(0)
