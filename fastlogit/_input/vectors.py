"""Reading a per-row argument, such as ``y``, into a column."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from ..backends.arrays import Array
from .columns import Column, Factor, distinct, factor_from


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
        levels, codes = distinct(array)
        return Factor(levels.astype(str).tolist(), codes)
    if array.dtype.kind not in "OT":
        raise ValueError(f"{name} has dtype {array.dtype}, which is neither real numbers nor labels")
    return _from_objects(array.tolist())


def _to_host(values: Any) -> Any:
    if "pandas" in sys.modules and isinstance(values, sys.modules["pandas"].api.extensions.ExtensionArray):
        return np.asarray(values, object)
    if hasattr(values, "detach"):  # PyTorch
        return values.detach().cpu().numpy()
    if hasattr(values, "__cuda_array_interface__"):
        return values.copy_to_host() if hasattr(values, "copy_to_host") else values.get()  # Numba, CuPy
    return values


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
    return factor_from(list(positions), codes)
