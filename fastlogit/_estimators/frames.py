"""Data frames with text, read so that their other columns mean what scikit-learn takes them to mean.

scikit-learn makes numbers of any column that it can, be it categorical or text that spells numbers.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from .._data.batch import Batch, Request, read_batch, read_for_fitting
from .._data.columns import Column, Factor, reads_as_number
from .._data.tables import as_predictor, as_table
from .._model import Model
from ..backends.rows import Array


def read_for_training(X: Any, y: Array) -> Batch:
    table = None if isinstance(X, np.ndarray) else as_table(X)
    batch = read_for_fitting(X, {"y": y}, Request(features=None if table is None else table.names))
    if not isinstance(batch.predictors, dict):
        return batch
    columns = {name: as_predictor(_numbers_if_possible(column), name) for name, column in batch.predictors.items()}
    return replace(batch, predictors=columns)


def read_for_model(X: Any, model: Model) -> Batch:
    request = model._scorer.request
    batch = read_batch(X, {}, request)
    if not isinstance(batch.predictors, dict):
        return batch
    numeric = batch.predictors.keys() - set(request.categorical)
    converted = {name: _numbers_if_possible(batch.predictors[name]) for name in numeric}
    return replace(batch, predictors=batch.predictors | converted)


def _numbers_if_possible(column: Column) -> Column:
    if not isinstance(column, Factor):
        return column
    used = np.flatnonzero(column.counts())
    if not all(reads_as_number(column.levels[code]) for code in used):
        return column
    values = np.full(len(column.levels) + 1, np.nan)  # the last is for code -1, a missing value
    values[used] = [float(column.levels[code]) for code in used]
    return np.asarray(values[column.codes])
