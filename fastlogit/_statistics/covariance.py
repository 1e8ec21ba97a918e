"""The covariance of the estimates: classical, heteroscedasticity-consistent or cluster-robust."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from .._data.dataset import Dataset, Part, products
from .._errors import warn
from .._solvers import Problem
from .._solvers.factor import Cholesky
from ..backends.numpy_cpu import link
from ..backends.rows import Array
from .maximum import Estimate

_FEW_CLUSTERS = 20
_LEVERAGE_POWER = {"HC0": 0, "HC1": 0, "HC2": 1, "HC3": 2}


def covariance(estimate: Estimate, kind: str, clusters: int | None) -> Array:
    """For every column of the uncentred design. Those held at zero have zeros."""
    problem, solution = replace(estimate.problem, meter=None), estimate.solution
    root = np.zeros((problem.data.width, problem.free.size))
    if not problem.free.size:
        return root @ root.T
    hessian = solution.point.hessian
    if hessian is None:
        hessian = problem.evaluate(solution.x, "hessian").hessian
    assert hessian is not None
    root[problem.free] = Cholesky(hessian).inverse_root
    raw_root = root.copy()
    raw_root[0] -= problem.centre @ root[1 : 1 + problem.centre.size]
    if kind == "classical":
        return np.asarray(raw_root @ raw_root.T)
    theta = problem.theta(solution.x)
    if clusters is not None:
        whitened = _cluster_scores(problem, theta) @ root
        meat = whitened.T @ whitened * clusters / (clusters - 1)
    else:
        meat = root.T @ problem.data.add_up(_row_meat, theta, problem.centre, root, _LEVERAGE_POWER[kind]) @ root
        meat *= _degrees_of_freedom_factor(estimate.whole) if kind == "HC1" else 1.0
    sandwich = raw_root @ meat @ raw_root.T
    return np.asarray((sandwich + sandwich.T) / 2)


def _row_meat(part: Part, theta: Array, centre: Array, root: Array, power: int) -> Array:
    """The sum of each row's score times itself. A row of weight 3 is three rows; a row of 3 trials is one."""
    _, residual, curvature = link(part.margins(theta, centre), part.rows.outcome)
    trials = 1.0 if part.trials is None else part.trials
    weight = part.rows.weights() * trials * residual**2
    if power:
        leverage = np.where(part.rows.weights() > 0, trials * curvature, 0.0)
        for run, matrix in part.explicit_runs(centre):
            leverage[run] *= np.square(matrix @ root).sum(1)
        if (leverage > 1 - 1e-8).any():
            raise ValueError("covariance 'HC2' and 'HC3' are undefined here, as a row has a leverage of 1; use 'HC0'")
        weight /= (1 - leverage) ** power
    return products(part.reweighted(weight, None), centre)


def _degrees_of_freedom_factor(problem: Problem) -> float:
    n_rows: float = problem.data.add_up(frequency)
    if n_rows <= problem.free.size:
        raise ValueError("covariance='HC1' needs more rows than terms; use 'HC0'")
    return n_rows / (n_rows - problem.free.size)


def frequency(part: Part) -> float:
    """The rows that a part stands for."""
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


def _cluster_scores(problem: Problem, theta: Array) -> Array:
    """A row for each cluster, which may be spread over parts."""
    places: dict[Any, int] = {}
    scores = np.zeros((0, theta.size))
    for levels, sums in problem.data.parts.map(_scores_by_cluster, theta, problem.centre):
        rows = [places.setdefault(level, len(places)) for level in levels]
        if len(places) > len(scores):
            scores = np.vstack([scores, np.zeros((max(len(places) - len(scores), len(scores)), theta.size))])
        scores[rows] += sums
    return scores


def _scores_by_cluster(part: Part, theta: Array, centre: Array) -> tuple[list[Any], Array]:
    from scipy.sparse import csc_array

    assert part.cluster is not None
    residual = part.rows.weights() * link(part.margins(theta, centre), part.rows.outcome)[1]
    sums = np.zeros((len(part.cluster.levels), theta.size))
    for run, matrix in part.explicit_runs(centre):
        present, members = np.unique(part.cluster.codes[run], return_inverse=True)
        sums[present] += csc_array((residual[run], members, np.arange(members.size + 1))) @ matrix
    return part.cluster.levels, sums
