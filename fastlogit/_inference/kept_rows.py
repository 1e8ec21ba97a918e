"""Copies of the rows of small Firth fits, so that `compare` can test them without being handed the data again.

The copies lie beside the models and not in them. So no file or pickle has one, and each goes when its model does.
"""

from __future__ import annotations

from operator import attrgetter
from weakref import WeakKeyDictionary

import numpy as np

from .._design.dataset import Dataset
from .._design.part import Binding, Part
from .._input.parts import InMemory
from .._model.model import Model
from ..backends.arrays import Array
from ..backends.rows import Design, Rows

#: Rows times coefficients. That is 2 MB, which takes a small share of the fit's time to copy.
MOST_KEPT = 250_000

_kept: WeakKeyDictionary[Model, Rows] = WeakKeyDictionary()


def keep_rows(model: Model, data: Dataset) -> None:
    """Those with any weight, if they are few and in this process."""
    if data.parts.is_local and data.totals.n_rows * data.width <= MOST_KEPT:
        pieces = zip(*map(_as_arrays, data.parts.map(attrgetter("rows"))), strict=True)
        cells, outcome, weight, offset = map(np.concatenate, pieces)  # which copies them
        _kept[model] = Rows(Design(cells), outcome, weight, offset)


def kept_rows(model: Model) -> Dataset | None:
    if (rows := _kept.get(model)) is None:
        return None
    return Dataset.of(InMemory([Part(rows, model.outcome_family, Binding("numpy", None))]), ValueError)


def _as_arrays(rows: Rows) -> tuple[Array, ...]:
    rows = rows.take(rows.with_weight())
    offset = np.zeros(rows.design.n_rows) if rows.offset is None else rows.offset
    return rows.design.centred().toarray()[:, 1:], rows.outcome, rows.weights(), offset
