"""Fit one problem, and hold the model to the promises of the manual."""

import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

import fastlogit

from . import containers, oracles
from .oracles import LONG
from .problems import draw

TOL, GAP = 1e-3, 1e-8  # standard errors; a share of the objective
HAIR = 1e-7  # the manual's 1e-9 of a standardised row, in which the intercept and the other columns count too
FLAT = 35  # log-odds
EPS = np.finfo(float).eps


def set_up(seed, draw=draw):
    problem, random = draw(seed), np.random.default_rng([seed, 1])
    container, backend = containers.choose(problem, random), str(random.choice(["numpy", "numba"]))
    if container.startswith("float32"):
        problem.numeric = problem.numeric.astype(np.float32).astype(float)
    problem.notes += [container, backend]
    return problem, container, backend


def check(seed):
    """Returns the problem's shape and the kind of its fit."""
    problem, container, backend = set_up(seed)
    return problem.shape, fit_and_judge(problem, container, backend, Judge)


def fit_and_judge(problem, container, backend, judge):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="error"):
        warnings.simplefilter("ignore", fastlogit.FitWarning)
        try:
            model, eta = containers.fit(problem, container, backend, Path(folder))
        except fastlogit.ConvergenceError:
            if not is_beyond_float64(problem):
                raise
            return "rightly refused"
    assert model.converged, "not converged"
    with np.errstate(all="ignore"):
        return judge(problem, model, eta).verdict()


def is_beyond_float64(problem):
    """A row that lies this far out may have to be held near even odds, where float64 cannot work out its log-odds."""
    X = np.c_[np.ones(len(problem.events)), problem.X][:, int(not problem.options.get("fit_intercept", True)) :]
    if len(X) <= X.shape[1] and problem.options.get("alpha"):
        return False
    X = X[:, oracles.novelty(X, X)[1] > 1e-14]
    typical_coef = np.linalg.norm(np.linalg.inv(oracles.triangle(X * oracles.evened(X)[1][:, None])), axis=1)
    return EPS * (np.abs(X) @ typical_coef).max() > TOL / 10


