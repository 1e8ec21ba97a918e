"""The covariance of the estimates: classical, heteroscedasticity-consistent, cluster-robust or design-based."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from .._design.dataset import Dataset, Part
from .._errors import counted, warn
from .._estimate.maximum import Estimate
from .._optimize import Problem
from .._optimize.hessian_products import factorise, whitened_products
from .._options import SANDWICHES, Options
from ..backends.numpy_cpu import link
from ..backends.rows import Array
from .cluster_scores import Bread, cluster_meat

_FEW_CLUSTERS = 20
_FRAIL_SANDWICH = 1e-8  # of the Hessian's diagonal; a smaller pivot leaves a near-zero variance under half its digits
_LEVERAGE_POWER = {"design": 0, "HC0": 0, "HC1": 0, "HC2": 1, "HC3": 2}


def covariance_kind(options: Options, has_survey_weights: bool) -> str | None:
    """Survey weights get the errors of R's ``survey::svyglm``, unless the caller names a sandwich for single rows."""
    kind = options.covariance_kind
    is_default = options.clustered or options.covariance == "auto"
    return "design" if kind and has_survey_weights and is_default else kind


def covariance(estimate: Estimate, kind: str, clusters: int | None, has_survey_weights: bool, firth: bool) -> Array:
    """For every column of the uncentred design. Those held at zero have zeros."""
    problem, solution = replace(estimate.problem, meter=None), estimate.solution
    if not problem.free.size:
        return np.zeros((problem.data.width, problem.data.width))
    point = problem.evaluate(solution.x, "hessian") if solution.point.hessian is None else solution.point
    factor = factorise(problem, point)
    raw_root = problem.raw(factor.inverse_root)
    if kind == "classical":
        return np.asarray(raw_root @ raw_root.T)
    is_frail = factor.is_frail(_FRAIL_SANDWICH * np.square(factor.root).sum(0))
    bread = Bread(problem.theta(solution.x), problem.centre, problem.theta(factor.inverse_root), is_frail)
    if clusters is not None:
        meat = cluster_meat(problem.data, bread, clusters)
    else:
        meat = problem.data.add_up(_row_meat, bread, _LEVERAGE_POWER[kind], has_survey_weights)
    if firth:
        meat = _at_least(meat, problem.data.add_up(_firth_meat, bread))
    sandwich = raw_root @ meat @ raw_root.T * _small_sample_factor(estimate.whole, kind, clusters)
    np.fill_diagonal(sandwich, np.maximum(sandwich.diagonal(), 0))  # rounding can take a variance of zero below it
    return np.asarray((sandwich + sandwich.T) / 2)


def _row_meat(part: Part, bread: Bread, power: int, has_survey_weights: bool) -> Array:
    """The sum of each observation's score times itself.

    A frequency of 3 is three observations. A row of 3 trials, or with a survey weight of 3, is one heavy one.
    """
    _, residual, curvature = link(part.margins(bread.theta, bread.centre), part.rows.outcome)
    heft = part.rows.weights() if has_survey_weights else 1.0 if part.trials is None else part.trials
    weight = part.rows.weights() * heft * residual**2
    if power:
        leverage = np.where(part.rows.weights() > 0, heft * curvature * _margin_variances(part, bread), 0.0)
        if (leverage > 1 - 1e-8).any():
            raise ValueError("covariance 'HC2' and 'HC3' are undefined here, as a row has a leverage of 1; use 'HC0'")
        weight /= (1 - leverage) ** power
    return whitened_products(part, weight, bread.centre, bread.root, bread.is_frail)


def _firth_meat(part: Part, bread: Bread) -> Array:
    """That of the outcomes which Firth's method adds: half of each row's leverage in events, and half in non-events.

    Separated rows have next to no residual, so by their own meat their terms would seem to be known precisely.
    """
    curvature, weight = link(part.margins(bread.theta, bread.centre), part.rows.outcome)[2], part.rows.weights()
    leverage = np.where(weight > 0, weight * curvature * _margin_variances(part, bread), 0.0)
    squares = leverage * (0.5 - curvature)  # (p² + (1 - p)²) / 2
    return whitened_products(part, squares, bread.centre, bread.root, bread.is_frail)


def _margin_variances(part: Part, bread: Bread) -> Array:
    return np.concatenate([np.square(matrix @ bread.root).sum(1) for _, matrix in part.explicit_runs(bread.centre)])


def _at_least(matrix: Array, floor: Array) -> Array:
    """A symmetric matrix, raised in just those directions where it falls short of another."""
    shortfalls, directions = np.linalg.eigh(floor - matrix)
    return np.asarray(matrix + directions * np.maximum(shortfalls, 0) @ directions.T)


def _small_sample_factor(problem: Problem, kind: str, clusters: int | None) -> float:
    if kind == "HC1":
        n_rows: float = problem.data.add_up(frequency)
        if round(n_rows) <= problem.free.size:
            raise ValueError("covariance='HC1' needs more rows than terms; use 'HC0'")
        return n_rows / (n_rows - problem.free.size)
    if kind in SANDWICHES:
        return 1.0
    units = clusters or problem.data.totals.n_rows
    if kind == "design":
        _check_design(units, "cluster" if clusters else "row", problem.free.size)
    return units / (units - 1)


def _check_design(units: int, unit: str, coefficients: int) -> None:
    remedy = "if sample_weight holds frequencies, pass covariance='classical'"
    if units < 2:
        raise ValueError(f"design-based standard errors need at least two rows; {remedy}")
    if units <= coefficients:
        warn(
            f"{counted(units, unit)} leave no degrees of freedom for {counted(coefficients, 'coefficient')}, so the "
            f"design-based errors are too small and give no p-values or limits; use fewer terms"
            + (f", or {remedy}" if unit == "row" else "")
        )


def frequency(part: Part) -> float:
    """The rows that a part stands for. Survey weights have a mean of 1, so over all parts they count each row once."""
    return float((part.rows.weights() / (1.0 if part.trials is None else part.trials)).sum())


def count_clusters(data: Dataset) -> int:
    clusters = len(set().union(*data.parts.map(_clusters_present)))
    if clusters < 2:
        raise ValueError("cluster must have at least two different values")
    if clusters < _FEW_CLUSTERS:
        warn(f"cluster has only {clusters} clusters; with so few, cluster-robust standard errors are often too small")
    return clusters


def _clusters_present(part: Part) -> list[Any]:
    assert part.cluster is not None
    return [part.cluster.levels[code] for code in np.flatnonzero(part.cluster.counts())]
