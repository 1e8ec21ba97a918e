"""The multinomial Hessian, for the free coefficients alone, by the cheaper of two routes.

Between two classes it is minus a Gram matrix, weighted by the product of their probabilities. So few classes take one
Gram matrix for each pair, on the backend. Many classes, or few coefficients of each, take one product of wider rows.
Neither route subtracts one sum from another, so a class that is all but certain keeps its small curvature.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import combinations

import numpy as np

from ..backends.arrays import Array
from ..backends.block_matrix import BlockMatrix
from ..backends.softmax import Softmax
from .free import Free

# Costs, in reads of a dense cell. A pair of classes: Python's share, each row's weight, and each cell of its sums.
_PAIR_COST, _WEIGHT_COST, _PAIR_CELL_COST = 300_000, 8, 20
# The wider rows: each of their cells, a product of two dense cells, and of two sparse entries.
_CELL_COST, _DENSE_PRODUCT_COST, _SPARSE_PRODUCT_COST = 20, 1 / 20, 40
_MOST_PAIR_CELLS = 1 << 24  # in the Gram matrices of all the pairs, where they are held at once
_NARROWEST = 16  # columns; on a GPU a Gram matrix of fewer costs as much


def costs(free: Free, n_rows: int, stored: int, gram_cost: float) -> tuple[float, float]:
    """The costs of `by_pairs` and of `by_wide_rows`, in reads of a dense cell."""
    pair = _PAIR_COST + gram_cost + _WEIGHT_COST * n_rows + _PAIR_CELL_COST * free.width**2
    cells = free.size * min(1.0, (1 + stored / max(1, n_rows)) / free.width)
    products = min(_DENSE_PRODUCT_COST * free.size**2, _SPARSE_PRODUCT_COST * cells**2)
    return pair * free.depth * (free.depth - 1) / 2, n_rows * (_CELL_COST * (cells + free.depth) + products)


def cost_on_card(free: Free, dense: slice, gram_cost: float) -> float:
    """Of the Gram matrices for `of_pair_grams`. A GPU sums them in one launch, but only for dense columns."""
    columns, pairs = free.by_column.columns, math.comb(free.depth, 2)
    if columns.max(initial=0) >= dense.stop or pairs * (1 + columns.size) ** 2 > _MOST_PAIR_CELLS:
        return math.inf
    return pairs * gram_cost * max(columns.size, _NARROWEST) / max(free.width, _NARROWEST)


def by_pairs(gram: Callable[[Array], Array], weight: Array, probabilities: Array, free: Free) -> Array:
    hessian, by_class = np.zeros((free.size, free.size)), np.ascontiguousarray(probabilities.T)
    entries = [np.flatnonzero(free.classes == place) for place in range(free.depth)]
    own = [np.zeros((some.size, some.size)) for some in entries]
    for first, second in combinations(range(free.depth), 2):
        down, across = free.columns[entries[first]], free.columns[entries[second]]
        if down.size or across.size:
            sums = gram(weight * by_class[first] * by_class[second])
            rows = sums.take(down, 0)
            own[first] += rows.take(down, 1)
            own[second] += sums.take(across, 0).take(across, 1)
            hessian[np.ix_(entries[first], entries[second])] = -rows.take(across, 1)
    hessian += hessian.T
    for some, block in zip(entries, own, strict=True):
        hessian[np.ix_(some, some)] = block
    return hessian


def of_pair_grams(grams: Array, free: Free) -> Array:
    """What `by_pairs` gives, from all its Gram matrices at once, in the order of ``np.tril_indices``."""
    (later, earlier), each = np.tril_indices(free.depth, -1), np.arange(free.depth)
    blocks = np.zeros((free.depth, free.depth, *grams.shape[1:]))
    blocks[later, earlier] = blocks[earlier, later] = -grams
    blocks[each, each] = -blocks.sum(axis=1)
    return free.gather_square(blocks.transpose(2, 0, 3, 1).reshape(free.width * free.depth, -1))


def by_wide_rows(matrix: BlockMatrix, weight: Array, softmax: Softmax, free: Free) -> Array:
    """For a run of rows whose columns are those of ``free``."""
    wide = matrix.select(free.columns)
    hessian = wide.scaled(softmax.probabilities * np.sqrt(weight)[:, None], free.classes).gram()
    within = matrix.cross(wide.scaled(softmax.curvatures() * weight[:, None], free.classes))
    np.negative(hessian, out=hessian)
    down, across = free.same_class
    hessian[down, across] = (within[free.columns[down], across] + within[free.columns[across], down]) / 2
    return hessian
