"""Start and end times span what the start and the duration do, on which any method gets the answer right."""

import naive
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import fastlogit


def visits(n, mean_duration, seed=5):
    """The two times, the duration in units of its mean, and an outcome that depends on that alone."""
    random = np.random.default_rng(seed)
    start = 1.6e9 + random.integers(10**8, size=n)
    end = start + random.gamma(2, mean_duration / 2, n)
    duration = (end - start) / mean_duration
    return np.c_[start, end], duration, random.logistic(size=n) < 1.5 - 1.5 * duration


@pytest.mark.parametrize("l1_ratio", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("mean_duration, others", [(100, 250), (0.2, 250), (0.2, 2)])
def test_a_penalised_fit_finds_the_duration(backend, l1_ratio, mean_duration, others):
    times, duration, y = visits(3000, mean_duration)
    noise = np.random.default_rng(0).standard_normal((3000, others))
    model = fastlogit.fit(np.c_[times, noise], y, alpha=1e-11, l1_ratio=l1_ratio, backend=backend)
    coefficients, errors = naive.newton(np.c_[times[:, 0], duration, noise], y)  # so faint a penalty changes nothing
    assert model.converged and abs(model.coef[1] * mean_duration - coefficients[2]) < 1e-3 * errors[2]


@pytest.mark.parametrize("l1_ratio", [0.0, 0.01])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_and_with_more_terms_than_a_hessian_could_hold(l1_ratio, fit_intercept):
    """The slope along the duration must vanish, which that along either time alone would not show."""
    times, duration, y = visits(9000, 20)
    levels, options = sp.eye_array(9000), {"alpha": 1e-3, "l1_ratio": l1_ratio, "fit_intercept": fit_intercept}
    model = fastlogit.fit(sp.hstack([times, levels]), y, **options)
    residual = model.predict_proba(sp.hstack([times, levels]))[:, 1] - y
    ridge, lasso = 9 * (1 - l1_ratio), 9 * l1_ratio
    along_duration = residual @ (20 * duration) + ridge * (model.coef[1] - model.coef[0]) - 2 * lasso
    assert np.count_nonzero(model.coef) > 8192 and abs(along_duration) < 0.01 * np.linalg.norm(20 * duration) / 4


@pytest.mark.parametrize("options", [{}, {"covariance": "HC3"}, {"firth": True}, {"cluster": np.arange(2000) // 4}])
@pytest.mark.parametrize("constant", ["first", "last", "a factor"])
def test_a_constant_of_ones_own_is_an_intercept(options, constant):
    random = np.random.default_rng(1)
    year, is_odd = random.integers(2016, 2024, 2000).astype(float), np.arange(2000) % 2
    y, powers = random.logistic(size=2000) < 0.1 * (year - 2019) ** 2 - 0.6, np.c_[year, year**2]
    X, at = {
        "first": (np.c_[np.ones(2000), is_odd, powers], 3),
        "last": (np.c_[powers, is_odd, np.full(2000, 0.1)], 1),
        "a factor": (np.c_[powers, is_odd, 1 - is_odd], 1),
    }[constant]
    own = fastlogit.fit(X, y, fit_intercept=False, **options)
    centred = fastlogit.fit(np.c_[is_odd, year - 2019, (year - 2019) ** 2], y, **options)
    assert own.aliased == () and abs(own.loglik - centred.loglik) < 1e-5
    for column in ("coef", "stderr"):
        assert_allclose(own.table()[column][at], centred.table()[column][3], rtol=1e-5)
    if options.keys() <= {"firth"}:
        limits = fastlogit.profile_intervals(centred, np.c_[is_odd, year - 2019, (year - 2019) ** 2], y)[3]
        assert_allclose(fastlogit.profile_intervals(own, X, y)[at], limits, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::fastlogit.CollinearityWarning")
def test_a_second_constant_is_still_aliased():
    year = np.arange(200.0) % 9 + 2012
    X = np.c_[year, np.ones(200), year**2, np.full(200, 3.0), 2 * year]
    assert fastlogit.fit(X, np.arange(200) % 4 == 0, fit_intercept=False).aliased == ("x3", "x4")


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("far", [1e8, 1e12])
def test_a_code_across_a_row_aliases_nothing(convert, far):
    X, y = naive.simulate(800, 3)
    coefficients, errors = naive.newton(X, y)
    table = fastlogit.fit(convert(np.r_[X, [[far] * 3]]), np.r_[y, coefficients[1:].sum() > 0]).table()
    assert_allclose([table["coef"], table["stderr"]], [coefficients, errors], rtol=1e-6)


def test_a_heavy_row_aliases_nothing():
    X, y = naive.simulate(50, 2)
    X, y, weight = np.r_[X, [[20, 30]]], np.r_[y, 1], np.r_[np.ones(50), 1e15]
    model = fastlogit.fit(X, y, sample_weight=weight)
    _, gradient, _ = naive.sums(naive.with_ones(X), y, naive.coefficients(model), weight)
    assert model.aliased == () and np.abs(gradient).max() < 1e-5


def test_survey_weights_reach_a_light_group():
    X, y = naive.simulate(400_000, 6)
    X[:, 0] = is_light = np.arange(400_000) % 50 == 0
    weight = np.where(is_light, 1e-6, 1.5)
    quick, full = (fastlogit.fit(X, y, sample_weight=weight, covariance=kind) for kind in (None, "auto"))
    assert (np.abs(quick.coef - full.coef) < 1e-3 * full.table()["stderr"][1:]).all()
