"""Whether one model's terms lie within another's, as far as their definitions show, or a sample of their arrays."""

from __future__ import annotations

import numpy as np

from .._design.terms import Terms
from .._design.variables import Term, Variable
from .._formula.bases import Polynomials, Spline
from .._model.fitted import Fitted
from .kept_rows import kept_samples

_CUBIC = 3
_OUTSIDE_IN_SAMPLE = (
    1e-5  # of a column's length. So much may lie outside other columns' span for rounding, even in float32
)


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
    return has_all and all(
        other.levels or any(_is_within(one, other) for one in ours.variables) for other in theirs.variables
    )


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
