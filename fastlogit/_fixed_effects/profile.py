"""The likelihood of the slopes alone, near one point, and their covariance there.

With the levels projected out under the rows' curvatures, the slopes' Hessian is the Schur complement of the whole one,
and their scores allow for the effects having been estimated (Frisch and Waugh 1933). So every kind of standard error
is that of a plain fit to those columns, with the effects as an offset.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._design.dataset import Part
from .._design.free import Free
from .._estimate.maximum import Estimate
from .._optimize.objective import Point
from .._optimize.problem import Problem
from .._optimize.stopping import Solution
from ..backends.arrays import Array
from ..backends.protocol import HESSIAN
from ..backends.rows import Design
from .equations import Equations, with_curvatures
from .maximum import Maximum
from .panel import Panel, slopes_of
from .within import Within

_PRECISION = 1e-6  # of the projection, and so of a robust standard error


class ProfileLikelihood(NamedTuple):
    """Of the tied rows, at the end of a fit."""

    panel: Panel  # with the levels projected out
    means: Array  # see `Within`
    theta: Array  # for its columns
    problem: Problem  # with a column for every slope, of which those that the rows can tell apart are free
    point: Point  # with the Hessian

    @classmethod
    def of(cls, maximum: Maximum) -> ProfileLikelihood | None:
        """None if there are no slopes to estimate."""
        if maximum.tied is None or not maximum.tied.panel.n_slopes:
            return None
        panel, (theta, _, solver, _) = maximum.tied.panel, maximum.ending
        within = Within.of(panel, Equations(panel.data.held(with_curvatures, theta)), solver, _PRECISION)
        slopes = theta[panel.slopes]
        effects = theta[panel.levels] + within.means @ slopes
        is_kept = maximum.tied.rank.is_kept
        problem = _of_slopes(within.panel.derive(_with_effects_as_offset, effects, is_kept), is_kept)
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


def estimate_of_slopes(maximum: Maximum, fit: Maximum, profile: ProfileLikelihood | None) -> Estimate:
    """``fit`` ends at the slopes to report. The loss is that of the ``maximum``."""
    whole, outcome, loss = (
        _of_slopes(maximum.whole.source, maximum.whole.rank.is_kept),
        fit.ending.outcome,
        maximum.loss(),
    )
    if profile is not None:
        # At corrected slopes the scores do not add up to zero, and a sandwich would take their mean for variance.
        peak = (point := profile.point).x - profile.step(point.gradient)[0]
        return Estimate(profile.problem, Solution(point, point.x, loss, outcome), whole, peak=peak)
    x = fit.ending.theta[fit.tied.panel.slopes] if fit.tied else np.empty(0)
    problem = _of_slopes(fit.tied.source, fit.tied.rank.is_kept) if fit.tied else whole.restricted(slice(0))
    return Estimate(problem, Solution(Point(x, loss, loss, x), x, loss, outcome), whole)


def _of_slopes(panel: Panel, is_free: Array) -> Problem:
    return Problem(panel.data, Free.of_columns(1 + np.flatnonzero(is_free), panel.data.width))


def _with_effects_as_offset(part: Part, effects: Array, is_kept: Array) -> Part:
    """The slopes that were left out get columns of zeros."""
    cells, offset = slopes_of(part), part.linear_predictor(np.r_[np.zeros(1 + is_kept.sum()), effects])
    if not is_kept.all():
        cells = np.zeros((is_kept.size, offset.size))
        cells[is_kept] = slopes_of(part)
    return part.with_columns(replace(part.rows, design=Design(cells.T), offset=offset))
