"""Predictions under separation, against linear programmes over all the separating directions."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linprog

import fastlogit

pytestmark = pytest.mark.filterwarnings("ignore::fastlogit.FitWarning")
FACTORS = ["a", "b", "c"]


def sparse_table(seed, n_classes):
    """So few rows that most levels are separated, and some of the combinations of its levels."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({name: random.integers(4, size=12 * n_classes).astype(str) for name in FACTORS})
    cells = pd.DataFrame(product(*(sorted(set(frame[name])) for name in FACTORS)), columns=FACTORS)
    return frame.assign(y=random.permutation(len(frame)) % n_classes), cells.sample(12, random_state=seed)


def verdicts(frame, cells):
    """For each cell, the odds of class 1 against class 0 in the limit: 0 if finite, ±1 if infinite, NaN if either."""
    design = pd.get_dummies(pd.concat([frame[FACTORS], cells]), dtype=float).to_numpy()
    classes = np.eye(frame.y.nunique())
    margins = [
        np.kron(row, classes[own] - rival) for row, own in zip(design, frame.y, strict=False) for rival in classes
    ]
    limits = {"A_ub": -np.array(margins), "b_ub": np.zeros(len(margins)), "bounds": (-1, 1)}
    for row in design[len(frame) :]:
        falls, rises = (linprog(sign * np.kron(row, classes[1] - classes[0]), **limits).fun < -1e-7 for sign in (1, -1))
        yield np.nan if falls and rises else 1.0 * rises - falls


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("formula", ["y ~ a + b + c", "y ~ 0 + c + b + a", "y ~ a + b | c", "y ~ a | b + c"])
def test_a_finite_prediction_is_determined_and_a_determined_one_is_given(formula, seed, tmp_path):
    frame, cells = sparse_table(seed, 2)
    fastlogit.fit(frame, formula, **({"bias_correction": False} if "|" in formula else {})).save(tmp_path / "m.json")
    eta, truth = fastlogit.load(tmp_path / "m.json").decision_function(cells, unseen="nan"), [*verdicts(frame, cells)]
    assert_array_equal(np.isfinite(eta), np.equal(truth, 0))
    assert_array_equal((np.sign(eta) * np.isinf(eta))[np.isfinite(truth)], np.compress(np.isfinite(truth), truth))


@pytest.mark.parametrize("seed", range(8))
def test_the_odds_between_two_possible_classes_are_determined(seed):
    frame, cells = sparse_table(seed, 3)
    model = fastlogit.fit(frame, "y ~ a + b + c", family="multinomial")
    are_possible = (model.predict_proba(cells, unseen="nan")[:, :2] > 0).all(axis=1)
    assert_array_equal([*verdicts(frame, cells[are_possible])], 0)
    assert np.isfinite(model.predict_proba(frame)).all()


def opposite_flags(n_rows=300):
    """The first flag marks only events, the second none, and no row has both."""
    random, place = np.random.default_rng(0), np.arange(n_rows)
    X = np.c_[place < 7, place > n_rows - 5, random.normal(size=n_rows)]
    new = np.c_[[1, 1, 0, 0], [1, 0, 1, 0], [0.3] * 4]
    return X, random.logistic(size=n_rows) < 99 * (X[:, 0] - X[:, 1]), new


@pytest.mark.parametrize("storage", [np.asarray, np.float32, scipy.sparse.csr_array])
@pytest.mark.parametrize("options", [{}, {"family": "multinomial"}, {"alpha": 0.1, "penalty_factor": [0, 0, 1]}])
def test_a_row_with_two_opposite_flags_has_no_prediction(storage, options):
    X, y, new = opposite_flags()
    model = fastlogit.fit(storage(X), y, **options)
    assert_allclose(model.predict_proba(storage(new), unseen="nan")[:, 1], [np.nan, 1, 0, 0.5], atol=0.1)
    assert np.isnan(fastlogit.effects(model, storage(X))["effect"][-3:]).tolist() == [True, True, False]


def test_an_estimator_warns_of_such_a_row():
    X, y, new = opposite_flags()
    estimator = fastlogit.LogisticRegression(C=np.inf).fit(X, y)
    with pytest.warns(fastlogit.FitWarning, match="prediction for 1 row: each has separated terms"):
        assert np.isfinite(estimator.predict_proba(new)).all()


def test_the_middle_of_a_gap_between_all_the_rows_has_even_odds():
    model = fastlogit.fit(np.c_[[1.0, 2, 3, 4]], [0, 0, 1, 1])
    assert_allclose(model.predict_proba(np.c_[[2.5]]), 0.5)
