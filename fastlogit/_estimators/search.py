"""The search of `LogisticRegressionCV`: a fit and a score for each fold, l1_ratio and strength."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from .._errors import Notice, warn, warn_of_folds, withholding
from .._folds import Fold, first_best, held_out_fits
from .._options import Options
from .._prepare import Prepared
from ..backends.arrays import Array
from .coefficients import linear_predictors
from .fitting import Fit, fit_at
from .fold_scores import Scoring
from .parameters import max_steps
from .training import Training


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
