"""Compile the CUDA kernels for real cards, with no GPU, and print what ptxas says of each as JSON."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from fastlogit.backends.numba_cuda import (
    class_products,
    class_sparse,
    class_sweep,
    cross_products,
    kernels,
    runtime,
    softmax,
    sweep,
)


def signatures():
    from numba import boolean, float32, float64, int32, int64, types, uint8

    vector, matrix, indices = float64[::1], float64[:, ::1], int64[::1]

    def swept(dtype, layout, outcome=uint8):
        per_row = (vector, outcome[::1], vector, vector, vector)
        return (types.Array(dtype, 2, layout), int64, int64, int64, vector, vector, *per_row, matrix)

    cases = [(0, "C"), (4, "C"), (4, "F"), (20, "C"), (100, "C"), (100, "F"), (768, "C"), (2000, "F"), (4096, "C")]
    for width, layout in cases:
        for dtype in (float32, float64):
            kernel = sweep.sweep_kernel(sweep.Tiling.of(width, layout == "C"), sweep.FUSED)
            yield f"fused {width} {layout} {dtype}", kernel, swept(dtype, layout)
    yield (
        "fused strided shares",
        sweep.sweep_kernel(sweep.Tiling.of(9, True), sweep.FUSED),
        swept(float64, "A", float64),
    )
    for mode in (sweep.ETA, sweep.SUMS, sweep.SQUARES):
        yield f"sweep mode {mode}", sweep.sweep_kernel(sweep.Tiling.of(4096, True), mode), swept(float32, "C")
    for each, dtype, layout in ((2, float64, "C"), (4, float32, "C"), (4, float64, "F")):
        arguments = (types.Array(dtype, 2, layout), int64, int64, vector, vector, matrix)
        yield f"products {each} {layout}", cross_products.products_kernel(each, layout == "C"), arguments
    yield "add_rows", kernels.add_rows, (matrix, vector)
    yield "advance", kernels.advance, (vector, vector, matrix, float64, vector, int64)
    for values, index in ((float32, int32), (float64, int64)):
        arguments = (values[::1], index[::1], index[::1], vector, int64, boolean, vector, vector)
        yield f"segment_dots {values}", kernels.segment_dots, arguments
    yield "segment_sums", kernels.segment_sums, (vector, indices, vector, int64)
    for source, target in ((float32, float32), (int64, float64), (boolean, float32)):
        yield f"gather {source}", kernels.gather, (source[:, :], indices, indices, target[:, ::1])


def class_signatures():
    from numba import boolean, float32, float64, int32, int64, types

    vector, matrix = float64[::1], float64[:, ::1]
    labels = (int32[::1], vector, vector)

    for n_classes, n_sums, dtype, layout in ((3, 1, float64, "A"), (100, 8, float64, "F"), (10, 32, float32, "C")):
        rows = (types.Array(dtype, 2, layout), vector, int64, int64, int64, int64)
        arguments = (*rows, vector, *labels, vector, vector, matrix)
        yield (
            f"class sweep {n_sums} {layout}",
            class_sweep.class_sweep_kernel(n_classes, n_sums, layout != "F"),
            arguments,
        )
    for mode, each, dtype, layout in (
        (class_products.MARGINS, 1, float64, "F"),
        (class_products.MARGINS, 4, float32, "C"),
        (class_products.SUMS, 4, float64, "C"),
        (class_products.SQUARES, 3, float32, "F"),
    ):
        arguments = (types.Array(dtype, 2, layout), vector, int64, int64, int64, vector, int64, matrix)
        kernel = class_products.class_products_kernel(mode, each, layout == "C")
        yield f"class products {mode} {each} {layout}", kernel, arguments
    yield "softmax_rows", softmax.softmax_rows, (vector, vector, int64, int64, int64, *labels, vector)
    entries = (float32[::1], int32[::1], int32[::1], int64)
    yield "sparse_margins", class_sparse.sparse_margins, (*entries, vector, int64, int64, vector, vector)
    yield "sparse_sums", class_sparse.sparse_sums, (*entries, int64, vector, int64, boolean, matrix)


def report(kernel, signature, capability):
    from numba.cuda import dispatcher

    dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=capability)
    ptx = runtime.cuda.compile_ptx(kernel.py_func, signature, cc=capability)[0]
    ptxas = next(Path(np.__file__).parents[1].glob("nvidia/*/bin/ptxas"))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [ptxas, "-v", "-arch=sm_{}{}".format(*capability), "kernel.ptx"]
        said = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return {
        "registers": int(re.search(r"Used (\d+) registers", said)[1]),
        "local_bytes": sum(map(int, re.findall(r"(\d+) bytes (?:spill|stack frame)", said))),
        "atomics": len(re.findall(r"\b(?:atom|red)\.", ptx)),
        "float32_arithmetic": len(re.findall(r"\b(?:add|sub|mul|fma)(?:\.\w+)*\.f32", ptx)),
    }


if __name__ == "__main__":
    capability = (int(sys.argv[1]), 0)
    cases = [*signatures(), *class_signatures()]
    print(json.dumps({name: report(kernel, signature, capability) for name, kernel, signature in cases}))
