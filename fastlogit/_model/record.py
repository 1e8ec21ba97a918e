"""What a model keeps for its own use."""

from __future__ import annotations

from typing import NamedTuple

from ..backends.rows import Array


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
    events: float = 0.0
    roles: tuple[tuple[str, str | None], ...] = ()  # each per-row argument given, and its column's name if it had one
    notes: tuple[str, ...] = ()  # the warnings about aliasing and separation
    has_survey_weights: bool = False  # or else any weights are frequencies


class Limit(NamedTuple):
    """Under separation the fit is ``finite + t * direction`` as t grows. Both have the intercept first."""

    finite: Array
    direction: Array
    tolerance: float  # a row that the direction moves by less than this stays where it is
