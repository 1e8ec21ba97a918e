"""Fit one panel with its factors absorbed, and hold the model to the likelihood that has a column for each level."""

import numpy as np
from scipy.special import gammaln

from . import judge, oracles
from .class_oracles import possible_signs
from .judge import EPS, TOL, Judge, fit_and_judge
from .oracles import LONG
from .panel_problems import draw

_MOST_SIGNED_CELLS = 20_000  # in the design; the signs take two linear programmes for each column


def set_up(seed):
    return judge.set_up(seed, draw)


def check(seed):
    """Returns the problem's shape and the kind of its fit."""
    problem, container, backend = set_up(seed)
    try:
        return problem.shape, fit_and_judge(problem, container, backend, PanelJudge)
    except ValueError as error:
        is_used = used_rows(problem)
        if "no rows are left" in str(error) and not is_used.any():
            return problem.shape, "no rows left"
        if "cluster" in str(error) and "cluster" in problem.rows and np.ptp(problem.rows["cluster"][is_used]) == 0:
            return problem.shape, "one cluster left"
        raise


def used_rows(problem):
    """A mask of those that remain once no level has a single outcome."""
    sides = problem.events > 0, problem.events < problem.rows["trials"]
    is_used, count = np.ones(problem.events.size, bool), None
    while count != (count := is_used.sum()):
        for codes in problem.absorbed:
            for is_on_side in sides:
                is_used &= np.isin(codes, codes[is_used & is_on_side])
    return is_used


def level_columns(factors):
    """A column of ones, and as many indicators as are independent."""
    columns = np.hstack([np.ones((factors[0].size, 1)), *(codes[:, None] == np.unique(codes) for codes in factors)])
    return columns[:, oracles.novelty(columns, columns)[1] > 1e-9]


class PanelJudge(Judge):
    """To `Judge`, the rows are those that are not left out, and the levels are the first terms, with no estimates."""

    first = 0

    def __init__(self, problem, model, eta):
        self.problem, self.model, self.options = problem, model, problem.options
        used, share = used_rows(problem), problem.events / problem.rows["trials"]
        assert model.n_rows == used.sum(), "other rows were left out"
        assert (eta[~used] == np.where(share[~used], np.inf, -np.inf)).all(), "a row that was left out is not certain"
        assert not np.isnan(eta).any(), "a training row has no prediction"
        self.eta, self.rows = eta[used], {name: values[used] for name, values in problem.rows.items()}
        levels, slopes = level_columns([codes[used] for codes in problem.absorbed]), problem.slopes[used]
        self.raw, blanks = np.c_[levels, slopes].astype(LONG), np.full(levels.shape[1], np.nan)
        self.centre = np.r_[np.zeros(blanks.size), np.median(slopes, axis=0)]
        self.terms = np.array([""] * blanks.size + list(model.terms))
        self.table = {name: np.r_[blanks, model.table()[name]] for name in ("coef", "stderr")}

        weight, none = problem.rows.get("sample_weight", np.ones(used.size)), np.zeros(self.centre.size)
        self.is_survey = bool((weight % 1).any()) and self.options["covariance"] != "classical"
        self.unit = weight.mean() if self.is_survey else 1.0
        self.copies, offset = weight[used] / self.unit, self.rows.get("offset", np.zeros(used.sum()))
        weight = self.copies * self.rows["trials"]
        self.objective = oracles.Objective(self.raw - self.centre, share[used], weight, offset, none, none)

    def verdict(self):
        kept = self.check_aliasing(self.terms, self.objective.design, self.raw)
        assert not self.table["coef"][~kept].any(), "an aliased slope has a coefficient"
        rows = self.check_separation(kept)
        self.check_signs(kept)
        self.check_likelihood(kept, rows)
        self.check_loglik(kept, rows)
        if not rows.all():
            return "separated slopes" if self.model.separated else "separated effects"
        return "aliased" if self.model.aliased else "regular"

    def check_separation(self, kept):
        """The effects alone may separate rows, so no slope need be infinite."""
        share, separated = self.objective.share, np.isinf(self.eta)
        assert {*self.model.separated} == {*self.terms[np.isinf(self.table["coef"])]}, "other slopes are infinite"
        assert separated.any() or not self.model.separated, "a slope is separated, but no row"
        if separated.any():
            assert (share[separated] == (self.eta[separated] > 0)).all(), "a row is certain of the wrong outcome"
            assert oracles.can_separate(self.objective.design[:, kept], share, separated), "false separation"
        return ~separated

    def check_signs(self, kept):
        if not (self.problem.is_tame and self.raw[:, kept].size < _MOST_SIGNED_CELLS):
            return
        share, design, terms, coef = self.objective.share, self.raw[:, kept], self.terms[kept], self.table["coef"][kept]
        can_fall, can_rise = np.array(possible_signs(np.r_[design[share > 0], -design[share < 1]])) & (terms != "")
        assert {*self.model.separated} == {*terms[can_fall | can_rise]}, "other slopes are separated"
        assert {*self.model.undetermined} == {*terms[can_fall & can_rise]}, "other signs are undetermined"
        assert np.isposinf(coef[can_rise & ~can_fall]).all(), "a sign is wrong"
        assert np.isneginf(coef[can_fall & ~can_rise]).all(), "a sign is wrong"

    def start(self, objective, kept):
        return np.zeros(objective.design.shape[1])

    def rounding(self):
        """How far each log-odds may move when the slopes, and the effects that make up for them, are in float64."""
        return 16 * EPS * np.abs(self.raw) @ np.nan_to_num(np.abs(self.table["coef"]), posinf=0)

    def check_predictions(self, objective, best, rows):
        moves = np.maximum(np.abs(self.eta[rows] - objective.linear_predictor(best)) - self.rounding()[rows], 0)
        distance = np.sqrt(objective.derivatives(best)[1] @ moves**2)
        assert distance < TOL, f"the predictions are {distance:.1e} standard errors from the optimum's"

    def check_loglik(self, kept, rows):
        trials, tied = self.rows["trials"], self.restricted(kept, rows)
        events = np.round(self.objective.share * trials)
        orders = self.copies @ (gammaln(trials + 1) - gammaln(events + 1) - gammaln(trials - events + 1))
        excess = abs(orders - self.loss(tied) - self.model.loglik / self.unit)
        slack = 1e-8 * self.loss(tied) + tied.weight @ self.rounding()[rows]
        assert excess <= TOL**2 + slack, f"loglik is off by {excess:.1e}"
        if not self.is_survey:
            count = self.model.aic / 2 + self.model.loglik
            assert abs(count - kept.sum()) < 1e-3, f"aic counts {count:.0f} parameters of {kept.sum()}"

    def errors(self, objective, best, inverse_root, to_raw, rows):
        kind, cluster = self.options["covariance"], self.rows.get("cluster")
        if kind in ("classical", None) or (kind == "auto" and not self.is_survey and cluster is None):
            return np.linalg.norm(to_raw @ inverse_root, axis=1)
        influence = objective.design @ inverse_root @ (to_raw @ inverse_root).T
        scores, count = (objective.derivatives(best)[0][:, None] * influence).astype(float), len(self.raw)
        if cluster is not None:
            sums, count = np.zeros((cluster.max() + 1, scores.shape[1])), np.unique(cluster).size
            np.add.at(sums, cluster[rows], scores)
            scores = sums
        elif not self.is_survey:
            scores /= np.sqrt(self.copies[rows])[:, None]
        return np.sqrt((count / (count - 1) if kind == "auto" else 1) * (scores**2).sum(0))
