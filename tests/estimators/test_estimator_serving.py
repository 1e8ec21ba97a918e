"""The estimators between training and serving: codes, pickles, and rows that the data does not determine."""

import copy
import pickle

import naive
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import linear_model

import fastlogit

X, Y = naive.simulate(200, 2)
CODES = np.arange(200) * 7 % 4 * 10
FRAME = pd.DataFrame({"x": X[:, 0], "shop": pd.Categorical(CODES)})


def oracle(cells):
    return linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(cells, Y).predict_proba(cells)


@pytest.mark.parametrize(
    "frame",
    [
        FRAME,
        FRAME.set_axis([0, 1], axis=1),
        FRAME.assign(shop=FRAME.shop.cat.rename_categories(str)),
        pa.table({"x": X[:, 0], "shop": pa.array(CODES).dictionary_encode()}),
        pa.record_batch({"x": X[:, 0], "shop": pa.array(CODES).dictionary_encode()}),
        pl.DataFrame({"x": X[:, 0], "shop": pl.Series(CODES.astype(str), dtype=pl.Categorical)}),
    ],
    ids=["pandas", "unnamed", "text", "arrow", "batch", "polars"],
)
def test_an_unordered_categorical_of_codes_is_a_factor(frame):
    expected = oracle(np.c_[X[:, 0], CODES[:, None] == np.unique(CODES)])
    assert_allclose(fastlogit.LogisticRegression().fit(frame, Y).predict_proba(frame), expected, atol=1e-6)
    tuned = fastlogit.LogisticRegressionCV(Cs=[1], cv=2, scoring="roc_auc").fit(frame, Y)
    assert_allclose(tuned.predict_proba(frame), expected, atol=1e-6)


def test_codes_may_be_served_as_plain_numbers():
    estimator = fastlogit.LogisticRegression().fit(FRAME, Y)
    assert_array_equal(estimator.predict_proba(FRAME.astype(float)[:2]), estimator.predict_proba(FRAME)[:2])


@pytest.mark.parametrize("shop", [FRAME.shop.cat.as_ordered(), pd.Categorical(CODES % 20), CODES.astype(str)])
def test_ordered_codes_and_two_codes_and_text_are_numbers(shop):
    frame = FRAME.assign(shop=shop)
    found = fastlogit.LogisticRegression().fit(frame, Y).predict_proba(frame)
    assert_allclose(found, oracle(frame.astype(float)), atol=1e-6)


@pytest.mark.parametrize("dtype, y", [(np.float64, Y), (np.float32, Y), (np.float64, Y + (X[:, 1] > 1))])
def test_sparsify_makes_the_pickle_small(dtype, y):
    wide = sparse.hstack([X, sparse.csr_array((200, 50_000))], format="csr", dtype=dtype)
    estimator = fastlogit.LogisticRegression(l1_ratio=1).fit(wide, y)
    expected = estimator.predict_proba(wide), estimator.model_.predict_proba(wide), estimator.model_.terms
    saved = pickle.dumps(estimator.sparsify())
    assert len(saved) < 10_000
    for one in (pickle.loads(saved), copy.copy(estimator), estimator):
        assert_array_equal(one.predict_proba(wide), expected[0])
        assert_array_equal(one.model_.predict_proba(wide), expected[1])
        assert one.model_.terms == expected[2] and sparse.issparse(one.coef_)


@pytest.mark.parametrize("is_legacy", [True, False])
def test_sparsify_reaches_the_paths_of_a_search(is_legacy):
    wide = sparse.hstack([X, sparse.csr_array((200, 50_000))], format="csr")
    tuned = fastlogit.LogisticRegressionCV(Cs=2, cv=2, l1_ratios=[1], use_legacy_attributes=is_legacy).fit(wide, Y)
    saved = pickle.dumps(tuned.sparsify())
    assert len(saved) < 10_000
    np.testing.assert_equal(pickle.loads(saved).coefs_paths_, tuned.coefs_paths_)


@pytest.mark.parametrize("y", [Y, np.arange(200) % 3])
@pytest.mark.parametrize(
    "wrap", [np.asarray, sparse.csr_array, lambda cells: pd.DataFrame(cells).add_prefix("v").assign(g="a")]
)
def test_a_row_that_breaks_a_collinearity_gets_a_number_and_a_warning(wrap, y):
    cells = np.c_[X, X.sum(axis=1)]
    with pytest.warns(fastlogit.CollinearityWarning):
        estimator = fastlogit.LogisticRegression(C=np.inf, l1_ratio=1).fit(wrap(cells), y)
    expected = estimator.predict_proba(wrap(cells))
    cells[:2, 2] += 1
    with pytest.warns(fastlogit.FitWarning, match="does not determine the prediction for 2 rows"):
        assert_allclose(estimator.predict_proba(wrap(cells)), expected)
