"""What a fit without a penalty may cost. One that cannot be afforded is refused before time and memory are spent."""

from __future__ import annotations

import numpy as np

from .._design.dataset import Part
from .._errors import TooManyTerms, counted, option
from .._optimize.plan import WIDEST_HESSIAN
from .._optimize.problem import Problem
from ..backends.arrays import Array
from .rank import is_wide

# Work is in multiply-adds at the speed of a matrix product, of which a core does some 2e10 in a second.
CELL_COST = 25  # of handling one cell of an array, or of a multiply-add outside a matrix product
_SMALL_TABLE = 6000  # rows. Up to here a fit should take seconds, and longer data may take longer in proportion


def allowance(problem: Problem) -> float:
    """How many times a small table's work this problem may take."""
    return max(1.0, problem.data.totals.n_rows / _SMALL_TABLE)


class Budget:
    def __init__(self, problem: Problem, for_small_table: float, spent: float = 0.0) -> None:
        self._limit, self.spent = for_small_table * allowance(problem), spent

    def spend(self, amount: float) -> None:
        self.spent += amount

    @property
    def is_spent(self) -> bool:
        return self.spent >= self._limit


def too_costly(finding: str) -> TooManyTerms:
    remedy = f"Add a penalty such as {option('alpha', 1e-4)}, or merge rare levels and classes, or drop their columns."
    return TooManyTerms(f"{finding}, and working out which estimates are infinite would take too long. {remedy}")


# With so few, any number of terms is judged in seconds. The time grows as the cube of the rows, and the verdict is
# nearly always to add a penalty, so with more that is said at once.
_FEW_ROWS = 1000
_WIDEST_SEARCH = 1400  # directions that may separate a small table: a few seconds' work, which grows as their cube
# Separation takes several fits. With so many coefficients, and so few rows for each, they too take over a few seconds.
_MANY_COEFFICIENTS, _FEW_ROWS_EACH = 2200, 3
_TOO_FEW_EACH = 1.5  # observations. With under 2, a hyperplane separates even random labels


def require_room(problem: Problem) -> None:
    has_few_rows = is_wide(problem) and problem.data.totals.n_rows <= _FEW_ROWS
    if problem.data.width > WIDEST_HESSIAN and not has_few_rows:
        raise TooManyTerms(
            f"X has {counted(problem.data.width - 1, 'term')}, and a fit without a penalty needs a square matrix "
            f"(the limit is {WIDEST_HESSIAN - 1:,} terms, or any number with at most {_FEW_ROWS:,} rows); "
            f"add a penalty such as {option('alpha', 1e-4)}, which needs none"
        )
    if (size := _most_coefficients(problem)) > WIDEST_HESSIAN:
        raise TooManyTerms(
            f"{problem.data.family.n_classes:,} classes make {size:,} coefficients, and a fit without a penalty "
            f"needs a square matrix of that size (the limit is {WIDEST_HESSIAN:,}); add a penalty such as "
            f"{option('alpha', 1e-4)}, which needs none"
        )


def require_little_separation(problem: Problem) -> None:
    """Single columns often show, for one pass, that the search for separation would be refused after the fit."""
    if (size := _most_coefficients(problem)) <= (widest := _widest_search(problem)):
        return
    totals, count = problem.data.totals, min(_plainly_separating(problem), size)
    crowding = f"{size:,} coefficients for {counted(totals.n_rows, 'row')}"
    if count > widest or (count and size > max(_MANY_COEFFICIENTS, totals.n_rows / _FEW_ROWS_EACH)):
        raise too_costly(f"Some levels or terms lack a class, which separates the classes. There are {crowding}")
    if size > max(_MANY_COEFFICIENTS, max(totals.n_rows, totals.weight) / _TOO_FEW_EACH):
        raise too_costly(f"With {crowding} the classes are almost surely separated")


def require_narrow_search(problem: Problem, directions: int) -> None:
    if directions > _widest_search(problem):
        raise too_costly(f"The classes may be separated in {directions:,} directions")


def _widest_search(problem: Problem) -> float:
    return float(_WIDEST_SEARCH * allowance(problem) ** (1 / 3))


def _most_coefficients(problem: Problem) -> int:
    """That can be independent."""
    width = problem.free.by_column.size
    return (min(width, problem.data.totals.n_rows) if is_wide(problem) else width) * (problem.data.family.n_classes - 1)


def _plainly_separating(problem: Problem) -> int:
    """The pairs of an outcome and a column of one sign that is zero in all that outcome's rows."""
    problem.data.require_finite()
    has_sign = problem.data.add_up(_signs_by_outcome)[:, problem.free.by_column.columns] > 0
    is_one_sided = has_sign.any(axis=2).sum(axis=0) == 1
    return int(np.count_nonzero(~has_sign.any(axis=0)[is_one_sided]))


def _signs_by_outcome(part: Part) -> Array:
    """The rows that are negative and positive, for each column and each outcome."""
    weighty, counts = part.rows.weights() > 0, np.zeros((2, part.rows.design.width, part.family.n_classes))
    for run, matrix in part.runs(counts.shape[2]):
        masks = 1.0 * (np.transpose(part.comparisons.outcomes(run)) & weighty[run, None])
        counts[0] += matrix.mapped(lambda cells: 1.0 * (cells < 0)).transposed_times(masks)
        counts[1] += matrix.mapped(lambda cells: 1.0 * (cells > 0)).transposed_times(masks)
    return counts
