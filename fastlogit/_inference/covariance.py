"""The covariance of the estimates: classical, heteroscedasticity-consistent, cluster-robust or design-based.

The sandwiches are White's (1980) and MacKinnon and White's (1985), for clusters Liang and Zeger's (1986), for two
kinds of cluster Cameron, Gelbach and Miller's (2011), and for a survey Binder's (1983).
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._design.dataset import Dataset
from .._design.part import Part
from .._estimate.maximum import Estimate
from .._estimate.wide import narrowed, narrowed_indices
from .._families.binomial import BINOMIAL
from .._families.loss import Bread
from .._model.clustering import Clustering
from .._model.packing import PackedCovariance
from .._model.record import Record
from .._optimize.cholesky import Cholesky, pivoted_root
from .._optimize.objective import Point
from .._optimize.problem import Problem
from .._options import SANDWICHES, SECOND_CLUSTER, Options
from ..backends.arrays import Array
from ..backends.protocol import HESSIAN
from .cluster_scores import cluster_meat, crossed_meat, of_strata
from .cluster_shares import clustering
from .sampling_units import check_design, leaves_no_freedom

# A direction with a smaller share than this of its columns' curvature has so vast a variance that the rounding in
# its 14th digit would show in the errors of other terms.
_FLAT = 1e-20
_NO_VARIANCE = 1e-14  # of the meat's largest variance, which is what rounding leaves where clusters are too few
_LEVERAGE_POWER = {"design": 0, "HC0": 0, "HC1": 0, "HC2": 1, "HC3": 2}


def covariance_kind(options: Options, has_survey_weights: bool) -> str | None:
    """Survey weights get the errors of R's ``survey::svyglm``, unless the caller names a sandwich for single rows."""
    kind = options.covariance_kind
    is_default = options.clustered or options.covariance == "auto"
    return "design" if kind and has_survey_weights and is_default else kind


def covariance(
    estimate: Estimate, record: Record, columns: Array, has_no_estimate: Array, sizes: Mapping[Any, int] | None
) -> PackedCovariance:
    """Of the kind that the record names, for these entries of the uncentred ``theta``.

    ``has_no_estimate`` is a mask of the entries that get NaN. Any others that are held at zero get zeros.
    ``sizes`` are `Prepared.stratum_sizes`.
    """
    places = np.flatnonzero(~has_no_estimate[columns])
    root, clusterings = _root(columns[places], estimate, record, sizes)
    return PackedCovariance.of_root(columns.size, places, root)._replace(clusterings=clusterings)


def _root(
    columns: Array, estimate: Estimate, record: Record, sizes: Mapping[Any, int] | None
) -> tuple[Array, tuple[Clustering, ...]]:
    """It is computed even for no ``columns``, so as to refuse a kind of covariance that the rows cannot give."""
    if not estimate.problem.free.size:
        return np.zeros((columns.size, 0)), ()
    problem, solution, kind = narrowed(estimate.problem), estimate.solution, str(record.covariance)
    point = problem.evaluate(solution.x, HESSIAN) if solution.point.hessian is None else solution.point
    factor = _factorised(problem, point)
    raw_root = _rows_for(columns, problem.to_raw(factor.inverse_root), narrowed_indices(estimate.problem))
    if kind == "classical":
        return raw_root, ()
    is_ill_conditioned = factor.is_ill_conditioned(problem.data.family.least_pivot * np.square(factor.root).sum(0))
    peak = solution.x if estimate.peak is None else estimate.peak
    theta, anchor, root = map(problem.free.expand, (peak, point.x, factor.inverse_root))
    bread = Bread(theta, anchor, root, is_ill_conditioned)
    data = problem.data
    if record.second_clusters:
        return _two_way(data, bread, raw_root, record)
    meat = _stratified_meat(data, bread, record, sizes) if sizes and record.strata else _meat(data, bread, record)
    meat = _floored(meat, data, bread, record) * _small_sample_factor(estimate.whole, record, sizes)
    root = raw_root @ _meat_root(meat)
    if not record.clusters or (kind == "design" and leaves_no_freedom(record.clusters, record, problem.free.size)):
        return root, ()
    only = clustering(data, bread, "cluster", record.clusters, raw_root, meat)
    return root, () if only.leverage is None else (only,)


def _meat_root(meat: Array) -> Array:
    return pivoted_root(meat, _NO_VARIANCE * max(meat.diagonal().max(), 0.0))[0]


def _floored(meat: Array, data: Dataset, bread: Bread, record: Record) -> Array:
    return _at_least(meat, data.add_up(_firth_meat, bread)) if record.firth else meat


def _factorised(problem: Problem, point: Point) -> Cholesky:
    """With a flat direction, the factor is corrected by the Hessian along its own directions, summed from the rows."""
    factor = problem.factorise(point)
    if not factor.is_ill_conditioned():
        return factor
    if not _FLAT * (np.square(factor.root).sum(0) @ np.square(factor.inverse_root)).max() > 1:
        return factor
    almost_identity = problem.hessian_products(point.x).along(factor.inverse_root)
    return Cholesky.of_root(Cholesky(almost_identity).root @ factor.root)


