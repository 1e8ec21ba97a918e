"""A survey's sampling units: its clusters within strata, or its rows where there are no clusters."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from .columns import Column, Factor, distinct

#: The rows at each (stratum, cluster). Either is None where the design has none.
Units: TypeAlias = Counter[tuple[Any, Any]]


def nested(strata: Factor, cluster: Factor) -> Factor:
    """Clusters labelled (stratum, cluster), since surveys number theirs from 1 again in each stratum."""
    base = 1 + len(cluster.levels)
    pairs, codes = distinct((strata.codes.astype(np.int64) + 1) * base + cluster.codes + 1)
    outer, inner = [None, *strata.levels], [None, *cluster.levels]
    labels = [(outer[pair // base], inner[pair % base]) for pair in pairs.tolist()]
    return Factor(labels, np.where(cluster.codes < 0, -1, codes))


def sampling_units(roles: Mapping[str, Column], n_rows: int) -> Units:
    """Clusters must be `nested` if there are strata. A row with either missing is in no unit."""
    strata, cluster = roles.get("strata"), roles.get("cluster")
    if isinstance(cluster, Factor):
        labels = [(None, label) for label in cluster.levels] if strata is None else cluster.levels
        return +Counter(dict(zip(labels, cluster.counts().tolist(), strict=True)))
    if isinstance(strata, Factor):
        return +Counter(dict(zip(((label, None) for label in strata.levels), strata.counts().tolist(), strict=True)))
    return Counter({(None, None): n_rows})


def stratum_sizes(units: Units) -> Counter[Any]:
    """The number of sampling units in each stratum."""
    sizes: Counter[Any] = Counter()
    for (stratum, cluster), rows in units.items():
        sizes[stratum] += rows if cluster is None else 1
    return sizes
