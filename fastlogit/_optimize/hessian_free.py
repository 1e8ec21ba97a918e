"""Steps, and a bound on the distance to the optimum, where there are too many columns to afford a Hessian."""

from __future__ import annotations

import math
from typing import Self

import numpy as np
from scipy.linalg.blas import daxpy

from ..backends.arrays import Array
from .border import Border, Bordered
from .lbfgs import Lbfgs
from .objective import Point
from .orthant import change_within_orthant
from .penalty import Penalty
from .preconditioner import MaskablePreconditioner, Preconditioner
from .problem import Problem
from .quadratic import QuadraticModel, Step
from .sketch import Sketch

# The objective is as good as quadratic along a step whose curvature is under this share of its value,
_QUADRATIC = 0.01
_FURTHEST_BACK, _FURTHEST_ON = -0.9, 3.0  # and for so many lengths of that step from its end
# L-BFGS keeps as many pairs as take about a tenth of a pass, each costing so many reads of a cell for each entry.
_FEWEST_PAIRS, _MOST_PAIRS, _PAIR_COST = 6, 24, 50
_FEWEST_FOR_CLASSES = 2  # under a ridge: their pairs cost more than a sparse pass, and more of them save few steps


class HessianFree(QuadraticModel):
    """Preconditioned L-BFGS, which stops on a duality gap.

    Each pair is measured from the best point on the line of the last one, whose gradient is interpolated. That costs no
    pass, and on a quadratic it makes the steps those of conjugate gradients.
    """

    has_hessian = False
    _slide = 0.0  # how far that point lies beyond the latest, in lengths of the last pair's step

    def __init__(
        self,
        problem: Problem,
        point: Point,
        plain: MaskablePreconditioner,
        better: Preconditioner | None,
        pairs: Lbfgs | None,
        size: int,
    ) -> None:
        """Under a smooth penalty, a ``better`` preconditioner takes the ``plain`` one's place in the steps.

        ``size`` is what was asked for: the border's columns, or the sketch's rows.
        """
        super().__init__(problem, point)
        self.size, self.first_value = size, point.value
        self._plain, self._better, self._penalised = plain, better, problem.penalised
        affordable = int(problem.pass_cost / (_PAIR_COST * point.x.size))
        fewest = _FEWEST_FOR_CLASSES if problem.free.depth > 1 and self.penalty.is_smooth else _FEWEST_PAIRS
        self.pairs = (pairs or Lbfgs())._replace(memory=min(max(affordable, fewest), _MOST_PAIRS))

    @property
    def scale(self) -> float:
        """The share of the preconditioner's own step that the latest pair supports. Correlation makes it small."""
        if not self.pairs.pairs:
            return 1.0
        _, y, curvature = self.pairs.pairs[-1]
        return curvature / ((self._better or self._plain).inverse_form(y) or curvature)

    @property
    def diagonal(self) -> Array:
        """The Hessian's, at the anchor."""
        return self._plain.diagonal

    def step(self, point: Point) -> Step:
        if not self.penalty.is_smooth:
            change = change_within_orthant(point.x, point.gradient, self.penalty, self._plain, self.pairs)
        else:
            preconditioner = self._better or self._plain
            change = self.pairs.solve(point.gradient, preconditioner.solve, preconditioner.inverse_form)
            np.negative(change, out=change)
        return Step.of(change, point.gradient.dot(change) + self.penalty.l1_change(point.x, change))

    def updated(self, earlier: Point, point: Point) -> Self:
        s, y = point.x - earlier.x, point.gradient - earlier.gradient
        if self._slide:
            last_s, last_y, _ = self.pairs.pairs[-1]
            s, y = daxpy(last_s, s, a=-self._slide), daxpy(last_y, y, a=-self._slide)
        if (pairs := self.pairs.updated(s, y)) is self.pairs:
            return self.replaced(_slide=0.0)
        return self.replaced(pairs=pairs, _slide=self._best_slide(point, s, pairs.pairs[-1][2]))

    def _best_slide(self, point: Point, s: Array, curvature: float) -> float:
        if curvature > _QUADRATIC * point.value:
            return 0.0
        slide = -float(self.penalty.kkt_violation(point.gradient, point.x) @ s) / curvature
        if not self.penalty.is_smooth and (np.sign(point.x + slide * s) != np.sign(point.x)).any():
            return 0.0
        return slide if _FURTHEST_BACK < slide < _FURTHEST_ON else 0.0

    def carried_to(self, penalty: Penalty) -> Self | None:
        """The border's rows hold the ridge, so that must not change."""
        is_alike = type(penalty) is type(self.penalty) and np.array_equal(penalty.curvature, self.penalty.curvature)
        return self.replaced(penalty=penalty, _slide=0.0) if is_alike else None

    def safety_factor(self, drift: float) -> float:
        return 1.0  # the gap, which is most of the bound, does not depend on the curvature


class BorderedFree(HessianFree):
    """For one linear predictor. Its certificate costs no pass, as the border keeps its rows of the Hessian."""

    def __init__(
        self,
        problem: Problem,
        point: Point,
        border: Border,
        sketch: Sketch | None = None,
        pairs: Lbfgs | None = None,
        size: int = 0,
    ) -> None:
        super().__init__(problem, point, Bordered.of(problem, point, border), sketch, pairs, size)
        self._border = border

    def certificate(self, point: Point, step: Step, drift: float) -> tuple[Array, float]:
        """A Newton step in the border alone, and the root of twice a duality gap, which no data can make too small.

        The dual point is the residuals as that step would leave them.
        """
        (entries, basis, rows), change = self._border, np.zeros(point.x.size)
        subgradient = self.penalty.kkt_violation(point.gradient, point.x)[entries]
        shares = subgradient @ basis
        gradient, change[entries] = point.gradient - shares.dot(rows), -basis @ shares
        gradient[entries] = point.gradient[entries] - subgradient  # the same, but for rounding
        gap = self.penalty.duality_gap(gradient, point.x, point.value, self._penalised)
        return change, math.sqrt(math.exp(drift) * (shares @ shares) + 2 * gap)
