"""Tests at sizes that the simulator cannot reach, and with other libraries' arrays. They run only when named."""

import os
import subprocess
import sys
import tracemalloc

import naive
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from on_device import copies  # noqa: F401

import fastlogit
from fastlogit import backends
from fastlogit.backends import Design, Rows
from fastlogit.backends.numba_cuda import cross_products, memory
from fastlogit.backends.numba_cuda.runtime import CudaKernel, cuda
from fastlogit.backends.protocol import DIAGONAL, HESSIAN

N_ROWS = 20_011
X, Y = naive.simulate(N_ROWS, 60)
X /= 4
CLASSES = np.digitize(X[:, 0] + np.random.default_rng(0).logistic(size=N_ROWS), [-1, 1])
GROUPS, WEIGHTS = np.arange(N_ROWS) % 97, np.arange(N_ROWS) % 3.0
# Each takes a number of threads across a row, or of panels or squares, that the one before does not.
WIDTHS = [1, 4, 5, 13, 23, 32, 64, 95, 100, 129, 257, 700, 1025, 2048, 4099]


def assert_as_numpy(rows, order):
    random, design = np.random.default_rng(0), rows.design
    theta, centre = random.standard_normal(design.width) / design.width**0.5, random.standard_normal(design.n_dense)
    ours, theirs = (backends.load(name)(rows) for name in ("cuda", "numpy"))
    found = ours.evaluate(theta, centre, order)
    for one, again, other in zip(
        found, ours.evaluate(theta, centre, order), theirs.evaluate(theta, centre, order), strict=True
    ):
        assert_allclose(one, other, rtol=1e-12, atol=1e-14 * design.n_rows)
        assert_array_equal(one, again)
    assert_allclose(ours.margins(theta, centre), theirs.margins(theta, centre), atol=1e-12)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("dtype, layout", [("f4", "C"), ("f8", "F")])
def test_many_tiles_for_each_block(width, dtype, layout):
    random, n_rows = np.random.default_rng(width), 6_000_000 // (width + 3) + 1
    cells = np.asarray(random.standard_normal((n_rows, width)), dtype, layout)
    extras = (random.random(n_rows), random.standard_normal(n_rows)) if width % 2 else ()
    assert_as_numpy(Rows(Design(cells), random.random(n_rows) < 0.3, *extras), HESSIAN if width < 2000 else DIAGONAL)


@pytest.mark.parametrize("generation", [0, 8])
@pytest.mark.parametrize("width, layout", [(13, "C"), (64, "F"), (150, "C")])
def test_the_hessians_of_earlier_cards(width, layout, generation, monkeypatch):
    if generation > cross_products.tensor_generation(0):
        pytest.skip("this card cannot run that one's instructions")
    monkeypatch.setattr(cross_products, "tensor_generation", lambda _: generation)
    cells = np.asarray(np.random.default_rng(width).standard_normal((N_ROWS, width)), order=layout)
    assert_as_numpy(Rows(Design(cells), Y > 0, WEIGHTS), HESSIAN)


@pytest.mark.parametrize("layout", "CF")
def test_a_large_upload_arrives_whole(layout):
    cells = np.asarray(np.random.default_rng(0).random((1_000_003, 13)), order=layout)
    assert_array_equal(memory.download(memory.upload(cells)), cells)


@pytest.mark.parametrize("n_dense, n_sparse, density", [(0, 900, 0.1), (3, 4, 0.5), (20, 2500, 0.002)])
def test_large_sparse_blocks(n_dense, n_sparse, density):
    entries = sp.csr_array(sp.random(N_ROWS, n_sparse, density, random_state=np.random.default_rng(0)))
    assert_as_numpy(Rows(Design(X[:, :n_dense], entries), Y > 0, WEIGHTS), HESSIAN)


