"""Whether a smaller model lies within a larger one: as their terms show it, and as their rows do."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import chain, compress, islice
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from .._design.dataset import Dataset, Part
from .._design.free import Free
from .._design.terms import Term, Terms, Variable
from .._errors import listing
from .._formula.bases import Polynomials, Spline
from .._model.fitted import Fitted
from .._optimize.problem import Problem
from ..backends.arrays import Array
from .aliasing import column_lengths
from .kept_rows import kept_samples

_CUBIC = 3
# Of a column's length. So much may lie outside other columns' span for rounding, even in float32.
_OUTSIDE_IN_SAMPLE = 1e-5


def not_evidently_nested(smaller: Fitted, larger: Fitted) -> list[str]:
    """What the larger model seems to lack. Its columns may yet determine these, but only the rows can show that."""
    lacks = [term.name for term in _extra_terms(smaller.design_terms, larger.design_terms)]
    if smaller.design_terms.table is None and larger.design_terms.table is not None:
        lacks += smaller.terms  # an array's columns have no names to look for
    # A curve spans a line, or a simpler curve, only beside a constant.
    is_curved = any(one.basis for one in larger.design_terms.variables) and not {*smaller.terms} <= {*larger.terms}
    if (_has_constant(smaller) or is_curved) and not _has_constant(larger):
        lacks.append("an intercept")
    factors = {one.columns[0] for one in (*larger.design_terms.absorbed, *larger.design_terms.variables) if one.levels}
    lacks += [factor.name for factor in smaller.design_terms.absorbed if factor.name not in factors]
    if _offsets_differ(smaller, larger):
        lacks.append("the difference in their offsets")
    return lacks + _extra_columns(smaller, larger)


def _extra_columns(smaller: Fitted, larger: Fitted) -> list[str]:
    """Those of one array that the other's do not determine, even in a few rows."""
    if (samples := kept_samples(smaller, larger)) is None:
        return []
    cells = np.column_stack(samples).astype(np.float64)
    if not len(cells := cells[np.isfinite(cells).all(axis=1)]):
        return []
    lengths, cells = np.linalg.norm(cells, axis=0), cells - cells.mean(axis=0)
    ours, theirs = np.split(cells, [samples[0].shape[1]], axis=1)
    basis = np.linalg.qr(theirs)[0]
    is_outside = np.linalg.norm(ours - basis @ (basis.T @ ours), axis=0) > _OUTSIDE_IN_SAMPLE * lengths[: ours.shape[1]]
    return [f"the values of smaller's x{column}" for column in np.flatnonzero(is_outside)]


def _offsets_differ(smaller: Fitted, larger: Fitted) -> bool:
    """Other than by columns that the larger model has. An offset that came as values has no name to go by."""
    names = [name for model in (smaller, larger) for role, name in model.record.roles if role == "offset"]
    if len(names) == 2 and (None in names or names[0] == names[1]):
        return False
    return not {*names} <= {term.column for term in larger.design_terms.table or () if term.column}


def _has_constant(model: Fitted) -> bool:
    """A factor with no reference level has one too."""
    has_factor = any(term.block == "coded" for term in model.design_terms.table or ())
    return model.record.fit_intercept or has_factor or model.absorbed is not None


def _extra_terms(smaller: Terms, larger: Terms) -> list[Term]:
    """Splines with other knots are surely not nested, and are an error."""
    table = [*(larger.table or ()), *(Term((factor,)) for factor in larger.absorbed)]
    keys = {term.key for term in table if not any(one.basis for one in term.variables)}
    others = (term for term in smaller.table or () if term.key not in keys)
    extra = [term for term in others if not any(_term_is_within(term, wider) for wider in table)]
    for ours in (variable for term in extra for variable in term.variables if isinstance(variable.basis, Spline)):
        rivals = [one for one in larger.variables if one.expression == ours.expression and one.basis]
        if rivals and not any(_is_within(ours, theirs) for theirs in rivals):
            raise ValueError(
                f"{ours.name} in smaller is not nested in {rivals[0].name} in larger, which lacks its knots; "
                "compare their aic instead"
            )
    return extra


def _term_is_within(ours: Term, theirs: Term) -> bool:
    """Any further variables must be factors, whose levels add up to the term without them."""
    has_all = all(any(_is_within(one, other) for other in theirs.variables) for one in ours.variables)
    numeric = (other for other in theirs.variables if not other.levels)
    return has_all and all(any(_is_within(one, other) for one in ours.variables) for other in numeric)


def _is_within(ours: Variable, theirs: Variable) -> bool:
    if theirs.levels:
        return ours.columns == theirs.columns
    if ours.levels or ours.expression != theirs.expression:
        return False
    match ours.basis, theirs.basis:
        case None, _:
            return True
        case Polynomials() as lower, Polynomials() as higher:
            return lower.size <= higher.size
        case Polynomials() as curve, Spline() as spline:
            return curve.size <= (_CUBIC if spline.function == "bs" else 1)
        case Spline() as spline, Polynomials() as curve:  # with no inner knots it is a line or a cubic
            return len(spline.knots) == 2 and spline.size <= curve.size
        case Spline() as coarse, Spline() as fine:
            return (coarse.function, fine.function) != ("bs", "ns") and {*coarse.knots} <= {*fine.knots}
    return False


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
