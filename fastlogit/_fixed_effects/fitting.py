"""From prepared data whose terms absorb some factors to a `Model`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .._design.dataset import Binding, Dataset, Part
from .._design.free import Free
from .._design.terms import Terms
from .._errors import advising, listing
from .._estimate import maximum as ordinary
from .._estimate.estimation import goal_for, null_fit, report_shortfall
from .._estimate.rank import storage_noise
from .._estimate.separation import limit
from .._estimate.separation.search import SEPARATED, margins
from .._inference.aliasing import arbitrary_losses, column_lengths, indeterminacy, shares_apart, stretches
from .._inference.assembly import Findings, assemble, warn_of_aliasing
from .._model.fitted import Fitted
from .._model.record import FixedEffects, Indeterminacy
from .._optimize.objective import UNMETERED, Goal, Meter
from .._optimize.plan import log
from .._optimize.problem import Problem
from .._options import Options
from .._prepare import Prepared
from .._progress import Progress
from ..backends.arrays import Array
from ..backends.block_matrix import spans
from ..backends.rows import Design, Rows
from . import bias
from .advice import with_many_levels
from .bias import Reported, beside_fixed_effects, corrected, estimate_of_slopes, uncorrected
from .maximum import Maximum, maximise
from .panel import ConstantLevels, Panel
from .within import Reduced

#: A row that the direction moves by less than this stays where it is. Separated rows lie at 1 or more.
TOLERANCE = 1e-3


def finite_part(data: Dataset, fit: Maximum) -> Array:
    """The fit is ``finite + t * direction`` as t grows. Both are for the columns as they are; ``data`` is centred."""
    return _to_raw(data, fit, fit.overlap.to_source(fit.ending.theta)) if fit.overlap else np.zeros(data.width)


def separating_direction(data: Dataset, constant: ConstantLevels, maximum: Maximum) -> Array:
    """Each part of it must outweigh those that were found after it.

    So of the levels whose outcome never varies, those of an earlier round have larger entries, and those of one round
    have entries of one size.
    """
    panel, direction = maximum.whole.source, np.zeros(data.width)
    is_moving = np.r_[False, maximum.is_separated, np.ones(panel.factors[-1].stop, bool)]
    for found in maximum.directions[::-1]:
        direction += found * is_moving * _outweighing(data, found * is_moving, direction)
    direction, size = _to_raw(data, maximum, direction), 0.0
    direction[panel.levels] *= constant.is_used
    for earlier in _rounds(constant, data.width):
        size = max(size + 1, _outweighing(data.uncentred(), earlier, direction))
        direction += earlier * size
    return direction


def mix_of_directions(data: Dataset, maximum: Maximum) -> Array | None:
    """Of those that move separated rows alone. See `Limit`."""
    if not maximum.directions or (overlap := maximum.overlap) is None:
        return None
    panel, random = maximum.whole.source, np.random.default_rng(0)
    shares = maximum.is_separated * random.uniform(1, 2, panel.n_slopes) / column_lengths(panel.data)[panel.slopes]
    mix = overlap.null_direction(shares)
    if not overlap.linkage.is_linked:
        mix[panel.levels] += overlap.linkage.null_direction(random)
    return _to_raw(data, maximum, mix)


def _outweighing(data: Dataset, direction: Array, so_far: Array) -> float:
    return max(data.map(_multiple, direction, so_far)) if so_far.any() else 1.0


def _to_raw(data: Dataset, maximum: Maximum, theta: Array) -> Array:
    """The first factor takes up what centring moved to the intercept."""
    panel, raw = maximum.whole.source, data.to_raw(theta)
    raw[panel.levels][panel.factors[0]] += raw[0]
    raw[0] = 0.0
    return raw


def fixed_effects(finite: Array, direction: Array, constant: ConstantLevels, maximum: Maximum) -> FixedEffects:
    """In each factor but the first, the first level that has an estimate is at zero."""
    panel, overlap = maximum.whole.source, maximum.overlap
    values, is_known = finite[panel.levels].copy(), constant.is_used
    if maximum.directions:
        is_known = overlap.linkage.is_used if overlap else np.zeros(values.size, bool)
    for factor in panel.factors[1:]:
        base = values[factor][is_known[factor].argmax()]
        values[factor] -= base
        values[panel.factors[0]] += base
    values[~is_known] = np.where(constant.signs, constant.signs * np.inf, np.nan)[~is_known]
    return FixedEffects(values, direction[panel.levels] if direction.any() else None, TOLERANCE)


def _rounds(constant: ConstantLevels, width: int) -> Iterator[Array]:
    """A direction for each round's levels, from the last round to the first."""
    for found in range(constant.rounds.max(), 0, -1):
        yield np.r_[np.zeros(width - constant.signs.size), constant.signs * (constant.rounds == found)]


