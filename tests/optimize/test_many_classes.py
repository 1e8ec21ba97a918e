"""The multinomial solver without a Hessian: its preconditioners, its bound, and its memory."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.special import log_softmax, softmax

import fastlogit
from fastlogit._optimize import problem
from fastlogit._optimize.penalty import elastic_net
from fastlogit._optimize.preconditioners.classes import ClassDiagonal, PerClassBlocks, _weak_directions, shared_sketch
from fastlogit._optimize.preconditioners.sketch import sketch
from fastlogit._optimize.solve import solve
from fastlogit._optimize.steps.quasi_newton import first_steps
from fastlogit._optimize.stopping import Goal
from fastlogit._options import Options
from fastlogit._prepare import prepare


def classes(n, d, k, correlation=0.0, seed=0):
    random = np.random.default_rng(seed)
    y = np.r_[np.arange(k), random.integers(k, size=n - k)]
    X = random.normal(size=(n, d)) + random.normal(size=(k, d))[y] * 2 / d**0.5
    return X @ np.linalg.qr(random.normal(size=(d, d)))[0] * np.arange(1, d + 1) ** -correlation @ mixing(d) + 1, y


def mixing(d):
    return np.linalg.qr(np.random.default_rng(d).normal(size=(d, d)))[0] * 5


def factors(n, k):
    random = np.random.default_rng(1)
    codes = [random.integers(levels, size=n) for levels in (300, 150, 4)]
    eta = sum(random.normal(size=(code.max() + 1, k))[code] for code in codes) / 2
    X = sp.hstack([sp.csr_array((np.ones(n), code, np.arange(n + 1))) for code in codes], format="csr")
    return X, (eta + random.gumbel(size=eta.shape)).argmax(1)


def objective_and_violation(model, X, y, alpha, l1_ratio=0.0, factor=1.0):
    """The second is the largest breach of the conditions for an optimum, in units of the penalty."""
    W, eta = model.coef, X @ model.coef.T + model.intercept
    residuals = (softmax(eta, axis=1) - np.eye(len(W))[y]) / len(y)
    gradient, l1 = (X.T @ residuals).T + alpha * factor * (1 - l1_ratio) * W, alpha * factor * l1_ratio
    breach = np.where(W != 0, np.abs(gradient + l1 * np.sign(W)), np.abs(gradient) - l1).max()
    penalty = np.sum(factor * (l1_ratio * np.abs(W) + (1 - l1_ratio) / 2 * W**2))
    return alpha * penalty - log_softmax(eta, axis=1)[np.arange(len(y)), y].mean(), breach / alpha


@pytest.fixture
def no_room(monkeypatch):
    """Makes every Hessian too large, until it is undone."""
    return lambda: monkeypatch.setattr("fastlogit._optimize.plan.WIDEST_HESSIAN", 0)


@pytest.mark.parametrize(
    "data, options",
    [
        (lambda: classes(900, 30, 5, 1.0), {}),
        (lambda: classes(900, 30, 2, 1.0), {"fit_intercept": False}),
        (lambda: classes(900, 12, 40, 1.0), {"reference": {"y": 7}}),
        (lambda: classes(900, 30, 5), {"penalty_factor": np.r_[0, 0, np.linspace(0.5, 2, 28)]}),
        (lambda: classes(600, 30, 5), {"l1_ratio": 1.0}),
        (lambda: classes(600, 30, 4), {"l1_ratio": 0.5}),
        (lambda: factors(3_000, 3), {}),
    ],
)
def test_the_gap_alone_finds_the_optimum(data, options, backend, no_room):
    (X, y), penalty = data(), (2e-3, options.get("l1_ratio", 0.0), options.get("penalty_factor", 1.0))
    options = {"family": "multinomial", "alpha": penalty[0], "backend": backend, **options}
    exact = fastlogit.fit(X, y, **options)
    no_room()
    model = fastlogit.fit(X, y, **options)
    objective, violation = objective_and_violation(model, X, y, *penalty)
    assert objective <= objective_and_violation(exact, X, y, *penalty)[0] * (1 + 1e-10) and violation < 1e-4
    assert_allclose(model.predict_proba(X), exact.predict_proba(X), atol=1e-5)
    assert abs(model.intercept.sum()) < 1e-9


def test_a_timestamp_does_not_keep_the_gap_open(no_room):
    X, y = classes(2_000, 20, 4)
    X[:, 0] = 1.7e9 + 1e7 * X[:, 0]
    X[:, 1] = X[:, 0] + 3e3 * X[:, 1]
    exact = fastlogit.fit(X, y, family="multinomial", alpha=1e-3)
    no_room()
    model = fastlogit.fit(X, y, family="multinomial", alpha=1e-3, tol=1e-3)
    assert_allclose(model.predict_proba(X), exact.predict_proba(X), atol=1e-4)


@pytest.fixture
def ridge_problem():
    def make(X, y, strength=1.0):
        prepared = prepare(X, {"y": y}, options := Options(family="multinomial", alpha=1.0, backend="numpy"))
        free = prepared.free(options)
        penalty = elastic_net(strength, 0.0, free.gather_columns(prepared.design_multipliers()))
        return problem.Problem(prepared.data.centred(), free, penalty)

    with np.errstate(all="ignore"):
        yield make


@pytest.mark.parametrize("kind", ["diagonal", "shared", "own"])
def test_a_preconditioner_is_symmetric_and_near_the_hessian(kind, ridge_problem):
    ridge = ridge_problem(*classes(4_000, 8, 4, 0.0 if kind == "diagonal" else 2.0))
    x = solve(ridge, Goal(1e-3, 1.0)).x
    point = ridge.evaluate(x, "outline")
    plain = ClassDiagonal.of(ridge, point)
    made = {
        "diagonal": lambda: plain,
        "shared": lambda: shared_sketch(ridge, point, plain, 2_000),
        "own": lambda: PerClassBlocks.of(ridge, point, plain.symmetry, lambda view, at: sketch(view, at, 2_000)),
    }[kind]()
    inverse = np.array([made.solve(unit) for unit in np.eye(x.size)])
    assert_allclose(inverse, inverse.T, atol=1e-5 * np.abs(inverse).max())
    assert_allclose(made.inverse_form(x), x @ inverse @ x, rtol=1e-4)
    ratios = np.linalg.eigvals(inverse @ ridge.evaluate(x, "hessian").hessian).real
    assert ratios.min() > 0.15 and ratios.max() < 4


@pytest.mark.parametrize("seed", range(4))
def test_the_certificate_bounds_the_excess(seed, ridge_problem):
    ridge = ridge_problem(*classes(500, 6, 3 + seed, seed=seed), strength=30.0)
    best = solve(ridge, Goal(1e-8, 1.0))
    for entries in (slice(None), slice(ridge.free.n_intercepts)):
        x = best.x.copy()
        x[entries] += np.random.default_rng(seed).normal(size=x[entries].size) * 1e-4
        point = ridge.evaluate(x, "outline")
        model = first_steps(ridge, point)
        bound, excess = model.certificate(point, model.step(point), 0.0)[1], point.value - ridge.evaluate(best.x).value
        assert excess * 0.999 <= bound**2 / 2 < 300 * excess


def test_a_group_that_is_seldom_confused_with_the_rest_is_a_weak_direction():
    confusion = np.kron(np.eye(2), np.ones((3, 3))) + 0.01
    (weak,) = _weak_directions(confusion).T
    assert_allclose(weak * np.sign(weak[0]), np.repeat([1, -1], 3) / 6**0.5)
    assert not _weak_directions(np.ones((5, 5))).size


@pytest.mark.parametrize(
    "data, most",
    [
        (lambda: classes(4_000, 200, 6, 1.0), 35),
        (lambda: classes(4_000, 100, 90, 1.0), 40),
        (lambda: factors(30_000, 20), 40),
    ],
)
@pytest.mark.on_host
def test_correlated_columns_and_factors_take_few_passes(data, most):
    X, y = data()
    assert fastlogit.fit(X, y, family="multinomial", alpha=1 / y.size, tol=1e-3).epochs <= most


def test_a_thousand_classes_hold_no_square_matrix():
    X, y = classes(3_000, 32, 1_000)
    fastlogit.fit(X, y % 3, family="multinomial", alpha=0.1, backend="numba")  # compiling is not counted
    tracemalloc.start()
    model = fastlogit.fit(X, y, family="multinomial", alpha=0.1, backend="numba")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.coef.shape == (1_000, 32) and objective_and_violation(model, X, y, 0.1)[1] < 1e-3
    assert peak < 250e6  # the intercepts' rows of the Hessian alone would take more


def test_wide_data_is_solved_in_the_span_of_its_rows():
    X, y = classes(40, 400, 4)
    model = fastlogit.fit(X, y, family="multinomial", alpha=0.05)
    assert model.epochs <= 3 and objective_and_violation(model, X, y, 0.05)[1] < 1e-5


def test_mostly_zero_columns_get_the_answer_of_their_sparse_copy():
    X, y = factors(3_000, 3)
    dense, sparse = (fastlogit.fit(one, y, family="multinomial", alpha=1e-3) for one in (X.toarray(), X))
    assert_allclose(dense.coef, sparse.coef, atol=1e-4)


@pytest.mark.parametrize("n_classes", [5, 40])
def test_partitions_get_the_same_preconditioners(n_classes, no_room):
    dask_array = pytest.importorskip("dask.array")
    X, y = classes(3_000, 40, n_classes, 1.0)
    no_room()
    whole, parted = (
        fastlogit.fit(*data, family="multinomial", alpha=1e-3, backend="numpy")
        for data in ((X, y), (dask_array.from_array(X, (1_000, 40)), dask_array.from_array(y, 1_000)))
    )
    assert_allclose(parted.coef, whole.coef, atol=1e-3)  # the standard errors are up to 0.6
    assert parted.epochs < 1.3 * whole.epochs
