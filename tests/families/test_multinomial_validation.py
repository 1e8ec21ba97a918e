"""What is particular to many classes in metrics, folds, paths and likelihood tests."""

import warnings

import numpy as np
import pandas as pd
import pytest
from many_classes import fit, least_loss, simulate, trees, with_separation
from numpy.testing import assert_allclose
from scipy.special import log_softmax
from scipy.stats import chi2
from sklearn import metrics
from sklearn.model_selection import StratifiedKFold

import fastlogit
from fastlogit._validate.validation import shared_slope

X, Y = simulate(300, 3, 4)
TREES, WEIGHTS = trees(), 1 + np.arange(300) % 3
FEW = trees(20, 4)  # so few that several classes' intercepts are infinite
MANY = {"family": "multinomial"}


def test_two_separated_classes_score_as_the_binomial_does():
    frame = with_separation(TREES).assign(tree=TREES.tree == "cedar")
    with warnings.catch_warnings(action="ignore", category=fastlogit.FitWarning):
        ours, theirs = fastlogit.cross_validate(frame, "tree", **MANY), fastlogit.cross_validate(frame, "tree")
    for name in ("accuracy", "auc", "log_loss", "brier", "calibration_slope", "calibration_intercept"):
        assert_allclose(ours[name], theirs[name], rtol=1e-5)
    assert_allclose(ours.sensitivity, (theirs.sensitivity + theirs.specificity) / 2)


def test_classes_with_no_rows_have_no_say():
    model, rows = fit(X, Y), Y < 2
    found, chances = fastlogit.evaluate(model, X[rows], Y[rows]), model.predict_proba(X[rows])
    assert found.f1 == pytest.approx(metrics.f1_score(Y[rows], model.predict(X[rows]), average="macro"))
    assert found.auc == pytest.approx(np.mean([metrics.roc_auc_score(Y[rows] == k, chances[:, k]) for k in (0, 1)]))
    alone = fastlogit.evaluate(model, X[Y == 1], Y[Y == 1])
    assert alone.sensitivity == pytest.approx(alone.accuracy) and np.isnan([alone.auc, alone.calibration_slope]).all()


def test_classes_that_are_ruled_out():
    model = fit(with_separation(TREES))
    assert fastlogit.evaluate(model, with_separation(TREES), "tree").calibration_slope == pytest.approx(1)
    assert fastlogit.evaluate(model, with_separation(TREES), "tree").calibration_intercept < 1e-6
    found = fastlogit.evaluate(model, TREES, "tree")
    assert found.log_loss == np.inf and np.isfinite(found.calibration_slope)


def test_a_calibration_slope_with_no_finite_value():
    y, ones = np.arange(30) % 3, np.ones(30)
    eta = np.eye(3)[y] + [0, 5, -5]  # only with other intercepts is each row's own class the likeliest
    assert [shared_slope(eta, y, ones), shared_slope(-eta, y, ones)] == [np.inf, -np.inf]
    assert np.isnan(shared_slope(np.tile([0.1, 0.7, 0.3], (30, 1)), y, ones))
    cycle = np.array(
        [[0, 1, -3], [-3, 0, 1], [1, -3, 0.0]]
    )  # each pair of classes can be told apart, but not all three
    assert 0 < shared_slope(cycle, y[:3], ones[:3]) < np.inf


@pytest.mark.parametrize("function", [fastlogit.cross_validate, fastlogit.fit_path])
def test_a_class_with_too_few_rows_is_named(function):
    with pytest.raises(ValueError, match="two rows of each class.* but 'oak' has one"):
        function(TREES.assign(tree=["oak", *TREES.tree[1:]]), "tree", folds=3, **MANY)
    with pytest.raises(ValueError, match="two groups of each class.* but 3 has one"):
        function(X, Y, folds=3, groups=np.where(Y == 3, -1, np.arange(300)), **MANY)


