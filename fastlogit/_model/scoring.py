"""From new rows to their linear predictors. Every prediction, by a model or an estimator, comes through here."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .. import backends
from .._design.encoding import Encoded, Unseen, completed, describe_unseen, encode
from .._design.terms import Terms, unpenalised_factors
from .._errors import counted, flag, listing, option, warn
from .._families.family import Family
from .._input.batch import Batch, Faults, Request, fault_error, read_batch
from .._input.dask_order import in_fixed_order
from .._input.sources import map_once, split_roles
from .._options import require_choice
from ..backends.arrays import Array
from ..backends.blocks import Codes
from ..backends.rows import Design, Rows
from .record import FixedEffects, Indeterminacy, Limit, Record

# The share of a sum's terms that rounding may leave of it: for a row in float64 as it is computed, and for one in
# float32 as it was stored.
_ROUNDING, _ROUNDING_OF_FLOAT32 = 1e-10, 2e-7


class Scores(NamedTuple):
    eta: Array
    unseen: Unseen
    faults: Faults
    undetermined: int = 0  # the rows whose prediction would depend on the coding


def _to_score_the_rest(name: str) -> str:
    return f"pass {option(name, 'nan')} to score the other rows"


@dataclass(frozen=True)
class Scorer:
    family: Family
    terms: Terms
    request: Request
    record: Record
    theta: Array  # finite, in the design's order, and with a column for each class if they have their own
    direction: Array | None = None  # see `Limit`
    tolerance: float = 0.0
    adds_offset: bool = True
    indeterminacy: Indeterminacy | None = None
    aliased: tuple[str, ...] = ()  # for messages
    #: If levels' effects are infinite both ways: their `direction`, and zero for the other levels.
    pulls: Array | None = None
    #: Side by side, a `Limit`'s direction, mix and any exclusions. None if separation leaves no prediction unsettled.
    probes: Array | None = None

    def __post_init__(self) -> None:
        for array in (self.theta, self.direction):
            if array is not None:
                array.flags.writeable = False  # a model is immutable

    @classmethod
    def of(cls, family: Family, coefficients: Array, terms: Terms, record: Record, limit: Limit | None) -> Scorer:
        offsets = {role: name for role, name in record.roles if role == "offset"}
        request = Request(
            optional={role: name for role, name in offsets.items() if name},
            features=terms.predictors,
            categorical=terms.categorical,
            required=tuple(offsets),
        )
        theta = terms.to_design(coefficients if limit is None else limit.finite)
        direction = None if limit is None else terms.to_design(limit.direction)
        return cls(family, terms, request, record, theta, direction).probing(limit)

    def probing(self, limit: Limit | None) -> Scorer:
        """One that also finds the rows which this separation leaves unsettled."""
        if limit is None:
            return self
        if limit.mix is None:
            return replace(self, tolerance=limit.tolerance)
        vectors = limit.direction, limit.mix, limit.exclusions
        probes = [self.terms.to_design(one) for one in vectors if one is not None]
        return replace(self, tolerance=limit.tolerance, probes=np.column_stack(probes))

    @property
    def may_withhold(self) -> bool:
        return any(one is not None for one in (self.indeterminacy, self.pulls, self.probes))

    def absorbing(self, effects: FixedEffects) -> Scorer:
        """A level with no finite effect leaves a row's score NaN, unless the direction settles it."""
        theta = np.r_[self.theta, np.where(np.isfinite(effects.values), effects.values, np.nan)]
        if effects.direction is None:
            return replace(self, theta=theta)
        direction = np.r_[np.zeros(self.theta.size) if self.direction is None else self.direction, effects.direction]
        pulls = effects.direction * np.isinf(effects.values)
        can_clash = len(self.terms.absorbed) > 1 and pulls.min() < 0 < pulls.max()
        probes = None if effects.mix is None else np.column_stack([direction, self._to_design(effects.mix)])
        scorer = replace(self, theta=theta, direction=direction, tolerance=effects.tolerance, probes=probes)
        return replace(scorer, pulls=pulls) if can_clash else scorer

    def _to_design(self, values: Array) -> Array:
        """A vector from the caller's order, in which any absorbed levels come last."""
        width = 1 + self.terms.size
        return np.asarray(np.r_[self.terms.to_design(values[:width]), values[width:]])

    def forgives(self, levels: Unseen) -> bool:
        """Whether these new levels can count as zero, which is where a penalty draws a level with no rows."""
        if not levels:
            return True
        if not self.record.alpha:
            return False
        if not self.record.penalty_factor:
            return True
        return unpenalised_factors(self.terms, self.record.penalty_factor).isdisjoint(name for name, _ in levels)

    def along_direction(self) -> Scorer:
        assert self.direction is not None
        return replace(self, theta=self.direction, direction=None, adds_offset=False)

    def require_applicable(self, roles: Mapping[str, Any]) -> None:
        for role, reason in self.family.refuses.items():
            if roles.get(role) is not None:
                raise ValueError(f"{flag(role)} cannot go with a {self.family.name} model: {reason}")

    def request_with(self, offset: Any) -> Request:
        self.require_applicable({"offset": offset})
        return replace(self.request, named={"offset": offset}) if isinstance(offset, str) else self.request

    def linear_predictor(self, X: Any, offset: Any = None, unseen: str | None = None, missing: str = "raise") -> Array:
        return self.each_row(X, offset, unseen, missing, self.score)

    def each_row(
        self, X: Any, offset: Any, unseen: str | None, missing: str, score: Callable[..., Scores], *arguments: Any
    ) -> Array:
        """The ``eta`` of ``score(batch, unseen, *arguments)`` for all the batches."""
        require_choice("unseen", unseen, (None, "raise", "nan"))
        require_choice("missing", missing, ("raise", "nan"))
        X, given = in_fixed_order(X, "X"), split_roles({"offset": offset})[0]
        scores = list(map_once(X, given, self.request_with(offset), read_batch, score, unseen, *arguments))
        self.report(scores, unseen, missing)
        return scores[0].eta if len(scores) == 1 else np.concatenate([one.eta for one in scores])

    def score(self, batch: Batch, unseen: str | None) -> Scores:
        return self.score_and_encode(batch, unseen)[0]

    def score_and_encode(self, batch: Batch, unseen: str | None) -> tuple[Scores, Encoded]:
        batch = completed(self.terms, batch)
        design, unseen_levels, unseen_rows = encoded = encode(self.terms, batch)
        eta, is_finite = self.of_rows(partial(_times, design), batch.numbers("offset"))
        # A formula can hide a bad number from eta, as where it is multiplied by a reference level.
        is_hidden = self.terms.formula is not None and batch.has_faulty_numbers()
        is_sound = is_finite and not is_hidden and not batch.has_missing_levels()
        missing_rows = None if is_sound else batch.missing_rows()
        lacks_effect = np.isnan(eta) if self.terms.absorbed and not is_finite else None
        undetermined = _without(_either(self.undetermined_rows(design), lacks_effect), missing_rows, unseen_rows)
        for rows in (missing_rows, *((unseen_rows, undetermined) if unseen == "nan" else ())):
            if rows is not None:
                eta[rows] = np.nan
        count = 0 if undetermined is None else int(np.count_nonzero(undetermined))
        return Scores(eta, unseen_levels, Counter() if is_sound else batch.faults(), count), encoded

    def undetermined_rows(self, design: Design) -> Array | None:
        """A mask of the rows whose prediction would change with the coding. None if the model can have no such row."""
        with np.errstate(all="ignore"):
            unsettled = None if self.probes is None else self.is_unsettled(_times(design, self.probes))
        return _either(self._moved_rows(design), self._torn_rows(design), unsettled)

    def is_unsettled(self, products: Array) -> Array:
        """From rows' products with the `probes`: the leading classes have arbitrary odds, or all are excluded."""
        moves, mixed, exclusions = np.split(products, [self.family.n_predictors, 2 * self.family.n_predictors], axis=1)
        is_arbitrary = self.family.is_unsettled(moves, mixed, self.tolerance)
        return np.asarray(is_arbitrary | (exclusions.min(axis=1) > 0) if exclusions.size else is_arbitrary)

    def _torn_rows(self, design: Design) -> Array | None:
        """With one level's effect at inf and another's at -inf, and neither outweighing the other."""
        if self.pulls is None:
            return None
        levels = design.blocks[-1]
        assert isinstance(levels, Codes)
        pulls = np.r_[self.pulls, 0.0].take(levels.codes.T)
        up, down = pulls.max(axis=0), -pulls.min(axis=0)
        return np.asarray((np.minimum(up, down) > 0) & ((up == down) | (pulls.sum(axis=0) == 0)))

    def _moved_rows(self, design: Design) -> Array | None:
        if self.indeterminacy is None:
            return None
        direction, tolerance = self._to_design(self.indeterminacy.direction), self.indeterminacy.tolerance
        with np.errstate(all="ignore"):
            moves = np.abs(_times(design, direction))
            if (suspects := np.flatnonzero(moves > tolerance)).size:
                moves[suspects] -= _rounding(design.take(suspects), direction)
            if self.terms.absorbed:  # an infinite effect settles a row, whatever its other levels
                moves[np.isnan(_times(design, self.theta))] = 0.0
        return np.asarray(moves > tolerance)

    def describe_undetermined(self, n_rows: int) -> str:
        absorbed, has_factors = bool(self.terms.absorbed), bool(self.terms.categorical)
        causes = {
            "has a level with no fixed effect, or combines levels that no training rows link": absorbed,
            "combines levels that no training row does": has_factors and bool(self.aliased) and not absorbed,
            "has separated terms that pull it opposite ways": self.probes is not None,
            "has one fixed effect at inf and another at -inf": self.pulls is not None,
            f"breaks the collinearity that left out {listing(self.aliased)}": bool(self.aliased),
        }
        cause = ", or ".join(text for text, is_possible in causes.items() if is_possible)
        return f"the training data does not determine the prediction for {counted(n_rows, 'row')}: each {cause}"

    def of_rows(self, times: Callable[[Array], Array], offset: Array | None) -> tuple[Array, bool]:
        """The linear predictors, and whether all were finite before separation had its say.

        ``times`` multiplies the rows by `theta`.
        """
        with np.errstate(all="ignore"):
            eta = times(self.theta)
            eta = eta + offset if offset is not None and self.adds_offset else eta
            is_finite = bool(np.isfinite(eta.sum()))
            if self.direction is not None:
                eta = self.family.in_the_limit(eta, times(self.direction), self.tolerance)
            return eta, is_finite

    def report(
        self, scores: list[Scores], unseen: str | None, missing: str, remedy: Callable[[str], str] = _to_score_the_rest
    ) -> None:
        """Raise or warn, once, for all the batches. ``remedy`` words the way out, given "missing" or "unseen"."""
        if not any(one.faults or one.unseen or one.undetermined for one in scores):
            return
        faults: Faults = sum((one.faults for one in scores), Counter())
        if missing == "nan":
            faults = Counter({fault: count for fault, count in faults.items() if fault[1] != "missing"})
        if faults:
            raise fault_error(faults, remedy("missing"))
        levels: Unseen = sum((one.unseen for one in scores), Counter())
        if unseen != "nan" and (undetermined := sum(one.undetermined for one in scores)):
            raise ValueError(f"{self.describe_undetermined(undetermined)}; {remedy('unseen')}")
        if levels and unseen != "nan":
            if unseen == "raise" or not self.forgives(levels):
                raise ValueError(f"{describe_unseen(levels)}; {remedy('unseen')}")
            warn(f"{describe_unseen(levels)}; each contributes zero")


