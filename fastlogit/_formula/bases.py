"""Bases for curves in one variable, with the columns of R's ``poly``, ``ns`` and ``bs``.

Each gives an array with a row for each of its functions.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import factorial
from typing import TypeAlias

import numpy as np

from ..backends.arrays import Array
from ..backends.caching import cached_property

_DEGREE = 3  # of a spline's pieces


@dataclass(frozen=True)
class Polynomials:
    """Orthonormal over the training rows. They follow from a three-term recurrence (Forsythe 1957)."""

    centres: tuple[float, ...]  # one for each degree
    norms: tuple[float, ...]  # one more, as the constant's comes first

    @property
    def size(self) -> int:
        return len(self.centres)

    def values(self, x: Array) -> Array:
        return self.with_constant(x)[1:]

    def with_constant(self, x: Array) -> Array:
        rows = np.zeros((self.size + 2, x.size))  # the first is the polynomial before the constant
        rows[1] = 1 / self.norms[0]
        for degree in range(self.size):
            rows[degree + 2] = self._next(x, rows, degree) / self.norms[degree + 1]
        return rows[1:]

    def slopes(self, x: Array) -> Array:
        values, rows = self.with_constant(x), np.zeros((self.size + 2, x.size))
        for degree in range(self.size):
            rows[degree + 2] = (values[degree] + self._next(x, rows, degree)) / self.norms[degree + 1]
        return rows[2:]

    def _next(self, x: Array, rows: Array, degree: int) -> Array:
        return np.asarray((x - self.centres[degree]) * rows[degree + 1] - self.norms[degree] * rows[degree])


@dataclass(frozen=True)
class Spline:
    """Cubic B-splines without the first. Beyond the ends, "ns" goes on straight and "bs" as the last cubic."""

    function: str
    knots: tuple[float, ...]  # ascending, with the two ends

    @property
    def size(self) -> int:
        return len(self.knots) + (-1 if self.function == "ns" else 1)

    def values(self, x: Array) -> Array:
        return self._horner(self._pieces[1], x)

    def slopes(self, x: Array) -> Array:
        return self._horner(self._pieces[1][1:] * np.arange(1, _DEGREE + 1)[:, None, None], x)

    def _horner(self, coefficients: Array, x: Array) -> Array:
        starts = self._pieces[0]
        piece = (x >= starts[1:, None]).sum(axis=0, dtype=np.uint8).astype(np.intp)  # quicker than a search
        along, total = x - starts.take(piece), coefficients[-1].take(piece, axis=1)
        for lower in coefficients[-2::-1]:
            total *= along
            total += lower.take(piece, axis=1)
        return np.asarray(total)

    @cached_property
    def _pieces(self) -> tuple[Array, Array]:
        """Where each piece starts, and its Taylor coefficients there: (power, function, piece).

        The first and the last lie beyond the ends.
        """
        from scipy.interpolate import BSpline

        knots = np.pad(self.knots, _DEGREE, "edge")
        splines = BSpline(knots, np.eye(knots.size - _DEGREE - 1)[:, 1:], _DEGREE)
        starts = np.r_[knots[0], np.unique(knots)]
        taylor = np.array([splines(starts, power).T / factorial(power) for power in range(_DEGREE + 1)])
        if self.function == "ns":  # keep the combinations that do not bend at the ends
            taylor = np.linalg.qr(taylor[2][:, [0, -1]], "complete")[0][:, 2:].T @ taylor
            taylor[2:, :, [0, -1]] = 0.0
        return starts, taylor


Basis: TypeAlias = Polynomials | Spline
