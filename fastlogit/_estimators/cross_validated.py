"""`LogisticRegressionCV`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from numbers import Integral
from operator import attrgetter
from typing import Any, Self

import numpy as np
import sklearn
from sklearn.metrics import get_scorer
from sklearn.model_selection import check_cv
from sklearn.utils import _safe_indexing, indexable

from .._design.prepare import Prepared
from .._errors import warn
from .._families import BINOMIAL
from .._folds import Fold, held_out_fits
from .._model.model import Model
from .._options import require_count
from ..backends.arrays import Array
from .base import Classifier, adopt, alpha_for
from .plain import LogisticRegression

# scikit-learn changed the layout of the fitted attributes in 1.10. Follow the one that is installed.
_LEGACY_BY_DEFAULT = tuple(map(int, sklearn.__version__.split(".")[:2])) < (1, 10)
_USUAL_FOLDS = 5  # scikit-learn's default, which is guess enough to choose a backend by


class LogisticRegressionCV(Classifier):
    """scikit-learn's estimator of the same name, for two classes. Without ``scoring`` it tunes on log-loss."""

    def __init__(
        self,
        *,
        Cs: Any = 10,
        l1_ratios: Any = None,
        fit_intercept: bool = True,
        cv: Any = None,
        dual: bool = False,
        penalty: str | None = "deprecated",
        scoring: Any = None,
        solver: str = "lbfgs",
        tol: float = 1e-4,
        max_iter: int = 100,
        class_weight: Any = None,
        n_jobs: int | None = None,
        verbose: int = 0,
        refit: bool = True,
        intercept_scaling: float = 1.0,
        random_state: Any = None,
        use_legacy_attributes: bool | None = None,
        backend: str | None = None,
    ) -> None:
        self.Cs = Cs
        self.l1_ratios = l1_ratios
        self.fit_intercept = fit_intercept
        self.cv = cv
        self.dual = dual
        self.penalty = penalty
        self.scoring = scoring
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter
        self.class_weight = class_weight
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.refit = refit
        self.intercept_scaling = intercept_scaling
        self.random_state = random_state
        self.use_legacy_attributes = use_legacy_attributes
        self.backend = backend

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        ratios, n_folds = self._set_grid(), self.cv if isinstance(self.cv, int) else _USUAL_FOLDS
        prepared = self._prepare(X, y, sample_weight, is_penalised=True, fits=n_folds * len(ratios) * self.Cs_.size)
        y = np.ravel(np.asarray(y))
        weight = None if sample_weight is None else np.broadcast_to(np.asarray(sample_weight, np.float64), y.shape)
        folds = self._folds(y, groups)
        usable = [place for place, fold in enumerate(folds) if _is_usable(fold, prepared, weight)]
        shape = (len(folds), len(ratios), self.Cs_.size)
        scores, steps = np.full(shape, np.nan), np.zeros(shape, np.int32)
        paths = np.full((*shape, 1 + prepared.terms.size), np.nan)
        chosen = [folds[place] for place in usable]
        for ratio, l1_ratio in enumerate(ratios):
            options = self._options(l1_ratio, is_penalised=True)
            fits = held_out_fits(prepared, options, chosen, self._alphas, self._max_steps())
            for fold, path in groupby(fits, attrgetter("fold")):
                score = self._fold_scorer(chosen[fold].test, X, y, weight)
                for _, place, model, eta in path:
                    at = (usable[fold], ratio, place)
                    scores[at], steps[at] = score(model, eta), self._iterations(model)
                    paths[at] = np.r_[model.coef, model.intercept]
        scored = _scored_folds(scores)
        C, l1_ratio = self._choose(prepared, ratios, scores[scored], paths[scored], model)
        self._publish(C, l1_ratio, scores, paths if self.fit_intercept else paths[..., :-1], steps)
        return self

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """By ``scoring`` if it is given, else accuracy."""
        weighting = {} if sample_weight is None else {"sample_weight": sample_weight}
        return float(get_scorer(self.scoring or "accuracy")(self, X, y, **weighting))

    def _set_grid(self) -> list[float]:
        if self.penalty is None:
            raise ValueError("penalty=None leaves nothing to tune; use LogisticRegression")
        if isinstance(self.Cs, Integral):
            require_count("Cs", self.Cs)
        self.Cs_ = np.logspace(-4, 4, int(self.Cs)) if isinstance(self.Cs, Integral) else np.array(self.Cs, np.float64)
        if self.Cs_.ndim != 1 or not self.Cs_.size or not np.isfinite(self.Cs_).all():
            raise ValueError(f"Cs must be a count or a list of finite numbers, not {self.Cs!r}")
        has_ratios = self.l1_ratios is not None and self.penalty not in ("l1", "l2")
        self.l1_ratios_ = np.array(self.l1_ratios if has_ratios else None, ndmin=1)
        return [self._l1_ratio(ratio) for ratio in self.l1_ratios_]

    def _alphas(self, total_weight: float) -> list[float]:
        return [alpha_for(C, total_weight) for C in self.Cs_]

    def _folds(self, y: Array, groups: Any) -> list[Fold]:
        rows = np.arange(y.size)
        splits = check_cv(self.cv, y, classifier=True).split(rows[:, None], y, groups)
        return [Fold(np.bincount(rows[train], minlength=y.size), rows[test]) for train, test in splits]

    def _fold_scorer(self, rows: Array, X: Any, y: Array, weight: Array | None) -> Callable[[Model, Array], float]:
        """What scores a model, given its log-odds for these test rows. The rows are taken once for all models."""
        weight = None if weight is None else weight[rows]
        if self.scoring is None:
            is_event = y[rows] == self.classes_[1]
            return lambda _, eta: -float(np.average(BINOMIAL.derivatives(eta, is_event).loss, weights=weight))
        scorer = get_scorer(self.scoring)
        if (y[rows] == y[rows[0]]).all() and _takes_weights(scorer):
            # Metrics learn the classes from the rows. One of the other class, with no weight, tells them.
            weight = np.r_[np.ones(rows.size) if weight is None else weight, 0.0]
            rows = np.r_[rows, (y != y[rows[0]]).argmax()]
        weighting = {} if weight is None else {"sample_weight": weight}
        test = _safe_indexing(*indexable(X), rows), y[rows]
        return lambda model, _: float(scorer(self._estimator_of(model), *test, **weighting))

    def _estimator_of(self, model: Model) -> LogisticRegression:
        adopt(trained := LogisticRegression(), model)
        for name in ("classes_", "n_features_in_", "feature_names_in_"):
            if hasattr(self, name):
                setattr(trained, name, getattr(self, name))
        return trained

    def _choose(
        self, prepared: Prepared, ratios: list[float], scores: Array, paths: Array, last: Model
    ) -> tuple[float, float]:
        """Set the coefficients, and return the C and l1_ratio that they stand for."""
        if self.refit:
            ratio, strength = np.unravel_index(scores.mean(axis=0).argmax(), scores.shape[1:])
            start = prepared.terms.to_design(np.roll(paths[:, ratio, strength].mean(axis=0), 1))  # intercept first
            self._fit_at(prepared, float(self.Cs_[strength]), ratios[ratio], start)
            return float(self.Cs_[strength]), float(ratios[ratio])
        ratio, strength = np.unravel_index(scores.reshape(len(scores), -1).argmax(axis=1), scores.shape[1:])
        mean = paths[np.arange(len(scores)), ratio, strength].mean(axis=0)
        adopt(self, replace(last, coef=mean[:-1], intercept=float(mean[-1]), loglik=np.nan, null_loglik=np.nan))
        return float(self.Cs_[strength].mean()), float(np.take(ratios, ratio).mean())

    def _publish(self, C: float, l1_ratio: float, scores: Array, paths: Array, steps: Array) -> None:
        """scikit-learn has two layouts for these attributes. The arguments come as (folds, l1_ratios, Cs)."""
        self.C_: Any = C
        self.l1_ratio_: Any = l1_ratio
        self.scores_: Any = scores
        self.coefs_paths_: Any = paths[..., None, :]
        self.n_iter_ = steps
        if _LEGACY_BY_DEFAULT if self.use_legacy_attributes is None else self.use_legacy_attributes:
            has_ratios = self.l1_ratios_[0] is not None
            scores, paths, steps = (one.swapaxes(1, 2) if has_ratios else one[:, 0] for one in (scores, paths, steps))
            self.C_, self.l1_ratio_, self.n_iter_ = (
                np.array([C]),
                np.array([l1_ratio if has_ratios else None]),
                steps[None],
            )
            self.scores_, self.coefs_paths_ = {self.classes_[1]: scores}, {self.classes_[1]: paths}


def _is_usable(fold: Fold, prepared: Prepared, sample_weight: Array | None) -> bool:
    """Training rows of one class give the same fit at every C, and a test needs rows with some weight."""
    rows = prepared.rows()
    has_both = all((fold.train * rows.weights() * share).any() for share in BINOMIAL.shares(rows.outcome))
    return has_both and bool(fold.test.size if sample_weight is None else sample_weight[fold.test].any())


def _scored_folds(scores: Array) -> Array:
    """A mask of the folds that can be compared across the whole grid."""
    scored = ~np.isnan(scores).any(axis=(1, 2))
    cause = "their training rows have one class, or scoring is undefined on their test rows"
    if not scored.any():
        raise ValueError(f"no fold of cv has a score: {cause}; use stratified folds, or another scoring")
    if not scored.all():
        warn(f"C was chosen without {np.count_nonzero(~scored)} of the {scored.size} folds: {cause}")
    return np.asarray(scored)


def _takes_weights(scorer: Any) -> bool:
    """A scorer from ``make_scorer`` passes them on, so it is its metric that must take them."""
    return "sample_weight" in inspect.signature(getattr(scorer, "_score_func", scorer)).parameters
