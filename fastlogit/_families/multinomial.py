"""Any number of classes, with the softmax link: ``eta`` has a column for each, and only their differences count."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._errors import counted, flag, listing, option
from .._input.batch import Batch
from .._input.columns import Factor, match, plain
from .._input.levels import Levels
from ..backends.arrays import Array
from ..backends.softmax import Softmax
from .family import Derivatives, Family, class_places, require_finite

# With under two rows for each label, the labels name rows and not classes. Under _FEW_ROWS nobody could tell.
_ID_SHARE, _FEW_ROWS = 0.5, 20
_MANY_VALUES = 25  # a scale in half points has fewer; more numbers than this, with fractions, are measurements


@dataclass(frozen=True)
class Multinomial(Family):
    """An outcome is the place of a row's class. A linear predictor of minus infinity rules its class out."""

    depth: int = 2
    reference: int = 0  # the class whose unpenalised coefficients are held at zero

    name = "multinomial"
    max_curvature = 0.5

    @property
    def max_residual(self) -> float:
        return 1.0

    def classes(self, labels: Levels | None, name: str, positive: Any) -> tuple[Any, ...]:
        assert labels is not None  # `Options` refuses trials
        if len(found := labels.in_order()) < 2:
            raise ValueError(f"{name} must have two classes or more, but has only one class: {found[0]!r}")
        require_finite(found, name)
        if not labels.declared:
            _require_classes(found, labels.rows.total(), name)
        return tuple(found)

    def among(self, classes: tuple[Any, ...], reference: Any, name: str) -> Multinomial:
        if (place := 0 if reference is None else match([plain(reference)], classes)[0]) < 0:
            known = listing(map(repr, classes))
            raise ValueError(f"{flag('reference')} gives {reference!r}, which is not a class of {name}; it has {known}")
        return Multinomial(len(classes), place)

    def outcome_and_weight(self, batch: Batch, classes: tuple[Any, ...]) -> tuple[Array, Array | None]:
        y = batch.roles["y"]
        assert isinstance(y, Factor)
        return np.array(class_places(batch, y, classes), np.int32)[y.codes], batch.numbers("sample_weight")

    def shares(self, outcome: Array) -> list[Array]:
        return [outcome == place for place in range(self.depth)]

    def class_totals(self, outcome: Array, weight: Array | None) -> tuple[Array, Array]:
        rows = np.bincount(outcome if weight is None else outcome[weight > 0], minlength=self.depth)
        return rows.astype(np.float64) if weight is None else np.bincount(outcome, weight, self.depth), rows

    def derivatives(self, eta: Array, outcome: Array) -> Derivatives:
        """The curvatures are the diagonal of each row's Hessian."""
        softmax = Softmax.of(eta)
        return Derivatives(*softmax.loss_and_residuals(outcome), softmax.curvatures())

    def null_intercept(self, class_weights: Array) -> Array:
        return np.asarray(np.log(class_weights / class_weights[self.reference]))

    def constant_loss(self, eta: Any, class_weights: Array) -> float:
        return float(-self.log_probabilities(np.full((1, self.depth), eta))[0] @ class_weights)

    def log_probabilities(self, eta: Array) -> Array:
        softmax = Softmax.of(eta)
        return np.ascontiguousarray(softmax.behind - np.log1p(softmax.rest))

    def probabilities(self, eta: Array) -> Array:
        odds = np.exp(eta - eta.max(axis=1, keepdims=True))
        return np.divide(odds, odds.sum(axis=1, keepdims=True), out=odds)

    def predicted(self, eta: Array, threshold: float) -> Array:
        if threshold != 0.5:
            raise ValueError(
                f"{flag('threshold')} is for a binomial model; a multinomial one takes the likeliest class"
            )
        return np.asarray(eta.argmax(axis=1))


def _require_classes(labels: list[Any], n_rows: int, name: str) -> None:
    has_fractions = any(isinstance(label, float) and label != math.floor(label) for label in labels)
    is_sparse = n_rows >= _FEW_ROWS and len(labels) > _ID_SHARE * n_rows
    if is_sparse or (has_fractions and len(labels) > _MANY_VALUES):
        raise ValueError(
            f"{name} {'looks continuous' if has_fractions else 'looks like an id or a measurement'}: it has "
            f"{len(labels):,} different values in {counted(n_rows, 'row')} ({listing(map(repr, labels), 3)}). "
            "Group them into classes; or if they are classes, give them a categorical dtype, "
            f"or name the column with {option('categorical')} if it is in a file"
        )
