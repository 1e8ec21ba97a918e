"""The default solver: learn what can be learnt from a few rows or columns, then finish on them all."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ..backends.arrays import Array
from ..backends.protocol import GRADIENT
from .newton import first_point
from .objective import UNMETERED, Goal, Meter
from .plan import logged, plan
from .problem import Problem
from .reductions.copies import RowSpace, Subproblem, repacked
from .reductions.pilot import solve_with_pilot
from .reductions.working_sets import WorkingSets
from .steps.quadratic import QuadraticModel
from .stopping import Solution

# A Hessian serves the fits whose penalties are within this ratio of its own, up to so many.
_SHARED_RATIO, _MOST_SHARERS = 1.5, 6
_FINER = 1e-3  # the distance in the row space, as a share of the goal's, since a duality gap must then confirm it
_SMOOTH_STRIDE = 20.0  # the greatest ratio of two penalties between which a path is taken to be straight


def solve(problem: Problem, goal: Goal, x: Array | None = None, meter: Meter = UNMETERED) -> Solution:
    return Solver().solve(problem, goal, x, meter)


class Solver:
    """For fits of one problem whose penalties are in proportion to these falling ``strengths``. They share work."""

    def __init__(self, strengths: Sequence[float] = (1.0,)) -> None:
        self._strengths, self._done, self._working_sets = np.array(strengths), 0, WorkingSets()
        self._latest: list[Array] = []  # the last two solutions
        self._packed: Subproblem | None = None
        self._row_space: RowSpace | None = None
        self._model: QuadraticModel | None = None

    def solve(self, problem: Problem, goal: Goal, x: Array | None = None, meter: Meter = UNMETERED) -> Solution:
        """``x`` starts the first fit. Later ones start from the earlier."""
        if not problem.free.size:
            point = first_point(problem, np.empty(0), GRADIENT, meter)
            return Solution.at(point._replace(hessian=np.empty((0, 0))), "proved")
        if not problem.penalty.ensures_optimum:
            return solve_with_pilot(problem, goal, x, meter)
        ahead = self._strengths[self._done :] / self._strengths[self._done]
        goal = goal._replace(sharers=min(int(np.count_nonzero(ahead * _SHARED_RATIO > 1)), _MOST_SHARERS))
        packed = self._packed = self._packed or repacked(problem, plan(problem.shape, goal, fits=ahead.size), ahead[-1])
        if self._latest:
            x = self._extrapolated()
        elif x is not None:
            x = x[packed.entries]
        solution = self._solve_penalised(packed.under(problem.penalty), goal, x, meter)
        self._latest, self._done = [*self._latest[-1:], solution.x], self._done + 1
        return packed.expanded(solution)

    def _solve_penalised(self, problem: Problem, goal: Goal, x: Array | None, meter: Meter) -> Solution:
        route = logged(plan(problem.shape, goal, fits=self._strengths.size, is_steered=meter.is_limited), problem.shape)
        if route.reduction == "working sets":
            return self._working_sets.solve(problem, goal, problem.null_point() if x is None else x, meter)
        if route.trial and self._row_space is None:
            solution = solve_with_pilot(problem, goal._replace(most_steps=route.trial), x, meter)
            if solution.outcome != "gave up":
                return solution
            x = solution.x
        if route.reduction == "row space":  # it gives only a start, and the whole problem has the last word
            return solve_with_pilot(problem, goal, self._in_row_space(problem, goal, x), meter)
        solution = solve_with_pilot(problem, goal, x, meter, self._model, route)
        self._model = solution.model
        return solution

    def _in_row_space(self, problem: Problem, goal: Goal, x: Array | None) -> Array | None:
        if (space := self._row_space or RowSpace.of(problem)) is None:
            return x
        self._row_space = space
        finer = goal._replace(distance=goal.distance * _FINER, gap=goal.gap * _FINER**2, rough=True)
        return space.expand(solve_with_pilot(space.under(problem), finer, None if x is None else space.reduce(x)).x)

    def _extrapolated(self) -> Array:
        """Along the line through the last two solutions. A coefficient that it would take past zero stays there."""
        if self._done < 2:
            return self._latest[-1]
        earlier, last = self._latest
        stride, next_stride = -np.diff(np.log(self._strengths[self._done - 2 : self._done + 1]))
        if not 0 < next_stride <= min(2 * stride, math.log(_SMOOTH_STRIDE)):
            return last
        x = last + next_stride / stride * (last - earlier)
        return np.where(x * last > 0, x, 0.0)
