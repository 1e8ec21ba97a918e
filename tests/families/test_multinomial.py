"""Many classes, against scikit-learn, the binomial and naive oracles."""

import numpy as np
import pandas as pd
import pytest
from naive import with_ones
from numpy.testing import assert_allclose
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn_settings import in_every_version

import fastlogit

ERRORS = [{"covariance": kind} for kind in ("classical", "HC0", "HC1", "HC2", "HC3")]
ERRORS += [{"cluster": np.arange(400) % 25}]


def fit(X, y, **options):
    return fastlogit.fit(X, y, family="multinomial", **options)


def simulate(n_classes, n=400, d=3):
    random = np.random.default_rng(n_classes)
    X = random.normal(size=(n, d))
    return X + 2, (X @ random.normal(size=(d, n_classes)) / 2 + random.gumbel(size=(n, n_classes))).argmax(axis=1)


def assert_same_table(ours, theirs):
    assert_allclose(ours.table()["coef"], theirs.table()["coef"], atol=1e-6)
    assert_allclose(ours.covariance, theirs.covariance, rtol=1e-5, atol=1e-8)
    assert_allclose([ours.loglik, ours.null_loglik], [theirs.loglik, theirs.null_loglik])


@pytest.mark.parametrize(("l1_ratio", "solver"), [(0, "newton-cholesky"), (0.5, "saga"), (1, "saga")])
def test_a_penalty_agrees_with_scikit_learn(l1_ratio, solver):
    X, y = simulate(3)
    penalty = in_every_version({"l1_ratio": l1_ratio}) if l1_ratio else {}
    theirs = LogisticRegression(C=0.1, **penalty, solver=solver, tol=1e-10, max_iter=10_000).fit(X, y)
    model = fit(X, y, alpha=1 / (0.1 * y.size), l1_ratio=l1_ratio)
    assert_allclose(model._fitted.coef_with_intercept, np.c_[theirs.intercept_, theirs.coef_], atol=1e-6)
    assert np.array_equal(model.coef == 0, theirs.coef_ == 0)


@pytest.mark.parametrize("errors", [*ERRORS, {}])
@pytest.mark.parametrize("weight", [None, 1.0 + np.arange(400) % 3, 0.3 + np.arange(400) % 3])
def test_two_classes_give_the_binomial(errors, weight):
    X, y = simulate(2)
    assert_same_table(fit(X, y, sample_weight=weight, **errors), fastlogit.fit(X, y, sample_weight=weight, **errors))


@pytest.mark.parametrize("errors", ERRORS)
def test_another_reference_gives_the_same_contrasts(errors):
    X, y = simulate(3)
    first, last = fit(X, y, **errors), fit(X, y, reference={"y": 2}, **errors)
    change = np.kron([[0, -1], [1, -1]], np.eye(4))
    assert last.table()["class"] == [0] * 4 + [1] * 4
    assert_allclose(
        last._fitted.coef_with_intercept,
        first._fitted.coef_with_intercept - first._fitted.coef_with_intercept[2],
        atol=1e-7,
    )
    assert_allclose(last.covariance, change @ first.covariance @ change.T, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("family", ["binomial", "multinomial"])
def test_hc3_is_accurate_beside_a_row_with_a_leverage_near_1(family):
    x, y = np.array([0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1e6]), np.array([0, 0, 0, 1, 1, 0, 0, 0, 0, 1, 1])
    model, design = fastlogit.fit(x[:, None], y, family=family, covariance="HC3"), with_ones(x)
    chance, against = model.predict_proba(x[:, None]).T[::-1]
    bread = np.linalg.inv(design.T * (chance * against) @ design)
    leverage = chance * against * (design @ bread * design).sum(axis=1)
    scores = design @ bread * (np.where(y, against, -chance) / (1 - leverage))[:, None]
    assert leverage.max() > 0.9999
    assert_allclose(model.covariance, scores.T @ scores, rtol=1e-3)


@pytest.mark.parametrize("route", [(0, 1), (1, 0)], ids=["pairs", "wide rows"])
def test_both_routes_give_the_naive_hessian(route, monkeypatch):
    monkeypatch.setattr("fastlogit._families.softmax.route_costs", lambda *_: (*route, np.inf))
    (X, y), weight, level = simulate(4), 1 + np.arange(400) % 3, np.arange(400) % 7
    frame = pd.DataFrame(X, columns=list("abc")).assign(f=pd.Categorical(level))
    model = fit(frame, y, sample_weight=weight, reference={"y": 1})
    design = np.c_[with_ones(X), level[:, None] == np.arange(1, 7)]
    chances = softmax(design @ model._fitted.coef_with_intercept.T, axis=1)[:, [0, 2, 3]]
    rows = zip(weight, chances, design, strict=True)
    hessian = sum(count * np.kron(np.diag(p) - np.outer(p, p), np.outer(x, x)) for count, p, x in rows)
    assert_allclose(model.covariance @ hessian, np.eye(30), atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"alpha": 0.05}, {"alpha": 0.05, "l1_ratio": 1}])
def test_gradient_descent_reaches_the_same_fit(options):
    X, y = simulate(3, n=60, d=1)
    assert_allclose(
        fit(X, y, solver="gd", **options)._fitted.coef_with_intercept,
        fit(X, y, **options)._fitted.coef_with_intercept,
        atol=2e-3,
    )


def test_a_third_label_names_the_option():
    with pytest.raises(ValueError, match=r"has 3 classes.*family='multinomial'"):
        fastlogit.fit(*simulate(3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offset": np.zeros(400)}, "offset cannot go with family='multinomial'"),
        ({"trials": np.ones(400)}, "trials cannot go with family='multinomial'"),
        ({"firth": True}, "firth cannot go with family='multinomial'"),
        ({"positive": 1}, "positive cannot go with family='multinomial'"),
        ({"reference": {"y": 7}}, "gives 7, which is not a class of y; it has 0, 1, 2"),
        ({"reference": {"z": 1}}, "reference names 'z'"),
        ({"reference": 1}, "reference must be a mapping"),
    ],
)
def test_options_that_do_not_apply_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(*simulate(3), **options)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.arange(400), "looks like an id"),
        (np.rint(np.random.default_rng(0).normal(150, 30, 400)), "looks continuous"),
        (np.arange(400) % 40 / 7, "looks continuous"),
        (np.ones(400), "only one"),
    ],
)
def test_an_outcome_that_is_not_classes_is_refused(y, message):
    with pytest.raises(ValueError, match=message):
        fit(simulate(3)[0], y)
