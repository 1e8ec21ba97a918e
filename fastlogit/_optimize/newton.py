"""Newton's method with a line search (Nocedal and Wright 2006, chapter 3).

`stopping` says when to stop, and `hessian_policy` when to take a new Hessian.
"""

from __future__ import annotations

import math

import numpy as np

from ..backends.arrays import Array
from ..backends.protocol import GRADIENT, HESSIAN, Order
from . import hessian_policy, stopping
from .line_search import line_search
from .meter import UNMETERED, Meter
from .objective import Goal, Objective, Point, Step
from .plan import log
from .quadratic import QuadraticModel
from .state import Gains, Pace, Solution, State

# Distances from which the rate of convergence is judged. Without a Hessian they are erratic, and it takes more.
_RECENT, _RECENT_IF_ERRATIC = 3, 8


def first_point(objective: Objective, x: Array, order: Order, meter: Meter = UNMETERED) -> Point:
    """Here a value that is not finite is the data's fault, and not that of a step."""
    point = meter.evaluate(objective, x, order)
    if not math.isfinite(point.value):
        raise objective.data.explain()
    return point


def start(
    objective: Objective,
    x: Array,
    model: QuadraticModel | None = None,
    meter: Meter = UNMETERED,
    order: Order = HESSIAN,
) -> State:
    """A ``model`` spares the first Hessian. It may come from a sample, or be carried from another penalty."""
    if model is None:
        return start_at(objective, first_point(objective, x, order, meter))
    point = first_point(objective, x, GRADIENT, meter)
    return State(objective, point, model, Pace(safety_factor=model.safety_factor(0.0)), Gains(point.value))


def start_at(objective: Objective, point: Point, model: QuadraticModel | None = None) -> State:
    """From a point that has its Hessian, or the diagonal. A ``model`` must have been taken there."""
    return State(objective, point, model or hessian_policy.first_model(objective, point), Pace(), Gains(point.value))


def minimise(state: State, goal: Goal, meter: Meter = UNMETERED) -> Solution:
    """The one loop of every fit. The state's quadratic model gives the steps."""
    solution = _iterate(state, goal, meter)
    log.debug("%s, with %s steps at the end", solution.outcome, solution.model and solution.model.name)
    return solution


def _iterate(state: State, goal: Goal, meter: Meter) -> Solution:
    """Find the model's step, stop if the rule says so, search along the step, and update the model.

    A nearly singular Hessian can hide a direction of descent, so it is refined before it may end a fit.
    """
    for iteration in range(goal.most_steps):
        step = state.model.step(state.point)
        if goal.separating and (direction := goal.separating(state.point, step)) is not None:
            return Solution.at(state.point, "converged", model=state.model)._replace(direction=direction)
        verdict = stopping.judge(state, step, goal)
        state = state._replace(pace=_paced(state, verdict))
        is_suspect = verdict.has_arrived or (state.is_exact and state.hessians >= hessian_policy.MANY_HESSIANS)
        if is_suspect and (refined := hessian_policy.refined(state, step, goal, meter)):
            state = refined
        elif verdict.has_arrived:
            return _arrived(state, step, verdict, goal)
        elif state.hessians >= goal.patience:
            break
        elif point := _next_point(state, step, goal, meter, is_first=iteration == 0):
            state = hessian_policy.moved(state, point, stopping.gains_after(state, step, point, goal), goal)
        elif meter.is_spent:
            return Solution.at(state.point, "cut short", model=state.model)
        elif refined := hessian_policy.refined(state, step, goal, meter):
            state = refined
        else:
            return _settled(state, step, goal)
    return Solution.at(state.point, "gave up", model=state.model)


def _paced(state: State, verdict: stopping.Verdict) -> Pace:
    pace, recent = state.pace, _RECENT if state.model.has_hessian else _RECENT_IF_ERRATIC
    return Pace(pace.steps + 1, (*pace.distances, verdict.distance)[-recent:], verdict.safety_factor)


def _next_point(state: State, step: Step, goal: Goal, meter: Meter, is_first: bool) -> Point | None:
    """A better point; failing that, this one with a better model; failing that, None."""
    objective, order, point = state.objective, hessian_policy.next_order(state, goal), None
    if not stopping.has_stalled(state, step, goal):
        length = objective.first_guess_length(state.point, step.change, step.slope) if is_first else 1.0
        point = line_search(objective, state.point, step, order, length, meter)
    if point is None:
        return None if meter.is_spent else hessian_policy.improved(state, meter)
    meter.steps_left -= 1
    lost_hessian = order == HESSIAN and point.hessian is None  # it came with the full step, which was too long
    return meter.evaluate(objective, point.x, order) if lost_hessian and not meter.is_spent else point


def _arrived(state: State, step: Step, verdict: stopping.Verdict, goal: Goal) -> Solution:
    """A short, exact Newton step is taken on trust. Any other could throw a far-out row to the wrong side."""
    point, penalty, is_proved = state.point, state.objective.penalty, stopping.proves_existence(state, verdict)
    solution = Solution.at(
        point, "proved" if is_proved else "converged", verdict.target or goal.target(point), state.model
    )
    # A rough fit measures no move. Only a lasso's takes the step, which shows the coefficients that are zero.
    is_trusted = not penalty.is_smooth if goal.rough else verdict.move < stopping.SAFE_MOVE
    if not ((state.is_exact or state.model.is_solved_afresh) and is_trusted):
        return solution
    loss_gradient = point.gradient - penalty.add_gradient(np.zeros(point.x.size), point.x)
    loss = point.loss + loss_gradient @ step.change - step.slope / 2
    return solution._replace(x=point.x + step.change, loss=float(loss))


def _settled(state: State, step: Step, goal: Goal) -> Solution:
    """No step helps and no better model can be had, so only rounding is in the way."""
    distance = stopping.final_distance(state, step, goal)
    is_near = distance <= goal.target(state.point, at_worst=True)
    return Solution.at(state.point, "converged" if is_near else "gave up", distance, state.model)
