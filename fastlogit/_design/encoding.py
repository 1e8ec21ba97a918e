"""How the caller's columns become a model's variables, and then the blocks of a design, in training and in scoring."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._errors import counted, listing
from .._formula import calls
from .._input.arrays import side_by_side
from .._input.batch import Batch, Origin
from .._input.columns import Column, Factor, as_factor, as_numbers, match
from ..backends import threads
from ..backends.arrays import Array
from ..backends.block_matrix import BlockMatrix, spans
from ..backends.blocks import Block, Codes, Sparse
from ..backends.rows import Design
from .fills import filled
from .terms import Term, Terms, Variable

_RUN = 1 << 15  # rows encoded at once, so that their codes and values stay in cache
# A reference level costs a kernel as much as any other code, and costs a sparse block nothing.
_MOST_AT_REFERENCE = 0.2  # share of the codes
_NARROW = 32  # columns. BLAS multiplies so few, zeros and all, in less time than a sparse matrix takes to build

#: The rows at each (column, level) that training never saw.
Unseen: TypeAlias = Counter[tuple[str, Any]]


class _Matched(NamedTuple):
    """A factor's column, and the place of each of its levels among the model's, or -1."""

    factor: Factor
    places: Array


class Cells(NamedTuple):
    """A term's stored cells. In each row, ``values[j]`` belongs to its coefficient ``codes + shifts[j]``.

    Where the codes or the values are the same in all rows, their axis of rows has length 1.
    """

    codes: Array  # (rows,), from the factors. A row at a reference level has the code ``size``
    shifts: Array
    values: Array  # (shifts, rows), from the numeric variables
    size: int

    def times(self, coefficients: Array) -> Array:
        """From (predictors, size) to (predictors, rows)."""
        padded = np.concatenate([coefficients, np.zeros((len(coefficients), self.shifts[-1] + 1))], axis=1)
        if self.codes.size == 1:
            return np.asarray(np.dot(padded[:, self.codes[0] + self.shifts], self.values))
        pairs = zip(self.shifts, self.values, strict=True)
        return np.asarray(sum(padded[:, shift:].take(self.codes, axis=1) * values for shift, values in pairs))

    def transposed_times(self, weights: Array) -> Array:
        """From (vectors, rows) to (vectors, size)."""
        sums = np.zeros((len(weights), self.size + self.shifts[-1] + 1))
        if self.codes.size == 1:
            summed = weights.sum(axis=1, keepdims=True) if self.values.shape[1] == 1 else weights
            sums[:, self.codes[0] + self.shifts] = summed @ self.values.T
            return sums[:, : self.size]
        for shift, values in zip(self.shifts, self.values, strict=True):
            for total, weight in zip(sums, weights, strict=True):
                total[shift : shift + self.size] += np.bincount(self.codes, weight * values, self.size + 1)[:-1]
        return sums[:, : self.size]


class Frame:
    def __init__(
        self,
        numbers: Mapping[str, Array],
        factors: Mapping[str, _Matched],
        origin: Origin,
        computed: dict[str, Array] | None = None,
    ) -> None:
        """``numbers`` go by the names of columns. ``factors``, and any `values` already computed, go by variables."""
        self.numbers, self.factors, self.origin, self._values = numbers, factors, origin, computed or {}

    @classmethod
    def of(cls, variables: Iterable[Variable], columns: Mapping[str, Column], origin: Origin) -> Frame:
        numbers, factors = {}, {}
        for variable in variables:
            if variable.levels:
                factor = as_factor(columns[variable.columns[0]])
                factors[variable.name] = _Matched(factor, np.array(match(factor.levels, variable.levels), int))
            else:
                for name in variable.columns:
                    column = columns[name]
                    numbers[name] = as_numbers(column, f"column {name!r}") if isinstance(column, Factor) else column
        return cls(numbers, factors, origin)

    def take(self, run: slice) -> Frame:
        numbers = {name: column[run] for name, column in self.numbers.items()}
        factors = {name: _Matched(factor[run], places) for name, (factor, places) in self.factors.items()}
        return Frame(numbers, factors, self.origin.take(run))

    def setting(self, values: Mapping[str, Any], variables: Iterable[Variable]) -> Frame:
        """With some columns at one value in all rows. A factor's value is one of the model's levels."""
        numbers, factors, computed = {}, {}, dict(self._values)
        for variable in variables:
            for name in values.keys() & variable.columns:
                computed.pop(variable.name, None)
                if variable.levels:
                    place = variable.levels.index(values[name])
                    factors[variable.name] = _Matched(Factor([values[name]], np.zeros(1, int)), np.array([place]))
                else:
                    numbers[name] = np.array([float(values[name])])
        rest: tuple[Any, Any] = self.numbers, self.factors  # not copied: they may be many, or be made on demand
        return Frame(ChainMap(numbers, rest[0]), ChainMap(factors, rest[1]), self.origin, computed)

    def argument(self, variable: Variable) -> Array:
        """A numeric variable's values before any basis."""
        columns = self._floats(variable)
        values = calls.value(variable.expression, columns)
        if variable.formula is not None and not np.isfinite(values).all():
            self._require_defined(variable.name, values, columns)
        return np.asarray(values)

    def values(self, variable: Variable) -> Array:
        """Of a numeric variable: (size, rows)."""
        if variable.formula is None:  # not kept, as a sparse matrix's columns would then all be dense at once
            return self.argument(variable)[None]
        if variable.name not in self._values:
            argument = self.argument(variable)
            self._values[variable.name] = variable.basis.values(argument) if variable.basis else argument[None]
        return self._values[variable.name]

    def slopes(self, variable: Variable, column: str) -> Array:
        """The derivatives of its `values` by a column."""
        inner = np.atleast_2d(calls.slope(variable.expression, self._floats(variable), column))
        if variable.basis is None:
            return inner
        outer = variable.basis.slopes(self.argument(variable))
        return outer if variable.expression == column else np.asarray(outer * inner)

    def cells(self, term: Term, slope_of: tuple[Variable, str] | None = None) -> Cells:
        """``slope_of`` is a variable and a column, whose `slopes` then take the place of that variable's values."""
        codes, shifts, blocks, stride, size = np.zeros(1, np.intp), np.zeros(1, np.intp), [], 1, term.size
        for variable in term.variables:
            if variable.levels:
                factor, places = self.factors[variable.name]
                steps = np.where(places < variable.has_reference, size, (places - variable.has_reference) * stride)
                own = np.append(steps, size).take(factor.codes)  # code -1 is a missing value
                codes = np.minimum(codes + own, size) if codes.any() else own
            else:
                is_sloped = slope_of is not None and slope_of[0] == variable
                blocks.append(self.slopes(*slope_of) if slope_of and is_sloped else self.values(variable))
                shifts = (stride * np.arange(variable.size)[:, None] + shifts).ravel()
            stride *= variable.size
        return Cells(codes, shifts, reduce(_products, blocks) if blocks else np.ones((1, 1)), size)

    def _floats(self, variable: Variable) -> dict[str, Array]:
        return {name: np.asarray(self.numbers[name], np.float64) for name in variable.columns}

    def _require_defined(self, name: str, values: Array, columns: dict[str, Array]) -> None:
        """Rows that were missing or infinite to begin with are reported elsewhere."""
        inputs = np.broadcast_arrays(*columns.values())
        if (is_wrong := ~np.isfinite(values) & np.isfinite(inputs).all(axis=0)).any():
            row = int(is_wrong.argmax())
            verbs = ["is" if column.size == values.size else "is set to" for column in columns.values()]
            found = listing(map("column {!r} {} {:.10g}".format, columns, verbs, (one[row] for one in inputs)))
            raise ValueError(f"{name} has no finite value in {self.origin.describe(row)}, where {found}")


