import naive
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal

import fastlogit
from fastlogit import theory

MEANS, COVARIANCE = np.array([[0.0, 1], [1, -0.5]]), np.array([[2, 0.6], [0.6, 1]])
MODEL = theory.gaussian_model(*MEANS, COVARIANCE, prior=0.3)


def test_the_sigmoid_inverts_the_log_odds():
    assert_allclose(theory.sigmoid(theory.logit([1e-300, 0.2, 0.5])), [1e-300, 0.2, 0.5])
    assert list(theory.sigmoid([-1e9, np.log(3), 1e9])) == [0, 0.75, 1]


def test_the_gaussian_model_is_bayes_rule():
    points = np.random.default_rng(0).normal(size=(50, 2)) * 2
    joint = np.array([multivariate_normal(mean, COVARIANCE).pdf(points) for mean in MEANS]).T * [0.7, 0.3]
    assert_allclose(MODEL.predict_proba(points), joint / joint.sum(1, keepdims=True))


def test_fits_approach_it_as_rows_are_added():
    random, errors = np.random.default_rng(0), []
    for n in (300, 10_000, 300_000):
        y = (random.random(n) < 0.3).astype(int)
        model = fastlogit.fit(random.multivariate_normal([0, 0], COVARIANCE, n) + MEANS[y], y)
        gaps = np.abs(naive.coefficients(model) - naive.coefficients(MODEL))
        assert (gaps < 4 * model.table()["stderr"]).all()
        errors.append(gaps.max())
    assert errors[0] > errors[1] > errors[2]


def test_bad_gaussians():
    for covariance, message in [
        (np.eye(3), "shapes"),
        ([[1, 2], [2, 1]], "definite"),
        ([[1, 0], [0.5, 1]], "symmetric"),
    ]:
        with pytest.raises(ValueError, match=message):
            theory.gaussian_model(*MEANS, covariance)


def test_cost_is_linear_in_each_size():
    base = np.array(theory.cost(10**6, 1000, 10))
    assert_allclose(theory.cost(10**7, 1000, 10) / base, [10, 10], rtol=0.01)
    assert_allclose(theory.cost(10**6, 10_000, 10) / base, [10, 10], rtol=0.01)
    assert_allclose(theory.cost(10**6, 1000, 100) / base, [10, 1])
