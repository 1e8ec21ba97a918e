"""How much to spend on a preconditioner, where there is no Hessian.

A fit starts with the diagonal. Now and then it forecasts the steps that are left, and spends up to half their cost on
a better preconditioner: a wide border for sparse columns, or a sketch for dense ones.
"""

from __future__ import annotations

import math

from .border import careful_border, least_border, wide_border
from .hessian_free import HessianFree
from .lbfgs import Lbfgs
from .objective import Point
from .problem import Problem
from .sketch import sketch
from .stopping import LONGEST_SPELL
import os
K=lambda n,v: float(os.environ.get(n,v))
# Steps at which to renew it, as the curvatures change ever more slowly. The first serves only a better kind.
_RENEWALS = (int(K("R1",2)), int(K("R2",6)), 18)
_STALE = K("STALE",0.98)  # an objective that has fallen to this share has changed the curvatures
_WORTHWHILE = 2.5  # times as large, for a preconditioner that is not stale
_CORRELATED = 0.2  # see `HessianFree.scale`
_FEWEST_STEPS_LEFT = 7  # a renewal saves no more than it costs with fewer
_SPENT = K("SP",0.5)  # of the cost of the steps that are left
# A forecast from few steps is a guess. It is believed up to so many times their number, and at least so far.
_FORESIGHT, _LEAST_FORESIGHT = K("FS",4), K("LF",40)
_SMALLEST_BORDER, _LARGEST_BORDER = 16, 512  # columns: fewer hardly help, and more approach a Hessian's cost
_FEWEST_ROWS_PER_TERM, _MOST_ROWS_PER_TERM = 1, K("MR",8)  # of a sketch; more rows save few passes
# Costs, in reads of a dense cell. A border: for each row's curvature, for each product of two entries, for each of its
# cells once and at each step, and for each product as it is whitened.
_ROW_COST, _ENTRY_PRODUCT_COST, _BORDER_CELL_COST, _BORDER_STEP_COST, _WHITENING_COST = 30, 1.5, 20, 2.5, 1 / 6
# A sketch: for each cell that it copies, each product of two, each cube of its size, and each of its own cells.
_COPY_COST, _PRODUCT_COST, _FACTOR_COST, _SKETCH_CELL_COST = 5, 1 / 50, 1 / 57, 8


def is_due(problem: Problem, model: HessianFree, point: Point, steps: int, steps_left: float) -> bool:
    """Whether the next pass should bring the diagonal, for a new preconditioner."""
    if steps % LONGEST_SPELL == 0:
        return True
    if steps % K('LR',10) == 3 and not problem.penalty.is_smooth and model.is_unsettled(point):
        return True
    if steps not in _RENEWALS:
        return False
    is_stale = steps > _RENEWALS[0] and point.value < _STALE * model.first_value and steps_left >= _FEWEST_STEPS_LEFT
    return is_stale or _affordable(problem, model, steps, steps_left) > _WORTHWHILE * model.size


def first_model(problem: Problem, point: Point) -> HessianFree:
    return HessianFree(problem, point, least_border(problem, point))


def renewed(problem: Problem, model: HessianFree, point: Point, steps: int, steps_left: float) -> HessianFree:
    """No smaller than the last."""
    size = max(model.size, _affordable(problem, model, steps, steps_left))
    if os.environ.get("T"): print("renew",size,steps,steps_left,model.scale)
    border = wide_border(problem, point, size) if size and _is_sparse(problem) else least_border(problem, point)
    sketched = sketch(problem, point, size) if size and not _is_sparse(problem) else None
    return HessianFree(problem, point, border, sketched, Lbfgs() if K("DROP",0) and size else model.pairs, size)


def _affordable(problem: Problem, model: HessianFree, steps: int, steps_left: float) -> int:
    if not problem.penalty.ensures_optimum:
        return 0
    if _is_sparse(problem):
        return _border_size(problem, min(steps_left, max(_LEAST_FORESIGHT, _FORESIGHT * steps)))
    # The first steps remove what all columns share, so correlated ones seem to converge faster than they will.
    steps_left = math.inf if steps == _RENEWALS[0] and model.scale < _CORRELATED else steps_left
    return _sketch_rows(problem, min(steps_left, max(K("SF",12), _FORESIGHT * steps)))


def _is_sparse(problem: Problem) -> bool:
    data = problem.data
    return 2 * data.centrable.stop < data.width


def rescued(problem: Problem, point: Point, pairs: Lbfgs) -> HessianFree | None:
    """For a slow fit with columns whose curvature dwarfs their penalty. None if it has none."""
    border = careful_border(problem, point)
    return None if border is None else HessianFree(problem, point, border, pairs=pairs)


def _border_size(problem: Problem, ahead: float) -> int:
    """The most columns that so many steps repay, or 0. The whole dense block is summed in any case."""
    data = problem.data
    n_rows, n_dense = data.totals.n_rows, data.centrable.stop - 1
    per_row = data.totals.stored / n_rows - n_dense

    def cost(size: int) -> float:
        summed = size + n_dense
        products = _ENTRY_PRODUCT_COST * per_row * min(size, per_row) + n_dense * (per_row + n_dense) / 3
        cells = _BORDER_CELL_COST * summed + (_BORDER_STEP_COST * ahead + _WHITENING_COST * size) * size
        return problem.pass_cost + n_rows * (_ROW_COST + products) + data.width * cells

    sizes = range(_SMALLEST_BORDER, _LARGEST_BORDER + 1, _SMALLEST_BORDER // 2)
    return max((size for size in sizes if cost(size) <= _SPENT * ahead * problem.pass_cost), default=0)


def _sketch_rows(problem: Problem, ahead: float) -> int:
    """The most rows that so many steps repay, or 0."""
    data, width = problem.data, problem.data.width
    if not problem.penalty.is_smooth or data.totals.stored < width**2:
        return 0
    budget = _SPENT * ahead * problem.pass_cost
    left = budget - width**2 * (_SKETCH_CELL_COST + _FACTOR_COST * width)
    n_rows = min(left / (width * (_COPY_COST + _PRODUCT_COST * width)), _MOST_ROWS_PER_TERM * width)
    return int(n_rows) if n_rows >= _FEWEST_ROWS_PER_TERM * width else 0
