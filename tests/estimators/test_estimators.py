import os
import pickle
import subprocess
import sys
import tracemalloc
from functools import partial

import naive
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss, make_scorer
from sklearn.model_selection import GridSearchCV, LeaveOneOut, StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn_settings import EXACT, in_every_version

import fastlogit
from fastlogit import LogisticRegression, LogisticRegressionCV

X, Y = naive.simulate(300, 4)


def test_every_one_of_scikit_learns_checks_passes():
    script = """if True:
        import fastlogit, sklearn
        from sklearn.utils.estimator_checks import check_estimator
        for estimator in (fastlogit.LogisticRegression(), fastlogit.LogisticRegressionCV()):
            results = check_estimator(estimator, on_fail=None)
            if sklearn.__version__.startswith("1.6."):  # where this check gives its two binary fits different labels
                results = [one for one in results if "sample_weight_equivalence" not in one["check_name"]]
            failures = [one for one in results if one["status"] != "passed"]
            assert results and not failures, failures"""
    # SciPy reads this when first imported, and without it one check is skipped.
    subprocess.run([sys.executable, "-c", script], env={**os.environ, "SCIPY_ARRAY_API": "1"}, check=True)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"C": 0.05, "l1_ratio": 1},
        {"l1_ratio": 0.4, "class_weight": {"no": 1, "yes": 3}},
        {"C": np.inf, "fit_intercept": False},
    ],
)
def test_changing_the_import_is_enough(settings):
    y, weight = np.where(Y, "yes", "no"), 1 + np.arange(300) % 3
    ours = LogisticRegression(**settings, solver="saga").fit(sp.csr_matrix(X), y, weight)
    theirs = linear_model.LogisticRegression(**in_every_version(settings), **EXACT).fit(X, y, weight)
    for name in ("coef_", "intercept_"):
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-7, strict=True)
    assert_allclose(pickle.loads(pickle.dumps(ours)).predict_log_proba(X), theirs.predict_log_proba(X), atol=1e-6)
    assert (ours.predict(X) == theirs.predict(X)).all()


def test_the_older_penalty_argument():
    for penalty, same in [("l1", {"l1_ratio": 1}), ("l2", {}), (None, {"C": np.inf})]:
        assert_allclose(LogisticRegression(penalty).fit(X, Y).coef_, LogisticRegression(**same).fit(X, Y).coef_)


def test_warm_start_and_max_iter():
    estimator = LogisticRegression(warm_start=True).fit(X, Y)
    assert estimator.n_iter_[0] > estimator.fit(X, Y).n_iter_[0] == 1
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        LogisticRegression(max_iter=2).fit(X, Y)


def test_grid_search_in_parallel_over_a_pipeline():
    grid = {"logisticregression__C": [0.001, 1]}
    ours, theirs = (
        GridSearchCV(make_pipeline(StandardScaler(), estimator), grid, scoring="neg_log_loss", n_jobs=2).fit(X, Y)
        for estimator in (LogisticRegression(), linear_model.LogisticRegression(**EXACT))
    )
    assert_allclose(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"])


@pytest.mark.parametrize("estimator", [LogisticRegression(), LogisticRegressionCV(Cs=3, scoring="roc_auc")])
def test_a_table_with_text(estimator):
    frame = pd.DataFrame({"g": np.where(X[:, 0] > 0, "hi", "lo"), "b": X[:, 1]})
    assert estimator.fit(frame, Y).model_.terms == ("g[hi]", "g[lo]", "b")
    assert_allclose(estimator.predict_proba(frame), estimator.model_.predict_proba(frame))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "settings", [{}, {"l1_ratios": np.array([0.2, 0.9]), "refit": False}, {"scoring": "roc_auc", "cv": 3}]
)
def test_cross_validation_equals_scikit_learns(settings):
    ours = LogisticRegressionCV(Cs=[0.03, 0.3, 3], **settings).fit(X, Y)
    theirs = linear_model.LogisticRegressionCV(
        Cs=[0.03, 0.3, 3], **{"scoring": "neg_log_loss", **in_every_version(settings)}, **EXACT
    )
    theirs.fit(X, Y)
    for name in ("scores_", "coefs_paths_"):
        pair = [getattr(estimator, name) for estimator in (ours, theirs)]
        assert_allclose(*(one[1] if isinstance(pair[1], dict) else one for one in pair), atol=1e-6, strict=True)
    assert_allclose(np.r_[ours.C_, ours.coef_[0]], np.r_[theirs.C_, theirs.coef_[0]], atol=1e-6)


