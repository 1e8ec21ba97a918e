"""The loop over tiles for many classes. It is serial, releases the GIL and writes into its arguments.

A tile's dense cells are centred and widened to float64 a *band* of columns at a time, into a buffer that stays in cache
while every class passes by. The first band also has the column of ones. Each band overwrites the last, so a wide tile
is copied again for its sums, from the cache and not from memory.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypeAlias

from numba import float64, int64

from ..arrays import Array
from ..rows import Design
from .column_major import ColumnMajor
from .compiler import Kernel, helper, method, routine
from .layout import KernelLayout
from .loss import exp, log1p, row_weights
from .row_major import RowMajor
from .simd import (
    HAS_AVX512,
    LANES,
    LINE,
    QUAD,
    add_quad,
    add_to,
    address,
    if_equal,
    if_less,
    item,
    load,
    patch_product,
    prefetch,
    splat,
    store,
    total,
    turn,
)
from .sparse import start_of, value_of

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


class ClassTiling(NamedTuple):
    """How a sweep lays out its work. All are counts of cells, but for the last."""

    n_classes: int
    padded: int  # the classes, in whole quads
    pitch: int  # from row to row of theta and of the sums
    tile: int  # rows
    band: int  # dense columns
    down: int  # from row to row of the band's buffer
    across: int  # from column to column
    pace: int  # bytes of the next tile to fetch for each cell that is multiplied


def spans_for(design: Design, plan: ClassTiling, start: int, stop: int) -> list[tuple[int, int]]:
    """The thread count has no say in them. Their sums are added one by one, so large sums call for few spans."""
    n_rows = max(1, stop - start)
    work = int(n_rows * _row_cost(design) * plan.padded)
    count = min(work // _SMALLEST_SPAN, _SPANS, math.isqrt(work // (_OUTPUT_COST * design.width * plan.padded)))
    count = max(count, work // _LARGEST_SPAN)
    step = _rounded_up(-(-n_rows // max(1, count - count % 2)), LANES)
    return [(first, min(first + step, stop)) for first in range(start, start + n_rows, step)]


def _row_cost(design: Design) -> float:
    return _ROW_COST + design.n_dense + _ENTRY_COST * (design.stored / max(1, design.n_rows) - design.n_dense)


def plan_for(design: Design, layout: KernelLayout, n_classes: int) -> ClassTiling:
    dense, padded = layout.plain_dense(), _rounded_up(n_classes, QUAD)
    if padded % _CONFLICTING_PITCH == 0:
        padded += QUAD
    pitch = n_classes if _is_used_in_place(design, layout) else padded
    tile, band = _tile_and_band(design, padded, isinstance(dense, ColumnMajor))
    if isinstance(dense, RowMajor):  # each of a pass's two products fetches half of the next tile
        return ClassTiling(n_classes, padded, pitch, tile, band, LANES + band, 1, dense.values.itemsize // 2)
    return ClassTiling(n_classes, padded, pitch, tile, band, 1, LANES + tile, 0)


def _is_used_in_place(design: Design, layout: KernelLayout) -> bool:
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


# Products of a tile's dense and sparse cells with matrices that have a column for each class.
#
# Vectors run along the classes and the cells of X are taken one at a time, so the same loops serve every layout, and
# both ``X @ theta`` and ``X.T @ residuals``.

#: (cells, down, across): cell (i, j) is ``cells[i * down + j * across]``. Where columns are classes, ``across`` is 1.
Strided: TypeAlias = tuple[Array, int, int]

# The (rows, classes) of patches whose sums just fill the registers, for many classes and for what is left of them.
_WIDE, _MIDDLING, _SLIM = ((8, 16), (8, 8), (8, 4)) if HAS_AVX512 else ((4, 12), (6, 8), (8, 4))
_add_wide, _add_middling, _add_slim = (patch_product(*shape) for shape in (_WIDE, _MIDDLING, _SLIM))
#: `add_dense` may read this many rows past the end of its left operand.
OVERHANG = 8
_AHEAD = 8  # entries, whose work takes about as long as a read from the last-level cache
_LINES_FETCHED = 3  # the processor follows a longer row by itself


@routine
def add_dense(left: Strided, right: Strided, out: Strided, shape: tuple[int, int, int], ahead: int, pace: int) -> int:
    """``out += left @ right``, where ``shape`` is (rows, depth, classes) and the classes are whole quads.

    So that memory is never idle, it fetches ``pace`` bytes from the address ``ahead`` on for each cell of ``left``.
    Returns where that ends.
    """
    (rows, depth, classes), column = shape, 0
    end = ahead + pace * rows * depth
    while column < classes:
        rest, row = classes - column, 0
        is_wide = rest >= _WIDE[1] and rest != _WIDE[1] + QUAD  # two middling patches beat a wide and a slim one
        height, width = _WIDE if is_wide else _MIDDLING if rest > QUAD else _SLIM
        while row < rows:
            due = min(end, ahead + pace * height * depth)
            while ahead < due:
                prefetch(ahead)
                ahead += LINE
            if is_wide:
                _add_wide(left, right, out, row, column, rows - row, depth)
            elif rest > QUAD:
                _add_middling(left, right, out, row, column, rows - row, depth)
            else:
                _add_slim(left, right, out, row, column, rows - row, depth)
            row += height
        column += width
    return end


@helper
def add_row(target: Array, to: int, source: Array, at: int, size: int, factor: float) -> None:
    """``target[to : to + size] += factor * source[at : at + size]``."""
    done = 0
    while done + QUAD <= size:
        add_quad(target, to + done, source, at + done, factor)
        done += QUAD
    for _ in range(QUAD - 1):  # a bound that is compiled in, so that LLVM unrolls the loop and does not vectorise it
        if done == size:
            break
        add_to(target, to + done, factor * item(source, at + done))
        done += 1


@routine
def add_sparse(block: Any, first: int, count: int, slopes: Strided, etas: Strided) -> None:
    """``etas += X @ slopes``, for a block from `sparse`."""
    values, columns, row_starts, per_row = block
    entry, pitch = start_of(row_starts, per_row, first), slopes[1]
    for row in range(count):
        end = start_of(row_starts, per_row, first + row + 1)
        while entry < end:
            _fetch(values, columns, entry, slopes)
            at, value = int64(item(columns, entry)) * pitch, float64(value_of(values, entry))
            add_row(etas[0], row * etas[1], slopes[0], at, pitch, value)
            entry += 1


@routine
def add_sparse_transposed(block: Any, first: int, count: int, is_squared: bool, factors: Strided, out: Strided) -> None:
    """``out += X.T @ factors``, or the same for the squares of X."""
    values, columns, row_starts, per_row = block
    entry, pitch = start_of(row_starts, per_row, first), out[1]
    for row in range(count):
        end = start_of(row_starts, per_row, first + row + 1)
        while entry < end:
            _fetch(values, columns, entry, out)
            to, value = int64(item(columns, entry)) * pitch, float64(value_of(values, entry))
            add_row(out[0], to, factors[0], row * factors[1], pitch, value * value if is_squared else value)
            entry += 1


@helper
def _fetch(values: Any, columns: Array, entry: int, matrix: Strided) -> None:
    """Fetch the start of the row that a later entry will need. Codes seldom have enough columns to leave the cache."""
    if values is not None:
        start = address(matrix[0], int64(item(columns, min(entry + _AHEAD, columns.size - 1))) * matrix[1])
        for line in range(_LINES_FETCHED):
            prefetch(start + line * LINE)


# From a tile's linear predictors for many classes to its loss, residuals and curvatures, eight rows at a time.
#
# `softmax.Softmax` is the specification. The tile is first *turned*, so that a vector holds one class for eight rows:
# row i and class k are at ``i // 8 * 8 * pitch + k * 8 + i % 8``. Then no lane is idle, however few the classes.


@routine
def set_odds(labels: Array, weights: Array, count: int, n_classes: int, etas: Strided, odds: Array) -> Any:
    """Fill the turned ``odds`` of each class against a row's likeliest.

    Returns the part of the loss that comes from how far each row's own class is behind that one.
    """
    cells, pitch, _ = etas
    loss = splat(0.0)
    # Several short loops, because the processor overlaps the steps of a short loop far better.
    for row in range(0, count, LANES):
        for column in range(0, pitch, QUAD):
            turn(odds, row * pitch + column * LANES, LANES, cells, row * pitch + column, pitch)
            turn(odds, row * pitch + column * LANES + QUAD, LANES, cells, (row + QUAD) * pitch + column, pitch)
    for row in range(0, count, LANES):
        label, top = load(labels, row, count - row), load(odds, row * pitch, LANES)
        own = top
        for column in range(1, n_classes):
            eta = load(odds, row * pitch + column * LANES, LANES)
            top, own = if_less(top, eta, eta, top), if_equal(label, float64(column), eta, own)
        loss += row_weights(weights, row, count - row) * (top - own)
        store(cells, row, top)  # the etas are spent, and lend their room
    for column in range(n_classes):
        for row in range(0, count, LANES):
            at = row * pitch + column * LANES
            store(odds, at, exp(load(odds, at, LANES) - load(cells, row, LANES)))
    return total(loss)


@routine
def set_residuals(labels: Array, weights: Array, count: int, n_classes: int, odds: Array, out: Strided) -> Any:
    """Fill ``out``, and spoil the ``odds``. Returns the rest of the loss.

    The odds of a row's other classes are summed apart from its own, so that a small residual keeps its precision.
    """
    cells, pitch, _ = out
    loss = splat(0.0)
    for row in range(0, count, LANES):
        label, start = load(labels, row, count - row), row * pitch
        own = others = splat(0.0)
        for column in range(n_classes):
            these = load(odds, start + column * LANES, LANES)
            mine = if_equal(label, float64(column), these, 0.0)
            own, others = own + mine, others + (these - mine)
        store(cells, row, others + (own - 1.0))  # the odds against a likeliest class, kept for the next loop
        scale, against = row_weights(weights, row, count - row) / (own + others), 0.0 - others
        for column in range(n_classes):
            at = start + column * LANES
            store(odds, at, if_equal(label, float64(column), against, load(odds, at, LANES)) * scale)
    for row in range(0, count, LANES):
        loss += row_weights(weights, row, count - row) * log1p(load(cells, row, LANES))
    _turn_back(odds, count, n_classes, out)
    return total(loss)


@routine
def set_curvatures(weights: Array, count: int, n_classes: int, odds: Array, turned: Array, out: Strided) -> None:
    """Fill ``out``, by way of ``turned``. The odds below 1 are summed apart from the others, for their precision."""
    for row in range(0, count, LANES):
        start, below, tied = row * out[1], splat(0.0), splat(0.0)
        for at in range(start, start + n_classes * LANES, LANES):
            these = load(odds, at, LANES)
            below, tied = below + if_less(these, 1.0, these, 0.0), tied + if_less(these, 1.0, 0.0, these)
        scale = row_weights(weights, row, count - row) / ((tied + below) * (tied + below))
        for at in range(start, start + n_classes * LANES, LANES):
            these = load(odds, at, LANES)
            store(turned, at, these * ((tied - these) + below) * scale)
    _turn_back(turned, count, n_classes, out)


@routine
def _turn_back(turned: Array, count: int, n_classes: int, out: Strided) -> None:
    """The cells past the last class become zero."""
    cells, pitch, _ = out
    for column in range(n_classes, pitch):
        for row in range(0, count, LANES):
            store(turned, row * pitch + column * LANES, splat(0.0))
    for row in range(0, count, LANES):
        for column in range(0, pitch, QUAD):
            turn(cells, row * pitch + column, pitch, turned, row * pitch + column * LANES, LANES)
            turn(cells, (row + QUAD) * pitch + column, pitch, turned, row * pitch + column * LANES + QUAD, LANES)


#: What a sweep does. MARGINS writes each row's linear predictors. SUMS multiplies by given values in place of
#: residuals. The others add to the gradient, and DIAGONAL also to the Hessian's first row and its diagonal.
MARGINS, SUMS, GRADIENT, DIAGONAL = range(4)

_copy_band, _upcoming = map(method, ("copy_band", "upcoming"))


def scratch_size(plan: ClassTiling) -> int:
    """Room for four matrices of a tile's classes and for a band, and to start them on a cache line."""
    band = (LANES + plan.band + OVERHANG) * plan.across + (plan.tile + OVERHANG) * plan.down
    return 4 * plan.tile * plan.padded + band + 2 * LANES


