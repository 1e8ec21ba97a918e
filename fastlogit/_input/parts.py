"""Collections of parts that can be mapped over wherever they are: in memory, on disk or in Dask."""

from __future__ import annotations

import pickle
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np

from ..backends.arrays import Array

Result = TypeVar("Result")
_ALIGNMENT = 64  # bytes: a cache line, on which kernels like their arrays to start


class Parts(ABC):
    """Functions are called as ``function(part, *arguments)``, and must be picklable."""

    #: Whether the parts are worked on by this process, and so by the backends that it can load.
    is_local = True

    def __init__(self, handles: Iterable[Any]) -> None:
        self._handles = list(handles)

    def __len__(self) -> int:
        return len(self._handles)

    def keep(self, positions: Sequence[int]) -> Self:
        """Some of the parts."""
        return type(self)(self._handles[position] for position in positions)

    @abstractmethod
    def map(self, function: Callable[..., Result], *arguments: Any) -> Iterator[Result]:
        """Small results, brought here in the order of the parts."""

    @abstractmethod
    def derive(self, function: Callable[..., Any], *arguments: Any) -> Parts:
        """Large results, kept where the parts are."""


class InMemory(Parts):
    """A handle is the part itself."""

    def map(self, function: Callable[..., Result], *arguments: Any) -> Iterator[Result]:
        return (function(part, *arguments) for part in self._handles)

    def derive(self, function: Callable[..., Any], *arguments: Any) -> Parts:
        return InMemory(self.map(function, *arguments))


class OnDisk(Parts):
    """A handle loads its part, so one is in memory at a time. They share a file, which goes when the last does."""

    @classmethod
    def of(cls, parts: Iterable[Any]) -> OnDisk:
        return cls(map(_Spill().dump, parts))

    def map(self, function: Callable[..., Result], *arguments: Any) -> Iterator[Result]:
        return (function(load(), *arguments) for load in self._handles)

    def derive(self, function: Callable[..., Any], *arguments: Any) -> Parts:
        return OnDisk.of(self.map(function, *arguments))


class _Spill:
    """A temporary file with no name, so that the system frees it however the process ends."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="fastlogit-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def dump(self, part: Any) -> Callable[[], Any]:
        """Only the places stay in memory. The pickle goes to disk with the arrays, as it holds every level's label."""
        arrays: list[pickle.PickleBuffer] = []
        skeleton = pickle.dumps(part, protocol=5, buffer_callback=arrays.append)
        places = np.array([self._append(buffer) for buffer in (pickle.PickleBuffer(skeleton), *arrays)])
        self._file.flush()
        return partial(self.load, places)

    def _append(self, buffer: pickle.PickleBuffer) -> tuple[int, int]:
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        start = self._file.tell()
        return start, start + self._file.write(buffer.raw())

    def load(self, places: Array) -> Any:
        """The arrays are mapped and not copied, so a function that needs few rows reads few."""
        first, last = int(places.min()), int(places.max())
        content = np.memmap(self._file, mode="r", offset=first, shape=last - first).data
        skeleton, *arrays = (content[start:stop] for start, stop in (places - first).tolist())
        return pickle.loads(skeleton, buffers=arrays)
