"""Small regular fits, made from start to finish in compiled code. Any other is left to the general solver."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .._design.part import Part
from .._families import BINOMIAL
from .._optimize.meter import Meter
from .._optimize.objective import Point
from .._optimize.problem import Problem
from .._optimize.state import Goal, Solution
from ..backends.arrays import Array

if TYPE_CHECKING:
    from ..backends.numba_cpu.small_fits import Results

#: Columns. The loop takes a Hessian at most steps, which with more costs more than Python's share of a pass.
WIDEST = 48
_MOST_PRODUCTS = 2_000_000  # rows times columns squared, for one fit alone. Past it, threads and samples repay Python
_LEAST_DISTANCE = 1e-9  # in standard errors; the general solver copes with goals that rounding puts out of reach
_LEAST_SPREAD = 1e-10  # of a column's size. One that varies less may vary by rounding alone, which `rank` must judge


class Spread(NamedTuple):
    """Of each column, over each of some runs of rows."""

    centres: Array
    ranges: Array  # infinite where the loop is not to be trusted with the column, so that it proves nothing

    @classmethod
    def of(cls, columns: Array, starts: Array) -> Spread:
        """``columns`` is (columns, rows), and the runs follow one another from ``starts`` to the end."""
        least, most = (extreme.reduceat(columns, starts, axis=1).T for extreme in (np.minimum, np.maximum))
        centres = np.add.reduceat(columns, starts, axis=1).T / np.diff(starts, append=columns.shape[1])[:, None]
        return cls(centres, trusted(np.maximum(most - centres, centres - least), centres))


def is_small(n_rows: int, n_columns: int) -> bool:
    return 0 < n_columns <= WIDEST and n_rows * (1 + n_columns) ** 2 <= _MOST_PRODUCTS


def trusted(ranges: Array, centres: Array) -> Array:
    """The ranges, but infinite for a column that may vary by rounding alone: see `Spread.ranges`."""
    return np.where(ranges > _LEAST_SPREAD * np.abs(centres), ranges, np.inf)


def columns_of(part: Part) -> Array:
    """A dense copy without the ones, (columns, rows), as they are."""
    design = part.rows.design
    if len(design.blocks) == 1:
        return np.ascontiguousarray(np.asarray(design.dense).T, np.float64)
    return np.ascontiguousarray(design.centred().toarray()[:, 1:].T)


def compiled_maximum(problem: Problem, goal: Goal, meter: Meter) -> Solution | None:
    """None unless the problem is small, on the Numba backend, and proved regular."""
    data, free = problem.data, problem.free
    is_plain = data.family is BINOMIAL and free.size == data.width and not meter.is_limited
    if not (
        is_small(data.totals.n_rows, data.width - 1)
        and is_plain
        and len(data.parts) == 1
        and data.parts.is_local
        and goal.distance >= _LEAST_DISTANCE
    ):
        return None
    start, null_weight = problem.null_point(), None if data.has_offset else np.array([data.totals.weight])
    results = next(data.map(_solve, start, null_weight, goal))
    if results is None or not results.passes[0]:
        return None
    meter.record(*(results.histories[0, : results.passes[0]] / data.totals.weight).tolist())
    x, sums, loss = results.thetas[0], results.sums[0, 1:].reshape(-1, data.width), float(results.sums[0, 0])
    point = Point(x, loss, loss, sums[0], sums[1:] if goal.with_errors else None)
    return Solution.at(point, "proved", goal.distance)


def _solve(part: Part, start: Array, null_weight: Array | None, goal: Goal) -> Results | None:
    rows, design = part.rows, part.rows.design
    if part.backend_name != "numba" or not is_small(design.n_rows, design.width - 1):  # rows of weight 0 count here
        return None
    from ..backends.numba_cpu import small_fits

    columns, centre = columns_of(part), part.centre[1:]
    ranges = trusted(np.maximum(columns.max(axis=1) - centre, centre - columns.min(axis=1)), centre)
    fits = small_fits.Fits(np.array([[0, columns.shape[1]]]), centre[None], ranges[None], start[None], null_weight)
    cells = small_fits.Cells(columns, rows.outcome, rows.weight, rows.offset)
    return small_fits.solve(cells, fits, goal.distance, small_fits.ALL if goal.with_errors else small_fits.NONE)