@Kernel
def sweep(
    dense: Any,
    entries: Any,
    response: Any,
    span: tuple[int, int],
    plan: ClassTiling,
    goal: int,
    theta: Array,
    centre: Array,
    scratch: Array,
    out: Array,
) -> float:
    """Returns the loss. One kernel serves every goal, to compile once. ``scratch`` must start as zeros.

    ``response`` is (classes, weights, offsets), where an empty array stands for none. The offsets start at the span's
    first row, and so does ``out`` for MARGINS. For SUMS the given values take the offsets' place.
    """
    (start, stop), (labels, weights, offsets) = span, response
    n_classes, size, loss = plan.n_classes, plan.tile * plan.padded, 0.0
    scratch = scratch[-address(scratch, 0) % LINE // 8 :]
    etas, curvatures = (scratch, plan.padded, 1), (scratch[size:], plan.padded, 1)
    odds, turned, band = scratch[2 * size :], scratch[3 * size :], scratch[4 * size :]
    lines, first_sparse = 3 if goal == DIAGONAL else 1, (1 + centre.size) * plan.pitch
    for row in range(plan.tile):
        band[(LANES - 1) * plan.across + row * plan.down] = 1.0
    for first in range(start, stop, plan.tile):
        count, done = min(plan.tile, stop - first), (first - start) * n_classes
        ahead = 0 if dense is None else _upcoming(dense, first, count)[0]
        _start_etas(offsets[done:], count, plan, scratch)
        if goal != SUMS:
            ahead = _add_etas(dense, first, count, plan, theta, centre, band, etas, ahead)
            if entries is not None:
                add_sparse(entries, first, count, (theta[first_sparse:], plan.pitch, 1), etas)
        if goal == MARGINS:
            _copy_rows(etas, count, n_classes, out[done:])
            continue

        if goal != SUMS:
            own, weight = labels[first:], weights[first:]
            loss += set_odds(own, weight, count, n_classes, etas, odds)
            if goal == DIAGONAL:
                set_curvatures(weight, count, n_classes, odds, turned, curvatures)
            loss += set_residuals(own, weight, count, n_classes, odds, etas)
        for line in range(lines):
            factors, sums = curvatures if line else etas, out[line * (out.size // lines) :]
            is_stale = goal == SUMS or centre.size > plan.band
            _add_sums(dense, first, count, plan, is_stale, line == 2, centre, band, factors, sums, ahead)
            if entries is not None:
                rest = (sums[first_sparse:], plan.pitch, 1)
                add_sparse_transposed(entries, first, count, line == 2, factors, rest)
    return loss


@helper
def _start_etas(offsets: Array, count: int, plan: ClassTiling, etas: Array) -> None:
    for cell in range(0, plan.tile * plan.padded, LANES):
        store(etas, cell, splat(0.0))
    for row in range(count if offsets.size else 0):
        add_row(etas, row * plan.padded, offsets, row * plan.n_classes, plan.n_classes, 1.0)


@helper
def _add_etas(
    dense: Any,
    first: int,
    count: int,
    plan: ClassTiling,
    theta: Array,
    centre: Array,
    band: Array,
    etas: Strided,
    ahead: int,
) -> Any:
    """``etas += [1 | dense - centre] @ theta``. Returns how far the next tile has been fetched."""
    for column in range(0, max(1, centre.size), plan.band):
        width, ones = min(plan.band, centre.size - column), 0 if column else 1
        _fill(dense, first, count, column, width, centre, _from_column(band, plan, 0))
        slopes, shape = (theta[(1 + column - ones) * plan.pitch :], plan.pitch, 1), (count, ones + width, plan.padded)
        ahead = add_dense(_from_column(band, plan, -ones), slopes, etas, shape, ahead, plan.pace)
    return ahead


@helper
def _add_sums(
    dense: Any,
    first: int,
    count: int,
    plan: ClassTiling,
    is_stale: bool,
    is_squared: bool,
    centre: Array,
    band: Array,
    factors: Strided,
    out: Array,
    ahead: int,
) -> None:
    """``out += [1 | dense - centre].T @ factors``. Unless it is stale, the buffer holds the tile's only band."""
    for column in range(0, max(1, centre.size), plan.band):
        width, ones = min(plan.band, centre.size - column), 0 if column else 1
        if is_stale:
            _fill(dense, first, count, column, width, centre, _from_column(band, plan, 0))
        if is_squared:
            _square(_from_column(band, plan, 0), count, width)
        transposed = (_from_column(band, plan, -ones)[0], plan.across, plan.down)
        sums, shape = (out[(1 + column - ones) * plan.pitch :], plan.pitch, 1), (ones + width, count, plan.padded)
        ahead = add_dense(transposed, factors, sums, shape, ahead, plan.pace)


@routine
def _fill(dense: Any, first: int, count: int, column: int, width: int, centre: Array, band: Strided) -> None:
    if dense is not None:
        _copy_band(dense, first, count, column, width, centre, band)


@helper
def _square(band: Strided, count: int, width: int) -> None:
    cells, down, across = band
    for cell in range(0, (count - 1) * down + (width - 1) * across + 1, LANES):
        store(cells, cell, load(cells, cell, LANES) * load(cells, cell, LANES))


@helper
def _from_column(band: Array, plan: ClassTiling, column: int) -> Strided:
    """The dense cells start a vector into the buffer, which aligns them and leaves column -1 for the ones."""
    return band[(LANES + column) * plan.across :], plan.down, plan.across


@helper
def _copy_rows(source: Strided, count: int, n_classes: int, out: Array) -> None:
    for row in range(count):
        for column in range(n_classes):
            out[row * n_classes + column] = source[0][row * source[1] + column]
