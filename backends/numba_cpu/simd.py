"""A Numba type for eight float64 lanes, with arithmetic and the few other operations kernels need.

LLVM maps it to one AVX-512 register, two AVX2 ones or four NEON ones. Writing the vectors out
fixes the order of every sum, and compiles much faster than waiting for the auto-vectoriser.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

INT32, INT64 = ir.IntType(32), ir.IntType(64)


def shuffle(builder: Any, left: Any, right: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(INT32, len(lanes)), lanes))


def repeated(builder: Any, value: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.Constant(ir.VectorType(value.type, lanes), None), value, INT32(0))
    return shuffle(builder, single, single, [0] * lanes)


def pointer_to(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])


LANES = 8
LINE = 64  # bytes in a cache line
#: Bytes ahead of a steady read at which to prefetch. With several streams, that is about one wait for memory.
FETCH_DISTANCE = 512
#: Of the processor that Numba compiles for, which its settings can make a plainer one than this machine's.
HAS_AVX512 = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[-1]

DOUBLES, _WORDS = ir.VectorType(ir.DoubleType(), LANES), ir.VectorType(INT64, LANES)


class _Vector(types.Type):
    def __init__(self) -> None:
        super().__init__("fastlogit.Vector")


vector = _Vector()


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, DOUBLES)


def _spread(builder: Any, value: Any) -> Any:
    return value if isinstance(value.type, ir.VectorType) else repeated(builder, value, LANES)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    prototype = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), arguments)


def _define_arithmetic(operations: tuple[Any, ...], instruction: str) -> None:
    pairs = [(vector, vector), (vector, types.float64), (types.float64, vector)]

    def typer(context: Any) -> Callable[..., Any]:
        return lambda left, right: vector if (left, right) in pairs else None

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        left, right = (_spread(builder, argument) for argument in arguments)
        return getattr(builder, instruction)(left, right, flags=("contract",))

    for operation in operations:
        type_callable(operation)(typer)
        for pair in pairs:
            lower_builtin(operation, *pair)(lower)


_define_arithmetic((operator.add, operator.iadd), "fadd")
_define_arithmetic((operator.sub,), "fsub")
_define_arithmetic((operator.mul,), "fmul")
_define_arithmetic((operator.truediv,), "fdiv")


@intrinsic
def splat(typing: Any, value: Any) -> Any:
    """One number in every lane."""
    return vector(types.float64), lambda context, builder, signature, arguments: _spread(builder, arguments[0])


@intrinsic
def load(typing: Any, array: Any, index: Any, count: Any) -> Any:
    """Up to ``count`` elements from ``index`` on, as float64. Lanes past them are zero, and not read."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        stored = ir.VectorType(context.get_data_type(array.dtype), LANES)
        pointer = builder.bitcast(pointer_to(context, builder, array, *arguments[:2]), stored.as_pointer())
        values = cgutils.alloca_once(builder, stored)
        with builder.if_else(builder.icmp_signed(">=", arguments[2], INT64(LANES))) as (whole, partial):
            with whole:
                builder.store(builder.load(pointer, align=1), values)
            with partial:
                mask = builder.icmp_signed("<", _WORDS(list(range(LANES))), _spread(builder, arguments[2]))
                name = f"llvm.masked.load.v{LANES}{stored.element.intrinsic_name}.p0"
                builder.store(_call(builder, name, stored, pointer, INT32(1), mask, stored(None)), values)
        widen = builder.fpext if isinstance(array.dtype, types.Float) else builder.uitofp
        return widen(builder.load(values), DOUBLES)

    return vector(array, types.int64, types.int64), lower


@intrinsic
def item(typing: Any, array: Any, index: Any) -> Any:
    """``array[index]`` without the test for a negative index, which costs as much as the read."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(pointer_to(context, builder, array, *arguments))

    return array.dtype(array, types.int64), lower


@intrinsic
def add_to(typing: Any, array: Any, index: Any, value: Any) -> Any:
    """``array[index] += value``, likewise."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = pointer_to(context, builder, array, *arguments[:2])
        builder.store(builder.fadd(builder.load(pointer), arguments[2], flags=("contract",)), pointer)

    return types.void(array, types.int64, types.float64), lower


