"""`Panel`: rows whose design is a dense block of slopes and then the levels of the absorbed factors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .._design.dataset import Dataset, Part
from ..backends.arrays import Array, Index
from ..backends.blocks import Codes
from ..backends.rows import Design


@dataclass(frozen=True)
class Panel:
    """The factors take the intercept's place, so the first entry of a ``theta`` stays zero."""

    data: Dataset
    factors: list[slice]  # each one's levels, among all the levels

    @classmethod
    def of(cls, data: Dataset, factors: list[slice], is_left_out: Array) -> Panel:
        """From a design whose last block has the levels. Rows at a level that the mask marks are left out."""
        return cls(Dataset.of(data.held(_as_panel, is_left_out), data.explain), factors)

    @property
    def slopes(self) -> slice:
        return self.data.centrable

    @property
    def n_slopes(self) -> int:
        return self.slopes.stop - 1

    @property
    def levels(self) -> slice:
        return slice(self.slopes.stop, self.data.width)

    def derive(self, function: Callable[..., Part], *arguments: Any) -> Panel:
        """Other rows, or other slopes."""
        return replace(self, data=Dataset.of(self.data.held(function, *arguments), self.data.explain))


def codes_of(part: Part) -> Codes:
    codes = part.rows.design.blocks[-1]
    assert isinstance(codes, Codes)
    return codes


def slopes_of(part: Part) -> Array:
    """A row for each slope's column."""
    return np.asarray(part.rows.design.dense).T


def levels_alone(part: Part) -> Design:
    return Design(np.empty((part.rows.design.n_rows, 0)), blocks=[codes_of(part)])


def in_design(part: Part, design: Design) -> Part:
    return part.with_columns(replace(part.rows, design=design)).centred(np.zeros(design.width))


def with_slopes(part: Part, slopes: Array) -> Part:
    return in_design(part, Design(slopes.T, blocks=[codes_of(part)]))


def rows_without(part: Part, is_marked: Array) -> Index:
    """Those with weight, and with no level that the mask marks."""
    if not is_marked.any():
        return part.rows.with_weight()
    is_out = np.logical_or.reduce([is_marked.take(factor) for factor in codes_of(part).codes.T])
    return np.flatnonzero(~is_out if part.rows.weight is None else ~is_out & (part.rows.weight > 0))


def _as_panel(part: Part, is_left_out: Array) -> Part:
    part, centre = part.take(rows_without(part, is_left_out)), part.centre
    design = part.rows.design
    slopes = Design(design.dense, blocks=design.blocks[1:-1])
    cells = np.empty((slopes.width - 1, design.n_rows))
    for run, matrix in slopes.centred_runs(centre[design.centrable]) if cells.size else ():
        cells[:, run] = matrix.toarray()[:, 1:].T
    return with_slopes(part, cells)


class ConstantLevels(NamedTuple):
    """Leaving out the rows of some can make others constant, so they are found in rounds."""

    signs: Array  # for each level: 1 if all its rows are events, -1 if none is, and otherwise 0
    rounds: Array  # the one in which it was found, from 1
    is_used: Array  # whether it has any row left

    @classmethod
    def of(cls, data: Dataset, n_levels: int) -> ConstantLevels:
        signs, rounds = np.zeros(n_levels), np.zeros(n_levels, int)
        for current in range(1, n_levels + 2):  # each round but the last finds a level
            has_low, has_high = data.add_up(_sides, signs != 0) > 0
            if not (found := has_low != has_high).any():
                break
            signs[found], rounds[found] = np.where(has_high[found], 1.0, -1.0), current
        return cls(signs, rounds, has_low)


def _sides(part: Part, is_left_out: Array) -> Array:
    """For each level, 1 if it has a row on the low side, and then the same for the high side."""
    is_kept, found = np.zeros(part.rows.design.n_rows, bool), np.zeros((2, is_left_out.size), np.int32)
    is_kept[rows_without(part, is_left_out)] = True
    for side, is_on_it in zip(found, part.comparisons.sides(), strict=True):
        side[codes_of(part).codes.compress(is_on_it & is_kept, axis=0)] = 1
    return found