def _multiple(part: Part, direction: Array, so_far: Array) -> float:
    """How much of a direction must be added to take the rows that it separates to 1."""
    sides = part.comparisons.sides()
    gains, starts = (margins(part.times(theta), *sides) for theta in (direction, so_far))
    is_gaining = (gains > SEPARATED) & np.isfinite(gains)
    return float(np.max((1 - starts[is_gaining]) / gains[is_gaining], initial=1.0))


# Effects that only separated rows tell apart. With more in all, or for each separated slope, refits are quicker.
_MOST_LOOSE, _LOOSE_FOR_A_REFIT = 500, 30
_NOISE = 1e-8  # of a column's length in the overlapping rows: a hundred times what the within transformation leaves
_ROUNDING = 1e-9  # in a sum of random effects of about 1
_ROUGH = Goal(1e-3, 1e-3)  # only the separation is wanted


def either_way(maximum: Maximum, goal: Goal) -> Array:
    """A mask of the slopes."""
    mask, whole, overlap = maximum.is_separated, maximum.whole, maximum.overlap
    if not (n_slopes := int(np.count_nonzero(mask))):
        return mask
    n_loose = whole.linkage.n_effects - (overlap.linkage.n_effects if overlap else 0)
    if n_loose <= min(_MOST_LOOSE, _LOOSE_FOR_A_REFIT * n_slopes):
        mask[mask] = _turned(_small_problem(maximum, n_loose))[:n_slopes]
        return mask
    for slope in np.flatnonzero(mask).tolist():  # it can, if as many rows are separated without it
        without = whole.again(whole.source, whole.rank.is_kept & (np.arange(mask.size) != slope))
        mask[slope] = maximise(without, goal, UNMETERED).n_overlapping == maximum.n_overlapping
    return mask


def _turned(problem: Problem) -> Array:
    _, _, whole, separation, _ = ordinary.maximise(problem, _ROUGH)
    if separation is None:
        return np.zeros(problem.free.size, bool)
    return limit.either_way(whole, separation, limit.infinite_signs(whole, separation))[1:]


def _small_problem(maximum: Maximum, n_loose: int) -> Problem:
    """An ordinary one with the same separating directions. Its columns are the separated slopes and the loose effects.

    Each column is what the separated rows do along a direction that moves no overlapping row. The slopes that the
    overlapping rows keep must follow the others, and a row at even odds holds each of them to that.
    """
    panel, overlap, mask = maximum.whole.source, maximum.overlap, maximum.is_separated
    random, n_slopes = np.random.default_rng(0), int(np.count_nonzero(mask))
    basis, noise = np.zeros((n_slopes + n_loose, panel.data.width)), np.full(n_slopes + n_loose, _ROUNDING)
    for direction, slope in zip(basis, np.flatnonzero(mask), strict=False):
        shares = 1.0 * (np.arange(mask.size) == slope)
        direction[:] = overlap.null_direction(shares) if overlap else np.pad(shares, (1, panel.factors[-1].stop))
    for effects in basis[n_slopes:, panel.levels]:
        effects[:] = overlap.linkage.null_direction(random) if overlap else random.standard_normal(effects.size)
    slopes, spreads = basis[:, panel.slopes], _lengths(panel) / np.sqrt(panel.data.totals.weight)
    noise[:n_slopes] = np.abs(slopes[:n_slopes]) @ _lengths(overlap.source) * _NOISE if overlap else 0.0
    ties = (np.eye(n_slopes, len(basis)) - slopes.T[mask]) * spreads[mask, None]
    parts = panel.data.held(_separated_moves, maximum.directions, basis, noise, ties[ties.any(axis=1)])
    data = Dataset.of(parts, panel.data.explain)
    return Problem(data, Free.of_columns(np.arange(1, data.width), data.width))


