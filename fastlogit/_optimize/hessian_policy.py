"""When Newton's method takes a new Hessian, and in what form.

A cheap Hessian is taken at every step. A dear one is reused until the extra passes have cost about as much as a new
one would. Where there is no room for one, its diagonal stands in.
"""

from __future__ import annotations

import math

from ..backends.protocol import DIAGONAL, GRADIENT, HESSIAN, Order
from .diagonal import DiagonalModel
from .lbfgs import Lbfgs
from .meter import Meter
from .objective import Objective, Point
from .quadratic import QuadraticModel, Step, hessian_model
from .state import Gains, Goal, Pace, State
from .stopping import LONGEST_SPELL, SAFE_MOVE

_AFFORDABLE_AT_FIRST = 7.0  # passes; a dearer Hessian waits until the diagonal has shown itself too slow
_STEPS_AFTER_HESSIAN = 2  # that a new one still needs
_SECOND_DIAGONAL = 5  # steps, by which the curvatures have left those of the start behind
#: Newton's method seldom needs more, unless rounding has blurred them.
MANY_HESSIANS = 20
_CONFIRMED = 0.01  # of the distance that will do; rounding along a tie looks like far less


def first_order(objective: Objective) -> Order:
    return HESSIAN if objective.hessian_cost < _AFFORDABLE_AT_FIRST else DIAGONAL


def first_model(objective: Objective, point: Point) -> QuadraticModel:
    return DiagonalModel(objective, point) if point.hessian is None else hessian_model(objective, point)


def next_order(state: State, goal: Goal) -> Order:
    """How much of the Hessian the next pass should bring."""
    if state.objective.has_cheap_hessian:
        return HESSIAN
    cost, steps, steps_left = state.objective.hessian_cost, state.pace.steps, _steps_left(state, goal)
    if goal.with_hessian and steps_left <= 1:
        return HESSIAN
    if steps >= max(_STEPS_AFTER_HESSIAN, cost / 2) and steps_left + steps / 2 > cost + _STEPS_AFTER_HESSIAN:
        return HESSIAN
    is_due = steps == _SECOND_DIAGONAL or steps % LONGEST_SPELL == 0  # one costs about two passes
    return DIAGONAL if is_due and not state.model.has_hessian else GRADIENT


def _steps_left(state: State, goal: Goal) -> float:
    """At the recent rate. A last pass that brings its own Hessian needs no slack."""
    recent, needed = state.pace.distances, goal.target(state.point) / (1.0 if goal.with_hessian else state.pace.slack)
    if recent[-1] <= needed:
        return 0.0
    if not recent[-1] < recent[0] < math.inf:
        return math.inf
    return math.log(recent[-1] / needed) / math.log(recent[0] / recent[-1]) * (len(recent) - 1)


def moved(state: State, point: Point, gains: Gains) -> State:
    """At a new point: with its Hessian or diagonal if it has one, and otherwise with a BFGS update."""
    objective, model, earlier = state.objective, state.model, state.point
    if point.hessian is not None:
        point = point._replace(root=objective.hessian_root(point)) if model.has_root else point
        return State(objective, point, hessian_model(objective, point), Pace(), gains, state.hessians + 1)
    if point.diagonal is not None:
        is_stuck = point.x is earlier.x
        with_heavy = (is_stuck or state.pace.steps >= LONGEST_SPELL) and _best_order(objective) == DIAGONAL
        model = DiagonalModel(objective, point, with_heavy, Lbfgs() if is_stuck else model.pairs)
    model = model.updated(point.x - earlier.x, point.gradient - earlier.gradient)
    return state._replace(point=point, model=model, gains=gains)


def improved(state: State, meter: Meter) -> Point | None:
    """The same point with more of its Hessian, or None if it has all that there can be."""
    order = _best_order(state.objective)
    is_at_its_best = state.is_exact or (order == DIAGONAL and state.point.diagonal and state.gains.idle_steps)
    return None if is_at_its_best else meter.evaluate(state.objective, state.point.x, order)


def _best_order(objective: Objective) -> Order:
    return HESSIAN if math.isfinite(objective.hessian_cost) else DIAGONAL


def sharpened(state: State, step: Step, goal: Goal, meter: Meter) -> State | None:
    """If rounding has blurred the Hessian, a state with its accurate root. All later Hessians then get one too."""
    objective, point = state.objective, state.point
    if goal.rough or not state.model.is_blurred(point, step):
        return None
    point = point if state.is_exact else meter.evaluate(objective, point.x, HESSIAN)
    sharp = moved(state, point._replace(root=objective.hessian_root(point)), Gains(state.gains.lowest))
    # The root's steps would let rounding choose among a lasso's equal optima, so it must first show a gain.
    return None if not objective.penalty.is_smooth and step.distance < 1 and _confirms(sharp, step, goal) else sharp


def _confirms(sharp: State, blurred: Step, goal: Goal) -> bool:
    step = sharp.model.step(sharp.point)
    is_alike = step.distance <= math.hypot(blurred.distance, _CONFIRMED * goal.target(sharp.point, at_worst=True))
    return is_alike and sharp.objective.largest_move(step.change, sharp.point.x) < SAFE_MOVE
