"""What a separation leads to: the direction that predictions use, and which coefficients go to which infinity."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from ..._design.terms import Terms
from ..._errors import ConvergenceError
from ..._families.layout import Layout
from ..._optimize.problem import Problem
from ...backends.arrays import Array
from ..rank import INTERCEPT_STRETCH, Coordinates, narrowed, narrowed_indices
from ..room import CELL_COST, Budget
from . import alternatives
from .alternatives import Screen, even_spread
from .search import MOST_ROUNDS, Cone, Separation, short_rows, shortfall, undecided, widest_margin

# The separating direction that predictions use: the widest margin, by a length that no reference level affects.
#
# The search in `search.py` measures length column by column. That is quick, but a reference level or class has no
# column, so it is favoured. Here the terms that other references would mix are measured together, by the variance that
# they give the linear predictor. Each class is measured from the mean of the classes.

# The rows are dense here, so 300 directions take a tenth of a second and 1,000 take ten seconds.
_MOST_DIRECTIONS, _MOST_MARGIN_WORK = 300, 5e9
_LEAST_SQUARE = 1e-8  # of the greatest. Far-out rows or light ones can give less, and rounding would then decide
_FETCHING, _SHORT = 0.9, 1 - 1e-7  # a direction so shrunk fetches every row that binds; a margin this short is not met


def evenhanded(problem: Problem, found: Separation, layout: Layout) -> Separation:
    """With that direction in place of the search's own, if there are references and it can be afforded."""
    if not layout.has_references or not 1 < found.directions.shape[1] <= _MOST_DIRECTIONS:
        return found
    squares, axes = np.linalg.eigh(_inner_products(problem, found.directions, layout.terms))
    if squares[0] > _LEAST_SQUARE * squares[-1]:
        with suppress(ConvergenceError):
            return _shortest(narrowed(problem), found, found.directions @ axes / np.sqrt(squares))
    return found


def _inner_products(problem: Problem, directions: Array, terms: Terms) -> Array:
    """By the columns' covariances within `_groups`, and a little for the mean of the linear predictor."""
    is_involved = directions.any(axis=1)
    involved = problem.restricted(np.flatnonzero(is_involved))
    groups, involved = _groups(terms)[np.union1d(0, involved.free.columns)], involved.copied()
    theta = involved.free.expand(directions[is_involved]).reshape(groups.size, problem.data.n_predictors, -1)
    theta = problem.data.family.relative(theta, 1)
    metric = involved.data.gram() / involved.data.totals.weight
    of_means = np.outer(metric[0], metric[0])
    metric = (metric - of_means) * (groups[:, None] == groups) + of_means / INTERCEPT_STRETCH**2
    return np.tensordot(theta, np.tensordot(metric, theta, 1), ((0, 1), (0, 1)))


def _groups(terms: Terms) -> Array:
    """A number for each column of the design, which terms share if they have the same numeric variables."""
    numbers: dict[frozenset[str], int] = {frozenset(): 0}
    groups = np.zeros(1 + terms.size, int)
    for term, places in terms.whole():
        numeric = frozenset(variable.name for variable in term.variables if not variable.levels)
        groups[places] = numbers.setdefault(numeric, len(numbers))
    return terms.to_design(groups)


def _shortest(problem: Problem, found: Separation, axes: Array) -> Separation:
    """The shortest combination of the ``axes`` that gives every separated row a margin of 1."""
    coordinates, work, rows = Coordinates.of(problem, found.scale), Budget(problem, _MOST_MARGIN_WORK), found.nearest
    cone, basis = Cone(coordinates.from_x(found.directions)), coordinates.from_x(axes)
    for _ in range(MOST_ROUNDS):
        seen = rows @ basis
        if work.is_spent or (shares := widest_margin(seen, np.linalg.norm(seen, axis=1), work)[0]) is None:
            break
        binding = short_rows(problem, coordinates, _FETCHING * (direction := basis @ shares), cone)
        if not len(short := binding[binding @ direction < _SHORT * (seen @ shares).min()]):
            return found._replace(direction=coordinates.to_x(direction))
        rows = np.vstack([rows, np.unique(short, axis=0)])
    return found


