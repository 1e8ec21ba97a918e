"""Deciding whether some direction puts rows on their own side of a hyperplane and none on the wrong one.

Sign each row by its outcome; its margin is then its product with a direction. By Gordan's theorem, either some
direction gives every row a positive margin, or a positive combination of rows is zero. Non-negative least squares
(Lawson and Hanson 1974) finds whichever exists. Rows in such a combination are *tied*, as the classes overlap there:
every separating direction leaves them at zero. So the search goes on among the directions that do, until none is left
or one separates all the untied rows. Only a few rows are examined at a time, and passes over all of them bring in those
that disagree.

A "row" here is one of the family's `Comparisons`, such as a row's own class against one rival.
"""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

import numpy as np
from scipy.linalg import lstsq, qr, svd

from ..._design.dataset import Part
from ..._errors import ConvergenceError, advice, option
from ..._optimize.problem import Problem
from ...backends.arrays import Array
from ..rank import Coordinates
from ..room import CELL_COST, Budget, too_costly
from . import alternatives
from .alternatives import UnitRows

# A row this close to a subspace, relative to its length, lies in it. Rank is judged ten times finer,
# so that a row once tied stays tied.
_TIED, _RANK = 1e-9, 1e-10
_TIE_ROUNDING = 1e-15  # over the ties' least singular value, this is the error in the directions that they leave
_MOST_NOISE = 1e-5  # a column with a greater part in those directions is never set aside
# A gap thinner than this share of the rows' lengths may be their rounding.
_THINNEST_GAP = 1e-12
# A row with a smaller share than this in a combination may be there by rounding. If not, a later round ties it.
_SURE_SHARE = 1e-3
_QUICK_ACTIVE_SET = 2e8  # work; with less, non-negative least squares is quicker than an interior point
_MOST_WORK = 1e11  # a safeguard of a few seconds, for the search that `room.py` could not foresee
_HANDLINGS = 10  # of each cell of the rows, in a round
_LARGE_BASIS = 50_000  # cells, from which it pays to skip its zeros
_SLIGHT_ANGLE = 1e-4  # a singular value under this may be the basis's own error
# A margin of 1, but for rounding: as solved for, as checked on the rows that are fetched, and as they are fetched.
# Each is looser than the last, so that no row is fetched for ever.
_SOLVED, _CHECKED, _FETCHED = 0.999, 0.995, 0.99
_BINDING = 1.5  # a row with a wider margin is forgotten, as it will hardly bind the next direction
_FORGETFUL_ROUNDS = 20  # in a thin gap, rounding can bring forgotten rows back in turn for ever
_WIDENINGS, _WIDENING = 4, 1e3  # so many times, by so much, which is down to _THINNEST_GAP
# Rows fetched in a round: enough to pin down all the directions that are left, and a few from every part.
_FEWEST_FETCHED, _FETCHED_PER_DIRECTION, _FETCHED_PER_PART = 256, 3, 8
SEPARATED = 0.5  # the margins of a separating direction are 0, or 1 and more
MOST_ROUNDS = 500  # only a safeguard: each round ties rows or brings in new ones


class Separation(NamedTuple):
    """Vectors here are entries of the problem's ``x``."""

    direction: Array  # gives the separated rows margins of at least 1, and all others 0
    directions: Array  # columns that span the directions which leave the other rows alone
    scale: Array  # of each column
    nearest: Array  # signed, standardised rows that lie nearest the hyperplane
    work: float  # that the search took


def find_separation(problem: Problem, guess: Array, scale: Array, within: Array | None = None) -> Separation | None:
    """The widest-margin direction that separates as many rows as can be, or None if no row can.

    ``within`` has columns that are known to span all separating directions.
    """
    coordinates = Coordinates.of(problem, scale)
    cone = Cone(np.eye(scale.size) if within is None else coordinates.from_x(within))
    if not cone.basis.size:
        return None
    rows, work = _fetch(problem, coordinates, guess, cone, nearest=True), Budget(problem, _MOST_WORK)
    for done in range(MOST_ROUNDS):
        cone.add(rows, work, may_forget=done < _FORGETFUL_ROUNDS)
        if not cone.basis.size:
            return None
        if not len(rows := short_rows(problem, coordinates, cone.direction, cone)):
            if not cone.direction.any():
                return None
            direction, directions = coordinates.to_x(cone.direction), coordinates.to_x(cone.basis)
            return Separation(direction, directions, scale, cone.rows, work.spent)
    raise undecided()


