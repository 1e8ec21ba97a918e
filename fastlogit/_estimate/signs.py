"""Which coefficients separation sends to infinity, and whether it says to which one."""

from __future__ import annotations

import numpy as np

from .._design.part import Part
from .._optimize.problem import Problem
from ..backends.arrays import Array
from .non_negative import non_negative_fit
from .scales import Coordinates
from .separation import MOST_ROUNDS, SEPARATED, Cone, Separation, short_rows
from .splitting import even_spread, screen
from .wide import narrowed, narrowed_indices

# An intercept that is a smaller share than this of the terms that cancelled to leave it is zero.
_CANCELLED = 1e-8
# A sign that can be turned only by leaning less than this, in radians, counts as fixed.
_LEAST_LEAN = 1e-6
_UNSEEN = 1e-10  # with less spread than this, a direction belongs to rows not yet seen, such as a rare level's
_ROUNDING = 1e-14  # in the product of two unit vectors
_RIGHT_ANGLE = 1e-8  # a smaller cosine is too far under _LEAST_LEAN to sway a sign
_SHRUNK = 1e-12  # a direction scaled by this leaves every margin under 1, so `short_rows` fetches the nearest rows
_ALIKE = 1e-11  # unit rows that differ by less count as one; if the other does matter, it is fetched again
_MANY_DIRECTIONS = 20  # with fewer, least squares for each sign in turn takes only milliseconds
_MOST_GROWTH = 1.5  # in the known rows from one screening to the next, whose time goes by their number


def infinite_signs(problem: Problem, separation: Separation) -> Array:
    """For each coefficient of the uncentred design, its sign if it is infinite, or else 0."""
    signs, columns, problem = np.zeros(problem.data.size), narrowed_indices(problem), narrowed(problem)
    raw, centred = problem.to_raw(separation.directions), problem.free.expand(np.abs(separation.directions))
    for intercept in range(depth := problem.data.depth):
        before_cancelling = centred[intercept] + np.abs(problem.data.centre) @ centred[intercept::depth]
        raw[intercept] *= np.linalg.norm(raw[intercept]) > _CANCELLED * np.linalg.norm(before_cancelling)
    signs[columns] = raw.any(axis=1) * np.where(problem.to_raw(separation.direction) < 0, -1.0, 1.0)
    return signs


def either_way(problem: Problem, separation: Separation, signs: Array) -> Array:
    """A mask of the infinite coefficients to which another separating direction gives the opposite sign."""
    is_turned, columns = np.zeros(signs.size, bool), narrowed_indices(problem)
    if separation.directions.shape[1] > 1:
        is_turned[columns] = _turned(narrowed(problem), separation, signs[columns])
    return is_turned


def _turned(problem: Problem, separation: Separation, signs: Array) -> Array:
    is_turned, columns = np.zeros(signs.size, bool), np.flatnonzero(signs)
    rows = _SeparatedRows(problem, separation)
    targets = _unit_rows((problem.to_raw(rows.coordinates.to_x(rows.basis)) * signs[:, None])[columns])
    is_open = (targets @ rows.known.T).max(axis=1) <= 1 - _LEAST_LEAN**2 / 2  # a level with one outcome is a row itself
    if not rows.are_orthogonal and rows.basis.shape[1] >= _MANY_DIRECTIONS:
        is_turned[columns[is_open]], is_open[is_open] = _screened(rows, targets[is_open])
    for column, target in zip(columns[is_open], targets[is_open], strict=True):
        if not is_turned[column] and (lean := rows.direction_against(target)) is not None:
            is_turned[columns] |= _goes_against(lean, targets)
    return is_turned


def _screened(rows: _SeparatedRows, targets: Array) -> tuple[Array, Array]:
    """Masks of the targets that are quickly shown to turn, and of those that are left open."""
    is_turned, is_open, n_known = np.zeros(len(targets), bool), np.ones(len(targets), bool), 0
    while is_open.any() and n_known < (n_known := len(rows.known)):
        is_fixed, leans = screen(rows.known, rows.widest, targets[is_open], _LEAST_LEAN)
        is_open[is_open] = ~is_fixed
        for lean in leans:
            if (is_hoped := is_open & _goes_against(lean, targets)).any():
                is_turned |= _goes_against(rows.pulled_inside(lean), targets)
                is_open &= ~is_turned
                if (is_denied := is_hoped & is_open).any() and len(rows.known) < _MOST_GROWTH * n_known:
                    rows.learn_objections(lean, targets[is_denied.argmax()])
    return is_turned, is_open


