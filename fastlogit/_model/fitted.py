"""`Fitted`: the numbers of a fit, and its table of coefficients with their odds ratios."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from .._design.terms import Term, Terms, Variable, with_references
from .._errors import flag, listing
from .._families import Family
from .._families.layout import Layout
from ..backends.arrays import Array
from ..backends.caching import cached_property
from .covariance import PackedCovariance, Student, Tails, clustered_errors, wald_columns
from .estimands import Uncertainty
from .record import FixedEffects, Indeterminacy, Limit, Record
from .scoring import Scorer


def reported_terms(terms: Terms, fit_intercept: bool) -> tuple[Term, ...]:
    """A table's terms, with the reference levels that they would have without a penalty."""
    table = terms.table or ()
    return tuple(with_references(table, {*table}, fit_intercept))


def against_references(terms: Terms, coefficients: Array, fit_intercept: bool) -> Array:
    """The coefficients that would give the same predictions in the `reported_terms`, with 0 for the reference levels.

    The last axis is in the caller's order. Each result is a difference over its term's levels, of the sum of all the
    terms with the same numeric variables, and with any other factor at its reference.
    """
    if not any(variable.levels for variable in terms.variables):
        return coefficients
    having: defaultdict[tuple[frozenset[str], str | None], list[tuple[Term, Array]]] = defaultdict(list)
    for term, places in terms.whole():
        for factor in (None, *(one.name for one in term.variables if one.levels)):
            having[_numeric(term), factor].append((term, _by_variable(term, coefficients[..., places])))
    result, lead = coefficients.copy(), coefficients.shape[:-1]
    result[..., 0] += sum(_seen_from((), *pair) for pair in having[frozenset(), None]) if fit_intercept else 0.0
    for (term, places), reported in zip(terms.whole(), reported_terms(terms, fit_intercept), strict=True):
        contrasted = [one.name for one in reported.variables if one.has_reference]
        others = having[_numeric(term), contrasted[0] if contrasted else None]
        total = sum(_seen_from(term.variables, other, cells) for other, cells in others if other.key >= {*contrasted})
        result[..., places] = _differences(np.asarray(total), term, reported).reshape(*lead, term.size)
    return result


def _numeric(term: Term) -> frozenset[str]:
    return frozenset(one.name for one in term.variables if not one.levels)


def _by_variable(term: Term, coefficients: Array) -> Array:
    """With an axis for each variable, the first one last, and with zeros for any reference level."""
    variables, lead = term.variables[::-1], coefficients.shape[:-1]
    cells = coefficients.reshape(*lead, *(one.size for one in variables))
    return np.pad(cells, [(0, 0)] * len(lead) + [(int(one.has_reference), 0) for one in variables])


def _seen_from(variables: Sequence[Variable], term: Term, cells: Array) -> Array:
    """A term's cells on the axes of other variables. Its further factors are at their first level."""
    wanted, own = [one.name for one in variables[::-1]], [one.name for one in term.variables[::-1]]
    cells = cells[(..., *(slice(None) if name in wanted else 0 for name in own))]
    kept = [name for name in own if name in wanted]
    cells = cells[(..., *[None] * (len(wanted) - len(kept)))]
    order = [*kept, *(name for name in wanted if name not in kept)]
    return np.moveaxis(cells, range(-len(order), 0), [wanted.index(name) - len(order) for name in order])


def _differences(cells: Array, term: Term, reported: Term) -> Array:
    """From the first level, along each factor that is reported with a reference. The term's own have no cell."""
    for place, (own, shown) in enumerate(zip(term.variables, reported.variables, strict=True)):
        if shown.has_reference:
            cells = cells - cells.take([0], -1 - place)
        if own.has_reference:
            cells = np.delete(cells, 0, -1 - place)
    return cells


def step_sizes(terms: Terms, per: Mapping[str, float] | None) -> Array:
    """What multiplies each coefficient, intercept first. A variable's step also counts in its interactions."""
    steps = np.ones(1 + terms.size)
    if per is None:
        return steps
    if not isinstance(per, Mapping):
        raise ValueError(f"{flag('per')} must be a mapping from names to steps, such as {{'age': 10}}, not {per!r}")
    _require_valid(terms, per := {str(name): step for name, step in per.items()})
    for term, places in terms.whole():
        steps[places] = math.prod(float(per.get(variable.name, 1)) for variable in term.variables)
    return steps


def stepped(name: str, step: float) -> str:
    """A coefficient's name, for a person to read."""
    return name if step == 1 else f"{name} (per {step:,.10g})"


def _require_valid(terms: Terms, per: Mapping[str, float]) -> None:
    linear = {one.name: None for term, _ in terms.whole() for one in term.variables if not (one.levels or one.basis)}
    for name, step in per.items():
        curves = [one.name for one in terms.variables if one.formula and name in one.columns and not one.levels]
        if curves or name not in linear:
            reason = f"enters through {listing(curves)}, where a step has no single odds ratio; see plot.effect"
            known = f"is no numeric term; those are {listing(map(repr, linear)) or 'none'}"
            raise ValueError(f"{flag('per')} names {name!r}, which {reason if curves else known}")
        if isinstance(step, bool) or not isinstance(step, Real) or not 0 < abs(float(step)) < math.inf:
            raise ValueError(f"{flag('per')} must be a finite number other than 0 for {name!r}, not {step!r}")


