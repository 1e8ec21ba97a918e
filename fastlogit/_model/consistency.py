"""What holds for every fitted model, so that a file that says otherwise is damaged."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from itertools import compress

import numpy as np

from .._errors import listing
from .._input.batch import WEIGHTS
from .._options import MISSING, ROW_ARGUMENTS, SANDWICHES, SECOND_CLUSTER, SOLVERS
from .fitted import Fitted

# The share of a sum by which rounding may carry it past zero, or apart from its mirror image.
_ROUNDING = 1e-9


def contradictions(model: Fitted) -> Iterator[str]:
    """Each thing about a model that no fit could have produced."""
    for check in (_options, _penalty_factor, _counts, _classes, _fixed_effects, _terms, _covariance):
        yield from check(model)


def _options(model: Fitted) -> Iterator[str]:
    record, roles = model.record, dict(model.record.roles)
    for name, value, choices in (
        ("solver", model.solver, (*SOLVERS, "theory")),
        ("missing", record.missing, MISSING),
        ("covariance", record.covariance, (None, "classical", "cluster", "design", *SANDWICHES)),
        ("bias_correction", record.bias_correction, (None, "analytical")),
        *(("role", role, ("y", *ROW_ARGUMENTS, SECOND_CLUSTER)) for role in roles),
    ):
        if value not in choices:
            yield f"its {name} {value!r} is unknown"
    if not (0 <= record.alpha < math.inf and 0 <= record.l1_ratio <= 1):
        yield "its alpha or l1_ratio is out of range"
    if record.alpha and (record.firth or record.covariance):
        yield "it has a penalty together with Firth's method or standard errors"
    is_no_survey = roles.keys().isdisjoint(WEIGHTS) or record.covariance in ("classical", "cluster")
    if record.has_survey_weights and is_no_survey:
        yield "its survey weights do not go with its roles or its standard errors"
    if record.covariance == "design" and not record.has_survey_weights:
        yield "it has design-based errors without survey weights"
    if not record.has_survey_weights and roles.keys() & {"survey_weight", "strata"}:
        yield "it has a survey's roles, but not its weights"
    if model.design_terms.fills and record.missing != "indicate":
        yield "its fills do not go with its treatment of missing values"
    if model.design_terms.formula is not None and roles.get("y") is None:
        yield "it has a formula, but no outcome's column"


def _penalty_factor(model: Fitted) -> Iterator[str]:
    if (multipliers := model.record.penalty_factor) is None:
        return
    if not (model.record.alpha and any(multipliers) and all(0 <= value < math.inf for value in multipliers)):
        yield "its penalty_factor is out of range, or multiplies no penalty"
    is_separated = np.isinf(model.coef[..., np.not_equal(multipliers, 0)]).any()
    if is_separated or {*compress(model.terms, multipliers)} & {*model.aliased}:
        yield "it has a penalised term that is aliased or separated"


def _counts(model: Fitted) -> Iterator[str]:
    record, roles = model.record, dict(model.record.roles)
    if model.n_rows < 0 or record.dropped < 0:
        yield "it has a negative count of rows"
    if record.dropped and record.missing == "raise":
        yield "it counts dropped rows, but was fitted with missing='raise'"
    # An estimator's model, which has no standard errors, may be weighted without a role to say so.
    is_unweighted = record.covariance is not None and not roles.keys() & {*WEIGHTS, "trials"}
    if (model.n_rows > 0) != (record.class_weights[-1] > 0) or (is_unweighted and record.weight != model.n_rows):
        yield "its rows, events and total weight disagree"
    has_clusters = record.covariance == "cluster" or (record.covariance == "design" and "cluster" in roles)
    if not (2 <= (record.clusters or 0) <= model.n_rows if has_clusters else record.clusters is None):
        yield "its count of clusters does not go with its rows or its standard errors"
    second = record.second_clusters
    if not (2 <= (second or 0) <= model.n_rows if has_clusters and SECOND_CLUSTER in roles else second is None):
        yield "its count of second clusters does not go with its rows or its standard errors"
    has_strata = record.covariance == "design" and "strata" in roles
    if not (1 <= (record.strata or 0) <= (record.clusters or model.n_rows) if has_strata else record.strata is None):
        yield "its count of strata does not go with its rows or its standard errors"
    if any(loglik > _ROUNDING * max(record.weight, 1) for loglik in (model.loglik, model.null_loglik)):
        yield "it has a log-likelihood above zero"
    if (model.loss_history < -_ROUNDING).any():
        yield "it has a negative loss"


def _classes(model: Fitted) -> Iterator[str]:
    record, weights, family = model.record, model.record.class_weights, model.family
    adds_up = math.isclose(sum(weights), record.weight, rel_tol=_ROUNDING)
    if not (adds_up and 0 <= min(weights) <= sum(weights) < math.inf):
        yield "its class_weights are not shares of its total weight"
    used = {*dict(record.roles), *["firth"] * record.firth, *["fixed effects"] * bool(model.absorbed)}
    if refused := sorted(used & {*family.refuses}):
        yield f"it is {family.name}, but has {listing(refused)}"
    matrices = [model.coef_with_intercept, *((model.limit.finite, model.limit.direction) if model.limit else ())]
    if not record.alpha and any(matrix[~model.layout.listed(True, False)].any() for matrix in matrices):
        yield "its reference class has a coefficient that is not zero"


def _fixed_effects(model: Fitted) -> Iterator[str]:
    record, effects = model.record, model.absorbed
    if (record.bias_correction is None) != (effects is None or effects.uncorrected is None):
        yield "its uncorrected slopes do not go with its bias_correction"
    if effects is None:
        if record.effects or record.left_out:
            yield "it counts fixed effects, or rows left out for them, but has none"
        return
    if not 1 <= record.effects <= effects.values.size or (record.left_out > 0) != np.isinf(effects.values).any():
        yield "its counts of fixed effects and of rows left out do not go with its levels"
    if record.alpha or record.firth or record.fit_intercept:
        yield "it has fixed effects together with a penalty or an intercept"


def _terms(model: Fitted) -> Iterator[str]:
    infinite = Counter(model.layout.named(model.layout.to_design(np.isinf(model.coef_with_intercept))))
    zero = Counter(compress(model.terms, np.count_nonzero(np.atleast_2d(model.coef), axis=0) == 0))
    for name, allowed, kind in (
        ("aliased", zero, "term with a coefficient of zero"),
        ("separated", infinite, "term with an infinite coefficient"),
        ("undetermined", infinite, "separated term"),
    ):
        listed = getattr(model, name)
        if unknown := [term for term in listed if term not in allowed]:
            yield f"its {name!r} names {listing(map(repr, unknown))}, which is no {kind}"
        if Counter(listed) - allowed:
            yield f"its {name!r} names a term twice"
    if infinite.keys() - set(model.separated) or (infinite and model.limit is None):
        yield "it has an infinite coefficient with no separation to explain it"
    if np.any(model.intercept) and not model.record.fit_intercept:
        yield "it has an intercept, but was fitted without one"


def _covariance(model: Fitted) -> Iterator[str]:
    packed, kind = model.packed_covariance, model.record.covariance
    if (packed is None) != (kind is None):
        yield "its covariance does not go with its kind of standard errors"
    if packed is None:
        return
    counts = [count for count in (model.record.clusters, model.record.second_clusters) if count]
    if model.record.cluster_freedom not in (None, min(counts) - 1 if counts and kind == "cluster" else None):
        yield "its cluster_freedom does not go with its clusters"
    if [one.n_clusters for one in packed.clusterings] not in ([], [*counts, min(counts)] if counts[1:] else counts):
        yield "its clusterings do not go with its clusters"
    matrix, variances = packed.cells, packed.cells.diagonal()
    # A sandwich can have a variance of exactly zero, which rounding may leave on either side.
    noise = 0.0 if kind == "classical" else _ROUNDING * variances[np.isfinite(variances)].max(initial=0.0)
    if (variances < -noise).any():
        yield "it has a negative variance"
    with np.errstate(all="ignore"):
        stderr = np.sqrt(np.abs(variances))
        slack = _ROUNDING * np.outer(stderr, stderr)
        is_lopsided = (np.abs(matrix - matrix.T) > slack).any()
        is_unrooted = (root := packed.exact_root) is not None and not (np.abs(root @ root.T - matrix) <= slack).all()
    if is_lopsided:
        yield "its covariance is not symmetric"
    if is_unrooted:
        yield "its covariance_root is not a root of its covariance"
