"""A thread pool for blocks of rows.

Numba's own ``parallel=True`` is unsafe in a library: one of its threading layers kills forked
children, another aborts when two threads call at once, and its sums vary with the thread count.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import takewhile
from typing import Any, Generic, TypeVar

import numpy as np

Result = TypeVar("Result")

_POOL_SIZE = 1024  # only a ceiling, above any machine's cores: threads start on demand
_limit: ContextVar[int | None] = ContextVar("threads", default=None)


@contextmanager
def limited_to(threads: int | None) -> Iterator[None]:
    """Make this the default, for work such as gathering a sample that no backend is in charge of."""
    token = _limit.set(threads)
    try:
        yield
    finally:
        _limit.reset(token)


def default_threads() -> int:
    """The cores we may use. joblib and Dask set these variables in their workers."""
    if (chosen := _limit.get()) is not None:
        return chosen
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = (os.environ.get(name, "").split(",")[0].strip() for name in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS"))
    return min([cores, *(int(limit) for limit in limits if limit.isdigit() and int(limit) > 0)])


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max_workers=_POOL_SIZE, thread_name_prefix="fastlogit")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # a child inherits the pool but not its threads


def fold(
    work: Callable[[Any], Result], blocks: Sequence[Any], add: Callable[[Result, Result], Result], threads: int | None
) -> Result:
    """``reduce(add, map(work, blocks))`` on several threads, with the same bits on any number."""
    if len(blocks) == 1:
        return work(blocks[0])
    job = _Job(work, blocks, add)
    helpers = [_pool().submit(job.run) for _ in range(min(threads or default_threads(), len(blocks)) - 1)]
    job.run()  # the caller works too, and so sees Ctrl-C after at most one block
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    return job.total


def each(work: Callable[[Any], None], blocks: Sequence[Any], threads: int | None) -> None:
    fold(work, blocks, lambda _, __: None, threads)


def in_runs(work: Callable[[slice], object], n_rows: int, step: int) -> None:
    """Work on runs of ``step`` rows. The caller checks the results, so NumPy need not warn."""

    def quietly(start: int) -> None:
        with np.errstate(all="ignore"):  # the setting is each thread's own
            work(slice(start, start + max(step, 1)))

    each(quietly, range(0, max(n_rows, 1), max(step, 1)), None)


def chained(iterators: Sequence[Iterator[Result]]) -> Iterator[Result]:
    """``chain(*iterators)``, while other threads work through the later ones."""
    is_over = threading.Event()
    helpers = [_pool().submit(list, takewhile(lambda _: not is_over.is_set(), later)) for later in iterators[1:]]
    try:
        yield from iterators[0]
        for helper in helpers:
            yield from helper.result()
    finally:
        is_over.set()  # after an error or Ctrl-C, each stops at its next result


class _Job(Generic[Result]):
    total: Result

    def __init__(
        self, work: Callable[[Any], Result], blocks: Sequence[Any], add: Callable[[Result, Result], Result]
    ) -> None:
        self._work, self._add = work, add
        self._waiting = list(enumerate(blocks))[::-1]
        self._early: dict[int, Result] = {}
        self._added = 0
        self._lock = threading.Lock()

    def run(self) -> None:
        try:
            while (task := self._next()) is not None:
                self._hand_in(task[0], self._work(task[1]))
        finally:
            self._waiting.clear()  # after an error or Ctrl-C, the other threads stop too

    def _next(self) -> tuple[int, Any] | None:
        try:
            return self._waiting.pop()
        except IndexError:
            return None

    def _hand_in(self, position: int, result: Result) -> None:
        with self._lock:
            self._early[position] = result
            while self._added in self._early:
                due = self._early.pop(self._added)
                self.total = self._add(self.total, due) if self._added else due
                self._added += 1
