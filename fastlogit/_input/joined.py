"""All the rows of a table, of files or of a Dask collection, as one batch in memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..backends.rows import Design
from .batch import Batch, Request, read_batch
from .columns import Column, Factor, factor_from
from .levels import Levels
from .origin import Origin
from .sources import map_once


def read_whole(X: Any, given: Mapping[str, Any], request: Request) -> Batch:
    """No row is checked or left out."""
    first, *rest = batches = list(map_once(X, given, request, read_batch, _itself))
    if not rest:
        return first
    batches = [batch for batch in batches if batch.n_rows] or [first]
    each: list[Any] = [batch.predictors for batch in batches]
    is_matrix = isinstance(first.predictors, Design)
    predictors = (
        Design(np.concatenate([one.centred().toarray()[:, 1:] for one in each])) if is_matrix else _joined(each)
    )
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
    levels = Levels.of(factors[0])
    for factor in factors[1:]:
        levels.add(Levels.of(factor))
    places = {level: place for place, level in enumerate(levels.in_order())}
    codes = [np.array([*(places.get(level, -1) for level in one.levels), -1])[one.codes] for one in factors]
    return replace(factor_from(list(places), np.concatenate(codes)), declared=levels.declared)
