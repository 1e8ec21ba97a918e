"""Fit one problem with many classes, and hold the model to the promises of the manual."""

from dataclasses import replace

import numpy as np

from . import judge, oracles
from .class_oracles import ClassObjective, comparisons, possible_signs
from .class_problems import draw
from .judge import EPS, TOL, Judge, fit_and_judge
from .oracles import LONG

_MOST_SIGNED_CELLS = 40_000  # in the comparisons; the signs take two linear programmes for each coefficient
_FULL_LEVERAGE = 1 - 1e-6


def set_up(seed):
    return judge.set_up(seed, draw)


def check(seed, backend=None):
    """Returns the problem's shape and the kind of its fit. By default the seed chooses the backend."""
    problem, container, drawn = set_up(seed)
    backend = backend or drawn
    try:
        return problem.shape, fit_and_judge(problem, container, backend, ClassJudge)
    except ValueError as error:
        if "use 'HC0'" not in str(error):
            raise
    problem.notes.append(f"refused {problem.options['covariance']}")
    problem.options["covariance"] = "HC0"
    return problem.shape, fit_and_judge(problem, container, backend, ClassJudge)


class ClassJudge(Judge):
    """To `Judge`, the comparisons are rows that are all events, and the coefficients those that the table lists."""

    def __init__(self, problem, model, eta):
        self.problem, self.model, self.options = problem, model, problem.options
        X, self.first, self.n_classes = problem.X, int(not problem.options["fit_intercept"]), len(model.classes)
        self.columns = np.c_[np.ones(len(X)), X][:, self.first :].astype(LONG)
        self.centre = np.zeros(X.shape[1]) if self.first else np.r_[0, np.median(X, axis=0)]
        self.terms = np.array(["Intercept", *model.terms])[self.first :][: self.centre.size]
        self.reference = self.options.get("reference", {"y": 0})["y"]
        is_reference = np.repeat(np.arange(self.n_classes) == self.reference, self.centre.size)
        self.is_listed = ~is_reference | bool(self.options["alpha"])
        self.is_reference = is_reference[self.is_listed]
        table = model.table()
        self.table = {name: np.asarray(column)[np.isin(table["term"], self.terms)] for name, column in table.items()}

        weight = problem.rows.get("sample_weight", np.ones(len(X)))
        self.is_survey = bool((weight % 1).any()) and self.options.get("covariance") != "classical"
        self.unit = weight.mean() if self.is_survey else 1.0
        self.weight = weight / self.unit
        self.raw, rivals = comparisons(self.columns, problem.events, self.n_classes)
        self.raw, self.objective = self.raw[:, self.is_listed], self._objective()
        own = np.take_along_axis(eta, problem.events[:, None], 1)
        assert np.isfinite(own).all(), "a row's own class is ruled out"
        self.eta = (own - np.take_along_axis(eta, rivals, 1)).ravel()

    def _objective(self):
        design = comparisons(self.columns - self.centre, self.problem.events, self.n_classes)[0][:, self.is_listed]
        shape, ones, none = (len(self.columns), self.n_classes), np.ones(len(design)), np.zeros(design.shape[1])
        places = np.arange(shape[0] * shape[1]).reshape(shape)[:, :-1].ravel()
        return ClassObjective(
            design, ones, np.repeat(self.weight, self.n_classes - 1), 0 * ones, none, none, places, shape
        )

    def listed(self, coefficients):
        return coefficients[:, self.first :][:, : self.centre.size].ravel()[self.is_listed]

    def for_each_class(self, values):
        return np.tile(values, self.n_classes)[self.is_listed]

    def shifts(self):
        return np.kron(np.eye(self.n_classes), super().shifts())[np.ix_(self.is_listed, self.is_listed)]

    def restricted(self, columns, rows=slice(None)):
        whole = self.objective
        return ClassObjective(*vars(super().restricted(columns, rows)).values(), whole.places[rows], whole.shape)

    @property
    def finite(self):
        """The coefficients that give the log-odds of the comparisons that are not separated."""
        return self.listed(
            self.model._fitted.limit.finite if self.model._fitted.limit else self.model._fitted.coef_with_intercept
        )

    def rounding(self):
        tied = self.restricted(slice(None), rows := np.isfinite(self.eta))
        curvature = tied.derivatives(self.centred(self.finite))[1]
        return 4 * EPS * np.sqrt(self.n_classes * curvature @ (np.abs(self.raw[rows]) @ np.abs(self.finite)) ** 2)

    def verdict(self):
        multipliers = np.r_[0, self.problem.term_multipliers][self.first :] * bool(self.options["alpha"])
        is_kept, is_spared = np.zeros(multipliers.size, bool), multipliers == 0
        if is_spared.any():
            spared = self.columns[:, is_spared]
            is_kept[is_spared] = self.check_aliasing(self.terms[is_spared], spared - self.centre[is_spared], spared)
        kept = self.for_each_class(is_kept) & ~self.is_reference
        rows = self.check_separation(kept)
        self.check_signs(kept)
        self.check_loglik(rows)
        if self.options["alpha"]:
            self.check_penalised(multipliers, kept, rows)
            return {0: "ridge", 1: "lasso"}.get(self.options["l1_ratio"], "elastic net")
        assert not self.model._fitted.coef_with_intercept[self.reference].any(), "the reference class has a coefficient"
        self.check_likelihood(kept, rows)
        return "separated" if self.model.separated else "aliased" if self.model.aliased else "regular"

    def check_signs(self, kept):
        if not (self.problem.is_tame and kept.any() and len(self.raw) * kept.sum() < _MOST_SIGNED_CELLS):
            return
        can_fall, can_rise = possible_signs(self.raw[:, kept])
        names = np.array(list(map("{}: {}".format, self.table["class"], self.table["term"])))[kept]
        assert set(self.model.separated) == set(names[can_fall | can_rise]), "other terms are separated"
        assert set(self.model.undetermined) == set(names[can_fall & can_rise]), "other signs are undetermined"
        coef = self.table["coef"][kept]
        assert np.isposinf(coef[can_rise & ~can_fall]).all(), "a sign is wrong"
        assert np.isneginf(coef[can_fall & ~can_rise]).all(), "a sign is wrong"

    def check_loglik(self, rows):
        tied = self.restricted(np.zeros(self.raw.shape[1], bool), rows)
        excess = abs(self.loss(tied) + self.model.loglik / self.unit)
        slack = 64 * EPS * tied.weight @ (np.abs(self.raw[rows]) @ np.abs(self.finite))
        assert excess <= TOL**2 + 1e-8 * self.loss(tied) + slack, f"loglik is off by {excess:.1e}"

    def check_penalised(self, multipliers, kept, rows):
        """Of the terms without a penalty, those that the tied rows do not need are held where the model has them."""
        assert not self.model.coef[:, self.problem.X.shape[1] :].any(), "an empty column has a coefficient"
        x, is_penalised = self.centred(self.finite), self.for_each_class(multipliers) > 0
        if not rows.any():
            assert not x[is_penalised].any(), "a penalised coefficient, though every row is separated"
            return
        self.check_balance(multipliers == 0)
        needed, design = is_penalised | kept, self.objective.design[rows]
        if self.model.separated:
            needed[kept] = oracles.novelty(design[:, kept], self.raw[rows][:, kept])[1] > self.least_novelty
        if (needed & kept).any() and not self.restricted(needed & kept, rows).minimise(0 * x[needed & kept])[1]:
            assert not oracles.can_separate_any(design[:, needed & kept], np.ones(len(design))), "separation was missed"
        penalties = self.penalty(self.columns, self.weight)
        ridge, lasso = (self.for_each_class(multipliers * one)[needed] for one in penalties)
        held = design[:, ~needed] @ x[~needed]
        self.check_minimum(replace(self.restricted(needed, rows), offset=held, ridge=ridge, lasso=lasso), x[needed])

    def check_balance(self, is_spared):
        coef = self.table["coef"].reshape(self.n_classes, -1)
        sizes = np.abs(self.finite).reshape(self.n_classes, -1).sum(axis=0)
        sizes[0] += sizes @ np.abs(self.centre)
        is_balanced = np.abs(coef.sum(axis=0)) <= 16 * EPS * sizes + 1e-12
        assert is_balanced[is_spared & np.isfinite(coef).all(axis=0)].all(), "a free term does not sum to zero"

    def errors(self, objective, best, inverse_root, to_raw, rows):
        kind, cluster = self.options["covariance"], self.problem.rows.get("cluster")
        if kind in ("classical", None) or (kind == "auto" and not self.is_survey and cluster is None):
            return np.linalg.norm(to_raw @ inverse_root, axis=1)
        whitened, copies = objective.design @ inverse_root, np.ones(len(self.weight)) if self.is_survey else self.weight
        scores = objective.spread(objective.derivatives(best)[0][:, None] * whitened).sum(axis=1).astype(float)
        if cluster is not None:
            scores = np.column_stack([np.bincount(cluster, column) for column in scores.T])
        else:
            roots = objective.curved(best, whitened).astype(float).reshape(*objective.shape, -1)
            scores = self.inflated(scores, roots / np.sqrt(copies)[:, None, None]) / np.sqrt(copies)[:, None]
        spare = copies.sum() - self.model._fitted.n_parameters
        assert "refused HC1" not in self.problem.notes or spare <= 0, "HC1 was refused"
        correction = {"HC1": copies.sum() / spare, "auto": len(scores) / (len(scores) - 1)}.get(kind, 1)
        return np.sqrt(correction * ((scores @ (to_raw @ inverse_root).T) ** 2).sum(0))

    def inflated(self, scores, roots):
        """Each whitened score, times the whitened Hessian without its own row, to the power of -1/2 or -1."""
        was_refused = bool({"refused HC2", "refused HC3"} & set(self.problem.notes))
        if not (power := {"HC2": 0.5, "HC3": 1}.get(self.options["covariance"], 0)) and not was_refused:
            return scores
        _, sizes, axes = np.linalg.svd(roots, full_matrices=False)
        assert not was_refused or sizes.max(initial=0) ** 2 > _FULL_LEVERAGE, "no row has a leverage of 1"
        excess = np.einsum("ikp,ip->ik", axes, scores) * (np.abs(1 - sizes**2) ** -power - 1)
        return scores + np.einsum("ik,ikp->ip", excess, axes)
