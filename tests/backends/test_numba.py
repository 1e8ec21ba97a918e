"""What the Numba backend promises beyond the contract."""

import os
import signal
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import naive
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_limits

import fastlogit
from fastlogit import backends

X, Y = naive.simulate(300_001, 21)


def bits(threads):
    model = fastlogit.fit(X, Y, backend="numba", threads=threads)
    return model.coef.tobytes(), model.covariance.tobytes()


def test_the_same_bits_on_any_threads_and_from_any_threads():
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(bits, [1, 2, 3, 7])) == {bits(None)}


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("width", [1, 2, 3, 4, 5, 6, 7, 8, 9, 15, 16, 21])
def test_many_tiles_equal_numpy(order, dtype, width):
    rows = backends.Rows(backends.Design(np.array(X[:70_001, :width], dtype, order=order)), Y[:70_001] > 0)
    point = (np.linspace(-1, 1, width + 1), np.linspace(0, 1, width))
    expected = backends.load("numpy")(rows).evaluate(*point, "hessian")
    for kind in ("gradient", "hessian"):
        for ours, theirs in zip(backends.load("numba")(rows).evaluate(*point, kind), expected, strict=True):
            assert ours is None or np.allclose(ours, theirs, rtol=1e-11, atol=1e-9)


@pytest.mark.parametrize("kind", ["gradient", backends.protocol.DIAGONAL])
def test_rows_so_long_that_a_tile_is_one_vector(kind):
    rows = backends.Rows(backends.Design(X[:20_000].reshape(100, -1)), Y[:100] > 0)
    point = (np.linspace(-0.01, 0.01, rows.design.width), np.zeros(rows.design.n_dense), kind)
    for ours, theirs in zip(*(backends.load(name)(rows).evaluate(*point) for name in ("numba", "numpy")), strict=True):
        assert ours is None or np.allclose(ours, theirs, rtol=1e-11, atol=1e-9)


LARGE = {
    "narrow rows": (200_003, 5, "f4", np.asarray),
    "rows": (70_001, 21, "f8", np.asarray),
    "rows, backwards": (70_001, 16, "f8", lambda X: X[::-1]),
    "wide rows": (9_001, 203, "f4", np.asarray),
    "few columns": (70_001, 7, "f8", np.asfortranarray),
    "many columns": (140_001, 30, "f8", np.asfortranarray),
    "columns, backwards": (70_001, 11, "f4", lambda X: np.asfortranarray(X)[:, ::-1]),
}


@pytest.mark.parametrize("case", LARGE)
def test_the_epoch_kernel_equals_numpy(case):
    (n, width, dtype, arrange), random = LARGE[case], np.random.default_rng(0)
    design = backends.Design(arrange(random.normal(3, 1, (n, width)).astype(dtype)))
    theta, shares, weight, offset = random.normal(size=width + 1) / width, *random.random((3, n))
    for response in [(shares < 0.3,), (shares, weight, offset), (shares < 0.3, None, 40 * offset - 20)]:
        ours, theirs = (backends.load(name)(backends.Rows(design, *response)) for name in ("numba", "numpy"))
        assert ours._layout.epoch_spans
        for centre in (np.zeros(width), random.normal(3, 1, width)):
            found, expected = ours.evaluate(theta, centre), theirs.evaluate(theta, centre)
            assert_allclose(found.loss, expected.loss, rtol=1e-13)
            assert_allclose(found.gradient, expected.gradient, rtol=1e-11, atol=1e-9)


@pytest.mark.parametrize("n", [13, 300_001])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("eta", [0.0, 1e-9, 0.3465, 0.8814, 1.04, 7.0, 40.0, 250.0])
def test_the_loss_keeps_its_digits_in_the_tails(eta, weighted, n):
    x = np.resize([1.0, -1.0], n)[:, None]
    rows = backends.Rows(backends.Design(x * np.ones(8)), x[:, 0] > 0, np.ones(n) if weighted else None)
    sums = backends.load("numba")(rows).evaluate(np.r_[0, eta, np.zeros(7)], np.zeros(8))
    assert_allclose(sums.loss / n, np.log1p(np.exp(-eta)), rtol=1e-13)
    assert_allclose(sums.gradient[1:] / n, -1 / (1 + np.exp(eta)), rtol=1e-13)


