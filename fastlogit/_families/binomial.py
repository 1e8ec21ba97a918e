"""Two classes, or events out of trials: `Binary` with any link, and `Binomial` with the logit."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from .._design.dataset import WEIGHT_ROUNDING, Part
from .._errors import counted, listing, option
from .._input.batch import Batch
from .._input.columns import Factor, Levels, match, plain
from ..backends import threads
from ..backends.arrays import CELLS_IN_CACHE, Array
from ..backends.numpy_cpu import loss_and_derivatives
from ..backends.protocol import Descent, Order, Sums
from ..backends.softmax import LARGEST_MARGIN
from ..backends.vectors import DeviceVector
from .family import Family, Words, class_places, require_finite
from .loss import Derivatives, Loss

_LEAST_UNEXPLAINED = 0.55  # classes that are not Gaussian need less of a stretch, so it is capped


class Binary(Family):
    """An outcome is true for an event, or is the share of a row's trials that are events.

    The chance of the event rises with ``eta``, and is even at zero.
    """

    words = Words(
        title="Logistic regression",
        coefficient="term",
        rarest="the rarer outcome",
        if_few_events="use firth=True",
        share="of events",
        other_level=": no contrast with it is finite, so choose a level with both outcomes",
        most_findings=8,
    )
    n_classes = 2

    @property
    def events(self) -> list[int]:
        return [1]

    def classes(self, labels: Levels | None, name: str, positive: Any) -> tuple[Any, Any]:
        """(non-event, event)."""
        if labels is None:
            if positive not in (None, 1):
                raise ValueError(f"{option('positive', positive)} has no meaning with trials, where y counts events")
            return 0, 1
        found = labels.in_order()
        if (positive is None or len(found) != 2) and not labels.declared and are_proportions(found):
            hint = f". If they are only labels, name the event with {option('positive')}" if len(found) == 2 else ""
            raise ValueError(
                f"{name} holds proportions ({listing(found, 3)}), not two classes; "
                f"pass {option('trials')}, with y as the count of events (the proportion times the trials){hint}"
            )
        _require_two(found, name)
        if (event := 1 if positive is None else match([plain(positive)], found)[0]) < 0:
            known = listing(map(repr, found))
            raise ValueError(f"{option('positive', positive)} is not a class of {name}, which has {known}")
        return found[1 - event], found[event]

    def outcome_and_weight(self, batch: Batch, classes: tuple[Any, ...]) -> tuple[Array, Array | None]:
        y, weight, trials = batch.roles["y"], batch.weight_with_trials(), batch.numbers("trials")
        if not isinstance(y, Factor):
            assert trials is not None
            return y / trials, weight
        is_event = np.equal(class_places(batch, y, classes), 1)
        if isinstance(y.codes, DeviceVector):
            return y.codes.looked_up(is_event), weight
        events = np.flatnonzero(is_event).tolist()
        return y.codes == events[0] if len(events) == 1 else np.isin(y.codes, events), weight

    def shares(self, outcome: Array) -> tuple[Array, Array]:
        return ~outcome if outcome.dtype == bool else 1 - outcome, outcome

    def outcome_of(self, places: Array) -> Array:
        return places.astype(bool)

    def may_be_same_outcome(self, ours: Array, theirs: Array, sign: float) -> bool:
        return np.allclose(ours if sign > 0 else ours * [-1, 1] + [1, 0], theirs, rtol=WEIGHT_ROUNDING, atol=0)

    def log_constant(self, outcome: Array, trials: Array) -> Array:
        """The log of the number of orders in which the events could have come."""
        from scipy.special import gammaln

        events = np.rint(outcome * trials)
        return np.asarray(gammaln(trials + 1) - gammaln(events + 1) - gammaln(trials - events + 1))

    def predicted(self, eta: Array, threshold: float) -> Array:
        # Off even odds, compare the very probabilities that the caller sees, so that ties fall the same way.
        return (eta >= 0 if threshold == 0.5 else self.probabilities(eta)[:, 1] >= threshold).view(np.int8)

    def rankings(self, eta: Array) -> Array:
        return eta[:, None]

    def in_the_limit(self, eta: Array, moves: Array, tolerance: float) -> Array:
        return np.where(np.abs(moves) > tolerance, np.copysign(np.inf, moves), eta)

    def is_unsettled(self, moves: Array, others: Array, tolerance: float) -> Array:
        return np.asarray((np.abs(moves[:, 0]) <= tolerance) & (np.abs(others[:, 0]) > tolerance))

    def wald_scale(self, eta: Array) -> Array:
        return eta

    def wald_moves(self, eta: Array, moves: Array) -> Array:
        return moves

    def from_wald_scale(self, values: Array) -> Array:
        return self.risks(values.reshape(1, -1)).reshape(values.shape)

    def describe(self, classes: tuple[Any, ...]) -> str:
        return f"event {classes[1]!r}"

    def describe_events(self, target: str | None, classes: tuple[Any, ...]) -> str:
        if classes == (0, 1):
            return target or "the event"
        return f"{target} = {classes[1]}" if target else str(classes[1])

    def describe_totals(self, class_weights: Sequence[float], in_full: bool = False) -> str:
        return f"with {class_weights[1]:,.10g} events" if in_full else counted(class_weights[1], "event")

    def describe_group(self, classes: tuple[Any, ...], has: Array, weight: float, unit: str) -> str:
        return f"{counted(weight * has[1], 'event')} in {counted(weight, unit)}"

    def facts(
        self, classes: tuple[Any, ...], class_weights: Sequence[float], roles: Mapping[str, Any], is_penalised: bool
    ) -> Iterator[tuple[str, str]]:
        target = roles.get("y") or "y"
        if "trials" in roles:
            yield "Event", f"counted by {target}, out of {roles['trials'] or 'trials'}"
        else:
            yield "Event", f"{target} = {classes[1]!r} (against {classes[0]!r})"

    def event_labels(self, classes: tuple[Any, ...]) -> list[Any]:
        return []


class Binomial(Binary, is_logit=True):
    """``eta`` is the log-odds of the event."""

    name = "binomial"
    max_curvature, max_residual, curvature_rate = 0.25, 1.0, 1.0
    is_canonical, log_odds_scale = True, 1.0

    def loss(self, part: Part) -> Loss:
        return LogitLoss(part)

    def derivatives(self, eta: Array, outcome: Array) -> Derivatives:
        return Derivatives(*loss_and_derivatives(eta, outcome))

    def curvatures(self, eta: Array, outcome: Array) -> Array:
        odds_against = np.exp(-np.minimum(np.abs(eta), LARGEST_MARGIN))
        return np.asarray(odds_against / np.square(1.0 + odds_against))

    def null_intercept(self, class_weights: Array) -> float:
        return math.log(class_weights[1] / class_weights[0])

    def constant_loss(self, eta: float, class_weights: Array) -> float:
        (others, events), shared = class_weights.tolist(), math.log1p(math.exp(-abs(eta)))
        return float(others * (shared + max(eta, 0)) + events * (shared + max(-eta, 0)))

    def first_stretch(self, explained: float) -> float:
        """That step is least squares. For Gaussian classes it goes ``1 - explained`` of the way to the optimum."""
        return 1 / max(_LEAST_UNEXPLAINED, 1 - explained)

    def log_probabilities(self, eta: Array) -> Array:
        shared = np.log1p(np.exp(-np.abs(eta)))
        return np.column_stack([np.minimum(-eta, 0) - shared, np.minimum(eta, 0) - shared])

    def probabilities(self, eta: Array) -> Array:
        """Each to full relative precision."""
        both = np.empty((eta.size, 2))

        def fill(run: slice) -> None:
            odds = np.exp(eta[run])
            np.divide(1.0, 1.0 + odds, out=both[run, 0])
            np.divide(1.0, 1.0 + 1.0 / odds, out=both[run, 1])

        threads.in_runs(fill, eta.size, CELLS_IN_CACHE // 2)
        return both

    def firth_residuals(self, eta: Array) -> tuple[Array, Array]:
        """Half of the added observations are events (Heinze and Schemper 2002)."""
        _, residual, curvature = loss_and_derivatives(eta, np.full(eta.size, 0.5))
        return residual, 0.5 - curvature  # (p² + (1 - p)²) / 2

    def risks(self, eta: Array) -> Array:
        odds_against = np.exp(-eta)
        odds_against += 1
        return np.reciprocal(odds_against, out=odds_against)

    def jacobian(self, eta: Array, risks: Array) -> Array:
        return np.multiply(rest := 1 - risks, risks, out=rest)[:, None]

    def slope_jacobian(self, eta: Array, risks: Array, rates: Array) -> Array:
        return np.asarray(self.jacobian(eta, risks) * ((1 - 2 * risks) * rates))


BINOMIAL = Binomial()


class LogitLoss(Loss):
    """Every backend has a kernel for it, which reads the rows once."""

    def _sums(self, theta: Array, order: Order) -> Sums:
        return self.part.backend.evaluate(theta, self.part.dense_centre, order)

    def descend(self, theta: Array, descent: Descent, epochs: int) -> tuple[Array, Array]:
        return self.part.backend.descend(theta, descent, epochs)

    def residuals(self, theta: Array) -> Array:
        if (card := self.part.card) is None:
            return super().residuals(theta)
        return cast(Array, card.residuals(theta, self.part.dense_centre))


def are_proportions(labels: list[Any]) -> bool:
    """Whether all are numbers from 0 to 1, and some lie between. Codes such as -0.5 and 0.5 are labels."""
    in_range = all(not isinstance(label, str) and 0 <= label <= 1 for label in labels)
    return in_range and any(0 < label < 1 for label in labels)


def _require_two(labels: list[Any], name: str) -> None:
    if len(labels) != 2:
        hint = f"; for more, pass {option('family', 'multinomial')}" if len(labels) > 2 else ""
        if hint and not isinstance(labels[-1], str):
            hint += f", or if it counts events, pass {option('trials')}"
        classes = "only one class" if len(labels) == 1 else f"{len(labels):,} classes"
        raise ValueError(f"{name} must have two classes, but has {classes}: {listing(map(repr, labels))}{hint}")
    require_finite(labels, name)
