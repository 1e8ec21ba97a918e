"""Arrays, sparse matrices and GPU arrays as a `Design`, copied only where they must be."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from .. import backends
from ..backends.arrays import Array, Columns, Matrix
from ..backends.rows import Design
from .columns import stands_for_missing
from .vectors import has_masked_cells, is_on_device, without_torch_extras


def read_matrix(X: Any) -> Design:
    X = without_torch_extras(X)
    if "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(X):
        return _read_sparse(X)
    return Design(_read_device_array(X) if is_on_device(X) else _read_dense(X))


def _read_device_array(X: Any) -> Array | Matrix:
    backends.load("cuda")  # it says what is missing, where the import would not
    from ..backends.numba_cuda.foreign import adopt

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
    if has_masked_cells(X):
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
