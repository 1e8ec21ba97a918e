"""Labels, weights and offsets that stay on the card. These need a GPU or the simulator, and run only when named."""

import pickle

import naive
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from on_device import on_device

import fastlogit
from fastlogit.backends.numba_cuda.matrix import adopt_vector
from fastlogit.backends.numba_cuda.vectors import CudaVector
from fastlogit.backends.vectors import SamplePlan

X, Y = naive.simulate(45, 2)
RANDOM = np.random.default_rng(0)
CLASSES, COUNTS, SHARES = np.arange(45) % 3 * 5 - 1, RANDOM.integers(1, 4, 45), RANDOM.random(45) + 0.5


@pytest.fixture
def placed(monkeypatch):
    return lambda values: on_device(np.asarray(values), monkeypatch)


@pytest.fixture
def fetches(monkeypatch):
    found, fetch = [], CudaVector._fetch
    monkeypatch.setattr(CudaVector, "_fetch", lambda vector: found.append(vector) or fetch(vector))
    return found


def test_the_extremes_are_values_and_have_each_kind(placed):
    values = RANDOM.integers(2, 9, 300) + RANDOM.random(300) / 10
    values[[7, 50, 131, 200, 299]] = -3, 40, 0, 0.25, 5.5
    vector = adopt_vector(placed(values))
    assert {-3, 40, 0, 0.25, 5.5} <= {*vector.extremes} <= {*values}
    assert_allclose(vector.total_and_count, (values.sum(), 299))
    for place in (0, 177):
        assert np.isnan(adopt_vector(placed(np.where(np.arange(300) == place, np.nan, values))).extremes).any()


@pytest.mark.parametrize("dtype", ["i1", "u2", "i8", "f2", "f8"])
def test_labels_are_coded_and_counted_as_numpy_does(dtype, placed):
    values = RANDOM.choice([3, 4, 8, 9, 11, 14], 45).astype(dtype)
    (levels, codes), (known, places) = adopt_vector(placed(values)).distinct(), np.unique(values, return_inverse=True)
    assert_array_equal(levels, known, strict=True)
    assert_array_equal(codes, places)
    weight = SHARES * (COUNTS > 1)
    assert_allclose(codes.class_totals(weight, 6), [np.bincount(places, one) for one in (weight, weight > 0)])
    merged = codes.looked_up(np.int32([1, 0, 0, 2, 1, 0]))
    assert_array_equal(merged.class_totals(None, 3)[1], np.bincount(merged))


@pytest.mark.parametrize("values", [[0, 0.5], [0, np.nan], [0, np.inf], [0, 5000], [2**60, 2**60 + 1]], ids=str)
def test_labels_that_are_not_few_whole_numbers_are_left_to_the_host(values, placed):
    assert adopt_vector(placed(values)).distinct() is None


def test_a_sample_stands_for_all_the_rows():
    codes, weight = np.arange(4003) % 20 == 0, np.where(np.arange(4003) % 1000 == 2, 50.0, 1.0)
    drawn = CudaVector.of(codes).drawn(weight, SamplePlan(8, 2, 1, 10.0), run=4)
    rows, stands_for = map(np.asarray, drawn)
    assert np.unique(rows).size == rows.size and {2, 1002, 2002, 3002, 4002} <= {*rows}
    assert_array_equal(stands_for, np.where(weight[rows] > 10, 1, np.where(codes[rows], 2, 8)))
    assert_allclose(np.bincount(codes[rows], stands_for), np.bincount(codes), rtol=0.25)
    assert_array_equal(CudaVector.of(weight)[drawn[0]], weight[rows])


def test_products_stay_on_the_card_and_all_else_acts_as_an_array(placed, fetches):
    vector = adopt_vector(placed(SHARES))
    product = 2 * vector * vector / 3
    assert not fetches
    assert_array_equal(product, 2 * SHARES * SHARES / 3)
    assert_array_equal([vector + 1, 1 / vector, COUNTS * vector], [SHARES + 1, 1 / SHARES, COUNTS * SHARES])
    assert (vector.max(), vector[3], len(fetches)) == (SHARES.max(), SHARES[3], 2)
    assert_array_equal(pickle.loads(pickle.dumps(vector)), SHARES, strict=True)
    with pytest.raises(ValueError, match="read-only"):
        vector += 1


FITS = {
    "frequencies": (Y, {"sample_weight": COUNTS}, {"covariance": "HC0"}),
    "fractions": (Y > 0, {"sample_weight": SHARES.astype("f4")}, {}),
    "survey": (2 * Y - 1, {"survey_weight": SHARES}, {"positive": -1}),
    "offset": (Y, {"offset": SHARES}, {}),
    "ridge": (Y, {"sample_weight": COUNTS}, {"alpha": 0.1}),
    "classes": (CLASSES, {"sample_weight": COUNTS}, {"family": "multinomial", "reference": {"y": 4}}),
}


@pytest.mark.parametrize("name", FITS)
def test_a_fit_fetches_nothing_that_has_a_value_for_each_row(name, placed, fetches):
    y, per_row, options = FITS[name]
    ours = fastlogit.fit(placed(X), placed(y), **{role: placed(one) for role, one in per_row.items()}, **options)
    theirs = fastlogit.fit(X, y, **per_row, **options)
    assert not fetches and repr(ours.classes) == repr(theirs.classes)
    assert_allclose([ours.loglik, ours.null_loglik, ours.n_rows], [theirs.loglik, theirs.null_loglik, 45])
    assert_allclose(ours.coef, theirs.coef, atol=1e-7)
    if theirs.covariance is not None:
        assert_allclose(ours.covariance, theirs.covariance, atol=1e-7)


@pytest.mark.parametrize("y", [Y.astype("f4"), CLASSES], ids=["two", "three"])
def test_nor_does_the_estimator(y, placed, fetches):
    ours = fastlogit.LogisticRegression(class_weight="balanced").fit(placed(X), placed(y), placed(SHARES))
    theirs = fastlogit.LogisticRegression(class_weight="balanced").fit(X, y, SHARES)
    assert not fetches
    assert_array_equal(ours.classes_, theirs.classes_, strict=True)
    assert_allclose(ours.coef_, theirs.coef_, atol=1e-6)


@pytest.mark.parametrize(
    "value, message", [(np.nan, "has 1 missing"), (np.inf, "has 1 infinite"), (-1, "must not be negative, but row")]
)
def test_a_bad_weight_is_named(value, message, placed):
    with pytest.raises(ValueError, match=f"sample_weight {message}"):
        fastlogit.fit(placed(X), placed(Y), sample_weight=placed(np.r_[COUNTS[1:], value]))


@pytest.mark.parametrize("last", [0.0, 2 + 1e-7, 2.001], ids=["zero", "nearly whole", "a fraction"])
def test_weights_are_read_as_on_the_host(last, placed):
    weight = np.r_[1e6 + 0.005, COUNTS[2:], last]  # the first is furthest from whole, but within its own rounding
    ours, theirs = (
        fastlogit.fit(cells, Y, sample_weight=one) for cells, one in ((placed(X), placed(weight)), (X, weight))
    )
    assert (ours.n_rows, ours._fitted.record.covariance) == (theirs.n_rows, theirs._fitted.record.covariance)
    assert_allclose(ours.covariance, theirs.covariance, rtol=1e-5)
