"""The rows of a batch that count: those with a weight and all the values needed. Counts are made whole first."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from ..backends.arrays import Array
from ..backends.rows import Design
from ..backends.vectors import DeviceVector, extremes
from .batch import GROUPINGS, Batch, Request, nested, read_batch, sampling_units
from .columns import Factor, is_missing
from .parts import Parts

# A few roundings in float32, relative to the value. A float64 count may have come from a float32 rate.
_ROUNDING = 4 * float(np.finfo(np.float32).eps)
# A small count that is a difference, such as trials less failures, carries the noise of the larger numbers.
_CANCELLATION = 1e-5
# However large a weight, more than this is a fraction: to take survey weights for counts is the costlier mistake.
_MOST_WEIGHT_NOISE = 0.01
# What float64 leaves of a weight of zero that is a difference of millions. A weight above this was meant.
_ZERO = 1e-9
_RUN = 1 << 15  # weights looked at together, so that the search ends soon after the first fraction


def read_for_fitting(X: Any, given: Mapping[str, Any], request: Request) -> Batch:
    return for_fitting(read_batch(X, given, request), request)


def for_fitting(batch: Batch, request: Request) -> Batch:
    batch = usable(batch, request)
    if "y" not in batch.roles:
        raise ValueError("y is required: the outcome of each row, or the name of its column")
    if request.missing == "indicate" and request.features is None and isinstance(batch.predictors, Design):
        return batch.as_table([f"x{column}" for column in range(batch.predictors.width - 1)])
    return batch


def read_usable(X: Any, given: Mapping[str, Any], request: Request) -> Batch:
    return usable(read_batch(X, given, request), request)


def usable(batch: Batch, request: Request) -> Batch:
    batch = with_rounded_counts(batch)
    _require_valid_counts(batch)
    if "survey_weight" in batch.roles or "strata" in batch.roles:
        batch = _with_sampling_units(batch)
    batch = _without_weightless(batch)
    if request.missing == "indicate" and "y" in batch.roles:
        return _without(batch, is_missing(batch.roles["y"]))
    return _without(batch, batch.missing_rows()) if request.missing == "drop" else batch


def _require_valid_counts(batch: Batch) -> None:
    def refuse(wrong: Array, values: Array, rule: str) -> None:
        if wrong.any():
            raise ValueError(f"{rule}, but {batch.origin.row(int(wrong.argmax()))} has {values[wrong.argmax()]:.10g}")

    weight, trials, events = batch.weight, batch.numbers("trials"), batch.numbers("y")
    if weight is not None and (extremes(weight) < 0).any():
        refuse(weight < 0, weight, f"{batch.describe(batch.weight_role)} must not be negative")
    if trials is not None:
        refuse((trials < 0) | (trials > np.floor(trials)), trials, f"{batch.describe('trials')} must hold counts")
    if trials is not None and events is not None:
        impossible = (events < 0) | (events > trials) | (events > np.floor(events))
        rule = "must count events (a proportion times the trials), from 0 to the trials"
        refuse(impossible, events, f"with trials, {batch.describe('y')} {rule}")


def _with_sampling_units(batch: Batch) -> Batch:
    """A row that is left out of the fit was sampled all the same, and its unit counts in the variance."""
    roles, strata, cluster = dict(batch.roles), batch.roles.get("strata"), batch.roles.get("cluster")
    if isinstance(strata, Factor) and isinstance(cluster, Factor):
        roles["cluster"] = nested(strata, cluster)
    return replace(batch, roles=roles, units=sampling_units(roles, batch.n_rows))


def _without_weightless(batch: Batch) -> Batch:
    """A row of weight zero is no row. In an array it stays, to spare a copy, unless it could do harm."""
    weights = [values for values in (batch.weight, batch.numbers("trials")) if values is not None]
    if all(extremes(values).all() for values in weights):
        return batch
    weighty = np.logical_and.reduce([values != 0 for values in weights])
    labels = batch.roles.get("y")
    if isinstance(batch.predictors, Design) and isinstance(labels, Factor) and batch.roles.keys().isdisjoint(GROUPINGS):
        harmless = np.array_equal(labels.counts() > 0, labels[weighty].counts() > 0) and not batch.faults()
        if harmless:
            return batch
    return batch.keep(weighty)


def _without(batch: Batch, missing: Array) -> Batch:
    if not missing.any():
        return batch
    blank = tuple(name for name, column in batch.columns() if is_missing(column).all()) if missing.all() else ()
    dropped = int(np.count_nonzero(missing if batch.weight is None else missing & (batch.weight != 0)))
    return replace(batch.keep(~missing), dropped=dropped, blank=blank)


def with_rounded_counts(batch: Batch) -> Batch:
    """Events, trials and frequencies that are whole but for rounding become whole."""
    counts = {role: _rounded_counts(values) for role in ("y", "trials") if (values := batch.numbers(role)) is not None}
    if (weights := batch.numbers("sample_weight")) is not None:
        counts["sample_weight"] = _rounded_weights(weights)
    return replace(batch, roles=batch.roles | counts) if counts else batch


def _rounded_counts(values: Array) -> Array:
    """Values that are whole but for rounding become whole. The others stay as they are."""
    whole = np.rint(values)
    if np.array_equal(whole, values):
        return values
    return np.where(np.isclose(values, whole, rtol=_ROUNDING, atol=_CANCELLATION), whole, values)


def _rounded_weights(weights: Array) -> Array:
    """Weights that are all counts but for rounding become whole. Any others stay as they are."""
    if next(_inexact_runs(weights), None) is None or has_fraction(weights):
        return weights
    return np.asarray(np.rint(weights))


def has_fraction(weights: Array) -> bool:
    """Whether the weights cannot be counts: one is too far from a whole number, or none reaches 1."""
    runs = _inexact_runs(weights)
    if (first := next(runs, None)) is None:
        return False
    return any(map(_is_any_fractional, chain([first], runs))) or _are_all_tiny(weights)


def _are_all_tiny(weights: Array) -> bool:
    """Such weights are zeros beside counts. On their own they are weights in a small unit."""
    return bool(0 < np.fmax.reduce(weights, initial=0) <= _ZERO)


def _inexact_runs(weights: Array) -> Iterator[Array]:
    runs: Iterator[Array] = (weights[start : start + _RUN] for start in range(0, weights.size, _RUN))
    if isinstance(weights, DeviceVector):  # its extremes settle all but weights that are nearly whole
        runs = chain([weights.extremes], runs if _is_inexact(weights.extremes) else [])
    return filter(_is_inexact, runs)


def _is_inexact(weights: Array) -> bool:
    return bool((weights != np.rint(weights)).any())


def _is_any_fractional(weights: Array) -> bool:
    weights = weights[np.isfinite(weights)]
    return bool((np.abs(weights - np.rint(weights)) > np.clip(_ROUNDING * weights, _ZERO, _MOST_WEIGHT_NOISE)).any())


def without_parts_of_zeros(parts: Parts) -> Parts:
    """A part whose ``sample_weight`` is all tiny holds zeros if the other parts hold counts. It cannot tell alone."""
    if len(parts) > 1 and {*parts.map(_kind_of_weights)} - {"none"} == {"tiny", "counts"}:
        return parts.derive(_emptied_if_tiny)
    return parts


def _kind_of_weights(batch: Batch) -> str:
    if (weights := batch.numbers("sample_weight")) is None or not weights.any():
        return "none"
    return "tiny" if _are_all_tiny(weights) else "fractions" if has_fraction(weights) else "counts"


def _emptied_if_tiny(batch: Batch) -> Batch:
    return batch.take(np.arange(0)) if _kind_of_weights(batch) == "tiny" else batch
