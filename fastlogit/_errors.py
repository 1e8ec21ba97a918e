"""The errors and warnings of a fit, and the wording that their messages share."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from types import MappingProxyType


class ConvergenceError(RuntimeError):
    """The optimum could not be reached."""


class DivergenceError(ConvergenceError, ValueError):
    """Gradient descent moved away from the optimum: the learning rate is too large."""


class TooManyTerms(ValueError):
    """A fit without a penalty would need a larger square matrix than is allowed."""


class UnusableColumn(ValueError):
    """A column that cannot be a predictor. A scan words the last remedy anew, as a file is not edited like a table."""

    def __str__(self) -> str:
        return f"{self.args[0]}, or drop it"


class FitWarning(UserWarning):
    """The base of every warning that fastlogit gives."""


class ConvergenceWarning(FitWarning):
    """``max_epochs`` ended a fit short of the optimum."""


class SeparationWarning(FitWarning):
    """Some rows are predicted perfectly, so some terms have no finite estimate."""


class CollinearityWarning(FitWarning):
    """Terms that earlier terms determine were left out."""


def warn(message: str, category: type[Warning] = FitWarning) -> None:
    """Warn from the caller's own line, however deep in the package this is."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and str(frame.f_globals.get("__name__")).partition(".")[0] == "fastlogit":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def keyword(name: str, value: object = None) -> str:
    """An option as Python spells it: ``missing='drop'``, or with no value, ``missing=``."""
    return f"{name}=" if value is None else f"{name}={value!r}"


#: An interface that spells options otherwise, as the command line does, sets this while it runs.
spelling: ContextVar[Callable[[str, object], str]] = ContextVar("spelling", default=keyword)


def option(name: str, value: object = None) -> str:
    """An option for a message to name, in the words of the interface that was called."""
    return spelling.get()(name, value)


def flag(name: str) -> str:
    """An option by its name alone: ``penalty_factor`` or ``--penalty-factor``."""
    return option(name).removesuffix("=")


_own_advice: ContextVar[Mapping[str, str]] = ContextVar("own_advice", default=MappingProxyType({}))


def advice(topic: str, usual: str) -> str:
    """What a message tells the caller to do, which must be possible in the interface that was called."""
    return _own_advice.get().get(topic, usual)


@contextmanager
def advising(**by_topic: str) -> Iterator[None]:
    """For an interface that lacks some of fit's options, as the estimators do, to give its own `advice`."""
    token = _own_advice.set({**_own_advice.get(), **by_topic})
    try:
        yield
    finally:
        _own_advice.reset(token)


def listing(items: Iterable[object], most: int = 10) -> str:
    """The first few items, and how many more there are."""
    rest = iter(items)
    shown = ", ".join(map(str, islice(rest, most)))
    more = sum(1 for _ in rest)
    return f"{shown} and {more:,} more" if more else shown


def counted(count: float, noun: str) -> str:
    """As in "1 row" and "1,200 rows"."""
    number = f"{count:,.0f}" if count == round(count) else f"{count:,.6g}"
    return f"{number} {noun}" if count == 1 else f"{number} {noun}s"
