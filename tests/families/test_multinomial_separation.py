"""Separation among many classes: what is infinite, what is left, and how the warning says so."""

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
from differential.class_oracles import comparisons, possible_signs
from naive import with_ones
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits, load_iris

import fastlogit
from fastlogit._estimate.separation import alternatives, limit


def fit_separated(X, y, **options):
    """The model, and its warning."""
    with pytest.warns(fastlogit.FitWarning) as caught:
        model = fastlogit.fit(X, y, family="multinomial", **options)
    return model, str(caught.pop(fastlogit.SeparationWarning).message)


@pytest.fixture(scope="module")
def iris():
    data = load_iris(as_frame=True)
    return data.data, data.target_names[data.target]


def test_a_class_apart_leaves_the_fit_of_the_others(iris):
    (X, y), terms = iris, ["Intercept", *iris[0]]
    model, message = fit_separated(X, y, reference={"y": "versicolor"})
    others = fastlogit.fit(X[50:], y[50:])
    assert model.separated == tuple(f"setosa: {term}" for term in terms)
    assert_allclose(model.table()["coef"][5:], others.table()["coef"], rtol=1e-6)
    assert_allclose(model.table()["stderr"][5:], others.table()["stderr"], rtol=1e-5)
    assert_allclose(model.predict_proba(X)[50:, 1:], others.predict_proba(X[50:]), atol=1e-7)
    assert (model.predict_proba(X)[:, 0] == (y == "setosa")).all()
    assert "petal length (cm) < 3 has only class 'setosa' in 50 rows" in message
    assert "No finite estimate exists for any term of class 'setosa'." in message
    assert "reference" not in message


def test_a_reference_class_that_is_apart_is_blamed(iris):
    model, message = fit_separated(*iris)
    assert len(model.separated) == 10
    assert model.undetermined == model.separated
    assert "any term of classes 'versicolor', 'virginica'. Even their signs are undetermined." in message
    assert "The reference class, 'setosa', is told apart from all the others, so choose another with" in message


def test_a_combination_that_sets_a_class_apart_is_named(iris):
    message = fit_separated(iris[0].iloc[:, :2], iris[1])[1]
    assert "sepal length (cm), sepal width (cm) tells class 'setosa' apart from the others" in message


def test_an_empty_cell_makes_one_coefficient_infinite():
    counts = np.array([[5, 3, 2], [1, 4, 2], [3, 6, 0]])
    cells = pd.DataFrame({"f": np.repeat(list("abc"), 3), "y": list("uvw") * 3, "n": counts.ravel()})
    model, message = fit_separated(cells, "y", sample_weight="n")
    assert (model.separated, model.undetermined, model.coef[2, 1]) == (("w: f[c]",), (), -np.inf)
    assert_allclose(model.predict_proba(cells[::3]), counts / counts.sum(axis=1, keepdims=True), atol=1e-8)
    assert """f = "c" has no class 'w' in 9 rows. No finite estimate exists for w: f[c].""" in message


def test_hundreds_of_signs_are_settled_together(monkeypatch):
    monkeypatch.setattr(limit._SeparatedRows, "direction_against", None)  # which takes seconds for each
    X, y = load_digits(return_X_y=True)
    model, message = fit_separated(X[y < 5], y[y < 5])
    assert len(model.undetermined) == len(model.separated) > 200
    assert (model.predict(X[y < 5]) == y[y < 5]).all()
    assert len(message) < 400


@pytest.mark.parametrize("seed", range(3))
def test_screened_signs_are_those_of_a_linear_programme(seed):
    random = np.random.default_rng(seed)
    X = random.normal(size=(300, 8))
    y = (X @ random.normal(size=(8, 4))).argmax(axis=1)
    either_way = possible_signs(comparisons(with_ones(X), y, 4)[0][:, 9:]).all(axis=0)
    assert 0 < either_way.sum() < either_way.size
    model = fit_separated(X, y)[0]
    assert model.undetermined == tuple(np.array(model.separated)[either_way])


def test_a_wrong_answer_from_scipy_is_not_believed(monkeypatch):
    answers, honest = [(np.array([0.0, 1.0]), 1.0)], scipy.optimize.nnls
    monkeypatch.setattr(
        scipy.optimize, "nnls", lambda *given, **more: answers.pop() if answers else honest(*given, **more)
    )
    assert_allclose(alternatives.non_negative_fit(np.eye(2), np.array([0.6, -0.8])), [0.6, 0], atol=1e-12)