# An intercept that is a smaller share than this of the terms that cancelled to leave it is zero.
_CANCELLED = 1e-8
# A sign that can be turned only by an angle of less than this, in radians, counts as fixed.
_LEAST_ANGLE = 1e-6
_UNSEEN = 1e-10  # with less spread than this, a direction belongs to rows not yet seen, such as a rare level's
_ROUNDING = 1e-14  # in the product of two unit vectors
_RIGHT_ANGLE = 1e-8  # a smaller cosine is too far under _LEAST_ANGLE to sway a sign
_SHRUNK = 1e-12  # a direction scaled by this leaves every margin under 1, so `short_rows` fetches the nearest rows
_ALIKE = 1e-11  # unit rows that differ by less count as one; if the other does matter, it is fetched again
_MANY_DIRECTIONS = 20  # with fewer, least squares for each sign in turn takes only milliseconds
_MOST_GROWTH = 1.5  # in the known rows from one screening to the next, whose time goes by their number
_BATCH = 48  # targets that are screened together. A direction against one often goes against many of the others
# The steps for each batch, in successive sweeps. The last take about as long as non-negative least squares.
_STEPS = (30, 100, 400)
# Each sign is a linear programme, so a thousand could take minutes. The search and the signs get a few seconds
# together, and the signs at least one.
_MOST_WORK, _LEAST_WORK = 5.5e10, 2e10
_PATIENCE = 12  # by which the failures to settle a sign from a few rows may outnumber the proofs
_SPARSE = 0.2  # with a greater share of cells, rows seldom prove a sign in small numbers


def infinite_signs(problem: Problem, separation: Separation) -> Array:
    """For each coefficient of the uncentred design, its sign if it is infinite, or else 0."""
    signs, columns, problem = np.zeros(problem.data.size), narrowed_indices(problem), narrowed(problem)
    raw, centred = problem.to_raw(separation.directions), problem.free.expand(np.abs(separation.directions))
    for intercept in range(n_predictors := problem.data.n_predictors):
        before_cancelling = centred[intercept] + np.abs(problem.data.centre) @ centred[intercept::n_predictors]
        raw[intercept] *= np.linalg.norm(raw[intercept]) > _CANCELLED * np.linalg.norm(before_cancelling)
    signs[columns] = raw.any(axis=1) * np.where(problem.to_raw(separation.direction) < 0, -1.0, 1.0)
    return signs


def either_way(problem: Problem, separation: Separation, signs: Array) -> Array:
    """A mask of the infinite coefficients to which another separating direction gives the opposite sign.

    With hundreds of directions the `Budget` may run out. The mask then also has the signs that were not proved.
    """
    is_turned, columns = np.zeros(signs.size, bool), narrowed_indices(problem)
    if separation.directions.shape[1] > 1:
        is_turned[columns] = _turned(narrowed(problem), separation, signs[columns])
    return is_turned


def _turned(problem: Problem, separation: Separation, signs: Array) -> Array:
    is_turned, columns = np.zeros(signs.size, bool), np.flatnonzero(signs)
    rows = _SeparatedRows(problem, separation)
    targets = _unit_rows((problem.to_raw(rows.coordinates.to_x(rows.basis)) * signs[:, None])[columns])
    verdicts = _Verdicts(rows, targets)
    if not rows.are_orthogonal and rows.basis.shape[1] >= _MANY_DIRECTIONS:
        verdicts.screen(_STEPS[0], most_batches=1)  # where nearly all signs turn, this shows most of them
        verdicts.try_few_rows()
        for steps in _STEPS:
            verdicts.screen(steps, most_batches=len(targets))
    verdicts.settle()
    is_turned[columns] = ~verdicts.is_fixed
    return is_turned


