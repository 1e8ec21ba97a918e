"""Farkas' alternative for many targets at once, by Douglas-Rachford splitting (Lions and Mercier 1979).

Either a target is a non-negative combination of some rows, or a direction that puts none of them on the wrong side
has a negative product with it. All targets share one factorisation, so a step is two matrix products. Each verdict
comes with its combination or its direction. So slow convergence can leave a target open, but cannot mislead.
"""

from __future__ import annotations

import numpy as np

from ..backends.arrays import Array

_MOST_STEPS = 400  # they take about as long as settling a target by non-negative least squares
_STEPS_PER_LOOK = 10  # a look for verdicts costs as much as two steps
_FLAT = 1e-10  # of the greatest singular value; the rows say nothing of a direction with less


def screen(rows: Array, inside: Array, targets: Array, tolerance: float) -> tuple[Array, Array]:
    """A mask of the targets that are combinations, and directions that go against most of the others.

    ``inside`` is a direction that gives every row a positive margin. Targets have unit length.
    """
    rows = rows / (rows @ inside)[:, None]
    whitening = even_spread(rows, _FLAT * np.linalg.norm(rows))
    even, places = rows @ whitening, np.arange(len(targets))
    aims, state = targets @ whitening, np.zeros((len(targets), len(rows)))
    is_combination, found = np.zeros(len(targets), bool), [np.empty((0, inside.size))]
    for step in range(_MOST_STEPS):
        shares = np.maximum(state, 0)
        leans = np.abs(state) @ even - aims
        margins = leans @ even.T
        state = shares - margins
        if step % _STEPS_PER_LOOK:
            continue
        is_combination[places] = np.linalg.norm(shares @ rows - targets[places], axis=1) < tolerance
        leans = leans @ whitening.T + np.outer(np.maximum(-margins.min(axis=1), 0), inside)
        is_against = targets[places] @ leans.T < -tolerance * np.linalg.norm(leans, axis=1)
        found.append(leans[is_against.any(axis=0)])
        if not (is_open := ~(is_combination[places] | is_against.any(axis=1))).any():
            break
        places, aims, state = places[is_open], aims[is_open], state[is_open]
    return is_combination, np.vstack(found)


def even_spread(rows: Array, least_spread: float) -> Array:
    """Orthogonal columns along which the rows have unit sums of squares. Those with less spread keep unit length."""
    _, sizes, turned = np.linalg.svd(np.linalg.qr(rows, mode="r"))
    stretch = np.ones(len(turned))
    stretch[: sizes.size] = np.where(sizes > least_spread, sizes, 1.0)
    return np.asarray(turned.T / stretch)
