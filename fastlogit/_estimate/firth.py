"""Firth's method: the likelihood times Jeffreys' prior, whose maximum is always finite."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from .._design.dataset import Part
from .._optimize.cholesky import Cholesky
from .._optimize.hessian_products import factorise, whitened_products
from .._optimize.problem import Point, Problem
from ..backends.numpy_cpu import link
from ..backends.protocol import Order
from ..backends.rows import Array


@dataclass(frozen=True)
class FirthProblem(Problem):
    """Minimise ``summed log-loss - log det(information) / 2``.

    Its gradient is that of a plain fit in which each row also has half its leverage in events and
    half in non-events. That fit's Hessian stands in for the true one, and BFGS makes up the rest.
    """

    @property
    def hessian_price(self) -> float:
        return 8.0  # not its cost: renewing a stand-in too often would throw away what BFGS has learnt

    @property
    def is_convex(self) -> bool:
        return False

    def information(self, x: Array) -> Cholesky:
        """Fisher's, which is the Hessian of the plain loss."""
        return factorise(self, super().evaluate(x, "hessian"))

    def evaluate(self, x: Array, order: Order = "gradient") -> Point:
        plain = super().evaluate(x, "hessian")
        assert plain.hessian is not None
        if not math.isfinite(plain.value):
            return plain
        factor = factorise(self, plain)
        sums = (self.theta(x), self.centre, self.theta(factor.inverse_root), order != "gradient", factor.is_frail())
        extra_gradient, extra_hessian = reduce(_add, self.data.parts.map(_leverage_sums, *sums))
        value, gradient = plain.loss - factor.log_determinant() / 2, plain.gradient + extra_gradient[self.free]
        if order == "gradient":
            return Point(x, plain.loss, value, gradient)
        root = Cholesky(np.eye(x.size) + extra_hessian).root @ factor.root
        return Point(x, plain.loss, value, gradient, root.T @ root, root=root)


def _add(total: tuple[Array, Any], part: tuple[Array, Any]) -> tuple[Array, Any]:
    return total[0] + part[0], total[1] + part[1]


def _leverage_sums(
    part: Part, theta: Array, centre: Array, root: Array, with_hessian: bool, is_frail: bool
) -> tuple[Array, Any]:
    """What the leverages add to the gradient, and to the Hessian in coordinates where the plain one is 1."""
    margins = part.margins(theta, centre)
    _, residual, curvature = link(margins, np.full(margins.size, 0.5))
    leverage, gradient = part.rows.weights() * curvature, np.zeros(theta.size)
    for run, matrix in part.explicit_runs(centre):
        leverage[run] *= np.square(matrix @ root).sum(1)
        gradient += matrix.T @ (leverage[run] * residual[run])
    return gradient, whitened_products(part, leverage * curvature, centre, root, is_frail) if with_hessian else 0.0
