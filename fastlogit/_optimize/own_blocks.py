"""A preconditioner for few classes: a sketch or a border for each, as if the others stood still.

Such blocks overstate the curvature of moving several classes together, most of all a group that is seldom mistaken for
the rest, such as all kinds of shoe. So those few directions get blocks too, and all the steps are added up.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from .._design.free import Free
from .._design.part import Part
from .._families.binomial import Binomial
from .._families.loss import Loss
from .._families.softmax import SoftmaxLoss
from .._input.parts import Parts
from ..backends.arrays import Array
from ..backends.protocol import DIAGONAL
from .objective import HessianDiagonal, Point
from .penalty import Ridge
from .preconditioner import Preconditioner
from .problem import Problem
from .symmetry import Symmetry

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
        directions = np.c_[np.eye(problem.free.depth), _weak_directions(reduce(add, at.map(_confusion)))]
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
