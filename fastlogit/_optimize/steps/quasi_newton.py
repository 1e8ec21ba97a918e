"""Steps, and a bound on the distance to the optimum, where there are too many columns to afford a Hessian."""

from __future__ import annotations

import math
from abc import abstractmethod
from functools import partial
from typing import Self

import numpy as np
from scipy.linalg.blas import daxpy

from ...backends.arrays import Array
from ..cholesky import Cholesky, square_root
from ..objective import Point, Step
from ..penalty import Penalty
from ..plan import log
from ..preconditioners import choice as policy
from ..preconditioners.border import Border, Bordered, careful_border, least_border, very_heavy, wide_border
from ..preconditioners.choice import (
    FOR_CLASSES,
    FOR_ONE_PREDICTOR,
    LONGEST_SPELL,
    Choice,
    Forecast,
    MaskablePreconditioner,
    Preconditioner,
)
from ..preconditioners.classes import ClassDiagonal, PerClassBlocks, shared_sketch
from ..preconditioners.sketch import Sketch, sketch
from ..problem import Problem
from .quadratic import Lbfgs, QuadraticModel

# A lasso's step without a Hessian, after OWL-QN (Andrew and Gao 2007).
#
# With the signs fixed the objective is smooth, so L-BFGS gives a step, and each coefficient is stopped at zero. But the
# others' moves counted on its going further. The preconditioner says what harm that does, and so how far to go.

_MOST_SOLVES = 3  # each without the zeros that the last would have sent the wrong way
_HARMLESS = 0.1  # share of the step's gain
_MOST_LOST = 0.7  # of a step's slope, by stopping coefficients at zero; the rest keeps it going downhill
_TRIED_LENGTHS = 0.5 ** np.arange(8)
_MOST_HARMFUL = 8  # coefficients, at each of whose zeros the step may end


def change_within_orthant(
    x: Array, gradient: Array, penalty: Penalty, plain: MaskablePreconditioner, pairs: Lbfgs
) -> Array:
    slope = penalty.kkt_violation(gradient, x)
    signs = np.sign(np.where(x != 0, x, -slope)) * (penalty.l1 > 0)
    moving = (signs != 0) | (penalty.l1 == 0)
    for _ in range(_MOST_SOLVES):
        within = plain.within(moving)
        full = -pairs.within(moving).solve(slope, partial(_masked, within, moving), within.inverse_form)
        crossing = np.flatnonzero((x + full) * signs < 0)
        contrary = crossing[x[crossing] == 0]
        if not contrary.size or plain.form(contrary, full[None, contrary])[0] <= _HARMLESS * -(slope @ full):
            break
        moving[contrary] = False
    if not crossing.size:
        return full
    length = _best_length(x, full, slope, crossing, plain)
    change = length * full
    change[crossing] = np.where(-x[crossing] / full[crossing] <= length, -x[crossing], change[crossing])
    return change


def _masked(plain: MaskablePreconditioner, moving: Array, vector: Array) -> Array:
    return np.asarray(plain.solve(vector) * moving)


def _best_length(x: Array, full: Array, slope: Array, crossing: Array, plain: MaskablePreconditioner) -> float:
    """By the quadratic model whose minimum is the ``full`` step."""
    gain, x, move = -(slope @ full), x[crossing], full[crossing]
    zero_at, harm = -x / move, plain.diagonal[crossing] * (x + move) ** 2
    lengths = np.r_[_TRIED_LENGTHS, zero_at[np.argsort(-harm)[:_MOST_HARMFUL]], zero_at.min(where=x != 0, initial=1.0)]
    lengths = lengths[lengths > 0]
    cuts = np.where(zero_at < lengths[:, None], -x - lengths[:, None] * move, 0.0)
    lost = cuts @ slope[crossing]
    values = gain * lengths * (lengths / 2 - 1) + (1 - lengths) * lost + plain.form(crossing, cuts) / 2
    values[lost > _MOST_LOST * gain * lengths] = np.inf  # a step to the first zero loses nothing
    return float(lengths[values.argmin()])


