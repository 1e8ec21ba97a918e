"""The progress bar."""

from __future__ import annotations

import sys
import time
from typing import Any

_PATIENCE = 2.0  # seconds before an unrequested bar appears


class Progress:
    """A bar on standard error: always, never, or (None) once a person has been kept waiting."""

    def __init__(self, wanted: bool | None, description: str, unit: str, total: int | None = None) -> None:
        self._wanted = wanted
        self._appearance = {"desc": description, "unit": f" {unit}", "total": total}
        self._started = time.monotonic()
        self._done = 0
        self._bar: Any = None

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, steps: int = 1, **figures: float) -> None:
        if self._bar is None and self._is_due():
            from tqdm import tqdm

            self._bar = tqdm(initial=self._done, leave=bool(self._wanted), **self._appearance)
        self._done += steps
        if self._bar is not None:
            self._bar.set_postfix({name: f"{value:.8g}" for name, value in figures.items()}, refresh=False)
            self._bar.update(steps)

    def _is_due(self) -> bool:
        if self._wanted is not None:
            return self._wanted
        return time.monotonic() - self._started > _PATIENCE and _is_watched()


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
