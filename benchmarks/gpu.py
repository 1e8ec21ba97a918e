"""For a machine with a GPU: `python -m benchmarks.gpu` tests the CUDA backend on the card, then times it.

It runs offline from a checkout, needs pytest, pandas and either CuPy or PyTorch, and rewrites
gpu-results.json after each step. Steps not started within seven minutes are left out.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import fastlogit

from . import common

ROOT = Path(__file__).parents[1]
_BYTES = 2**31
_SHAPES = [(32, "f4", "C"), (32, "f8", "C"), (256, "f4", "C"), (32, "f4", "F"), (4, "f8", "C"), (2048, "f4", "C")]
_PACKAGES = ("numba", "numba-cuda", "numpy", "scikit-learn", "torch", "cupy-cuda12x", "cupy-cuda13x")


class Library:
    """CuPy or PyTorch."""

    def __init__(self) -> None:
        self.name = "cupy" if find_spec("cupy") else "torch"
        self.module = import_module(self.name)

    def place(self, array: Any) -> Any:
        return self.module.asarray(array) if self.name == "cupy" else self.module.as_tensor(array).to("cuda")

    def epochs(self, X: Any, y: Any, count: int) -> float:
        slopes = self.module.zeros_like(X[0])
        for _ in range(count):
            slopes = slopes - X.T @ (1 / (1 + self.module.exp(-(X @ slopes))) - y) / (X.shape[0] * X.shape[1])
        return float(slopes[0])  # waits for the card

    def reads(self, X: Any, count: int) -> float:
        """cuBLAS's dot product of X with itself reads it once, at the card's full bandwidth."""
        flat = (X if X.shape[1] == 1 or self._is_by_rows(X) else X.T).reshape(-1)
        return float([flat @ flat for _ in range(count)][-1])

    def _is_by_rows(self, X: Any) -> bool:
        return bool(X.flags.c_contiguous if self.name == "cupy" else X.is_contiguous())


def _tests() -> dict[str, Any]:
    contracts = ["tests/backends/test_contract.py", "tests/backends/test_softmax_contract.py"]
    suites = [*contracts, "tests/cuda/on_device.py", "tests/cuda/classes_on_device.py"]
    command = [sys.executable, "-m", "pytest", "-q", "-Wdefault", "--backend=cuda", *suites]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400)
    return {"passed": done.returncode == 0, "report": done.stdout[-3000:]}


def _each(job: Callable[[int], object], count: int = 100) -> float:
    """The time of one of many repeats, without what is done once."""
    job(1)
    long, short = common.fastest(partial(job, 1 + count), partial(job, 1), repeats=3)
    return (long - short) / count


def _epoch(library: Library, d: int, dtype: str, order: str) -> dict[str, float]:
    X, y = common.dense(_BYTES // (d * np.dtype(dtype).itemsize), d, np.dtype(dtype).type, order)
    placed, outcome = library.place(X), library.place(y.astype(dtype))
    ours = _each(partial(common.descend, placed, y, "cuda"))
    read, theirs = _each(partial(library.reads, placed)), _each(partial(library.epochs, placed, outcome))
    return {
        "epoch_ms": ours * 1e3,
        "read_GB_per_s": X.nbytes / read / 1e9,
        "share_of_read_bandwidth": read / ours,
        f"times_{library.name}": theirs / ours,
    }


def _default_fit(library: Library) -> dict[str, float]:
    import sklearn
    from sklearn.linear_model import LogisticRegression

    X, y = common.dense(_BYTES // (64 * 8), 64)
    placed, outcome = library.place(X), library.place(y.astype(np.int64))
    ours = partial(fastlogit.fit, placed, outcome, covariance=None)
    on_cpu = partial(fastlogit.fit, X, y, covariance=None, backend="numba")
    best = ours()
    on_cpu()
    with sklearn.config_context(array_api_dispatch=True):
        for tol in 10.0 ** -np.arange(2, 10):  # the loosest that reaches the same objective
            theirs = partial(LogisticRegression(C=np.inf, tol=tol, max_iter=1_000).fit, placed, outcome)
            fitted = theirs()
            eta = X @ np.array(fitted.coef_[0].tolist()) + float(fitted.intercept_[0])
            if (gap := np.sum(np.logaddexp(0, eta) - y * eta) / -best.loglik - 1) < 1e-6:
                break
        seconds, peer, cpu = common.fastest(ours, theirs, on_cpu, repeats=3)
    return {"seconds": seconds, "times_scikit_learn": peer / seconds, "its_gap": gap, "times_numba": cpu / seconds}


def _steps() -> Iterator[tuple[str, Callable[[], Any]]]:
    yield "tests", _tests
    yield "default fit", lambda: _default_fit(Library())
    for shape in _SHAPES:
        yield "epoch, {} columns, {}, order {}".format(*shape), lambda shape=shape: _epoch(Library(), *shape)


def _machine() -> dict[str, Any]:
    query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader"]
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    versions = {name: installed[name] for name in _PACKAGES if name in installed}
    return {"card": subprocess.check_output(query, text=True).strip(), "host": common.hardware(), "versions": versions}


def main() -> int:
    deadline = time.monotonic() + 420
    os.environ["SCIPY_ARRAY_API"] = "1"  # scikit-learn needs it, before SciPy is imported, to work on a GPU
    if not common.can_time("cuda"):
        sys.exit(fastlogit.backends.obstacle("cuda") or "the simulator is never timed")
    results = _machine()
    for name, step in _steps():
        try:
            results[name] = step() if time.monotonic() < deadline else {"error": "out of time"}
        except Exception as error:  # time on a GPU is scarce, so one failure must not cost the other results
            results[name] = {"error": f"{type(error).__name__}: {error}"}
        print(name, results[name], flush=True)
        (ROOT / "gpu-results.json").write_text(json.dumps(results, indent=2))
    return int(not results["tests"].get("passed"))


if __name__ == "__main__":
    sys.exit(main())
