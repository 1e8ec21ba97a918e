"""Reading pandas, Polars and Arrow tables into columns."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from decimal import Decimal
from numbers import Real
from typing import Any

import narwhals as nw
import numpy as np

from .._errors import UnusableColumn, listing
from .columns import (
    TIME,
    Column,
    Factor,
    as_factor,
    as_numbers,
    factor_from,
    factor_of_objects,
    plain,
    rounded_decimals,
    time_error,
    times_as_labels,
)

_NESTED = "holds lists, records or other objects; give each field a column"
_BEYOND_NUMPY = (nw.Decimal, nw.Int128, nw.UInt128, nw.Binary, nw.Time, nw.Object)


class Table:
    """A table's columns by name. Names are text, whatever pandas allowed them to be."""

    def __init__(self, frame: Any) -> None:
        self._frame = frame
        self._keys = {str(key): key for key in frame.columns}
        _require_distinct([str(key) for key in frame.columns])
        self.names = list(self._keys)
        self.n_rows = len(frame)

    def column(self, name: str, as_labels: bool = False) -> Column:
        column = read_series(self._frame.get_column(self._keys[name]), f"column {name!r}", as_labels)
        marks = self._frame.to_native().field(name).metadata if self._frame.implementation.is_pyarrow() else None
        # Polars orders its Categorical by text. The dictionary that it exports is only in order of appearance.
        if isinstance(column, Factor) and any(mark.startswith(b"_PL_CATEGORICAL") for mark in marks or ()):
            return replace(column, declared=False)
        return column

    def lost_orders(self) -> dict[str, bool]:
        """As `arrow.lost_orders`, for a table that was read from Parquet."""
        if not self._frame.implementation.is_pyarrow():
            return {}
        from .arrow import lost_orders

        schema = self._frame.to_native().schema
        return {name: is_text for name, is_text in lost_orders(schema).items() if name in self._keys}

    def require_aligned(self, values: Any, name: str, own_name: str = "X") -> None:
        """pandas would match these rows by label and we by position, so the two must agree."""
        if nw.dependencies.is_pandas_series(values) or nw.dependencies.is_pandas_dataframe(values):
            index = nw.maybe_get_index(self._frame)
            if index is not None and len(index) == len(values) and not index.equals(values.index):
                raise ValueError(
                    f"the index of {name} differs from the index of {own_name}, so their rows may not match; "
                    f"use {name}.loc[{own_name}.index] to match by label, or {name}.to_numpy() to match by position"
                )


