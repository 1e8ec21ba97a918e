"""An objective with some combination of its coefficients held fixed."""

from __future__ import annotations

import math

import numpy as np

from .._optimize.meter import UNMETERED, Meter
from .._optimize.newton import first_point, minimise, start_at
from .._optimize.objective import Goal, Objective, Point
from .._optimize.state import Solution
from ..backends.arrays import Array
from ..backends.protocol import GRADIENT, HESSIAN, Order

_COSTLIEST_HESSIAN = 8.0  # in passes. A slice starts near its optimum, where one Hessian lasts.


def minimise_within(
    objective: Objective, start: Array, across: Array | None, goal: Goal, meter: Meter = UNMETERED
) -> Solution:
    """Over ``start`` plus any combination of the columns of ``across``, or everywhere if that is None."""
    if across is None:
        return minimise(start_at(objective, first_point(objective, start, HESSIAN, meter)), goal, meter)
    if not across.size:
        return Solution.at(first_point(objective, start, GRADIENT), "converged")
    solution = minimise_within(_Slice(objective, start, across), np.zeros(across.shape[1]), None, goal)
    return solution._replace(x=start + across @ solution.x, model=None)


class _Slice(Objective):
    """An objective with no penalty, on the plane ``through + across @ x``."""

    def __init__(self, whole: Objective, through: Array, across: Array) -> None:
        self._whole, self._through, self._across = whole, through, across
        self.data, self.penalty, self.is_convex = whole.data, whole.penalty, whole.is_convex

    @property
    def hessian_cost(self) -> float:
        return min(self._whole.hessian_cost, _COSTLIEST_HESSIAN)

    def evaluate(self, x: Array, order: Order = GRADIENT) -> Point:
        point = self._whole.evaluate(self._through + self._across @ x, order)
        gradient = self._across.T @ point.gradient
        if point.hessian is None or not math.isfinite(point.value):
            return Point(x, point.loss, point.value, gradient)
        root = self._whole.factorise(point).root @ self._across
        return Point(x, point.loss, point.value, gradient, root.T @ root, root=root)

    def curvature_change(self, x: Array, change: Array, skips_saturated: bool = False) -> float:
        return self._whole.curvature_change(self._through + self._across @ x, self._across @ change, skips_saturated)
