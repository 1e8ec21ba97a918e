"""`LogisticRegression`."""

from __future__ import annotations

import math
from typing import Any, Self

import numpy as np

from .._design.terms import Terms
from ..backends.arrays import Array
from .base import Classifier


class LogisticRegression(Classifier):
    """scikit-learn's estimator of the same name, for two classes, fitted to the true optimum.

    Every ``solver`` means that optimum. ``dual``, ``intercept_scaling``, ``random_state`` and
    ``n_jobs`` are accepted and have no effect. ``model_`` is the fitted `fastlogit.Model`.
    """

    def __init__(
        self,
        penalty: str | None = "deprecated",
        *,
        C: float = 1.0,
        l1_ratio: float | None = 0.0,
        dual: bool = False,
        tol: float = 1e-4,
        fit_intercept: bool = True,
        intercept_scaling: float = 1,
        class_weight: Any = None,
        random_state: Any = None,
        solver: str = "lbfgs",
        max_iter: int = 100,
        verbose: int = 0,
        warm_start: bool = False,
        n_jobs: int | None = None,
        backend: str | None = None,
    ) -> None:
        self.penalty = penalty
        self.C = C
        self.l1_ratio = l1_ratio
        self.dual = dual
        self.tol = tol
        self.fit_intercept = fit_intercept
        self.intercept_scaling = intercept_scaling
        self.class_weight = class_weight
        self.random_state = random_state
        self.solver = solver
        self.max_iter = max_iter
        self.verbose = verbose
        self.warm_start = warm_start
        self.n_jobs = n_jobs
        self.backend = backend

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        C = math.inf if self.penalty is None else self.C
        prepared = self._prepare(X, y, sample_weight, math.inf != C)
        iterations = self._fit_at(prepared, C, self._l1_ratio(self.l1_ratio), self._start(prepared.terms))
        self.n_iter_ = np.array([iterations], np.int32)
        return self

    def _start(self, terms: Terms) -> Array | None:
        if not self.warm_start or not hasattr(self, "coef_"):
            return None
        previous = self._coefficients()
        if previous.size != 1 + terms.size or not np.isfinite(previous).all():
            return None
        return terms.to_design(previous)
