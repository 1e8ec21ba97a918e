"""Algorithm 1 of the paper: gradient descent with a constant step, from zero, on the raw columns."""

from __future__ import annotations

import math
import time
from dataclasses import replace

import numpy as np

from .._design.dataset import Part
from .._design.prepare import NotFinite
from .._errors import DivergenceError
from ..backends.protocol import Descent
from ..backends.rows import Array
from .line_search import ROUNDING
from .problem import Goal, Meter, Point, Problem, Solution

#: Where the caller sets no limit.
MOST_EPOCHS = 200_000
_BATCH_SECONDS = 0.25  # the longest between looks at Ctrl-C and the progress bar


def descend(problem: Problem, learning_rate: float | None, goal: Goal, optimum: Array | None = None) -> Solution:
    """Run the epochs that the meter allows, or until within the goal's distance of ``optimum``."""
    meter, uncounted = problem.meter, replace(problem, meter=None)
    assert meter is not None
    descent = _constants(problem, learning_rate or safe_step(problem))
    best = None if optimum is None else uncounted.evaluate(optimum)
    theta, batch, limit = np.zeros(problem.data.width), 64, meter.limit or MOST_EPOCHS
    while len(meter.history) < limit:
        # Looks at the distance come at fixed epochs, so that the clock has no say in the result.
        stretch = limit if best is None else max(8, len(meter.history) // 8)
        theta, batch = _run(problem, meter, descent, theta, min(limit, len(meter.history) + stretch), batch)
        point = uncounted.evaluate(problem.from_raw(theta))
        if not point.value / descent.total_weight <= meter.history[0] * (1 + ROUNDING):
            raise _diverged(problem, descent, len(meter.history))
        if best is not None and _is_close(point, best, goal):
            return Solution(point, point.x, point.loss, "converged")
    return Solution(point, point.x, point.loss, "gave up" if meter.limit is None else "cut short")


def _run(problem: Problem, meter: Meter, descent: Descent, theta: Array, until: int, batch: int) -> tuple[Array, int]:
    while len(meter.history) < until:
        batch = min(batch, max(1, 10**9 // (problem.data.totals.stored + problem.data.totals.n_rows)))
        started = time.monotonic()
        theta, history = _epochs(problem, descent, theta, min(batch, until - len(meter.history)))
        if not meter.history and not math.isfinite(history[0]):
            raise NotFinite
        meter.record(*history.tolist())
        if not math.isfinite(history[-1]):
            raise _diverged(problem, descent, len(meter.history))
        batch = batch * 2 if time.monotonic() - started < _BATCH_SECONDS / 2 else max(1, batch // 2)
    return theta, batch


def _epochs(problem: Problem, descent: Descent, theta: Array, epochs: int) -> tuple[Array, Array]:
    data = problem.data
    if len(data.parts) == 1:  # the whole loop can stay in compiled code, or on the GPU
        return next(data.parts.map(_descend, theta, descent, epochs))
    theta, objective = descent.advance(theta, data.evaluate(theta, np.zeros(data.n_dense)))
    return theta, np.array([objective])


def _descend(part: Part, theta: Array, descent: Descent, epochs: int) -> tuple[Array, Array]:
    return part.backend.descend(theta, descent, epochs)


def _constants(problem: Problem, rate: float) -> Descent:
    weight, zeros = problem.data.totals.weight, np.zeros(problem.free.size)
    ridge, lasso = (problem.theta(zeros if one is None else one / weight) for one in (problem.ridge, problem.lasso))
    return Descent(problem.theta(zeros + rate), ridge, lasso, weight)


def safe_step(problem: Problem) -> float:
    """One over a bound on the curvature, which no row's exceeds 1/4. Every such step descends."""
    data, free, origin = problem.data, problem.free, np.zeros(problem.data.n_dense)
    if data.width <= 256:
        gram = data.gram(origin)[np.ix_(free, free)]
        largest = np.linalg.eigvalsh(gram).max(initial=0.0) if np.isfinite(gram).all() else math.nan
    else:
        largest = data.gram(origin, "outline")[1, free].sum()
    bound = (largest / 4 + (0.0 if problem.ridge is None else problem.ridge.max())) / data.totals.weight
    if not math.isfinite(bound):
        raise NotFinite
    return 1 / float(bound) if bound else 1.0


def _is_close(point: Point, best: Point, goal: Goal) -> bool:
    """The change in gradient times the change in position is the squared distance in standard errors."""
    squared_distance = (point.gradient - best.gradient) @ (point.x - best.x)
    return bool(squared_distance <= goal.distance**2 / 2 and point.value - best.value <= goal.gap * best.value / 2)


def _diverged(problem: Problem, descent: Descent, epochs: int) -> DivergenceError:
    return DivergenceError(
        f"gradient descent diverged: after {epochs:,} epochs at learning_rate={descent.rate.max():g} the objective is "
        f"above its start. A learning_rate of {safe_step(problem):.3g} is sure to descend; or use solver='auto'"
    )
