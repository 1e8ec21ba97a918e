"""Rows that are split by class, so that the events and the non-events of each can be weighted apart."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .._design.part import Part
from .._prepare import Prepared
from ..backends.arrays import Array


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
