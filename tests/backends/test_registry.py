import naive
import numpy as np
import pytest
import scipy.sparse as sp

import fastlogit
from fastlogit import backends

X, Y = naive.simulate(50, 2)

pytestmark = pytest.mark.on_host


def test_the_argument_beats_the_variable(monkeypatch):
    assert fastlogit.fit(X, Y).backend == "numpy"
    monkeypatch.setenv("FASTLOGIT_BACKEND", "numba")
    assert fastlogit.fit(X, Y).backend == "numba"
    assert fastlogit.fit(X, Y, backend="numpy").backend == "numpy"
    monkeypatch.setenv("FASTLOGIT_BACKEND", "nunba")
    with pytest.raises(fastlogit.BackendError, match="FASTLOGIT_BACKEND='nunba'.*numba"):
        fastlogit.fit(X, Y)


def test_auto_takes_numba_for_large_data():
    assert fastlogit.fit(*naive.simulate(400_000, 4), covariance=None).backend == "numba"


def test_auto_goes_by_the_work_ahead():
    X, y = naive.simulate(20_000, 10)
    assert fastlogit.fit(X, y, alpha=0.01).backend == "numpy"
    assert fastlogit.fit_path(X, y, alphas=30).models[0].backend == "numba"
    levels = sp.csr_array((np.ones(20_000), np.arange(20_000) % 4_000, np.arange(20_001)))
    assert fastlogit.fit(sp.hstack([X[:, :3], levels]), y, alpha=0.01).backend == "numba"


def test_registering(monkeypatch):
    def broken():
        raise ImportError("No module named 'abacus'")

    monkeypatch.setattr(backends, "_factories", dict(backends._factories))
    backends.register("mine", lambda: backends.load("numpy"))
    backends.register("broken", broken)
    assert fastlogit.fit(X, Y, backend="mine").backend == "mine"
    assert {"numpy", "numba", "mine"} <= {*backends.available()} and "broken" not in backends.available()
    with pytest.raises(fastlogit.BackendError, match="abacus"):
        fastlogit.fit(X, Y, backend="broken")
    with pytest.raises(ValueError, match="built-in"):
        backends.register("numba", broken)


@pytest.mark.skipif("cuda" in backends.available(), reason="there is a GPU")
def test_a_named_backend_is_never_swapped():
    with pytest.raises(fastlogit.BackendError, match="numba-cuda|driver"):
        fastlogit.fit(X, Y, backend="cuda")