GRADE = np.arange(300) % 4 * 3


@pytest.mark.parametrize(
    "column",
    [
        pd.Series(GRADE, dtype="category").cat.as_ordered(),
        pd.Series(GRADE.astype(str), dtype="category").cat.as_ordered(),
        pd.Series(GRADE.astype(str)),
        pd.Series([1.5, "2.5", 4] * 100, dtype=object),
        pd.Series(GRADE, dtype="Int64"),
        pd.Series(GRADE > 3, dtype="boolean"),
        pd.Series(GRADE > 3, dtype="category"),
        pl.Series(GRADE.astype(str)),
        pl.Series(GRADE.astype(str), dtype=pl.Enum(["9", "6", "3", "0", "12"])),
        pl.Series(GRADE > 3),
        pa.array(pd.Categorical(GRADE, ordered=True)),
        pa.array(GRADE.astype(str)),
    ],
)
def test_a_column_is_read_the_same_way_beside_text(column):
    make = {pd.Series: pd.DataFrame, pl.Series: pl.DataFrame}.get(type(column), pa.table)
    numbers = np.array(column.to_pylist() if make is pa.table else column.to_list(), float)
    text = np.where(X[:, 0] > 0, "hi", "lo").tolist()
    for frame, matrix in [
        (make({"k": column}), numbers[:, None]),
        (make({"k": column, "t": text}), np.c_[numbers, X[:, 0] > 0, X[:, 0] <= 0]),
    ]:
        ours, plain = LogisticRegression().fit(frame, Y), LogisticRegression().fit(matrix, Y)
        assert_allclose(ours.coef_, plain.coef_, atol=1e-7)
        assert_allclose(ours.predict_proba(frame), plain.predict_proba(matrix), atol=1e-7)


def test_with_no_intercept_every_level_has_a_term():
    frame = pd.DataFrame({"g": [*"abc"] * 100})
    estimator = LogisticRegression(C=np.inf, fit_intercept=False).fit(frame, Y)
    assert_allclose(estimator.predict_proba(frame[:3])[:, 1], Y.reshape(-1, 3).mean(0))


def test_proportions_are_no_classes():
    with pytest.raises(ValueError, match="continuous.*sample_weight"):
        LogisticRegression().fit(X, np.where(Y, 0.8, 0.1))


def test_balancing_counts_weighted_rows():
    weight = 1.0 + np.arange(300) % 3 + 2 * Y
    by_class = {label: weight.sum() / 2 / weight[label == Y].sum() for label in (0, 1)}
    fits = (LogisticRegression(class_weight=one).fit(X, Y, weight) for one in ("balanced", by_class))
    assert_allclose(*(fit.coef_ for fit in fits))
    assert LogisticRegression(class_weight="balanced").fit(X, Y, Y).predict(X).all()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("width, l1_ratio, astray", [(4, 0, 9), (4, 1, 9), (101, 1, 0)])
