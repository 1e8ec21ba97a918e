"""The covariance of the estimates: classical, heteroscedasticity-consistent, cluster-robust or design-based.

The sandwiches are White's (1980) and MacKinnon and White's (1985), for clusters Liang and Zeger's (1986), for two
kinds of cluster Cameron, Gelbach and Miller's (2011), and for a survey Binder's (1983).
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from .._design.dataset import Dataset, Part
from .._errors import counted, flag, listing, option, warn
from .._estimate.maximum import Estimate
from .._estimate.rank import narrowed, narrowed_indices
from .._families.binomial import BINOMIAL
from .._families.loss import Bread
from .._input.columns import Factor
from .._model.covariance import Clustering, PackedCovariance
from .._model.record import Record
from .._optimize.cholesky import Cholesky, pivoted_root
from .._optimize.objective import Point
from .._optimize.problem import Problem
from .._options import SANDWICHES, SECOND_CLUSTER, Options
from ..backends.arrays import Array
from ..backends.block_matrix import BlockMatrix, summed_by_group
from ..backends.protocol import HESSIAN

_FEW_CLUSTERS = 10  # from here on, tests hold their level in the simulations of benchmarks/clusters.py


def count_clusters(data: Dataset, role: str) -> int:
    clusters = len(set().union(*data.map(_present, role)))
    if clusters < 2:
        raise ValueError(f"{role} must have at least two different values")
    return clusters


def warn_of_few_clusters(counts: Mapping[str, int]) -> tuple[str, ...]:
    """Returns the warnings, for the model to keep."""
    notes = tuple(
        f"Few clusters: {role} has only {count} clusters. With so few, errors and p-values are often too small."
        for role, count in counts.items()
        if count < _FEW_CLUSTERS
    )
    for note in notes:
        warn(note)
    return notes


def count_strata(data: Dataset, sizes: Mapping[Any, int], is_clustered: bool) -> int:
    strata = set().union(*data.map(_present, "strata"))
    if lonely := sorted((stratum for stratum in strata if sizes[stratum] < 2), key=str):
        named = f"stratum {lonely[0]!r} has" if len(lonely) == 1 else f"strata {listing(map(repr, lonely))} each have"
        raise ValueError(
            f"{named} only one {'cluster' if is_clustered else 'row'}, from which no variance can be estimated; "
            f"merge it with a similar stratum. To analyse part of a survey, keep all its rows and give the others a "
            f"{flag('survey_weight')} of 0"
        )
    return len(strata)


def _present(part: Part, grouping: str) -> list[Any]:
    groups = part.groupings[grouping]
    return [groups.levels[code] for code in np.flatnonzero(groups.counts())]


def leaves_no_freedom(units: int, record: Record, coefficients: int) -> bool:
    return units - (record.strata or 1) < coefficients


def check_design(units: int, record: Record, coefficients: int) -> None:
    may_be_counts = not (record.clusters or record.strata or "survey_weight" in dict(record.roles))
    remedy = f"if sample_weight holds frequencies, pass {option('covariance', 'classical')}"
    if units < 2:
        raise ValueError("design-based standard errors need at least two rows" + f"; {remedy}" * may_be_counts)
    if leaves_no_freedom(units, record, coefficients):
        unit, strata = "cluster" if record.clusters else "row", f" in {record.strata} strata" if record.strata else ""
        found = counted(units, unit) + strata
        warn(
            f"{found} leave no degrees of freedom for {counted(coefficients, 'coefficient')}, so the design-based "
            "errors are too small and give no p-values or limits; use fewer terms" + f", or {remedy}" * may_be_counts
        )


# The meat of the cluster-robust sandwich, in memory that grows with the data and not with clusters times terms.
#
# The clusters' summed scores are kept in the design's own blocks, so a sparse block has an entry only where one of
# the cluster's rows has one.


def cluster_meat(
    data: Dataset, bread: Bread, n_clusters: int, grouping: str, factors: Mapping[Any, float] | None = None
) -> Array:
    """The sum of each cluster's whitened score times itself. A cluster may have rows in several parts.

    ``grouping`` is the role that holds the clusters. ``factors`` weight each stratum's products.
    """
    places: dict[Any, int] = {}
    pieces = (
        (np.array([places.setdefault(cluster, len(places)) for cluster in clusters[run]]), 1.0, rows)
        for clusters, scores in data.map(_scores, bread.theta, grouping, factors)
        for run, rows in scores.runs()
    )
    return bread.products(rows for _, rows in summed_by_group(pieces, n_clusters).runs())


def crossed_meat(data: Dataset, bread: Bread) -> tuple[Array, int]:
    """`cluster_meat` for the pairs of a first and a second cluster, and how many of those there are."""
    places: tuple[dict[Any, int], ...] = ({}, {})
    pairs, sums = [], []
    for groupings, scores in data.map(_crossed_scores, bread.theta):
        first, second = (
            np.array([known.setdefault(label, len(known)) for label in groups.levels], np.int64)[groups.codes]
            for known, groups in zip(places, groupings, strict=True)
        )
        pairs.append(first << 32 | second)
        sums.append(scores)
    distinct, members = np.unique(np.concatenate(pairs), return_inverse=True)
    by_part = zip(np.split(members, np.cumsum([some.size for some in pairs[:-1]], dtype=int)), sums, strict=True)
    pieces = ((own[run], 1.0, rows) for own, scores in by_part for run, rows in scores.runs())
    return bread.products(rows for _, rows in summed_by_group(pieces, distinct.size).runs()), distinct.size


def of_strata(part: Part, factors: Mapping[Any, float] | None) -> Array | float:
    """The factor of each row's stratum."""
    if factors is None or (strata := part.groupings.get("strata")) is None:
        return 1.0
    return np.asarray(np.array([factors.get(stratum, 0.0) for stratum in strata.levels])[strata.codes])