def _lengths(panel: Panel) -> Array:
    return np.sqrt(panel.data.sums_and_squares[1, panel.slopes])


def _separated_moves(part: Part, directions: list[Array], basis: Array, noise: Array, ties: Array) -> Part:
    is_separated = np.logical_or.reduce([np.abs(part.times(direction)) >= SEPARATED for direction in directions])
    rows = part.rows.take(np.flatnonzero(is_separated))
    moves = rows.design.times(basis.T)
    cells = np.vstack([moves * (np.abs(moves) > noise), ties])
    return Part(Rows(Design(cells), np.r_[rows.outcome, np.full(len(ties), 0.5)]), part.family, Binding("numpy", None))


# Each slope takes a dense column, of which a fit holds three copies, and a solve of its own for the levels.
# With more slopes than this, even a small table takes tens of seconds.
_MOST_SLOPES, _MOST_CELLS = 1000, 2**31
# A null direction moves a row of unlinked levels by about the first, and so by far more than any tolerance for a slope.
# It moves a row of linked levels by well under the second.
_UNLINKED, _LINKED = 1e3, 1e-3


def fit_absorbing(prepared: Prepared, options: Options) -> Fitted:
    with prepared.working(), Progress(options.progress, "fitting", "epochs") as progress:
        prepared, meter = replace(prepared, data=prepared.data.centred()), Meter(progress, options.max_epochs)
        constant, whole = _usable_rows(prepared.data, prepared.terms)
        goal = goal_for(whole.source.data, options, prepared.has_survey_weights)
        log.debug("%d levels are absorbed, so conjugate gradients solve for each step", constant.signs.size)
        maximum = maximise(whole, goal, meter)
        reported = _reported(maximum, prepared, options, goal)
        found = _examine(prepared, constant, maximum, reported, goal)
        estimate, used = estimate_of_slopes(maximum, reported.fit, reported.profile), whole.source.data
        history, null_loss = np.array(meter.history), null_fit(used, fit_intercept=True)[1]
        prepared, options = replace(prepared, data=used), replace(options, fit_intercept=False)
        return assemble(prepared, options, estimate, found, history, null_loss)


def _reported(maximum: Maximum, prepared: Prepared, options: Options, goal: Goal) -> Reported:
    """A fit that was cut short has no bias to judge."""
    reported = Reported(maximum, None)
    if maximum.ending.outcome == "converged":
        reported = corrected(maximum, prepared, goal) if options.bias_correction else uncorrected(maximum, prepared)
    with advising(ridge="the factors as terms"):
        report_shortfall(reported.fit.ending.outcome, options)
    of_terms = beside_fixed_effects(with_many_levels(prepared.terms), prepared, reported.fit, reported.profile)
    return reported._replace(notes=(*reported.notes, *of_terms))


