"""The one place that imports CUDA: what is known of the card, and how kernels are compiled, cached and launched."""

from __future__ import annotations

import math
import sys
import threading
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import config, typeof

from ... import _forks
from ..kernel_cache import cached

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


_FEWEST_BLOCKS = 128  # Numba warns of fewer
_simulating = threading.Lock()  # the simulator keeps the running kernel in a global


def helper(function: Callable[..., Any]) -> Any:
    """A function that only kernels call. It is pasted in, so arguments that are constants stay so."""
    return function if SIMULATED else cuda.jit(function, device=True, forceinline=True)


class CudaKernel:
    """A function that Python launches, compiled once for each kind of data and cached on disk.

    ``resident`` blocks fit a multiprocessor at once, which limits each thread's registers. Just so many are launched,
    and they stride over their work. That fixes the order of every sum on a given card.

    ``shared`` is the float64 cells of shared memory. It is sized at launch, because the simulator's threads race to
    allocate an array of fixed size and can each end up with their own. The function may close over numbers only,
    or the cache would never find it again.
    """

    def __init__(self, function: Any, resident: int = 4, shared: int = THREADS, threads: int = THREADS) -> None:
        self.function, self.resident, self.shared, self.threads = function, resident, shared, threads
        self._launchers: dict[tuple[Any, ...], Callable[..., None]] = {}

    @property
    def blocks(self) -> int:
        return 2 if SIMULATED else max(_FEWEST_BLOCKS, self.resident * multiprocessors(current_card()))

    def __call__(self, *arguments: Any) -> None:
        """Queues the kernel and does not wait for it. Arrays must be on the device."""
        if SIMULATED:
            return self._simulate(arguments)
        kind = (current_card(), *(getattr(one, "_numba_type_", type(one)) for one in arguments))
        if kind not in self._launchers:
            signature = tuple(getattr(one, "_numba_type_", None) or typeof(one) for one in arguments)
            self._launchers[kind] = self.compile(signature)[self.blocks, self.threads, 0, 8 * self.shared]
        return self._launchers[kind](*arguments)

    def compile(self, signature: tuple[Any, ...]) -> Any:
        bounds = (self.threads, self.resident)
        constants = [cell.cell_contents for cell in self.function.__closure__ or ()]

        def build(function: Any, cache: bool) -> Any:
            return cuda.jit(signature, cache=cache, launch_bounds=bounds)(function)

        with _forks.compiling, warnings.catch_warnings(action="ignore"):  # they are meant for a kernel's author
            return cached(self.function, "numba_cuda", (constants, bounds, signature), cuda.jit, build)

    def _simulate(self, arguments: tuple[Any, ...]) -> None:
        # The simulator polls at each barrier, holding the interpreter for a time slice. Short slices save minutes.
        with _simulating:
            usual = sys.getswitchinterval()
            sys.setswitchinterval(1e-6)
            try:
                cuda.jit(self.function)[self.blocks, self.threads, 0, 8 * self.shared](*arguments)
            finally:
                sys.setswitchinterval(usual)
