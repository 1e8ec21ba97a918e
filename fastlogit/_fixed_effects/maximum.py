"""The maximum of the likelihood with fixed effects, or its limit where rows are separated."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from .._design.dataset import Part
from .._design.free import Free
from .._estimate.separation.search import SEPARATED, margins
from .._optimize import newton
from .._optimize.cholesky import Cholesky, square_root
from .._optimize.newton import first_point
from .._optimize.objective import UNMETERED, Goal, Meter, Point, Step
from .._optimize.problem import Problem
from .._optimize.steps.quadratic import QuadraticModel
from .._optimize.stopping import Outcome
from ..backends.arrays import Array
from ..backends.protocol import GRADIENT
from ..backends.rows import Rows
from .equations import Equations, LevelSolver, with_curvatures, with_own_weights
from .panel import Panel, levels_alone
from .within import Reduced

_MOST_STEPS = 300  # separated rows take one for each unit of their log-odds, and the stopping rule may wait for 100
# Conjugate gradients can understate the distance to the optimum, so it is taken this far below the promised one.
_SAFETY = 100
# The share of a step that may be left unsolved. It falls with the distance, as Newton's error does.
_ROUGHEST_STEP = 0.1
# A step can overshoot a level so far that its curvature vanishes, and the equations then cannot be solved. So while
# the optimum is over a standard error away, every row is given this much.
_LEAST_CURVATURE = 1e-8
_STEP_PRECISION = 10  # a step need never be solved more than so many times finer than the distance that ends the fit

# Once a fit is this near the optimum in standard errors, a row that a step still moves so far may be separated.
# So may one that is already so far on its own side.
_NEAR, _RUNNING, _FAR = 0.1, 0.3, 14.0
# Along a separating direction the overlapping rows stay within this of zero, and the others lie well past it.
_TIE = 1e-6
_CLEAR = 1e-2  # the least margin of a row that is taken for separated
_TIE_PRECISION = 1e-9  # to which the overlapping rows' moves are projected out of a direction, and so well under _TIE
_PINNED_GOAL = Goal(1e-5, 1e-3)  # near enough that a row which is not yet far would still show


class Ending(NamedTuple):
    theta: Array
    outcome: Outcome
    solver: LevelSolver
    #: For the source's columns. It moves no row to the wrong side, and some to their own by 1 or more.
    direction: Array | None = None


class ConjugateGradients(QuadraticModel):
    """Newton's step for the slopes and the levels together, solved only as finely as the distance calls for.

    It keeps nothing of earlier points but its preconditioner, which it renews in place.
    """

    name, certifies_afresh, is_solved_afresh = "conjugate-gradient", True, True

    def __init__(self, source: Problem, point: Point, reduced: Reduced, error: float) -> None:
        """No step need be solved to within less than this ``error``."""
        super().__init__(source, point)
        self.solver, self._panel, self._problem, self._error = reduced.solver, reduced.panel, source, error
        self._spent, self._share, self._floor = 0, _ROUGHEST_STEP, 0.0

    def step(self, point: Point) -> Step:
        equations = Equations(self._panel.data.held(with_curvatures, point.x, self._floor))
        if self._spent >= self.solver.cost:  # a new one would have paid for itself by now
            self.solver, self._spent = LevelSolver(self._panel, equations), 0
        precondition = self._preconditioner(point, equations)
        change, error = equations.solve(-point.gradient, precondition, self._error, self._share)
        if not change.any():  # however short the step, it must show whether a far-out row is still on the move
            change, error = equations.solve(-point.gradient, precondition, 0.0, _ROUGHEST_STEP)
        distance = math.sqrt(abs(slope := float(change @ point.gradient)) + error**2)
        self._spent, self._share = self._spent + equations.steps, min(_ROUGHEST_STEP, distance / math.sqrt(point.value))
        self._is_floored, self._floor = bool(self._floor), _LEAST_CURVATURE if distance > 1 else 0.0
        return Step(change, slope, distance)

    def _preconditioner(self, point: Point, equations: Equations) -> Callable[[Array], Array]:
        """After the within transformation, the slopes are nearly orthogonal to the levels.

        A far-out row can leave nothing of the other rows in their Gram matrix, which then needs an accurate root.
        """
        slopes, levels, solver = self._panel.slopes, self._panel.levels, self.solver
        if not self._panel.n_slopes:
            return solver.with_intercept
        if (factor := Cholesky(gram := equations.slope_gram())).is_ill_conditioned():
            products = self._problem.hessian_products(point.x, for_steps=True)
            factor = Cholesky.of_root(square_root(gram, partial(products.among, np.r_[slopes])))
        return lambda rest: np.concatenate([[0.0], factor.solve(rest[slopes]), solver.solve(rest[levels])])

    def certificate(self, point: Point, step: Step, drift: float) -> tuple[Array, float]:
        return step.change, math.inf if self._is_floored else step.distance

    def updated(self, earlier: Point, point: Point) -> Self:
        return self


class _WithoutHessian(Problem):
    hessian_cost = math.inf


def minimise(reduced: Reduced, goal: Goal, meter: Meter) -> Ending:
    ending, panel = _minimise(reduced, goal, meter), reduced.panel
    is_final = ending.direction is not None or ending.outcome == "cut short"
    if is_final or not any(panel.data.map(_has_far_rows, ending.theta)):
        return ending
    # A separated row can be carried so far by other terms that no step sees it. Only far rows can then be separated,
    # so a fit that holds all the others at even odds shows whether any are.
    pinned = reduced.again(reduced.source.derive(_pinned, reduced.to_source(ending.theta)), reduced.rank.is_kept)
    return ending._replace(direction=_minimise(pinned, _PINNED_GOAL, UNMETERED).direction)


def with_slopes_held(reduced: Reduced, theta: Array, goal: Goal) -> Ending:
    """The best effects beside the slopes of ``theta``, starting from its own. No rows may be separated."""
    panel, nothing = reduced.panel, np.empty(0, int)
    held = Reduced.of(panel.derive(_with_slopes_as_offset, theta[panel.slopes]), nothing, nothing)
    ending = _minimise(held, goal, UNMETERED, np.r_[0.0, theta[panel.levels]])
    return ending._replace(theta=np.r_[0.0, theta[panel.slopes], ending.theta[1:]])


def _with_slopes_as_offset(part: Part, slopes: Array) -> Part:
    design = levels_alone(part)
    offset = part.linear_predictor(np.r_[0.0, slopes, np.zeros(design.width - 1)])
    return part.with_rows(replace(part.rows, design=design, offset=offset))


def _minimise(reduced: Reduced, goal: Goal, meter: Meter, start: Array | None = None) -> Ending:
    panel, enough = reduced.panel, goal.acceptable / _SAFETY
    problem = _WithoutHessian(panel.data, Free.of_columns(np.arange(panel.data.width), panel.data.width))
    near = _NEAR * math.sqrt(panel.data.totals.row_weight)

    def separating(point: Point, step: Step) -> Array | None:
        is_suspect = step.distance <= near and any(panel.data.map(_has_running_rows, point.x, step.change))
        return _separating(reduced, point.x, step.change) if is_suspect else None

    goal = Goal(min(goal.distance, enough), enough, most_steps=_MOST_STEPS, separating=separating)
    point = first_point(problem, _start(panel) if start is None else start, GRADIENT, meter)
    steps = ConjugateGradients(problem, point, reduced, goal.distance / _STEP_PRECISION)
    solution = newton.minimise(newton.start_at(problem, point, steps), goal, meter)
    return Ending(solution.x, solution.outcome, steps.solver, solution.direction)


def _start(panel: Panel) -> Array:
    """Even odds, from where Newton's steps fall short. From the overall rate they can overshoot a level wildly."""
    theta = np.zeros(panel.data.width)
    if panel.data.has_offset:
        theta[panel.levels][panel.factors[0]] = -panel.data.add_up(_summed_offset) / panel.data.totals.weight
    return theta


