"""The CUDA backend in Numba's simulator and through the real compiler. Each needs a process of its own."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

HERE = Path(__file__).parent
HARMLESS_SPILL = 16  # bytes. On an H200, sweeps that spilled no more kept their speed, and some with 40 lost half of it
needs_the_compiler = pytest.mark.skipif(
    find_spec("numba_cuda") is None or not list(Path(np.__file__).parents[1].glob("nvidia/*/bin/ptxas")),
    reason="needs numba-cuda and cuda-toolkit[nvcc]",
)


@pytest.fixture
def one_core():
    """The simulator's threads take turns, and hand over much sooner on one core. A child process inherits it."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[os.getpid() % len(cores)]])
    yield
    os.sched_setaffinity(0, cores)


@pytest.mark.usefixtures("one_core")
@pytest.mark.parametrize(
    "names",
    [
        ("../backends/test_contract.py", "on_device.py"),
        ("../backends/test_softmax_contract.py", "classes_on_device.py"),
        ("vectors_on_device.py",),
    ],
    ids=["two classes", "many classes", "vectors"],
)
def test_the_suites_pass_in_the_simulator(names):
    suites = [(HERE / name).resolve() for name in names]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--backend=cuda", *suites]
    done = subprocess.run(command, env={**os.environ, "NUMBA_ENABLE_CUDASIM": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


# The first thread to enter a helper from another module leaves it while the others are still inside.
EARLY_RETURN = """
import sys, types, numpy as np
if sys.argv[1] == "Numba's":
    sys.meta_path[:] = [finder for finder in sys.meta_path if type(finder).__name__ != "NumbaCudaFinder"]
from fastlogit.backends.numba_cuda.runtime import CudaKernel, helper
from fastlogit.backends.numba_cuda.runtime import THREADS, cuda
def number(barriers):
    for _ in range(barriers):
        cuda.syncthreads()
    return cuda.threadIdx.x
number = helper(types.FunctionType(number.__code__, {"cuda": cuda}))
@CudaKernel
def numbers(out):
    if cuda.threadIdx.x == 0:
        out[0] = number(2)
        cuda.syncthreads()
    else:
        cuda.syncthreads()
        out[cuda.threadIdx.x] = number(2)
numbers(out := np.full(THREADS, -1))
assert out.tolist() == [*range(THREADS)]
"""


@pytest.mark.parametrize("simulator", ["Numba's", "the installed one"])
def test_threads_of_the_simulator_leave_a_helper_in_any_order(simulator):
    environment = {**os.environ, "NUMBA_ENABLE_CUDASIM": "1"}
    subprocess.run([sys.executable, "-c", EARLY_RETURN, simulator], env=environment, check=True, timeout=120)


@needs_the_compiler
@pytest.mark.parametrize("generation", ["8", "9"])
def test_every_kernel_compiles_into_registers(generation):
    reports = json.loads(subprocess.check_output([sys.executable, HERE / "compile_kernels.py", generation]))
    assert len(reports) > 40
    for name, report in reports.items():
        assert report["local_bytes"] <= HARMLESS_SPILL and report["atomics"] == report["float32_arithmetic"] == 0, name
        assert report["resident_registers"] <= 2**16 and report["shared_bytes"] <= 48 * 2**10, name


# A card is needed only to name the target and to load the machine code.
CACHED = """
import pathlib, sys, types
from fastlogit.backends.numba_cuda.matrix import mark_rows
from numba import boolean, float32, uint8
from numba.cuda import codegen, dispatcher
card = types.SimpleNamespace(compute_capability=(9, 0))
codegen.devices.get_context = lambda: types.SimpleNamespace(device=card)
dispatcher.get_current_device = lambda: card
dispatcher._Kernel.bind = lambda kernel: kernel._codelibrary.get_asm_str()
def compiles():
    return bool(mark_rows.compile((float32[:, :], boolean, boolean, uint8[::1])).stats.cache_misses)
assert [compiles(), compiles()] == [True, False]
for pattern in ("*.nbc", "*.nbi"):
    [path] = pathlib.Path(sys.argv[1]).rglob(pattern)
    path.write_bytes(b"")
    assert [compiles(), compiles()] == [True, False]
card.compute_capability = (8, 0)
assert compiles() and len([*pathlib.Path(sys.argv[1]).rglob("*.nbi")]) == 2
"""


@needs_the_compiler
def test_a_damaged_cache_is_rebuilt_and_each_card_has_its_own_files(tmp_path):
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", CACHED, tmp_path], env=environment, check=True, timeout=300)