def is_unscored(eta: Array) -> Array:
    """A mask of the rows that a missing value or a new level left without a score."""
    return np.asarray(np.isnan(eta.reshape(len(eta), math.prod(eta.shape[1:]))[:, 0]))


def _either(*masks: Array | None) -> Array | None:
    """Here and below, None stands for a mask of no rows."""
    given = [mask for mask in masks if mask is not None]
    return np.logical_or.reduce(given) if given else None


def _without(mask: Array | None, *others: Array | None) -> Array | None:
    for other in others:
        mask = mask if mask is None or other is None else mask & ~other
    return mask


def _rounding(design: Design, theta: Array) -> Array:
    """The most that rounding may have put in each row's product."""
    sizes = np.concatenate([design.take(run).centred().mapped(np.abs) @ np.abs(theta) for run in design.slices()])
    is_single = any(block.matrix().dtype == np.float32 for block in design.take(slice(1)).blocks)
    return np.asarray(sizes * (_ROUNDING_OF_FLOAT32 if is_single else _ROUNDING))


def _times(design: Design, theta: Array) -> Array:
    """On the host, one product is not worth loading a compiler for."""
    if design.on_device:
        return backends.load("cuda")(Rows(design, np.zeros(design.n_rows, bool))).times(theta, np.zeros(design.n_dense))
    return design.times(theta)
