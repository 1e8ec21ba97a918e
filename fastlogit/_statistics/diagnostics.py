"""`diagnose`: whether the data suits logistic regression, by the four limits in section 3.6 of the paper."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .._data.dataset import Part
from .._data.prepare import NotFinite, Prepared
from .._errors import counted, listing
from .._model import Model, require_model
from .._solvers import Problem
from .._solvers.factor import Cholesky
from .._solvers.problem import WIDEST_HESSIAN
from ..backends.numpy_cpu import link
from ..backends.rows import Array
from .covariance import frequency
from .rank import independent_columns, storage_noise

_ROWS_PER_TERM, _EVENTS_PER_TERM = 50, 10
_HIGH_CORRELATION, _HIGH_VIF = 0.9, 10
_HIGH_DISPERSION = 1.5


@dataclass(frozen=True, eq=False)
class Diagnosis:
    rows_per_term: float
    events_per_term: float  # of the rarer outcome
    correlation: Array | None = field(repr=False)  # between terms; None if there are too many
    vif: Array  # infinite for a term that the others determine
    repeated_subjects: int | None  # groups with more than one row; None without ``groups``
    dispersion: float | None  # with ``trials``, Pearson's chi-square over its degrees of freedom
    findings: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "\n".join(self.findings) or "No findings."


def diagnose(
    model: Model,
    X: Any,
    y: Any,
    *,
    groups: Any = None,
    sample_weight: Any = None,
    offset: Any = None,
    trials: Any = None,
) -> Diagnosis:
    """Check sample size, collinearity, independence (given each row's subject as ``groups``) and the outcome."""
    require_model(model)
    roles = {"y": y, "groups": groups, "sample_weight": sample_weight, "offset": offset, "trials": trials}
    prepared = model._prepare(X, roles)
    totals, n_terms = prepared.data.totals, max(1, len(model.coef) - len(model.aliased))
    with prepared.working():
        correlation, vif = _collinearity(prepared)
        dispersion = _dispersion(model, prepared)
    repeated = None if groups is None else sum(rows > 1 for rows in prepared.data.add_up(_rows_by_group).values())
    events_per_term = min(totals.events, totals.non_events) / n_terms
    measured = Diagnosis(totals.weight / n_terms, events_per_term, correlation, vif, repeated, dispersion)
    return replace(measured, findings=(*_findings(model, measured), *model._record.notes))


def _collinearity(prepared: Prepared) -> tuple[Array | None, Array]:
    data, encoding = prepared.data, prepared.encoding
    vif = np.full(data.width, np.nan)
    if data.width > WIDEST_HESSIAN:
        return None, vif[1:]
    problem = Problem(data, data.centre(), np.arange(data.width))
    gram = data.gram(problem.centre)[np.ix_(encoding.positions, encoding.positions)]
    if not np.isfinite(gram).all():
        raise NotFinite
    scatter = gram - np.outer(gram[0], gram[0]) / gram[0, 0]
    spread = np.sqrt(np.where(scatter.diagonal() > 1e-13 * gram.diagonal(), scatter.diagonal(), np.nan))
    # Under a penalty every level has a term. Their summing to one is by design, so the first is set aside.
    firsts = [span.start for feature, span in encoding.spans() if feature.levels and not feature.has_reference]
    used = np.setdiff1d(np.arange(data.width), firsts)
    noise = storage_noise(problem)[encoding.positions]
    vif[used] = _inflation(gram[np.ix_(used, used)], noise[used], spread[used] ** 2)
    return np.clip(scatter / spread / spread[:, None], -1, 1)[1:, 1:], vif[1:]


def _inflation(gram: Array, noise: Array, scatter: Array) -> Array:
    kept = independent_columns(gram, noise)
    inverse = Cholesky(gram[np.ix_(kept, kept)]).inverse()
    # A kept column that helps determine a redundant one is in turn determined by it.
    loadings = np.abs(inverse @ gram[np.ix_(kept, ~kept)]) * np.sqrt(gram.diagonal()[kept])[:, None]
    is_determined = (loadings > 1e-6 * np.sqrt(gram.diagonal()[~kept])).any(axis=1)
    vif = np.full(len(gram), np.inf)
    vif[kept] = np.where(is_determined, np.inf, inverse.diagonal() * scatter[kept])
    return vif


def _dispersion(model: Model, prepared: Prepared) -> float | None:
    data = prepared.data
    if "trials" not in prepared.roles or model.separated:
        return None
    freedom = data.add_up(frequency) - model._n_parameters
    return float(data.add_up(_pearson, model._finite_theta) / freedom) if freedom > 0 else None


def _pearson(part: Part, theta: Array) -> float:
    _, residual, curvature = link(part.margins(theta, np.zeros(part.rows.design.n_dense)), part.rows.outcome)
    return float(part.rows.weights() @ (residual**2 / curvature))


def _rows_by_group(part: Part) -> Counter[Any]:
    assert part.cluster is not None
    return Counter(dict(zip(part.cluster.levels, part.cluster.counts().tolist(), strict=True)))


def _findings(model: Model, measured: Diagnosis) -> Iterator[str]:
    if measured.rows_per_term < _ROWS_PER_TERM:
        yield (
            f"There are only {measured.rows_per_term:.1f} rows a term, where {_ROWS_PER_TERM} are advised, so the "
            "model may overfit; collect more rows, use fewer terms or add a penalty."
        )
    if measured.events_per_term < _EVENTS_PER_TERM:
        yield (
            f"There are only {measured.events_per_term:.1f} events a term (counting the rarer outcome), where "
            f"{_EVENTS_PER_TERM} are advised, so estimates are biased away from zero; use firth=True or fewer terms."
        )
    yield from _collinearity_findings(model.terms, measured)
    if measured.repeated_subjects and model._record.covariance != "cluster":
        yield (
            f"Rows are not independent, with repeated rows for {counted(measured.repeated_subjects, 'subject')}, so "
            "standard errors may be too small; fit with cluster= and cross-validate with groups=."
        )
    if measured.dispersion and measured.dispersion > _HIGH_DISPERSION and model._record.covariance == "classical":
        yield (
            f"The outcome's counts vary {measured.dispersion:.1f} times as much as independent binary trials would, "
            "so standard errors are too small; use covariance='HC0'."
        )


def _collinearity_findings(terms: tuple[str, ...], measured: Diagnosis) -> Iterator[str]:
    if measured.correlation is None:
        yield f"Collinearity was not checked among {len(terms):,} terms; keep a ridge penalty, which tames it."
        return
    pairs = np.argwhere(np.triu(np.abs(measured.correlation) > _HIGH_CORRELATION, 1))
    if pairs.size:
        found = listing((f"{terms[i]} and {terms[j]} ({measured.correlation[i, j]:.3f})" for i, j in pairs), 5)
        yield f"Highly correlated terms have effects that are hard to tell apart: {found}; keep one of each pair."
    if (inflated := np.flatnonzero(measured.vif > _HIGH_VIF)).size:
        sizes = ("infinite" if math.isinf(vif) else f"{vif:,.0f}" for vif in measured.vif[inflated])
        found = listing(f"{terms[term]} (VIF {size})" for term, size in zip(inflated, sizes, strict=True))
        yield f"Collinearity inflates the variance of {found}; drop or combine terms, or add a ridge penalty."
