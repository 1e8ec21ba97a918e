"""Instructions that work across the lanes of `simd`'s vectors: totals and transpositions."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .llvm import INT32, INT64, pointer_to, shuffle
from .simd import DOUBLES, LANES, vector


@intrinsic
def lane_of(typing: Any, value: Any, lane: Any) -> Any:
    return types.float64(vector, types.int64), lambda context, builder, _, given: builder.extract_element(*given)


def _add_neighbours(builder: Any, left: Any, right: Any, count: int) -> Any:
    """The first ``count`` sums of adjacent lanes, in the two vectors laid end to end."""
    even, odd = (shuffle(builder, left, right, list(range(first, 2 * count, 2))) for first in (0, 1))
    return builder.fadd(even, odd)


@intrinsic
def total(typing: Any, value: Any) -> Any:
    """The sum of the lanes."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums = arguments[0]
        while sums.type.count > 1:
            sums = _add_neighbours(builder, sums, sums, sums.type.count // 2)
        return builder.extract_element(sums, INT32(0))

    return types.float64(vector), lower


def _totals(builder: Any, vectors: list[Any]) -> Any:
    """Four vectors' totals in four lanes, for about the price of one."""
    quads = [builder.fadd(*(shuffle(builder, one, one, list(range(at, at + 4))) for at in (0, 4))) for one in vectors]
    low, high = [
        builder.fadd(shuffle(builder, left, right, [0, 4, 2, 6]), shuffle(builder, left, right, [1, 5, 3, 7]))
        for left, right in (quads[:2], quads[2:])
    ]
    return builder.fadd(shuffle(builder, low, high, [0, 1, 6, 7]), shuffle(builder, low, high, [2, 3, 4, 5]))


@intrinsic
def add_totals(typing: Any, array: Any, index: Any, vectors: Any) -> Any:
    """Add the totals of four vectors to the four cells from ``index`` on."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        sums = _totals(builder, cgutils.unpack_tuple(builder, arguments[2]))
        pointer = builder.bitcast(pointer_to(context, builder, array, *arguments[:2]), sums.type.as_pointer())
        builder.store(builder.fadd(builder.load(pointer, align=1), sums), pointer, align=1)

    return types.void(array, types.int64, vectors), lower


@intrinsic
def store_totals(typing: Any, array: Any, index: Any, step: Any, vectors: Any) -> Any:
    """Write the totals of four vectors ``step`` cells apart."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        sums = _totals(builder, cgutils.unpack_tuple(builder, arguments[3]))
        for lane in range(4):
            place = builder.add(arguments[1], builder.mul(arguments[2], INT64(lane)))
            pointer = pointer_to(context, builder, array, arguments[0], place)
            builder.store(builder.extract_element(sums, INT32(lane)), pointer)

    return types.void(array, types.int64, types.int64, vectors), lower


@intrinsic
def transpose(typing: Any, array: Any, index: Any) -> Any:
    """Transpose, in place, the eight vectors that start at ``index``."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = builder.bitcast(pointer_to(context, builder, array, *arguments), DOUBLES.as_pointer())
        places = [builder.gep(pointer, [INT64(line)]) for line in range(LANES)]
        lines = [builder.load(place, align=1) for place in places]
        for _ in range(3):  # dealing a deck of 64 into two piles, three times over, transposes it
            pairs = list(zip(lines[::2], lines[1::2], strict=True))
            lines = [shuffle(builder, *pair, list(range(pile, 2 * LANES, 2))) for pile in (0, 1) for pair in pairs]
        for line, place in zip(lines, places, strict=True):
            builder.store(line, place, align=1)

    return types.void(array, types.int64), lower


@intrinsic
def load_columns(typing: Any, array: Any, index: Any, places: Any) -> Any:
    """Eight rows of ``len(places)`` cells each from ``index`` on, as a tuple with a vector for each column."""
    width = len(places)

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = pointer_to(context, builder, array, *arguments[:2])
        pair_type = ir.VectorType(context.get_data_type(array.dtype), 2).as_pointer()

        def pairs(column: int, rows: range) -> Any:
            """Two neighbouring cells of each of four rows, which loads put in place more cheaply than shuffles do."""
            places = (builder.bitcast(builder.gep(start, [INT64(row * width + column)]), pair_type) for row in rows)
            parts = [builder.load(place, align=1) for place in places]
            low, high = (shuffle(builder, parts[at], parts[at + 1], list(range(4))) for at in (0, 2))
            return builder.fpext(shuffle(builder, low, high, list(range(LANES))), DOUBLES)

        columns = {}
        for column in sorted({min(first, width - 2) for first in range(0, width, 2)}, reverse=True):
            even, odd = (pairs(column, range(first, LANES, 2)) for first in (0, 1))
            for side in (0, 1):
                lanes = [row - row % 2 + side + LANES * (row % 2) for row in range(LANES)]
                columns[column + side] = shuffle(builder, even, odd, lanes)
        return context.make_tuple(builder, signature.return_type, [columns[column] for column in range(width)])

    return types.UniTuple(vector, width)(array, types.int64, places), lower
