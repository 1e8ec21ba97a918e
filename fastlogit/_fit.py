"""`fit`: data, then a problem, then a solver, then a `Model`."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ._design.dataset import Dataset, Part
from ._design.prepare import Prepared, prepare
from ._errors import ConvergenceError, ConvergenceWarning, warn
from ._estimate.maximum import Estimate, maximise, maximise_firth
from ._inference.assembly import assemble
from ._inference.likelihood import null_fit
from ._model import Model
from ._optimize import Goal, Meter, Problem, descend, solve
from ._optimize.descent import MOST_EPOCHS
from ._optimize.newton import first_point
from ._optimize.problem import WIDEST_HESSIAN
from ._options import Options
from ._progress import Progress
from .backends.rows import Array

_DEFAULT_TOL, _FULL_PRECISION = 1e-3, 1e-7
_PENALISED_GAP = 1e-8
# Up to this many cells, full precision costs a millisecond or so. Where standard errors are wanted,
# the answer matters more than the clock, and the limit is ten times higher.
_SMALL = 2_000_000


def fit(
    X: Any,
    y: Any,
    *,
    backend: str | None = None,
    solver: str = "auto",
    learning_rate: float | None = None,
    max_epochs: int | None = None,
    tol: float | None = None,
    alpha: float = 0.0,
    l1_ratio: float = 0.0,
    standardize: bool = False,
    firth: bool = False,
    fit_intercept: bool = True,
    sample_weight: Any = None,
    offset: Any = None,
    trials: Any = None,
    positive: Any = None,
    missing: str = "raise",
    covariance: str | None = "auto",
    cluster: Any = None,
    threads: int | None = None,
    progress: bool | None = None,
) -> Model:
    """Fit a binary logistic regression.

    Minimises the weighted mean log-loss + ``alpha * (l1_ratio * |w|_1 + (1 - l1_ratio) / 2 * |w|_2^2)``.

    Args:
        X: An array, a SciPy sparse matrix, a pandas, Polars or Arrow table, a GPU array,
            ``fastlogit.scan(path)``, or a Dask array or frame.
        y: Any two labels, or with ``trials`` the number of events. For a table, this and the other
            per-row arguments may each be the name of a column.
        backend: "numpy", "numba", "cuda" or "auto". None reads ``FASTLOGIT_BACKEND``, else "auto".
        solver: "auto", or "gd" for plain gradient descent.
        learning_rate: The step of "gd". By default, one that is sure to descend.
        max_epochs: The most passes over the rows.
        tol: The distance from the optimum to stop at, in standard errors. At most 0.001 by default.
        alpha: The strength of the penalty. The intercept is never penalised.
        l1_ratio: The lasso's share of the penalty; the rest is ridge.
        standardize: Penalise the coefficients of unit-variance columns. They are reported in X's units.
        firth: Use Firth's bias-reduced likelihood, whose estimates are always finite.
        fit_intercept: Whether the model has an intercept.
        sample_weight: Whole numbers are frequencies: a weight of 3 is three copies of the row. Weights with
            any fraction are survey weights, whose scale changes nothing.
        offset: A known part of each row's log-odds.
        trials: The number of trials in each row.
        positive: The label that is the event. By default, the later one in sorted or category order.
        missing: "raise", or "drop" to leave out rows with a missing value.
        covariance: "classical", "HC0" to "HC3", or None to skip. "auto" is classical; design-based
            with survey weights; or None under a penalty.
        cluster: Each row's cluster, for cluster-robust standard errors.
        threads: The most CPU threads for the Numba backend. By default, one a core.
        progress: Whether to show a bar. None shows one to a person who has waited two seconds.
    """
    options = Options(
        backend=backend,
        solver=solver,
        learning_rate=learning_rate,
        max_epochs=max_epochs,
        tol=tol,
        alpha=alpha,
        l1_ratio=l1_ratio,
        standardize=standardize,
        firth=firth,
        fit_intercept=fit_intercept,
        positive=positive,
        missing=missing,
        covariance=covariance,
        clustered=cluster is not None,
        threads=threads,
        progress=progress,
    )
    roles = {"y": y, "sample_weight": sample_weight, "offset": offset, "trials": trials, "cluster": cluster}
    return Fitter(prepare(X, roles, options), options).fit()


class Fitter:
    """Prepared data, and what fits to it at different penalties can share."""

    def __init__(self, prepared: Prepared, options: Options) -> None:
        self.prepared, self.options = prepared, options
        data = prepared.data
        self._free = free = np.arange(0 if options.fit_intercept else 1, data.width)
        if not free.size:
            raise ValueError("X has no columns and fit_intercept is False, so there is nothing to fit")
        with prepared.working():
            is_centred = options.fit_intercept and not options.only_descends
            self._centre = data.centre() if is_centred else np.zeros(data.n_dense)
            self._null_loss, self._baseline = null_fit(data, options.fit_intercept)
            #: What each entry of ``x`` is multiplied by before it is penalised.
            self._units = (free > 0) * (_deviations(data)[free] if options.standardize and options.alpha else 1.0)

    def least_zeroing_penalty(self) -> float:
        """The smallest lasso alpha at which every coefficient is zero."""
        problem = Problem(self.prepared.data, self._centre, self._free, baseline=self._baseline)
        penalised = self._units > 0
        with self.prepared.working():
            gradient = first_point(problem, problem.start(), "gradient").gradient
        return float(np.abs(gradient[penalised] / self._units[penalised]).max(initial=0.0) / problem.data.totals.weight)

    def fit(self, alpha: float | None = None, start: Array | None = None, max_steps: float = math.inf) -> Model:
        """``alpha`` replaces the options' own. The fit may ``start`` from a model's `_finite_theta`.

        A fit that ``max_steps`` cuts short is not converged, and it is for the caller to say so.
        """
        options = self.options if alpha is None else replace(self.options, alpha=alpha)
        total = options.max_epochs if options.solver == "gd" else None
        with self.prepared.working(), Progress(options.progress, "fitting", "epochs", total) as progress:
            meter = Meter(progress, options.max_epochs, max_steps)
            estimate = self._estimate(self._penalised(options, meter), options, start)
            _report_shortfall(estimate, options)
            return assemble(self.prepared, options, estimate, meter.history, self._null_loss)

    def _penalised(self, options: Options, meter: Meter) -> Problem:
        strength, ratio = options.alpha * self.prepared.data.totals.weight, options.l1_ratio
        ridge = strength * (1 - ratio) * self._units**2 if strength and ratio < 1 else None
        lasso = strength * ratio * self._units if strength and ratio > 0 else None
        data, lengths = self.prepared.data, lambda: self._column_lengths
        return Problem(data, self._centre, self._free, ridge, lasso, meter, self._baseline, lengths)

    @cached_property
    def _column_lengths(self) -> Array:
        return np.sqrt(self.prepared.data.gram(self._centre, "outline")[1])

    def _estimate(self, problem: Problem, options: Options, start: Array | None) -> Estimate:
        goal = _goal(problem.data, options)
        if self.prepared.has_survey_weights and not options.alpha and options.solver == "auto":
            # A term that rests on light rows has a design-based error as much below its classical one.
            goal = goal._replace(distance=goal.distance * math.sqrt(min(problem.data.parts.map(_lightest_weight))))
        if options.solver == "auto":
            return self._optimum(problem, goal, start)
        if options.only_descends:
            return Estimate(problem, descend(problem, options.learning_rate, goal), problem)
        # The default solver costs next to nothing beside descent. It finds any aliasing and separation,
        # and gives the stopping rule an optimum to measure from.
        exact = goal._replace(distance=goal.distance / 100, gap=goal.gap / 100, with_hessian=False, with_errors=False)
        best = self._optimum(replace(problem, meter=None), exact, None)
        if not best.problem.free.size:
            return best
        solution = descend(replace(best.problem, meter=problem.meter), options.learning_rate, goal, best.solution.x)
        return best._replace(solution=solution)

    def _optimum(self, problem: Problem, goal: Goal, start: Array | None) -> Estimate:
        x, positions = None if start is None else problem.from_raw(start), self.prepared.encoding.positions
        if problem.is_penalised:
            return Estimate(problem, solve(problem, goal, x), problem)
        return maximise_firth(problem, goal, positions) if self.options.firth else maximise(problem, goal, positions, x)


def _lightest_weight(part: Part) -> float:
    weight = part.rows.weights()
    return float(weight.min(where=weight > 0, initial=1.0))


def _deviations(data: Dataset) -> Array:
    """Each column's weighted standard deviation, or 1 where it is constant."""
    means, squares = data.gram(data.centre(), "outline") / data.totals.weight
    variances = squares - means**2
    return np.sqrt(np.where(variances > 1e-13 * squares, variances, 1.0))


