"""Test the CUDA backend on a card, then time it.

It runs offline from a checkout, and needs pytest, pandas and CuPy or PyTorch. The status is 1 if any step failed.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import fastlogit

from . import common

ROOT = Path(__file__).parents[1]
_BYTES = 2**31  # of X: some forty times a card's cache
_REPEATS = 300  # epochs or reads, which then take far longer than what a fit does once
_EPOCHS = {"C": (4, 23, 32, 256, 2048), "F": (32, 256, 2048)}  # columns, for each order
_FITS = [(16, "f8"), (64, "f8"), (512, "f4")]
_SAME_OBJECTIVE = 1e-6  # the share by which a peer may miss ours
_SUITES = [
    *(f"tests/backends/test_{name}.py" for name in ("contract", "softmax_contract")),
    *(f"tests/cuda/{name}.py" for name in ("on_device", "classes_on_device", "on_a_card")),
]
_PACKAGES = ("numba", "numba-cuda", "numpy", "scikit-learn", "torch", "cupy-cuda12x", "cupy-cuda13x")


def _each_library(array: Any) -> dict[str, Any]:
    """The same memory on the card, as an array of each library that is installed."""
    from numba import cuda

    placed, arrays = cuda.to_device(array), {}
    if find_spec("torch"):
        import torch

        arrays["torch"] = torch.as_tensor(placed, device="cuda")
    if find_spec("cupy"):
        import cupy

        arrays["cupy"] = cupy.asarray(placed)
    return arrays


@cache
def _cells(dtype: str) -> dict[str, Any]:
    return _each_library(np.random.default_rng(0).random(_BYTES // np.dtype(dtype).itemsize, np.dtype(dtype)))


def _one_of_many(*jobs: Callable[[int], object]) -> list[float]:
    """For each job, the time of one repeat, without what is done once. The jobs take turns."""
    for job in jobs:
        job(1)
    times = common.fastest(*(partial(job, count) for job in jobs for count in (1 + _REPEATS, 1)), repeats=2)
    return [(long - short) / _REPEATS for long, short in zip(times[::2], times[1::2], strict=True)]


def _repeated(read: Callable[[], Any], count: int) -> float:
    return float([read() for _ in range(count)][-1])  # waits for the card


@cache
def _read_bandwidth() -> float:
    """Bytes a second, by the quickest of the libraries' sums and dot products."""
    reads = [read for flat in _cells("f8").values() for read in (flat.sum, partial(flat.dot, flat))]
    return _BYTES / min(_one_of_many(*(partial(_repeated, read) for read in reads)))


def _epoch(d: int, dtype: str, order: str) -> dict[str, float]:
    flat, itemsize = next(iter(_cells(dtype).values())), np.dtype(dtype).itemsize
    n = _BYTES // (d * itemsize)
    X = flat[: n * d].reshape(n, d) if order == "C" else flat[: n * d].reshape(d, n).T
    (seconds,) = _one_of_many(partial(common.descend, X, X[:, 0] > X[:, -1], "cuda"))
    return {"ms": seconds * 1e3, "share_of_read_bandwidth": n * d * itemsize / seconds / _read_bandwidth()}


def _scikit_learn(placed: Any, labels: Any, gap_of: Callable[[Any], float]) -> tuple[Callable[[], Any], float]:
    """A fit at its default tolerance, or the loosest that reaches our objective; and how far it is from that."""
    from sklearn.linear_model import LogisticRegression

    for tol in 10.0 ** -np.arange(4, 9):
        job = partial(LogisticRegression(C=np.inf, tol=tol, max_iter=1_000).fit, placed, labels)
        if (gap := gap_of(job())) < _SAME_OBJECTIVE:
            break
    return job, gap


