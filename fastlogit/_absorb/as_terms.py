"""The incidental-parameter bias that a factor of small groups gives a fit when it is among the ordinary terms."""

from __future__ import annotations

import numpy as np

from .._design.dataset import Dataset
from .._design.part import Part
from .._design.variables import Term
from .._errors import listing
from .._model.scoring import Scorer
from .._prepare import Prepared
from ..backends.arrays import Array
from . import notes
from .bias import Bias, Partition
from .level_solver import Pivoted
from .maximum import Maximum
from .profile import ProfileLikelihood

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
    return _notes(factors, prepared, bias, data.add_up(_hessian, theta), is_level)


def beside_fixed_effects(
    factors: Factors, prepared: Prepared, fit: Maximum, profile: ProfileLikelihood | None
) -> list[str]:
    """The same, with the absorbed levels projected out."""
    if (tied := fit.tied) is None or profile is None or not (factors := _with_small_levels(factors, tied.source.data)):
        return []
    panel, is_kept = tied.source, tied.rank.is_kept
    bias, is_level = _bias_of_terms(factors, prepared, panel.data, tied.to_source(fit.ending.theta))
    score = bias.score[panel.slopes][is_kept] - bias.score[panel.levels] @ (tied.means[:, is_kept] + profile.means)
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
    return notes.of_bias(bias, float(np.sqrt(max(square, 0.0))), levels, remedy)


def _not_separated(part: Part, scorer: Scorer) -> Part:
    if scorer.direction is None:
        return part
    return part.comparisons.keeping(np.abs(part.times(scorer.direction)) <= scorer.tolerance)


def _hessian(part: Part, theta: Array) -> Array:
    return part.gram(part.loss.curvatures(theta))
