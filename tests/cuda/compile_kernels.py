"""Compile and link the CUDA kernels as a launch would, with no GPU, and print what ptxas says of each as JSON."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from numba import boolean, float32, float64, int32, int64, types, uint8

from fastlogit.backends.numba_cuda import (
    class_passes,
    cross_products,
    kernels,
    matrix,
    runtime,
    softmax,
    sparse,
    sweep,
    vectors,
)

VECTOR, MATRIX, INDICES = float64[::1], float64[:, ::1], int64[::1]


def swept(width, layout, dtype, mode=sweep.FUSED, outcome=uint8):
    tiling = sweep.Tiling.of(min(width, sweep.widest_panel(layout != "F")), layout != "F", dtype.bitwidth // 8)
    per_row = (VECTOR, outcome[::1], VECTOR, VECTOR, VECTOR)
    arguments = (types.Array(dtype, 2, layout), int64, int64, int64, VECTOR, VECTOR, *per_row, MATRIX)
    return f"sweep {mode} {width} {layout} {dtype}", sweep.sweep_kernel(tiling, mode), arguments


def dense_signatures(generation):
    cases = [(0, "C"), (4, "C"), (4, "F"), (32, "C"), (100, "F"), (768, "C"), (2000, "F"), (2048, "C"), (4096, "C")]
    for width, layout in cases:
        yield from (swept(width, layout, dtype) for dtype in (float32, float64))
    yield swept(9, "A", float64, outcome=float64)
    yield from (swept(4096, "C", float32, mode) for mode in (sweep.ETA, sweep.SUMS, sweep.SQUARES))
    for width, dtype, layout, has_shares, cores in (
        (9, float64, "C", True, generation),
        (64, float64, "F", False, generation),
        (64, float32, "C", False, 0),
        (500, float64, "C", False, generation),
        (500, float32, "F", True, generation),
    ):
        kernel = cross_products.products_kernel(cross_products.Square.of(width), layout == "C", has_shares, cores)
        arguments = (types.Array(dtype, 2, layout), int64, int64, VECTOR, VECTOR, VECTOR, int64, MATRIX)
        yield f"products {width} {layout} {dtype}", kernel, arguments
    yield "add_rows", kernels.add_rows, (MATRIX, MATRIX, VECTOR)
    yield "advance", kernels.advance, (VECTOR, VECTOR, MATRIX, float64, VECTOR, int64)
    yield "largest_of", kernels.largest_of, (VECTOR, VECTOR, VECTOR, float64, VECTOR)
    yield "squared_rows", kernels.squared_rows, (VECTOR, int64, VECTOR)
    yield "mark_rows", matrix.mark_rows, (float32[:, :], boolean, boolean, uint8[::1])
    for source, target in ((float32, float32), (int64, float64), (boolean, float32)):
        yield f"gather {source}", matrix.gather, (source[:, :], *(INDICES, int64, int64) * 2, target[:, ::1])


def vector_signatures():
    for values in (int64[::1], float32[:], boolean[::1]):
        yield f"summarise {values}", vectors.summarise, (values, MATRIX)
    yield "count_classes", vectors.count_classes, (int64[::1], int64, VECTOR, MATRIX)
    yield "look_up", vectors.look_up, (float32[:], int64, uint8[::1], uint8[::1])
    yield "scale", vectors.scale, (float32[:], VECTOR, float64, float64, VECTOR)
    plan = (int64, int64, int64, float64, int64)
    yield "choose", vectors.choose, (uint8[::1], VECTOR, *plan, INDICES, INDICES, INDICES, VECTOR)


def sparse_signatures():
    for values, index in ((float32, int32), (float64, int64)):
        entries = (values[::1], index[::1], index[::1])
        yield f"dots {values}", sparse.segment_dots, (*entries, int64, VECTOR, int64, boolean, VECTOR, VECTOR)
    yield "segment_sums", sparse.segment_sums, (VECTOR, INDICES, int64, int64, VECTOR, int64)
    yield "segment_rows", sparse.segment_rows, (*entries, VECTOR, MATRIX, VECTOR, int64, VECTOR)
    yield "clear", sparse.clear, (VECTOR,)
    yield "piece_products", sparse.piece_products, (*entries, INDICES, *entries, VECTOR, int64, VECTOR)


def class_signatures():
    labels = (int32[::1], VECTOR, VECTOR)
    for n_classes, n_sums, dtype, layout in ((3, 1, float64, "A"), (100, 8, float64, "F"), (10, 32, float32, "C")):
        rows = (types.Array(dtype, 2, layout), VECTOR, int64, int64, int64, int64)
        kernel = class_passes.class_sweep_kernel(n_classes, n_sums, layout != "F")
        yield f"class sweep {n_sums} {layout}", kernel, (*rows, VECTOR, *labels, VECTOR, VECTOR, MATRIX)
    for mode, each, dtype, layout in (
        (class_passes.MARGINS, 1, float64, "F"),
        (class_passes.MARGINS, 4, float32, "C"),
        (class_passes.SUMS, 4, float64, "C"),
        (class_passes.SQUARES, 3, float32, "F"),
    ):
        arguments = (types.Array(dtype, 2, layout), VECTOR, int64, int64, int64, VECTOR, int64, MATRIX)
        kernel = class_passes.class_products_kernel(mode, each, layout == "C")
        yield f"class products {mode} {each} {layout}", kernel, arguments
    yield "softmax_rows", softmax.softmax_rows, (VECTOR, VECTOR, VECTOR, int64, int64, int64, *labels, VECTOR)
    yield "to_curved", softmax.to_curved, (*[VECTOR] * 3, int64, int64)
    yield "largest_spread", softmax.largest_spread, (*[VECTOR] * 4, int64, int64, float64, VECTOR)
    entries = (float32[::1], int32[::1], int32[::1], int64)
    yield "sparse_margins", sparse.sparse_margins, (*entries, VECTOR, int64, int64, VECTOR, VECTOR)
    yield "sparse_sums", sparse.sparse_sums, (*entries, int64, VECTOR, int64, boolean, MATRIX)


def linked(kernel, signature, capability):
    """The link's own optimisation changes the count of registers."""
    from cuda.core import Linker, LinkerOptions, ObjectCode
    from numba.cuda import dispatcher

    dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=capability)
    bounds = (kernel.threads, kernel.resident)
    code = runtime.cuda.compile(
        kernel.function, signature, device=False, cc=capability, abi="numba", output="ltoir", launch_bounds=bounds
    )[0]
    options = LinkerOptions(arch="sm_{}{}".format(*capability), link_time_optimization=True, ptx=True)
    return Linker(ObjectCode.from_ltoir(code), options=options).link("ptx").code.decode().rstrip("\0")


def report(kernel, signature, capability):
    ptx, ptxas = linked(kernel, signature, capability), next(Path(np.__file__).parents[1].glob("nvidia/*/bin/ptxas"))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [ptxas, "-v", "-arch=sm_{}{}".format(*capability), "kernel.ptx"]
        said = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return {
        "resident_registers": int(re.search(r"Used (\d+) registers", said)[1]) * kernel.threads * kernel.resident,
        "shared_bytes": 8 * kernel.shared,
        "local_bytes": sum(map(int, re.findall(r"(\d+) bytes (?:spill|stack frame)", said))),
        "atomics": len(re.findall(r"\b(?:atom|red)\.", ptx)),
        "float32_arithmetic": len(re.findall(r"\b(?:add|sub|mul|fma)(?:\.\w+)*\.f32", ptx)),
    }


if __name__ == "__main__":
    capability = (int(sys.argv[1]), 0)
    cases = [*dense_signatures(capability[0]), *vector_signatures(), *sparse_signatures(), *class_signatures()]
    print(json.dumps({name: report(kernel, signature, capability) for name, kernel, signature in cases}))
