"""Newton's method with a line search (Nocedal and Wright 2006, chapter 3).

The line search comes first, then the policy for when to take a new Hessian, and then the loop. `stopping.py` says when
to stop.
"""

from __future__ import annotations

import math

import numpy as np

from ..backends.arrays import Array
from ..backends.protocol import DIAGONAL, GRADIENT, HESSIAN, Order
from . import stopping
from .objective import CHEAP_HESSIAN, UNMETERED, Goal, Meter, Objective, Point, Step
from .plan import log
from .problem import Problem
from .steps.quadratic import QuadraticModel, hessian_model
from .steps.quasi_newton import first_steps
from .stopping import SAFE_MOVE, Gains, Pace, Solution, State

#: The share of the objective that rounding may add to it. Linear predictors that cancel lose far more than one bit.
ROUNDING = 1e-11
_DETERMINANT_ROUNDING = 1e-5  # Firth's objective has the logarithm of pivots that may have lost ten digits
# Halving a step so often leaves less of it than float64 can hold.
_MOST_TRIALS = 60
_ARMIJO = 1e-4  # the share of the promised fall that must come true; the usual choice
_WOLFE = 0.8  # of the first slope, the most that may remain with its sign turned (Hager and Zhang 2005)
# Each trial keeps a share of the step between these, so that it neither vanishes nor shrinks too slowly.
_LEAST_SHARE, _MOST_SHARE = 1e-6, 0.7
_LEAST_PARABOLIC_SHARE = 0.1  # a step that ends in an exponential wall has a parabola whose minimum is far too near
_AT_THE_WALL = 0.9  # of a step, where a far-out row turned wrong only at the very end


def line_search(
    objective: Objective, point: Point, step: Step, order: Order, length: float, meter: Meter
) -> Point | None:
    """A better point, or None if there is none to be had or no pass left to look with."""
    rounding = ROUNDING * abs(point.value) + (0.0 if objective.is_convex else _DETERMINANT_ROUNDING)
    for _ in range(_MOST_TRIALS):
        if meter.is_spent:
            return None
        change = step.change if length == 1 else length * step.change
        trial = meter.evaluate(objective, point.x + change, order)
        rise = trial.value - point.value
        if rise <= _ARMIJO * length * step.slope:
            return trial
        slope = float(trial.gradient @ step.change) + objective.penalty.l1_change(point.x, change) / length
        # Near the optimum the fall is lost in rounding, but the slope still shows a step that was not too long.
        if rise <= rounding and (slope <= -_WOLFE * step.slope or _is_negligible(point, step)):
            return trial
        # Where columns cancel, rounding is greater still. But a convex objective that is still falling has fallen.
        if slope <= 0 and objective.is_convex and math.isfinite(rise):
            return trial
        length *= _shrinkage(rise / length, step.slope, slope)
        order = order if objective.has_cheap_hessian else GRADIENT  # do not pay again for what may be thrown away
    return None


def _is_negligible(point: Point, step: Step) -> bool:
    """Whether an exact Newton step gains so little that even its slope is rounding."""
    return point.hessian is not None and -step.slope < ROUNDING**2 * abs(point.value)


def _shrinkage(mean_slope: float, first_slope: float, last_slope: float) -> float:
    """The nearer of two minima: a parabola's, and that of two straight lines, as after a wild overshoot."""
    if not math.isfinite(mean_slope + last_slope):
        return _LEAST_SHARE
    if last_slope <= first_slope:
        return 0.5
    turn = last_slope - first_slope
    parabola, lines = -first_slope / turn, (last_slope - mean_slope) / turn
    if lines > _AT_THE_WALL:
        return _AT_THE_WALL
    share = min(max(parabola, _LEAST_PARABOLIC_SHARE), lines) if lines > -_LEAST_SHARE else parabola
    return min(max(share, _LEAST_SHARE), _MOST_SHARE)


# When Newton's method takes a new Hessian, and in what form.
#
# A cheap Hessian is taken at every step. A costly one is reused until the extra passes have cost about as much as a new
# one would. Until then, or where there is no room for one, quasi-Newton steps do without.

_STEPS_AFTER_HESSIAN = 2  # a fit needs about this many more steps even with a new Hessian
#: Newton's method seldom needs more Hessians, unless rounding has spoilt them.
MANY_HESSIANS = 20
# A refined Hessian must add this share of the acceptable distance. Rounding among equal optima adds far less.
_CONFIRMED = 0.01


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
    cost = state.objective.hessian_cost / math.sqrt(goal.sharers)  # the old one would serve them too, if less well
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
    order: Order = HESSIAN if math.isfinite(state.objective.hessian_cost) else DIAGONAL
    is_at_its_best = state.is_exact or (order == DIAGONAL and state.point.diagonal and state.gains.idle_steps)
    return None if is_at_its_best else meter.evaluate(state.objective, state.point.x, order)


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


