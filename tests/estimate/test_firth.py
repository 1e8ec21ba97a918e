"""Firth's penalised likelihood has several maxima on small, skewed data. With one slope, a grid finds them all."""

import numpy as np
import pytest
from scipy.special import expit

import fastlogit

DROP = 1.920729410347062  # half the 95% point of chi-square on one degree of freedom


def skewed(seed):
    random = np.random.default_rng(seed)
    x = np.exp(2 * random.standard_normal(25))
    return x, random.logistic(size=25) < 2 * x - 2


def profile(x, y, slopes):
    """The penalised log-likelihood at each slope, with the best intercept on a fine grid."""
    eta = np.linspace(-56, 4, 1201)[:, None, None] + slopes[:, None] * x
    weight = expit(eta) * expit(-eta)
    mean = (weight * x).sum(2, keepdims=True) / weight.sum(2, keepdims=True)
    determinant = weight.sum(2) * (weight * (x - mean) ** 2).sum(2)
    return (np.log(determinant + 1e-300) / 2 - np.logaddexp(0, np.where(y, -eta, eta)).sum(2)).max(0)


@pytest.mark.parametrize("seed", range(10))
def test_the_highest_maximum_and_the_whole_interval(seed):
    x, y = skewed(seed)
    slopes = np.sinh(np.linspace(-7, 11, 150)) / 500
    heights, model = profile(x, y, slopes), fastlogit.fit(x[:, None], y, firth=True)
    [top] = profile(x, y, model.coef)
    assert top > heights.max() - 2e-3
    ends, inside = fastlogit.profile_intervals(model, x[:, None], y)[1], slopes[heights > top - DROP + 5e-3]
    assert ends[0] <= inside.min() and inside.max() <= ends[1]
    assert np.abs(profile(x, y, ends) - (top - DROP)).max() < 5e-3


def test_several_far_rows_are_let_go_together():
    random = np.random.default_rng(0)
    X = random.standard_normal((400, 3))
    y = random.logistic(size=400) < X.sum(1)
    bulk = fastlogit.fit(X, y, firth=True)
    whole = fastlogit.fit(np.r_[X, 3000 * np.eye(3)], np.r_[y, [True] * 3], firth=True)
    assert np.allclose(whole.coef, bulk.coef, atol=1e-5)
