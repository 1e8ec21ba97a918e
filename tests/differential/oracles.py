"""Slow, sure answers. Margins and gradients are in extended precision, and Newton's steps come from QR."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import qr, solve_triangular
from scipy.optimize import linprog

LONG = np.longdouble
# Under a penalty, differences between columns that are under this share of their size are taken to be rounding.
ROUNDING = 1e-12
QR_ROUNDING = 1e-14  # without one, this keeps QR from taking its own errors for a column
_ROWS_AT_ONCE, _PROGRAMME_TOLERANCE = 2000, 1e-7


def triangle(matrix):
    """QR's square factor."""
    matrix = np.vstack([np.asarray(matrix, float), np.zeros((matrix.shape[1],) * 2)])
    return qr(matrix, mode="r", check_finite=False)[0][: matrix.shape[1]]


@dataclass
class Objective:
    """The summed log-loss, with ``ridge @ x**2 / 2 + lasso @ |x|``."""

    design: np.ndarray
    share: np.ndarray  # of each row's trials that are events
    weight: np.ndarray
    offset: np.ndarray
    ridge: np.ndarray
    lasso: np.ndarray

    @property
    def is_penalised(self):
        return self.ridge.any() or self.lasso.any()

    def linear_predictor(self, x):
        return self.design @ x + self.offset

    def value(self, x):
        eta = self.linear_predictor(x)
        losses = self.share * np.logaddexp(0, -eta) + (1 - self.share) * np.logaddexp(0, eta)
        return self.weight @ losses + self.ridge @ x**2 / 2 + self.lasso @ np.abs(x)

    def derivatives(self, x):
        """Each row's weighted residual and curvature."""
        eta = np.clip(self.linear_predictor(x), -500, 500)
        event, non_event = 1 / (1 + np.exp(-eta)), 1 / (1 + np.exp(eta))
        return self.weight * ((1 - self.share) * event - self.share * non_event), self.weight * event * non_event

    def curved(self, x, design):
        """Rows whose Gram matrix is the loss's Hessian in these columns."""
        return design * np.sqrt(self.derivatives(x)[1])[:, None]

    def distance(self, x, best):
        """In standard errors."""
        moves = self.curved(best, (self.design @ (x - best))[:, None])
        return np.sqrt((moves**2).sum() + self.ridge @ (x - best) ** 2)

    def root(self, x, chosen=slice(None), rounding=QR_ROUNDING):
        """A triangular square root of the Hessian."""
        design, residual = self.design[:, chosen], self.derivatives(x)[0]
        rows = self.curved(x, design).astype(float)
        scores = (residual**2 / self.weight @ design**2).astype(float)
        floor = ROUNDING**2 * (rows**2).sum(0) if self.is_penalised else rounding**2 * scores
        return triangle(np.vstack([rows, np.diag(np.sqrt(self.ridge[chosen] + floor))]))

    def minimise(self, x):
        """Newton's method, a sign at a time under a lasso. Returns where it ends, and whether that is the optimum."""
        x, signs = x.astype(LONG), np.sign(x) * (self.lasso > 0)
        for _ in range(150 + np.count_nonzero(self.lasso)):
            gradient = self.derivatives(x)[0] @ self.design + self.ridge * x
            active, step = (signs != 0) | (self.lasso == 0), np.zeros(x.size, LONG)
            whitened = np.zeros(0)
            if active.any():
                root = self.root(x, active)
                whitened = solve_triangular(root, (gradient + self.lasso * signs)[active].astype(float), trans="T")
                step[active] = -solve_triangular(root, whitened)
            reach = np.abs(self.design @ step)[np.abs(self.linear_predictor(x)) < 200].max(initial=0)
            if np.linalg.norm(whitened) < 1e-6 * np.sqrt(min(1, self.weight.mean())) and reach < 1e-3:
                excess = np.where(active, 0, np.abs(gradient) / np.where(active, 1, self.lasso))
                entrant = excess.argmax() if x.size else None
                if entrant is None or excess[entrant] <= 1 + 1e-9:
                    return (x + step, True) if self.value(x + step) <= self.value(x) * (1 + 1e-9) else (x, False)
                signs[entrant] = -np.sign(gradient[entrant])
                continue
            x = self._descend(x, step, signs, is_safe=reach < 0.1)
            signs = np.sign(x) * (self.lasso > 0)
        return x, False

    def _descend(self, x, step, signs, is_safe):
        zero_at = np.where(step * signs < 0, -x / np.where(step == 0, 1, step), np.inf)
        length, value = min(1, zero_at.min()), self.value(x)
        while self.value(x + length * step) > value * (1 + (1e-9 if is_safe else 1e-15)):
            length /= 4
        return np.where(zero_at <= length, 0, x + length * step)

    def firth_distance(self, x):
        """From a stationary point of Firth's penalised likelihood, in standard errors."""
        residual, curvature = self.derivatives(x)
        whitened = self.design @ np.linalg.inv(self.root(x))
        whitened = whitened @ np.linalg.inv(triangle(whitened * np.sqrt(curvature)[:, None]))  # for float64's error
        lean = np.tanh(self.linear_predictor(x) / 2) / 2
        return float(np.linalg.norm((residual + curvature * (whitened**2).sum(1) * lean) @ whitened))


