"""Cholesky factors that cope with a singular or ill-conditioned matrix."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from scipy.linalg import blas, lapack, solve_triangular

from .._errors import ConvergenceError
from ..backends.arrays import Array
from ..backends.caching import cached_property

# A pivot that is a smaller share than this of the terms that cancelled to leave it may be mostly rounding.
_LEAST_PIVOT = 1e-10
# `square_root` sums smaller pivots than this afresh. The directions that it leaves are then good to 14 digits.
_SECOND_LOOK = 1e-4
_DAMPINGS = 10.0 ** np.arange(-13, 1, 2)  # shares of the diagonal, from just above rounding
_QR_BLOCK = 64  # columns of workspace, without which LAPACK falls back to its slow, unblocked method


class Cholesky:
    """Of a positive semi-definite matrix. Where that is singular, just enough is added to its diagonal."""

    _is_ill_conditioned: bool | None = None

    def __init__(self, matrix: Array) -> None:
        self._diagonal = matrix.diagonal()
        self._lower, failed = lapack.dpotrf(matrix.T, lower=True)
        self._is_damped = bool(failed)
        if failed or not math.isfinite(self._lower[-1, -1] + blas.dasum(self._diagonal)):
            self._damp(matrix)

    @classmethod
    def of_root(cls, root: Array) -> Cholesky:
        """Of ``root.T @ root``, by QR. Forming that product would lose half the digits."""
        lower = np.triu(lapack.dgeqrf(root, lwork=_QR_BLOCK * root.shape[1])[0][: root.shape[1]]).T
        factor = cls.__new__(cls)
        vars(factor).update(_lower=lower, _diagonal=np.square(root).sum(0), _is_damped=False)
        return factor

    def _damp(self, matrix: Array) -> None:
        scale = np.where(self._diagonal > 0, self._diagonal, 1.0)
        if np.isfinite(matrix).all():
            for damping in _DAMPINGS:
                self._lower, failed = lapack.dpotrf(matrix + np.diag(damping * scale), lower=True)
                if not failed:
                    return
        raise ConvergenceError("the Hessian overflowed; bring the columns to a common scale")

    def is_ill_conditioned(self, noise: Array | None = None) -> bool:
        """Whether the matrix could be singular but for rounding, or for this much more noise on its diagonal."""
        if noise is not None:
            return self._is_lost_in(_LEAST_PIVOT * self._diagonal + noise)
        if self._is_ill_conditioned is None:  # the stopping rule asks more than once
            self._is_ill_conditioned = self._is_lost_in(_LEAST_PIVOT * self._diagonal)
        return self._is_ill_conditioned

    def _is_lost_in(self, noise: Array) -> bool:
        return self._is_damped or not (noise @ np.square(self.inverse_root)).max() < 1

    def solve(self, vector: Array) -> Array:
        solved: Array = blas.dtrsv(self._lower, blas.dtrsv(self._lower, vector, lower=True), lower=True, trans=1)
        return solved

    @property
    def root(self) -> Array:
        """Upper triangular, with ``root.T @ root`` the matrix."""
        return np.asarray(self._lower.T)

    @cached_property
    def inverse_root(self) -> Array:
        """Upper triangular, with ``inverse_root @ inverse_root.T`` the inverse."""
        root: Array = lapack.dtrtri(self._lower, lower=True)[0].T
        return root

    def inverse(self) -> Array:
        return np.asarray(self.inverse_root @ self.inverse_root.T)

    def log_determinant(self) -> float:
        return -math.inf if self._is_damped else 2 * float(np.log(np.abs(self._lower.diagonal())).sum())


def square_root(products: Array, products_along: Callable[[Array], Array]) -> Array:
    """``root`` with ``root.T @ root`` a matrix of sums of products, accurate in every direction.

    Such sums keep nothing of columns that agree to eight digits, such as start and end times. A pivoted
    Cholesky factor finds the directions in which they cancel. ``products_along(directions)`` must then
    sum ``directions.T @ products @ directions`` afresh, cancelling within each row first.
    """
    scale = np.sqrt(np.where(products.diagonal() > 0, products.diagonal(), 1.0))
    upper, pivots, rank, _ = lapack.dpstrf(products / scale / scale[:, None], tol=_SECOND_LOOK)
    upper, unpivot, rest = np.triu(upper), np.argsort(pivots), np.eye(scale.size - rank)
    if not rank:  # the sums are all zero, or have overflowed
        return Cholesky(products).root
    if rest.size:
        scaled = np.vstack([-solve_triangular(upper[:rank, :rank], upper[:rank, rank:]), rest])
        weak = scaled[unpivot] / scale[:, None]
        upper[rank:, rank:] = square_root(products_along(weak), lambda weaker: products_along(weak @ weaker))
    return np.asarray(upper[:, unpivot] * scale)


def pivoted_root(matrix: Array, least: float = -1.0) -> tuple[Array, Array]:
    """A matrix that times its transpose gives a semi-definite one, with as many columns as its rank; and its pivots.

    A pivot under ``least`` counts as zero. By default LAPACK sets that from the rounding.
    """
    factor, order, rank, _ = lapack.dpstrf(matrix, least, lower=True)
    return np.tril(factor)[np.argsort(order), :rank], factor.diagonal()[:rank] ** 2
