"""`Free`: the map between all of a design's coefficients, ``theta``, and those that a solver moves, ``x``."""

from __future__ import annotations

from bisect import bisect_left

import numpy as np

from ..backends.arrays import Array, Index
from ..backends.caching import cached_property


class Free:
    """The coefficients that a solver may move. All others are zero.

    ``theta`` has ``n_predictors`` adjacent coefficients for each column of the design: one for each linear predictor.
    """

    def __init__(self, indices: Array, width: int, places: Array, n_predictors: int = 1) -> None:
        """``indices`` into ``theta`` ascend. ``places`` are those of their columns in the caller's order."""
        self.indices, self.size, self._places = indices, indices.size, places
        self.width, self.n_predictors = width, n_predictors
        self.n_intercepts = bisect_left(indices[:n_predictors].tolist(), n_predictors)
        self.has_intercept = bool(self.n_intercepts)
        self.slopes = slice(self.n_intercepts, None)  # the entries of ``x`` after the intercepts
        held = width * n_predictors - self.size
        self._is_all = not held
        self._index: Index = slice(held, None) if self.size and indices[0] == held else indices  # a slice spares copies

    @classmethod
    def of_columns(cls, columns: Array, width: int, n_predictors: int = 1) -> Free:
        """Every coefficient of these columns."""
        indices = (columns[:, None] * n_predictors + np.arange(n_predictors)).ravel()
        return cls(indices, width, np.repeat(columns, n_predictors), n_predictors)

    @cached_property
    def columns(self) -> Array:
        """The design's, for each entry of ``x``."""
        return self.indices // self.n_predictors

    @cached_property
    def classes(self) -> Array:
        """The linear predictor for each entry of ``x``."""
        return self.indices % self.n_predictors

    @cached_property
    def same_class(self) -> tuple[Array, ...]:
        """The rows and columns of the cells of a square matrix that pair two entries of one linear predictor."""
        return np.nonzero(self.classes[:, None] == self.classes)

    @cached_property
    def by_column(self) -> Free:
        """With one entry for each column that has any."""
        if self.n_predictors == 1:
            return self
        is_first = np.diff(self.columns, prepend=-1) != 0
        return Free(self.columns[is_first], self.width, self._places[is_first])

    def expand(self, x: Array) -> Array:
        """To the design's order. ``x`` may be a matrix, with a point in each column."""
        if self._is_all:
            return x
        theta = np.zeros((self.width * self.n_predictors, *x.shape[1:]), x.dtype)
        theta[self._index] = x
        return theta

    def gather(self, theta: Array) -> Array:
        """From the design's order."""
        return np.asarray(theta[self._index])

    def gather_columns(self, values: Array) -> Array:
        """From a value for each column of the design."""
        return self.gather(values.repeat(self.n_predictors))

    def gather_square(self, matrix: Array) -> Array:
        return matrix if self._is_all else np.asarray(matrix[self._index][:, self._index])

    def among(self, more: Free) -> Array:
        """A mask of the entries of a longer ``x`` that are free here too."""
        return np.isin(more.indices, self.indices)

    def entries_of(self, columns: Array) -> Array:
        """The entries of ``x`` in these columns, column by column."""
        entries = self.expand(np.arange(1, self.size + 1)).reshape(self.width, self.n_predictors)[columns].ravel()
        return np.asarray(entries[entries > 0] - 1)

    def in_caller_order(self) -> Array:
        """The entries of ``x``, as the caller would list their columns."""
        return np.argsort(self._places, kind="stable")

    def restricted(self, kept: Index) -> Free:
        """With all but these entries of ``x`` held at zero."""
        return Free(self.indices[kept], self.width, self._places[kept], self.n_predictors)

    def compacted(self) -> Free:
        """The same coefficients in a design that has no other columns."""
        columns = np.cumsum(np.diff(self.columns, prepend=0) != 0)
        indices, width = columns * self.n_predictors + self.classes, 1 + int(columns.max(initial=0))
        return Free(indices, width, self._places, self.n_predictors)
