"""The incidental-parameter bias (Neyman and Scott 1948), which noise in the levels' effects gives the slopes.

To first order it is the slopes' covariance times a score. Each row adds to that score in proportion to the variance of
its levels' effects (Fernández-Val and Weidner 2016).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from .._design.dataset import Dataset, Part
from .._design.free import Free
from .._design.terms import Term
from .._errors import SeparationWarning, counted, listing, noted, option
from .._estimate.maximum import Estimate
from .._model.scoring import Scorer
from .._optimize.objective import Goal, Point
from .._optimize.problem import Problem
from .._optimize.stopping import Solution
from .._prepare import Prepared
from ..backends.arrays import Array
from ..backends.protocol import DIAGONAL, HESSIAN
from ..backends.rows import Design
from .equations import Equations, Pivoted, with_curvatures
from .maximum import Maximum, with_slopes_held
from .panel import Panel, slopes_of
from .within import Reduced, Within

# The likelihood of the slopes alone, near one point, and their covariance there.
#
# With the levels projected out under the rows' curvatures, the slopes' Hessian is the Schur complement of the whole
# one, and their scores allow for the effects having been estimated (Frisch and Waugh 1933). So every kind of standard
# error is that of a plain fit to those columns, with the effects as an offset.

_PRECISION = 1e-6  # of the projection, and so of a robust standard error


class ProfileLikelihood(NamedTuple):
    """Of the overlapping rows, at the end of a fit."""

    panel: Panel  # with the levels projected out
    means: Array  # see `Within`
    theta: Array  # for its columns
    problem: Problem  # with a column for every slope, of which those that the rows can tell apart are free
    point: Point  # with the Hessian

    @classmethod
    def of(cls, maximum: Maximum) -> ProfileLikelihood | None:
        """None if there are no slopes to estimate."""
        if maximum.overlap is None or not maximum.overlap.panel.n_slopes:
            return None
        panel, (theta, _, solver, _) = maximum.overlap.panel, maximum.ending
        within = Within.of(panel, Equations(panel.data.held(with_curvatures, theta)), solver, _PRECISION)
        slopes = theta[panel.slopes]
        effects = theta[panel.levels] + within.means @ slopes
        is_kept = maximum.overlap.rank.is_kept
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
    whole = _of_slopes(maximum.whole.source, maximum.whole.rank.is_kept)
    outcome, loss = fit.ending.outcome, maximum.loss()
    if profile is not None:
        # At corrected slopes the scores do not add up to zero, and a sandwich would take their mean for variance.
        peak = (point := profile.point).x - profile.step(point.gradient)[0]
        return Estimate(profile.problem, Solution(point, point.x, loss, outcome), whole, peak=peak)
    x = fit.ending.theta[fit.overlap.panel.slopes] if fit.overlap else np.empty(0)
    problem = _of_slopes(fit.overlap.source, fit.overlap.rank.is_kept) if fit.overlap else whole.restricted(slice(0))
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


#: In standard errors. With so much bias, 95% limits cover 91% of the time.
TOLERATED = 0.6
# In levels with so few observations or fewer, the series does not converge and the standard errors are off too.
_TOO_FEW = 4.001
# In a level of T observations, the correction overshoots by about 40 / T² times the variance of their probabilities.
# If the outcome is rare, it falls short by about 0.4 / T times the variance of the level's effect. Both are shares of
# the correction, from simulations against the exact conditional likelihood.
_OVERSHOOT, _SHORTFALL_IF_RARE = 40.0, 0.4
_DOUBT = 0.15  # of the overshoot: how far those simulations stray from that figure


class Partition(NamedTuple):
    """Groups of rows, each with an effect of its own."""

    numbering: Array  # a ``theta`` whose product with a row is the number of its group
    sign: int = 1

    def groups(self, part: Part) -> Array:
        return np.asarray(part.times(self.numbering).astype(np.intp))


class Bias(NamedTuple):
    """Scores have an entry for each column of the design."""

    score: Array  # whose product with the covariance corrects the estimates
    remainders: Array  # two more rows: for the bias that the correction leaves, and for the doubt about that
    #: One over the observations for each effect, where observations and levels count by their information.
    leverage: float
    log_information: float  # summed over the effects

    @classmethod
    def of(cls, data: Dataset, theta: Array, partitions: Sequence[Partition], is_survey: bool) -> Bias:
        if not partitions:
            return cls(np.zeros(data.width), np.zeros((2, data.width)), 0.0, 0.0)
        rows = data.held(_GroupedRows.of, theta, partitions)
        sizes = [1 + int(one.numbering.max()) for one in partitions]
        sums = reduce(lambda *both: list(map(np.add, *both)), rows.map(_GroupedRows.sums, sizes, is_survey))
        levels = list(map(_LevelSums.of, sums))
        signed = [(one.sign, each) for one, each in zip(partitions, levels, strict=True)]
        leverage = sum(sign * each.mean_leverage for sign, each in signed)
        multiples = [sign * each.variances * each.shares() for sign, each in signed]
        scores = reduce(np.add, rows.map(_GroupedRows.scores, multiples))
        return cls(scores[0], scores[1:], leverage, sum(sign * each.log_information for sign, each in signed))

    @property
    def has_short_groups(self) -> bool:
        return self.leverage > 1 / _TOO_FEW


class _LevelSums(NamedTuple):
    """Of one partition. Means are weighted by the rows' information."""

    information: Array
    variances: Array  # of the effects
    leverages: Array  # of an observation on its level's effect: 1 / T for T that are alike
    excess: Array  # the mean of the probabilities less a half
    squared_excess: Array

    @classmethod
    def of(cls, sums: Array) -> _LevelSums:
        divisor = np.where(sums[0] > 0, sums[0], 1.0)
        score_variances, curvatures, excess, squared_excess = sums[1:] / divisor
        return cls(sums[0], score_variances / divisor, curvatures / divisor, excess, squared_excess)

    @property
    def mean_leverage(self) -> float:
        return float(self.information @ self.leverages / self.information.sum())

    @property
    def log_information(self) -> float:
        return float(np.log(self.information[self.information > 0]).sum())

    def shares(self) -> Array:
        """Of each level's correction: all of it, what it leaves, and the doubt about that.

        A level that is shorter than the rest needs more than it gets.
        """
        leverages = self.leverages
        if_short = (leverages - self.mean_leverage) / np.maximum(1 - leverages, 1 / 2)  # a pair's is the least
        if_rare = _SHORTFALL_IF_RARE * leverages * np.minimum(self.variances, 1.0) * (2 * self.excess) ** 2
        overshoot = _OVERSHOOT * leverages**2 * (self.squared_excess - self.excess**2)
        return np.array([np.ones(leverages.size), if_short + if_rare - overshoot, _DOUBT * overshoot])


