"""What the jobs share: the choice of backend, and running batches on several threads."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import backends
from .._errors import ConvergenceError
from .._optimize.plan import log
from .._progress import Progress
from ..backends import threads
from ..backends.threads import serial_blas

#: What one fit of many may raise without stopping the rest.
FAILURES = (ValueError, ConvergenceError)
#: In standard errors, for fits that are not shown one by one. It is ten times nearer than the manual promises.
DISTANCE = 1e-4
_MANY_FITS = 300  # Python's share of so many takes as long as Numba does to load


def backend_for(requested: str | None, n_rows: int, width: int, n_fits: int, on_device: bool = False) -> str:
    """``n_rows`` are those of each fit. The backend is loaded, so that one that cannot run is no fault of any fit."""
    if (name := backends.requested(requested)) == "auto":
        name = backends.automatic(backends.Work(n_rows, width, n_rows * width, n_fits), on_device)
        name = backends.fastest_on_host() if name == "numpy" and n_fits >= _MANY_FITS else name
    backends.load(name)
    return name


def in_batches(work: Callable[[Any], int], batches: Sequence[Any], n_threads: int | None, progress: Progress) -> None:
    """``work`` returns how many fits it has finished. The batches must not depend on the number of threads."""
    lock = threading.Lock()

    def run(batch: Any) -> None:
        with np.errstate(all="ignore"):  # the setting is each thread's own
            finished = work(batch)
        with lock:
            progress.advance(finished)

    if batches:
        log.debug("the compiled loop, in %d batches of fits", len(batches))
        with serial_blas():
            threads.each(run, batches, n_threads)
