"""Steps, and a bound on the distance to the optimum, where there are too many columns to afford a Hessian."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..backends.arrays import Array
from .cholesky import Cholesky, square_root
from .lbfgs import Lbfgs
from .line_search import MOST_TRIALS
from .objective import Objective, Point
from .problem import Problem
from .quadratic import QuadraticModel, Step

# The penalty bounds a column's distance a thousand times too loosely once its curvature is this many times greater.
_HEAVY = 1e6
_MOST_HEAVY = 64  # columns; the Hessian's row for each costs about a pass
_LEAST_SPREAD = 1e-12  # of a column's curvature; a smaller remainder is rounding
_KEPT_SLOPE = 0.3  # of a step's, once its coefficients are stopped at zero; with less, the step is too long


class Border(NamedTuple):
    """The Hessian's exact rows for a few entries of ``x``, in a basis that makes their own block the identity."""

    entries: Array  # (k,)
    basis: Array  # (k, k)
    rows: Array  # (k, size of x)


class DiagonalModel(QuadraticModel):
    """L-BFGS, preconditioned by a `Border` and the diagonal of its Schur complement.

    The border is the intercept, which centres the other columns. ``with_heavy`` adds the columns, such
    as timestamps, whose curvature dwarfs their penalty.
    """

    has_hessian = False

    def __init__(self, source: Objective, point: Point, with_heavy: bool = False, pairs: Lbfgs | None = None) -> None:
        super().__init__(source, point)
        assert isinstance(source, Problem) and point.diagonal is not None  # other objectives always have a Hessian
        corner, first_row, diagonal = point.diagonal
        self.pairs, self._slopes, first = pairs or Lbfgs(), source.free.slopes, int(source.free.has_intercept)
        self._ones = first_row / math.sqrt(corner)
        self._border = Border(np.arange(first), np.eye(first) / math.sqrt(corner), self._ones[None][:first])
        if with_heavy and (heavy := _heavy_entries(source, point, diagonal)).size:
            self._border = _border(source, point.x, np.r_[self._border.entries, heavy])
        explained = np.square(self._border.rows).sum(0) if self._border.entries.size else self._ones**2
        # A column whose rows have been overshot has no curvature left. Where its gradient meets an l1 weight,
        # it has about that weight's square over the total weight at least, by Cauchy-Schwarz.
        least = np.maximum(_LEAST_SPREAD * diagonal, self.penalty.l1**2 / source.data.totals.weight)
        spread = np.maximum(diagonal - explained, least)
        self._inverse = np.divide(1.0, spread, out=np.zeros(spread.size), where=spread > 0)
        self._inverse[self._border.entries] = 0.0

    def step(self, point: Point) -> Step:
        if not self.penalty.is_smooth:
            return self._step_within_orthant(point)
        change = -self.pairs.solve(point.gradient, lambda vector: self._solve(vector, self._inverse), rescale=True)
        return Step.of(change, point.gradient.dot(change))

    def _solve(self, gradient: Array, inverse: Array) -> Array:
        """As if the columns were uncorrelated but for what they share with the border."""
        entries, basis, rows = self._border
        if not entries.size:  # with no intercept, their means still tie them together (Sherman-Morrison)
            means = self._ones * inverse
            return np.asarray(gradient * inverse - (means @ gradient) / (1 + means @ self._ones) * means)
        shares = gradient[entries] @ basis
        solved: Array = (gradient - shares.dot(rows)) * inverse
        solved[entries] = basis @ (shares - rows @ solved)
        return solved

    def _step_within_orthant(self, point: Point) -> Step:
        """OWL-QN (Andrew and Gao 2007): step as if the objective were smooth, and stop each coefficient at zero."""
        x, l1, subgradient = point.x, self.penalty.l1, self.penalty.kkt_violation(point.gradient, point.x)
        signs = np.where(x != 0, np.sign(x), -np.sign(subgradient)) * (l1 > 0)
        moving = (signs != 0) | (l1 == 0)
        inverse, pairs = self._inverse * moving, self.pairs.within(moving)
        full = -pairs.solve(subgradient, lambda vector: self._solve(vector, inverse) * moving, rescale=True)
        for _ in range(MOST_TRIALS):
            change, wanted = np.where((x + full) * signs < 0, -x, full), subgradient @ full
            if subgradient @ change <= _KEPT_SLOPE * wanted or not wanted < 0:
                break
            full = full / 2
        return Step.of(change, subgradient @ change)

    def certificate(self, point: Point, step: Step, drift: float) -> tuple[Array, float]:
        """A Newton step in the border alone, and the root of twice a duality gap, which no data can make too small.

        The dual point is the residuals as that step would leave them.
        """
        (entries, basis, rows), change = self._border, np.zeros(point.x.size)
        subgradient = self.penalty.kkt_violation(point.gradient, point.x)[entries]
        shares = subgradient @ basis
        gradient, change[entries] = point.gradient - shares.dot(rows), -basis @ shares
        gradient[entries] = point.gradient[entries] - subgradient  # the same, but for rounding
        gap = self.penalty.duality_gap(gradient, point.x, point.value, self._slopes)
        return change, math.sqrt(math.exp(drift) * (shares @ shares) + 2 * gap)

    def apparent_distance(self, point: Point, step: Step) -> float:
        return self.certificate(point, step, 0.0)[1]

    def safety_factor(self, drift: float) -> float:
        return 1.0  # the gap, which is most of the bound, does not depend on the curvature


def _heavy_entries(problem: Problem, point: Point, diagonal: Array) -> Array:
    penalty = problem.penalty
    is_moving = (point.x != 0) | (np.abs(point.gradient) > penalty.l1)
    heaviness = np.where(is_moving & (problem.free.columns > 0), diagonal / (penalty.curvature + penalty.l1**2), 0.0)
    heaviest = np.argsort(-heaviness, kind="stable")[:_MOST_HEAVY]
    return np.sort(heaviest[heaviness[heaviest] > _HEAVY])


def _border(problem: Problem, x: Array, entries: Array) -> Border:
    products = problem.hessian_products(x)

    def among_all(directions: Array) -> Array:
        whole = np.zeros((x.size, directions.shape[1]))
        whole[entries] = directions
        return whole

    def along(directions: Array) -> Array:
        return products.along(among_all(directions))

    basis = Cholesky.of_root(square_root(along(np.eye(entries.size)), along)).inverse_root
    return Border(entries, basis, products.times(among_all(basis)).T)
