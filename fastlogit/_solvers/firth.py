"""Firth's method: the likelihood times Jeffreys' prior, whose maximum is always finite."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from .._data.dataset import Part, products
from ..backends.numpy_cpu import link
from ..backends.protocol import Order
from ..backends.rows import Array
from .factor import Cholesky
from .hessian_products import factorise
from .problem import Point, Problem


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
        root = self.theta(factor.inverse_root)
        extra = self.data.add_up(_leverage_sums, self.theta(x), self.centre, root, order != "gradient")
        hessian = None if order == "gradient" else plain.hessian + extra[1:][np.ix_(self.free, self.free)]
        value = plain.loss - factor.log_determinant() / 2
        return Point(x, plain.loss, value, plain.gradient + extra[0, self.free], hessian)


def _leverage_sums(part: Part, theta: Array, centre: Array, root: Array, with_hessian: bool) -> Array:
    """What the leverages add to the gradient and, in the rows below that, to the Hessian."""
    margins = part.margins(theta, centre)
    _, residual, curvature = link(margins, np.full(margins.size, 0.5))
    leverage, gradient = part.rows.weights() * curvature, np.zeros(theta.size)
    for run, matrix in part.explicit_runs(centre):
        leverage[run] *= np.square(matrix @ root).sum(1)
        gradient += matrix.T @ (leverage[run] * residual[run])
    if not with_hessian:
        return gradient[None]
    return np.vstack([gradient, products(part.reweighted(leverage * curvature, None), centre)])
