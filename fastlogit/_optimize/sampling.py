"""A sample of the rows, weighted to stand for them all. It can change a fit's speed but not its answer."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._design.part import Part
from ..backends.arrays import Array
from ..backends.vectors import DeviceVector, SamplePlan
from .problem import Problem

_RUN = 8  # neighbouring rows taken together, so that a cache line of each column is used whole
_SCARCE = 30  # rows with an entry in a column; fewer say nothing of its coefficient


class Sample(NamedTuple):
    problem: Problem
    upweight: float  # the most rows that one of its rows stands for
    scarce: Array  # marks the entries of ``x`` whose columns it has too few rows of to say anything about


def sampled(problem: Problem, stride: int) -> Sample | None:
    """Of about one row in ``stride``. None if that lacks a class, or if its rare and heavy rows make it large."""
    totals, rare_rows = problem.data.totals, int(problem.data.totals.class_rows.min())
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
