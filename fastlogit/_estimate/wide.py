"""Problems with more terms than rows.

No more terms than rows can be independent. So the work is done on a copy of those few columns, and needs no square
matrix of them all. The copy has the same ``x``, so whatever is found there holds for the problem itself.
"""

from __future__ import annotations

import numpy as np

from .._design.free import Free
from .._optimize.problem import Problem
from ..backends.arrays import Array


def is_wide(problem: Problem) -> bool:
    """Only rows with weight count. But where the others are many, a square matrix costs less than a copy of them."""
    totals, width = problem.data.totals, problem.data.width
    return width > totals.n_rows and width**2 > totals.stored


def narrowed(problem: Problem) -> Problem:
    """A wide problem on a copy of its free columns. Any other is left as it is."""
    if not is_wide(problem) or narrowed_indices(problem).size == problem.data.size:
        return problem
    return problem.copied()


def narrowed_indices(problem: Problem) -> Array:
    """The entries of ``theta`` that `narrowed` keeps."""
    if not is_wide(problem):
        return np.arange(problem.data.size)
    return Free.of_columns(np.union1d(0, problem.free.columns), problem.data.width, problem.data.depth).indices
