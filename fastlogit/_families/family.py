"""`Family`: a whole likelihood. Solvers, statistics and reports ask it, and never which model they have.

A family comes in four pieces. It is itself the part that needs no design: the classes, the probabilities and the words
of the report. Its `Layout` names the coefficients, its `Loss` sums over rows, and its `Comparisons` show separation.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from .._design.dataset import Costs, Part
from .._design.free import Free
from .._design.terms import Terms
from .._errors import flag, keyword, listing
from .._input.batch import Batch
from .._input.columns import Factor, Levels, match
from ..backends.arrays import Array
from ..backends.caching import cached_property
from .layout import Layout
from .loss import Comparisons, Derivatives, Loss

_FOR_THE_LOGIT = dict.fromkeys(["firth", "fixed effects"], "it is worked out for the logit only")


class Words(NamedTuple):
    """What reports and messages say of a family."""

    title: str
    coefficient: str  # what one is called
    rarest: str  # the class with the fewest rows
    if_few_events: str  # the advice for when that has too few
    share: str  # follows "Observed share" in a calibration plot
    other_level: str  # follows the name of a reference level that lacks some class
    most_findings: int  # of separation in one warning, which should still be read


class Family(ABC):
    """Its loss must be convex. ``eta`` holds linear predictors, with a row's in the family's `shape`."""

    name: ClassVar[str]  # as `fit` and the model file have it
    words: ClassVar[Words]
    #: Options of `fit` that it cannot take, each with the reason. All but the logit also get `_FOR_THE_LOGIT`.
    refuses: ClassVar[Mapping[str, str]] = {}
    #: No row's curvature is greater, nor its residual greater in size.
    max_curvature: ClassVar[float]
    max_residual: ClassVar[float] = math.inf
    #: How fast the logarithm of a curvature can change with ``eta``. See `Loss.curvature_change`.
    curvature_rate: ClassVar[float] = math.inf
    #: Whether rows with the same ``eta`` have the same curvature, whatever their outcomes.
    is_canonical: ClassVar[bool] = False
    #: What makes a coefficient the logarithm of an odds ratio. NaN if it is none.
    log_odds_scale: ClassVar[float] = math.nan

    #: Of the Hessian's diagonal. A smaller pivot would leave a sandwich's near-zero variance under half its digits.
    least_pivot: ClassVar[float] = 1e-8

    n_classes: int
    reference: int | None = None  # the class that the others are measured against, if the caller may choose one

    def __init_subclass__(cls, is_logit: bool = False) -> None:
        cls.refuses = {} if is_logit else {**_FOR_THE_LOGIT, **cls.refuses}

    @property
    def shape(self) -> tuple[int, ...]:
        """Of a row's linear predictors."""
        return ()

    @cached_property
    def n_predictors(self) -> int:
        return math.prod(self.shape)

    def layout(self, terms: Terms, classes: tuple[Any, ...]) -> Layout:
        return Layout(terms, classes)

    def loss(self, part: Part) -> Loss:
        return Loss(part)

    def comparisons(self, part: Part) -> Comparisons:
        return Comparisons(part)

    # The outcome

    @abstractmethod
    def classes(self, labels: Levels | None, name: str, positive: Any) -> tuple[Any, ...]:
        """The classes, in order. ``labels`` is None where ``y`` holds counts; ``name`` is what errors call ``y``."""

    def among(self, classes: tuple[Any, ...], reference: Any, name: str) -> Family:
        """The family for these classes, given the label that the caller chose as the ``reference``, or None."""
        if reference is not None:
            raise ValueError(f"{flag('reference')} is for many classes; name the event of {name} by {flag('positive')}")
        return self

    def reference_class(self, classes: tuple[Any, ...]) -> Any:
        return None if self.reference is None else classes[self.reference]

    @property
    def events(self) -> list[int]:
        """The places of the classes whose probabilities are reported."""
        return list(range(self.n_classes))

    @abstractmethod
    def outcome_and_weight(self, batch: Batch, classes: tuple[Any, ...]) -> tuple[Array, Array | None]:
        """``y`` in the coding that the other methods take, and the rows' weights with any trials multiplied in."""

    def outcome_of(self, places: Array) -> Array:
        """The same coding, from the place of each row's class."""
        return places.astype(np.int32)

    @abstractmethod
    def shares(self, outcome: Array) -> Sequence[Array]:
        """For each class, the share of each row that is in it."""

    def class_totals(self, outcome: Array, weight: Array | None) -> tuple[Array, Array]:
        """The weight in each class, and the rows that have any."""
        shares = self.shares(outcome)
        if weight is None:
            rows = np.array([np.count_nonzero(share) for share in shares])
            return rows.astype(np.float64), rows
        weighty, weights = weight > 0, np.array([np.einsum("i,i", weight, share) for share in shares])
        return weights, np.array([np.count_nonzero(np.logical_and(weighty, share)) for share in shares])

    def may_be_same_outcome(self, ours: Array, theirs: Array, sign: float) -> bool:
        """Whether two fits' (outcome, weight) rows could agree, if one's ``eta`` is the other's times the sign."""
        return True

    # The likelihood

    @abstractmethod
    def derivatives(self, eta: Array, outcome: Array) -> Derivatives: ...

    def curvatures(self, eta: Array, outcome: Array) -> Array:
        """The last of the `derivatives`, which a family may have a quicker way to."""
        return self.derivatives(eta, outcome).curvature

    @abstractmethod
    def null_intercept(self, class_weights: Array) -> Any:
        """The best ``eta`` for all rows alike, given the total weight of each class."""

    def constant_loss(self, eta: Any, class_weights: Array) -> float:
        """The summed loss where all rows have this ``eta``."""
        return float(-self.log_probabilities(np.full((1, *self.shape), eta))[0] @ class_weights)

    def first_stretch(self, explained: float) -> float:
        """How far to stretch Newton's step from the null fit, given the share of variance that it explains."""
        return 1.0

    def log_constant(self, outcome: Array, trials: Array) -> Array | float:
        """For rows of several trials, the part of the log-likelihood that the loss leaves out."""
        return 0.0

    def relative(self, values: Array, axis: int, weights: Array | None = None) -> Array:
        """Values for each linear predictor along an axis, less any part that changes no probability."""
        return values

    def hessian_cost(self, costs: Costs, free: Free) -> float:
        """Of summing the Hessian of these coefficients, in reads of a dense cell."""
        return costs.gram

    def pass_cost(self, costs: Costs) -> float:
        """Of summing the gradient, in the same unit."""
        return costs.reading

    # Predictions

    @abstractmethod
    def log_probabilities(self, eta: Array) -> Array:
        """A column for each class."""

    def probabilities(self, eta: Array) -> Array:
        return np.asarray(np.exp(self.log_probabilities(eta)))

    @abstractmethod
    def predicted(self, eta: Array, threshold: float) -> Array:
        """The place of each row's predicted class."""

    @abstractmethod
    def rankings(self, eta: Array) -> Array:
        """For each of the `events`, a column that ranks the rows even where its probability rounds to 0 or 1."""

    @abstractmethod
    def in_the_limit(self, eta: Array, moves: Array, tolerance: float) -> Array:
        """``eta + t * moves`` as t grows. A move within the tolerance is none."""

    @abstractmethod
    def is_unsettled(self, moves: Array, others: Array, tolerance: float) -> Array:
        """A mask of the rows whose probabilities in that limit the other moves change. Both are (rows, predictors)."""

    # Derivatives of the probabilities of the `events`, for effects and limits. Here ``eta`` is (predictors, rows).

    def risks(self, eta: Array) -> Array:
        """(events, rows)."""
        return self.probabilities(eta.T.reshape(-1, *self.shape)).T[self.events]

    @abstractmethod
    def jacobian(self, eta: Array, risks: Array) -> Array:
        """The derivatives of the `risks` by ``eta``: (events, predictors, rows)."""

    @abstractmethod
    def slope_jacobian(self, eta: Array, risks: Array, rates: Array) -> Array:
        """The same for the slopes of the risks, where ``eta`` changes at these rates."""

    @abstractmethod
    def wald_scale(self, eta: Array) -> Array:
        """Each risk on a scale where Wald limits suit it. Here and in the next, the rows come first."""

    @abstractmethod
    def wald_moves(self, eta: Array, moves: Array) -> Array:
        """How far some moves of ``eta``, which are (rows, predictors, moves), take each risk on that scale."""

    @abstractmethod
    def from_wald_scale(self, values: Array) -> Array:
        """Back to risks."""

    # The report

    @abstractmethod
    def describe(self, classes: tuple[Any, ...]) -> str:
        """In a few words, as in "3 classes"."""

    @abstractmethod
    def describe_events(self, target: str | None, classes: tuple[Any, ...]) -> str:
        """What the `risks` are the probability of. ``target`` is the name of the outcome's column."""

    @abstractmethod
    def describe_totals(self, class_weights: Sequence[float], in_full: bool = False) -> str:
        """As in "12 events". In full it follows a count of rows, as in "with 12 events"."""

    @abstractmethod
    def describe_group(self, classes: tuple[Any, ...], has: Array, weight: float, unit: str) -> str:
        """What some separated rows have, as in "0 events in 3 rows". ``has`` is a mask of their classes."""

    @abstractmethod
    def facts(
        self, classes: tuple[Any, ...], class_weights: Sequence[float], roles: Mapping[str, Any], is_penalised: bool
    ) -> Iterator[tuple[str, str]]:
        """The summary's lines about the outcome, each with its label."""

    def event_labels(self, classes: tuple[Any, ...]) -> list[Any]:
        """What tells the `events` apart in a table or a legend. Empty if there is only one."""
        return list(classes)

    def remedy(self, spell: Callable[..., str] = keyword) -> str:
        """What gives finite estimates under separation."""
        return "a penalty" if "firth" in self.refuses else f"{spell('firth', True)} or a penalty"


def class_places(batch: Batch, y: Factor, classes: tuple[Any, ...]) -> list[int]:
    """The place of each of y's levels among the classes. One that no row has may be -1."""
    places = match(y.levels, classes)
    unmatched = (level for level, place in zip(y.levels, places, strict=True) if place < 0)
    if unseen := [level for level in unmatched if y.is_level(level).any()]:
        found, known = listing(map(repr, unseen)), listing(map(repr, classes))
        raise ValueError(f"{batch.describe('y')} has {found}, but the model's classes are ({known})")
    return places


def require_finite(labels: list[Any], name: str) -> None:
    if any(isinstance(label, float) and not math.isfinite(label) for label in labels):
        raise ValueError(f"{name} has an infinite value among its labels: {listing(labels)}")
