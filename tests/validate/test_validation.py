import pickle

import naive
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import logit
from sklearn import metrics, model_selection

import fastlogit

X, Y = naive.simulate(300, 3)


def test_evaluate_takes_a_threshold():
    model = fastlogit.fit(X[:60], Y[:60])
    found, predicted = fastlogit.evaluate(model, X, Y, threshold=0.3), model.predict_proba(X)[:, 1] >= 0.3
    expected = [metrics.accuracy_score(Y, predicted), metrics.f1_score(Y, predicted)]
    expected += [*metrics.recall_score(Y, predicted, average=None)]
    assert_allclose([found.accuracy, found.f1, found.specificity, found.sensitivity], expected)


@pytest.mark.parametrize("shift", [-700, 0.5, 40])
def test_the_calibration_intercept_undoes_a_shift(shift):
    model = fastlogit.fit(X, Y, offset=np.zeros(300))
    assert fastlogit.evaluate(model, X, Y, offset=np.full(300, -shift)).calibration_intercept == pytest.approx(shift)


def test_infinite_log_odds_count_against_calibration_only_if_some_are_wrong():
    is_sure = (X[:, 0] > 1) & (Y == 1)
    cells, y = np.c_[X, is_sure], Y[::-1]
    with pytest.warns(fastlogit.SeparationWarning):
        model = fastlogit.fit(cells, Y)
    right, wrong = fastlogit.evaluate(model, cells, Y), fastlogit.evaluate(model, cells, y)
    assert_allclose([right.calibration_slope, right.calibration_intercept], [1, 0], atol=1e-6)
    eta, family = np.where(is_sure, logit(1 - 1e-5), model.decision_function(cells)), sm.families.Binomial()
    assert wrong.log_loss == np.inf
    assert wrong.calibration_slope == pytest.approx(sm.GLM(y, sm.add_constant(eta), family).fit().params[1])
    assert wrong.calibration_intercept == pytest.approx(sm.GLM(y, np.ones(300), family, eta).fit().params[0], abs=1e-8)
    assert np.isnan(fastlogit.evaluate(model, cells, np.ones(300)).calibration_intercept)


def test_evaluate_needs_the_weights_of_the_fit():
    weight = np.exp(X[:, 0])
    model = fastlogit.fit(X, Y, survey_weight=weight)
    with pytest.raises(ValueError, match="survey_weight"):
        fastlogit.evaluate(model, X, Y)
    found, chance = fastlogit.evaluate(model, X, Y, survey_weight=weight), model.predict_proba(X)[:, 1]
    assert_allclose([found.calibration_slope, found.auc], [1, metrics.roc_auc_score(Y, chance, sample_weight=weight)])
    assert fastlogit.evaluate(model, X, Y, sample_weight=1).auc == pytest.approx(metrics.roc_auc_score(Y, chance))


def test_trials_are_repeats():
    model, counts = fastlogit.fit(X, Y), np.arange(300) % 3
    repeated = dict(fastlogit.evaluate(model, np.repeat(X, counts, axis=0), np.repeat(Y, counts)))
    assert dict(fastlogit.evaluate(model, X, Y * counts, trials=counts)) == pytest.approx(repeated)


def test_cross_validate_a_table():
    frame = pd.DataFrame({"a": X[:, 0], "y": Y, "w": 1 + Y, "o": X[:, 1], "g": ["once", *"ab" * 149, "a"]})
    named = fastlogit.cross_validate(frame.drop(columns="g"), "y", sample_weight="w", offset="o")
    assert_allclose(named.auc, fastlogit.cross_validate(X[:, :1], Y, sample_weight=1 + Y, offset=X[:, 1]).auc)
    with pytest.warns(fastlogit.FitWarning, match="1 row had a level"):
        assert fastlogit.cross_validate(frame[["a", "g", "y"]], "y", firth=True).auc.shape == (10,)
    with pytest.raises(ValueError, match="folds=301"):
        fastlogit.cross_validate(X, Y, folds=301)


def test_every_row_left_out_is_counted(tmp_path):
    frame = pd.DataFrame({"a": X[:, 0], "g": [*"ab"] * 150, "y": 2 * Y, "t": 3})
    model = fastlogit.fit(frame, "y", trials="t")
    frame.loc[:3, "g"], frame.loc[2:6, "a"], frame.loc[9, ["y", "t"]] = "c", np.nan, 0
    frame[2:7].to_csv(tmp_path / "none_left.csv", index=False)
    frame.drop(range(2, 7)).to_csv(tmp_path / "others.csv", index=False)
    for rows in (frame, fastlogit.scan(tmp_path)):
        scores = fastlogit.evaluate(model, rows, "y", missing="drop", unseen="drop")
        assert (scores.n_rows, scores.dropped, scores["dropped"]) == (292, 7, 7)
    assert "n_rows=292, dropped=7" in str(scores)
    assert repr(pickle.loads(pickle.dumps(scores))) == repr(scores)


@pytest.mark.filterwarnings("ignore:.*level(s not seen| found in no other fold)")
@pytest.mark.parametrize("rare", ["A reference", "z later level"])
@pytest.mark.parametrize(
    "options", [{"firth": True}, {"firth": True, "fit_intercept": False}, {"alpha": 0.02, "standardize": True}]
)
def test_a_fold_equals_a_fit_to_its_own_rows(rare, options):
    frame = pd.DataFrame({"a": X[:, 0], "g": [rare, *"ab" * 149, "a"], "y": Y, "w": np.exp(X[:, 1]), "o": X[:, 2]})
    roles, expected = {"sample_weight": "w", "offset": "o"}, []
    for train, test in model_selection.StratifiedKFold(4, shuffle=True, random_state=1).split(X, Y):
        model = fastlogit.fit(frame.iloc[train], "y", **roles, **options)
        expected.append(fastlogit.evaluate(model, frame.iloc[test], "y", unseen=None if "alpha" in options else "drop"))
    ours = fastlogit.cross_validate(frame, "y", folds=4, **roles, **options)
    assert_allclose(pd.DataFrame(ours), pd.DataFrame(map(dict, expected)), rtol=1e-5)


@pytest.mark.filterwarnings("ignore::fastlogit.CollinearityWarning")
@pytest.mark.parametrize("options, dropped", [({"firth": True}, 6), ({"alpha": 0.1}, 5)])
def test_cross_validation_counts_rows_and_makes_a_data_frame(options, dropped):
    rare = {"g": ["once", *"ab" * 149, "a"], "h": ["once", *"uvw" * 99, *"uv"]}
    frame = pd.DataFrame({"a": np.r_[X[:295, 0], [np.nan] * 5], **rare})
    with pytest.warns(fastlogit.FitWarning, match="1 row had a level"):
        scores = fastlogit.cross_validate(frame, Y, folds=3, missing="drop", **options)
    assert (scores.n_rows, scores.dropped) == (300 - dropped, dropped)
    assert pd.DataFrame(scores).shape == (3, 9)
    assert_allclose(pd.DataFrame(scores).auc, scores.auc)


def test_whole_weights_that_balance_the_classes_do_not_leak_across_folds():
    random = np.random.default_rng(0)
    X, y = random.normal(size=(200, 20)), random.random(200) < 0.1
    whole, halved = (
        fastlogit.cross_validate(X, y, sample_weight=np.where(y, 9, 1) / unit, alpha=0.01).predictions
        for unit in (1, 2)
    )
    assert_allclose(whole, halved, atol=1e-5)
