"""Rows in memory, dealt into scikit-learn's shuffled, stratified folds. Rows of one group or cluster share a fold."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ._design.fills import filled
from ._design.multipliers import unpenalised_factors
from ._design.prepare import Prepared, prepare, request_for
from ._errors import counted, listing, warn
from ._folds import Fold
from ._input.batch import Batch
from ._input.columns import Factor, as_factor
from ._input.sources import is_partitioned, split_roles
from ._input.usable import read_for_fitting
from ._options import SECOND_CLUSTER, Options, require_count
from .backends.arrays import Array
from .backends.caching import cached_property


@dataclass(frozen=True)
class Splits:
    batch: Batch
    prepared: Prepared
    folds: list[Fold]

    @classmethod
    def of(
        cls, X: Any, roles: Mapping[str, Any], options: Options, folds: int, seed: int, caller: str, penalties: int = 1
    ) -> Splits:
        """``roles`` may hold ``groups``, which no model is told of. ``caller`` is for messages."""
        require_count("folds", folds, 2)
        if options.absorbs:
            raise ValueError(
                f"{caller} cannot take fixed effects after |, as a fold would meet new levels; "
                "make the factors terms, with a penalty"
            )
        if roles.get(SECOND_CLUSTER) is not None and roles.get("groups") is None:
            raise ValueError(f"{caller} cannot keep two kinds of cluster within folds; name the one to keep as groups")
        if is_partitioned(X):
            raise ValueError(f"{caller} needs X in memory; it cannot run over scanned files or Dask partitions")
        given, named = split_roles(roles)
        batch = read_for_fitting(X, given, request_for(options, named))
        prepared = prepare(batch, {}, options, fits=folds * penalties)
        prepared = replace(prepared, roles={role: name for role, name in prepared.roles.items() if role != "groups"})
        batch = filled(batch, prepared.terms.fills)
        return cls(batch, prepared, [_fold(batch, prepared, test) for test in _test_rows(batch, prepared, folds, seed)])

    def unscorable(self, options: Options) -> list[Array]:
        """For each fold, a mask of the test rows with a level that it never saw and no penalty draws to zero.

        It warns of these, and of the rows whose new levels count as zero.
        """
        terms = self.prepared.terms
        strict = unpenalised_factors(terms, self.prepared.multipliers or np.full(terms.size, options.alpha))
        masks = [self._has_unseen_level(fold, strict) for fold in self.folds]
        n_unscored = sum(int(mask.sum()) for mask in masks)
        n_unseen = sum(int(self._has_unseen_level(fold, self._factors).sum()) for fold in self.folds)
        for count, fate in ((n_unscored, "and went unscored"), (n_unseen - n_unscored, "which counted as zero")):
            if count:
                warn(f"{counted(count, 'row')} had a level found in no other fold, {fate}")
        return masks

    @cached_property
    def _factors(self) -> dict[str, Factor]:
        names = [variable.columns[0] for variable in self.prepared.terms.variables if variable.levels]
        columns = self.batch.predictors if isinstance(self.batch.predictors, dict) else {}
        return {name: as_factor(columns[name]) for name in names}

    def _has_unseen_level(self, fold: Fold, names: Container[str]) -> Array:
        """For each test row, whether it has a level of these factors that no training row has."""
        factors = (factor for name, factor in self._factors.items() if name in names)
        masks = (factor[fold.train > 0].counts()[factor.codes[fold.test]] == 0 for factor in factors)
        return np.logical_or.reduce([np.zeros(fold.test.size, bool), *masks])


def _fold(batch: Batch, prepared: Prepared, test: Array) -> Fold:
    train, weight = np.ones(batch.n_rows, bool), batch.weight
    train[test] = False
    if weight is None or not prepared.has_survey_weights:
        return Fold(train, test)
    return Fold(train * (prepared.weight_unit / weight.mean(where=train & (weight > 0))), test)  # to a mean of 1 again


def _test_rows(batch: Batch, prepared: Prepared, folds: int, seed: int) -> Iterator[Array]:
    """Each fold's. Without ``groups``, any clusters are kept together in their place."""
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

    outcome = prepared.rows().outcome
    strata = outcome >= 0.5 if prepared.data.depth == 1 else outcome
    groups = batch.roles.get("groups", batch.roles.get("cluster"))
    codes = groups.codes if isinstance(groups, Factor) else None
    if codes is not None and np.unique(codes).size < folds:
        raise ValueError(f"folds={folds} needs at least as many groups, but there are {np.unique(codes).size}")
    if "trials" not in batch.roles:
        _require_enough_rows(prepared, strata, folds)
    splitter = (StratifiedKFold if codes is None else StratifiedGroupKFold)(folds, shuffle=True, random_state=seed)
    return (test for _, test in splitter.split(strata, strata, codes))


def _require_enough_rows(prepared: Prepared, strata: Array, folds: int) -> None:
    counts, rule = np.bincount(strata, minlength=2), f"folds={folds} needs at least as many rows of each class"
    if counts.min() >= folds:
        return
    if prepared.data.depth == 1:
        raise ValueError(f"{rule}, but one has {counts.min()}")
    rare = listing(f"{prepared.classes[place]!r} has {counts[place]}" for place in np.flatnonzero(counts < folds))
    raise ValueError(f"{rule}, but {rare}; use fewer folds, or merge or drop the rare classes")
