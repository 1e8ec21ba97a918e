"""Shortening a step until it lowers the objective."""

from __future__ import annotations

import math

from ..backends.protocol import Order
from .curvature import Step
from .problem import Point, Problem
from .proximal import lasso_change

#: The share of the objective that rounding may add to it. Margins that cancel lose far more than one bit.
ROUNDING = 1e-11
_DETERMINANT_ROUNDING = 1e-5  # Firth's objective has the logarithm of pivots that may have lost ten digits
_AT_THE_WALL = 0.9  # of a step
_NEGLIGIBLE = ROUNDING**2


def line_search(problem: Problem, point: Point, step: Step, order: Order, length: float) -> Point | None:
    """A better point, or None if there is none to be had or no pass left to look with."""
    rounding = ROUNDING * abs(point.value) + (0.0 if problem.is_convex else _DETERMINANT_ROUNDING)
    for _ in range(60):
        if problem.is_spent:
            return None
        trial = problem.evaluate(point.x + (step.change if length == 1 else length * step.change), order)
        rise = trial.value - point.value
        if rise <= 1e-4 * length * step.slope:
            return trial
        slope = float(trial.gradient @ step.change)
        if problem.lasso is not None:
            slope += lasso_change(problem.lasso, point.x, length * step.change) / length
        # Near the optimum the fall is lost in rounding, but the slope still shows a step that was not too long.
        if rise <= rounding and (slope <= -0.8 * step.slope or _is_negligible(point, step)):
            return trial
        # Where columns cancel, rounding is greater still. But a convex objective that is still falling has fallen.
        if slope <= 0 and problem.is_convex and math.isfinite(rise):
            return trial
        length *= _shrinkage(rise / length, step.slope, slope)
        order = order if problem.has_cheap_hessian else "gradient"  # do not pay again for what may be thrown away
    return None


def _is_negligible(point: Point, step: Step) -> bool:
    """Whether an exact Newton step gains so little that even its slope is rounding."""
    return point.hessian is not None and -step.slope < _NEGLIGIBLE * abs(point.value)


def _shrinkage(mean_slope: float, first_slope: float, last_slope: float) -> float:
    """The nearer of two minima: a parabola's, and that of two straight lines, as after a wild overshoot."""
    if not math.isfinite(mean_slope + last_slope):
        return 1e-6
    if last_slope <= first_slope:
        return 0.5
    turn = last_slope - first_slope
    parabola, lines = -first_slope / turn, (last_slope - mean_slope) / turn
    if lines > _AT_THE_WALL:  # a far-out row turned wrong only at the very end, so stop just short of that
        return _AT_THE_WALL
    # A step that ends in an exponential wall has a parabola whose minimum is far too near.
    return min(max(min(max(parabola, 0.1), lines) if lines > -1e-6 else parabola, 1e-6), 0.7)
