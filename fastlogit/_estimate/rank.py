"""Finding the terms that earlier terms determine."""

from __future__ import annotations

import numpy as np
from scipy.linalg import solve_triangular

from .._design.dataset import Dataset
from .._design.part import Part
from .._optimize.cholesky import Cholesky
from .._optimize.problem import Problem
from ..backends.arrays import Array
from .scales import evened_out
from .wide import is_wide

#: A sum of squares carries errors of a few parts in 1e16. A residual not well clear of that is no residual.
SUM_NOISE = 1e-13
# Likewise each value was rounded before we saw it, in proportion to its size and not to its spread.
_VALUE_NOISE = 1e-29
# With no intercept, columns cannot be centred. A part in 1e10 of their size leaves a linear predictor six digits.
_UNCENTRED_NOISE = 1e-20
_PRECISE_PIVOT = 1e-6  # of the diagonal; a smaller one leaves a null direction under ten digits
_BLOCK = 128  # columns factorised together, enough for BLAS to reach its speed
_LEAST_PANEL = 256  # columns of wide data judged together, so that Python's share of the time stays small


def storage_noise(data: Dataset) -> Array:
    """The sum of squares that rounding alone could give each column."""
    return _VALUE_NOISE * data.totals.weight * data.centre**2


def independent(problem: Problem) -> Array:
    """The entries of ``x`` to keep. Of columns that determine each other, the caller's last goes."""
    free = problem.free
    kept = np.flatnonzero(np.isin(free.columns, free.by_column.columns[_independent_of_one(problem)]))
    if not problem.data.has_offset or free.size == free.by_column.size:
        return kept
    # With classes ruled out of some rows, a column that varies may still say nothing of some class.
    noise = free.gather_columns(storage_noise(problem.data))[kept]
    return np.asarray(kept[independent_columns(problem.data.comparison_gram(free.restricted(kept)), noise)])


def independent_intercepts(problem: Problem) -> Array:
    """A mask. One is lost for each group of classes that no row compares with the reference class's group."""
    count = problem.free.n_intercepts
    if count < 2:
        return np.ones(count, bool)
    evened = problem.data.derive(Part.unweighted)
    return independent_columns(evened.comparison_gram(problem.free.restricted(slice(count))), np.zeros(count))


def _independent_of_one(problem: Problem) -> Array:
    """The same among the columns, as if there were one linear predictor."""
    data, free = problem.data.centred(), problem.free.by_column
    order = free.in_caller_order()
    columns = np.r_[0, free.columns[order][free.slopes]]
    judge = _independent_by_panels if is_wide(problem) else _independent_terms
    kept = judge(data, columns, free.has_intercept)
    # No weights can make dependent columns independent, but one far-out or heavy row can make all look alike.
    # So where two weightings first disagree, the one that keeps the column is right.
    if not kept.all() and (even := evened_out(data)) is not None:
        kept = max(kept, judge(even, columns, free.has_intercept), key=tuple)
    return np.sort(order[kept])


def _independent_by_panels(data: Dataset, columns: Array, has_intercept: bool) -> Array:
    """The same mask as `_independent_terms` gives, from Gram matrices of the columns kept so far and the next few.

    Once as many are kept as there are rows, they determine all the rest.
    """
    n_rows, first = data.totals.n_rows, int(not has_intercept)
    is_blank = (data.sums_and_squares[1] == 0) & (data.centre == 0)  # as are most columns of a few sparse rows
    waiting, kept = columns[~is_blank[columns]][1:], columns[first:1]
    size = max(_LEAST_PANEL, n_rows)
    for start in range(0, waiting.size, size):
        panel = np.r_[0, kept[1 - first :], waiting[start : start + size]]
        ascending, places = np.unique(panel, return_inverse=True)
        kept = panel[first:][_independent_terms(data.select(ascending), places, has_intercept)]
        if kept.size >= n_rows:
            break
    return np.isin(columns[first:], kept)


