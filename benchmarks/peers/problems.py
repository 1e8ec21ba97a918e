"""The problems: real ones, and a generated one of each kind that people fit."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp

from .. import common, datasets


class Problem(NamedTuple):
    X: Any
    y: Any
    alpha: float = 0.0
    is_lasso: bool = False
    fit_intercept: bool = True
    frame: Any = None  # X before its categories became indicators, for those that can take it

    @property
    def penalty(self) -> dict[str, float]:
        """In scikit-learn's terms. C stays finite, since intelex leaves an infinite one to scikit-learn."""
        return {"C": 1 / max(self.alpha * self.y.size, 1e-12), "l1_ratio": float(self.is_lasso)}

    @property
    def table_or_X(self) -> Any:
        return self.X if self.frame is None else self.frame

    def objective(self, coef: Any, intercept: Any) -> float:
        coef = np.reshape(coef, (-1, self.X.shape[1])).astype(np.float64)
        eta = self.X @ coef.T + np.ravel(intercept).astype(np.float64)
        eta = np.c_[np.zeros(len(eta)), eta] if len(coef) == 1 else eta
        losses = logsumexp(eta, axis=1) - eta[np.arange(len(eta)), self.y.astype(int)]
        penalty = np.abs(coef).sum() if self.is_lasso else np.square(coef).sum() / 2
        return float(losses.mean() + self.alpha * penalty)


def _real(task: datasets.Task) -> Problem:
    X, y = task.load()
    X, frame = (datasets.indicators(X), X) if hasattr(X, "columns") else (X, None)
    return Problem(X, y, 1 / (task.C * y.size), is_lasso=task.l1_ratio == 1, frame=frame)


def factor_model(n: int, d: int, shared: float, dtype: Any = np.float64) -> Any:
    """Unit-variance columns that owe this share of their variance to a few common factors."""
    random = np.random.default_rng(0)
    loadings = random.standard_normal((max(2, d // 8), d)) / np.arange(1, max(2, d // 8) + 1)[:, None] ** 0.5
    X = random.standard_normal((n, d), dtype) * (1 - shared) ** 0.5
    X += random.standard_normal((n, len(loadings)), dtype) @ (
        loadings * shared**0.5 / np.linalg.norm(loadings, axis=0)
    ).astype(dtype)
    return X


def _labelled(X: Any, active: float = 1.0, shift: float = -0.5, **settings: Any) -> Problem:
    random = np.random.default_rng(2)
    slopes = random.standard_normal(X.shape[1]) * (random.random(X.shape[1]) < active)
    return Problem(X, common.labels_for(X @ slopes.astype(X.dtype), shift=shift).astype(float), **settings)


def _raw_units() -> Problem:
    X, random = factor_model(800_000, 80, 0.8), np.random.default_rng(3)
    X[:, :20], X[:, 20:30] = np.exp(0.6 * X[:, :20]), X[:, 20:30] > 1
    problem = _labelled(X, shift=-3.5)
    return problem._replace(X=(X + random.uniform(0, 4, 80)) * 10 ** random.uniform(-1, 3, 80))


def _table() -> Problem:
    import pandas as pd
    from scipy.sparse import csr_matrix

    frame, y = common.table(400_000)
    return Problem(csr_matrix(pd.get_dummies(frame, dtype=float).to_numpy()), y.astype(float), 1 / y.size, frame=frame)


def _text() -> Problem:
    from scipy.sparse import csr_matrix

    X, y = common.sparse(400_000, 200_000)
    return Problem(csr_matrix(X), y.astype(float), 0.2 / y.size, fit_intercept=False)


TWO_CLASSES = {name: partial(_real, task) for name, task in datasets.TASKS.items()}
MANY_CLASSES = {name: partial(_real, task) for name, task in datasets.MANY_CLASSES.items()}
REAL = TWO_CLASSES | MANY_CLASSES
GENERATED = {
    "small": lambda: _labelled(factor_model(2_000, 12, 0.4)),
    "tall": lambda: _labelled(factor_model(3_000_000, 24, 0.4)),
    "raw units": _raw_units,
    "embeddings": lambda: _labelled(factor_model(200_000, 512, 0.9, np.float32), alpha=1 / 200_000),
    "categories": _table,
    "text": _text,
    "lasso": lambda: _labelled(factor_model(15_000, 3_000, 0.3), 0.02, alpha=6e-3, is_lasso=True),
}
PROBLEMS = REAL | GENERATED
