"""The meat of the cluster-robust sandwich, in memory that grows with the data and not with clusters times terms.

The clusters' summed scores are kept in the design's own blocks, so a sparse block has an entry only where one of
the cluster's rows has one.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._design.dataset import Dataset
from .._design.part import Part
from ..backends.arrays import CELLS_IN_CACHE, Array
from ..backends.block_matrix import BlockMatrix


class Bread(NamedTuple):
    """The fit that a sandwich is made for. Scores times ``root`` are whitened: their classical covariance is 1."""

    theta: Array
    root: Array  # ``root @ root.T`` is the inverse Hessian
    is_ill_conditioned: bool  # scores must then be whitened before they are multiplied, or rounding swamps them


def cluster_meat(data: Dataset, bread: Bread) -> Array:
    """The sum of each cluster's whitened score times itself."""
    places: dict[Any, int] = {}
    numbered = (
        (np.array([places.setdefault(cluster, len(places)) for cluster in clusters]), scores)
        for clusters, scores in data.map(_scores, bread.theta)
    )
    scores, step = _merged(numbered)[1], max(data.width, CELLS_IN_CACHE // data.width)
    if not bread.is_ill_conditioned:
        return np.asarray(bread.root.T @ scores.gram(np.ones(len(places))) @ bread.root)
    runs = (scores.take(slice(at, at + step)) @ bread.root for at in range(0, len(places), step))
    return np.asarray(sum(run.T @ run for run in runs))


def _scores(part: Part, theta: Array) -> tuple[list[Any], BlockMatrix]:
    assert part.cluster is not None
    residual, codes = part.rows.weights() * part.derivatives(theta).residual, part.cluster.codes
    present, scores = _merged(_summed(codes[run], matrix, residual[run]) for run, matrix in part.runs())
    return [part.cluster.levels[code] for code in present.tolist()], scores


def _summed(clusters: Array, rows: BlockMatrix, weights: Array) -> tuple[Array, BlockMatrix]:
    """The distinct clusters, and the weighted sum of the rows of each."""
    from scipy.sparse import csc_array

    distinct, places = np.unique(clusters, return_inverse=True)
    summing = csc_array((weights, places, np.arange(places.size + 1))).tocsr()
    return distinct, BlockMatrix([summing @ matrix for matrix in rows.matrices])


def _merged(pieces: Iterable[tuple[Array, BlockMatrix]]) -> tuple[Array, BlockMatrix]:
    """A cluster may have rows in several pieces. Those that wait are added in once they outgrow the sums so far."""
    held: list[tuple[Array, BlockMatrix]] = []
    for piece in pieces:
        held.append(piece)
        if sum(clusters.size for clusters, _ in held[1:]) > held[0][0].size:
            held = [_added(held)]
    return _added(held) if held[1:] else held[0]


def _added(pieces: Sequence[tuple[Array, BlockMatrix]]) -> tuple[Array, BlockMatrix]:
    clusters = np.concatenate([clusters for clusters, _ in pieces])
    return _summed(clusters, BlockMatrix.stacked([rows for _, rows in pieces]), np.ones(clusters.size))
