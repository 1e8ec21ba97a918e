"""Quadratic models of an objective, which turn a gradient into a step. These are the two that have a Hessian."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy.linalg.blas import daxpy, ddot

from ...backends.arrays import Array
from ..cholesky import Cholesky
from ..objective import Objective, Point, Step
from ..penalty import Penalty, Quadratic, RootedQuadratic
from ..problem import Problem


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


_MOST_EXCESS = 2.5  # of the ridge in a model over the one in force, which slows its steps as much


class QuadraticModel(ABC):
    """Taken at one point, its ``anchor``, and then updated from the gradients of later ones. It is immutable."""

    name: ClassVar[str]  # of its steps, in the log
    has_hessian = True
    is_solved_afresh = False  # each step is Newton's own at its point, though no Hessian is formed
    step_cost = 0.0  # of finding the latest step, in reads of a dense cell, where that can rival a pass
    certifies_afresh = False  # or else its certificate rests on the curvatures at the anchor
    inflation = 1.0  # the most times that it overstates the loss's curvature, as a sample's does
    _excess = 1.0  # the same for the ridge's, once it has been carried to a weaker one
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

    def likely_bound(self, point: Point, step: Step) -> float:
        """What the certificate would say at best, for no pass."""
        return self.certificate(point, step, 0.0)[1]

    @property
    def overstatement(self) -> float:
        """At the anchor, the true Hessian is at least the model's over this."""
        return max(self.inflation, self._excess)

    def safety_factor(self, drift: float) -> float:
        """The most times that the true distance may be the apparent one."""
        return math.sqrt(self.overstatement * math.exp(drift))

    def is_ill_conditioned(self, noise: Array | None = None) -> bool:
        """Whether the Hessian is too near singular for its Newton step to prove that an optimum exists."""
        return True

    def is_near_singular(self, point: Point, step: Step) -> bool:
        """Whether rounding in the Hessian could hide a direction in which the objective still falls."""
        return False

    def updated(self, earlier: Point, point: Point) -> Self:
        """After a step between these two."""
        return self.replaced(pairs=self.pairs.updated(point.x - earlier.x, point.gradient - earlier.gradient))

    def is_due(self, problem: Problem, point: Point, steps: int, steps_left: float) -> bool:
        """Whether the next pass should bring the Hessian's diagonal, for it to be `renewed` from."""
        return False

    def renewed(self, problem: Problem, point: Point, steps: int, steps_left: float, is_stuck: bool) -> QuadraticModel:
        return self

    def carried_to(self, penalty: Penalty) -> Self | None:
        """Under another penalty of the same kind, or None if that cannot be. A weaker ridge leaves it overstated."""
        if type(penalty) is not type(self.penalty) or not self.has_hessian:
            return None
        held, now = np.broadcast_arrays(self.penalty.curvature, penalty.curvature)
        excess = self._excess * float((held[held > now] / now[held > now]).max(initial=1.0))
        return self.replaced(penalty=penalty, _excess=excess) if excess <= _MOST_EXCESS else None

    def replaced(self, **changes: Any) -> Self:
        vars(twin := copy(self)).update(changes)
        return twin


def hessian_model(objective: Objective, point: Point) -> QuadraticModel:
    return Factored(objective, point) if objective.penalty.is_smooth else Proximal(objective, point)


class Factored(QuadraticModel):
    """A Cholesky factor of the Hessian, with L-BFGS updates, for a smooth objective."""

    name = "exact"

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
    """The Hessian, for proximal Newton steps (Lee, Sun and Saunders 2014). L-BFGS refines those that keep all signs."""

    name = "proximal"

    def __init__(self, source: Objective, point: Point) -> None:
        super().__init__(source, point)
        assert point.hessian is not None
        self._hessian = Quadratic(point.hessian) if point.root is None else RootedQuadratic(point.root)

    def step(self, point: Point) -> Step:
        plain, signs = self._plain_step(point), np.sign(point.x) * (self.penalty.l1 > 0)
        changes_signs = (np.sign(point.x + plain.change) * (self.penalty.l1 > 0) != signs).any()
        if not self.pairs.pairs or self.has_root or changes_signs:
            return plain
        moving = (signs != 0) | (self.penalty.l1 == 0)
        slope = (point.gradient + self.penalty.l1 * signs) * moving
        change = -self.pairs.within(moving).solve(slope, partial(self._hessian.solve, moving))
        return Step.of(change, slope @ change) if ((point.x + change) * signs >= 0).all() else plain

    @property
    def step_cost(self) -> float:  # type: ignore[override]
        return self._hessian.spent

    def _plain_step(self, point: Point) -> Step:
        self._hessian.spent = 0.0  # a record of work, which has no say in this step
        change = self.penalty.proximal_step(self._hessian, point.gradient, point.x)
        return Step.of(change, point.gradient @ change + self.penalty.l1_change(point.x, change))

    def certificate(self, point: Point, step: Step, drift: float) -> tuple[Array, float]:
        plain = self._plain_step(point) if self.pairs.pairs else step
        return plain.change, plain.distance * self.safety_factor(drift)

    def is_near_singular(self, point: Point, step: Step) -> bool:
        """Only the columns that are off zero, or that this step could bring off it, matter."""
        if self.has_root:
            return False
        gradient = point.gradient + self._hessian.times(step.change)
        subgradient = self.penalty.kkt_violation(gradient, point.x + step.change)
        moving = np.flatnonzero((point.x != 0) | (step.change != 0) | (subgradient != 0) | (self.penalty.l1 == 0))
        return bool(moving.size) and self._hessian.factor(moving).is_ill_conditioned()
