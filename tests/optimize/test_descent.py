import naive
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastlogit

X, Y = naive.simulate(300, 3)


@pytest.mark.parametrize("n, epochs", [(300, 500), (200_000, 5)])
def test_is_algorithm_1(backend, n, epochs):
    X, y = naive.simulate(n, 3)
    model = fastlogit.fit(X + 1, y, backend=backend, solver="gd", learning_rate=0.4, max_epochs=epochs, tol=0)
    theta, history = naive.algorithm_1(X + 1, y, 0.4, epochs)
    assert_allclose(naive.coefficients(model), theta, rtol=1e-11)
    assert_allclose(model.loss_history, history, rtol=1e-12)


def test_the_default_step_always_descends():
    model = fastlogit.fit(X * [1e4, 1, 1] + 50, Y, solver="gd", max_epochs=200, tol=0)
    assert (np.diff(model.loss_history) < 0).all()


@pytest.mark.parametrize("options", [{}, {"alpha": 0.05, "l1_ratio": 0.8}, {"fit_intercept": False}])
def test_reaches_the_optimum(backend, options):
    ours, best = fastlogit.fit(X, Y, solver="gd", backend=backend, **options), fastlogit.fit(X, Y, **options)
    assert ours.converged and ours.solver == "gd"
    assert (np.abs(naive.coefficients(ours) - naive.coefficients(best)) < 1e-3 * naive.newton(X, Y)[1]).all()
    assert_allclose(ours.table()["stderr"], best.table()["stderr"], rtol=1e-3)


@pytest.mark.parametrize("rate", [500, 1e308])
def test_divergence_is_an_error(backend, rate):
    with pytest.raises(fastlogit.ConvergenceError, match="diverged.*learning_rate"):
        fastlogit.fit(X, Y, solver="gd", learning_rate=rate, max_epochs=50, tol=0, backend=backend)


def test_hopeless_descent_is_an_error():
    with pytest.raises(fastlogit.ConvergenceError, match="solver='auto'"):
        fastlogit.fit(X[:40] + 1e4, Y[:40], solver="gd", backend="numba")


def test_separation_is_reported_unless_tol_is_zero():
    assert np.isfinite(fastlogit.fit([[0], [1]], [0, 1], solver="gd", max_epochs=9, tol=0).coef).all()
    with pytest.warns(fastlogit.SeparationWarning):
        assert fastlogit.fit([[0], [0], [1]], [0, 1, 1], solver="gd").separated == ("x0",)
