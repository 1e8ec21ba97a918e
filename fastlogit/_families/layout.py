"""`Layout`: the names, the shape and the order of all a model's coefficients."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._design.free import Free
from .._design.terms import Terms
from .._errors import listing
from ..backends.arrays import Array


@dataclass(frozen=True)
class Layout:
    """This class has one coefficient for each column. A family with others has a subclass.

    The caller sees them with the intercept first on the last axis. ``theta`` is flat and in the design's order.
    """

    terms: Terms
    classes: tuple[Any, ...]

    def to_caller(self, theta: Array) -> Array:
        return self.terms.to_caller(theta)

    def to_design(self, values: Array) -> Array:
        return self.terms.to_design(values).ravel()

    def entries(self) -> Array:
        """Each coefficient's place in ``theta``, in the caller's shape."""
        return self.to_caller(np.arange(self.listed(True, True).size))

    @property
    def n_rivals(self) -> int:
        """How many of a column's coefficients the data can tell apart."""
        return 1

    @property
    def has_references(self) -> bool:
        """Whether the coefficients depend on a choice of reference."""
        return any(variable.levels for variable in self.terms.variables)

    def free(self, fit_intercept: bool, multipliers: Array | None = None) -> Free:
        """All the coefficients that a fit moves. Under a penalty, ``multipliers`` has that of each column."""
        return self.terms.free(fit_intercept)

    def listed(self, fit_intercept: bool, is_penalised: bool) -> Array:
        """A mask, in the caller's shape, of the coefficients that a table lists."""
        is_listed = np.ones(1 + self.terms.size, bool)
        is_listed[0] = fit_intercept
        return is_listed

    def as_free(self, theta: Array, multipliers: Array | None) -> Array:
        """The same fit, with zeros in any coefficients that `free` holds."""
        return theta

    def balanced(self, theta: Array, multipliers: Array, signs: Array, is_lasso: bool) -> Array:
        """Of the penalised fits that are the same, the one to report. ``signs`` marks the infinite coefficients."""
        return theta

    def against_reference(self, coefficients: Array) -> Array:
        """The same fit as it would be reported without a penalty, from the caller's shape with any axes before."""
        return coefficients

    def name(self, row: int, term: str) -> str:
        """Of a coefficient in one row of the caller's shape."""
        return term

    def named(self, mask: Array) -> tuple[str, ...]:
        """The names of the coefficients where ``theta`` is not zero, in the caller's order."""
        return self.terms.named(mask)

    def labels(self, is_shown: Array) -> dict[str, list[Any]]:
        """The columns that a table of the coefficients in this mask has before their terms."""
        return {}

    def headings(self) -> dict[int, str]:
        """The rows that have odds ratios, each with what it compares."""
        return {0: ""}

    def describe_infinite(self, free: Free, signs: Array, term: str) -> str:
        """``free`` holds the coefficients that are not aliased, and ``term`` is the word for one."""
        return listing(self.named(signs))

    def describe_signs(self, undetermined: tuple[str, ...], n_infinite: int) -> str:
        return f"Even the sign of {listing(undetermined)} is undetermined."
