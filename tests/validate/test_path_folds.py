import naive
import numpy as np
import pandas as pd
import penalised
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

import fastlogit
from fastlogit._estimators import cross_validated
from fastlogit._validate import folds

X, Y = naive.simulate(203, 8)
WEIGHT, OFFSET, GROUPS = np.exp(np.cos(np.arange(203))), np.sin(np.arange(203)) / 2, np.arange(203) // 7


@pytest.mark.parametrize("groups", [None, GROUPS])
@pytest.mark.parametrize("most_copied", [0, 10**6])
def test_the_curve_and_the_choices_equal_the_oracles(groups, most_copied, monkeypatch):
    monkeypatch.setattr(folds, "_MOST_COPIED", most_copied)
    alphas, factors = np.array([0.01, 0.2, 0.001, 0.03, 0.06]), np.r_[0, 2, np.ones(6)]
    options = {"sample_weight": WEIGHT, "offset": OFFSET, "penalty_factor": factors}
    path = fastlogit.fit_path(X, Y, alphas=alphas, folds=4, seed=3, groups=groups, **options)
    splitter = (StratifiedKFold if groups is None else StratifiedGroupKFold)(4, shuffle=True, random_state=3)
    losses, totals = [], []
    for train, test in splitter.split(X, Y, groups):
        fits = [penalised.solve(X[train], Y[train], one, 1, factors, WEIGHT[train], OFFSET[train]) for one in alphas]
        eta = np.array(fits) @ naive.with_ones(X[test]).T + OFFSET[test]
        losses.append(np.average(np.logaddexp(0, eta) - Y[test] * eta, axis=1, weights=WEIGHT[test]))
        totals.append(WEIGHT[test].sum())
    mean = np.average(losses, axis=0, weights=totals)
    stderr = np.sqrt(np.average((losses - mean) ** 2, axis=0, weights=totals) / 3)
    assert_allclose([path.cv_loss, path.cv_stderr], [mean, stderr], rtol=1e-6)
    assert path.best is path.models[mean.argmin()]
    assert path.best_1se._fitted.record.alpha == alphas[mean <= (mean + stderr)[mean.argmin()]].max()
    assert_array_equal(path.coefs, fastlogit.fit_path(X, Y, alphas=alphas, **options).coefs)


def test_there_is_no_cross_validation_by_default():
    path = fastlogit.fit_path(X, Y, alphas=3)
    assert (path.cv_loss, path.cv_stderr, path.best, path.best_1se) == (None,) * 4


def test_the_folds_are_those_of_cross_validate(tmp_path):
    table = pd.DataFrame(X).add_prefix("v").assign(y=Y + (X[:, 0] > 0), n=2, site=GROUPS)[:196]
    options = {"folds": 4, "groups": "site", "trials": "n", "l1_ratio": 0.5}
    path = fastlogit.fit_path(table, "y", alphas=[0.02], **options)
    losses = fastlogit.cross_validate(table, "y", alpha=0.02, **options).log_loss
    splits = StratifiedGroupKFold(4, shuffle=True, random_state=1).split(table, table.y >= 1, table.site)
    assert_allclose(path.cv_loss, np.average(losses, weights=[test.size for _, test in splits]))
    path.best.save(tmp_path / "best.json")
    assert fastlogit.load(tmp_path / "best.json").terms == tuple(table.columns[:8])


def test_of_equal_losses_the_strongest_penalty_is_best():
    path = fastlogit.fit_path(X, Y, alphas=[5, 20, 10], folds=3)
    assert path.best is path.best_1se is path.models[1]


def test_a_held_out_row_on_the_wrong_side_of_a_separation_leaves_the_curve_finite():
    rare = np.zeros(203)
    rare[[*np.flatnonzero(Y)[:8], Y.argmin()]] = 1
    with pytest.warns(fastlogit.SeparationWarning):
        path = fastlogit.fit_path(np.c_[X, rare], Y, alphas=8, folds=4, penalty_factor={"x8": 0})
    assert np.isfinite([path.cv_loss, path.cv_stderr]).all() and path.best is not path.models[0]


def test_refusals(tmp_path):
    pd.DataFrame({"a": X[:, 0], "y": Y}).to_csv(tmp_path / "rows.csv", index=False)
    with pytest.raises(ValueError, match="fit_path with folds needs X in memory"):
        fastlogit.fit_path(fastlogit.scan(tmp_path / "rows.csv"), "y", folds=3)
    for options, message in (
        ({"groups": GROUPS}, "needs folds"),
        ({"folds": 1}, "at least 2"),
        ({"folds": 204}, "as many rows, but there are 203"),
    ):
        with pytest.raises(ValueError, match=message):
            fastlogit.fit_path(X, Y, **options)


@pytest.mark.filterwarnings("ignore::fastlogit.SeparationWarning")
def test_the_plots():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    path = fastlogit.fit_path(np.c_[X, Y * (X[:, 0] > 0.5)], Y, alphas=6, folds=3, penalty_factor={"x8": 0})
    curve, *marks = fastlogit.plot.path(path, figure.add_subplot(), show="cv_loss").lines
    assert_array_equal(curve.get_ydata(), path.cv_loss[::-1])
    assert [mark.get_xdata()[0] for mark in marks] == [
        path.best._fitted.record.alpha,
        path.best_1se._fitted.record.alpha,
    ]
    assert all(np.isfinite(line.get_ydata()).all() for line in fastlogit.plot.path(path, figure.add_subplot()).lines)
    with pytest.raises(ValueError, match="pass folds"):
        fastlogit.plot.path(fastlogit.fit_path(X, Y, alphas=2), show="cv_loss")


def test_the_estimator_takes_each_folds_rows_once_and_refits_from_their_mean(monkeypatch):
    taken, take = [], cross_validated._safe_indexing
    monkeypatch.setattr(cross_validated, "_safe_indexing", lambda *given: taken.append(1) or take(*given))
    tuned = fastlogit.LogisticRegressionCV(cv=3, scoring="roc_auc", use_legacy_attributes=False).fit(X, Y)
    cold = fastlogit.LogisticRegression(C=tuned.C_).fit(X, Y)
    assert len(taken) == 3
    assert_allclose(tuned.coef_, cold.coef_, atol=1e-7)
    assert tuned.model_.loss_history[0] < cold.model_.loss_history[0]


@pytest.mark.parametrize("refit", [True, False])
def test_rounding_does_not_break_the_estimators_ties(refit):
    noise = iter(np.arange(9) * 1e-15)
    options = {"Cs": [0.1, 1, 10], "cv": 3, "refit": refit, "use_legacy_attributes": False}
    assert_allclose(fastlogit.LogisticRegressionCV(scoring=lambda *_: 1 + next(noise), **options).fit(X, Y).C_, 0.1)