def undecided() -> ConvergenceError:
    penalty = advice("ridge", f"a penalty such as {option('alpha', 1e-4)}")
    return ConvergenceError(f"whether the classes are separated could not be decided; use {penalty}")


def short_rows(problem: Problem, coordinates: Coordinates, direction: Array, cone: Cone) -> Array:
    """Some of the untied rows to which a standardised direction gives a margin under 1."""
    rows = _fetch(problem, coordinates, coordinates.to_x(direction), cone, nearest=False)
    rows = rows[rows @ direction < _CHECKED]
    return np.asarray(rows[cone.is_untied(rows)])


class Cone:
    """What the rows seen so far allow, in standardised coordinates.

    A column that no direction left involves is set aside exactly. However far out a row lies in it,
    that neither adds to the row's length nor magnifies the rounding of the basis.
    """

    def __init__(self, directions: Array) -> None:
        size, count = directions.shape
        turned = np.eye(size) if count == size else np.linalg.qr(directions, mode="complete")[0]
        self.direction, self.rows, self._ties = np.zeros(size), np.empty((0, size)), turned[:, count:].T
        self._noise = _RANK  # in the basis
        self._narrow_to(turned[:, :count])

    def _narrow_to(self, basis: Array) -> None:
        self._involved = np.linalg.norm(basis, axis=1) > self._noise
        self.basis = self._for_products = basis * self._involved[:, None]
        if basis.size > _LARGE_BASIS and (is_cell := np.abs(self.basis) > _TIE_ROUNDING).mean() < 1 / CELL_COST:
            from scipy.sparse import csc_array

            self._for_products = csc_array(self.basis * is_cell)

    def project(self, rows: Array) -> Array:
        """The rows' coordinates in the basis."""
        return np.asarray(rows @ self._for_products)

    def _lengths(self, rows: Array) -> Array:
        return np.asarray(np.sqrt(np.einsum("ij,ij,j->i", rows, rows, 1.0 * self._involved)))

    def is_untied(self, rows: Array) -> Array:
        return np.asarray(np.linalg.norm(self.project(rows), axis=1) > _TIED * self._lengths(rows))

    def add(self, rows: Array, work: Budget, may_forget: bool) -> None:
        rows = np.vstack([self.rows, rows])
        rows = rows[list({row.tobytes(): place for place, row in enumerate(rows)}.values())]
        self.direction = np.zeros(len(self.basis))
        for _ in range(len(rows) + 1):  # each round but the last ties a row
            if not len(rows := rows[self.is_untied(rows)]):
                break
            if work.is_spent:
                raise too_costly(f"The classes may be separated in {self.basis.shape[1]:,} directions")
            work.spend(_HANDLINGS * CELL_COST * rows.size)
            direction, tied = widest_margin(self.project(rows), self._lengths(rows), work)
            if direction is not None:
                self.direction = self.basis @ direction
                break
            if not tied.any():
                raise undecided()
            self._tie(rows[tied])
            rows = rows[~tied]
        self.rows = rows[rows @ self.direction < _BINDING] if may_forget else rows

    def _tie(self, rows: Array) -> None:
        rows = rows * self._involved / self._lengths(rows)[:, None]
        self._ties = np.vstack([self._ties, rows])
        is_met = (seen := self.project(rows)).any(axis=0)  # the other directions stay as they are, and so stay sparse
        sizes, left = _null_space(seen[:, is_met])
        if ((sizes > _RANK) & (sizes < _SLIGHT_ANGLE)).any():  # start afresh from every tie
            sizes, left = _null_space(self._ties[:, self._involved])
            error = sizes[sizes <= _RANK].max(initial=_TIE_ROUNDING)  # by which the ties fail to cancel
            self._noise = max(self._noise, min(error / sizes[sizes > _RANK].min(), _MOST_NOISE))
            self._narrow_to(np.eye(len(self.basis))[:, self._involved] @ left)
        else:
            self._narrow_to(np.hstack([self.basis[:, ~is_met], self.basis[:, is_met] @ left]))


