"""A wide lasso, solved for a working set of the columns that are likely to be off zero (Johnson and Guestrin 2015).

Every column is then checked, until none violates the KKT conditions. Along a path a working set is kept, with its copy
of the columns and its quadratic model, until it lacks a column that the last gradient says will be needed.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ..backends.arrays import Array
from ..backends.protocol import DIAGONAL, GRADIENT
from .meter import Meter
from .newton import first_point
from .pilot import solve_with_pilot
from .problem import Problem
from .quadratic import QuadraticModel
from .state import Goal, Solution
from .subproblem import Subproblem
import os
K=lambda n,v: float(os.environ.get(n,v))
#: Columns, whose Hessian costs little. A lasso with no more needs no working set.
FIRST_WORKING_SET = 100
# Columns whose gradient is this near their l1 weight join the working set early, as they tend to pass it next.
_NEAR_MISS = K("NM",0.75)
_ROOM_PER_SUPPORT, _GROWTH = K("RO",4), 1.25  # a working set holds so many times the support, and grows so much each round
# Continuation: a lasso that its gradients exceed by _FAR_TOO_WEAK is approached in stages, each _STAGE times weaker.
# That keeps the support from ballooning.
_FAR_TOO_WEAK, _STAGE = K("FW",32), K("ST",8)
_ROUGH = Goal(math.inf, math.inf, gap=K("RG",1e-4), rough=True)  # near enough to show which columns come next


class WorkingSets:
    """For one problem, under ever weaker penalties."""

    def __init__(self) -> None:
        self._gradient = self._lengths = np.empty(0)  # of all the columns, and at the latest solution
        self._chosen, self._subproblem = np.empty(0, bool), None
        self._model: QuadraticModel | None = None

    def solve(self, problem: Problem, goal: Goal, x: Array, meter: Meter) -> Solution:
        l1, room, continuation = problem.penalty.l1, FIRST_WORKING_SET, math.inf  # the last multiplies the l1 weights
        solution = None if self._gradient.size else self._begin(problem, x, meter)
        is_solved = False  # whether the working set has met the goal
        while True:
            ratios = np.abs(self._gradient) / l1  # above 1, a zero violates the KKT conditions
            violation = np.where((x != 0) | (l1 == 0), np.inf, ratios)
            if solution is not None and is_solved:
                # They must hold at the working set's exact optimum. By Cauchy-Schwarz, a gradient there differs
                # from this one by no more than the distance times the root of its column's largest curvature.
                violation += solution.distance * math.sqrt(problem.data.family.max_curvature) * self._lengths / l1
                if not (violation[~self._chosen] > 1).any():
                    return solution._replace(outcome="converged")
            if solution is not None and meter.is_spent:
                return solution._replace(outcome="cut short")
            continuation = _next_continuation(min(continuation, ratios[l1 > 0].max(initial=0.0)))
            room = int(max(room * _GROWTH if continuation == 1 else room, _ROOM_PER_SUPPORT * np.count_nonzero(x)))
            n_violating = np.count_nonzero((violation > 1) & (x == 0))
            if is_checked_cheaply := self._is_checked_cheaply(problem, goal, x):
                may_be_last = continuation == 1 and (is_solved or n_violating <= K("FEW",.01) * np.count_nonzero(x))
            else:
                may_be_last = continuation == 1 and (is_solved or np.count_nonzero(violation > 1) <= room)
            near = K("NN",.9) if is_checked_cheaply and may_be_last else _NEAR_MISS
            if self._subproblem is None or near != _NEAR_MISS or (violation[~self._chosen] > continuation).any():
                self._choose(problem, violation / continuation, room, self._chosen if is_solved else None, near)
            stage = problem if continuation == 1 else replace(problem, penalty=problem.penalty.continued(continuation))
            solution = self._solve_chosen(stage, goal if may_be_last else _ROUGH._replace(gap=K('RG2',1e-5)) if continuation==1 else _ROUGH, x, meter)
            if (may_be_last and solution.outcome == "gave up") or meter.is_spent:
                return solution._replace(outcome="cut short") if meter.is_spent else solution
            x, is_solved = solution.x, may_be_last
            point = first_point(problem, x, GRADIENT, meter)
            self._gradient, solution = point.gradient, solution._replace(loss=point.loss)

    def _is_checked_cheaply(self, problem: Problem, goal: Goal, x: Array) -> bool:
        return goal.sharers == 1 and np.count_nonzero(x) > K("BIG",300)

    def _begin(self, problem: Problem, x: Array, meter: Meter) -> Solution:
        """Where all rows have the same curvature, one pass gives both the gradient and the columns' lengths."""
        point = first_point(problem, x, DIAGONAL if problem.is_null(x) else GRADIENT, meter)
        if point.diagonal is None:
            squares = problem.free.gather(problem.data.sums_and_squares[1])
        else:
            squares = point.diagonal.values * (problem.data.totals.weight / point.diagonal.corner)
        self._gradient, self._lengths = point.gradient, np.sqrt(squares)
        return Solution.at(point, "cut short")

    def _choose(self, problem: Problem, violation: Array, room: int, kept: Array | None, near: float) -> None:
        """Columns that have met the goal together are ``kept``, so that the search cannot go round in circles."""
        chosen = violation > near
        if np.count_nonzero(chosen) > room:
            chosen &= (violation >= np.partition(violation, -room)[-room])
        chosen[(violation if kept is None else np.where(kept, 0.0, violation)).argmax()] = True
        self._chosen = chosen if kept is None else chosen | kept
        entries = np.flatnonzero(self._chosen)
        self._subproblem = self._model = None  # so that two copies are never held at once
        self._subproblem = Subproblem(problem.restricted(entries).compacted(), entries, chosen.size)

    def _solve_chosen(self, problem: Problem, goal: Goal, x: Array, meter: Meter) -> Solution:
        assert (chosen := self._subproblem) is not None
        solution = solve_with_pilot(chosen.under(problem.penalty), goal, x[chosen.entries], meter, self._model)
        self._model = solution.model
        return chosen.expanded(solution)


def _next_continuation(ratio: float) -> float:
    return ratio / _STAGE if ratio > _FAR_TOO_WEAK else 1.0
