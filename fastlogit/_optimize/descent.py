"""Algorithm 1 of the paper: gradient descent with a constant step, from zero, on the raw columns."""

from __future__ import annotations

import math
import time

import numpy as np

from .._design.dataset import Dataset
from .._errors import DivergenceError, option
from ..backends.arrays import Array
from ..backends.protocol import Descent
from .newton import ROUNDING
from .objective import Goal, Meter, Point
from .plan import log
from .problem import Problem
from .stopping import Solution

#: Where the caller sets no limit.
MOST_EPOCHS = 200_000
_BATCH_SECONDS = 0.25  # the longest between looks at Ctrl-C and the progress bar
_FIRST_BATCH, _CELLS_IN_FIRST_BATCH = 64, 10**9  # the most epochs and cells, which take a CPU about that long
_CLOCK_TICK = 1e-3  # seconds; a shorter time says little of the pace
_FEWEST_BETWEEN_LOOKS, _OVERRUN = 8, 1 / 8  # epochs between looks at the distance, and as a share of those done
_WIDEST_EIGENVALUE = 256  # columns; for more, the trace is a far cheaper bound


def descend(problem: Problem, rate: float | None, goal: Goal, meter: Meter, optimum: Array | None = None) -> Solution:
    """Run the epochs that the meter allows, or until within the goal's distance of ``optimum``."""
    descent = _constants(problem, rate or _safe_step(problem))
    log.debug("gradient descent, at a rate of %g", descent.rate.max())
    best = None if optimum is None else problem.evaluate(optimum)
    theta, limit, totals = np.zeros(problem.data.size), meter.max_passes or MOST_EPOCHS, problem.data.totals
    batch = min(_FIRST_BATCH, max(1, _CELLS_IN_FIRST_BATCH // (totals.stored + totals.n_rows)))
    for _ in range(limit):
        if (done := len(meter.history)) >= limit:
            break
        # Looks at the distance come at fixed epochs, so that the clock has no say in the result.
        stretch = limit if best is None else max(_FEWEST_BETWEEN_LOOKS, int(done * _OVERRUN))
        theta, batch = _run(problem, meter, descent, theta, min(limit, done + stretch), batch)
        point = problem.evaluate(problem.from_raw(theta))
        if not point.value / descent.total_weight <= meter.history[0] * (1 + ROUNDING):
            raise _diverged(problem, descent, len(meter.history))
        if best is not None and _is_close(point, best, goal):
            return Solution.at(point, "converged")
    return Solution.at(point, "gave up" if meter.max_passes is None else "cut short")


def _run(problem: Problem, meter: Meter, descent: Descent, theta: Array, until: int, batch: int) -> tuple[Array, int]:
    data = problem.data.uncentred()
    for _ in range(until):
        if len(meter.history) >= until:
            break
        started = time.perf_counter()
        theta, history = _epochs(data, descent, theta, min(batch, until - len(meter.history)))
        if not meter.history and not math.isfinite(history[0]):
            raise data.explain()
        meter.record(*history.tolist())
        if not math.isfinite(history[-1]):
            raise _diverged(problem, descent, len(meter.history))
        batch = max(1, int(history.size * _BATCH_SECONDS / max(time.perf_counter() - started, _CLOCK_TICK)))
    return theta, batch


def _epochs(data: Dataset, descent: Descent, theta: Array, epochs: int) -> tuple[Array, Array]:
    """With one part, the whole loop may stay in compiled code, or on the GPU."""
    if len(data.parts) == 1 and (result := next(data.of_loss("descend", theta, descent, epochs))):
        return result[0], result[1]
    theta, objective = descent.advance(theta, data.evaluate(theta))
    return theta, np.array([objective])


def _constants(problem: Problem, rate: float) -> Descent:
    """Backends know a penalty only by its curvature and its l1 weights."""
    weight, penalty, zeros = problem.data.totals.weight, problem.penalty, np.zeros(problem.free.size)
    each = rate, penalty.curvature / weight, penalty.l1 / weight
    rates, ridge, lasso = (problem.free.expand(zeros + values) for values in each)
    return Descent(rates, ridge, lasso, weight)


def _safe_step(problem: Problem) -> float:
    """One over a bound on the curvature. Every such step descends."""
    data, free = problem.data.uncentred(), problem.free.by_column
    if data.width <= _WIDEST_EIGENVALUE:
        largest = np.linalg.eigvalsh(free.gather_square(data.gram())).max(initial=0.0)
    else:
        largest = free.gather(data.sums_and_squares[1]).sum()
    bound = (largest * data.family.max_curvature + np.max(problem.penalty.curvature)) / data.totals.weight
    return 1 / float(bound) if bound else 1.0


def _is_close(point: Point, best: Point, goal: Goal) -> bool:
    """The change in gradient times the change in position is the squared distance in standard errors."""
    squared_distance = (point.gradient - best.gradient) @ (point.x - best.x)
    return bool(squared_distance <= goal.distance**2 / 2 and point.value - best.value <= goal.gap * best.value / 2)


def _diverged(problem: Problem, descent: Descent, epochs: int) -> DivergenceError:
    return DivergenceError(
        f"gradient descent diverged: after {epochs:,} epochs at learning_rate={descent.rate.max():g} the objective is "
        f"above its start. A learning_rate of {_safe_step(problem):.3g} is sure to descend; "
        f"or use {option('solver', 'auto')}"
    )
