"""Data, clocks and the memory floor, for every benchmark."""

from __future__ import annotations

import argparse
import os
import platform
import time
import tracemalloc
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

import fastlogit
from fastlogit.backends import Design, Rows

BACKENDS = ["numpy", "numba", "cuda"]
#: CI sets this to run every benchmark once on a fiftieth of the rows.
IS_SMOKE = bool(os.environ.get("FASTLOGIT_SMOKE"))
#: asv also runs these benchmarks on earlier commits.
HAS_MANY_CLASSES = hasattr(fastlogit.backends.Backend, "softmax")
_TURNS = 1 if IS_SMOKE else 7


def rows(count: int) -> int:
    return max(1_000, count // 50) if IS_SMOKE else count


def can_time(backend: str) -> bool:
    """The simulator's speed says nothing about a GPU's."""
    if backend != "cuda":
        return True
    return os.environ.get("NUMBA_ENABLE_CUDASIM", "0") == "0" and "cuda" in fastlogit.backends.available()


def require(backend: str) -> None:
    if not can_time(backend):
        raise NotImplementedError("no GPU")  # asv's way to skip


def labels_for(score: Any, seed: int = 1, shift: float = -0.5) -> Any:
    eta = 1.5 * (score - score.mean()) / score.std() + shift
    return np.random.default_rng(seed).logistic(size=len(score)) < eta


def dense(n: int, d: int, dtype: Any = np.float64, order: str = "C") -> tuple[Any, Any]:
    """Uniform columns, as in the paper. Made in place, so that making them sets no peak of memory."""
    X = np.empty((n, d), dtype, order)
    np.random.default_rng(0).random(out=X.ravel("K"), dtype=dtype)
    return X, labels_for(X @ np.cos(np.arange(d), dtype=dtype))


def sparse(n: int, d: int, per_row: int = 40) -> tuple[Any, Any]:
    """Word counts: a few columns are everywhere and most are rare."""
    from scipy.sparse import csr_array

    random = np.random.default_rng(0)
    columns = np.exp(random.uniform(0, np.log(d), n * per_row)).astype(np.int32)
    X = csr_array(
        (np.full(columns.size, per_row**-0.5), columns, np.arange(0, columns.size + 1, per_row, np.int32)), (n, d)
    )
    X.sum_duplicates()
    return X, labels_for(X @ random.standard_normal(d))


def table(n: int) -> tuple[Any, Any]:
    """Three numeric columns and four categorical ones, with some rare levels."""
    import pandas as pd

    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.standard_normal((n, 3)) * [1, 50, 1e4] + [0, 2000, 5e4], columns=["a", "b", "c"])
    score = frame["a"].to_numpy() + frame["c"].to_numpy() / 2e4
    for levels in (4, 12, 40, 150):
        codes = (levels * random.random(n) ** 3).astype(int)
        frame[f"of{levels}"] = pd.Categorical.from_codes(codes, [f"level{code}" for code in range(levels)])
        score = score + random.standard_normal(levels)[codes] / 2
    return frame, labels_for(score)


def descend(X: Any, y: Any, backend: str, epochs: int, **options: Any) -> Any:
    """Exactly this many epochs of Algorithm 1."""
    options |= {"solver": "gd", "learning_rate": 1 / X.shape[1], "max_epochs": epochs, "tol": 0}
    return fastlogit.fit(X, y, backend=backend, **options)


def softmax_epoch(X: Any, n_classes: int, backend: str) -> Callable[[], object]:
    """A pass for the multinomial loss and gradient. Its time does not depend on the labels, so they are random."""
    random, (n, d) = np.random.default_rng(0), X.shape
    design = Design(X) if isinstance(X, np.ndarray) else Design(np.empty((n, 0)), X)
    bound = fastlogit.backends.load(backend)(Rows(design, random.integers(n_classes, size=n, dtype=np.int32)))
    return partial(bound.softmax, random.standard_normal((1 + d, n_classes)) / d**0.5, np.zeros(design.n_dense))


def fastest(*jobs: Callable[[], object], repeats: int = 5, rest: float = 0.0) -> list[float]:
    """Each job's least time. They take turns, so that a busy spell of the machine falls on all alike.

    ``rest`` lets the spinning threads of a job that used BLAS or OpenMP stop before the next starts.
    """
    times = [float("inf")] * len(jobs)
    for _ in range(1 if IS_SMOKE else repeats):
        for place, job in enumerate(jobs):
            time.sleep(rest)
            started = time.perf_counter()
            job()
            times[place] = min(times[place], time.perf_counter() - started)
    return times


def extra_memory(job: Callable[[], object]) -> int:
    """The most bytes that a job holds beyond what was there before."""
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@cache
def _adder() -> Any:
    import numba

    @numba.njit(nogil=True)
    def add(words: Any) -> int:
        total = 0
        for place in range(words.size):
            total += words[place]
        return total

    add(np.zeros(1, np.int64))
    return add


@cache
def _readers(cores: int) -> ThreadPoolExecutor:
    """Kept, so that a read's time includes no starting of threads."""
    return ThreadPoolExecutor(cores)


def plain_read(X: Any) -> None:
    """The floor under an epoch: every core sums its share of X's bytes."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cells = X.ravel("K")
    list(_readers(cores).map(_adder(), np.array_split(cells[: cells.size // 2 * 2].view(np.int64), cores)))


def epoch_over_read(X: Any, y: Any, backend: str, epochs: int = 10) -> float:
    """Two descents are timed and subtracted, which leaves out what a fit does once.

    The speed of memory swings on a shared machine, so each turn gives its own ratio, and the median is taken.
    """
    descend(X, y, backend, 1), plain_read(X)
    jobs = (lambda: descend(X, y, backend, 1), lambda: descend(X, y, backend, 1 + epochs))
    turns = [fastest(*jobs, lambda: [plain_read(X) for _ in range(epochs)], repeats=1) for _ in range(_TURNS)]
    return float(np.median([(long - short) / reads for short, long, reads in turns]))


def hardware() -> str:
    described = Path("/proc/cpuinfo").read_text().splitlines() if Path("/proc/cpuinfo").exists() else []
    names = [line.split(":")[1].strip() for line in described if line.startswith("model name")]
    return (
        f"{os.cpu_count()} cores of {names[0] if names else platform.processor()}, Python {platform.python_version()}"
    )


def report_each(report: Callable[[str], bool], known: Collection[str], noun: str, description: str | None) -> int:
    """Run those that the command line names, or all. The status is 1 if in any the two sides disagree."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", default=list(known), metavar=noun.upper(), help=", ".join(known))
    names = parser.parse_args().names
    if unknown := [name for name in names if name not in known]:
        parser.error(f"no {noun} is called {unknown[0]!r}; choose from {', '.join(known)}")
    print(hardware())
    agreements = [report(name) for name in names]
    return int(not all(agreements))
