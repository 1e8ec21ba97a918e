"""`fit`: its arguments, then data, then a problem, then a solver, then a `Model`."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ._design.dataset import LEAST_VARIANCE, Dataset
from ._design.free import Free
from ._errors import flag, option
from ._estimate.estimation import Unpenalised, estimate, fit_unpenalised, goal_for, null_fit
from ._families import FAMILIES
from ._fixed_effects.advice import noting_short_groups, pointing_to_fixed_effects
from ._inference.assembly import Findings, assemble, examine, examine_unpenalised, small_array_fit
from ._inference.kept_rows import keep_rows, keep_sample
from ._input.batch import BY
from ._input.sources import column_names
from ._model.fitted import Fitted
from ._model.model import Model
from ._optimize.newton import first_point
from ._optimize.objective import Meter
from ._optimize.penalty import Penalty, elastic_net
from ._optimize.problem import Problem
from ._optimize.solve import Solver
from ._options import SECOND_CLUSTER, Options, require_choice, split_arguments
from ._prepare import Prepared, prepare
from ._progress import Progress
from .backends.arrays import Array
from .backends.caching import cached_property
from .backends.protocol import GRADIENT

_WORD = re.compile(r"`([^`]+)`|([^\W\d][\w.]*)")
_MOST_LISTED = len(BY)  # a longer list is surely of labels


def read_arguments(
    X: Any, y: Any, fit_options: dict[str, Any], more_roles: Mapping[str, Any] | None = None
) -> tuple[dict[str, Any], Options]:
    """A formula in place of ``y`` goes into the options, and its outcome becomes ``y``."""
    if isinstance(X, str) and "~" in X and not isinstance(y, str):
        raise ValueError("X is a formula, but the table comes first: fit(table, 'y ~ x')")
    roles, options = split_arguments(fit_options)
    require_choice("family", options.family, tuple(FAMILIES))
    refuses = FAMILIES[options.family].refuses
    for name, reason in refuses.items():
        if options.firth if name == "firth" else fit_options.get(name) is not None:
            raise ValueError(f"{flag(name)} cannot go with {option('family', options.family)}: {reason}")
    roles |= {"y": y, **(more_roles or {})}
    if len(clusters := as_several(X, roles["cluster"])) > 2:
        raise ValueError(f"{flag('cluster')} takes one clustering or two, but was given {len(clusters)}")
    if clusters[1:] and (roles["survey_weight"] is not None or roles["strata"] is not None):
        raise ValueError(f"a survey has one kind of sampling unit, so its {flag('cluster')} cannot be two")
    roles |= dict(zip(("cluster", SECOND_CLUSTER), clusters, strict=False))
    if not (isinstance(y, str) and "~" in y):
        return roles, options
    words = [quoted or bare for quoted, bare in _WORD.findall(y)]
    columns, offered = column_names(X, [y, *words])
    if y in columns:
        return roles, options
    if not columns:
        raise ValueError("a formula needs X to be a table with named columns, such as a data frame or scanned files")
    from ._formula.formula import Formula

    taken = {name for name in roles.values() if isinstance(name, str)}
    formula = Formula.parse(y, columns, [name for name in offered if name not in taken])
    if formula.absorbed and (because := refuses.get("fixed effects")):
        raise ValueError(f"fixed effects after | cannot go with {option('family', options.family)}: {because}")
    if formula.intercept and not options.fit_intercept:
        raise ValueError(f"the formula asks for an intercept, but {option('fit_intercept', False)} for none")
    fit_intercept = options.fit_intercept and formula.intercept is not False
    return roles | {"y": formula.outcome}, replace(options, formula=formula, fit_intercept=fit_intercept)


def as_several(X: Any, given: Any) -> list[Any]:
    """The columns that an argument stands for. A list may hold names of columns, or vectors, or each row's label."""
    if not isinstance(given, list | tuple) or not 0 < len(given) <= _MOST_LISTED:
        return [given]
    if not all(isinstance(one, str) for one in given):
        return list(given) if all(hasattr(one, "__len__") for one in given) else [given]
    columns = column_names(X, given)[0]
    return list(given) if columns and (len(given) <= 2 or not {*given}.isdisjoint(columns)) else [given]