def _products(fast: Array, slow: Array) -> Array:
    products = slow[:, None] * fast
    return np.asarray(products.reshape(len(fast) * len(slow), products.shape[-1]))


class Encoded(NamedTuple):
    design: Design
    unseen: Unseen
    unseen_rows: Array | None = None


def completed(terms: Terms, batch: Batch) -> Batch:
    """With the columns that the terms are made from: named as in training, and filled in if it did so."""
    if terms.table is None:
        return batch
    if isinstance(batch.predictors, Design):
        _require_matrix_will_do(terms, batch.predictors)
        batch = batch.as_table(terms.predictors or ()) if terms.fills else batch
    return filled(batch, terms.fills)


def encode(terms: Terms, batch: Batch) -> Encoded:
    """The design of a batch that is `completed`, and any levels in it that the terms lack."""
    predictors, n_rows = batch.predictors, batch.n_rows
    if isinstance(predictors, Design):
        return Encoded(_encode_matrix(terms, predictors), Counter())
    if terms.table is None:  # by position, unless the table uses the model's own names
        names = terms.names if predictors.keys() >= {*terms.names} else predictors
        matrix = encode(Terms.of_table(tuple(map(Term.numeric, names))), batch).design
        return Encoded(_encode_matrix(terms, matrix), Counter())
    frame = Frame.of(terms.variables, predictors, batch.origin)
    encoded = Encoded(_design_of(terms, frame, n_rows), *unseen_levels(terms.variables, frame))
    return _with_absorbed(encoded, terms.absorbed, predictors, batch) if terms.absorbed else encoded


