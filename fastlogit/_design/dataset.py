"""Encoded rows: each `Part` on its backend, and a `Dataset` of parts, whose sums add up to those of one whole."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from .. import backends
from .._input.columns import Factor
from .._input.parts import Parts, Result
from ..backends.arrays import Array, Index
from ..backends.block_matrix import BlockMatrix
from ..backends.caching import cached_property
from ..backends.protocol import DIAGONAL, GRADIENT, HESSIAN, Backend, Order, Sums
from ..backends.rows import CELLS_FOR_BLAS, Rows
from ..backends.vectors import DeviceVector, extremes
from .free import Free

if TYPE_CHECKING:
    from .._families.family import Family
    from .._families.loss import Comparisons, Loss
    from ..backends.numba_cuda.backend import CudaBackend

# How many times as fast as the host a data-centre card reads cells, multiplies dense ones, and multiplies sparse ones.
# These and the next are estimates, from an H200's rates. They steer only the speed.
_READING, _DENSE_PRODUCTS, _SPARSE_PRODUCTS = 100, 300, 10
_ROUND_TRIP = 800_000  # in the host's reads of a dense cell: a pass's launches and copies, or 0.2 ms


class Binding:
    """A backend for some rows, made on first use."""

    def __init__(self, name: str, threads: int | None, backend: Backend | None = None) -> None:
        self.name, self.threads, self.backend = name, threads, backend

    def __reduce__(self) -> tuple[Any, ...]:
        return Binding, (self.name, self.threads)  # a backend holds addresses in this process or its GPU


class Costs(NamedTuple):
    """Of passes over some rows, in the host's reads of a dense cell; and the sizes that a family prices its own by."""

    reading: float  # for a gradient with one linear predictor
    gram: float
    of_rows: float  # handling one number for each row
    round_trip: float  # what any pass adds, if the rows are on a GPU
    n_rows: int
    stored: int
    n_dense: int

    def plus(self, other: Costs) -> Costs:
        return Costs._make(map(add, self, other))._replace(n_dense=self.n_dense)