def _default_fit(d: int, dtype: str) -> dict[str, float]:
    """X and y are on the card. scikit-learn computes no standard errors, so it is raced without them."""
    import sklearn

    X, y = common.dense(_BYTES // (d * np.dtype(dtype).itemsize), d, np.dtype(dtype).type)
    given = list(zip(_each_library(X).values(), _each_library(y.astype(np.int64)).values(), strict=True))
    best = fastlogit.fit(*given[0])

    def gap_of(fitted: Any) -> float:
        eta = X @ np.array(fitted.coef_[0].tolist(), dtype) + np.float64(fitted.intercept_[0].item())
        return float(np.sum(np.logaddexp(0, eta) - y * eta) / -best.loglik - 1)

    ours = {
        "ms": partial(fastlogit.fit, *given[0], covariance=None),
        "ms_with_errors": partial(fastlogit.fit, *given[0]),
        "ms_from_host": partial(fastlogit.fit, X, y, backend="cuda"),
        "ms_numba": partial(fastlogit.fit, X, y, backend="numba"),
    }
    with sklearn.config_context(array_api_dispatch=True):
        peers, gaps = zip(*(_scikit_learn(*pair, gap_of) for pair in given), strict=True)
        times = common.fastest(*ours.values(), *peers, repeats=4)
    peer, gap = min(zip(times[len(ours) :], gaps, strict=True))
    found = {name: 1e3 * seconds for name, seconds in zip(ours, times, strict=False)}
    return found | {"ms_scikit_learn": 1e3 * peer, "its_gap": gap, "times_scikit_learn": peer / times[0]}


def _tests() -> dict[str, str]:
    workers = ["-n", str(min(16, os.cpu_count() or 1))] if find_spec("xdist") else []  # most of the time is compiling
    command = [sys.executable, "-m", "pytest", "-q", "-Wdefault", "--backend=cuda", *workers, *_SUITES]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)
    return {"report": done.stdout.splitlines()[-1]}


def _steps() -> Iterator[tuple[str, Callable[[], Any]]]:
    yield "tests", _tests
    yield "epoch: read bandwidth", lambda: {"GB_per_s": _read_bandwidth() / 1e9}
    for order, widths in _EPOCHS.items():
        for shape in ((d, dtype, order) for d in widths for dtype in ("f4", "f8")):
            yield "epoch: {} columns, {}, order {}".format(*shape), partial(_epoch, *shape)
    for d, dtype in _FITS:
        yield f"fit: {d} columns, {dtype}", partial(_default_fit, d, dtype)


def _machine() -> dict[str, Any]:
    query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader"]
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    versions = {name: installed[name] for name in _PACKAGES if name in installed}
    return {"card": subprocess.check_output(query, text=True).strip(), "host": common.hardware(), "versions": versions}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=["tests", "epoch", "fit"], help="steps; by default, all")
    parser.add_argument("--output", type=Path, default=Path("gpu-results.json"), help="rewritten after each step")
    arguments = parser.parse_args()
    if not common.can_time("cuda"):
        sys.exit(fastlogit.backends.obstacle("cuda") or "the simulator is never timed")
    if not (find_spec("torch") or find_spec("cupy")):
        sys.exit("this needs CuPy or PyTorch")
    results, has_failed = _machine(), False
    print(json.dumps(results), flush=True)
    for name, step in _steps():
        if not name.startswith(tuple(arguments.only or [""])):
            continue
        try:
            results[name] = step()
        except Exception as error:  # time on a GPU is scarce, so one failure must not cost the other results
            results[name], has_failed = {"error": f"{type(error).__name__}: {error}"}, True
        print(
            name,
            *(f"{key}={one:.4g}" if isinstance(one, float) else one for key, one in results[name].items()),
            flush=True,
        )
        arguments.output.write_text(json.dumps(results, indent=2) + "\n")
    return int(has_failed)


if __name__ == "__main__":
    os.environ["SCIPY_ARRAY_API"] = "1"  # scikit-learn needs it, before SciPy is imported, to work on a GPU
    sys.exit(main())
