"""Collections of parts that can be mapped over wherever they are: in memory, on disk or on a cluster."""

from __future__ import annotations

import pickle
import tempfile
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

    def __init__(self, folder: tempfile.TemporaryDirectory[str], paths: list[Path]) -> None:
        self._folder, self._paths = folder, paths

    @classmethod
    def of(cls, parts: Iterable[Any]) -> OnDisk:
        stored = cls(_Folder(prefix="fastlogit-"), [])
        for number, part in enumerate(parts):
            stored._paths.append(Path(stored._folder.name, str(number)))
            with stored._paths[-1].open("wb") as file:
                pickle.dump(part, file, protocol=5)
        return stored

    def __len__(self) -> int:
        return len(self._paths)

    def map(self, function: Callable[..., Result], *arguments: Any) -> Iterator[Result]:
        return (function(_load(path), *arguments) for path in self._paths)

    def derive(self, function: Callable[..., Any], *arguments: Any) -> Parts:
        return OnDisk.of(self.map(function, *arguments))

    def keep(self, positions: Sequence[int]) -> Parts:
        return OnDisk(self._folder, [self._paths[position] for position in positions])


class _Folder(tempfile.TemporaryDirectory[str]):
    def __del__(self) -> None:
        self.cleanup()  # its base class would clean up too, but with a warning


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)