class _GroupedRows(NamedTuple):
    part: Part
    groups: list[Array]  # in each partition
    curvatures: Array  # of one observation
    excess: Array  # of the probability over a half

    @classmethod
    def of(cls, part: Part, theta: Array, partitions: Sequence[Partition]) -> _GroupedRows:
        eta = part.linear_predictor(theta)
        curvatures = part.family.curvatures(eta, part.rows.outcome)
        return cls(part, [one.groups(part) for one in partitions], curvatures, np.tanh(eta / 2) / 2)

    def sums(self, sizes: list[int], is_survey: bool) -> list[Array]:
        """What `_LevelSums.of` takes. A survey weight makes heavy observations, where a frequency makes many."""
        information, each = self.part.rows.weights() * self.curvatures, self.part.frequencies()
        variances = information * (each if is_survey else np.minimum(each, 1.0))
        excess = information * self.excess
        summed = (information, variances, variances * self.curvatures, excess, excess * self.excess)
        return [
            np.array([np.bincount(groups, values, size) for values in summed])
            for groups, size in zip(self.groups, sizes, strict=True)
        ]

    def scores(self, multiples: list[Array]) -> Array:
        slopes = -self.part.rows.weights() * self.curvatures * self.excess  # half the derivative of the information
        by_row = np.zeros((len(multiples[0]), slopes.size))
        for values, groups in zip(multiples, self.groups, strict=True):
            by_row += values.take(groups, axis=1)
        return np.array([self.part.gram(slopes * each, DIAGONAL)[0] for each in by_row])


CONDITIONAL = "use a conditional logistic regression, such as statsmodels' ConditionalLogit or R's clogit"


def of_separation(separated: tuple[str, ...], undetermined: tuple[str, ...], n_rows: int) -> list[str]:
    if not n_rows:
        return []
    cause = "The fixed effects do that together, and the slopes come from the other rows."
    if separated:
        either_way = f" Of these, {listing(undetermined)} could go to either infinity." * bool(undetermined)
        cause = (
            f"There is no finite estimate for {listing(separated)}.{either_way} Any other slopes come from the "
            "other rows. For finite estimates, drop or merge what separates."
        )
    rows = f"{counted(n_rows, 'row')} can be predicted perfectly, though the outcome varies in their levels"
    return noted(f"Separation: {rows}. {cause}", SeparationWarning, separated)


