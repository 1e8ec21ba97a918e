"""`Model`."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from .._design.encoding import Encoding
from .._design.prepare import Prepared, prepare_like
from .._input.batch import Request
from .._options import require_number
from ..backends.rows import Array
from .record import Limit, Record
from .scoring import Scorer, probabilities

if TYPE_CHECKING:
    from .summary import Summary


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A fitted logistic regression. It is immutable and holds no training rows.

    Every prediction method takes ``offset=`` (required if the fit had one, unless it is a named
    column of the table), and ``unseen="nan"`` or ``missing="nan"`` to score the other rows when some
    have a level that training never saw, or a missing value. By default either is an error, but under a
    penalty a new level contributes zero, with a warning, unless ``unseen="raise"``.
    """

    coef: Array
    intercept: float
    classes: tuple[Any, Any]  # (non-event, event)
    backend: str
    solver: str
    converged: bool
    loss_history: Array  # the mean objective at each epoch
    n_rows: int
    loglik: float
    null_loglik: float
    aliased: tuple[str, ...]
    separated: tuple[str, ...]
    undetermined: tuple[str, ...] = field(default=(), kw_only=True)  # separated, and could go to either infinity
    covariance: Array | None  # in `table`'s order
    _encoding: Encoding
    _record: Record
    _limit: Limit | None = None

    def __post_init__(self) -> None:
        for array in (self.coef, self.loss_history, self.covariance):
            if array is not None:
                array.flags.writeable = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.__post_init__()

    def __repr__(self) -> str:
        return f"<fastlogit.Model: event {self.classes[1]!r}, {self.coef.size:,} terms, {self.n_rows:,} rows>"

    @property
    def terms(self) -> tuple[str, ...]:
        return self._encoding.terms

    @property
    def epochs(self) -> int:
        return self.loss_history.size

    @property
    def aic(self) -> float:
        return self._information_criterion(2)

    @property
    def bic(self) -> float:
        return self._information_criterion(math.log(self.n_rows or math.nan))

    def table(self, level: float = 0.95) -> dict[str, Any]:
        """Columns for ``pd.DataFrame``, intercept first: term, coef, stderr, z, p, lower, upper, odds_ratio.

        ``lower`` and ``upper`` are the Wald interval for ``coef``. What does not exist is NaN. With
        design-based errors, ``p`` and the interval refer ``z`` to Student's t.
        """
        terms = ["Intercept", *self.terms][self._first_term :]
        coef = np.r_[self.intercept, self.coef][self._first_term :]
        with np.errstate(all="ignore"):
            stderr = np.full(coef.size, np.nan) if self.covariance is None else np.sqrt(self.covariance.diagonal())
            z, half_width = coef / stderr, _quantile(level, self._degrees_of_freedom) * stderr
            odds_ratio = np.exp(coef)
            odds_ratio[[terms.index(term) for term in self.undetermined]] = np.nan
            return {
                "term": terms,
                "coef": coef,
                "stderr": stderr,
                "z": z,
                "p": _p_values(z, self._degrees_of_freedom),
                "lower": coef - half_width,
                "upper": coef + half_width,
                "odds_ratio": odds_ratio,
            }

    def summary(self, level: float = 0.95) -> Summary:
        """A report: print it, or show it in a notebook."""
        from .summary import Summary

        return Summary(self, level)

    def decision_function(
        self, X: Any, *, offset: Any = None, unseen: str | None = None, missing: str = "raise"
    ) -> Array:
        """The log-odds of the event."""
        return self._scorer.margins(X, offset, unseen, missing)

    def odds(self, X: Any, **options: Any) -> Array:
        """The odds of the event."""
        with np.errstate(over="ignore"):
            return np.asarray(np.exp(self.decision_function(X, **options)))

    def signed_distance(self, X: Any, **options: Any) -> Array:
        """The distance to the hyperplane of even odds, positive on the event's side."""
        if self._limit is not None:  # in the limit, the separating direction outgrows all else
            return self._scorer.along_direction().margins(X, **options) / np.linalg.norm(self._limit.direction[1:])
        if not self.coef.any():
            raise ValueError("every coefficient is zero, so there is no hyperplane to measure a distance to")
        return self.decision_function(X, **options) / np.linalg.norm(self.coef)

    def predict_proba(self, X: Any, **options: Any) -> Array:
        """Probabilities, (n, 2), in the order of `classes`."""
        return probabilities(self.decision_function(X, **options))

    def predict_log_proba(self, X: Any, **options: Any) -> Array:
        """Their logarithms, accurate however small the probabilities."""
        margins = self.decision_function(X, **options)
        shared = np.log1p(np.exp(-np.abs(margins)))
        return np.column_stack([np.minimum(-margins, 0) - shared, np.minimum(margins, 0) - shared])

    def predict(self, X: Any, threshold: float = 0.5, **options: Any) -> Array:
        """Labels: the event where its probability is at least ``threshold``. An unscored row gets NaN."""
        return self._labels(self.decision_function(X, **options), threshold)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a JSON file that `fastlogit.load` reads back exactly."""
        from .file import save

        save(self, path)

    def _labels(self, margins: Array, threshold: float) -> Array:
        labels = np.array(self.classes, None if type(self.classes[0]) is type(self.classes[1]) else object)
        chosen = labels.take(is_event(margins, threshold).view(np.int8))
        return np.where(unscored, np.nan, chosen.astype(object)) if (unscored := np.isnan(margins)).any() else chosen

    @property
    def _first_term(self) -> int:
        """Where `table` starts, counting the intercept as term 0."""
        return int(not self._record.fit_intercept)

    @property
    def _n_parameters(self) -> int:
        slopes = np.count_nonzero(self.coef) if self._record.alpha else self.coef.size - len(self.aliased)
        return int(slopes) + self._record.fit_intercept

    @property
    def _degrees_of_freedom(self) -> int | None:
        """Of design-based errors: the sampling units less the coefficients. None where the normal applies."""
        if self._record.covariance != "design":
            return None
        return (self._record.clusters or self.n_rows) - self._n_parameters

    def _information_criterion(self, price: float) -> float:
        """``price`` is that of each parameter. Survey weights give no true likelihood to set against it."""
        return math.nan if self._record.has_survey_weights else price * self._n_parameters - 2 * self.loglik

    @property
    def _finite_theta(self) -> Array:
        return self._scorer.theta

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer.of(np.r_[self.intercept, self.coef], self._limit, self._encoding, self._record)

    def _request(self, roles: Mapping[str, Any]) -> Request:
        """How to read labelled data. Columns that the fit named play their roles again, where they are present."""
        named = {role: name for role, name in self._record.roles if name and role in roles}
        return replace(self._scorer.request, optional=named, drop_missing=self._record.missing == "drop")

    def _prepare(self, X: Any, roles: Mapping[str, Any]) -> Prepared:
        return prepare_like(
            X, roles, self._request(roles), self._encoding, self.classes, self._record.has_survey_weights
        )


def require_model(model: Any) -> None:
    if not isinstance(model, Model):
        hint = "; pass the estimator's model_" if hasattr(model, "model_") else ""
        raise ValueError(f"model must be a fastlogit.Model, not a {type(model).__name__}{hint}")


def is_event(margins: Array, threshold: float) -> Array:
    require_number("threshold", threshold, 0, 1)
    # Elsewhere compare the very probabilities that the caller sees, so that ties fall the same way.
    return margins >= 0 if threshold == 0.5 else probabilities(margins)[:, 1] >= threshold


def normal_quantile(level: float) -> float:
    """The half-width of a central interval, in standard deviations."""
    from scipy.special import ndtri

    require_number("level", level, 0, 1, inclusive=False)
    return float(-ndtri((1 - level) / 2))


def _quantile(level: float, degrees_of_freedom: int | None) -> float:
    """Student's t has none, and SciPy gives NaN, unless there is a degree of freedom. So for `_p_values`."""
    from scipy.special import stdtrit

    normal = normal_quantile(level)
    return normal if degrees_of_freedom is None else float(-stdtrit(degrees_of_freedom, (1 - level) / 2))


def _p_values(z: Array, degrees_of_freedom: int | None) -> Array:
    from scipy.special import ndtr, stdtr

    return np.asarray(2 * (ndtr(-np.abs(z)) if degrees_of_freedom is None else stdtr(degrees_of_freedom, -np.abs(z))))
