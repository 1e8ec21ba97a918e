"""Dask arrays and frames as parts. Rows stay on the workers; what travels is sums.

Each partition of X is first paired with its per-row arguments. That takes care, as Dask optimises each collection by
itself. Taken apart, ``frame[["x"]]`` and ``frame["y"]`` would each run their own copy of a shuffle, with the rows in
another order, and cut a Parquet set at different places.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeAlias

import dask
import numpy as np

from .._errors import counted
from .arrays import read_vector
from .batch import GROUPINGS, Batch, Origin, Reader, Request
from .dask_order import are_shuffled_apart, is_frame, shuffles, wait_for_scheduler
from .parts import Parts, Result

_REMEDY = "keep them in one frame and name the column, or persist() that whole frame before taking them from it"
#: Its number, X's rows, and each role's values for those rows.
_Partition: TypeAlias = tuple[int, Any, Mapping[str, Any]]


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
    return InDask(_paired(_narrowed(X, request), given)).derive(_read, read, request)


def _narrowed(X: Any, request: Request) -> Any:
    """Without the columns that a formula leaves out, so that Dask need not read them."""
    if request.listed is None:
        return X
    wanted = {*request.listed, *request.named.values()}
    return X[[name for name in X.columns if str(name) in wanted]] if wanted <= {*map(str, X.columns)} else X


def _read(partition: _Partition, read: Reader, request: Request) -> Batch:
    number, X, given = partition
    return read(X, given, replace(request, origin=Origin(partition=number)))


def check_pairs(X: Any, given: Mapping[str, Any]) -> None:
    """Run the checks of `_paired`, and fetch no rows."""
    dask.compute([dask.delayed(len)(pair) for pair in _paired(X, given)])


class _Pieces(NamedTuple):
    delayed: Sequence[Any]  # one for each partition
    lengths: Sequence[int]


def _paired(X: Any, given: Mapping[str, Any]) -> list[Any]:
    """A `Delayed` of each `_Partition`."""
    wait_for_scheduler(X, *given.values())
    lazy = {role: _in_whole_rows(values) for role, values in given.items() if _is_array(values) or is_frame(values)}
    for role in given.keys() - lazy.keys():
        if is_frame(X) or dask.is_dask_collection(given[role]):
            raise ValueError(f"{role} must be the name of a column, or a Dask series or array")
    X = _in_whole_rows(X)
    if not given:
        return _pairs(_flat(X.to_delayed()), {}, {})
    X, lazy = _optimised_together(X, lazy)
    apart = _shuffled_apart(X, {**given, **lazy})
    rows, *others = _pieces([X, *lazy.values()])
    cut = {role: _recut(pieces, rows.lengths, role) for role, pieces in zip(lazy, others, strict=True)}
    cut |= {role: _cut(values, rows.lengths, role) for role, values in given.items() if role not in lazy}
    return _pairs(rows.delayed, cut, apart)


def _is_array(values: Any) -> bool:
    return dask.is_dask_collection(values) and hasattr(type(values), "numblocks")


def _in_whole_rows(values: Any) -> Any:
    return values.rechunk({1: -1}) if _is_array(values) and values.ndim == 2 else values


def _flat(pieces: Any) -> list[Any]:
    return list(pieces.ravel() if isinstance(pieces, np.ndarray) else pieces)


def _optimised_together(X: Any, lazy: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Frames that read only the columns that some of them need, so long as that leaves their shuffles shared."""
    if not all(map(is_frame, [X, *lazy.values()])):
        return X, lazy
    # As the inputs of one step, which is never run, they are rewritten as a whole.
    try:
        inputs = X.map_partitions(zip, *lazy.values(), meta=X._meta).optimize(fuse=False).expr.dependencies()
    except (KeyError, ValueError):  # Dask fails to narrow a `categorize` that two frames share
        return X, lazy
    first, *rest = (type(one)(expression) for one, expression in zip([X, *lazy.values()], inputs, strict=True))
    if any(shuffles(one) != shuffles(first) for one in rest):
        return X, lazy
    return first, dict(zip(lazy, rest, strict=True))


