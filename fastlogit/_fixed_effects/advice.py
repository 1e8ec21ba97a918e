"""Pointing a fit that is slow, refused or biased, because of a large factor, to fixed effects."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from .._design.terms import Term, Terms
from .._errors import TooManyTerms, counted, warn
from .._model.fitted import Fitted
from .._optimize.plan import WIDEST_HESSIAN
from .._options import Options
from .._prepare import Prepared
from ..backends.arrays import Array

_MANY_LEVELS = 1000  # from here on a fit of the levels as terms takes seconds, and minutes if some are separated
_INCIDENTAL_LEVELS = 10  # fewer are like any other ten terms, and their bias is that of a small sample


@contextmanager
def pointing_to_fixed_effects(prepared: Prepared, options: Options) -> Iterator[None]:
    """Warns before a fit with a large factor, or adds the advice to its error if it has too many terms."""
    can_absorb = _could_absorb(prepared, options) and options.solver == "auto"
    large = [factor for factor, _ in prepared.terms.factors() if len(factor.levels or ()) >= _MANY_LEVELS]
    if not (can_absorb and large):
        yield
        return
    found = " and ".join(f"{factor.columns[0]!r} has {counted(len(factor.levels or ()), 'level')}" for factor in large)
    formula = f"{prepared.roles['y'] or 'y'} ~ ... | {' + '.join(factor.columns[0] for factor in large)}"
    advice = f"Column {found}. If you need no standard errors for those, absorb them as fixed effects: '{formula}'"
    if prepared.data.width <= WIDEST_HESSIAN:
        warn(f"This fit may be slow. {advice}")
    try:
        yield
    except TooManyTerms as error:
        raise TooManyTerms(f"{error}. {advice}") from None


def noting_short_groups(model: Fitted, prepared: Prepared, options: Options) -> Fitted:
    """Warns of matched sets and the like among the terms. A penalty or Firth's method counters their bias."""
    if not (_could_absorb(prepared, options) and model.converged):
        return model
    if not (factors := with_many_levels(prepared.terms)):
        return model
    from .bias import in_ordinary_fit

    with prepared.working():
        warnings = in_ordinary_fit(factors, prepared, model.scorer)
    return replace(model, record=model.record._replace(notes=(*model.record.notes, *warnings)))


def with_many_levels(terms: Terms) -> dict[Term, Array]:
    """Those that are only factors, each with its columns in the design."""
    large = {term for term in terms.by_block[1] if term.size + 1 >= _INCIDENTAL_LEVELS}
    return {term: terms.columns[places] for term, places in terms.whole() if term in large} if large else {}


def _could_absorb(prepared: Prepared, options: Options) -> bool:
    return not (options.alpha or options.firth or "fixed effects" in prepared.data.family.refuses)
