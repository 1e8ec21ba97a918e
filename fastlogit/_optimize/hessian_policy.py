"""When Newton's method takes a new Hessian, and in what form.

A cheap Hessian is taken at every step. A costly one is reused until the extra passes have cost about as much as a new
one would. Until then, or where there is no room for one, quasi-Newton steps do without.
"""

from __future__ import annotations

import math

import numpy as np

from ..backends.protocol import DIAGONAL, GRADIENT, HESSIAN, Order
from .costs import CHEAP_HESSIAN
from .hessian_free import first_steps
from .meter import Meter
from .objective import Goal, Objective, Point, Step
from .plan import log
from .problem import Problem
from .quadratic import QuadraticModel, hessian_model
from .state import Gains, Pace, State
from .stopping import SAFE_MOVE

_STEPS_AFTER_HESSIAN = 2  # a fit needs about this many more steps even with a new Hessian
#: Newton's method seldom needs more Hessians, unless rounding has spoilt them.
MANY_HESSIANS = 20
# A refined Hessian must add this share of the acceptable distance. Rounding among equal optima adds far less.
_CONFIRMED = 0.01


def _price(objective: Objective, sharers: float) -> float:
    """The passes that a Hessian must save in this fit."""
    return objective.hessian_cost * (1 if objective.has_bulky_hessian else 1 / sharers)


def first_model(objective: Objective, point: Point) -> QuadraticModel:
    if point.hessian is not None:
        return hessian_model(objective, point)
    return first_steps(_problem(objective), point)


def _problem(objective: Objective) -> Problem:
    assert isinstance(objective, Problem)  # other objectives always have a Hessian
    return objective


def next_order(state: State, goal: Goal) -> Order:
    """How much of the Hessian the next pass should bring."""
    in_passes = state.model.step_cost and state.model.step_cost / _problem(state.objective).shape.pass_cost
    if state.objective.hessian_cost < CHEAP_HESSIAN * (1 + in_passes):
        return HESSIAN
    cost = _price(state.objective, math.sqrt(goal.sharers))  # the old one would serve the others too, if less well
    steps, steps_left = state.pace.steps, _steps_left(state, goal)
    if goal.with_hessian and steps_left <= 1:
        return HESSIAN
    # Wait until the steps so far have cost half a Hessian. Then compute one if the steps that are left would cost more.
    # Slow fits tend to slow further, so half of the steps so far are added to that forecast.
    if steps >= max(_STEPS_AFTER_HESSIAN, cost / 2) and steps_left + steps / 2 > cost + _STEPS_AFTER_HESSIAN:
        return HESSIAN
    if state.model.has_hessian:
        return GRADIENT
    is_due = state.pace.is_stale or state.model.is_due(_problem(state.objective), state.point, steps, steps_left)
    return DIAGONAL if is_due else GRADIENT


def _steps_left(state: State, goal: Goal) -> float:
    """The steps to the goal, at the recent rate. A last pass that brings its own Hessian needs no safety factor."""
    recent, target = state.pace.distances, goal.target(state.point)
    is_plain = goal.with_hessian or state.pace.is_stale
    needed = target / (1.0 if is_plain else state.pace.safety_factor)
    if not (state.model.has_hessian or np.any(state.objective.penalty.curvature) or goal.rough):
        # A lasso's duality gap falls only as fast as the distance, and not as its square.
        needed = min(needed, target * (target / math.sqrt(state.point.value)))
    if recent[-1] <= needed:
        return 0.0
    if not recent[-1] < recent[0] < math.inf:
        return math.inf
    return math.log(recent[-1] / needed) / math.log(recent[0] / recent[-1]) * (len(recent) - 1)


def moved(state: State, point: Point, gains: Gains, goal: Goal) -> State:
    """The state at a new point. Its model is the point's Hessian or diagonal, or else the old one, updated."""
    objective, model, earlier = state.objective, state.model, state.point
    if point.hessian is not None:
        if not model.has_hessian:
            log.debug("a Hessian after %d steps without one, as the steps ahead repay it", state.pace.steps)
        point = point._replace(root=objective.hessian_root(point)) if model.has_root else point
        return State(objective, point, hessian_model(objective, point), Pace(), gains, state.hessians + 1)
    if point.diagonal is not None:
        is_stuck = point.x is earlier.x
        model = model.renewed(_problem(objective), point, state.pace.steps, _steps_left(state, goal), is_stuck)
        state = state._replace(pace=state.pace._replace(safety_factor=1.0))
    return state._replace(point=point, model=model.updated(earlier, point), gains=gains)


def improved(state: State, meter: Meter) -> Point | None:
    """The same point with more of its Hessian, or None if it has all that there can be."""
    order = _best_order(state.objective)
    is_at_its_best = state.is_exact or (order == DIAGONAL and state.point.diagonal and state.gains.idle_steps)
    return None if is_at_its_best else meter.evaluate(state.objective, state.point.x, order)


def _best_order(objective: Objective) -> Order:
    return HESSIAN if math.isfinite(objective.hessian_cost) else DIAGONAL


def refined(state: State, step: Step, goal: Goal, meter: Meter) -> State | None:
    """If the Hessian is nearly singular, a state with its accurate root, or else None. All later ones get roots."""
    objective, point = state.objective, state.point
    if goal.rough or not state.model.is_near_singular(point, step):
        return None
    log.debug("an accurate root of the Hessian, as it is nearly singular")
    point = point if state.is_exact else meter.evaluate(objective, point.x, HESSIAN)
    rooted = moved(state, point._replace(root=objective.hessian_root(point)), Gains(state.gains.lowest), goal)
    # The root's steps would let rounding choose among a lasso's equal optima, so it must first show a gain.
    may_be_tied = not objective.penalty.is_smooth and step.distance < 1
    return None if may_be_tied and _confirms(rooted, step, goal) else rooted


def _confirms(rooted: State, earlier: Step, goal: Goal) -> bool:
    """Whether the root finds no more to gain than the plain Hessian did."""
    step = rooted.model.step(rooted.point)
    is_alike = step.distance <= math.hypot(earlier.distance, _CONFIRMED * goal.target(rooted.point, at_worst=True))
    return is_alike and rooted.objective.curvature_change(rooted.point.x, step.change, True) < SAFE_MOVE
