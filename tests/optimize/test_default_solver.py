"""The promised accuracy on the kinds of data that defeat samples, starts and stopping rules."""

import naive
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.special import expit

import fastlogit

N = 250_000


def draw(kind, seed=0):
    random = np.random.default_rng(seed)
    X, weight = random.standard_normal((N, 10)), None
    if kind == "heavy tails":
        X[:, :3] = random.standard_cauchy((N, 3))
    if kind == "rare column":
        X[:, 0] = np.isin(np.arange(N), random.choice(N, 12))
    if kind == "correlated":
        X[:, 1:] = X[:, :1] + 1e-3 * X[:, 1:]
    slopes = random.standard_normal(10) * (8 if kind == "strong signal" else 0.4)
    y = random.random(N) < expit(X @ slopes - (9 if kind == "rare events" else 0.5))
    if kind == "sorted":
        X, y = X[np.lexsort((X[:, 0], y))], np.sort(y)
    if kind == "raw units":
        X = (X + random.uniform(0, 2000, 10)) * 10 ** random.uniform(-6, 9, 10)
    if kind == "uneven weights":
        weight = np.exp(3 * random.standard_normal(N))
    return X.astype("f4" if kind == "float32" else "f8"), y, weight


KINDS = "plain,sorted,raw units,rare events,rare column,heavy tails,correlated,strong signal,uneven weights,float32"


@pytest.mark.parametrize("kind", KINDS.split(","))
def test_within_a_thousandth_of_a_standard_error(kind):
    X, y, weight = draw(kind)
    coefficients, errors = naive.newton(X, y, weight)
    for covariance in (None, "classical"):
        model = fastlogit.fit(X, y, sample_weight=weight, covariance=covariance, backend="numba")
        assert (np.abs(naive.coefficients(model) - coefficients) < 1e-3 * errors).all()
        assert model.converged and model.epochs < 25
    assert_allclose(model.table()["stderr"], errors, rtol=1e-5)


def test_an_easy_problem_takes_few_passes():
    X, y, _ = draw("sorted")
    assert fastlogit.fit(X, y, covariance=None).epochs <= 6


def test_a_looser_tol_is_honoured():
    X, y, _ = draw("plain")
    loose, (coefficients, errors) = fastlogit.fit(X, y, covariance=None, tol=1), naive.newton(X, y)
    assert (np.abs(naive.coefficients(loose) - coefficients) < errors).all()
    assert loose.epochs < fastlogit.fit(X, y, covariance=None).epochs


@pytest.mark.parametrize("n", [300, N])
@pytest.mark.parametrize("far", [1e4, 1e8, 1e13])
@pytest.mark.parametrize("alpha", [0, 1e-6])
def test_a_far_row_on_its_own_side_changes_nothing(n, far, alpha):
    X, y = naive.simulate(n, 9)
    coefficients, errors = naive.newton(X, y, alpha=alpha * (n + 1) / n)
    outlier = far * np.sign(coefficients[1:]) * (np.arange(9) == np.abs(coefficients[1:]).argmax())
    model = fastlogit.fit(np.r_[[outlier], X], np.r_[1, y], alpha=alpha, covariance=None)
    assert (np.abs(naive.coefficients(model) - coefficients) < 1e-3 * errors).all()


def test_a_step_into_an_exponential_wall_does_not_stall():
    X, y = naive.simulate(90_000, 11, intercept=-3)
    X[:, -1], y[:3000] = np.arange(90_000) < 3000, np.arange(3000) > 0
    model, (coefficients, errors) = fastlogit.fit(X, y), naive.newton(X, y)
    assert (np.abs(naive.coefficients(model) - coefficients) < 1e-3 * errors).all() and model.epochs < 50


def test_a_faint_lasso_on_wide_data():
    X, y = naive.simulate(80, 500)
    model = fastlogit.fit(X, y, alpha=1e-6, l1_ratio=1.0)
    assert naive.optimality_violation(X, y, model, 1e-6, 1.0) < 1e-3 and np.count_nonzero(model.coef) < 80


