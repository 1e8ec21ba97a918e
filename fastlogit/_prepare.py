"""`prepare`: the caller's data, checked, encoded and assigned to a backend."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import compress
from operator import add
from typing import Any

import numpy as np

from . import backends
from ._design.dataset import Binding, Dataset, Part, weighted_gram
from ._design.encoding import completed, describe_unseen, encode
from ._design.free import Free
from ._design.specification import Schema, specify
from ._design.terms import Terms, with_multipliers
from ._errors import flag, listing
from ._families import FAMILIES, Family
from ._families.layout import Layout
from ._input.batch import GROUPINGS, Batch, Request, bad_cells, fault_error, stratum_sizes
from ._input.columns import Factor, as_numbers
from ._input.parts import Parts
from ._input.sources import batches, split_roles, watch
from ._input.usable import read_for_fitting, without_parts_of_zeros
from ._options import Options
from .backends.arrays import Array
from .backends.protocol import DIAGONAL
from .backends.rows import Design, Rows
from .backends.threads import limited_to, serial_blas
from .backends.vectors import DeviceVector, fetched

# BLAS keeps to one thread by itself on so little, and finding its libraries takes far longer than such a fit.
_TINY_WIDTH, _TINY_ROWS = 16, 2_000


@dataclass(frozen=True)
class Prepared:
    data: Dataset
    terms: Terms
    classes: tuple[Any, ...]
    backend: str
    threads: int | None
    dropped: int
    roles: dict[str, str | None]  # each role that was given, and its column's name if it had one
    require_unchanged: Callable[[], None]
    #: Whether the weights are read as survey weights, whose scale means nothing, and not as frequencies.
    has_survey_weights: bool
    #: What a weight of 1 in `data` is in the caller's units. Survey weights are scaled to a mean of 1.
    weight_unit: float
    #: What ``penalty_factor`` makes of each term, in the caller's order and without the intercept.
    multipliers: tuple[float, ...] | None = None
    #: A survey's sampling units in each stratum, or in the stratum None. Those with no row in the fit count too.
    stratum_sizes: Mapping[Any, int] | None = None

    @property
    def layout(self) -> Layout:
        return self.data.family.layout(self.terms, self.classes)

    def free(self, options: Options) -> Free:
        """All the coefficients of a fit."""
        return self.layout.free(options.fit_intercept, self.design_multipliers() if options.alpha else None)

    def design_multipliers(self) -> Array:
        """Of each column's penalty. The intercept's is zero, and the others are 1 by default."""
        values = np.zeros(self.data.width)
        values[1:] = self.multipliers or 1.0
        return values if self.multipliers is None else self.terms.to_design(values)

    def effective(self, options: Options) -> Options:
        """A penalty that every term is spared is no penalty."""
        is_spared = self.multipliers is not None and not any(self.multipliers)
        return replace(options, alpha=0.0, l1_ratio=0.0, penalty_factor=None) if is_spared else options

    def log_constant(self) -> float:
        """The log-likelihood is this less the loss."""
        return float(self.data.add_up(_log_constant)) if "trials" in self.roles else 0.0

    @contextmanager
    def working(self) -> Iterator[None]:
        """The conditions for passes over the rows. Solvers check their own sums, so NumPy need not warn."""
        is_tiny = self.data.size <= _TINY_WIDTH and self.data.totals.n_rows <= _TINY_ROWS
        with np.errstate(all="ignore"), limited_to(self.threads), nullcontext() if is_tiny else serial_blas():
            yield
        self.require_unchanged()

    def part(self) -> Part:
        """The only part of data that is in memory."""
        (only,) = self.data.map(lambda part: part)
        return only

    def rows(self) -> Rows:
        return self.part().rows

    def weighted_by(self, factors: Array) -> Prepared:
        """Rows that are in memory, with each weight multiplied by a factor. X is not copied."""
        factors = as_numbers(factors, "sample_weight")
        data = self.data.derive(lambda part: part.reweighted(part.rows.weighted(factors)))
        return replace(self, data=data, roles={"sample_weight": None} | self.roles)

    def training_rows(self, factors: Array) -> Prepared:
        """`weighted_by` factors that must leave every class some weight."""
        weighted = self.weighted_by(factors)
        if not (totals := weighted.data.totals).has_every_class:
            if len(self.classes) == 2:
                raise ValueError("the training rows have only one class, or only one with any weight; two are needed")
            absent = listing(map(repr, compress(self.classes, totals.class_weights == 0)))
            raise ValueError(f"the training rows lack the class {absent}, or give it no weight")
        return weighted

    def relabelled(self, rows: Array, classes: Array, weights: Array) -> Prepared:
        """Copies of some rows that are in memory, each in one class, with a frequency weight and no trials."""
        outcome = self.data.family.outcome_of(classes)
        copies = replace(self.rows().take(rows), outcome=outcome, weight=weights)
        data = self.data.derive(Part.with_rows, copies)
        return replace(self, data=data, roles={"y": None, "sample_weight": None})

    def without_empty_classes(self) -> Prepared:
        """A multinomial problem among the classes that have weight, of which there must be two or more."""
        has_weight = self.data.totals.class_weights > 0
        places = np.where(has_weight, np.cumsum(has_weight) - 1, 0).astype(np.int32)
        classes = tuple(compress(self.classes, has_weight))
        family = self.data.family.among(classes, None, "y")

        def recoded(part: Part) -> Part:
            rows = replace(part.rows, outcome=places[part.rows.outcome])
            return Part(rows, family, Binding(self.backend, self.threads))

        return replace(self, data=self.data.derive(recoded), classes=classes)


@dataclass(frozen=True)
class Source:
    """The caller's rows, read and checked, but not yet encoded."""

    batches: Parts
    schema: Schema
    require_unchanged: Callable[[], None]

    @classmethod
    def read(cls, X: Any, given: Mapping[str, Any], request: Request, family: Family, has_formula: bool) -> Source:
        """Numeric predictors that go into the design as they are get no scan here: the first pass shows any NaN."""
        require_unchanged, read = watch(X), batches(X, given, request, read_for_fitting)
        schema = reduce(Schema.add, read.map(Schema.of, family))
        if schema.has_fractional_weights and (counts := without_parts_of_zeros(read)) is not read:
            read, schema = counts, reduce(Schema.add, counts.map(Schema.of, family))
        schema.require_rows()
        is_filled = request.missing == "indicate"
        is_suspect = schema.has_faulty_roles or schema.has_missing_levels
        if is_suspect or is_filled or (has_formula and any(read.map(Batch.has_faulty_numbers))):
            _require_sound(read, is_filled)
        return cls(read, schema, require_unchanged)

    def encoded(
        self, family: Family, layout: Layout, is_survey: bool, backend: str, threads: int | None, fits: int = 1
    ) -> Prepared:
        schema, unit = self.schema, self._mean_weight() if is_survey else 1.0
        terms, classes = layout.terms, layout.classes
        work = backends.Work(schema.n_rows, terms.size, schema.stored, fits, family.n_predictors)
        backend = self._loaded(backend, work)
        each = threads if self.batches.is_local else threads or 1  # a Dask worker runs one task on each of its cores
        parts = self.batches.derive(_encode, terms, family, classes, backend, each, unit)
        data = Dataset.of(parts, partial(_explain, parts, terms))
        if not math.isfinite(data.totals.weight * unit):
            role = "survey_weight" if "survey_weight" in schema.roles else "sample_weight"
            raise ValueError(f"{role} adds up to more than float64 can hold")
        return Prepared(
            data=data,
            terms=terms,
            classes=classes,
            backend=backend,
            threads=threads,
            dropped=schema.dropped,
            roles=schema.roles,
            require_unchanged=self.require_unchanged,
            has_survey_weights=is_survey,
            weight_unit=unit,
            stratum_sizes=None if schema.units is None else stratum_sizes(schema.units),
        )

    def require_filled(self, terms: Terms) -> None:
        """Other rows than a fit's own may lack a value that it always had, and so has no fill for."""
        _require_sound(self.batches.derive(partial(completed, terms)), is_filled=False)

    def _loaded(self, backend: str, work: backends.Work) -> str:
        if backend == "auto":
            backend = backends.automatic(work, self.schema.on_device)
        if self.batches.is_local:
            backends.load(backend)
        return backend

    def _mean_weight(self) -> float:
        """Over the rows that have any."""
        total, n_rows = map(sum, zip(*self.batches.map(_weight_and_rows), strict=True))
        return float(total / n_rows) if n_rows else 1.0


