"""What a solver is given and what it returns."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from scipy.linalg.blas import dasum

from .._design.dataset import Dataset
from .._progress import Progress
from ..backends.protocol import Order
from ..backends.rows import Array, Index

#: The most coefficients for which a Hessian is ever formed. One then takes 0.5 GB, and a fit several.
WIDEST_HESSIAN = 8192
# What Python adds to each pass, in cells that could have been read instead.
_OVERHEAD = 200_000


class Outline(NamedTuple):
    """Of the Hessian. Each sum is over the rows, times their curvatures."""

    total: float  # of ones, whether or not there is an intercept
    sums: Array  # of each free column
    diagonal: Array


class Point(NamedTuple):
    x: Array
    loss: float  # the summed log-loss
    value: float  # the loss and both penalties; infinite if anything overflowed
    gradient: Array  # of the loss and the ridge, as is the Hessian
    hessian: Array | None = None
    outline: Outline | None = None
    root: Array | None = None  # ``root.T @ root`` is the Hessian, to more digits than that holds


class Goal(NamedTuple):
    distance: float  # from the optimum, in standard errors
    acceptable: float  # what will do if rounding stands in the way
    gap: float = math.inf  # above the minimum, as a share of the objective
    with_hessian: bool = False  # finish with an exact Newton step
    with_errors: bool = False  # and take its Hessian so near the optimum that it gives the standard errors
    rough: bool = False  # a start for another fit, which needs no proof
    patience: float = math.inf  # give up after this many Hessians


class Solution(NamedTuple):
    point: Point  # the last one evaluated
    x: Array  # at most one tiny step on from it
    loss: float
    #: "proved" also shows that a finite optimum exists. "cut short" is by the caller's max_epochs.
    outcome: Literal["proved", "converged", "cut short", "gave up"]
    distance: float = math.inf  # from the optimum at most, in standard errors


@dataclass
class Meter:
    """Counts the passes over all the rows, for the model's record, the caller's limit and the progress bar."""

    progress: Progress
    limit: int | None = None
    steps_left: float = math.inf  # a limit on the solver's steps, each of which may take several passes
    history: list[float] = field(default_factory=list)

    @property
    def is_spent(self) -> bool:
        return self.steps_left <= 0 or (self.limit is not None and len(self.history) >= self.limit)

    def record(self, *objectives: float) -> None:
        self.history.extend(objectives)
        self.progress.advance(len(objectives), objective=objectives[-1])


@dataclass(frozen=True)
class Problem:
    """Minimise ``summed log-loss + ridge @ x**2 / 2 + lasso @ |x|``.

    ``x`` holds the coefficients of the centred design at the positions in ``free``. The rest are zero.
    """

    data: Dataset
    centre: Array
    free: Array
    ridge: Array | None = None
    lasso: Array | None = None
    meter: Meter | None = None
    baseline: float | None = None  # the best intercept with no predictors, where offsets make it hard to guess
    #: For a lasso: the weighted length of each centred column of the design. It is found only if called for.
    column_lengths: Callable[[], Array] | None = None

    @property
    def has_intercept(self) -> bool:
        return bool(self.free.size) and self.free[0] == 0

    @property
    def is_penalised(self) -> bool:
        return self.ridge is not None or self.lasso is not None

    @property
    def is_spent(self) -> bool:
        """Whether the caller's limit allows no further pass."""
        return self.meter is not None and self.meter.is_spent

    @property
    def is_convex(self) -> bool:
        return True

    def theta(self, x: Array) -> Array:
        """A coefficient for every column of the design. ``x`` may be a matrix, with a point in each column."""
        if len(x) == self.data.width:
            return x
        theta = np.zeros((self.data.width, *x.shape[1:]))
        theta[self._index] = x
        return theta

    def raw(self, x: Array) -> Array:
        """The coefficients of the uncentred design."""
        theta = self.theta(x).copy()
        theta[0] -= self.centre @ theta[1 : 1 + self.centre.size]
        return theta

    def discriminant_stretch(self, x: Array, distance: float) -> float:
        """How much too short the first Newton step is likely to be.

        From the fit with no predictors that step is least squares. For Gaussian classes it points
        at the optimum, and falls short by the share of the outcome's variance that it explains. Other
        classes need less of a stretch, so it is capped.
        """
        if self.data.has_offset or not self.has_intercept or self.lasso is not None or x[1:].any():
            return 1.0
        return 1 / max(0.55, 1 - distance**2 / self.data.totals.weight)

    def from_raw(self, theta: Array) -> Array:
        """The inverse of `raw`."""
        centred = theta.copy()
        centred[0] += self.centre @ theta[1 : 1 + self.centre.size]
        return centred[self.free]

    def start(self) -> Array:
        """The best fit with no predictors."""
        x = np.zeros(self.free.size)
        totals = self.data.totals
        if self.has_intercept and totals.events and totals.non_events:
            x[0] = math.log(totals.events / totals.non_events) if self.baseline is None else self.baseline
        return x

    def evaluate(self, x: Array, order: Order = "gradient") -> Point:
        loss, gradient, second = self.data.evaluate(self.theta(x), self.centre, order)
        value = loss + self.penalty(x) if math.isfinite(loss + dasum(gradient)) else math.inf
        if self.meter is not None and not self.is_spent:
            self.meter.record(min([value / self.data.totals.weight, *self.meter.history[-1:]]))
        free = self._index
        gradient = gradient[free] if self.ridge is None else gradient[free] + self.ridge * x
        if second is None:
            return Point(x, loss, value, gradient)
        if order == "outline":
            diagonal = second[1, free] if self.ridge is None else second[1, free] + self.ridge
            return Point(x, loss, value, gradient, outline=Outline(second[0, 0], second[0, free], diagonal))
        hessian = second[free][:, free]
        return Point(x, loss, value, gradient, hessian if self.ridge is None else hessian + np.diag(self.ridge))

    @cached_property
    def _index(self) -> Index:
        """`free`, as a slice if it can be one, which spares copies."""
        first = self.data.width - self.free.size
        return slice(first, None) if self.free.size and self.free[0] == first else self.free

    def penalty(self, x: Array) -> float:
        ridge = 0.0 if self.ridge is None else self.ridge @ (x * x) / 2
        return float(ridge if self.lasso is None else ridge + self.lasso @ np.abs(x))

    def reach(self, change: Array, start: Array | None = None) -> float:
        """The most that a change moves a margin. Given its ``start``, rows with no curvature there do not count."""
        return self.data.reach(self.theta(change), self.centre, None if start is None else self.theta(start))

    @cached_property
    def hessian_price(self) -> float:
        """The time to form and factorise a Hessian, in gradient passes."""
        data, size = self.data, self.free.size
        if data.width > WIDEST_HESSIAN:
            return math.inf
        n_rows, stored = data.totals.n_rows, data.totals.stored
        entries = max(0.0, stored / n_rows - data.n_dense)
        row = 8 + data.n_dense + 3 * entries
        products = row + data.n_dense**2 / 24 + entries * (1.5 * entries + data.n_dense / 3)
        return 1 + (n_rows * products + 20 * data.width**2 + size**3 / 40) / (_OVERHEAD + n_rows * row)

    @property
    def has_cheap_hessian(self) -> bool:
        """Whether to take one at every step, which is Newton's method."""
        return self.hessian_price < 2

    def restricted(self, kept: Array) -> Problem:
        """Hold all but these entries of ``x`` at zero."""
        ridge, lasso = (None if penalty is None else penalty[kept] for penalty in (self.ridge, self.lasso))
        return replace(self, free=self.free[kept], ridge=ridge, lasso=lasso)

    def compacted(self) -> Problem:
        """The same problem on a copy of the free columns, where that saves time or makes room for a Hessian."""
        if 2 * self.free.size > self.data.width and not self.free.size < WIDEST_HESSIAN < self.data.width:
            return self
        dense = self.free[(self.free > 0) & (self.free <= self.centre.size)]
        free = np.arange(self.free.size) + (not self.has_intercept)
        return replace(self, data=self.data.select(self.free), centre=self.centre[dense - 1], free=free)
