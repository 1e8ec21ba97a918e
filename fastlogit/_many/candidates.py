"""The candidates of a screen, read a few at a time, so that a large integer array is never widened as a whole."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._errors import option
from .._input.arrays import float_type, read_matrix
from .._input.batch import Request, as_table
from .._input.columns import Column, Factor
from .._input.files import Scan
from .._input.joined import read_whole
from .._input.sources import column_names, is_partitioned
from ..backends.arrays import Array
from ..backends.rows import Design


class Candidates(NamedTuple):
    names: list[str]
    n_rows: int
    #: Some adjacent ones, as (candidates, rows) in any real dtype and order. A missing value is NaN.
    read: Callable[[slice], Array]

    @classmethod
    def of(cls, given: Any, taken: Sequence[str]) -> Candidates:
        """Of a table, every column but those that are ``taken``."""
        if isinstance(given, np.ndarray) and given.ndim == 2 and given.dtype.kind != "O":
            float_type(given.dtype)  # which refuses what is not numbers
            return cls(_numbered(given.shape[1]), len(given), lambda run: _unmasked(given[:, run]).T)
        if not is_partitioned(given) and as_table(given) is None:
            return _of_design(read_matrix(given), given.tocsc() if hasattr(given, "tocsc") else None)
        names = [name for name in column_names(given, taken)[1] if name not in taken]
        batch = read_whole(given, {}, Request(listed=names or None, missing="drop"))
        if isinstance(batch.predictors, Design):
            return _of_design(batch.predictors, None)
        remedy = f"leave it out with {option('ignore')}" if isinstance(given, Scan) else "drop it"
        columns = [_numbers(batch.predictors[name], name, remedy) for name in names]
        return cls(names, batch.n_rows, lambda run: np.array(columns[run]))


def _numbers(column: Column, name: str, remedy: str) -> Array:
    """A column with no value at all may have been read as a factor."""
    if isinstance(column, Factor) and column.levels:
        raise ValueError(
            f"candidates must be numbers, but column {name!r} has categories; make it a covariate, or {remedy}"
        )
    return np.full(len(column), np.nan) if isinstance(column, Factor) else column


def _numbered(count: int) -> list[str]:
    return [f"x{column}" for column in range(count)]


def _unmasked(cells: Array) -> Array:
    """Rows of a C-ordered array lie far apart, so they are gathered before they are turned."""
    if np.ma.is_masked(cells):
        return np.where(np.ma.getmaskarray(cells), np.nan, np.asarray(cells))
    return np.array(cells, order="K") if cells.strides[0] > cells.strides[1] else np.asarray(cells)


def _of_design(design: Design, by_columns: Any) -> Candidates:
    def read(run: slice) -> Array:
        if by_columns is not None:
            return np.asarray(by_columns[:, run].toarray().T)
        return np.asarray(design.select(1 + np.r_[run]).dense).T

    return Candidates(_numbered(design.width - 1), design.n_rows, read)
