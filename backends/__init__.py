"""The registry of backends: the engines that run a pass over the rows.

A backend is chosen by argument, else by ``FASTLOGIT_BACKEND``, else from the work ahead and where the data is.
"""

from __future__ import annotations

if __name__ != "fastlogit.backends":
    # Numba's cache records the module's name, so a second name would poison it.
    raise ImportError("import this package as fastlogit.backends")

import os
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from .. import _forks
from .numpy_cpu import NumpyBackend
from .protocol import Backend, BackendError, Descent, Sums
from .rows import Design, Rows

__all__ = ["Backend", "BackendError", "Descent", "Design", "Rows", "Sums", "available", "load", "register"]

#: Takes no arguments and returns a `Backend` class, or raises `BackendError` to say why it cannot.
Factory: TypeAlias = Callable[[], type[Backend]]

# NumPy reads this many cells, over all its passes, in a fraction of the time that Numba takes to load.
_NUMBA_WORK = 24_000_000
# A row's exponential and logarithm cost NumPy about as much as this many cells.
_CELLS_PER_ROW = 10
# The passes that a fit is expected to take: a few, and one more for every so many columns, up to a limit.
_FEWEST_PASSES, _COLUMNS_PER_PASS, _MOST_PASSES = 6, 32, 100
_PASSES_PER_CLASS = 2  # times as many for each of several classes, whose Hessians grow with their square
_LATER_FIT = 0.5  # of the first one's passes, as it starts near its answer


def _numba() -> type[Backend]:
    if _numba_settings().DISABLE_JIT:
        raise BackendError(
            "backend 'numba' needs Numba's compiler, which NUMBA_DISABLE_JIT has turned off; "
            "unset that variable, or use the backend 'numpy' or 'auto'"
        )
    return _numba_backend()


@cache
def _numba_settings() -> Any:
    with _forks.compiling:
        from numba import config

    return config


@cache
def _numba_backend() -> type[Backend]:
    with _forks.compiling:
        from .numba_cpu import NumbaBackend

    return NumbaBackend


def _cuda() -> type[Backend]:
    with _forks.compiling:
        from .numba_cuda import working_backend

        return working_backend()


_factories: dict[str, Factory] = {"numpy": lambda: NumpyBackend, "numba": _numba, "cuda": _cuda}


def register(name: str, factory: Factory) -> None:
    """Add a backend. ``factory()`` returns a subclass of `Backend`, and is called only when needed."""
    if not isinstance(name, str) or name in ("", "auto", "numpy", "numba", "cuda"):
        raise ValueError(f"name must be a string other than 'auto' and the built-in backends, not {name!r}")
    if not callable(factory):
        raise ValueError(f"factory must be callable, not {factory!r}")
    _factories[name] = factory


def names() -> list[str]:
    """Every registered name, usable here or not."""
    return list(_factories)


def available() -> list[str]:
    """The names of the backends that can run on this machine."""
    return [name for name in _factories if obstacle(name) is None]


def obstacle(name: str) -> str | None:
    """Why a backend cannot run on this machine, or None if it can."""
    try:
        load(name)
    except BackendError as error:
        return str(error)
    return None


def load(name: str) -> type[Backend]:
    """The class behind a name."""
    _require_known(name, "backend")
    try:
        return _factories[name]()
    except ImportError as error:
        raise BackendError(f"backend {name!r} needs a package that is missing or broken: {error}") from error


def requested(argument: str | None) -> str:
    """The name that the caller asked for, which may be "auto"."""
    name = argument if argument is not None else os.environ.get("FASTLOGIT_BACKEND", "").strip() or "auto"
    if name != "auto":
        _require_known(name, "FASTLOGIT_BACKEND" if argument is None else "backend")
    return name


class Work(NamedTuple):
    """What is known of a job before it starts."""

    n_rows: int
    width: int
    stored: int  # cells
    fits: int = 1
    n_predictors: int = 1

    @property
    def cells_read(self) -> float:
        passes = min(_FEWEST_PASSES + min(self.width, self.n_rows) // _COLUMNS_PER_PASS, _MOST_PASSES)
        passes *= 1 if self.n_predictors == 1 else _PASSES_PER_CLASS * self.n_predictors
        return (self.stored + _CELLS_PER_ROW * self.n_rows) * passes * (1 + _LATER_FIT * (self.fits - 1))


def automatic(work: Work, on_device: bool) -> str:
    """What "auto" means for a job. Data stays where it is, since most fits take less time than its upload would."""
    if on_device:
        return "cuda"
    return "numpy" if work.cells_read < _NUMBA_WORK else fastest_on_host()


def fastest_on_host() -> str:
    """For a job that is worth loading a compiler for."""
    return "numba" if obstacle("numba") is None else "numpy"


def _require_known(name: str, source: str) -> None:
    if not isinstance(name, str) or name not in _factories:
        raise BackendError(f"{source}={name!r} is unknown; choose from {', '.join(['auto', *_factories])}")
