"""The maximum of the unpenalised likelihood, or its limit where there is none.

A regular problem pays nothing for these checks: the Newton steps that fit it also prove it regular.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._design.dataset import Part
from .._optimize import newton
from .._optimize.objective import UNMETERED, Goal, Meter, Point
from .._optimize.plan import Plan, log, logged, plan
from .._optimize.problem import Problem
from .._optimize.reductions.pilot import Pilot, is_misleading, point_with_hessian, solve_from, warm_up
from .._optimize.solve import solve
from .._optimize.steps.quadratic import QuadraticModel, hessian_model
from .._optimize.stopping import Solution
from ..backends.arrays import Array
from ..backends.protocol import HESSIAN
from . import rank
from .firth import Firth, highest_maximum
from .room import require_little_separation, require_narrow_search, require_room
from .separation.search import Separation, find_separation, joined, margins, redundant_entries, without_separated_rows
from .small_fits import compiled_maximum

_MANY_TERMS = 60  # with fewer, the search for separation is quick without `_suspect_directions`
# Hessians, cheap and costly, after which a fit is suspected of separation. Stopping early costs only the search.
_PATIENCE, _PATIENCE_IF_COSTLY = 15, 3
_RANK_SAFETY = 1e3  # times the noise that `rank` allows, so that a Hessian which passes leaves no doubt
_RUNNING = 0.3  # log-odds. A Newton step moves a separated row by about 1, and a row that has settled by nothing
# A row that is already so many log-odds on its own side would move too slowly to show, so it is a suspect too.
# These limits are tried in turn, at a whole fit each, and the first is most often enough. The lower ones also
# leave out rows with so little curvature that they spoil the proof.
_RUN_AWAY = (20, 14, 10, 7)


class Estimate(NamedTuple):
    problem: Problem  # the one that was solved: without aliased terms, separated rows, and terms only they needed
    solution: Solution
    whole: Problem  # without aliased terms
    separation: Separation | None = None
    peak: Array | None = None  # the ``x`` at which the scores add up to zero, if the solution was moved off it


def maximise(problem: Problem, goal: Goal, x: Array | None = None, meter: Meter = UNMETERED) -> Estimate:
    route = plan(problem.shape, goal, is_steered=x is not None or meter.is_limited)
    if route.is_compiled and (solution := compiled_maximum(problem, goal, meter)) is not None:
        logged(route, problem.shape)
        return Estimate(problem, solution, problem)
    require_room(problem)
    require_little_separation(problem)
    if not rank.is_wide(problem):
        return _maximum_or_limit(*_attempt(problem, goal, x, meter), goal, meter)
    whole = problem.restricted(kept := rank.independent(problem))
    attempt = _attempt(rank.narrowed(whole), goal, None if x is None else x[kept], meter, is_full_rank=True)
    _, solution, _, separation, _ = _maximum_or_limit(*attempt, goal, meter)
    return Estimate(whole if separation is None else _overlapping_rows(whole, separation), solution, whole, separation)


def _maximum_or_limit(problem: Problem, solution: Solution, goal: Goal, meter: Meter) -> Estimate:
    """From where `_attempt` left off."""
    if solution.outcome in ("proved", "cut short"):
        return Estimate(problem, solution, problem)
    suspects = _suspect_directions(problem, solution, goal) if problem.free.size > _MANY_TERMS else None
    require_narrow_search(problem, problem.free.size if suspects is None else suspects.shape[1])
    separation = find_separation(problem, solution.x, rank.column_scales(problem), suspects)
    log.debug("with no proof of an optimum, a search for separation found %s", "some" if separation else "none")
    if separation is None:
        return Estimate(problem, _resume(problem, goal, solution, meter), problem)
    found = _limit(problem, solution.x, separation, goal, meter)
    return found if found.solution.outcome in ("proved", "cut short") else _with_hidden_separation(found, goal, meter)


def _limit(problem: Problem, x: Array, separation: Separation, goal: Goal, meter: Meter) -> Estimate:
    """The fit of the overlapping rows, from the start ``x``."""
    core = _overlapping_rows(problem, separation)
    if not core.free.size and not core.data.totals.n_rows:
        nothing = Point(np.empty(0), 0.0, 0.0, np.empty(0), np.empty((0, 0)))
        return Estimate(core, Solution.at(nothing, "converged"), problem, separation)
    return Estimate(core, solve(core, goal, _same_fit(problem, x, separation, core), meter), problem, separation)


def _with_hidden_separation(found: Estimate, goal: Goal, meter: Meter) -> Estimate:
    """A far-out row can make a gap among the others look like rounding. Once it is separated, that gap shows."""
    core, solution, problem, outer, _ = found
    assert outer is not None
    if not 0 < core.free.size <= _MANY_TERMS or not rank.has_far_rows(problem.data):
        return found
    if (inner := find_separation(core, solution.x, rank.column_scales(core))) is None:
        return found
    vectors = problem.from_raw(core.to_raw(np.c_[solution.x, inner.direction, inner.directions]))
    separation = joined(problem, outer, vectors[:, 1], vectors[:, 2:])
    return found if separation is None else _limit(problem, vectors[:, 0], separation, goal, meter)


def maximise_firth(problem: Problem, goal: Goal, meter: Meter = UNMETERED) -> Estimate:
    require_room(problem)
    problem = problem.restricted(rank.independent(problem))
    if not problem.free.size:
        return Estimate(problem, solve(problem, goal, meter=meter), problem)
    log.debug("Firth's method, whose steps are exact")
    narrow = rank.narrowed(problem)
    pilot = warm_up(narrow, _exact_route(narrow, goal).stride, to_prove=True)
    x = pilot.x if pilot is not None and pilot.has_finite_optimum else problem.null_point()
    solution = highest_maximum(Firth(narrow), x, goal, meter)
    return Estimate(problem, solution._replace(point=solution.point._replace(hessian=None, root=None)), problem)


def _attempt(
    problem: Problem, goal: Goal, x: Array | None, meter: Meter, is_full_rank: bool = False
) -> tuple[Problem, Solution]:
    """Drop aliased terms, then fit for as long as a regular problem should need."""
    if not problem.free.size:
        return problem, solve(problem, goal, meter=meter)
    route = _exact_route(problem, goal)
    pilot = warm_up(problem, route.stride, to_prove=True) if x is None else Pilot(x, None)
    if pilot is not None and pilot.has_finite_optimum and not _may_lack_rank(problem, pilot.model):
        solution = solve_from(problem, goal, pilot, meter, route)
        return problem, solution._replace(outcome="proved") if solution.outcome == "converged" else solution
    point = newton.first_point(problem, problem.null_point() if pilot is None else pilot.x, HESSIAN, meter)
    if is_misleading(problem, point):
        point = newton.first_point(problem, problem.null_point(), HESSIAN, meter)
    state = newton.start_at(problem, point)
    is_suspect = not is_full_rank and _may_lack_rank(problem, state.model)
    if is_suspect and (kept := rank.independent(problem)).size < point.x.size:
        log.debug("a new start without %d aliased coefficients", point.x.size - kept.size)
        return _attempt(problem.restricted(kept), goal, None if x is None else x[kept], meter, is_full_rank=True)
    limited = goal._replace(with_hessian=True, patience=_PATIENCE if problem.has_cheap_hessian else _PATIENCE_IF_COSTLY)
    return problem, newton.minimise(state, limited, meter)


def _exact_route(problem: Problem, goal: Goal) -> Plan:
    """Only exact steps can prove that there is an optimum."""
    return logged(plan(problem.shape, goal, is_direct=True)._replace(step="exact"), problem.shape)


def _may_lack_rank(problem: Problem, model: QuadraticModel | None) -> bool:
    """Any positive weights on any of the rows can show full rank."""
    noise = _RANK_SAFETY * problem.free.gather_columns(rank.storage_noise(problem.data))
    return model is None or model.is_ill_conditioned(noise)


def _suspect_directions(problem: Problem, solution: Solution, goal: Goal) -> Array | None:
    """Columns that span every separating direction, if a fit without the rows that are running away can show it.

    The search for separation rules out about one direction a round, which is slow with many terms.
    Rows that have a finite optimum by themselves rule out, all at once, every direction that moves them.
    """
    if problem.free.size > problem.free.by_column.size and not rank.has_distinct_columns(problem):
        return None
    steady = problem
    for run_away in _RUN_AWAY:
        point = point_with_hessian(steady, solution)
        away = hessian_model(steady, point).step(point).change
        data = steady.data.derive(_without_runaways, steady.free.expand(away), steady.free.expand(point.x), run_away)
        if np.count_nonzero(data.totals.class_weights) < 2:
            return None
        steady, solution = _attempt(replace(problem, data=data), goal, None, UNMETERED)
        if solution.outcome == "proved":
            return rank.null_space(replace(problem, data=data), steady.free.among(problem.free))
    return None


def _without_runaways(part: Part, step: Array, theta: Array, run_away: float) -> Part:
    sides = part.comparisons.sides()
    is_running = margins(part.comparisons.moves(step), *sides) > _RUNNING
    return part.comparisons.keeping(~(is_running | (margins(part.comparisons.values(theta), *sides) > run_away)))


def _same_fit(problem: Problem, x: Array, separation: Separation, core: Problem) -> Array:
    """A start for the overlapping rows: ``x``, slid along the separating directions until held entries are zero."""
    held, both = ~core.free.among(problem.free), np.c_[x, separation.directions]
    both = replace(problem, data=core.data).from_raw(problem.to_raw(both))
    x, directions = both[:, 0], both[:, 1:]
    return np.asarray((x - directions @ np.linalg.solve(directions[held], x[held]))[~held])


def _resume(problem: Problem, goal: Goal, solution: Solution, meter: Meter) -> Solution:
    if solution.outcome == "converged":
        return solution
    return newton.minimise(newton.start_at(problem, point_with_hessian(problem, solution, meter)), goal, meter)


def _overlapping_rows(problem: Problem, separation: Separation) -> Problem:
    data = problem.data.derive(without_separated_rows, problem.free.expand(separation.direction))
    if not data.totals.n_rows:
        return replace(problem, data=data).restricted(np.empty(0, int))
    overlap = replace(problem, data=data.centred() if problem.free.has_intercept else data)
    held = np.flatnonzero(~rank.independent_intercepts(overlap))
    held = np.r_[held, redundant_entries(separation, problem.free.slopes, held.size)]
    return overlap.restricted(np.setdiff1d(np.arange(problem.free.size), held))
