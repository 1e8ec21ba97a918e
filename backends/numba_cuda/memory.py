"""Memory on the device, and copies to and from it."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from ..arrays import Array
from ..protocol import BackendError
from .runtime import SIMULATED, cuda, free_bytes


def allocate(shape: tuple[int, ...], dtype: Any = np.float64, order: str = "C") -> Any:
    try:
        return cuda.device_array(shape, dtype, order=order)
    except Exception as error:  # the class that reports it differs between numba-cuda's versions
        if "OUT_OF_MEMORY" not in str(error):
            raise
        needed = np.prod(shape, dtype=float) * np.dtype(dtype).itemsize
        raise BackendError(
            f"backend 'cuda' needs {needed / 1e9:.2f} GB more GPU memory and {free_bytes() / 1e9:.2f} GB is free; "
            "pass float32 data, stream it with fastlogit.scan, or use backend='numba'"
        ) from error


@cache
def nothing(dtype: Any = np.float64) -> Any:
    """An empty vector, which a kernel takes for an argument that is left out."""
    return allocate((0,), dtype)


def upload(array: Array, into: Any = None) -> Any:
    """``into`` must be contiguous, with the array's size, dtype and order."""
    if not array.flags.forc:
        array = np.ascontiguousarray(array)
    if into is None:
        into = allocate(array.shape, array.dtype, "C" if array.flags.c_contiguous else "F")
    if array.size:
        _send(array, into)
    return into


def download(array: Any) -> Array:
    """Waits for every kernel launched so far."""
    return np.asarray(array.copy_to_host())


def _send(array: Array, into: Any) -> None:
    if SIMULATED:
        into.copy_to_device(array)
    else:  # the checks in `copy_to_device` take ten times as long as copying the coefficients
        cuda.cudadrv.driver.host_to_device(into, array.ctypes.data, array.nbytes)
