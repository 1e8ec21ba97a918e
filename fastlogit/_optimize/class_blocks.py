"""A preconditioner for many classes: each class's own block of the Hessian, as if the others stood still.

Adding the same amount to every class changes no probability, though each block takes it for a large move. So the
blocks act on differences between the classes alone, and what all classes share is left to the ridge.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._design.free import Free
from ..backends.arrays import Array
from .objective import Point
from .problem import Problem

_LEAST_SPREAD = 1e-12  # of a coefficient's curvature; a smaller remainder is rounding


class Symmetry(NamedTuple):
    """Maps ``x`` to a matrix with a row for each column of the design and a column for each class, and back.

    A row is *whole* if its classes can all move freely against each other, which needs at most one to be held.
    """

    free: Free
    is_whole: Array  # (width,)
    held: tuple[Array, Array]  # the whole rows that hold a class at zero, and that class
    shared: Array  # (width,): the inverse of the curvature along what a whole row's classes share

    @classmethod
    def of(cls, problem: Problem) -> Symmetry:
        free, penalty = problem.free, problem.penalty
        is_free, ridge, l1 = (by_class(free, values) for values in (True, penalty.curvature, penalty.l1))
        count, ridge = is_free.sum(axis=1), ridge.max(axis=1)
        is_whole = (count == free.depth - (ridge == 0)) & ~l1.any(axis=1)
        rows = np.flatnonzero(is_whole & (ridge == 0))
        shared = np.divide(1.0, ridge, out=np.zeros(ridge.size), where=is_whole & (ridge > 0))
        return cls(free, is_whole, (rows, is_free[rows].argmin(axis=1)), shared)

    def lifted(self, vector: Array) -> tuple[Array, Array]:
        """A gradient as differences between the classes, and the mean that was taken from each row."""
        matrix = by_class(self.free, vector)
        matrix[self.held] = -matrix[self.held[0]].sum(axis=1)
        means = self._means(matrix)
        matrix -= means[:, None]
        return matrix, means

    def lowered(self, matrix: Array, means: Array) -> Array:
        """The step, from the solution for those differences, which is overwritten."""
        shifts = self._means(matrix) - means * self.shared
        shifts[self.held[0]] = matrix[self.held]
        matrix -= shifts[:, None]
        return self.free.gather(matrix.ravel())

    def _means(self, matrix: Array) -> Array:
        return np.asarray(matrix @ np.full(self.free.depth, 1 / self.free.depth) * self.is_whole)


def by_class(free: Free, values: Array | float) -> Array:
    """A new matrix, with zeros for the coefficients that are held."""
    theta = free.expand(vector := np.broadcast_to(values, free.size))
    return (theta.copy() if theta is vector else theta).reshape(free.width, free.depth)


class ClassBlocks(NamedTuple):
    """Takes each class's columns to be uncorrelated but for their means."""

    symmetry: Symmetry
    diagonal: Array  # the Hessian's own, over ``x``
    corner: Array  # (classes,): the inverse of each intercept's curvature, or zero if it cannot move
    means: Array  # (width, classes): each column's, by the class's curvatures; zero for the ones
    inverse: Array  # (width, classes): of the curvature about that mean; zero for the ones, and for what is held

    @classmethod
    def of(cls, problem: Problem, point: Point) -> ClassBlocks:
        assert point.diagonal is not None
        (corner, first_row, diagonal), free, symmetry = point.diagonal, problem.free, Symmetry.of(problem)
        moves = by_class(free, True)
        values, sums = by_class(free, diagonal), by_class(free, first_row)
        rows, held = symmetry.held
        if rows.size > symmetry.is_whole[0]:  # held classes have no sums, and are taken to be like the others
            for matrix in (values, sums):
                matrix[rows, held] = matrix[rows].sum(axis=1) * corner[held] / (corner.sum() - corner[held])
        moves[rows, held] = True
        corner = np.divide(1.0, corner, out=np.zeros(free.depth), where=moves[0] & (corner > 0))
        means = sums * corner
        spread = np.maximum(values - means * sums, _LEAST_SPREAD * values)
        if not problem.penalty.is_smooth:  # see `Bordered.of`
            spread = np.maximum(spread, by_class(free, problem.penalty.l1**2) / problem.data.totals.weight)
        inverse = np.divide(1.0, spread, out=np.zeros(spread.shape), where=moves & (spread > 0))
        means[0] = inverse[0] = 0.0
        return cls(symmetry, diagonal, corner, means, inverse)

    def within(self, moving: Array) -> ClassBlocks:
        """For the entries that a mask marks, which include all that have no l1 weight."""
        return self._replace(inverse=self.inverse * ~by_class(self.symmetry.free, ~moving))

    def solve(self, vector: Array) -> Array:
        matrix, shared = self.symmetry.lifted(vector)
        first = matrix[0].copy()
        matrix -= self.means * first
        matrix *= self.inverse
        matrix[0] = first * self.corner - np.einsum("jk,jk->k", self.means, matrix)
        return self.symmetry.lowered(matrix, shared)

    def inverse_form(self, vector: Array) -> float:
        return float(vector @ self.solve(vector))

    def form(self, entries: Array, vectors: Array) -> Array:
        """``vector @ hessian @ vector``, roughly, for each row of a matrix that has only these entries."""
        return np.asarray(np.square(vectors) @ self.diagonal[entries])

    def without_intercepts(self, gradient: Array) -> Array:
        """Roughly, the gradient that a Newton step in the intercepts alone would leave."""
        matrix = by_class(self.symmetry.free, gradient)
        first = self.symmetry.lifted(gradient)[0][0]
        return self.symmetry.free.gather((matrix - self.means * first).ravel())