class _Verdicts:
    """A *target* is the unit vector whose product with a direction has the sign of one coefficient in it."""

    def __init__(self, rows: _SeparatedRows, targets: Array) -> None:
        self._rows, self._targets = rows, targets
        self._screen: Screen | None = None
        cosines = (targets @ rows.known.T).max(axis=1)
        self.is_fixed = cosines > 1 - _LEAST_ANGLE**2 / 2  # as for a level with one outcome
        self._is_open = ~self.is_fixed

    def screen(self, steps: int, most_batches: int) -> None:
        """One sweep over the open targets, in batches."""
        rows, is_waiting = self._rows, self._is_open.copy()
        for _ in range(most_batches):
            if not (waiting := np.flatnonzero(is_waiting & self._is_open)).size or rows.work.is_spent:
                return
            batch = waiting[:: -(-waiting.size // _BATCH)] if waiting.size > 2 * _BATCH else waiting
            if self._screen is None or len(self._screen.rows) < len(rows.known):
                self._screen = Screen(rows.known, rows.widest, rows.work)
            is_fixed, candidates = self._screen.verdicts(self._targets[batch], _LEAST_ANGLE, steps)
            self.is_fixed[batch], self._is_open[batch], is_waiting[batch] = is_fixed, ~is_fixed, False
            self._try(candidates, _MOST_GROWTH * len(rows.known))

    def try_few_rows(self) -> None:
        """A level's sign most often follows from its own rows and the reference level's."""
        rows, patience = self._rows, _PATIENCE
        for place in np.flatnonzero(self._is_open):
            if rows.sparse is None or rows.work.is_spent or not patience:
                return
            if not self._is_open[place]:
                continue
            if (candidate := rows.short_direction(self._targets[place])) is None:
                patience -= 1
            elif candidate.any():
                self._try(candidate[None], 0)
            else:
                self.is_fixed[place], self._is_open[place], patience = True, False, patience + 1

    def _try(self, candidates: Array, most_known: float) -> None:
        """Directions that the known rows allow, and that others may not."""
        rows, targets = self._rows, self._targets
        for candidate in candidates:
            if (is_hoped := self._is_open & _goes_against(candidate, targets)).any():
                self._is_open &= ~_goes_against(rows.pulled_inside(candidate), targets)
                is_denied = is_hoped & self._is_open
                if is_denied.any() and len(rows.known) < most_known and not rows.work.is_spent:
                    rows.learn_objections(candidate, targets[is_denied.argmax()])

    def settle(self) -> None:
        """Each open target in turn."""
        for place in np.flatnonzero(self._is_open):
            if self._is_open[place] and self._rows.can_afford_a_target:
                candidate = self._rows.direction_against(self._targets[place])
                self.is_fixed[place] = candidate is None
                if candidate is not None:
                    self._is_open &= ~_goes_against(candidate, self._targets)


def _goes_against(candidate: Array, targets: Array) -> Array:
    return np.asarray(targets @ candidate < -_LEAST_ANGLE * np.linalg.norm(candidate))


class _SeparatedRows:
    """Those seen so far, in a basis of the separating directions in which they are spread evenly."""

    def __init__(self, problem: Problem, separation: Separation) -> None:
        self._problem, self.coordinates = problem, Coordinates.of(problem, separation.scale)
        self._cone = cone = Cone(self.coordinates.from_x(separation.directions))
        some = short_rows(problem, self.coordinates, _SHRUNK * self.coordinates.from_x(separation.direction), cone)
        seen = _distinct(_unit_rows(cone.project(np.vstack([separation.nearest, some]))))
        self.work = Budget(problem, _MOST_WORK, min(separation.work, _MOST_WORK - _LEAST_WORK))
        whitening, inverse = even_spread(seen, _UNSEEN, self.work)
        self.basis, self.known = cone.basis @ whitening, _unit_rows(seen @ whitening)
        self.work.spend(whitening.size * (len(self.basis) + 2 * len(seen)))
        self._whitening, self._inverse, self.sparse = whitening, inverse, _if_sparse(seen)
        self.widest = inverse @ (self.coordinates.from_x(separation.direction) @ cone.basis)
        self._widest_theta = problem.free.expand(separation.direction)
        self.are_orthogonal = _is_orthogonal(self.known)  # as whitening leaves rows that are independent

    @property
    def can_afford_a_target(self) -> bool:
        is_short = alternatives.cost(*self.known.shape) < alternatives.LONGEST_CALL
        return self.are_orthogonal or (is_short and not self.work.is_spent)

    def short_direction(self, target: Array) -> Array | None:
        """Zero if a few rows make up the target, a direction against it if a few show one, and otherwise None."""
        self.work.spend(CELL_COST * self._inverse.size)
        length = np.linalg.norm(plain := target @ self._inverse)
        if (left := alternatives.short_fit(self.sparse, plain / length, self.work)) is None:
            return None
        if np.linalg.norm(length * left @ self._whitening) < _LEAST_ANGLE:
            return np.zeros(target.size)
        return np.asarray(-_unit_rows(left[None] @ self._inverse.T)[0])

    def direction_against(self, target: Array) -> Array | None:
        """One that puts no row on the wrong side, and has a negative product with ``target``.

        By Farkas' lemma there is none just when the target is a non-negative combination of the rows.
        Otherwise, what non-negative least squares leaves over is one, unless a row not yet seen objects.
        """
        for _ in range(MOST_ROUNDS):
            candidate = self._shares(target) @ self.known - target
            if candidate @ candidate < _LEAST_ANGLE**2:
                return None
            if not self.learn_objections(candidate, target):
                return np.asarray(candidate)
            if not self.can_afford_a_target:
                return self.pulled_inside(candidate)
        raise undecided()

    def learn_objections(self, candidate: Array, target: Array) -> bool:
        """Whether a direction against the target puts new rows on the wrong side. Some of those are then known."""
        turned = self.widest + candidate * 2 * np.linalg.norm(self.widest) / max(-target @ candidate, _LEAST_ANGLE**2)
        rows = _unit_rows(short_rows(self._problem, self.coordinates, self.basis @ turned, self._cone) @ self.basis)
        self.work.spend(self.basis.size * (len(rows) + CELL_COST) + CELL_COST * self.known.size)
        if len(objecting := rows[rows @ candidate < 2 * min(-_ROUNDING, (self.known @ candidate).min())]):
            self.known, self.are_orthogonal = np.vstack([self.known, _distinct(objecting)]), False
        return bool(len(objecting))

    def pulled_inside(self, candidate: Array) -> Array:
        """With just enough of the widest direction added that no row at all is on the wrong side."""
        theta = self._problem.free.expand(self.coordinates.to_x(self.basis @ candidate))
        return np.asarray(candidate + max(self._problem.data.map(shortfall, theta, self._widest_theta)) * self.widest)

    def _shares(self, target: Array) -> Array:
        """The non-negative combination of the known rows that comes nearest the target."""
        if self.are_orthogonal:
            return np.asarray(np.maximum(self.known @ target, 0))
        return alternatives.non_negative_fit(self.known.T, target, self.work)


def _if_sparse(rows: Array) -> Any:
    from scipy.sparse import csr_array

    is_cell = np.abs(rows) > _ROUNDING
    return csr_array(rows * is_cell) if is_cell.mean() < _SPARSE else None


def _distinct(rows: Array) -> Array:
    """Of unit rows. All that one level separates are the same, but for rounding."""
    marks = rows @ np.random.default_rng(0).standard_normal((rows.shape[1], 2))
    return np.asarray(rows[np.unique(np.round(marks / _ALIKE), axis=0, return_index=True)[1]])


def _is_orthogonal(rows: Array) -> bool:
    return len(rows) <= rows.shape[1] and bool(np.abs(rows @ rows.T - np.eye(len(rows))).max() < _RIGHT_ANGLE)


def _unit_rows(matrix: Array) -> Array:
    return np.asarray(matrix / np.linalg.norm(matrix, axis=1, keepdims=True))
