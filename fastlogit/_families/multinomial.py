"""Any number of classes, with the softmax link: ``eta`` has a column for each, and only their differences count."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, ClassVar

import numpy as np

from .._design.dataset import Costs, Part
from .._design.free import Free
from .._design.terms import Terms
from .._errors import counted, flag, listing, option
from .._input.batch import Batch
from .._input.columns import Factor, Levels, match, plain
from ..backends.arrays import Array
from ..backends.softmax import Softmax
from ..backends.vectors import looked_up
from .binomial import BINOMIAL
from .family import Family, Words, class_places, require_finite
from .layout import Layout
from .loss import Comparisons, Derivatives
from .softmax import ClassComparisons, CudaSoftmaxLoss, SoftmaxLoss, route_costs

# With under two rows for each label, the labels name rows and not classes. Under _FEW_ROWS nobody could tell.
_ID_SHARE, _FEW_ROWS = 0.5, 20
_MOST_CLASSES = 8192  # their square matrix then takes 0.5 GB, and a fit several
_MOST_NAMED = 4  # classes in a warning, or coefficients, whose names are long
_MOST_LISTED = 8  # classes, whose sizes fit on a line or so
_CLASSES_PER_READ = 5  # a kernel works through so many in the time that it takes to read a cell
_CLASS_COST = 4  # of each class's exponential, in reads of a dense cell
_MANY_VALUES = 25  # a scale in half points has fewer; more numbers than this may be measurements
_ALONE_SHARE = 0.1  # of the values, found in one row each, as in the tails of a price or a weight


@dataclass(frozen=True)
class Multinomial(Family):
    """An outcome is the place of a row's class. A linear predictor of minus infinity rules its class out."""

    n_classes: int = 2
    reference: int = 0  # the class whose unpenalised coefficients are held at zero

    name = "multinomial"
    words = Words(
        title="Multinomial logistic regression",
        coefficient="coefficient",
        rarest="the rarest class",
        if_few_events="merge rare classes, or use a penalty",
        share="in the class",
        other_level=". If another level has every class, choose that",
        most_findings=5,  # they are long, and each says little
    )
    refuses: ClassVar[Mapping[str, str]] = {
        "offset": "one number cannot say which class's odds a row's offset moves",
        "trials": "give each class's count a row of its own, with the count as its weight",
        "positive": "no class is the event, though one can be made the reference",
        "firth": "Firth's method is offered for two classes only. A small ridge penalty also gives finite estimates",
        "fixed effects": "they are offered for two classes only",
    }
    max_curvature, max_residual, curvature_rate = 0.5, 1.0, 1.0
    is_canonical, log_odds_scale = True, 1.0
    least_pivot = 1e-5  # the scores are formed row by row anyway, so whitening them costs little

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.n_classes,)

    def layout(self, terms: Terms, classes: tuple[Any, ...]) -> Layout:
        return ClassLayout(terms, classes, self.reference)

    def loss(self, part: Part) -> SoftmaxLoss:
        return SoftmaxLoss(part) if part.card is None else CudaSoftmaxLoss(part, part.card)

    def comparisons(self, part: Part) -> Comparisons:
        return ClassComparisons(part)

    def classes(self, labels: Levels | None, name: str, positive: Any) -> tuple[Any, ...]:
        assert labels is not None  # as trials are refused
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
        return [outcome == place for place in range(self.n_classes)]

    def class_totals(self, outcome: Array, weight: Array | None) -> tuple[Array, Array]:
        rows = np.bincount(outcome if weight is None else outcome[weight > 0], minlength=self.n_classes)
        return rows.astype(np.float64) if weight is None else np.bincount(outcome, weight, self.n_classes), rows

    def derivatives(self, eta: Array, outcome: Array) -> Derivatives:
        """The curvatures are the diagonal of each row's Hessian."""
        softmax = Softmax.of(eta)
        return Derivatives(*softmax.loss_and_residuals(outcome), softmax.curvatures())

    def null_intercept(self, class_weights: Array) -> Array:
        return np.asarray(np.log(class_weights / class_weights[self.reference]))

    def relative(self, values: Array, axis: int, weights: Array | None = None) -> Array:
        return np.asarray(values - np.average(values, axis, weights, keepdims=True))

    def hessian_cost(self, costs: Costs, free: Free) -> float:
        return self.pass_cost(costs) + min(route_costs(costs, free))

    def pass_cost(self, costs: Costs) -> float:
        return costs.reading * (1 + self.n_classes / _CLASSES_PER_READ) + _CLASS_COST * self.n_classes * costs.of_rows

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

    def rankings(self, eta: Array) -> Array:
        return self.log_probabilities(eta)

    def in_the_limit(self, eta: Array, moves: Array, tolerance: float) -> Array:
        """Classes that fall behind are ruled out."""
        return np.where(moves < moves.max(axis=1, keepdims=True) - tolerance, -np.inf, eta)

    def is_unsettled(self, moves: Array, others: Array, tolerance: float) -> Array:
        is_apart = np.abs(others - np.take_along_axis(others, moves.argmax(axis=1, keepdims=True), 1)) > tolerance
        return np.asarray((is_apart & (moves >= moves.max(axis=1, keepdims=True) - tolerance)).any(axis=1))

    def risks(self, eta: Array) -> Array:
        return self.probabilities(eta.T).T

    def jacobian(self, eta: Array, risks: Array) -> Array:
        jacobian: Array = np.eye(self.n_classes)[:, :, None] - risks
        jacobian *= risks[:, None]
        return jacobian

    def slope_jacobian(self, eta: Array, risks: Array, rates: Array) -> Array:
        slopes = risks * (rates - (risks * rates).sum(axis=0))
        return np.asarray(slopes[:, None] * (np.eye(self.n_classes)[:, :, None] - risks) - risks[:, None] * slopes)

    def wald_scale(self, eta: Array) -> Array:
        return Softmax.of(eta).against_the_rest()

    def wald_moves(self, eta: Array, moves: Array) -> Array:
        own_moves = moves.copy()
        for own in range(self.n_classes):
            rivals = self.probabilities(np.where(np.arange(self.n_classes) == own, -np.inf, eta))
            own_moves[:, own] -= np.einsum("ik,ikr->ir", rivals, moves)
        return own_moves

    def from_wald_scale(self, values: Array) -> Array:
        return BINOMIAL.from_wald_scale(values)

    def describe(self, classes: tuple[Any, ...]) -> str:
        return f"{self.n_classes:,} classes"

    def describe_events(self, target: str | None, classes: tuple[Any, ...]) -> str:
        return "each class"

    def describe_totals(self, class_weights: Sequence[float], in_full: bool = False) -> str:
        return f"in classes of {listing(f'{size:,.10g}' for size in class_weights)}" if in_full else self.describe(())

    def describe_group(self, classes: tuple[Any, ...], has: Array, weight: float, unit: str) -> str:
        word, named = ("only", has) if 2 * has.sum() <= has.size else ("no", ~has)
        return f"{word} {name_classes(classes, named)} in {counted(weight, unit)}"

    def facts(
        self, classes: tuple[Any, ...], class_weights: Sequence[float], roles: Mapping[str, Any], is_penalised: bool
    ) -> Iterator[tuple[str, str]]:
        sizes = (f"{label!r} ({size:,.10g})" for label, size in zip(classes, class_weights, strict=True))
        yield "Classes", f"{roles.get('y') or 'y'} = {listing(sizes, _MOST_LISTED)}"
        scope = " for the odds ratios; under a penalty every class has coefficients" if is_penalised else ""
        yield "Reference class", repr(classes[self.reference]) + scope


