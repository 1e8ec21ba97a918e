"""`diagnose`: whether the data suits logistic regression, by the four limits in section 3.6 of the paper."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from .._design.dataset import LEAST_VARIANCE, Part
from .._design.terms import Term, Terms
from .._errors import counted, listing
from .._estimate.rank import independent_columns, storage_noise
from .._model.fitted import Fitted
from .._model.model import Model, fitted_of, prepare_like, require_no_fixed_effects
from .._model.summary import printable
from .._optimize.cholesky import Cholesky
from .._optimize.plan import WIDEST_HESSIAN
from .._prepare import Prepared
from ..backends.arrays import Array
from .covariance import frequency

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


# Rules of thumb. Ten events a term is from Peduzzi and others (1996).
_ROWS_PER_TERM, _EVENTS_PER_TERM = 50, 10
_HIGH_CORRELATION, _HIGH_VIF = 0.9, 10
_HIGH_DISPERSION = 1.5  # at which standard errors are a fifth too small


@dataclass(frozen=True, eq=False)
class Diagnosis:
    rows_per_term: float  # with many classes, a term counts once for each class but one
    events_per_term: float  # of the rarer outcome, or the rarest class
    correlation: Array | None = field(repr=False)  # between terms; None if there are too many
    vif: Array  # infinite for a term that the others determine
    repeated_subjects: int | None  # groups with more than one observation; None without ``groups``
    dispersion: float | None  # with ``trials``, Pearson's chi-square over its degrees of freedom
    findings: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "\n".join(map(printable, self.findings)) or "No findings."


def diagnose(
    model: Model,
    X: Any,
    y: Any,
    *,
    groups: Any = None,
    sample_weight: Any = None,
    survey_weight: Any = None,
    offset: Any = None,
    trials: Any = None,
) -> Diagnosis:
    """Check sample size, collinearity, independence (given each row's subject as ``groups``) and the outcome."""
    fitted = fitted_of(model)
    require_no_fixed_effects(fitted, "diagnose")
    roles = {"y": y, "sample_weight": sample_weight, "survey_weight": survey_weight, "offset": offset, "trials": trials}
    prepared = prepare_like(fitted, X, roles | {"groups": groups})
    n_terms = max(1, len(fitted.terms) - len(fitted.aliased)) * fitted.layout.n_rivals
    with prepared.working():
        found = collinearity(prepared)
        dispersion = _dispersion(fitted, prepared)
        # A survey weight adds no observations.
        observed = prepared.data.derive(Part.unweighted) if prepared.has_survey_weights else prepared.data
    repeated = None if groups is None else sum(size > 1 for size in observed.add_up(_sizes_of_groups).values())
    sizes = observed.totals.weight / n_terms, float(observed.totals.class_weights.min()) / n_terms
    measured = Diagnosis(*sizes, found.correlation, found.vif, repeated, dispersion)
    return replace(measured, findings=(*_findings(fitted, measured, found), *fitted.record.notes))


def _dispersion(model: Fitted, prepared: Prepared) -> float | None:
    data = prepared.data
    if "trials" not in prepared.roles or model.separated:
        return None
    freedom = data.add_up(frequency) - model.n_parameters
    return float(data.add_up(_pearson, model.scorer.theta) / freedom) if freedom > 0 else None


def _pearson(part: Part, theta: Array) -> float:
    _, residual, curvature = part.loss.derivatives(theta)
    return float(part.rows.weights() @ (residual**2 / curvature))


def _sizes_of_groups(part: Part) -> Counter[Any]:
    groups = part.groupings["groups"]
    return Counter(dict(zip(groups.levels, np.bincount(groups.codes, part.rows.weight).tolist(), strict=False)))


def _findings(model: Fitted, measured: Diagnosis, found: Collinearity) -> Iterator[str]:
    words = model.family.words
    unit = words.coefficient
    if measured.rows_per_term < _ROWS_PER_TERM:
        yield (
            f"There are only {measured.rows_per_term:.1f} rows a {unit}, where {_ROWS_PER_TERM} are advised, so the "
            "model may overfit; collect more rows, use fewer terms or add a penalty."
        )
    if measured.events_per_term < _EVENTS_PER_TERM:
        yield (
            f"There are only {measured.events_per_term:.1f} events a {unit} (counting {words.rarest}), where "
            f"{_EVENTS_PER_TERM} are advised, so estimates are biased away from zero; "
            f"{words.if_few_events} or fewer terms."
        )
    yield from _collinearity_findings(model.design_terms, found)
    if measured.repeated_subjects and not model.record.clusters:
        yield (
            f"Rows are not independent, with repeated rows for {counted(measured.repeated_subjects, 'subject')}, so "
            "standard errors may be too small; fit with cluster= and cross-validate with groups=."
        )
    if measured.dispersion and measured.dispersion > _HIGH_DISPERSION and model.record.covariance == "classical":
        yield (
            f"The outcome's counts vary {measured.dispersion:.1f} times as much as independent binary trials would, "
            "so standard errors are too small; use covariance='HC0'."
        )


def _collinearity_findings(terms: Terms, found: Collinearity) -> Iterator[str]:
    if found.correlation is None:
        yield f"Collinearity was not checked among {terms.size:,} terms; keep a ridge penalty, which tames it."
        return
    names, whole = terms.names, [term for term, _ in terms.whole() for _ in range(term.size)]
    high = np.argwhere(np.triu(np.abs(found.correlation) > _HIGH_CORRELATION, 1)).tolist()
    if pairs := [(i, j) for i, j in high if _are_rivals(whole[i], whole[j])]:
        named = listing((f"{names[i]} and {names[j]} ({found.correlation[i, j]:.3f})" for i, j in pairs), 5)
        yield f"Highly correlated terms have effects that are hard to tell apart: {named}; keep one of each pair."
    if inflated := [column for column in found.columns if column.vif > _HIGH_VIF]:
        named = listing(map(_describe_inflation, inflated))
        yield f"Collinearity inflates the variance of {named}; drop or combine terms, or add a ridge penalty."


def _are_rivals(first: Term, second: Term) -> bool:
    """Terms that share a column are correlated by design, as are the levels of one factor."""
    ours, theirs = ({name for one in term.variables for name in one.columns} for term in (first, second))
    return ours.isdisjoint(theirs)


def _describe_inflation(column: Inflation) -> str:
    size = "infinite" if math.isinf(column.vif) else f"{column.vif:,.0f}"
    is_generalised = column.places.size > 1
    return f"{column.name} ({'generalised ' * is_generalised}VIF {size})"
