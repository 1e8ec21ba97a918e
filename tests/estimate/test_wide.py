"""Fits without a penalty to more terms than rows."""

import json
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linprog
from scipy.special import logit

import fastlogit

pytestmark = [
    pytest.mark.filterwarnings("ignore::fastlogit.CollinearityWarning"),
    pytest.mark.filterwarnings("ignore::fastlogit.SeparationWarning"),
]


def noise(n_rows, n_columns):
    return np.random.default_rng(0).normal(size=(n_rows, n_columns)), np.arange(n_rows) % 3 == 0


def with_ones(X):
    return np.column_stack([np.ones(len(X)), X])


def independent(design):
    """Gram-Schmidt on the columns themselves, from the left."""
    basis, kept = np.zeros((len(design), 0)), []
    for column in design.T:
        left = column - basis @ (basis.T @ column)
        left -= basis @ (basis.T @ left)
        kept.append(np.linalg.norm(left) > 1e-8 * np.linalg.norm(column))
        if kept[-1]:
            basis = np.column_stack([basis, left / np.linalg.norm(left)])
    return np.array(kept)


def traced(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def assert_same_fit(model, other):
    assert (model.separated, model.undetermined) == (other.separated, other.undetermined)
    assert_allclose(model.coef, other.coef, atol=1e-6)


def copies_first(X):
    return np.column_stack([np.full(len(X), 7.0), np.zeros(len(X)), X[:, np.arange(600) % 3], X])


SHAPES = {
    "plain": lambda X: X,
    "copies first": copies_first,
    "repeated rows": lambda X: X[np.arange(len(X)) % 23],
    "centred but for the last": lambda X: np.column_stack([X - X.mean(0), X[:, 0] + 1]),
    "mostly zeros": lambda X: np.round(X) * (np.abs(X) > 2.9),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("weight", [None, np.arange(30) % 4])
def test_the_verdict_is_that_of_the_first_independent_columns(shape, container, fit_intercept, weight):
    X, y = noise(30, 700)
    X, options = SHAPES[shape](X), {"fit_intercept": fit_intercept, "sample_weight": weight}
    rows = X if weight is None else X[weight > 0]
    kept = independent(with_ones(rows))[1:] if fit_intercept else independent(rows)
    model, narrow = (fastlogit.fit(container(cells), y, **options) for cells in (X, X[:, kept]))
    assert model.aliased == tuple(np.array(model.terms)[~kept]) and not narrow.aliased
    assert_allclose(model.coef[kept], narrow.coef, atol=1e-6)
    assert len(model.undetermined) == len(narrow.undetermined)
    assert_allclose(model.loglik, narrow.loglik, atol=1e-8)


def test_factors_are_judged_in_the_callers_order(backend):
    generator, (numbers, y) = np.random.default_rng(1), noise(60, 8)
    frame = pd.DataFrame()
    for place, column in enumerate(numbers.T):
        frame[f"g{place}"], frame[f"x{place}"] = [f"l{code:02}" for code in generator.integers(0, 25, 60)], column
    blocks = [pd.get_dummies(frame[name], drop_first=True) if name[0] == "g" else frame[name] for name in frame]
    kept = independent(with_ones(np.column_stack(blocks).astype(float)))[1:]
    model = fastlogit.fit(frame, y, backend=backend)
    assert model.aliased == tuple(np.array(model.terms)[~kept])
    assert_array_equal(model.predict(frame), y)


def test_undetermined_signs_agree_with_a_linear_programme():
    X, y = noise(40, 300)
    X = 1.0 * (X > 1.7)
    model, kept = fastlogit.fit(X, y), independent(with_ones(X))
    signed, names = with_ones(X)[:, kept] * np.where(y, 1, -1)[:, None], np.array(model.table()["term"])[kept]

    def can_lean(objective):
        return linprog(objective, -signed, np.zeros(len(signed)), bounds=(-1, 1)).fun < -1e-9

    expected = [name for name, unit in zip(names, np.eye(names.size), strict=True) if can_lean(unit) & can_lean(-unit)]
    assert model.undetermined == tuple(expected) and 0 < len(expected) < len(model.separated)


def test_repeated_rows_with_both_outcomes_are_tied():
    X, y = noise(20, 500)
    model = fastlogit.fit(np.vstack([X, X[[1, 1]]]), np.r_[y, True, True])
    assert_allclose(model.predict_proba(X)[:, 1], np.where(np.arange(20) == 1, 2 / 3, y))


def test_counts_are_fitted_exactly_with_the_errors_of_a_saturated_model():
    X, events = noise(12, 400)[0], 1 + np.arange(12) % 7
    model, inverse = fastlogit.fit(X, events, trials=np.full(12, 8)), np.linalg.inv(with_ones(X[:, :11]))
    assert_allclose(model.table()["coef"][:12], inverse @ logit(events / 8), atol=1e-7)
    assert_allclose(model.covariance[:12, :12], inverse / (events * (1 - events / 8)) @ inverse.T, rtol=1e-6)
    assert np.isnan(model.covariance[12:]).all() and np.isnan(model.covariance[:, 12:]).all()


@pytest.mark.parametrize("errors", [{"covariance": "HC1"}, {"cluster": np.arange(60) % 20}])
def test_sandwiches_and_profiles_leave_out_the_aliased_terms(errors):
    X, options = noise(60, 3)[0], {"trials": 2 + np.arange(60) % 4}
    wide, events = X[:, np.arange(300) % 3], np.arange(60) % 3
    model, narrow = (fastlogit.fit(cells, events, **options, **errors) for cells in (wide, X))
    assert_allclose(model.covariance[:4, :4], narrow.covariance, rtol=1e-7)
    ours, theirs = (
        fastlogit.profile_intervals(fastlogit.fit(cells, events, **options), cells, events, **options)
        for cells in (wide, X)
    )
    assert_allclose(ours[:4], theirs, atol=1e-6)


def test_firth_adds_half_an_outcome_of_each_kind_to_every_row():
    X, y = noise(25, 9000)
    assert_allclose(fastlogit.fit(X, y, firth=True).predict_proba(X)[:, 1], (y + 0.5) / 2, atol=1e-6)


def test_parts_give_the_same_verdict(tmp_path):
    dask_array = pytest.importorskip("dask.array")
    X, y = noise(24, 300)
    X = copies_first(X)[:, 300:]
    model = fastlogit.fit(X, y)
    assert_same_fit(fastlogit.fit(dask_array.from_array(X, (7, -1)), dask_array.from_array(y, 7)), model)
    frame = pd.DataFrame(X, columns=model.terms).assign(y=y)
    for start in (0, 12):
        frame[start : start + 12].to_parquet(tmp_path / f"{start}.parquet")
    assert_same_fit(fastlogit.fit(fastlogit.scan(tmp_path), "y"), model)


def test_a_missing_value_past_the_last_independent_column_is_found():
    X, y = noise(10, 900)
    X[3, -1] = np.nan
    with pytest.raises(ValueError, match="899"):
        fastlogit.fit(X, y)


@pytest.mark.parametrize("n_columns", [4000, 12_000])
@pytest.mark.parametrize("firth", [False, True])
def test_memory_is_a_few_times_the_data(tmp_path, n_columns, firth):
    X, y = noise(64, n_columns)
    X[-1], y[-1] = X[0], not y[0]

    def fit_report_and_reload():
        model = fastlogit.fit(X, y, firth=firth, backend="numpy")
        model.save(tmp_path / "model.json")
        copies = fastlogit.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(model))
        assert all(str(copy.summary()) == str(model.summary()) for copy in copies)
        return model

    fit_report_and_reload()  # imports take memory too
    model, peak = traced(fit_report_and_reload)
    assert len(model.aliased) == n_columns - 62 and peak < 6 * X.nbytes


def test_a_covariance_of_nothing_but_nan_takes_no_memory():
    model = fastlogit.fit(*noise(10, 2000))
    matrix, peak = traced(lambda: model.covariance)
    assert matrix.shape == (2001, 2001) and np.isnan(matrix).all() and not matrix.flags.writeable and peak < 10_000


def test_a_packed_covariance_is_saved_exactly_and_checked(tmp_path):
    model, path = fastlogit.fit(*noise(5, 200), firth=True), tmp_path / "model.json"
    model.save(path)
    assert_array_equal(fastlogit.load(path).covariance, model.covariance)
    assert not model.covariance.flags.writeable and len(pickle.dumps(model)) < model.covariance.nbytes / 10
    content = json.loads(path.read_text())
    for damage in ({"places": [0, 1, 2, 3, 201]}, {"places": [1, 0, 2, 3, 4]}, {"cells": [1]}, {"cells": [-1] * 25}):
        path.write_text(json.dumps({**content, "covariance": content["covariance"] | damage}))
        with pytest.raises(ValueError, match="damaged"):
            fastlogit.load(path)


def test_many_terms_are_still_refused_with_many_rows():
    with pytest.raises(ValueError, match="8,191 terms.*1,000 rows.*add a penalty"):
        fastlogit.fit(sp.eye_array(1001, 9000), np.arange(1001) % 2)
