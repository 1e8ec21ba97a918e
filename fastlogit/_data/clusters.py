"""Dask arrays and frames as parts. Rows stay on the workers; what travels is sums."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import dask
import numpy as np

from .batch import Batch, Request
from .parts import Parts, Result


class OnCluster(Parts):
    """Parts are persisted, not scattered, so that the scheduler can recompute those that a dead worker held."""

    is_local = False

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts = parts

    def __len__(self) -> int:
        return len(self._parts)

    def map(self, function: Callable[..., Result], *arguments: Any) -> Iterator[Result]:
        return iter(dask.compute(*self._tasks(function, arguments)))

    def derive(self, function: Callable[..., Any], *arguments: Any) -> Parts:
        return OnCluster(dask.persist(*self._tasks(function, arguments)))

    def keep(self, positions: Sequence[int]) -> Parts:
        return OnCluster([self._parts[position] for position in positions])

    def _tasks(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> list[Any]:
        # Inside a partial, the arguments are safe from Dask's habit of taking containers apart.
        call = dask.delayed(partial(_call, function, arguments), name=function.__name__.strip("_"), pure=False)
        return [call(part) for part in self._parts]


def _call(function: Callable[..., Any], arguments: tuple[Any, ...], part: Any) -> Any:
    with np.errstate(all="ignore"):  # as in `Prepared.working`, whose setting does not reach other threads
        return function(part, *arguments)


def on_cluster(X: Any, given: Mapping[str, Any], request: Request, read: Callable[..., Batch]) -> Parts:
    if getattr(X, "ndim", None) != 2:
        raise ValueError("X must be a Dask frame, or a Dask array with two dimensions")
    X = X.rechunk({1: -1}) if hasattr(X, "chunks") else X
    pieces = [_pieces(X), *(_pieces(_aligned(values, X, role)) for role, values in given.items())]
    call = dask.delayed(partial(_read, read, list(given), replace(request, first_row=None)), name="read", pure=False)
    return OnCluster(dask.persist(*(call(*piece) for piece in zip(*pieces, strict=True))))


def _read(read: Callable[..., Batch], roles: list[str], request: Request, X: Any, *values: Any) -> Batch:
    return read(X, dict(zip(roles, values, strict=True)), request)


def _pieces(collection: Any) -> list[Any]:
    pieces = collection.to_delayed()
    return list(pieces.ravel() if isinstance(pieces, np.ndarray) else pieces)


def _aligned(values: Any, X: Any, role: str) -> Any:
    """``values`` cut where X is cut."""
    is_lazy = dask.is_dask_collection(values)
    if hasattr(X, "chunks") and not math.isnan(X.shape[0]) and (hasattr(values, "chunks") or not is_lazy):
        from dask import array

        values = values if is_lazy else array.from_array(np.asarray(values), chunks=-1)
        if values.shape[:1] != X.shape[:1]:
            raise ValueError(f"{role} has shape {values.shape}, but X has {X.shape[0]:,} rows")
        return values.rechunk({0: X.chunks[0]})
    if not is_lazy or values.npartitions != X.npartitions:
        raise ValueError(f"{role} must be the name of a column, or a Dask collection partitioned like X")
    return values