def _null_space(rows: Array) -> tuple[Array, Array]:
    """The singular values of some unit rows, and orthonormal columns that span the directions which move none."""
    _, sizes, turned = svd(np.linalg.qr(rows, mode="r"))
    return sizes, turned[np.count_nonzero(sizes > _RANK) :].T


def widest_margin(rows: Array, whole_lengths: Array, work: Budget) -> tuple[Array | None, Array]:
    """The shortest direction with every margin at least 1; or else a mask of rows that tie each other.

    The rows are projections, whose rounding goes by the ``whole_lengths`` that they had before.
    """
    cost = alternatives.cost(*rows.shape)
    with suppress(ConvergenceError):  # its weights overflowed
        if cost > _QUICK_ACTIVE_SET and (found := _by_interior_point(rows, whole_lengths, work)):
            return found
    if cost > alternatives.LONGEST_CALL:
        raise undecided()
    work.spend(cost / 2)
    return _by_active_set(rows, whole_lengths)


def _by_interior_point(rows: Array, whole_lengths: Array, work: Budget) -> tuple[Array | None, Array] | None:
    """None if neither answer passes its check."""
    unit = UnitRows(rows, work)
    if (shares := unit.ties()) is not None:
        # No separating direction gives a row a greater margin than what is left of the combination, over its share.
        contributions = shares * whole_lengths
        left = np.linalg.norm(shares @ rows) + _TIE_ROUNDING * np.linalg.norm(contributions)
        if (is_tied := _TIED * contributions > left).any():
            return None, is_tied
    direction = unit.widest_margin()
    return (direction, np.zeros(len(rows), bool)) if (rows @ direction).min() > _SOLVED else None


def _by_active_set(rows: Array, whole_lengths: Array) -> tuple[Array | None, Array]:
    stretch, lengths = np.eye(rows.shape[1]), np.linalg.norm(rows, axis=1)
    for _ in range(_WIDENINGS):
        # The nearest point to the origin in the rows' convex hull, by Lawson and Hanson's reduction.
        seen = rows @ stretch
        system = np.vstack([seen.T, np.ones(len(rows))])
        norms = np.linalg.norm(system, axis=0)
        shares = alternatives.non_negative_fit(system / norms, np.r_[np.zeros(len(system) - 1), 1.0]) / norms
        contributions = shares * lengths
        if np.linalg.norm(shares @ rows) <= _THINNEST_GAP * (shares @ whole_lengths):
            break
        direction = stretch @ lstsq(seen[shares > 0], np.ones(np.count_nonzero(shares)), lapack_driver="gelsy")[0]
        if (rows @ direction).min() > _SOLVED:
            return direction, shares > 0
        # The gap is too thin for the squared distances that least squares compares. Widen it and look again.
        across = shares @ seen / np.linalg.norm(shares @ seen)
        stretch = stretch + _WIDENING * np.outer(stretch @ across, across)
    return None, contributions > _SURE_SHARE * contributions.max()


def margins(eta: Array, low: Array, high: Array) -> Array:
    """The signed linear predictors, given the rows' `Comparisons.sides`. A row on both is on the wrong side for one."""
    return np.asarray(np.minimum(np.where(high, eta, np.inf), np.where(low, -eta, np.inf)))


def _fetch(problem: Problem, coordinates: Coordinates, direction: Array, cone: Cone, nearest: bool) -> Array:
    """Signed, standardised, untied rows: those nearest the hyperplane, or else those short of a margin of 1."""
    witness = coordinates.to_x(cone.basis @ np.random.default_rng(0).standard_normal(cone.basis.shape[1]))
    count = max(_FEWEST_FETCHED, _FETCHED_PER_DIRECTION * cone.basis.shape[1]) // len(problem.data.parts)
    arguments = (problem.free.expand(direction), problem.free.expand(witness), count + _FETCHED_PER_PART, nearest)
    return coordinates.rows(problem.free.gather(np.vstack(list(problem.data.map(_pick, *arguments))).T).T)


