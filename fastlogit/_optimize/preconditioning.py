"""How much to spend on a preconditioner, where there is no Hessian.

A fit starts with the diagonal. Now and then it forecasts the steps that are left, and spends up to half their cost on
a better preconditioner: a wide border for sparse columns, or a sketch for dense ones.
"""

from __future__ import annotations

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
_FIRST_RENEWAL, _RENEWALS = int(K("R1",2)), (int(K("R2",6)), 18)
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


def is_due(problem: Problem, steps: int, steps_left: float) -> bool:
    """Whether the next pass should bring the diagonal, for a new preconditioner."""
    if steps % LONGEST_SPELL == 0:
        return True
    if steps == _FIRST_RENEWAL:
        return bool(_border_size(problem, steps, steps_left) or _sketch_rows(problem, steps, steps_left))
    return steps in _RENEWALS and steps_left >= _FEWEST_STEPS_LEFT


def first_model(problem: Problem, point: Point) -> HessianFree:
    return HessianFree(problem, point, least_border(problem, point))


def renewed(problem: Problem, point: Point, pairs: Lbfgs, steps: int, steps_left: float) -> HessianFree:
    if size := _border_size(problem, steps, steps_left):
        if os.environ.get("T"): print("border",size,steps,steps_left)
        return HessianFree(problem, point, wide_border(problem, point, size), pairs=Lbfgs() if K("DROP",0) else pairs)
    n_rows = _sketch_rows(problem, steps, steps_left)
    if os.environ.get("T"): print("sketch",n_rows,steps,steps_left)
    sketched = sketch(problem, point, n_rows) if n_rows else None
    return HessianFree(problem, point, least_border(problem, point), sketched, Lbfgs() if K("DROP",0) and sketched else pairs)


def rescued(problem: Problem, point: Point, pairs: Lbfgs) -> HessianFree | None:
    """For a slow fit with columns whose curvature dwarfs their penalty. None if it has none."""
    border = careful_border(problem, point)
    return None if border is None else HessianFree(problem, point, border, pairs=pairs)


def _believed(steps: int, steps_left: float, least: float) -> float:
    return min(steps_left, max(least, _FORESIGHT * steps))


def _border_size(problem: Problem, steps: int, steps_left: float) -> int:
    """The most columns that the budget allows, or 0. The whole dense block is summed in any case."""
    data, ahead = problem.data, _believed(steps, steps_left, _LEAST_FORESIGHT)
    n_rows, n_dense = data.totals.n_rows, data.centrable.stop - 1
    per_row = data.totals.stored / n_rows - n_dense
    if n_dense + 1 == data.width or not problem.penalty.ensures_optimum:
        return 0

    def cost(size: int) -> float:
        summed = size + n_dense
        products = _ENTRY_PRODUCT_COST * per_row * min(size, per_row) + n_dense * (per_row + n_dense) / 3
        cells = _BORDER_CELL_COST * summed + (_BORDER_STEP_COST * ahead + _WHITENING_COST * size) * size
        return problem.pass_cost + n_rows * (_ROW_COST + products) + data.width * cells

    sizes = range(_SMALLEST_BORDER, _LARGEST_BORDER + 1, _SMALLEST_BORDER // 2)
    return max((size for size in sizes if cost(size) <= _SPENT * ahead * problem.pass_cost), default=0)


def _sketch_rows(problem: Problem, steps: int, steps_left: float) -> int:
    """The most rows that the budget allows, or 0."""
    data, width = problem.data, problem.data.width
    if not (problem.penalty.is_smooth and problem.penalty.ensures_optimum) or data.totals.stored < width**2:
        return 0
    budget = _SPENT * _believed(steps, steps_left, K("SF",10)) * problem.pass_cost
    left = budget - width**2 * (_SKETCH_CELL_COST + _FACTOR_COST * width)
    n_rows = min(left / (width * (_COPY_COST + _PRODUCT_COST * width)), _MOST_ROWS_PER_TERM * width)
    return int(n_rows) if n_rows >= _FEWEST_ROWS_PER_TERM * width else 0
