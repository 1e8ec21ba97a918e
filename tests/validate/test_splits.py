"""What ``folds`` may be, and the held-out predictions. The oracle is a plain fit to each split's own rows."""

import pickle
import tracemalloc

import naive
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import expit
from sklearn import metrics
from sklearn import model_selection as splitters

import fastlogit
from fastlogit._validate import splits
from fastlogit._validate.folds import Fold

X, Y = naive.simulate(60, 2)
X = np.c_[X[:, 0], np.cos(np.arange(60))]
SITES = np.arange(60) * 7 % 6


def held_out(splits, x=X, y=Y):
    """Each row's mean held-out probability of the event."""
    sums, counts = np.zeros((2, len(y)))
    for train, test in splits:
        sums[test] += expit(naive.with_ones(x[test]) @ naive.newton(x[train], y[train])[0])
        counts[test] += 1
    return sums / np.where(counts, counts, np.nan)


def test_pooled_scores_all_the_predictions_and_prints_first():
    found = fastlogit.cross_validate(X, Y, folds=4)
    chance = held_out(splitters.StratifiedKFold(4, shuffle=True, random_state=1).split(X, Y))
    assert_allclose(found.predictions, np.c_[1 - chance, chance], rtol=1e-5)
    slope = naive.newton(np.log(chance / (1 - chance))[:, None], Y)[0][1]
    expected = [metrics.roc_auc_score(Y, chance), metrics.log_loss(Y, chance), slope]
    assert_allclose([found.pooled.auc, found.pooled.log_loss, found.pooled.calibration_slope], expected, rtol=1e-5)
    heading, _, _, _, _, auc, *_ = str(found).splitlines()
    assert heading.split()[0] == "pooled" and auc.split()[:2] == ["auc", f"{expected[0]:.3f}"]
    assert pd.DataFrame(found).shape == (4, 9)
    assert pickle.loads(pickle.dumps(found)).pooled == found.pooled


def test_as_many_folds_as_rows_leave_each_out_in_order():
    found, chance = fastlogit.cross_validate(X, Y, folds=60), held_out(splitters.LeaveOneOut().split(X))
    assert_allclose(found.brier, (Y - chance) ** 2, rtol=1e-4)
    path = fastlogit.fit_path(X, Y, alphas=[1e-9], folds=60)
    assert_allclose([path.cv_loss[0], found.pooled.log_loss], metrics.log_loss(Y, chance), rtol=1e-5)
    gaps = np.where(np.arange(60)[:, None] == 5, np.nan, X)
    assert fastlogit.cross_validate(gaps, Y, folds=60, missing="drop").brier.size == 59


def test_leaving_one_out_stores_no_rows_by_rows():
    fold = Fold.of(np.arange(10_000) != 7, np.array([7]))
    assert len(pickle.dumps(fold)) < 1000 and np.flatnonzero(fold.train != 1).tolist() == [7]


@pytest.mark.parametrize(
    "splitter",
    [
        splitters.KFold(3),
        splitters.StratifiedShuffleSplit(3, test_size=0.3, random_state=0),
        splitters.RepeatedStratifiedKFold(n_splits=2, n_repeats=2, random_state=0),
        splitters.TimeSeriesSplit(2, test_size=10),
        splitters.PredefinedSplit(np.arange(60) % 4 - 1),
        splitters.LeaveOneGroupOut(),
    ],
    ids=lambda splitter: type(splitter).__name__,
)
def test_splitters_and_splits_go_by_the_callers_rows(splitter):
    groups = SITES if isinstance(splitter, splitters.LeaveOneGroupOut) else None
    splits, is_gap = list(splitter.split(X, Y, groups)), np.arange(60) % 11 == 2
    expected = held_out([(train[~is_gap[train]], test[~is_gap[test]]) for train, test in splits])
    table = pd.DataFrame({"a": np.where(is_gap, np.nan, X[:, 0]), "b": X[:, 1], "y": Y}, index=np.arange(60)[::-1])
    masks = ([np.isin(np.arange(60), rows) for rows in split] for split in splits)
    for folds in (splitter, splits, masks):
        found = fastlogit.cross_validate(table, "y", folds=folds, groups=groups, missing="drop")
        assert_allclose(found.predictions[:, 1], expected, rtol=1e-4)
        assert (found.auc.size, found.n_rows, found.dropped) == (len(splits), np.isfinite(expected).sum(), 6)


