"""The policy for Hessians alone, and the reuse of a solution's model."""

from types import SimpleNamespace

import naive
import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastlogit._optimize import newton
from fastlogit._optimize.objective import UNMETERED, Meter
from fastlogit._optimize.stopping import Gains, Goal, Pace, State
from fastlogit._progress import Progress
from fastlogit.backends.protocol import GRADIENT, HESSIAN

GOAL = Goal(1e-6, 1e-3)


@pytest.mark.parametrize(
    "cost, steps, distances, goal, order",
    [
        (1.5, 1, (1.0,), GOAL, HESSIAN),  # cheap
        (10, 3, (1.0, 0.9, 0.8), GOAL, GRADIENT),  # slow, but it has not yet cost half as much
        (10, 5, (1.0, 0.9, 0.8), GOAL, HESSIAN),
        (10, 5, (1.0, 1e-2, 1e-4), GOAL, GRADIENT),  # all but there
        (10, 5, (1.0, 1e-3, 1e-5), GOAL._replace(with_hessian=True), HESSIAN),
    ],
)
def test_the_next_order(cost, steps, distances, goal, order):
    objective, model = (
        SimpleNamespace(hessian_cost=cost, has_cheap_hessian=cost < 2, has_bulky_hessian=False),
        SimpleNamespace(has_hessian=True, step_cost=0.0),
    )
    state = State(objective, SimpleNamespace(value=1.0), model, Pace(steps, distances), Gains(1.0))
    assert newton.next_order(state, goal) == order


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_a_move_updates_the_model_and_leaves_the_old_state_alone(problem_of, l1_ratio):
    problem = problem_of((300, 4), alpha=1e-3, l1_ratio=l1_ratio)
    state = newton.start(problem, problem.null_point())
    first = state.model.step(state.point)
    x = state.point.x + first.change
    updated, renewed = (newton.moved(state, problem.evaluate(x, one), state.gains, GOAL) for one in (GRADIENT, HESSIAN))
    assert (updated.hessians, renewed.hessians) == (0, 1)
    assert_allclose(state.model.step(state.point).change, first.change, rtol=0)
    stale, learnt, true = (one.model.step(updated.point).change for one in (state, updated, renewed))
    assert np.linalg.norm(learnt - true) < np.linalg.norm(stale - true)
    assert newton.improved(renewed, UNMETERED) is None
    assert_allclose(newton.improved(updated, UNMETERED).hessian, renewed.point.hessian)


@pytest.mark.parametrize("difference, is_near_singular", [(1.0, False), (1e-8, True)])
def test_only_a_nearly_singular_hessian_is_refined(problem_of, difference, is_near_singular):
    X, y = naive.simulate(300, 2)
    X[:, 1] = X[:, 0] + difference * X[:, 1]
    state = newton.start(problem_of(X, y), np.zeros(3))
    refined_state = newton.refined(state, state.model.step(state.point), GOAL, UNMETERED)
    assert (refined_state is not None) == is_near_singular
    if is_near_singular:
        assert_allclose(
            np.linalg.norm(refined_state.point.root @ [0, 1, -1]), np.linalg.norm(X @ [1, -1]) / 2, rtol=1e-5
        )


@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
def test_a_solution_starts_a_weaker_penalty_with_no_new_hessian(problem_of, l1_ratio, monkeypatch):
    X, y = naive.simulate(3_000, 250)
    strong, weak = (problem_of(X, y, alpha, l1_ratio) for alpha in (0.005, 0.004))
    earlier = newton.minimise(newton.start(strong, strong.null_point()), GOAL._replace(with_hessian=True))
    meter, orders = Meter(Progress(False, "", "")), []
    monkeypatch.setattr(meter, "evaluate", lambda one, x, order: orders.append(order) or one.evaluate(x, order))
    state = newton.start(weak, earlier.x, earlier.model.carried_to(weak.penalty), meter)
    solution = newton.minimise(state, Goal(1e-3, 1e-3), meter)
    assert state.model.overstatement == pytest.approx(1 if l1_ratio == 1 else 1.25)
    assert solution.outcome == "converged" and set(orders) == {GRADIENT}
    model = SimpleNamespace(intercept=solution.x[0], coef=solution.x[1:])
    assert naive.optimality_violation(X, y, model, 0.004, l1_ratio) < 1e-3


def test_a_model_is_not_carried_to_another_kind_of_penalty(problem_of):
    ridge, lasso = (problem_of((100, 3), alpha=0.1, l1_ratio=ratio) for ratio in (0, 1))
    assert newton.start(ridge, np.zeros(4)).model.carried_to(lasso.penalty) is None
