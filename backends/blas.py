"""Keeping BLAS to one thread while our own threads work.

BLAS workers spin for milliseconds after each call and take cores from the kernels, and the last
bits of a threaded BLAS sum depend on how many workers there are.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from .. import _forks

_users: list[int] = []  # a thread's id for each `serial_blas` that it is in
_limit: Any = None


@cache
def _libraries() -> Any:
    import scipy.linalg  # noqa: F401  (SciPy brings a BLAS of its own, which must be loaded to be found)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def serial_blas() -> Iterator[None]:
    """The setting is process-wide, so the first user makes it and the last one undoes it."""
    global _limit
    libraries, user = _libraries(), threading.get_ident()
    with _forks.configuring:
        if not _users:
            _limit = libraries.limit(limits=1)
        _users.append(user)
    try:
        yield
    finally:
        _leave(user)


def _leave(user: int) -> None:
    with _forks.configuring:
        _users.remove(user)
        if not _users:
            _limit.restore_original_limits()


def _forget_other_threads() -> None:
    """They do not exist in a forked child, which would otherwise keep their limit for good."""
    for user in [user for user in _users if user != threading.get_ident()]:
        _leave(user)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
