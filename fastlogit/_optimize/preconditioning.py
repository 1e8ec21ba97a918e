"""When to renew a preconditioner, and how much to spend on it, where there is no Hessian.

A fit starts with the diagonal. Now and then it forecasts the steps that are left, and spends up to half their cost on
something better: a wide border for sparse columns, or a sketch for dense ones.
"""

from __future__ import annotations

import math
from bisect import bisect_left

import numpy as np

from .border import careful_border, least_border, wide_border
from .hessian_free import BorderedFree, HessianFree
from .objective import Point
from .problem import Problem
from .sketch import sketch
from .stopping import LONGEST_SPELL

_REVIEWS = (2, 6, 18)  # steps, ever further apart as the curvatures settle; and then after every `LONGEST_SPELL`
# An objective that has fallen by this share has changed the curvatures: at those first steps, and at the later ones.
_STALE, _STALE_LATER = 0.02, 1e-4
_FEWEST_STEPS_LEFT = 7  # with fewer, a renewal saves no more than it costs
_WORTHWHILE = 2.5  # times as large, to replace a preconditioner that is not stale
# While this share of a lasso's support is new, its curvatures are changing too. They are renewed every so many steps.
_UNSETTLED, _UNSETTLED_SPELL = 0.03, 10
# A lasso's column whose rows were overshot has no curvature for the moment. It may fall so many times at a renewal.
_STEEPEST_FALL = 8

_SPENT = 0.5  # of the cost of the steps that are left
# A forecast from few steps is a guess. It is believed up to so many times their number, or as far as these.
_FORESIGHT, _BORDER_FORESIGHT, _SKETCH_FORESIGHT = 4, 40, 12
_CORRELATED = 0.2  # see `HessianFree.scale`
_SMALLEST_BORDER, _LARGEST_BORDER = 16, 512  # columns: fewer hardly help, and more approach a Hessian's cost
_FEWEST_ROWS_PER_TERM, _MOST_ROWS_PER_TERM = 1, 8  # of a sketch; more rows save few passes
# Costs, in reads of a dense cell. A border: each row's curvature, each product of two entries or of a dense cell,
# each of its own cells once and at each step, and each product as it is whitened.
_ROW_COST, _ENTRY_PRODUCT_COST, _DENSE_PRODUCT_COST = 30, 4, 1 / 3
_BORDER_CELL_COST, _BORDER_STEP_COST, _WHITENING_COST = 20, 2.5, 1 / 2
# A sketch: each cell that it copies, each product of two, each cube of its size, and each of its own cells.
_COPY_COST, _PRODUCT_COST, _FACTOR_COST, _SKETCH_CELL_COST = 5, 1 / 50, 1 / 57, 8


def is_due(problem: Problem, model: HessianFree, point: Point, steps: int, steps_left: float) -> bool:
    """Whether the next pass should bring the diagonal, for a new preconditioner."""
    if not problem.penalty.is_smooth and steps % _UNSETTLED_SPELL == _REVIEWS[0] + 1:
        return bool(np.count_nonzero((point.x != 0) != (model.anchor != 0)) > _UNSETTLED * np.count_nonzero(point.x))
    fall = 1 - point.value / model.first_value
    if steps % LONGEST_SPELL == 0:
        is_stale = fall > _STALE_LATER or not model.size
    elif steps in _REVIEWS:
        is_stale = fall > _STALE and steps > _REVIEWS[0] and steps_left >= _FEWEST_STEPS_LEFT
    else:
        return False
    return is_stale or _affordable(problem, model, steps, steps_left) > _WORTHWHILE * model.size


def first_model(problem: Problem, point: Point) -> HessianFree:
    return BorderedFree(problem, point, least_border(problem, point))


def renewed(problem: Problem, model: HessianFree, point: Point, steps: int, steps_left: float) -> HessianFree:
    """A new preconditioner at this point, at least as large as the last."""
    point = steadied(problem, model, point)
    size = max(model.size, _affordable(problem, model, steps, steps_left))
    border = wide_border(problem, point, size) if size and problem.is_sparse else least_border(problem, point)
    sketched = sketch(problem, point, size) if size and not problem.is_sparse else None
    return BorderedFree(problem, point, border, sketched, model.pairs, size)


def steadied(problem: Problem, model: HessianFree, point: Point) -> Point:
    """With a lasso's diagonal kept from falling too far below the last."""
    assert point.diagonal is not None
    if problem.penalty.is_smooth:
        return point
    values = np.maximum(point.diagonal.values, model.diagonal / _STEEPEST_FALL)
    return point._replace(diagonal=point.diagonal._replace(values=values))


def rescued(problem: Problem, model: HessianFree, point: Point) -> HessianFree | None:
    """For a slow fit with columns whose curvature dwarfs their penalty. None if it has none."""
    border = careful_border(problem, point)
    return None if border is None else BorderedFree(problem, point, border, pairs=model.pairs)


def _affordable(problem: Problem, model: HessianFree, steps: int, steps_left: float) -> int:
    """The size of the best preconditioner that the steps ahead repay, or 0."""
    if not problem.penalty.ensures_optimum or problem.free.depth > 1:
        return 0
    if problem.is_sparse:
        return border_size(problem, min(steps_left, max(_BORDER_FORESIGHT, _FORESIGHT * steps)), problem.pass_cost)
    # The first steps remove what all columns share, so correlated ones seem to converge faster than they will.
    steps_left = math.inf if steps == _REVIEWS[0] and model.scale < _CORRELATED else steps_left
    return sketch_rows(problem, min(steps_left, max(_SKETCH_FORESIGHT, _FORESIGHT * steps)))


def border_size(problem: Problem, ahead: float, pass_cost: float) -> int:
    """The whole dense block is summed in any case. Long rows, as in text, gain only from a border as long."""
    data, n_dense = problem.data, problem.data.centrable.stop - 1
    per_row = data.totals.stored / data.totals.n_rows - n_dense

    def is_too_costly(size: int) -> bool:
        products = _ENTRY_PRODUCT_COST * per_row * min(size, per_row)
        products += _DENSE_PRODUCT_COST * n_dense * (per_row + n_dense)
        cells = _BORDER_CELL_COST * (size + n_dense) + (_BORDER_STEP_COST * ahead + _WHITENING_COST * size) * size
        return data.totals.n_rows * (_ROW_COST + products) + data.width * cells > (_SPENT * ahead - 1) * pass_cost

    size = bisect_left(range(1, _LARGEST_BORDER + 1), True, key=is_too_costly)
    return size if size >= max(_SMALLEST_BORDER, per_row / 2) else 0


def sketch_rows(problem: Problem, ahead: float) -> int:
    """A sketch takes no more memory than the data does."""
    width = problem.data.width
    if not problem.penalty.is_smooth or 2 * problem.data.totals.stored < width**2:
        return 0
    left = _SPENT * ahead * problem.pass_cost - width**2 * (_SKETCH_CELL_COST + _FACTOR_COST * width)
    n_rows = min(left / (width * (_COPY_COST + _PRODUCT_COST * width)), _MOST_ROWS_PER_TERM * width)
    return int(n_rows) if n_rows >= _FEWEST_ROWS_PER_TERM * width else 0
