"""A covariance matrix without its rows and columns of NaN, which for wide data are nearly all of it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..backends.arrays import Array


class PackedCovariance(NamedTuple):
    size: int  # of the whole matrix
    places: Array  # of the coefficients that have a variance, ascending
    cells: Array  # their rows and columns

    @classmethod
    def of(cls, matrix: Array) -> PackedCovariance:
        places = np.flatnonzero(~np.isnan(matrix).all(axis=1))
        return cls(len(matrix), places, matrix[np.ix_(places, places)])

    def variances(self) -> Array:
        variances = np.full(self.size, np.nan)
        variances[self.places] = self.cells.diagonal()
        return variances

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
