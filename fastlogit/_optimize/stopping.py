"""The stopping rule of Newton's method.

A fit stops on a bound for its distance to the optimum in standard errors, so the units of the data and the rarity
of events have no say in the accuracy. Only a rough fit, which starts another, stops on an estimate.

That distance is the Newton decrement of the summed loss. A model that was taken elsewhere, or from a sample, still
bounds it: other rows only add curvature, and the family bounds how far a step can change any row's curvature. That
bound is called the step's *move*, as for the logit it is the largest change in a linear predictor.
"""

from __future__ import annotations

import math
from typing import Literal, NamedTuple, TypeAlias

from ..backends.arrays import Array
from .objective import Goal, Objective, Point, Step
from .preconditioners.choice import LONGEST_SPELL
from .steps.quadratic import QuadraticModel

#: "proved" also shows that a finite optimum exists. "cut short" is by the caller's limit on passes or steps.
Outcome: TypeAlias = Literal["proved", "converged", "cut short", "gave up"]


class Pace(NamedTuple):
    """How the steps since the latest Hessian have gone."""

    steps: int = 0
    distances: tuple[float, ...] = ()  # the latest few that were apparent
    safety_factor: float = 1.0  # the most times that the true distance may be the apparent one

    @property
    def is_stale(self) -> bool:
        """Whether the model has proved too old to bound the distance at all."""
        return self.safety_factor == math.inf


class Gains(NamedTuple):
    """What `stopping.has_stalled` goes by."""

    lowest: float  # value of the objective so far
    closest: float = math.inf  # the model's distance at the latest gain
    idle_steps: int = 0  # since then
    has_restarted: bool = False  # with a new preconditioner and no pairs, since then


class State(NamedTuple):
    objective: Objective
    point: Point
    model: QuadraticModel
    pace: Pace
    gains: Gains
    hessians: int = 0  # taken since the start

    @property
    def is_exact(self) -> bool:
        """Whether the model is the Hessian at this very point."""
        return self.point.hessian is not None

    @property
    def takes_newton_steps(self) -> bool:
        return self.is_exact or self.model.is_solved_afresh


class Solution(NamedTuple):
    point: Point  # the last one evaluated
    x: Array  # at most one tiny step on from it
    loss: float
    outcome: Outcome
    distance: float = math.inf  # from the optimum at most, in standard errors
    model: QuadraticModel | None = None  # with `x`, a start for a similar objective: see `newton.start`
    direction: Array | None = None  # see `Goal.separating`

    @classmethod
    def at(
        cls, point: Point, outcome: Outcome, distance: float = math.inf, model: QuadraticModel | None = None
    ) -> Solution:
        return cls(point, point.x, point.loss, outcome, distance, model)


#: An exact Newton step that has a move under 1 proves that a finite optimum exists: the residuals
#: that it predicts keep their signs and are orthogonal to X. Separated rows move by about 1, so ask for half.
SAFE_MOVE = 0.5
# Standard errors come from the Hessian one step short of the optimum. That step may change them by half of this.
_STEADY_MOVE = 1e-3
_LARGEST_DRIFT = 100.0  # a cap that keeps exp(drift) finite; a bound so inflated is never met anyway
# A Newton step about squares the distance. So under _ONE_STEP_AWAY * sqrt(target), it is worth a pass to check whether
# one more step will do. That step must also move no row by more than _LAST_MOVE.
_ONE_STEP_AWAY, _LAST_MOVE = 5, 0.1
# A duality gap is worked out once the model's distance is within so many targets. It may be so many times looser.
_GAP_IN_SIGHT, _LOOSEST = 30, 1e12
# After that its last looseness is believed, to within so many times, for so many steps.
_GAP_SWAY, _GAP_SPELL = 4, 5
# Once the model is within this share of the goal, a gap need only be acceptable, if a Hessian costs so many passes.
_FAR_INSIDE, _COSTLY_HESSIAN = 1e-3, 50

# The share of the objective that counts as a gain. Near the optimum, rounding in the rows can pass for more.
_LEAST_FALL, _LEAST_FALL_NEARBY = 1e-14, 1e-10
_NEARER = 0.8  # a distance that falls to this share is a gain too
_IDLE_STEPS = 5  # with no gain, after which only rounding is left
_IDLE_SHARE = 0.25  # of the steps so far: the slower a fit, the longer its spells
# Newton's method moves a row that is all but certain by 1 a step. After this many, the row no longer counts.
_LONGEST_WALK = 100


class Verdict(NamedTuple):
    has_arrived: bool  # within its target, which the solution then reports as its distance
    distance: float  # by the model, before any check that its curvature still holds
    safety_factor: float  # the most times that the true distance may be that
    move: float = math.inf  # of the step to the optimum, if it was measured
    target: float | None = None  # what it is within, if rounding made that other than the goal's


def judge(state: State, step: Step, goal: Goal) -> Verdict:
    """Whether the goal is met at the state's point, or will be once an exact ``step`` is taken."""
    target, safety_factor = goal.target(state.point), state.pace.safety_factor
    distance = step.distance
    if not state.model.has_hessian and not goal.rough:
        return _judge_by_gap(state, step, goal)
    may_do_without_errors = state.is_exact and not goal.with_errors and not goal.rough
    if may_do_without_errors and target < distance < _ONE_STEP_AWAY * math.sqrt(target) < 1:
        # An exact step leaves at most its own length times the most that it moves a row.
        move = state.objective.curvature_change(state.point.x, step.change)
        return Verdict(move <= min(target / distance, _LAST_MOVE), distance, safety_factor, move)
    seems_near = distance * safety_factor <= target and (state.is_exact or not goal.with_hessian)
    if goal.rough or not seems_near:
        return Verdict(seems_near, distance, safety_factor)
    bound, safety_factor, move = _distance_bound(state, step, _longest_move(goal))
    return Verdict(bound <= target, distance, safety_factor, move)


