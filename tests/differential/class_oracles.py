"""The oracles for many classes. Their rows are *comparisons*: a row's own class against one rival."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import linprog

from .oracles import LONG, Objective

_LEAN = 1e-7  # of a coefficient, in a direction whose entries are at most 1; less is the programme's tolerance


def comparisons(design, classes, n_classes):
    """For each row and rival, the row times (its own class's indicator less the rival's), class by class."""
    rivals = np.array([np.delete(np.arange(n_classes), own) for own in range(n_classes)])[classes]
    signs = np.eye(n_classes)[classes, None] - np.eye(n_classes)[rivals]
    return (signs[:, :, :, None] * design[:, None, None, :]).reshape(rivals.size, -1), rivals


@dataclass
class ClassObjective(Objective):
    """A linear predictor is the log-odds of a comparison. ``share`` is all ones, and a row's weight is repeated."""

    places: np.ndarray  # of the comparisons, in an array of rows by classes whose last column is the row's own
    shape: tuple  # of that array

    def spread(self, values, others=0.0):
        array = np.full((self.shape[0] * self.shape[1], *values.shape[1:]), others, values.dtype)
        array[self.places] = values
        return array.reshape(*self.shape, *values.shape[1:])

    @property
    def row_weight(self):
        return self.spread(self.weight).max(axis=1)

    def _log_odds_against(self, x):
        against = self.spread(-self.linear_predictor(x).astype(LONG), -np.inf)
        against[:, -1] = 0
        return against

    def chances(self, x):
        against = self._log_odds_against(x)
        odds = np.exp(np.maximum(against - against.max(axis=1, keepdims=True), -500)) * np.isfinite(against)
        return odds / odds.sum(axis=1, keepdims=True)

    def value(self, x):
        losses = np.logaddexp.reduce(self._log_odds_against(x), axis=1)
        return self.row_weight @ losses + self.ridge @ x**2 / 2 + self.lasso @ np.abs(x)

    def derivatives(self, x):
        chances = self.chances(x)
        chance, others = (both.ravel()[self.places] for both in (chances, chances @ (1 - np.eye(self.shape[1]))))
        return -self.weight * chance, self.weight * chance * others

    def curved(self, x, design):
        chances, rows = self.chances(x), self.spread(design)
        rows = rows - rows[np.arange(len(rows)), chances.argmax(axis=1), None]  # so that nothing cancels
        rows = rows - (rows * chances[:, :, None]).sum(axis=1, keepdims=True)
        return (rows * np.sqrt(chances * self.row_weight[:, None])[:, :, None]).reshape(chances.size, -1)


def possible_signs(signed):
    """For each coefficient, whether a direction that puts no row on the wrong side can lower it, and raise it."""
    signed = np.unique(signed.astype(float), axis=0)
    signed, size = signed / np.abs(signed).max(axis=0), signed.shape[1]
    can = np.zeros((2, size), bool)
    for side, entry in np.ndindex(can.shape):
        if not can[side, entry]:
            cost = np.eye(size)[entry] * (1 - 2 * side)
            direction = linprog(cost, -signed, np.zeros(len(signed)), bounds=(-1, 1)).x
            can |= [direction < -_LEAN, direction > _LEAN]
    return can
