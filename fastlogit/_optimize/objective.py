"""`Objective`, which Newton's method minimises; the `Goal` that it aims for; and the `Meter` that counts its passes."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from .._design.dataset import Dataset
from .._progress import Progress
from ..backends.arrays import Array
from ..backends.protocol import GRADIENT, Order
from .cholesky import Cholesky
from .penalty import Penalty

#: In passes. A Hessian that costs less is taken at every step.
CHEAP_HESSIAN = 2


class HessianDiagonal(NamedTuple):
    """With the intercept's row, whether or not there is an intercept."""

    corner: Any  # the sum of the rows' curvatures, in the family's shape
    first_row: Array
    values: Array
    outline: Array  # the same sums for the whole design, without the penalty: (2, width, the family's shape)


class Point(NamedTuple):
    x: Array
    loss: float  # summed over the rows
    value: float  # the loss and the penalty; infinite if anything overflowed
    gradient: Array  # of the loss and the penalty's smooth part, as is the Hessian
    hessian: Array | None = None
    diagonal: HessianDiagonal | None = None
    root: Array | None = None  # ``root.T @ root`` is the Hessian, to more digits than that holds


class Step(NamedTuple):
    change: Array
    slope: float  # the objective's change along it, to first order
    distance: float  # the Newton decrement: in standard errors, how far off the model puts the optimum

    @classmethod
    def of(cls, change: Array, slope: Any) -> Step:
        return cls(change, float(slope), math.sqrt(abs(slope)))


class Goal(NamedTuple):
    distance: float  # from the optimum, in standard errors
    acceptable: float  # what will do if rounding stands in the way
    gap: float = math.inf  # above the minimum, as a share of the objective
    with_hessian: bool = False  # finish with an exact Newton step
    with_errors: bool = False  # and take its Hessian so near the optimum that it gives the standard errors
    rough: bool = False  # a start for another fit, which needs no proof
    patience: float = math.inf  # give up after this many Hessians
    most_steps: int = 20_000  # or steps. By default a safeguard: the rule for stalling ends a hopeless fit far sooner
    sharers: float = 1  # the fits, this one included, among which a Hessian's cost may be split
    #: Is shown each step. If it returns a separating direction, the fit ends there, and its solution has that.
    separating: Callable[[Point, Step], Array | None] | None = None

    def target(self, point: Point, at_worst: bool = False) -> float:
        """The distance to come within, which the `gap` may tighten.

        At distance d the objective is about d² / 2 above its minimum. To be safe, d² itself is held to the gap.
        """
        return min(self.acceptable if at_worst else self.distance, math.sqrt(self.gap * abs(point.value) or math.inf))


class Objective(ABC):
    data: Dataset
    penalty: Penalty
    is_convex = True

    @abstractmethod
    def evaluate(self, x: Array, order: Order = GRADIENT) -> Point: ...

    @abstractmethod
    def curvature_change(self, x: Array, change: Array, skips_saturated: bool = False) -> float:
        """See `Loss.curvature_change`."""

    @property
    @abstractmethod
    def hessian_cost(self) -> float:
        """The time to form and factorise a Hessian, in gradient passes. Infinite if there is no room for one."""

    @property
    def has_cheap_hessian(self) -> bool:
        """Whether to take one at every step."""
        return self.hessian_cost < CHEAP_HESSIAN

    def hessian_root(self, point: Point) -> Array:
        """A square root of the point's Hessian. By default every Hessian comes with one."""
        assert point.root is not None
        return point.root

    def factorise(self, point: Point) -> Cholesky:
        """The point's Hessian, accurate even where columns are all but collinear."""
        assert point.hessian is not None
        if point.root is None and not (factor := Cholesky(point.hessian)).is_ill_conditioned():
            return factor
        return Cholesky.of_root(self.hessian_root(point))

    def first_step_length(self, point: Point, step: Step) -> float:
        """The multiple of the first step to try."""
        return 1.0

    def recorded(self, point: Point) -> float:
        """What a model's ``loss_history`` shows of a point, before it is divided by the total weight."""
        return point.value


class Meter:
    """Keeps the model's loss history, the caller's limits and the progress bar."""

    def __init__(self, progress: Progress, max_passes: int | None = None, max_steps: float = math.inf) -> None:
        """Passes and steps have a limit each, since a step of Newton's method may take several passes."""
        self._progress, self.max_passes, self.steps_left = progress, max_passes, max_steps
        self.history: list[float] = []

    @property
    def is_spent(self) -> bool:
        """Whether the limits allow no further pass."""
        return self.steps_left <= 0 or len(self.history) >= (self.max_passes or math.inf)

    @property
    def is_limited(self) -> bool:
        return self.max_passes is not None or self.steps_left < math.inf

    def evaluate(self, objective: Objective, x: Array, order: Order = GRADIENT) -> Point:
        point = objective.evaluate(x, order)
        if not self.is_spent:
            self.record(min([*self.history[-1:], objective.recorded(point) / objective.data.totals.weight]))
        return point

    def record(self, *objectives: float) -> None:
        self.history.extend(objectives)
        self._progress.advance(len(objectives), objective=objectives[-1])


class _Unmetered(Meter):
    def record(self, *objectives: float) -> None:
        pass


#: For work that does not count, such as the fit of a sample.
UNMETERED = _Unmetered(Progress(False, "", ""))