def of_bias(bias: Bias, size: float, levels: str, remedy: str) -> list[str]:
    """``size`` is in standard errors. The ``remedy`` holds where the groups are long enough for a correction."""
    if size <= TOLERATED and not bias.has_short_groups:
        return []
    return noted(
        f"Short groups: {shortness(bias, levels)}. That biases the other coefficients away from zero, here by roughly "
        f"{size:.2g} standard errors, and their limits do not allow for it. To be rid of it, "
        f"{CONDITIONAL if bias.has_short_groups else remedy}.",
        about=("short groups", levels),
    )


def shortness(bias: Bias, levels: str) -> str:
    return f"the effect of each level of {levels} rests on about {1 / bias.leverage:,.1f} informative observations"


# A correction of over a third of the slopes shows that they rest on pairs or triples, however long the other groups
# are. That is judged only if it is also over one standard error.
_MOST_SHARE, _NOTICEABLE = 1 / 3, 1.0


class Reported(NamedTuple):
    """The estimates that a model gives."""

    fit: Maximum  # which ends at the corrected slopes, if they are
    profile: ProfileLikelihood | None
    is_corrected: bool = False
    notes: tuple[str, ...] = ()
    adjustment: float = math.nan  # this and the leverage are for `FixedEffects`
    leverage: float = 0.0


def corrected(maximum: Maximum, prepared: Prepared, goal: Goal) -> Reported:
    """One step, which is exact for weak slopes. Repeating it until it settles would leave them more bias."""
    if (overlap := maximum.overlap) is None:
        return Reported(maximum, None)
    profile, theta = ProfileLikelihood.of(maximum), maximum.ending.theta
    bias = _bias(overlap, profile, theta, prepared)
    if profile is None:
        return Reported(maximum, None, adjustment=bias.log_information / 2, leverage=bias.leverage)
    if cause := _obstacle(bias, profile, prepared):
        raise ValueError(
            f"the groups are too short to correct the bias that fixed effects give the slopes: {cause}. "
            f"Merge levels or absorb fewer factors; or {CONDITIONAL}; "
            f"or pass {option('bias_correction', False)} for the plain estimates, which are too far from zero"
        )
    change, size = profile.step(bias.score)
    del profile  # it holds a copy of the slopes' columns
    start = np.r_[0.0, theta[overlap.panel.slopes] + change, theta[overlap.panel.levels]]
    fit = maximum._replace(ending=with_slopes_held(overlap, start, goal))
    adjustment = math.nan if maximum.is_separated.any() else (bias.log_information + size**2) / 2
    return Reported(fit, ProfileLikelihood.of(fit), True, (), adjustment, bias.leverage)


def uncorrected(maximum: Maximum, prepared: Prepared) -> Reported:
    if (profile := ProfileLikelihood.of(maximum)) is None or maximum.overlap is None:
        return Reported(maximum, None)
    bias = _bias(maximum.overlap, profile, maximum.ending.theta, prepared)
    remedy = CONDITIONAL if _obstacle(bias, profile, prepared) else f"leave out {option('bias_correction', False)}"
    warnings = of_bias(bias, profile.step(bias.score)[1], _factors(prepared), remedy)
    return Reported(maximum, profile, notes=tuple(warnings))


def _bias(overlap: Reduced, profile: ProfileLikelihood | None, theta: Array, prepared: Prepared) -> Bias:
    """With scores for the slopes alone. Without a profile there are none."""
    (panel, theta), partitions = (profile.panel, profile.theta) if profile else (overlap.panel, theta), []
    for sign, levels, groups in overlap.linkage.partitions():
        partitions.append(Partition(np.zeros(panel.data.width), sign))
        partitions[-1].numbering[panel.levels][levels] = groups
    bias = Bias.of(panel.data, theta, partitions, prepared.has_survey_weights)
    return bias._replace(score=bias.score[panel.slopes], remainders=bias.remainders[:, panel.slopes])


def _obstacle(bias: Bias, profile: ProfileLikelihood, prepared: Prepared) -> str | None:
    """Why the groups are too short for the correction, if they are. Sizes are in standard errors."""
    size, *remainders = (profile.step(score)[1] for score in (bias.score, *bias.remainders))
    few = f"levels of {_factors(prepared)} have so few informative observations that"
    if bias.has_short_groups:
        return f"{shortness(bias, _factors(prepared))}, as in matched sets or pairs"
    if size > max(_NOTICEABLE, _MOST_SHARE * profile.distance_from_zero):
        return f"{few} the bias is about {size:.2g} standard errors, and over a third of the slopes"
    if sum(remainders) > TOLERATED:
        return f"{few} the corrected slopes could still be off by {sum(remainders):.2g} standard errors"
    return None


