"""Tests that need a GPU or the simulator, and so run only when this file is named."""

import warnings
from collections import Counter

import naive
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastlogit
from fastlogit.backends.numba_cuda import matrix, memory, runtime
from fastlogit.backends.numba_cuda.runtime import SIMULATED, cuda

X, Y = naive.simulate(50, 3)


@pytest.fixture
def copies(monkeypatch):
    """Counts copies by direction, the bytes that come back, and uploads of X."""
    counts, kind = Counter(), type(cuda.device_array(1))
    to_device, to_host = memory._send, kind.copy_to_host

    def upload(array, into):
        counts.update(["to device"] + ["X"] * (array.shape == X.shape))
        return to_device(array, into)

    def download(self, *rest, **options):
        counts.update({"to host": 1, "bytes back": self.size * self.dtype.itemsize})
        return to_host(self, *rest, **options)

    fastlogit.backends.load("cuda")
    monkeypatch.setattr(memory, "_send", upload)
    monkeypatch.setattr(kind, "copy_to_host", download)
    return counts


def on_device(array, monkeypatch):
    """The simulator's arrays lack the interface that CuPy's and PyTorch's have, so it is lent to them."""
    placed = cuda.to_device(array)
    if SIMULATED:
        placed.__cuda_array_interface__ = array.__array_interface__
        monkeypatch.setattr(cuda, "from_cuda_array_interface", lambda _, owner: owner, raising=False)
    return placed


def test_more_epochs_make_no_more_copies(copies):
    seen = []
    for epochs in (2, 20):
        copies.clear()
        fastlogit.fit(X, Y, backend="cuda", solver="gd", learning_rate=0.1, max_epochs=epochs, tol=0)
        seen.append((copies["to device"], copies["to host"], copies["X"]))
    assert seen[0] == seen[1] and seen[0][1:] == (3, 1)


def test_x_is_uploaded_once_a_fit(copies):
    fastlogit.fit(X, Y, backend="cuda", offset=X[:, 0], covariance="HC3")
    assert copies["X"] == 1


@pytest.mark.parametrize("array", [X, np.asfortranarray(X, "f4"), np.round(X).astype("i4")])
def test_device_arrays_stay_where_they_are(array, monkeypatch, copies):
    placed, labels = on_device(array, monkeypatch), on_device(Y, monkeypatch)
    copies.clear()
    model = fastlogit.fit(placed, labels)
    assert model.backend == "cuda" and not copies["X"]
    assert_allclose(naive.coefficients(model), naive.newton(array, Y)[0], atol=1e-8)
    assert_allclose(model.decision_function(placed), model.decision_function(array), atol=1e-12)
    assert_allclose(fastlogit.fit(placed, Y, backend="numpy").coef, model.coef)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_missing_value_on_the_device_is_named(monkeypatch):
    placed = on_device(np.where(X[7, 1] == X, np.nan, X), monkeypatch)
    with pytest.raises(ValueError, match="x1 has 1 missing"):
        fastlogit.fit(placed, Y)
    assert fastlogit.fit(placed, Y, missing="drop").n_rows == 49


@pytest.mark.parametrize("layout", "CF")
def test_only_rows_with_bad_cells_come_back(layout, monkeypatch, copies):
    cells = np.ones((40, 9), order=layout)
    cells[3, 8], cells[39, 0] = np.nan, -np.inf
    design = fastlogit.backends.Design(matrix.adopt(on_device(cells, monkeypatch)))
    assert np.flatnonzero(design.rows_with_nan()).tolist() == [3]
    ((columns, values),) = design.non_finite_cells()
    assert_allclose([columns, values], [[9, 1], [np.nan, -np.inf]])
    assert copies["bytes back"] == 2 * 40 + 2 * 9 * 8


@pytest.mark.parametrize(
    "labels", [(0, 1), (1.0, 0.0), (7, 254), (0, 255), (-1, 1), (1.0, 2.5), (False, True), (0, 256)], ids=str
)
def test_labels_on_the_device_keep_their_values_and_type(labels, monkeypatch):
    y = np.array(labels)[Y.astype(int)]
    ours, theirs = fastlogit.fit(on_device(X, monkeypatch), on_device(y, monkeypatch)), fastlogit.fit(X, y)
    assert repr(ours.classes) == repr(theirs.classes)
    assert_allclose(ours.coef, theirs.coef)


def test_a_missing_label_on_the_device_is_named(monkeypatch):
    with pytest.raises(ValueError, match="y has 1 missing"):
        fastlogit.fit(on_device(X, monkeypatch), on_device(np.r_[np.nan, Y[1:]], monkeypatch))


