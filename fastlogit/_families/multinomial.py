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
from ..backends.vectors import looked_up
from .family import Derivatives, Family, class_places, require_finite

# With under two rows for each label, the labels name rows and not classes. Under _FEW_ROWS nobody could tell.
_ID_SHARE, _FEW_ROWS = 0.5, 20
_MOST_CLASSES = 8192  # their square matrix then takes 0.5 GB, and a fit several
_MANY_VALUES = 25  # a scale in half points has fewer; more numbers than this may be measurements
_ALONE_SHARE = 0.1  # of the values, found in one row each, as in the tails of a price or a weight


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
        assert labels is not None  # `split_arguments` refuses trials
        if len(found := labels.in_order()) < 2:
            raise ValueError(f"{name} must have two classes or more, but has only one class: {found[0]!r}")
        require_finite(found, name)
        if doubt := doubt_about(labels, name):
            raise ValueError(
                f"{doubt}. Group them into classes; or if they are classes, give them a categorical dtype, "
                f"or name the column with {option('categorical')} if it is in a file"
            )
        if len(found) > _MOST_CLASSES:
            raise ValueError(
                f"{name} has {len(found):,} classes, and even with a penalty their intercepts need a square matrix of "
                f"that size (the limit is {_MOST_CLASSES:,}); merge the rare classes, or group them and fit each group"
            )
        return tuple(found)

    def among(self, classes: tuple[Any, ...], reference: Any, name: str) -> Multinomial:
        if (place := 0 if reference is None else match([plain(reference)], classes)[0]) < 0:
            known = listing(map(repr, classes))
            raise ValueError(f"{flag('reference')} gives {reference!r}, which is not a class of {name}; it has {known}")
        return Multinomial(len(classes), place)

    def outcome_and_weight(self, batch: Batch, classes: tuple[Any, ...]) -> tuple[Array, Array | None]:
        y = batch.roles["y"]
        assert isinstance(y, Factor)
        return looked_up(np.array(class_places(batch, y, classes), np.int32), y.codes), batch.weight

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


def doubt_about(labels: Levels, name: str) -> str | None:
    """Why these labels seem to be no classes, if they do. A categorical dtype vouches for them."""
    found, n_rows = labels.in_order(), labels.rows.total()
    if labels.declared:
        return None
    if len(found) > _MANY_VALUES and not any(isinstance(label, str) for label in found) and _are_measured(labels):
        kind = "looks continuous"
    elif n_rows >= _FEW_ROWS and len(found) > _ID_SHARE * n_rows:
        kind = "looks like an id or a measurement"
    else:
        return None
    values = f"{len(found):,} different values in {counted(n_rows, 'row')} ({listing(map(repr, found), 3)})"
    return f"{name} {kind}: it has {values}"


def _are_measured(labels: Levels) -> bool:
    """Numbers that only code classes have no fractions, and either leave no gaps or are seldom alone."""
    found = labels.in_order()
    if any(label != math.floor(label) for label in found):
        return True
    n_alone = sum(count == 1 for count in labels.rows.values())
    return found[-1] - found[0] >= len(found) and n_alone >= _ALONE_SHARE * len(found)