def _with_absorbed(encoded: Encoded, factors: Sequence[Variable], columns: dict[str, Column], batch: Batch) -> Encoded:
    frame, design = Frame.of(factors, columns, batch.origin), encoded.design
    levels = _codes([Term((factor,)) for factor in factors], frame, batch.n_rows)
    unseen, rows = unseen_levels(factors, frame)
    masks = [mask for mask in (encoded.unseen_rows, rows) if mask is not None]
    design = Design(design.dense, blocks=[*design.blocks[1:], levels])
    return Encoded(design, encoded.unseen | unseen, np.logical_or.reduce(masks) if masks else None)


def _design_of(terms: Terms, frame: Frame, n_rows: int) -> Design:
    dense, coded, sparse = terms.by_block
    blocks = [make(some, frame, n_rows) for make, some in ((_indicators, coded), (_entries, sparse)) if some]
    return Design(side_by_side(_dense_columns(dense, frame, n_rows), n_rows), blocks=blocks)


def matrix_of(terms: Terms, frame: Frame, n_rows: int) -> BlockMatrix:
    """The design of one run of rows, with its ones, for products with several vectors at once."""
    if terms.size > _NARROW:
        return _design_of(terms, frame, n_rows).centred()
    ordered, cells = list(chain(*terms.by_block)), np.empty((1 + terms.size, n_rows))
    cells[0] = 1.0
    for term, span in zip(ordered, spans([term.size for term in ordered], start=1), strict=True):
        _write_out(term, frame, cells[span])
    return BlockMatrix([cells.T])


def _require_matrix_will_do(terms: Terms, design: Design) -> None:
    if terms.categorical:
        raise ValueError(f"X must be a table, as in training, to supply the levels of {listing(terms.categorical)}")
    if terms.formula is not None:
        raise ValueError(f"X must be a table, as in training, with the columns {listing(terms.predictors or ())}")
    _require_width(design.width - 1, len(terms.predictors or ()))


def _require_width(found: int, wanted: int) -> None:
    if found != wanted:
        raise ValueError(f"X has {counted(found, 'column')}, but the model has {wanted:,}")


def _encode_matrix(terms: Terms, design: Design) -> Design:
    _require_width(design.width - 1, terms.size)
    if not terms.densified:
        return design
    moved = 1 + np.array(terms.densified)
    others = design.select(np.setdiff1d(np.arange(design.width), moved))
    return Design(design.select(moved).centred().toarray()[:, 1:], blocks=others.blocks)


def _dense_columns(terms: list[Term], frame: Frame, n_rows: int) -> list[Array]:
    """The dense block's columns. One that is a plain column of the table is not copied."""
    computed = {place: np.empty((term.size, n_rows)) for place, term in enumerate(terms) if term.column is None}

    def compute(run: slice) -> None:
        rows = frame if n_rows <= _RUN else frame.take(run)  # the frame keeps its values, for the caller too
        for place, out in computed.items():
            _write_out(terms[place], rows, out[:, run])

    if computed:
        threads.in_runs(compute, n_rows, _RUN)
    blocks = (computed[at] if at in computed else [frame.numbers[term.name]] for at, term in enumerate(terms))
    return [column for block in blocks for column in block]


