"""`LogisticRegression`."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from .._prepare import Prepared
from ..backends.arrays import Array
from .base import Classifier, adopt
from .fitting import fit_at
from .parameters import l1_ratio_of, options_of, strength_of
from .training import Training, in_own_words, precision


class LogisticRegression(Classifier):
    """scikit-learn's estimator of the same name, fitted to the true optimum.

    Three or more classes get the multinomial model. Give the penalty as ``C``, or as ``alpha``, which is ``1 / C``.
    Every ``solver`` means that optimum. ``dual``, ``intercept_scaling``, ``random_state`` and
    ``n_jobs`` are accepted and have no effect. ``model_`` is the fitted `fastlogit.Model`.
    """

    def __init__(
        self,
        penalty: str | None = "deprecated",
        *,
        C: float = 1.0,
        alpha: float = 1.0,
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
        self.alpha = alpha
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
        strength = strength_of(self.penalty, self.C, self.alpha)
        options = options_of(self, strength > 0, l1_ratio_of(self.penalty, self.l1_ratio))
        training = Training.read(self, X, y, sample_weight, options)
        with in_own_words(training.X):
            fit = fit_at(training.prepared, options, strength, self.max_iter, self._start(training.prepared))
        adopt(self, fit, training.classes, precision(training.X))
        self.n_iter_ = np.array([fit.iterations], np.int32)
        return self

    def _start(self, prepared: Prepared) -> Array | None:
        if not self.warm_start or not hasattr(self, "coef_"):
            return None
        previous = self._coefficients().copy()
        if previous.shape != (prepared.data.depth, 1 + prepared.terms.size) or not np.isfinite(previous).all():
            return None
        previous[:, 0] *= self.fit_intercept
        return previous