@intrinsic
def store(typing: Any, array: Any, index: Any, value: Any) -> Any:
    """Write all the lanes to a float64 array, which must have room for them."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = builder.bitcast(pointer_to(context, builder, array, *arguments[:2]), DOUBLES.as_pointer())
        builder.store(arguments[2], pointer, align=1)

    return types.void(array, types.int64, vector), lower


@intrinsic
def address(typing: Any, array: Any, index: Any) -> Any:
    """Where an element is, or would be."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(pointer_to(context, builder, array, *arguments), INT64)

    return types.int64(array, types.int64), lower


@intrinsic
def prefetch(typing: Any, place: Any) -> Any:
    """Start fetching the cache line at an address. One that is out of bounds is harmless."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        for_reading, into_second_level, as_data = INT32(0), INT32(2), INT32(1)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, into_second_level, as_data)

    return types.void(types.int64), lower


@intrinsic
def cells_per_line(typing: Any, array: Any) -> Any:
    """The elements in a cache line. Unlike ``itemsize`` it is known when compiling."""
    return types.int64(array), lambda *_: INT64(8 * LINE // array.dtype.bitwidth)


def _choice(comparison: str) -> Any:
    """``then if left <comparison> right else otherwise``, lane by lane. Any of the four may be a float64."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        spread = [_spread(builder, argument) for argument in arguments]
        return builder.select(builder.fcmp_ordered(comparison, spread[0], spread[1]), spread[2], spread[3])

    @intrinsic
    def choose(typing: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
        return vector(left, right, then, otherwise), lower

    return choose


if_less, if_equal = _choice("<"), _choice("==")


@intrinsic
def magnitude(typing: Any, value: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, f"llvm.fabs.v{LANES}f64", DOUBLES, arguments[0])

    return vector(vector), lower


@intrinsic
def low_bits_as_exponent(typing: Any, value: Any) -> Any:
    """Shift each lane's last twelve bits into the place of a float64's sign and exponent."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(arguments[0], _WORDS), _WORDS([52] * LANES)), DOUBLES)

    return vector(vector), lower


@intrinsic
def exponent(typing: Any, value: Any) -> Any:
    """The logarithm to base two of each positive lane, rounded down."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        biased = builder.lshr(builder.bitcast(arguments[0], _WORDS), _WORDS([52] * LANES))
        large = builder.or_(biased, builder.bitcast(DOUBLES([2.0**52] * LANES), _WORDS))  # whose last bit is worth 1
        return builder.fsub(builder.bitcast(large, DOUBLES), DOUBLES([2.0**52 + 1023] * LANES))

    return vector(vector), lower


@intrinsic
def multiply_add(typing: Any, left: Any, right: Any, addend: Any) -> Any:
    """``left * right + addend``, in one instruction even where the product is also used elsewhere."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, f"llvm.fmuladd.v{LANES}f64", DOUBLES, *(_spread(builder, one) for one in arguments))

    return vector(left, right, addend), lower


@intrinsic
def polynomial(typing: Any, value: Any, coefficients: Any) -> Any:
    """Evaluate a tuple of coefficients, lowest power first, by Horner's rule."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        *terms, result = (_spread(builder, term) for term in cgutils.unpack_tuple(builder, arguments[1]))
        for term in reversed(terms):
            result = builder.fadd(builder.fmul(result, arguments[0], flags=("contract",)), term, flags=("contract",))
        return result

    return vector(vector, coefficients), lower


@intrinsic
def root(typing: Any, value: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, f"llvm.sqrt.v{LANES}f64", DOUBLES, arguments[0])

    return vector(vector), lower


@intrinsic
def last_lanes(typing: Any, value: Any, count: Any) -> Any:
    """The last ``count`` lanes as they are, and zero in the others."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        is_kept = builder.icmp_signed("<", _WORDS(list(range(LANES))[::-1]), _spread(builder, arguments[1]))
        return builder.select(is_kept, arguments[0], DOUBLES(None))

    return vector(vector, types.int64), lower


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


# Instructions for matrices with a cell for each class in a row, taken four cells at a time.
#
# With the eight lanes of `simd`, ten classes would cost as much as sixteen.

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

    It takes ``(left, right, out, row, column, rows, depth)``, where the first three are `class_kernels.Strided`. It
    reads a whole patch's operands, but writes at most ``rows`` rows.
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
    """The address of a cell of a `class_kernels.Strided`, and its steps down and across."""
    cells, down, across = cgutils.unpack_tuple(builder, matrix)
    index = builder.add(builder.mul(row, down), builder.mul(column, across))
    return pointer_to(context, builder, matrix_type[0], cells, index), down, across
