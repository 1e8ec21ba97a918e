"""The default solver: learn what can be learnt from a few rows or columns, then finish on them all."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..backends.rows import Array
from .curvature import Curvature, curvature_at
from .newton import SAFE_REACH, first_point, minimise
from .problem import Goal, Point, Problem, Solution
from .sampling import Sample, sampled

_FIRST_WORKING_SET = 100
# Columns whose gradient is this near their penalty join the working set early, as they tend to pass it next.
_NEAR_MISS = 0.75
_GROWTH = 4  # a working set has room for this many times the support
_STAGE = 8
_ROUGH = Goal(math.inf, math.inf, gap=1e-4, rough=True)


class Pilot(NamedTuple):
    """What the fit of a sample has to offer the fit of all the rows."""

    x: Array
    curvature: Curvature | None  # None if the sample saw too little of some column to guide steps in it
    #: More rows can neither lower the rank nor separate the classes, so a sample can vouch for them all.
    has_finite_optimum: bool = False


def solve(problem: Problem, goal: Goal, start: Array | None = None) -> Solution:
    if not problem.free.size:
        point = first_point(problem, np.empty(0), "gradient")
        return Solution(point._replace(hessian=np.empty((0, 0))), point.x, point.loss, "proved")
    if problem.lasso is not None and problem.free.size > _FIRST_WORKING_SET:
        return _solve_on_working_sets(problem, goal, problem.start() if start is None else start)
    return _solve_whole(problem, goal, start)


def _solve_whole(problem: Problem, goal: Goal, start: Array | None) -> Solution:
    if (pilot := warm_up(problem, start)) is None:
        return minimise(problem, first_point(problem, problem.start() if start is None else start), goal)
    return solve_from(problem, goal, pilot)


def solve_from(problem: Problem, goal: Goal, pilot: Pilot) -> Solution:
    point = first_point(problem, pilot.x, None if pilot.curvature is None else "gradient")
    if is_misleading(problem, point):
        return minimise(problem, first_point(problem, problem.start()), goal)
    return minimise(problem, point, goal, pilot.curvature)


def is_misleading(problem: Problem, point: Point) -> bool:
    """Whether a start is worse than tossing a coin, as when a sample missed some far-out rows."""
    return not problem.data.has_offset and point.loss > problem.data.totals.weight * math.log(2) * 1.01


def warm_up(problem: Problem, start: Array | None = None, to_prove: bool = False) -> Pilot | None:
    """Fit a sample, itself from a smaller one. Given a start, just take the sample's curvature there."""
    if not math.isfinite(problem.hessian_price) or (sample := sampled(problem)) is None:
        return None
    if start is not None:
        return None if sample.scarce.any() else _pilot(sample, first_point(sample.problem, start, "hessian"), start)
    # There is no point in coming nearer to the sample's optimum than that is to the true one.
    row_weight = min(1.0, problem.data.totals.weight / problem.data.totals.n_rows)
    standard_error = math.sqrt(sample.upweight * row_weight)
    goal = Goal(standard_error * math.sqrt(problem.free.size), math.inf, with_hessian=True, rough=True, patience=12)
    point = point_with_hessian(sample.problem, _solve_whole(sample.problem, goal, None))
    pilot = _pilot(sample, point, to_prove=to_prove)
    if to_prove and pilot.curvature is not None and not pilot.has_finite_optimum:
        closer = minimise(sample.problem, point, goal._replace(distance=standard_error / 3, patience=4))
        return _pilot(sample, point_with_hessian(sample.problem, closer), to_prove=True)
    return pilot


def point_with_hessian(problem: Problem, solution: Solution) -> Point:
    return first_point(problem, solution.x, "hessian") if solution.point.hessian is None else solution.point


def _pilot(sample: Sample, point: Point, start: Array | None = None, to_prove: bool = False) -> Pilot:
    curvature = curvature_at(sample.problem, point)
    curvature.upweight = sample.upweight
    if sample.scarce.any() or (sample.problem.lasso is None and curvature.is_frail()):
        return Pilot(point.x * ~sample.scarce, None)
    if start is not None:
        return Pilot(start, curvature)
    change = curvature.step(point).change
    is_safe = sample.problem.reach(change) < SAFE_REACH
    return Pilot(point.x + change if is_safe else point.x, curvature, to_prove and is_safe)


def _solve_on_working_sets(problem: Problem, goal: Goal, x: Array) -> Solution:
    """Most lasso coefficients stay zero. Solve for the likely others, then check every column, until none objects."""
    assert problem.lasso is not None
    (point, lengths), room, boost = _first_point_and_lengths(problem, x), _FIRST_WORKING_SET, math.inf
    solved = np.zeros(x.size, bool)  # the columns that have met the goal together
    distance = math.inf  # from their own optimum, at most
    while True:
        pull = np.abs(point.gradient) / problem.lasso  # above 1, a zero objects
        pressure = np.where((x != 0) | (problem.lasso == 0), np.inf, pull)
        if solved.any():
            # A column must not object at the working set's exact optimum. No row's curvature exceeds 1/4,
            # so by Cauchy-Schwarz its gradient there differs from this one by no more than the doubt.
            doubt = distance * lengths / 2
            pressure += doubt / problem.lasso
            if not (pressure[~solved] > 1).any():
                return Solution(point, x, point.loss, "converged", distance)
        if problem.is_spent:
            return Solution(point, x, point.loss, "cut short")
        boost = _next_boost(min(boost, pull[problem.lasso > 0].max()))
        room = max(room * 5 // 4 if boost == 1 else room, _GROWTH * int(np.count_nonzero(x)))
        may_be_last = boost == 1 and (solved.any() or np.count_nonzero(pressure > 1) <= room)
        chosen = _most_pressed(pressure, room) & (pressure > _NEAR_MISS * boost) | solved
        chosen[np.where(solved, 0.0, pressure).argmax()] = True
        stage = replace(problem, lasso=problem.lasso * boost)
        solution = _solve_for(stage, chosen, goal if may_be_last else _ROUGH, x)
        if (may_be_last and solution.outcome == "gave up") or problem.is_spent:
            return solution._replace(outcome="cut short") if problem.is_spent else solution
        x, solved, distance = solution.x, chosen & may_be_last, solution.distance
        point = first_point(problem, x, "gradient")


def _first_point_and_lengths(problem: Problem, x: Array) -> tuple[Point, Array]:
    """The lengths are the free columns'. Where all rows have the same curvature, one pass gives both."""
    if problem.data.has_offset or x[int(problem.has_intercept) :].any():
        assert problem.column_lengths is not None
        return first_point(problem, x, "gradient"), problem.column_lengths()[problem.free]
    point = first_point(problem, x, "outline")
    assert point.outline is not None
    return point, np.sqrt(point.outline.diagonal * (problem.data.totals.weight / point.outline.total))


def _next_boost(pull: float) -> float:
    """A lasso far weaker than its gradients is approached in stages, which keeps the support from ballooning."""
    return pull / _STAGE if pull > 4 * _STAGE else 1.0


def _solve_for(problem: Problem, chosen: Array, goal: Goal, start: Array) -> Solution:
    kept, x = np.flatnonzero(chosen), np.zeros(start.size)
    solution = _solve_whole(problem.restricted(kept).compacted(), goal, start[kept])
    x[kept] = solution.x
    return solution._replace(x=x)


def _most_pressed(pressure: Array, count: int) -> Array:
    chosen = np.zeros(pressure.size, bool)
    chosen[np.argpartition(-pressure, min(count, pressure.size) - 1)[:count]] = True
    return chosen
