"""Data frames, read so that their columns mean what scikit-learn takes them to mean.

scikit-learn makes numbers of any column that it can, be it categorical or text that spells numbers.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import narwhals as nw
import numpy as np

from .._design.terms import Terms
from .._design.variables import Term
from .._input.batch import Batch, Request, read_batch
from .._input.columns import Column, Factor, reads_as_number
from .._input.tables import as_predictor, as_table, read_series
from .._input.usable import read_for_fitting
from ..backends.arrays import Array


def has_labels(X: Any) -> bool:
    """Whether X is a table with a column that cannot be numbers."""
    frame = nw.from_native(X, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        return False
    others = (name for name, dtype in frame.schema.items() if not (dtype.is_numeric() or dtype == nw.Boolean))
    columns = (read_series(frame.get_column(name), f"column {name!r}") for name in others)
    return any(isinstance(_numbers_if_possible(column), Factor) for column in columns)


def is_categorical(y: Any) -> bool:
    if isinstance(y, np.ndarray):
        return False
    if isinstance(series := nw.from_native(y, series_only=True, pass_through=True), nw.Series):
        return series.dtype in (nw.Categorical, nw.Enum)
    return hasattr(y, "categories")  # pandas' own, outside a series


def named_terms(terms: Terms, names: Array) -> Terms:
    """A matrix's terms under the names of the frame that it was, unless those would be ambiguous."""
    if len({"Intercept", *names}) <= terms.size:
        return terms
    return Terms(tuple(map(Term.numeric, names.tolist())), terms.size)


def read_for_training(X: Any, y: Factor) -> Batch:
    table = None if isinstance(X, np.ndarray) else as_table(X)
    batch = read_for_fitting(X, {"y": y}, Request(features=None if table is None else table.names))
    if not isinstance(batch.predictors, dict):
        return batch
    columns = {name: as_predictor(_numbers_if_possible(column), name) for name, column in batch.predictors.items()}
    return replace(batch, predictors=columns)


def read_for_model(X: Any, request: Request) -> Batch:
    batch = read_batch(X, {}, request)
    if not isinstance(batch.predictors, dict):
        return batch
    numeric = batch.predictors.keys() - set(request.categorical)
    converted = {name: _numbers_if_possible(batch.predictors[name]) for name in numeric}
    return replace(batch, predictors=batch.predictors | converted)


def _numbers_if_possible(column: Column) -> Column:
    if not isinstance(column, Factor):
        return column
    # Unused categories count too, so that a fold which lacks the level "3+" is read as the others are.
    if not all(map(reads_as_number, column.levels)):
        return column
    return np.asarray(np.array([*map(float, column.levels), np.nan])[column.codes])  # code -1 is a missing value
