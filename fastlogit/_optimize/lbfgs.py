"""Limited-memory BFGS (Nocedal 1980): an inverse Hessian corrected by the latest steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from scipy.linalg.blas import daxpy

from ..backends.arrays import Array

_MEMORY = 12  # pairs, within the usual 3 to 20; each costs four passes over ``x`` a step


class Lbfgs(NamedTuple):
    #: Each step ``s``, the change ``y`` that it made in the gradient, and the curvature ``s @ y``.
    pairs: tuple[tuple[Array, Array, float], ...] = ()

    def updated(self, s: Array, y: Array) -> Lbfgs:
        curvature = float(s @ y)  # only rounding can keep it from being positive
        return Lbfgs((*self.pairs, (s, y, curvature))[-_MEMORY:]) if curvature > 0 else self

    def within(self, mask: Array) -> Lbfgs:
        masked = Lbfgs()
        for s, y, _ in self.pairs:
            masked = masked.updated(s * mask, y * mask)
        return masked

    def solve(self, gradient: Array, precondition: Callable[[Array], Array], rescale: bool = False) -> Array:
        """The two-loop recursion. ``rescale`` fits the preconditioner's scale to the latest pair."""
        if not self.pairs:
            return precondition(gradient)
        rest, shares = gradient.copy(), []
        for s, y, curvature in reversed(self.pairs):
            shares.append(s @ rest / curvature)
            rest = daxpy(y, rest, a=-shares[-1])
        solved = precondition(rest)
        if rescale:
            _, y, curvature = self.pairs[-1]
            solved *= curvature / (y @ precondition(y))
        for s, y, curvature in self.pairs:
            solved = daxpy(s, solved, a=shares.pop() - y @ solved / curvature)
        return solved
