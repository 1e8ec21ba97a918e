"""Matching ``penalty_factor`` to the terms. Its values are multipliers here, as a factor is a column of categories."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from .._errors import counted, flag, listing
from .._options import PenaltyFactor
from ..backends.arrays import Array
from .terms import Terms
from .variables import Term, with_references


def with_multipliers(terms: Terms, given: PenaltyFactor, fit_intercept: bool) -> tuple[Terms, tuple[float, ...]]:
    """The model's terms and the multiplier of each, given ``terms`` in which every level has a coefficient.

    A factor with no penalty on any level gets a reference level, as in a fit with no penalty.
    """
    values = _by_name(terms, given) if isinstance(given, Mapping) else _by_position(terms, given, fit_intercept)
    if terms.table is None:
        return terms, tuple(values.tolist())
    final = terms.with_table(list(with_references(terms.table, unpenalised_terms(terms, values), fit_intercept)))
    by_name = dict(zip(terms.names, values.tolist(), strict=True))
    return final, tuple(by_name[name] for name in final.names)


def unpenalised_terms(terms: Terms, multipliers: Sequence[float] | Array) -> set[Term]:
    """Those of a table whose coefficients all have a multiplier of zero."""
    values = np.r_[0.0, multipliers]
    return {term for term, places in terms.whole() if not values[places].any()} if terms.table else set()


def unpenalised_factors(terms: Terms, multipliers: Sequence[float] | Array) -> set[str]:
    """The names of the columns that are factors in such terms."""
    return {one.columns[0] for term in unpenalised_terms(terms, multipliers) for one in term.variables if one.levels}


def _by_name(terms: Terms, given: Mapping[str, float]) -> Array:
    """A level's own name counts before its factor's."""
    columns = [term.name for term, _ in terms.whole()]
    if unknown := sorted(given.keys() - {*columns, *terms.names}):
        raise ValueError(
            f"{flag('penalty_factor')} names {listing(map(repr, unknown))}, which is no predictor or term of X; "
            f"the predictors are {listing(map(repr, columns))}"
        )
    return np.array([given.get(name, given.get(term.name, 1.0)) for term, _ in terms.whole() for name in term.names])


def _by_position(terms: Terms, given: Array, fit_intercept: bool) -> Array:
    """There may be a value for each level, for each column, or for each term that the model will have."""
    if given.size == terms.size:
        return given
    table, wanted = terms.table or (), f"each of X's {counted(terms.size, 'term')}"
    if any(term.size != 1 or term.factor for term in table):
        if given.size == len(table):
            return np.repeat(given, [term.size for term in table])
        if (values := _with_zeros_for_references(terms, given, fit_intercept)) is not None:
            return values
        wanted += f" ({listing(terms.names)}) or each of its {counted(len(table), 'predictor')}"
    raise ValueError(
        f"{flag('penalty_factor')} has {counted(given.size, 'value')}, but needs one for {wanted}; "
        "or give a mapping from names to values"
    )


def _with_zeros_for_references(terms: Terms, given: Array, fit_intercept: bool) -> Array | None:
    """None unless the values line up, and each factor has all zeros or none, which leaves no doubt where it ends."""
    values, needs_reference = given, fit_intercept
    for term, places in terms.whole():
        levels = slice(places.start - 1, places.stop - 1)  # there is no value for the intercept
        if term.factor and not values[levels].all():
            values = np.insert(values, levels.start, 0.0) if needs_reference else values
            if values[levels].any():
                return None
            needs_reference = True
    return values if values.size == terms.size else None