def fit(
    X: Any,
    y: Any,
    *,
    family: str = "binomial",
    reference: Mapping[str, Any] | None = None,
    backend: str | None = None,
    solver: str = "auto",
    learning_rate: float | None = None,
    max_epochs: int | None = None,
    tol: float | None = None,
    alpha: float | None = None,
    l1_ratio: float = 0.0,
    penalty_factor: Any = None,
    standardize: bool = False,
    firth: bool = False,
    fit_intercept: bool = True,
    bias_correction: bool = True,
    sample_weight: Any = None,
    survey_weight: Any = None,
    offset: Any = None,
    trials: Any = None,
    positive: Any = None,
    missing: str = "raise",
    covariance: str | None = "auto",
    cluster: Any = None,
    strata: Any = None,
    threads: int | None = None,
    progress: bool | None = None,
) -> Model:
    """Fit a logistic regression.

    Minimises the weighted mean log-loss + ``alpha * (l1_ratio * |w|_1 + (1 - l1_ratio) / 2 * |w|_2^2)``.

    Args:
        X: An array, a SciPy sparse matrix, a pandas, Polars or Arrow table, a GPU array,
            ``fastlogit.scan(path)``, or a Dask array or frame.
        y: Labels, or with ``trials`` the number of events. For a table, this and the other
            per-row arguments may each be the name of a column, and this may be a formula such as
            ``"died ~ ns(age, 4) + sex * smoker"``. Factors after a ``|``, as in ``"y ~ x | firm + year"``, are
            absorbed as fixed effects.
        family: "binomial" for two classes, or "multinomial" for two or more.
        reference: The level of each factor that the others are measured against, as ``{column: level}``. By default,
            the first. The outcome's column, or "y", chooses a multinomial model's reference class.
        backend: "numpy", "numba", "cuda" or "auto". None reads ``FASTLOGIT_BACKEND``, else "auto".
        solver: "auto", or "gd" for plain gradient descent.
        learning_rate: The step of "gd". By default, one that is sure to descend.
        max_epochs: The most passes over the rows.
        tol: The distance from the optimum to stop at, in standard errors. At most 0.001 by default.
        alpha: The strength of the penalty, of which there is none by default. The intercept is never penalised.
        l1_ratio: The lasso's share of the penalty; the rest is ridge. It needs ``alpha``.
        penalty_factor: What multiplies each term's penalty: a value for each term or column, or a mapping from
            their names, where the rest are 1. Terms at 0 are checked for aliasing and separation.
        standardize: Penalise the coefficients of unit-variance columns. They are reported in X's units.
        firth: Use Firth's bias-reduced likelihood, whose estimates are always finite.
        fit_intercept: Whether the model has an intercept.
        bias_correction: Whether to free the slopes of the bias that fixed effects give them, and to refuse groups that
            are too short for that. False gives the plain maximum of the likelihood.
        sample_weight: Frequencies: a weight of 3 is three copies of the row. With any fraction they cannot be
            counts, and are read as survey weights.
        survey_weight: How many people each sampled row stands for. Their scale changes nothing, and standard
            errors are design-based.
        offset: A known part of each row's log-odds.
        trials: The number of trials in each row.
        positive: The label that is the event. By default, the later one in sorted or category order.
        missing: "raise"; "drop" to leave out rows with a missing value; or "indicate" to keep them, with a level
            for "missing" in a factor, and the mean and an indicator term for a numeric column.
        covariance: "classical", "HC0" to "HC3", or None to skip. "auto" is classical; design-based
            with survey weights; or None under a penalty.
        cluster: Each row's cluster, for cluster-robust standard errors. In a survey, its primary sampling unit.
            A list of two gives two-way clustered errors.
        strata: Each row's stratum in a survey.
        threads: The most CPU threads for the Numba backend. By default, one a core.
        progress: Whether to show a bar. None shows one to a person who has waited two seconds.
    """
    given = locals()  # it is not iterated over, since a debugger changes it
    roles, options = read_arguments(X, y, {name: given[name] for name in _KEYWORDS})
    model = small_array_fit(X, roles, options) or fit_prepared(prepare(X, roles, options), options)
    if type(X) is np.ndarray and X.ndim == 2 and not alpha and (type(y) is np.ndarray or hasattr(y, "iloc")):
        keep_sample(model, X, np.asarray(y))
    return Model(model)


_KEYWORDS = tuple(fit.__kwdefaults__ or ())


def fit_prepared(prepared: Prepared, options: Options) -> Fitted:
    if options.absorbs:
        from ._fixed_effects.fitting import fit_absorbing

        return fit_absorbing(prepared, options)
    with pointing_to_fixed_effects(prepared, options):
        model = Fitter(prepared, prepared.effective(options)).fit()
    if options.firth:
        keep_rows(model, prepared.data)
    return noting_short_groups(model, prepared, prepared.effective(options))


