"""What `preconditioning` does for one linear predictor, for many classes.

Few classes get a sketch or a border each. Where there are very many, dense columns get one sketch that all share.
A lasso keeps to the diagonal.
"""

from __future__ import annotations

import math

from . import preconditioning
from .border import Bordered, careful_border, least_border, very_heavy, wide_border
from .class_blocks import ClassDiagonal, shared_sketch
from .hessian_free import HessianFree
from .lbfgs import Lbfgs
from .objective import Point
from .own_blocks import OwnBlocks
from .preconditioner import Preconditioner
from .problem import Problem
from .sketch import sketch
from .softmax_free import SoftmaxFree
from .stopping import LONGEST_SPELL

# The steps at which a renewal is weighed, as it is after every `LONGEST_SPELL` too. They are closer than for two
# classes, as each class's curvature moves to ever fewer rows while the fit grows sure of the others.
_REVIEWS = (2, 6, 12, 20)
_STALE, _STALE_LATER = 0.005, 1e-4  # the share that the objective has fallen by, at those steps and at later ones
_FEWEST_STEPS_LEFT = 5  # with fewer, a renewal saves no more than it costs
_WORTHWHILE = 2.5  # times as large, to replace a preconditioner that is not stale
_ROWS_PER_TERM, _MORE_PER_STEP = 1.5, 1 / 3  # of a class's sketch: an early one is soon stale, so it is kept small
_CORRELATED = 0.4  # see `HessianFree.scale`; a sketch of columns that are not would only add noise
_OPTIMISM = 2  # times that the steps ahead exceed their forecast, since the first ones are the quickest
_LEAST_FORESIGHT, _FORESIGHT = 40, 4  # a forecast is believed up to so many steps, or so many times those taken
_BORDER_DISCOUNT = 2  # the classes' borders share one pass for their curvatures
_MANY_CLASSES = 32  # more than this try a shared sketch for one spell, before each gets its own
# Own blocks hold every row's probabilities. They may take so many times the data's cells, or 64 MB in any case.
_MOST_MEMORY, _LITTLE_MEMORY = 4, 1 << 23


def first_model(problem: Problem, point: Point) -> HessianFree:
    return SoftmaxFree(problem, point, ClassDiagonal.of(problem, point))


def is_due(problem: Problem, model: HessianFree, point: Point, steps: int, steps_left: float) -> bool:
    if not problem.penalty.is_smooth:
        return preconditioning.is_due(problem, model, point, steps, steps_left)
    is_late = steps % LONGEST_SPELL == 0
    if _REVIEWS[0] <= steps < _REVIEWS[1]:  # take the first sketch as soon as the columns prove correlated
        return not (problem.is_sparse or model.size) and _affordable(problem, model, steps, steps_left) > 0
    if not (is_late or steps in _REVIEWS) or steps_left < _FEWEST_STEPS_LEFT:
        return False
    is_stale = _fall(model, point) > (_STALE_LATER if is_late else _STALE)
    return is_stale or _affordable(problem, model, steps, steps_left) > _WORTHWHILE * model.size


def renewed(problem: Problem, model: HessianFree, point: Point, steps: int, steps_left: float) -> HessianFree:
    """A new preconditioner at this point, at least as large as the last."""
    point = preconditioning.steadied(problem, model, point)
    plain, size = ClassDiagonal.of(problem, point), max(model.size, _affordable(problem, model, steps, steps_left))
    if not size:
        return SoftmaxFree(problem, point, plain, None, model.pairs)

    def block(view: Problem, outlined: Point) -> Preconditioner:
        if problem.is_sparse:
            return Bordered.of(view, outlined, wide_border(view, outlined, size))
        return sketch(view, outlined, size) or Bordered.of(view, outlined, least_border(view, outlined))

    pairs = Lbfgs() if _fall(model, point) > _STALE else model.pairs  # stale ones would undo what a block has learnt
    if _has_own_blocks(problem, steps):
        return SoftmaxFree(problem, point, plain, OwnBlocks.of(problem, point, plain.symmetry, block), pairs, size)
    return SoftmaxFree(problem, point, plain, shared_sketch(problem, point, plain, size), pairs, size)


def rescued(problem: Problem, model: HessianFree, point: Point) -> HessianFree | None:
    """For a slow fit with columns whose curvature dwarfs their penalty. None if it has none, or no room for them."""
    if not (problem.penalty.is_smooth and very_heavy(problem, point, 1).size and _has_room(problem)):
        return None

    def block(view: Problem, outlined: Point) -> Preconditioner:
        return Bordered.of(view, outlined, careful_border(view, outlined) or least_border(view, outlined))

    plain = ClassDiagonal.of(problem, point)
    return SoftmaxFree(problem, point, plain, OwnBlocks.of(problem, point, plain.symmetry, block), model.pairs)


def _fall(model: HessianFree, point: Point) -> float:
    return 1 - point.value / model.first_value


def _has_own_blocks(problem: Problem, steps: int) -> bool:
    if problem.is_sparse:
        return _has_room(problem)
    is_tried = problem.free.depth <= _MANY_CLASSES or steps >= LONGEST_SPELL
    return is_tried and _has_room(problem, problem.data.width**2 // 2)  # a sketch is float32


def _has_room(problem: Problem, cells: int = 0) -> bool:
    """For every row's probabilities, and so many more cells for each class."""
    totals = problem.data.totals
    return problem.free.depth * (totals.n_rows + cells) <= max(_MOST_MEMORY * totals.stored, _LITTLE_MEMORY)


def _affordable(problem: Problem, model: HessianFree, steps: int, steps_left: float) -> int:
    """The size of the best preconditioner that the steps ahead repay, or 0."""
    if not (problem.penalty.ensures_optimum and problem.penalty.is_smooth):
        return 0
    is_early = steps < _REVIEWS[1]
    if not (problem.is_sparse or model.size or steps >= _REVIEWS[-1] or model.scale < _CORRELATED):
        return 0
    # The first steps remove what all columns share, so they say nothing of how correlated ones will converge.
    forecast = math.inf if is_early else _OPTIMISM * steps_left
    ahead, depth = min(forecast, max(_LEAST_FORESIGHT, _FORESIGHT * steps)), problem.free.depth
    if not _has_own_blocks(problem, steps):
        return 0 if problem.is_sparse else preconditioning.sketch_rows(problem, ahead)
    if problem.is_sparse:
        return preconditioning.border_size(problem, ahead, _BORDER_DISCOUNT * problem.pass_cost / depth)
    most = problem.data.width * (_ROWS_PER_TERM + _MORE_PER_STEP * steps)
    return min(preconditioning.sketch_rows(problem, ahead / depth), int(most))
