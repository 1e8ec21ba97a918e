"""Instructions for matrices with a cell for each class in a row, taken four cells at a time.

With the eight lanes of `simd`, ten classes would cost as much as sixteen.
"""

from __future__ import annotations

from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .llvm import INT64, pointer_to, repeated, shuffle
from .simd import HAS_AVX512, LANES

QUAD = 4


def _lines(builder: Any, start: Any, step: Any, count: int) -> list[Any]:
    return [builder.gep(start, [builder.mul(step, INT64(line))]) for line in range(count)]


def _vector_at(builder: Any, start: Any, index: int, lanes: int) -> Any:
    return builder.bitcast(builder.gep(start, [INT64(index)]), ir.VectorType(ir.DoubleType(), lanes).as_pointer())


def _add_to(builder: Any, place: Any, value: Any) -> None:
    builder.store(builder.fadd(builder.load(place, align=8), value, flags=("contract",)), place, align=8)


@intrinsic
def add_quad(typing: Any, target: Any, to: Any, source: Any, at: Any, factor: Any) -> Any:
    """``target[to : to + 4] += factor * source[at : at + 4]``."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        written, read = (
            _vector_at(builder, pointer_to(context, builder, array, *arguments[place : place + 2]), 0, QUAD)
            for array, place in ((target, 0), (source, 2))
        )
        scaled = builder.fmul(builder.load(read, align=8), repeated(builder, arguments[4], QUAD), flags=("contract",))
        _add_to(builder, written, scaled)

    return types.void(target, types.int64, source, types.int64, types.float64), lower


@intrinsic
def turn(typing: Any, target: Any, to: Any, target_pitch: Any, source: Any, at: Any, source_pitch: Any) -> Any:
    """Copy the transpose of a square of four rows and four columns."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        written, read = (
            _lines(
                builder, pointer_to(context, builder, array, *arguments[place : place + 2]), arguments[place + 2], QUAD
            )
            for array, place in ((target, 0), (source, 3))
        )
        rows = [builder.load(_vector_at(builder, line, 0, QUAD), align=8) for line in read]
        top, bottom = (
            [shuffle(builder, rows[row], rows[row + 1], lanes) for lanes in ([0, 4, 2, 6], [1, 5, 3, 7])]
            for row in (0, 2)
        )
        for line, (lanes, half) in zip(written, product(([0, 1, 4, 5], [2, 3, 6, 7]), (0, 1)), strict=True):
            builder.store(shuffle(builder, top[half], bottom[half], lanes), _vector_at(builder, line, 0, QUAD), 8)

    return types.void(target, types.int64, types.int64, source, types.int64, types.int64), lower


def patch_product(height: int, width: int) -> Any:
    """An instruction that adds to a patch of a matrix product, while all its sums stay in registers.

    It takes ``(left, right, out, row, column, rows, depth)``, where the first three are `products.Strided`. It reads a
    whole patch's operands, but writes at most ``rows`` rows.
    """
    lanes = LANES if HAS_AVX512 and width % LANES == 0 else QUAD
    columns, zero = range(0, width, lanes), ir.VectorType(ir.DoubleType(), lanes)(None)

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.function.attributes.add("optsize")  # or LLVM unrolls the loop, and then runs out of registers
        row, column, rows, depth = arguments[3:]
        corners = zip(signature.args, arguments, (row, INT64(0), row), (INT64(0), column, column), strict=False)
        (left, down, across), (right, pitch, _), (out, out_pitch, _) = (
            _corner(context, builder, *at) for at in corners
        )
        sums = [[cgutils.alloca_once_value(builder, zero) for _ in columns] for _ in range(height)]
        left_rows = _lines(builder, left, down, height)
        with cgutils.for_range(builder, depth) as loop:
            right_row = builder.gep(right, [builder.mul(loop.index, pitch)])
            vectors = [builder.load(_vector_at(builder, right_row, at, lanes), align=8) for at in columns]
            step = builder.mul(loop.index, across)
            for left_row, line_sums in zip(left_rows, sums, strict=True):
                factor = repeated(builder, builder.load(builder.gep(left_row, [step])), lanes)
                for vector, total in zip(vectors, line_sums, strict=True):
                    _add_to(builder, total, builder.fmul(factor, vector, flags=("contract",)))
        for line, out_row in enumerate(_lines(builder, out, out_pitch, height)):
            with builder.if_then(builder.icmp_signed("<", INT64(line), rows), likely=True):
                for at, total in zip(columns, sums[line], strict=True):
                    _add_to(builder, _vector_at(builder, out_row, at, lanes), builder.load(total, align=8))

    @intrinsic
    def add_patch(typing: Any, left: Any, right: Any, out: Any, row: Any, column: Any, rows: Any, depth: Any) -> Any:
        return types.void(left, right, out, *[types.int64] * 4), lower

    return add_patch


def _corner(context: Any, builder: Any, matrix_type: Any, matrix: Any, row: Any, column: Any) -> tuple[Any, Any, Any]:
    """The address of a cell of a `products.Strided`, and its steps down and across."""
    cells, down, across = cgutils.unpack_tuple(builder, matrix)
    index = builder.add(builder.mul(row, down), builder.mul(column, across))
    return pointer_to(context, builder, matrix_type[0], cells, index), down, across