class Fitter:
    """Prepared data, and what fits to it at different penalties can share."""

    def __init__(self, prepared: Prepared, options: Options, free: Free | None = None) -> None:
        """By default all the model's coefficients are ``free``."""
        self.prepared, self.options = prepared, options
        free = free or prepared.free(options)
        if not free.size:
            raise ValueError("X has no columns and fit_intercept is False, so there is nothing to fit")
        with prepared.working():
            is_centred = options.fit_intercept and not options.only_descends
            data = prepared.data.centred() if is_centred else prepared.data
            intercept, self._null_loss = null_fit(data, options.fit_intercept)
            self._problem = Problem(data, free, null_intercept=intercept if data.has_offset else None)
            #: What each column's coefficient is multiplied by before it is penalised, and then its penalty.
            self._scales = np.ones(data.width)
            if options.standardize and options.alpha:
                self._scales = _deviations(data if is_centred else data.centred())
            self._multipliers = prepared.design_multipliers()
        self._is_penalised = free.gather_columns(self._multipliers) > 0
        self._spares_terms = bool(options.alpha) and not self._is_penalised[free.slopes].all()

    @cached_property
    def _unpenalised(self) -> Unpenalised:
        return fit_unpenalised(self._problem, self._is_penalised)

    @cached_property
    def _unpenalised_findings(self) -> Findings:
        """These hold at every alpha, so a path warns of them once."""
        return examine_unpenalised(self.prepared, self._unpenalised)

    def least_zeroing_penalty(self) -> float:
        """The smallest lasso alpha at which every penalised coefficient is zero."""
        with self.prepared.working():
            problem, x = self._problem, self._problem.null_point()
            if self._spares_terms:
                problem, x = self._unpenalised.remaining, self._unpenalised.start
            gradient = first_point(problem, x, GRADIENT).gradient if x.size else x
        weights = problem.free.gather_columns(self._scales * self._multipliers) * self.prepared.data.totals.weight
        return float(np.abs(gradient[weights > 0] / weights[weights > 0]).max(initial=0.0))

    def fit(self, start: Array | None = None, max_steps: float = math.inf) -> Fitted:
        """``start`` is a ``theta`` for the design's columns as they are.

        A fit that ``max_steps`` cuts short is not converged, and it is for the caller to say so.
        """
        return self._fit(self.options, start, max_steps, Solver())

    def path(self, alphas: Sequence[float] | Array, max_steps: float = math.inf) -> Iterator[tuple[int, Fitted]]:
        """Each alpha's place and model, from the strongest down. The fits share one solver."""
        solver = Solver(sorted(alphas, reverse=True))
        for place in np.argsort(np.negative(alphas)).tolist():
            yield place, self._fit(replace(self.options, alpha=float(alphas[place])), None, max_steps, solver)

    def _fit(self, options: Options, start: Array | None, max_steps: float, solver: Solver) -> Fitted:
        prepared = self.prepared
        is_checked = self._spares_terms and not options.only_descends
        total = options.max_epochs if options.solver == "gd" else None
        with prepared.working(), Progress(options.progress, "fitting", "epochs", total) as progress:
            problem, x = (self._unpenalised.remaining, self._unpenalised.start) if is_checked else (self._problem, None)
            problem = replace(problem, penalty=self._penalty(options, problem.free)) if options.alpha else problem
            meter = Meter(progress, options.max_epochs, max_steps)
            goal = goal_for(self._problem.data, options, prepared.has_survey_weights)
            if start is not None:
                x = problem.from_raw(prepared.layout.as_free(start, self._multipliers if options.alpha else None))
            best = estimate(problem, options, goal, x, meter, solver)
            found = self._unpenalised_findings if is_checked else examine(prepared, problem.free, best)
            share = problem.data.totals.weight / prepared.data.totals.weight  # separated rows count in the mean
            return assemble(prepared, options, best, found, share * np.array(meter.history), self._null_loss)

    def _penalty(self, options: Options, free: Free) -> Penalty:
        strength = options.alpha * self.prepared.data.totals.weight
        scales, multipliers = free.gather_columns(self._scales), free.gather_columns(self._multipliers)
        return elastic_net(strength, options.l1_ratio, scales, multipliers)


def _deviations(data: Dataset) -> Array:
    """Each centred column's weighted standard deviation, or 1 where it is constant."""
    means, squares = data.sums_and_squares / data.totals.weight
    variances = squares - means**2
    return np.sqrt(np.where(variances > LEAST_VARIANCE * squares, variances, 1.0))
