"""A single small fit in the compiled loop, against the general solver."""

import warnings

import naive
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastlogit


def both(X, y, **options):
    with warnings.catch_warnings(action="ignore"):
        return [fastlogit.fit(X, y, backend=backend, **options) for backend in ("numba", "numpy")]


@pytest.mark.parametrize("dtype", ["?", "i1", "f8"])
@pytest.mark.parametrize("options", [{}, {"covariance": None, "missing": "drop"}, {"covariance": "HC1"}], ids=str)
def test_a_regular_fit_needs_no_general_solver(dtype, options, monkeypatch):
    X, y = naive.simulate(300, 9)
    X, y = X * np.logspace(-4, 4, 9) + 2000, y.astype(dtype)
    theirs = fastlogit.fit(X, y, backend="numpy", **options)
    monkeypatch.delattr("fastlogit._estimate.maximum._attempt")
    ours = fastlogit.fit(X, y, backend="numba", **options)
    assert ours._fitted.record == theirs._fitted.record and repr(ours.classes) == repr(theirs.classes)
    assert_allclose(
        [ours.table()[name] for name in ("coef", "stderr")],
        [theirs.table()[name] for name in ("coef", "stderr")],
        rtol=1e-6,
    )
    assert_allclose(
        [ours.loglik, ours.null_loglik, ours.loss_history[-1]],
        [theirs.loglik, theirs.null_loglik, -theirs.loglik / 300],
    )


@pytest.mark.parametrize("seed", range(150))
def test_what_is_not_regular_is_handed_on(seed):
    random = np.random.default_rng(seed)
    n_rows, width = int(random.integers(6, 60)), int(random.integers(1, 7))
    X = random.standard_t(1 + seed % 5, (n_rows, width)).round(seed % 3)
    X[:, -1] = [X[:, -1], X[:, 0] / 3 + 0.1, 0.1 * 3 + 1e-17 * X[:, -1], X[:, -1] > 1][seed // 3 % 4]
    y = np.r_[False, True, random.logistic(size=n_rows - 2) < 2 * X[2:, 0]]
    ours, theirs = both(X, y)
    assert (ours.aliased, ours.separated) == (theirs.aliased, theirs.separated)
    assert_allclose(ours.loglik, theirs.loglik, atol=1e-9)
    assert_allclose(ours.table()["stderr"], theirs.table()["stderr"], rtol=1e-3)


@pytest.mark.parametrize(
    "bad, words", [(np.nan, "x1 has 1 missing"), (np.inf, "x1 has 1 infinite"), (1e200, "too large")]
)
def test_bad_cells_are_still_named(bad, words):
    X, y = naive.simulate(50, 3)
    X[7, 1] = bad
    with pytest.raises(ValueError, match=words):
        fastlogit.fit(X, y, backend="numba")
