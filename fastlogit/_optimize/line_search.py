"""Shortening a step until it lowers the objective: backtracking, under Armijo's condition."""

from __future__ import annotations

import math

from ..backends.protocol import GRADIENT, Order
from .meter import Meter
from .objective import Objective, Point, Step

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