def _judge_by_gap(state: State, step: Step, goal: Goal) -> Verdict:
    """The gap costs no pass until it seems small enough. If it then proves not to be, the model is too old to tell."""
    target, pace = goal.target(state.point), state.pace
    if goal.with_hessian or step.distance > _GAP_IN_SIGHT * goal.target(state.point, at_worst=True):
        return Verdict(False, step.distance, 1.0)
    if _is_at_rounding(state, step, goal):
        target = goal.target(state.point, at_worst=True)
    if pace.steps % _GAP_SPELL and _GAP_SWAY * target < step.distance * pace.safety_factor < math.inf:
        return Verdict(False, step.distance, pace.safety_factor)
    if (gap := state.model.likely_bound(state.point, step)) > target:
        return Verdict(False, step.distance, gap / step.distance if gap < _LOOSEST * step.distance else _LOOSEST)
    bound, _, move = _distance_bound(state, step, SAFE_MOVE)
    return Verdict(bound <= target, step.distance, math.inf, move, target)


def _is_at_rounding(state: State, step: Step, goal: Goal) -> bool:
    """A lasso's gap is only as small as its gradient, whose rounding can keep it from showing the finest goal.

    Columns that cancel can do the same to a ridge's, which then wanders in and out of what is acceptable.
    """
    if state.gains.idle_steps >= LONGEST_SPELL and state.objective.hessian_cost == math.inf:
        return True
    is_far_inside = step.distance < _FAR_INSIDE * goal.target(state.point)
    return is_far_inside and state.objective.hessian_cost > _COSTLY_HESSIAN


def proves_existence(state: State, verdict: Verdict) -> bool:
    return state.is_exact and verdict.move < SAFE_MOVE and not state.model.is_ill_conditioned()


def gains_after(state: State, step: Step, point: Point, goal: Goal) -> Gains:
    """The record of gains after a move to ``point``. A step with no gain adds to the idle ones."""
    lowest, closest, idle_steps, has_restarted = state.gains
    least_fall = _LEAST_FALL_NEARBY if _is_acceptable(state, goal) and not goal.rough else _LEAST_FALL
    if point.value < lowest - least_fall * abs(point.value) or step.distance < _NEARER * closest:
        return Gains(min(lowest, point.value), step.distance)
    if point.x is state.point.x and point.diagonal is not None and not has_restarted:
        return Gains(lowest, closest, min(idle_steps + 1, LONGEST_SPELL), True)  # so that the new model is tried
    return Gains(min(lowest, point.value), closest, idle_steps + 1, has_restarted)


def has_stalled(state: State, step: Step, goal: Goal) -> bool:
    """Whether more steps under this model would gain nothing."""
    idle_steps = state.gains.idle_steps
    if not state.model.has_hessian:  # be more patient where there is no Hessian to turn to
        if math.isfinite(state.objective.hessian_cost):
            return idle_steps >= LONGEST_SPELL
        return idle_steps >= max(2 * LONGEST_SPELL, _IDLE_SHARE * state.pace.steps)
    if not _IDLE_STEPS <= idle_steps < _LONGEST_WALK:
        return idle_steps >= _LONGEST_WALK
    # A step that gains nothing that shows may still be moving a far-out row out of the way.
    if not state.takes_newton_steps:
        return True
    return _is_acceptable(state, goal) and _is_short(state, step.change, _longest_move(goal))[0]


def final_distance(state: State, step: Step, goal: Goal) -> float:
    """A bound on the distance, for a fit that only rounding keeps from its goal."""
    # After so long a walk, no far-out row can be hiding anything from an exact Newton step.
    has_walked = state.gains.idle_steps >= _LONGEST_WALK and state.takes_newton_steps
    return step.distance if goal.rough or has_walked else _distance_bound(state, step, SAFE_MOVE)[0]


def _distance_bound(state: State, step: Step, longest_move: float) -> tuple[float, float, float]:
    """How far off the optimum could be, or infinity; then the safety factor and the move, as in a `Verdict`."""
    model, drift = state.model, _drift(state)
    change, bound = model.certificate(state.point, step, drift)
    is_short, move = _is_short(state, change, longest_move / (model.overstatement * math.exp(drift)))
    return bound if is_short else math.inf, model.safety_factor(drift), move


def _drift(state: State) -> float:
    """The move since the model was taken."""
    model, x = state.model, state.point.x
    if state.is_exact or x is model.anchor or model.certifies_afresh:
        return 0.0
    if (drift := model.source.curvature_change(model.anchor, x - model.anchor)) >= _LARGEST_DRIFT:
        drift = model.source.curvature_change(model.anchor, x - model.anchor, skips_saturated=True)
    return min(drift, _LARGEST_DRIFT)


def _is_short(state: State, change: Array, limit: float) -> tuple[bool, float]:
    """Whether a change moves no row past the limit, and its largest move.

    A far-out row can dominate the Hessian, and make every step look small, until its curvature has died away.
    """
    model, x = state.model, state.point.x
    move, anchor = model.source.curvature_change(x, change), x if model.certifies_afresh else model.anchor
    return move < limit or model.source.curvature_change(anchor, change, skips_saturated=True) < limit, move


def _longest_move(goal: Goal) -> float:
    return _STEADY_MOVE if goal.with_errors else SAFE_MOVE


def _is_acceptable(state: State, goal: Goal) -> bool:
    looseness = 1.0 if state.model.has_hessian else state.pace.safety_factor
    return state.pace.distances[-1] * looseness <= goal.target(state.point, at_worst=True)
