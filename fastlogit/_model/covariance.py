"""A model's covariance as it is kept, and the distributions that give its p-values and confidence limits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple, TypeAlias

import numpy as np

from .._optimize.cholesky import pivoted_root
from .._options import require_number
from ..backends.arrays import Array


class Student(NamedTuple):
    """Student's t, stretched. Each field is one number, or one for each estimate. Where either is NaN it has no say."""

    freedom: Array | float
    scale: Array | float = 1.0


#: Of several, the one with the widest tail counts. With none, the normal distribution does.
Tails: TypeAlias = Sequence[Student] | None


def normal_quantile(level: float) -> float:
    """The half-width of a central interval, in standard deviations."""
    from scipy.special import ndtri

    require_number("level", level, 0, 1, inclusive=False)
    return float(-ndtri((1 - level) / 2))


def critical_values(level: float, tails: Tails) -> Array | float:
    """The half-widths of central intervals, in standard errors. With no degrees of freedom they are NaN."""
    from scipy.special import stdtrit

    normal = normal_quantile(level)
    return reduce(np.fmax, (-stdtrit(one.freedom, (1 - level) / 2) * one.scale for one in tails)) if tails else normal


def p_values(z: Array, tails: Tails) -> Array:
    from scipy.special import ndtr, stdtr

    if not tails:
        return np.asarray(2 * ndtr(-np.abs(z)))
    return np.asarray(2 * reduce(np.fmax, (stdtr(one.freedom, -np.abs(z) / one.scale) for one in tails)))


def wald_columns(estimate: Array, stderr: Array, level: float, tails: Tails) -> dict[str, Array]:
    with np.errstate(all="ignore"):
        z, half_width = estimate / stderr, critical_values(level, tails) * stderr
        limits = {"lower": estimate - half_width, "upper": estimate + half_width}
        return {"stderr": stderr, "z": z, "p": p_values(z, tails), **limits}


def hotelling_p(squares: Array, n_tested: int, freedom: float) -> float:
    """For a covariance that was estimated on so many degrees of freedom: Rao's (1948) form of Hotelling's test.

    ``squares`` are what each coefficient in turn adds to the Wald statistic, and the last few are the ones tested.
    """
    from scipy.special import fdtrc

    spare, adjusted_for = freedom - squares.size + 1, squares[:-n_tested].sum()
    if not spare > 0:
        return np.nan
    return float(fdtrc(n_tested, spare, spare / n_tested * squares[-n_tested:].sum() / (freedom + adjusted_for)))


# How far a cluster-robust variance can be trusted, for any combination of the coefficients.
#
# With few clusters that variance is noisy. It is also too small, as the fit has bent towards each cluster. Both are
# worse for a combination that few of the clusters inform. Following Bell and McCaffrey (2002), both are worked out as
# if the rows were independent: the variance is rescaled to be unbiased, and is given Satterthwaite's degrees of
# freedom. Clusters that are all alike get no rescaling, and one degree fewer than their number.

_FULL_LEVERAGE = 1 - 1e-4  # only one cluster informs such an axis, so no residual shows its variance
_MOST_UNSEEN = 0.5  # share of a combination's variance that may lie along such axes
# With so many degrees of freedom for each coefficient tested, and so little bias, the correction would move a 5% level
# by about one point. It is then left out, and the result is the usual one that other programs give.
_AMPLE_FREEDOM, _SLIGHT_BIAS = 50, 0.95
# A survey's tests have their own degrees of freedom, on which published results rest. They are kept unless a test at
# the 5% level would reject more often than this. Real samples of 15 unequal clusters seldom come above 13%.
_MOST_SURVEY_REJECTIONS = 0.15


class Clustering(NamedTuple):
    """One estimate of the covariance, ``root @ meat @ root.T``. It holds sums over clusters, and nothing of any one.

    The columns of ``root`` are *axes*, along which the classical covariance is the identity. A combination's *moves*
    are its products with them.
    """

    n_clusters: int
    root: Array
    meat: Array
    # With A a cluster's share of the Hessian, these are sums over the clusters. Without them all count as alike.
    leverage: Array | None = None  # the diagonal of A @ A
    overlap: Array | None = None  # what gives (c @ A @ c)^2 from the squares of c

    @property
    def n_unseen(self) -> int:
        """The axes that one cluster alone informs."""
        return 0 if self.leverage is None else int(np.count_nonzero(self.leverage >= _FULL_LEVERAGE))

    def variances(self, moves: Array) -> Array:
        return np.asarray(np.einsum("...r,...r->...", moves @ self.meat, moves))

    def reliability(
        self, squares: Array, design_freedom: int | None, n_tested: int = 1
    ) -> tuple[Array | float, Array | float]:
        """The variance's expected share of the true one, or NaN if it shows too little, and its degrees of freedom.

        ``squares`` are those of the moves, and for a joint test their sums over an orthonormal basis.
        ``design_freedom`` is a survey's.
        """
        if self.leverage is None or self.overlap is None:
            return 1.0, self.n_clusters - 1.0
        seen = squares * (self.leverage < _FULL_LEVERAGE)
        total, total_seen, left = squares.sum(axis=-1), seen.sum(axis=-1), seen @ (1 - self.leverage)
        with np.errstate(all="ignore"):
            bias = np.where(total_seen < (1 - _MOST_UNSEEN) * total, np.nan, left / total)
            freedom = left * total_seen / np.einsum("...r,...r->...", seen @ self.overlap, seen)
        most = self.n_clusters - 1
        bias, freedom = bias * self.n_clusters / most, np.clip(freedom, 1, most)
        if design_freedom is not None:
            return _in_a_survey(bias, freedom, design_freedom)
        is_ample = (freedom >= _AMPLE_FREEDOM * n_tested) & (bias >= _SLIGHT_BIAS)
        return np.where(is_ample, 1.0, bias), np.where(is_ample, most, freedom)


