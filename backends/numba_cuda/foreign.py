"""Arrays that CuPy, PyTorch or another library has put on the device."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..arrays import ALL, Array
from .matrix import DeviceMatrix
from .memory import download
from .runtime import card_of, cuda, current_card
from .vectors import CudaVector

_VECTOR_TYPES = [np.dtype(code) for code in "?bhiqBHIQefd"]  # booleans, integers and floats, in the native byte order


def adopt(foreign: Any) -> DeviceMatrix:
    """Where it lies, if it is float32 or float64."""
    array = _wrapped(foreign)
    if (card := card_of(array)) != (current := current_card()):
        raise ValueError(
            f"X is on GPU {card}, but the current one is GPU {current}; move X, or make the call inside "
            f"`with torch.cuda.device({card})`, `cupy.cuda.Device({card})` or `numba.cuda.gpus[{card}]`"
        )
    matrix = DeviceMatrix(array)
    if matrix.dtype.kind not in "biuf":
        raise ValueError(f"X must hold real numbers, but its dtype is {matrix.dtype}")
    if matrix.dtype in (np.float32, np.float64):
        return matrix
    return matrix.gathered(ALL, ALL, np.float32 if matrix.dtype.itemsize <= 2 else np.float64)


def adopt_vector(values: Any) -> CudaVector | None:
    """Real numbers from the host, or from the current card, where they stay. None for anything else."""
    array = values if isinstance(values, np.ndarray) else _wrapped(values)
    if array.ndim != 1 or not array.size or array.dtype not in _VECTOR_TYPES:
        return None
    if isinstance(values, np.ndarray):
        return CudaVector.of(values)
    return CudaVector(array) if card_of(array) == current_card() else None


def copied_to_host(foreign: Any) -> Array:
    return download(_wrapped(foreign))


def _wrapped(foreign: Any) -> Any:
    """PyTorch does not say which stream is writing an array, so this waits for them all."""
    array = cuda.from_cuda_array_interface({**foreign.__cuda_array_interface__, "stream": None}, owner=foreign)
    cuda.synchronize()
    return array
