"""The one place that imports CUDA, sizes launches, and moves memory to and from the device."""

from __future__ import annotations

import math
import sys
from functools import cache
from typing import Any

import numpy as np
from numba import config

from ..arrays import Array
from ..protocol import BackendError

if not hasattr(np, "row_stack"):  # NumPy 2.5 removed it, and numba-cuda compiles nothing without it
    np.row_stack = np.vstack  # type: ignore[attr-defined,unused-ignore]

from numba import cuda

__all__ = ["SIMULATED", "THREADS", "allocate", "cuda", "download", "free_bytes", "launch", "most_blocks", "upload"]

SIMULATED = bool(config.ENABLE_CUDASIM)
#: In a block; the square of a power of two. The simulator runs each as a Python thread.
THREADS = 4 if SIMULATED else 256
# What a kernel gets unless it asks for more. Shared memory is sized at launch because the simulator's threads
# race to allocate an array of fixed size, and can each end up with their own.
_SHARED_BYTES = 8 * 2 * 16 * (4 * math.isqrt(THREADS) + 1)


@cache
def most_blocks() -> int:
    """Enough to fill the card, and the 128 below which Numba warns. Kernels stride over the rest of their work."""
    return 2 if SIMULATED else max(128, 6 * int(cuda.get_current_device().MULTIPROCESSOR_COUNT))


def launch(kernel: Any, *arguments: Any, shared_bytes: int = _SHARED_BYTES) -> None:
    """Every launch has the same shape, which fixes the order of every sum on a given card."""
    configured = kernel[most_blocks(), THREADS, 0, shared_bytes]
    if not SIMULATED:
        configured(*arguments)
        return
    # The simulator polls at each barrier, holding the interpreter for a whole time slice. Short slices save minutes.
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        configured(*arguments)
    finally:
        sys.setswitchinterval(usual)


def free_bytes() -> float:
    return float(cuda.current_context().get_memory_info().free)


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


def upload(array: Array, into: Any = None) -> Any:
    if not array.flags.forc:
        array = np.ascontiguousarray(array)
    if into is None:
        into = allocate(array.shape, array.dtype, "C" if array.flags.c_contiguous else "F")
    if array.size:
        into.copy_to_device(array)
    return into


def download(array: Any) -> Array:
    """Waits for every kernel launched so far."""
    return np.asarray(array.copy_to_host())
