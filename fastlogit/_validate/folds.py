"""The cross-validation engine. A fold is a set of weights on the whole design, which is read and encoded once."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from operator import methodcaller
from typing import NamedTuple

import numpy as np

from .._design.dataset import Part
from .._design.free import Free
from .._errors import Notice, warn_of_folds, withholding
from .._fit import Fitter, fit_prepared
from .._model.fitted import Fitted
from .._optimize.reductions.copies import OUT_OF_CACHE
from .._options import Options
from .._prepare import Prepared
from .._progress import Progress
from ..backends.arrays import Array
from ..backends.threads import chained, default_threads

_MOST_COPIED = 1 << 21  # cells of a fold's test rows, which is about 16 MB
_MOST_AT_ONCE = 3  # folds, each of which may hold a copy of its rows
# Scores that differ by under this share are tied. Two penalties that zero every term give one model, but its last
# digits depend on the processor and on where the solver started.
_TIED = 1e-10


class Fold(NamedTuple):
    """It lists only the rows that it does not train on in full, so that leaving one out takes little memory."""

    n_rows: int
    reweighted: Array  # rows
    factors: Array  # what their weights are multiplied by in training
    test: Array  # rows
    held: Array  # what their weights are multiplied by in testing
    scale: float = 1.0  # of all the training weights

    @classmethod
    def of(cls, train: Array, test: Array, held: Array | None = None) -> Fold:
        reweighted = np.flatnonzero(train != 1)
        return cls(train.size, reweighted, train[reweighted], test, np.ones(test.size) if held is None else held)

    @property
    def train(self) -> Array:
        """What each row's weight is multiplied by, which is zero outside the training rows."""
        train = np.full(self.n_rows, self.scale)
        train[self.reweighted] *= self.factors
        return train


class HeldOut(NamedTuple):
    fold: int
    place: int  # among the alphas
    model: Fitted
    eta: Array  # of the fold's test rows, and NaN where the training rows do not determine it


def held_out_fits(
    prepared: Prepared,
    options: Options,
    folds: Sequence[Fold],
    alphas: Callable[[float], Sequence[float] | Array],
    max_steps: float = math.inf,
) -> Iterator[HeldOut]:
    """A path for each fold of rows that are in memory. ``alphas`` is given the total weight of its training rows.

    The fits' warnings are given after the last, once for each finding.
    """
    quiet = replace(options, covariance=None, clustered=False, progress=False)

    def fits(train: Prepared) -> Iterable[tuple[int, Fitted]]:
        if options.absorbs:  # which takes no penalty, and so has no path
            try:
                return [(0, fit_prepared(train, quiet))]
            except ValueError as error:
                raise ValueError(f"in a fold's training rows, {error}") from None
        return Fitter(train, quiet, _free(train, quiet)).path(alphas(train.data.totals.weight), max_steps)

    def path(number: int, threads: int | None) -> Iterator[HeldOut]:
        fold, offset = folds[number], prepared.rows().offset
        train = replace(prepared, threads=threads).training_rows(fold.train)
        times = _product(prepared, fold.test)
        for place, model in fits(train):
            eta, _ = model.scorer.of_rows(times, None if offset is None else offset[fold.test])
            if model.scorer.may_withhold:
                eta[model.scorer.undetermined_rows(prepared.rows().design.take(fold.test))] = np.nan
            yield HeldOut(number, place, model, eta)

    at_once, notices = _folds_at_once(prepared, options), [list[Notice]() for _ in folds]
    with Progress(options.progress, "cross-validating", "folds", len(folds)) as progress:
        for first in range(0, len(folds), at_once):
            numbers = range(first, min(first + at_once, len(folds)))
            threads = prepared.threads if len(numbers) == 1 else default_threads() // len(numbers)
            yield from chained([_without_warnings(path(number, threads), notices[number]) for number in numbers])
            progress.advance(len(numbers))
    warn_of_folds(notices)


def first_best(scores: Array) -> Array:
    """Along the last axis, the first place whose score is the highest, or is so but for rounding."""
    return np.asarray(np.isclose(scores, scores.max(axis=-1, keepdims=True), _TIED, 0).argmax(axis=-1))


def _without_warnings(fits: Iterator[HeldOut], notices: list[Notice]) -> Iterator[HeldOut]:
    """Only the fits' own are withheld, and not those of the code that runs between them."""
    while True:
        with withholding(notices):
            fit = next(fits, None)
        if fit is None:
            return
        yield fit


def _folds_at_once(prepared: Prepared, options: Options) -> int:
    """With very many columns, a solver's own arithmetic rivals its passes, and only folds can share that out."""
    is_wide = options.alpha and prepared.backend == "numba" and prepared.data.width > OUT_OF_CACHE
    return min(default_threads(), _MOST_AT_ONCE) if is_wide and prepared.threads is None else 1


def _product(prepared: Prepared, test: Array) -> Callable[[Array], Array]:
    """What multiplies the test rows by a vector: one copy of them if that is small, or else a pass over all rows."""
    design = prepared.rows().design
    if not design.on_device and design.stored * test.size <= _MOST_COPIED * design.n_rows:
        return design.take(test).times
    return lambda theta: next(prepared.data.map(methodcaller("times", theta)))[test]


def _free(train: Prepared, options: Options) -> Free:
    """Without the levels that only the test rows have. A penalty leaves its own at zero by itself."""
    free, is_penalised = train.free(options), train.design_multipliers() * options.alpha > 0
    if all(is_penalised[columns].all() for _, columns in train.terms.factors()):
        return free
    with train.working():
        counts = train.data.derive(Part.unweighted).sums_and_squares[0]
    return free.restricted(free.gather_columns(train.terms.usable_columns(counts, keep_full_sets=True) | is_penalised))
