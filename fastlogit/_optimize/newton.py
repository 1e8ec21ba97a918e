"""Newton's method, taking a new Hessian only when that is cheaper than doing without.

It stops on a bound for the distance to the optimum in standard errors, so the units of the data and
the rarity of events have no say in the accuracy. An estimate of that distance never ends a fit.
"""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from .._design.prepare import NotFinite
from ..backends.protocol import Order
from ..backends.rows import Array
from .curvature import Curvature, Step, curvature_at
from .diagonal import Diagonal
from .hessian_products import hessian_root
from .line_search import line_search
from .problem import Goal, Point, Problem, Solution

# An exact Newton step that moves no margin by 1 proves that a finite optimum exists: the residuals it
# predicts keep their signs and are orthogonal to X. Separated rows move by about 1, so ask for half.
SAFE_REACH = 0.5
# Standard errors come from the Hessian one step short of the optimum. That step may change them by half of this.
_STEADY_REACH = 1e-3
_AFFORDABLE_AT_FIRST = 7.0  # the price of a Hessian, in passes
_MOST_STEPS = 20_000
# The share of the objective that counts as a gain. Near the optimum, rounding in the margins can pass for more.
_LEAST_FALL, _LEAST_FALL_NEARBY = 1e-14, 1e-10
_IDLE_STEPS = 5  # with no gain, after which only rounding is left
# Newton's method moves a row that is all but certain by 1 a step. After this many, the row no longer counts.
_LONGEST_WALK = 100
_CONFIRMED = 0.01  # of the distance that will do; rounding along a tie looks like far less
_MANY_HESSIANS = 20  # Newton's method seldom needs more, unless rounding has blurred them
_OUTLINE_EVERY = 40  # passes; one costs about two, and more with heavy columns
_LARGEST_DRIFT = 100.0  # its exponential is past all use, and still finite


def first_point(problem: Problem, x: Array, order: Order | None = None) -> Point:
    point = problem.evaluate(x, order or ("hessian" if problem.hessian_price < _AFFORDABLE_AT_FIRST else "outline"))
    if not math.isfinite(point.value):
        raise NotFinite
    return point


def minimise(problem: Problem, point: Point, goal: Goal, curvature: Curvature | None = None) -> Solution:
    """``point`` comes with its Hessian or outline, unless there is a ``curvature`` to start from."""
    if curvature is None:
        curvature = Diagonal(problem, point) if point.hessian is None else curvature_at(problem, point)
    return _Search(problem, point, goal, curvature).run()


