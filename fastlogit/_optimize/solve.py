"""The default solver: learn what can be learnt from a few rows or columns, then finish on them all."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..backends.arrays import Array
from ..backends.protocol import GRADIENT
from . import row_space
from .meter import UNMETERED, Meter
from .newton import first_point
from .pilot import solve_with_pilot
from .problem import Problem
from .quadratic import QuadraticModel
from .state import Goal, Solution
from .subproblem import Subproblem, repacked
from .working_sets import FIRST_WORKING_SET, WorkingSets
import os
K=lambda n,v: float(os.environ.get(n,v))
_MOST_SHARERS = K("SH",3)  # fits along a path that one Hessian serves well
_USUAL_PASSES = 20  # of a wide ridge; a row space that costs more waits until the fit has taken as many as it costs
_FINER = 1e-3  # the distance in the row space, as a share of the goal's, since a duality gap must then confirm it
_SMOOTH_STRIDE = K("SS",2.0)  # the greatest ratio of two penalties between which a path is taken to be straight


def solve(problem: Problem, goal: Goal, x: Array | None = None, meter: Meter = UNMETERED) -> Solution:
    return Solver().solve(problem, goal, x, meter)


class _Visit(NamedTuple):
    strength: float  # its logarithm
    x: Array


class Solver:
    """For so many ``fits`` of one problem, under ever weaker strengths of one penalty. They share their work."""

    def __init__(self, fits: int = 1) -> None:
        self._fits, self._visits, self._working_sets = fits, list[_Visit](), WorkingSets()
        self._packed: Subproblem | None = None
        self._row_space: row_space.RowSpace | None = None
        self._model: QuadraticModel | None = None

    def solve(self, problem: Problem, goal: Goal, x: Array | None = None, meter: Meter = UNMETERED) -> Solution:
        """``x`` starts the first fit. Later ones start from the earlier."""
        if not problem.free.size:
            point = first_point(problem, np.empty(0), GRADIENT, meter)
            return Solution.at(point._replace(hessian=np.empty((0, 0))), "proved")
        if not problem.penalty.ensures_optimum:
            return solve_with_pilot(problem, goal, x, meter)
        packed = self._packed = self._packed or repacked(problem, self._fits)
        problem, goal = packed.under(problem.penalty), goal._replace(sharers=min(self._fits, _MOST_SHARERS))
        strength = float(np.log(np.max(problem.penalty.curvature + problem.penalty.l1)))
        x = _extrapolated(self._visits, strength) if self._visits else x if x is None else x[packed.entries]
        solution = self._solve_penalised(problem, goal, x, meter)
        self._visits = [*self._visits[-1:], _Visit(strength, solution.x)]
        return packed.expanded(solution)

    def _solve_penalised(self, problem: Problem, goal: Goal, x: Array | None, meter: Meter) -> Solution:
        if not problem.penalty.is_smooth and problem.free.size > FIRST_WORKING_SET:
            return self._working_sets.solve(problem, goal, problem.null_point() if x is None else x, meter)
        if not meter.is_limited and (cost := row_space.cost(problem)) < math.inf:
            return self._solve_wide(problem, goal, x, meter, cost)
        solution = solve_with_pilot(problem, goal, x, meter, self._model)
        self._model = solution.model
        return solution

    def _solve_wide(self, problem: Problem, goal: Goal, x: Array | None, meter: Meter, cost: float) -> Solution:
        """The row space gives only a start. The whole problem has the last word."""
        if self._row_space is None and cost > _USUAL_PASSES * self._fits:
            solution = solve_with_pilot(problem, goal._replace(most_steps=int(cost)), x, meter)
            if solution.outcome != "gave up":
                return solution
            x = solution.x
        space = self._row_space = self._row_space or row_space.RowSpace.of(problem)
        if space is not None:
            finer = goal._replace(distance=goal.distance * _FINER, gap=goal.gap * _FINER**2, rough=True)
            x = space.expand(solve_with_pilot(space.under(problem), finer, None if x is None else space.reduce(x)).x)
        return solve_with_pilot(problem, goal, x, meter)


def _extrapolated(visits: list[_Visit], strength: float) -> Array:
    """Along the line through the last two solutions. A coefficient that it would take past zero stays there."""
    earlier, last = visits[0], visits[-1]
    stride, next_stride = earlier.strength - last.strength, last.strength - strength
    if not 0 < next_stride <= min(2 * stride, math.log(_SMOOTH_STRIDE)):
        return last.x
    x = last.x + next_stride / stride * (last.x - earlier.x)
    return np.where(x * last.x > 0, x, 0.0)
