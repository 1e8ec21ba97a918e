"""The ends of a profile-likelihood interval: how far a coefficient can go before the objective rises by so much."""

from __future__ import annotations

import math

import numpy as np

from .._errors import ConvergenceError
from .._estimate.firth import Firth
from .._estimate.firth_search import local_maxima
from .._estimate.slice import minimise_within
from .._optimize.objective import Goal, Objective
from .._optimize.state import Solution
from ..backends.arrays import Array
from ..backends.protocol import HESSIAN

PRECISE = Goal(distance=1e-6, acceptable=1e-3)  # the errors in log-likelihood are half their squares
_ON_THE_LEVEL = 1e-5  # in log-likelihood; one more Newton step then squares the error
_NARROW = 1e-2  # a bracket's width, as a share of the way that has been come
_MOST_STEPS = 200  # bisection alone would need fewer
_RIVAL = 10 * _ON_THE_LEVEL  # another maximum must beat the level by this to count
_MOST_STRIDE = 3  # times the way that has been come, where nothing brackets the end yet


class Profile:
    """Firth's objective is not convex. Its interval spans every value that reaches the level, from any maximum."""

    def __init__(self, objective: Objective, x: Array, drop: float) -> None:
        self._objective, self._drop = objective, drop
        point = objective.evaluate(x, HESSIAN)
        self._root, self._level = objective.factorise(point).inverse_root, point.value + drop
        others = self._rivals(Solution.at(point, "converged"), None)
        self._inside = [x, *(one.x for one in others if one.point.value < self._level)]

    def interval(self, combination: Array) -> tuple[float, float]:
        """For the coefficient ``combination @ x``."""
        return -self._greatest(-combination), self._greatest(combination)

    def _rivals(self, solution: Solution, across: Array | None) -> list[Solution]:
        return local_maxima(self._objective, solution, across) if isinstance(self._objective, Firth) else []

    def _greatest(self, combination: Array) -> float:
        turned = np.linalg.qr((combination @ self._root)[:, None], mode="complete")[0]
        along, across = self._root @ turned[:, 0], self._root @ turned[:, 1:]  # a unit of each is a standard error
        along *= np.sign(combination @ along)
        x = max(self._inside, key=lambda inside: combination @ inside)
        for _ in range(_MOST_STEPS):
            end, beyond = self._crossing(x, along, across)
            best = next(iter(self._rivals(end, across)), end)
            if best.point.value > self._level - _RIVAL:
                return float(combination @ (end.x + beyond * along))
            x = best.x
        raise ConvergenceError("a profile interval's end could not be found")

    def _crossing(self, x: Array, along: Array, across: Array) -> tuple[Solution, float]:
        """From a point inside, Newton's method within a bracket. Returns where it ends, and its last, untaken move."""
        inner, outer, at = 0.0, math.inf, math.sqrt(2 * self._drop)
        for _ in range(_MOST_STEPS):
            end = minimise_within(self._objective, x + (at - inner) * along, across, PRECISE)
            point = self._objective.evaluate(end.x)
            room, slope = self._level - point.value, point.gradient @ along
            move = room / slope if slope > 0 else math.inf
            if abs(room) < _ON_THE_LEVEL and slope > 0:
                return end, move
            if room > 0:
                x, inner = end.x, at
                if outer - inner < min(move, _NARROW * inner):  # the point beyond lay on another, higher branch
                    outer = math.inf
            else:
                outer = at
            is_usable = inner < at + move < outer or outer == math.inf
            at = min(at + move, _MOST_STRIDE * at) if is_usable else (inner + outer) / 2
        raise ConvergenceError("a profile interval's end could not be found")
