"""Collections of parts that can be mapped over wherever they are: in memory, on disk or on a cluster."""

from __future__ import annotations

import mmap
import os
import pickle
import shutil
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")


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
    """One part in memory at a time. The folder is private to the user, and goes when this object does."""

    def __init__(self, folder: _Folder, paths: list[Path]) -> None:
        self._folder, self._paths = folder, paths

    @classmethod
    def of(cls, parts: Iterable[Any]) -> OnDisk:
        stored = cls(_Folder(), [])
        for number, part in enumerate(parts):
            stored._paths.append(Path(stored._folder.name, str(number)))
            _dump(part, stored._paths[-1])
        return stored

    def __len__(self) -> int:
        return len(self._paths)

    def map(self, function: Callable[..., Result], *arguments: Any) -> Iterator[Result]:
        return (function(_load(path), *arguments) for path in self._paths)

    def derive(self, function: Callable[..., Any], *arguments: Any) -> Parts:
        return OnDisk.of(self.map(function, *arguments))

    def keep(self, positions: Sequence[int]) -> Parts:
        return OnDisk(self._folder, [self._paths[position] for position in positions])


class _Folder:
    """Removed with its last user, or at exit. A `TemporaryDirectory` would warn when that happens."""

    def __init__(self) -> None:
        self.name = tempfile.mkdtemp(prefix="fastlogit-")
        weakref.finalize(self, _remove, self.name, os.getpid())


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must leave its parent's rows alone
        shutil.rmtree(folder, ignore_errors=True)


def _dump(part: Any, path: Path) -> None:
    """The arrays' bytes, then a pickle of the rest with their places, then that pickle's own place."""
    buffers: list[pickle.PickleBuffer] = []
    skeleton, places = pickle.dumps(part, protocol=5, buffer_callback=buffers.append), []
    with path.open("wb") as file:
        for buffer in buffers:
            file.write(bytes(-file.tell() % 64))  # kernels want their arrays aligned
            places.append(slice(file.tell(), file.tell() + file.write(buffer.raw())))
        end = file.tell()
        pickle.dump((skeleton, places), file)
        file.write(end.to_bytes(8))


def _load(path: Path) -> Any:
    """The arrays are mapped and not copied, so a function that needs few rows reads few."""
    with path.open("rb") as file:
        content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    skeleton, places = pickle.loads(content[int.from_bytes(content[-8:]) :])
    return pickle.loads(skeleton, buffers=[content[place] for place in places])
