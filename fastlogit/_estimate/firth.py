"""Firth's (1993) method: the likelihood times Jeffreys' prior, whose maximum is always finite."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any

import numpy as np

from .._design.part import Part
from .._families.binomial import BINOMIAL
from .._optimize.cholesky import Cholesky
from .._optimize.objective import Objective, Point
from .._optimize.problem import Problem
from ..backends.arrays import Array
from ..backends.protocol import GRADIENT, HESSIAN, Order


class Firth(Objective):
    """The plain problem's loss, less half the logarithm of its Hessian's determinant.

    Its gradient is that of a plain fit in which each row has its leverage's worth of further observations.
    That fit's Hessian stands in for the true one, and BFGS makes up the rest.
    """

    is_convex = False
    hessian_cost = 8.0  # not its true cost: renewing a stand-in too often would throw away what BFGS has learnt

    def __init__(self, plain: Problem) -> None:
        self.plain, self.data, self.penalty = plain, plain.data, plain.penalty

    def information(self, x: Array) -> Cholesky:
        """Fisher's, which is the Hessian of the plain loss."""
        return self.plain.factorise(self.plain.evaluate(x, HESSIAN))

    def evaluate(self, x: Array, order: Order = GRADIENT) -> Point:
        plain, free = self.plain.evaluate(x, HESSIAN), self.plain.free
        if not math.isfinite(plain.value):
            return plain
        factor = self.plain.factorise(plain)
        arguments = (free.expand(x), free.expand(factor.inverse_root), order != GRADIENT, factor.is_ill_conditioned())
        extra_gradient, extra_hessian = reduce(_add, self.data.map(_leverage_sums, *arguments))
        value, gradient = plain.loss - factor.log_determinant() / 2, plain.gradient + free.gather(extra_gradient)
        if order == GRADIENT:
            return Point(x, plain.loss, value, gradient)
        root = Cholesky(np.eye(x.size) + extra_hessian).root @ factor.root
        return Point(x, plain.loss, value, gradient, root.T @ root, root=root)

    def curvature_change(self, x: Array, change: Array, skips_saturated: bool = False) -> float:
        return self.plain.curvature_change(x, change, skips_saturated)

    def recorded(self, point: Point) -> float:
        return point.loss if math.isfinite(point.value) else math.inf


def _add(total: Any, part: Any) -> Any:
    return total[0] + part[0], total[1] + part[1]


def _leverage_sums(part: Part, theta: Array, root: Array, with_hessian: bool, is_ill_conditioned: bool) -> Any:
    """What the leverages add to the gradient, and to the Hessian in coordinates where the plain one is 1."""
    eta, gradient = part.linear_predictor(theta), np.zeros(theta.size)
    curvature = part.family.derivatives(eta, part.rows.outcome).curvature
    residual = BINOMIAL.firth_residuals(eta)[0]
    leverage = part.rows.weights() * curvature
    for run, matrix in part.runs(root.shape[1]):
        leverage[run] *= np.square(matrix @ root).sum(1)
        gradient += matrix.transposed_times(leverage[run] * residual[run])
    return gradient, part.whitened_gram(leverage * curvature, root, is_ill_conditioned) if with_hessian else 0.0