# Distances from which the rate of convergence is judged. Without a Hessian they are erratic, and it takes more.
_RECENT, _RECENT_IF_ERRATIC = 3, 8
# Passes for a Hessian, and the steps that are tried in place of refining it, which can take most of a lasso's time.
_COSTLY_TO_REFINE, _CLOSING_STEPS = 50, 5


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
    return State(objective, point, model or first_model(objective, point), Pace(), Gains(point.value))


def minimise(state: State, goal: Goal, meter: Meter = UNMETERED) -> Solution:
    """The one loop of every fit. The state's quadratic model gives the steps."""
    solution = _iterate(state, goal, meter)
    n_rows, name = state.objective.data.totals.n_rows, solution.model and solution.model.name
    log.debug("on %d rows: %s, with %s steps at the end", n_rows, solution.outcome, name)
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
        if verdict.has_arrived and (confirmed := _confirmed_by_gap(state, step, goal, meter)):
            return confirmed
        is_suspect = verdict.has_arrived or (state.is_exact and state.hessians >= MANY_HESSIANS)
        if is_suspect and (rooted := refined(state, step, goal, meter)):
            state = rooted
        elif verdict.has_arrived:
            return _arrived(state, step, verdict, goal)
        elif state.hessians >= goal.patience:
            break
        elif point := _next_point(state, step, goal, meter, is_first=iteration == 0):
            state = moved(state, point, stopping.gains_after(state, step, point, goal), goal)
        elif meter.is_spent:
            return Solution.at(state.point, "cut short", model=state.model)
        elif rooted := refined(state, step, goal, meter):
            state = rooted
        else:
            return _settled(state, step, goal)
    return Solution.at(state.point, "gave up", model=state.model)


def _confirmed_by_gap(state: State, step: Step, goal: Goal, meter: Meter) -> Solution | None:
    """Where a Hessian is costly to refine, a few more steps may close the duality gap, which needs none."""
    objective, point, model = state.objective, state.point, state.model
    if goal.rough or not objective.penalty.ensures_optimum or objective.hessian_cost < _COSTLY_TO_REFINE:
        return None
    if not model.is_near_singular(point, step):
        return None
    for _ in range(_CLOSING_STEPS):
        if meter.is_spent or (closer := line_search(objective, point, step, DIAGONAL, 1.0, meter)) is None:
            return None
        if closer.diagonal is not None:
            trial = start_at(objective, closer)
            if (verdict := stopping.judge(trial, last := trial.model.step(closer), goal)).has_arrived:
                return _arrived(trial, last, verdict, goal)._replace(model=model)
        point, model = closer, model.updated(point, closer)
        step = model.step(point)
    return None


def _paced(state: State, verdict: stopping.Verdict) -> Pace:
    pace, recent = state.pace, _RECENT if state.model.has_hessian else _RECENT_IF_ERRATIC
    return Pace(pace.steps + 1, (*pace.distances, verdict.distance)[-recent:], verdict.safety_factor)


def _next_point(state: State, step: Step, goal: Goal, meter: Meter, is_first: bool) -> Point | None:
    """A better point; failing that, this one with a better model; failing that, None."""
    objective, order, point = state.objective, next_order(state, goal), None
    if not stopping.has_stalled(state, step, goal):
        length = objective.first_step_length(state.point, step) if is_first else 1.0
        point = line_search(objective, state.point, step, order, length, meter)
    if point is None:
        return None if meter.is_spent else improved(state, meter)
    meter.steps_left -= 1
    lost_hessian = order == HESSIAN and point.hessian is None  # it came with the full step, which was too long
    return meter.evaluate(objective, point.x, order) if lost_hessian and not meter.is_spent else point


def _arrived(state: State, step: Step, verdict: stopping.Verdict, goal: Goal) -> Solution:
    """A short, exact Newton step is taken on trust. Any other could throw a far-out row to the wrong side."""
    point, penalty, is_proved = state.point, state.objective.penalty, stopping.proves_existence(state, verdict)
    distance = verdict.target or goal.target(point)
    solution = Solution.at(point, "proved" if is_proved else "converged", distance, state.model)
    # A rough fit measures no move. Only a lasso's takes the step, which shows the coefficients that are zero.
    is_trusted = not penalty.is_smooth if goal.rough else verdict.move < stopping.SAFE_MOVE
    if not (state.takes_newton_steps and is_trusted):
        return solution
    loss_gradient = point.gradient - penalty.add_gradient(np.zeros(point.x.size), point.x)
    loss = point.loss + loss_gradient @ step.change - step.slope / 2
    return solution._replace(x=point.x + step.change, loss=float(loss))


def _settled(state: State, step: Step, goal: Goal) -> Solution:
    """No step helps and no better model can be had, so only rounding is in the way."""
    distance = stopping.final_distance(state, step, goal)
    is_near = distance <= goal.target(state.point, at_worst=True)
    return Solution.at(state.point, "converged" if is_near else "gave up", distance, state.model)
