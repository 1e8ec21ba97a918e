"""`Problem`: a family's loss over some rows, plus a penalty."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.linalg.blas import dasum

from .._design.dataset import Dataset, spread_rows
from .._design.free import Free
from .._design.part import Part
from ..backends.arrays import Array, Index
from ..backends.caching import cached_property
from ..backends.protocol import DIAGONAL, GRADIENT, Order
from .cholesky import square_root
from .hessian_products import HessianProducts
from .objective import HessianDiagonal, Objective, Point
from .penalty import NO_PENALTY, Penalty

#: The most coefficients for which a Hessian is ever formed. One then takes 0.5 GB, and a fit several.
WIDEST_HESSIAN = 8192
_SMALL_HESSIAN = 1024**2  # cells, or 8 MB
# Rough costs, in reads of a dense cell: Python's share of a pass, the handling of each cell of a Hessian,
# and Cholesky's method for each cube of its size.
_PASS_OVERHEAD, _HESSIAN_CELL_COST, _CHOLESKY_COST = 200_000, 20, 1 / 20
_PENALISED_PASS_OVERHEAD = 600_000  # its steps, with their preconditioners or active sets, take Python longer
_COEFFICIENT_COST = 40  # the solver's own work at each step, which with many classes can outweigh a sparse pass


@dataclass(frozen=True)
class Problem(Objective):
    """``x`` holds the free coefficients of the centred design."""

    data: Dataset
    free: Free
    penalty: Penalty = NO_PENALTY
    null_intercept: float | None = None  # the best with no predictors, if it is known; offsets make it hard to guess

    def evaluate(self, x: Array, order: Order = GRADIENT) -> Point:
        free, penalty = self.free, self.penalty
        loss, gradient, second = self.data.evaluate(free.expand(x), order, free)
        value = loss + penalty.value(x) if math.isfinite(loss + dasum(gradient)) else math.inf
        gradient = penalty.add_gradient(free.gather(gradient), x)
        if second is None:
            return Point(x, loss, value, gradient)
        if value < math.inf and not math.isfinite(dasum(second[1] if order == DIAGONAL else second.diagonal())):
            raise self.data.explain()  # no shorter step would help
        if order == DIAGONAL:
            outline = second.reshape(2, -1, *self.data.family.shape)
            sums, squares = free.gather(second[0]), free.gather(second[1]) + penalty.curvature
            return Point(x, loss, value, gradient, diagonal=HessianDiagonal(outline[0, 0], sums, squares, outline))
        return Point(x, loss, value, gradient, penalty.add_hessian(second))

    def curvature_change(self, x: Array, change: Array, skips_saturated: bool = False) -> float:
        rate, free = self.data.family.curvature_rate, self.free
        if rate < math.inf and not skips_saturated and not np.count_nonzero(change[free.slopes]):
            return rate * float(change.max(initial=0.0) - change.min(initial=0.0))  # it moves every row alike
        return float(max(self.data.of_loss("curvature_change", free.expand(x), free.expand(change), skips_saturated)))

    @cached_property
    def hessian_cost(self) -> float:
        totals, size = self.data.totals, self.hessian_size
        if size > WIDEST_HESSIAN:
            return math.inf
        sums = self.data.family.hessian_cost(totals.costs, self.free) + totals.costs.round_trip
        return 1 + (sums + _HESSIAN_CELL_COST * size**2 + _CHOLESKY_COST * self.free.size**3) / self.pass_cost

    @property
    def hessian_size(self) -> int:
        """The side of the largest square matrix that forming one takes."""
        return max(self.data.width, self.free.size)

    @property
    def pass_cost(self) -> float:
        """In reads of a dense cell."""
        overhead = _PENALISED_PASS_OVERHEAD if self.penalty.ensures_optimum else _PASS_OVERHEAD
        totals, extra = self.data.totals, self.data.size - self.data.width
        return overhead + totals.costs.round_trip + self.data.family.pass_cost(totals.costs) + _COEFFICIENT_COST * extra

    @property
    def is_sparse(self) -> bool:
        """Whether most of the columns are."""
        return 2 * self.data.centrable.stop < self.data.width

    @property
    def has_bulky_hessian(self) -> bool:
        return self.penalty.ensures_optimum and self.hessian_size**2 > max(_SMALL_HESSIAN, self.data.totals.stored)

    @cached_property
    def unpenalised(self) -> Array:
        """The entries of ``x`` that a penalty spares. With no penalty at all, just the intercepts."""
        if not self.penalty.ensures_optimum:
            return np.arange(self.free.n_intercepts)
        return np.flatnonzero(self.penalty.curvature + self.penalty.l1 == 0)

    @property
    def penalised(self) -> Index:
        """All the other entries."""
        if self.unpenalised.size == self.free.n_intercepts:
            return self.free.slopes
        return np.delete(np.arange(self.free.size), self.unpenalised)

    def hessian_products(self, x: Array) -> HessianProducts:
        return HessianProducts(self.data, self.free, self.penalty, x)

    def hessian_root(self, point: Point) -> Array:
        assert point.hessian is not None
        products = HessianProducts(self.data, self.free, self.penalty, point.x, for_steps=True)
        return square_root(point.hessian, products.along) if point.root is None else point.root

    def null_point(self) -> Array:
        """The best fit with no predictors."""
        x, totals, count = np.zeros(self.free.size), self.data.totals, self.free.n_intercepts
        if count and totals.has_every_class:
            known = self.null_intercept
            best: Any = self.data.family.null_intercept(totals.class_weights) if known is None else known
            x[:count] = np.ravel(best)[self.free.indices[:count]]
        return x

    def is_null(self, x: Array) -> bool:
        """Whether all rows have the same linear predictor."""
        return not self.data.has_offset and not np.count_nonzero(x[self.free.slopes])

    def first_step_length(self, x: Array, distance: float) -> float:
        if self.free.has_intercept and self.penalty.is_smooth and self.is_null(x):
            return self.data.family.first_step_length(distance**2 / self.data.totals.weight)
        return 1.0

    def first_guess_length(self, point: Point, change: Array, slope: float) -> float:
        """Correlated columns make such a step far too long. At the null fit, a few rows show by how much."""
        if point.diagonal is None or not self.is_null(point.x):
            return 1.0
        moves = np.concatenate(list(self.data.map(_some_moves, self.free.expand(change))))
        moves = self.data.family.relative(moves, 1, point.diagonal.corner)
        curvature = np.sum(point.diagonal.corner * np.mean(moves**2, axis=0))
        curvature += np.sum(self.penalty.curvature * change**2)
        return float(-slope / curvature) if 0 < -slope < curvature < math.inf else 1.0

    def to_raw(self, x: Array) -> Array:
        """A coefficient for every column of the design as it is, uncentred."""
        return self.data.to_raw(self.free.expand(x))

    def from_raw(self, raw: Array) -> Array:
        """The same fit, though centring moves an intercept that is held at zero: its whole group moves back."""
        theta, depth = self.data.from_raw(raw), self.free.depth
        if 0 < self.free.n_intercepts < depth:
            theta[:depth] -= theta[self._anchors()]
        return self.free.gather(theta)

    def _anchors(self) -> Array:
        """For each class, the one with a held intercept in its group. No row compares classes of two groups."""
        depth = self.free.depth
        held = np.setdiff1d(np.arange(depth), self.free.indices[:depth])
        if held.size == 1:
            return np.repeat(held, depth)
        from scipy.sparse.csgraph import connected_components

        links = self.data.comparison_gram(Free.of_columns(np.zeros(1, int), self.data.width, depth))
        groups = connected_components(links != 0, directed=False)[1]
        return np.asarray(held[(groups[:, None] == groups[held]).argmax(axis=1)])

    def restricted(self, kept: Index) -> Problem:
        """With all but these entries of ``x`` held at zero."""
        return replace(self, free=self.free.restricted(kept), penalty=self.penalty.restricted(kept))

    def compacted(self) -> Problem:
        """`copied`, where that saves time or makes room for a Hessian."""
        if 2 * self.free.by_column.size > self.data.width and not self.free.size < WIDEST_HESSIAN < self.data.width:
            return self
        return self.copied()

    def copied(self) -> Problem:
        """The same problem on a copy of the free columns."""
        return replace(self, data=self.data.select(self.free.by_column.columns), free=self.free.compacted())


def _some_moves(part: Part, change: Array) -> Array:
    design = part.rows.design.take(spread_rows(part.rows.design.n_rows))
    matrix = design.centred(part.centre[design.centrable])
    return matrix @ change.reshape(design.width, *part.family.shape)
