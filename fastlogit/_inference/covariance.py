"""The covariance of the estimates: classical, heteroscedasticity-consistent, cluster-robust or design-based.

The sandwiches are White's (1980) and MacKinnon and White's (1985), and for clusters Liang and Zeger's (1986).
"""

from __future__ import annotations

from typing import Any

import numpy as np

from .._design.dataset import Dataset
from .._design.part import Part
from .._design.softmax_part import SoftmaxPart
from .._errors import counted, option, warn
from .._estimate.maximum import Estimate
from .._estimate.wide import narrowed, narrowed_indices
from .._model.fitted import Record
from .._model.packing import PackedCovariance
from .._optimize.hessian_products import whitened_gram
from .._optimize.problem import Problem
from .._options import SANDWICHES, Options
from ..backends.arrays import Array
from ..backends.protocol import HESSIAN
from .cluster_scores import Bread, cluster_meat, whitened_products

_FEW_CLUSTERS = 20  # the low end of the usual advice, which is 20 to 50
_SANDWICH_PIVOT = 1e-8  # of the Hessian's diagonal; a smaller pivot leaves a near-zero variance under half its digits
_CLASS_SANDWICH_PIVOT = 1e-5  # many classes' scores are formed row by row anyway, so whitening them costs little
_FULL_LEVERAGE = 1 - 1e-8  # 1, but for rounding
_LEVERAGE_POWER = {"design": 0, "HC0": 0, "HC1": 0, "HC2": 1, "HC3": 2}


def covariance_kind(options: Options, has_survey_weights: bool) -> str | None:
    """Survey weights get the errors of R's ``survey::svyglm``, unless the caller names a sandwich for single rows."""
    kind = options.covariance_kind
    is_default = options.clustered or options.covariance == "auto"
    return "design" if kind and has_survey_weights and is_default else kind


def covariance(estimate: Estimate, record: Record, columns: Array, has_no_estimate: Array) -> PackedCovariance:
    """Of the kind that the record names, for these entries of the uncentred ``theta``.

    ``has_no_estimate`` is a mask of the entries that get NaN. Any others that are held at zero get zeros.
    """
    places = np.flatnonzero(~has_no_estimate[columns])
    return PackedCovariance(columns.size, places, _covariance_of(columns[places], estimate, record))


def _covariance_of(columns: Array, estimate: Estimate, record: Record) -> Array:
    """Even for no columns, this objects to a kind of error that the rows cannot give."""
    if not estimate.problem.free.size:
        return np.zeros((columns.size, columns.size))
    problem, solution, kind = narrowed(estimate.problem), estimate.solution, str(record.covariance)
    point = problem.evaluate(solution.x, HESSIAN) if solution.point.hessian is None else solution.point
    factor = problem.factorise(point)
    raw_root = _rows_for(columns, problem.to_raw(factor.inverse_root), narrowed_indices(estimate.problem))
    if kind == "classical":
        return np.asarray(raw_root @ raw_root.T)
    least_pivot = _SANDWICH_PIVOT if problem.free.depth == 1 else _CLASS_SANDWICH_PIVOT
    is_ill_conditioned = factor.is_ill_conditioned(least_pivot * np.square(factor.root).sum(0))
    theta, anchor, root = map(problem.free.expand, (solution.x, point.x, factor.inverse_root))
    bread = Bread(theta, anchor, root, is_ill_conditioned)
    if record.clusters:
        meat = cluster_meat(problem.data, bread, record.clusters)
    else:
        meat = problem.data.add_up(_row_meat, bread, _LEVERAGE_POWER[kind], record.has_survey_weights)
    if record.firth:
        meat = _at_least(meat, problem.data.add_up(_firth_meat, bread))
    sandwich = raw_root @ meat @ raw_root.T * _small_sample_factor(estimate.whole, kind, record.clusters)
    np.fill_diagonal(sandwich, np.maximum(sandwich.diagonal(), 0))  # rounding can take a variance of zero below it
    return np.asarray((sandwich + sandwich.T) / 2)


