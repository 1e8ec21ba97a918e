"""The maximum of the unpenalised likelihood, or its limit where there is none.

A regular problem pays nothing for these checks: the Newton steps that fit it also prove it regular.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._design.dataset import Part
from .._errors import counted
from .._optimize import Goal, Point, Problem, Solution, solve
from .._optimize.curvature import Curvature, curvature_at
from .._optimize.newton import first_point, minimise
from .._optimize.problem import WIDEST_HESSIAN
from .._optimize.strategy import Pilot, is_misleading, point_with_hessian, solve_from, warm_up
from ..backends.rows import Array
from .firth import FirthProblem
from .firth_search import highest_maximum
from .rank import independent, null_space, storage_noise
from .scales import column_scales
from .separation import Separation, find_separation, redundant_entries, without_separated_rows

_MANY_TERMS = 60


class Estimate(NamedTuple):
    problem: Problem  # the one that was solved: without aliased terms, separated rows, and terms only they needed
    solution: Solution
    whole: Problem  # without aliased terms
    separation: Separation | None = None


def maximise(problem: Problem, goal: Goal, positions: Array, start: Array | None = None) -> Estimate:
    """``positions`` lists the design's columns in the caller's order, in which aliasing is decided."""
    problem, solution = _attempt(problem, goal, positions, start)
    if solution.outcome in ("proved", "cut short"):
        return Estimate(problem, solution, problem)
    suspects = _suspect_directions(problem, solution, goal, positions) if problem.free.size > _MANY_TERMS else None
    separation = find_separation(problem, solution.x, column_scales(problem), suspects)
    if separation is None:
        return Estimate(problem, _resume(problem, goal, solution), problem)
    core = _tied_rows(problem, separation)
    if not core.free.size and not core.data.totals.n_rows:
        nothing = Point(np.empty(0), 0.0, 0.0, np.empty(0), np.empty((0, 0)))
        return Estimate(core, Solution(nothing, nothing.x, 0.0, "converged"), problem, separation)
    return Estimate(core, solve(core, goal, _same_margins(problem, solution.x, separation, core)), problem, separation)


def maximise_firth(problem: Problem, goal: Goal, positions: Array) -> Estimate:
    _require_room(problem)
    problem = problem.restricted(independent(problem, positions))
    if not problem.free.size:
        return Estimate(problem, solve(problem, goal), problem)
    pilot = warm_up(problem, to_prove=True)
    start = pilot.x if pilot is not None and pilot.has_finite_optimum else problem.start()
    firth = FirthProblem(problem.data, problem.centre, problem.free, meter=problem.meter)
    solution = highest_maximum(firth, start, goal)
    return Estimate(problem, solution._replace(point=solution.point._replace(hessian=None, root=None)), problem)


def _attempt(
    problem: Problem, goal: Goal, positions: Array, start: Array | None = None, is_full_rank: bool = False
) -> tuple[Problem, Solution]:
    """Drop aliased terms, then fit for as long as a regular problem should need."""
    _require_room(problem)
    if not problem.free.size:
        return problem, solve(problem, goal)
    pilot = warm_up(problem, to_prove=True) if start is None else Pilot(start, None)
    if pilot is not None and pilot.has_finite_optimum and not _may_lack_rank(problem, pilot.curvature):
        solution = solve_from(problem, goal, pilot)
        return problem, solution._replace(outcome="proved") if solution.outcome == "converged" else solution
    point = first_point(problem, problem.start() if pilot is None else pilot.x, "hessian")
    if is_misleading(problem, point):
        point = first_point(problem, problem.start(), "hessian")
    curvature = curvature_at(problem, point)
    if not is_full_rank and _may_lack_rank(problem, curvature):
        kept = independent(problem, positions)
        if kept.size < problem.free.size:
            start = None if start is None else start[kept]
            return _attempt(problem.restricted(kept), goal, positions, start, is_full_rank=True)
    wary = goal._replace(with_hessian=True, patience=15 if problem.has_cheap_hessian else 3)
    return problem, minimise(problem, point, wary, curvature)


def _may_lack_rank(problem: Problem, curvature: Curvature | None) -> bool:
    """Any positive weights on any of the rows can show full rank. This asks a thousand times more than `rank` does."""
    return curvature is None or curvature.is_frail(1e3 * storage_noise(problem))


def _suspect_directions(problem: Problem, solution: Solution, goal: Goal, positions: Array) -> Array | None:
    """Columns that span every separating direction, if a fit without the rows that are running away can show it.

    The search for separation rules out about one direction a round, which is slow with many terms.
    Rows that have a finite optimum by themselves rule out, all at once, every direction that moves them.
    """
    steady = replace(problem, meter=None)
    for _ in range(3):
        point = point_with_hessian(steady, solution)
        away = steady.theta(curvature_at(steady, point).step(point).change)
        data = steady.data.derive(_without_runaways, away, steady.theta(point.x), problem.centre)
        if not data.totals.events or not data.totals.non_events:
            return None
        steady, solution = _attempt(replace(problem, data=data, meter=None), goal, positions)
        if solution.outcome == "proved":
            return null_space(replace(problem, data=data), np.isin(problem.free, steady.free))
    return None


def _without_runaways(part: Part, step: Array, theta: Array, centre: Array) -> Part:
    signs = 2.0 * part.rows.outcome - 1
    is_running = (signs * part.backend.margins(step, centre) > 0.3) | (signs * part.margins(theta, centre) > 20)
    return part.reweighted(part.rows.weights() * ~(is_running & (np.abs(signs) == 1)), part.rows.offset)


def _same_margins(problem: Problem, x: Array, separation: Separation, core: Problem) -> Array:
    """A start for the tied rows' fit: ``x``, slid along the separating directions until the held entries are zero."""
    held, directions = ~np.isin(problem.free, core.free), separation.directions
    return core.from_raw(problem.raw(x - directions @ np.linalg.solve(directions[held], x[held])))


def _resume(problem: Problem, goal: Goal, solution: Solution) -> Solution:
    if solution.outcome == "converged":
        return solution
    return minimise(problem, point_with_hessian(problem, solution), goal)


def _tied_rows(problem: Problem, separation: Separation) -> Problem:
    data = problem.data.derive(without_separated_rows, problem.theta(separation.direction), problem.centre)
    if not data.totals.n_rows:
        return replace(problem, data=data).restricted(np.empty(0, int))
    kept = np.setdiff1d(np.arange(problem.free.size), redundant_entries(separation, problem.has_intercept))
    centre = data.centre() if problem.has_intercept else problem.centre
    return replace(problem, data=data, centre=centre).restricted(kept)


def _require_room(problem: Problem) -> None:
    if problem.data.width > WIDEST_HESSIAN:
        raise ValueError(
            f"X has {counted(problem.data.width - 1, 'term')}, and a fit without a penalty needs a square matrix of "
            f"that size (the limit is {WIDEST_HESSIAN - 1:,}); add a penalty such as alpha=1e-4, which needs none"
        )
