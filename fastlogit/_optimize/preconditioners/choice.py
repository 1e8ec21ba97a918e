"""The one policy for preconditioners: when to renew one, which kind to take, and how much to spend on it.

A fit starts with the diagonal. Now and then it forecasts the steps that are left, and takes the largest that they repay
of a border, for sparse columns, or a sketch, for dense ones. With many classes each class gets its own, or where they
are very many, all share a sketch. Their lasso keeps to the diagonal.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol, Self

import numpy as np

from ...backends.arrays import Array
from ..plan import Shape


class Preconditioner(Protocol):
    def solve(self, vector: Array) -> Array: ...

    def inverse_form(self, vector: Array) -> float:
        """``vector @ solve(vector)``."""


class MaskablePreconditioner(Preconditioner, Protocol):
    """One that a lasso can use."""

    @property
    def diagonal(self) -> Array:
        """The Hessian's own."""

    def within(self, moving: Array) -> Self:
        """For the entries that a mask marks. It ignores the others."""

    def form(self, entries: Array, vectors: Array) -> Array:
        """``vector @ hessian @ vector``, roughly, for each row of a matrix that has only these entries."""


#: Without a Hessian, progress comes in fits and starts, and a spell with no gain may last this many steps.
LONGEST_SPELL = 40
_FIRST_REVIEW, _SETTLED = 2, 6  # steps. Before the second, the curvatures change too fast for any to count as stale
_STALE_LATER = 1e-4  # see `Tuning.stale`; this is for the review after each `LONGEST_SPELL`
_WORTHWHILE = 2.5  # times as large, to replace a preconditioner that is not stale
# While this share of a lasso's support is new, its curvatures are changing too. They are renewed every so many steps.
_UNSETTLED, _UNSETTLED_SPELL = 0.03, 10
# A forecast from few steps is a guess. It is believed up to so many times their number, or up to so many steps.
_FORESIGHT, _LEAST_FORESIGHT = 4, 40
_SKETCH_FORESIGHT = 12  # the same for the sketch of one linear predictor
_ROWS_PER_TERM, _MORE_PER_STEP = 1.5, 1 / 3  # of a class's sketch: an early one is soon stale, so it is kept small
_OPTIMISM = 2  # times that the steps ahead exceed their forecast, since the first ones are the quickest
_BORDER_DISCOUNT = 2  # the classes' borders share one pass for their curvatures
_MANY_CLASSES = 32  # more than this try a shared sketch for one spell, before each gets its own
# Per-class blocks hold every row's probabilities. They may take so many times the data's cells, or 64 MB in any case.
_MOST_MEMORY, _LITTLE_MEMORY = 4, 1 << 23


class Tuning(NamedTuple):
    reviews: tuple[int, ...]  # the steps at which a renewal is weighed, ever further apart as the curvatures settle
    stale: float  # an objective that has fallen by this share has changed the curvatures
    fewest_steps_left: int  # with fewer, a renewal saves no more than it costs
    correlated: float  # see `Forecast.scale`
    fewest_pairs: int  # that L-BFGS keeps


FOR_ONE_PREDICTOR = Tuning((_FIRST_REVIEW, _SETTLED, 18), 0.02, 7, 0.2, 6)
#: Under a smooth penalty. Each class's curvature moves to ever fewer rows while the fit grows sure of the others, so
#: the reviews are closer. Their pairs cost more than a sparse pass, and more of them save few steps.
FOR_CLASSES = Tuning((*range(_FIRST_REVIEW, _SETTLED + 1), 12, 20), 0.005, 5, 0.4, 2)


class Choice(NamedTuple):
    kind: Literal["diagonal", "border", "sketch", "shared sketch", "careful border"] = "diagonal"
    size: int = 0  # a border's columns, or a sketch's rows


class Forecast(NamedTuple):
    """How the steps under a preconditioner are going."""

    steps: int
    steps_left: float
    fall: float  # of the objective since it was made, as a share
    #: Gives the share of its own step that the latest pair supports. Correlated columns make that small.
    scale: Callable[[], float]


def is_due(shape: Shape, tuning: Tuning, held: Choice, forecast: Forecast) -> bool:
    steps, steps_left, fall, _ = forecast
    if steps % LONGEST_SPELL == 0:
        is_stale = fall > _STALE_LATER or not held.size
    elif steps in tuning.reviews:
        is_stale = fall > tuning.stale and steps >= _SETTLED and steps_left >= tuning.fewest_steps_left
    else:
        return False
    return is_stale or choose(shape, tuning, held, forecast).size > _WORTHWHILE * held.size


def is_unsettled(steps: int, x: Array, anchor: Array) -> bool:
    """Whether it is time to look at a lasso's support, and enough of that has changed."""
    if steps % _UNSETTLED_SPELL != _FIRST_REVIEW + 1:
        return False
    return bool(np.count_nonzero((x != 0) != (anchor != 0)) > _UNSETTLED * np.count_nonzero(x))


def choose(shape: Shape, tuning: Tuning, held: Choice, forecast: Forecast) -> Choice:
    """The best preconditioner that the steps ahead repay. It is no smaller than the one that is held."""
    if shape.penalty == "none":
        return Choice()
    kind, size = (_for_one_predictor if shape.n_predictors == 1 else _for_classes)(shape, tuning, held, forecast)
    return Choice(kind, size) if (size := max(size, held.size)) else Choice()


def has_room_for_classes(shape: Shape, cells: int = 0) -> bool:
    """For every row's probabilities, and so many more cells for each class."""
    return shape.n_predictors * (shape.n_rows + cells) <= max(_MOST_MEMORY * shape.stored, _LITTLE_MEMORY)


def _for_one_predictor(shape: Shape, tuning: Tuning, held: Choice, forecast: Forecast) -> Choice:
    steps, steps_left, _, scale = forecast
    if shape.is_sparse:
        ahead = min(steps_left, max(_LEAST_FORESIGHT, _FORESIGHT * steps))
        return Choice("border", shape.border_size(ahead, shape.pass_cost))
    # The first steps remove what all columns share, so correlated ones seem to converge faster than they will.
    steps_left = math.inf if steps == _FIRST_REVIEW and scale() < tuning.correlated else steps_left
    return Choice("sketch", shape.sketch_rows(min(steps_left, max(_SKETCH_FORESIGHT, _FORESIGHT * steps))))


def _for_classes(shape: Shape, tuning: Tuning, held: Choice, forecast: Forecast) -> Choice:
    steps, steps_left, _, scale = forecast
    if shape.penalty == "lasso":
        return Choice()
    ahead = min(math.inf if steps < _SETTLED else _OPTIMISM * steps_left, max(_LEAST_FORESIGHT, _FORESIGHT * steps))
    if shape.is_sparse:
        if steps < _SETTLED or not has_room_for_classes(shape):
            return Choice("border")
        return Choice("border", shape.border_size(ahead, _BORDER_DISCOUNT * shape.pass_cost / shape.n_predictors))
    if not (held.size or steps >= tuning.reviews[-1] or scale() < tuning.correlated):
        return Choice()  # a sketch of columns that are not correlated would only add noise
    is_tried = shape.n_predictors <= _MANY_CLASSES or steps >= LONGEST_SPELL
    if not (is_tried and has_room_for_classes(shape, shape.width**2 // 2)):  # a sketch is float32
        return Choice("shared sketch", shape.sketch_rows(ahead))
    most = shape.width * (_ROWS_PER_TERM + _MORE_PER_STEP * steps)
    return Choice("sketch", min(shape.sketch_rows(ahead / shape.n_predictors), int(most)))