def as_table(X: Any) -> Table | None:
    if nw.dependencies.is_pandas_dataframe(X):
        _require_distinct(list(X.columns))
    elif type(X).__name__ == "RecordBatch":
        X = nw.dependencies.get_pyarrow().Table.from_batches([X])
    if nw.dependencies.is_pyarrow_table(X):
        _require_distinct(X.column_names)
    frame = nw.from_native(_with_categories(X), pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise ValueError("X is a lazy table; collect it first, or use fastlogit.scan for files larger than memory")
    return Table(frame) if isinstance(frame, nw.DataFrame) else None


def _with_categories(X: Any) -> Any:
    if not nw.dependencies.is_pyarrow_table(X):
        return X
    from .arrow import with_pandas_categories

    return with_pandas_categories(X)


def _require_distinct(names: list[Any]) -> None:
    if len(set(names)) < len(names):
        repeated = [name for name, count in Counter(names).items() if count > 1]
        raise ValueError(f"X has duplicate column names: {listing(map(repr, repeated))}; rename or drop them")


def as_series(values: Any) -> Any:
    """A narwhals series if this is a series or a table of one column, else None."""
    pyarrow = nw.dependencies.get_pyarrow()
    if pyarrow is not None and isinstance(values, pyarrow.Array):
        values = pyarrow.chunked_array([values])
    elif getattr(getattr(values, "dtype", None), "name", None) == "category":  # a pandas Categorical or its index
        values = nw.dependencies.get_pandas().Series(values)
    found = nw.from_native(_with_categories(values), allow_series=True, pass_through=True)
    if isinstance(found, nw.DataFrame) and len(found.columns) == 1:
        return found.get_column(found.columns[0])
    return found if isinstance(found, nw.Series) else None


def read_series(series: Any, name: str, as_labels: bool = False) -> Column:
    """With ``as_labels`` the values need only be told apart, so they keep every digit, and may be times or keys."""
    native = series.to_native()
    stored = getattr(native, "dtype", None)
    if isinstance(stored, np.dtype) and stored.kind in "biuf":
        return np.asarray(native)
    if hasattr(stored, "pyarrow_dtype"):
        series = nw.from_native(native.array.__arrow_array__(), series_only=True)
    if series.implementation.is_pyarrow():
        from .arrow import in_plain_layout, is_from_pandas

        values = in_plain_layout(series.to_native(), keep_decimals=as_labels)
        values = values.to_pandas() if as_labels and is_from_pandas(values.type) else values
        series = nw.from_native(values, series_only=True)
    if as_labels and series.dtype in (nw.Date, nw.Datetime, nw.Duration):
        return times_as_labels(np.asarray(series.to_numpy(), "datetime64[D]" if series.dtype == nw.Date else None))
    if as_labels and not series.implementation.is_pandas() and series.dtype in _BEYOND_NUMPY:
        return _read_wide_labels(series, name)
    return _read_by_dtype(series, name, as_labels)


def _read_wide_labels(series: Any, name: str) -> Factor:
    if series.implementation.is_pyarrow():
        from .arrow import read_labels

        return read_labels(series.to_native(), name, as_labels=True)
    native = series.to_native()
    if series.dtype == nw.Object:
        return factor_of_objects(native.to_list())
    ranks = native.rank("dense").cast(int).fill_null(0).to_numpy()
    return factor_from(native.drop_nulls().unique().sort().to_list(), ranks - 1)


def _read_by_dtype(series: Any, name: str, as_labels: bool) -> Column:
    native, dtype = series.to_native(), series.dtype
    if dtype.is_temporal():
        raise time_error(name)
    if dtype.is_nested() or (dtype == nw.Object and not series.implementation.is_pandas()):
        raise UnusableColumn(f"{name} {_NESTED}")
    is_objects = series.implementation.is_pandas() and native.dtype == object  # whose nulls are slow to count
    if dtype != nw.Categorical and not is_objects and series.null_count() == len(series):
        return Factor([], np.full(len(series), -1, np.int8))
    if dtype.is_numeric() or dtype == nw.Boolean:
        return _read_numbers(series)
    if series.implementation.is_pandas():
        return _read_pandas_labels(native, name, as_labels)
    if series.implementation.is_pyarrow():
        from .arrow import read_labels

        return read_labels(native, name, as_labels)
    return _read_polars_labels(series, name)


def _read_polars_labels(series: Any, name: str) -> Factor:
    try:
        text = series.cast(nw.String)
    except nw.dependencies.get_polars().exceptions.PolarsError:
        raise UnusableColumn(f"{name} has the type {series.to_native().dtype}; convert it to numbers or text") from None
    is_enum = series.dtype == nw.Enum
    levels = list(series.dtype.categories) if is_enum else text.drop_nulls().unique().to_list()
    codes = text.replace_strict(levels, list(range(len(levels))), return_dtype=nw.Int32)
    return Factor(levels, codes.fill_null(-1).to_numpy(), declared=is_enum)


def _read_numbers(series: Any) -> Column:
    if series.dtype.is_float() or series.dtype in (nw.Decimal, nw.Int128, nw.UInt128):
        return np.asarray((series if series.dtype == nw.Float32 else series.cast(nw.Float64)).to_numpy())
    if not series.null_count():
        return np.asarray(series.to_numpy())
    # Through float64, labels would come back as 1.0 where they were 1 or True.
    present = as_factor(np.asarray(series.drop_nulls().to_numpy()))
    codes = np.full(len(series), -1, np.int32)
    codes[~series.is_null().to_numpy()] = present.codes
    return Factor(present.levels, codes)


def _read_pandas_labels(series: Any, name: str, as_labels: bool) -> Column:
    if series.dtype.name == "category":
        return Factor([*map(plain, series.array.categories.tolist())], series.array.codes, declared=True)
    if hasattr(series, "sparse"):
        return np.asarray(series)
    is_sortable = series.dtype.name.startswith(("period", "interval"))
    try:
        codes, distinct = series.factorize(sort=is_sortable)
    except TypeError:
        raise UnusableColumn(f"{name} {_NESTED}") from None
    levels = distinct.tolist()
    if not as_labels:
        _require_numbers_or_text(levels, name)
        levels = rounded_decimals(levels)
    return factor_from(levels, codes, declared=is_sortable)


def _require_numbers_or_text(levels: list[Any], name: str) -> None:
    if any(isinstance(level, TIME | nw.dependencies.get_pandas().Period) for level in levels):
        raise time_error(name)
    if others := [level for level in levels if not isinstance(level, str | Real | Decimal | np.bool_)]:
        raise UnusableColumn(f"{name} holds {others[0]!r}, which is neither a real number nor text; convert it")


def as_predictor(column: Column, name: str) -> Column:
    """Numbers that came as objects, or beside missing values, are numbers all the same."""
    if isinstance(column, Factor) and not column.declared and any(isinstance(level, Real) for level in column.levels):
        return as_numbers(column, f"column {name!r} mixes numbers and text. Make it categorical, or else it")
    return column
