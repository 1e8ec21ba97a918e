"""The multinomial log-loss in NumPy, which is the specification of every backend's.

``eta`` has a row for each row and a column for each class. A cell of minus infinity rules its class out for that row.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .arrays import Array

#: Beyond this linear predictor a row's residual and curvature stop shrinking. They are then 1e-130, too
#: small to matter, yet never zero or subnormal, which would stall both solver and processor.
LARGEST_MARGIN = 300.0
_FEW_CLASSES = 24  # NumPy is slow along shorter rows, so their copies are in Fortran order


class Softmax(NamedTuple):
    """Each row's probabilities, kept so that one less the greatest has full relative precision too."""

    behind: Array  # (n, classes): how far each linear predictor is below its row's greatest, so at most 0
    probabilities: Array
    rest: Array  # (n, 1): the odds against a likeliest class

    @classmethod
    def of(cls, eta: Array) -> Softmax:
        behind = np.array(eta, order="F" if eta.shape[1] <= _FEW_CLASSES else "C")
        behind -= behind.max(axis=1, keepdims=True)
        odds, is_top = np.maximum(behind, -LARGEST_MARGIN), behind == 0
        np.exp(odds, out=odds)
        rest = (odds * ~is_top).sum(axis=1, keepdims=True)
        if np.count_nonzero(is_top) != len(eta) or np.isnan(rest).any():  # some classes tie
            rest += is_top.sum(axis=1, keepdims=True) - 1
        odds *= 1 / (1 + rest)
        return cls(behind, odds, rest)

    def complements(self) -> Array:
        """One less each probability."""
        return np.where(self.behind == 0, self.rest / (1 + self.rest), 1 - self.probabilities)

    def against_the_rest(self) -> Array:
        """The log-odds of each class."""
        return np.asarray(self.behind - np.log1p(self.rest) - np.log(self.complements()))

    def curvatures(self) -> Array:
        """The diagonal of each row's Hessian by its linear predictors."""
        return np.asarray(self.probabilities * self.complements())

    def relative(self, moves: Array) -> Array:
        """Moves of shape (rows, classes, directions), less each row's mean under its probabilities.

        The likeliest class's move is subtracted first, so that no digits are lost where that class is all but certain.
        """
        moves = moves - np.take_along_axis(moves, self.behind.argmax(axis=1)[:, None, None], 1)
        return np.asarray(moves - np.einsum("ik,ikj->ij", self.probabilities, moves)[:, None])

    def loss_and_residuals(self, outcome: Array) -> tuple[Array, Array]:
        (n_rows, n_classes), rest, residuals = self.behind.shape, self.rest[:, 0], self.probabilities.copy(order="K")
        order: Any = "C" if residuals.flags.c_contiguous else "F"  # flat indices are several times quicker
        own = np.ravel_multi_index((np.arange(n_rows), outcome), (n_rows, n_classes), order=order)
        behind, cells = self.behind.ravel(order).take(own), residuals.ravel(order)
        cells[own] = np.where(behind == 0, -rest / (1 + rest), cells.take(own) - 1)
        return np.log1p(rest) - behind, residuals
