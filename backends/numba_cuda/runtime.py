"""The one place that imports CUDA, and what is known of the card."""

from __future__ import annotations

import math
import threading
from functools import cache
from typing import Any

import numpy as np
from numba import config

if not hasattr(np, "row_stack"):  # NumPy 2.5 removed it, and numba-cuda compiles nothing without it
    np.row_stack = np.vstack  # type: ignore[attr-defined,unused-ignore]

from numba import cuda

__all__ = ["cuda"]

SIMULATED = bool(config.ENABLE_CUDASIM)
#: In a block; the square of a power of two. The simulator runs each as a Python thread.
THREADS = 4 if SIMULATED else 256
#: Of a block whose threads stand in a square.
SIDE = math.isqrt(THREADS)


class _SimulatedCuda:
    """Stands for `cuda` in the simulator: the running kernel's module in its threads, and the real one elsewhere.

    Numba's own simulator instead swaps the real one out of a module's globals while a helper from that module runs.
    The first thread to return swaps it back, under the feet of the others. It leaves this object alone.
    """

    def __getattr__(self, name: str) -> Any:
        from numba import cuda
        from numba.cuda.simulator.kernel import BlockThread, _get_kernel_context

        return getattr(_get_kernel_context() if isinstance(threading.current_thread(), BlockThread) else cuda, name)


if SIMULATED:
    cuda = _SimulatedCuda()


def current_card() -> int:
    return 0 if SIMULATED else int(cuda.get_current_device().id)


def card_of(array: Any) -> int:
    if SIMULATED or not array.size:
        return current_card()
    from cuda.bindings.driver import CUpointer_attribute

    attribute = CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(cuda.cudadrv.driver.driver.cuPointerGetAttribute(attribute, array.__cuda_array_interface__["data"][0]))


@cache
def multiprocessors(card: int) -> int:
    return int(cuda.gpus[card].MULTIPROCESSOR_COUNT)


@cache
def tensor_generation(card: int) -> int:
    """The card's generation if it has tensor cores for float64, as those for data centres do since the A100; or 0."""
    if SIMULATED or cuda.gpus[card].SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO != 2:
        return 0
    generation = int(cuda.gpus[card].compute_capability[0])
    return generation if generation >= 8 else 0


def free_bytes() -> float:
    return float(cuda.current_context().get_memory_info().free)
