"""Preconditioners for any number of classes, which take each class's columns about its own means.

`ClassDiagonal` takes them to be uncorrelated. `SharedSketch` gives all classes the same correlations.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.linalg import LinAlgError, eigh

from .._design.part import Part
from ..backends.arrays import CELLS_IN_CACHE, Array
from ..backends.softmax import Softmax
from .objective import Point
from .problem import Problem
from .symmetry import Symmetry, by_class

_LEAST_SPREAD = 1e-12  # of a coefficient's curvature; a smaller remainder is rounding
_LEAST_SHARE = 1e-12  # of the mean class's curvature, for a class that has all but none
_DAMPING = 1e-12  # of the diagonal for each column, which keeps rounding from making a sum of products indefinite
_CELLS_AT_ONCE = 8 * CELLS_IN_CACHE  # enough for BLAS to reach its speed


class ClassDiagonal(NamedTuple):
    symmetry: Symmetry
    diagonal: Array  # the Hessian's own, over ``x``
    corner: Array  # (classes,): the inverse of each intercept's curvature, or zero if it cannot move
    means: Array  # (width, classes): each column's, by the class's curvatures; zero for the ones
    inverse: Array  # (width, classes): of the curvature about that mean; zero for the ones, and for what is held

    @classmethod
    def of(cls, problem: Problem, point: Point) -> ClassDiagonal:
        assert point.diagonal is not None
        symmetry, (sums, squares) = Symmetry.of(problem), point.diagonal.outline
        corner = np.divide(1.0, sums[0], out=np.zeros(sums[0].size), where=symmetry.moves[0] & (sums[0] > 0))
        means = sums * corner
        spread = np.maximum(squares - means * sums, _LEAST_SPREAD * squares) + symmetry.ridge[:, None]
        if not problem.penalty.is_smooth:  # see `Bordered.of` and `QuasiNewton.renewed`
            floor = problem.penalty.l1**2 / problem.data.totals.weight
            raised = by_class(problem.free, point.diagonal.values) - squares - symmetry.ridge[:, None]
            spread = np.maximum(spread + np.maximum(raised, 0.0), by_class(problem.free, floor))
        inverse = np.divide(1.0, spread, out=np.zeros(spread.shape), where=symmetry.moves & (spread > 0))
        means[0] = inverse[0] = 0.0
        return cls(symmetry, point.diagonal.values, corner, means, inverse)

    def within(self, moving: Array) -> ClassDiagonal:
        """The mask must mark all the entries that have no l1 weight."""
        return self._replace(inverse=self.inverse * ~by_class(self.symmetry.free, ~moving))

    def solve(self, vector: Array) -> Array:
        rest, first, shared = self.split(vector)
        return self.joined(np.multiply(rest, self.inverse, out=rest), first, shared)

    def inverse_form(self, vector: Array) -> float:
        rest, first, shared = self.split(vector)
        of_slopes = np.square(rest, out=rest).ravel() @ self.inverse.ravel()
        return float(of_slopes + first**2 @ self.corner + first.size * shared**2 @ self.symmetry.inverse_ridge)

    def form(self, entries: Array, vectors: Array) -> Array:
        return np.asarray(np.square(vectors) @ self.diagonal[entries])

    def split(self, vector: Array) -> tuple[Array, Array, Array]:
        """What the intercepts do not account for, their own part, and what the classes share."""
        matrix, shared = self.symmetry.lifted(vector)
        first = matrix[0].copy()
        matrix -= self.means * first
        return matrix, first, shared

    def joined(self, solved: Array, first: Array, shared: Array) -> Array:
        """The step, given that of the slopes, which is overwritten."""
        solved[0] = first * self.corner - np.einsum("jk,jk->k", self.means, solved)
        return self.symmetry.lowered(solved, shared)

    def without_intercepts(self, gradient: Array) -> Array:
        """Roughly, the gradient that a Newton step in the intercepts alone would leave."""
        rest, _, shared = self.split(gradient)
        return self.symmetry.free.gather((rest + shared[:, None]).ravel())


class SharedSketch(NamedTuple):
    """One basis makes both the ridge and the pooled curvature diagonal, so each class weighs them in its own way."""

    plain: ClassDiagonal
    basis: Array  # (width, width - 1), with zeros for the ones
    inverse: Array  # (width - 1, classes)

    @classmethod
    def of(cls, plain: ClassDiagonal, pooled: Array, totals: Array) -> SharedSketch | None:
        """``pooled`` is the classes' mean Hessian about their own means; ``totals`` are their summed curvatures."""
        ridge = plain.symmetry.ridge[1:]
        whole = pooled + np.diag(ridge)
        scale = 1 / np.sqrt(np.where(whole.diagonal() > 0, whole.diagonal(), 1.0))
        whole *= np.outer(scale, scale)
        np.fill_diagonal(whole, 1.0)
        try:
            shares, basis = eigh(np.diag(ridge * scale**2), whole, check_finite=False)
        except LinAlgError:
            return None
        shares = np.clip(shares, 0.0, 1.0)[:, None]  # the ridge's, in each direction
        curvatures = shares + (1 - shares) * np.maximum(totals / totals.mean(), _LEAST_SHARE)
        return cls(plain, np.vstack([np.zeros(ridge.size), basis * scale[:, None]]), 1 / curvatures)

    def solve(self, vector: Array) -> Array:
        rest, first, shared = self.plain.split(vector)
        moves = self.plain.symmetry.moves
        return self.plain.joined(self.basis @ (self.basis.T @ (rest * moves) * self.inverse) * moves, first, shared)

    def inverse_form(self, vector: Array) -> float:
        return float(vector @ self.solve(vector))


def shared_sketch(problem: Problem, point: Point, plain: ClassDiagonal, n_rows: int) -> SharedSketch | None:
    """From about so many rows. None if rounding spoils it."""
    assert point.diagonal is not None
    sums, squares = point.diagonal.outline
    arguments = problem.free.expand(point.x), plain.means, max(1.0, problem.data.totals.n_rows / n_rows)
    pooled = problem.data.add_up(_pooled_products, *arguments)[1:, 1:]
    # A column that the sample saw little of gets its true curvature.
    spreads = np.maximum(pooled.diagonal(), (squares - plain.means * sums).sum(axis=1)[1:])
    np.fill_diagonal(pooled, spreads * (1 + _DAMPING * spreads.size))
    return SharedSketch.of(plain, pooled / problem.free.depth, sums[0])


def _pooled_products(part: Part, theta: Array, means: Array, stride: float) -> Array:
    """Each sampled row stands for one class, drawn by its curvatures, and is taken about that class's means."""
    random, n_rows = np.random.default_rng(part.rows.design.n_rows), part.rows.design.n_rows
    chosen, total = np.flatnonzero(random.random(n_rows) * stride < 1), np.zeros((len(means), len(means)))
    for rows in np.array_split(chosen, 1 + chosen.size * sum(means.shape) // _CELLS_AT_ONCE):
        cells = part.cells(rows)
        running = np.cumsum(Softmax.of(cells @ theta.reshape(means.shape)).curvatures(), axis=1)
        drawn = (running < running[:, -1:] * random.random((rows.size, 1))).sum(axis=1)
        cells = (cells - means.T[drawn]) * np.sqrt(stride * part.rows.weights()[rows] * running[:, -1])[:, None]
        total += cells.T @ cells
    return total
