"""Each contestant turns a problem into a function from a tolerance to (coefficients, intercept).

What happens before that function is called, such as putting X in the contestant's favourite order, is not timed.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from .problems import Problem

Fit = Callable[[float], tuple[Any, Any]]
Contestant = Callable[[Problem], Fit]


def _fitted(estimator: Any, X: Any, problem: Problem) -> tuple[Any, Any]:
    estimator.fit(X, problem.y)
    return estimator.coef_, estimator.intercept_ if problem.fit_intercept else 0.0


def _by_columns(problem: Problem) -> Any:
    return np.asfortranarray(problem.X) if isinstance(problem.X, np.ndarray) else problem.X.tocsc()


def ours(problem: Problem) -> Fit:
    """At its own default tolerance. No peer but statsmodels computes standard errors, so they are off."""
    import fastlogit

    settings = {"alpha": problem.alpha, "l1_ratio": float(problem.is_lasso), "fit_intercept": problem.fit_intercept}

    def fit(_: float) -> tuple[Any, Any]:
        model = fastlogit.fit(problem.table_or_X, problem.y, covariance=None, backend="numba", **settings)
        return model.coef, model.intercept

    return fit


def our_estimator(problem: Problem) -> Fit:
    """As people call it: nothing is set but the penalty."""
    from fastlogit import LogisticRegression

    return lambda _: _fitted(LogisticRegression(**problem.penalty), problem.table_or_X, problem)


def scikit_learn_defaults(problem: Problem) -> Fit:
    """Likewise, but that its default solver cannot take a lasso."""
    from sklearn.linear_model import LogisticRegression

    solver = {"solver": "liblinear"} if problem.is_lasso else {}
    return lambda _: _fitted(LogisticRegression(**problem.penalty, **solver), problem.X, problem)


def _scikit_learn(package: str, solver: str, problem: Problem) -> Fit:
    make = partial(
        import_module(f"{package}.linear_model").LogisticRegression,
        solver=solver,
        **problem.penalty,
        fit_intercept=problem.fit_intercept,
        intercept_scaling=500 if solver == "liblinear" else 1,  # which penalises the intercept otherwise
        max_iter=5_000,
    )
    return lambda tol: _fitted(make(tol=tol), problem.X, problem)


def _statsmodels(problem: Problem) -> Fit:
    from statsmodels.api import Logit, add_constant

    design = add_constant(problem.X)

    def fit(tol: float) -> tuple[Any, Any]:
        intercept, *coef = Logit(problem.y, design, check_rank=False).fit(disp=0, tol=tol).params
        return coef, intercept

    return fit


def _glum(problem: Problem) -> Fit:
    from glum import GeneralizedLinearRegressor

    make = partial(GeneralizedLinearRegressor, family="binomial", alpha=problem.alpha, l1_ratio=float(problem.is_lasso))
    return lambda tol: _fitted(make(gradient_tol=tol), problem.table_or_X, problem)


def _snap_ml(dual: bool, problem: Problem) -> Fit:
    from snapml import LogisticRegression

    from fastlogit.backends.threads import default_threads

    make = partial(
        LogisticRegression,
        dual=dual,
        penalty="l1" if problem.is_lasso else "l2",
        regularizer=problem.alpha * problem.y.size,
        fit_intercept=problem.fit_intercept,
        n_jobs=default_threads(),
        max_iter=5_000,
    )
    X = problem.X if dual else _by_columns(problem)
    return lambda tol: _fitted(make(tol=tol), X, problem)


def _skglm(problem: Problem) -> Fit:
    from skglm import SparseLogisticRegression

    X = _by_columns(problem)
    return lambda tol: _fitted(SparseLogisticRegression(problem.alpha, tol=tol), X, problem)


def _adelie(problem: Problem) -> Fit:
    import adelie

    X = _by_columns(problem)

    def fit(tol: float) -> tuple[Any, Any]:
        settings = {"lmda_path": np.array([problem.alpha]), "tol": tol, "irls_tol": tol, "progress_bar": False}
        state = adelie.grpnet(X, adelie.glm.binomial(problem.y), **settings)
        return state.betas[-1].toarray(), state.intercepts[-1]

    return fit


_DENSE = {"small", "tall", "raw units", "embeddings"}
_SCALED = {"small", "tall", "embeddings", "shirts", "genes", "speech", "diamonds", "airports"}
_ILL_CONDITIONED = {"grants", "loans", "diamonds", "airports", "digits"}
_MANY_CLASSES = {"clothes", "fortunes", "grades", "diamonds", "airports", "digits"}
_WORDS = {"reviews", "reviews, C=100", "reviews, counts", "foods", "text"}
_FACTORS = {"ratings", "ratings, table", "films", "flights"}
#: Each peer, and the problems that it can take and has a chance on.
PEERS: dict[str, tuple[Contestant, set[str]]] = {
    "scikit-learn lbfgs": (
        partial(_scikit_learn, "sklearn", "lbfgs"),
        _SCALED - {"shirts"} | {"text", "fortunes", "grades"},
    ),
    "scikit-learn newton-cholesky": (
        partial(_scikit_learn, "sklearn", "newton-cholesky"),
        _DENSE | _ILL_CONDITIONED | {"categories", "shirts"},
    ),
    "scikit-learn newton-cg": (
        partial(_scikit_learn, "sklearn", "newton-cg"),
        _WORDS | _FACTORS | _MANY_CLASSES | {"embeddings", "shirts", "genes", "speech"},
    ),
    "scikit-learn liblinear": (
        partial(_scikit_learn, "sklearn", "liblinear"),
        _WORDS | {"small", "lasso", "reviews, lasso", "films", "speech"},
    ),
    "scikit-learn-intelex": (partial(_scikit_learn, "sklearnex", "lbfgs"), _SCALED),
    "statsmodels": (_statsmodels, _DENSE - {"embeddings"}),
    "glum": (_glum, _DENSE | {"categories", "loans"}),
    "Snap ML primal": (partial(_snap_ml, False), {"text", "lasso"}),
    "Snap ML dual": (partial(_snap_ml, True), _WORDS - {"reviews, counts"} | _FACTORS),
    "skglm": (_skglm, {"lasso", "reviews, lasso"}),
    "adelie": (_adelie, {"lasso"}),
}


def entered_in(problem: str) -> dict[str, Contestant]:
    return {peer: contestant for peer, (contestant, problems) in PEERS.items() if problem in problems}
