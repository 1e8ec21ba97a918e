"""Reading a per-row argument, such as ``y``, into a column."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from .. import backends
from ..backends.arrays import Array
from .columns import LARGEST_WHOLE, Column, Factor, distinct, factor_of_objects, plain, times_as_labels
from .dask_order import in_fixed_order, is_dask


def read_vector(values: Any, name: str, as_labels: bool = False) -> Column:
    """A list, an array on the host or a GPU, or any table library's series."""
    if isinstance(values, Factor):
        return values
    if not isinstance(values, np.ndarray | list | tuple):
        from .tables import as_series, read_series

        if (series := as_series(values)) is not None:
            return read_series(series, name, as_labels)
        is_extension = _is_instance(values, "pandas.api.extensions", "ExtensionArray")
        values = np.asarray(values, object) if is_extension else on_host(values)
    array = _as_array(values, name)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        raise ValueError(f"{name} must have one value a row, but its shape is {array.shape}")
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.kind in "mM" and as_labels:
        return times_as_labels(array)
    if array.dtype.kind in "US":
        levels, codes = distinct(array)
        return Factor([*map(plain, levels.tolist())], codes)
    if array.dtype.kind not in "OT":
        raise ValueError(f"{name} has dtype {array.dtype}, which is neither real numbers nor labels")
    return factor_of_objects(array.tolist(), as_labels)


def read_for_device(values: Any, name: str, as_labels: bool = False) -> Any:
    """As `read_vector`, for an X that is on a GPU. Numbers stay there, or go there, as a `DeviceVector`."""
    backends.load("cuda")  # it says what is missing, where the import would not
    from ..backends.numba_cuda.foreign import adopt_vector

    values = without_torch_extras(values)
    if is_on_device(values) and (vector := adopt_vector(values)) is not None:
        return vector
    column = read_vector(values, name, as_labels)
    return column if isinstance(column, Factor) or (vector := adopt_vector(column)) is None else vector


def is_on_device(values: Any) -> bool:
    return hasattr(values, "__cuda_array_interface__")


def has_masked_cells(values: Any) -> bool:
    """A plain array is ruled out first, since the first use of ``np.ma`` imports it."""
    return isinstance(values, np.ndarray) and type(values) is not np.ndarray and np.ma.is_masked(values)


def without_torch_extras(values: Any) -> Any:
    """A tensor will not show its memory while it tracks gradients, and only PyTorch can read its bfloat16."""
    if not _is_instance(values, "torch", "Tensor"):
        return values
    return values.detach().float() if values.is_floating_point() and values.element_size() < 4 else values.detach()


def on_host(values: Any) -> Any:
    """A tensor, a GPU array or a Dask collection as values in memory, and anything else as it is."""
    if is_dask(values):
        return in_fixed_order(values, "y or another per-row argument").compute()
    if _is_instance(values, "torch", "Tensor"):
        return without_torch_extras(values).cpu().numpy()
    if _is_instance(values, "cupy", "ndarray"):
        return values.get()
    if not is_on_device(values):
        return values
    backends.load("cuda")  # it says what is missing, where the import would not
    from ..backends.numba_cuda.foreign import copied_to_host

    return copied_to_host(values)


def _is_instance(values: Any, module: str, name: str) -> bool:
    """Without importing the module."""
    return module in sys.modules and isinstance(values, getattr(sys.modules[module], name, ()))


def _as_array(values: Any, name: str) -> Array:
    if has_masked_cells(values):
        return np.where(np.ma.getmaskarray(values), np.array(None), np.asarray(values, object))
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} must have one value a row: {error}") from None
    return np.asarray(values, object) if isinstance(values, list | tuple) and _may_be_altered(array) else array


def _may_be_altered(array: Array) -> bool:
    """Given a list, NumPy turns a NaN among strings into "nan", and long whole numbers beside a NaN into floats."""
    return array.dtype.kind in "US" or (array.dtype.kind == "f" and bool((np.abs(array) >= LARGEST_WHOLE).any()))