class Judge:
    least_novelty = 1e-14  # of a column that the rows which are not separated still need

    def __init__(self, problem, model, eta):
        self.problem, self.model, self.eta, self.options = problem, model, eta, problem.options
        X, self.first = problem.X, int(not problem.options["fit_intercept"])
        self.raw = np.c_[np.ones(len(X)), X][:, self.first :].astype(LONG)
        self.centre = np.zeros(self.raw.shape[1]) if self.first else np.r_[0, np.median(X, axis=0)]
        self.table = {name: np.asarray(column)[: self.centre.size] for name, column in model.table().items()}
        trials, weight = problem.rows["trials"], problem.rows.get("sample_weight", np.ones(len(X)))
        self.is_survey = bool((weight % 1).any()) and self.options.get("covariance") != "classical"
        self.unit = weight.mean() if self.is_survey else 1.0
        offset, none = problem.rows.get("offset", np.zeros(len(X))), np.zeros(self.centre.size)
        self.objective = oracles.Objective(
            self.raw - self.centre, problem.events / trials, weight * trials / self.unit, offset, none, none
        )

    def verdict(self):
        if self.options["alpha"]:
            self.check_penalised()
            return {0: "ridge", 1: "lasso"}.get(self.options["l1_ratio"], "elastic net")
        kept = self.check_aliasing(self.table["term"], self.objective.design, self.raw)
        if self.options.get("firth"):
            distance = self.restricted(kept).firth_distance(self.centred(self.table["coef"])[kept])
            assert distance < TOL + self.rounding(), f"{distance:.1e} standard errors from Firth's estimate"
            return "Firth"
        self.check_likelihood(kept, self.check_separation(kept))
        return "separated" if self.model.separated else "aliased" if self.model.aliased else "regular"

    def centred(self, coef):
        return coef.astype(LONG) + self.shifts() @ coef.astype(LONG)

    def shifts(self):
        """What centring the columns adds to the intercept, as a matrix."""
        return np.outer(np.arange(self.centre.size) == 0, self.centre)

    def restricted(self, columns, rows=slice(None)):
        whole = self.objective
        per_row = (whole.share[rows], whole.weight[rows], whole.offset[rows])
        return oracles.Objective(whole.design[rows][:, columns], *per_row, whole.ridge[columns], whole.lasso[columns])

    def rounding(self):
        """How far, in standard errors, the fit may move when its coefficients are written in float64."""
        curvature = self.objective.derivatives(self.centred(self.table["coef"]))[1]
        return 4 * EPS * np.sqrt(curvature @ (np.abs(self.raw) @ np.abs(self.table["coef"])) ** 2)

    def check_penalised(self):
        assert not self.model.coef[self.problem.X.shape[1] :].any(), "an empty column has a coefficient"
        ridge, lasso = self.penalty(self.raw, self.objective.weight)
        self.check_minimum(replace(self.objective, ridge=ridge, lasso=lasso), self.centred(self.table["coef"]))

    def penalty(self, raw, weight):
        """The ridge's and the lasso's weight for each column."""
        units = np.ones(raw.shape[1])
        if self.options["standardize"]:
            shifted = raw - np.median(raw, axis=0)
            spread = np.sqrt(weight @ (shifted - weight @ shifted / weight.sum()) ** 2 / weight.sum())
            units = np.where(spread > 0, spread, 1).astype(float)
        units[0] *= self.first
        strength, ratio = self.options["alpha"] * weight.sum(), self.options["l1_ratio"]
        return strength * (1 - ratio) * units**2, strength * ratio * units

    def check_minimum(self, objective, x):
        best, rounding = objective.minimise(x)[0], self.rounding()
        gap = objective.value(x) - objective.value(best)
        assert gap <= GAP * objective.value(best) + rounding**2, f"{gap / objective.value(best):.1e} above the minimum"
        if not self.problem.empty_columns:
            distance = objective.distance(x, best)
            assert distance < TOL + rounding, f"{distance:.1e} standard errors from the optimum"

    def check_aliasing(self, terms, centred, raw):
        """Between what must be kept and what must go lies a band in which either will do."""
        kept = ~np.isin(terms, self.model.aliased)
        of_spread, of_size = oracles.novelty(centred, raw, kept)
        is_new = (of_spread > 1e-5) & (of_size > (1e-8 if self.first else 1e-13))
        assert not (is_new & ~kept).any(), f"falsely aliased: {terms[is_new & ~kept]}"
        assert (of_size[kept] > 2 * EPS).all(), f"not aliased: {terms[kept & (of_size <= 2 * EPS)]}"
        return kept

    def check_separation(self, kept):
        """Returns the other rows. `check_likelihood` shows that none of those is separated."""
        share, eta = self.objective.share, self.eta
        separated = np.isinf(eta)
        assert separated.any() == bool(self.model.separated), "the terms and the rows disagree on separation"
        if separated.any():
            assert (share[separated] == (eta[separated] > 0)).all(), "a row is certain of the wrong outcome"
            if not oracles.can_separate(self.objective.design[:, kept], share, separated):
                assert self.is_within_a_hair(separated), "false separation"
                self.least_novelty = HAIR
        return ~separated

    def is_within_a_hair(self, separated):
        """The manual lets a row overlap by a hair. Then the model's direction must cancel to that on the others."""
        terms = self.raw[~separated] * self.listed(self.model._fitted.limit.direction)
        return np.abs(terms.sum(1)).max() < HAIR * np.abs(terms).sum(1).max()

    def listed(self, coefficients):
        return coefficients[self.first :]

    def check_likelihood(self, kept, rows):
        is_finite = np.isfinite(self.table["coef"]) & kept
        if not rows.any():
            assert not is_finite.any(), "a finite coefficient, though every row is separated"
            return
        needed = kept.copy()
        if not rows.all():
            needed[kept] = (
                oracles.novelty(self.objective.design[rows][:, kept], self.raw[rows][:, kept])[1] > self.least_novelty
            )
            assert needed[is_finite].all(), "a finite coefficient that no row determines"
        objective = self.restricted(needed, rows)
        best, is_optimum = objective.minimise(self.start(objective, kept))
        assert is_optimum or not oracles.can_separate_any(objective.design, objective.share), "separation was missed"
        if not is_optimum:  # too flat for the oracle to reach, but the fit must do as well as it did
            assert self.loss(objective) <= objective.value(best) + TOL**2, "the likelihood is not at its maximum"
            return
        self.check_predictions(objective, best, rows)
        to_raw = (np.eye(needed.size) - self.shifts())[np.ix_(is_finite, needed)]
        inverse_root = np.linalg.inv(objective.root(best)) if needed.any() else np.zeros((0, 0))
        classical = np.linalg.norm(to_raw @ inverse_root, axis=1)
        errors = self.errors(objective, best, inverse_root, to_raw, rows)
        distance = (np.abs(self.table["coef"][is_finite] - to_raw @ best) / classical).max(initial=0)
        assert distance < TOL, f"{distance:.1e} standard errors from the optimum"
        if self.model.covariance is not None and needed.any():
            # A sandwich can cancel to nothing, so it is held to a share of the classical error too.
            share = 1 if self.options.get("solver") == "gd" else 1e-2  # descent stops as far off as it may
            excess = np.abs(self.table["stderr"][is_finite] - errors) / (errors + share * classical)
            worst = excess[~self.is_flat(objective, best, to_raw, classical)].max(initial=0)
            assert worst < 1e-3, f"a standard error is off by {worst:.1e} of itself"

    def start(self, objective, kept):
        return np.zeros(objective.design.shape[1]) if self.model.separated else self.centred(self.table["coef"])[kept]

    def check_predictions(self, objective, best, rows):
        """For a model whose table leaves out some of its coefficients."""

    def loss(self, objective):
        """Of the model's own log-odds for the rows that are not separated."""
        eta = self.eta[np.isfinite(self.eta)]
        return replace(objective, offset=eta).value(np.zeros(objective.design.shape[1]))

    def is_flat(self, objective, best, to_raw, classical):
        """Terms that rest on rows whose outcome is certain to the last bit. Their errors are only known to be vast."""
        uncertain = replace(
            objective, weight=objective.weight * np.where(np.abs(objective.linear_predictor(best)) < FLAT, 1, EPS)
        )
        without, on_higher_floor = (
            np.linalg.norm(to_raw @ np.linalg.inv(root), axis=1)
            for root in (uncertain.root(best), objective.root(best, rounding=10 * oracles.QR_ROUNDING))
        )
        # Where those rows' curvature has underflowed, only the oracle's own floor is left under such a term.
        return (without > (1 + 1e-4) * classical) | (on_higher_floor < classical / 2)

    def errors(self, objective, best, inverse_root, to_raw, rows):
        kind = self.options["covariance"]
        if kind == "classical" or (kind == "auto" and not self.is_survey):
            return np.linalg.norm(to_raw @ inverse_root, axis=1)
        copies = 1 if self.is_survey else (objective.weight / self.problem.rows["trials"][rows])
        scores = (objective.derivatives(best)[0] / np.sqrt(copies))[:, None] * (objective.design @ inverse_root)
        correction = len(self.raw) / (len(self.raw) - 1) if kind == "auto" else 1
        return np.sqrt(correction * ((scores @ (to_raw @ inverse_root).T) ** 2).sum(0))
