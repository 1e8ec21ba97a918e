"""Copies of rows, so that `compare` need not be handed the data again: a small Firth fit's, and a few of an array's.

The copies lie beside the models and not in them. So no file or pickle has one, and each goes when its model does.
"""

from __future__ import annotations

from operator import attrgetter
from weakref import WeakKeyDictionary

import numpy as np

from .._design.dataset import Binding, Dataset, Part
from .._input.parts import InMemory
from .._model.fitted import Fitted
from ..backends.arrays import Array
from ..backends.rows import Design, Rows

#: Rows times coefficients. That is 2 MB, which takes a small share of the fit's time to copy.
MOST_KEPT = 250_000

_SAMPLED = 256  # rows of an array, or up to twice as many. They can show that fewer columns than that lack another

_samples: WeakKeyDictionary[Fitted, tuple[Array, Array]] = WeakKeyDictionary()
_kept: WeakKeyDictionary[Fitted, Rows] = WeakKeyDictionary()


def keep_rows(model: Fitted, data: Dataset) -> None:
    """Those with any weight, if they are few and in this process."""
    if data.parts.is_local and data.totals.n_rows * data.width <= MOST_KEPT:
        pieces = zip(*map(_as_arrays, data.parts.map(attrgetter("rows"))), strict=True)
        cells, outcome, weight, offset = map(np.concatenate, pieces)  # which copies them
        _kept[model] = Rows(Design(cells), outcome, weight, offset)


def kept_rows(model: Fitted) -> Dataset | None:
    if (rows := _kept.get(model)) is None:
        return None
    return Dataset.of(InMemory([Part(rows, model.family, Binding("numpy", None))]), ValueError)


def keep_sample(model: Fitted, X: Array, y: Array) -> None:
    """An array's columns have no names, so only their values can show whether another array has them."""
    if X.shape[1] < _SAMPLED:
        step = max(1, len(X) // _SAMPLED)
        _samples[model] = X[::step].copy(), y[::step].copy()


def kept_samples(smaller: Fitted, larger: Fitted) -> tuple[Array, Array] | None:
    """The same rows of both models' arrays. None if either has no sample, or if their outcomes show other rows."""
    if smaller not in _samples or larger not in _samples:
        return None
    (ours, our_outcomes), (theirs, their_outcomes) = _samples[smaller], _samples[larger]
    return (ours, theirs) if np.array_equal(our_outcomes, their_outcomes) else None


def _as_arrays(rows: Rows) -> tuple[Array, ...]:
    rows = rows.take(rows.with_weight())
    offset = np.zeros(rows.design.n_rows) if rows.offset is None else rows.offset
    return rows.design.centred().toarray()[:, 1:], rows.outcome, rows.weights(), offset
