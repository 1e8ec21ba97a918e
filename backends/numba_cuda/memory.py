"""Memory on the device, and copies to and from it."""

from __future__ import annotations

import math
import threading
from functools import cache
from typing import Any

import numpy as np

from .. import threads
from ..arrays import Array
from ..caching import cached_property
from ..protocol import BackendError
from .pool import Pool
from .runtime import SIMULATED, cuda, current_card, free_bytes

# The card reads pinned memory several times as fast as any other. A large upload goes through two such buffers, of
# which the cores fill one while the card reads the other. Pinning them takes as long as uploading a few of them.
_PINNED_BYTES, _WORTH_PINNING, _BYTES_FOR_A_THREAD = 1 << 25, 1 << 26, 1 << 21


class _Kept:
    """What is kept on one card from fit to fit."""

    def __init__(self) -> None:
        self.pool, self.pinning = Pool(lambda size: cuda.device_array(size, np.uint8)), threading.Lock()
        self._witness = cuda.device_array(1)

    @property
    def is_alive(self) -> bool:
        """Not after the user has reset the card, as with ``cuda.close()``, which frees all its memory."""
        try:
            return SIMULATED or bool(self._witness.gpu_data.size)
        except ReferenceError:
            return False

    @cached_property
    def pinned(self) -> Array:
        return np.asarray(cuda.pinned_array((2, _PINNED_BYTES), np.uint8))


_by_card: dict[int, _Kept] = {}


def _kept() -> _Kept:
    if (kept := _by_card.get(card := current_card())) is None or not kept.is_alive:
        kept = _by_card[card] = _Kept()
    return kept


def allocate(shape: tuple[int, ...], dtype: Any = np.float64, order: str = "C") -> Any:
    """From the pool, which is emptied before the card is said to be full."""
    dtype = np.dtype(dtype)
    try:
        return _lent(shape, dtype, order)
    except Exception as error:  # the class that reports it differs between numba-cuda's versions
        if "OUT_OF_MEMORY" not in str(error):
            raise
        if not _kept().pool.idle_bytes:
            raise BackendError(
                f"backend 'cuda' needs {math.prod(shape) * dtype.itemsize / 1e9:.2f} GB more GPU memory and "
                f"{free_bytes() / 1e9:.2f} GB is free; pass float32 data, stream it with fastlogit.scan, "
                "or use backend='numba'"
            ) from error
    _kept().pool.clear()
    return allocate(shape, dtype, order)


def _lent(shape: tuple[int, ...], dtype: np.dtype[Any], order: str) -> Any:
    if SIMULATED or not (size := int(math.prod(shape)) * dtype.itemsize):
        return cuda.device_array(shape, dtype, order=order)
    loan = _kept().pool.lend(size, threading.get_ident())  # a thread may have a stream of its own
    strides = None if order == "C" else (dtype.itemsize, dtype.itemsize * shape[0])
    data = (loan.memory.device_ctypes_pointer.value, False)
    layout = {"shape": shape, "strides": strides, "typestr": dtype.str, "data": data, "version": 3}
    return cuda.from_cuda_array_interface(layout, owner=loan)


@cache
def nothing(dtype: Any = np.float64, ndim: int = 1) -> Any:
    """An empty array, which a kernel takes for an argument that is left out."""
    return allocate((0,) * ndim, dtype)


def upload(array: Array, into: Any = None) -> Any:
    """``into`` must be contiguous, with the array's size, dtype and order."""
    if not array.flags.forc:
        array = np.ascontiguousarray(array)
    if into is None:
        into = allocate(array.shape, array.dtype, "C" if array.flags.c_contiguous else "F")
    assert (into.size, into.dtype) == (array.size, array.dtype)  # nothing else would notice
    if array.size:
        _send(array, into)
    return into


def download(array: Any) -> Array:
    """Waits for every kernel launched so far."""
    return np.asarray(array.copy_to_host())


def _send(array: Array, into: Any) -> None:
    if SIMULATED:
        into.copy_to_device(array)
    elif array.nbytes >= _WORTH_PINNING:
        _send_through_pinned(array.ravel("K").view(np.uint8), into.gpu_data)
    else:  # the checks in `copy_to_device` take ten times as long as copying the coefficients
        cuda.cudadrv.driver.host_to_device(into, array.ctypes.data, array.nbytes)


def _send_through_pinned(source: Array, target: Any) -> None:
    stream, kept = cuda.default_stream(), _kept()
    with kept.pinning:
        try:
            for turn, start in enumerate(range(0, source.size, _PINNED_BYTES)):
                _copy(piece := source[start : start + _PINNED_BYTES], buffer := kept.pinned[turn % 2])
                stream.synchronize()  # which frees the other buffer
                cuda.cudadrv.driver.host_to_device(target.view(start), buffer, piece.size, stream)
        finally:
            stream.synchronize()


def _copy(source: Array, buffer: Array) -> None:
    threads.in_runs(lambda run: np.copyto(buffer[: source.size][run], source[run]), source.size, _BYTES_FOR_A_THREAD)