def _usable_rows(data: Dataset, terms: Terms) -> tuple[ConstantLevels, Reduced]:
    factors = spans([factor.size for factor in terms.absorbed])
    if terms.size > _MOST_SLOPES or terms.size * (data.totals.n_rows // len(data.parts) + data.width) > _MOST_CELLS:
        largest = max(terms.table or (), key=lambda term: term.size)
        raise ValueError(
            f"beside fixed effects each of the {terms.size:,} other terms takes a dense column, and they are too many; "
            f"the largest is {largest.name}, with {largest.size:,}, and if that is a factor, absorb it too, after the |"
        )
    constant = ConstantLevels.of(data, factors[-1].stop)
    if not constant.is_used.any():
        names = listing(repr(factor.name) for factor in terms.absorbed)
        raise ValueError(f"no rows are left to fit, as the outcome never varies within a level of {names}")
    panel = Panel.of(data, factors, constant.signs != 0)
    return constant, Reduced.of(panel, np.argsort(terms.precedence[1:]), storage_noise(data)[panel.slopes])


def _examine(
    prepared: Prepared, constant: ConstantLevels, maximum: Maximum, reported: Reported, goal: Goal
) -> Findings:
    """As `assembly.examine`."""
    terms, rank, n_used = prepared.terms, maximum.whole.rank, maximum.whole.source.data.totals.n_rows
    masks = (~rank.is_kept, rank.is_absorbed & ~rank.is_kept, maximum.is_separated, either_way(maximum, goal))
    aliased, absorbed, separated, undetermined = (terms.named(np.r_[False, mask]) for mask in masks)
    others = [name for name in aliased if name not in absorbed]
    warnings = warn_of_aliasing({"the fixed effects": absorbed, "earlier terms and the fixed effects": others})
    warnings += bias.of_separation(separated, undetermined, n_used - maximum.n_overlapping)
    direction = separating_direction(prepared.data, constant, maximum)
    signs = np.r_[0.0, maximum.is_separated * np.copysign(1.0, direction[1 : 1 + terms.size])]
    record = {"effects": maximum.whole.linkage.n_effects, "left_out": prepared.data.totals.n_rows - n_used}
    return Findings(
        is_aliased=np.r_[False, ~rank.is_kept],
        signs=signs,
        direction=direction if separated else None,
        tolerance=TOLERANCE,
        aliased=aliased,
        separated=separated,
        undetermined=undetermined,
        notes=(*warnings, *reported.notes),
        null_directions=_null_directions(terms, maximum.whole),
        indeterminacy=_indeterminacy(prepared, maximum.whole),
        absorbed=_effects(prepared, constant, maximum, reported, direction, signs),
        record={**record, "bias_correction": "analytical" if reported.is_corrected else None},
    )


def _effects(
    prepared: Prepared, constant: ConstantLevels, maximum: Maximum, reported: Reported, direction: Array, signs: Array
) -> FixedEffects:
    terms, data = prepared.terms, prepared.data
    effects = fixed_effects(finite_part(data, reported.fit), direction, constant, maximum)
    if (mix := mix_of_directions(data, maximum)) is not None:
        effects = effects._replace(mix=np.r_[terms.to_caller(mix), mix[1 + terms.size :]])
    if reported.is_corrected:
        plain = np.where(signs, signs * np.inf, finite_part(data, maximum)[: signs.size])
        effects = effects._replace(uncorrected=terms.to_caller(plain)[1:])
    return effects._replace(adjustment=reported.adjustment, leverage=reported.leverage)


def _indeterminacy(prepared: Prepared, whole: Reduced) -> Indeterminacy | None:
    panel = whole.source
    direction = np.zeros(panel.data.width)
    if not whole.linkage.is_linked:
        direction[panel.levels] = _UNLINKED * whole.linkage.null_direction(np.random.default_rng(0))
    if whole.rank.is_kept.all():
        return Indeterminacy(direction, _LINKED) if direction.any() else None
    lengths = column_lengths(panel.data)[panel.slopes]
    shares = shares_apart(~whole.rank.is_kept, lengths)
    direction += whole.null_direction(shares @ stretches(whole.rank.null_directions @ shares * lengths[:, None]))
    # The tolerance goes by the least entry. With a constant that the intercept makes up for, no level's is mere noise.
    constant = 1 + 2 * np.abs(direction[panel.levels]).max()
    direction[panel.levels] += constant
    direction[0] = -constant * len(panel.factors)
    found = indeterminacy(prepared.terms, panel.data, direction)
    found.direction[0] -= prepared.data.centre @ direction  # a panel's columns were centred as they were copied
    return found


def _null_directions(terms: Terms, whole: Reduced) -> Array | None:
    """As `aliasing.null_directions`, but of the slopes alone."""
    random, losses = np.random.default_rng(0), arbitrary_losses(terms, np.r_[False, ~whole.rank.is_kept])
    mixes = [whole.rank.null_directions[:, lost - 1] @ random.uniform(1, 2, lost.size) for lost in losses]
    return np.array([terms.to_caller(np.r_[0.0, mix]) for mix in mixes]) if mixes else None
