"""The default solver: learn what can be learnt from a few rows or columns, then finish on them all."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..backends.rows import Array
from .curvature import Curvature, curvature_at
from .newton import SAFE_REACH, first_point, minimise
from .problem import Goal, Point, Problem, Solution
from .sampling import sampled

_FIRST_WORKING_SET = 100
# Columns whose gradient is this near their penalty join the working set early, as they tend to pass it next.
_NEAR_MISS = 0.8
_ROUGH = Goal(math.inf, math.inf, gap=1e-4, rough=True)


class Pilot(NamedTuple):
    """The fit of a sample."""

    point: Point
    curvature: Curvature

    def proves_regular(self) -> bool:
        """More rows can neither lower the rank nor separate the classes, so a sample can vouch for them all."""
        curvature = self.curvature
        return not curvature.is_frail() and curvature.problem.reach(curvature.step(self.point).change) < SAFE_REACH


def solve(problem: Problem, goal: Goal, start: Array | None = None) -> Solution:
    if not problem.free.size:
        point = first_point(problem, np.empty(0), "gradient")
        return Solution(point._replace(hessian=np.empty((0, 0))), point.x, point.loss, "proved")
    if problem.lasso is not None and problem.free.size > _FIRST_WORKING_SET:
        return _solve_on_working_sets(problem, goal, problem.start() if start is None else start)
    return _solve_whole(problem, goal, start)


def _solve_whole(problem: Problem, goal: Goal, start: Array | None) -> Solution:
    return solve_from(problem, goal, warm_up(problem, start), start)


def solve_from(problem: Problem, goal: Goal, pilot: Pilot | None, start: Array | None = None) -> Solution:
    if pilot is None:
        return minimise(problem, first_point(problem, problem.start() if start is None else start), goal)
    # A sample with no curvature in some direction cannot guide steps in it.
    is_blind = problem.lasso is None and pilot.curvature.is_frail()
    point = first_point(problem, pilot.point.x, "hessian" if is_blind else "gradient")
    return minimise(problem, point, goal, None if is_blind else pilot.curvature)


def warm_up(problem: Problem, start: Array | None = None) -> Pilot | None:
    """Fit a sample, itself from a smaller one. Given a start, just take the sample's curvature there."""
    if not math.isfinite(problem.hessian_price) or (found := sampled(problem)) is None:
        return None
    sample, upweight = found
    if start is None:
        # A third of the sample's own standard error: it cannot locate the optimum any better.
        distance = math.sqrt(upweight * min(1.0, sample.data.totals.weight / problem.data.totals.n_rows)) / 3
        rough = Goal(distance, math.inf, with_hessian=True, rough=True, patience=12)
        solution = _solve_whole(sample, rough, None)
        point = solution.point if solution.point.hessian is not None else first_point(sample, solution.x, "hessian")
    else:
        point = first_point(sample, start, "hessian")
    curvature = curvature_at(sample, point)
    curvature.upweight = upweight
    return Pilot(point, curvature)


def _solve_on_working_sets(problem: Problem, goal: Goal, x: Array) -> Solution:
    """Most lasso coefficients stay zero. Solve for the likely others, then check every column, until none objects."""
    assert problem.lasso is not None
    solved, room = np.zeros(x.size, bool), _FIRST_WORKING_SET  # `solved` marks columns that met the goal together
    point = first_point(problem, x, "gradient")
    while True:
        pressure = np.where((x != 0) | (problem.lasso == 0), np.inf, np.abs(point.gradient) / problem.lasso)
        if solved.any() and not (pressure[~solved] > 1).any():
            return Solution(point, x, point.loss, "converged")
        if _is_spent(problem):
            return Solution(point, x, point.loss, "cut short")
        room = max(room * 5 // 4, 2 * int(np.count_nonzero(x)))
        may_be_last = solved.any() or np.count_nonzero(pressure > 1) <= room
        chosen = _most_pressed(pressure, room) & (pressure > _NEAR_MISS) | solved
        chosen[pressure.argmax()] = True
        kept = np.flatnonzero(chosen)
        solution = _solve_whole(problem.restricted(kept).compacted(), goal if may_be_last else _ROUGH, x[kept])
        x = np.zeros(x.size)
        x[kept] = solution.x
        if solution.outcome == "gave up":
            return solution._replace(x=x)
        if _is_spent(problem):
            return solution._replace(x=x, outcome="cut short")
        solved, point = chosen & may_be_last, first_point(problem, x, "gradient")


def _most_pressed(pressure: Array, count: int) -> Array:
    chosen = np.zeros(pressure.size, bool)
    chosen[np.argpartition(-pressure, min(count, pressure.size) - 1)[:count]] = True
    return chosen


def _is_spent(problem: Problem) -> bool:
    return problem.meter is not None and problem.meter.is_spent
