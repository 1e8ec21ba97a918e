"""`LogisticRegression`, and what it shares with `LogisticRegressionCV`: the fitted attributes, and prediction."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import assert_all_finite, check_is_fitted

from .._design.encoding import describe_unseen
from .._design.terms import Terms
from .._errors import warn
from .._families import Family
from .._families.binomial import BINOMIAL
from .._families.multinomial import Multinomial
from .._input.arrays import is_on_device, on_host
from .._input.batch import fault_error
from .._input.sources import require_paired
from .._model.fitted import Fitted
from .._model.model import Model, fitted_of
from .._model.record import Record
from .._model.scoring import Scorer
from .._prepare import Prepared
from ..backends.arrays import Array
from .fitting import Fit, fit_at
from .parameters import l1_ratio_of, options_of, strength_of
from .training import Training, in_own_words, named_terms, precision, read_for_model, validated


class Classifier(ClassifierMixin, BaseEstimator):
    """It predicts from ``coef_`` and ``intercept_``, and not ``model_``, since scikit-learn's users assign to them."""

    classes_: Array
    fit_intercept: bool
    intercept_: Array
    model_: Model

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """After `sparsify`, the other copies of the coefficients are pickled without their zeros too."""
        state = dict(super().__getstate__())
        if sparse.issparse(state.get("coef_")) and "model_" in state:
            copies = {name: state.pop(name) for name in ("_unrounded", "coefs_paths_") if name in state}
            state["_sparsified"] = _converted(sparse.coo_array, copies | {"coef": self.model_.coef})
            # A new model has none of the values that this one cached, some of which are as long as its coefficients.
            fitted = fitted_of(self.model_)
            state["model_"] = replace(fitted, coef=np.empty(0), design_terms=replace(fitted.design_terms))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_sparsified" in state:
            state |= _converted(sparse.coo_array.toarray, state.pop("_sparsified"))
            state["model_"] = Model(replace(state["model_"], coef=state.pop("coef")))
        super().__setstate__(state)

    def decision_function(self, X: Any) -> Array:
        """The log-odds of ``classes_[1]``; or with more classes, a linear predictor for each."""
        _, eta, dtype = self._linear_predictors(X)
        return eta.astype(dtype, copy=False)

    def predict(self, X: Any) -> Array:
        """The likeliest class, or the first of those that tie."""
        _, eta, _ = self._linear_predictors(X)
        return np.asarray(self.classes_.take((eta > 0).view(np.int8) if eta.ndim == 1 else eta.argmax(axis=1)))

    def predict_proba(self, X: Any) -> Array:
        """Probabilities, (n, classes), in the order of ``classes_``."""
        family, eta, dtype = self._linear_predictors(X)
        return family.probabilities(eta).astype(dtype, copy=False)

    def predict_log_proba(self, X: Any) -> Array:
        """Their logarithms, accurate however small the probabilities."""
        family, eta, dtype = self._linear_predictors(X)
        return family.log_probabilities(eta).astype(dtype, copy=False)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy: the weighted share of the rows whose label `predict` gets right."""
        require_paired(X, y=y, sample_weight=sample_weight)
        return float(super().score(X, on_host(y), on_host(sample_weight)))

    def sparsify(self) -> Self:
        """Store ``coef_`` as a sparse matrix, and leave the zero coefficients out of a pickle."""
        check_is_fitted(self, "coef_")
        self.coef_: Any = sparse.csr_matrix(self.coef_)
        return self

    def densify(self) -> Self:
        """Store ``coef_`` as an array again."""
        check_is_fitted(self, "coef_")
        self.coef_ = self._dense_coef()
        return self

    def to_sklearn(self) -> Any:
        """scikit-learn's own ``LogisticRegression`` with these coefficients, for tools that go by an estimator's type.

        It predicts the same. If X had text, it takes a column for each of ``model_.terms``.
        """
        from sklearn.linear_model import LogisticRegression

        check_is_fitted(self, "coef_")
        twin = LogisticRegression(fit_intercept=self.fit_intercept)
        twin.coef_, twin.intercept_ = self._dense_coef().copy(), np.array(self.intercept_)
        twin.classes_, twin.n_features_in_ = self.classes_, twin.coef_.shape[1]
        if self._has_factors():
            twin.feature_names_in_ = np.array(self.model_.terms, object)
        elif hasattr(self, "feature_names_in_"):
            twin.feature_names_in_ = self.feature_names_in_
        return twin

    def _dense_coef(self) -> Array:
        return np.asarray(self.coef_.toarray() if sparse.issparse(self.coef_) else self.coef_)

    def _coefficients(self) -> Array:
        """With the digits that float32 lost, which count where a large intercept cancels, unless they are stale."""
        coef, intercept = np.atleast_2d(self._dense_coef()), np.ravel(getattr(self, "intercept_", 0.0))
        exact: Array | None = getattr(self, "_unrounded", None)
        if exact is not None and _rounds_to(exact[:, 1:], coef) and _rounds_to(exact[:, 0], intercept):
            return exact
        current = np.empty((len(coef), 1 + coef.shape[1]))
        current[:, 0], current[:, 1:] = intercept, coef
        return current

    def _has_factors(self) -> bool:
        return hasattr(self, "model_") and bool(fitted_of(self.model_).design_terms.categorical)

    def _linear_predictors(self, X: Any) -> tuple[Family, Array, type[np.floating[Any]]]:
        """In float64, with their family and the precision to report in."""
        check_is_fitted(self, "coef_")
        X, scorer = validated(self, X, self._has_factors(), reset=False), self._row_scorer()
        dtype = precision(X) if getattr(self.coef_, "dtype", None) == np.float32 else np.float64
        return scorer.family, _scored(scorer, X), dtype

    def _row_scorer(self) -> Scorer:
        coefficients = self._coefficients()
        family = BINOMIAL if len(coefficients) == 1 else Multinomial(len(coefficients))
        coefficients, model = coefficients.reshape(*family.shape, -1), getattr(self, "model_", None)
        terms, record = Terms(None, coefficients.shape[-1] - 1), Record()
        if (fitted := model and fitted_of(model)) and fitted.design_terms.categorical:
            terms, record = fitted.design_terms, fitted.record
        scorer = Scorer.of(family, coefficients, terms, record, None)
        if fitted is None:
            return scorer
        if _leaves_out_aliased_terms(coefficients, fitted):
            scorer = replace(scorer, indeterminacy=fitted.indeterminacy, aliased=fitted.aliased)
        limit = fitted.limit if fitted.limit and fitted.limit.finite.shape == coefficients.shape else None
        return scorer.probing(limit)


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
        if previous.shape != (prepared.data.n_predictors, 1 + prepared.terms.size) or not np.isfinite(previous).all():
            return None
        previous[:, 0] *= self.fit_intercept
        return previous


def adopt(estimator: Classifier, fit: Fit, classes: Array, dtype: type[np.floating[Any]]) -> None:
    model, names = fit.model, getattr(estimator, "feature_names_in_", None)
    if names is not None and model.design_terms.densified:  # the fit needed its own order of a sparse frame's columns
        model = replace(model, design_terms=named_terms(model.design_terms, names))
    estimator.model_, estimator.classes_ = Model(model), classes
    estimator.coef_ = fit.coefficients[:, 1:].astype(dtype, order="C")
    estimator.intercept_ = fit.coefficients[:, 0].astype(dtype)
    estimator._unrounded = None if dtype is np.float64 else fit.coefficients  # noqa: SLF001


def _leaves_out_aliased_terms(coefficients: Array, model: Fitted) -> bool:
    """As the model does. Coefficients that were assigned, or that come from a faint ridge, may use them."""
    if model.indeterminacy is None or coefficients.shape[-1] != 1 + model.design_terms.size:
        return False
    return not model.design_terms.to_design(coefficients)[model.aliased_columns].any()


def _converted(convert: Callable[[Any], Any], arrays: Any) -> Any:
    """An array, or each of those in nested dicts."""
    if isinstance(arrays, dict):
        return {key: _converted(convert, one) for key, one in arrays.items()}
    return None if arrays is None else convert(arrays)


def _rounds_to(exact: Array, rounded: Array) -> bool:
    return np.array_equal(exact.astype(np.float32), rounded)


def _scored(scorer: Scorer, X: Any) -> Array:
    eta, unseen, faults, undetermined = scorer.score(read_for_model(X, scorer.request), None)
    if faults:
        if scorer.terms.table is None and not is_on_device(X):
            assert_all_finite(X, input_name="X")
        raise fault_error(faults, "leave those rows out")
    if unseen and not scorer.forgives(unseen):
        raise ValueError(f"{describe_unseen(unseen)}; leave those rows out, or fit with a finite C to count it as zero")
    if unseen:
        warn(f"{describe_unseen(unseen)}; each contributes zero")
    if undetermined:
        finding = f"{scorer.describe_undetermined(undetermined)}, so the result is arbitrary"
        warn(f"{finding}. A penalty, such as C=1, determines every prediction", about="undetermined")
    return eta