def _residuals(part: Part, theta: Array, factors: Mapping[Any, float] | None = None) -> Array:
    weight = part.rows.weights() * np.sqrt(of_strata(part, factors))
    return np.asarray((weight * part.loss.derivatives(theta).residual.T).T)


def _crossed_scores(part: Part, theta: Array) -> tuple[tuple[Factor, Factor], BlockMatrix]:
    """The two clusters of each of the part's pairs, and a row for each."""
    first, second = part.groupings["cluster"], part.groupings[SECOND_CLUSTER]
    pairs = first.codes.astype(np.int64) << 32 | second.codes
    _, leaders, members = np.unique(pairs, return_index=True, return_inverse=True)
    return (first[leaders], second[leaders]), part.group_scores(_residuals(part, theta), members, leaders.size)


def _scores(
    part: Part, theta: Array, grouping: str, factors: Mapping[Any, float] | None
) -> tuple[list[Any], BlockMatrix]:
    """The part's clusters, and a row for each."""
    groups = part.groupings[grouping]
    residual, is_present = _residuals(part, theta, factors), groups.counts() > 0
    clusters = [groups.levels[code] for code in np.flatnonzero(is_present).tolist()]
    members = (np.cumsum(is_present) - 1)[groups.codes]
    return clusters, part.group_scores(residual, members, len(clusters))


# A cluster's leverage bounds its share of what is known of any estimate. Where none reaches the first figure, every
# estimate rests on twenty clusters or more, and Student's t is enough. Those under the second count as equal.
_HIGH_LEVERAGE, _LOW_LEVERAGE = 0.05, 0.02
_EACH_WITH_A_SHARE = 100  # so many get a share each without their leverages being sought, and more need not
_MOST_SHARE_CELLS = 1 << 32  # in all the shares, which are formed one at a time, in about ten seconds
_MOST_ROOT_CELLS = 1 << 24  # in their roots, which are held together: 128 MiB
_TIE_BREAK = 1e-3  # of the meat. Equal clusters tie the leverages, and the choice of axes must not fall to the coding
_UNSEEN_VARIANCE = 1e-10  # of the classical variance, or of the meat's largest if that is more


def clustering(data: Dataset, bread: Bread, grouping: str, count: int, root: Array, meat: Array) -> Clustering:
    """``root`` is the bread's for the reported coefficients. The axes are turned to where the leverages are apart."""
    chosen = None if count <= _EACH_WITH_A_SHARE else _influential(data, bread, grouping)
    if not (n_chosen := count if chosen is None else len(chosen)):
        return Clustering(count, root, meat)
    if n_chosen * meat.size > _MOST_SHARE_CELLS or (roots := _share_roots(data, bread, grouping, chosen)) is None:
        return _from_the_meat(count, root, meat)
    if others := count - len(roots):  # each has an equal part of the rest, and all that follows is a sum of squares
        stacked = np.vstack(roots)
        roots.append(_root_of(np.eye(len(meat)) - stacked.T @ stacked) / others**0.25)
    squared = np.vstack(roots).T @ np.vstack([one @ one.T @ one for one in roots])
    axes = np.linalg.eigh(squared + _TIE_BREAK * meat / (meat.trace() or 1.0))[1]
    diagonals, squares = np.empty((len(roots), len(meat))), np.zeros(meat.shape)
    for diagonal, turned in zip(diagonals, (one @ axes for one in roots), strict=True):
        share = turned.T @ turned
        diagonal[:] = share.diagonal()
        squares += np.square(share, out=share)
    overlap = diagonals.T @ diagonals + 2 * (squares - np.diag(squares.diagonal()))
    return Clustering(count, root @ axes, axes.T @ meat @ axes, squares.sum(axis=1), overlap)


