"""The Hessian along chosen directions, summed from the rows without forming it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np

from .._design.dataset import Part, products
from ..backends.numpy_cpu import link
from ..backends.rows import Array
from .cholesky import Cholesky, square_root
from .problem import Point, Problem

# A penalised fit keeps columns that differ by nothing but rounding. So does the gradient along their difference,
# which with no floor under the curvature would send steps anywhere. This share of a column's size is that floor.
_RESOLUTION = 1e-11
_FINEST_RESOLUTION = 1e-14  # for a fit whose columns are known to be independent
_SMALLEST = 1e-250  # the floor for a column of zeros
_RUN = 1 << 21  # cells worked on at once


def factorise(problem: Problem, point: Point) -> Cholesky:
    """The Hessian at a point, accurate even where columns are all but collinear."""
    assert point.hessian is not None
    if point.root is None and not (factor := Cholesky(point.hessian)).is_frail():
        return factor
    return Cholesky.of_root(hessian_root(problem, point))


def hessian_root(problem: Problem, point: Point) -> Array:
    assert point.hessian is not None
    if point.root is not None:
        return point.root
    return square_root(point.hessian, products_along(problem, point.x))


def products_along(problem: Problem, x: Array) -> Callable[[Array], Array]:
    """A function that gives ``directions.T @ hessian @ directions``, with a floor for rounding."""
    data, theta = problem.data, problem.theta(x)

    @cache
    def diagonal() -> Array:
        resolution = _RESOLUTION if problem.is_penalised else _FINEST_RESOLUTION
        floor = resolution**2 * data.add_up(_score_squares, theta, problem.centre)[problem.free]
        return np.asarray(np.maximum(floor, _SMALLEST) + (0.0 if problem.ridge is None else problem.ridge))

    def along(directions: Array) -> Array:
        sums = data.add_up(_products, theta, problem.centre, problem.theta(directions))
        return np.asarray(sums + directions.T * diagonal() @ directions)

    return along


def hessian_times(problem: Problem, x: Array, directions: Array) -> Array:
    """``hessian @ directions``."""
    times: Array = problem.data.add_up(_times, problem.theta(x), problem.centre, problem.theta(directions))
    return times[problem.free] + (0.0 if problem.ridge is None else problem.ridge[:, None] * directions)


def whitened_products(part: Part, weight: Array, centre: Array, root: Array, is_frail: bool) -> Array:
    """The weighted sum of the products of ``row @ root``. If that cancels much, it must be done row by row."""
    if not is_frail:
        return np.asarray(root.T @ products(part.reweighted(weight, None), centre) @ root)
    runs = (matrix @ root * np.sqrt(weight[run, None]) for run, matrix in part.explicit_runs(centre))
    return np.asarray(sum(rows.T @ rows for rows in runs))


def _score_squares(part: Part, theta: Array, centre: Array) -> Array:
    """For each column, the size of the terms that make up its gradient."""
    residual = link(part.margins(theta, centre), part.rows.outcome)[1]
    return np.asarray(products(part.reweighted(part.rows.weights() * residual**2, None), centre, "outline")[1])


def _products(part: Part, theta: Array, centre: Array, directions: Array) -> Any:
    return sum(moves.T @ weighted for _, moves, weighted in _moves(part, theta, centre, directions))


def _times(part: Part, theta: Array, centre: Array, directions: Array) -> Any:
    return sum(matrix.T @ weighted for matrix, _, weighted in _moves(part, theta, centre, directions))


def _moves(part: Part, theta: Array, centre: Array, directions: Array) -> Iterator[tuple[Any, Array, Array]]:
    """Runs of rows, how far each direction moves their margins, and the same times their curvatures."""
    design = part.rows.design
    curvature = part.rows.weights() * link(part.margins(theta, centre), part.rows.outcome)[2]
    step = max(1, _RUN // (directions.shape[1] + design.stored // design.n_rows))
    for start in range(0, design.n_rows, step):
        matrix = design.take(slice(start, start + step)).explicit(centre)
        moves = np.asarray(matrix @ directions)
        yield matrix, moves, curvature[start : start + step, None] * moves