def _pick(part: Part, direction: Array, witness: Array, count: int, nearest: bool) -> Array:
    (low, high), eta = part.comparisons.sides(), part.comparisons.moves(direction)
    rows = np.flatnonzero((np.abs(part.comparisons.moves(witness)) > _TIED) & (low | high))
    if nearest:
        rows = rows[_extremes(np.abs(eta[rows]), count)]
    else:
        signed = margins(eta[rows], low[rows], high[rows])
        rows = rows[signed < _FETCHED][_extremes(signed[signed < _FETCHED], count)]
    cells = part.comparisons.cells(rows)
    return np.vstack([cells[high[rows]], -cells[low[rows]]])


def _extremes(values: Array, count: int) -> Array:
    """The smallest values, and as many again from all over, since the smallest are often all alike."""
    if values.size <= 2 * count:
        return np.arange(values.size)
    return np.union1d(np.argpartition(values, count)[:count], np.linspace(0, values.size - 1, count).astype(int))


def without_separated_rows(part: Part, direction: Array) -> Part:
    return part.comparisons.keeping(np.abs(part.comparisons.moves(direction)) < SEPARATED)


def shortfall(part: Part, candidate: Array, widest: Array) -> float:
    """The multiple of a separating direction that, added to ``candidate``, keeps its rows on their own side."""
    low, high = part.comparisons.sides()
    room = part.comparisons.moves(widest)
    is_separated = (low | high) & (np.abs(room) > SEPARATED)
    return -float((part.comparisons.moves(candidate)[is_separated] / room[is_separated]).min(initial=0.0))


def redundant_entries(separation: Separation, slopes: slice, held_intercepts: int) -> Array:
    """Entries of ``x``, among its ``slopes``, to hold at zero so that the overlapping rows determine all the others."""
    if not (count := separation.directions.shape[1] - held_intercepts):
        return np.empty(0, int)
    standardised = (separation.directions * separation.scale[:, None])[slopes]
    involved = np.flatnonzero(standardised.any(axis=1))
    if involved.size > count:
        involved = involved[qr(standardised[involved].T, mode="r", pivoting=True)[1][:count]]
    return np.asarray(slopes.start + involved)


# One direction for a separation that was found in two stages.
#
# The second stage separates some rows that the first left tied, but it may throw a far-out row that the first separated
# to the wrong side. The first direction must then be lengthened, often by a factor of 1e12, and its errors with it.

_SPARE = 1.01  # times the least length, to be clear of the far-out row's rounding
_STRAY = 0.05  # a tied row's margin past which it is corrected
_CORRECTIONS, _MOST_STRAYS = 6, 512  # rounds, and the rows that each fetches from a part


def joined(problem: Problem, first: Separation, direction: Array, directions: Array) -> Separation | None:
    """With the second stage's ``direction`` among its ``directions``. None if float64 can hold no such thing."""
    second, sorter = problem.free.expand(direction), problem.free.expand(first.direction)
    length = 1 + _SPARE * max(problem.data.map(shortfall, second, sorter))
    both = direction + _corrected(problem, first, length * first.direction)
    if any(problem.data.map(_disagrees, problem.free.expand(both), sorter, second)):
        return None
    return first._replace(direction=both, directions=np.c_[first.directions, directions])


def _corrected(problem: Problem, first: Separation, long: Array) -> Array:
    """With the least change that returns the overlapping rows to zero."""
    rows, is_involved = np.empty((0, long.size)), first.directions.any(axis=1)
    for _ in range(_CORRECTIONS):
        strays = np.vstack(list(problem.data.map(_strays, *map(problem.free.expand, (long, first.direction)))))
        if not len(strays):
            break
        rows = np.vstack([rows, problem.free.gather(strays.T).T])
        change = lstsq((rows / first.scale)[:, is_involved], rows @ long, _RANK)[0]
        long[is_involved] -= change / first.scale[is_involved]
    return long


def _is_tied(part: Part, theta: Array) -> Array:
    return np.asarray(np.logical_or(*part.comparisons.sides()) & (np.abs(part.comparisons.moves(theta)) < SEPARATED))


def _strays(part: Part, long: Array, sorter: Array) -> Array:
    is_stray = _is_tied(part, sorter) & (np.abs(part.comparisons.moves(long)) > _STRAY)
    return part.comparisons.cells(np.flatnonzero(is_stray)[:_MOST_STRAYS])


def _disagrees(part: Part, both: Array, first: Array, second: Array) -> bool:
    return bool((_is_tied(part, both) != (_is_tied(part, first) & _is_tied(part, second))).any())
