"""A wide lasso, solved for a working set of the columns that are likely to be off zero (Johnson and Guestrin 2015).

Every column is then checked, until none violates the KKT conditions. Along a path a working set is kept, with its copy
of the columns and its quadratic model, until it lacks a column that the last gradient says will be needed.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ..._errors import ConvergenceError, advice, option
from ...backends.arrays import Array
from ...backends.protocol import DIAGONAL, GRADIENT
from ..newton import first_point
from ..objective import Goal, Meter
from ..plan import FIRST_WORKING_SET
from ..problem import Problem
from ..steps.quadratic import QuadraticModel
from ..stopping import Solution
from .copies import Subproblem
from .pilot import solve_with_pilot

# Columns whose gradient is this near their l1 weight join the working set early, as they tend to pass it next.
# The second figure is for a fit that is all but done.
_NEAR_MISS, _VERY_NEAR_MISS = 0.75, 0.9
_ROOM_PER_SUPPORT, _GROWTH = 4, 1.25  # a working set holds so many times the support, and grows so much each round
# Continuation: a lasso that its gradients exceed by so many times is approached in stages, each so many times weaker.
# That keeps the support from ballooning. One that has begun to grow, past _SMALL_SUPPORT, takes the shorter strides.
_LONG_STRIDES, _SHORT_STRIDES, _SMALL_SUPPORT = (32, 8), (4, 3), 50
_ROUGH = Goal(math.inf, math.inf, gap=1e-3, rough=True)  # near enough to show which columns come next
# A support so large takes many steps to finish. So that this is done only once, a rehearsal settles the working set.
_LARGE_SUPPORT, _REHEARSAL = 300, _ROUGH._replace(gap=1e-6)
_MOST_ROUNDS = 2000  # only a safeguard: the penalty falls, or the working set grows, by a steady ratio in each


class WorkingSets:
    """For one problem, under ever weaker penalties."""

    def __init__(self) -> None:
        self._gradient = self._lengths = np.empty(0)  # of all the columns; the gradient is at the latest solution
        self._chosen = np.empty(0, bool)
        self._subproblem: Subproblem | None = None
        self._model: QuadraticModel | None = None

    def solve(self, problem: Problem, goal: Goal, x: Array, meter: Meter) -> Solution:
        if not self._gradient.size:
            start = self._begin(problem, x, meter)
            if meter.is_spent:
                return start
        x, stopped = self._approach(problem, goal, x, meter)
        return self._finish(problem, goal, x, meter) if stopped is None else stopped

    def _begin(self, problem: Problem, x: Array, meter: Meter) -> Solution:
        """Where all rows have the same curvature, one pass gives both the gradient and the columns' lengths."""
        is_even = problem.is_null(x) and problem.data.family.is_canonical
        point = first_point(problem, x, DIAGONAL if is_even else GRADIENT, meter)
        if point.diagonal is None:
            squares = problem.free.gather_columns(problem.data.sums_and_squares[1])
        else:
            unweighted = point.diagonal.outline[1] * (problem.data.totals.weight / point.diagonal.corner)
            squares = problem.free.gather(unweighted.ravel())
        self._gradient, self._lengths, self._chosen = point.gradient, np.sqrt(squares), np.zeros(x.size, bool)
        return Solution.at(point, "cut short")

    def _approach(self, problem: Problem, goal: Goal, x: Array, meter: Meter) -> tuple[Array, Solution | None]:
        """Rough fits, until a working set has every column that seems needed. The solution is one cut short."""
        continuation = math.inf  # what the l1 weights are multiplied by
        room, is_rehearsed = FIRST_WORKING_SET, False
        for _ in range(_MOST_ROUNDS):
            ratios, support = self._ratios(problem), int(np.count_nonzero(x))
            continuation = _next_continuation(min(continuation, ratios.max()), support)
            room = int(max(room * _GROWTH if continuation == 1 else room, _ROOM_PER_SUPPORT * support))
            need = _need(problem, x, ratios / continuation)
            if is_rehearsed or not self._chosen.any() or (need[~self._chosen] > 1).any():
                self._choose(problem, need, room, _VERY_NEAR_MISS if is_rehearsed else _NEAR_MISS)
            seems_whole = continuation == 1 and not (need[~self._chosen] > 1).any()
            is_sure = is_rehearsed or goal.sharers > 1 or support < _LARGE_SUPPORT or self._chosen.all()
            if seems_whole and is_sure:
                return x, None
            stage = replace(problem, penalty=problem.penalty.continued(continuation))
            solution = self._solve_chosen(stage, _REHEARSAL if seems_whole else _ROUGH, x, meter)
            x, is_rehearsed = solution.x, seems_whole
            if not meter.is_spent:
                self._gradient = first_point(problem, x, GRADIENT, meter).gradient
            if meter.is_spent:
                return x, solution._replace(outcome="cut short")
        raise _unsettled()

    def _finish(self, problem: Problem, goal: Goal, x: Array, meter: Meter) -> Solution:
        """From here on the working set only grows, so the search cannot go round in circles."""
        for _ in range(_MOST_ROUNDS):
            solution = self._solve_chosen(problem, goal, x, meter)
            if self._chosen.all():
                self._gradient = solution.point.gradient
            if self._chosen.all() or solution.outcome in ("gave up", "cut short"):
                return solution
            if meter.is_spent:
                return solution._replace(outcome="cut short")
            point = first_point(problem, x := solution.x, GRADIENT, meter)
            self._gradient = point.gradient
            # The conditions must hold at the working set's exact optimum. By Cauchy-Schwarz, a gradient there differs
            # from this one by no more than the distance times the root of its column's largest curvature.
            margins = solution.distance * math.sqrt(problem.data.family.max_curvature) * self._lengths
            if not (np.abs(point.gradient) + margins > problem.penalty.l1)[~self._chosen].any():
                return Solution.at(point, "converged", solution.distance)
            if meter.is_spent:
                return Solution.at(point, "cut short")
            need = np.where(self._chosen, np.inf, self._ratios(problem, margins))
            self._choose(problem, need, _ROOM_PER_SUPPORT * int(np.count_nonzero(self._chosen)), _NEAR_MISS)
        raise _unsettled()

    def _ratios(self, problem: Problem, margins: Array | float = 0.0) -> Array:
        """Of each gradient to its l1 weight, if it has one. Above 1, a zero violates the KKT conditions."""
        l1 = problem.penalty.l1
        return np.asarray(np.divide(np.abs(self._gradient) + margins, l1, out=np.zeros(l1.size), where=l1 > 0))

    def _choose(self, problem: Problem, need: Array, room: int, least_need: float) -> None:
        """Over half of the columns are better taken all, which needs neither a copy nor a check."""
        chosen = need > least_need
        if np.count_nonzero(chosen) > room:
            chosen &= need >= np.partition(need, -room)[-room]
        chosen[need.argmax()] = True
        chosen |= np.count_nonzero(chosen) > chosen.size / 2
        self._subproblem = self._model = None  # so that two copies are never held at once
        entries, self._chosen = np.flatnonzero(chosen), chosen
        self._subproblem = Subproblem(problem.restricted(entries).compacted(), entries, chosen.size)

    def _solve_chosen(self, problem: Problem, goal: Goal, x: Array, meter: Meter) -> Solution:
        chosen = self._subproblem
        assert chosen is not None
        solution = solve_with_pilot(chosen.under(problem.penalty), goal, x[chosen.entries], meter, self._model)
        self._model = solution.model
        return chosen.expanded(solution)


def _need(problem: Problem, x: Array, ratios: Array) -> Array:
    """How badly each column is needed in the working set."""
    return np.where((x != 0) | (problem.penalty.l1 == 0), np.inf, ratios)


def _unsettled() -> ConvergenceError:
    stronger = advice("ridge", f"a stronger penalty (alpha) with {option('standardize', True)}")
    return ConvergenceError(f"the lasso's choice of terms did not settle in {_MOST_ROUNDS:,} rounds; use {stronger}")


def _next_continuation(ratio: float, support: int) -> float:
    far_too_weak, stride = _LONG_STRIDES if support <= _SMALL_SUPPORT else _SHORT_STRIDES
    return ratio / stride if ratio > far_too_weak else 1.0
