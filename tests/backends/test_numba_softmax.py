"""The Numba backend's passes for many classes, on enough rows to have many tiles, bands and spans."""

import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from softmax_rows import all_sums, random_rows

from fastlogit import backends

SHAPES = {
    "narrow": (70_001, 3, 3),
    "several bands": (2_001, 300, 10),
    "several bands of columns": (5_001, 150, 6, "F"),
    "many classes": (401, 130, 256),
    "few sparse columns": (20_001, 2, 5, "C", 20),
    "many sparse columns": (9_001, 9, 22, "C", 9_000),
    "many sparse columns alone": (20_001, 0, 3, "C", 9_000),
    "codes": (30_001, 2, 7, "C", 0, 11),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_equals_numpy_with_the_same_bits_on_any_threads(shape):
    problem = random_rows(*SHAPES[shape])
    answers = (all_sums("numpy", *problem), all_sums("numba", *problem, 1), all_sums("numba", *problem, 3))
    for expected, serial, threaded in zip(*answers, strict=True):
        assert_allclose(serial, expected, rtol=1e-11, atol=1e-10, strict=True)
        assert np.array_equal(serial, threaded) and np.asarray(serial).flags.c_contiguous


def test_a_later_pass_leaves_an_earlier_gradient_alone():
    rows, theta, centre = random_rows(*SHAPES["many sparse columns"])
    bound = backends.load("numba")(rows)
    first, _, again = (bound.softmax(sign * theta, centre).gradient for sign in (1, -1, 1))
    assert np.array_equal(first, again) and not np.shares_memory(first, again)


def test_nothing_is_made_for_each_row():
    rows, theta, centre = random_rows(200_000, 9, 5)
    backends.load("numba")(rows).softmax(theta, centre)
    tracemalloc.start()
    backends.load("numba")(rows, 2).softmax(theta, centre, "outline")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.outcome.nbytes


def test_the_patches_of_the_other_kind_of_processor(tmp_path):
    script = """if True:
        import numpy as np
        from fastlogit.backends.numba_cpu import simd
        from softmax_rows import all_sums, random_rows
        simd.HAS_AVX512 = not simd.HAS_AVX512
        for n_classes in (3, 7, 10, 16, 19, 45):
            problem = random_rows(301, 141, n_classes)
            assert all(map(np.allclose, all_sums("numpy", *problem), all_sums("numba", *problem)))"""
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
