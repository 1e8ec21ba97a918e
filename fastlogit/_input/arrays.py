"""Arrays, sparse matrices and GPU arrays as columns or a `Design`, copied only where they must be."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from .. import backends
from ..backends.arrays import Array, Columns, Matrix
from ..backends.rows import Design
from .columns import (
    LARGEST_WHOLE,
    Column,
    Factor,
    distinct,
    factor_of_objects,
    plain,
    stands_for_missing,
    times_as_labels,
)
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


def _as_array(values: Any, name: str) -> Array:
    if _has_masked_cells(values):
        return np.where(np.ma.getmaskarray(values), np.array(None), np.asarray(values, object))
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} must have one value a row: {error}") from None
    return np.asarray(values, object) if isinstance(values, list | tuple) and _may_be_altered(array) else array


def _may_be_altered(array: Array) -> bool:
    """Given a list, NumPy turns a NaN among strings into "nan", and long whole numbers beside a NaN into floats."""
    return array.dtype.kind in "US" or (array.dtype.kind == "f" and bool((np.abs(array) >= LARGEST_WHOLE).any()))


def read_for_device(values: Any, name: str, as_labels: bool = False) -> Any:
    """As `read_vector`, for an X that is on a GPU. Numbers stay there, or go there, as a `DeviceVector`."""
    adopt_vector = _cuda_matrix().adopt_vector
    values = without_torch_extras(values)
    if is_on_device(values) and (vector := adopt_vector(values)) is not None:
        return vector
    column = read_vector(values, name, as_labels)
    return column if isinstance(column, Factor) or (vector := adopt_vector(column)) is None else vector


def read_matrix(X: Any) -> Design:
    X = without_torch_extras(X)
    if "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(X):
        return _read_sparse(X)
    return Design(_read_device_array(X) if is_on_device(X) else _read_dense(X))


def _read_device_array(X: Any) -> Array | Matrix:
    adopt = _cuda_matrix().adopt
    _require_two_dimensions(shape := tuple(X.__cuda_array_interface__["shape"]))
    return adopt(X) if all(shape) else np.empty(shape)


def _read_dense(X: Any) -> Array:
    if isinstance(X, str):
        raise ValueError(f"X is the text {X[:80]!r}; to read a file, pass fastlogit.scan(path)")
    if isinstance(X, dict) or (hasattr(X, "to_frame") and hasattr(X, "index")):
        raise ValueError(
            f"X must be a table or a matrix, not a {type(X).__name__}; one row or one column can be a table too"
        )
    try:
        array = np.asarray(X)
    except ValueError as error:
        raise ValueError(f"X must have the same number of values in every row: {error}") from None
    _require_two_dimensions(array.shape)
    if array.dtype.kind == "O":
        try:
            array = np.where(np.vectorize(stands_for_missing, [bool])(array), np.nan, array).astype(np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(f"X must hold numbers ({error}); pass a data frame to use text columns") from None
    if _has_masked_cells(X):
        array = np.where(np.ma.getmaskarray(X), np.nan, array)
    array = array.astype(float_type(array.dtype), copy=False)
    return array if array.flags.aligned else array.copy()


def _read_sparse(X: Any) -> Design:
    from scipy.sparse import csr_array

    _require_two_dimensions(X.shape)
    dtype = float_type(X.dtype)
    if X.format in ("csr", "csc", "bsr"):
        _require_valid_indices(X)
    return Design(np.empty((X.shape[0], 0)), with_dtype(csr_array(X), dtype))


def with_dtype(matrix: Any, dtype: Any) -> Any:
    """A CSR matrix with its values in this type. SciPy's own ``astype`` would first sort every row."""
    if matrix.dtype == dtype:
        return matrix
    return type(matrix)((matrix.data.astype(dtype), matrix.indices, matrix.indptr), matrix.shape)


