"""Weighted least squares in a design with very many levels, by preconditioned conjugate gradients."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from operator import add

import numpy as np
from scipy.linalg import blas, lapack

from .._design.part import Part
from .._errors import ConvergenceError
from .._input.parts import Parts
from ..backends.arrays import Array
from ..backends.protocol import DIAGONAL
from ..backends.rows import Design
from .panel import Panel, codes_of, design_of

_MOST_STEPS = 50_000  # a chain of so many levels, each linked only to the next, needs about as many
# The matrix is singular, so once only rounding is left of the residual, steps make it grow. This is by how much.
_ASTRAY = 1e8
# The table of the smaller factors against all levels may take this many cells for each row, or this many in all.
_TABLE_CELLS_PER_ROW, _SMALL_TABLE = 8, 1 << 22
# BLAS does so many products in the time that a step takes for each code. The table may cost so many steps.
_PRODUCTS_PER_CODE, _MOST_STEPS_FOR_TABLE = 100, 200
_STEP_OVERHEAD = 50_000  # Python's share of a step, in codes
# Of a column's own sum of squares. Levels that others determine leave 1e-14 or so, and others at least one row's share.
_LEAST_PIVOT = 1e-10


class Equations:
    """The matrix ``X.T @ diag(weights) @ X``, for parts whose `rows.weight` are those weights."""

    def __init__(self, parts: Parts) -> None:
        self.parts, self.steps = parts, 0

    def without_slopes(self) -> Equations:
        return Equations(self.parts.derive(_without_slopes))

    def times(self, vector: Array) -> Array:
        self.steps += 1
        return np.asarray(reduce(add, self.parts.map(_times, vector)))

    def border(self, columns: Array) -> Array:
        """As `Backend.border`."""
        return np.asarray(reduce(add, self.parts.map(_border, columns)))

    def slope_gram(self) -> Array:
        return np.asarray(reduce(add, self.parts.map(_slope_gram)))

    def solve(self, target: Array, precondition: Callable[[Array], Array], error: float, share: float = 0.0) -> Array:
        """Until the fitted values seem within ``error`` of the best, in weighted length, or that share of their own."""
        solution, residual, direction = np.zeros(target.size), target.copy(), precondition(target)
        best = solution
        least = size = float(residual @ direction)
        goal = max(error**2, share**2 * size)
        for _ in range(_MOST_STEPS):
            if not goal < size < _ASTRAY * least:
                return best
            product = self.times(direction)
            if not (curvature := float(direction @ product)) > 0:
                return best
            solution = solution + size / curvature * direction
            residual -= size / curvature * product
            previous, size = size, float(residual @ (corrected := precondition(residual)))
            direction = corrected + size / previous * direction
            best, least = (solution, size) if size < least else (best, least)
        raise ConvergenceError(
            "the fixed effects could not be solved for, as their levels are linked by too few rows; "
            "merge levels, or absorb fewer factors"
        )


class Pivoted:
    """Solves with a semi-definite matrix, and leaves at zero the entries that others determine."""

    def __init__(self, matrix: Array, squares: Array, least_pivot: float) -> None:
        """``least_pivot`` is a share of each column's ``squares``."""
        scale = np.divide(1.0, np.sqrt(squares), out=np.zeros(squares.size), where=squares > 0)
        scaled = matrix * scale * scale[:, None]
        self.rank = 0
        if scaled.diagonal().max(initial=0.0) > least_pivot:  # LAPACK takes the first pivot however small it is
            lower, order, self.rank, _ = lapack.dpstrf(scaled, least_pivot, lower=True)
            self._kept, self._lower = order[: self.rank] - 1, np.asfortranarray(lower[: self.rank, : self.rank])
            self._scale = scale[self._kept]

    def solve(self, vector: Array) -> Array:
        solution = np.zeros(vector.size)
        if self.rank:
            half = blas.dtrsv(self._lower, vector[self._kept] * self._scale, lower=True)
            solution[self._kept] = blas.dtrsv(self._lower, half, lower=True, trans=1) * self._scale
        return solution


class LevelSolver:
    """A preconditioner for the levels.

    One factor's own block of the matrix is diagonal, so the largest factor can be eliminated exactly. That leaves a
    square matrix of the others' levels, the *inner* ones. Factors that are too large for it count as diagonal too,
    and the solution is then only approximate.
    """

    def __init__(self, panel: Panel, equations: Equations) -> None:
        """``equations`` are those without slopes."""
        inner, self.cost = _inner_factors(panel)
        n_outer = len(panel.factors) - len(inner)
        self._inner = np.concatenate([np.empty(0, int), *(np.r_[factor] for factor in inner)])
        table = equations.border(1 + self._inner)[1:]
        squares, self.is_exact = table[:, 0], n_outer == 1
        # With each diagonal counted once for every outer factor, what is left for the inner ones stays semi-definite.
        self._roots = np.divide(1.0, np.sqrt(n_outer * squares), out=np.zeros(squares.size), where=squares > 0)
        self._roots[self._inner] = 0.0
        self._cross = table[:, 1:] * self._roots[:, None]
        remainder = table[self._inner, 1:] - self._cross.T @ self._cross
        self._remainder = Pivoted(remainder, squares[self._inner], _LEAST_PIVOT)

    @property
    def rank(self) -> int:
        """Of the levels' columns, if the solver `is_exact`."""
        return int(np.count_nonzero(self._roots)) + self._remainder.rank

    def solve(self, vector: Array) -> Array:
        outer = vector * self._roots
        inner = self._remainder.solve(vector[self._inner] - outer @ self._cross)
        solution: Array = (outer - self._cross @ inner) * self._roots
        solution[self._inner] = inner
        return solution


def _inner_factors(panel: Panel) -> tuple[list[slice], float]:
    """As many of the smallest as there is room and time for, and the cost of their table in steps."""
    n_rows, n_levels = panel.data.totals.n_rows, panel.factors[-1].stop
    by_size, inner, cost = sorted(panel.factors, key=lambda factor: factor.stop - factor.start), list[slice](), 1.0
    for factor in by_size[:-1]:
        size = sum(one.stop - one.start for one in (*inner, factor))
        steps = 1 + n_levels * size**2 / (_PRODUCTS_PER_CODE * (n_rows * len(panel.factors) + _STEP_OVERHEAD))
        if n_levels * size > max(_TABLE_CELLS_PER_ROW * n_rows, _SMALL_TABLE) or steps > _MOST_STEPS_FOR_TABLE:
            break
        inner, cost = [*inner, factor], steps
    return sorted(inner, key=lambda factor: factor.start), cost


def _without_slopes(part: Part) -> Part:
    design = design_of([], part.rows.design.n_rows, codes_of(part))
    return part.with_rows(replace(part.rows, design=design)).centred(np.zeros(design.width))


def _times(part: Part, vector: Array) -> Array:
    moves = part.times(vector)
    return np.asarray(part.gram(moves if part.rows.weight is None else moves * part.rows.weight, DIAGONAL)[0])


def _border(part: Part, columns: Array) -> Array:
    return part.border(part.rows.weights(), columns)


def _slope_gram(part: Part) -> Array:
    design = Design(part.rows.design.dense)
    return (
        part.with_rows(replace(part.rows, design=design)).centred(np.zeros(design.width)).gram(part.rows.weight)[1:, 1:]
    )


def with_own_weights(part: Part) -> Part:
    return part


def with_curvatures(part: Part, theta: Array) -> Part:
    return part.with_curvatures(part.curvatures(theta)).centred(part.centre)
