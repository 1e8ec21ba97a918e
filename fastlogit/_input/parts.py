"""Collections of parts that can be mapped over wherever they are: in memory, on disk or on a cluster."""

from __future__ import annotations

import mmap
import pickle
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

Result = TypeVar("Result")
_ALIGNMENT = 64  # bytes: a cache line, on which kernels like their arrays to start


class Parts(ABC):
    """Functions are called as ``function(part, *arguments)``, and must be picklable."""

    #: Whether the parts are worked on by this process, and so by the backends that it can load.
    is_local = True

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def map(self, function: Callable[..., Result], *arguments: Any) -> Iterator[Result]:
        """Small results, brought here in the order of the parts."""

    @abstractmethod
    def derive(self, function: Callable[..., Any], *arguments: Any) -> Parts:
        """Large results, kept where the parts are."""

    @abstractmethod
    def keep(self, positions: Sequence[int]) -> Parts:
        """Some of the parts."""


class InMemory(Parts):
    def __init__(self, parts: Iterable[Any]) -> None:
        self._parts = list(parts)

    def __len__(self) -> int:
        return len(self._parts)

    def map(self, function: Callable[..., Result], *arguments: Any) -> Iterator[Result]:
        return (function(part, *arguments) for part in self._parts)

    def derive(self, function: Callable[..., Any], *arguments: Any) -> Parts:
        return InMemory(self.map(function, *arguments))

    def keep(self, positions: Sequence[int]) -> Parts:
        return InMemory(self._parts[position] for position in positions)


class OnDisk(Parts):
    """One part in memory at a time. They share a file, which goes when the last of them does."""

    def __init__(self, spill: _Spill, places: list[slice]) -> None:
        self._spill, self._places = spill, places

    @classmethod
    def of(cls, parts: Iterable[Any]) -> OnDisk:
        spill = _Spill()
        return cls(spill, [spill.dump(part) for part in parts])

    def __len__(self) -> int:
        return len(self._places)

    def map(self, function: Callable[..., Result], *arguments: Any) -> Iterator[Result]:
        return (function(self._spill.load(place), *arguments) for place in self._places)

    def derive(self, function: Callable[..., Any], *arguments: Any) -> Parts:
        return OnDisk.of(self.map(function, *arguments))

    def keep(self, positions: Sequence[int]) -> Parts:
        return OnDisk(self._spill, [self._places[position] for position in positions])


class _Spill:
    """A temporary file with no name, so that the system frees it however the process ends."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="fastlogit-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def dump(self, part: Any) -> slice:
        """Append the arrays' bytes, a pickle of the rest with their places, and that pickle's own place."""
        buffers: list[pickle.PickleBuffer] = []
        skeleton, places = pickle.dumps(part, protocol=5, buffer_callback=buffers.append), []
        start = self._pad(mmap.ALLOCATIONGRANULARITY)
        for buffer in buffers:
            at = self._pad(_ALIGNMENT) - start
            places.append(slice(at, at + self._file.write(buffer.raw())))
        end = self._file.tell() - start
        self._file.write(pickle.dumps((skeleton, places)) + end.to_bytes(8))
        self._file.flush()
        return slice(start, self._file.tell())

    def _pad(self, multiple: int) -> int:
        self._file.write(bytes(-self._file.tell() % multiple))
        return self._file.tell()

    def load(self, place: slice) -> Any:
        """The arrays are mapped and not copied, so a function that needs few rows reads few."""
        size = place.stop - place.start
        content = memoryview(mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_READ, offset=place.start))
        skeleton, places = pickle.loads(content[int.from_bytes(content[-8:]) :])
        return pickle.loads(skeleton, buffers=[content[place] for place in places])