def _goes_against(lean: Array, targets: Array) -> Array:
    return np.asarray(targets @ lean < -_LEAST_LEAN * np.linalg.norm(lean))


class _SeparatedRows:
    """Those seen so far, in a basis of the separating directions in which they are spread evenly."""

    def __init__(self, problem: Problem, separation: Separation) -> None:
        self._problem, self.coordinates = problem, Coordinates.of(problem, separation.scale)
        self._cone = cone = Cone(self.coordinates.from_x(separation.directions))
        some = short_rows(problem, self.coordinates, _SHRUNK * self.coordinates.from_x(separation.direction), cone)
        seen = _distinct(_unit_rows(np.vstack([separation.nearest, some]) @ cone.basis))
        whitening = even_spread(seen, _UNSEEN)
        self.basis, self.known = cone.basis @ whitening, _unit_rows(seen @ whitening)
        self.widest = self.coordinates.from_x(separation.direction) @ self.basis / np.square(whitening).sum(axis=0)
        self._widest_theta = problem.free.expand(separation.direction)
        self.are_orthogonal = _is_orthogonal(self.known)  # as whitening leaves rows that are independent

    def direction_against(self, target: Array) -> Array | None:
        """One that puts no row on the wrong side, and has a negative product with ``target``.

        By Farkas' lemma there is none just when the target is a non-negative combination of the rows.
        Otherwise, what non-negative least squares leaves over is one, unless a row not yet seen objects.
        """
        for _ in range(MOST_ROUNDS):
            lean = self._shares(target) @ self.known - target
            if lean @ lean < _LEAST_LEAN**2:
                return None
            if not self.learn_objections(lean, target):
                break
        return np.asarray(lean)

    def learn_objections(self, lean: Array, target: Array) -> bool:
        """Whether a direction against the target puts new rows on the wrong side. Some of those are then known."""
        turned = self.widest + lean * 2 * np.linalg.norm(self.widest) / max(-target @ lean, _LEAST_LEAN**2)
        rows = _unit_rows(short_rows(self._problem, self.coordinates, self.basis @ turned, self._cone) @ self.basis)
        if len(objecting := rows[rows @ lean < 2 * min(-_ROUNDING, (self.known @ lean).min())]):
            self.known, self.are_orthogonal = np.vstack([self.known, _distinct(objecting)]), False
        return bool(len(objecting))

    def pulled_inside(self, lean: Array) -> Array:
        """With just enough of the widest direction added that no row at all is on the wrong side."""
        theta = self._problem.free.expand(self.coordinates.to_x(self.basis @ lean))
        return np.asarray(lean + max(self._problem.data.map(_shortfall, theta, self._widest_theta)) * self.widest)

    def _shares(self, target: Array) -> Array:
        """The non-negative combination of the known rows that comes nearest the target."""
        if self.are_orthogonal:
            return np.asarray(np.maximum(self.known @ target, 0))
        return non_negative_fit(self.known.T, target)


def _shortfall(part: Part, lean: Array, widest: Array) -> float:
    low, high = part.sides()
    room = part.contrasts(widest)
    is_separated = (low | high) & (np.abs(room) > SEPARATED)
    return -float((part.contrasts(lean)[is_separated] / room[is_separated]).min(initial=0.0))


def _distinct(rows: Array) -> Array:
    """Of unit rows. All that one level separates are the same, but for rounding."""
    marks = rows @ np.random.default_rng(0).standard_normal((rows.shape[1], 2))
    return np.asarray(rows[np.unique(np.round(marks / _ALIKE), axis=0, return_index=True)[1]])


def _is_orthogonal(rows: Array) -> bool:
    return len(rows) <= rows.shape[1] and bool(np.abs(rows @ rows.T - np.eye(len(rows))).max() < _RIGHT_ANGLE)


def _unit_rows(matrix: Array) -> Array:
    return np.asarray(matrix / np.linalg.norm(matrix, axis=1, keepdims=True))
