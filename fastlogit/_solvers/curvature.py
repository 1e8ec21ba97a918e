"""Models of the objective's curvature, which turn a gradient into a step."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg.blas import daxpy

from ..backends.rows import Array
from .factor import Cholesky
from .problem import Point, Problem
from .proximal import proximal_step

_MEMORY = 12
# A diagonal model has no error bound of its own, so its estimate of the distance is taken this many times.
_DIAGONAL_DISTRUST = 30.0


class Step(NamedTuple):
    change: Array
    slope: float  # the objective's change along it, to first order
    distance: float  # the Newton decrement: in standard errors, how far off the model puts the optimum


def _step(change: Array, slope: Any) -> Step:
    return Step(change, float(slope), math.sqrt(abs(slope)))


class Curvature(ABC):
    """Taken at one point, then corrected from the gradients that later steps reveal (BFGS)."""

    #: The rows it came from stand for up to this many rows each.
    upweight = 1.0

    def __init__(self, problem: Problem, point: Point) -> None:
        self.problem, self.anchor = problem, point.x

    @abstractmethod
    def step(self, point: Point) -> Step: ...

    @abstractmethod
    def learn(self, moved: Array, gradient_change: Array) -> None: ...

    def is_frail(self, noise: Array | float = 0.0) -> bool:
        """Whether the Hessian is too near singular for its Newton step to prove anything."""
        return True

    def plain_distance(self, point: Point) -> float:
        """The decrement under the Hessian as it was taken, from which the true one can be bounded."""
        return self.step(point).distance


def curvature_at(problem: Problem, point: Point) -> Curvature:
    if point.hessian is None:
        return Diagonal(problem, point)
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
        self._factor, self._pairs = Cholesky(point.hessian), Pairs()

    def is_frail(self, noise: Array | float = 0.0) -> bool:
        return self._factor.is_frail(noise)

    def step(self, point: Point) -> Step:
        change = -self._pairs.solve(point.gradient, self._factor.solve)
        return _step(change, point.gradient.dot(change))

    def learn(self, moved: Array, gradient_change: Array) -> None:
        self._pairs.add(moved, gradient_change)

    def plain_distance(self, point: Point) -> float:
        return math.sqrt(abs(point.gradient @ self._factor.solve(point.gradient)))


class Proximal(Curvature):
    """A whole Hessian, with the lasso solved exactly on the quadratic model."""

    def __init__(self, problem: Problem, point: Point) -> None:
        super().__init__(problem, point)
        assert point.hessian is not None and problem.lasso is not None
        self._taken = self._corrected = point.hessian
        self._lasso = problem.lasso

    def step(self, point: Point) -> Step:
        return self._step_under(self._corrected, point)

    def plain_distance(self, point: Point) -> float:
        return self._step_under(self._taken, point).distance

    def _step_under(self, hessian: Array, point: Point) -> Step:
        change = proximal_step(hessian, point.gradient, point.x, self._lasso)
        return _step(change, point.gradient @ change + lasso_change(self._lasso, point.x, change))

    def learn(self, moved: Array, gradient_change: Array) -> None:
        expected = self._corrected @ moved
        agreement, assumed = moved @ gradient_change, moved @ expected
        if agreement > 1e-6 * assumed > 0:
            both = np.array([gradient_change, expected])
            self._corrected = self._corrected + (both.T * [1 / agreement, -1 / assumed]) @ both


class Diagonal(Curvature):
    """For too many columns to afford a Hessian: each column's own curvature, once centred, and L-BFGS."""

    def __init__(self, problem: Problem, point: Point) -> None:
        super().__init__(problem, point)
        assert point.outline is not None
        self._total, sums, diagonal = point.outline
        self._means = sums / self._total * (problem.free > 0)
        spread = np.maximum(diagonal - self._means * sums, 1e-12 * diagonal)
        self._inverse = np.divide(1.0, spread, out=np.zeros(spread.size), where=spread > 0)
        self._pairs = Pairs()

    def inherit(self, earlier: Diagonal) -> None:
        self._pairs = earlier._pairs

    def _precondition(self, gradient: Array, inverse: Array) -> Array:
        """Solve as if the columns, once centred, were uncorrelated. Their means still tie them together."""
        if self.problem.has_intercept:
            solved = (gradient - gradient[0] * self._means) * inverse
            solved[0] -= self._means @ solved
            return np.asarray(solved)
        pull = self._means * inverse
        return np.asarray(gradient * inverse - (pull @ gradient) / (1 / self._total + pull @ self._means) * pull)

    def step(self, point: Point) -> Step:
        if self.problem.lasso is not None:
            return self._step_within_orthant(point, self.problem.lasso)
        change = -self._pairs.solve(point.gradient, partial(self._precondition, inverse=self._inverse), rescale=True)
        return _step(change, point.gradient.dot(change))

    def _step_within_orthant(self, point: Point, lasso: Array) -> Step:
        """While no coefficient changes sign the lasso is linear, so step as if smooth and stop each at zero."""
        x, gradient = point.x, point.gradient
        signs = np.where(x != 0, np.sign(x), -np.sign(gradient) * (np.abs(gradient) > lasso)) * (lasso > 0)
        moving = (signs != 0) | (lasso == 0)
        slopes = (gradient + lasso * signs) * moving
        full = -self._pairs.within(moving).solve(
            slopes, partial(self._precondition, inverse=self._inverse * moving), rescale=True
        )
        wanted = slopes @ full
        for _ in range(60):
            change = np.where((x + full) * signs < 0, -x, full)
            if slopes @ change <= 0.3 * (slopes @ full) or not wanted < 0:
                break
            full = full / 2
        return _step(change, slopes @ change)

    def learn(self, moved: Array, gradient_change: Array) -> None:
        self._pairs.add(moved, gradient_change)

    def distance_bound(self, point: Point, step: Step) -> float:
        """A ridge is a floor under the curvature, which bounds the distance whatever the data."""
        estimate = _DIAGONAL_DISTRUST * step.distance
        ridge, first = self.problem.ridge, int(self.problem.has_intercept)
        if ridge is None or self.problem.lasso is not None:
            return estimate
        centred = (point.gradient - first * point.gradient[0] * self._means)[first:]
        return min(
            estimate, math.sqrt(centred @ (centred / ridge[first:]) + first * point.gradient[0] ** 2 * self._inverse[0])
        )


def lasso_change(lasso: Array, x: Array, change: Array) -> float:
    """``lasso @ (|x + change| - |x|)``, without the cancellation that would drown a small step."""
    keeps_sign = np.sign(x) == np.sign(x + change)
    return float(lasso @ np.where(keeps_sign, np.sign(x) * change, np.abs(x + change) - np.abs(x)))
