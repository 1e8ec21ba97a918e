"""Pieces of LLVM IR that the instructions in `simd`, `across` and `quads` are built from."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

INT32, INT64 = ir.IntType(32), ir.IntType(64)


def shuffle(builder: Any, left: Any, right: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(INT32, len(lanes)), lanes))


def repeated(builder: Any, value: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.Constant(ir.VectorType(value.type, lanes), None), value, INT32(0))
    return shuffle(builder, single, single, [0] * lanes)


def pointer_to(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])
