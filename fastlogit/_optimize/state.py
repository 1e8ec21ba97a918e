"""What Newton's method aims for, what it carries from step to step, and what it returns."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple, TypeAlias

from ..backends.arrays import Array
from .objective import Objective, Point
from .quadratic import QuadraticModel

#: "proved" also shows that a finite optimum exists. "cut short" is by the caller's limit on passes or steps.
Outcome: TypeAlias = Literal["proved", "converged", "cut short", "gave up"]


class Pace(NamedTuple):
    """How the steps since the latest Hessian have gone."""

    steps: int = 0
    distances: tuple[float, ...] = ()  # the latest few that were apparent
    safety_factor: float = 1.0  # the most times that the true distance may be the apparent one

    @property
    def is_stale(self) -> bool:
        """Whether the model has proved too old to bound the distance at all."""
        return self.safety_factor == math.inf


class Gains(NamedTuple):
    """What `stopping.has_stalled` goes by."""

    lowest: float  # value of the objective so far
    closest: float = math.inf  # the model's distance at the latest gain
    idle_steps: int = 0  # since then
    has_restarted: bool = False  # with a new preconditioner and no pairs, since then


class State(NamedTuple):
    objective: Objective
    point: Point
    model: QuadraticModel
    pace: Pace
    gains: Gains
    hessians: int = 0  # taken since the start

    @property
    def is_exact(self) -> bool:
        """Whether the model is the Hessian at this very point."""
        return self.point.hessian is not None


class Solution(NamedTuple):
    point: Point  # the last one evaluated
    x: Array  # at most one tiny step on from it
    loss: float
    outcome: Outcome
    distance: float = math.inf  # from the optimum at most, in standard errors
    model: QuadraticModel | None = None  # with `x`, a start for a similar objective: see `newton.start`
    direction: Array | None = None  # see `Goal.separating`

    @classmethod
    def at(
        cls, point: Point, outcome: Outcome, distance: float = math.inf, model: QuadraticModel | None = None
    ) -> Solution:
        return cls(point, point.x, point.loss, outcome, distance, model)