# The objective is as good as quadratic along a step whose curvature is under this share of its value,
_QUADRATIC = 0.01
_FURTHEST_BACK, _FURTHEST_ON = -0.9, 3.0  # and for so many lengths of that step from its end
# L-BFGS keeps as many pairs as take about a tenth of a pass, each costing so many reads of a cell for each entry.
_MOST_PAIRS, _PAIR_COST = 24, 50
# A lasso's column whose rows were overshot has no curvature for the moment. It may fall so many times at a renewal.
_STEEPEST_FALL = 8
_MOST_VERY_HEAVY = 1024  # coefficients in the border of many classes, whose own Hessian every certificate takes


class QuasiNewton(QuadraticModel):
    """Preconditioned L-BFGS, which stops on a duality gap.

    Each pair is measured from the best point on the line of the last one, whose gradient is interpolated. That costs no
    pass, and on a quadratic it makes the steps those of conjugate gradients.
    """

    name, has_hessian, tuning = "quasi-Newton", False, FOR_ONE_PREDICTOR
    _slide = 0.0  # how far that point lies beyond the latest, in lengths of the last pair's step

    def __init__(self, problem: Problem, point: Point, choice: Choice, pairs: Lbfgs) -> None:
        """At a point that has its diagonal."""
        super().__init__(problem, point)
        self.choice, self._first_value, self._penalised = choice, point.value, problem.penalised
        self._plain, self._better = self._preconditioners(problem, point)
        affordable = int(problem.shape.pass_cost / (_PAIR_COST * point.x.size))
        self.pairs = pairs._replace(memory=min(max(affordable, self.tuning.fewest_pairs), _MOST_PAIRS))

    @abstractmethod
    def _preconditioners(self, problem: Problem, point: Point) -> tuple[MaskablePreconditioner, Preconditioner | None]:
        """A plain one, and any better one to take its place in the steps under a smooth penalty."""

    def is_due(self, problem: Problem, point: Point, steps: int, steps_left: float) -> bool:
        if not self.penalty.is_smooth and policy.is_unsettled(steps, point.x, self.anchor):
            return True
        return policy.is_due(problem.shape, self.tuning, self.choice, self._forecast(point, steps, steps_left))

    def renewed(self, problem: Problem, point: Point, steps: int, steps_left: float, is_stuck: bool) -> Self:
        assert point.diagonal is not None
        forecast, pairs = self._forecast(point, steps, steps_left), Lbfgs() if is_stuck else self.pairs
        is_slow = (is_stuck or steps >= LONGEST_SPELL) and problem.hessian_cost == math.inf
        if is_slow and self._can_be_careful(problem) and very_heavy(problem, point, 1).size:
            choice = Choice("careful border")
        else:
            choice = policy.choose(problem.shape, self.tuning, self.choice, forecast)
            if not self.penalty.is_smooth:
                values = np.maximum(point.diagonal.values, self._plain.diagonal / _STEEPEST_FALL)
                point = point._replace(diagonal=point.diagonal._replace(values=values))
        log.debug("preconditioner after %d steps, with about %.0f to go: %s of %d", steps, steps_left, *choice)
        return type(self)(problem, point, choice, self._kept(pairs, choice, forecast))

    def _forecast(self, point: Point, steps: int, steps_left: float) -> Forecast:
        return Forecast(steps, steps_left, 1 - point.value / self._first_value, self._scale)

    def _can_be_careful(self, problem: Problem) -> bool:
        return True

    def _kept(self, pairs: Lbfgs, choice: Choice, forecast: Forecast) -> Lbfgs:
        """The pairs that serve under a new preconditioner."""
        return pairs

    def _scale(self) -> float:
        if not self.pairs.pairs:
            return 1.0
        _, y, curvature = self.pairs.pairs[-1]
        return curvature / ((self._better or self._plain).inverse_form(y) or curvature)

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

    def safety_factor(self, drift: float) -> float:
        return 1.0  # the gap, which is most of the bound, does not depend on the curvature


class BorderedSteps(QuasiNewton):
    """For one linear predictor. Its certificate costs no pass, as the border keeps its rows of the Hessian."""

    def _preconditioners(self, problem: Problem, point: Point) -> tuple[Bordered, Sketch | None]:
        self._border, sketched = _border(problem, point, self.choice), _sketch(problem, point, self.choice)
        return Bordered.of(problem, point, self._border), sketched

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


