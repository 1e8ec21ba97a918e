"""``missing="indicate"``: what stands in for a predictor's missing values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from .._errors import UnusableColumn, option
from .._input.batch import Batch
from .._input.columns import Column, Factor, Levels, as_factor, as_numbers, is_missing
from .._input.parts import Parts
from ..backends.arrays import Array


class Fill(NamedTuple):
    """Only a column that had a missing value in training has one, since only then can the model learn what it means."""

    column: str
    value: Any  # a numeric column's mean, or a factor's level for missing values
    is_level: bool

    @property
    def indicator(self) -> str | None:
        """The name of the 0/1 column that marks where a number was missing."""
        return None if self.is_level else f"{self.column}[missing]"


def learn_fills(batches: Parts, columns: Mapping[str, Levels | None], n_rows: int) -> tuple[Fill, ...]:
    numeric = [name for name, levels in columns.items() if levels is None]
    sums = dict(zip(numeric, reduce(add, batches.map(_sums, numeric)), strict=True))
    found = (_mean(name, *sums[name]) if one is None else _level(name, one, n_rows) for name, one in columns.items())
    fills = tuple(fill for fill in found if fill is not None)
    if taken := columns.keys() & {fill.indicator for fill in fills}:
        raise ValueError(f"{option('missing', 'indicate')} needs the name {min(taken)!r}; rename that column")
    return fills


def _sums(batch: Batch, names: list[str]) -> Array:
    """For each column: the weighted sum of its values, their weight, and the number that are missing."""
    assert isinstance(batch.predictors, dict)
    given, sums = batch.weight_with_trials(), np.empty((len(names), 3))
    weight = np.ones(batch.n_rows) if given is None else given
    for place, name in enumerate(names):
        values = as_numbers(batch.predictors[name], f"column {name!r}")
        is_known = ~np.isnan(values)
        known_weight = weight[is_known]
        sums[place] = known_weight @ values[is_known], known_weight.sum(), values.size - known_weight.size
    return sums


def _mean(name: str, total: float, weight: float, n_missing: float) -> Fill | None:
    if not weight:
        raise _blank_error(name)
    return Fill(name, float(total / weight), False) if n_missing else None


def _level(name: str, levels: Levels, n_rows: int) -> Fill | None:
    if not levels.rows.total():
        raise _blank_error(name)
    if levels.rows.total() == n_rows:
        return None
    label = "missing"
    while levels.rows[label]:
        label = f"({label})"
    return Fill(name, label, True)


def _blank_error(name: str) -> UnusableColumn:
    return UnusableColumn(f"column {name!r} has no value for {option('missing', 'indicate')} to go by; fill it in")


def filled(batch: Batch, fills: tuple[Fill, ...]) -> Batch:
    """With their columns filled in, and with the indicators as further columns."""
    if not fills:
        return batch
    assert isinstance(batch.predictors, dict)
    columns = dict(batch.predictors)
    for fill in fills:
        given = batch.predictors[fill.column]
        column = as_factor(given) if fill.is_level else as_numbers(given, f"column {fill.column!r}")
        is_gap = is_missing(column)
        columns[fill.column] = _with_value(column, is_gap, fill.value) if is_gap.any() else column
        if fill.indicator:
            columns[fill.indicator] = is_gap
    return replace(batch, predictors=columns)


def _with_value(column: Column, is_gap: Array, value: Any) -> Column:
    if not isinstance(column, Factor):
        return np.where(is_gap, value, column)
    levels = list(dict.fromkeys([*column.levels, value]))
    return Factor(levels, np.where(is_gap, np.int32(levels.index(value)), column.codes))


def left_missing(fills: tuple[Fill, ...], columns: tuple[str, ...]) -> tuple[Fill, ...]:
    """Fills that leave the gaps in these numeric columns as they are."""
    return tuple(fill._replace(value=np.nan) if fill.column in columns else fill for fill in fills)