def _write_out(term: Term, frame: Frame, out: Array) -> None:
    """Every cell of a term, zeros and all, with a row for each coefficient."""
    codes, shifts, values, size = frame.cells(term)
    if shifts.size == size and not codes.any():
        out[:] = values
        return
    for code in term.codes:
        is_level = codes == code
        for shift, row in zip(shifts, values, strict=True):
            np.multiply(row, is_level, out=out[code + shift])


def _indicators(terms: list[Term], frame: Frame, n_rows: int) -> Block:
    block = _codes(terms, frame, n_rows)
    is_mostly_coded = np.count_nonzero(block.codes == block.shape[1]) <= _MOST_AT_REFERENCE * block.codes.size
    return block if is_mostly_coded else Sparse(block.matrix(), may_repeat=False)


def _codes(terms: list[Term], frame: Frame, n_rows: int) -> Codes:
    columns = spans([term.size for term in terms])
    width = columns[-1].stop
    codes: Array = np.empty((n_rows, len(terms)), _index_type(n_rows * len(terms)))
    lookups = [_lookup(term, frame, span, width) for term, span in zip(terms, columns, strict=True)]

    def look_up(run: slice) -> None:
        for at, term in enumerate(terms):
            own = frame.factors[term.name].factor.codes[run] if term.factor else frame.take(run).cells(term).codes
            codes[run, at] = lookups[at].take(own)

    threads.in_runs(look_up, n_rows, _RUN)
    return Codes(codes, width)


def _lookup(term: Term, frame: Frame, span: slice, width: int) -> Array:
    """The block's column for each of a factor's own codes, or an interaction's. The last is for a row with none."""
    if (factor := term.factor) is None:
        return np.r_[span, width]
    places = frame.factors[factor.name].places - factor.has_reference
    return np.r_[np.where(places < 0, width, span.start + places), width]


def _entries(terms: list[Term], frame: Frame, n_rows: int) -> Block:
    """For interactions of numbers with many levels. A row has an entry for each number, or none at a reference."""
    from scipy.sparse import csr_array

    columns, places = spans([term.size for term in terms]), spans([term.cells_per_row for term in terms])
    shape, width = (n_rows, places[-1].stop), columns[-1].stop
    values, indices = np.empty(shape), np.empty(shape, _index_type(shape[0] * shape[1]))

    def compute(run: slice) -> None:
        rows = frame.take(run)
        for term, span, place in zip(terms, columns, places, strict=True):
            cells = rows.cells(term)
            found = np.where(cells.codes < cells.size, span.start + cells.codes + cells.shifts[:, None], width)
            values[run, place], indices[run, place] = cells.values.T, found.T

    threads.in_runs(compute, n_rows, _RUN)
    is_stored = indices < width
    starts = np.r_[0, np.cumsum(is_stored.sum(axis=1))].astype(indices.dtype)
    return Sparse(csr_array((values[is_stored], indices[is_stored], starts), (n_rows, width)), may_repeat=False)


def _index_type(n_entries: int) -> type[np.signedinteger[Any]]:
    """The smaller type that can count a sparse block's entries."""
    return np.int32 if n_entries < 2**31 else np.int64


def unseen_levels(variables: Sequence[Variable], frame: Frame) -> tuple[Unseen, Array | None]:
    """The levels in a frame that the variables lack, and a mask of their rows, or None if there are none."""
    unseen: Unseen = Counter()
    masks = []
    for variable in (one for one in variables if one.levels):
        factor, places = frame.factors[variable.name]
        if (places < 0).any():
            counts, name = factor.counts() * (places < 0), variable.columns[0]
            unseen.update({(name, factor.levels[code]): int(counts[code]) for code in np.flatnonzero(counts)})
            masks.append(np.r_[places < 0, False][factor.codes])
    return unseen, np.logical_or.reduce(masks) if unseen else None


def describe_unseen(unseen: Unseen) -> str:
    found = (f"column {name!r} has {level!r} in {counted(count, 'row')}" for (name, level), count in unseen.items())
    return f"levels not seen in training: {listing(found)}"
