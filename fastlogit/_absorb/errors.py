"""The slopes' covariance.

With the levels projected out under the rows' curvatures, the slopes' Hessian is the Schur complement of the whole one,
and their scores allow for the effects having been estimated (Frisch and Waugh 1933). So every kind of standard error
is that of a plain fit to those columns, with the effects as an offset.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from .._design.free import Free
from .._design.part import Part
from .._estimate.maximum import Estimate
from .._inference.covariance import covariance
from .._model.fitted import Record
from .._model.packing import PackedCovariance
from .._optimize.problem import Problem
from .._optimize.state import Solution
from ..backends.arrays import Array
from ..backends.protocol import HESSIAN
from .equations import Equations, with_curvatures
from .maximum import Maximum
from .panel import Panel, design_of, slopes_of
from .within import Within

_PRECISION = 1e-6  # of the projection, and so of a robust standard error


def slope_covariance(maximum: Maximum, record: Record, sizes: Mapping[Any, int] | None) -> PackedCovariance:
    """In the caller's order. ``sizes`` are `Prepared.stratum_sizes`."""
    tied, order, (theta, _, solver, _) = maximum.tied, maximum.whole.order, maximum.ending
    if tied is None or not tied.panel.n_slopes:
        return PackedCovariance.of_root(order.size, np.empty(0, int), np.zeros((0, 0)))
    panel, is_kept = tied.panel, tied.rank.is_kept
    within = Within.of(panel, Equations(panel.data.held(with_curvatures, theta)), solver, _PRECISION)
    slopes = theta[panel.slopes]
    problem = _of_slopes(within.panel.derive(_with_effects_as_offset, theta[panel.levels] + within.means @ slopes))
    solution = Solution.at(problem.evaluate(slopes, HESSIAN), "converged")
    columns = np.cumsum(is_kept) * (is_kept & ~maximum.is_separated)  # the intercept's for those with no estimate
    estimate = Estimate(problem, solution, _of_slopes(maximum.whole.panel))
    return covariance(estimate, record, columns[order], np.arange(1 + slopes.size) == 0, sizes)


def _of_slopes(panel: Panel) -> Problem:
    return Problem(panel.data, Free.of_columns(np.r_[panel.slopes], panel.data.width))


def _with_effects_as_offset(part: Part, effects: Array) -> Part:
    design = part.rows.design
    offset = part.log_odds(np.r_[np.zeros(design.centrable.stop), effects])
    return part.with_columns(replace(part.rows, design=design_of(slopes_of(part), design.n_rows), offset=offset))
