"""The estimators with many classes, classes of no weight, float32 and no penalty."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from estimator_data import X, Y, simulate
from numpy.testing import assert_allclose
from sklearn import linear_model
from sklearn.datasets import load_iris
from sklearn.ensemble import BaggingClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.metrics import log_loss, roc_auc_score
from sklearn_settings import EXACT, NEWTON, in_every_version

import fastlogit
from fastlogit import LogisticRegression, LogisticRegressionCV, SeparationWarning


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"C": 0.05, "l1_ratio": 1},
        {"l1_ratio": 0.4, "class_weight": {"b": 3}},
        {"C": np.inf},
        {"fit_intercept": False},
    ],
)
def test_many_classes_equal_scikit_learns(settings):
    y, weight = np.array([*"cab"])[Y], 1 + np.arange(240) % 3
    ours = LogisticRegression(**settings).fit(X, y, weight)
    theirs = linear_model.LogisticRegression(**in_every_version(settings), **EXACT).fit(X, y, weight)
    for name in ("coef_", "intercept_"):
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-6, strict=True)
    assert_allclose(ours.model_.predict_proba(X), theirs.predict_proba(X), atol=1e-6)
    assert_allclose(ours.sparsify().predict_log_proba(sp.csr_matrix(X)), theirs.predict_log_proba(X), atol=1e-5)
    assert (ours.predict(X) == theirs.predict(X)).all()


@pytest.mark.parametrize("C", [1, np.inf])
def test_a_warm_start_with_many_classes(C):
    estimator = LogisticRegression(C=C, warm_start=True).fit(X, Y)
    assert estimator.n_iter_[0] > estimator.fit(X, Y).n_iter_[0] == 1
    assert estimator.fit(X, Y > 0).coef_.shape == (1, 4)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("n_classes, empty", [(2, [0]), (2, [1]), (3, [0]), (4, [2]), (3, [0, 2])])
def test_classes_of_no_weight(n_classes, empty, fit_intercept):
    X, y = simulate(n_classes)
    settings = {"class_weight": dict.fromkeys(empty, 0), "fit_intercept": fit_intercept}
    ours = LogisticRegression(**settings).fit(X, y)
    theirs = linear_model.LogisticRegression(**settings, **NEWTON | {"tol": 1e-9}).fit(X, y)
    assert_allclose(ours.coef_, theirs.coef_, atol=1e-6, strict=True)
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-6)
    assert n_classes == 2 or abs(ours.intercept_.sum()) < 1e-12
    again = ours.set_params(class_weight=None, warm_start=True).fit(X, y)
    assert_allclose(again.coef_, LogisticRegression(fit_intercept=fit_intercept).fit(X, y).coef_, atol=1e-6)


@pytest.mark.parametrize("common", [Y % 2, 0 * Y])
def test_bagging_with_a_rare_class(common):
    y = np.where(np.arange(240) < 2, 2, common)
    ours, theirs = (
        BaggingClassifier(one, 20, random_state=0).fit(X, y)
        for one in (LogisticRegression(), linear_model.LogisticRegression(**NEWTON | {"tol": 1e-9}))
    )
    assert any(rows.min() >= 2 for rows in ours.estimators_samples_)
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize("y", [Y, Y > 0])
def test_no_iterations_leave_the_start(y):
    with pytest.warns(ConvergenceWarning, match="max_iter=0"):
        estimator = LogisticRegression(max_iter=0).fit(X, y)
    assert estimator.n_iter_ == 0 and not estimator.model_.converged
    assert_allclose(estimator.predict_proba(X), 1 / np.unique(y).size)
    coef = estimator.set_params(max_iter=100, warm_start=True).fit(X, y).coef_
    with pytest.warns(ConvergenceWarning):
        assert (estimator.set_params(max_iter=0).fit(X, y).coef_ == coef).all()


@pytest.mark.parametrize("make", [LogisticRegression, lambda: LogisticRegressionCV(Cs=[0.1, 1], cv=2)])
@pytest.mark.parametrize("container", [np.asarray, sp.csr_matrix, pd.DataFrame])
@pytest.mark.parametrize("y", [Y, Y > 0])
def test_float32_gives_float64s_answer(make, container, y):
    narrow = (X + [1e5, 0, 0, 0]).astype(np.float32)  # the intercept cancels, so rounded coefficients would not do
    ours, wide = make().fit(container(narrow), y), make().fit(narrow.astype(float), y)
    assert_allclose(ours.coef_, wide.coef_.astype(np.float32), rtol=1e-5, strict=True)
    expected = wide.predict_proba(narrow)
    assert_allclose(ours.predict_proba(container(narrow)), expected.astype(np.float32), atol=1e-6, strict=True)
    assert expected.dtype == ours.predict_proba(X).dtype == np.float64
    ours.coef_[:], ours.intercept_[:] = 0, 0
    assert not ours.decision_function(narrow).any()


@pytest.mark.parametrize("y", [X[:, 2] > 0, np.digitize(X[:, 2], [-0.5, 0.5])])
def test_separated_coefficients_are_finite_and_telling(y):
    estimator = LogisticRegression(C=np.inf)
    with pytest.warns(SeparationWarning, match="model_ has the limit") as caught:
        estimator.fit(X, y)
        assert RFE(estimator, n_features_to_select=1).fit(X, y).support_[2]
        assert SelectFromModel(estimator).fit(X, y).get_support(indices=True).tolist() == [2]
    assert not any(word in str(caught[0].message) for word in ("firth", "alpha", "reference="))
    assert np.isinf(estimator.model_.coef).any() and np.isfinite(estimator.coef_).all()
    assert log_loss(y, estimator.predict_proba(X)) < 1e-8
    assert roc_auc_score(y == y.max(), estimator.predict_log_proba(X)[:, -1]) == 1


def test_rows_that_are_not_separated_keep_their_fit():
    X, y = load_iris(return_X_y=True)
    with pytest.warns(SeparationWarning):
        estimator = LogisticRegression(C=np.inf).fit(X, y)
    others = linear_model.LogisticRegression(C=np.inf, **NEWTON).fit(X[50:], y[50:])
    expected = np.block([[np.ones((50, 1)), np.zeros((50, 2))], [np.zeros((100, 1)), others.predict_proba(X[50:])]])
    assert_allclose(estimator.predict_proba(X), expected, atol=1e-6)
    assert_allclose(estimator.coef_.sum(axis=0), 0, atol=1e-9)


@pytest.mark.filterwarnings("ignore::fastlogit.CollinearityWarning")
@pytest.mark.parametrize("n_classes", [2, 3])
def test_wide_data_uses_its_last_columns_too(n_classes):
    y = np.arange(120) % n_classes
    X = np.random.default_rng(1).normal(size=(120, 100))
    X[:, -n_classes:] += 6 * np.eye(n_classes)[y]
    with pytest.warns(SeparationWarning, match="faint ridge|Separation"):
        estimator = LogisticRegression(C=np.inf).fit(X[:30], y[:30])
    assert estimator.score(X[30:], y[30:]) > 0.95 and estimator.model_.separated


@pytest.mark.parametrize("n_rows, width, n_classes", [(1200, 9000, 2), (600, 300, 30), (3000, 1500, 2)])
def test_data_too_large_to_check_gets_a_faint_ridge(n_rows, width, n_classes):
    rows, y = np.arange(n_rows), np.arange(n_rows) % n_classes
    X = sp.csr_matrix((np.ones(n_rows), (rows, rows % width)), shape=(n_rows, width))
    with pytest.warns(SeparationWarning, match=r"faint ridge, as with C=1e\+04"):
        estimator = LogisticRegression(C=np.inf).fit(X, y)
    assert estimator.score(X, y) == 1 and estimator.model_._fitted.record.alpha


def test_many_small_classes_are_fitted_with_a_warning():
    y = np.arange(30) % 20
    with pytest.warns(fastlogit.FitWarning, match="y looks like an id.*Each is fitted as a class"):
        ours = LogisticRegression().fit(X[:30], y)
    assert ours.coef_.shape == (20, X.shape[1]) and ours.classes_.tolist() == list(range(20))


def test_an_enormous_c_is_no_penalty():
    assert LogisticRegression(C=1e42).fit(X, Y).model_._fitted.record.alpha == 0


@pytest.mark.parametrize(
    "y, message",
    [(X[:, 0], "continuous.*fractions"), (Y / 2 + 1, "convert them to text"), (np.arange(240), "y looks like an id")],
)
def test_an_outcome_that_has_no_classes(y, message):
    with pytest.raises(ValueError, match=message):
        LogisticRegression().fit(X, y)


@pytest.mark.parametrize("wrap", [pd.Series, lambda labels: labels])
def test_a_categorical_outcome_may_have_a_class_for_each_row(wrap):
    labels = [str(number) for number in range(24)]
    y = wrap(pd.Categorical(labels, labels[::-1]))
    estimator = LogisticRegression(C=100).fit(np.eye(24), y)
    assert estimator.classes_.tolist() == sorted(labels) and estimator.predict(np.eye(24)).tolist() == labels


@pytest.mark.parametrize("as_frame", [pd.DataFrame, lambda X: pd.DataFrame.sparse.from_spmatrix(sp.csr_matrix(X))])
def test_the_model_keeps_a_numeric_frames_names(as_frame, tmp_path):
    shifted = X + [0, 2000, 0, 0]
    estimator = LogisticRegression().fit(as_frame(shifted).set_axis([*"abcd"], axis=1), Y > 0)
    estimator.model_.save(tmp_path / "model.json")
    model = fastlogit.load(tmp_path / "model.json")
    assert model.terms == tuple("abcd")
    expected = linear_model.LogisticRegression(**NEWTON).fit(X, Y > 0).predict_proba(X)
    for rows in (shifted, pd.DataFrame(shifted, columns=[*"abcd"])[[*"dcba"]]):
        assert_allclose(model.predict_proba(rows), expected, atol=1e-6)
