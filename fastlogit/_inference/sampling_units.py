"""Counting a fit's clusters and strata, and objecting where there are too few."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._design.dataset import Dataset
from .._design.part import Part
from .._errors import counted, flag, listing, option, warn
from .._model.record import Record

_FEW_CLUSTERS = 10  # from here on, tests hold their level in the simulations of benchmarks/clusters.py


def count_clusters(data: Dataset, role: str) -> int:
    clusters = len(set().union(*data.map(_present, role)))
    if clusters < 2:
        raise ValueError(f"{role} must have at least two different values")
    return clusters


def warn_of_few_clusters(counts: Mapping[str, int]) -> tuple[str, ...]:
    """Returns the warnings, for the model to keep."""
    notes = tuple(
        f"Few clusters: {role} has only {count} clusters. With so few, errors and p-values are often too small."
        for role, count in counts.items()
        if count < _FEW_CLUSTERS
    )
    for note in notes:
        warn(note)
    return notes


def count_strata(data: Dataset, sizes: Mapping[Any, int], is_clustered: bool) -> int:
    strata = set().union(*data.map(_present, "strata"))
    if lonely := sorted((stratum for stratum in strata if sizes[stratum] < 2), key=str):
        named = f"stratum {lonely[0]!r} has" if len(lonely) == 1 else f"strata {listing(map(repr, lonely))} each have"
        raise ValueError(
            f"{named} only one {'cluster' if is_clustered else 'row'}, from which no variance can be estimated; "
            f"merge it with a similar stratum. To analyse part of a survey, keep all its rows and give the others a "
            f"{flag('survey_weight')} of 0"
        )
    return len(strata)


def _present(part: Part, grouping: str) -> list[Any]:
    groups = part.groupings[grouping]
    return [groups.levels[code] for code in np.flatnonzero(groups.counts())]


def leaves_no_freedom(units: int, record: Record, coefficients: int) -> bool:
    return units - (record.strata or 1) < coefficients


def check_design(units: int, record: Record, coefficients: int) -> None:
    may_be_counts = not (record.clusters or record.strata or "survey_weight" in dict(record.roles))
    remedy = f"if sample_weight holds frequencies, pass {option('covariance', 'classical')}"
    if units < 2:
        raise ValueError("design-based standard errors need at least two rows" + f"; {remedy}" * may_be_counts)
    if leaves_no_freedom(units, record, coefficients):
        unit, strata = "cluster" if record.clusters else "row", f" in {record.strata} strata" if record.strata else ""
        found = counted(units, unit) + strata
        warn(
            f"{found} leave no degrees of freedom for {counted(coefficients, 'coefficient')}, so the design-based "
            "errors are too small and give no p-values or limits; use fewer terms" + f", or {remedy}" * may_be_counts
        )