def test_warm_starts_of_one_step_reach_the_optimum(width, l1_ratio, astray):
    rows, y = naive.simulate(300, width)
    estimator = LogisticRegression(C=0.2, l1_ratio=l1_ratio, max_iter=1, warm_start=True)
    assert estimator.fit(rows, y).coef_.any()
    estimator.coef_ = estimator.coef_ - astray  # from far out, a full step overshoots
    for _ in range(30):
        assert estimator.fit(rows, y).n_iter_[0] == 1
    assert naive.optimality_violation(rows, y, estimator.model_, 1 / (0.2 * 300), l1_ratio) < 1e-5


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_warm_starts_of_one_step_reach_the_unpenalised_optimum():
    estimator = LogisticRegression(C=np.inf, max_iter=1, warm_start=True)
    assert not estimator.fit(X, Y).model_.converged
    for _ in range(8):
        estimator.fit(X, Y)
    assert_allclose(naive.coefficients(estimator.model_), naive.newton(X, Y)[0], atol=1e-6)


@pytest.mark.parametrize(
    "scoring",
    [
        None,
        "neg_log_loss",
        "neg_brier_score",
        make_scorer(log_loss, greater_is_better=False, response_method="predict_proba"),
    ],
)
def test_test_folds_of_one_class(scoring):
    tuner = LogisticRegressionCV(Cs=[1.0], cv=LeaveOneOut(), scoring=scoring, use_legacy_attributes=False)
    peer = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-10)
    right = cross_val_predict(peer, X[:12], Y[:12], cv=LeaveOneOut(), method="predict_proba")[np.arange(12), Y[:12]]
    expected = -((1 - right) ** 2) if scoring == "neg_brier_score" else np.log(right)
    assert_allclose(tuner.fit(X[:12], Y[:12]).scores_.ravel(), expected, rtol=1e-6)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.UndefinedMetricWarning")
@pytest.mark.parametrize("refit", [True, False])
def test_folds_without_a_score_have_no_say(refit):
    sound = list(StratifiedKFold(3).split(X, Y))
    events, every, none = np.flatnonzero(Y), np.arange(300), np.arange(0)
    tuner = partial(LogisticRegressionCV, Cs=[1e-3, 1], l1_ratios=[1], scoring="roc_auc", refit=refit)
    with pytest.warns(UserWarning, match="without 2 of the 5 folds"):
        found = tuner(cv=[(none, every), *sound, (every, events)]).fit(X, Y)
    assert found.C_ == 1
    assert_allclose(found.coef_, tuner(cv=sound).fit(X, Y).coef_)
    for useless in ((none, every), (every, events)):
        with pytest.raises(ValueError, match="no fold of cv has a score"):
            tuner(cv=[useless]).fit(X, Y)


def test_a_model_with_fractional_weights_claims_no_likelihood():
    weight = np.linspace(50, 500, 300)
    smaller, larger = (LogisticRegression(C=np.inf).fit(X[:, :width], Y, weight).model_ for width in (1, 2))
    assert np.isnan(larger.aic)
    with pytest.raises(ValueError, match="survey weights"):
        fastlogit.compare(smaller, larger)


@pytest.mark.parametrize("levels", [["0", "1", "2", "3+"], ["18_24", "25_34", "35_44", "45_54"]])
def test_categories_that_look_like_numbers_stay_categories(levels):
    frame = pd.DataFrame({"band": pd.Categorical.from_codes(np.arange(300) % 3, levels)})
    assert LogisticRegression().fit(frame, Y).model_.terms == tuple(f"band[{level}]" for level in levels[:3])


def test_tuning_copies_no_fold_of_x():
    X, y = naive.simulate(100_000, 60)
    LogisticRegressionCV(Cs=1, cv=2).fit(X, y)
    tracemalloc.start()
    LogisticRegressionCV(Cs=1, cv=2).fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 2


def test_an_assigned_coef_counts_for_a_table_with_text():
    frame = pd.DataFrame({"a": np.arange(40.0), "g": [*"pq"] * 20})
    estimator = LogisticRegression().fit(frame, np.arange(40) % 3 == 0)
    estimator.coef_, estimator.intercept_ = np.array([[1.0, 0.0, 100.0]]), np.array([0.5])
    assert estimator.decision_function(frame[:2]).tolist() == [0.5, 101.5]
