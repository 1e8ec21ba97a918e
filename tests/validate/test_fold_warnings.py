import warnings

import naive
import numpy as np
import pandas as pd
import pytest
from sklearn import exceptions

import fastlogit
from fastlogit import CollinearityWarning, ConvergenceWarning, LogisticRegressionCV, SeparationWarning
from fastlogit._validate import folds

X, Y = naive.simulate(200, 2)
FRAME = pd.DataFrame({"x1": X[:, 0], "x2": 1.0 * (X[:, 1] > 0.5) * Y})  # x2 separates in every fold


def heard(function, *arguments, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        function(*arguments, **options)
    assert all(one.filename == __file__ for one in caught)
    return [(one.category, str(one.message)) for one in caught]


@pytest.mark.parametrize("at_once", [1, 2])
def test_each_finding_is_given_once(monkeypatch, at_once):
    monkeypatch.setattr(folds, "_folds_at_once", lambda *_: at_once)
    found = heard(fastlogit.cross_validate, FRAME.assign(copy=FRAME.x1), Y)
    assert [category for category, _ in found] == [CollinearityWarning, SeparationWarning]
    assert found[0][1].endswith("columns. This arose in 10 of the 10 folds.")
    assert found[1][1].startswith("Separation: x2") and "10 of the 10 folds; the details are" in found[1][1]


def test_findings_about_other_terms_stay_apart():
    x3 = np.zeros(200)
    x3[np.flatnonzero(Y == 0)[:12]] = x3[np.flatnonzero((Y == 1) & (FRAME.x2 == 0))[0]] = 1  # with one event
    found = [message for _, message in heard(fastlogit.cross_validate, FRAME.assign(x3=x3), Y)]
    assert sorted(("x3" in message, message.split("arose in ")[1][:11]) for message in found) == [
        (False, "9 of the 10"),
        (True, "1 of the 10"),
    ]


def test_a_path_and_its_folds_share_a_warning():
    options = {"alphas": 3, "penalty_factor": {"x2": 0}}
    [(_, alone)] = heard(fastlogit.fit_path, FRAME, Y, **options)
    [(category, message)] = heard(fastlogit.fit_path, FRAME, Y, folds=4, **options)
    assert category is SeparationWarning
    assert message == f"{alone} This arose in the fit to all the rows, and in 4 of the 4 folds."


def test_a_fold_counts_once_however_many_of_its_fits_fall_short():
    [(category, message)] = heard(fastlogit.fit_path, X, Y, alphas=[0.01, 0.001], folds=3, max_epochs=1)
    assert category is ConvergenceWarning and message.endswith("3 of the 3 folds.")


@pytest.mark.parametrize(
    "options, expected",
    [
        ({"Cs": [np.inf]}, SeparationWarning),
        ({"Cs": [1, 10], "l1_ratios": [0, 0.5], "max_iter": 1}, exceptions.ConvergenceWarning),
    ],
)
def test_the_estimator(options, expected):
    [(category, message)] = heard(LogisticRegressionCV(cv=4, **options).fit, FRAME, Y)
    assert category is expected and "4 of the 4 folds" in message


def test_they_can_be_errors_and_later_fits_still_warn():
    with warnings.catch_warnings(action="error"):
        with pytest.raises(SeparationWarning, match="10 of the 10 folds"):
            fastlogit.cross_validate(FRAME, Y)
        with pytest.raises(SeparationWarning, match="what separates.$"):
            fastlogit.fit(FRAME, Y)
