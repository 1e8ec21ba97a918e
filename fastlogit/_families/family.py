"""`Family`: all that solvers and statistics may know about the outcome."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._input.batch import Batch
from .._input.levels import Levels
from ..backends.arrays import Array


class Derivatives(NamedTuple):
    """Each row's loss, and its first two derivatives by the linear predictor ``eta``."""

    loss: Array
    residual: Array  # fitted less observed, as a gradient has it
    curvature: Array


class Family(ABC):
    """An exponential family with its canonical link, so that the Hessian is Fisher's information.

    Its curvature must be bounded, and may change at most e-fold when ``eta`` moves by 1. That is generalised
    self-concordance (Bach 2010), on which the stopping rule rests. The probit and the complementary log-log lack it.
    """

    #: No row's curvature is greater.
    max_curvature: float

    @property
    def max_residual(self) -> float:
        """No row's residual is greater in size."""
        return math.inf

    @property
    def is_fused(self) -> bool:
        """Whether `Backend.evaluate` computes this loss. If not, a pass is put together from `derivatives`."""
        return False

    @abstractmethod
    def classes(self, labels: Levels | None, name: str, positive: Any) -> tuple[Any, ...]:
        """The classes, in order. ``labels`` is None where ``y`` holds counts; ``name`` is what errors call ``y``."""

    @abstractmethod
    def outcome_and_weight(self, batch: Batch, classes: tuple[Any, ...]) -> tuple[Array, Array | None]:
        """``y`` in the coding that the other methods take, and the rows' weights with any trials multiplied in."""

    @abstractmethod
    def shares(self, outcome: Array) -> Sequence[Array]:
        """For each class, the share of each row that is in it."""

    @abstractmethod
    def derivatives(self, eta: Array, outcome: Array) -> Derivatives: ...

    @abstractmethod
    def null_intercept(self, class_weights: Array) -> float:
        """The best ``eta`` for all rows alike, given the total weight of each class."""

    @abstractmethod
    def constant_loss(self, eta: float, class_weights: Array) -> float:
        """The summed loss where all rows have this ``eta``."""

    @abstractmethod
    def sides(self, outcome: Array) -> tuple[Array, Array]:
        """Masks of the rows on the low side and on the high side, for the check for separation.

        A low row's loss grows without limit as ``eta`` rises, as a non-event's does. A row may be on both sides.
        """

    @abstractmethod
    def log_probabilities(self, eta: Array) -> Array:
        """A column for each class; and so for `probabilities`."""

    @abstractmethod
    def probabilities(self, eta: Array) -> Array: ...

    @abstractmethod
    def predicted(self, eta: Array, threshold: float) -> Array:
        """The place of each row's predicted class."""

    @abstractmethod
    def firth_residuals(self, eta: Array) -> tuple[Array, Array]:
        """The mean and the mean square of the residuals of the observations that Firth's method adds to each row."""

    @abstractmethod
    def describe_side(self, is_high: bool, weight: float, unit: str) -> str:
        """What a separated group of rows has, as in "0 events in 3 rows"."""

    def log_constant(self, outcome: Array, trials: Array) -> Array | float:
        """For rows of several trials, the part of the log-likelihood that the loss leaves out."""
        return 0.0

    def first_step_length(self, explained: float) -> float:
        """How far to stretch the Newton step from the null fit, given the share of variance that it explains."""
        return 1.0
