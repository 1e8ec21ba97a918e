"""Tests that need a GPU or the simulator, and so run only when this file is named."""

from collections import Counter

import naive
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastlogit
from fastlogit.backends.numba_cuda import runtime
from fastlogit.backends.numba_cuda.runtime import SIMULATED, cuda

X, Y = naive.simulate(50, 3)


@pytest.fixture
def copies(monkeypatch):
    """Counts copies and waits by direction, and uploads of X."""
    counts, kind = Counter(), type(cuda.device_array(1))
    to_device, to_host = kind.copy_to_device, kind.copy_to_host

    def upload(self, array, *rest, **options):
        counts.update(["to device"] + ["X"] * (array.shape == X.shape))
        return to_device(self, array, *rest, **options)

    def download(self, *rest, **options):
        counts.update(["to host"])
        return to_host(self, *rest, **options)

    fastlogit.backends.load("cuda")
    monkeypatch.setattr(kind, "copy_to_device", upload)
    monkeypatch.setattr(kind, "copy_to_host", download)
    monkeypatch.setattr(cuda, "synchronize", lambda: counts.update(["wait"]))
    return counts


def on_device(array, monkeypatch):
    """The simulator's arrays lack the interface that CuPy's and PyTorch's have, so it is lent to them."""
    placed = cuda.to_device(array)
    if SIMULATED:
        placed.__cuda_array_interface__ = array.__array_interface__
        monkeypatch.setattr(cuda, "as_cuda_array", lambda given: given, raising=False)
    return placed


def test_more_epochs_make_no_more_copies(copies):
    seen = []
    for epochs in (2, 20):
        copies.clear()
        fastlogit.fit(X, Y, backend="cuda", solver="gd", learning_rate=0.1, max_epochs=epochs, tol=0)
        seen.append(dict(copies))
    assert seen[0] == seen[1] and seen[0]["X"] == 1 and seen[0]["to host"] <= 3 and "wait" not in seen[0]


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


def test_a_full_card_is_explained(monkeypatch):
    def full(*_, **__):
        raise RuntimeError("[2] Call to cuMemAlloc results in CUDA_ERROR_OUT_OF_MEMORY")

    fastlogit.backends.load("cuda")
    monkeypatch.setattr(cuda, "device_array", full)
    with pytest.raises(fastlogit.BackendError, match="GPU memory.*float32"):
        fastlogit.fit(X, Y, backend="cuda")


@pytest.mark.skipif(SIMULATED or runtime.free_bytes() < 12e9, reason="needs a card with 12 GB free")
def test_indices_hold_past_two_to_the_31():
    tall = np.zeros((2**25 + 9, 64), np.float32)
    tall[-1, -1] = 4.0
    rows = fastlogit.backends.Rows(fastlogit.backends.Design(tall), np.zeros(len(tall), bool))
    assert fastlogit.backends.load("cuda")(rows).evaluate(np.zeros(65), np.zeros(64)).gradient[-1] == 2.0
