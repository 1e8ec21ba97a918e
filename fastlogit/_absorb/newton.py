"""Newton's method for the slopes and the levels together. It ends at the optimum, or with a separating direction."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._design.part import Part
from .._estimate.separation import margins
from .._optimize.line_search import line_search
from .._optimize.meter import UNMETERED, Meter
from .._optimize.newton import first_point
from .._optimize.quadratic import Step
from .._optimize.state import Goal, Outcome
from ..backends.arrays import Array
from ..backends.protocol import GRADIENT
from ..backends.rows import Rows
from .equations import Equations, with_curvatures, with_own_weights
from .level_solver import LevelSolver, Pivoted
from .panel import Panel

_MOST_STEPS = 200  # separated rows take one for each unit of their log-odds, and few need to go past 30
# Conjugate gradients can understate the distance to the optimum, so it is taken this far below the promised one.
_SAFETY = 100
_ROUGHEST_STEP = (
    0.1  # the share of a step that may be left unsolved. It falls with the distance, as Newton's error does
)
_LEAST_SLOPE_PIVOT = 1e-14  # of its squares, and so below what counts as aliased

# Once a fit is this near the optimum in standard errors, a row that a step still moves so far may be separated.
# So may one that is already so far on its own side.
_NEAR, _RUNNING, _FAR = 0.1, 0.3, 14.0
# Along a separating direction the tied rows stay within this of zero, and the others lie well past it.
_TIE = 1e-6
_CLEAR = 1e-2  # the least margin of a row that is taken for separated
_TIE_PRECISION, _TIE_PIVOT = 1e-9, 1e-11
_PINNED_GOAL = Goal(1e-5, 1e-3)  # near enough that a row which is not yet far would still show


class Ending(NamedTuple):
    theta: Array
    outcome: Outcome
    solver: LevelSolver
    direction: Array | None = None  # it moves no row to the wrong side, and some to their own by 1 or more


def minimise(panel: Panel, solver: LevelSolver, goal: Goal, meter: Meter) -> Ending:
    """The slopes must be independent and `Within`. The ``solver`` may be for other weights."""
    ending = _minimise(panel, solver, goal, meter)
    if (
        ending.direction is not None
        or ending.outcome == "cut short"
        or not any(panel.data.map(_has_far_rows, ending.theta))
    ):
        return ending
    # A separated row can be carried so far by other terms that no step sees it. Only far rows can then be separated,
    # so a fit that holds all the others at even odds shows whether any are.
    pinned = panel.derive(_pinned, ending.theta)
    solver = LevelSolver(pinned, Equations(pinned.data.held(with_own_weights)))
    return ending._replace(direction=_minimise(pinned, solver, _PINNED_GOAL, UNMETERED).direction)


def _minimise(panel: Panel, solver: LevelSolver, goal: Goal, meter: Meter) -> Ending:
    problem, unit, enough = panel.problem, math.sqrt(panel.data.totals.row_weight), goal.acceptable / _SAFETY
    point, target = first_point(problem, _start(panel), GRADIENT, meter), min(goal.distance, enough)
    spent, share, nearest = 0, _ROUGHEST_STEP, math.inf
    for _ in range(_MOST_STEPS):
        equations = Equations(panel.data.held(with_curvatures, point.x))
        if spent >= solver.cost:  # a new one would have paid for itself by now
            solver, spent = LevelSolver(panel, equations), 0
        precondition = _preconditioner(panel, equations, solver, _LEAST_SLOPE_PIVOT)
        change, error = equations.solve(-point.gradient, precondition, target / 10, share)
        slope, spent = float(change @ point.gradient), spent + equations.steps
        step = Step(change, slope, math.sqrt(abs(slope) + error**2))
        if step.distance <= _NEAR * unit and any(panel.data.map(_has_running_rows, change)):
            if (direction := _separating(panel, point.x, change)) is not None:
                return Ending(point.x, "converged", solver, direction)
        elif step.distance <= target or nearest <= step.distance <= enough:  # in which case rounding has stalled it
            return Ending(point.x + change, "converged", solver)
        if (better := line_search(problem, point, step, GRADIENT, 1.0, meter)) is None:
            break
        share, nearest = min(_ROUGHEST_STEP, step.distance / math.sqrt(point.value)), min(nearest, step.distance)
        point = better
    if meter.is_spent:
        return Ending(point.x, "cut short", solver)
    return Ending(point.x, "converged" if step.distance <= enough else "gave up", solver)


def _start(panel: Panel) -> Array:
    """Even odds, from where Newton's steps fall short. From the overall rate they can overshoot a level wildly."""
    theta = np.zeros(panel.data.width)
    if panel.data.has_offset:
        theta[panel.levels][panel.factors[0]] = -panel.data.add_up(_summed_offset) / panel.data.totals.weight
    return theta