class Part:
    """`Dataset.map` hands a part over with the dataset's `centre`. Coefficients are those of the centred columns."""

    centre: Array

    def __init__(
        self,
        rows: Rows,
        family: Family,
        binding: Binding,
        trials: Array | None = None,
        groupings: Mapping[str, Factor] | None = None,
    ) -> None:
        """``groupings`` go by their roles, such as "cluster"."""
        self.rows, self.family, self._binding = rows, family, binding
        self.trials, self.groupings = trials, groupings or {}

    def __sizeof__(self) -> int:
        return 8 * (self.rows.design.stored + self.rows.design.n_rows)  # see `Batch.__sizeof__`

    @property
    def backend(self) -> Backend:
        if self._binding.backend is None:
            self._binding.backend = backends.load(self._binding.name)(self.rows, self._binding.threads)
        return self._binding.backend

    @property
    def backend_name(self) -> str:
        return self._binding.name

    @property
    def threads(self) -> int | None:
        return self._binding.threads

    @property
    def card(self) -> CudaBackend | None:
        """The backend, if it is a GPU's."""
        return cast("CudaBackend", self.backend) if self._binding.name == "cuda" else None

    @property
    def loss(self) -> Loss:
        return self.family.loss(self)

    @property
    def comparisons(self) -> Comparisons:
        return self.family.comparisons(self)

    @property
    def costs(self) -> Costs:
        design = self.rows.design
        (reading, gram), sizes = design.costs, (design.n_rows, design.stored, design.n_dense)
        if self._binding.name != "cuda":
            return Costs(reading, gram, design.n_rows, 0.0, *sizes)
        products = (gram - reading) / (_SPARSE_PRODUCTS if design.blocks[1:] else _DENSE_PRODUCTS)
        return Costs(reading / _READING, reading / _READING + products, design.n_rows / _READING, _ROUND_TRIP, *sizes)

    def class_totals(self) -> tuple[Array, Array]:
        """The weight in each class, and the rows that have any."""
        if isinstance(outcome := self.rows.outcome, DeviceVector):
            return outcome.class_totals(self.rows.weight, self.family.n_classes)
        return self.family.class_totals(outcome, self.rows.weight)

    @property
    def dense_centre(self) -> Array:
        """The centre as backends take it."""
        return self.centre[self.rows.design.centrable]

    def centred(self, centre: Array) -> Part:
        part = Part(self.rows, self.family, self._binding, self.trials, self.groupings)
        part.centre = centre
        return part

    def with_rows(self, rows: Rows) -> Part:
        """Other rows on the same kind of backend."""
        return Part(rows, self.family, Binding(self._binding.name, self._binding.threads))

    def with_columns(self, rows: Rows) -> Part:
        """The same observations, with their trials and groupings, in another design."""
        binding = Binding(self._binding.name, self._binding.threads)
        return Part(rows, self.family, binding, self.trials, self.groupings)

    def take(self, rows: Index) -> Part:
        """Some of the observations, with their trials and groupings."""
        part = self.with_columns(self.rows.take(rows))
        part.trials = None if self.trials is None else self.trials[rows]
        part.groupings = {role: groups[rows] for role, groups in self.groupings.items()}
        return part

    def reweighted(self, weight: Array | None, offset: Array | None = None) -> Part:
        """The same design, still bound, with other weights, and other offsets if any are given."""
        rows = replace(self.rows, weight=weight, offset=self.rows.offset if offset is None else offset)
        binding = Binding(self._binding.name, self._binding.threads, self.backend.rebind(rows))
        return Part(rows, self.family, binding, self.trials, self.groupings)

    def borrowed(self, weight: Array, family: Family) -> Part:
        """The same design with other weights and no outcome. It shares the backend, so only its products serve."""
        binding = Binding(self._binding.name, self._binding.threads, self.backend)
        return Part(Rows(self.rows.design, np.zeros(weight.size, bool), weight), family, binding)

    def frequencies(self) -> Array:
        """The rows' weights without their trials."""
        return self.rows.weights() if self.trials is None else self.rows.weights() / self.trials

    def unweighted(self) -> Part:
        """With each row that has any weight counted once."""
        return self.reweighted((self.rows.weights() > 0) * (1.0 if self.trials is None else self.trials))

    def times(self, theta: Array) -> Array:
        """The rows' linear predictors without their offsets, in the family's shape."""
        return self.backend.times(np.ascontiguousarray(theta).reshape(-1, *self.family.shape), self.dense_centre)

    def linear_predictor(self, theta: Array) -> Array:
        return self.times(theta) if self.rows.offset is None else self.times(theta) + self.rows.offset

    def group_scores(self, residuals: Array, groups: Array, n_groups: int) -> BlockMatrix:
        """A row for each group of rows: its share of the gradient."""
        return self.backend.group_sums(residuals, self.dense_centre, groups, n_groups)

    def gram(self, weights: Array | None, order: Order = HESSIAN) -> Array:
        return self.backend.gram(weights, self.dense_centre, order)

    def gram_times(self, weights: Array | None, vector: Array) -> Array:
        return self.backend.gram_times(weights, self.dense_centre, vector)

    def whitened_gram(self, weights: Array, root: Array, is_ill_conditioned: bool) -> Array:
        """The weighted Gram matrix of ``X @ root``. If that product cancels much, it must be done row by row."""
        if not is_ill_conditioned:
            return np.asarray(root.T @ self.gram(weights) @ root)
        runs = (matrix @ root * np.sqrt(weights[run, None]) for run, matrix in self.runs(root.shape[1]))
        return np.asarray(sum(rows.T @ rows for rows in runs))

    def border(self, weights: Array, columns: Array) -> Array:
        return self.backend.border(weights, self.dense_centre, columns)

    def transposed_times(self, values: Array) -> Array:
        return np.asarray(sum(matrix.transposed_times(values[run]) for run, matrix in self.runs()))

    def variances(self, root: Array) -> Array:
        """Of the rows' linear predictors, where that of the coefficients is ``root @ root.T``."""
        return self.backend.squared_lengths(root, self.dense_centre)

    def runs(self, more_per_row: int = 0, columns: Array | None = None) -> Iterator[tuple[slice, BlockMatrix]]:
        """Runs of centred rows, short enough that so many more cells for each stay small.

        Given some ascending ``columns``, each run has only the ones and those.
        """
        design, centre = self.rows.design, self.centre if columns is None else self.centre[np.union1d(0, columns)]
        for run in design.slices(CELLS_FOR_BLAS, more_per_row):
            piece = design.take(run) if columns is None else design.take(run).select(columns)
            yield run, piece.centred(centre[piece.centrable])

    def cells(self, rows: Index) -> Array:
        """Some centred rows, as an array."""
        return self.rows.design.take(rows).centred(self.dense_centre).toarray()


