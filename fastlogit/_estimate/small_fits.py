"""The one entry to the compiled loop, which makes small fits from start to finish.

It proves a fit regular, or leaves it to the general solver. `plan.compiled_rows` says which fits it is given.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from .._design.dataset import Part
from .._optimize.objective import Goal, Meter, Point
from .._optimize.plan import compiled_rows
from .._optimize.problem import Problem
from .._optimize.stopping import Solution
from ..backends.arrays import Array

if TYPE_CHECKING:
    from ..backends.numba_cpu.small_fits import Results

_LEAST_SPREAD = 1e-10  # of a column's size. One that varies less may vary by rounding alone, which `rank` must judge


class SmallFits:
    """Fits of the same columns, which are (columns, rows) and have no ones.

    Each run of rows, from one of the ``firsts`` to the next, has a fit of its own. Without them all the fits have all
    the rows. Coefficients are those of the columns less their `centres`, which by default are their means.
    """

    def __init__(
        self,
        columns: Array,
        outcome: Array,
        offset: Array | None = None,
        firsts: Array | None = None,
        centres: Array | None = None,
    ) -> None:
        self.columns, self.outcome, self.offset = np.ascontiguousarray(columns, np.float64), outcome, offset
        if firsts is None:  # the handling of many runs would add a tenth to a whole small fit
            self.spans = np.array([[0, outcome.size]])
            least, most, sums = self.columns.min(axis=1), self.columns.max(axis=1), self.columns.sum(axis=1)
            self.centres = (sums / outcome.size if centres is None else centres)[None]
        else:
            self.spans = np.column_stack([firsts, np.r_[firsts[1:], outcome.size]])
            reductions = np.minimum, np.maximum, np.add
            least, most, sums = (how.reduceat(self.columns, firsts, axis=1).T for how in reductions)
            self.centres = sums / np.diff(self.spans)
        self.ranges = trusted(np.maximum(most - self.centres, self.centres - least), self.centres)

    def solve(
        self,
        starts: Array,
        distance: float,
        with_errors: bool = False,
        weight: Array | None = None,
        *,
        runs: slice | None = None,
        null_weights: Array | None = None,
        sums: Array | None = None,
        candidates: tuple[Array, Array] | None = None,
    ) -> Results:
        """A fit for each row of ``starts``, on these ``runs`` if there are any. See `small_fits.Fits` for the rest.

        ``candidates`` has a centred last column for each fit, and its range. Only its variance is then given.
        """
        from ..backends.numba_cpu import small_fits

        each = self.spans, self.centres, self.ranges
        spans, centres, ranges = (one.repeat(len(starts), axis=0) if runs is None else one[runs] for one in each)
        wanted, last = small_fits.ALL if with_errors else small_fits.NONE, None
        if candidates is not None:
            (last, own_ranges), wanted = candidates, small_fits.LAST
            centres, ranges = np.c_[centres, np.zeros(len(last))], np.c_[ranges, own_ranges]
        cells = small_fits.SharedRows(self.columns, self.outcome, weight, self.offset, last)
        fits = small_fits.Fits(spans, centres, ranges, starts, null_weights, sums)
        return small_fits.solve(cells, fits, distance, wanted)

    def design(self) -> Array:
        """The centred columns after a row of ones, where all the fits have all the rows."""
        return np.vstack([np.ones(self.outcome.size), self.columns - self.centres.T])

    def centred(self, theta: Array) -> Array:
        """The same fit, from the coefficients of the columns as they are."""
        return np.asarray(np.r_[theta[0] + self.centres[0] @ theta[1:], theta[1:]])

    def uncentred(self, values: Array) -> Array:
        """Back again, in place, for an array of (fits, coefficients, any number)."""
        values[:, :1] -= self.centres[:, None] @ values[:, 1:]
        return values


def trusted(ranges: Array, centres: Array) -> Array:
    """How far columns lie from their centres. It is infinite, and so proves nothing, if that may be rounding."""
    return np.where(ranges > _LEAST_SPREAD * np.abs(centres), ranges, np.inf)


def columns_of(part: Part) -> Array:
    """A dense copy without the ones, (columns, rows), as they are."""
    design = part.rows.design
    if len(design.blocks) == 1:
        return np.ascontiguousarray(np.asarray(design.dense).T, np.float64)
    return np.ascontiguousarray(design.centred().toarray()[:, 1:].T)


def compiled_maximum(problem: Problem, goal: Goal, meter: Meter) -> Solution | None:
    """None unless the problem, which is one part, proves regular."""
    data, part = problem.data, next(problem.data.map(lambda part: part))
    if part.rows.design.n_rows > compiled_rows(data.family.name, data.backend, data.width - 1):
        return None  # rows with no weight count here
    fits = SmallFits(columns_of(part), part.rows.outcome, part.rows.offset, centres=part.centre[1:])
    start, null_weight = problem.null_point(), None if data.has_offset else np.array([data.totals.weight])
    results = fits.solve(start[None], goal.distance, goal.with_errors, part.rows.weight, null_weights=null_weight)
    if not results.passes[0]:
        return None
    meter.record(*(results.histories[0, : results.passes[0]] / data.totals.weight).tolist())
    x, sums, loss = results.thetas[0], results.sums[0, 1:].reshape(-1, data.width), float(results.sums[0, 0])
    point = Point(x, loss, loss, sums[0], sums[1:] if goal.with_errors else None)
    return Solution.at(point, "proved", goal.distance)