STAYING = {
    "default": {},
    "clusters": {"cluster": GROUPS},
    "survey": {"survey_weight": 1 + WEIGHTS, "cluster": GROUPS, "strata": GROUPS % 5},
    "HC3": {"covariance": "HC3"},
    "zero weights": {"sample_weight": WEIGHTS},
    "drop": {"missing": "drop"},
    "lasso": {"alpha": 1e-3, "l1_ratio": 1.0, "standardize": True},
    "descent": {"solver": "gd", "max_epochs": 50, "tol": 0},
}


@pytest.mark.parametrize("name", STAYING)
def test_x_stays_on_the_card(name, copies):  # noqa: F811
    cells = X.copy()
    cells[::3, 5] = np.nan if name == "drop" else 0.0
    ours, theirs = fastlogit.fit(cuda.to_device(cells), Y, **STAYING[name]), fastlogit.fit(cells, Y, **STAYING[name])
    assert copies["bytes back"] < X.nbytes / 5
    assert_allclose(ours.coef, theirs.coef, atol=1e-6)
    if theirs.covariance is not None:
        assert_allclose(ours.covariance, theirs.covariance, atol=1e-8)


TALL = {
    "default": lambda X, y, w, k: fastlogit.fit(X, y),
    "rare events and heavy rows": lambda X, y, w, k: fastlogit.fit(X, y, survey_weight=w),
    "ridge": lambda X, y, w, k: fastlogit.fit(X, y, alpha=1e-4, offset=w),
    "classes": lambda X, y, w, k: fastlogit.fit(X, k, family="multinomial"),
    "estimator": lambda X, y, w, k: fastlogit.LogisticRegression(class_weight="balanced").fit(X, y, w).model_,
}


@pytest.mark.parametrize("name", TALL)
@pytest.mark.parametrize("trips", [0, np.inf], ids=["with a pilot", "without"])
def test_the_host_does_no_work_for_each_row(name, trips, copies, monkeypatch):  # noqa: F811
    monkeypatch.setattr("fastlogit._optimize.plan._TRIPS_WORTH_SAMPLING", trips)
    monkeypatch.setattr("fastlogit._optimize.plan._FREE_TRIPS", 0)
    random = np.random.default_rng(0)
    cells = random.standard_normal((2_000_000, 5))
    score = cells[:, 0] + random.logistic(size=len(cells))
    given = (
        cells,
        score > 4,
        np.where(cells[:, 1] > 4, 9.0, 0.01) * random.random(len(cells)),
        np.digitize(score, [0, 2]),
    )
    placed, launches, launch = [*map(cuda.to_device, given)], [], CudaKernel.__call__
    TALL[name](*placed)
    copies.clear()
    monkeypatch.setattr(CudaKernel, "__call__", lambda kernel, *rest: launches.append(kernel) or launch(kernel, *rest))
    tracemalloc.start()
    ours, peak = TALL[name](*placed), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(copies["bytes back"], peak) < len(cells) / 4 and len(launches) < 150
    assert_allclose(ours.loglik, (theirs := TALL[name](*given)).loglik, rtol=1e-7)
    assert_allclose(ours.coef, theirs.coef, atol=1e-3)


JOBS = {
    "firth": lambda X, y, k: fastlogit.fit(X, y, firth=True).coef,
    "multinomial": lambda X, y, k: fastlogit.fit(X, k, family="multinomial", cluster=GROUPS).covariance,
    "path": lambda X, y, k: fastlogit.fit_path(X, y, l1_ratio=1.0, alphas=[0.01, 0.001]).coefs,
    "folds": lambda X, y, k: fastlogit.cross_validate(X, y, folds=3).log_loss,
    "evaluate": lambda X, y, k: fastlogit.evaluate(fastlogit.fit(X, y), X, y).auc,
    "effects": lambda X, y, k: fastlogit.effects(fastlogit.fit(X, y), X)["effect"],
    "bootstrap": lambda X, y, k: fastlogit.bootstrap(fastlogit.fit(X, y), X, y, resamples=3).coefs,
    "groups": lambda X, y, k: [model.coef for model in fastlogit.fit_groups(X, y, by=GROUPS % 2).values()],
    "limits": lambda X, y, k: fastlogit.fit(X, y).predict_interval(X),
    "tuned estimator": lambda X, y, k: fastlogit.LogisticRegressionCV(Cs=3, cv=3).fit(X, k).predict_proba(X),
    "scorer": lambda X, y, k: fastlogit.LogisticRegressionCV(Cs=2, cv=2, scoring="roc_auc").fit(X, y).predict_proba(X),
}


