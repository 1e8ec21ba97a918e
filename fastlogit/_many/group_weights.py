"""What the whole table's weights and design mean for each group, which its own rows could not tell."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from .._input.batch import Batch
from .._input.columns import Factor
from .._input.counts import has_fraction
from .._input.survey import nested, sampling_units, stratum_sizes
from .._input.usable import with_rounded_counts
from .._options import SECOND_CLUSTER, Options
from .._prepare import Prepared


def with_settled_weights(batch: Batch, options: Options) -> Batch:
    """A fraction in any group's ``sample_weight`` makes the weights of every group survey weights."""
    batch = with_rounded_counts(batch)
    weights = batch.numbers("sample_weight")
    if weights is None or options.covariance == "classical" or not has_fraction(weights):
        return batch
    return replace(batch, roles=_as_survey(batch.roles), names=_as_survey(batch.names))


def _as_survey(by_role: Mapping[str, Any]) -> dict[str, Any]:
    return {"survey_weight" if role == "sample_weight" else role: value for role, value in by_role.items()}


def without_weightless(batch: Batch) -> Batch:
    """A row that stands for no observation is no row. One with events but no trials stays, to be refused."""
    weight, trials, events = batch.weight, batch.numbers("trials"), batch.numbers("y")
    is_empty = np.zeros(batch.n_rows, bool) if weight is None else weight == 0
    if trials is not None and events is not None:
        is_empty |= (trials == 0) & ~(np.abs(events) > 0)
    return batch.keep(~is_empty) if is_empty.any() else batch


def survey_sizes(batch: Batch) -> Mapping[Any, int] | None:
    """The sampling units in each stratum of the whole survey, or None if there is no survey."""
    if "survey_weight" not in batch.roles or SECOND_CLUSTER in batch.roles:
        return None
    roles, strata, cluster = dict(batch.roles), batch.roles.get("strata"), batch.roles.get("cluster")
    if isinstance(strata, Factor) and isinstance(cluster, Factor):
        roles["cluster"] = nested(strata, cluster)
    return stratum_sizes(sampling_units(roles, batch.n_rows))


def as_subpopulation(group: Prepared, sizes: Mapping[Any, int] | None) -> Prepared:
    """In each stratum that the group has, the units where it is absent count in its variance too."""
    if sizes is None or group.stratum_sizes is None:
        return group
    return replace(group, stratum_sizes={stratum: sizes[stratum] for stratum in group.stratum_sizes})
