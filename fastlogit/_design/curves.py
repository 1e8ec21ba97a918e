"""Fixing the basis of a polynomial or a spline from the training rows, and the exact quantiles that knots need.

A row of counts stands for its observations.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from .._formula.bases import Basis, Polynomials, Spline
from .._formula.calls import Operand
from .._input.batch import Batch
from .._input.parts import Parts
from .._input.usable import has_fraction
from ..backends import threads
from ..backends.arrays import CELLS_IN_CACHE, Array
from .encoding import Frame
from .fills import Fill, filled, left_missing
from .terms import Variable

_BITS = 8  # of a value that each round of the search settles
_SIGN = np.uint64(1 << 63)
_SHOVE = 1 / 8  # of the way to the next knot. R moves a knot that falls on an end so far inside


class SortedValues(NamedTuple):
    """Values in ascending order, each of which may stand for several observations."""

    values: Array
    counts: Array | None = None

    @classmethod
    def of(cls, values: Array, counts: Array | None) -> SortedValues:
        """Without the missing values. ``values`` may be sorted in place."""
        if counts is None:
            values.sort()
            return cls(values[: values.searchsorted(np.nan)])
        known = np.flatnonzero(~np.isnan(values) & (counts > 0))
        order = known[np.argsort(values[known])]
        return cls(values[order], counts[order])

    def total(self) -> int:
        return self.values.size if self.counts is None else int(self.counts.sum())

    def at(self, ranks: Array) -> Array:
        return self.values.take(ranks if self.counts is None else np.cumsum(self.counts).searchsorted(ranks, "right"))

    def below(self, limits: Array) -> Array:
        places = self.values.searchsorted(limits)
        return np.asarray(places if self.counts is None else np.r_[0, np.cumsum(self.counts)][places])


def learn_basis(operand: Operand, batches: Parts, fills: tuple[Fill, ...]) -> Basis:
    variable = Variable(operand.name, formula=operand.expression)
    fills = tuple(fill for fill in fills if fill.column in variable.columns)
    counts = observation_counts(batches)
    samples = batches.derive(_sample, variable, fills, counts)
    if operand.function == "poly":
        return _polynomials(operand, samples)
    pieces = operand.size if operand.function == "ns" else operand.size - 2
    knots = even_quantiles(samples, pieces)
    if fills and not np.diff(knots).all():  # a pile on the mean would kink the curve
        known = batches.derive(_sample, variable, left_missing(fills, variable.columns), counts)
        knots = even_quantiles(known, pieces) if any(known.map(SortedValues.total)) else knots
    return Spline(str(operand.function), tuple(_inside_the_ends(knots, operand.name).tolist()))


def _sample(
    batch: Batch, variable: Variable, fills: tuple[Fill, ...], counts: Callable[[Batch], Array | None]
) -> SortedValues:
    columns = filled(batch, fills).predictors
    assert isinstance(columns, dict)
    frame, values = Frame.of([variable], columns, batch.origin), np.empty(batch.n_rows)
    threads.in_runs(lambda run: np.copyto(values[run], frame.take(run).argument(variable)), values.size, CELLS_IN_CACHE)
    return SortedValues.of(values, counts(batch))


def _inside_the_ends(knots: Array, name: str) -> Array:
    inner = knots[1:-1]
    if knots[0] == knots[-1]:
        raise ValueError(f"{name} needs values that vary, but all are {knots[0]:.10g}")
    for end in knots[[0, -1]]:
        if (is_on_end := inner == end).any():
            if is_on_end.all():
                raise ValueError(
                    f"{name} has no room for knots, as so many rows have the value {end:.10g}; "
                    "use poly or log1p, or add a 0/1 column for those rows"
                )
            gaps = inner[~is_on_end] - end
            inner[is_on_end] += _SHOVE * gaps[np.abs(gaps).argmin()]
    return knots


def _polynomials(operand: Operand, values: Parts) -> Polynomials:
    """By the Stieltjes procedure: each degree is made orthogonal to the two before it."""
    distinct = sorted(set().union(*values.map(_first_distinct, operand.size + 1)))
    if len(distinct) <= operand.size:
        raise ValueError(f"{operand.name} needs over {operand.size} different values, but has {len(distinct)}")
    basis, origin = Polynomials((), (math.sqrt(sum(values.map(SortedValues.total))),)), distinct[0]
    for _ in range(operand.size):
        centres = (*basis.centres, origin + sum(values.map(_last_squared, basis, origin)))
        norm = math.sqrt(sum(values.map(_last_squared, Polynomials(centres, (*basis.norms, 1.0)), None)))
        if not 0 < norm < math.inf:
            raise ValueError(f"the values of {operand.name} are too large or too small for float64; rescale them")
        basis = Polynomials(centres, (*basis.norms, norm))
    return basis


def _first_distinct(sample: SortedValues, count: int) -> list[float]:
    values, found = sample.values, list[float]()
    while values.size and len(found) < count:
        found.append(float(values[0]))
        values = values[values.searchsorted(values[0], "right") :]
    return found


def _last_squared(sample: SortedValues, basis: Polynomials, origin: float | None) -> float:
    """The sum of the last polynomial's squares, each times its value's distance from any ``origin``."""
    total, step = 0.0, CELLS_IN_CACHE // (basis.size + 2)
    with np.errstate(all="ignore"):
        for run in (slice(start, start + step) for start in range(0, sample.values.size, step)):
            squares = basis.with_constant(sample.values[run])[-1] ** 2
            squares = squares if sample.counts is None else squares * sample.counts[run]
            total += float(squares.sum() if origin is None else (squares * (sample.values[run] - origin)).sum())
    return total


def observation_counts(batches: Parts) -> Callable[[Batch], Array | None]:
    """What gives the observations in each row of a batch: its trials, times its weight if the weights are counts."""
    return _trials if any(batches.map(_has_fractions)) else _frequencies


def _has_fractions(batch: Batch) -> bool:
    return (weights := batch.numbers("sample_weight")) is not None and has_fraction(weights)


def _trials(batch: Batch) -> Array | None:
    return batch.numbers("trials")


def _frequencies(batch: Batch) -> Array | None:
    return batch.weight_with_trials() if "sample_weight" in batch.roles else _trials(batch)


def even_quantiles(samples: Parts, pieces: int) -> Array:
    """From the least value to the greatest, with so many even steps between. They are R's default, type 7."""
    ranks, remainders = np.divmod(np.arange(pieces + 1) * (sum(samples.map(SortedValues.total)) - 1), pieces)
    below, above = _order_statistics(samples, np.r_[ranks, ranks + (remainders > 0)]).reshape(2, -1)
    return np.asarray(below + remainders / pieces * (above - below))


def _order_statistics(samples: Parts, ranks: Array) -> Array:
    """Each is the greatest float with at most ``rank`` values below it, and its bits are found a few at a time."""
    if len(samples) == 1:
        return next(samples.map(SortedValues.at, ranks))
    keys = np.zeros(ranks.size, np.uint64)
    for shift in range(64 - _BITS, -1, -_BITS):
        candidates = keys[:, None] + (np.arange(1 << _BITS, dtype=np.uint64) << np.uint64(shift))
        counts = reduce(add, samples.map(SortedValues.below, _floats(candidates)))
        keys = np.where(counts <= ranks[:, None], candidates, 0).max(axis=1)
    return _floats(keys)


def _floats(keys: Array) -> Array:
    """Keys are in the order of the floats that they stand for. Those past either infinity count as that."""
    floats = np.where(keys & _SIGN, keys ^ _SIGN, ~keys).view(np.float64)
    return np.where(np.isnan(floats), np.copysign(np.inf, floats), floats)