def _from_the_meat(count: int, root: Array, meat: Array) -> Clustering:
    """The clusters count as equal. But if their scores span less than they could, one alone informs each other axis."""
    values, axes = np.linalg.eigh(meat)
    is_seen = values > _UNSEEN_VARIANCE * max(values[-1], 1.0)
    if np.count_nonzero(is_seen) >= min(count - 1, values.size):
        return Clustering(count, root, meat)
    leverage, overlap = np.where(is_seen, 1 / count, 1.0), np.full(meat.shape, 1 / count)
    return Clustering(count, root @ axes, np.diag(values), leverage, overlap)


def _influential(data: Dataset, bread: Bread, grouping: str) -> set[Any]:
    """The clusters of most leverage, unless none has much. There may be as many as the coefficients, and a few more."""
    leverages: Counter[Any] = Counter()
    for of_part in data.map(_leverages, bread, grouping):
        leverages.update(of_part)
    if max(leverages.values()) < _HIGH_LEVERAGE:
        return set()
    ranked = sorted((one for one in leverages if leverages[one] > _LOW_LEVERAGE), key=leverages.__getitem__)
    return set(ranked[-_EACH_WITH_A_SHARE - bread.root.shape[1] :])


def _leverages(part: Part, bread: Bread, grouping: str) -> dict[Any, float]:
    """The trace of each cluster's share."""
    groups = part.groupings[grouping]
    return dict(zip(groups.levels, np.bincount(groups.codes, part.loss.leverages(bread)).tolist(), strict=False))


def _share_roots(data: Dataset, bread: Bread, grouping: str, chosen: Container[Any] | None) -> list[Array] | None:
    """For each cluster an R whose ``R.T @ R`` is its share, or None if they are too large.

    The shares are whitened, so that all add up to the identity. A cluster with few rows or few levels has a short R.
    """
    roots: dict[Any, Array] = {}
    for of_part in data.map(_roots_in_part, bread, grouping, chosen):
        if of_part is None:
            return None
        roots |= {one: _joined(roots[one], root) if one in roots else root for one, root in of_part.items()}
        if sum(root.size for root in roots.values()) > _MOST_ROOT_CELLS:
            return None
    return list(roots.values())


def _joined(first: Array, second: Array) -> Array:
    both = np.vstack([first, second])
    return both if len(both) <= both.shape[1] else np.asarray(np.linalg.qr(both, mode="r"))


def _roots_in_part(part: Part, bread: Bread, grouping: str, chosen: Container[Any] | None) -> dict[Any, Array] | None:
    groups, roots, cells = part.groupings[grouping], {}, 0
    order, ends = np.argsort(groups.codes, kind="stable"), np.r_[0, np.cumsum(groups.counts())]
    for cluster, start, stop in zip(groups.levels, ends, ends[1:], strict=False):
        if start < stop and (chosen is None or cluster in chosen):
            roots[cluster] = _whitened_root(part.take(order[start:stop]).centred(part.centre), bread)
            if (cells := cells + roots[cluster].size) > _MOST_ROOT_CELLS:
                return None
    return roots


def _whitened_root(part: Part, bread: Bread) -> Array:
    if bread.is_ill_conditioned:
        return _root_of(sum(moves.T @ weighted for _, moves, weighted in part.loss.curved(bread.anchor, bread.root)))
    hessian = part.loss.hessian(bread.anchor, None)
    used = np.flatnonzero(hessian.diagonal() > 0)
    lengths = np.sqrt(hessian.diagonal()[used])
    return np.asarray(_root_of(hessian[np.ix_(used, used)] / np.outer(lengths, lengths)) * lengths @ bread.root[used])


def _root_of(share: Any) -> Array:
    return pivoted_root(share)[0].T if share.size else share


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
    scale = np.sqrt(np.divide(variances, covered, out=np.ones(len(root)), where=covered > 0))
    return root * scale[:, None], (*ways, both)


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
