"""Weighted least squares in a design with very many levels, by conjugate gradients, and their preconditioner."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from itertools import combinations
from operator import add, iadd
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import blas, lapack
from scipy.sparse import csr_array

from .._design.dataset import Part
from .._input.parts import Parts
from ..backends import threads
from ..backends.arrays import Array
from ..backends.block_matrix import BlockMatrix, summing
from ..backends.rows import Design
from .panel import Panel, codes_of, in_design, levels_alone

_MOST_STEPS = 50_000  # a chain of so many levels, each linked only to the next, needs about as many
# The matrix is singular, so once only rounding is left of the residual, steps make it grow.
# They end when its square is so many times the least so far.
_ASTRAY = 1e8


class Solved(NamedTuple):
    solution: Array
    error: float  # the weighted length by which the fitted values seem to be off. It may be more than was asked for


class Equations:
    """The matrix ``X.T @ diag(weights) @ X``, for parts whose `rows.weight` are those weights."""

    def __init__(self, parts: Parts) -> None:
        self.parts, self.steps = parts, 0

    def without_slopes(self) -> Equations:
        return Equations(self.parts.derive(_without_slopes))

    def times(self, vector: Array) -> Array:
        self.steps += 1
        return np.asarray(reduce(add, self.parts.map(_times, vector)))

    def slope_columns(self) -> Array:
        """The matrix's columns for the slopes."""
        return np.asarray(reduce(add, self.parts.map(_slope_columns)))

    def slope_gram(self) -> Array:
        return np.asarray(reduce(add, self.parts.map(_slope_gram)))

    def slope_products(self, directions: Array) -> Array:
        """``directions.T @ slope_gram() @ directions``, with any cancelling done within each row."""
        return np.asarray(reduce(add, self.parts.map(_slope_products, directions)))

    def solve(self, target: Array, precondition: Callable[[Array], Array], error: float, share: float = 0.0) -> Solved:
        """Until the fitted values seem within ``error`` of the best, or within that share of their own length."""
        solution, residual, direction = np.zeros(target.size), target.copy(), precondition(target)
        size = abs(float(residual @ direction))
        best, goal = Solved(solution, math.sqrt(size)), max(error**2, share**2 * size)
        for _ in range(_MOST_STEPS):
            if not goal < size < _ASTRAY * best.error**2:
                break
            product = self.times(direction)
            if not (curvature := float(direction @ product)) > 0:
                break
            solution, residual = solution + size / curvature * direction, residual - size / curvature * product
            corrected = precondition(residual)
            previous, size = size, abs(float(residual @ corrected))
            direction = corrected + size / previous * direction
            best = Solved(solution, math.sqrt(size)) if size < best.error**2 else best
        return best


def _without_slopes(part: Part) -> Part:
    return in_design(part, levels_alone(part))


def _times(part: Part, vector: Array) -> Array:
    return part.gram_times(part.rows.weight, vector)


def _slope_columns(part: Part) -> Array:
    return part.border(part.rows.weights(), np.empty(0, int))[:, 1:]


def _slope_gram(part: Part) -> Array:
    return in_design(part, Design(part.rows.design.dense)).gram(part.rows.weight)[1:, 1:]


def _slope_products(part: Part, directions: Array) -> Array:
    moves = np.asarray(part.rows.design.dense) @ directions
    return np.asarray(moves.T * part.rows.weights() @ moves)


def with_own_weights(part: Part) -> Part:
    return part


def with_curvatures(part: Part, theta: Array, floor: float = 0.0) -> Part:
    curvatures = part.loss.curvatures(theta)
    if floor:
        np.maximum(curvatures, floor if part.rows.weight is None else floor * part.rows.weight, out=curvatures)
    return part.borrowed(curvatures, part.family).centred(part.centre)


# Of a column's own sum of squares. Levels that others determine leave 1e-13 or so, and others at least one row's share.
_LEAST_PIVOT = 1e-10
_WIDEST_SQUARE = 4096  # levels, or 128 MiB
# Costs, in codes read by one step of conjugate gradients: Python's share of a step, and a dense and a sparse product.
_STEP_OVERHEAD, _DENSE_PRODUCT, _SPARSE_PRODUCT = 50_000, 1 / 100, 2
# Costs in steps: of the table of counts, and the most for the square matrix.
_TABLE_STEPS, _MOST_STEPS_FOR_SQUARE = 8, 200
_TRIFLING = 1e8  # codes, or about a tenth of a second
_RUNS = 2  # of the table's rows, for threads to share


