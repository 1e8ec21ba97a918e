"""Each cluster's share of the Hessian, from which `Clustering` judges how far their variances can be trusted."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container
from typing import Any

import numpy as np

from .._design.dataset import Dataset
from .._design.part import Part
from .._families.loss import Bread
from .._model.clustering import Clustering
from .._optimize.cholesky import pivoted_root
from ..backends.arrays import Array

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
    return Clustering(
        count, root @ axes, np.diag(values), np.where(is_seen, 1 / count, 1.0), np.full(meat.shape, 1 / count)
    )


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
