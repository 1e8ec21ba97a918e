"""The terms that a penalty leaves alone.

A penalty keeps its own terms finite and unique, so only these can be aliased or separate the classes. Their fit
by themselves shows both, whatever the penalty's strength, and leaves a problem that has one finite optimum.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._design.dataset import Dataset
from .._design.free import Free
from .._errors import counted, flag
from .._optimize.costs import WIDEST_HESSIAN
from .._optimize.problem import Problem
from ..backends.arrays import Array
from .estimation import exact_goal
from .maximum import Estimate, maximise
from .separation.search import without_separated_rows


class Unpenalised(NamedTuple):
    alone: Estimate  # of these terms by themselves, most often on a copy of their columns
    free: Free  # the coefficients that it set out with
    columns: Free  # where the coefficients of its design are in the whole one
    remaining: Problem  # the whole one, without aliased terms, separated rows, and terms only they needed
    start: Array  # the remaining problem's best ``x`` while the penalised entries are zero


def fit_unpenalised(problem: Problem, is_penalised: Array) -> Unpenalised:
    """``problem`` has no penalty yet, and ``is_penalised`` is a mask of the entries of its ``x`` that will."""
    restricted = problem.restricted(np.flatnonzero(~is_penalised))
    _require_room(restricted.free)
    compact, width = restricted.compacted(), problem.data.width
    kept = np.arange(width) if compact.data.width == width else np.union1d(0, restricted.free.columns)
    columns, alone = Free.of_columns(kept, width, problem.free.depth), maximise(compact, exact_goal(compact.data))

    is_needed = np.isin(problem.free.indices, columns.indices[alone.problem.free.indices])
    data = problem.data if alone.separation is None else _tied_rows(problem, alone, columns)
    can_move = (is_penalised & bool(data.totals.n_rows)) | is_needed  # with no rows left, the penalty's zeros are best
    remaining = replace(problem, data=data).restricted(np.flatnonzero(can_move))
    start = remaining.from_raw(columns.expand(alone.problem.to_raw(alone.solution.x)))
    return Unpenalised(alone, compact.free, columns, remaining, start)


def _tied_rows(problem: Problem, alone: Estimate, columns: Free) -> Dataset:
    assert alone.separation is not None
    problem.data.require_finite()  # since no later pass would meet a missing value in a separated row
    direction = columns.expand(alone.whole.free.expand(alone.separation.direction))
    tied = problem.data.derive(without_separated_rows, direction)
    return tied.centred() if tied.totals.n_rows and problem.free.has_intercept else tied


def _require_room(free: Free) -> None:
    if (count := free.size - free.n_intercepts) >= WIDEST_HESSIAN:
        raise ValueError(
            f"{flag('penalty_factor')} is 0 for {counted(count, 'term')}, and terms without a penalty need a square "
            f"matrix of that size (the limit is {WIDEST_HESSIAN - 1:,}); give them a small value instead"
        )
