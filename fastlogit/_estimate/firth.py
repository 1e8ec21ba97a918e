"""Firth's (1993) method: the likelihood times Jeffreys' prior, whose maximum is always finite."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import reduce
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from .._design.dataset import Part
from .._families.binomial import BINOMIAL
from .._optimize.cholesky import Cholesky
from .._optimize.newton import first_point, minimise, start_at
from .._optimize.objective import UNMETERED, Goal, Meter, Objective, Point
from .._optimize.problem import Problem
from .._optimize.stopping import Solution
from ..backends.arrays import Array
from ..backends.protocol import GRADIENT, HESSIAN, Order

_COSTLIEST_HESSIAN = 8.0  # in passes. A slice starts near its optimum, where one Hessian lasts.


def minimise_within(
    objective: Objective, start: Array, across: Array | None, goal: Goal, meter: Meter = UNMETERED
) -> Solution:
    """Over ``start`` plus any combination of the columns of ``across``, or everywhere if that is None."""
    if across is None:
        return minimise(start_at(objective, first_point(objective, start, HESSIAN, meter)), goal, meter)
    if not across.size:
        return Solution.at(first_point(objective, start, GRADIENT), "converged")
    solution = minimise_within(_Slice(objective, start, across), np.zeros(across.shape[1]), None, goal)
    return solution._replace(x=start + across @ solution.x, model=None)


class _Slice(Objective):
    """An objective with no penalty, on the plane ``through + across @ x``."""

    def __init__(self, whole: Objective, through: Array, across: Array) -> None:
        self._whole, self._through, self._across = whole, through, across
        self.data, self.penalty, self.is_convex = whole.data, whole.penalty, whole.is_convex

    @property
    def hessian_cost(self) -> float:
        return min(self._whole.hessian_cost, _COSTLIEST_HESSIAN)

    def evaluate(self, x: Array, order: Order = GRADIENT) -> Point:
        point = self._whole.evaluate(self._through + self._across @ x, order)
        gradient = self._across.T @ point.gradient
        if point.hessian is None or not math.isfinite(point.value):
            return Point(x, point.loss, point.value, gradient)
        root = self._whole.factorise(point).root @ self._across
        return Point(x, point.loss, point.value, gradient, root.T @ root, root=root)

    def curvature_change(self, x: Array, change: Array, skips_saturated: bool = False) -> float:
        return self._whole.curvature_change(self._through + self._across @ x, self._across @ change, skips_saturated)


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


# Looking for the highest of the penalised likelihood's local maxima.
#
# Jeffreys' prior rewards a fit for holding a far-out row near even odds, where it adds much information.
# So there can be one maximum that holds such a row in and another that lets it go. That takes a row whose
# log-odds are poorly known: while none has a variance over 1, the true Hessian is at least a quarter of its
# stand-in, and one climb is enough. Otherwise the search looks at the plain fit, which holds no row. It
# climbs again from there, and after pushing each influential row in or out. No method can promise the highest
# maximum, short of trying every set of rows.

_POORLY_KNOWN = 1.0  # the variance of a row's log-odds
# The same, by the other rows alone. One row cannot make a second maximum of a quadratic likelihood under 13.5.
_SWAYING = 8.0
_WORTH_A_CLIMB = 1.0  # log-likelihood that the plain fit gains, beyond what levels with one outcome account for
_WITHIN_RANGE = 6.0  # standard errors from even odds; coming further costs more likelihood than the prior repays
_NEAR_EVEN = 2.0  # log-odds within which a row is held in already
_SHORTEST_PUSH = 6.0  # log-odds, which take a row's curvature down a hundredfold
_HELD_ALONE = 1e-10  # a leverage this near 1 says that no other row has a say, so there is nowhere to go
_STRETCHES = (3.0, 0.0)  # of all the coefficients, to let many rows go or bring them in
_MOST_ROWS = 12  # to restart from at each maximum, with two climbs each
_WORTH_EXPLORING = 3.0  # below the best maximum, in log-likelihood
_SAME = 0.3  # standard errors between two climbs that ended at one maximum
# Climbs cost rows x terms² each, and share this much, so that the search grows less than the fit does.
_WORK, _FEWEST_CLIMBS, _MOST_CLIMBS = 3e8, 4, 80
_CLIMB = Goal(0.01, math.inf, rough=True, patience=10)  # near enough to tell maxima apart
_PLAIN_FIT = Goal(0.1, math.inf, patience=25)  # under separation it stops on the way, which will do

#: Near a fork between maxima the stand-in overstates the curvature, so a fit aims for all that rounding allows.
_FULL_PRECISION = 1e-8
# With every row well known, the true Hessian is at least a quarter of its stand-in.
_STAND_IN_SLACK = 4.0
# Where rounding ends a climb, it also sways the leverages, by more than the last step shows.
_ROUNDING_SLACK = 30.0


def highest_maximum(firth: Firth, start: Array, goal: Goal, meter: Meter) -> Solution:
    solution = _search(firth, start, goal, meter)
    if solution.outcome == "cut short":
        return solution
    # Where rounding in the linear predictors alone exceeds what will do, a small gradient is only luck.
    hessian = firth.evaluate(solution.x, HESSIAN).hessian if solution.point.hessian is None else solution.point.hessian
    assert hessian is not None
    rounding = np.finfo(float).eps * math.sqrt(solution.x**2 @ hessian.diagonal())
    return solution._replace(outcome="gave up") if rounding > goal.acceptable else solution


def _search(firth: Firth, start: Array, goal: Goal, meter: Meter) -> Solution:
    acceptable = goal.acceptable / _ROUNDING_SLACK
    goal = goal._replace(distance=goal.distance / _STAND_IN_SLACK, acceptable=acceptable, with_errors=True)
    first = minimise_within(firth, start, None, goal, meter)
    if first.outcome == "cut short" or not (maxima := local_maxima(firth, first)):
        return first
    precise = goal._replace(distance=min(goal.distance, _FULL_PRECISION))
    if maxima[0] is first and precise == goal:
        return first
    return minimise_within(firth, maxima[0].x, None, precise, meter)


def local_maxima(firth: Firth, first: Solution, across: Array | None = None) -> list[Solution]:
    """``first`` and the rough places of any others, highest first; or none if every row is well known.

    With ``across``, the search keeps to those directions from ``first``.
    """
    if (across is not None and not across.size) or not (influential := _influential(firth, first.x, across)).leverage:
        return []
    plain = minimise_within(firth.plain, first.x, across, _PLAIN_FIT)
    # A level with one outcome has a leverage of 1, and the prior costs it half of that in likelihood.
    if not len(influential.rows) and first.loss - plain.loss < influential.leverage / 2 + _WORTH_A_CLIMB:
        return [first]
    starts: Iterator[Array] = chain([plain.x], _restarts(first.x, influential))
    found, waiting = [first], list[Solution]()
    climbs = int(np.clip(_WORK / (firth.data.totals.n_rows * first.x.size**2), _FEWEST_CLIMBS, _MOST_CLIMBS))
    for _ in range(climbs + 1):  # each round but the first starts from the end of a climb
        for start in islice(starts, climbs):
            end, climbs = minimise_within(firth, start, across, _CLIMB), climbs - 1
            root = firth.information(end.x).root
            if all(np.linalg.norm(root @ (end.x - other.x)) > _SAME for other in found):
                found, waiting = sorted([*found, end], key=_value), sorted([*waiting, end], key=_value)
        if not climbs or not waiting or _value(waiting[0]) > _value(found[0]) + _WORTH_EXPLORING:
            break
        x = waiting.pop(0).x
        starts = _restarts(x, _influential(firth, x, across))
    return found


def _value(solution: Solution) -> float:
    """Of the objective, which is minimised, so the highest maximum has the least."""
    return solution.point.value


class _Influential(NamedTuple):
    leverage: float  # of all the rows that are poorly known
    #: For each that could sway the fit, the most influential first: the variance of its log-odds by the other rows
    #: alone, those log-odds, its outcome's sign, and the least change in ``x`` that moves them by 1.
    rows: Array
    movable: Array  # the part of ``x`` that the search may change


def _influential(firth: Firth, x: Array, across: Array | None) -> _Influential:
    information = firth.information(x)
    root = information.inverse_root
    if across is not None:
        root = across @ Cholesky.of_root(information.root @ across).inverse_root
    free = firth.plain.free
    leverages, found = zip(*firth.data.map(_influential_rows, free.expand(x), free.expand(root)), strict=True)
    rows = np.unique(np.vstack(found), axis=0)[::-1][:_MOST_ROWS]
    movable = root @ ((information.root @ root).T @ (information.root @ x))
    return _Influential(sum(leverages), np.hstack([rows[:, :3], rows[:, 3:] @ root.T]), movable)


def _influential_rows(part: Part, theta: Array, root: Array) -> tuple[float, Array]:
    eta, weight, outcome = part.linear_predictor(theta), part.rows.weights(), part.rows.outcome
    curvature = weight * part.family.derivatives(eta, outcome).curvature
    side = np.where(part.family.derivatives(np.zeros(eta.size), outcome).residual < 0, 1.0, -1.0)
    total, found = 0.0, np.empty((0, 3 + root.shape[1]))
    for run, matrix in part.runs(root.shape[1]):
        whitened = matrix @ root
        variance = np.square(whitened).sum(1)
        leverage = variance * curvature[run]
        is_uncertain = (variance > _POORLY_KNOWN) & (eta[run] ** 2 < _WITHIN_RANGE**2 * variance) & (weight[run] > 0)
        sways = is_uncertain & (1 - leverage > _HELD_ALONE) & (variance > _SWAYING * (1 - leverage))
        facts = [variance / (1 - leverage), eta[run], side[run]]
        rows = np.column_stack([*(fact[sways] for fact in facts), whitened[sways] / variance[sways, None]])
        total, found = total + leverage[is_uncertain].sum(), np.unique(np.vstack([found, rows]), axis=0)[-_MOST_ROWS:]
    return total, found


def _restarts(x: Array, influential: _Influential) -> Iterator[Array]:
    """Starts from which a climb may end elsewhere, the most promising first."""
    yield from (x + (stretch - 1) * influential.movable for stretch in _STRETCHES)
    for (variance, eta, side), unit in zip(influential.rows[:, :3], influential.rows[:, 3:], strict=True):
        if abs(eta) > _NEAR_EVEN:
            yield x - eta * unit
        if abs(eta) < 2 * _NEAR_EVEN:
            yield x + side * max(_SHORTEST_PUSH, 2 * math.sqrt(variance)) * unit
