"""A problem with some combination of its coefficients held fixed."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from .._optimize.hessian_products import factorise
from .._optimize.newton import first_point, minimise
from .._optimize.problem import Goal, Point, Problem, Solution
from ..backends.protocol import Order
from ..backends.rows import Array

_DEAREST_HESSIAN = 8.0  # in passes. A slice starts near its optimum, where one Hessian lasts.


def minimise_within(problem: Problem, start: Array, across: Array | None, goal: Goal) -> Solution:
    """Over ``start`` plus any combination of the columns of ``across``, or everywhere if that is None."""
    if across is None:
        return minimise(problem, first_point(problem, start, "hessian"), goal)
    if not across.size:
        point = first_point(problem, start, "gradient")
        return Solution(point, start, point.loss, "converged")
    plane = _Slice(problem.data, problem.centre, problem.free[1:], whole=problem, through=start, across=across)
    solution = minimise(plane, first_point(plane, np.zeros(across.shape[1]), "hessian"), goal)
    return solution._replace(x=start + across @ solution.x)


@dataclass(frozen=True)
class _Slice(Problem):
    """Another problem on the plane ``through + across @ x``."""

    whole: Problem = field(kw_only=True)
    through: Array = field(kw_only=True)
    across: Array = field(kw_only=True)

    @property
    def hessian_price(self) -> float:
        return min(self.whole.hessian_price, _DEAREST_HESSIAN)

    @property
    def is_convex(self) -> bool:
        return self.whole.is_convex

    def evaluate(self, x: Array, order: Order = "gradient") -> Point:
        point = self.whole.evaluate(self.through + self.across @ x, order)
        gradient = self.across.T @ point.gradient
        if point.hessian is None or not np.isfinite(point.value):
            return Point(x, point.loss, point.value, gradient)
        root = factorise(self.whole, point).root @ self.across
        return Point(x, point.loss, point.value, gradient, root.T @ root, root=root)

    def reach(self, change: Array, start: Array | None = None) -> float:
        return self.whole.reach(self.across @ change, None if start is None else self.through + self.across @ start)
