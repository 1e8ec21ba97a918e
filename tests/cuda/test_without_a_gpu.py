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
    "contract, own", [("test_contract.py", "on_device.py"), ("test_softmax_contract.py", "classes_on_device.py")]
)
def test_the_suites_pass_in_the_simulator(contract, own):
    suites = [HERE.parent / "backends" / contract, HERE / own]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--backend=cuda", *suites]
    done = subprocess.run(command, env={**os.environ, "NUMBA_ENABLE_CUDASIM": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.skipif(
    find_spec("numba_cuda") is None or not list(Path(np.__file__).parents[1].glob("nvidia/*/bin/ptxas")),
    reason="needs numba-cuda and cuda-toolkit[nvcc]",
)
@pytest.mark.parametrize("generation", ["8", "9"])
def test_every_kernel_compiles_into_registers(generation):
    reports = json.loads(subprocess.check_output([sys.executable, HERE / "compile_kernels.py", generation]))
    assert len(reports) > 40
    for name, report in reports.items():
        assert report["local_bytes"] <= HARMLESS_SPILL and report["atomics"] == report["float32_arithmetic"] == 0, name
        assert report["resident_registers"] <= 2**16 and report["shared_bytes"] <= 48 * 2**10, name
