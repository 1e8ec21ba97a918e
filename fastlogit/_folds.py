"""The cross-validation engine. A fold is a set of weights on the whole design, so X is not copied for it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ._design.part import Part
from ._design.prepare import Prepared
from ._design.terms import Free
from ._fit import Fitter
from ._model.model import Model
from ._options import Options
from ._progress import Progress
from .backends.arrays import Array
from .backends.rows import Rows

_COPIED = 1 << 19  # cells of the test rows at once, which is a few megabytes


class Fold(NamedTuple):
    train: Array  # what each row's weight is multiplied by, which is zero outside the training rows
    test: Array  # rows


class HeldOut(NamedTuple):
    fold: int
    place: int  # among the alphas
    model: Model
    eta: Array  # of the fold's test rows


def held_out_fits(
    prepared: Prepared,
    options: Options,
    folds: Sequence[Fold],
    alphas: Callable[[float], Sequence[float] | Array],
    max_steps: float = math.inf,
) -> Iterator[HeldOut]:
    """A path for each fold of rows that are in memory. ``alphas`` is given the total weight of its training rows."""
    quiet = replace(options, covariance=None, clustered=False, progress=False)
    with Progress(options.progress, "cross-validating", "folds", len(folds)) as progress:
        for number, fold in enumerate(folds):
            train = prepared.reweighted(fold.train)
            fitter = Fitter(train, quiet, _free(train, quiet))
            for place, model in fitter.path(alphas(train.data.totals.weight), max_steps):
                yield HeldOut(number, place, model, _linear_predictor(model, prepared.rows(), fold.test))
            progress.advance()


def _linear_predictor(model: Model, rows: Rows, test: Array) -> Array:
    pieces = map(rows.take, np.array_split(test, 1 + rows.design.stored * test.size // rows.design.n_rows // _COPIED))
    return np.concatenate([model.scorer.of_design(piece.design, piece.offset)[0] for piece in pieces])


def _free(train: Prepared, options: Options) -> Free:
    """Without the levels that only the test rows have. A penalty leaves those at zero by itself."""
    free = train.terms.free(options.fit_intercept)
    if options.alpha or not train.terms.factors():
        return free
    with train.working():
        counts = train.data.derive(Part.unweighted).sums_and_squares[0]
    return free.restricted(free.gather(train.terms.contrasts(counts, keep_full_sets=True)))