@dataclass(frozen=True)
class ClassLayout(Layout):
    """The caller sees a row for each class. ``theta`` runs through the classes column by column, as kernels read it.

    Only differences between classes count. So where no penalty settles a column, its reference class is held at zero.
    """

    reference: int

    def to_caller(self, theta: Array) -> Array:
        return np.ascontiguousarray(self._by_class(theta)[self.terms.columns].T)

    @property
    def n_rivals(self) -> int:
        return len(self.classes) - 1

    @property
    def has_references(self) -> bool:
        return True

    def free(self, fit_intercept: bool, multipliers: Array | None = None) -> Free:
        is_free = np.ones((1 + self.terms.size, len(self.classes)), bool)
        is_free[:, self.reference] = multipliers is not None and multipliers > 0
        is_free[0] &= fit_intercept
        indices = np.flatnonzero(is_free)
        return Free(indices, len(is_free), self.terms.precedence[indices // len(self.classes)], len(self.classes))

    def listed(self, fit_intercept: bool, is_penalised: bool) -> Array:
        is_listed = np.tile(super().listed(fit_intercept, is_penalised), (len(self.classes), 1))
        is_listed[self.reference] &= is_penalised
        return is_listed

    def as_free(self, theta: Array, multipliers: Array | None) -> Array:
        theta, is_held = self._by_class(theta), True if multipliers is None else multipliers[:, None] == 0
        return np.asarray(theta - theta[:, [self.reference]] * is_held).ravel()

    def balanced(self, theta: Array, multipliers: Array, signs: Array, is_lasso: bool) -> Array:
        """Finite terms with no penalty sum to zero.

        A lasso leaves a choice among an even number of classes, and the lower of the two middle ones is then zero.
        """
        theta, is_loose = self._by_class(theta), (multipliers == 0) & ~self._by_class(signs).any(axis=1)
        theta[is_loose] -= theta[is_loose].mean(axis=1, keepdims=True)
        if is_lasso:
            crowded = (multipliers > 0) & (2 * np.count_nonzero(theta, axis=1) >= theta.shape[1])
            theta[crowded] -= np.quantile(theta[crowded], 0.5, axis=1, method="lower", keepdims=True)
        return theta.ravel()

    def against_reference(self, coefficients: Array) -> Array:
        return np.asarray(coefficients - coefficients[..., [self.reference], :])

    def name(self, row: int, term: str) -> str:
        return f"{self.classes[row]}: {term}"

    def named(self, mask: Array) -> tuple[str, ...]:
        by_class = enumerate(self._by_class(mask).T) if mask.any() else ()
        return tuple(self.name(row, term) for row, own in by_class for term in self.terms.named(own))

    def labels(self, is_shown: Array) -> dict[str, list[Any]]:
        return {"class": [self.classes[row] for row in np.nonzero(is_shown)[0].tolist()]}

    def headings(self) -> dict[int, str]:
        against = self.classes[self.reference]
        return {row: f"{label} against {against}" for row, label in enumerate(self.classes) if row != self.reference}

    def describe_infinite(self, free: Free, signs: Array, term: str) -> str:
        """A class with several terms, all infinite, is named in place of them."""
        is_infinite, n_terms = self._by_class(signs) != 0, np.bincount(free.classes, minlength=free.n_predictors)
        is_whole = (is_infinite.sum(axis=0) == n_terms) & (n_terms > 1)
        whole = f"any {term} of {name_classes(self.classes, is_whole)}" if is_whole.any() else ""
        others = listing(self.named((is_infinite & ~is_whole).ravel()), _MOST_NAMED)
        return ", or for ".join(filter(None, [whole, others]))

    def describe_signs(self, undetermined: tuple[str, ...], n_infinite: int) -> str:
        if len(undetermined) <= _MOST_NAMED:
            return super().describe_signs(undetermined, n_infinite)
        which = "their signs" if len(undetermined) == n_infinite else f"{len(undetermined):,} of their signs"
        return f"Even {which} are undetermined."

    def _by_class(self, theta: Array) -> Array:
        return theta.reshape(-1, len(self.classes))


def name_classes(classes: tuple[Any, ...], mask: Array) -> str:
    labels = listing(map(repr, compress(classes, mask)), _MOST_NAMED)
    return f"class {labels}" if mask.sum() == 1 else f"classes {labels}"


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
