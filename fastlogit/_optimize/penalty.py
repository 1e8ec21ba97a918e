"""Penalties. Each is a sum over the entries of ``x``: a quadratic part, plus ``l1 @ |x|``."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from scipy.linalg.blas import daxpy

from ..backends.arrays import Array, Index
from .active_set import Quadratic, minimise_with_l1


class Penalty:
    """What solvers ask of a penalty. This class itself is no penalty at all.

    A subclass is a dataclass whose fields have a value for each entry of ``x``. The columns whose weights are zero
    must be independent, and must not separate the classes: see `_estimate/unpenalised.py`.
    """

    curvature: Any = 0.0  # the quadratic part's second derivative. The stopping rule relies on its being constant.
    l1: Any = 0.0
    is_smooth = True
    #: Whether there is a finite optimum whatever the data, so that rank and separation need no check.
    ensures_optimum = False

    def value(self, x: Array) -> float:
        return 0.0

    def add_gradient(self, gradient: Array, x: Array) -> Array:
        """The loss's gradient plus the quadratic part's. `add_hessian` does the same for the Hessian."""
        return gradient

    def add_hessian(self, hessian: Array) -> Array:
        return hessian

    def l1_change(self, x: Array, change: Array) -> float:
        """What a step adds to the part that is not smooth."""
        return 0.0

    def kkt_violation(self, gradient: Array, x: Array) -> Array:
        """The objective's least subgradient, given its smooth part's gradient. It is zero at the optimum."""
        return gradient

    def proximal_step(self, hessian: Quadratic, gradient: Array, x: Array) -> Array:
        """The change that minimises a quadratic model of all that is smooth, plus the part that is not.

        A smooth penalty is never asked for it.
        """
        raise NotImplementedError

    def duality_gap(self, gradient: Array, x: Array, value: float, penalised: Index) -> float:
        """The most that the objective's ``value`` can be above its minimum, if the other entries are at their best."""
        return math.inf

    def continued(self, factor: float) -> Self:
        """With the part that is not smooth so many times stronger."""
        return type(self)(**{**vars(self), "l1": self.l1 * factor})

    def restricted(self, kept: Index) -> Self:
        return type(self)(**{name: values[kept] for name, values in vars(self).items()})


NO_PENALTY = Penalty()


@dataclass(frozen=True)
class Ridge(Penalty):
    curvature: Array = field()
    ensures_optimum = True

    def value(self, x: Array) -> float:
        return float(self.curvature @ (x * x) / 2)

    def add_gradient(self, gradient: Array, x: Array) -> Array:
        return np.asarray(daxpy(gradient, self.curvature * x))

    def add_hessian(self, hessian: Array) -> Array:
        return np.asarray(hessian + np.diag(self.curvature))

    def duality_gap(self, gradient: Array, x: Array, value: float, penalised: Index) -> float:
        """A ridge is a floor under the curvature."""
        subgradient = self.kkt_violation(gradient, x)[penalised]
        return float(subgradient @ (subgradient / self.curvature[penalised])) / 2


@dataclass(frozen=True)
class Lasso(Penalty):
    l1: Array = field()
    is_smooth, ensures_optimum = False, True

    def value(self, x: Array) -> float:
        return float(self.l1 @ np.abs(x))

    def l1_change(self, x: Array, change: Array) -> float:
        """Without the cancellation that would drown a small step."""
        after = np.copysign(1.0, x + change)  # any sign will do for a zero
        return float(self.l1 @ (after * change + (after * x - np.abs(x))))

    def kkt_violation(self, gradient: Array, x: Array) -> Array:
        pull = np.copysign(self.l1, x)
        return np.where(x != 0, gradient + pull, gradient - np.minimum(np.maximum(gradient, -self.l1), self.l1))

    def proximal_step(self, hessian: Quadratic, gradient: Array, x: Array) -> Array:
        return minimise_with_l1(hessian, gradient, x, self.l1)

    def duality_gap(self, gradient: Array, x: Array, value: float, penalised: Index) -> float:
        """The dual point is the residuals, shrunk until no gradient exceeds its weight.

        The gap is convex in the share that is kept, and is ``value`` where none is. So the chord bounds it.
        """
        x, gradient, l1 = x[penalised], gradient[penalised], self.l1[penalised]
        kept = 1 / (np.abs(gradient) / l1).max(initial=1.0)
        return max(0.0, float(kept * (np.abs(x) @ (l1 + np.sign(x) * gradient)) + (1 - kept) * value))


@dataclass(frozen=True)
class ElasticNet(Ridge, Lasso):
    def value(self, x: Array) -> float:
        return Ridge.value(self, x) + Lasso.value(self, x)


def elastic_net(strength: float, l1_ratio: float, scales: Array, multipliers: Array | float = 1.0) -> Penalty:
    """The penalty that `fit` describes, on ``scales * x``. A multiplier applies once to each of its two parts."""
    if not strength:
        return NO_PENALTY
    weights = strength * scales * multipliers
    curvature, l1 = (1 - l1_ratio) * weights * scales, l1_ratio * weights
    return Ridge(curvature) if l1_ratio == 0 else Lasso(l1) if l1_ratio == 1 else ElasticNet(l1=l1, curvature=curvature)
