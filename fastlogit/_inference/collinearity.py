"""How nearly the terms determine each other: correlations and variance inflation factors (VIFs)."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._design.encoding import Encoding
from .._design.prepare import NotFinite, Prepared
from .._estimate.rank import independent_columns, storage_noise
from .._optimize import Problem
from .._optimize.cholesky import Cholesky
from .._optimize.problem import WIDEST_HESSIAN
from ..backends.rows import Array


class Inflation(NamedTuple):
    """Of one of the caller's columns."""

    name: str
    terms: slice
    vif: float  # for a factor, the generalised VIF to the power 1 / df, which is on the scale of a plain one


class Collinearity(NamedTuple):
    correlation: Array | None  # between terms; None if there are too many
    vif: Array  # of each term
    columns: list[Inflation]


def collinearity(prepared: Prepared) -> Collinearity:
    """Matrices here are in the caller's order, with the intercept first."""
    data, encoding = prepared.data, prepared.encoding
    vif = np.full(data.width, np.nan)
    if data.width > WIDEST_HESSIAN:
        return Collinearity(None, vif[1:], [])
    problem = Problem(data, data.centre(), np.arange(data.width))
    gram = data.gram(problem.centre)[np.ix_(encoding.positions, encoding.positions)]
    if not np.isfinite(gram).all():
        raise NotFinite
    scatter = gram - np.outer(gram[0], gram[0] / gram[0, 0])
    spread = np.sqrt(np.where(scatter.diagonal() > 1e-13 * gram.diagonal(), scatter.diagonal(), np.nan))
    correlation = np.clip(scatter / spread / spread[:, None], -1, 1)
    used = np.flatnonzero(_are_contrasts(encoding, gram[0]))
    inverse, is_determined = np.zeros_like(gram), np.zeros(data.width, bool)
    noise = storage_noise(problem)[encoding.positions]
    inverse[np.ix_(used, used)], is_determined[used] = _inverse(gram[np.ix_(used, used)], noise[used])
    inverse *= spread * spread[:, None]  # now that of the correlations
    vif[used] = np.where(is_determined, np.inf, inverse.diagonal())[used]
    correlation, inverse, vif = correlation[1:, 1:], inverse[1:, 1:], vif[1:]
    columns = [
        Inflation(name, terms, _generalised_vif(correlation[terms, terms], inverse[terms, terms], vif[terms]))
        for name, terms in _columns(encoding)
    ]
    return Collinearity(correlation, vif, columns)


def _are_contrasts(encoding: Encoding, sums: Array) -> Array:
    """A mask without the levels that have no rows, nor the first of those that between them have all.

    Such levels sum to one by design, as under a penalty or with no intercept, and not by collinearity.
    """
    is_used = np.ones(sums.size, bool)
    for feature, span in encoding.spans():
        if feature.levels:
            is_used[span] = sums[span] > 0
            if math.isclose(sums[span].sum(), sums[0]):
                is_used[span.start + is_used[span].argmax()] = False
    return is_used


def _inverse(gram: Array, noise: Array) -> tuple[Array, Array]:
    """The inverse over the independent columns, and a mask of the columns that others determine."""
    kept, inverse = independent_columns(gram, noise), np.zeros_like(gram)
    inverse[np.ix_(kept, kept)] = Cholesky(gram[np.ix_(kept, kept)]).inverse()
    # A kept column that helps determine a redundant one is in turn determined by it.
    loadings = np.abs(inverse @ gram[:, ~kept]) * np.sqrt(gram.diagonal())[:, None]
    return inverse, ~kept | (loadings > 1e-6 * np.sqrt(gram.diagonal()[~kept])).any(axis=1)


def _columns(encoding: Encoding) -> Iterator[tuple[str, slice]]:
    if encoding.features is None:
        return ((term, slice(place, place + 1)) for place, term in enumerate(encoding.terms))
    return ((feature.name, slice(span.start - 1, span.stop - 1)) for feature, span in encoding.spans())


def _generalised_vif(correlation: Array, inverse: Array, vif: Array) -> float:
    """Fox and Monette's, which no choice of reference level changes, from one column's block of each argument."""
    used = np.flatnonzero(~np.isnan(vif))
    if used.size < 2 or np.isinf(vif).any():
        return float(vif[used].max(initial=1.0))
    block = np.ix_(used, used)
    return math.exp((np.linalg.slogdet(correlation[block])[1] + np.linalg.slogdet(inverse[block])[1]) / used.size)