@pytest.mark.parametrize("order, width", [("C", 3), ("C", 21), ("F", 3), ("F", 21)])
@pytest.mark.parametrize("row", [0, 150_000, 300_000])
def test_a_nan_anywhere_reaches_the_gradient(order, width, row):
    given = np.array(X[:, :width], order=order)
    given[row, -1] = np.nan
    bound = backends.load("numba")(backends.Rows(backends.Design(given), Y > 0))
    assert np.isnan(bound.evaluate(np.zeros(width + 1), np.zeros(width)).gradient).all()


@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, np.float32, pd.DataFrame])
def test_x_is_not_copied(convert):
    given, weight = convert(np.c_[X, X**2]), np.arange(Y.size) % 3.0 + (convert is pd.DataFrame)
    fastlogit.fit(given, Y, sample_weight=weight, backend="numba")
    tracemalloc.start()
    fastlogit.fit(given, Y, sample_weight=weight, backend="numba")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.15 * np.asarray(given).nbytes


SET_UP = """
import numpy as np, fastlogit
X, y = np.random.default_rng(0).normal(size=({}, 8)), np.arange({}) % 2
def slope(_=None): return fastlogit.fit(X, y, backend="numba").coef[0]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_after_a_fork():
    script = """
import multiprocessing
first = slope()
assert multiprocessing.get_context("fork").Pool(2).map(slope, [0, 1]) == [first] * 2"""
    subprocess.run([sys.executable, "-c", SET_UP.format(300_000, 300_000) + script], check=True, timeout=120)


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize("n", [1_000, 300_000])
def test_ctrl_c_ends_a_descent(n):
    script = """
import signal; signal.signal(signal.SIGINT, signal.default_int_handler)
descend = lambda epochs: fastlogit.fit(X, y, backend="numba", solver="gd", tol=0, max_epochs=epochs)
descend(1); print(flush=True); descend(10**12)"""
    command = [sys.executable, "-c", SET_UP.format(n, n) + script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        time.sleep(0.5)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=30)[1].endswith("KeyboardInterrupt\n")


@pytest.mark.parametrize("eight_sums_fit", [False, True])
def test_the_hessian_of_either_kind_of_processor(eight_sums_fit, tmp_path):
    script = f"""if True:
        import numpy as np
        from fastlogit import backends
        from fastlogit.backends.numba_cpu import kernels
        kernels._EIGHT_SUMS_FIT = {eight_sums_fit}
        for width in (9, 12, 16, 141, 263):
            rows = backends.Rows(backends.Design(np.random.default_rng(0).random((300, width))), np.arange(300) < 99)
            point = (np.full(width + 1, 0.01), np.full(width, 0.5), "hessian")
            assert np.allclose(*(backends.load(name)(rows).evaluate(*point).hessian for name in ("numpy", "numba")))"""
    subprocess.run([sys.executable, "-c", script], env={**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}, check=True)


def test_with_nowhere_to_cache_and_a_generic_processor():
    script = "from numba.core import caching\ncaching.CacheImpl._locator_classes.clear()\nprint(slope())"
    command, generic = [sys.executable, "-c", SET_UP.format(999, 999) + script], {"NUMBA_CPU_NAME": "generic"}
    done = subprocess.run(command, env={**os.environ, **generic}, capture_output=True, check=True)
    expected = naive.newton(np.random.default_rng(0).normal(size=(999, 8)), np.arange(999) % 2)[0][1]
    assert_allclose(float(done.stdout), expected, rtol=1e-7)


def test_the_same_bits_however_many_threads_blas_has(backend):
    shapes = [(2000, 15), (700, 120), (30_000, 3), (300, 3100)]

    def all_bits(threads):
        with threadpool_limits(threads):
            models = (fastlogit.fit(*naive.simulate(n, d), alpha=0.1 * (d > n), backend=backend) for n, d in shapes)
            return [(model.coef.tobytes(), model.table()["stderr"].tobytes()) for model in models]

    assert all_bits(1) == all_bits(3)