def prepare(
    X: Any, roles: Mapping[str, Any], options: Options, family: Family | None = None, fits: int = 1
) -> Prepared:
    """Data for so many new ``fits``. ``roles`` holds ``y`` and any of fit's other per-row arguments."""
    backend, family = backends.requested(options.backend), family or FAMILIES[options.family]
    given, named = split_roles(roles)
    source = Source.read(X, given, request_for(options, named), family, options.formula is not None)
    schema = source.schema
    classes, is_survey = schema.classes(options.positive), _is_survey(schema, options)
    terms, multipliers = specify(source.batches, schema, options), None
    if options.penalty_factor is not None:
        terms, multipliers = with_multipliers(terms, options.penalty_factor, options.fit_intercept)
    family = schema.family_among(classes, options.reference)
    prepared = source.encoded(family, family.layout(terms, classes), is_survey, backend, options.threads, fits)
    if not (totals := prepared.data.totals).has_every_class:
        raise ValueError(f"y must have two classes, but {'every' if totals.class_rows[-1] else 'no'} trial is an event")
    return prepared if multipliers is None else replace(prepared, multipliers=multipliers)


def request_for(options: Options, named: Mapping[str, str]) -> Request:
    """What a new fit reads."""
    anchored = _anchored_columns(options, named)
    request = Request(named, missing=options.missing, progress=options.progress, anchored=anchored)
    if options.formula is None:
        return request
    return replace(request, listed=options.formula.columns, categorical=options.formula.categorical)


