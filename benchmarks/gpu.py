"""Test the CUDA backend on a card, time it, and save asv's results for it.

It runs from a checkout, and needs the `dev` extra and CuPy or PyTorch. The status is 1 if any step failed.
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
from typing import TYPE_CHECKING, Any

import numpy as np

import fastlogit
from fastlogit.backends import Design, Rows

from . import common, history, scaling
from .fetching import Unavailable
from .timing import timed

if TYPE_CHECKING:  # it imports SciPy, which must wait for a setting
    from .peers.problems import Problem

ROOT = Path(__file__).parents[1]
_BYTES = 2**31  # of X: some forty times a card's cache
_REPEATS = 200  # epochs or reads, which then take far longer than what a fit does once
_EPOCHS = {"C": (4, 23, 32, 256, 2048), "F": (32, 256, 2048)}  # columns, for each order
_HESSIANS = (16, 64, 200, 512, 2048)
_FITS = [(16, "f8"), (64, "f8"), (512, "f4")]
_REAL = ("airports", "diamonds", "clothes", "ratings", "flights", "grades")  # three with many classes, three sparse
_SAME_OBJECTIVE = 1e-6  # the share by which a peer may miss ours
_SUITES = [
    *(f"tests/backends/test_{name}.py" for name in ("contract", "softmax_contract")),
    *(f"tests/cuda/{name}.py" for name in ("on_device", "classes_on_device", "vectors_on_device", "on_a_card")),
]
_TRACKED = r"OnCard|Epoch\.time.*cuda|\.Epoch\.time|\.Fit\.time.*(cuda|numba)"  # asv's benchmarks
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


def _matrices(d: int, dtype: str, order: str = "C") -> list[Any]:
    """One for each library."""
    n = _BYTES // (d * np.dtype(dtype).itemsize)
    cells = [flat[: n * d] for flat in _cells(dtype).values()]
    return [flat.reshape(n, d) if order == "C" else flat.reshape(d, n).T for flat in cells]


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
    X = _matrices(d, dtype, order)[0]
    (seconds,) = _one_of_many(partial(common.descend, X, X[:, 0] > X[:, -1], "cuda"))
    read = len(X) * d * np.dtype(dtype).itemsize
    return {"ms": seconds * 1e3, "share_of_read_bandwidth": read / seconds / _read_bandwidth()}


def _hessian(d: int) -> dict[str, float]:
    """cuBLAS is spared the centre, the weights and the intercept. Both bring the matrix to the host."""
    from fastlogit.backends.numba_cuda.matrix import adopt, adopt_vector

    def by_cublas(X: Any) -> Any:
        return (X.T @ X).cpu() if hasattr(X, "cpu") else (X.T @ X).get()

    matrices = _matrices(d, "f8")
    weights = adopt_vector(np.random.default_rng(0).random(len(matrices[0])))
    bound = fastlogit.backends.load("cuda")(Rows(Design(adopt(matrices[0])), np.zeros(len(matrices[0]), bool)))
    jobs = (partial(bound.gram, weights, np.full(d, 0.5)), *(partial(by_cublas, X) for X in matrices))
    ours, *theirs = common.fastest(*jobs)
    return {"ms": ours * 1e3, "ms_cublas": min(theirs) * 1e3, "times_cublas": min(theirs) / ours}


def _scikit_learn(problem: Problem, placed: Any, labels: Any, least: float) -> tuple[Callable[[], Any], float]:
    """A fit at its default tolerance, or the loosest that reaches our objective; and how far it is from that."""
    from sklearn.linear_model import LogisticRegression

    tries, C = [], problem.penalty["C"] if problem.alpha else np.inf
    for tol in 10.0 ** -np.arange(4, 9):
        job = partial(LogisticRegression(C=C, tol=tol, max_iter=1_000).fit, placed, labels)
        fitted = job()
        tries.append((job, problem.objective(fitted.coef_.tolist(), fitted.intercept_.tolist()) / least - 1))
        if tries[-1][1] < _SAME_OBJECTIVE:
            return tries[-1]
    best = min(gap for _, gap in tries)
    return next((job, gap) for job, gap in tries if gap < best + _SAME_OBJECTIVE)  # the first that gets as near


def _race(problem: Problem) -> dict[str, float]:
    """A dense X starts on the card, with y. scikit-learn computes no standard errors, so it is raced without them."""
    import sklearn

    X, y, family = problem.X, problem.y.astype(np.int64), "multinomial" if problem.y.max() > 1 else "binomial"
    fit = partial(fastlogit.fit, family=family, alpha=problem.alpha or None, progress=False)
    jobs = {"ms_from_host": partial(fit, X, y, backend="cuda"), "ms_numba": partial(fit, X, y, backend="numba")}
    ours, on_numba = (job() for job in jobs.values())
    np.testing.assert_allclose(ours.loglik, on_numba.loglik, rtol=10 * _SAME_OBJECTIVE)
    if not isinstance(X, np.ndarray):  # scikit-learn takes no sparse matrix on a GPU
        return {name: 1e3 * time for name, time in zip(jobs, common.fastest(*jobs.values(), repeats=2), strict=True)}

    given = list(zip(_each_library(X).values(), _each_library(y).values(), strict=True))
    estimator = fastlogit.LogisticRegression(C=problem.penalty["C"] if problem.alpha else np.inf)
    on_card = {"ms": partial(fit, *given[0], covariance=None), "ms_estimator": partial(estimator.fit, *given[0])}
    on_card |= {} if problem.alpha else {"ms_with_errors": partial(fit, *given[0])}
    least = problem.objective(ours.coef, ours.intercept)
    with sklearn.config_context(array_api_dispatch=True):
        peers, gaps = zip(*(_scikit_learn(problem, *pair, least) for pair in given), strict=True)
        times = common.fastest(*peers, *on_card.values(), repeats=4)
    peer, gap = min(zip(times, gaps, strict=False))
    times = [*times[len(peers) :], *common.fastest(*jobs.values(), repeats=2)]
    found = {name: 1e3 * seconds for name, seconds in zip(on_card | jobs, times, strict=True)}
    return found | {"ms_scikit_learn": 1e3 * peer, "its_gap": gap, "times_scikit_learn": peer / times[0]}


def _generated(d: int, dtype: str) -> dict[str, float]:
    from .peers.problems import Problem

    return _race(Problem(*common.dense(_BYTES // (d * np.dtype(dtype).itemsize), d, np.dtype(dtype).type)))


def _real(name: str) -> dict[str, Any]:
    from .peers.problems import REAL

    try:
        return _race(REAL[name]())
    except Unavailable as reason:
        return {"skipped": str(reason)}


def _exponent(sweep: str) -> dict[str, Any]:
    law = scaling.measure(sweep, "cuda")
    return {"exponent": law.exponent, "margin": law.margin, "verdict": law.verdict}


def _pytest(*arguments: str) -> dict[str, str]:
    workers = ["-n", str(min(16, os.cpu_count() or 1))] if find_spec("xdist") else []  # most of the time is compiling
    command = [sys.executable, "-m", "pytest", "-q", "-Wdefault", *workers, *arguments]
    environment = {name: value for name, value in os.environ.items() if name != "SCIPY_ARRAY_API"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)
    return {"report": done.stdout.splitlines()[-1]}


def _asv() -> dict[str, str]:
    machine = f"{_card().split(',')[0].removeprefix('NVIDIA ').split()[0].lower()}-{os.cpu_count()}-cores"
    return {"saved": str(history.record_checkout(machine, _TRACKED).relative_to(ROOT))}


def _steps() -> Iterator[tuple[str, Callable[[], Any]]]:
    yield "tests", partial(_pytest, "--backend=cuda", *_SUITES)
    yield "epoch: read bandwidth", lambda: {"GB_per_s": _read_bandwidth() / 1e9}
    for order, widths in _EPOCHS.items():
        for shape in ((d, dtype, order) for d in widths for dtype in ("f4", "f8")):
            yield "epoch: {} columns, {}, order {}".format(*shape), partial(_epoch, *shape)
    yield from ((f"hessian: {d} columns", partial(_hessian, d)) for d in _HESSIANS)
    yield from ((f"fit: {d} columns, {dtype}", partial(_generated, d, dtype)) for d, dtype in _FITS)
    yield from ((f"real: {name}", partial(_real, name)) for name in _REAL)
    yield from (
        (f"scaling: {name}", partial(_exponent, name)) for name, backend in scaling.cases() if backend == "cuda"
    )
    yield "asv", _asv
    yield "suite", partial(_pytest, "--default-backend=cuda")  # last, as it takes longest


def _card() -> str:
    query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader"]
    return subprocess.check_output(query, text=True).strip()


def _machine() -> dict[str, Any]:
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    versions = {name: installed[name] for name in _PACKAGES if name in installed}
    return {"card": _card(), "host": common.hardware(), "versions": versions}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = ["tests", "epoch", "hessian", "fit", "real", "scaling", "asv", "suite"]
    parser.add_argument("--only", action="append", choices=kinds, help="steps; by default, all")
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
            seconds, results[name] = timed(step)
            results[name]["step_seconds"] = seconds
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
