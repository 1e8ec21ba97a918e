"""A thread pool for blocks of rows.

Numba's own ``parallel=True`` is unsafe in a library: one of its threading layers kills forked
children, another aborts when two threads call at once, and its sums vary with the thread count.
`ThreadPoolExecutor` takes no more work once the main thread has ended, though other threads may still be fitting.
"""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from operator import iadd
from pathlib import Path, PurePosixPath
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import numpy as np

from .. import _forks


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, cpu_quota() or cores)


@cache
def cpu_quota(root: Path = Path("/")) -> int | None:
    """The cores' worth of time that Linux's control groups allow, rounded up. A container sees all its host's cores.

    joblib has such a count, but reads only the outermost group, and cannot be imported once Python has begun to exit.
    """
    mount, quotas = root / "sys/fs/cgroup", []
    for group in _groups(root):
        version_1 = (_read(mount / "cpu" / group / f"cpu.cfs_{name}_us") for name in ("quota", "period"))
        match (_read(mount / group / "cpu.max") or " ".join(version_1)).split():
            case [quota, period] if quota.isdigit():  # "max" and "-1" mean no limit
                quotas.append(math.ceil(int(quota) / int(period)))
    return min(quotas, default=None)


def _groups(root: Path) -> set[PurePosixPath]:
    """The process's group and those that enclose it. A container may show its own group as the outermost."""
    groups = {PurePosixPath()}
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):  # version 2 names none
            own = PurePosixPath(path.lstrip("/"))
            groups |= {own, *own.parents}
    return groups


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


Result = TypeVar("Result")

_limit: ContextVar[int | None] = ContextVar("threads", default=None)
_helping: ContextVar[_Job[Any] | None] = ContextVar("helping", default=None)  # in a thread of the pool
_idle: list[SimpleQueue[Any]] = []  # the inbox of each of the pool's threads that has nothing to do

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)  # a child inherits the list but not the threads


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
    limits = (os.environ.get(name, "").split(",")[0].strip() for name in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS"))
    return min([usable_cores(), *(int(limit) for limit in limits if limit.isdigit() and int(limit) > 0)])


def fold(
    work: Callable[[Any], Result], blocks: Sequence[Any], add: Callable[[Result, Result], Result], threads: int | None
) -> Result:
    """``reduce(add, map(work, blocks))`` on several threads, with the same bits on any number."""
    _require_wanted()
    if len(blocks) == 1:
        return work(blocks[0])
    return _Job(work, blocks, add).run(min(threads or default_threads(), len(blocks)))


def each(work: Callable[[Any], None], blocks: Sequence[Any], threads: int | None) -> None:
    fold(work, blocks, lambda _, __: None, threads)


def runs(count: int, size: int) -> list[slice]:
    return [slice(start, min(count, start + max(1, size))) for start in range(0, count, max(1, size))]


def in_runs(work: Callable[[slice], object], n_rows: int, step: int) -> None:
    """Work on runs of ``step`` rows. The caller checks the results, so NumPy need not warn."""

    def quietly(start: int) -> None:
        with np.errstate(all="ignore"):  # the setting is each thread's own
            work(slice(start, start + max(step, 1)))

    each(quietly, range(0, max(n_rows, 1), max(step, 1)), None)


def chained(iterators: Sequence[Iterator[Result]]) -> Iterator[Result]:
    """``chain(*iterators)``. If there are several, each is first run to its end on a thread of its own."""
    return iterators[0] if len(iterators) == 1 else iter(fold(_all_of, iterators, iadd, len(iterators)))


def _all_of(iterator: Iterator[Result]) -> list[Result]:
    results = []
    for result in iterator:
        results.append(result)
        _require_wanted()
    return results


class _Abandoned(BaseException):
    """Unwinds a helper whose caller has gone. It is no `Exception`, so that nothing takes it for a failed fit."""


def _require_wanted() -> None:
    """After an error or Ctrl-C, a helper stops at its next pass or block, even in the middle of a fit of its own."""
    job = _helping.get()
    while job is not None:
        if job.is_over:
            raise _Abandoned
        job = job.outer


class _Job(Generic[Result]):
    _total: Result

    def __init__(
        self, work: Callable[[Any], Result], blocks: Sequence[Any], add: Callable[[Result, Result], Result]
    ) -> None:
        self.outer, self.is_over = _helping.get(), False
        self._work, self._add = work, add
        self._waiting = list(enumerate(blocks))[::-1]
        self._early: dict[int, Result] = {}
        self._failures: list[BaseException] = []
        self._added = 0
        self._lock = threading.Lock()

    def run(self, threads: int) -> Result:
        at_work = [threading.Lock() for _ in range(threads - 1)]
        try:
            with suppress(RuntimeError):  # the system, or a Python that is exiting, may start no more threads
                for lock in at_work:
                    _free_inbox().put((self, lock))
            self._take_blocks()  # the caller works too, and so sees Ctrl-C after at most one block
            _wait_for(at_work)
        except BaseException:
            self.is_over = True
            _wait_for(at_work)  # Python would not wait for them at exit
            raise
        if self._failures:
            raise self._failures[0]
        return self._total

    def help(self) -> None:
        token = _helping.set(self)
        try:
            self._take_blocks()
        except BaseException as error:
            self._failures.append(error)
        _helping.reset(token)

    def _take_blocks(self) -> None:
        try:
            while (task := self._next()) is not None:
                _require_wanted()
                self._hand_in(task[0], self._work(task[1]))
        finally:
            self._waiting.clear()  # after an error, the other threads stop too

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
                self._total = self._add(self._total, due) if self._added else due
                self._added += 1


def _wait_for(at_work: list[threading.Lock]) -> None:
    """A helper that has not yet woken is not waited for. It will find nothing left to do."""
    for lock in at_work:
        with lock:
            pass


def _free_inbox() -> SimpleQueue[Any]:
    try:
        return _idle.pop()
    except IndexError:
        inbox: SimpleQueue[Any] = SimpleQueue()
        threading.Thread(target=_serve, args=[inbox], name="fastlogit", daemon=True).start()
        return inbox


def _serve(inbox: SimpleQueue[Any]) -> None:
    while True:  # for the life of the process
        _help(inbox, *inbox.get())


def _help(inbox: SimpleQueue[Any], job: _Job[Any], at_work: threading.Lock) -> None:
    with at_work:
        job.help()
        _idle.append(inbox)  # before the caller goes on, so that its next job needs no new thread


# Keeping BLAS to one thread while our own threads work.
#
# BLAS workers spin for milliseconds after each call and take cores from the kernels, and the last
# bits of a threaded BLAS sum depend on how many workers there are.

_users: list[int] = []  # a thread's id for each `serial_blas` that it is in
_blas_limit: Any = None


@cache
def _libraries() -> Any:
    import scipy.linalg  # noqa: F401  (SciPy brings a BLAS of its own, which must be loaded to be found)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def serial_blas() -> Iterator[None]:
    """The setting is process-wide, so the first user makes it and the last one undoes it."""
    global _blas_limit
    libraries, user = _libraries(), threading.get_ident()
    with _forks.configuring:
        if not _users:
            _blas_limit = libraries.limit(limits=1)
        _users.append(user)
    try:
        yield
    finally:
        _leave(user)


def _leave(user: int) -> None:
    with _forks.configuring:
        _users.remove(user)
        if not _users:
            _blas_limit.restore_original_limits()


def _forget_other_threads() -> None:
    """They do not exist in a forked child, which would otherwise keep their limit for good."""
    for user in [user for user in _users if user != threading.get_ident()]:
        _leave(user)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