def _require_valid_indices(X: Any) -> None:
    """SciPy does not check indices on construction, and compiled code would follow them anywhere."""
    limit = X.shape[0] if X.format == "csc" else X.shape[1] // (X.blocksize[1] if X.format == "bsr" else 1)
    starts, indices = X.indptr, X.indices[: X.indptr[-1]]
    ordered = starts[0] == 0 and starts[-1] <= min(len(X.indices), len(X.data)) and (starts[1:] >= starts[:-1]).all()
    if not ordered or (indices.size and indices.view(f"u{indices.itemsize}").max() >= limit):
        raise ValueError("X is a damaged sparse matrix: its indices point outside its shape")


def _require_two_dimensions(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        hint = "; use X.reshape(-1, 1) for one column, or X.reshape(1, -1) for one row" if len(shape) == 1 else ""
        raise ValueError(f"X must have two dimensions, rows by columns, but its shape is {tuple(shape)}{hint}")


def float_type(dtype: np.dtype[Any]) -> type[np.floating[Any]]:
    """The smaller float type that holds every value of this one."""
    if dtype.kind not in "biuf":
        hint = "; pass a data frame to use text columns" if dtype.kind in "UST" else ""
        raise ValueError(f"X must hold real numbers, but its dtype is {dtype}{hint}")
    return np.float32 if dtype.itemsize <= (4 if dtype.kind == "f" else 2) else np.float64


def side_by_side(columns: list[Array], n_rows: int) -> Array | Columns:
    """A table's numeric columns as one dense block, left where they lie if they share a float type."""
    if not columns:
        return np.empty((n_rows, 0))
    dtype = np.result_type(*{float_type(column.dtype) for column in columns})
    first = columns[0]
    if first.strides[0] > first.itemsize and first.dtype == dtype and _are_neighbours(columns):
        strides = (first.strides[0], first.itemsize)
        return np.lib.stride_tricks.as_strided(first, (n_rows, len(columns)), strides, writeable=False)
    return Columns([column.astype(dtype, copy=False) for column in columns])


def _are_neighbours(columns: list[Array]) -> bool:
    """Whether these are adjacent columns of one row-major array, as in a frame that wraps one."""
    first = columns[0]
    return first.flags.aligned and all(
        (column.dtype, column.strides) == (first.dtype, first.strides)
        and column.base is first.base
        and column.ctypes.data == first.ctypes.data + position * first.itemsize
        for position, column in enumerate(columns)
    )


def is_on_device(values: Any) -> bool:
    return hasattr(values, "__cuda_array_interface__")


def on_host(values: Any) -> Any:
    """A tensor, a GPU array or a Dask collection as values in memory, and anything else as it is."""
    if is_dask(values):
        return in_fixed_order(values, "y or another per-row argument").compute()
    if _is_instance(values, "torch", "Tensor"):
        return without_torch_extras(values).cpu().numpy()
    if _is_instance(values, "cupy", "ndarray"):
        return values.get()
    return _cuda_matrix().copied_to_host(values) if is_on_device(values) else values


def without_torch_extras(values: Any) -> Any:
    """A tensor will not show its memory while it tracks gradients, and only PyTorch can read its bfloat16."""
    if not _is_instance(values, "torch", "Tensor"):
        return values
    return values.detach().float() if values.is_floating_point() and values.element_size() < 4 else values.detach()


def _cuda_matrix() -> Any:
    backends.load("cuda")  # it says what is missing, where the import would not
    from ..backends.numba_cuda import matrix

    return matrix


def _is_instance(values: Any, module: str, name: str) -> bool:
    """Without importing the module."""
    return module in sys.modules and isinstance(values, getattr(sys.modules[module], name, ()))


def _has_masked_cells(values: Any) -> bool:
    """A plain array is ruled out first, since the first use of ``np.ma`` imports it."""
    return isinstance(values, np.ndarray) and type(values) is not np.ndarray and np.ma.is_masked(values)