class _Search:
    def __init__(self, problem: Problem, point: Point, goal: Goal, curvature: Curvature) -> None:
        self.problem, self.point, self.goal, self.curvature = problem, point, goal, curvature
        self.distances: list[float] = []  # since the last Hessian was taken
        self.slack = math.sqrt(curvature.upweight)  # how much the true distance may exceed the model's
        self.reach = math.inf  # of the last step that was measured
        self.hessians = 0
        self.takes_roots = False  # of its Hessians, having found one blurred
        self.idle, self.closest, self.lowest = 0, math.inf, point.value

    def run(self) -> Solution:
        for attempt in range(_MOST_STEPS):
            step = self.curvature.step(self.point)
            self.distances.append(self._apparent_distance(step))
            if self._has_arrived(step):
                if self._sharpened(step):
                    continue
                return self._finish(step, "proved" if self._proves_existence() else "converged")
            if self.hessians >= self.goal.patience:
                break
            if self.hessians >= _MANY_HESSIANS and self.point.hessian is not None and self._sharpened(step):
                continue
            better = None if self._is_stuck(step) else self._try(step, is_first=attempt == 0)
            if better is None and self.problem.is_spent:
                return Solution(self.point, self.point.x, self.point.loss, "cut short")
            if better is not None or not self._is_at_its_best():
                self._move_to(better or self.problem.evaluate(self.point.x, self._best_order()), step)
            elif not self._sharpened(step):
                return self._settle(step)
        return Solution(self.point, self.point.x, self.point.loss, "gave up")

    def _try(self, step: Step, is_first: bool) -> Point | None:
        problem, order = self.problem, self._next_order()
        is_exact_start = is_first and self.point.hessian is not None
        length = problem.discriminant_stretch(self.point.x, step.distance) if is_exact_start else 1.0
        better = line_search(problem, self.point, step, order, length)
        if better is not None and problem.meter is not None:
            problem.meter.steps_left -= 1
        if better is not None and order == "hessian" and better.hessian is None and not problem.is_spent:
            return problem.evaluate(better.x, order)  # the one that came with the full step was thrown away
        return better

    def _target(self, distance: float) -> float:
        """The gap to the minimum is half the squared distance; half of that is kept in hand."""
        return min(distance, math.sqrt(self.goal.gap * abs(self.point.value) or math.inf))

    def _apparent_distance(self, step: Step) -> float:
        """What the distance is at most, if the curvature still holds. It costs no pass."""
        if isinstance(self.curvature, Diagonal) and not self.goal.rough:
            return self.curvature.distance_bound(self.point)
        return step.distance

    def _has_arrived(self, step: Step) -> bool:
        target = self._target(self.goal.distance)
        is_exact = self.point.hessian is not None
        if is_exact and not self.goal.with_errors and target < step.distance < 5 * target**0.5 < 1:
            # An exact step leaves at most its own length times the most that it moves a margin.
            self.reach = math.inf if self.goal.rough else self.problem.reach(step.change)
            return self.reach <= min(target / step.distance, 0.1)
        if self.distances[-1] * self.slack > target or (self.goal.with_hessian and not is_exact):
            return False
        return self.goal.rough or self._distance_bound(step, self._longest_step()) <= target

    def _distance_bound(self, step: Step, longest: float = SAFE_REACH) -> float:
        """The model says that the optimum is near. This is how far off it could be, or infinity."""
        curvature, point = self.curvature, self.point
        source, drift = curvature.problem, 0.0
        if point.hessian is None and point.x is not curvature.anchor:
            # A row's curvature falls by at most the exponential of the change in its margin.
            drift = min(source.reach(point.x - curvature.anchor), _LARGEST_DRIFT)
            if drift == _LARGEST_DRIFT:
                drift = min(source.reach(point.x - curvature.anchor, curvature.anchor), _LARGEST_DRIFT)
        # Rows outside a sample only add curvature. So the true Hessian is at least ours over this.
        shortfall = curvature.upweight * math.exp(drift)
        if isinstance(curvature, Diagonal):
            change, bound = curvature.border_step(point), curvature.distance_bound(point, drift)
        else:
            plain, self.slack = step if point.hessian is not None else curvature.plain_step(point), math.sqrt(shortfall)
            change, bound = plain.change, plain.distance * self.slack
        return bound if self._is_short(change, longest / shortfall) else math.inf

    def _is_short(self, change: Array, limit: float) -> bool:
        """A far-out row can dominate the Hessian, and make every step look small, until its margin has grown."""
        source = self.curvature.problem
        is_level = not change[int(source.has_intercept) :].any()  # it moves every row alike
        self.reach = float(np.abs(change).max(initial=0.0)) if is_level else source.reach(change)
        return self.reach < limit or source.reach(change, self.curvature.anchor) < limit

    def _proves_existence(self) -> bool:
        return self.point.hessian is not None and self.reach < SAFE_REACH and not self.curvature.is_frail()

    def _sharpened(self, step: Step) -> bool:
        """If rounding has blurred the Hessian, replace it and all later ones with their accurate roots."""
        if self.goal.rough or self.takes_roots or not self.curvature.is_blurred(self.point, step):
            return False
        point = self.problem.evaluate(self.point.x, "hessian") if self.point.hessian is None else self.point
        point = point._replace(root=hessian_root(self.problem, point))
        if self.problem.lasso is not None and step.distance < 1 and self._confirms(point, step):
            return False
        self.takes_roots, self.idle, self.closest = True, 0, math.inf
        self._take_hessian(point)
        return True

    def _confirms(self, rooted: Point, blurred: Step) -> bool:
        """Whether the root finds no more to gain. Its steps would let rounding choose among a lasso's equal optima."""
        step = curvature_at(self.problem, rooted).step(rooted)
        is_alike = step.distance <= math.hypot(blurred.distance, _CONFIRMED * self._target(self.goal.acceptable))
        return is_alike and self.problem.reach(step.change, rooted.x) < SAFE_REACH

    def _next_order(self) -> Order:
        price, passes = self.problem.hessian_price, len(self.distances)
        if self.problem.has_cheap_hessian:
            return "hessian"
        passes_left = self._passes_left()
        if self.goal.with_hessian and passes_left <= 1:
            return "hessian"
        if passes >= max(2, price / 2) and passes_left + passes / 2 > price + 2:
            return "hessian"
        is_due = passes == 5 or passes % _OUTLINE_EVERY == 0
        return "outline" if isinstance(self.curvature, Diagonal) and is_due else "gradient"

    def _passes_left(self) -> float:
        """At the recent rate. A last pass that brings its own Hessian needs no slack."""
        recent = self.distances[-3:]
        needed = self._target(self.goal.distance) / (1.0 if self.goal.with_hessian else self.slack)
        if recent[-1] <= needed:
            return 0.0
        if len(recent) < 2 or not recent[-1] < recent[0] < math.inf:
            return math.inf
        return math.log(recent[-1] / needed) / math.log(recent[0] / recent[-1]) * (len(recent) - 1)

    def _best_order(self) -> Order:
        return "hessian" if math.isfinite(self.problem.hessian_price) else "outline"

    def _is_stuck(self, step: Step) -> bool:
        """Without a Hessian, progress comes in fits and starts. Each spell ends with the best model there is."""
        if isinstance(self.curvature, Diagonal):
            return self.idle >= (_OUTLINE_EVERY if self._best_order() == "hessian" else 2 * _OUTLINE_EVERY)
        if not _IDLE_STEPS <= self.idle < _LONGEST_WALK:
            return self.idle >= _LONGEST_WALK
        # A step that gains nothing that shows may still be moving a far-out row out of the way.
        return self.point.hessian is None or (self._is_near() and self._is_short(step.change, self._longest_step()))

    def _longest_step(self) -> float:
        return _STEADY_REACH if self.goal.with_errors else SAFE_REACH

    def _is_near(self) -> bool:
        return self.distances[-1] <= self._target(self.goal.acceptable)

    def _is_at_its_best(self) -> bool:
        """Whether the model is the best there can be at this point, so that only rounding can be in the way."""
        if self._best_order() == "hessian":
            return self.point.hessian is not None
        return self.point.outline is not None and self.idle > 0

    def _move_to(self, point: Point, step: Step) -> None:
        least_fall = _LEAST_FALL_NEARBY if self._is_near() and not self.goal.rough else _LEAST_FALL
        has_gained = point.value < self.lowest - least_fall * abs(point.value) or step.distance < 0.8 * self.closest
        self.idle, self.closest = (0, step.distance) if has_gained else (self.idle + 1, self.closest)
        self.lowest = min(self.lowest, point.value)
        if point.hessian is not None:
            self._take_hessian(point)
            return
        earlier, self.point = self.point, point
        if point.outline is not None:
            is_slow = len(self.distances) >= _OUTLINE_EVERY or point.x is earlier.x
            with_heavy = is_slow and self._best_order() == "outline"
            stale, self.curvature = self.curvature, Diagonal(self.problem, point, with_heavy)
            if isinstance(stale, Diagonal) and point.x is not earlier.x:
                self.curvature.inherit(stale)
        self.curvature.learn(point.x - earlier.x, point.gradient - earlier.gradient)

    def _take_hessian(self, point: Point) -> None:
        self.point = point._replace(root=hessian_root(self.problem, point)) if self.takes_roots else point
        self.curvature, self.distances, self.slack = curvature_at(self.problem, self.point), [], 1.0
        self.hessians += 1

    def _settle(self, step: Step) -> Solution:
        # After so long a walk, no far-out row can be hiding anything from an exact Newton step.
        has_walked = self.idle >= _LONGEST_WALK and self.point.hessian is not None
        distance = step.distance if self.goal.rough or has_walked else self._distance_bound(step)
        is_near = distance <= self._target(self.goal.acceptable)
        return Solution(self.point, self.point.x, self.point.loss, "converged" if is_near else "gave up", distance)

    def _finish(self, step: Step, outcome: Literal["proved", "converged"]) -> Solution:
        """A short, exact Newton step is taken on trust. Any other could throw a far-out row to the wrong side."""
        point, problem, distance = self.point, self.problem, self._target(self.goal.distance)
        is_trusted = problem.lasso is not None if self.goal.rough else self.reach < SAFE_REACH
        if point.hessian is None or not is_trusted:
            return Solution(point, point.x, point.loss, outcome, distance)
        x = point.x + step.change
        loss = point.loss + (point.gradient - (0 if problem.ridge is None else problem.ridge * point.x)) @ step.change
        return Solution(point, x, float(loss - step.slope / 2), outcome, distance)