def _in_a_survey(bias: Array, freedom: Array, design_freedom: int) -> tuple[Array, Array]:
    rejections = p_values(critical_values(0.95, [Student(design_freedom)]) * np.sqrt(bias), [Student(freedom)])
    is_kept = rejections <= _MOST_SURVEY_REJECTIONS
    return np.where(is_kept, 1.0, bias), np.where(is_kept, design_freedom, np.minimum(freedom, design_freedom))


def each_way(clusterings: Sequence[Clustering], moves: Array) -> Iterator[tuple[Clustering, Array]]:
    """``moves`` has the axes of each in turn."""
    return zip(clusterings, np.split(moves, len(clusterings), axis=-1), strict=True)


def is_beyond_telling(clusterings: Sequence[Clustering], biases: Sequence[Array | float]) -> Array:
    """A mask of the estimates that rest on one cluster, given each way's `Clustering.reliability`.

    Where every cluster of one way has an effect of its own, those effects are fixed, and the other way can judge them.
    """
    pairs = zip(clusterings[:2], biases, strict=False)
    ways = [(np.isnan(bias), one.n_unseen >= one.n_clusters - 1) for one, bias in pairs]
    unexcused = [is_unseen for is_unseen, is_fixed in ways if not is_fixed]
    return np.asarray(reduce(np.logical_or, unexcused, reduce(np.logical_and, (is_unseen for is_unseen, _ in ways))))


def clustered_errors(
    clusterings: Sequence[Clustering], moves: Array, design_freedom: int | None
) -> tuple[Array, list[Student]]:
    """The largest of the standard errors (MacKinnon, Nielsen and Webb 2024), and a distribution for each way."""
    ways = [
        (one.variances(own), *one.reliability(np.square(own), design_freedom))
        for one, own in each_way(clusterings, moves)
    ]
    largest = np.max([variances for variances, _, _ in ways], axis=0, initial=0.0)
    known = np.where(is_beyond_telling(clusterings, [bias for _, bias, _ in ways]), np.nan, largest)
    with np.errstate(all="ignore"):
        tails = [Student(freedom, np.sqrt(variances / known / bias)) for variances, bias, freedom in ways]
    # What no coefficient moves has an error of zero, and so limits of no width.
    return np.sqrt(largest), [*tails, Student(1.0, np.where(moves.any(axis=-1), np.nan, 1.0))]


# Up to so many coefficients, a fit's own root of the covariance is kept beside it. Past that, only if it is needed.
_MOST_ROOTED = 500
# Where a coefficient has under this share of its variance given the others, as beside powers of a year, the variance of
# a prediction cancels to under half its digits. A root loses half as many.
_FRAGILE = 1e-8


class PackedCovariance(NamedTuple):
    size: int  # of the whole matrix
    places: Array  # of the coefficients that have a variance, ascending
    cells: Array  # their rows and columns
    exact_root: Array | None = None  # times its transpose, it gives the cells
    #: For few clusters, their one estimate. For two ways of clustering, each way's and then that of both.
    clusterings: tuple[Clustering, ...] = ()

    @classmethod
    def of(cls, matrix: Array) -> PackedCovariance:
        places = np.flatnonzero(~np.isnan(matrix).all(axis=1))
        return cls(len(matrix), places, matrix[np.ix_(places, places)])

    @classmethod
    def of_root(cls, size: int, places: Array, root: Array) -> PackedCovariance:
        packed = cls(size, places, root @ root.T, root)
        is_kept = max(root.shape) <= _MOST_ROOTED or packed.needs_exact_root
        return packed if is_kept else packed._replace(exact_root=None)

    def axes(self) -> Array:
        """A row for each of the `places`: those of each clustering in turn, or else the `root`."""
        return np.hstack([one.root for one in self.clusterings]) if self.clusterings else self.root()

    def variances(self) -> Array:
        variances = np.full(self.size, np.nan)
        variances[self.places] = self.cells.diagonal()
        return variances

    @property
    def needs_exact_root(self) -> bool:
        return self.exact_root is not None and self.root() is self.exact_root

    def root(self) -> Array:
        """A row for each of the `places`. It is the `exact_root` itself only if the cells will not do."""
        if not self.places.size:
            return self.cells
        stderr = np.sqrt(np.maximum(self.cells.diagonal(), 0))
        units = np.where(stderr > 0, stderr, 1.0)
        root, pivots = pivoted_root(self.cells / units / units[:, None])
        if self.exact_root is not None and (pivots.size < units.size or pivots.min() < _FRAGILE):
            return self.exact_root
        return np.asarray(root * units[:, None])

    def unpacked(self) -> Array:
        """Read-only. It takes memory of its own only if some cells are NaN and some are not."""
        if not self.places.size:
            return np.broadcast_to(np.nan, (self.size, self.size))
        if self.places.size == self.size:
            matrix = self.cells.view()
        else:
            matrix = np.full((self.size, self.size), np.nan)
            matrix[np.ix_(self.places, self.places)] = self.cells
        matrix.flags.writeable = False
        return matrix
