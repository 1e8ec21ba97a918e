"""`Objective`: what Newton's method minimises."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from .._design.dataset import Dataset
from ..backends.arrays import Array
from ..backends.protocol import GRADIENT, Order
from .cholesky import Cholesky
from .costs import CHEAP_HESSIAN
from .penalty import Penalty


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

    @property
    def has_bulky_hessian(self) -> bool:
        """Whether one would take more memory than the data, and the fit could do without."""
        return False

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

    def first_guess_length(self, point: Point, change: Array, slope: float) -> float:
        """The multiple of the first step to try, if it was found without a Hessian."""
        return 1.0

    def recorded(self, point: Point) -> float:
        """What a model's ``loss_history`` shows of a point, before it is divided by the total weight."""
        return point.value
