"""Writing a file so that a failure leaves the old one whole."""

from __future__ import annotations

import os
import shutil
import signal
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

# Unlike Ctrl-C, these end Python on the spot, and no `finally` runs.
_TERMINATIONS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[TextIO]:
    """A UTF-8 text file that takes the place of ``path`` once it is complete and on disk."""
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device is written to, never replaced
        with open(path, "w", encoding="utf-8", newline="") as file:
            yield file
        return
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {os.fspath(path)}: its folder does not exist")
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    with _temporary(draft):
        with open(draft, "x", encoding="utf-8", newline="") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)


@contextmanager
def _temporary(draft: Path) -> Iterator[None]:
    """Remove the draft afterwards, or just before a signal ends the process.

    A signal that the program handles or ignores, as under nohup, is left alone.
    """
    owner = os.getpid()

    def remove_and_die(number: int, _: object) -> None:
        try:
            if os.getpid() == owner:  # a forked child inherits the handler
                draft.unlink(missing_ok=True)
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        raise SystemExit(128 + number)  # a container's first process survives its own signal

    may_handle = threading.current_thread() is threading.main_thread()
    fatal = [number for number in _TERMINATIONS if may_handle and signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, remove_and_die)
    try:
        yield
    finally:
        draft.unlink(missing_ok=True)
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
