"""The route of each kind of problem, as a table; and the log that tells of it."""

import logging
import math

import naive
import numpy as np
import pandas as pd
import pytest

import fastlogit
from fastlogit._optimize.objective import Goal
from fastlogit._optimize.plan import Plan, Shape, compiled_rows, plan
from fastlogit._optimize.preconditioners.choice import FOR_CLASSES, FOR_ONE_PREDICTOR, Choice, Forecast, choose

GOAL = Goal(1e-3, 1e-3)


def dense(n, d, penalty="none", **fields):
    reading = n * (8 + d)
    return Shape(n, 1 + d, d, n * d, 1 + d, 1 + d, reading, reading + n * d * d / 24, penalty)._replace(**fields)


def sparse(n, d, per_row, penalty, **fields):
    reading = n * (8 + 3 * per_row)
    shape = Shape(n, 1 + d, 0, n * per_row, 1 + d, 1 + d, reading, reading + 1.5 * n * per_row**2, penalty)
    return shape._replace(**fields)


def route(step, *, is_compiled=False, copy=None, reduction=None, stride=0, trial=0):
    return Plan(is_compiled, copy, reduction, stride, step, trial)


ON_A_GPU = {"backend": "cuda", "round_trip": 8e5, "gradient_cost": 3e5, "hessian_sums_cost": 4e5}
ROUTES = {
    "small": (dense(1_000, 10), {}, route("exact", is_compiled=True)),
    "small, on NumPy": (dense(1_000, 10, backend="numpy"), {}, route("exact")),
    "small, of another family": (dense(1_000, 10, family="multinomial"), {}, route("exact")),
    "small, from a start": (dense(1_000, 10), {"is_steered": True}, route("exact")),
    "small, in files": (dense(1_000, 10, is_one_part=False), {}, route("exact")),
    "small, with no intercept": (dense(1_000, 10, size=10), {}, route("exact")),
    "small, with a ridge": (dense(1_000, 10, "ridge"), {}, route("exact")),
    "small, with a lasso": (dense(1_000, 10, "lasso"), {}, route("proximal")),
    "fairly tall": (dense(40_000, 10), {}, route("exact", stride=20)),
    "tall": (dense(1_000_000, 20), {}, route("exact", stride=32)),
    "tall, on a GPU": (dense(1_000_000, 20, **ON_A_GPU), {}, route("exact")),
    "embeddings": (dense(200_000, 768, "ridge"), {}, route("quasi-Newton", copy="sparse", stride=16)),
    "genes": (dense(64, 6_830, "ridge"), {}, route("quasi-Newton", reduction="row space")),
    "wide and long": (
        dense(2_000, 10_000, "ridge"),
        {},
        route("quasi-Newton", copy="sparse", reduction="row space", trial=119),
    ),
    "wide and long, along a path": (
        dense(2_000, 10_000, "ridge"),
        {"fits": 10},
        route("quasi-Newton", copy="sparse", reduction="row space"),
    ),
    "genes, with a limit": (dense(64, 6_830, "ridge"), {"is_steered": True}, route("quasi-Newton")),
    "genes, sparing some": (dense(64, 6_830, "other smooth"), {}, route("quasi-Newton")),
    "genes, with a lasso": (dense(64, 6_830, "lasso"), {}, route("quasi-Newton", reduction="working sets")),
    "a working set": (dense(64, 150, "lasso"), {"is_direct": True}, route("proximal")),
    "text": (sparse(25_000, 75_000, 130, "ridge"), {}, route("quasi-Newton")),
    "text, along a path": (sparse(25_000, 75_000, 130, "ridge"), {"fits": 10}, route("quasi-Newton", copy="trimmed")),
}


@pytest.mark.parametrize("name", ROUTES)
def test_the_route(name):
    shape, circumstances, expected = ROUTES[name]
    assert plan(shape, GOAL, **circumstances) == expected


def test_the_compiled_loop_takes_more_rows_in_a_batch_but_no_more_columns():
    assert 0 < compiled_rows("binomial", "numba", 48) < compiled_rows("binomial", "numba", 48, in_batch=True)
    assert not any(compiled_rows("binomial", "numba", n_columns, in_batch=True) for n_columns in (0, 49))


@pytest.mark.parametrize(
    "shape, steps, steps_left, scale, kind",
    [
        (sparse(70_000, 4_000, 6, "ridge"), 6, 50, 1.0, "border"),
        (sparse(70_000, 4_000, 6, "ridge"), 6, 1, 1.0, "diagonal"),  # all but there
        (dense(12_000, 784, "ridge"), 2, 1, 0.05, "sketch"),  # correlated, and so slower than it seems
        (dense(12_000, 784, "ridge"), 2, 1, 0.9, "diagonal"),
        (dense(12_000, 784, "lasso"), 6, 50, 0.05, "diagonal"),
        (dense(60_000, 784, "ridge", n_predictors=10, gradient_cost=1.5e8), 2, 50, 0.05, "sketch"),
        (dense(8_000, 384, "ridge", n_predictors=45, gradient_cost=3e7), 2, 50, 0.05, "shared sketch"),
        (dense(8_000, 384, "ridge", n_predictors=45, gradient_cost=3e7), 6, math.inf, 0.9, "diagonal"),
    ],
)
def test_the_preconditioner(shape, steps, steps_left, scale, kind):
    tuning = FOR_ONE_PREDICTOR if shape.n_predictors == 1 else FOR_CLASSES
    assert choose(shape, tuning, Choice(), Forecast(steps, steps_left, 0.0, lambda: scale)).kind == kind


def correlated(n, d):
    X, y = naive.simulate(n, d)
    return np.cumsum(X, axis=1), y


def panel(n, d):
    X, y = naive.simulate(n, d)
    return pd.DataFrame({"x": X[:, 0], "firm": np.arange(n) % 5, "y": y}), "y ~ x | firm"


@pytest.mark.parametrize(
    "data, options, phrases",
    [
        (naive.simulate(300, 3), {"backend": "numba"}, ["the compiled loop"]),
        (naive.simulate(100_000, 5), {}, ["100,000 rows, 6 coefficients", "a start from 1 row in 32", "exact steps"]),
        (naive.simulate(40, 400), {"alpha": 0.1}, ["penalty ridge", "the row space, which costs"]),
        (naive.simulate(200, 150), {"alpha": 0.03, "l1_ratio": 1}, ["working sets", "proximal steps"]),
        (correlated(3_000, 500), {"alpha": 1e-4}, ["quasi-Newton steps, with a Hessian at", "preconditioner after"]),
        (panel(500, 1), {}, ["converged, with conjugate-gradient steps"]),
    ],
)
def test_the_log_says_what_was_chosen(data, options, phrases, caplog):
    fastlogit.fit(*data, **options)
    assert not caplog.records
    with caplog.at_level(logging.DEBUG, logger="fastlogit"):
        fastlogit.fit(*data, **options)
    assert [phrase for phrase in phrases if phrase not in caplog.text] == []
