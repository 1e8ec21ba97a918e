"""A penalty, a block and a backend from outside, as docs/extending.md says to add them."""

from dataclasses import dataclass, replace
from types import MappingProxyType

import naive
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from steep import Steep

import fastlogit
from fastlogit import backends
from fastlogit._fit import Fitter
from fastlogit._optimize.penalty import Ridge
from fastlogit._optimize.problem import Problem
from fastlogit._optimize.solve import solve
from fastlogit._optimize.stopping import Goal
from fastlogit._options import Options
from fastlogit._prepare import prepare
from fastlogit.backends.blocks import Block


@dataclass(frozen=True)
class RidgeTowards(Ridge):
    """A ridge around a prior mean. A plain ridge with that mean as an offset is its oracle."""

    mean: np.ndarray

    def value(self, x):
        return super().value(x - self.mean)

    def add_gradient(self, gradient, x):
        return super().add_gradient(gradient, x - self.mean)


@pytest.mark.parametrize("n, d", [(200, 4), (60_000, 4), (50, 9_000)])
def test_a_penalty(n, d):
    (X, y), mean = naive.simulate(n, d), np.r_[0, np.full(d, d**-0.5)]
    prepared = prepare(X, {"y": y}, Options())
    problem = Problem(prepared.data, prepared.terms.free(True), RidgeTowards(np.r_[0, np.full(d, 0.1 * n)], mean))
    with prepared.working():
        x = solve(problem, Goal(1e-6, 1e-3)).x
    assert_allclose(x - mean, naive.coefficients(fastlogit.fit(X, y, offset=X @ mean[1:], alpha=0.1)), atol=1e-6)


class Slopes(Block):
    """A number times the indicators of a factor."""

    def __init__(self, values, codes, width):
        self.values, self.codes, self.shape, self.stored = values, codes, (codes.size, width), codes.size

    def take(self, rows):
        return Slopes(self.values[rows], self.codes[rows], self.shape[1])

    def matrix(self):
        return sp.csr_array((self.values, self.codes, np.arange(self.stored + 1)), self.shape)


@pytest.mark.parametrize("options", [{"covariance": "HC3"}, {"alpha": 1e-3, "l1_ratio": 1}])
def test_a_block(options, backend):
    (X, y), codes = naive.simulate(60_000, 3), np.arange(60_000) % 4
    explicit, options = np.c_[X[:, :2], np.eye(4)[codes] * X[:, 2:]], Options(backend=backend, **options)
    prepared, design = (
        prepare(explicit, {"y": y}, options),
        backends.Design(X[:, :2], blocks=[Slopes(X[:, 2], codes, 4)]),
    )
    data = prepared.data.derive(lambda part: part.with_rows(replace(part.rows, design=design)))
    ours, theirs = (Fitter(one, options).fit().table() for one in (replace(prepared, data=data), prepared))
    assert_allclose([ours["coef"], ours["stderr"]], [theirs["coef"], theirs["stderr"]], rtol=1e-5, atol=1e-7)


class TwoMatrices(backends.Backend):
    """It knows only what the first release documented: two methods, and a design of two matrices."""

    def matrix(self, centre):
        design = self.rows.design
        sparse = [] if design.sparse is None else [design.sparse.toarray()]
        return np.hstack([naive.with_ones(np.asarray(design.dense) - centre), *sparse])

    def evaluate(self, theta, centre, order="gradient"):
        rows = self.rows
        loss, gradient, hessian = naive.sums(self.matrix(centre), rows.outcome, theta, rows.weight, rows.offset)
        second = {"gradient": None, "outline": np.array([hessian[0], hessian.diagonal()]), "hessian": hessian}
        return backends.Sums(loss, gradient, second[order])

    def margins(self, theta, centre):
        return self.matrix(centre) @ theta


@pytest.mark.parametrize(
    "levels, options",
    [
        (8, {"cluster": np.arange(240) % 30}),
        (2, {"firth": True}),
        (8, {"solver": "gd", "tol": 0, "max_epochs": 3}),
        (120, {"alpha": 0.01, "l1_ratio": 0.5, "standardize": True}),
    ],
)
def test_a_backend_of_two_methods(levels, options, monkeypatch):
    monkeypatch.setitem(backends._factories, "mine", lambda: TwoMatrices)
    X, y = naive.simulate(240, 2)
    frame = pd.DataFrame({"g": pd.Categorical(np.arange(240) % levels), "a": X[:, 0], "year": 2000 + X[:, 1]})
    frame = frame.drop(columns="year") if "solver" in options else frame
    ours, theirs = (fastlogit.fit(frame, y, backend=name, **options).table() for name in ("mine", "numpy"))
    assert_allclose([ours["coef"], ours["stderr"]], [theirs["coef"], theirs["stderr"]], rtol=1e-5, atol=1e-7)


def test_another_link_cannot_reach_what_is_worked_out_for_the_logit():
    class Fussy(Steep):
        refuses = MappingProxyType({"offset": "it would rather not"})

    assert Fussy.refuses.keys() == {"offset", "firth", "fixed effects"}
