"""Validation by the bootstrap (Efron 1983; Harrell, Lee and Mark 1996).

A fit does better on its own rows than on new ones. Each resample's fit is scored on that resample and on all the rows,
and the mean difference, the optimism, is taken from the model's own apparent score.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from .._design.dataset import Part
from .._errors import withholding
from .._fit import Fitter
from .._options import Options
from .._prepare import Prepared
from .._validate.metrics import Labelled, auc, brier, calibration_slope
from ..backends.arrays import Array
from .running import FAILURES


def class_shares(part: Part) -> Array:
    """(rows, classes): the share of each row's weight that is in each class."""
    return np.column_stack(part.family.shares(part.rows.outcome))


def split_by_class(prepared: Prepared, weights: Array) -> Prepared:
    """A copy of a row for each class in which it has weight, and no trials. ``weights`` is (rows, classes)."""
    rows, classes = np.nonzero(weights)
    return prepared.relabelled(rows, classes, weights[rows, classes])


def as_observations(prepared: Prepared) -> Prepared:
    """The rows to resample. Trials become frequencies, unless a cluster or a survey's row keeps them together."""
    part = prepared.part()
    if part.trials is not None and not (prepared.has_survey_weights or "cluster" in part.groupings):
        return split_by_class(prepared, class_shares(part) * part.rows.weights()[:, None])
    if part.rows.weight is None or part.rows.weight.all():
        return prepared
    return replace(prepared, data=prepared.data.derive(lambda part: part.take(part.rows.with_weight())))


_METRICS = ("auc", "brier", "calibration_slope")
# Of each row's weight. It leaves separated rows at log-odds of about 10, near where other programs' solvers stop.
# In the limit of none, one wrong row among any number would bring the calibration slope to zero.
_TRACE = 1e-4


def validation(part: Part, eta: Array, resamples: Iterable[tuple[Array, Array]]) -> dict[str, Any]:
    """``resamples`` gives each fit's linear predictors for all the rows, and its own weights."""
    family, outcome, weight = part.family, part.rows.outcome, part.rows.weights()

    def scores(eta: Array, weight: Array) -> Array:
        rows = Labelled.of(eta, outcome, weight, weight)
        return np.array([auc(rows, family), brier(rows, family), calibration_slope(rows, family, part.backend_name)])

    apparent = scores(eta, weight)
    pairs = np.reshape([(scores(fit, own), scores(fit, weight)) for fit, own in resamples], (-1, 2, len(_METRICS)))
    # A fit that separates its own resample has no finite slope there, so the model's own stands in for it.
    gaps = np.where(np.isinf(pairs[:, 0]), apparent, pairs[:, 0]) - pairs[:, 1]
    optimism = gaps.sum(axis=0, where=np.isfinite(gaps)) / np.isfinite(gaps).sum(axis=0)
    return {"metric": list(_METRICS), "apparent": apparent, "optimism": optimism, "corrected": apparent - optimism}


def finite_stand_in(prepared: Prepared, options: Options, weights: Array) -> Array | None:
    """Coefficients that score every row, for a resample with no finite fit. None if it has only one class.

    Such resamples overfit most, so they must count. Every row is added with a trace of its weight, shared among the
    classes as the whole data is. Whatever the coding, a level that the resample lacks then gets that overall risk.
    """
    part, totals = prepared.part(), prepared.data.totals
    drawn = class_shares(part) * weights[:, None]
    if np.count_nonzero(drawn.any(axis=0)) < 2:
        return None
    added = np.outer(_TRACE * part.rows.weights(), totals.class_weights / totals.weight)
    try:
        with withholding([]):
            return Fitter(split_by_class(prepared, drawn + added), options).fit().coef_with_intercept
    except FAILURES:
        return None
