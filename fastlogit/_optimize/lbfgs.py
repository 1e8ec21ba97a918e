"""Limited-memory BFGS (Nocedal 1980): an inverse Hessian corrected by the latest steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg.blas import daxpy, ddot

from ..backends.arrays import Array


class Lbfgs(NamedTuple):
    #: Each step ``s``, the change ``y`` that it made in the gradient, and the curvature ``s @ y``.
    pairs: tuple[tuple[Array, Array, float], ...] = ()
    memory: int = 12  # the most pairs; each costs four passes over ``x`` a step

    def updated(self, s: Array, y: Array) -> Lbfgs:
        curvature = float(s @ y)  # only rounding can keep it from being positive
        return Lbfgs((*self.pairs, (s, y, curvature))[-self.memory :], self.memory) if curvature > 0 else self

    def within(self, mask: Array) -> Lbfgs:
        """For the entries that a mask marks. The preconditioner must ignore the others, and leave them zero."""
        still, pairs = np.flatnonzero(~mask), []
        for s, y, curvature in self.pairs:
            if np.count_nonzero(s.take(still)):
                curvature = ddot(s := s * mask, y)
            if curvature > 0:
                pairs.append((s, y, curvature))
        return Lbfgs(tuple(pairs), self.memory)

    def solve(
        self, gradient: Array, precondition: Callable[[Array], Array], form: Callable[[Array], float] | None = None
    ) -> Array:
        """The two-loop recursion. Given its ``form``, ``v @ precondition(v)``, that is scaled to the latest pair."""
        if not self.pairs:
            return precondition(gradient)
        rest, shares = gradient.copy(), []
        for s, y, curvature in reversed(self.pairs):
            shares.append(ddot(s, rest) / curvature)
            rest = daxpy(y, rest, a=-shares[-1])
        solved = precondition(rest)
        if form is not None:
            _, y, curvature = self.pairs[-1]
            solved *= curvature / (form(y) or curvature)
        for s, y, curvature in self.pairs:
            solved = daxpy(s, solved, a=shares.pop() - ddot(y, solved) / curvature)
        return solved
