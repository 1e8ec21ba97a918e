"""A preconditioner for dense, correlated columns: the Hessian of a sample of the rows, in float32.

Rows are drawn in proportion to their curvature, since those that the fit is sure of add nothing to a Hessian.
No bound rests on it, so its errors can cost passes but not accuracy.
"""

from __future__ import annotations

from operator import iadd
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from ..._design.dataset import Part
from ...backends import threads
from ...backends.arrays import CELLS_IN_CACHE, Array
from ..objective import Point
from ..problem import Problem

_ROUNDING = 1e-7  # float32's, in each cell. The diagonal gains this share for each column, to stay positive definite.
_PIECES = 4  # of the sample, whose products are summed on threads of their own


class Sketch(NamedTuple):
    scale: Array  # gives each column a curvature of 1, which float32 can hold
    lower: Array

    def solve(self, vector: Array) -> Array:
        half, length = self._half_solved(vector)
        return np.asarray(blas.strsv(self.lower, half, lower=True, trans=1) * (length * self.scale))

    def inverse_form(self, vector: Array) -> float:
        """``vector @ solve(vector)``."""
        half, length = self._half_solved(vector)
        return float(half @ half) * length**2

    def _half_solved(self, vector: Array) -> tuple[Array, float]:
        scaled = vector * self.scale
        length = float(blas.dnrm2(scaled)) or 1.0
        return blas.strsv(self.lower, (scaled / length).astype(np.float32), lower=True), length


def sketch(problem: Problem, point: Point, n_rows: int) -> Sketch | None:
    """From about so many rows. None if rounding spoils it."""
    assert point.diagonal is not None
    free, (total, _, diagonal, _) = problem.free, point.diagonal
    scale = 1 / np.sqrt(np.where(diagonal > 0, diagonal, 1.0))
    sums = problem.data.add_up(_sampled_products, free.expand(point.x), free.expand(scale), total / n_rows)
    products = free.gather_square(sums)
    # A column that the sample saw little of gets its true curvature.
    sampled = products.diagonal() + problem.penalty.curvature * scale**2
    np.fill_diagonal(products, np.maximum(sampled, 1.0) * (1 + _ROUNDING * free.size))
    lower, failed = lapack.spotrf(products.T, lower=True, overwrite_a=True, clean=False)
    return None if failed or not np.isfinite(lower[-1, -1]) else Sketch(scale, lower)


def _sampled_products(part: Part, theta: Array, scale: Array, spacing: float) -> Array:
    """A row is drawn wherever the running sum of the curvatures passes a multiple of ``spacing``."""
    curvature = part.loss.curvatures(theta)
    chances = np.minimum(curvature / spacing, 1.0)
    rows = np.flatnonzero(np.diff(np.floor(np.cumsum(chances) + 0.5), prepend=0.0))
    roots = np.sqrt(curvature[rows] / chances[rows])

    def products(piece: Array) -> Array:
        cells = np.empty((piece.size, theta.size), np.float32)
        for start in range(0, piece.size, step := 1 + CELLS_IN_CACHE // (4 * theta.size)):
            run = piece[start : start + step]
            weighted = part.cells(rows[run])
            weighted *= scale
            np.multiply(weighted, roots[run, None], out=cells[start : start + step], casting="unsafe")
        return np.asarray(cells.T @ cells)

    n_threads = 1 if part.rows.design.on_device else None  # a GPU's context belongs to this thread
    return threads.fold(products, np.array_split(np.arange(rows.size), _PIECES), iadd, n_threads)
