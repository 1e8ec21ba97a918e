"""Dask arrays and frames as parts. Rows stay on the workers; what travels is sums."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import dask
import numpy as np

from .batch import Batch, Request
from .dask_pairing import paired
from .parts import Parts, Result


class InDask(Parts):
    """A handle is a `Delayed`. Parts are persisted, not scattered, so that those of a dead worker can be recomputed."""

    is_local = False

    def map(self, function: Callable[..., Result], *arguments: Any) -> Iterator[Result]:
        return iter(dask.compute(*self._tasks(function, arguments)))

    def derive(self, function: Callable[..., Any], *arguments: Any) -> Parts:
        return InDask(dask.persist(*self._tasks(function, arguments)))

    def _tasks(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> list[Any]:
        # Inside a partial, the arguments are safe from Dask's habit of taking containers apart.
        call = dask.delayed(partial(_call, function, arguments), name=function.__name__.strip("_"), pure=False)
        return [call(part) for part in self._handles]


def _call(function: Callable[..., Any], arguments: tuple[Any, ...], part: Any) -> Any:
    with np.errstate(all="ignore"):  # as in `Prepared.working`, whose setting does not reach other threads
        return function(part, *arguments)


def read_partitions(X: Any, given: Mapping[str, Any], request: Request, read: Callable[..., Batch]) -> Parts:
    if getattr(X, "ndim", None) != 2:
        raise ValueError("X must be a Dask frame, or a Dask array with two dimensions")
    return InDask(paired(X, given)).derive(_read, read, replace(request, first_row=None))


def _read(pair: tuple[Any, Mapping[str, Any]], read: Callable[..., Batch], request: Request) -> Batch:
    return read(*pair, request)
