"""The passes and results of varied problems, so that no change to the solvers moves them unnoticed.

Run this file as a script to pin them afresh, once the other tests agree that the new results are right.
"""

import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.special import expit

import fastlogit

PINS = Path(__file__).with_name("pinned.json")
# Another processor rounds differently, and over many passes that can add or save a few.
PASSES_TOLERANCE = 0.15


def dense(n, d, intercept=-0.5):
    random = np.random.RandomState(n + d)  # its streams never change, unlike those of default_rng
    X = random.standard_normal((n, d))
    return X, random.random_sample(n) < expit(X @ random.standard_normal(d) * 1.5 / np.sqrt(d) + intercept)


def words(n, d, per_row):
    random = np.random.RandomState(d)
    columns = (d ** random.random_sample(n * per_row)).astype(int) - 1
    X = sp.csr_array((np.full(columns.size, per_row**-0.5), columns, np.arange(n + 1) * per_row), (n, d))
    return X, random.random_sample(n) < expit(X @ random.standard_normal(d))


def table(n, levels):
    X, y = dense(n, 2)
    random = np.random.RandomState(n)
    factors = {f"f{place}": pd.Categorical(random.randint(count, size=n)) for place, count in enumerate(levels)}
    return pd.DataFrame({"a": X[:, 0], **factors, "year": 2000 + 10 * X[:, 1]}), y


def near_copies():
    X, y = dense(500, 3)
    start = 1.7e9 + 3e7 * X[:, 0]
    return np.c_[start, start + X[:, 1], X[:, 2]], y


def separated_and_aliased():
    X, y = dense(400, 3)
    return np.c_[X, y & (X[:, 0] > 1), X[:, 0] - X[:, 1]], y


def fit_classes(problem, n_classes, strength=1, **options):
    """The problem's columns, with an outcome of many classes."""
    X, random = problem[0], np.random.RandomState(n_classes)
    eta = X @ random.standard_normal((X.shape[1], n_classes))
    y = (eta * strength / eta.std() + random.gumbel(size=eta.shape)).argmax(axis=1)
    return fastlogit.fit(X, y, family="multinomial", **options)


def fit_separated_classes():
    """The last class never has the flag."""
    X, y = dense(400, 3)
    y = y + 1 * (X[:, 0] + X[::-1, 1] > 0)
    return fastlogit.fit(np.c_[X, (y < 2) & (X[:, 2] > 1)], y, family="multinomial")


def panel(n, firms):
    random = np.random.RandomState(firms)
    firm, year, effects = random.randint(firms, size=n), random.randint(12, size=n), random.standard_normal(firms)
    x, z = random.standard_normal((2, n)) + effects[firm] / 2
    y = random.random_sample(n) < expit(x - z / 2 + effects[firm] + year / 10 - 1)
    return pd.DataFrame({"y": y, "x": x, "z": z, "firm": firm, "year": year, "size": firm % 7, "flag": y & (z > 2)})


PROBLEMS = {
    "small": lambda: fastlogit.fit(*dense(1_000, 10)),
    "tall": lambda: fastlogit.fit(*dense(300_000, 12), covariance=None),
    "rare events, robust errors": lambda: fastlogit.fit(*dense(200_000, 6, -6), covariance="HC3"),
    "weights and offsets": lambda: fastlogit.fit(
        *dense(900, 4), sample_weight=np.linspace(0.1, 3, 900), offset=np.linspace(-1, 1, 900)
    ),
    "factors, clustered": lambda: fastlogit.fit(*table(60_000, [3, 12, 40]), cluster=np.arange(60_000) % 500),
    "factors, ridge": lambda: fastlogit.fit(*table(20_000, [300, 500]), alpha=1e-4),
    "wide ridge": lambda: fastlogit.fit(*dense(80, 2_000), alpha=0.05),
    "text, ridge": lambda: fastlogit.fit(*words(8_000, 20_000, 30), alpha=1e-4),
    "text, lasso": lambda: fastlogit.fit(*words(8_000, 20_000, 30), alpha=2e-4, l1_ratio=1),
    "elastic net": lambda: fastlogit.fit(*dense(3_000, 300), alpha=0.005, l1_ratio=0.5, standardize=True),
    "end of a path": lambda: fastlogit.fit_path(*dense(600, 150), alphas=12).models[-1],
    "near copies": lambda: fastlogit.fit(*near_copies(), alpha=1e-6),
    "separated and aliased": lambda: fastlogit.fit(*separated_and_aliased()),
    "Firth": lambda: fastlogit.fit(*dense(60, 5, -2), firth=True),
    "descent": lambda: fastlogit.fit(*dense(500, 3), solver="gd"),
    "classes, small": lambda: fit_classes(dense(1_000, 6), 4),
    "classes, tall": lambda: fit_classes(dense(150_000, 6), 3),
    "classes, separated": fit_separated_classes,
    "classes, ridge with many columns": lambda: fit_classes(dense(2_000, 300), 5, 2, alpha=1e-3),
    "classes, text, ridge": lambda: fit_classes(words(4_000, 10_000, 30), 4, 2, alpha=1e-4),
    "classes, lasso": lambda: fit_classes(dense(1_500, 100), 3, 2, alpha=0.01, l1_ratio=1),
    "absorbed, one way": lambda: fastlogit.fit(panel(6_000, 200), "y ~ x | firm"),
    "absorbed, two ways": lambda: fastlogit.fit(panel(20_000, 800), "y ~ x + z | firm + year"),
    "absorbed, clustered": lambda: fastlogit.fit(panel(6_000, 300), "y ~ x + z | firm + year", cluster="firm"),
    "absorbed, uncorrected": lambda: fastlogit.fit(panel(3_000, 600), "y ~ x + z | firm + year", bias_correction=False),
    "absorbed, separated and aliased": lambda: fastlogit.fit(panel(3_000, 100), "y ~ x + size + flag + z | firm"),
}


def measure(name):
    with warnings.catch_warnings(action="ignore", category=fastlogit.FitWarning):
        model = PROBLEMS[name]()
    columns = model.table()
    largest = np.sort(np.argsort(-np.abs(columns["coef"]), kind="stable")[:4])
    figures = [model.loglik, *columns["coef"][largest], *columns["stderr"][largest]]
    return {"passes": model.epochs, "figures": [f"{figure:.7g}" for figure in figures]}


@pytest.mark.parametrize("name", PROBLEMS)
def test_passes_and_results(name, backend, monkeypatch):
    monkeypatch.setenv("FASTLOGIT_BACKEND", backend)
    found, pinned = measure(name), json.loads(PINS.read_text())[name]
    if name != "near copies":  # whose passes depend on rounding alone
        assert_allclose(found["passes"], pinned["passes"], rtol=PASSES_TOLERANCE)
    assert_allclose(np.float64(found["figures"]), np.float64(pinned["figures"]), rtol=1e-4)


if __name__ == "__main__":
    lines = (f"  {json.dumps(name)}: {json.dumps(measure(name))}" for name in PROBLEMS)
    PINS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
