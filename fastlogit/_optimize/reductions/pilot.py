"""The pilot: the fit of a sample, whose coefficients and Hessian start the fit of all the rows."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._design.dataset import Part
from ...backends.arrays import Array
from ...backends.protocol import HESSIAN
from ...backends.vectors import DeviceVector, SamplePlan
from .. import newton
from ..objective import UNMETERED, Goal, Meter, Point
from ..plan import Plan, logged, plan
from ..problem import Problem
from ..steps.quadratic import QuadraticModel
from ..stopping import SAFE_MOVE, Solution, State

_RUN = 8  # neighbouring rows taken together, so that a cache line of each column is used whole
_SCARCE = 30  # rows with an entry in a column; fewer say nothing of its coefficient


class Sample(NamedTuple):
    problem: Problem
    upweight: float  # the most rows that one of its rows stands for
    scarce: Array  # marks the entries of ``x`` whose columns it has too few rows of to say anything about


def sampled(problem: Problem, stride: int) -> Sample | None:
    """Of about one row in ``stride``. None if that lacks a class, or if its rare and heavy rows make it large."""
    totals, rare_rows = problem.data.totals, int(problem.data.totals.class_rows.min())
    # Most of what rows say about the coefficients lies with the rarest class: give it a third of the sample.
    rare_stride = min(stride, max(1, 2 * rare_rows * stride // totals.n_rows))
    if 2 * rare_stride > stride:
        rare_stride = stride
    heavy = stride * totals.weight / totals.n_rows
    data = problem.data.derive(_sample, SamplePlan(stride, rare_stride, int(totals.class_rows.argmin()), heavy))
    if not data.totals.has_every_class or 2 * data.totals.n_rows > totals.n_rows:
        return None
    scarce = problem.free.gather_columns(data.add_up(_counts)) < _SCARCE
    return Sample(replace(problem, data=data), float(stride), scarce)


def _counts(part: Part) -> Array:
    return part.rows.design.counts()


def _sample(part: Part, plan: SamplePlan) -> Part:
    rows = part.rows
    if isinstance(rows.outcome, DeviceVector):
        chosen, stands_for = rows.outcome.drawn(rows.weight, plan, _RUN)
    else:
        chosen, stands_for = _drawn(part, plan)
    sample = rows.take(chosen)
    return part.with_rows(replace(sample, weight=sample.weighted(stands_for)))


def _drawn(part: Part, plan: SamplePlan) -> tuple[Array, Array]:
    """Some rows, and how many each stands for."""
    rows, n_rows = part.rows, part.rows.design.n_rows
    random = np.random.default_rng(n_rows)
    chosen = (_thin(-(-n_rows // _RUN), plan.stride, random)[:, None] * _RUN + np.arange(_RUN)).ravel()
    chosen = chosen[chosen < n_rows]
    stands_for = np.full(chosen.size, float(plan.stride))
    if plan.rare_stride < plan.stride:
        is_rare = part.family.shares(rows.outcome)[plan.rare_class].astype(bool, copy=False)
        chosen, stands_for = _resample(chosen, stands_for, is_rare, plan.rare_stride, random)
    if rows.weight is not None and (is_heavy := rows.weight > plan.heavy).any():
        chosen, stands_for = _resample(chosen, stands_for, is_heavy, 1, random)
    return chosen, stands_for


def _thin(count: int, stride: int, random: np.random.Generator) -> Array:
    """One position at random from each stretch, which covers sorted data evenly and cannot lock onto a period."""
    starts = np.arange(0, count, stride)
    positions = starts + random.integers(stride, size=starts.size)
    return np.asarray(positions[positions < count])


def _resample(
    chosen: Array, stands_for: Array, favoured: Array, stride: int, random: np.random.Generator
) -> tuple[Array, Array]:
    """Replace the favoured rows in a sample with a denser draw of them."""
    others, candidates = ~favoured[chosen], np.flatnonzero(favoured)
    extra = candidates[_thin(candidates.size, stride, random)]
    return np.r_[chosen[others], extra], np.r_[stands_for[others], np.full(extra.size, float(stride))]


_PATIENCE = 12  # Hessians; a sample that needs more is most likely separated
# A proof of a finite optimum may need the pilot so many times closer, which a regular one reaches in so many Hessians.
_CLOSER, _PATIENCE_FOR_PROOF = 3, 4
# The distance, for each root of the sample's rows, from which that proof most often succeeds. On a GPU the pilot goes
# there at once, since its steps cost far less than the host's factorising of a second Hessian.
_PROVABLE = 1 / 40
_WORSE_THAN_CHANCE = 1.01  # times the loss at zero; a start with no signal should not count as misleading


class Pilot(NamedTuple):
    x: Array
    model: QuadraticModel | None  # None if the sample saw too little of some column to guide steps in it
    #: More rows can neither lower the rank nor separate the classes, so a sample can vouch for them all.
    has_finite_optimum: bool = False


def solve_with_pilot(
    problem: Problem,
    goal: Goal,
    x: Array | None = None,
    meter: Meter = UNMETERED,
    model: QuadraticModel | None = None,
    route: Plan | None = None,
) -> Solution:
    """A ``model`` from another strength of the penalty takes the pilot's place, if it can be carried over."""
    route = route or logged(plan(problem.shape, goal, is_direct=True), problem.shape)
    goal = goal._replace(sharers=1) if problem.shape.has_bulky_hessian else goal  # it must repay its memory at once
    model = None if model is None or problem.has_cheap_hessian else model.carried_to(problem.penalty)
    if model is None and (pilot := warm_up(problem, route.stride, x)):
        return solve_from(problem, goal, pilot, meter, route)
    state = newton.start(problem, problem.null_point() if x is None else x, model, meter, route.order)
    return newton.minimise(state, goal, meter)


