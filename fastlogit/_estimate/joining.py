"""One direction for a separation that was found in two stages.

The second stage separates some rows that the first left tied, but it may throw a far-out row that the first separated
to the wrong side. The first direction must then be lengthened, often by a factor of 1e12, and its errors with it.
"""

from __future__ import annotations

import numpy as np
from scipy.linalg import lstsq

from .._design.part import Part
from .._optimize.problem import Problem
from ..backends.arrays import Array
from .separation import _RANK, SEPARATED, Separation, shortfall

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
    """With the least change that returns the tied rows to zero."""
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
