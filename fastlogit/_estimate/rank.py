"""Finding the terms that earlier terms determine, however wide the data is and however far out some rows lie."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from .._design.dataset import Dataset, Part
from .._design.free import Free
from .._optimize.cholesky import Cholesky
from .._optimize.problem import Problem
from ..backends.arrays import Array

# Problems with more terms than rows.
#
# No more terms than rows can be independent. So the work is done on a copy of those few columns, and needs no square
# matrix of them all. The copy has the same ``x``, so whatever is found there holds for the problem itself.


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
    return Free.of_columns(np.union1d(0, problem.free.columns), problem.data.width, problem.data.n_predictors).indices


_ENOUGH_FOR_A_MEDIAN = 5  # values; two of them may be far out
_BULK = 3  # typical distances hold about as many values as a standard deviation or two
# Rows are evened out only for a column whose standard deviation is this many times its typical distance.
_FAR_OUT = 10
# The intercept's column is stretched, so that widening the margin hardly weighs where the hyperplane lies.
INTERCEPT_STRETCH = 10.0
_RAREST = 1e-5  # of its typical distance, the least scale of a column; with less it would drown the rest of its rows
# What only rows with this share of a heavy weight tell apart is lost in the rounding of the others' sums.
# That weight is a quantile, so that a few enormous ones leave the rest their say.
_WEIGHTLESS, _HEAVY = 1e-13, 0.9
_OFF_CENTRE = 0.1  # a column's spread as a share of its size, under which it is much like a constant
_ROUNDING = 1e-12  # of the terms that cancel; what is left of them is then nothing


class Coordinates(NamedTuple):
    """Standardised coordinates for rows and directions.

    With no intercept, columns cannot be centred, so a year, its square and a constant all point one way.
    The most constant of them then stands in for the intercept: multiples of it are taken from the others.
    """

    scale: Array
    pivots: tuple[tuple[int, Array], ...] = ()  # for each linear predictor, that entry and the multiples

    @classmethod
    def of(cls, problem: Problem, scale: Array) -> Coordinates:
        free, coordinates = problem.free, cls(scale)
        if free.has_intercept or not (is_probed := free.columns < problem.data.centrable.stop).any():
            return coordinates
        cells = problem.data.probe()
        for place in np.unique(free.classes[is_probed]):
            entries = np.flatnonzero(is_probed & (free.classes == place))
            coordinates = coordinates._with_pivot(entries, cells[:, free.columns[entries] - 1])
        return coordinates

    def _with_pivot(self, entries: Array, cells: Array) -> Coordinates:
        middle = np.sort(cells, axis=0)[len(cells) // 2]
        spread = np.median(np.abs(cells - middle), axis=0) / np.abs(middle)
        if (shifted := np.flatnonzero(spread < _OFF_CENTRE)).size < 2:
            return self
        pivot = int(shifted[spread[shifted].argmin()])
        shifted, ratios, scale = shifted[shifted != pivot], middle / middle[pivot], self.scale.copy()
        left = _BULK * np.median(np.abs(cells[:, shifted] - np.outer(cells[:, pivot], ratios[shifted])), axis=0)
        moved, multiples = entries[shifted], np.zeros(scale.size)
        multiples[moved], scale[moved] = ratios[shifted], np.where(left > _ROUNDING * scale[moved], left, scale[moved])
        return Coordinates(scale, (*self.pivots, (int(entries[pivot]), multiples)))

    def rows(self, raw: Array) -> Array:
        for pivot, multiples in self.pivots:
            raw = raw - np.outer(raw[:, pivot], multiples)
        return np.asarray(raw / self.scale)

    def to_x(self, directions: Array) -> Array:
        """Of one direction, or of each column of a matrix; and so for `from_x`."""
        x = (directions.T / self.scale).T
        for pivot, multiples in self.pivots:
            x[pivot] -= multiples @ x
            x[pivot] *= np.linalg.norm(x[pivot]) > _ROUNDING * np.linalg.norm(np.abs(multiples) @ np.abs(x))
        return np.asarray(x)

    def from_x(self, x: Array) -> Array:
        directions = x.copy()
        for pivot, multiples in self.pivots:
            directions[pivot] += multiples @ x
        return np.asarray((directions.T * self.scale).T)


def column_scales(problem: Problem) -> Array:
    """For each entry of ``x``, its column's standard deviation, or the spread of its bulk if that is less."""
    typical, deviations = _typical_distances(problem.data), _deviations(problem.data)
    # Light rows separate the classes as surely as heavy ones, so a column that rests on them counts as one observation.
    least_share = max(_RAREST, max(problem.data.totals.weight, problem.data.totals.n_rows) ** -0.5)
    scale = np.clip(deviations, least_share * typical, _BULK * typical) * (deviations > 0)
    scale[0] = 1 / INTERCEPT_STRETCH
    return problem.free.gather_columns(np.where(scale > 0, scale, 1.0))


