"""Where a smaller model lies among a larger one's coefficients, as their rows show it, whatever the terms' names."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import chain, compress, islice
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from .._design.dataset import Dataset
from .._design.free import Free
from .._design.part import Part
from .._errors import listing
from .._model.fitted import Fitted
from .._optimize.problem import Problem
from ..backends.arrays import Array
from .aliasing import column_lengths

# The share of a column's length that may lie outside the larger model's span. Aliasing allows a third as much.
_OUTSIDE = 1e-6
_SOLVED, _MOST_STEPS = 1e-11, 10_000  # for least squares by iteration, which needs a step for each link in a chain
_RUN = 4096  # rows: many beside the triangle that each run is added to, and few enough to hold as a dense matrix


class Nesting(NamedTuple):
    """The smaller problem's fit at ``x`` is the larger one's at ``through + across @ x``."""

    smaller: Problem
    larger: Problem
    through: Array  # zero, unless their offsets differ
    across: Array


def nesting(smaller: Fitted, smaller_rows: Dataset, larger: Fitted, larger_rows: Dataset) -> Nesting:
    """By least squares of the smaller model's columns, and of the difference in offsets, on the larger one's."""
    inner, outer = _problem(smaller, smaller_rows), _problem(larger, larger_rows)
    (triangle, sign), size = _side_by_side(inner, outer), outer.free.size
    our_columns, our_offset, their_offset = sign * triangle[:, size + 1 : -1], sign * triangle[:, -1], triangle[:, size]
    targets = np.column_stack([our_columns, our_offset - their_offset])
    lengths = np.linalg.norm(targets, axis=0)
    lengths[-1] += math.sqrt(outer.data.totals.n_rows)  # offsets are log-odds, and may differ by rounding alone
    if (is_outside := np.linalg.norm(targets[size:], axis=0) > _OUTSIDE * lengths).any():
        names = [*smaller.design_terms.design_names()[inner.free.columns], "the difference in their offsets"]
        outside = listing(compress(names, is_outside))
        raise ValueError(f"smaller is not nested in larger, whose terms do not determine {outside}")
    solved = solve_triangular(triangle[:size, :size], targets[:size])
    return Nesting(inner, outer, solved[:, -1], solved[:, :-1])


def is_spanned(smaller_rows: Dataset, larger_rows: Dataset) -> bool:
    """For models with fixed effects, whose columns are too many for `nesting`. A random mix of them stands for all."""
    from scipy.sparse.linalg import LinearOperator, lsmr

    inner, outer = smaller_rows.centred(), larger_rows.centred()
    mix = np.random.default_rng(0).uniform(1, 2, inner.width) / column_lengths(inner)
    target = np.concatenate(list(inner.map(Part.linear_predictor, mix)))
    target -= np.concatenate(list(outer.map(Part.linear_predictor, np.zeros(outer.width))))
    parts, lengths = list(outer.map(lambda part: part)), column_lengths(outer)
    ends = np.cumsum([part.rows.design.n_rows for part in parts])[:-1]

    def times(theta: Array) -> Array:
        return np.concatenate([part.times(theta / lengths) for part in parts])

    def transposed_times(values: Array) -> Array:
        return np.asarray(sum(map(Part.transposed_times, parts, np.split(values, ends))) / lengths)

    design = LinearOperator((target.size, outer.width), times, transposed_times, dtype=float)
    left = lsmr(design, target, atol=_SOLVED, btol=_SOLVED, conlim=0, maxiter=_MOST_STEPS)[3]
    return bool(left <= _OUTSIDE * np.linalg.norm(target))


def _problem(model: Fitted, rows: Dataset) -> Problem:
    """With an entry for each column, other than those of the model's aliased terms."""
    has_intercept = model.record.fit_intercept
    is_free = np.r_[has_intercept, ~model.aliased_columns[1:]]
    return Problem(rows.centred() if has_intercept else rows, Free.of_columns(np.flatnonzero(is_free), rows.width))


def _side_by_side(smaller: Problem, larger: Problem) -> tuple[Array, float]:
    """The R of a QR factorisation of the larger problem's columns and offset, and then the smaller one's.

    It comes with a sign, which is -1 if the event of one is the non-event of the other.
    """
    triangle: Array = np.empty((0, larger.free.size + smaller.free.size + 2))
    signs = {1.0, -1.0}
    for ours, theirs in zip(_runs(smaller), _runs(larger), strict=True):
        signs = {sign for sign in signs if smaller.data.family.may_be_same_outcome(ours[:, :2], theirs[:, :2], sign)}
        if not signs:
            raise ValueError(
                "smaller and larger must be fitted to the same rows in the same order, "
                "but their outcomes or weights differ"
            )
        triangle = np.asarray(np.linalg.qr(np.r_[triangle, np.c_[theirs[:, 2:], ours[:, 2:]]], mode="r"))
    return triangle, max(signs)


def _runs(problem: Problem) -> Iterator[Array]:
    """Of one length, since two readings of a file need not cut it into the same parts."""
    pieces = chain.from_iterable(problem.data.map(_pieces, problem.free.columns))
    rows = chain.from_iterable(pieces)
    while run := list(islice(rows, _RUN)):
        yield np.array(run)


def _pieces(part: Part, columns: Array) -> Iterator[Array]:
    """The outcome, the weight, these columns and the offset, of the rows that have any weight."""
    outcome, weight = part.rows.outcome, part.rows.weights()
    offset = np.zeros(weight.size) if part.rows.offset is None else part.rows.offset
    for run, matrix in part.runs(part.rows.design.width):
        yield np.column_stack([outcome[run], weight[run], matrix.toarray()[:, columns], offset[run]])[weight[run] > 0]
