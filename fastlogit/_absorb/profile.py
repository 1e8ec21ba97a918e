"""The likelihood of the slopes alone, near one point, and their covariance there.

With the levels projected out under the rows' curvatures, the slopes' Hessian is the Schur complement of the whole one,
and their scores allow for the effects having been estimated (Frisch and Waugh 1933). So every kind of standard error
is that of a plain fit to those columns, with the effects as an offset.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._design.free import Free
from .._design.part import Part
from .._estimate.maximum import Estimate
from .._inference.covariance import covariance
from .._model.packing import PackedCovariance
from .._model.record import Record
from .._optimize.objective import Point
from .._optimize.problem import Problem
from .._optimize.state import Solution
from ..backends.arrays import Array
from ..backends.protocol import HESSIAN
from ..backends.rows import Design
from .equations import Equations, with_curvatures
from .maximum import Maximum
from .panel import Panel
from .within import Within

_PRECISION = 1e-6  # of the projection, and so of a robust standard error


class Profile(NamedTuple):
    """Of the tied rows, at the end of a fit."""

    panel: Panel  # with the levels projected out
    means: Array  # see `Within`
    theta: Array  # for its columns
    problem: Problem  # of its slopes
    point: Point  # with the Hessian

    @classmethod
    def of(cls, maximum: Maximum) -> Profile | None:
        """None if there are no slopes to estimate."""
        if maximum.tied is None or not maximum.tied.panel.n_slopes:
            return None
        panel, (theta, _, solver, _) = maximum.tied.panel, maximum.ending
        within = Within.of(panel, Equations(panel.data.held(with_curvatures, theta)), solver, _PRECISION)
        slopes = theta[panel.slopes]
        effects = theta[panel.levels] + within.means @ slopes
        problem = _of_slopes(within.panel.derive(_with_effects_as_offset, effects))
        theta = np.r_[0.0, slopes, effects]
        return cls(within.panel, within.means, theta, problem, problem.evaluate(slopes, HESSIAN))

    @property
    def distance_from_zero(self) -> float:
        """Of the slopes, in standard errors."""
        return float(np.linalg.norm(self.problem.factorise(self.point).root @ self.point.x))

    def step(self, score: Array) -> tuple[Array, float]:
        """The change in the slopes that a score asks for, and its length in standard errors."""
        root = self.problem.factorise(self.point).inverse_root
        whitened = score @ root
        return root @ whitened, float(np.linalg.norm(whitened))


def slope_covariance(
    maximum: Maximum, profile: Profile | None, order: Array, record: Record, sizes: Mapping[Any, int] | None
) -> PackedCovariance:
    """Of the slopes in this ``order``. ``sizes`` are `Prepared.stratum_sizes`."""
    if maximum.tied is None or profile is None:
        return PackedCovariance.of_root(order.size, np.empty(0, int), np.zeros((0, 0)))
    is_kept = maximum.tied.rank.is_kept
    columns = np.cumsum(is_kept) * (is_kept & ~maximum.is_separated)  # the intercept's for those with no estimate
    # At corrected slopes the scores do not add up to zero, and a sandwich would take their mean for variance.
    top = profile.point.x - profile.step(profile.point.gradient)[0]
    estimate = Estimate(
        profile.problem, Solution.at(profile.point, "converged")._replace(x=top), _of_slopes(maximum.whole.panel)
    )
    return covariance(estimate, record, columns[order], np.arange(1 + profile.panel.n_slopes) == 0, sizes)


def _of_slopes(panel: Panel) -> Problem:
    return Problem(panel.data, Free.of_columns(np.r_[panel.slopes], panel.data.width))


def _with_effects_as_offset(part: Part, effects: Array) -> Part:
    design = part.rows.design
    offset = part.linear_predictor(np.r_[np.zeros(design.centrable.stop), effects])
    return part.with_columns(replace(part.rows, design=Design(design.dense), offset=offset))
