"""Dask arrays and frames as parts. Rows stay on the workers; what travels is sums."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import dask
import numpy as np

from .batch import Batch, Reader, Request
from .dask_pairing import paired
from .origin import Origin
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


def read_partitions(X: Any, given: Mapping[str, Any], request: Request, read: Reader) -> Parts:
    if getattr(X, "ndim", None) != 2:
        raise ValueError("X must be a Dask frame, or a Dask array with two dimensions")
    pairs = enumerate(paired(_narrowed(X, request), given))
    return InDask(dask.delayed(_numbered, pure=False)(*pair) for pair in pairs).derive(_read, read, request)


def _narrowed(X: Any, request: Request) -> Any:
    """Without the columns that a formula leaves out, so that Dask need not read them."""
    if request.listed is None:
        return X
    wanted = {*request.listed, *request.named.values()}
    return X[[name for name in X.columns if str(name) in wanted]] if wanted <= {*map(str, X.columns)} else X


def _numbered(number: int, pair: tuple[Any, Mapping[str, Any]]) -> tuple[int, Any, Mapping[str, Any]]:
    return number, *pair


def _read(partition: tuple[int, Any, Mapping[str, Any]], read: Reader, request: Request) -> Batch:
    number, X, given = partition
    return read(X, given, replace(request, origin=Origin(partition=number)))