def solve_from(problem: Problem, goal: Goal, pilot: Pilot, meter: Meter, route: Plan) -> Solution:
    state = newton.start(problem, pilot.x, pilot.model, meter, route.order)
    if is_misleading(problem, state.point):
        state = newton.start(problem, problem.null_point(), None, meter, route.order)
    return newton.minimise(state, goal, meter)


def is_misleading(problem: Problem, point: Point) -> bool:
    """Whether a start is worse than all zeros, as when a sample missed some far-out rows."""
    data = problem.data
    at_zero = data.family.constant_loss(0.0, data.totals.class_weights)
    return not data.has_offset and point.loss > _WORSE_THAN_CHANCE * at_zero


def warm_up(problem: Problem, stride: int, x: Array | None = None, to_prove: bool = False) -> Pilot | None:
    """Fit a sample, itself from a smaller one. Given a start, just take the sample's Hessian there."""
    if not stride or (sample := sampled(problem, stride)) is None:
        return None
    if x is not None:
        if sample.scarce.any():
            return None
        return _pilot(sample, newton.start_at(sample.problem, newton.first_point(sample.problem, x, HESSIAN)))
    # There is no point in coming nearer to the sample's optimum than that is to the true one.
    standard_error = math.sqrt(sample.upweight * problem.data.totals.row_weight)
    distance = math.sqrt(problem.free.size)
    if to_prove and problem.data.totals.costs.round_trip:
        distance = min(distance, _PROVABLE * math.sqrt(sample.problem.data.totals.n_rows))
    goal = Goal(standard_error * distance, math.inf, with_hessian=True, rough=True, patience=_PATIENCE)
    state = _exact_state(sample.problem, solve_with_pilot(sample.problem, goal))
    pilot = _stepped(_pilot(sample, state), state.point)
    if to_prove and pilot.model is not None and not pilot.has_finite_optimum:
        closer = goal._replace(distance=standard_error / _CLOSER, patience=_PATIENCE_FOR_PROOF)
        state = _exact_state(sample.problem, newton.minimise(state, closer))
        return _stepped(_pilot(sample, state), state.point)
    return pilot


def point_with_hessian(problem: Problem, solution: Solution, meter: Meter = UNMETERED) -> Point:
    return newton.first_point(problem, solution.x, HESSIAN, meter) if solution.point.hessian is None else solution.point


def _exact_state(problem: Problem, solution: Solution) -> State:
    """At the solution, with its Hessian. One that has been factorised is not factorised again."""
    model = None if solution.point.hessian is None else solution.model
    return newton.start_at(problem, point_with_hessian(problem, solution), model)


def _pilot(sample: Sample, state: State) -> Pilot:
    point, model = state.point, state.model.replaced(inflation=sample.upweight)
    if sample.scarce.any() or (sample.problem.penalty.is_smooth and model.is_ill_conditioned()):
        return Pilot(point.x * ~sample.scarce, None)
    return Pilot(point.x, model)


def _stepped(pilot: Pilot, point: Point) -> Pilot:
    """One Newton step on, if that step is short. Without a penalty, it then proves that an optimum exists."""
    if pilot.model is None:
        return pilot
    change = pilot.model.step(point).change
    is_short = pilot.model.source.curvature_change(point.x, change) < SAFE_MOVE
    return Pilot(point.x + change, pilot.model, True) if is_short else pilot
