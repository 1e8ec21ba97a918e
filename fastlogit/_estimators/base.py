"""What both estimators share: scikit-learn's input rules, its meaning of C, and prediction."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import assert_all_finite, check_is_fitted, column_or_1d, validate_data

from .._design.prepare import Prepared, prepare
from .._design.terms import Terms
from .._errors import listing, warn
from .._families.binomial import BINOMIAL, are_proportions
from .._fit import Fitter
from .._input.arrays import with_dtype
from .._input.columns import as_factor, as_numbers
from .._input.counts import has_fraction
from .._input.vectors import read_vector
from .._model.fitted import Record
from .._model.model import Model
from .._model.scoring import Scorer
from .._options import Options, require_choice, require_count, require_number
from ..backends.arrays import Array
from .frames import has_labels, read_for_model, read_for_training

_SOLVERS = ("auto", "lbfgs", "liblinear", "newton-cg", "newton-cholesky", "sag", "saga")
# scikit-learn's limits exist to let its solvers stop short. Only fewer iterations than its default apply,
# and only a tol so far under its default of 1e-4 that it asks for more than ours.
_DEFAULT_MAX_ITER, _STRICT_TOL = 100, 1e-6
_CERTAIN = 750.0  # log-odds at which probabilities are exactly 0 and 1; scikit-learn's metrics refuse infinities
_ARRAY_RULES: dict[str, Any] = {"accept_sparse": "csr", "dtype": [np.float64, np.float32], "ensure_all_finite": False}


class Classifier(ClassifierMixin, BaseEstimator):
    backend: str | None
    class_weight: Any
    fit_intercept: bool
    max_iter: int
    penalty: str | None
    solver: str
    tol: float
    verbose: int
    model_: Model
    intercept_: Array

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        tags.input_tags.sparse = True
        return tags

    def decision_function(self, X: Any) -> Array:
        """The log-odds of ``classes_[1]``."""
        check_is_fitted(self, "coef_")
        scorer = self._scorer()
        X = self._validated(X, is_table=scorer.terms.table is not None, reset=False)
        scores = scorer.score(read_for_model(X, scorer.request), None)
        if scores.faults and scorer.terms.table is None:
            assert_all_finite(X, input_name="X")
        scorer.report([scores], None, "raise")
        return scores.eta if scorer.direction is None else np.nan_to_num(scores.eta, posinf=_CERTAIN, neginf=-_CERTAIN)

    def predict(self, X: Any) -> Array:
        is_event = self.decision_function(X) > 0
        return np.asarray(self.classes_.take(is_event.view(np.int8)))

    def predict_proba(self, X: Any) -> Array:
        return BINOMIAL.probabilities(self.decision_function(X))

    def predict_log_proba(self, X: Any) -> Array:
        return BINOMIAL.log_probabilities(self.decision_function(X))

    def sparsify(self) -> Self:
        """Store ``coef_`` as a sparse matrix."""
        check_is_fitted(self, "coef_")
        self.coef_: Any = sparse.csr_matrix(self.coef_)
        return self

    def densify(self) -> Self:
        """Store ``coef_`` as an array again."""
        check_is_fitted(self, "coef_")
        self.coef_ = self._coefficients()[None, 1:]
        return self

    def _coefficients(self) -> Array:
        coef = self.coef_.toarray() if sparse.issparse(self.coef_) else self.coef_
        return np.r_[np.ravel(getattr(self, "intercept_", 0.0)), np.ravel(coef)].astype(np.float64)

    def _scorer(self) -> Scorer:
        """From the attributes as far as they go, since scikit-learn's users assign to them."""
        coefficients, model = self._coefficients(), getattr(self, "model_", None)
        limit = None if model is None or np.isfinite(coefficients).all() else model.limit
        if model is None or model.design_terms.table is None:
            return Scorer.of(coefficients, Terms(None, coefficients.size - 1), Record(), limit)
        return Scorer.of(coefficients, model.design_terms, model.record, limit)

    def _validated(self, X: Any, is_table: bool, reset: bool) -> Any:
        """As scikit-learn takes it. A table that it would refuse for its text goes on as it is."""
        if sparse.issparse(X) and X.format == "csr" and X.dtype.kind in "iu":  # such as counts of words
            X = with_dtype(X, np.float64)
        return validate_data(self, X, reset=reset, **({"skip_check_array": True} if is_table else _ARRAY_RULES))

    def _prepare(self, X: Any, y: Any, sample_weight: Any, is_penalised: bool, fits: int = 1) -> Prepared:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        X, y = self._validated(X, has_labels(X), reset=True), column_or_1d(y, warn=True)
        labels = as_factor(read_vector(y, "y"))
        if len(labels.levels) > 2:
            with np.errstate(invalid="ignore"):
                check_classification_targets(y)
            raise ValueError(
                f"Only binary classification is supported. y has {len(labels.levels)} classes "
                f"({listing(sorted(labels.levels))}); wrap this estimator in sklearn.multiclass.OneVsRestClassifier"
            )
        if are_proportions(labels.levels):
            raise ValueError(
                f"Unknown label type: continuous. y holds proportions ({listing(labels.levels)}), not classes; give "
                "each row once for each class with sample_weight, or use fastlogit.fit with trials"
            )
        options = Options(alpha=float(is_penalised), fit_intercept=self.fit_intercept, backend=self.backend)
        prepared = prepare(read_for_training(X, y), {}, options, fits=fits)
        self.classes_: Array = y[[labels.is_level(label).argmax() for label in prepared.classes]]
        if (weight := self._weights(y, sample_weight)) is None:
            return prepared
        return replace(prepared.reweighted(weight), has_survey_weights=has_fraction(weight))

    def _weights(self, y: Array, sample_weight: Any) -> Array | None:
        weight = None
        if sample_weight is not None:
            given = np.full(y.size, sample_weight) if np.isscalar(sample_weight) else sample_weight
            weight = as_numbers(read_vector(given, "sample_weight"), "sample_weight")
            if weight.size != y.size or not (np.isfinite(weight) & (weight >= 0)).all():
                raise ValueError(f"sample_weight must hold {y.size:,} finite values, none of them negative")
            if not weight.any():
                raise ValueError("sample_weight must have at least one weight that is not zero")
        if self.class_weight is None:
            return weight
        is_event = y == self.classes_[1]
        if weight is not None and self.class_weight == "balanced":  # scikit-learn 1.6 cannot balance weighted rows
            totals = np.bincount(is_event, weight)
            by_class = np.divide(totals.mean(), totals, out=np.zeros(2), where=totals > 0)
        else:
            by_class = compute_class_weight(self.class_weight, classes=self.classes_, y=y)
        return np.asarray(np.where(is_event, by_class[1], by_class[0]) * (1.0 if weight is None else weight))

    def _options(self, l1_ratio: float, is_penalised: bool) -> Options:
        require_choice("solver", self.solver, _SOLVERS)
        require_count("max_iter", self.max_iter)
        require_number("tol", self.tol, 0)
        return Options(
            alpha=float(is_penalised),
            l1_ratio=l1_ratio,
            fit_intercept=self.fit_intercept,
            covariance=None,
            tol=self.tol if 0 < self.tol < _STRICT_TOL else None,
            progress=True if self.verbose else None,
        )

    def _max_steps(self) -> float:
        return self.max_iter if self.max_iter < _DEFAULT_MAX_ITER else math.inf

    def _l1_ratio(self, given: float | None) -> float:
        require_choice("penalty", self.penalty, ("deprecated", "l1", "l2", "elasticnet", None))
        if self.penalty == "elasticnet" and given is None:
            raise ValueError("l1_ratio must be given when penalty is 'elasticnet'")
        return {"l1": 1.0, "l2": 0.0, None: 0.0}.get(self.penalty, 0.0 if given is None else given)

    def _iterations(self, model: Model) -> int:
        """The passes after the one at the start, but at least one. It warns if they were too few."""
        if not model.converged:  # in scikit-learn's own category, which its users filter on
            warn(f"max_iter={self.max_iter} ended the fit short of the optimum", ConvergenceWarning)
        return min(max(model.epochs - 1, 1), self.max_iter)

    def _fit_at(self, prepared: Prepared, C: float, l1_ratio: float, start: Array | None = None) -> int:
        """Returns the iterations."""
        fitter = Fitter(prepared, self._options(l1_ratio, math.inf != C))
        adopt(self, fitter.fit(alpha_for(C, prepared.data.totals.weight), start, self._max_steps()))
        return self._iterations(self.model_)


def alpha_for(C: float, total_weight: float) -> float:
    """scikit-learn's C weighs the summed loss, where alpha weighs the penalty against the mean."""
    if math.inf != C:
        require_number("C", C, 0, inclusive=False)
    return 1 / (C * total_weight)


def adopt(estimator: Classifier, model: Model) -> None:
    estimator.model_ = model
    estimator.coef_, estimator.intercept_ = model.coef[None].copy(), np.array([model.intercept])
