"""The meat of the cluster-robust sandwich, in memory that grows with the data and not with clusters times terms.

Each cluster's summed score is kept as the design is: a dense block, and a sparse one with an entry only
where one of the cluster's rows has one.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from .._design.dataset import Dataset, Part
from ..backends.numpy_cpu import link
from ..backends.rows import Array, Design

_RUN = 1 << 20  # cells made dense at once
# A sparse product costs the square of the entries in a row. From this share of them on, BLAS is faster.
_DENSE_SHARE = 0.05


class Bread(NamedTuple):
    """The fit that a sandwich is made for. Scores times ``root`` are whitened: their classical covariance is 1."""

    theta: Array
    centre: Array
    root: Array  # ``root @ root.T`` is the inverse Hessian
    is_frail: bool  # scores must then be whitened before they are multiplied, or rounding swamps their differences


class _Scores(NamedTuple):
    """A row for each cluster."""

    clusters: list[Any]
    dense: Array  # the intercept's column first
    sparse: Any  # a SciPy array, or None if the design has no sparse block


def cluster_meat(data: Dataset, bread: Bread, n_clusters: int) -> Array:
    """The sum of each cluster's whitened score times itself."""
    _, dense, sparse = _merged(data.parts.map(_scores, bread.theta, bread.centre), (n_clusters, 1 + data.n_dense))
    root, dense_width = bread.root, dense.shape[1]
    if sparse is None or bread.is_frail:
        step = max(data.width, _RUN // data.width)
        runs = (
            dense[at : at + step] @ root[:dense_width]
            + (0.0 if sparse is None else sparse[at : at + step] @ root[dense_width:])
            for at in range(0, n_clusters, step)
        )
        return np.asarray(sum(run.T @ run for run in runs))
    mixed = sparse.T @ dense
    return np.asarray(root.T @ np.block([[dense.T @ dense, mixed.T], [mixed, _products(sparse)]]) @ root)


def _scores(part: Part, theta: Array, centre: Array) -> _Scores:
    assert part.cluster is not None
    design, is_present = part.rows.design, part.cluster.counts() > 0
    clusters = [part.cluster.levels[code] for code in np.flatnonzero(is_present).tolist()]
    members = (np.cumsum(is_present) - 1)[part.cluster.codes]
    residual = part.rows.weights() * link(part.margins(theta, centre), part.rows.outcome)[1]
    dense, numeric = np.zeros((len(clusters), 1 + design.n_dense)), Design(design.dense)
    for run in numeric.slices(_RUN):
        met, places = np.unique(members[run], return_inverse=True)
        dense[met] += _summing(residual[run], places) @ numeric.take(run).centred(centre)
    sparse = None if design.sparse is None else _summing(residual, members).tocsr() @ design.sparse
    return _Scores(clusters, dense, sparse)


def _summing(weights: Array, groups: Array) -> Any:
    """The matrix that adds up weighted rows by their group."""
    from scipy.sparse import csc_array

    return csc_array((weights, groups, np.arange(groups.size + 1)))


def _merged(parts: Iterable[_Scores], dense_shape: tuple[int, int]) -> _Scores:
    """A cluster may have rows in several parts."""
    from scipy.sparse import vstack

    places: dict[Any, int] = {}
    dense, blocks, block_rows = np.zeros(dense_shape), [], []
    for scores in parts:
        rows = np.array([places.setdefault(cluster, len(places)) for cluster in scores.clusters])
        dense[rows] += scores.dense
        if scores.sparse is not None:
            blocks.append(scores.sparse)
            block_rows.append(rows)
    if not blocks:
        return _Scores(list(places), dense, None)
    rows = np.concatenate(block_rows)
    sparse = _summing(np.ones(rows.size), rows).tocsr() @ vstack(blocks, format="csr")
    return _Scores(list(places), dense, sparse)


def _products(sparse: Any) -> Array:
    """``sparse.T @ sparse``, as an array."""
    n_rows, width = sparse.shape
    if sparse.nnz < _DENSE_SHARE * n_rows * width:
        return np.asarray((sparse.T @ sparse).toarray())
    step = max(width, _RUN // width)  # a run should outweigh the square that is added up after it
    runs = (sparse[start : start + step].toarray() for start in range(0, n_rows, step))
    return np.asarray(sum(run.T @ run for run in runs))
