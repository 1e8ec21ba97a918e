"""The errors and warnings of a fit, and the wording that their messages share."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from types import MappingProxyType
from typing import NamedTuple

_SIX_DIGITS = 100_000  # counts are written to six digits, so from here on a fraction does not show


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


class Notice(NamedTuple):
    """A warning that has yet to be given."""

    message: str
    category: type[Warning]
    about: Hashable  # two of one category that are about the same thing are one finding
    where: str = ""  # such as "9 of the 10 folds"; empty if only a fit to all the rows found it
    varies: bool = False  # whether other folds worded it otherwise

    @property
    def text(self) -> str:
        caveat = "; the details are those of the first" if self.varies else ""
        return f"{self.message.removesuffix('.')}. This arose in {self.where}{caveat}." if self.where else self.message


_withheld: ContextVar[list[Notice] | None] = ContextVar("withheld", default=None)
_OWN_FRAMES = ("fastlogit", "contextlib")  # the package's context managers run under frames of the second


def warn(message: str, category: type[Warning] = FitWarning, about: Hashable = None) -> None:
    """``about`` identifies the finding, where its message has counts or values that differ from fold to fold."""
    _give(Notice(message, category, message if about is None else about))


def noted(message: str, category: type[Warning] = FitWarning, about: Hashable = None) -> list[str]:
    """Give a warning, and return it for the model to keep."""
    warn(message, category, about)
    return [message]


def _give(notice: Notice) -> None:
    """Warn from the caller's own line, however deep in the package this is."""
    if (notices := _withheld.get()) is not None:
        notices.append(notice)
        return
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and str(frame.f_globals.get("__name__")).partition(".")[0] in _OWN_FRAMES:
        frame, level = frame.f_back, level + 1
    warnings.warn(notice.text, notice.category, stacklevel=level)


@contextmanager
def withholding(notices: list[Notice]) -> Iterator[None]:
    """Put warnings in a list and give none. Unlike ``warnings.catch_warnings``, this leaves other threads alone."""
    token = _withheld.set(notices)
    try:
        yield
    finally:
        _withheld.reset(token)


def warn_of_folds(by_fold: Sequence[list[Notice]]) -> None:
    """Give each finding once, as the first fold to have it worded it."""
    for alike in _by_finding(repeats[0] for notices in by_fold for repeats in _by_finding(notices)):
        where = f"{len(alike):,} of the {counted(len(by_fold), 'fold')}"
        _give(alike[0]._replace(where=where, varies=len({notice.message for notice in alike}) > 1))


@contextmanager
def each_finding_once() -> Iterator[None]:
    """Around folds and a fit to all the rows. What both find is given in the words of that fit."""
    notices: list[Notice] = []
    with withholding(notices):
        yield
    for alike in _by_finding(notices):
        of_all_rows, of_folds = [one for one in alike if not one.where], [one for one in alike if one.where]
        if of_all_rows and of_folds:
            _give(of_all_rows[0]._replace(where=f"the fit to all the rows, and in {of_folds[0].where}"))
        else:
            _give(alike[0])


def _by_finding(notices: Iterable[Notice]) -> Iterable[list[Notice]]:
    groups: dict[tuple[type, Hashable], list[Notice]] = {}
    for notice in notices:
        groups.setdefault((notice.category, notice.about), []).append(notice)
    return groups.values()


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
    number = f"{count:,.0f}" if count == round(count) or count >= _SIX_DIGITS else f"{count:,.6g}"
    return f"{number} {noun}" if count == 1 else f"{number} {noun}s"
