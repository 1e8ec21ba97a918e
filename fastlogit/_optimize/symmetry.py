"""Adding the same amount to every class changes no probability, though each class alone takes it for a large move.

So preconditioners act on differences between the classes, and what all classes share is left to the ridge.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.linalg.blas import dger

from .._design.free import Free
from ..backends.arrays import Array
from .problem import Problem


class Symmetry(NamedTuple):
    """Maps ``x`` to a matrix with a row for each column of the design and a column for each class, and back.

    A row is *whole* if its classes can all move against each other, which needs at most one to be held.
    """

    free: Free
    ridge: Array  # (width,), as are the next two
    is_whole: Array
    inverse_ridge: Array  # for whole rows, where the ridge is all the curvature along what the classes share
    held: tuple[Array, Array]  # the whole rows that hold a class at zero, and that class
    moves: Array  # (width, classes): a mask of the cells that are free, or that a whole row holds

    @classmethod
    def of(cls, problem: Problem) -> Symmetry:
        free, penalty, ridge = problem.free, problem.penalty, np.zeros(problem.free.width)
        ridge[free.columns], moves = penalty.curvature, by_class(free, True)
        is_whole = np.bincount(free.columns, minlength=free.width) == free.depth - (ridge == 0)
        if not penalty.is_smooth:
            is_whole[free.columns[penalty.l1 > 0]] = False
        rows = np.flatnonzero(is_whole & (ridge == 0))
        moves[held := (rows, moves[rows].argmin(axis=1))] = True
        inverse_ridge = np.divide(1.0, ridge, out=np.zeros(ridge.size), where=is_whole & (ridge > 0))
        return cls(free, ridge, is_whole, inverse_ridge, held, moves)

    def lifted(self, vector: Array) -> tuple[Array, Array]:
        """A gradient as differences between the classes, and the mean that was taken from each row."""
        matrix = by_class(self.free, vector)
        matrix[self.held] = -matrix[self.held[0]].sum(axis=1)
        means = self._means(matrix)
        return _less(matrix, means), means

    def lowered(self, matrix: Array, means: Array) -> Array:
        """The step, from the solution for those differences, which is overwritten."""
        shifts = self._means(matrix) - means * self.inverse_ridge
        shifts[self.held[0]] = matrix[self.held]
        return self.free.gather(_less(matrix, shifts).ravel())

    def _means(self, matrix: Array) -> Array:
        return np.asarray(matrix @ np.full(self.free.depth, 1 / self.free.depth) * self.is_whole)


def by_class(free: Free, values: Array | float) -> Array:
    """A new matrix, with zeros for the coefficients that are held."""
    theta = free.expand(vector := np.broadcast_to(values, free.size))
    return (theta.copy() if theta is vector else theta).reshape(free.width, free.depth)


def _less(matrix: Array, shifts: Array) -> Array:
    """Each row less its shift, in place. BLAS is several times quicker than NumPy along short rows."""
    return np.asarray(dger(-1.0, np.ones(matrix.shape[1]), shifts, a=matrix.T, overwrite_a=True).T)
