"""Non-negative least squares (Lawson and Hanson 1974), with its answer checked.

Where many columns lie exactly in the span of a few, as the rows of a factor do, SciPy's routine can stop far from the
optimum without saying so. A little noise in the matrix breaks those ties. In SciPy 1.15 it can also fail where
there are no ties, and then the slower bounded-variable method (Stark and Parker 1995) takes over.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..backends.arrays import Array

_STEPS = 30  # for each row and column; SciPy's default of 3 is too few for rows that are nearly tied
_NOISES = (1e-15, 1e-14, 1e-13, 1e-12, 1e-11)  # tried in turn, from the columns' own rounding upwards
_STATIONARY = 1e-9  # of the terms that make up the residual: far above their rounding, and far below a fault


def non_negative_fit(matrix: Array, target: Array) -> Array:
    """The combination of the columns that comes nearest the target. Both have unit length."""
    found = []
    for shares in _attempts(matrix, target):
        found.append(shares)
        best = min(found, key=lambda one: float(np.linalg.norm(matrix @ one - target)))
        if _is_optimal(matrix, target, best):
            break
    return best


def _attempts(matrix: Array, target: Array) -> Iterator[Array]:
    from scipy.optimize import lsq_linear, nnls

    steps = _STEPS * sum(matrix.shape)
    yield nnls(matrix, target, maxiter=steps)[0]
    for seed, noise in enumerate(_NOISES):
        yield nnls(matrix + np.random.default_rng(seed).normal(0, noise, matrix.shape), target, maxiter=steps)[0]
    yield np.maximum(lsq_linear(matrix, target, (0, np.inf), "bvls", max_iter=steps).x, 0)


def _is_optimal(matrix: Array, target: Array, shares: Array) -> bool:
    pulls = (target - matrix @ shares) @ matrix
    return bool(np.where(shares > 0, np.abs(pulls), pulls).max() <= _STATIONARY * (1 + shares.sum()))
