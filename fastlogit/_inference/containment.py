"""Whether one model's terms lie within another's, as far as their definitions show without any rows."""

from __future__ import annotations

from .._design.terms import Terms
from .._design.variables import Term, Variable
from .._errors import listing, warn
from .._formula.bases import Polynomials, Spline

_CUBIC = 3


def check_nested(smaller: Terms, larger: Terms) -> None:
    """Splines with other knots are not nested. Any other term that is not evidently there may yet be determined."""
    if smaller.table is None:
        return
    keys = {term.key for term in larger.table or () if not any(one.basis for one in term.variables)}
    others = (term for term in smaller.table if term.key not in keys)
    extra = [term for term in others if not any(_term_is_within(term, wider) for wider in larger.table or ())]
    for ours in (variable for term in extra for variable in term.variables if isinstance(variable.basis, Spline)):
        rivals = [one for one in larger.variables if one.expression == ours.expression and one.basis]
        if rivals and not any(_is_within(ours, theirs) for theirs in rivals):
            raise ValueError(
                f"{ours.name} in smaller is not nested in {rivals[0].name} in larger, which lacks its knots; "
                "compare their aic instead"
            )
    if extra:
        names = listing(term.name for term in extra)
        warn(f"larger lacks {names}, so the test holds only if its own columns determine them")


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
        case Spline() as coarse, Spline() as fine:
            return (coarse.function, fine.function) != ("bs", "ns") and {*coarse.knots} <= {*fine.knots}
    return False
