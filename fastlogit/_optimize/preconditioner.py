"""What L-BFGS asks of a stand-in for the Hessian."""

from __future__ import annotations

from typing import Protocol, Self

from ..backends.arrays import Array


class Preconditioner(Protocol):
    def solve(self, vector: Array) -> Array: ...

    def inverse_form(self, vector: Array) -> float:
        """``vector @ solve(vector)``."""


class MaskablePreconditioner(Preconditioner, Protocol):
    """One that a lasso can use."""

    @property
    def diagonal(self) -> Array:
        """The Hessian's own."""

    def within(self, moving: Array) -> Self:
        """For the entries that a mask marks. It ignores the others."""

    def form(self, entries: Array, vectors: Array) -> Array:
        """``vector @ hessian @ vector``, roughly, for each row of a matrix that has only these entries."""
