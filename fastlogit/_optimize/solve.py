"""The default solver: learn what can be learnt from a few rows or columns, then finish on them all.

Most lasso coefficients stay zero. So a wide lasso is solved on a working set of the likely others (after Johnson
and Guestrin 2015), and every column is then checked, until none violates the KKT conditions.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ..backends.arrays import Array
from ..backends.protocol import DIAGONAL, GRADIENT
from .meter import UNMETERED, Meter
from .newton import first_point
from .objective import Point
from .pilot import solve_with_pilot
from .problem import Problem
from .state import Goal, Solution

_FIRST_WORKING_SET = 100  # columns, whose Hessian costs little
# Columns whose gradient is this near their l1 weight join the working set early, as they tend to pass it next.
_NEAR_MISS = 0.75
_ROOM_PER_SUPPORT, _GROWTH = 4, 1.25  # a working set holds so many times the support, and grows so much each round
# Continuation: a lasso that its gradients exceed by _FAR_TOO_WEAK is approached in stages, each _STAGE times weaker.
# That keeps the support from ballooning.
_FAR_TOO_WEAK, _STAGE = 32, 8
_ROUGH = Goal(math.inf, math.inf, gap=1e-4, rough=True)  # near enough to show which columns come next


def solve(problem: Problem, goal: Goal, x: Array | None = None, meter: Meter = UNMETERED) -> Solution:
    if not problem.free.size:
        point = first_point(problem, np.empty(0), GRADIENT, meter)
        return Solution.at(point._replace(hessian=np.empty((0, 0))), "proved")
    if not problem.penalty.is_smooth and problem.free.size > _FIRST_WORKING_SET:
        return _solve_on_working_sets(problem, goal, problem.null_point() if x is None else x, meter)
    return solve_with_pilot(problem, goal, x, meter)


def _solve_on_working_sets(problem: Problem, goal: Goal, x: Array, meter: Meter) -> Solution:
    (point, lengths), l1 = _first_point_and_lengths(problem, x, meter), problem.penalty.l1
    room, continuation = _FIRST_WORKING_SET, math.inf  # the latter multiplies the l1 weights
    solved = np.zeros(x.size, bool)  # the columns that have met the goal together
    distance = math.inf  # from their own optimum, at most
    while True:
        ratios = np.abs(point.gradient) / l1  # above 1, a zero violates the KKT conditions
        violation = np.where((x != 0) | (l1 == 0), np.inf, ratios)
        if solved.any():
            # They must hold at the working set's exact optimum. By Cauchy-Schwarz, a gradient there differs
            # from this one by no more than the distance times the root of its column's largest curvature.
            violation += distance * lengths * math.sqrt(problem.data.family.max_curvature) / l1
            if not (violation[~solved] > 1).any():
                return Solution.at(point, "converged", distance)
        if meter.is_spent:
            return Solution.at(point, "cut short")
        continuation = _next_continuation(min(continuation, ratios[l1 > 0].max()))
        room = max(int(room * _GROWTH) if continuation == 1 else room, _ROOM_PER_SUPPORT * int(np.count_nonzero(x)))
        may_be_last = continuation == 1 and (solved.any() or np.count_nonzero(violation > 1) <= room)
        chosen = _largest(violation, room) & (violation > _NEAR_MISS * continuation) | solved
        chosen[np.where(solved, 0.0, violation).argmax()] = True
        stage = replace(problem, penalty=problem.penalty.continued(continuation))
        solution = _solve_for(stage, chosen, goal if may_be_last else _ROUGH, x, meter)
        if (may_be_last and solution.outcome == "gave up") or meter.is_spent:
            return solution._replace(outcome="cut short") if meter.is_spent else solution
        x, solved, distance = solution.x, chosen & may_be_last, solution.distance
        point = first_point(problem, x, GRADIENT, meter)


def _first_point_and_lengths(problem: Problem, x: Array, meter: Meter) -> tuple[Point, Array]:
    """The lengths are the free columns'. Where all rows have the same curvature, one pass gives both."""
    point = first_point(problem, x, DIAGONAL if problem.is_null(x) else GRADIENT, meter)
    if point.diagonal is None:
        return point, np.sqrt(problem.free.gather(problem.data.sums_and_squares[1]))
    return point, np.sqrt(point.diagonal.values * (problem.data.totals.weight / point.diagonal.corner))


def _next_continuation(ratio: float) -> float:
    return ratio / _STAGE if ratio > _FAR_TOO_WEAK else 1.0


def _solve_for(problem: Problem, chosen: Array, goal: Goal, start: Array, meter: Meter) -> Solution:
    kept, x = np.flatnonzero(chosen), np.zeros(start.size)
    solution = solve_with_pilot(problem.restricted(kept).compacted(), goal, start[kept], meter)
    x[kept] = solution.x
    return solution._replace(x=x, model=None)


def _largest(values: Array, count: int) -> Array:
    chosen = np.zeros(values.size, bool)
    chosen[np.argpartition(-values, min(count, values.size) - 1)[:count]] = True
    return chosen
