"""Drawing resamples, each as a weight for every row, and fitting them in the compiled loop."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._design.part import Part
from .._estimate.compiled import SmallFits, columns_of
from ..backends.arrays import Array
from .running import DISTANCE, runs

_CELLS_PER_BATCH = 1 << 17  # rows times resamples, whose weights then stay in cache
_MOST_KEPT_PRODUCTS = 1 << 22  # of the rows' columns with each other, or 32 MiB


class Resampler(NamedTuple):
    """Each batch has a random stream of its own, so no resample depends on the threads or the backend."""

    n_rows: int
    seed: int
    clusters: Array | None  # each row's, numbered from 0 with none unused
    frequencies: Array | None  # the copies that each row stands for
    scale: Array | None  # what each copy weighs

    @classmethod
    def of(cls, part: Part, has_survey_weights: bool, seed: int) -> Resampler:
        """It draws clusters if there are any, and otherwise observations. The rows come from `as_observations`."""
        n_rows, weight = part.rows.design.n_rows, part.rows.weight
        if "cluster" in part.groupings:
            return cls(n_rows, seed, np.unique(part.groupings["cluster"].codes, return_inverse=True)[1], None, weight)
        if has_survey_weights:
            return cls(n_rows, seed, None, None, weight)
        return cls(n_rows, seed, None, None if weight is None or (weight == 1).all() else weight, None)

    def effective_clusters(self) -> float | None:
        """Kish's count: as many clusters of equal weight would give a mean the same variance. It is at least two."""
        if self.clusters is None:
            return None
        sizes = np.bincount(self.clusters, self.scale)
        return max(2.0, float(1 / np.square(sizes / sizes.sum()).sum()))

    def batches(self, count: int) -> list[slice]:
        return runs(count, _CELLS_PER_BATCH // self.n_rows)

    def weights(self, batch: slice) -> Array:
        """(resamples, rows)."""
        random, count = np.random.default_rng([self.seed, batch.start]), batch.stop - batch.start
        if self.frequencies is not None:
            total = self.frequencies.sum()
            copies = random.multinomial(max(1, round(total)), self.frequencies / total, count)
        else:
            size = self.n_rows if self.clusters is None else int(self.clusters.max()) + 1
            draws = random.integers(size, size=(count, size)) + size * np.arange(count)[:, None]
            copies = np.bincount(draws.ravel(), minlength=count * size).reshape(count, size)
            copies = copies if self.clusters is None else copies[:, self.clusters]
        return copies.astype(np.float64) if self.scale is None else copies * self.scale

    def each(self, is_wanted: Array) -> Iterator[tuple[int, Array]]:
        """The resamples that a mask marks: the place of each, and its weights."""
        for batch in self.batches(is_wanted.size):
            if is_wanted[batch].any():
                weights = self.weights(batch)
                yield from ((batch.start + own, weights[own]) for own in np.flatnonzero(is_wanted[batch]).tolist())


class CompiledResamples:
    """Each starts from the whole fit. Its sums there are its weights times each row's own, which one product gives."""

    def __init__(self, part: Part, theta: Array, kept: Array) -> None:
        """``kept`` are the design's columns that are free, beside the intercept."""
        self._loop = SmallFits(columns_of(part)[kept - 1], (rows := part.rows).outcome, rows.offset)
        self._start, self._row_sums = self._loop.centred(theta[np.r_[0, kept]]), None
        down, across = self._lower = np.tril_indices(self._start.size)
        if rows.design.n_rows * down.size <= _MOST_KEPT_PRODUCTS:
            design = self._loop.design()
            eta = self._start @ design + (0.0 if rows.offset is None else rows.offset)
            loss, residual, curvature = part.family.derivatives(eta, rows.outcome)
            self._row_sums = np.vstack([loss, design * residual, design[down] * (design * curvature)[across]])

    def fit(self, weights: Array) -> tuple[Array, Array]:
        """Each resample's intercept and kept coefficients, and a mask of those that are regular."""
        results = self._loop.solve(
            np.tile(self._start, (len(weights), 1)), DISTANCE, weight=weights, sums=self._sums(weights)
        )
        return self._loop.uncentred(results.thetas[:, :, None])[:, :, 0], results.are_regular

    def _sums(self, weights: Array) -> Array | None:
        if self._row_sums is None:
            return None
        width, (down, across) = self._start.size, self._lower
        first, lower = np.split(weights @ self._row_sums.T, [1 + width], axis=1)
        hessians = np.empty((len(weights), width, width))
        hessians[:, down, across] = hessians[:, across, down] = lower
        return np.hstack([first, hessians.reshape(len(weights), -1)])