#: The share of a sum of weights by which two ways of adding it up may differ.
WEIGHT_ROUNDING = 1e-9
#: A column whose variance is under this share of its mean square is constant but for rounding.
LEAST_VARIANCE = 1e-13
_PROBED = 63  # rows: enough for a median, and odd so that it is a value that occurs
_GOLDEN_STEPS = np.arange(_PROBED) * (math.sqrt(5) - 1) / 2 % 1.0


class Totals(NamedTuple):
    n_rows: int  # those with some weight
    stored: int
    weight: float
    class_weights: Array
    class_rows: Array  # the rows with any weight in each class
    costs: Costs

    def plus(self, other: Totals) -> Totals:
        return Totals._make([*map(add, self[:-1], other[:-1]), self.costs.plus(other.costs)])

    @property
    def has_every_class(self) -> bool:
        return all(self.class_weights.tolist())

    @property
    def row_weight(self) -> float:
        """The mean, but at most 1. Weights far below that make every standard error huge, so goals scale with it."""
        return min(1.0, self.weight / self.n_rows)


@dataclass(frozen=True)
class Dataset:
    parts: Parts
    totals: Totals
    family: Family
    backend: str
    has_offset: bool
    centrable: slice  # the columns that can be centred
    centre: Array  # what is subtracted from each column, so that a timestamp loses no digits
    #: Nothing scans X in advance. Once a sum is not finite, this looks for the cause and names it.
    explain: Callable[[], ValueError]

    @classmethod
    def of(cls, parts: Parts, explain: Callable[[], ValueError]) -> Dataset:
        """With the columns as they are."""
        totals, ((family, backend, has_offset, centrable, width), *_) = zip(*parts.map(_tally), strict=True)
        if not all(one.n_rows for one in totals):
            parts = parts.keep([position for position, one in enumerate(totals) if one.n_rows])
        return cls(parts, reduce(Totals.plus, totals), family, backend, has_offset, centrable, np.zeros(width), explain)

    @property
    def width(self) -> int:
        return self.centre.size

    @property
    def n_predictors(self) -> int:
        """The linear predictors of a row, and so the coefficients of a column."""
        return self.family.n_predictors

    @property
    def size(self) -> int:
        """The length of ``theta``."""
        return self.centre.size * self.family.n_predictors

    def map(self, function: Callable[..., Result], *arguments: Any) -> Iterator[Result]:
        """``function(part, *arguments)`` for each part."""
        return self.parts.map(_centred_call, self.centre, function, *arguments)

    def add_up(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return reduce(add, self.map(function, *arguments))

    def derive(self, function: Callable[..., Part], *arguments: Any) -> Dataset:
        """Other rows or weights, with the same columns and centre."""
        return replace(Dataset.of(self.held(function, *arguments), self.explain), centre=self.centre)

    def held(self, function: Callable[..., Any], *arguments: Any) -> Parts:
        """As `map`, but each result stays where its part is."""
        return self.parts.derive(_centred_call, self.centre, function, *arguments)

    def select(self, columns: Array) -> Dataset:
        """A copy with the intercept's column and these, of which any dense ones come first."""
        return replace(self.derive(_select, columns), centre=self.centre[np.r_[0, columns[columns > 0]]])

    def evaluate(self, theta: Array, order: Order = GRADIENT, free: Free | None = None) -> Sums:
        """A whole Hessian is that of the ``free`` coefficients, if they are given."""
        return reduce(Sums.plus, self.of_loss("evaluate", theta, order, free if order == HESSIAN else None))

    def sum_of(self, method: str, *arguments: Any) -> Array:
        """A method of `Loss`, added up over the parts."""
        return np.asarray(self.add_up(_of_loss, method, *arguments))

    def of_loss(self, method: str, *arguments: Any) -> Iterator[Any]:
        """A method of each part's `Loss`."""
        return self.map(_of_loss, method, *arguments)

    def comparison_gram(self, free: Free) -> Array:
        """Its null space holds the directions that change no probability."""
        return np.asarray(self.add_up(_comparison_gram, free))

    def gram(self, order: Order = HESSIAN) -> Array:
        """The weighted sums of products of the centred columns."""
        gram: Array = self.add_up(weighted_gram, order)
        if not np.isfinite(gram).all():
            raise self.explain()
        return gram

    @cached_property
    def sums_and_squares(self) -> Array:
        """Of each centred column, weighted."""
        return self.gram(DIAGONAL)

    def require_finite(self) -> None:
        """Raise the error that explains a NaN or an infinity in the rows. It takes a pass, which is then kept."""
        _ = self.sums_and_squares

    def probe(self) -> Array:
        """A few rows from all over the data, uncentred, with only the `centrable` columns."""
        return np.concatenate(list(self.parts.map(_probe, self.totals.n_rows)), dtype=np.float64)

    def centred(self) -> Dataset:
        """At a median of each column. Being a value that occurs, it makes a constant column exactly zero."""
        cells, centre = self.probe(), np.zeros(self.width)
        centre[self.centrable] = np.sort(np.ascontiguousarray(cells.T))[:, len(cells) // 2]
        return replace(self, centre=centre)

    def uncentred(self) -> Dataset:
        return replace(self, centre=np.zeros(self.width))

    def to_raw(self, theta: Array) -> Array:
        """The coefficients that give the same fit with the columns as they are. ``theta`` may be a matrix."""
        return self._shifted(theta, -1.0)

    def from_raw(self, raw: Array) -> Array:
        return self._shifted(raw, 1.0)

    def _shifted(self, theta: Array, sign: float) -> Array:
        shifted = theta.copy()
        by_column = shifted.reshape(self.width, theta.size // self.width)
        by_column[0] += sign * (self.centre[self.centrable] @ by_column[self.centrable])
        return shifted


def _of_loss(part: Part, method: str, *arguments: Any) -> Any:
    return getattr(part.loss, method)(*arguments)


def _comparison_gram(part: Part, free: Free) -> Array:
    return part.comparisons.gram(free)


def weighted_gram(part: Part, order: Order) -> Array:
    return part.gram(part.rows.weight, order)


def spread_rows(n_rows: int, count: int = _PROBED) -> Array:
    """A few rows from all over, at golden-ratio steps so that no period in the data can line up with them."""
    return np.arange(n_rows) if n_rows <= count else (_GOLDEN_STEPS[:count] * n_rows).astype(np.intp)


def _centred_call(part: Part, centre: Array, function: Callable[..., Result], *arguments: Any) -> Result:
    return function(part.centred(centre), *arguments)


def _tally(part: Part) -> tuple[Totals, tuple[Family, str, bool, slice, int]]:
    design, (weights, class_rows) = part.rows.design, part.class_totals()
    has_shares = part.rows.outcome.dtype.kind == "f"  # so that a row may be in both classes
    n_rows = int(np.count_nonzero(part.rows.weights() > 0) if has_shares else class_rows.sum())
    totals = Totals(n_rows, design.stored, sum(weights.tolist()), weights, class_rows, part.costs)
    return totals, (part.family, part.backend_name, part.rows.offset is not None, design.centrable, design.width)


def _probe(part: Part, all_rows: int) -> Array:
    design, weight = part.rows.design, part.rows.weight
    candidates = None if weight is None or extremes(weight).all() else np.flatnonzero(weight)
    n_rows = design.n_rows if candidates is None else candidates.size
    rows = spread_rows(n_rows, -(-_PROBED * n_rows // all_rows))
    return np.asarray(design.blocks[0].take(rows if candidates is None else candidates[rows]).matrix())


def _select(part: Part, columns: Array) -> Part:
    return part.with_columns(replace(part.rows, design=part.backend.select(columns)))
