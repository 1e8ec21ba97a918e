"""The search of `LogisticRegressionCV`: a fit and a score for each fold, l1_ratio and strength."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container, Iterator
from copy import copy
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import _safe_indexing

from .._errors import Notice, warn, warn_of_folds, withholding
from .._input.arrays import is_on_device, on_host, read_matrix
from .._options import Options
from .._prepare import Prepared
from .._validate.folds import Fold, first_best, held_out_fits
from ..backends.arrays import Array
from .fitting import RULED_OUT, Fit, fit_at, linear_predictors
from .parameters import max_steps
from .plain import LogisticRegression, adopt
from .training import Training, as_frame, checked_weights

#: What scores a fit, given its linear predictors for the test rows.
Score = Callable[[Fit, Array], float]


class Scoring(NamedTuple):
    training: Training
    scorer: Any  # scikit-learn's, or None for the log-loss
    metadata: dict[str, Any]  # for the scorer, and for all the rows

    def can_test(self, rows: Array) -> bool:
        weight = self._weights()
        return bool(rows.size if weight is None else weight[rows].any())

    def for_rows(self, rows: Array, is_possible: Array) -> Score:
        """The rows are taken once for all the fits, which rule out the classes that are not possible."""
        return self._log_loss(rows, is_possible) if self.scorer is None else self._by_scorer(rows)

    def _weights(self) -> Array | None:
        if self.scorer is None:
            return self.training.sample_weight
        given = self.metadata.get("sample_weight")
        return None if given is None else checked_weights(given, self.training.y.size)

    def _log_loss(self, rows: Array, is_possible: Array) -> Score:
        """A row of a class that is ruled out costs every fit the same."""
        prepared, weight = self.training.prepared, self._weights()
        outcome, weight = prepared.rows().outcome[rows], None if weight is None else weight[rows]
        ruled_out = np.flatnonzero(~is_possible[outcome.astype(np.intp)])

        def score(_: Fit, eta: Array) -> float:
            loss = prepared.data.family.derivatives(eta, outcome).loss
            loss[ruled_out] = RULED_OUT
            return -float(np.average(loss, weights=weight))

        return score

    def _by_scorer(self, rows: Array) -> Score:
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


class Choice(NamedTuple):
    ratio: Array  # places in the grid: one, or one for each fold that had a say
    place: Array
    coefficients: Array  # the mean of the folds' there


class Results(NamedTuple):
    """Each array starts (folds, l1_ratios, strengths)."""

    scores: Array
    iterations: Array
    paths: Array
    is_whole: Array  # a mask of the folds whose training rows have every class that has weight

    def best(self) -> Choice:
        scored = self._scored()
        ratio, place = _first_maxima(self.scores[scored].mean(axis=0, keepdims=True))
        return Choice(ratio, place, self.paths[self._typical(scored), ratio[0], place[0]].mean(axis=0))

    def mean_of_bests(self) -> Choice:
        folds = self._typical(self._scored())
        ratio, place = _first_maxima(self.scores[folds])
        return Choice(ratio, place, self.paths[folds, ratio, place].mean(axis=0))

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


class _Trial(NamedTuple):
    fold: int
    place: int  # among the strengths
    fit: Fit
    eta: Array  # of the fold's test rows


def search(
    training: Training, folds: list[Fold], options: list[Options], strengths: Array, max_iter: int, scoring: Scoring
) -> Results:
    """``options`` has an entry for each l1_ratio. A fold with nothing to train or test on is left at NaN."""
    prepared, shape = training.prepared, (len(folds), len(options), strengths.size)
    places, weight = training.places, prepared.rows().weights()
    has_class = np.array([np.bincount(places, weight * fold.train, training.classes.size) > 0 for fold in folds])
    usable = [number for number, fold in enumerate(folds) if has_class[number].any() and scoring.can_test(fold.test)]
    paths = np.full((*shape, prepared.data.depth, 1 + prepared.terms.size), np.nan)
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
    return Results(scores, iterations, paths, (has_class == (prepared.data.totals.class_weights > 0)).all(axis=1))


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


def _first_maxima(scores: Array) -> tuple[Array, Array]:
    """For each fold, the places of the best l1_ratio and strength. Ties go to the earlier strength."""
    by_strength = scores.swapaxes(1, 2)
    place, ratio = np.unravel_index(first_best(by_strength.reshape(len(scores), -1)), by_strength.shape[1:])
    return ratio, place
