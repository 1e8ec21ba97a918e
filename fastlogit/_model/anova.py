"""Wald's joint tests of whole terms, from a model's own covariance."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._design.terms import Term
from ..backends.arrays import Array
from .covariance import each_way, hotelling_p, is_beyond_telling
from .estimands import Uncertainty
from .fitted import Fitted

# Given the others, a coefficient with under this share of its standard error has none: there are too few clusters.
_SINGULAR = 1e-12


def anova(model: Fitted) -> dict[str, Any]:
    """Type II: each term is tested beside all others but those that contain it, as by R's ``car::Anova``."""
    model.require_errors()
    uncertainty = model.uncertainty
    assert uncertainty.root is not None
    terms, theta = model.design_terms, model.layout.to_design(model.coef_with_intercept)
    is_estimated = model.layout.to_design(model.is_listed).reshape(1 + terms.size, -1) & ~model.aliased_columns[:, None]
    every = np.arange(theta.size).reshape(is_estimated.shape)
    entries = {term: every[terms.columns[at]][is_estimated[terms.columns[at]]] for term, at in terms.whole()}
    interactions = [(term.key, own) for term, own in entries.items() if len(term.variables) > 1]
    root = uncertainty.root.reshape(theta.size, uncertainty.root.shape[-1])

    n_predictors, entanglements = model.family.n_predictors, list(_entanglements(model))

    def test(term: Term) -> tuple[float, float]:
        key = term.key
        both = np.concatenate([*(own for larger, own in interactions if key < larger), entries[term]])
        is_entangled = any(is_moved[both // n_predictors].any() and not key <= lost for lost, is_moved in entanglements)
        if is_entangled or not entries[term].size or not np.isfinite(theta[both]).all():
            return math.nan, math.nan
        if uncertainty.clusterings:
            return _clustered_test(theta[both], root[both], entries[term].size, uncertainty)
        return _test(theta[both], root[both], entries[term].size, model)

    statistic, p = np.array([test(term) for term in entries]).reshape(-1, 2).T
    df = np.array([own.size for own in entries.values()], int)
    return {"term": [term.name for term in entries], "statistic": statistic, "df": df, "p": p}


def _entanglements(model: Fitted) -> Iterator[tuple[frozenset[str], Array]]:
    """For each null direction, the key of the term that lost coefficients, and a mask of the columns that it moves.

    Another term among those has no test, unless it lies within that one, and so is tested without it.
    """
    terms = model.design_terms
    for direction in () if model.null_directions is None else model.null_directions:
        is_lost = (direction != 0) & terms.to_caller(model.aliased_columns)
        yield from ((term.key, terms.to_design(direction != 0)) for term, at in terms.whole() if is_lost[at].any())


def _test(coef: Array, root: Array, n_tested: int, model: Fitted) -> tuple[float, float]:
    """The Wald statistic that the last few coefficients add to the ones before them, and its p-value."""
    from scipy.special import chdtrc

    squares, freedom = np.square(_whitened(coef, root)[0]), model.degrees_of_freedom
    statistic = float(squares[-n_tested:].sum())
    if freedom is None:
        return statistic, float(chdtrc(n_tested, statistic))
    return statistic, hotelling_p(squares, n_tested, freedom + _regained(coef, model.record.covariance == "design"))


def _regained(coef: Array, is_design: bool) -> int:
    """A design's degrees of freedom have lost one for each slope, and Hotelling's test would take these again."""
    return coef.size - 1 if is_design else 0


def _clustered_test(coef: Array, axes: Array, n_tested: int, uncertainty: Uncertainty) -> tuple[float, float]:
    """The weakest of the tests by each clustering. That of two ways together need not exist."""
    clusterings, design_freedom = uncertainty.clusterings, uncertainty.design_freedom
    tests, biases = [], []
    for place, (clustering, root) in enumerate(each_way(clusterings, axes)):
        classical, basis = _whitened(coef, root)
        bias, freedom = clustering.reliability(np.square(basis[:, -n_tested:]).sum(axis=1), design_freedom, n_tested)
        biases.append(bias)
        squares = _squares(classical, basis.T @ clustering.meat @ basis)
        if design_freedom is None:
            freedom = max(float(freedom), min(coef.size, clustering.n_clusters - 1))
        p = hotelling_p(squares * bias, n_tested, float(freedom) + _regained(coef, design_freedom is not None))
        if not np.isnan(bias) and (place < 2 or not math.isnan(p)):
            tests.append((squares[-n_tested:].sum(), p))
    if is_beyond_telling(clusterings, biases):
        return math.nan, math.nan
    statistics, p_values = np.transpose(tests)
    return float(statistics.min()), float(p_values.max())


def _whitened(coef: Array, root: Array) -> tuple[Array, Array]:
    """Each coefficient given those before it, in standard errors, and the orthonormal moves of those combinations."""
    from scipy.linalg import solve_triangular

    if coef.size <= root.shape[1]:
        basis, triangle = np.linalg.qr(root.T)
        if (np.abs(triangle.diagonal()) > _SINGULAR * np.linalg.norm(root, axis=1)).all():
            return solve_triangular(triangle, coef, "T"), basis
    return np.full(coef.size, np.nan), np.full(root.T.shape, np.nan)


def _squares(values: Array, covariance: Array) -> Array:
    """What each value in turn adds to their Wald statistic. NaN unless the covariance is positive definite."""
    from scipy.linalg import solve_triangular

    if not (np.isfinite(values).all() and np.linalg.eigvalsh(covariance)[0] > _SINGULAR * covariance.diagonal().max()):
        return np.full(values.size, np.nan)
    return np.square(solve_triangular(np.linalg.cholesky(covariance), values, lower=True))