def _summed_offset(part: Part) -> float:
    return float(part.rows.weights() @ part.rows.offset)


def _preconditioner(panel: Panel, equations: Equations, solver: LevelSolver, pivot: float) -> Callable[[Array], Array]:
    """After the within transformation, the slopes are nearly orthogonal to the levels."""
    gram = equations.slope_gram()
    slopes = Pivoted(gram, gram.diagonal(), pivot)
    return lambda rest: np.concatenate([[0.0], slopes.solve(rest[panel.slopes]), solver.solve(rest[panel.levels])])


def _is_running(part: Part, change: Array) -> Array:
    return np.asarray(margins(part.times(change), *part.sides()) > _RUNNING)


def _is_far(part: Part, theta: Array) -> Array:
    return np.asarray(margins(part.log_odds(theta), *part.sides()) > _FAR)


def _has_running_rows(part: Part, change: Array) -> bool:
    return part.largest_move(change, None) > _RUNNING and bool(_is_running(part, change).any())


def _has_far_rows(part: Part, theta: Array) -> bool:
    return bool(np.abs(part.log_odds(theta)).max() > _FAR and _is_far(part, theta).any())


def _pinned(part: Part, theta: Array) -> Part:
    return part.with_rows(Rows(part.rows.design, np.where(_is_far(part, theta), part.rows.outcome, 0.5)))


def _separating(panel: Panel, theta: Array, change: Array) -> Array | None:
    """The part of a step that moves no row but the suspects. Those that it fails to separate are let off in turn."""
    guess, rest = change, panel.derive(_without_suspects, theta, change)
    while n_suspects := panel.data.totals.n_rows - rest.data.totals.n_rows:
        direction = guess - _fitted_to(rest, guess)
        least, most, n_clear = np.array(list(panel.data.map(_judge, direction))).T
        if n_clear.sum() == n_suspects:
            return direction / least.min() if most.max() <= _TIE * min(1.0, least.min()) else None
        if n_clear.sum() > n_suspects:
            return None
        guess, rest = direction, panel.derive(_without_clear, direction)
    return None


def _fitted_to(panel: Panel, theta: Array) -> Array:
    """Coefficients that give these rows the same linear predictors, and are no larger than that takes."""
    if not panel.data.totals.n_rows:
        return np.zeros(theta.size)
    equations = Equations(panel.data.held(with_own_weights))
    precondition = _preconditioner(panel, equations, LevelSolver(panel, equations), _TIE_PIVOT)
    return equations.solve(equations.times(theta), precondition, _TIE_PRECISION).solution


def _without_suspects(part: Part, theta: Array, change: Array) -> Part:
    return part.reweighted(1.0 * ~(_is_running(part, change) | _is_far(part, theta)))


def _without_clear(part: Part, direction: Array) -> Part:
    return part.reweighted(1.0 * (margins(part.times(direction), *part.sides()) <= _CLEAR))


def _judge(part: Part, direction: Array) -> tuple[float, float, int]:
    """The least margin of the rows that are clear, the most that any other moves, and how many are clear."""
    moves = part.times(direction)
    is_clear = margins(moves, *part.sides()) > _CLEAR
    sizes = np.abs(moves)
    return sizes.min(where=is_clear, initial=np.inf), sizes.max(where=~is_clear, initial=0.0), int(is_clear.sum())
