"""Where batches come from: one object in memory, files, or a Dask collection. They can be joined into one."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import chain
from typing import Any

import numpy as np

from ..backends.rows import Design
from .batch import Batch, Origin, Reader, Request, as_table, read_batch
from .columns import Column, Factor, Levels, factor_from
from .dask_order import is_dask
from .files import Scan
from .parts import InMemory, OnDisk, Parts

_MOST_HELD = 24_000_000  # bytes: more than one table of a scan, so that a small file never touches the disk


def is_partitioned(X: Any) -> bool:
    return isinstance(X, Scan) or is_dask(X)


def column_names(X: Any, expected: Sequence[str]) -> tuple[list[str], list[str]]:
    """All of them, and those that the caller has not ruled out as predictors. A matrix has none.

    ``expected`` are names that a file may have, which help to find its header.
    """
    if isinstance(X, Scan):
        return X.column_names(expected)
    if is_dask(X):
        names = [str(name) for name in getattr(X, "columns", ())]
    else:
        names = [] if (table := as_table(X)) is None else table.names
    return names, names


def batches(X: Any, given: Mapping[str, Any], request: Request, read: Reader) -> Parts:
    """Batches that can be gone through many times."""
    if isinstance(X, Scan):
        return _stored(X.batches(given, request, read))
    if is_dask(X):
        from .dask_parts import read_partitions

        return read_partitions(X, given, request, read)
    return InMemory([X if isinstance(X, Batch) else read(X, given, request)])


def _stored(stream: Iterator[Batch]) -> Parts:
    """Text is parsed once. What it gives stays in memory if that is little, and otherwise goes to disk."""
    held, size = [], 0
    for batch in stream:
        held.append(batch)
        size += sys.getsizeof(batch)
        if size > _MOST_HELD:
            return OnDisk.of(chain(held, stream))
    return InMemory(held)


def watch(X: Any) -> Callable[[], None]:
    """A function that raises if the files behind X have changed since this call."""
    return X.watch() if isinstance(X, Scan) else lambda: None


def map_once(
    X: Any, given: Mapping[str, Any], request: Request, read: Reader, function: Callable[..., Any], *arguments: Any
) -> Iterator[Any]:
    """A function of each batch in turn, with nothing written to disk."""
    if isinstance(X, Scan):
        return (function(batch, *arguments) for batch in X.batches(given, request, read))
    return batches(X, given, request, read).map(function, *arguments)


def split_roles(roles: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Those given as values, and those given as the name of a column."""
    given = {role: value for role, value in roles.items() if value is not None and not isinstance(value, str)}
    return given, {role: value for role, value in roles.items() if isinstance(value, str)}


def require_paired(X: Any, **given: Any) -> None:
    """For Dask collections that will be computed one by one and matched by position. It refuses what `fit` does."""
    if is_dask(X) and (lazy := {role: values for role, values in given.items() if is_dask(values)}):
        from .dask_parts import check_pairs

        check_pairs(X, lazy)


def read_whole(X: Any, given: Mapping[str, Any], request: Request) -> Batch:
    """No row is checked or left out."""
    first, *rest = batches = list(map_once(X, given, request, read_batch, _itself))
    if not rest:
        return first
    batches = [batch for batch in batches if batch.n_rows] or [first]
    each: list[Any] = [batch.predictors for batch in batches]
    if isinstance(first.predictors, Design):
        predictors: Any = Design(np.concatenate([one.centred().toarray()[:, 1:] for one in each]))
    else:
        predictors = _joined(each)
    roles, n_rows = _joined([batch.roles for batch in batches]), sum(batch.n_rows for batch in batches)
    return replace(first, predictors=predictors, roles=roles, n_rows=n_rows, origin=Origin())


def _itself(batch: Batch) -> Batch:
    return batch


def _joined(tables: Sequence[Mapping[str, Column]]) -> dict[str, Column]:
    if any(table.keys() != tables[0].keys() for table in tables):
        raise ValueError("the partitions of X disagree on columns")
    return {name: _end_to_end(name, [table[name] for table in tables]) for name in tables[0]}


def _end_to_end(name: str, columns: list[Any]) -> Column:
    """A stretch with no value at all may have been read as either kind."""
    if not any(isinstance(one, Factor) and (one.codes >= 0).any() for one in columns):
        return np.concatenate([np.full(len(one), np.nan) if isinstance(one, Factor) else one for one in columns])
    if not all(isinstance(one, Factor) or np.isnan(one).all() for one in columns):
        raise ValueError(f"column {name!r} is numeric in some partitions and text in others")
    factors = [one if isinstance(one, Factor) else Factor([], np.full(len(one), -1)) for one in columns]
    levels = reduce(Levels.add, map(Levels.of, factors))
    places = {level: place for place, level in enumerate(levels.in_order())}
    codes = [np.array([*(places.get(level, -1) for level in one.levels), -1])[one.codes] for one in factors]
    return factor_from(list(places), np.concatenate(codes), declared=levels.declared)