def _factors(prepared: Prepared) -> str:
    return listing(repr(factor.name) for factor in prepared.terms.absorbed)


#: Terms of many levels, each with its columns in the design.
Factors = dict[Term, Array]

# Of one over each level's observations. Short of this, a slope of one for each standard deviation of its column is
# biased by under 0.4 standard errors.
_LEAST_SUM = 1.0
_LEAST_PIVOT = 1e-12  # of a column's squares, so that aliased and separated columns are passed over


def in_ordinary_fit(factors: Factors, prepared: Prepared, scorer: Scorer) -> list[str]:
    """Gives the warning if it is due, and returns it."""
    if not (factors := _with_small_levels(factors, prepared.data)):
        return []
    if not (data := prepared.data.derive(_not_separated, scorer)).totals.n_rows:
        return []
    data = data.centred()
    theta = data.from_raw(scorer.theta)
    bias, is_level = _bias_of_terms(factors, prepared, data, theta)
    return _notes(factors, prepared, bias, data.sum_of("hessian", theta, None), is_level)


def beside_fixed_effects(
    factors: Factors, prepared: Prepared, fit: Maximum, profile: ProfileLikelihood | None
) -> list[str]:
    """The same, with the absorbed levels projected out."""
    overlap = fit.overlap
    if overlap is None or profile is None or not (factors := _with_small_levels(factors, overlap.source.data)):
        return []
    panel, is_kept = overlap.source, overlap.rank.is_kept
    bias, is_level = _bias_of_terms(factors, prepared, panel.data, overlap.to_source(fit.ending.theta))
    score = bias.score[panel.slopes][is_kept] - bias.score[panel.levels] @ (overlap.means[:, is_kept] + profile.means)
    assert profile.point.hessian is not None
    return _notes(factors, prepared, bias._replace(score=score), profile.point.hessian, is_level[panel.slopes][is_kept])


def _with_small_levels(factors: Factors, data: Dataset) -> Factors:
    """A level of one observation has no finite effect, and biases nothing."""
    counts = {term: data.sums_and_squares[0, columns] for term, columns in factors.items()}
    return {term: factors[term] for term, each in counts.items() if (1 / each[each > 1]).sum() >= _LEAST_SUM}


def _bias_of_terms(factors: Factors, prepared: Prepared, data: Dataset, theta: Array) -> tuple[Bias, Array]:
    """With a mask of the levels' columns and the intercept's. Rows at a reference level are group 0."""
    numberings = np.zeros((len(factors), data.width))
    for numbering, columns in zip(numberings, factors.values(), strict=True):
        numbering[columns] = np.arange(1, 1 + columns.size)
    is_level = numberings.any(axis=0) | (np.arange(data.width) == 0)
    return Bias.of(data, theta, list(map(Partition, numberings)), prepared.has_survey_weights), is_level


def _notes(factors: Factors, prepared: Prepared, bias: Bias, hessian: Array, is_level: Array) -> list[str]:
    """The bias of the other terms is what the whole score has beyond the levels' own share of it."""
    own, own_score = hessian[np.ix_(is_level, is_level)], bias.score[is_level]
    whole, of_levels = (Pivoted(matrix, matrix.diagonal(), _LEAST_PIVOT) for matrix in (hessian, own))
    if whole.rank <= of_levels.rank:
        return []
    square = bias.score @ whole.solve(bias.score) - own_score @ of_levels.solve(own_score)
    columns = [[variable.columns[0] for variable in term.variables] for term in factors]
    remedy = "make one column of each interaction, and absorb it after a | in the formula"
    if all(term.factor for term in factors):
        absorbed = [*(factor.name for factor in prepared.terms.absorbed), *(names[0] for names in columns)]
        remedy = f"absorb the levels as fixed effects: '{prepared.roles['y'] or 'y'} ~ ... | {' + '.join(absorbed)}'"
    levels = listing(repr(":".join(names)) for names in columns)
    return of_bias(bias, float(np.sqrt(max(square, 0.0))), levels, remedy)


def _not_separated(part: Part, scorer: Scorer) -> Part:
    if scorer.direction is None:
        return part
    return part.comparisons.keeping(np.abs(part.times(scorer.direction)) <= scorer.tolerance)