def test_held_out_loss_bounds_a_class_that_is_ruled_out():
    frame, alphas, options = with_separation(TREES), [0.1, 0.01], {"penalty_factor": {"soil": 0}, "l1_ratio": 1}
    frame.loc[(frame.tree == "cedar").idxmax(), "soil"] = "sand"  # the fold without this row is separated
    with pytest.warns(fastlogit.SeparationWarning):
        path = fastlogit.fit_path(frame, "tree", alphas=alphas, folds=3, **options, **MANY)
    y, losses = pd.factorize(frame.tree, sort=True)[0], np.zeros((2, 240))
    for train, test in StratifiedKFold(3, shuffle=True, random_state=1).split(y, y):
        for place, alpha in enumerate(alphas):
            eta = fit(frame.iloc[train], alpha=alpha, **options).decision_function(frame.iloc[test])
            eta = np.where(np.isinf(eta), eta.max(axis=1, keepdims=True) - np.log(99_999), eta)
            losses[place, test] = -log_softmax(eta, axis=1)[np.arange(test.size), y[test]]
    assert losses.max() > 11 and path.best is path.models[losses.mean(axis=1).argmin()]
    assert_allclose(path.cv_loss, losses.mean(axis=1), rtol=1e-6)


def test_compare_refuses_another_outcome():
    with pytest.raises(ValueError, match="one family, but are binomial and multinomial"):
        fastlogit.compare(fastlogit.fit(X[:, :1], Y == 3), fit(X, Y))
    for other in (np.maximum(Y, 1), np.r_[(Y[0] + 1) % 3, Y[1:]]):
        with pytest.raises(ValueError, match="same rows and outcome, but have 300 rows in classes of"):
            fastlogit.compare(fit(X[:, :1], Y), fit(X, other))


def test_diagnose_counts_each_class_s_coefficients():
    found = fastlogit.diagnose(fit(X, Y), X, Y)
    assert_allclose([found.rows_per_term, found.events_per_term], np.array([300, np.bincount(Y).min()]) / 9)
    assert_allclose(found.vif, np.linalg.inv(np.corrcoef(X.T)).diagonal())
    assert "rarest class" in str(found) and "firth" not in str(found)


@pytest.mark.parametrize(
    "frame, options",
    [
        (TREES, {"reference": {"y": "birch"}, "sample_weight": WEIGHTS[:240]}),
        (TREES, {"fit_intercept": False}),
        (with_separation(TREES), {}),
        (with_separation(TREES), {"reference": {"y": "cedar"}}),
        (with_separation(TREES).replace("sand", "bog"), {}),
        (FEW, {"reference": {"y": "birch"}}),
    ],
    ids=["weighted", "no intercept", "separated", "at the reference class", "at the reference level", "few rows"],
)
def test_each_end_of_a_profile_interval_is_on_the_level(frame, options):
    model, weight = fit(frame, **options), options.get("sample_weight")
    ends = fastlogit.profile_intervals(model, frame, "tree", sample_weight=weight)
    columns = pd.get_dummies(frame.drop(columns="tree"), prefix_sep="[").rename(
        columns=lambda name: name + "]" * ("[" in name)
    )
    design, y = (
        np.c_[np.ones(len(frame)), columns[list(model.terms)]].astype(float),
        pd.factorize(frame.tree, sort=True)[0],
    )
    table = model.table()
    assert np.array_equal(np.isinf(ends).any(axis=1), np.isinf(table["coef"]))
    assert (ends[:, 0] <= table["coef"]).all() and (table["coef"] <= ends[:, 1]).all()
    for place, pair in zip(np.argwhere(model._fitted.is_listed), ends, strict=True):
        for end in pair[np.isfinite(pair)]:
            held = np.where(model._fitted.is_listed, np.nan, 0.0)
            held[tuple(place)] = end
            loss = least_loss(design, y, held, 1.0 if weight is None else weight)
            assert 2 * (loss + model.loglik) == pytest.approx(chi2.isf(0.05, 1), abs=1e-4)


def test_profile_intervals_of_aliased_terms_and_of_other_rows():
    model = fit(frame := TREES.assign(twice=2 * TREES.girth))
    is_blank = np.isnan(fastlogit.profile_intervals(model, frame, "tree")).all(axis=1)
    assert is_blank.tolist() == [term == "twice" for term in model.table()["term"]]
    with pytest.raises(ValueError, match="must be the data that model was fitted to"):
        fastlogit.profile_intervals(model, frame, frame.tree.to_numpy()[::-1])
