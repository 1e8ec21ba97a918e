"""How nearly the terms determine each other: correlations and variance inflation factors (VIFs)."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .._design.dataset import LEAST_VARIANCE
from .._design.terms import Terms
from .._estimate.rank import independent_columns, storage_noise
from .._optimize.cholesky import Cholesky
from .._optimize.costs import WIDEST_HESSIAN
from .._prepare import Prepared
from ..backends.arrays import Array

_LEAST_LOADING = 1e-6  # of a redundant column's length; a smaller share in it may be rounding


class Inflation(NamedTuple):
    """Of a predictor: a whole term, or all those that share columns, as ``age * smoke`` or ``x + I(x^2)`` do.

    Such terms are correlated by design. Centring a column would change that, and no prediction.
    """

    name: str
    places: Array  # in the caller's order, after the intercept
    vif: float  # for several coefficients, the generalised VIF to the power 1 / df, on the scale of a plain one


class Collinearity(NamedTuple):
    correlation: Array | None  # between terms; None if there are too many
    vif: Array  # of each term
    columns: list[Inflation]


def collinearity(prepared: Prepared) -> Collinearity:
    """Matrices here are in the caller's order, with the intercept first."""
    data, terms = prepared.data.centred(), prepared.terms
    vif = np.full(data.width, np.nan)
    if data.width > WIDEST_HESSIAN:
        return Collinearity(None, vif[1:], [])
    gram = data.gram()
    used, noise = np.flatnonzero(terms.to_caller(terms.usable_columns(gram[0]))), terms.to_caller(storage_noise(data))
    gram = terms.to_caller(gram)
    scatter = gram - np.outer(gram[0], gram[0] / gram[0, 0])
    spread = np.sqrt(np.where(scatter.diagonal() > LEAST_VARIANCE * gram.diagonal(), scatter.diagonal(), np.nan))
    correlation = np.clip(scatter / spread / spread[:, None], -1, 1)
    inverse, is_determined = np.zeros_like(gram), np.zeros(data.width, bool)
    inverse[np.ix_(used, used)], is_determined[used] = _inverse(gram[np.ix_(used, used)], noise[used])
    inverse *= spread * spread[:, None]  # now that of the correlations
    vif[used] = np.where(is_determined, np.inf, inverse.diagonal())[used]
    columns = [
        Inflation(name, at, _generalised_vif(correlation[np.ix_(at, at)], inverse[np.ix_(at, at)], vif[at]))
        for name, at in _predictors(terms)
    ]
    return Collinearity(correlation[1:, 1:], vif[1:], columns)


def _predictors(terms: Terms) -> Iterator[tuple[str, Array]]:
    """The names and the places of each set of terms that shared columns link."""
    from scipy.cluster.hierarchy import DisjointSet

    whole = [([name for one in term.variables for name in one.columns], term, at) for term, at in terms.whole()]
    linked, members = DisjointSet(name for names, _, _ in whole for name in names), defaultdict(list)
    for first, second in (pair for names, _, _ in whole for pair in pairwise(names)):
        linked.merge(first, second)
    for names, term, at in whole:
        members[linked[names[0]]].append((term.name, np.r_[at]))
    for found in members.values():
        yield " + ".join(name for name, _ in found), np.concatenate([places for _, places in found])


def _inverse(gram: Array, noise: Array) -> tuple[Array, Array]:
    """The inverse over the independent columns, and a mask of the columns that others determine."""
    kept, inverse = independent_columns(gram, noise), np.zeros_like(gram)
    inverse[np.ix_(kept, kept)] = Cholesky(gram[np.ix_(kept, kept)]).inverse()
    # A kept column that helps determine a redundant one is in turn determined by it.
    loadings = np.abs(inverse @ gram[:, ~kept]) * np.sqrt(gram.diagonal())[:, None]
    return inverse, ~kept | (loadings > _LEAST_LOADING * np.sqrt(gram.diagonal()[~kept])).any(axis=1)


def _generalised_vif(correlation: Array, inverse: Array, vif: Array) -> float:
    """Fox and Monette's (1992), which no choice of reference changes, from one predictor's block of each argument."""
    used = np.flatnonzero(~np.isnan(vif))
    if used.size < 2 or np.isinf(vif).any():
        return float(vif[used].max(initial=1.0))
    block = np.ix_(used, used)
    return math.exp((np.linalg.slogdet(correlation[block])[1] + np.linalg.slogdet(inverse[block])[1]) / used.size)
