"""A sample of the rows, weighted to stand for them all. It can change a fit's speed but not its answer."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._design.part import Part
from ..backends.arrays import Array
from ..backends.vectors import DeviceVector, SamplePlan
from .problem import Problem

_RUN = 8  # neighbouring rows taken together, so that a cache line of each column is used whole
# A smaller sample leaves its Hessian too loose a bound, and a larger one costs more than it saves.
_SMALLEST_SHARE, _LARGEST_SHARE = 1 / 32, 1 / 4
# What a sample needs for a Hessian that guides steps well. Twice the rows save passes, up to _AMPLE_ROWS: with
# many terms, the sample's own Hessian then costs more than they do.
_ROWS_PER_TERM, _FEWEST_ROWS, _AMPLE_ROWS = 16, 2_000, 8_000
_SCARCE = 30  # rows with an entry in a column; fewer say nothing of its coefficient
_WORTH_SAMPLING = 400_000  # cells, counting _CELLS_PER_ROW for each row's loss; a pass over fewer is mostly overhead
_CELLS_PER_ROW = 8
# In round trips to a GPU: the Hessian pass that repays a sample, and the one that a sample can have for little.
_TRIPS_WORTH_SAMPLING, _FREE_TRIPS = 5, 0.7


class Sample(NamedTuple):
    problem: Problem
    upweight: float  # the most rows that one of its rows stands for
    scarce: Array  # marks the entries of ``x`` whose columns it has too few rows of to say anything about


def sampled(problem: Problem, least_stride: int = 0) -> Sample | None:
    """None where sampling cannot pay, or would take more than one row in ``least_stride``."""
    totals = problem.data.totals
    terms = problem.free.size // (1 if problem.penalty.is_smooth else 2)  # half of a working set stays zero
    enough = max(_FEWEST_ROWS, _ROWS_PER_TERM * terms)
    ample = min(2 * _ROWS_PER_TERM * terms, _AMPLE_ROWS, _LARGEST_SHARE * totals.n_rows)
    share = max(_SMALLEST_SHARE, max(enough, ample) / totals.n_rows)
    if (costs := totals.costs).round_trip:
        family = problem.data.family
        if (
            trips := (family.pass_cost(costs) + math.comb(family.n_classes, 2) * costs.gram) / costs.round_trip
        ) < _TRIPS_WORTH_SAMPLING:
            return None
        share = max(share, _FREE_TRIPS / trips)
    if share > _LARGEST_SHARE or share * least_stride > 1:
        return None
    if totals.stored + _CELLS_PER_ROW * totals.n_rows < _WORTH_SAMPLING:
        return None
    stride, rare_rows = round(1 / share), int(totals.class_rows.min())
    # Most of what rows say about the coefficients lies with the rarest class: give it a third of the sample.
    rare_stride = min(stride, max(1, 2 * rare_rows * stride // totals.n_rows))
    if 2 * rare_stride > stride:
        rare_stride = stride
    heavy = stride * totals.weight / totals.n_rows
    data = problem.data.derive(_sample, SamplePlan(stride, rare_stride, int(totals.class_rows.argmin()), heavy))
    if not data.totals.has_every_class or 2 * data.totals.n_rows > totals.n_rows:
        return None
    scarce = problem.free.gather_columns(data.add_up(_counts)) < _SCARCE
    return Sample(replace(problem, data=data), float(stride), scarce)


def _counts(part: Part) -> Array:
    return part.rows.design.counts()


def _sample(part: Part, plan: SamplePlan) -> Part:
    rows = part.rows
    if isinstance(rows.outcome, DeviceVector):
        chosen, stands_for = rows.outcome.drawn(rows.weight, plan, _RUN)
    else:
        chosen, stands_for = _drawn(part, plan)
    sample = rows.take(chosen)
    return part.with_rows(replace(sample, weight=sample.weighted(stands_for)))


def _drawn(part: Part, plan: SamplePlan) -> tuple[Array, Array]:
    """Some rows, and how many each stands for."""
    rows, n_rows = part.rows, part.rows.design.n_rows
    random = np.random.default_rng(n_rows)
    chosen = (_thin(-(-n_rows // _RUN), plan.stride, random)[:, None] * _RUN + np.arange(_RUN)).ravel()
    chosen = chosen[chosen < n_rows]
    stands_for = np.full(chosen.size, float(plan.stride))
    if plan.rare_stride < plan.stride:
        is_rare = part.family.shares(rows.outcome)[plan.rare_class].astype(bool, copy=False)
        chosen, stands_for = _resample(chosen, stands_for, is_rare, plan.rare_stride, random)
    if rows.weight is not None and (is_heavy := rows.weight > plan.heavy).any():
        chosen, stands_for = _resample(chosen, stands_for, is_heavy, 1, random)
    return chosen, stands_for


def _thin(count: int, stride: int, random: np.random.Generator) -> Array:
    """One position at random from each stretch, which covers sorted data evenly and cannot lock onto a period."""
    starts = np.arange(0, count, stride)
    positions = starts + random.integers(stride, size=starts.size)
    return np.asarray(positions[positions < count])


def _resample(
    chosen: Array, stands_for: Array, favoured: Array, stride: int, random: np.random.Generator
) -> tuple[Array, Array]:
    """Replace the favoured rows in a sample with a denser draw of them."""
    others, candidates = ~favoured[chosen], np.flatnonzero(favoured)
    extra = candidates[_thin(candidates.size, stride, random)]
    return np.r_[chosen[others], extra], np.r_[stands_for[others], np.full(extra.size, float(stride))]
