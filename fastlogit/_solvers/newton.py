"""Newton's method, taking a new Hessian only when that is cheaper than doing without.

It stops on a bound for the distance to the optimum in standard errors, so the units of the data and
the rarity of events have no say in the accuracy.
"""

from __future__ import annotations

import math
from typing import Literal

from .._data.prepare import NotFinite
from ..backends.protocol import Order
from ..backends.rows import Array
from .curvature import Curvature, Diagonal, Step, curvature_at
from .line_search import line_search
from .problem import Goal, Point, Problem, Solution

# An exact Newton step that moves no margin by 1 proves that a finite optimum exists: the residuals it
# predicts keep their signs and are orthogonal to X. Separated rows move by about 1, so ask for half.
SAFE_REACH = 0.5
_AFFORDABLE_AT_FIRST = 7.0  # the price of a Hessian, in passes
_MOST_STEPS = 20_000


def first_point(problem: Problem, x: Array, order: Order | None = None) -> Point:
    point = problem.evaluate(x, order or ("hessian" if problem.hessian_price < _AFFORDABLE_AT_FIRST else "outline"))
    if not math.isfinite(point.value):
        raise NotFinite
    return point


def minimise(problem: Problem, point: Point, goal: Goal, curvature: Curvature | None = None) -> Solution:
    """``point`` comes with its Hessian or outline, unless there is a ``curvature`` to start from."""
    return _Search(problem, point, goal, curvature or curvature_at(problem, point)).run()