@pytest.mark.parametrize("name", JOBS)
def test_other_jobs_take_device_arrays(name):
    given = X[:, :6].copy(), Y, CLASSES
    assert_allclose(JOBS[name](*map(cuda.to_device, given)), JOBS[name](*given), rtol=1e-5, atol=1e-6)


def test_kernels_are_cached_on_disk():
    script = """
import fastlogit, numba.cuda.dispatcher, sys
if sys.argv[1] == "again":
    del numba.cuda.dispatcher.compile_cuda
assert fastlogit.fit([[0], [0], [1], [1], [1]], [0, 1, 0, 1, 1], backend="cuda").converged
"""
    for turn in ("first", "again"):
        subprocess.run(
            [sys.executable, "-c", script, turn],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            check=True,
        )


def test_no_memory_is_reused_after_the_context_was_reset():
    script = """
from fastlogit.backends.numba_cuda import memory
memory.allocate((9,))
before = memory._kept()
memory.cuda.current_context().reset()
assert memory.download(memory.upload(memory.np.arange(9.0)))[8] == 8 and memory._kept() is not before
"""
    subprocess.run(
        [sys.executable, "-c", script], env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}, check=True
    )


def check_library(placed, labels, cells):
    """``cells`` are the same values on the host."""
    ours, theirs = fastlogit.fit(placed, labels), fastlogit.fit(cells, Y)
    assert ours.backend == "cuda"
    assert_allclose(ours.coef, theirs.coef, atol=1e-6)
    assert_allclose(ours.decision_function(placed), ours.decision_function(cells), atol=1e-11)
    assert ours.predict(placed[:0]).shape == (0,)
    search = fastlogit.LogisticRegressionCV(Cs=2, cv=2, scoring="roc_auc")
    assert_allclose(search.fit(placed, labels).score(placed, labels), search.fit(cells, Y).score(cells, Y), atol=1e-5)


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16", "int8"])
def test_pytorch_tensors(dtype):
    torch = pytest.importorskip("torch")
    placed = torch.tensor(8 * X[:, :8], device="cuda").to(getattr(torch, dtype))
    labels = torch.tensor(Y, device="cuda").to(placed.dtype)
    cells = placed.double().cpu().numpy()[:, ::2]
    check_library(placed.requires_grad_(placed.is_floating_point())[:, ::2], labels, cells)


def test_a_tensor_that_another_stream_is_still_writing():
    torch = pytest.importorskip("torch")
    source, expected = torch.tensor(X, device="cuda"), fastlogit.fit(X, Y, backend="cuda")
    placed = torch.zeros_like(source)
    expected.decision_function(placed)  # so that no compiler gives the stream time to finish
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        assert_allclose(expected.decision_function(placed.copy_(source)), expected.decision_function(X), atol=1e-11)


@pytest.mark.parametrize("view", [np.s_[:, :], np.s_[:, ::-2]], ids=["whole", "reversed"])
@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_cupy_arrays(dtype, view):
    cupy = pytest.importorskip("cupy")
    cells = np.asfortranarray(X[:, :8], dtype)
    with cupy.cuda.Stream(non_blocking=True):
        check_library(cupy.asarray(cells)[view], cupy.asarray(np.repeat(Y, 2), dtype)[::2], cells[view])
