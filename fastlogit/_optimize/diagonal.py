"""Steps, and a bound on the distance to the optimum, where there are too many columns to afford a Hessian."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from ..backends.rows import Array
from .cholesky import Cholesky, square_root
from .curvature import Curvature, Pairs, Step
from .hessian_products import hessian_times, products_along
from .problem import Point, Problem
from .proximal import least_subgradient

# The penalty bounds a column's distance a thousand times too loosely once its curvature is this many times greater.
_HEAVY = 1e6
_MOST_HEAVY = 64  # columns; the Hessian's row for each costs about a pass
_LEAST_SPREAD = 1e-12  # of a column's curvature; a smaller remainder is rounding


class Border(NamedTuple):
    """The Hessian's exact rows for a few entries of ``x``, in a basis that makes their own block the identity."""

    entries: Array  # (k,)
    basis: Array  # (k, k)
    rows: Array  # (k, size of x)


class Diagonal(Curvature):
    """L-BFGS, preconditioned by a `Border` and the diagonal of its Schur complement.

    The border is the intercept, which centres the other columns. ``with_heavy`` adds the columns, such
    as timestamps, whose curvature dwarfs their penalty.
    """

    def __init__(self, problem: Problem, point: Point, with_heavy: bool = False) -> None:
        super().__init__(problem, point)
        assert point.outline is not None
        total, sums, diagonal = point.outline
        self._ones = sums / math.sqrt(total)  # the intercept's row, whether or not there is one
        first = int(problem.has_intercept)
        self._border = Border(np.arange(first), np.eye(first) / math.sqrt(total), self._ones[None][:first])
        if with_heavy and (heavy := _heavy_entries(problem, point)).size:
            self._border = _border(problem, point.x, np.r_[self._border.entries, heavy])
        explained = np.square(self._border.rows).sum(0) if self._border.entries.size else self._ones**2
        spread = np.maximum(diagonal - explained, _LEAST_SPREAD * diagonal)
        if problem.lasso is not None:
            # A column whose rows have been overshot has no curvature left. Where its gradient meets its penalty,
            # it has about this much at least, by Cauchy-Schwarz.
            spread = np.maximum(spread, problem.lasso**2 / problem.data.totals.weight)
        self._inverse = np.divide(1.0, spread, out=np.zeros(spread.size), where=spread > 0)
        self._inverse[self._border.entries] = 0.0
        self._pairs = Pairs()

    def inherit(self, earlier: Diagonal) -> None:
        self._pairs = earlier._pairs

    def learn(self, moved: Array, gradient_change: Array) -> None:
        self._pairs.add(moved, gradient_change)

    def step(self, point: Point) -> Step:
        if self.problem.lasso is not None:
            return self._step_within_orthant(point, self.problem.lasso)
        change = -self._pairs.solve(point.gradient, partial(self._precondition, inverse=self._inverse), rescale=True)
        return Step.of(change, point.gradient.dot(change))

    def _precondition(self, gradient: Array, inverse: Array) -> Array:
        """Solve as if the columns were uncorrelated but for what they share with the border."""
        entries, basis, rows = self._border
        if not entries.size:  # with no intercept, their means still tie them together (Sherman-Morrison)
            pull = self._ones * inverse
            return np.asarray(gradient * inverse - (pull @ gradient) / (1 + pull @ self._ones) * pull)
        shares = gradient[entries] @ basis
        solved: Array = (gradient - shares.dot(rows)) * inverse
        solved[entries] = basis @ (shares - rows @ solved)
        return solved

    def _step_within_orthant(self, point: Point, lasso: Array) -> Step:
        """While no coefficient changes sign the lasso is linear, so step as if smooth and stop each at zero."""
        x, slopes = point.x, least_subgradient(point.gradient, point.x, lasso)
        signs = np.where(x != 0, np.sign(x), -np.sign(slopes)) * (lasso > 0)
        moving = (signs != 0) | (lasso == 0)
        inverse = self._inverse * moving
        full = -self._pairs.within(moving).solve(
            slopes, lambda gradient: self._precondition(gradient, inverse) * moving, rescale=True
        )
        wanted = slopes @ full
        for _ in range(60):
            change = np.where((x + full) * signs < 0, -x, full)
            if slopes @ change <= 0.3 * (slopes @ full) or not wanted < 0:
                break
            full = full / 2
        return Step.of(change, slopes @ change)

    def distance_bound(self, point: Point, drift: float = 0.0) -> float:
        """The root of twice a duality gap, which no data can make too small.

        The dual point is the residuals as a Newton step in the border alone would leave them. It is valid
        if `border_step` is short. ``drift`` is the most that a margin has moved since the curvature was taken.
        """
        (entries, basis, rows), problem = self._border, self.problem
        slopes = least_subgradient(point.gradient, point.x, problem.lasso)[entries]
        shares = slopes @ basis
        gradient = point.gradient - shares.dot(rows)
        gradient[entries] = point.gradient[entries] - slopes  # the same, but for rounding
        squared = math.exp(drift) * (shares @ shares)
        if problem.ridge is not None:
            return math.sqrt(squared + _twice_ridge_gap(problem, point, gradient))
        return math.sqrt(squared + 2 * _lasso_gap(problem, point, gradient))

    def border_step(self, point: Point) -> Array:
        (entries, basis, _), change = self._border, np.zeros(point.x.size)
        change[entries] = -basis @ (least_subgradient(point.gradient, point.x, self.problem.lasso)[entries] @ basis)
        return change


def _twice_ridge_gap(problem: Problem, point: Point, gradient: Array) -> float:
    """A ridge is a floor under the curvature."""
    assert problem.ridge is not None
    first = int(problem.has_intercept)
    slopes = least_subgradient(gradient, point.x, problem.lasso)[first:]
    return float(slopes @ (slopes / problem.ridge[first:]))


def _lasso_gap(problem: Problem, point: Point, gradient: Array) -> float:
    """Shrink the residuals until no gradient exceeds its penalty. The gap is convex, and at zero is the objective."""
    if problem.lasso is None:
        return math.inf
    first = int(problem.has_intercept)
    x, gradient, lasso = point.x[first:], gradient[first:], problem.lasso[first:]
    kept = 1 / (np.abs(gradient) / lasso).max(initial=1.0)
    return max(0.0, float(kept * (np.abs(x) @ (lasso + np.sign(x) * gradient)) + (1 - kept) * point.value))


def _heavy_entries(problem: Problem, point: Point) -> Array:
    assert point.outline is not None
    ridge, lasso = (np.zeros(point.x.size) if one is None else one for one in (problem.ridge, problem.lasso))
    is_moving = (point.x != 0) | (np.abs(point.gradient) > lasso)
    heaviness = np.where(is_moving & (problem.free > 0), point.outline.diagonal / (ridge + lasso**2), 0.0)
    heaviest = np.argsort(-heaviness, kind="stable")[:_MOST_HEAVY]
    return np.sort(heaviest[heaviness[heaviest] > _HEAVY])


def _border(problem: Problem, x: Array, entries: Array) -> Border:
    def among_all(directions: Array) -> Array:
        whole = np.zeros((x.size, directions.shape[1]))
        whole[entries] = directions
        return whole

    along_all = products_along(problem, x)

    def along(directions: Array) -> Array:
        return along_all(among_all(directions))

    basis = Cholesky.of_root(square_root(along(np.eye(entries.size)), along)).inverse_root
    return Border(entries, basis, hessian_times(problem, x, among_all(basis)).T)
