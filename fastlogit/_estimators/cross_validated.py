"""`LogisticRegressionCV`, and its search: a fit and a score for each fold, l1_ratio and strength."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container, Iterator
from copy import copy
from dataclasses import replace
from itertools import groupby
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import sklearn
from sklearn.metrics import get_scorer
from sklearn.model_selection import check_cv
from sklearn.utils import _safe_indexing
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing

from .._errors import Notice, each_finding_once, listing, warn, warn_of_folds, withholding
from .._input.arrays import is_on_device, on_host, read_matrix
from .._input.sources import require_paired
from .._options import Options
from .._prepare import Prepared
from .._validate.folds import Fold, first_best, held_out_fits
from ..backends.arrays import Array
from .fitting import RULED_OUT, Fit, fit_at, linear_predictors, stated_fit
from .parameters import grid_of, is_unset, l1_ratios_of, max_steps, options_of
from .plain import Classifier, LogisticRegression, adopt
from .training import Training, as_frame, checked_weights, in_own_words, precision

# scikit-learn changed the layout of the fitted attributes in 1.10. Follow the one that is installed.
_LEGACY_BY_DEFAULT = tuple(map(int, sklearn.__version__.split(".")[:2])) < (1, 10)
_USUAL_FOLDS = 5  # scikit-learn's default, which is also guess enough to choose a backend by

#: What scores a fit, given its linear predictors for the test rows.
_Score = Callable[[Fit, Array], float]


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
            results = _search(training, folds, options, strengths, self.max_iter, self._scoring(training, routed))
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
            given = {name: one for name, one in named.items() if one is not None}
            return process_routing(self, method, **params, **given)
        if params:
            raise ValueError(
                f"passing {listing(params)} to {method} is only supported if enable_metadata_routing=True; "
                "see sklearn.set_config"
            )
        return None

    def _folds(self, training: Training, metadata: dict[str, Any]) -> list[Fold]:
        rows, given = np.arange(training.y.size), {name: one for name, one in metadata.items() if one is not None}
        if (cv := self.cv) is None:  # stratified folds cannot outnumber the rows of the largest class
            cv = int(np.clip(np.bincount(training.places).max(), 2, _USUAL_FOLDS))
        splits = check_cv(cv, training.y, classifier=True).split(training.X, training.y, **given)
        return [Fold.of(np.bincount(rows[train], minlength=rows.size), rows[test]) for train, test in splits]

    def _scoring(self, training: Training, routed: Any) -> _Scoring:
        if is_unset(self.scoring):
            return _Scoring(training, None, {})
        weighting = {} if training.sample_weight is None else {"sample_weight": training.sample_weight}
        return _Scoring(training, self._scorer(), weighting if routed is None else dict(routed["scorer"]["score"]))

    def _final_fit(self, prepared: Prepared, options: Options, strength: float, from_folds: Array) -> Fit:
        if self.refit:  # far along the folds' separating directions is no place to start
            return fit_at(prepared, options, strength, self.max_iter, from_folds if strength else None)
        return stated_fit(prepared, replace(options, alpha=strength / prepared.data.totals.weight), from_folds)

    def _publish(self, C: float, l1_ratio: float, ratios: list[float], results: _SearchResults) -> None:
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


def _search(
    training: Training, folds: list[Fold], options: list[Options], strengths: Array, max_iter: int, scoring: _Scoring
) -> _SearchResults:
    """``options`` has an entry for each l1_ratio. A fold with nothing to train or test on is left at NaN."""
    prepared, shape = training.prepared, (len(folds), len(options), strengths.size)
    places, weight = training.places, prepared.rows().weights()
    has_class = np.array([np.bincount(places, weight * fold.train, training.classes.size) > 0 for fold in folds])
    usable = [number for number, fold in enumerate(folds) if has_class[number].any() and scoring.can_test(fold.test)]
    paths = np.full((*shape, prepared.data.n_predictors, 1 + prepared.terms.size), np.nan)
    scores, iterations = np.full(shape, np.nan), np.zeros(shape, np.int32)
    on_paths = [number for number in usable if has_class[number].all()] if max_iter else []
    notices = [list[Notice]() for _ in folds]
    for ratio, one in enumerate(options):
        grid = _Grid(prepared, one, strengths, max_iter, notices)
        for number, trials in groupby(grid.trials(folds, usable, on_paths), attrgetter("fold")):
            score = scoring.for_rows(folds[number].test, has_class[number] | (not one.fit_intercept))
            for _, place, fit, eta in trials:
                at = (number, ratio, place)
                scores[at], iterations[at], paths[at] = score(fit, eta), fit.iterations, fit.coefficients
    warn_of_folds(notices)
    return _SearchResults(
        scores, iterations, paths, (has_class == (prepared.data.totals.class_weights > 0)).all(axis=1)
    )


class _Trial(NamedTuple):
    fold: int
    place: int  # among the strengths
    fit: Fit
    eta: Array  # of the fold's test rows


class _Grid(NamedTuple):
    """The strengths at one l1_ratio."""

    prepared: Prepared
    options: Options
    strengths: Array
    max_iter: int
    notices: list[list[Notice]]  # the warnings of each fold

    def trials(self, folds: list[Fold], usable: list[int], on_paths: list[int]) -> Iterator[_Trial]:
        """A path makes the penalised fits of a fold that has every class. The others are made one by one."""
        every, has_path = np.argsort(-self.strengths), set(on_paths)
        if self.strengths.any():
            yield from self._on_paths(folds, on_paths)
        for number in usable:
            places = every[self.strengths[every] == 0] if number in has_path else every
            yield from self._one_by_one(number, folds[number], places)

    def _on_paths(self, folds: list[Fold], numbers: list[int]) -> Iterator[_Trial]:
        places, chosen = np.flatnonzero(self.strengths), [folds[number] for number in numbers]
        strengths, steps = self.strengths[places], max_steps(self.max_iter)
        for one in held_out_fits(self.prepared, self.options, chosen, lambda weight: strengths / weight, steps):
            with withholding(self.notices[numbers[one.fold]]):
                fit = Fit.of(one.model, self.prepared, self.max_iter)
            yield _Trial(numbers[one.fold], places[one.place], fit, one.eta)

    def _one_by_one(self, number: int, fold: Fold, places: Array) -> Iterator[_Trial]:
        if not places.size:
            return
        train, start = self.prepared.weighted_by(fold.train), None
        for place in places.tolist():
            with withholding(self.notices[number]):
                fit = fit_at(train, self.options, float(self.strengths[place]), self.max_iter, start)
            start = fit.coefficients
            yield _Trial(number, place, fit, linear_predictors(self.prepared, fit.coefficients)[fold.test])


class _Selected(NamedTuple):
    ratio: Array  # places in the grid: one, or one for each fold that had a say
    place: Array
    coefficients: Array  # the mean of the folds' there


class _SearchResults(NamedTuple):
    """Each array starts (folds, l1_ratios, strengths)."""

    scores: Array
    iterations: Array
    paths: Array
    is_whole: Array  # a mask of the folds whose training rows have every class that has weight

    def best(self) -> _Selected:
        scored = self._scored()
        ratio, place = _first_maxima(self.scores[scored].mean(axis=0, keepdims=True))
        return _Selected(ratio, place, self.paths[self._typical(scored), ratio[0], place[0]].mean(axis=0))

    def mean_of_bests(self) -> _Selected:
        folds = self._typical(self._scored())
        ratio, place = _first_maxima(self.scores[folds])
        return _Selected(ratio, place, self.paths[folds, ratio, place].mean(axis=0))

    def _scored(self) -> Array:
        """The folds that can be compared across the whole grid."""
        is_scored = ~np.isnan(self.scores).any(axis=(1, 2))
        cause = "they have no weight to train or test on, or scoring is undefined on their test rows"
        if not is_scored.any():
            raise ValueError(f"no fold of cv has a score: {cause}; use stratified folds, or another scoring")
        if not is_scored.all():
            warn(f"C was chosen without {np.count_nonzero(~is_scored)} of the {is_scored.size} folds: {cause}")
        if lacking := np.count_nonzero(is_scored & ~self.is_whole):
            warn(f"the training rows of {lacking} of the {is_scored.size} folds lack a class, so those rule it out")
        return np.flatnonzero(is_scored)

    def _typical(self, folds: Array) -> Array:
        """One fold that rules a class out would all but rule it out of a mean."""
        return folds[self.is_whole[folds]] if self.is_whole[folds].any() else folds


def _first_maxima(scores: Array) -> tuple[Array, Array]:
    """For each fold, the places of the best l1_ratio and strength. Ties go to the earlier strength."""
    by_strength = scores.swapaxes(1, 2)
    place, ratio = np.unravel_index(first_best(by_strength.reshape(len(scores), -1)), by_strength.shape[1:])
    return ratio, place


class _Scoring(NamedTuple):
    training: Training
    scorer: Any  # scikit-learn's, or None for the log-loss
    metadata: dict[str, Any]  # for the scorer, and for all the rows

    def can_test(self, rows: Array) -> bool:
        weight = self._weights()
        return bool(rows.size if weight is None else weight[rows].any())

    def for_rows(self, rows: Array, is_possible: Array) -> _Score:
        """The rows are taken once for all the fits, which rule out the classes that are not possible."""
        return self._log_loss(rows, is_possible) if self.scorer is None else self._by_scorer(rows)

    def _weights(self) -> Array | None:
        if self.scorer is None:
            return self.training.sample_weight
        given = self.metadata.get("sample_weight")
        return None if given is None else checked_weights(given, self.training.y.size)

    def _log_loss(self, rows: Array, is_possible: Array) -> _Score:
        """A row of a class that is ruled out costs every fit the same."""
        prepared, weight = self.training.prepared, self._weights()
        outcome, weight = prepared.rows().outcome[rows], None if weight is None else weight[rows]
        ruled_out = np.flatnonzero(~is_possible[outcome.astype(np.intp)])

        def score(_: Fit, eta: Array) -> float:
            loss = prepared.data.family.derivatives(eta, outcome).loss
            loss[ruled_out] = RULED_OUT
            return -float(np.average(loss, weights=weight))

        return score

    def _by_scorer(self, rows: Array) -> _Score:
        training, scorer = self.training, _knowing_the_event(self.scorer, self.training.classes)
        rows, weight = self._with_every_class(rows)
        X, y = _rows_of(training.X, rows), training.y[rows]
        metadata = {name: _of_rows(on_host(values), rows, training.y.size) for name, values in self.metadata.items()}
        metadata |= {} if weight is None else {"sample_weight": weight}
        return lambda fit, _: float(scorer(_estimator_of(fit, training), X, y, **metadata))

    def _with_every_class(self, rows: Array) -> tuple[Array, Array | None]:
        """Metrics learn the classes from the rows, so each lacking class gets a weightless one."""
        places, weight = self.training.places, self._weights()
        weight = None if weight is None else weight[rows]
        lacking = np.flatnonzero(np.bincount(places[rows], minlength=self.training.classes.size) == 0)
        if not lacking.size or "sample_weight" not in _parameters(self.scorer):
            return rows, weight
        added = [(places == place).argmax() for place in lacking]
        return np.r_[rows, added], np.r_[np.ones(rows.size) if weight is None else weight, np.zeros(lacking.size)]


def _estimator_of(fit: Fit, training: Training) -> LogisticRegression:
    """It is handed the rows as they were validated, so only those of a table with text have names."""
    estimator, terms = LogisticRegression(), fit.model.design_terms
    adopt(estimator, fit, training.classes, np.float64)
    estimator.n_features_in_ = training.X.shape[1]
    if terms.categorical and all(isinstance(name, str) for name in as_frame(training.X).columns):
        estimator.feature_names_in_ = np.array(terms.predictors, object)
    return estimator


def _rows_of(X: Any, rows: Array) -> Any:
    """Not every GPU array can be indexed, so its rows are gathered by our own kernel."""
    if not is_on_device(X):
        return _safe_indexing(X, rows)
    taken: Any = read_matrix(X).take(rows).dense
    return taken.array


def _of_rows(values: Any, rows: Array, n_rows: int) -> Any:
    """Metadata that has no value for each row holds for them all."""
    shape = getattr(values, "shape", (len(values),) if isinstance(values, list | tuple) else ())
    return _safe_indexing(values, rows) if shape[:1] == (n_rows,) else values


def _knowing_the_event(scorer: Any, classes: Array) -> Any:
    """Metrics such as F1 take the label 1 for the event unless told, where a search takes the later of two classes."""
    if classes.size > 2 or not hasattr(scorer, "_kwargs") or "pos_label" not in _parameters(scorer):
        return scorer
    told = copy(scorer)
    told._kwargs = {"pos_label": classes[1]} | scorer._kwargs  # noqa: SLF001  (a scorer has no public way to say it)
    return told


def _parameters(scorer: Any) -> Container[str]:
    """A scorer from ``make_scorer`` passes its arguments on, so it is its metric that must take them."""
    return inspect.signature(getattr(scorer, "_score_func", scorer)).parameters