class _Search:
    def __init__(self, problem: Problem, point: Point, goal: Goal, curvature: Curvature) -> None:
        self.problem, self.point, self.goal, self.curvature = problem, point, goal, curvature
        self.distances: list[float] = []  # since the curvature was taken
        self.slack = math.sqrt(curvature.upweight)  # how much the true distance may exceed the model's
        self.hessians = 0
        self.idle, self.closest = 0, math.inf

    def run(self) -> Solution:
        for attempt in range(_MOST_STEPS):
            step = self.curvature.step(self.point)
            self.distances.append(step.distance)
            if self._has_arrived(step):
                is_proof = self.point.hessian is not None and not self.goal.rough and not self.curvature.is_frail()
                return self._finish(step, "proved" if is_proof else "converged")
            if self.hessians >= self.goal.patience:
                break
            better = None if self._is_stuck() else self._try(step, is_first=attempt == 0)
            if better is None and self.problem.is_spent:
                return Solution(self.point, self.point.x, self.point.loss, "cut short")
            if better is None and self._is_at_its_best():
                return self._settle(step)
            self._move_to(better or self.problem.evaluate(self.point.x, self._best_order()), step)
        return Solution(self.point, self.point.x, self.point.loss, "gave up")

    def _try(self, step: Step, is_first: bool) -> Point | None:
        problem, order = self.problem, self._next_order()
        is_exact_start = is_first and self.point.hessian is not None
        length = problem.discriminant_stretch(self.point.x, step.distance) if is_exact_start else 1.0
        better = line_search(problem, self.point, step, order, length)
        if better is not None and order == "hessian" and better.hessian is None and not problem.is_spent:
            return problem.evaluate(better.x, order)  # the one that came with the full step was thrown away
        return better

    def _target(self, distance: float) -> float:
        """The gap to the minimum is half the squared distance; half of that is kept in hand."""
        return min(distance, math.sqrt(self.goal.gap * abs(self.point.value) or math.inf))

    def _has_arrived(self, step: Step) -> bool:
        target = self._target(self.goal.distance)
        is_exact = self.point.hessian is not None
        if is_exact and not self.goal.with_errors and target < step.distance < 5 * target**0.5 < 1:
            # An exact step leaves at most its own length times the most that it moves a margin.
            return not self.goal.rough and self.problem.reach(step.change) <= min(target / step.distance, 0.1)
        if step.distance * self.slack > target or (self.goal.with_hessian and not is_exact):
            return False
        return self.goal.rough or self._is_sure(step, target)

    def _is_sure(self, step: Step, target: float) -> bool:
        """The model says that the optimum is near. Could the model be wrong?"""
        source = self.curvature.problem
        if isinstance(self.curvature, Diagonal):
            promised = self._target(math.inf if math.isfinite(self.goal.gap) else target)
            if self.curvature.distance_bound(self.point, step) > promised:
                return False
        elif self.point.hessian is None:
            # Rows outside a sample only add curvature, and a row's curvature falls by at most the
            # exponential of the change in its margin. So the true Hessian is at least ours over slack².
            drift = source.reach(self.point.x - self.curvature.anchor)
            self.slack = math.sqrt(self.curvature.upweight * math.exp(min(drift, 100.0)))
            if self.curvature.plain_distance(self.point) * self.slack > target:
                return False
        # A far-out row can dominate the Hessian, and make every step look small, until its margin has grown.
        return source.reach(step.change) * self.slack**2 < SAFE_REACH

    def _next_order(self) -> Order:
        price, passes = self.problem.hessian_price, len(self.distances)
        if self.problem.has_cheap_hessian:
            return "hessian"
        passes_left = self._passes_left()
        if self.goal.with_hessian and passes_left <= 1:
            return "hessian"
        if passes >= max(2, price / 2) and passes_left + passes / 2 > price + 2:
            return "hessian"
        return "outline" if isinstance(self.curvature, Diagonal) and (passes == 5 or passes % 40 == 0) else "gradient"

    def _passes_left(self) -> float:
        """At the recent rate. A last pass that brings its own Hessian needs no slack."""
        recent = self.distances[-3:]
        needed = self._target(self.goal.distance) / (1.0 if self.goal.with_hessian else self.slack)
        if isinstance(self.curvature, Diagonal):  # which makes light of the distance
            needed /= 4
        if recent[-1] <= needed:
            return 0.0
        if len(recent) < 2 or recent[-1] >= recent[0]:
            return math.inf
        return math.log(recent[-1] / needed) / math.log(recent[0] / recent[-1]) * (len(recent) - 1)

    def _best_order(self) -> Order:
        return "hessian" if math.isfinite(self.problem.hessian_price) else "outline"

    def _is_stuck(self) -> bool:
        return self.idle >= (20 if isinstance(self.curvature, Diagonal) else 5)

    def _is_at_its_best(self) -> bool:
        """Whether the model is the best there can be at this point, so that only rounding can be in the way."""
        if self._best_order() == "hessian":
            return self.point.hessian is not None
        return self.point.outline is not None and self.idle > 0

    def _move_to(self, point: Point, step: Step) -> None:
        has_gained = point.value < self.point.value - 1e-14 * abs(point.value) or step.distance < 0.8 * self.closest
        self.idle, self.closest = 0 if has_gained else self.idle + 1, min(self.closest, step.distance)
        earlier, self.point = self.point, point
        if point.hessian is not None:
            self.curvature, self.distances, self.slack = curvature_at(self.problem, point), [], 1.0
            self.hessians += 1
            return
        if point.outline is not None:
            stale, self.curvature = self.curvature, Diagonal(self.problem, point)
            if isinstance(stale, Diagonal) and point.x is not earlier.x:
                self.curvature.inherit(stale)
        self.curvature.learn(point.x - earlier.x, point.gradient - earlier.gradient)

    def _settle(self, step: Step) -> Solution:
        outcome: Literal["converged", "gave up"]
        outcome = "converged" if step.distance <= self._target(self.goal.acceptable) else "gave up"
        return Solution(self.point, self.point.x, self.point.loss, outcome)

    def _finish(self, step: Step, outcome: Literal["proved", "converged"]) -> Solution:
        """An exact Newton step is taken on trust, as is the lasso's, which sets the zeros. Neither needs a pass."""
        point, problem = self.point, self.problem
        if problem.lasso is None and (self.goal.rough or point.hessian is None):
            return Solution(point, point.x, point.loss, outcome)
        x = point.x + step.change
        loss = point.loss + (point.gradient - (0 if problem.ridge is None else problem.ridge * point.x)) @ step.change
        return Solution(point, x, float(loss - step.slope / 2), outcome)
