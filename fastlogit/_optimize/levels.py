"""Large factors in a preconditioner.

No row has two levels of one factor, so a factor's own block of the Hessian is diagonal, and what a border leaves of it
can be inverted exactly (Woodbury's identity). That covers the directions which move no row, and which only the ridge
holds: raising all of a factor's levels while lowering the intercept, or those of a coarser factor that it is nested in.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from ..backends.arrays import Array
from .objective import HessianDiagonal

_ALIKE = 1e-10  # share by which two sums of the same curvatures may differ
_FEWEST_LEVELS, _MOST_FACTORS = 32, 8  # others would cost Python more time than they save
_FACTOR_DAMPING = 1e-10  # keeps rounding from making a matrix indefinite under a very faint ridge


class FactorBlock(NamedTuple):
    """Adjacent entries of ``x``."""

    span: slice
    rows: Array  # the border's, over these entries
    lifted: Array  # the same, through the middle term of Woodbury's identity and the inverse diagonal

    @classmethod
    def of(cls, span: slice, rows: Array, inverse: Array) -> FactorBlock | None:
        """None if the columns prove to share rows after all."""
        scaled = rows * inverse
        lower, failed = lapack.dpotrf((1 + _FACTOR_DAMPING) * np.eye(len(rows)) - scaled @ rows.T, lower=True)
        if failed:
            return None
        half = lapack.dtrtri(lower, lower=True)[0]
        return cls(span, rows, half.T @ half @ scaled)

    def correct(self, solved: Array) -> None:
        """In place, a vector that has been divided by the diagonal."""
        solved[self.span] += (self.rows @ solved[self.span]) @ self.lifted


def factor_spans(diagonal: HessianDiagonal, ridge: Array) -> list[slice]:
    """The largest runs of indicator columns whose curvatures add up to that of all the rows.

    A matrix from a one-hot encoder does not say where its factors are, but these sums do.
    """
    total, sums, squares, _ = diagonal
    is_indicator = np.abs(squares - ridge - sums) <= _ALIKE * squares
    if np.count_nonzero(is_indicator) < _FEWEST_LEVELS:
        return []
    running = np.r_[0.0, np.cumsum(sums * is_indicator)] / total
    ends = np.minimum(np.searchsorted(running, running + 1 - _ALIKE), sums.size)
    others = np.r_[0, np.cumsum(~is_indicator)]
    starts = np.flatnonzero((np.abs(running[ends] - running - 1) <= _ALIKE) & (others[ends] == others))
    spans, place = [], 0
    for _ in starts:
        if (at := np.searchsorted(starts, place)) == starts.size:
            break
        spans.append(slice(int(starts[at]), place := int(ends[starts[at]])))
    large = [span for span in spans if span.stop - span.start >= _FEWEST_LEVELS]
    return sorted(large, key=lambda span: span.start - span.stop)[:_MOST_FACTORS]
