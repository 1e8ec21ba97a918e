"""From a fit's options to the goal and the method that give its estimate."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._design.dataset import Dataset, Part
from .._design.free import Free
from .._design.terms import Terms
from .._errors import ConvergenceError, ConvergenceWarning, advice, counted, flag, option, warn
from .._optimize.descent import MOST_EPOCHS, descend
from .._optimize.objective import UNMETERED, Goal, Meter, Point
from .._optimize.plan import WIDEST_HESSIAN, log
from .._optimize.problem import Problem
from .._optimize.solve import Solver, solve
from .._optimize.stopping import Outcome, Solution
from .._options import Options
from ..backends.arrays import Array
from ..backends.vectors import extremes
from .maximum import Estimate, maximise, maximise_firth
from .separation.search import without_separated_rows

# In standard errors: what the manual promises, what small fits get, and the least that rounding could allow.
_DEFAULT_TOL, FULL_PRECISION, _LEAST_TOL = 1e-3, 1e-7, 1e-13
_EXACT_TOL = 1e-10  # a path's first alpha is read off such a fit's gradient, and must leave its zeros exact
_NULL_TOL = 1e-6  # its square is the error in the null log-likelihood
_PENALISED_GAP = 1e-8  # the manual's promise, as a share of the objective
# Up to this many cells, full precision costs a millisecond or so. Where standard errors are wanted,
# the answer matters more than the clock, and the limit is higher. A column costs as much as several cells.
_SMALL, _SMALL_WITH_ERRORS, _CELLS_PER_COLUMN = 2_000_000, 20_000_000, 10
#: For the refits behind tests and intervals.
PRECISE = Goal(distance=1e-6, acceptable=1e-3)  # the errors in log-likelihood are half their squares
_YARDSTICK = 100  # times nearer than descent's goal, so that the optimum it measures from adds no error


def estimate(problem: Problem, options: Options, goal: Goal, x: Array | None, meter: Meter, solver: Solver) -> Estimate:
    """``x`` is a start for the default solver."""
    if not problem.data.totals.n_rows:  # unpenalised terms have separated them all
        meter.record(0.0)
        return Estimate(problem, Solution.at(Point(np.empty(0), 0.0, 0.0, np.empty(0)), "converged"), problem)
    if options.solver == "auto":
        found = _optimum(problem, options, goal, x, meter, solver)
    elif options.only_descends:
        found = Estimate(problem, descend(problem, options.learning_rate, goal, meter), problem)
    else:
        found = _descend_to_optimum(problem, options, goal, meter)
    report_shortfall(found.solution.outcome, options)
    return found


def _optimum(problem: Problem, options: Options, goal: Goal, x: Array | None, meter: Meter, solver: Solver) -> Estimate:
    if problem.penalty.ensures_optimum:
        return Estimate(problem, solver.solve(problem, goal, x, meter), problem)
    return maximise_firth(problem, goal, meter) if options.firth else maximise(problem, goal, x, meter)


def _descend_to_optimum(problem: Problem, options: Options, goal: Goal, meter: Meter) -> Estimate:
    """The default solver costs next to nothing beside descent, and finds any aliasing and separation."""
    log.debug("the default solver first, to find the optimum that gradient descent must reach")
    exact = Goal(goal.distance / _YARDSTICK, goal.acceptable, goal.gap / _YARDSTICK)
    best = _optimum(problem, options, exact, None, UNMETERED, Solver())
    if not best.problem.free.size:
        return best
    return best._replace(solution=descend(best.problem, options.learning_rate, goal, meter, best.solution.x))


def goal_for(data: Dataset, options: Options, has_survey_weights: bool) -> Goal:
    totals, wants_errors = data.totals, options.covariance_kind is not None and not options.firth
    if options.tol is not None:
        distance, acceptable, gap = max(options.tol, _LEAST_TOL), max(options.tol, _DEFAULT_TOL), math.inf
    else:
        cells = totals.stored + totals.n_rows + _CELLS_PER_COLUMN * data.width
        cells *= data.n_predictors
        is_small = options.solver == "auto" and cells <= (_SMALL_WITH_ERRORS if wants_errors else _SMALL)
        # Past the widest Hessian no standard error can be had, and the gap alone measures a penalised fit.
        acceptable = _DEFAULT_TOL if data.size <= WIDEST_HESSIAN or options.absorbs else math.inf
        distance, gap = FULL_PRECISION if is_small else acceptable, _PENALISED_GAP if options.alpha else math.inf
    if has_survey_weights and not options.alpha and options.solver == "auto":
        # A term that rests on light rows has a design-based error as much below its classical one.
        distance *= math.sqrt(min(data.map(_lightest_weight)))
    unit = math.sqrt(totals.row_weight)
    return Goal(distance * unit, acceptable * unit, gap, with_hessian=wants_errors, with_errors=wants_errors)


def exact_goal(data: Dataset) -> Goal:
    """For a fit that others are measured from."""
    unit = math.sqrt(data.totals.row_weight)
    return Goal(_EXACT_TOL * unit, _DEFAULT_TOL * unit, with_hessian=True)


def _lightest_weight(part: Part) -> float:
    weight = extremes(part.rows.weights())
    return float(weight.min(where=weight > 0, initial=1.0))


def null_fit(data: Dataset, fit_intercept: bool) -> tuple[Any, float]:
    """The intercept and the loss with no predictors."""
    if not data.has_offset:
        intercept = data.family.null_intercept(data.totals.class_weights) if fit_intercept else 0.0
        return intercept, data.family.constant_loss(intercept, data.totals.class_weights)
    problem = Problem(data.select(np.array([0])), Terms(None, 0).free(fit_intercept))
    solution = solve(problem, Goal(_NULL_TOL * math.sqrt(data.totals.row_weight), math.inf))
    return float(solution.x.sum()), solution.loss


def report_shortfall(outcome: Outcome, options: Options) -> None:
    if outcome == "cut short" and options.max_epochs is not None and options.tol != 0:
        limit = option("max_epochs", options.max_epochs)
        warn(f"{limit} ended the fit short of the optimum; raise it", ConvergenceWarning)
    if outcome == "gave up" and options.solver == "gd":
        raise ConvergenceError(
            f"gradient descent was still short of the optimum after {MOST_EPOCHS:,} epochs; "
            f"use {option('solver', 'auto')}, or bring the columns to a common scale"
        )
    if outcome == "gave up":
        stronger = advice("ridge", f"a stronger ridge penalty (alpha) with {option('standardize', True)}")
        raise ConvergenceError(
            "the optimum could not be reached, most likely because columns are all but collinear or differ "
            f"enormously in scale, or a row lies far out; drop or rescale them, or use {stronger}"
        )


# The terms that a penalty leaves alone.
#
# A penalty keeps its own terms finite and unique, so only these can be aliased or separate the classes. Their fit
# by themselves shows both, whatever the penalty's strength, and leaves a problem that has one finite optimum.


class Unpenalised(NamedTuple):
    alone: Estimate  # of these terms by themselves, most often on a copy of their columns
    free: Free  # the coefficients that it set out with
    columns: Free  # where the coefficients of its design are in the whole one
    remaining: Problem  # the whole one, without aliased terms, separated rows, and terms only they needed
    start: Array  # the remaining problem's best ``x`` while the penalised entries are zero


def fit_unpenalised(problem: Problem, is_penalised: Array) -> Unpenalised:
    """``problem`` has no penalty yet, and ``is_penalised`` is a mask of the entries of its ``x`` that will."""
    restricted = problem.restricted(np.flatnonzero(~is_penalised))
    _require_room(restricted.free)
    compact, width = restricted.compacted(), problem.data.width
    kept = np.arange(width) if compact.data.width == width else np.union1d(0, restricted.free.columns)
    columns = Free.of_columns(kept, width, problem.free.n_predictors)
    alone = maximise(compact, exact_goal(compact.data))

    is_needed = np.isin(problem.free.indices, columns.indices[alone.problem.free.indices])
    data = problem.data if alone.separation is None else _overlapping_rows(problem, alone, columns)
    can_move = (is_penalised & bool(data.totals.n_rows)) | is_needed  # with no rows left, the penalty's zeros are best
    remaining = replace(problem, data=data).restricted(np.flatnonzero(can_move))
    start = remaining.from_raw(columns.expand(alone.problem.to_raw(alone.solution.x)))
    return Unpenalised(alone, compact.free, columns, remaining, start)


def _overlapping_rows(problem: Problem, alone: Estimate, columns: Free) -> Dataset:
    assert alone.separation is not None
    problem.data.require_finite()  # since no later pass would meet a missing value in a separated row
    direction = columns.expand(alone.whole.free.expand(alone.separation.direction))
    overlap = problem.data.derive(without_separated_rows, direction)
    return overlap.centred() if overlap.totals.n_rows and problem.free.has_intercept else overlap


def _require_room(free: Free) -> None:
    if (count := free.size - free.n_intercepts) >= WIDEST_HESSIAN:
        raise ValueError(
            f"{flag('penalty_factor')} is 0 for {counted(count, 'term')}, and terms without a penalty need a square "
            f"matrix of that size (the limit is {WIDEST_HESSIAN - 1:,}); give them a small value instead"
        )
