"""Timing a contestant by itself: warmed up, and in a process of its own."""

from __future__ import annotations

import multiprocessing
import time
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

_ENOUGH, _MOST_RUNS = 2.0, 300  # seconds of repeats, after which the least time hardly falls
PATIENCE = 600  # seconds, so that a process that crashed is not awaited for ever

T = TypeVar("T")

_forked: list[Callable[[], Any]] = []  # filled before forking, so that a job's data is shared and not sent


def timed(job: Callable[[], T]) -> tuple[float, T]:
    started = time.perf_counter()
    result = job()
    return time.perf_counter() - started, result


def least_time(job: Callable[[], object]) -> float:
    """Of as many runs as fill two seconds. The job must have been warmed up."""
    times: list[float] = []
    while sum(times) < _ENOUGH and len(times) < _MOST_RUNS:
        times.append(timed(job)[0])
    return min(times)


def warmed_up(job: Callable[[], T]) -> tuple[float, T]:
    """A job's least time, and its result."""
    first, result = timed(job)
    return min(first, least_time(job)), result


def isolated(job: Callable[[], T], patience: float = PATIENCE) -> T:
    """Run a job where no other library's idle threads slow it. It gets ``patience`` seconds."""
    _forked[:] = [job]
    try:
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return pool.apply_async(_run_forked).get(patience)
    except multiprocessing.TimeoutError:
        raise TimeoutError(f"took over {patience:g} s") from None
    finally:
        _forked.clear()


def _run_forked() -> Any:
    warnings.simplefilter("ignore")
    return _forked[0]()