def _summed_offset(part: Part) -> float:
    return float(part.rows.weights() @ part.rows.offset)


def _is_running(part: Part, change: Array) -> Array:
    return np.asarray(margins(part.times(change), *part.comparisons.sides()) > _RUNNING)


def _is_far(part: Part, theta: Array) -> Array:
    return np.asarray(margins(part.linear_predictor(theta), *part.comparisons.sides()) > _FAR)


def _has_running_rows(part: Part, theta: Array, change: Array) -> bool:
    return part.loss.curvature_change(theta, change, False) > _RUNNING and bool(_is_running(part, change).any())


def _has_far_rows(part: Part, theta: Array) -> bool:
    return bool(np.abs(part.linear_predictor(theta)).max() > _FAR and _is_far(part, theta).any())


def _pinned(part: Part, theta: Array) -> Part:
    return part.with_rows(Rows(part.rows.design, np.where(_is_far(part, theta), part.rows.outcome, 0.5)))


def _separating(reduced: Reduced, theta: Array, change: Array) -> Array | None:
    """The part of a step that moves no row but the suspects. Those that it fails to separate are let off in turn."""
    panel, guess = reduced.source, reduced.to_source(change)
    rest = panel.derive(_without_suspects, reduced.to_source(theta), guess)
    for _ in range(_MOST_STEPS):
        if not (n_suspects := panel.data.totals.n_rows - rest.data.totals.n_rows):
            break
        direction = _idle_part(reduced.again(rest, reduced.rank.is_kept), guess) if rest.data.totals.n_rows else guess
        least, most, n_clear = np.array(list(panel.data.map(_judge, direction))).T
        if n_clear.sum() == n_suspects:
            return direction / least.min() if most.max() <= _TIE * min(1.0, least.min()) else None
        if n_clear.sum() > n_suspects:
            return None
        guess, rest = direction, panel.derive(_without_clear, direction)
    return None


