"""Weighted least squares in a design with very many levels, by preconditioned conjugate gradients."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from .._design.part import Part
from .._input.parts import Parts
from ..backends.arrays import Array
from ..backends.rows import Design
from .panel import levels_alone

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
    design = levels_alone(part)
    return part.with_rows(replace(part.rows, design=design)).centred(np.zeros(design.width))


def _times(part: Part, vector: Array) -> Array:
    return part.gram_times(part.rows.weight, vector)


def _slope_columns(part: Part) -> Array:
    return part.border(part.rows.weights(), np.empty(0, int))[:, 1:]


def _slope_gram(part: Part) -> Array:
    design = Design(part.rows.design.dense)
    return (
        part.with_rows(replace(part.rows, design=design)).centred(np.zeros(design.width)).gram(part.rows.weight)[1:, 1:]
    )


def _slope_products(part: Part, directions: Array) -> Array:
    moves = np.asarray(part.rows.design.dense) @ directions
    return np.asarray(moves.T * part.rows.weights() @ moves)


def with_own_weights(part: Part) -> Part:
    return part


def with_curvatures(part: Part, theta: Array) -> Part:
    return part.borrowed(part.loss.curvatures(theta), part.family).centred(part.centre)
