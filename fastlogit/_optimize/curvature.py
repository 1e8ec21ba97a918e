"""Models of the objective's curvature, which turn a gradient into a step."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg.blas import daxpy

from ..backends.rows import Array
from .cholesky import Cholesky
from .problem import Point, Problem
from .proximal import Quadratic, RootedQuadratic, lasso_change, least_subgradient, proximal_step

_MEMORY = 12
# A BFGS correction could leave the Hessian indefinite if it cut the curvature along a step to under this share,
_LEAST_AGREEMENT = 1e-6
_BLUR = 1e-10  # or if that curvature were under this share of the terms that cancelled to leave it


class Step(NamedTuple):
    change: Array
    slope: float  # the objective's change along it, to first order
    distance: float  # the Newton decrement: in standard errors, how far off the model puts the optimum

    @classmethod
    def of(cls, change: Array, slope: Any) -> Step:
        return cls(change, float(slope), math.sqrt(abs(slope)))


class Curvature(ABC):
    """Taken at one point, then corrected from the gradients that later steps reveal (BFGS)."""

    #: The rows it came from stand for up to this many rows each.
    upweight = 1.0

    def __init__(self, problem: Problem, point: Point) -> None:
        self.problem, self.anchor = problem, point.x
        self._has_root = point.root is not None

    @abstractmethod
    def step(self, point: Point) -> Step: ...

    @abstractmethod
    def learn(self, moved: Array, gradient_change: Array) -> None: ...

    def is_frail(self, noise: Array | float = 0.0) -> bool:
        """Whether the Hessian is too near singular for its Newton step to prove that an optimum exists."""
        return True

    def is_blurred(self, point: Point, step: Step) -> bool:
        """Whether rounding in the Hessian could hide a direction in which the objective still falls."""
        return False

    def plain_step(self, point: Point) -> Step:
        """The step under the Hessian as it was taken, from which the true distance can be bounded."""
        return self.step(point)


def curvature_at(problem: Problem, point: Point) -> Curvature:
    """From a point that has its Hessian."""
    return Factored(problem, point) if problem.lasso is None else Proximal(problem, point)


class Pairs:
    """Limited-memory BFGS."""

    def __init__(self) -> None:
        self._pairs: deque[tuple[Array, Array, float]] = deque(maxlen=_MEMORY)

    def add(self, moved: Array, gradient_change: Array) -> None:
        if (agreement := float(moved @ gradient_change)) > 0:  # only rounding can make it otherwise
            self._pairs.append((moved, gradient_change, agreement))

    def within(self, mask: Array) -> Pairs:
        masked = Pairs()
        for moved, gradient_change, _ in self._pairs:
            masked.add(moved * mask, gradient_change * mask)
        return masked

    def solve(self, gradient: Array, first_guess: Callable[[Array], Array], rescale: bool = False) -> Array:
        if not self._pairs:
            return first_guess(gradient)
        rest, shares = gradient.copy(), []
        for moved, gradient_change, agreement in reversed(self._pairs):
            shares.append(moved @ rest / agreement)
            rest = daxpy(gradient_change, rest, a=-shares[-1])
        solved = first_guess(rest)
        if rescale:
            _, gradient_change, agreement = self._pairs[-1]
            solved *= agreement / (gradient_change @ first_guess(gradient_change))
        for moved, gradient_change, agreement in self._pairs:
            solved = daxpy(moved, solved, a=shares.pop() - gradient_change @ solved / agreement)
        return solved


class Factored(Curvature):
    """A whole Hessian, for a smooth objective."""

    def __init__(self, problem: Problem, point: Point) -> None:
        super().__init__(problem, point)
        assert point.hessian is not None
        self._factor = Cholesky(point.hessian) if point.root is None else Cholesky.of_root(point.root)
        self._pairs = Pairs()

    def is_frail(self, noise: Array | float = 0.0) -> bool:
        return self._factor.is_frail(noise)

    def is_blurred(self, point: Point, step: Step) -> bool:
        return not self._has_root and self.is_frail()

    def step(self, point: Point) -> Step:
        change = -self._pairs.solve(point.gradient, self._factor.solve)
        return Step.of(change, point.gradient.dot(change))

    def learn(self, moved: Array, gradient_change: Array) -> None:
        self._pairs.add(moved, gradient_change)

    def plain_step(self, point: Point) -> Step:
        change = -self._factor.solve(point.gradient)
        return Step.of(change, point.gradient.dot(change))


class Proximal(Curvature):
    """A whole Hessian, with the lasso solved exactly on the quadratic model."""

    def __init__(self, problem: Problem, point: Point) -> None:
        super().__init__(problem, point)
        assert point.hessian is not None and problem.lasso is not None
        self._taken = self._corrected = Quadratic(point.hessian) if point.root is None else RootedQuadratic(point.root)
        self._lasso = problem.lasso

    def is_blurred(self, point: Point, step: Step) -> bool:
        """Only the columns that are off zero, or that this step could bring off it, matter."""
        if self._has_root:
            return False
        slopes = least_subgradient(point.gradient + self._taken.times(step.change), point.x + step.change, self._lasso)
        moving = np.flatnonzero((point.x != 0) | (step.change != 0) | (slopes != 0) | (self._lasso == 0))
        return bool(moving.size) and self._taken.factor(moving).is_frail()

    def step(self, point: Point) -> Step:
        return self._step_under(self._corrected, point)

    def plain_step(self, point: Point) -> Step:
        return self._step_under(self._taken, point)

    def _step_under(self, hessian: Quadratic, point: Point) -> Step:
        change = proximal_step(hessian, point.gradient, point.x, self._lasso)
        return Step.of(change, point.gradient @ change + lasso_change(self._lasso, point.x, change))

    def learn(self, moved: Array, gradient_change: Array) -> None:
        if self._has_root:  # a correction to the matrix would blur it again
            return
        expected = self._corrected.times(moved)
        agreement, assumed = moved @ gradient_change, moved @ expected
        if agreement > _LEAST_AGREEMENT * assumed and assumed > _BLUR * (moved**2 @ self._corrected.matrix.diagonal()):
            both = np.array([gradient_change, expected])
            self._corrected = Quadratic(self._corrected.matrix + (both.T * [1 / agreement, -1 / assumed]) @ both)