class ClassSteps(QuasiNewton):
    """For many classes, where not even the intercepts' rows of the Hessian can be kept.

    Its certificate is summed from the rows at the point itself, for about two passes, so no drift weakens it.
    """

    certifies_afresh = True

    def _preconditioners(self, problem: Problem, point: Point) -> tuple[ClassDiagonal, Preconditioner | None]:
        self.tuning = FOR_CLASSES if problem.penalty.is_smooth else FOR_ONE_PREDICTOR
        self._classes, self._problem = (plain := ClassDiagonal.of(problem, point)), problem
        self._border = np.union1d(problem.unpenalised, very_heavy(problem, point, _MOST_VERY_HEAVY))
        if (choice := self.choice).kind == "diagonal":
            return plain, None
        if choice.kind == "shared sketch":
            return plain, shared_sketch(problem, point, plain, choice.size)

        def block(view: Problem, at: Point) -> Preconditioner:
            return _sketch(view, at, choice) or Bordered.of(view, at, _border(view, at, choice))

        return plain, PerClassBlocks.of(problem, point, plain.symmetry, block)

    def _can_be_careful(self, problem: Problem) -> bool:
        return problem.penalty.is_smooth and policy.has_room_for_classes(problem.shape)

    def _kept(self, pairs: Lbfgs, choice: Choice, forecast: Forecast) -> Lbfgs:
        """Stale ones would undo what a block has learnt."""
        return Lbfgs() if choice.size and forecast.fall > self.tuning.stale else pairs

    def likely_bound(self, point: Point, step: Step) -> float:
        gradient = self._classes.without_intercepts(point.gradient)
        return math.hypot(step.distance, self._root_of_gap(gradient, point))

    def certificate(self, point: Point, step: Step, drift: float) -> tuple[Array, float]:
        problem, entries, change = self._problem, self._border, np.zeros(point.x.size)
        if not entries.size:
            return change, self._root_of_gap(point.gradient.copy(), point)
        subgradient = self.penalty.kkt_violation(point.gradient, point.x)[entries]
        change[entries] = -self._border_factor(point.x).solve(subgradient)
        product = problem.data.sum_of("hessian_times", problem.free.expand(point.x), problem.free.expand(change))
        gradient = point.gradient + problem.free.gather(product)
        return change, math.hypot(math.sqrt(abs(subgradient @ change[entries])), self._root_of_gap(gradient, point))

    def _root_of_gap(self, gradient: Array, point: Point) -> float:
        """From the gradient that a Newton step in the border leaves, which is overwritten."""
        optimal = point.gradient - self.penalty.kkt_violation(point.gradient, point.x)
        gradient[self._border] = optimal[self._border]  # as that step leaves it, but for rounding
        return math.sqrt(2 * self.penalty.duality_gap(gradient, point.x, point.value, self._penalised))

    def _border_factor(self, x: Array) -> Cholesky:
        problem, entries = self._problem, self._border
        sums = problem.data.sum_of("hessian", problem.free.expand(x), problem.free.restricted(entries))
        hessian = self.penalty.restricted(entries).add_hessian(sums)
        if not (factor := Cholesky(hessian)).is_ill_conditioned():
            return factor
        products = problem.hessian_products(x)
        return Cholesky.of_root(square_root(hessian, partial(products.among, entries)))


def first_steps(problem: Problem, point: Point) -> QuasiNewton:
    return (BorderedSteps if problem.shape.n_predictors == 1 else ClassSteps)(problem, point, Choice(), Lbfgs())


def _border(problem: Problem, point: Point, choice: Choice) -> Border:
    if choice.kind == "border":
        return wide_border(problem, point, choice.size)
    return (careful_border(problem, point) if choice.kind == "careful border" else None) or least_border(problem, point)


def _sketch(problem: Problem, point: Point, choice: Choice) -> Sketch | None:
    return sketch(problem, point, choice.size) if choice.kind == "sketch" else None
