"""From a solver's estimate to a `Model` in the caller's terms and units."""

from __future__ import annotations

import numpy as np

from .._design.prepare import Prepared
from .._errors import CollinearityWarning, SeparationWarning, listing, warn
from .._estimate.maximum import Estimate
from .._estimate.signs import either_way, infinite_signs
from .._model import Limit, Model, Record
from .._optimize import Problem
from .._options import Options
from ..backends.rows import Array
from .covariance import count_clusters, covariance, covariance_kind
from .likelihood import binomial_constant


def assemble(prepared: Prepared, options: Options, estimate: Estimate, history: list[float], null_loss: float) -> Model:
    data, encoding, solution = prepared.data, prepared.encoding, estimate.solution
    order, first = encoding.positions, int(not options.fit_intercept)
    theta = estimate.problem.raw(solution.x)
    is_aliased = np.ones(data.width, bool)
    is_aliased[estimate.whole.free] = is_aliased[0] = False
    signs, limit = _limit(estimate, theta, order)
    aliased, separated = _names(prepared, is_aliased), _names(prepared, signs != 0)
    undetermined = _undetermined(prepared, estimate, signs)
    notes = _warn(prepared, estimate, aliased, undetermined, signs)

    converged = solution.outcome in ("proved", "converged")
    kind = covariance_kind(options, prepared.has_survey_weights) if converged else None
    clusters = count_clusters(data) if kind and options.clustered else None
    matrix = None
    if kind is not None:
        matrix = covariance(estimate, kind, clusters, prepared.has_survey_weights, options.firth)
        if notes:
            matrix[is_aliased | (signs != 0)] = matrix[:, is_aliased | (signs != 0)] = np.nan
        matrix = matrix.take(order[first:], 0).take(order[first:], 1)

    constant = data.add_up(binomial_constant) if "trials" in prepared.roles else 0.0
    reported = (theta if limit is None else np.where(signs, signs * np.inf, theta))[order]
    return Model(
        coef=reported[1:],
        intercept=float(reported[0]),
        classes=prepared.classes,
        backend=prepared.backend,
        solver=options.solver,
        converged=converged,
        loss_history=np.array(history),
        n_rows=data.totals.n_rows,
        loglik=(constant - solution.loss) * prepared.weight_unit,
        null_loglik=(constant - null_loss) * prepared.weight_unit,
        aliased=aliased,
        separated=separated,
        undetermined=undetermined,
        covariance=matrix,
        _encoding=encoding,
        _record=_record(prepared, options, kind, clusters, notes),
        _limit=limit,
    )


def _limit(estimate: Estimate, theta: Array, order: Array) -> tuple[Array, Limit | None]:
    if estimate.separation is None:
        return np.zeros(theta.size), None
    whole = estimate.whole
    signs = infinite_signs(whole, estimate.separation)
    direction = whole.raw(estimate.separation.direction) * (signs != 0)
    # At its own length the direction would give away the training values that lie at 1, so that is not kept.
    length = np.abs(estimate.separation.direction) @ estimate.separation.scale + abs(direction[0]) * 1e-4
    rounding = 10.0 ** np.ceil(np.log10(_tie_rounding(estimate.problem, direction, length) / length))
    return signs, Limit(theta[order], direction[order] / length, float(min(rounding, 0.5 / length)))


def _tie_rounding(tied: Problem, direction: Array, length: float) -> float:
    """Separated rows lie at 1 or more. Tied rows lie at zero but for rounding, which grows with the terms summed."""
    squares = tied.data.gram(tied.centre, "outline")[1] if tied.data.totals.n_rows else np.zeros(direction.size)
    farthest = np.abs(direction) @ np.sqrt(squares)
    return float(max(1e-9 * length + 1e-13 * farthest, 1e-8))


def _undetermined(prepared: Prepared, estimate: Estimate, signs: Array) -> tuple[str, ...]:
    if estimate.separation is None:
        return ()
    return _names(prepared, either_way(estimate.whole, estimate.separation, signs))


def _names(prepared: Prepared, chosen: Array) -> tuple[str, ...]:
    if not chosen.any():
        return ()
    names = ("Intercept", *prepared.encoding.terms)
    return tuple(names[term] for term in np.flatnonzero(chosen[prepared.encoding.positions]))


def _warn(
    prepared: Prepared, estimate: Estimate, aliased: tuple[str, ...], undetermined: tuple[str, ...], signs: Array
) -> tuple[str, ...]:
    """Returns the warnings in the form that a model may keep, which has no value of a numeric column."""
    notes = []
    if aliased:
        notes.append(
            f"Collinearity: left out {listing(aliased, 20)}, which earlier terms determine. "
            "To choose what stays, drop or reorder columns."
        )
        warn(notes[0], CollinearityWarning)
    if estimate.separation is not None:
        from .causes import describe_separation

        with_values, without_values = describe_separation(prepared, estimate, undetermined, signs)
        warn(with_values, SeparationWarning)
        notes.append(without_values)
    return tuple(notes)


def _record(
    prepared: Prepared, options: Options, kind: str | None, clusters: int | None, notes: tuple[str, ...]
) -> Record:
    return Record(
        alpha=float(options.alpha),
        l1_ratio=float(options.l1_ratio),
        standardize=bool(options.standardize),
        firth=bool(options.firth),
        fit_intercept=bool(options.fit_intercept),
        missing=options.missing,
        covariance=kind,
        clusters=clusters,
        dropped=prepared.dropped,
        weight=float(prepared.data.totals.weight * prepared.weight_unit),
        events=float(prepared.data.totals.events * prepared.weight_unit),
        roles=tuple(prepared.roles.items()),
        notes=notes,
        has_survey_weights=prepared.has_survey_weights,
    )
