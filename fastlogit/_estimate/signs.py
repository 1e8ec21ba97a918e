"""Which coefficients separation sends to infinity, and whether it says to which one."""

from __future__ import annotations

import numpy as np

from .._optimize.problem import Problem
from ..backends.arrays import Array
from .scales import Frame
from .separation import MOST_ROUNDS, Cone, Separation, non_negative_fit, short_rows
from .wide import narrowed, narrowed_indices

# An intercept that is a smaller share than this of the terms that cancelled to leave it is zero.
_CANCELLED = 1e-8
# A sign that can be turned only by leaning less than this, in radians, counts as fixed.
_LEAST_LEAN = 1e-6
_UNSEEN = 1e-10  # with less spread than this, a direction belongs to rows not yet seen, such as a rare level's
_ROUNDING = 1e-14  # in the product of two unit vectors
_RIGHT_ANGLE = 1e-8  # a smaller cosine is too far under _LEAST_LEAN to sway a sign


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
    targets = _unit_rows((problem.to_raw(rows.frame.to_x(rows.basis)) * signs[:, None])[columns])
    is_a_row = (targets @ rows.known.T).max(axis=1) > 1 - _LEAST_LEAN**2 / 2  # as for a level with one outcome
    for column, target in zip(columns[~is_a_row], targets[~is_a_row], strict=True):
        if not is_turned[column] and (lean := rows.direction_against(target)) is not None:
            is_turned[columns] |= targets @ lean < -_LEAST_LEAN * np.linalg.norm(lean)
    return is_turned


class _SeparatedRows:
    """Those seen so far, in a basis of the separating directions in which they are spread evenly."""

    def __init__(self, problem: Problem, separation: Separation) -> None:
        self._problem, self.frame = problem, Frame.of(problem, separation.scale)
        self._cone = cone = Cone(self.frame.from_x(separation.directions))
        some = short_rows(problem, self.frame, np.zeros(problem.free.size), cone)
        seen = _unit_rows(np.unique(np.vstack([separation.nearest, some]), axis=0) @ cone.basis)
        _, sizes, turned = np.linalg.svd(np.linalg.qr(seen, mode="r"))
        stretch = np.ones(len(turned))
        stretch[: sizes.size] = np.where(sizes > _UNSEEN, sizes, 1.0)
        whitening = turned.T / stretch
        self.basis, self.known = cone.basis @ whitening, _unit_rows(seen @ whitening)
        self._widest = stretch * (turned @ (self.frame.from_x(separation.direction) @ cone.basis))
        self._are_orthogonal = _is_orthogonal(self.known)  # as whitening leaves rows that are independent

    def direction_against(self, target: Array) -> Array | None:
        """One that puts no row on the wrong side, and has a negative product with ``target``.

        By Farkas' lemma there is none just when the target is a non-negative combination of the rows.
        Otherwise, what non-negative least squares leaves over is one, unless a row not yet seen objects.
        """
        for _ in range(MOST_ROUNDS):
            lean = self._shares(target) @ self.known - target
            if lean @ lean < _LEAST_LEAN**2:
                return None
            turned = self._widest + lean * 2 * np.linalg.norm(self._widest) / (lean @ lean)
            rows = _unit_rows(short_rows(self._problem, self.frame, self.basis @ turned, self._cone) @ self.basis)
            objecting = rows[rows @ lean < 2 * min(-_ROUNDING, (self.known @ lean).min())]
            if not len(objecting):
                break
            self.known, self._are_orthogonal = np.vstack([self.known, objecting]), False
        return np.asarray(lean)

    def _shares(self, target: Array) -> Array:
        """The non-negative combination of the known rows that comes nearest the target."""
        if self._are_orthogonal:
            return np.asarray(np.maximum(self.known @ target, 0))
        return non_negative_fit(self.known.T, target)


def _is_orthogonal(rows: Array) -> bool:
    return len(rows) <= rows.shape[1] and bool(np.abs(rows @ rows.T - np.eye(len(rows))).max() < _RIGHT_ANGLE)


def _unit_rows(matrix: Array) -> Array:
    return np.asarray(matrix / np.linalg.norm(matrix, axis=1, keepdims=True))