def test_one_split_chooses_a_penalty_but_has_no_standard_error():
    path = fastlogit.fit_path(X, Y, alphas=5, folds=[(range(40), range(40, 60))])
    losses = [
        fastlogit.evaluate(fastlogit.fit(X[:40], Y[:40], alpha=alpha, l1_ratio=1), X[40:], Y[40:]).log_loss
        for alpha in path.alphas
    ]
    assert_allclose(path.cv_loss, losses, rtol=1e-5)
    assert np.isnan(path.cv_stderr).all() and path.best is path.best_1se is path.models[np.argmin(losses)]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"folds": 2.5}, "whole number"),
        ({"folds": "site"}, "whole number"),
        ({"folds": []}, "no splits"),
        ({"folds": SITES}, "PredefinedSplit"),
        ({"folds": [(range(50), [60])]}, "among the 60 rows"),
        ({"folds": [(range(50), range(48, 60))]}, "2 rows among both"),
        ({"folds": [(range(60), [])]}, "no fold has a test row"),
        ({"folds": [([], range(60))]}, "training rows"),
        ({"folds": splitters.KFold(3), "groups": SITES}, "keeps groups whole"),
        ({"folds": splitters.KFold(3), "cluster": SITES}, "keeps clusters whole"),
        ({"folds": 7, "groups": SITES}, "as many groups, but there are 6"),
        ({"folds": 121, "sample_weight": np.full(60, 2)}, "as many observations, but there are 120"),
        ({"folds": splitters.KFold(3), "sample_weight": np.full(60, 1e9)}, "give folds a number"),
        ({"sample_weight": np.full(60, 1e30)}, "survey_weight"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        fastlogit.cross_validate(X, Y, **options)


@pytest.mark.parametrize("scale", [1, 1000, 10**10])
@pytest.mark.parametrize("folds", [2, 7])
def test_each_observation_is_dealt_once_and_each_class_evenly(scale, folds):
    classes, counts = np.arange(40) % 3, np.arange(40) % 5 * scale
    classes[1] = 3
    counts[1] = 2  # fewer than the folds
    held = np.array(list(splits.deal(classes, counts, folds, 0)))
    assert_array_equal(held.sum(axis=0), counts)
    by_class = held @ np.eye(4, dtype=int)[classes]
    assert held.min() >= 0 and np.ptp(by_class, axis=0).max() <= 1 and np.ptp(held.sum(axis=1)) <= 1


@pytest.mark.parametrize("size", [10**4, 10**10])
def test_a_draw_is_hypergeometric(size):
    counts, random = np.array([size, 2 * size]), np.random.default_rng(0)
    firsts = np.array([splits._drawn(counts, size, random)[0] for _ in range(300)])
    assert stats.kstest((firsts - size / 3) / np.sqrt(size * 2 / 9 * 2 / 3), "norm").pvalue > 0.01


def test_billions_of_trials_take_no_memory():
    dose = np.linspace(-2, 2, 12)
    events = np.rint(4e9 * expit(dose))
    fastlogit.cross_validate(X, Y, folds=2)  # imports take memory too
    tracemalloc.start()
    found = fastlogit.cross_validate(dose[:, None], events, trials=np.full(12, 4e9), folds=3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(found.predictions[:, 1], expit(dose), rtol=1e-4)
    assert found.pooled.calibration_slope == pytest.approx(1, abs=1e-4) and peak < 10_000_000


@pytest.mark.parametrize("folds", [3, 4])
@pytest.mark.parametrize("scale", [1, 10**9])
def test_no_fold_of_groups_is_empty(folds, scale):
    counts = np.array([18, 18, 0, 15, 0, 1, 9, 0]) * scale  # scikit-learn's four folds of these leave one empty
    groups = np.arange(8) // 2
    held = np.array(list(splits.deal_groups(np.arange(8) % 2, counts, groups, folds, 1)))
    assert_array_equal(held.sum(axis=0), counts)
    assert held.any(axis=1).all() and (held.reshape(folds, 4, 2).any(axis=2).sum(axis=0) == 1).all()


def test_as_many_folds_as_groups_leave_each_out():
    expected = held_out(splitters.LeaveOneGroupOut().split(X, Y, SITES))
    assert_allclose(fastlogit.cross_validate(X, Y, folds=6, cluster=SITES).predictions[:, 1], expected, rtol=1e-5)


@pytest.mark.filterwarnings("ignore::fastlogit.FitWarning")
@pytest.mark.parametrize("family", ["binomial", "multinomial"])
@pytest.mark.parametrize("alone", ["a reference", "z"])
def test_an_unpenalised_factor_with_a_level_in_one_row_and_a_level_with_no_events(family, alone):
    site = np.array([alone, *["b", "c"] * 29, "b"], object)
    site[1 + np.flatnonzero(Y[1:] == 0)[:3]] = "d"
    table = pd.DataFrame(
        {"x": X[:, 0], "site": site, "y": Y, **{f"v{k}": np.sin(k * np.arange(60)) for k in range(1, 10)}}
    )
    options = {"l1_ratio": 1, "penalty_factor": {"site": 0}, "family": family}
    expected = np.empty((60, 2))
    for train, test in splitters.StratifiedKFold(3, shuffle=True, random_state=1).split(X, Y):
        model = fastlogit.fit(table.iloc[train], "y", alpha=0.01, **options)
        expected[test] = model.predict_proba(table.iloc[test], unseen="nan")
    found = fastlogit.cross_validate(table, "y", folds=3, alpha=0.01, **options)
    assert_allclose(found.predictions, expected, atol=1e-5)
    path = fastlogit.fit_path(table, "y", folds=3, alphas=[0.1, 0.01], **options)
    assert path.cv_loss[1] == pytest.approx(found.pooled.log_loss, rel=1e-4)


@pytest.mark.filterwarnings("ignore::fastlogit.CollinearityWarning", "ignore::fastlogit.SeparationWarning")
@pytest.mark.parametrize("reference", ["p", "q"])
def test_a_row_that_is_alone_in_its_cell_goes_unscored(reference):
    table = pd.DataFrame({"a": [*"q", *"ppq" * 19, *"pp"], "b": [*"v", *"uvu" * 19, *"uv"], "x": X[:, 0], "y": Y})
    options = {"folds": 3, "reference": {"a": reference}}
    with pytest.warns(fastlogit.FitWarning, match="1 row had a risk that the other folds do not determine"):
        found = fastlogit.cross_validate(table, "y ~ a * b + x", **options)
    assert np.flatnonzero(np.isnan(found.predictions[:, 0])).tolist() == [0] and (found.n_rows, found.dropped) == (
        59,
        1,
    )
    spared = {"a": 0, "b": 0, "a:b": 0}
    with pytest.warns(fastlogit.FitWarning, match="1 row had a risk"):
        path = fastlogit.fit_path(table, "y ~ a * b + x", alphas=[1e-9], penalty_factor=spared, **options)
    assert path.cv_loss[0] == pytest.approx(found.pooled.log_loss, rel=1e-4)
