"""Preconditioners for many classes: a diagonal, a sketch that all share, or a block for each."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np
from scipy.linalg import LinAlgError, eigh
from scipy.linalg.blas import dger

from ..._design.dataset import Part
from ..._design.free import Free
from ..._families.binomial import Binomial
from ..._families.loss import Loss
from ..._families.softmax import SoftmaxLoss
from ..._input.parts import Parts
from ...backends.arrays import CELLS_IN_CACHE, Array
from ...backends.protocol import DIAGONAL
from ...backends.softmax import Softmax
from ..objective import HessianDiagonal, Point
from ..penalty import Ridge
from ..problem import Problem
from .choice import Preconditioner

# Adding the same amount to every class changes no probability, though each class alone takes it for a large move.
#
# So preconditioners act on differences between the classes, and what all classes share is left to the ridge.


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
        is_whole = np.bincount(free.columns, minlength=free.width) == free.n_predictors - (ridge == 0)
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
        return np.asarray(matrix @ np.full(self.free.n_predictors, 1 / self.free.n_predictors) * self.is_whole)


def by_class(free: Free, values: Array | float) -> Array:
    """A new matrix, with zeros for the coefficients that are held."""
    theta = free.expand(vector := np.broadcast_to(values, free.size))
    return (theta.copy() if theta is vector else theta).reshape(free.width, free.n_predictors)


def _less(matrix: Array, shifts: Array) -> Array:
    """Each row less its shift, in place. BLAS is several times quicker than NumPy along short rows."""
    return np.asarray(dger(-1.0, np.ones(matrix.shape[1]), shifts, a=matrix.T, overwrite_a=True).T)


# Preconditioners for any number of classes, which take each class's columns about its own means.
#
# `ClassDiagonal` takes them to be uncorrelated. `SharedSketch` gives all classes the same correlations.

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
    return SharedSketch.of(plain, pooled / problem.free.n_predictors, sums[0])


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


# A preconditioner for few classes: a sketch or a border for each, as if the others stood still.
#
# Such blocks overstate the curvature of moving several classes together, most of all a group that is seldom mistaken
# for the rest, such as all kinds of shoe. So those few directions get blocks too, and all the steps are added up.

# A direction gets a block if its curvature is under this share of what the classes' own blocks make of it.
_WEAK, _MOST_WEAK = 0.3, 3


class PerClassBlocks(NamedTuple):
    symmetry: Symmetry
    directions: Array  # (classes, blocks): each class alone, and then the weak ones
    blocks: list[tuple[Free, Preconditioner]]

    @classmethod
    def of(
        cls, problem: Problem, point: Point, symmetry: Symmetry, build: Callable[[Problem, Point], Preconditioner]
    ) -> PerClassBlocks:
        """``build`` makes the preconditioner of a problem that has one linear predictor."""
        at = problem.data.held(_with_probabilities, problem.free.expand(point.x))
        directions = np.c_[np.eye(problem.free.n_predictors), _weak_directions(reduce(add, at.map(_confusion)))]
        views = _views(problem, point, symmetry, at, directions)
        return cls(symmetry, directions, [(view.free, build(view, outlined)) for view, outlined in views])

    def solve(self, vector: Array) -> Array:
        matrix, shared = self.symmetry.lifted(vector)
        along = zip(self.blocks, self.directions.T @ matrix.T, strict=True)
        solved = np.array([free.expand(block.solve(free.gather(part))) for (free, block), part in along])
        return self.symmetry.lowered(solved.T @ self.directions.T, shared)

    def inverse_form(self, vector: Array) -> float:
        matrix, shared = self.symmetry.lifted(vector)
        along = zip(self.blocks, self.directions.T @ matrix.T, strict=True)
        of_blocks = sum(block.inverse_form(free.gather(part)) for (free, block), part in along)
        return float(of_blocks + matrix.shape[1] * shared**2 @ self.symmetry.inverse_ridge)


def _weak_directions(confusion: Array) -> Array:
    """Columns of length 1, from the least eigenvectors of a normalised graph Laplacian, as in spectral clustering."""
    np.fill_diagonal(confusion, 0.0)
    if not (degrees := confusion.sum(axis=1)).all():
        return np.empty((degrees.size, 0))
    scale = 1 / np.sqrt(degrees)
    shares, vectors = np.linalg.eigh(np.eye(scale.size) - confusion * np.outer(scale, scale))
    weak = (vectors * scale[:, None])[:, shares < _WEAK][:, 1 : 1 + _MOST_WEAK]  # the first moves all classes alike
    weak -= weak.mean(axis=0)
    return np.asarray(weak / np.linalg.norm(weak, axis=0))


def _views(
    problem: Problem, point: Point, symmetry: Symmetry, at: Parts, directions: Array
) -> Iterator[tuple[Problem, Point]]:
    """For each direction, a problem with one linear predictor and the same Hessian, and a point with its diagonal."""
    assert point.diagonal is not None
    for place, direction in enumerate(directions.T):
        data = replace(problem.data, parts=at.derive(_curved_along, direction), family=_FixedCurvatures())
        is_own = place < direction.size
        free = Free.of_columns(np.flatnonzero(symmetry.moves[:, place] if is_own else symmetry.is_whole), data.width)
        sums, squares = outline = point.diagonal.outline[:, :, place] if is_own else data.gram(DIAGONAL)
        ridge, ones = free.gather(symmetry.ridge), np.ones(free.size)
        diagonal = HessianDiagonal(sums[0], free.gather(sums).copy(), free.gather(squares) + ridge, outline)
        yield Problem(data, free, Ridge(ridge)), point._replace(x=ones, gradient=ones, diagonal=diagonal)


def _with_probabilities(part: Part, theta: Array) -> tuple[Part, Array]:
    return part, SoftmaxLoss(part).softmax(theta).probabilities


def _confusion(held: tuple[Part, Array]) -> Array:
    part, probabilities = held
    return np.asarray(probabilities.T * part.rows.weights() @ probabilities)


def _curved_along(held: tuple[Part, Array], direction: Array) -> Part:
    """A row's curvature is the variance of the direction under its probabilities."""
    part, probabilities = held
    moved = np.flatnonzero(direction)
    mean, square = (probabilities[:, moved] @ np.c_[direction[moved], direction[moved] ** 2]).T
    return part.borrowed(part.rows.weights() * np.maximum(square - mean**2, 0.0), _FixedCurvatures())


class _FixedCurvatures(Binomial):
    """For rows whose weights are their curvatures at every ``theta``."""

    def loss(self, part: Part) -> Loss:
        return _FixedLoss(part)


class _FixedLoss(Loss):
    def curvatures(self, theta: Array) -> Array:
        return self.rows.weights()

    def score_squares(self, theta: Array) -> Array:
        return np.asarray(self.part.gram(self.rows.weight, DIAGONAL)[1])
