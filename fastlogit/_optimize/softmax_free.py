"""`HessianFree` for many classes, where not even the intercepts' rows of the Hessian can be kept."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import numpy as np

from ..backends.arrays import Array
from .border import very_heavy
from .cholesky import Cholesky, square_root
from .class_blocks import ClassDiagonal
from .hessian_free import HessianFree
from .lbfgs import Lbfgs
from .objective import Point
from .preconditioner import Preconditioner
from .problem import Problem
from .quadratic import Step

_MOST_VERY_HEAVY = 1024  # coefficients in the border, whose own Hessian every certificate takes


class SoftmaxFree(HessianFree):
    """Its certificate is summed from the rows at the point itself, for about two passes, so no drift weakens it."""

    certifies_afresh = True

    def __init__(
        self,
        problem: Problem,
        point: Point,
        plain: ClassDiagonal,
        better: Preconditioner | None = None,
        pairs: Lbfgs | None = None,
        size: int = 0,
    ) -> None:
        super().__init__(problem, point, plain, better, pairs, size)
        self._classes, self._problem = plain, problem
        self._border = np.union1d(problem.unpenalised, very_heavy(problem, point, _MOST_VERY_HEAVY))

    def likely_bound(self, point: Point, step: Step) -> float:
        gradient = self._classes.without_intercepts(point.gradient)
        return math.hypot(step.distance, self._root_of_gap(gradient, point))

    def certificate(self, point: Point, step: Step, drift: float) -> tuple[Array, float]:
        problem, entries, change = self._problem, self._border, np.zeros(point.x.size)
        if not entries.size:
            return change, self._root_of_gap(point.gradient.copy(), point)
        subgradient = self.penalty.kkt_violation(point.gradient, point.x)[entries]
        change[entries] = -self._border_factor(point.x).solve(subgradient)
        product = problem.data.sum_of("hessian_times", problem.free.expand(point.x), problem.free.expand(change))
        gradient = point.gradient + problem.free.gather(product)
        return change, math.hypot(math.sqrt(abs(subgradient @ change[entries])), self._root_of_gap(gradient, point))

    def _root_of_gap(self, gradient: Array, point: Point) -> float:
        """From the gradient that a Newton step in the border leaves, which is overwritten."""
        optimal = point.gradient - self.penalty.kkt_violation(point.gradient, point.x)
        gradient[self._border] = optimal[self._border]  # as that step leaves it, but for rounding
        return math.sqrt(2 * self.penalty.duality_gap(gradient, point.x, point.value, self._penalised))

    def _border_factor(self, x: Array) -> Cholesky:
        problem, entries = self._problem, self._border
        sums = problem.data.sum_of("hessian", problem.free.expand(x), problem.free.restricted(entries))
        hessian = self.penalty.restricted(entries).add_hessian(sums)
        if not (factor := Cholesky(hessian)).is_ill_conditioned():
            return factor
        products = replace(problem, penalty=self.penalty).hessian_products(x)
        return Cholesky.of_root(square_root(hessian, partial(products.among, entries)))
