"""`fit`: data, then a problem, then a solver, then a `Model`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ._design.dataset import LEAST_VARIANCE, Dataset
from ._design.prepare import Prepared, prepare
from ._design.terms import Free
from ._estimate.estimation import estimate, goal_for, null_fit
from ._inference.assembly import assemble
from ._model.model import Model
from ._optimize.meter import Meter
from ._optimize.newton import first_point
from ._optimize.penalty import elastic_net
from ._optimize.problem import Problem
from ._options import Options, split_arguments
from ._progress import Progress
from .backends.arrays import Array
from .backends.protocol import GRADIENT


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
    roles, options = split_arguments({name: value for name, value in locals().items() if name not in ("X", "y")})
    return Fitter(prepare(X, {"y": y, **roles}, options), options).fit()


class Fitter:
    """Prepared data, and what fits to it at different penalties can share."""

    def __init__(self, prepared: Prepared, options: Options, free: Free | None = None) -> None:
        """By default all the model's coefficients are ``free``."""
        self.prepared, self.options, free = prepared, options, free or prepared.terms.free(options.fit_intercept)
        if not free.size:
            raise ValueError("X has no columns and fit_intercept is False, so there is nothing to fit")
        with prepared.working():
            is_centred = options.fit_intercept and not options.only_descends
            data = prepared.data.centred() if is_centred else prepared.data
            intercept, self._null_loss = null_fit(data, options.fit_intercept)
            self._problem = Problem(data, free, null_intercept=intercept if data.has_offset else None)
            is_scaled = options.standardize and options.alpha
            deviations = free.gather(_deviations(data if is_centred else data.centred())) if is_scaled else 1.0
            #: What each entry of ``x`` is multiplied by before it is penalised.
            self._scales = (free.columns > 0) * deviations

    def least_zeroing_penalty(self) -> float:
        """The smallest lasso alpha at which every coefficient is zero."""
        problem, slopes = self._problem, self._problem.free.slopes
        with self.prepared.working():
            gradient = first_point(problem, problem.null_point(), GRADIENT).gradient
        return float(np.abs(gradient[slopes] / self._scales[slopes]).max(initial=0.0) / problem.data.totals.weight)

    def fit(self, alpha: float | None = None, start: Array | None = None, max_steps: float = math.inf) -> Model:
        """``alpha`` replaces the options' own. ``start`` has a coefficient for each column of the design.

        A fit that ``max_steps`` cuts short is not converged, and it is for the caller to say so.
        """
        prepared, options = self.prepared, self.options if alpha is None else replace(self.options, alpha=alpha)
        penalty = elastic_net(options.alpha * prepared.data.totals.weight, options.l1_ratio, self._scales)
        problem = replace(self._problem, penalty=penalty) if options.alpha else self._problem
        total = options.max_epochs if options.solver == "gd" else None
        with prepared.working(), Progress(options.progress, "fitting", "epochs", total) as progress:
            meter = Meter(progress, options.max_epochs, max_steps)
            goal = goal_for(problem.data, options, prepared.has_survey_weights)
            found = estimate(problem, options, goal, None if start is None else problem.from_raw(start), meter)
            return assemble(prepared, options, problem.free, found, meter.history, self._null_loss)

    def path(self, alphas: Sequence[float] | Array, max_steps: float = math.inf) -> Iterator[tuple[int, Model]]:
        """Each alpha's place and model, from the strongest down. Each fit starts from the last."""
        start = None
        for place in np.argsort(np.negative(alphas)).tolist():
            yield place, (model := self.fit(float(alphas[place]), start, max_steps))
            start = model.scorer.theta


def _deviations(data: Dataset) -> Array:
    """Each centred column's weighted standard deviation, or 1 where it is constant."""
    means, squares = data.sums_and_squares / data.totals.weight
    variances = squares - means**2
    return np.sqrt(np.where(variances > LEAST_VARIANCE * squares, variances, 1.0))
