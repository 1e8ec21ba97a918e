"""`LogisticRegressionCV` with many classes, rare classes, no penalty and metadata."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from estimator_data import X, Y
from numpy.testing import assert_allclose
from sklearn import linear_model
from sklearn.metrics import get_scorer, make_scorer
from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold, cross_val_score, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn_settings import EXACT, NEWTON, in_every_version

import fastlogit
from fastlogit import LogisticRegressionCV

GROUPS, WEIGHT = np.arange(240) // 20, 1.0 + np.arange(240) % 4
HAS_BOTH_LAYOUTS = "use_legacy_attributes" in linear_model.LogisticRegressionCV().get_params()


def tuner(**settings):
    return LogisticRegressionCV(**{"Cs": [0.1, 10], "use_legacy_attributes": False} | settings)


@pytest.fixture
def routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


@pytest.mark.parametrize(
    "layout", [{"use_legacy_attributes": one} for one in (True, False)] if HAS_BOTH_LAYOUTS else [{}]
)
@pytest.mark.parametrize("settings", [{}, {"l1_ratios": np.array([0.2, 0.9]), "refit": False, "fit_intercept": False}])
def test_many_classes_equal_scikit_learns(settings, layout):
    common = {"Cs": [0.03, 0.3, 3], "cv": 2, **layout}
    if isinstance(default := linear_model.LogisticRegressionCV().l1_ratios, tuple):  # from 1.10 on, and no longer None
        settings = {"l1_ratios": default, **settings}
    ours = LogisticRegressionCV(**common, **settings).fit(X, Y)
    theirs = linear_model.LogisticRegressionCV(**common, **in_every_version(settings), **EXACT, scoring="neg_log_loss")
    theirs.fit(X, Y)
    for name in ("scores_", "coefs_paths_", "C_", "Cs_", "coef_", "intercept_"):
        pair = (getattr(estimator, name) for estimator in (ours, theirs))
        assert_allclose(*([*one.values()] if isinstance(one, dict) else one for one in pair), atol=1e-6, strict=True)
    assert ours.n_iter_.shape == theirs.n_iter_.shape and np.shape(ours.l1_ratio_) == np.shape(theirs.l1_ratio_)
    assert_allclose(ours.model_.predict_proba(X), theirs.predict_proba(X), atol=1e-6)


@pytest.mark.filterwarnings("ignore:(The line search|Line Search)")  # scikit-learn's, once it is at rounding
@pytest.mark.parametrize("y", [Y, Y > 0])
@pytest.mark.parametrize("Cs", [[np.inf, 0.001], [np.inf]])
def test_an_infinite_c(y, Cs):
    tuned = tuner(Cs=Cs).fit(X, y)
    peers = [linear_model.LogisticRegression(C=C, **NEWTON) for C in Cs]
    expected = [cross_val_score(peer, X, y, scoring="neg_log_loss") for peer in peers]
    assert_allclose(tuned.scores_[:, 0].T, expected, atol=1e-6)
    assert (tuned.C_, tuned.alpha_) == (np.inf, 0)
    assert_allclose(tuned.coef_, peers[0].fit(X, y).coef_, atol=1e-6)


def test_a_fold_that_lacks_a_class_is_fitted_to_the_others():
    y, folds = np.r_[3, Y[1:]], list(KFold(3).split(X))
    with pytest.warns(fastlogit.FitWarning, match="1 of the 3 folds lack a class"):
        tuned = tuner(cv=folds, refit=False, scoring="accuracy").fit(X, y)
    train, test = folds[0]
    peer = linear_model.LogisticRegression(C=10, **NEWTON).fit(X[train], y[train])
    assert_allclose(tuned.coefs_paths_[0, 0, 1, :, :-1], np.r_[peer.coef_, np.zeros((1, 4))], atol=1e-6)
    assert tuned.scores_[0, 0, 1] == peer.score(X[test], y[test])
    assert tuned.predict_proba(X)[0, 3] > 1e-3


def test_a_class_of_no_weight_has_no_say():
    y, folds = np.where(np.arange(240) % 8, Y, 3), list(KFold(3).split(X))
    tuned = tuner(Cs=5, cv=folds, class_weight={3: 0}).fit(X, y)
    without = tuner(Cs=5, cv=KFold(3)).fit(X[y < 3], y[y < 3])
    assert tuned.C_ == without.C_
    assert_allclose(tuned.predict_proba(X)[:, :3], without.predict_proba(X), atol=1e-6)


def test_the_later_of_two_labels_is_a_scorers_event():
    named, numbered = (tuner(scoring="f1").fit(X, y) for y in (np.where(Y, "yes", "no"), Y > 0))
    assert_allclose(named.scores_, numbered.scores_)


def test_a_splitter_gets_the_rows():
    class ByFirstColumn(KFold):
        def split(self, X, y=None, groups=None):
            yield np.flatnonzero(X[:, 0] < 0), np.flatnonzero(X[:, 0] >= 0)

    tuned = tuner(cv=ByFirstColumn(), scoring="accuracy").fit(pd.DataFrame(X, columns=[*"abcd"]), Y)
    low = X[:, 0] < 0
    assert tuned.scores_[0, 0, 1] == linear_model.LogisticRegression(C=10, **NEWTON).fit(X[low], Y[low]).score(
        X[~low], Y[~low]
    )


def test_groups_are_routed_through_other_estimators(routing):
    folds = list(GroupKFold(3).split(X, Y, GROUPS))
    pipeline = make_pipeline(StandardScaler(), tuner(cv=GroupKFold(3))).fit(X, Y, groups=GROUPS)
    assert_allclose(pipeline[-1].scores_, tuner(cv=folds).fit(pipeline[0].transform(X), Y).scores_)
    assert pipeline.score(X, Y, sample_weight=WEIGHT) == np.average(pipeline.predict(X) == Y, weights=WEIGHT)
    nested = cross_validate(tuner(cv=GroupKFold(2)), X, Y, cv=GroupKFold(2), params={"groups": GROUPS})
    assert np.isfinite(nested["test_score"]).all()


def test_groups_need_no_routing():
    folds = list(GroupKFold(3).split(X, Y, GROUPS))
    assert_allclose(tuner(cv=GroupKFold(3)).fit(X, Y, groups=GROUPS).scores_, tuner(cv=folds).fit(X, Y).scores_)
    with pytest.raises(ValueError, match="cost.*enable_metadata_routing"):
        tuner().fit(X, Y, cost=WEIGHT)


def test_a_scorer_gets_its_own_rows_of_what_it_asks_for(routing):
    def earnings(y, predicted, price):
        return (y == predicted) @ price / price.sum()

    scorers = (
        get_scorer("accuracy").set_score_request(sample_weight="price"),
        make_scorer(earnings).set_score_request(price=True),
    )
    peer = linear_model.LogisticRegression(C=10, **NEWTON)
    expected = [peer.fit(X[a], Y[a]).score(X[b], Y[b], WEIGHT[b]) for a, b in StratifiedKFold().split(X, Y)]
    for scorer in scorers:
        tuned = tuner(scoring=scorer).fit(X, Y, price=WEIGHT)
        assert_allclose(tuned.scores_[:, 0, 1], expected)
        assert_allclose(tuned.score(X, Y, price=WEIGHT), earnings(Y, tuned.predict(X), WEIGHT))


def test_a_mean_of_folds_can_be_saved(tmp_path):
    tuned = tuner(refit=False).fit(X, Y > 0, WEIGHT / 3)
    tuned.model_.save(tmp_path / "model.json")
    assert_allclose(fastlogit.load(tmp_path / "model.json").predict_proba(X), tuned.predict_proba(X))
    assert "ridge" in str(tuned.model_.summary())
