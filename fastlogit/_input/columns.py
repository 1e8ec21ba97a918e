"""One column of input, whatever held it: numbers, or a `Factor` of labels."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from .._errors import UnusableColumn, listing
from ..backends.arrays import Array, Index

_RUN = 1 << 15  # codes counted at once, so that they stay in cache
_FEW_LEVELS = 4  # up to here, a comparison for each level is quicker than `np.bincount`


@dataclass(frozen=True)
class Factor:
    levels: list[Any]
    codes: Array  # each row's position in `levels`, or -1 where the value is missing
    declared: bool = False  # the levels and their order come from a categorical dtype

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Index) -> Factor:
        return replace(self, codes=self.codes[rows])

    def is_level(self, level: Any) -> Array:
        return np.asarray(self.codes == self.levels.index(level)) if level in self.levels else np.zeros(len(self), bool)

    def counts(self) -> Array:
        """The rows at each level."""
        if len(self.levels) <= _FEW_LEVELS:
            return np.array([np.count_nonzero(self.codes == code) for code in range(len(self.levels))], int)
        # Each run makes an array of counts, so it must be several times as long as that.
        runs = np.array_split(self.codes, 1 + len(self) // (_RUN + 8 * len(self.levels)))
        counts = (np.bincount(np.add(run, 1, dtype=np.intp), minlength=len(self.levels) + 1) for run in runs)
        return np.asarray(sum(counts))[1:]


Column: TypeAlias = Array | Factor


def is_missing(column: Column) -> Array:
    return column.codes < 0 if isinstance(column, Factor) else np.isnan(column)


def is_zero_or_one(column: Column) -> bool:
    """Whether every value that is not missing is 0 or 1. For most columns the first value settles it."""
    if isinstance(column, Factor):
        return all(level in (0, 1) for level in column.levels)
    if column.size and (first := column.item(0)) not in (0, 1) and first == first:
        return False
    if column.dtype.kind != "f":
        return column.min(initial=0) == 0 and column.max(initial=0) <= 1
    others = column.size - np.count_nonzero(column == 0) - np.count_nonzero(column == 1)
    return bool(not others or others == np.count_nonzero(np.isnan(column)))


def factor_from(values: list[Any], codes: Array, *, sort: bool = False) -> Factor:
    """``codes`` are positions in ``values``, or -1. The values may repeat, or stand for a missing one."""
    labels = [None if stands_for_missing(value) else plain(value) for value in values]
    levels = [label for label in dict.fromkeys(labels) if label is not None]
    levels = natural_order(levels) if sort else levels
    places = {level: place for place, level in enumerate(levels)}
    return Factor(levels, np.array([*(places.get(label, -1) for label in labels), -1], np.int32)[codes])


def stands_for_missing(value: Any) -> bool:
    if value is None or ("pandas" in sys.modules and value is sys.modules["pandas"].NA):
        return True
    return bool(value != value)  # NaN


def plain(level: Any) -> Any:
    """A level as a value that JSON can hold. Intervals, dates and the like go by their text."""
    if isinstance(level, np.generic) and level.dtype.kind in "biufU":
        return level.item()
    if isinstance(level, bytes):
        return level.decode()
    if isinstance(level, Decimal):
        return float(level)
    if isinstance(level, float) and math.isinf(level):
        return str(level)
    return level if type(level) in (str, int, float, bool) else str(level)


def as_factor(column: Column) -> Factor:
    if isinstance(column, Factor):
        return column
    levels, codes = distinct(column)
    if levels.size and levels[-1] != levels[-1]:  # NaN sorts last
        levels, codes = levels[:-1], np.where(codes == levels.size - 1, -1, codes)
    return Factor(levels.tolist(), codes)


def distinct(values: Array) -> tuple[Array, Array]:
    """``np.unique`` with its inverse, but with no sort for just two values, or for many small whole numbers."""
    if values.size:
        differs = values != values[0]
        other = differs.argmax()
        if differs[other] and np.count_nonzero(values == values[other]) == np.count_nonzero(differs):
            return values[[0, other]], differs.view(np.int8)
    if values.size > _RUN and values.dtype.kind in "iuf" and (counted := _distinct_codes(values)):
        return counted
    levels, codes = np.unique(values, return_inverse=True)
    return levels, codes


def _distinct_codes(values: Array) -> tuple[Array, Array] | None:
    """`distinct` by a lookup table. None unless all are whole, and smaller in size than the number of values."""
    least, most = float(values.min()), float(values.max())
    if not -values.size < least <= most < values.size or (
        values.dtype.kind == "f" and (values != np.rint(values)).any()
    ):
        return None
    codes, is_present = np.empty(values.size, np.int32), np.zeros(int(most - least) + 1, bool)
    runs = [slice(start, start + _RUN) for start in range(0, values.size, _RUN)]
    for run in runs:
        is_present[values[run].astype(np.intp) - int(least)] = True
    places = np.cumsum(is_present, dtype=np.int32) - 1
    for run in runs:
        codes[run] = places.take(values[run].astype(np.intp) - int(least))
    levels = (np.flatnonzero(is_present) + int(least)).astype(values.dtype)
    return levels, codes


def times_as_labels(times: Array) -> Factor:
    """Dates and times can be labels, though they cannot be numbers. Each goes by its ISO text."""
    levels, codes = np.unique(times.astype("datetime64[us]"), return_inverse=True)
    return factor_from([None if one == "NaT" else one for one in np.datetime_as_string(levels, "auto").tolist()], codes)


def as_numbers(column: Column, name: str) -> Array:
    """float64, with NaN where a value is missing."""
    if not isinstance(column, Factor):
        return np.ascontiguousarray(column, np.float64)
    used = [level for level, count in zip(column.levels, column.counts(), strict=True) if count]
    if words := [level for level in used if not isinstance(level, Real)]:
        strays = [word for word in words if not reads_as_number(word)] or words
        raise ValueError(f"{name} must be numeric, but holds text: {listing(map(repr, strays), 3)}")
    return np.array([*(level if isinstance(level, Real) else np.nan for level in column.levels), np.nan])[column.codes]


def time_error(name: str) -> UnusableColumn:
    return UnusableColumn(f"{name} holds dates or times; turn it into a number (days since a start, say)")


def reads_as_number(text: Any) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return "_" not in str(text)  # Python alone reads the age band 18_24 as a number


def match(labels: Sequence[Any], known: Sequence[Any]) -> list[int]:
    """Each label's position among the known ones, or -1.

    Text matches text exactly. Since files and command lines have only text, it also matches the
    number or boolean that it spells.
    """
    places = {label: place for place, label in enumerate(known)}
    if places.keys() >= set(labels):
        return [places[label] for label in labels]
    spelled = {_meaning(label): place for label, place in places.items() if isinstance(label, str)}

    def find(label: Any) -> int:
        return places.get(_meaning(label), -1) if isinstance(label, str) else spelled.get(label, -1)

    return [places[label] if label in places else find(label) for label in labels]


def _meaning(text: str) -> Any:
    return float(text) if reads_as_number(text) else {"true": True, "false": False}.get(text.lower(), text)


def natural_order(levels: list[Any]) -> list[Any]:
    """Sorted, and by value if they all spell numbers."""
    return sorted(levels, key=float if all(map(reads_as_number, levels)) else str)
