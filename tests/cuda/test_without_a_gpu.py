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


def test_the_suites_pass_in_the_simulator():
    suites = [HERE.parent / "backends" / "test_contract.py", HERE / "on_device.py"]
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
    assert len(reports) > 30
    for name, report in reports.items():
        assert (report["local_bytes"], report["atomics"], report["float32_arithmetic"]) == (0, 0, 0), name
