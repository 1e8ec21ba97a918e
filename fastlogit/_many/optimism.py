"""Validation by the bootstrap (Efron 1983; Harrell, Lee and Mark 1996).

A fit does better on its own rows than on new ones. Each resample's fit is scored on that resample and on all the rows,
and the mean difference, the optimism, is taken from the model's own apparent score.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from .._design.part import Part
from .._metrics import Labelled, auc, brier, calibration_slope
from ..backends.arrays import Array

_METRICS = ("auc", "brier", "calibration_slope")


def validation(part: Part, eta: Array, resamples: Iterable[tuple[Array, Array]]) -> dict[str, Any]:
    """``resamples`` gives each fit's linear predictors for all the rows, and its own weights."""
    family, outcome, weight = part.family, part.rows.outcome, part.rows.weights()

    def scores(eta: Array, weight: Array) -> Array:
        rows = Labelled.of(eta, outcome, weight, weight)
        return np.array([auc(rows, family), brier(rows, family), calibration_slope(rows, family, part.backend_name)])

    gaps = np.reshape([scores(fitted, own) - scores(fitted, weight) for fitted, own in resamples], (-1, len(_METRICS)))
    apparent = scores(eta, weight)
    with np.errstate(invalid="ignore"):
        optimism = gaps.sum(axis=0, where=np.isfinite(gaps)) / np.isfinite(gaps).sum(axis=0)
    return {"metric": list(_METRICS), "apparent": apparent, "optimism": optimism, "corrected": apparent - optimism}