def _goal(data: Dataset, options: Options) -> Goal:
    totals, wants_errors = data.totals, options.covariance_kind is not None and not options.firth
    # Weights far below one make every standard error huge, and any fit would be within a few of them.
    unit = math.sqrt(min(1.0, totals.weight / totals.n_rows))
    if options.tol is not None:
        tol = max(options.tol, 1e-13)
        return Goal(tol * unit, max(tol, _DEFAULT_TOL) * unit, with_hessian=wants_errors, with_errors=wants_errors)
    cells = totals.stored + totals.n_rows + 10 * data.width
    is_small = options.solver == "auto" and cells <= _SMALL * (10 if wants_errors else 1)
    # Past the widest Hessian no standard error can be had, and the gap alone measures a penalised fit.
    promised = _DEFAULT_TOL if data.width <= WIDEST_HESSIAN else math.inf
    distance, gap = _FULL_PRECISION if is_small else promised, _PENALISED_GAP if options.alpha else math.inf
    return Goal(distance * unit, promised * unit, gap, with_hessian=wants_errors, with_errors=wants_errors)


def _report_shortfall(estimate: Estimate, options: Options) -> None:
    outcome = estimate.solution.outcome
    if outcome == "cut short" and options.max_epochs is not None and options.tol != 0:
        warn(f"max_epochs={options.max_epochs} ended the fit short of the optimum; raise it", ConvergenceWarning)
    if outcome == "gave up" and options.solver == "gd":
        raise ConvergenceError(
            f"gradient descent was still short of the optimum after {MOST_EPOCHS:,} epochs; "
            "use solver='auto', or bring the columns to a common scale"
        )
    if outcome == "gave up":
        raise ConvergenceError(
            "the optimum could not be reached, most likely because columns are all but collinear or differ "
            "enormously in scale, or a row lies far out; drop or rescale them, "
            "or use a stronger ridge penalty (alpha) with standardize=True"
        )
