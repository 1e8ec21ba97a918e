"""Quadratic models of an objective, which turn a gradient into a step. `diagonal` has the one without a Hessian."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from copy import copy
from typing import Any, NamedTuple, Self

import numpy as np

from ..backends.arrays import Array
from .active_set import Quadratic, RootedQuadratic
from .cholesky import Cholesky
from .lbfgs import Lbfgs
from .objective import Objective, Point
from .penalty import Penalty

# A BFGS update could leave the Hessian indefinite if it cut the curvature along a step to under this share,
_LEAST_CURVATURE = 1e-6
_CANCELLED = 1e-10  # or if that curvature were under this share of the terms that cancelled to leave it


class Step(NamedTuple):
    change: Array
    slope: float  # the objective's change along it, to first order
    distance: float  # the Newton decrement: in standard errors, how far off the model puts the optimum

    @classmethod
    def of(cls, change: Array, slope: Any) -> Step:
        return cls(change, float(slope), math.sqrt(abs(slope)))


class QuadraticModel(ABC):
    """Taken at one point, its ``anchor``, and then updated from the gradients of later ones. It is immutable."""

    has_hessian = True
    #: At the anchor, the true Hessian is at least the model's over this.
    inflation = 1.0
    pairs = Lbfgs()

    def __init__(self, source: Objective, point: Point) -> None:
        self.source, self.penalty, self.anchor, self.has_root = source, source.penalty, point.x, point.root is not None

    @abstractmethod
    def step(self, point: Point) -> Step: ...

    @abstractmethod
    def certificate(self, point: Point, step: Step, drift: float) -> tuple[Array, float]:
        """A change, and a bound on the distance to the optimum that holds if that change moves no row far.

        No row's linear predictor is further than ``drift`` from where it was at the anchor.
        """

    def apparent_distance(self, point: Point, step: Step) -> float:
        """The bound if the curvature still holds. It costs no pass."""
        return step.distance

    def safety_factor(self, drift: float) -> float:
        """The most times that the true distance may be the apparent one."""
        return math.sqrt(self.inflation * math.exp(drift))

    def is_ill_conditioned(self, noise: Array | None = None) -> bool:
        """Whether the Hessian is too near singular for its Newton step to prove that an optimum exists."""
        return True

    def is_near_singular(self, point: Point, step: Step) -> bool:
        """Whether rounding in the Hessian could hide a direction in which the objective still falls."""
        return False

    def updated(self, s: Array, y: Array) -> Self:
        """After a step ``s`` has changed the gradient by ``y``."""
        return self.replaced(pairs=self.pairs.updated(s, y))

    def carried_to(self, penalty: Penalty) -> Self | None:
        """Under another penalty of the same kind, or None if that cannot be. A weaker ridge leaves it overstated."""
        if not self.has_hessian or type(penalty) is not type(self.penalty):
            return None
        held, now = np.broadcast_arrays(self.penalty.curvature, penalty.curvature)
        excess = float((held[held > now] / now[held > now]).max(initial=1.0))
        return self.replaced(penalty=penalty, inflation=self.inflation * excess) if excess < math.inf else None

    def replaced(self, **changes: Any) -> Self:
        vars(twin := copy(self)).update(changes)
        return twin


def hessian_model(objective: Objective, point: Point) -> QuadraticModel:
    return Factored(objective, point) if objective.penalty.is_smooth else Proximal(objective, point)


class Factored(QuadraticModel):
    """A Cholesky factor of the Hessian, with L-BFGS updates, for a smooth objective."""

    def __init__(self, source: Objective, point: Point) -> None:
        super().__init__(source, point)
        assert point.hessian is not None
        self._factor = Cholesky(point.hessian) if point.root is None else Cholesky.of_root(point.root)

    def step(self, point: Point) -> Step:
        change = -self.pairs.solve(point.gradient, self._factor.solve)
        return Step.of(change, point.gradient.dot(change))

    def certificate(self, point: Point, step: Step, drift: float) -> tuple[Array, float]:
        """The step under the Hessian as it was taken."""
        plain = self.replaced(pairs=Lbfgs()).step(point) if self.pairs.pairs else step
        return plain.change, plain.distance * self.safety_factor(drift)

    def is_ill_conditioned(self, noise: Array | None = None) -> bool:
        return self._factor.is_ill_conditioned(noise)

    def is_near_singular(self, point: Point, step: Step) -> bool:
        return not self.has_root and self.is_ill_conditioned()


class Proximal(QuadraticModel):
    """The Hessian, with BFGS updates, for proximal Newton steps (Lee, Sun and Saunders 2014)."""

    def __init__(self, source: Objective, point: Point) -> None:
        super().__init__(source, point)
        assert point.hessian is not None
        self._taken = self._hessian = Quadratic(point.hessian) if point.root is None else RootedQuadratic(point.root)

    def step(self, point: Point) -> Step:
        change = self.penalty.proximal_step(self._hessian, point.gradient, point.x)
        return Step.of(change, point.gradient @ change + self.penalty.l1_change(point.x, change))

    def certificate(self, point: Point, step: Step, drift: float) -> tuple[Array, float]:
        plain = step if self._hessian is self._taken else self.replaced(_hessian=self._taken).step(point)
        return plain.change, plain.distance * self.safety_factor(drift)

    def is_near_singular(self, point: Point, step: Step) -> bool:
        """Only the columns that are off zero, or that this step could bring off it, matter."""
        if self.has_root:
            return False
        subgradient = self.penalty.kkt_violation(point.gradient + self._taken.times(step.change), point.x + step.change)
        moving = np.flatnonzero((point.x != 0) | (step.change != 0) | (subgradient != 0) | (self.penalty.l1 == 0))
        return bool(moving.size) and self._taken.factor(moving).is_ill_conditioned()

    def updated(self, s: Array, y: Array) -> Self:
        if self.has_root:  # an update of the matrix would lose the root's digits
            return self
        matrix, expected = self._hessian.matrix, self._hessian.times(s)
        curvature, assumed, both = s @ y, s @ expected, np.array([y, expected])
        if not (curvature > _LEAST_CURVATURE * assumed and assumed > _CANCELLED * (s**2 @ matrix.diagonal())):
            return self
        return self.replaced(_hessian=Quadratic(matrix + (both.T * [1 / curvature, -1 / assumed]) @ both))
