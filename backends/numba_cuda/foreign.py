"""Arrays that CuPy, PyTorch or another library has put on the device."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import float64, int64

from ..arrays import ALL, Array
from .compiler import Kernel
from .matrix import DeviceMatrix
from .memory import allocate, download
from .runtime import card_of, cuda, current_card

_NO_BYTE = 255  # stands for a value that is not a whole number from 0 to 254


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


def as_bytes(foreign: Any) -> Array | None:
    """A vector of small whole numbers, such as labels, on the host. None for any other array.

    Millions of int64 labels take longer to copy and read than X takes to fit.
    """
    array = _wrapped(foreign)
    if array.ndim != 1 or not array.size or array.dtype.kind not in "iuf" or card_of(array) != current_card():
        return None
    narrow(array, narrowed := allocate(array.shape, np.uint8))
    values = download(narrowed)
    return None if values.max() == _NO_BYTE else values


def fetched(foreign: Any) -> Array:
    return download(_wrapped(foreign))


def _wrapped(foreign: Any) -> Any:
    """PyTorch does not say which stream is writing an array, so this waits for them all."""
    array = cuda.from_cuda_array_interface({**foreign.__cuda_array_interface__, "stream": None}, owner=foreign)
    cuda.synchronize()
    return array


@Kernel
def narrow(values: Any, out: Any) -> None:
    for place in range(int64(cuda.grid(1)), out.size, int64(cuda.gridsize(1))):
        value = float64(values[place])
        out[place] = int64(value) if 0 <= value < _NO_BYTE and value == int64(value) else _NO_BYTE
