"""The float64 product of the tensor cores, which Numba has no function for.

A warp multiplies 16 by 4 cells with 4 by 8. Its thread ``4 * g + t`` holds cells ``[g, t]`` and ``[g + 8, t]`` of the
first factor, ``[t, g]`` of the second, and columns ``2 * t`` and ``2 * t + 1`` of rows ``g`` and ``g + 8`` of the sum.
Rounding is that of ordinary float64 arithmetic.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import float64, types

from .compiler import helper
from .runtime import SIMULATED

_MMA = "mma.sync.aligned.{}.row.col.f64.f64.f64.f64 "
_AT_ONCE = _MMA.format("m16n8k4") + "{$0, $1, $2, $3}, {$4, $5}, {$6}, {$0, $1, $2, $3};"
_BY_HALVES = "".join(
    _MMA.format("m8n8k4") + f"{{{sums}}}, {{{a}}}, {{$6}}, {{{sums}}};"
    for sums, a in (("$0, $1", "$4"), ("$2, $3", "$5"))
)


def _instruction(assembly: str) -> Any:
    """A function of the first factor's two cells, the second's one and the four sums, which returns the new sums."""
    if SIMULATED:
        return None
    from numba.cuda.extending import intrinsic

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        double = ir.DoubleType()
        kind = ir.FunctionType(ir.LiteralStructType([double] * 4), [double] * 7)
        sums = builder.asm(kind, assembly, "=d,=d,=d,=d,d,d,d,0,1,2,3", arguments, side_effect=True)
        return context.make_tuple(builder, signature.return_type, [builder.extract_value(sums, i) for i in range(4)])

    def multiply_add(typing: Any, a0: Any, a1: Any, b: Any, c0: Any, c1: Any, c2: Any, c3: Any) -> Any:
        return types.UniTuple(float64, 4)(*[float64] * 7), lower

    return intrinsic(multiply_add)


_at_once, _by_halves = _instruction(_AT_ONCE), _instruction(_BY_HALVES)


@helper
def multiply_add(generation: Any, upper: Any, lower: Any, other: Any, sums: Any) -> Any:
    """``generation`` must be a constant, as the 8th has no instruction for all 16 rows."""
    if generation == 8:
        return _by_halves(upper, lower, other, sums[0], sums[1], sums[2], sums[3])
    return _at_once(upper, lower, other, sums[0], sums[1], sums[2], sums[3])
