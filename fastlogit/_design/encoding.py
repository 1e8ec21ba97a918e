"""How the caller's columns become the blocks of a design, in training and in scoring alike."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._errors import counted, listing
from .._input.arrays import side_by_side
from .._input.columns import Column, Factor, as_factor, as_numbers, match
from ..backends import threads
from ..backends.arrays import Array
from ..backends.block_matrix import spans
from ..backends.blocks import Block, Codes, Sparse
from ..backends.rows import Design
from .terms import Term, Terms

#: The rows at each (column, level) that training never saw.
Unseen: TypeAlias = Counter[tuple[str, Any]]

_RUN = 1 << 15  # rows encoded at once, so that their codes stay in cache
# A reference level costs a kernel as much as any other code, and costs a sparse block nothing.
_MOST_AT_REFERENCE = 0.2  # share of the codes


class Encoded(NamedTuple):
    design: Design
    unseen: Unseen
    unseen_rows: Array | None = None


def encode(terms: Terms, predictors: Design | dict[str, Column], n_rows: int) -> Encoded:
    if isinstance(predictors, Design):
        return Encoded(_encode_matrix(terms, predictors), Counter())
    table = terms.table
    if table is None:  # fitted to an array: by position, unless the table uses the model's own names
        table = tuple(map(Term, terms.names if predictors.keys() >= {*terms.names} else predictors))
    dense = side_by_side([_numeric(predictors[term.name], term.name) for term in table if not term.levels], n_rows)
    factors = [(term, as_factor(predictors[term.name])) for term in table if term.levels]
    if not factors:
        return Encoded(_encode_matrix(terms, Design(dense)), Counter())
    places = [np.array(match(factor.levels, term.levels or ()), int) for term, factor in factors]
    return Encoded(Design(dense, blocks=[_indicators(factors, places, n_rows)]), *_unseen(factors, places))


def _encode_matrix(terms: Terms, design: Design) -> Design:
    if categorical := [term.name for term, _ in terms.factors()]:
        raise ValueError(f"X must be a table, as in training, to supply the levels of {listing(categorical)}")
    if design.width - 1 != terms.size:
        raise ValueError(f"X has {counted(design.width - 1, 'column')}, but the model has {terms.size:,}")
    if not terms.densified:
        return design
    moved = 1 + np.array(terms.densified)
    others = design.select(np.setdiff1d(np.arange(design.width), moved))
    return Design(design.select(moved).centred().toarray()[:, 1:], blocks=others.blocks)


def _numeric(column: Column, name: str) -> Array:
    return as_numbers(column, f"column {name!r}") if isinstance(column, Factor) else column


def _indicators(factors: list[tuple[Term, Factor]], places: list[Array], n_rows: int) -> Block:
    """``places`` has, for each factor, the place of each of the batch's levels among the term's, or -1."""
    columns = spans([term.size for term, _ in factors])
    width = columns[-1].stop
    codes: Array = np.empty((n_rows, len(factors)), np.int32 if n_rows * len(factors) < 2**31 else np.int64)
    lookups = [  # each ends with the entry for code -1, a missing value
        np.r_[np.where(place < term.has_reference, width, span.start + place - term.has_reference), width]
        for (term, _), place, span in zip(factors, places, columns, strict=True)
    ]

    def look_up(run: slice) -> None:
        for at, (_, factor) in enumerate(factors):
            codes[run, at] = lookups[at].take(factor.codes[run])

    threads.in_runs(look_up, n_rows, _RUN)
    block = Codes(codes, width)
    return Sparse(block.matrix()) if np.count_nonzero(codes == width) > _MOST_AT_REFERENCE * codes.size else block


def _unseen(factors: list[tuple[Term, Factor]], places: list[Array]) -> tuple[Unseen, Array | None]:
    unseen: Unseen = Counter()
    masks = []
    for (term, factor), place in zip(factors, places, strict=True):
        if (place < 0).any():
            counts = factor.counts() * (place < 0)
            unseen.update({(term.name, factor.levels[code]): int(counts[code]) for code in np.flatnonzero(counts)})
            masks.append(np.r_[place < 0, False][factor.codes])
    return unseen, np.logical_or.reduce(masks) if unseen else None


def describe_unseen(unseen: Unseen) -> str:
    found = (f"column {name!r} has {level!r} in {counted(count, 'row')}" for (name, level), count in unseen.items())
    return f"levels not seen in training: {listing(found)}"
