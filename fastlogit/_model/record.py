"""What a model keeps beside its coefficients: how it was fitted, and what the data left undetermined."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..backends.arrays import Array


class Record(NamedTuple):
    """How a model was fitted."""

    alpha: float = 0.0
    l1_ratio: float = 0.0
    standardize: bool = False
    firth: bool = False
    fit_intercept: bool = True
    missing: str = "raise"
    covariance: str | None = None  # as fit's argument, or "cluster", or "design" for design-based errors
    clusters: int | None = None
    dropped: int = 0  # rows with a missing value
    weight: float = 0.0  # of all the rows, trials included
    roles: tuple[tuple[str, str | None], ...] = ()  # each per-row argument given, and its column's name if it had one
    notes: tuple[str, ...] = ()  # the warnings about aliasing, separation and bias
    has_survey_weights: bool = False  # or else any weights are frequencies
    penalty_factor: tuple[float, ...] | None = None  # for each of the model's terms
    class_weights: tuple[float, ...] = (0.0, 0.0)  # the total in each class
    strata: int | None = None
    second_clusters: int | None = None  # of two-way clustering
    effects: int = 0  # the fixed effects that the rows can tell apart
    left_out: int = 0  # rows at a level of an absorbed factor whose outcome never varies
    bias_correction: str | None = None  # "analytical", if the slopes beside fixed effects were corrected
    cluster_freedom: int | None = None  # the most degrees of freedom of cluster-robust errors. None for the normal


class Indeterminacy(NamedTuple):
    """A direction that moves no training row. The prediction for a row that it moves would depend on the coding."""

    direction: Array  # for the intercept and the terms in the caller's order, and then for any absorbed levels
    tolerance: float  # a row that it moves by less than this stays where it is


class Limit(NamedTuple):
    """Under separation the fit is ``finite + t * direction`` as t grows. Both are as `Layout.to_caller` gives."""

    finite: Array
    direction: Array
    tolerance: float  # a row that the direction moves by less than this stays where it is
    #: With a row for each class. A positive product says that some level of a row never occurred with that class.
    exclusions: Array | None = None
    #: A random mix of the directions that move only separated rows. `finite` is arbitrary along each of them, and so
    #: is the prediction for a row that this moves by more than the tolerance while `direction` does not.
    mix: Array | None = None


class FixedEffects(NamedTuple):
    """Arrays have the levels of each absorbed factor in turn."""

    values: Array  # infinite where the outcome never varies, and NaN where a level has no estimate for another reason
    direction: Array | None  # with the tolerance, their part of a `Limit`
    tolerance: float
    uncorrected: Array | None = None  # if the slopes' bias was corrected: `Fitted.coef` as it was before
    #: `Fitted.loglik` plus this is the top of the modified profile likelihood, which allows for the effects having been
    #: estimated (Barndorff-Nielsen 1983). NaN without ``bias_correction``, or if a slope is separated.
    adjustment: float = math.nan
    leverage: float = 0.0  # one over the informative observations for each effect, or 0 without ``bias_correction``
    mix: Array | None = None  # as in a `Limit`, for the intercept and the terms in the caller's order, and the levels
