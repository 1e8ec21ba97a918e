"""The stopping rule alone, on states made by hand."""

import math

import naive
import numpy as np
import pytest

from fastlogit._optimize import newton, stopping
from fastlogit._optimize.reductions.pilot import sampled
from fastlogit._optimize.stopping import Gains, Goal, Pace
from fastlogit.backends.protocol import DIAGONAL, HESSIAN

GOAL = Goal(1e-3, 1e-3, with_errors=True)


def exact(problem, x):
    return newton.start_at(problem, problem.evaluate(x, HESSIAN))


def judged(state, goal=GOAL):
    return stopping.judge(state, state.model.step(state.point), goal)


def away(X, y, distance, seed=0, alpha=0.0):
    """A point so many standard errors from the oracle's optimum."""
    best = naive.newton(X, y, alpha=alpha)[0]
    design, direction = naive.with_ones(X), np.random.default_rng(seed).standard_normal(best.size)
    curvature = 1 / (2 + 2 * np.cosh(design @ best))
    squared = curvature @ (design @ direction) ** 2 + alpha * len(y) * direction[1:] @ direction[1:]
    return best + direction * distance / math.sqrt(squared)


@pytest.mark.parametrize("distance, has_arrived", [(0, True), (0.9e-3, True), (1.1e-3, False), (3, False)])
def test_an_exact_hessian_measures_the_distance(problem_of, distance, has_arrived):
    X, y = naive.simulate(500, 3)
    verdict = judged(exact(problem_of(X, y), away(X, y, distance)))
    assert verdict.has_arrived == has_arrived
    assert verdict.distance == pytest.approx(distance, rel=0.2, abs=1e-9)


def test_the_last_step_is_trusted_only_without_standard_errors(problem_of):
    X, y = naive.simulate(500, 3)
    state = exact(problem_of(X, y), away(X, y, 0.02))
    assert judged(state, GOAL._replace(with_errors=False)).has_arrived and not judged(state).has_arrived


@pytest.mark.parametrize("source", ["elsewhere", "sample", "diagonal"])
def test_no_other_model_stops_too_soon_and_each_stops_in_the_end(problem_of, source):
    X, y = naive.simulate(60_000, 4)
    problem, anchor = problem_of(X, y, alpha=1e-4), away(X, y, 30, alpha=1e-4)
    if source == "sample":
        sample = sampled(problem, 16)
        model = exact(sample.problem, anchor).model.replaced(inflation=sample.upweight)
    else:
        model = newton.start_at(problem, problem.evaluate(anchor, DIAGONAL if source == "diagonal" else HESSIAN)).model
    for seed, distance in enumerate([1e-6, *[1.01e-3] * 20]):
        state = exact(problem, anchor)._replace(point=problem.evaluate(away(X, y, distance, seed, 1e-4)), model=model)
        assert judged(state, Goal(1e-3, 1e-3)).has_arrived == (distance < 1e-3)


def test_a_separated_fit_never_arrives_however_small_its_decrement(problem_of):
    verdict = judged(exact(problem_of(np.array([[-1.0], [1.0]]), np.array([0, 1])), np.array([0, 40.0])))
    assert verdict.distance < 1e-8 and verdict.move == pytest.approx(1) and not verdict.has_arrived


def test_only_an_exact_well_conditioned_hessian_proves_existence(problem_of):
    X, y = naive.simulate(500, 3)
    best = away(X, y, 0)
    regular, aliased = exact(problem_of(X, y), best), exact(problem_of(X[:, [0, 1, 2, 2]], y), np.r_[best, 0])
    stale = regular._replace(point=regular.point._replace(hessian=None))
    assert [stopping.proves_existence(one, judged(regular)) for one in (regular, aliased, stale)] == [
        True,
        False,
        False,
    ]


def test_a_gap_tightens_the_target(problem_of):
    point = problem_of((100, 2)).evaluate(np.zeros(3))
    assert Goal(1.0, 1.0, gap=1e-8).target(point) == pytest.approx(math.sqrt(1e-8 * 100 * math.log(2)))


def test_idle_steps_are_counted_and_end_in_a_stall(problem_of):
    X, y = naive.simulate(500, 3)
    state = exact(problem_of(X, y), away(X, y, 1e-5))
    step = state.model.step(state.point)
    state, stalls = state._replace(pace=Pace(1, (step.distance,)), gains=Gains(state.point.value, step.distance)), []
    for _ in range(6):
        stalls.append(stopping.has_stalled(state, step, GOAL))
        state = state._replace(gains=stopping.gains_after(state, step, state.point, GOAL))
    assert stalls == [False] * 5 + [True]
    assert stopping.gains_after(state, step, state.point._replace(value=0.99 * state.point.value), GOAL).idle_steps == 0
