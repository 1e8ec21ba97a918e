"""`LogisticRegressionCV`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import sklearn
from sklearn.metrics import get_scorer
from sklearn.model_selection import check_cv
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing

from .._errors import each_finding_once, listing
from .._input.arrays import on_host
from .._input.sources import require_paired
from .._options import Options
from .._prepare import Prepared
from .._validate.folds import Fold
from ..backends.arrays import Array
from .fitting import Fit, fit_at, stated_fit
from .parameters import grid_of, is_unset, l1_ratios_of, options_of
from .plain import Classifier, adopt
from .search import Results, Scoring, search
from .training import Training, in_own_words, precision

# scikit-learn changed the layout of the fitted attributes in 1.10. Follow the one that is installed.
_LEGACY_BY_DEFAULT = tuple(map(int, sklearn.__version__.split(".")[:2])) < (1, 10)
_USUAL_FOLDS = 5  # scikit-learn's default, which is also guess enough to choose a backend by


class LogisticRegressionCV(Classifier):
    """scikit-learn's estimator of the same name. Without ``scoring`` it tunes on log-loss.

    Give the penalties as ``Cs``, or as ``alphas``, which are their inverses.
    """

    # When metadata is routed, it is for the splitter and the scorer to ask for these.
    __metadata_request__fit: ClassVar = {"groups": False}
    __metadata_request__score: ClassVar = {"sample_weight": False}

    def __init__(
        self,
        *,
        Cs: Any = 10,
        alphas: Any = 10,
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
        self.alphas = alphas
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

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, **params: Any) -> Self:
        """``groups`` is for the splitter. ``params`` need scikit-learn's metadata routing to be on."""
        ratios, (Cs, strengths) = l1_ratios_of(self.penalty, self.l1_ratios), grid_of(self.Cs, self.alphas)
        routed = self._routed("fit", params, sample_weight=sample_weight, groups=groups)
        options = [options_of(self, bool(strengths.any()), l1_ratio) for l1_ratio in ratios]
        n_fits = (self.cv if isinstance(self.cv, int) else _USUAL_FOLDS) * len(ratios) * Cs.size
        require_paired(X, groups=groups)
        training = Training.read(self, X, y, sample_weight, options[0], n_fits).on_host()
        folds = self._folds(training, {"groups": groups} if routed is None else routed["splitter"]["split"])
        with in_own_words(training.X), each_finding_once():
            results = search(training, folds, options, strengths, self.max_iter, self._scoring(training, routed))
            ratio, place, coefficients = results.best() if self.refit else results.mean_of_bests()
            l1_ratio, strength = float(np.take(ratios, ratio).mean()), float(strengths[place].mean())
            fit = self._final_fit(training.prepared, replace(options[0], l1_ratio=l1_ratio), strength, coefficients)
        adopt(self, fit, training.classes, precision(training.X))
        self.Cs_, self.alphas_, self.alpha_ = Cs, strengths, strength
        self._publish(float(Cs[place].mean()), l1_ratio, ratios, results)
        return self

    def score(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> float:
        """By ``scoring`` if it is given, else accuracy."""
        require_paired(X, y=y, sample_weight=sample_weight)
        routed = self._routed("score", params, sample_weight=sample_weight)
        weighting = {} if sample_weight is None else {"sample_weight": on_host(sample_weight)}
        given = weighting if routed is None else routed["scorer"]["score"]
        return float(self._scorer()(self, X, on_host(y), **given))

    def get_metadata_routing(self) -> MetadataRouter:
        """Where scikit-learn is to send the metadata of `fit` and `score`."""
        to_scorer = MethodMapping().add(caller="score", callee="score")
        if not is_unset(self.scoring):
            to_scorer.add(caller="fit", callee="score")
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        router.add(splitter=self.cv, method_mapping=MethodMapping().add(caller="fit", callee="split"))
        return router.add(scorer=self._scorer(), method_mapping=to_scorer)

    def _scorer(self) -> Any:
        if not is_unset(self.scoring):
            return get_scorer(self.scoring)
        with sklearn.config_context(enable_metadata_routing=True):
            return get_scorer("accuracy").set_score_request(sample_weight=True)

    def _routed(self, method: str, params: dict[str, Any], **named: Any) -> Any:
        """scikit-learn's routing of a method's metadata, or None if that is off."""
        if sklearn.get_config()["enable_metadata_routing"]:
            return process_routing(
                self, method, **params, **{name: one for name, one in named.items() if one is not None}
            )
        if params:
            raise ValueError(
                f"passing {listing(params)} to {method} is only supported if enable_metadata_routing=True; "
                "see sklearn.set_config"
            )
        return None

    def _folds(self, training: Training, metadata: dict[str, Any]) -> list[Fold]:
        rows, given = np.arange(training.y.size), {name: one for name, one in metadata.items() if one is not None}
        cv = _default_folds(training) if self.cv is None else self.cv
        splits = check_cv(cv, training.y, classifier=True).split(training.X, training.y, **given)
        return [Fold.of(np.bincount(rows[train], minlength=rows.size), rows[test]) for train, test in splits]

    def _scoring(self, training: Training, routed: Any) -> Scoring:
        if is_unset(self.scoring):
            return Scoring(training, None, {})
        weighting = {} if training.sample_weight is None else {"sample_weight": training.sample_weight}
        return Scoring(training, self._scorer(), weighting if routed is None else dict(routed["scorer"]["score"]))

    def _final_fit(self, prepared: Prepared, options: Options, strength: float, from_folds: Array) -> Fit:
        if self.refit:  # far along the folds' separating directions is no place to start
            return fit_at(prepared, options, strength, self.max_iter, from_folds if strength else None)
        return stated_fit(prepared, replace(options, alpha=strength / prepared.data.totals.weight), from_folds)

    def _publish(self, C: float, l1_ratio: float, ratios: list[float], results: Results) -> None:
        """scikit-learn has two layouts for these attributes. The older one repeats most of them for each class."""
        has_ratios = not is_unset(self.l1_ratios) and self.penalty not in ("l1", "l2")
        paths = np.roll(results.paths, -1, axis=-1) if self.fit_intercept else results.paths[..., 1:]
        scores, paths, iterations = results.scores, paths.astype(self.coef_.dtype, copy=False), results.iterations
        self.l1_ratios_ = np.array(ratios if has_ratios else [None])
        self.C_: Any = C
        self.l1_ratio_: Any = l1_ratio
        self.scores_: Any = scores
        self.coefs_paths_: Any = paths
        self.n_iter_ = iterations
        if _LEGACY_BY_DEFAULT if is_unset(self.use_legacy_attributes) else self.use_legacy_attributes:
            scores, paths, iterations = (
                one.swapaxes(1, 2) if has_ratios else one[:, 0] for one in (scores, paths, iterations)
            )
            labels = self.classes_[-len(self.coef_) :]
            self.C_, self.l1_ratio_ = np.full(labels.size, C), np.full(labels.size, l1_ratio if has_ratios else None)
            self.scores_ = {label: scores.copy() for label in labels}
            self.coefs_paths_ = dict(zip(labels, np.moveaxis(paths, -2, 0), strict=True))
            self.n_iter_ = iterations[None]


def _default_folds(training: Training) -> int:
    """Stratified folds cannot outnumber the rows of the largest class."""
    return int(np.clip(np.bincount(training.places).max(), 2, _USUAL_FOLDS))
