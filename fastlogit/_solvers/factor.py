"""Cholesky factors that cope with a singular matrix."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np
from scipy.linalg import blas, lapack

from .._data.prepare import NotFinite
from ..backends.rows import Array

# A pivot that is a smaller share than this of the terms that cancelled to leave it may be mostly rounding.
_FRAIL = 1e-10


class Cholesky:
    """Of a positive semi-definite matrix. Where that is singular, just enough is added to its diagonal."""

    def __init__(self, matrix: Array) -> None:
        self._diagonal = matrix.diagonal()
        self._lower, failed = lapack.dpotrf(matrix.T, lower=True)
        self._is_damped = bool(failed)
        if failed or not math.isfinite(self._lower[-1, -1] + blas.dasum(self._diagonal)):
            self._damp(matrix)

    def _damp(self, matrix: Array) -> None:
        scale = np.where(self._diagonal > 0, self._diagonal, 1.0)
        if np.isfinite(matrix).all():
            for damping in 10.0 ** np.arange(-13, 1, 2):
                self._lower, failed = lapack.dpotrf(matrix + np.diag(damping * scale), lower=True)
                if not failed:
                    return
        raise NotFinite

    def is_frail(self, noise: Array | float = 0.0) -> bool:
        """Whether the matrix could be singular but for rounding, or for this much more noise on its diagonal."""
        return self._is_damped or not ((_FRAIL * self._diagonal + noise) @ np.square(self.inverse_root)).max() < 1

    def solve(self, vector: Array) -> Array:
        solved: Array = lapack.dpotrs(self._lower, vector, lower=True)[0]
        return solved

    @cached_property
    def inverse_root(self) -> Array:
        """``root`` with ``root @ root.T`` the inverse."""
        root: Array = lapack.dtrtri(self._lower, lower=True)[0].T
        return root

    def inverse(self) -> Array:
        return np.asarray(self.inverse_root @ self.inverse_root.T)

    def log_determinant(self) -> float:
        return -math.inf if self._is_damped else 2 * float(np.log(self._lower.diagonal()).sum())
