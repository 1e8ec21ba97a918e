"""The meat of the cluster-robust sandwich, in memory that grows with the data and not with clusters times terms.

The clusters' summed scores are kept in the design's own blocks, so a sparse block has an entry only where one of
the cluster's rows has one.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from .._design.dataset import Dataset
from .._design.part import Part
from ..backends.arrays import Array
from ..backends.block_matrix import BlockMatrix, summed_by_group


class Bread(NamedTuple):
    """The fit that a sandwich is made for. Scores times ``root`` are whitened: their classical covariance is 1."""

    theta: Array
    anchor: Array  # where the Hessian was taken, a step before. A leverage near 1 needs its curvature from there too
    root: Array  # ``root @ root.T`` is the inverse Hessian
    is_ill_conditioned: bool  # scores must then be whitened before they are multiplied, or rounding swamps them


def cluster_meat(data: Dataset, bread: Bread, n_clusters: int) -> Array:
    """The sum of each cluster's whitened score times itself. A cluster may have rows in several parts."""
    places: dict[Any, int] = {}
    pieces = (
        (np.array([places.setdefault(cluster, len(places)) for cluster in clusters[run]]), 1.0, rows)
        for clusters, scores in data.map(_scores, bread.theta)
        for run, rows in scores.runs()
    )
    return whitened_products((rows for _, rows in summed_by_group(pieces, n_clusters).runs()), bread)


def whitened_products(runs: Iterable[BlockMatrix], bread: Bread) -> Array:
    """From runs of scores."""
    if bread.is_ill_conditioned:
        return np.asarray(sum(whitened.T @ whitened for whitened in (rows @ bread.root for rows in runs)))
    return np.asarray(bread.root.T @ sum(rows.gram() for rows in runs) @ bread.root)


def _scores(part: Part, theta: Array) -> tuple[list[Any], BlockMatrix]:
    """The part's clusters, and a row for each."""
    assert part.cluster is not None
    residual, is_present = (part.rows.weights() * part.derivatives(theta).residual.T).T, part.cluster.counts() > 0
    clusters = [part.cluster.levels[code] for code in np.flatnonzero(is_present).tolist()]
    members = (np.cumsum(is_present) - 1)[part.cluster.codes]
    pieces = ((members[run], factors, rows) for run, factors, rows in part.scores(residual))
    return clusters, summed_by_group(pieces, len(clusters))