class LevelSolver:
    """One factor's own block of the equations is diagonal, so the largest factor can be eliminated exactly.

    That leaves a square matrix of the other factors' levels, its Schur complement. If they are few the matrix is
    factorised, and the solver `is_exact`. Otherwise its diagonal stands in for it.
    """

    def __init__(self, panel: Panel, equations: Equations) -> None:
        sizes, n_levels = [factor.stop - factor.start for factor in panel.factors], panel.factors[-1].stop
        largest = int(np.argmax(sizes))
        self._largest, self._others = panel.factors[largest], np.delete(np.arange(n_levels), panel.factors[largest])
        by_part = equations.parts.map(_table, largest, self._largest)
        squares, table = (reduce(add, each) for each in zip(*by_part, strict=True))
        self._roots = _inverse(np.sqrt(squares[self._largest]), 0.0)
        table.data *= np.repeat(self._roots, np.diff(table.indptr))
        self._table, self._transposed, squares = table, table.T, squares[self._others]
        cost = _cost_of_square(table)
        steps = cost / (panel.data.totals.n_rows * len(sizes) + _STEP_OVERHEAD)
        self.is_exact = squares.size <= _WIDEST_SQUARE and (steps <= _MOST_STEPS_FOR_SQUARE or cost <= _TRIFLING)
        #: Of making another, in steps.
        self.cost = (_TABLE_STEPS + steps * self.is_exact) if squares.size else 0.0
        if self.is_exact:
            own = reduce(iadd, equations.parts.map(_own_products, largest, self._largest)) + np.diag(squares)
            self._rest: Pivoted | Diagonal = Pivoted(own - _gram(table), squares, _LEAST_PIVOT)
        else:
            diagonal = squares - np.bincount(table.indices, np.square(table.data), squares.size)
            self._rest = Diagonal(_inverse(diagonal, _LEAST_PIVOT * squares))

    @property
    def rank(self) -> int:
        """Of the levels' columns, if the solver `is_exact`."""
        assert isinstance(self._rest, Pivoted)
        return int(np.count_nonzero(self._roots)) + self._rest.rank

    def solve(self, vector: Array) -> Array:
        solution, scaled = np.empty(vector.size), vector[self._largest] * self._roots
        solution[self._others] = others = self._rest.solve(vector[self._others] - self._transposed @ scaled)
        solution[self._largest] = (scaled - self._table @ others) * self._roots
        return solution

    def with_intercept(self, vector: Array) -> Array:
        """`solve` for equations without slopes, whose first entry stays zero."""
        return np.concatenate([[0.0], self.solve(vector[1:])])


class Diagonal(NamedTuple):
    inverse: Array

    def solve(self, vector: Array) -> Array:
        return np.asarray(vector * self.inverse)


class Pivoted:
    """Solves with a semi-definite matrix, and leaves at zero the entries that others determine."""

    def __init__(self, matrix: Array, squares: Array, least_pivot: float) -> None:
        """``least_pivot`` is a share of each column's ``squares``."""
        scale = _inverse(np.sqrt(squares), 0.0)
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


def _inverse(values: Array, least: Array | float) -> Array:
    """Zero where they are no greater than the least."""
    return np.asarray(np.divide(1.0, values, out=np.zeros(values.size), where=values > least))


def _other_codes(part: Part, largest: int, levels: slice) -> tuple[Array, int]:
    """Of all factors but the largest, numbered as if it were not there, and how many levels they have."""
    block, size = codes_of(part), levels.stop - levels.start
    codes = np.empty((len(block.codes), block.codes.shape[1] - 1), block.codes.dtype)
    for place, column in enumerate(codes.T):
        np.subtract(block.codes[:, place + (place >= largest)], size * (place >= largest), out=column)
    return codes, block.shape[1] - size


def _table(part: Part, largest: int, levels: slice) -> tuple[Array, Any]:
    """The weight at each level, and a sparse table of that at each level of the largest factor and each other."""
    block, weights, (codes, width) = codes_of(part), part.rows.weights(), _other_codes(part, largest, levels)
    squares = part.gram_times(weights, np.r_[1.0, np.zeros(part.rows.design.width - 1)])[-block.shape[1] :]
    starts = np.arange(len(codes) + 1, dtype=codes.dtype) * codes.shape[1]
    indicators = csr_array((np.ones(codes.size), codes.ravel(), starts), (len(codes), width))
    return squares, summing(block.codes[:, largest] - levels.start, weights, levels.stop - levels.start) @ indicators


def _own_products(part: Part, largest: int, levels: slice) -> Array:
    """The weight at each pair of the other levels."""
    (codes, width), weights = _other_codes(part, largest, levels), part.rows.weights()
    products = np.zeros(width**2)
    for first, second in combinations(codes.T, 2):
        products += np.bincount(first.astype(np.intp) * width + second, weights, width**2)
    return np.asarray(products.reshape(width, width) + products.reshape(width, width).T)


def _cost_of_square(table: Any) -> float:
    n_rows, width = table.shape
    if_sparse = _SPARSE_PRODUCT * np.square(np.diff(table.indptr), dtype=float).sum()
    return float(min(_DENSE_PRODUCT * n_rows * width**2, if_sparse) + _DENSE_PRODUCT * width**3)


def _gram(table: Any) -> Array:
    if not table.shape[1]:
        return np.empty((0, 0))
    runs = [table[run] for run in threads.runs(table.shape[0], -(-table.shape[0] // _RUNS))]
    return threads.fold(lambda rows: BlockMatrix([rows]).gram(), runs, iadd, None)