def _meat(data: Dataset, bread: Bread, record: Record, factors: Mapping[Any, float] | None = None) -> Array:
    """``factors`` weight each stratum's share."""
    if record.clusters:
        return cluster_meat(data, bread, record.clusters, "cluster", factors)
    power = _LEVERAGE_POWER[str(record.covariance)]
    return np.asarray(data.add_up(_row_meat, bread, power, record.has_survey_weights, factors))


def _two_way(data: Dataset, bread: Bread, raw_root: Array, record: Record) -> tuple[Array, tuple[Clustering, ...]]:
    """The meat of both ways is that of each, less that of the pairs, which each has counted. All have a G / (G - 1).

    It may fall short of either way's own, and even of zero, so every estimate takes the largest of its three variances.
    No one matrix can do that. The root gives those variances, and the correlations of a matrix that covers all three.
    """
    counts = {"cluster": record.clusters or 0, SECOND_CLUSTER: record.second_clusters or 0}
    meats = [
        _floored(cluster_meat(data, bread, count, role), data, bread, record) * (count / (count - 1))
        for role, count in counts.items()
    ]
    crossed, n_pairs = crossed_meat(data, bread)
    both = Clustering(min(counts.values()), raw_root, meats[0] + meats[1] - crossed * (n_pairs / (n_pairs - 1)))
    ways = [clustering(data, bread, *way, raw_root, meat) for way, meat in zip(counts.items(), meats, strict=True)]
    variances = np.max([one.variances(one.root) for one in (*ways, both)], axis=0, initial=0.0)
    root = raw_root @ _meat_root(_at_least(both.meat, _at_least(*meats)))
    covered = np.square(root).sum(axis=1)
    return root * np.sqrt(np.divide(variances, covered, out=np.ones(len(root)), where=covered > 0))[:, None], (
        *ways,
        both,
    )


def _stratified_meat(data: Dataset, bread: Bread, record: Record, sizes: Mapping[Any, int]) -> Array:
    """The scatter of the units' scores about their stratum's mean, times n / (n - 1) for its n units."""
    spare = {stratum: size - 1 for stratum, size in sizes.items() if size > 1}
    units = _meat(data, bread, record, {stratum: 1 + 1 / count for stratum, count in spare.items()})
    means = cluster_meat(data, bread, len(sizes), "strata", {stratum: 1 / count for stratum, count in spare.items()})
    return np.asarray(units - means)


def _rows_for(wanted: Array, matrix: Array, columns: Array) -> Array:
    """``matrix`` has a row for each of these ascending ``columns`` of the design. Any other column's is zero."""
    places = np.minimum(columns.searchsorted(wanted), columns.size - 1)
    return np.asarray(matrix[places] * (columns[places] == wanted)[:, None])


def _row_meat(
    part: Part, bread: Bread, power: int, has_survey_weights: bool, factors: Mapping[Any, float] | None
) -> Array:
    """A frequency of 3 is three observations. A row of 3 trials, or with a survey weight of 3, is one heavy one."""
    size = part.rows.weights() if has_survey_weights else 1.0 if part.trials is None else part.trials
    return part.loss.meat(bread, size * of_strata(part, factors), power)


def _firth_meat(part: Part, bread: Bread) -> Array:
    """That of the observations which Firth's method adds to each row, as many as its leverage.

    Separated rows have next to no residual, so by their own meat their terms would seem to be known precisely.
    """
    eta, weight = part.linear_predictor(bread.theta), part.rows.weights()
    curvature = part.family.derivatives(eta, part.rows.outcome).curvature
    leverage = np.where(weight > 0, weight * curvature * part.variances(bread.root), 0.0)
    return part.whitened_gram(leverage * BINOMIAL.firth_residuals(eta)[1], bread.root, bread.is_ill_conditioned)


def _at_least(matrix: Array, floor: Array) -> Array:
    """A symmetric matrix, raised in just those directions where it falls short of another."""
    shortfalls, directions = np.linalg.eigh(floor - matrix)
    return np.asarray(matrix + directions * np.maximum(shortfalls, 0) @ directions.T)


def _small_sample_factor(problem: Problem, record: Record, sizes: Mapping[Any, int] | None) -> float:
    kind = record.covariance
    if kind == "HC1":
        n_rows: float = problem.data.add_up(frequency)
        if round(n_rows) <= (n_terms := problem.free.size + record.effects):
            raise ValueError("covariance='HC1' needs more rows than terms; use 'HC0'")
        return n_rows / (n_rows - n_terms)
    if kind in SANDWICHES:
        return 1.0
    units = record.clusters or problem.data.totals.n_rows
    if kind == "design":
        check_design(units, record, problem.free.size)
    if record.strata:  # each has a factor of its own
        return 1.0
    sampled = sizes[None] if sizes else units
    return sampled / (sampled - 1)


def frequency(part: Part) -> float:
    """The rows that a part stands for. Survey weights have a mean of 1, so over all parts they count each row once."""
    return float(part.frequencies().sum())