def _rows_for(wanted: Array, matrix: Array, columns: Array) -> Array:
    """``matrix`` has a row for each of these ascending ``columns`` of the design. Any other column's is zero."""
    places = np.minimum(columns.searchsorted(wanted), columns.size - 1)
    return np.asarray(matrix[places] * (columns[places] == wanted)[:, None])


def _row_meat(part: Part, bread: Bread, power: int, has_survey_weights: bool) -> Array:
    """The sum of each observation's score times itself.

    A frequency of 3 is three observations. A row of 3 trials, or with a survey weight of 3, is one heavy one.
    """
    residual = part.derivatives(bread.theta).residual
    size = part.rows.weights() if has_survey_weights else 1.0 if part.trials is None else part.trials
    if isinstance(part, SoftmaxPart):
        residual = _inflated(part, residual, bread, size * (part.rows.weights() > 0), power) if power else residual
        scores = part.scores(residual * np.sqrt(part.rows.weights() * size)[:, None])
        return whitened_products((rows for _, _, rows in scores), bread)
    weight = part.rows.weights() * size * residual**2
    if power:
        curvature = part.derivatives(bread.anchor).curvature
        leverage = np.where(part.rows.weights() > 0, size * curvature * part.variances(bread.root), 0.0)
        weight /= _unexplained(leverage) ** power
    return whitened_gram(part, weight, bread.root, bread.is_ill_conditioned)


def _unexplained(leverage: Array) -> Array:
    if (leverage > _FULL_LEVERAGE).any():
        raise ValueError("covariance 'HC2' and 'HC3' are undefined here, as a row has a leverage of 1; use 'HC0'")
    return 1 - leverage


def _inflated(part: SoftmaxPart, residuals: Array, bread: Bread, size: Array, power: int) -> Array:
    """The residuals of many classes. A row's leverage is then a matrix, and each of its directions counts alone."""
    depth, count, inflated = part.family.depth, bread.root.shape[1], []
    for run, matrix in part.runs(depth * count):
        softmax = part.softmax(bread.anchor, run)
        roots, residual = np.sqrt(softmax.probabilities), residuals[run]
        moves = (matrix @ bread.root.reshape(-1, depth * count)).reshape(-1, depth, count)
        whitened = softmax.relative(moves) * roots[:, :, None]
        leverage, turn = np.linalg.eigh(whitened @ whitened.swapaxes(1, 2) * size[run, None, None])
        pearson = np.divide(residual, roots, out=np.zeros(roots.shape), where=roots > 0)
        excess = np.einsum("ik,ikj->ij", pearson, turn) * (_unexplained(leverage) ** (-power / 2) - 1)
        inflated.append(residual + roots * np.einsum("ikj,ij->ik", turn, excess))
    return np.concatenate(inflated)


def _firth_meat(part: Part, bread: Bread) -> Array:
    """That of the observations which Firth's method adds to each row, as many as its leverage.

    Separated rows have next to no residual, so by their own meat their terms would seem to be known precisely.
    """
    eta, weight = part.linear_predictor(bread.theta), part.rows.weights()
    curvature = part.family.derivatives(eta, part.rows.outcome).curvature
    leverage = np.where(weight > 0, weight * curvature * part.variances(bread.root), 0.0)
    return whitened_gram(
        part, leverage * part.scalar_family.firth_residuals(eta)[1], bread.root, bread.is_ill_conditioned
    )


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
    remedy = f"if sample_weight holds frequencies, pass {option('covariance', 'classical')}"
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
    return float(part.frequencies().sum())


def count_clusters(data: Dataset) -> int:
    clusters = len(set().union(*data.map(_clusters_present)))
    if clusters < 2:
        raise ValueError("cluster must have at least two different values")
    if clusters < _FEW_CLUSTERS:
        warn(f"cluster has only {clusters} clusters; with so few, cluster-robust standard errors are often too small")
    return clusters


def _clusters_present(part: Part) -> list[Any]:
    assert part.cluster is not None
    return [part.cluster.levels[code] for code in np.flatnonzero(part.cluster.counts())]
