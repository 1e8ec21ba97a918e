"""The sizes of the spans, tiles and bands of a pass for many classes."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..rows import Design
from .column_major import ColumnMajor
from .layout import Layout
from .row_major import RowMajor
from .simd import LANES, QUAD

# Costs for each class, in products with a dense cell: a row's loss, a sparse entry, and clearing and adding up a sum.
_ROW_COST, _ENTRY_COST, _OUTPUT_COST = 16, 6, 8
_SMALLEST_SPAN = 1_500_000  # in those units; a hand-over to another thread costs a good part of it
_LARGEST_SPAN = 1_000_000_000  # about a tenth of a second, after which Python can notice Ctrl-C
_SPANS = 64  # enough to keep many cores evenly busy
_COPY_SHARE = 50  # padding theta and the sums is worth their copies if a pass costs this many times as much
_FIRST_LEVEL_CACHE, _SECOND_LEVEL_CACHE = 3_000, 25_000  # cells of each that a tile, or theta, may take
_TILE_UNIT = 24  # rows: whole vectors, and whole patches of each height
_LONGEST_TILE = 144  # rows: enough to pay for each reading of a theta that is too large for the cache
_BAND = 128  # columns: the most whose shortest tile stays in the first-level cache
_SLIM_BAND = 64  # leaves room there for theta too, which is better if one band cannot hold every column
# Each separate column is read in long runs once there are more of them than the processor would follow by itself.
_FEW_COLUMNS, _TILE_BY_COLUMNS = 8, 384
_CONFLICTING_PITCH = 64  # cells; rows that are a multiple of this apart compete for a few of the cache's places


class Plan(NamedTuple):
    """How a sweep lays out its work. All are counts of cells, but for the last."""

    n_classes: int
    padded: int  # the classes, in whole quads
    pitch: int  # from row to row of theta and of the sums
    tile: int  # rows
    band: int  # dense columns
    down: int  # from row to row of the band's buffer
    across: int  # from column to column
    pace: int  # bytes of the next tile to fetch for each cell that is multiplied


def spans_for(design: Design, plan: Plan, start: int, stop: int) -> list[tuple[int, int]]:
    """The thread count has no say in them. Their sums are added one by one, so large sums call for few spans."""
    n_rows = max(1, stop - start)
    work = int(n_rows * _row_cost(design) * plan.padded)
    count = min(work // _SMALLEST_SPAN, _SPANS, math.isqrt(work // (_OUTPUT_COST * design.width * plan.padded)))
    count = max(count, work // _LARGEST_SPAN)
    step = _rounded_up(-(-n_rows // max(1, count - count % 2)), LANES)
    return [(first, min(first + step, stop)) for first in range(start, start + n_rows, step)]


def _row_cost(design: Design) -> float:
    return _ROW_COST + design.n_dense + _ENTRY_COST * (design.stored / max(1, design.n_rows) - design.n_dense)


def plan_for(design: Design, layout: Layout, n_classes: int) -> Plan:
    dense, padded = layout.plain_dense(), _rounded_up(n_classes, QUAD)
    if padded % _CONFLICTING_PITCH == 0:
        padded += QUAD
    pitch = n_classes if _is_used_in_place(design, layout) else padded
    tile, band = _tile_and_band(design, padded, isinstance(dense, ColumnMajor))
    if isinstance(dense, RowMajor):  # each of a pass's two products fetches half of the next tile
        return Plan(n_classes, padded, pitch, tile, band, LANES + band, 1, dense.values.itemsize // 2)
    return Plan(n_classes, padded, pitch, tile, band, 1, LANES + tile, 0)


def _is_used_in_place(design: Design, layout: Layout) -> bool:
    """Whether theta and the sums go without padding. A dense row's last quad then runs on into the sparse rows."""
    n_sparse = design.width - design.centrable.stop
    is_costly = _COPY_SHARE * _OUTPUT_COST * n_sparse > design.n_rows * _row_cost(design)
    return is_costly and n_sparse >= LANES and not layout.spare_columns


def _tile_and_band(design: Design, padded: int, is_by_columns: bool) -> tuple[int, int]:
    columns = _rounded_up(max(1, design.n_dense), LANES)
    if design.n_dense * padded > _SECOND_LEVEL_CACHE:
        tile, band = _LONGEST_TILE, _BAND
    elif is_by_columns and columns > _FEW_COLUMNS:
        tile, band = _TILE_BY_COLUMNS, _SLIM_BAND
    else:
        tile = min(_LONGEST_TILE, _FIRST_LEVEL_CACHE // (min(columns, _BAND) + 2 * padded))
        band = _BAND if columns <= _BAND else _SLIM_BAND
    return _rounded_up(max(1, min(tile, design.n_rows)), _TILE_UNIT), min(band, columns)


def _rounded_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