def evened(design):
    """Each column over its typical distance from its median, and the scale that gives each row unit length."""
    distances = np.abs(design - np.median(design, axis=0)).astype(float)
    typical = np.array([np.median(column[column > 0]) if column.any() else np.inf for column in distances.T])
    return typical, 1 / np.sqrt(1 + ((distances / typical) ** 2).sum(1))


def novelty(design, raw, kept=None):
    """What each column adds to the kept ones before it: relative to the columns' spreads, and to their raw sizes.

    Without ``kept``, a column is kept if it adds anything.
    """
    scale = evened(design)[1][:, None]
    spreads = np.linalg.norm(((raw - np.median(raw, axis=0)) * scale).astype(float), axis=0)
    sizes = np.linalg.norm((raw * scale).astype(float), axis=0)
    columns, d = triangle(design * scale).T, design.shape[1]
    basis, recipes, shares = np.zeros((0, d)), np.zeros((0, d)), np.zeros((2, d))
    for place, column in enumerate(columns):
        recipe = np.eye(1, d, place)[0]
        for _ in range(2):
            along = basis @ column
            column, recipe = column - along @ basis, recipe - along @ recipes
        length = np.linalg.norm(column)
        shares[:, place] = [length / (np.linalg.norm(recipe * one) + 1e-300) for one in (spreads, sizes)]
        if length and (shares[1, place] > 1e-14 if kept is None else kept[place]):
            basis, recipes = np.vstack([basis, column / length]), np.vstack([recipes, recipe / length])
    return shares


def _signed_rows(design, share):
    """In two systems of coordinates, since a linear programme's tolerance can hide a direction in either."""
    typical, scale = evened(design)
    whitened = design @ np.linalg.inv(triangle(design * scale[:, None])) * scale[:, None]
    for rows in (whitened * np.sqrt(len(design)), design / np.where(np.isinf(typical), design[0], typical)):
        yield np.vstack([rows[share > 0], -rows[share < 1]]).astype(float)


def can_separate(design, share, separated):
    """Whether some direction puts these rows strictly on their own side, and none on the wrong one."""
    least = 1.0 * np.r_[separated[share > 0], separated[share < 1]]
    return any(_direction(signed, least) is not None for signed in _signed_rows(design, share))


def can_separate_any(design, share):
    """Beside a far-out row the programme's tolerance can pass for separation, so its direction is checked."""
    for signed in _signed_rows(design, share):
        found = _direction(np.vstack([signed, signed.sum(0)]), np.r_[np.zeros(len(signed)), 1.0])
        if found is not None and (signed @ found >= -ROUNDING * np.abs(signed) @ np.abs(found)).all():
            return True
    return False


def _direction(rows, least):
    """A programme for a few thousand rows, with more added for as long as any object to its answer."""
    taken = np.arange(len(rows))[:: -(1 + len(rows) // _ROWS_AT_ONCE)][::-1]
    while (found := _feasible(rows[taken], least[taken])) is not None:
        slack = rows @ found - least
        slack[taken] = 0
        if slack.min() > -_PROGRAMME_TOLERANCE:
            break
        taken = np.union1d(taken, np.argsort(slack)[: _ROWS_AT_ONCE // 10])
    return found


def _feasible(rows, least):
    """Beside a far-out row, the simplex method can wander for minutes."""
    limit = {"maxiter": 20 * sum(rows.shape)}
    return linprog(np.zeros(rows.shape[1]), -rows, -least, bounds=(None, None), options=limit).x
