"""`Problem`: a family's loss over some rows, plus a penalty."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.linalg.blas import dasum

from .._design.dataset import Dataset, Part, spread_rows
from .._design.free import Free
from ..backends.arrays import Array, Index
from ..backends.caching import cached_property
from ..backends.protocol import DIAGONAL, GRADIENT, Order
from .cholesky import square_root
from .objective import HessianDiagonal, Objective, Point, Step
from .penalty import NO_PENALTY, Penalty, Ridge
from .plan import WIDEST_HESSIAN, Shape

# A penalised fit keeps columns that differ by nothing but rounding. So does the gradient along their difference,
# which with no floor under the curvature would send steps anywhere. This share of a column's size is that floor.
_RESOLUTION = 1e-11
# Where the columns are known to be independent: for the steps, and for standard errors, which a floor makes too small.
_RESOLUTION_OF_STEPS, _RESOLUTION_OF_ERRORS = 3e-13, 1e-14
_SMALLEST = 1e-250  # the floor for a column of zeros


class HessianProducts:
    def __init__(self, data: Dataset, free: Free, penalty: Penalty, x: Array, for_steps: bool = False) -> None:
        unpenalised = _RESOLUTION_OF_STEPS if for_steps else _RESOLUTION_OF_ERRORS
        self._resolution = _RESOLUTION if penalty.ensures_optimum else unpenalised
        self._data, self._free, self._penalty, self._theta = data, free, penalty, free.expand(x)

    def times(self, directions: Array) -> Array:
        """``hessian @ directions``."""
        times = self._free.gather(self._data.add_up(_times, self._theta, self._free.expand(directions)))
        return np.asarray(times + (directions.T * self._penalty.curvature).T)

    def rows(self, entries: Array) -> Array:
        """``hessian[entries]``. All the rows for the dense block are summed, so that should be narrow."""
        columns, first = self._free.columns[entries], self._data.centrable.stop
        is_sparse = columns >= first
        border = self._data.add_up(_border, self._theta, columns[is_sparse])
        rows = self._free.gather(border).T[np.where(is_sparse, first + np.cumsum(is_sparse) - 1, columns)]
        rows[np.arange(entries.size), entries] += np.broadcast_to(self._penalty.curvature, self._free.size)[entries]
        return np.asarray(rows)

    def along(self, directions: Array) -> Array:
        """``directions.T @ hessian @ directions``, with a floor for rounding."""
        sums = self._data.add_up(_products, self._theta, self._free.expand(directions))
        return np.asarray(sums + directions.T * self._added_diagonal @ directions)

    def among(self, entries: Array, directions: Array) -> Array:
        """`along`, for directions that have only these entries."""
        return self.along(embedded(directions, entries, self._free.size))

    @cached_property
    def _added_diagonal(self) -> Array:
        floor = self._resolution**2 * self._free.gather(self._data.sum_of("score_squares", self._theta))
        return np.asarray(np.maximum(floor, _SMALLEST) + self._penalty.curvature)


def embedded(directions: Array, entries: Array, size: int) -> Array:
    whole = np.zeros((size, directions.shape[1]))
    whole[entries] = directions
    return whole


def _border(part: Part, theta: Array, columns: Array) -> Array:
    return part.border(part.loss.curvatures(theta), columns)


def _products(part: Part, theta: Array, directions: Array) -> Any:
    return sum(moves.T @ weighted for _, moves, weighted in part.loss.curved(theta, directions))


def _times(part: Part, theta: Array, directions: Array) -> Any:
    per_row, runs = part.family.n_predictors * directions.shape[1], part.loss.curved(theta, directions)
    sums = sum(matrix.transposed_times(weighted.reshape(-1, per_row)) for matrix, _, weighted in runs)
    return np.reshape(sums, directions.shape)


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
    def shape(self) -> Shape:
        data, free, family, totals = self.data, self.free, self.data.family, self.data.totals
        return Shape(
            n_rows=totals.n_rows,
            width=data.width,
            n_dense=totals.costs.n_dense,
            stored=totals.stored,
            n_columns=free.by_column.size,
            size=free.size,
            gradient_cost=family.pass_cost(totals.costs),
            hessian_sums_cost=family.hessian_cost(totals.costs, free),
            penalty=self._kind_of_penalty(),
            n_predictors=family.n_predictors,
            family=family.name,
            backend=data.backend,
            is_one_part=len(data.parts) == 1 and data.parts.is_local,
            round_trip=totals.costs.round_trip,
        )

    def _kind_of_penalty(self) -> Any:
        if not self.penalty.is_smooth:
            return "lasso"
        if type(self.penalty) is Ridge and self.unpenalised.size == self.free.n_intercepts:
            return "ridge"
        return "other smooth" if self.penalty.ensures_optimum else "none"

    @cached_property
    def hessian_cost(self) -> float:
        return self.shape.hessian_cost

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

    def hessian_products(self, x: Array, for_steps: bool = False) -> HessianProducts:
        return HessianProducts(self.data, self.free, self.penalty, x, for_steps)

    def hessian_root(self, point: Point) -> Array:
        assert point.hessian is not None
        products = self.hessian_products(point.x, for_steps=True)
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

    def first_step_length(self, point: Point, step: Step) -> float:
        """From the null fit, an exact step is too short, by a ratio that the family may know.

        Correlated columns make a step from the diagonal far too long, and a few rows show by how much.
        """
        change, slope, distance = step
        if not self.is_null(point.x):
            return 1.0
        if point.diagonal is None:
            is_least_squares = point.hessian is not None and self.free.has_intercept and self.penalty.is_smooth
            return self.data.family.first_stretch(distance**2 / self.data.totals.weight) if is_least_squares else 1.0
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
        theta, n_predictors = self.data.from_raw(raw), self.free.n_predictors
        if 0 < self.free.n_intercepts < n_predictors:
            theta[:n_predictors] -= theta[self._anchors()]
        return self.free.gather(theta)

    def _anchors(self) -> Array:
        """For each class, the one with a held intercept in its group. No row compares classes of two groups."""
        n_predictors = self.free.n_predictors
        held = np.setdiff1d(np.arange(n_predictors), self.free.indices[:n_predictors])
        if held.size == 1:
            return np.repeat(held, n_predictors)
        from scipy.sparse.csgraph import connected_components

        links = self.data.comparison_gram(Free.of_columns(np.zeros(1, int), self.data.width, n_predictors))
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
