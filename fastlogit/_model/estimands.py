"""Numbers that follow from the coefficients, such as predictions and effects, with Wald's errors for them.

`Uncertainty.wald` holds the one rule for what aliasing and separation leave unknown about such a number.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .._families.family import Family
from .._input.batch import Batch
from ..backends.arrays import CELLS_IN_CACHE, Array
from ..backends.block_matrix import BlockMatrix
from .covariance import Clustering, Tails, clustered_errors, critical_values
from .scoring import Scorer, Scores

_ORTHOGONAL = 1e-6  # a sum that is so small a share of its terms' sizes is zero but for rounding


class Estimands(NamedTuple):
    """Some numbers, each with a value for each of the family's events. Matrices have the design's columns."""

    values: Array  # (numbers, events)
    #: Their gradients times `Uncertainty.root`: (numbers, events, axes). Whole gradients can be far larger.
    gradient_times: Callable[[Array], Array]
    points: Sequence[BlockMatrix]  # the rows at which each is a prediction, or between which it is a difference
    rests_on: BlockMatrix  # not zero in the columns that it moves
    sets_columns: bool = False  # whether it moves those apart from the others, as no row of data could

    @classmethod
    def of_means(cls, values: Array, gradients: Array, points: Array, is_moved: Array, known: Uncertainty) -> Estimands:
        """For averages over rows with some columns set. A gradient's last two axes are (columns, linear predictors)."""

        def gradient_times(root: Array) -> Array:
            with np.errstate(invalid="ignore"):  # a slope may be infinite in some row
                moves = np.tensordot(gradients, root)
            moves[gradients[..., known.is_infinite].any(axis=-1)] = np.nan
            return moves

        matrices = [BlockMatrix([rows]) for rows in points]
        return cls(values, gradient_times, matrices, BlockMatrix([1.0 * is_moved]), True)


class Uncertainty(NamedTuple):
    """What a model knows of its coefficients. Arrays are in the design's order."""

    is_infinite: Array  # (columns, linear predictors)
    is_aliased: Array  # (columns,)
    null_direction: Array  # a mix of `Fitted.null_directions`, or zeros
    #: (columns, linear predictors, axes), from `PackedCovariance.axes`. What has no variance has zeros.
    root: Array | None = None
    clusterings: tuple[Clustering, ...] = ()
    tails: Tails = None  # if there are no clusterings
    design_freedom: int | None = None

    def wald(self, estimands: Estimands) -> tuple[Array, Array, Tails]:
        """The values, their standard errors by the delta method, and their distribution.

        A value is NaN if it depends on which aliased terms were left out. So is the error of one that rests on an
        infinite coefficient.
        """
        values = np.where(self._is_arbitrary(estimands)[:, None], np.nan, estimands.values)
        if self.root is None:
            return values, np.full(values.shape, np.nan), None
        moves = estimands.gradient_times(self.root)
        moves[self.is_separated(estimands)] = np.nan
        tails: Tails
        if self.clusterings:
            stderr, tails = clustered_errors(self.clusterings, moves, self.design_freedom)
        else:
            stderr, tails = np.sqrt(np.einsum("...r,...r->...", moves, moves)), self.tails
        return values, np.where(np.isnan(values), np.nan, stderr), tails

    def is_separated(self, estimands: Estimands) -> Array:
        return _moves_any(estimands, np.asarray(self.is_infinite.any(axis=1)))

    def _is_arbitrary(self, estimands: Estimands) -> Array:
        """A main effect that is wholly aliased has no null direction, as the model is simply one without it."""
        mix = self.null_direction
        is_arbitrary = _moves_any(estimands, self.is_aliased & (mix == 0) & estimands.sets_columns)
        for rows in estimands.points if mix.any() else ():
            is_arbitrary |= np.abs(rows @ mix) > _ORTHOGONAL * (rows.mapped(np.abs) @ np.abs(mix))
        return is_arbitrary


def _moves_any(estimands: Estimands, is_marked: Array) -> Array:
    if not is_marked.any():
        return np.zeros(len(estimands.values), bool)
    return np.asarray(estimands.rests_on.mapped(np.abs) @ (1.0 * is_marked) > 0)


def probability_limits(batch: Batch, unseen: str | None, scorer: Scorer, known: Uncertainty, level: float) -> Scores:
    """Scores whose ``eta`` holds two limits for each row, or for each of its classes."""
    scores, (design, *_) = scorer.score_and_encode(batch, unseen)
    family, eta = scorer.family, scores.eta.reshape(batch.n_rows, scorer.family.n_predictors)
    limits = np.empty((batch.n_rows, len(family.events), 2))
    assert known.root is not None
    with np.errstate(all="ignore"):  # rows without a score or a variance come out as NaN
        for run in design.slices(CELLS_IN_CACHE, known.root[0].size):
            values, stderr, tails = known.wald(_predictions(family, design.take(run).centred(), eta[run]))
            half_width = stderr * critical_values(level, tails)
            limits[run] = family.from_wald_scale(values[..., None] + half_width[..., None] * [-1, 1])
    return scores._replace(eta=limits.squeeze(1) if len(family.events) == 1 else limits)


def _predictions(family: Family, rows: BlockMatrix, eta: Array) -> Estimands:
    def gradient_times(root: Array) -> Array:
        return family.wald_moves(eta, (rows @ root.reshape(len(root), -1)).reshape(*eta.shape, root.shape[2]))

    return Estimands(family.wald_scale(eta), gradient_times, [rows], rows)