def test_no_rows_on_the_device(monkeypatch):
    placed = on_device(X[:0], monkeypatch)
    assert fastlogit.fit(X, Y).predict_proba(placed).shape == (0, 2)
    with pytest.raises(ValueError, match="no rows"):
        fastlogit.fit(placed, Y[:0])


def test_the_gram_matrix_of_no_rows():
    rows = fastlogit.backends.Rows(fastlogit.backends.Design(X[:0]), Y[:0])
    assert_allclose(fastlogit.backends.load("cuda")(rows).gram(None, np.zeros(3)), np.zeros((4, 4)))


def test_columns_whose_squares_would_overflow_but_for_their_centre():
    rows = fastlogit.backends.Rows(fastlogit.backends.Design(np.full((5, 3), 1e160)), Y[:5])
    outline = fastlogit.backends.load("cuda")(rows).gram(None, np.full(3, 1e160), "outline")
    assert_allclose(outline, [[5, 0, 0, 0]] * 2)


def test_an_array_on_another_card_is_refused(monkeypatch):
    monkeypatch.setattr(matrix, "card_of", lambda _: runtime.current_card() + 1)
    with pytest.raises(ValueError, match="X is on GPU 1, but the current one is GPU 0"):
        fastlogit.fit(on_device(X, monkeypatch), Y)


def test_the_estimator_takes_device_arrays(monkeypatch):
    placed, labels = on_device(X.astype("f4"), monkeypatch), on_device(Y, monkeypatch)
    ours, theirs = (
        fastlogit.LogisticRegression().fit(placed, labels),
        fastlogit.LogisticRegression().fit(X.astype("f4"), Y),
    )
    assert ours.model_.backend == "cuda" and ours.score(placed, labels) == theirs.score(X, Y)
    assert_allclose(ours.predict_proba(placed), theirs.predict_proba(X.astype("f4")), rtol=1e-5, strict=True)


def test_the_estimator_says_why_the_backend_cannot_run(monkeypatch):
    placed = on_device(X, monkeypatch)
    monkeypatch.setattr(fastlogit.backends.numba_cuda, "_obstacle", lambda _: "found no driver")
    monkeypatch.delattr(matrix, "adopt_vector")
    with pytest.raises(fastlogit.BackendError, match="found no driver"):
        fastlogit.LogisticRegression().fit(placed, Y)


def test_a_warning_inside_numba_does_not_disable_the_backend(monkeypatch):
    monkeypatch.setattr(cuda, "is_available", lambda: warnings.warn("old", DeprecationWarning, stacklevel=1) or True)
    with warnings.catch_warnings(action="error"):
        assert fastlogit.backends.numba_cuda._obstacle.__wrapped__(0) is None


def test_a_full_card_is_explained(monkeypatch):
    def full(*_, **__):
        raise RuntimeError("[2] Call to cuMemAlloc results in CUDA_ERROR_OUT_OF_MEMORY")

    fastlogit.backends.load("cuda")
    monkeypatch.setattr(memory, "_lent", full)
    with pytest.raises(fastlogit.BackendError, match="GPU memory.*float32"):
        fastlogit.fit(X, Y, backend="cuda")
    assert not memory._kept().pool.idle_bytes


@pytest.mark.parametrize("layout", "CF")
@pytest.mark.parametrize("width", [4, 5, 9, 17, 35])
def test_each_shape_of_square_in_the_gram_matrix(width, layout):
    random = np.random.default_rng(width)
    cells, weights = np.asarray(random.standard_normal((19, width)), order=layout), random.standard_normal(19)
    bound = fastlogit.backends.load("cuda")(fastlogit.backends.Rows(fastlogit.backends.Design(cells), Y[:19]))
    matrix = naive.with_ones(cells - cells[0])
    assert_allclose(bound.gram(weights, cells[0]), matrix.T * weights @ matrix, atol=1e-13)


@pytest.mark.skipif(SIMULATED or runtime.free_bytes() < 12e9, reason="needs a card with 12 GB free")
def test_indices_hold_past_two_to_the_31():
    tall = np.zeros((2**25 + 9, 64), np.float32)
    tall[-1, -1] = 4.0
    rows = fastlogit.backends.Rows(fastlogit.backends.Design(tall), np.zeros(len(tall), bool))
    assert fastlogit.backends.load("cuda")(rows).evaluate(np.zeros(65), np.zeros(64)).gradient[-1] == 2.0