def test_a_polynomial_in_the_year():
    random = np.random.default_rng(0)
    year, y = random.integers(1990, 2025, 3000).astype(float), random.random(3000) < 0.4
    raw, centred = (fastlogit.fit(np.c_[x, x**2, x**3], y) for x in (year, year - 2007))
    assert raw.aliased == ()
    assert_allclose([raw.loglik, raw.coef[2]], [centred.loglik, centred.coef[2]], rtol=1e-5)


def test_offsets_that_saturate_the_start():
    X, y = naive.simulate(400, 2)
    model = fastlogit.fit(X, y, offset=400 + 150 * X[:, 0])
    assert_allclose(naive.coefficients(model), naive.newton(X, y)[0] - [400, 150, 0], atol=1e-6)


@pytest.mark.parametrize("l1_ratio", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("n, d, alpha", [(300, 8, 0.02), (60, 400, 0.01), (3000, 300, 0.002), (60_000, 40, 0.01)])
def test_the_elastic_net_is_optimal(backend, n, d, alpha, l1_ratio):
    X, y = naive.simulate(n, d)
    X[:, 1] = X[:, 0]
    model = fastlogit.fit(X + 5, y, alpha=alpha, l1_ratio=l1_ratio, backend=backend)
    assert naive.optimality_violation(X + 5, y, model, alpha, l1_ratio) < (1e-6 if n < 10_000 else 5e-3)
    assert (model.coef == 0).any() == (l1_ratio > 0)


@pytest.mark.parametrize("l1_ratio", [0.0, 0.1, 1.0])
def test_more_columns_than_a_hessian_could_hold(backend, l1_ratio):
    X = sp.random_array((6000, 30_000), density=1e-3, format="csr", rng=0)
    y = np.random.default_rng(0).random(6000) < expit(X @ np.random.default_rng(1).standard_normal(30_000) - 1)
    model = fastlogit.fit(X, y, alpha=3e-5, l1_ratio=l1_ratio, backend=backend)
    assert naive.optimality_violation(X, y, model, 3e-5, l1_ratio) < 1e-3


def test_tol_holds_without_a_hessian():
    X, y = naive.simulate(4000, 700)
    X[:, 1:] += X[:, :-1]
    (coefficients, errors), model = naive.newton(X, y, alpha=1e-3), fastlogit.fit(X, y, alpha=1e-3, tol=0.1)
    assert (np.abs(naive.coefficients(model) - coefficients) < 0.1 * errors).all()


def test_standardize_penalises_unit_variance_columns():
    X, y = naive.simulate(500, 6)
    X = X * [1, 1e3, 1e-3, 5, 1, 0] + 7
    model = fastlogit.fit(X, y, alpha=0.03, l1_ratio=0.5, standardize=True)
    assert naive.optimality_violation(X, y, model, 0.03, 0.5, np.r_[X.std(0)[:5], 1]) < 1e-6


def test_the_path_equals_separate_fits():
    X, y = naive.simulate(300, 130)
    path = fastlogit.fit_path(X, y, alphas=12)
    assert not path.coefs[0].any() and fastlogit.fit(X, y, alpha=path.alphas[0] * 0.999, l1_ratio=1).coef.any()
    for alpha, coef, intercept in list(zip(path.alphas, path.coefs, path.intercepts, strict=True))[::4]:
        assert_allclose(
            np.r_[intercept, coef], naive.coefficients(fastlogit.fit(X, y, alpha=alpha, l1_ratio=1)), atol=1e-6
        )
    assert list(fastlogit.fit_path(X, y, alphas=[0.01, 0.1]).alphas) == [0.01, 0.1]
    with pytest.raises(ValueError, match="alphas"):
        fastlogit.fit_path(X, y, alphas=[0.1, 0])


def test_a_lasso_path_does_not_jump_between_two_levels(backend):
    X, y = naive.simulate(400, 2)
    path = fastlogit.fit_path(np.c_[X[:, 0] > 0, X[:, 0] <= 0, X[:, 1]], y, alphas=25, backend=backend)
    contrast = path.coefs[:, 0] - path.coefs[:, 1]
    assert (np.abs(np.diff(path.coefs[:, 0])) <= np.abs(np.diff(contrast)) + 0.01).all()
