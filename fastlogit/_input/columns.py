"""One column of input, whatever held it: numbers, or a `Factor` of labels."""

from __future__ import annotations

import datetime
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from .._errors import listing
from ..backends.rows import Array, Index

_RUN = 1 << 15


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
        if len(self.levels) <= 4:
            return np.array([np.count_nonzero(self.codes == code) for code in range(len(self.levels))], int)
        runs = np.array_split(self.codes, 1 + len(self) // (_RUN + 8 * len(self.levels)))  # each stays in cache
        counts = (np.bincount(np.add(run, 1, dtype=np.intp), minlength=len(self.levels) + 1) for run in runs)
        return np.asarray(sum(counts))[1:]


Column: TypeAlias = Array | Factor


def is_missing(column: Column) -> Array:
    return column.codes < 0 if isinstance(column, Factor) else np.isnan(column)


def read_vector(values: Any, name: str) -> Column:
    """A list, an array on the host or a GPU, or any table library's series."""
    if isinstance(values, Factor):
        return values
    if not isinstance(values, np.ndarray | list | tuple):
        from .tables import as_series, read_series

        if (series := as_series(values)) is not None:
            return read_series(series, name)
        values = _to_host(values)
    array = _as_array(values, name)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        raise ValueError(f"{name} must have one value a row, but its shape is {array.shape}")
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.kind in "US":
        levels, codes = _distinct(array)
        return Factor(levels.astype(str).tolist(), codes)
    if array.dtype.kind not in "OT":
        raise ValueError(f"{name} has dtype {array.dtype}, which is neither real numbers nor labels")
    return _from_objects(array.tolist())


def _to_host(values: Any) -> Any:
    if "pandas" in sys.modules and isinstance(values, sys.modules["pandas"].api.extensions.ExtensionArray):
        return np.asarray(values, object)
    if not hasattr(values, "detach") and not hasattr(values, "__cuda_array_interface__"):
        return values
    if hasattr(values, "detach"):  # PyTorch
        return values.detach().cpu().numpy()
    return values.copy_to_host() if hasattr(values, "copy_to_host") else values.get()  # Numba, CuPy


def _as_array(values: Any, name: str) -> Array:
    if isinstance(values, np.ndarray) and type(values) is not np.ndarray and np.ma.is_masked(values):
        return np.where(np.ma.getmaskarray(values), np.array(None), np.asarray(values, object))
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} must have one value a row: {error}") from None
    # NumPy would turn the NaN in a list of strings into the string "nan".
    return np.asarray(values, object) if array.dtype.kind == "U" and isinstance(values, list | tuple) else array


def _from_objects(values: list[Any]) -> Factor:
    positions: dict[Any, int] = {}
    codes = np.array([positions.setdefault(value, len(positions)) for value in values], np.int32)
    present = np.array([not stands_for_missing(level) for level in positions], bool)
    levels = [plain(level) for level, keep in zip(positions, present, strict=True) if keep]
    return Factor(levels, np.where(present, np.cumsum(present) - 1, -1)[codes])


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
    levels, codes = _distinct(column)
    if levels.size and levels[-1] != levels[-1]:  # NaN sorts last
        levels, codes = levels[:-1], np.where(codes == levels.size - 1, -1, codes)
    return Factor(levels.tolist(), codes)


def _distinct(values: Array) -> tuple[Array, Array]:
    """``np.unique`` with its inverse, but without the sort when there are just two values."""
    if values.size:
        differs = values != values[0]
        other = differs.argmax()
        if differs[other] and np.count_nonzero(values == values[other]) == np.count_nonzero(differs):
            return values[[0, other]], differs.view(np.int8)
    levels, codes = np.unique(values, return_inverse=True)
    return levels, codes


def as_numbers(column: Column, name: str) -> Array:
    """float64, with NaN where a value is missing."""
    if not isinstance(column, Factor):
        return np.ascontiguousarray(column, np.float64)
    used = [level for level, count in zip(column.levels, column.counts(), strict=True) if count]
    if words := [level for level in used if not isinstance(level, Real)]:
        strays = [word for word in words if not reads_as_number(word)] or words
        raise ValueError(f"{name} must be numeric, but holds text: {listing(map(repr, strays), 3)}")
    return np.array([*(level if isinstance(level, Real) else np.nan for level in column.levels), np.nan])[column.codes]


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
    spelled = {_meaning(label): place for label, place in places.items() if isinstance(label, str)}
    return [
        places[label]
        if label in places
        else places.get(_meaning(label), -1)
        if isinstance(label, str)
        else spelled.get(label, -1)
        for label in labels
    ]


def _meaning(text: str) -> Any:
    return float(text) if reads_as_number(text) else {"true": True, "false": False}.get(text.lower(), text)


def natural_order(levels: list[Any]) -> list[Any]:
    """Sorted, and by value if they all spell numbers."""
    return sorted(levels, key=float if all(map(reads_as_number, levels)) else str)


def is_time(value: Any) -> bool:
    return isinstance(value, datetime.date | datetime.time | datetime.timedelta | np.datetime64)