def _independent_terms(data: Dataset, columns: Array, has_intercept: bool) -> Array:
    """A mask. Columns are always judged beside the constant, which comes first, so that their origin has no say."""
    gram, noise = data.gram()[np.ix_(columns, columns)], storage_noise(data)[columns]
    if has_intercept:
        return independent_columns(gram, noise)
    noise *= _UNCENTRED_NOISE / _VALUE_NOISE
    kept, origin = independent_columns(gram, noise), np.r_[1.0, -data.centre[columns[1:]]]
    kept[_first_to_bring_the_constant(gram, noise + SUM_NOISE * gram.diagonal(), origin, kept)] = True
    return kept[1:]


def _first_to_bring_the_constant(gram: Array, noise: Array, origin: Array, kept: Array) -> Array:
    """Of the columns that the constant and earlier ones determine, the first for which the constant is needed.

    ``origin`` is the row at which every raw column is zero, so a combination's value there is its constant.
    """
    others, basis = np.flatnonzero(~kept), Cholesky(gram[np.ix_(kept, kept)]).inverse_root
    shares, constants = basis.T @ gram[np.ix_(kept, others)], origin[kept] @ basis
    # The sum of squares that is left of each, once the kept columns have done what they can without the constant.
    residuals = (origin[others] - constants @ shares) ** 2 / (constants @ constants)
    return np.asarray(others[residuals > noise[others] + noise[kept] @ (basis @ shares) ** 2][:1])


def null_space(problem: Problem, kept: Array) -> Array | None:
    """For each entry of ``x`` that the kept ones determine, a direction that moves no row.

    None if the kept columns are too nearly collinear for those directions to be precise.
    """
    gram = problem.data.comparison_gram(problem.free)
    directions = np.eye(len(gram))[:, ~kept]
    if kept.any():
        if (factor := _precise_factor(gram[np.ix_(kept, kept)])) is None:
            return None
        directions[kept] = -factor.inverse() @ gram[np.ix_(kept, ~kept)]
    return directions


def has_distinct_columns(problem: Problem) -> bool:
    """If not, a Gram matrix of comparisons may take columns that are only alike for copies."""
    return _precise_factor(problem.free.by_column.gather_square(problem.data.gram())) is not None


def _precise_factor(gram: Array) -> Cholesky | None:
    factor = Cholesky(gram)
    return None if factor.is_ill_conditioned(_PRECISE_PIVOT * gram.diagonal()) else factor


def independent_columns(gram: Array, noise: Array) -> Array:
    """A Cholesky factor from left to right, which skips the columns that add nothing. Returns a mask of the others."""
    # In these units a combination of columns is lost in the noise if its square is under its coefficients'.
    scale = np.sqrt(SUM_NOISE * gram.diagonal() + noise)
    scale[scale == 0] = 1.0
    kept, lower = np.zeros(len(gram), bool), np.zeros((0, 0))
    for start in range(0, len(gram), _BLOCK):
        block = slice(start, start + _BLOCK)
        products = gram[block] / scale / scale[block, None]
        shares = solve_triangular(lower, products[:, kept].T, lower=True, check_finite=False)
        recipes = solve_triangular(lower, shares, lower=True, trans="T", check_finite=False)
        corner = _factorise(np.hstack([-recipes.T, np.eye(len(products))]), products[:, block] - shares.T @ shares)
        kept[block] = new = corner.diagonal() > 0
        if new.any():
            lower = np.block([[lower, np.zeros((len(lower), new.sum()))], [shares.T[new], corner[np.ix_(new, new)]]])
    return kept


def _factorise(residuals: Array, products: Array) -> Array:
    """``residuals`` holds the coefficients of what is left of each column. A skipped one gets zeros."""
    lower = np.zeros(products.shape)
    for column, residual in enumerate(residuals):
        if products[column, column] > residual @ residual:
            length, later = np.sqrt(products[column, column]), slice(column + 1, None)
            lower[column:, column] = products[column:, column] / length
            residuals[later] -= np.outer(lower[later, column], residual / length)
            products[later, later] -= np.outer(lower[later, column], lower[later, column])
    return lower
