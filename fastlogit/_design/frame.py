"""`Frame`: some rows of a table, from which a model's variables and terms are computed. R calls it a model frame."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from .._errors import listing
from .._formula import arithmetic
from .._input.columns import Column, Factor, as_factor, as_numbers, match
from .._input.origin import Origin
from ..backends.arrays import Array
from .variables import Term, Variable


class Matched(NamedTuple):
    """A factor's column, and the place of each of its levels among the model's, or -1."""

    factor: Factor
    places: Array


class Cells(NamedTuple):
    """A term's stored cells. In each row, ``values[j]`` belongs to its coefficient ``codes + shifts[j]``.

    Where the codes or the values are the same in all rows, their axis of rows has length 1.
    """

    codes: Array  # (rows,), from the factors. A row at a reference level has the code ``size``
    shifts: Array
    values: Array  # (shifts, rows), from the numeric variables
    size: int

    def times(self, coefficients: Array) -> Array:
        """From (predictors, size) to (predictors, rows)."""
        padded = np.concatenate([coefficients, np.zeros((len(coefficients), self.shifts[-1] + 1))], axis=1)
        if self.codes.size == 1:
            return np.asarray(np.dot(padded[:, self.codes[0] + self.shifts], self.values))
        pairs = zip(self.shifts, self.values, strict=True)
        return np.asarray(sum(padded[:, shift:].take(self.codes, axis=1) * values for shift, values in pairs))

    def transposed_times(self, weights: Array) -> Array:
        """From (vectors, rows) to (vectors, size)."""
        sums = np.zeros((len(weights), self.size + self.shifts[-1] + 1))
        if self.codes.size == 1:
            summed = weights.sum(axis=1, keepdims=True) if self.values.shape[1] == 1 else weights
            sums[:, self.codes[0] + self.shifts] = summed @ self.values.T
            return sums[:, : self.size]
        for shift, values in zip(self.shifts, self.values, strict=True):
            for total, weight in zip(sums, weights, strict=True):
                total[shift : shift + self.size] += np.bincount(self.codes, weight * values, self.size + 1)[:-1]
        return sums[:, : self.size]


class Frame:
    def __init__(
        self,
        numbers: Mapping[str, Array],
        factors: Mapping[str, Matched],
        origin: Origin,
        computed: dict[str, Array] | None = None,
    ) -> None:
        """``numbers`` go by the names of columns. ``factors``, and any `values` already computed, go by variables."""
        self.numbers, self.factors, self.origin, self._values = numbers, factors, origin, computed or {}

    @classmethod
    def of(cls, variables: Iterable[Variable], columns: Mapping[str, Column], origin: Origin) -> Frame:
        numbers, factors = {}, {}
        for variable in variables:
            if variable.levels:
                factor = as_factor(columns[variable.columns[0]])
                factors[variable.name] = Matched(factor, np.array(match(factor.levels, variable.levels), int))
            else:
                numbers.update({name: _numeric(columns[name], name) for name in variable.columns})
        return cls(numbers, factors, origin)

    def take(self, run: slice) -> Frame:
        numbers = {name: column[run] for name, column in self.numbers.items()}
        factors = {name: Matched(factor[run], places) for name, (factor, places) in self.factors.items()}
        return Frame(numbers, factors, self.origin.take(run))

    def setting(self, values: Mapping[str, Any], variables: Iterable[Variable]) -> Frame:
        """With some columns at one value in all rows. A factor's value is one of the model's levels."""
        numbers, factors, computed = {}, {}, dict(self._values)
        for variable in variables:
            for name in values.keys() & variable.columns:
                computed.pop(variable.name, None)
                if variable.levels:
                    place = variable.levels.index(values[name])
                    factors[variable.name] = Matched(Factor([values[name]], np.zeros(1, int)), np.array([place]))
                else:
                    numbers[name] = np.array([float(values[name])])
        rest: tuple[Any, Any] = self.numbers, self.factors  # not copied: they may be many, or be made on demand
        return Frame(ChainMap(numbers, rest[0]), ChainMap(factors, rest[1]), self.origin, computed)

    def argument(self, variable: Variable) -> Array:
        """A numeric variable's values before any basis."""
        columns = self._floats(variable)
        values = arithmetic.value(variable.expression, columns)
        if variable.formula is not None and not np.isfinite(values).all():
            self._require_defined(variable.name, values, columns)
        return np.asarray(values)

    def values(self, variable: Variable) -> Array:
        """Of a numeric variable: (size, rows)."""
        if variable.formula is None:  # not kept, as a sparse matrix's columns would then all be dense at once
            return self.argument(variable)[None]
        if variable.name not in self._values:
            argument = self.argument(variable)
            self._values[variable.name] = variable.basis.values(argument) if variable.basis else argument[None]
        return self._values[variable.name]

    def slopes(self, variable: Variable, column: str) -> Array:
        """The derivatives of its `values` by a column."""
        inner = np.atleast_2d(arithmetic.slope(variable.expression, self._floats(variable), column))
        if variable.basis is None:
            return inner
        outer = variable.basis.slopes(self.argument(variable))
        return outer if variable.expression == column else np.asarray(outer * inner)

    def cells(self, term: Term, slope_of: tuple[Variable, str] | None = None) -> Cells:
        """``slope_of`` is a variable and a column, whose `slopes` then take the place of that variable's values."""
        codes, shifts, blocks, stride, size = np.zeros(1, np.intp), np.zeros(1, np.intp), [], 1, term.size
        for variable in term.variables:
            if variable.levels:
                factor, places = self.factors[variable.name]
                steps = np.where(places < variable.has_reference, size, (places - variable.has_reference) * stride)
                own = np.append(steps, size).take(factor.codes)  # code -1 is a missing value
                codes = np.minimum(codes + own, size) if codes.any() else own
            else:
                is_sloped = slope_of is not None and slope_of[0] == variable
                blocks.append(self.slopes(*slope_of) if slope_of and is_sloped else self.values(variable))
                shifts = (stride * np.arange(variable.size)[:, None] + shifts).ravel()
            stride *= variable.size
        return Cells(codes, shifts, reduce(_products, blocks) if blocks else np.ones((1, 1)), size)

    def _floats(self, variable: Variable) -> dict[str, Array]:
        return {name: np.asarray(self.numbers[name], np.float64) for name in variable.columns}

    def _require_defined(self, name: str, values: Array, columns: dict[str, Array]) -> None:
        """Rows that were missing or infinite to begin with are reported elsewhere."""
        inputs = np.broadcast_arrays(*columns.values())
        if (is_wrong := ~np.isfinite(values) & np.isfinite(inputs).all(axis=0)).any():
            row = int(is_wrong.argmax())
            verbs = ["is" if column.size == values.size else "is set to" for column in columns.values()]
            found = listing(map("column {!r} {} {:.10g}".format, columns, verbs, (one[row] for one in inputs)))
            raise ValueError(f"{name} has no finite value in {self.origin.describe(row)}, where {found}")


def _numeric(column: Column, name: str) -> Array:
    return as_numbers(column, f"column {name!r}") if isinstance(column, Factor) else column


def _products(fast: Array, slow: Array) -> Array:
    products = slow[:, None] * fast
    return np.asarray(products.reshape(len(fast) * len(slow), products.shape[-1]))
