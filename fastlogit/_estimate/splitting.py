"""Farkas' alternative for many targets at once, by Douglas-Rachford splitting (Lions and Mercier 1979).

Either a target is a non-negative combination of some rows, or a direction that puts none of them on the wrong side
has a negative product with it. All targets share one factorisation, so a step is two matrix products. Each verdict
comes with its combination or its direction. So slow convergence can leave a target open, but cannot mislead.
"""

from __future__ import annotations

import numpy as np

from .._optimize.cholesky import Cholesky
from ..backends.arrays import Array
from .work import CELL_COST, Work

_STEPS_PER_LOOK = 10  # a look for verdicts costs as much as two steps
_UNINFORMED = 1e-10  # of the greatest singular value; the rows say nothing of a direction with less
# Of the greatest sum of squares. Smaller pivots leave a Cholesky factor under six digits, and may be mere rounding.
_PRECISE = 1e-10


class Screen:
    def __init__(self, rows: Array, inside: Array, work: Work) -> None:
        """``inside`` is a direction that gives every row a positive margin."""
        self.rows, self._inside, self._work = rows / (rows @ inside)[:, None], inside, work
        self._whitening = even_spread(self.rows, _UNINFORMED * np.linalg.norm(self.rows), work)[0]
        self._even = self.rows @ self._whitening
        work.spend(rows.size * inside.size)

    def verdicts(self, targets: Array, tolerance: float, most_steps: int) -> tuple[Array, Array]:
        """A mask of the unit targets that are combinations, and directions that go against most of the others."""
        even, places = self._even, np.arange(len(targets))
        aims, state = targets @ self._whitening, np.zeros((len(targets), len(even)))
        is_combination, found = np.zeros(len(targets), bool), [np.empty((0, self._inside.size))]
        for step in range(most_steps + 1):
            self._work.spend(2 * even.size * (len(state) + CELL_COST / 2) + CELL_COST * state.size)
            shares = np.maximum(state, 0)
            leans = np.abs(state) @ even - aims
            margins = leans @ even.T
            state = shares - margins
            if step % _STEPS_PER_LOOK:
                continue
            is_combination[places] = np.linalg.norm(shares @ self.rows - targets[places], axis=1) < tolerance
            leans = leans @ self._whitening.T + np.outer(np.maximum(-margins.min(axis=1), 0), self._inside)
            is_against = targets[places] @ leans.T < -tolerance * np.linalg.norm(leans, axis=1)
            found.append(leans[is_against.any(axis=0)])
            is_open = ~(is_combination[places] | is_against.any(axis=1))
            if not is_open.any() or self._work.is_spent:
                break
            places, aims, state = places[is_open], aims[is_open], state[is_open]
        return is_combination, np.vstack(found)


def even_spread(rows: Array, least_spread: float, work: Work) -> tuple[Array, Array]:
    """Columns along which the rows are orthonormal, and the inverse matrix. Those with less spread keep unit length."""
    factor = Cholesky(gram := rows.T @ rows)
    work.spend(gram.size * sum(rows.shape) / 2)
    if not factor.is_ill_conditioned(np.full(len(gram), _PRECISE * gram.diagonal().max() + least_spread**2)):
        return factor.inverse_root, factor.root
    work.spend(gram.size * (3 * len(rows) + CELL_COST / 2 * len(gram)))
    _, sizes, turned = np.linalg.svd(np.linalg.qr(rows, mode="r"))
    stretch = np.ones(len(turned))
    stretch[: sizes.size] = np.where(sizes > least_spread, sizes, 1.0)
    return turned.T / stretch, turned * stretch[:, None]