def _idle_part(rest: Reduced, guess: Array) -> Array:
    """What is left of a guess once it moves none of these rows. A slope that they can estimate is exactly zero."""
    panel, direction = rest.source, guess.copy()
    direction[panel.slopes] = rest.rank.null_directions @ guess[panel.slopes]
    equations = Equations(panel.data.held(with_own_weights))
    moved = np.r_[0.0, equations.times(direction)[panel.levels]]
    effects = equations.without_slopes().solve(moved, rest.solver.with_intercept, _TIE_PRECISION).solution
    direction[panel.levels] -= effects[1:]
    return direction


def _without_suspects(part: Part, theta: Array, change: Array) -> Part:
    return _counted_once(part, ~(_is_running(part, change) | _is_far(part, theta)))


def _without_clear(part: Part, direction: Array) -> Part:
    return _counted_once(part, margins(part.times(direction), *part.comparisons.sides()) <= _CLEAR)


def _counted_once(part: Part, is_kept: Array) -> Part:
    return part.with_rows(replace(part.rows.take(np.flatnonzero(is_kept)), weight=None))


def _judge(part: Part, direction: Array) -> tuple[float, float, int]:
    """The least margin of the rows that are clear, the most that any other moves, and how many are clear."""
    moves = part.times(direction)
    is_clear = margins(moves, *part.comparisons.sides()) > _CLEAR
    sizes = np.abs(moves)
    return sizes.min(where=is_clear, initial=np.inf), sizes.max(where=~is_clear, initial=0.0), int(is_clear.sum())


class Maximum(NamedTuple):
    whole: Reduced
    overlap: Reduced | None  # the rows that are not separated, if there are any
    ending: Ending
    directions: list[Array]  # for the source's columns. Each separates some of the rows that those before it left

    @property
    def n_overlapping(self) -> int:
        return self.overlap.panel.data.totals.n_rows if self.overlap else 0

    @property
    def is_separated(self) -> Array:
        """A mask of the slopes that all the rows can tell apart, and the overlapping rows cannot."""
        if not self.directions or self.overlap is None:
            return np.asarray(self.whole.rank.is_kept & bool(self.directions))
        return np.asarray(self.whole.rank.is_kept & self.overlap.rank.null_directions.any(axis=1))

    def loss(self) -> float:
        return self.overlap.panel.data.evaluate(self.ending.theta).loss if self.overlap else 0.0


def maximise(whole: Reduced, goal: Goal, meter: Meter) -> Maximum:
    overlap, directions = whole, []
    while (ending := minimise(overlap, goal, meter)).direction is not None:
        directions.append(ending.direction)
        rest = overlap.source.derive(_overlapping_rows, directions[-1])
        if not rest.data.totals.n_rows:
            return Maximum(whole, None, ending, directions)
        if rest.data.totals.n_rows == overlap.source.data.totals.n_rows:  # each round must leave fewer
            return Maximum(whole, overlap, ending._replace(outcome="gave up"), directions[:-1])
        overlap = whole.again(rest, whole.rank.is_kept)
    return Maximum(whole, overlap, ending, directions)


def _overlapping_rows(part: Part, direction: Array) -> Part:
    return part.take(np.flatnonzero(np.abs(part.times(direction)) < SEPARATED))