def _anchored_columns(options: Options, named: Mapping[str, str]) -> set[str]:
    """Those whose event or reference the options name, and those that have none."""
    references = {*map(str, options.reference or ())}
    absorbed = {factor.name for factor in options.formula.absorbed} if options.formula else set()
    has_no_reference_class = FAMILIES[options.family].reference is not None and options.alpha > 0
    is_outcome_anchored = options.positive is not None or "y" in references or has_no_reference_class
    return references | absorbed | ({named["y"]} if is_outcome_anchored and "y" in named else set())


def _require_sound(read: Parts, is_filled: bool) -> None:
    if faults := reduce(add, read.map(Batch.faults, is_filled)):
        raise fault_error(faults)


def _is_survey(schema: Schema, options: Options) -> bool:
    is_survey = "survey_weight" in schema.roles or (schema.has_fractional_weights and options.covariance != "classical")
    if "strata" in schema.roles and not is_survey:
        raise ValueError(
            f"{flag('strata')} describes a survey, so it needs {flag('survey_weight')}; "
            "if all rows had the same chance of being sampled, give each a weight of 1"
        )
    return is_survey


def _weight_and_rows(batch: Batch) -> tuple[float, int]:
    weight = batch.weight
    assert weight is not None
    if isinstance(weight, DeviceVector):
        return weight.total_and_count
    with np.errstate(over="ignore"):  # `Source.encoded` names the cause
        return float(weight.sum()), int(np.count_nonzero(weight))


def _encode(
    batch: Batch, terms: Terms, family: Family, classes: tuple[Any, ...], backend: str, threads: int | None, unit: float
) -> Part:
    design, unseen, _ = encode(terms, completed(terms, batch))
    if unseen:
        raise ValueError(describe_unseen(unseen))
    outcome, weight = family.outcome_and_weight(batch, classes)
    rows = Rows(design, outcome, weight if weight is None or unit == 1 else weight / unit, batch.numbers("offset"))
    if design.on_device and backend != "cuda":
        rows = Rows(Design(np.asarray(design.dense)), *map(fetched, (rows.outcome, rows.weight, rows.offset)))
    groupings = {role: one for role, one in batch.roles.items() if role in GROUPINGS and isinstance(one, Factor)}
    return Part(rows, family, Binding(backend, threads), batch.numbers("trials"), groupings)


def _explain(parts: Parts, terms: Terms) -> ValueError:
    """Why a sum over these rows was not finite."""
    data, names = Dataset.of(parts, ValueError), terms.design_names()
    if found := sorted(data.add_up(_bad_cells).items()):
        return fault_error(Counter({(names[column], kind): count for (column, kind), count in found}))
    huge = terms.named(~np.isfinite(data.add_up(weighted_gram, DIAGONAL)[1]))
    return ValueError(f"the values of {listing(huge) or 'X or offset'} are too large for float64; rescale them")


def _bad_cells(part: Part) -> Counter[tuple[int, str]]:
    return bad_cells(part.rows.design)


def _log_constant(part: Part) -> float:
    assert part.trials is not None
    return float(np.sum(part.frequencies() * part.family.log_constant(part.rows.outcome, part.trials)))