@dataclass(frozen=True, eq=False, repr=False)
class Fitted:
    """All that a fit leaves. The package works with this, and hands it to the caller inside a `Model`."""

    coef: Array  # (terms,), or for a multinomial model (classes, terms)
    intercept: Any  # a float, or (classes,)
    classes: tuple[Any, ...]  # for a binomial model, (non-event, event)
    design_terms: Terms
    family: Family
    record: Record
    # The defaults are those of coefficients that were stated, with no rows behind them.
    backend: str = "none"
    solver: str = "theory"
    converged: bool = True
    loss_history: Array = field(default_factory=partial(np.empty, 0))  # the mean objective at each epoch
    n_rows: int = 0
    loglik: float = math.nan
    null_loglik: float = math.nan
    aliased: tuple[str, ...] = ()
    separated: tuple[str, ...] = ()
    undetermined: tuple[str, ...] = ()  # separated, and could go to either infinity
    packed_covariance: PackedCovariance | None = None
    limit: Limit | None = None
    null_directions: Array | None = None  # that aliasing leaves free, a row for each: see `_inference/aliasing.py`
    absorbed: FixedEffects | None = None
    indeterminacy: Indeterminacy | None = None

    @classmethod
    def of(cls, family: Family, layout: Layout, coefficients: Array, record: Record, **fields: Any) -> Fitted:
        """``coefficients`` are in the caller's shape, with the intercepts first."""
        intercept = coefficients[..., 0].copy() if family.shape else float(coefficients[0])
        return cls(coefficients[..., 1:].copy(), intercept, layout.classes, layout.terms, family, record, **fields)

    def __post_init__(self) -> None:
        for array in (self.coef, self.loss_history, np.asarray(self.intercept)):
            array.flags.writeable = False

    def __getstate__(self) -> dict[str, Any]:
        """Without the cached values that can be large."""
        cached = "covariance", "uncertainty", "fixed_effects"
        return {name: value for name, value in vars(self).items() if name not in cached}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.__post_init__()

    @property
    def terms(self) -> tuple[str, ...]:
        return self.design_terms.names

    @cached_property
    def fixed_effects(self) -> dict[str, dict[Any, float]]:
        """For each factor after ``|`` in the formula, its levels' effects on the log-odds."""
        values = iter(self.absorbed.values.tolist() if self.absorbed else ())
        return {one.name: dict(zip(one.levels or (), values, strict=False)) for one in self.design_terms.absorbed}

    @property
    def layout(self) -> Layout:
        return self.family.layout(self.design_terms, self.classes)

    def names(self, is_shown: Array) -> list[str]:
        """What `separated` and `undetermined` call the coefficients that a mask marks."""
        layout, terms = self.layout, ("Intercept", *self.terms)
        return [layout.name(row, terms[column]) for row, column in np.argwhere(np.atleast_2d(is_shown)).tolist()]

    @cached_property
    def scorer(self) -> Scorer:
        scorer = Scorer.of(self.family, self.coef_with_intercept, self.design_terms, self.record, self.limit)
        scorer = replace(scorer, indeterminacy=self.indeterminacy, aliased=self.aliased)
        return scorer if self.absorbed is None else scorer.absorbing(self.absorbed)

    @cached_property
    def uncertainty(self) -> Uncertainty:
        is_infinite = self.layout.to_design(np.isinf(self.coef_with_intercept)).reshape(-1, self.family.n_predictors)
        mix = np.zeros(len(is_infinite)) if self.null_directions is None else self.null_directions.sum(axis=0)
        unknown = is_infinite, self.aliased_columns, self.design_terms.to_design(mix)
        if (packed := self.packed_covariance) is None:
            return Uncertainty(*unknown)
        known = packed.axes()
        root: Array = np.zeros((is_infinite.size, max(1, known.shape[1])))  # a NaN needs an axis to stand in
        root[self.layout.entries()[self.is_listed][packed.places], : known.shape[1]] = known
        root = root.reshape(*is_infinite.shape, root.shape[1])
        return Uncertainty(*unknown, root, packed.clusterings, self.tails, self.design_freedom)

    def require_errors(self) -> None:
        if self.packed_covariance is not None:
            return
        if self.record.alpha:
            reason = "a penalised fit has none; fit without alpha, or with firth=True"
        elif not self.converged:
            reason = "a fit that did not converge has none"
        else:
            reason = "this model has none" + "; fastlogit.fit gives them, unless covariance=None" * bool(self.n_rows)
        raise ValueError(f"tests and limits need standard errors, and {reason}")

    @property
    def coef_with_intercept(self) -> Array:
        """`coef` with the intercepts first."""
        return np.concatenate([np.asarray(self.intercept)[..., None], self.coef], axis=-1)

    @property
    def is_listed(self) -> Array:
        """A mask of the `coef_with_intercept` that `table` lists."""
        return self.layout.listed(self.record.fit_intercept, bool(self.record.alpha))

    @cached_property
    def aliased_columns(self) -> Array:
        """A mask of the design's columns."""
        return self.design_terms.to_design(np.r_[False, np.isin(self.terms, self.aliased)])

    @cached_property
    def covariance(self) -> Array | None:
        """In `table`'s order."""
        return self.packed_covariance.unpacked() if self.packed_covariance else None

    @property
    def epochs(self) -> int:
        return self.loss_history.size

    @property
    def aic(self) -> float:
        return self._information_criterion(2)

    @property
    def bic(self) -> float:
        return self._information_criterion(math.log(self.record.weight or math.nan))

    def table(
        self, level: float = 0.95, per: Mapping[str, float] | None = None, only: Array | None = None
    ) -> dict[str, Any]:
        """See `Model.table`. It has all the listed coefficients, or ``only`` those that a mask marks."""
        is_shown = self.is_listed if only is None else only
        columns, scale = np.nonzero(is_shown)[-1], self.family.log_odds_scale
        steps, (stderr, tails) = step_sizes(self.design_terms, per)[columns], _errors(self, is_shown[self.is_listed])
        terms = np.array(["Intercept", *self.terms], object)[columns].tolist()
        table: dict[str, Any] = self.layout.labels(is_shown) | {"term": terms}
        table |= with_limits(self.coef_with_intercept[is_shown] * steps, stderr * np.abs(steps), level, tails, scale)
        if self.record.alpha:
            with np.errstate(over="ignore"):
                table["odds_ratio"] = np.exp(self.log_odds_ratios(self.coef_with_intercept)[is_shown] * steps)
        if undetermined := set(self.undetermined):
            table["odds_ratio"][[name in undetermined for name in self.names(is_shown)]] = np.nan
        return table

    @property
    def n_parameters(self) -> int:
        rivals = self.layout.n_rivals
        if not self.record.alpha:
            return rivals * (self.coef.shape[-1] - len(self.aliased) + self.record.fit_intercept) + self.record.effects
        slopes = np.minimum(np.count_nonzero(np.atleast_2d(self.coef), axis=0), rivals).sum()
        return int(slopes) + rivals * self.record.fit_intercept

    @property
    def degrees_of_freedom(self) -> int | None:
        """None where the normal applies. Design-based errors have the sampling units less the strata and the slopes."""
        if self.record.covariance != "design":
            return self.record.cluster_freedom
        record = self.record
        spared = record.effects - 1 if record.clusters and record.effects else 0  # most often, they lie within clusters
        units = record.clusters or self.n_rows
        return units - (record.strata or 1) + 1 - self.n_parameters + spared

    @property
    def design_freedom(self) -> int | None:
        """`degrees_of_freedom`, if they are those of a survey's design. Two-way clusters have their own."""
        is_design = self.record.covariance == "design" and not self.record.second_clusters
        return self.degrees_of_freedom if is_design else None

    @property
    def tails(self) -> Tails:
        """For any estimate, unless the covariance has clusterings that say more."""
        return None if self.degrees_of_freedom is None else [Student(self.degrees_of_freedom)]

    def log_odds_ratios(self, coefficients: Array) -> Array:
        """From arrays like `coef_with_intercept`, with any axes before."""
        coefficients = coefficients * self.family.log_odds_scale
        if not self.record.alpha:
            return coefficients
        with np.errstate(invalid="ignore"):  # infinite coefficients may cancel
            coefficients = self.layout.against_reference(coefficients)
            return against_references(self.design_terms, coefficients, self.record.fit_intercept)

    def _information_criterion(self, cost: float) -> float:
        """``cost`` is that of each parameter. Survey weights give no true likelihood to set against it."""
        return math.nan if self.record.has_survey_weights else cost * self.n_parameters - 2 * self.loglik


def _errors(model: Fitted, is_shown: Array) -> tuple[Array, Tails]:
    """Of the listed coefficients that a mask marks."""
    if (packed := model.packed_covariance) is None:
        return np.full(np.count_nonzero(is_shown), np.nan), None
    if not packed.clusterings:
        with np.errstate(all="ignore"):
            return np.sqrt(packed.variances()[is_shown]), model.tails
    moves = np.full((packed.size, (axes := packed.axes()).shape[1]), np.nan)
    moves[packed.places] = axes
    return clustered_errors(packed.clusterings, moves[is_shown], model.design_freedom)


def with_limits(coef: Array, stderr: Array, level: float, tails: Tails, scale: float = 1.0) -> dict[str, Any]:
    """The numeric columns of `Fitted.table`. ``scale`` is the family's `log_odds_scale`."""
    wald = wald_columns(coef, stderr, level, tails)
    with np.errstate(over="ignore"):
        ratio, lower, upper = np.exp(np.multiply(scale, [coef, wald["lower"], wald["upper"]]))
    return {"coef": coef, **wald, "odds_ratio": ratio, "odds_lower": lower, "odds_upper": upper}
