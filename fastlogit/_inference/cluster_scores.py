"""The meat of the cluster-robust sandwich, in memory that grows with the data and not with clusters times terms.

The clusters' summed scores are kept in the design's own blocks, so a sparse block has an entry only where one of
the cluster's rows has one.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._design.dataset import Dataset
from .._design.part import Part
from .._families.loss import Bread
from .._input.columns import Factor
from .._options import SECOND_CLUSTER
from ..backends.arrays import Array
from ..backends.block_matrix import BlockMatrix, summed_by_group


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