def _shuffled_apart(X: Any, given: Mapping[str, Any]) -> dict[str, bool]:
    """The roles that do not share X's shuffles, and whether each is sorted on its index. Only labels can pair them."""
    apart = {role: values for role, values in given.items() if are_shuffled_apart(X, values)}
    for role, values in apart.items():
        if not (is_frame(X) and is_frame(values)):
            raise _unpaired(role, "an array has no index to pair them by")
    return {role: X.known_divisions and values.known_divisions for role, values in apart.items()}


def _unpaired(role: str, reason: str) -> ValueError:
    return ValueError(
        f"X and {role} do not come out of the same shuffle or merge (each array taken from a frame, and each "
        f"persist(), runs its own), so their rows may be in different orders, and {reason}; {_REMEDY}"
    )


def _pieces(collections: list[Any]) -> list[_Pieces]:
    """Unoptimised, the collections keep the tasks that they share, and those run once."""
    found = [_flat(one.to_delayed(optimize_graph=len(collections) == 1)) for one in collections]
    if all(_is_array(one) and one.ndim and not math.isnan(one.shape[0]) for one in collections):
        return [_Pieces(pieces, one.chunks[0]) for pieces, one in zip(found, collections, strict=True)]
    [found] = dask.persist(found)
    [lengths] = dask.compute([[dask.delayed(len)(piece) for piece in pieces] for pieces in found])
    return list(map(_Pieces, found, lengths))


def _spans(lengths: Sequence[int]) -> list[tuple[int, int]]:
    return list(pairwise(accumulate(lengths, initial=0)))


def _require_length(count: int, lengths: Sequence[int], role: str) -> None:
    if count != sum(lengths):
        raise ValueError(f"{role} has {counted(count, 'value')}, but X has {counted(sum(lengths), 'row')}")


def _cut(values: Any, lengths: Sequence[int], role: str) -> list[Any]:
    """Values that are in memory, cut where X is cut."""
    column = read_vector(values, role, role in GROUPINGS)
    _require_length(len(column), lengths, role)
    return [dask.delayed(column[start:stop], traverse=False, pure=False) for start, stop in _spans(lengths)]


def _recut(pieces: _Pieces, lengths: Sequence[int], role: str) -> Sequence[Any]:
    """A collection's values, cut where X is cut."""
    _require_length(sum(pieces.lengths), lengths, role)
    if [*pieces.lengths] == [*lengths]:
        return pieces.delayed
    rows, join = dask.delayed(_rows, pure=False), dask.delayed(_join, pure=False)
    sources, recut = list(zip(pieces.delayed, _spans(pieces.lengths), strict=True)), []
    for start, stop in _spans(lengths):
        overlaps = [
            rows(piece, max(start - first, 0), stop - first)
            for piece, (first, last) in sources
            if first < stop and start < last
        ]
        recut.append(join(*overlaps) if overlaps else rows(pieces.delayed[0], 0, 0))
    return recut


def _rows(piece: Any, start: int, stop: int) -> Any:
    return getattr(piece, "iloc", piece)[start:stop]


def _join(*pieces: Any) -> Any:
    """Each piece is an argument of its own. Given a list, Dask would rebuild its graph and drop what is persisted."""
    if hasattr(pieces[0], "iloc"):
        import pandas as pd

        return pd.concat(pieces)
    return np.ma.concatenate(pieces) if any(map(np.ma.is_masked, pieces)) else np.concatenate(pieces)


def _pairs(rows: Sequence[Any], cut: Mapping[str, Sequence[Any]], apart: Mapping[str, bool]) -> list[Any]:
    pair = dask.delayed(partial(_pair, [*cut], apart), name="pair", pure=False)
    return list(map(pair, range(len(rows)), rows, *cut.values()))


def _pair(roles: list[str], apart: Mapping[str, bool], number: int, X: Any, *pieces: Any) -> _Partition:
    given = dict(zip(roles, pieces, strict=True))
    for role, values in given.items():
        if hasattr(X, "iloc") and hasattr(values, "iloc") and not X.index.equals(values.index):
            raise ValueError(f"the index of {role} differs from the index of X, so their rows may not match; {_REMEDY}")
        if role in apart and not X.index.is_unique:
            raise _unpaired(role, "their index has repeated labels")
        if role in apart and not apart[role] and len(X) > 1 and np.array_equal(X.index, np.arange(len(X))):
            raise _unpaired(role, "their index only numbers the rows afresh")
    return number, X, given
