"""Candidates added in turn to the covariates' fit, in the compiled loop."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from .._estimate.compiled import SmallFits, trusted
from .._families import BINOMIAL
from ..backends.arrays import Array
from .running import DISTANCE

if TYPE_CHECKING:
    from ..backends.numba_cpu.small_fits import Results

_LEAST_NOVELTY = 1e-8  # of a candidate's squares. With less left by the covariates, the general solver judges aliasing
_MOST_BENT_MOVE = 1.0  # in log-odds. Over a longer step, the third derivative at its start is no guide


class CompiledScreen:
    """A candidate starts from the covariates' optimum, and is first made orthogonal to them there.

    That changes neither its coefficient nor its error. But the covariates' own Hessian then serves to the end,
    so that a pass need sum only the candidate's row of it.
    """

    def __init__(self, covariates: Array, outcome: Array, theta: Array) -> None:
        """``covariates`` is (columns, rows), and ``theta`` their optimum, with the intercept first."""
        self._loop = SmallFits(covariates, outcome)
        self._design, self._theta, self._outcome = self._loop.design(), self._loop.centred(theta), outcome
        losses, self._residual, curvature = BINOMIAL.derivatives(self._theta @ self._design, outcome)
        weighted, self._loss = self._design * curvature, losses.sum()
        self._gradient, self._hessian = self._design @ self._residual, weighted @ self._design.T
        # The loss's second derivative in each row, and its third times each covariate.
        self._higher = np.vstack([curvature, weighted * (1 - 2 * (self._residual + outcome))])
        scale = np.sqrt(self._hessian.diagonal())[:, None]
        self._projector = np.linalg.solve(self._hessian / scale / scale.T, weighted / scale) / scale

    def fit(self, cells: Array) -> Array:
        """For (candidates, rows) in float64, which it overwrites: (coefficient, variance, likelihood ratio), or NaN."""
        shares = cells @ self._projector.T
        if not np.isnan(shares).any():
            return self._complete(cells, shares)
        is_known = ~np.isnan(cells)
        found, is_whole = np.empty((3, len(cells))), is_known.all(axis=1)
        if not is_whole.all():
            found[:, ~is_whole] = self._with_gaps(cells[~is_whole], is_known[~is_whole])
        if is_whole.any():
            found[:, is_whole] = self._complete(cells[is_whole], shares[is_whole])
        return found

    def _complete(self, cells: Array, shares: Array) -> Array:
        """``shares`` are the candidates' regressions on the covariates."""
        width, count = 1 + self._theta.size, len(cells)
        cells -= (spare := shares @ self._design)
        ranges, slopes = _ranges(cells, shares[:, 0]), cells @ self._residual
        own, bends = np.split(np.square(cells, out=spare) @ self._higher.T, [1], axis=1)
        bends = np.column_stack([bends, np.multiply(spare, cells, out=spare) @ self._higher[1]])
        own, explained = own[:, 0], np.einsum("ij,ij->i", shares @ self._hessian, shares)
        hessians = np.zeros((count, width, width))
        hessians[:, :-1, :-1], hessians[:, -1, -1] = self._hessian, own * (own > _LEAST_NOVELTY * explained)
        gradients = np.column_stack([np.tile(self._gradient, (count, 1)), slopes])
        # Chebyshev's method: the gradient is given the bend that it will meet along Newton's step, which saves a pass.
        steps = np.where(np.abs(slopes / own) * ranges < _MOST_BENT_MOVE, slopes / own, 0.0)
        gradients += steps[:, None] ** 2 / 2 * bends
        sums = np.column_stack([np.full(count, self._loss), gradients, hessians.reshape(count, -1)])
        return _estimates(
            self._loop.solve(self._starts(count), DISTANCE, sums=sums, candidates=(cells, ranges)), self._loss
        )

    def _with_gaps(self, cells: Array, is_known: Array) -> Array:
        """Each has rows of its own, and so a fit of the covariates alone to be tested against."""
        weights, count = is_known.astype(np.float64), len(cells)
        means = np.sum(cells, axis=1, where=is_known) / is_known.sum(axis=1)
        cells = np.where(is_known, cells - means[:, None], 0.0)
        results = self._loop.solve(
            self._starts(count), DISTANCE, weight=weights, candidates=(cells, _ranges(cells, means))
        )
        if len(self._loop.columns):
            alone = self._loop.solve(self._starts(count)[:, :-1], DISTANCE, weight=weights)
            return _estimates(results, np.where(alone.are_regular, alone.sums[:, 0], np.nan))
        totals = weights @ np.column_stack([~self._outcome, self._outcome])
        return _estimates(results, -(totals * np.log(totals / totals.sum(axis=1, keepdims=True))).sum(axis=1))

    def _starts(self, count: int) -> Array:
        return np.tile(np.r_[self._theta, 0.0], (count, 1))


def _ranges(centred: Array, means: Array) -> Array:
    return trusted(np.maximum(centred.max(axis=1), -centred.min(axis=1)), means)


def _estimates(results: Results, null_loss: Array | float) -> Array:
    found = np.array([results.thetas[:, -1], results.variances, 2 * (null_loss - results.sums[:, 0])])
    return np.where(results.are_regular & np.isfinite(found).all(axis=0), found, np.nan)