def evened_out(data: Dataset) -> Dataset | None:
    """With weights under which every row has the same length. None if no row can drown the others as it is."""
    if all(data.map(_is_unweighted)) and not has_far_rows(data):
        return None
    return data.derive(_with_unit_rows, _typical_distances(data), _WEIGHTLESS * max(data.map(_heavy_weight)))


def has_far_rows(data: Dataset) -> bool:
    return bool((_deviations(data) > _FAR_OUT * _typical_distances(data)).any())


def _heavy_weight(part: Part) -> float:
    weight = part.rows.weights()
    return float(np.quantile(weight[weight > 0], _HEAVY, method="lower"))


def _is_unweighted(part: Part) -> bool:
    return part.rows.weight is None or bool(np.isin(part.rows.weight, (0, 1)).all())


def _with_unit_rows(part: Part, typical: Array, least_weight: float) -> Part:
    squared_lengths = np.concatenate([matrix.mapped(np.square) @ typical**-2 for _, matrix in part.runs()])
    return part.reweighted((part.rows.weights() > least_weight) / squared_lengths)


def _deviations(data: Dataset) -> Array:
    return np.asarray(np.sqrt(data.sums_and_squares[1] / data.totals.weight))


def _typical_distances(data: Dataset) -> Array:
    """Of each column's values from its centre, among those that are off it."""
    typical, (sums, squares) = np.ones(data.width), data.sums_and_squares
    is_rare = np.abs(np.abs(sums) - squares) > _ROUNDING * squares  # so far, all but indicators, whose distance is 1
    probed = np.arange(data.width)[data.centrable]
    medians, counts = _positive_medians(np.abs(data.probe() - data.centre[probed]))
    is_seen = counts >= _ENOUGH_FOR_A_MEDIAN
    typical[probed[is_seen]], is_rare[probed[is_seen]] = medians[is_seen], False
    if is_rare.any():  # a few rows say nothing of these, so take the geometric mean of them all
        logarithms, counts = data.add_up(_log_distances, np.flatnonzero(is_rare))[:, 1:]
        typical[is_rare] = np.exp(logarithms / np.maximum(counts, 1))
    return typical


def _positive_medians(distances: Array) -> tuple[Array, Array]:
    """The median of each column's positive values, and their number. The columns are sorted in place."""
    distances.sort(axis=0)
    counts, descending = np.count_nonzero(distances, axis=0), distances[::-1]
    middle = np.take_along_axis(descending, np.array([(counts - 1) // 2, counts // 2]), axis=0)
    return middle.mean(axis=0), counts


def _log_distances(part: Part, columns: Array) -> Array:
    """For the ones and these columns, the sum of the logarithms of the distances, and their number."""
    sums, is_weighty = np.zeros((2, 1 + columns.size)), 1.0 * (part.rows.weights() > 0)
    for run, matrix in part.runs(columns=columns):
        sums[0] += matrix.mapped(_log_size).transposed_times(is_weighty[run])
        sums[1] += matrix.mapped(lambda cells: 1.0 * (cells != 0)).transposed_times(is_weighty[run])
    return sums


def _log_size(values: Array) -> Array:
    return np.asarray(np.log(np.abs(values), out=np.zeros_like(values), where=values != 0))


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
