"""From new rows to their linear predictors. Every prediction, by a model or an estimator, comes through here."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .. import backends
from .._design.encoding import Encoded, Unseen, completed, describe_unseen, encode
from .._design.fills import Fill, guessed_levels
from .._design.multipliers import unpenalised_factors
from .._design.terms import Terms
from .._errors import counted, flag, listing, option, warn
from .._input.batch import Batch, Faults, Request, fault_error, read_batch
from .._input.sources import map_once, split_roles
from .._options import BINOMIAL_ONLY, require_choice
from ..backends.arrays import ALL, Array
from ..backends.rows import Design, Rows
from .fitted import FixedEffects, Limit, Record


class Scores(NamedTuple):
    eta: Array
    unseen: Unseen
    faults: Faults
    guessed: Counter[Fill]  # the rows that were given a factor's commonest level


def _to_score_the_rest(name: str) -> str:
    return f"pass {option(name, 'nan')} to score the other rows"


@dataclass(frozen=True)
class Scorer:
    terms: Terms
    request: Request
    record: Record
    theta: Array  # finite, in the design's order, and with a column for each class if they have their own
    direction: Array | None = None  # see `Limit`
    tolerance: float = 0.0
    adds_offset: bool = True

    def __post_init__(self) -> None:
        for array in (self.theta, self.direction):
            if array is not None:
                array.flags.writeable = False  # a model is immutable

    @classmethod
    def of(cls, coefficients: Array, terms: Terms, record: Record, limit: Limit | None) -> Scorer:
        offsets = {role: name for role, name in record.roles if role == "offset"}
        request = Request(
            optional={role: name for role, name in offsets.items() if name},
            features=terms.predictors,
            categorical=terms.categorical,
            required=tuple(offsets),
        )
        if limit is None:
            return cls(terms, request, record, terms.to_design(coefficients))
        finite, direction = terms.to_design(limit.finite), terms.to_design(limit.direction)
        return cls(terms, request, record, finite, direction, limit.tolerance)

    def absorbing(self, effects: FixedEffects) -> Scorer:
        """A level with no finite effect leaves a row's score NaN, unless the direction settles it."""
        theta = np.r_[self.theta, np.where(np.isfinite(effects.values), effects.values, np.nan)]
        if effects.direction is None:
            return replace(self, theta=theta)
        direction = np.r_[np.zeros(self.theta.size) if self.direction is None else self.direction, effects.direction]
        return replace(self, theta=theta, direction=direction, tolerance=effects.tolerance)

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
        for role in ("offset", "trials") if self.theta.ndim > 1 else ():
            if roles.get(role) is not None:
                raise ValueError(f"{flag(role)} cannot go with a multinomial model: {BINOMIAL_ONLY[role]}")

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
        given = split_roles({"offset": offset})[0]
        scores = list(map_once(X, given, self.request_with(offset), read_batch, score, unseen, *arguments))
        self.report(scores, unseen, missing)
        return scores[0].eta if len(scores) == 1 else np.concatenate([one.eta for one in scores])

    def score(self, batch: Batch, unseen: str | None) -> Scores:
        return self.score_and_encode(batch, unseen)[0]

    def score_and_encode(self, batch: Batch, unseen: str | None) -> tuple[Scores, Encoded]:
        guessed, batch = guessed_levels(batch, self.terms.fills), completed(self.terms, batch)
        design, unseen_levels, unseen_rows = encoded = encode(self.terms, batch)
        eta, is_finite = self.of_rows(partial(_times, design), batch.numbers("offset"))
        # A formula can hide a bad number from eta, as where it is multiplied by a reference level.
        is_hidden = self.terms.formula is not None and batch.has_faulty_numbers()
        if not (is_sound := is_finite and not is_hidden and not batch.has_missing_levels()):
            eta[batch.missing_rows()] = np.nan
        if unseen_rows is not None and unseen == "nan":
            eta[unseen_rows] = np.nan
        return Scores(eta, unseen_levels, Counter() if is_sound else batch.faults(), guessed), encoded

    def of_rows(self, times: Callable[[Array], Array], offset: Array | None) -> tuple[Array, bool]:
        """The linear predictors, and whether all were finite before separation had its say.

        ``times`` multiplies the rows by `theta`.
        """
        with np.errstate(all="ignore"):
            eta = times(self.theta)
            eta = eta + offset if offset is not None and self.adds_offset else eta
            is_finite = bool(np.isfinite(eta.sum()))
            return eta if self.direction is None else self.in_the_limit(eta, times(self.direction)), is_finite

    def in_the_limit(self, eta: Array, lean: Array) -> Array:
        """``lean`` is the rows times the separating `direction`."""
        if self.theta.ndim > 1:  # classes that fall behind along it are ruled out
            return np.where(lean < lean.max(axis=1, keepdims=True) - self.tolerance, -np.inf, eta)
        return np.where(np.abs(lean) > self.tolerance, np.copysign(np.inf, lean), eta)

    def report(
        self, scores: list[Scores], unseen: str | None, missing: str, remedy: Callable[[str], str] = _to_score_the_rest
    ) -> None:
        """Raise or warn, once, for all the batches. ``remedy`` words the way out, given "missing" or "unseen"."""
        if not any(one.faults or one.unseen or one.guessed for one in scores):
            return
        faults: Faults = sum((one.faults for one in scores), Counter())
        if missing == "nan":
            faults = Counter({fault: count for fault, count in faults.items() if fault[1] != "missing"})
        if faults:
            raise fault_error(faults, remedy("missing"))
        levels: Unseen = sum((one.unseen for one in scores), Counter())
        if levels and unseen != "nan":
            if unseen == "raise" or not self.forgives(levels):
                raise ValueError(f"{describe_unseen(levels)}; {remedy('unseen')}")
            warn(f"{describe_unseen(levels)}; each contributes zero")
        if guessed := sum((one.guessed for one in scores), Counter[Fill]()):
            found = (f"{fill.column!r} in {counted(rows, 'row')}, as {fill.value!r}" for fill, rows in guessed.items())
            warn(f"factors that were never missing in training were scored at their commonest level: {listing(found)}")


def is_unscored(eta: Array) -> Array:
    """A mask of the rows that a missing value or a new level left without a score."""
    return np.asarray(np.isnan(eta if eta.ndim == 1 else eta[:, 0]))


def _times(design: Design, theta: Array) -> Array:
    """On the host, one product is not worth loading a compiler for."""
    if design.on_device:
        backend = backends.load("cuda")(Rows(design, np.zeros(design.n_rows, bool)))
        centre = np.zeros(design.n_dense)
        return backend.margins(theta, centre) if theta.ndim == 1 else backend.class_margins(theta, centre, ALL)
    return design.times(theta)
