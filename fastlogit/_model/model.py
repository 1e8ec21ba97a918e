"""`Model`, and new data in a model's terms."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import backends
from .._errors import flag
from .._input.batch import WEIGHTS, Request
from .._input.columns import label_array
from .._input.sources import split_roles
from .._options import require_number
from .._prepare import Prepared, Source
from ..backends.arrays import Array
from .estimands import probability_limits
from .fitted import Fitted
from .scoring import is_unscored

if TYPE_CHECKING:  # the summary, the tests and the file are imported on first use, as a fit needs none of them
    from .summary import Summary


def _shown(name: str) -> Any:
    return property(attrgetter(f"_fitted.{name}"), doc="A result of the fit, which docs/api.md describes.")


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A fitted logistic regression. It is immutable and holds no training rows.

    Every prediction method takes ``offset=`` (required if the fit had one, unless it is a named column of the
    table; never for a multinomial model), and ``unseen="nan"`` or ``missing="nan"`` to score the other rows when
    some have a level that training never saw, or a missing value. A row whose prediction the training data does
    not determine counts as unseen. By default each is an error, but under a
    penalty on its factor a new level contributes zero, with a warning, unless ``unseen="raise"``.
    """

    _fitted: Fitted

    terms, coef, intercept, classes = map(_shown, ["terms", "coef", "intercept", "classes"])
    covariance, fixed_effects = map(_shown, ["covariance", "fixed_effects"])
    family, alpha = map(_shown, ["family.name", "record.alpha"])
    aliased, separated, undetermined = map(_shown, ["aliased", "separated", "undetermined"])
    n_rows, loglik, null_loglik, aic, bic = map(_shown, ["n_rows", "loglik", "null_loglik", "aic", "bic"])
    backend, solver, converged = map(_shown, ["backend", "solver", "converged"])
    epochs, loss_history = map(_shown, ["epochs", "loss_history"])

    def __repr__(self) -> str:
        outcome = self._fitted.family.describe(self.classes)
        return f"<fastlogit.Model: {outcome}, {self.coef.shape[-1]:,} terms, {self.n_rows:,} rows>"

    def table(self, level: float = 0.95, *, per: Mapping[str, float] | None = None) -> dict[str, Any]:
        """Columns for ``pd.DataFrame``: term, coef, stderr, z, p, lower, upper, odds_ratio, odds_lower, odds_upper.

        ``lower`` and ``upper`` are the Wald interval for ``coef``. What does not exist is NaN. With clustered or
        design-based errors, ``p`` and the interval refer ``z`` to Student's t. ``per={"age": 10}`` gives that
        variable's terms for a step of that size.

        Under a penalty every level has a coefficient, but the odds ratios are still against the reference levels.

        A multinomial model's table starts with a column ``class``. Without a penalty it leaves out the reference class.
        """
        return self._fitted.table(level, per)

    def summary(self, level: float = 0.95, *, per: Mapping[str, float] | None = None) -> Summary:
        """A report: print it, or show it in a notebook. ``per`` is as in `table`."""
        from .summary import Summary

        return Summary(self._fitted, level, per)

    def anova(self) -> dict[str, Any]:
        """Columns for ``pd.DataFrame``: term, statistic, df, p, with a row for each whole factor, curve or interaction.

        These are type II Wald tests: each term is tested beside all the others but the interactions that contain it.
        """
        from .anova import anova

        return anova(self._fitted)

    def decision_function(
        self, X: Any, *, offset: Any = None, unseen: str | None = None, missing: str = "raise"
    ) -> Array:
        """The log-odds of the event; or for a multinomial model, a linear predictor for each class."""
        return self._fitted.scorer.linear_predictor(X, offset, unseen, missing)

    def odds(self, X: Any, **options: Any) -> Array:
        """The odds of the event."""
        self._require_event("odds")
        with np.errstate(over="ignore"):
            return np.asarray(np.exp(self.decision_function(X, **options) * self._fitted.family.log_odds_scale))

    def signed_distance(self, X: Any, **options: Any) -> Array:
        """The distance to the hyperplane of even odds, positive on the event's side."""
        self._require_event("signed_distance")
        if (limit := self._fitted.limit) is not None:  # in the limit, the separating direction outgrows all else
            along = self._fitted.scorer.along_direction().linear_predictor(X, **options)
            return along / np.linalg.norm(limit.direction[1:])
        if not self.coef.any():
            raise ValueError("every coefficient is zero, so there is no hyperplane to measure a distance to")
        return self.decision_function(X, **options) / np.linalg.norm(self.coef)

    def predict_proba(self, X: Any, **options: Any) -> Array:
        """Probabilities, (n, classes), in the order of `classes`."""
        return self._fitted.family.probabilities(self.decision_function(X, **options))

    def predict_log_proba(self, X: Any, **options: Any) -> Array:
        """Their logarithms, accurate however small the probabilities."""
        return self._fitted.family.log_probabilities(self.decision_function(X, **options))

    def predict(self, X: Any, threshold: float = 0.5, **options: Any) -> Array:
        """Labels: the event where its probability is at least ``threshold``. An unscored row gets NaN.

        A multinomial model takes the likeliest class.
        """
        return labels(self._fitted, self.decision_function(X, **options), threshold)

    def predict_interval(
        self, X: Any, level: float = 0.95, *, offset: Any = None, unseen: str | None = None, missing: str = "raise"
    ) -> Array:
        """Limits for the probability of the event, (n, 2), from Wald limits for its log-odds.

        A multinomial model's are (n, classes, 2), from the log-odds of each class against the rest.
        """
        require_no_fixed_effects(fitted := self._fitted, "predict_interval")
        require_number("level", level, 0, 1, inclusive=False)
        fitted.require_errors()
        arguments = fitted.scorer, fitted.uncertainty, level
        return fitted.scorer.each_row(X, offset, unseen, missing, probability_limits, *arguments)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a JSON file that `fastlogit.load` reads back exactly."""
        from .file import save

        save(self._fitted, path)

    def _require_event(self, method: str) -> None:
        if len(self._fitted.family.events) > 1:
            raise ValueError(f"{method} needs an event, and a {self.family} model has none; use predict_proba")


def load(path: str | os.PathLike[str]) -> Model:
    """Read a model that `Model.save` wrote. Nothing in the file is ever run."""
    from .file import read

    return Model(read(path))


def fitted_of(model: Any) -> Fitted:
    """What is inside a model that the caller has handed over."""
    if not isinstance(model, Model):
        hint = "; pass the estimator's model_" if hasattr(model, "model_") else ""
        raise ValueError(f"model must be a fastlogit.Model, not a {type(model).__name__}{hint}")
    return model._fitted  # noqa: SLF001


def require_no_fixed_effects(model: Fitted, caller: str) -> None:
    if model.absorbed is not None:
        raise ValueError(f"{caller} cannot take a model with fixed effects after |; make the factors terms, with C()")


def labels(model: Fitted, eta: Array, threshold: float) -> Array:
    require_number("threshold", threshold, 0, 1)
    classes = label_array(model.classes)
    chosen = classes.take(model.family.predicted(eta, threshold))
    unscored = is_unscored(eta)
    return np.where(unscored, np.nan, chosen.astype(object)) if unscored.any() else chosen


def request_like(model: Fitted, roles: Mapping[str, Any]) -> tuple[dict[str, Any], Request]:
    """The roles that are given as values, and how to read the rest.

    Columns that the fit named play their roles again. Its weights and trials cannot be left out, but the number 1 in
    their place says that each row counts once. A formula may stand for its outcome.
    """
    model.scorer.require_applicable(roles)
    weights = [role for role in WEIGHTS if roles.get(role) is not None]
    if len(weights) > 1:
        raise ValueError(f"give {flag('survey_weight')} or {flag('sample_weight')}, but not both")
    waived = {role for role in (*WEIGHTS, "trials") if isinstance(roles.get(role), Real) and roles[role] == 1}
    wanted = {*roles, *(WEIGHTS if "sample_weight" in roles else ())} - {*waived, *(WEIGHTS if weights else ())}
    fitted = {role: name for role, name in model.record.roles if role in wanted}
    given, named = split_roles({role: value for role, value in roles.items() if role not in waived})
    if model.design_terms.formula and named.get("y", "").partition("~")[0].strip().strip("`") == fitted.get("y"):
        named["y"] = str(fitted["y"])
    return given, replace(
        model.scorer.request,
        named=named,
        optional={role: name for role, name in fitted.items() if name},
        required=(*model.scorer.request.required, *(role for role in (*WEIGHTS, "trials") if role in fitted)),
        missing=model.record.missing,
        has_text_outcome=len(model.family.events) > 1 and all(isinstance(label, str) for label in model.classes),
    )


def prepare_like(
    model: Fitted, X: Any, roles: Mapping[str, Any], backend: str | None = None, threads: int | None = None
) -> Prepared:
    source = Source.read(X, *request_like(model, roles), model.family, model.design_terms.formula is not None)
    if model.record.missing == "indicate":
        source.require_filled(model.design_terms)
    given = source.schema.roles
    is_survey = "survey_weight" in given or (model.record.has_survey_weights and "sample_weight" in given)
    return source.encoded(model.family, model.layout, is_survey, backends.requested(backend), threads)
