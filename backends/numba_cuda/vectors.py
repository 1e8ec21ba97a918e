"""`CudaVector`: checking, counting, recoding and sampling a value for each row, where it lies."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
from numba import float64, int64, uint64

from ..arrays import Array
from ..caching import cached_property
from ..vectors import DeviceVector, SamplePlan
from .kernels import summed, tree_total
from .memory import allocate, download, nothing, upload
from .runtime import SIMULATED, THREADS, CudaKernel, cuda, helper

_HASH_BITS = 32
_MASK, _MIXER = (1 << _HASH_BITS) - 1, 0x45D9F3B  # an odd number whose products spread each bit over the others


def draw(codes: Any, weight: Any, plan: SamplePlan, run: int) -> tuple[Any, Any]:
    """The rows, and how many each stands for. Each thread first counts its own, which tells it where they go."""
    by_thread, by_block = allocate((choose.blocks * THREADS,), np.int64), allocate((choose.blocks,), np.int64)
    given = (codes, weight, plan.stride, plan.rare_stride, plan.rare_class, float(plan.heavy), run, by_thread, by_block)
    choose(*given, nothing(np.int64), nothing())
    ends = np.cumsum(counts := download(by_block))
    chosen, stands_for = allocate((int(ends[-1]),), np.int64), allocate((int(ends[-1]),))
    if chosen.size:
        upload(ends - counts, into=by_block)
        choose(*given, chosen, stands_for)
    return chosen, stands_for


@helper
def _is_drawn(number: Any, stride: Any) -> Any:
    """True for one number in ``stride``."""
    mixed = number & _MASK
    for _ in range(2):
        mixed = ((mixed >> _HASH_BITS // 2) ^ mixed) * _MIXER & _MASK
    return mixed * stride <= _MASK


@CudaKernel
def choose(
    codes: Any,
    weight: Any,
    stride: Any,
    rare_stride: Any,
    rare_class: Any,
    heavy: Any,
    run: Any,
    by_thread: Any,
    by_block: Any,
    chosen: Any,
    stands_for: Any,
) -> None:
    """If ``chosen`` is empty, this only counts. Otherwise ``by_block`` says where each block's rows start."""
    shared, thread, own = cuda.shared.array(0, float64), int64(cuda.threadIdx.x), int64(cuda.grid(1))
    place = 0
    if chosen.size:
        place = by_block[cuda.blockIdx.x]
        for other in range(own - thread, own):
            place += by_thread[uint64(other)]
    for number in range(own, (codes.size + run - 1) // run, int64(cuda.gridsize(1))):
        is_run_drawn = _is_drawn(number, stride)
        for row in range(number * run, min((number + 1) * run, codes.size)):
            share, is_drawn = stride, is_run_drawn
            if weight.size and weight[uint64(row)] > heavy:
                share, is_drawn = 1, True
            elif rare_stride < stride and codes[uint64(row)] == rare_class:
                share, is_drawn = rare_stride, _is_drawn(row, rare_stride)
            if is_drawn and chosen.size:
                chosen[uint64(place)], stands_for[uint64(place)] = row, share
            place += 1 if is_drawn else 0
    if not chosen.size:
        by_thread[uint64(own)] = place
        total = tree_total(shared, float64(place), thread, thread, THREADS, 1)
        if thread == 0:
            by_block[cuda.blockIdx.x] = int64(total)


_MOST_LABELS = 1024  # from the least to the greatest. Counting them takes a read for every `_CLASSES_AT_ONCE`
_LARGEST_LABEL = 2.0**52  # float64 holds all whole numbers up to here, and no fractions beyond
_CLASSES_AT_ONCE = 4  # their totals are in registers
_TOTALS_AT_ONCE = 2 * _CLASSES_AT_ONCE
_LARGE_BLOCK = THREADS if SIMULATED else 4 * THREADS  # threads. There are then few blocks, whose results all come back
_LEAST, _GREATEST, _SMALLEST, _LEAST_POSITIVE, _LEAST_WHOLE, _MISSING, _KINDS = range(7)


class CudaVector(DeviceVector):
    _on_host: Array | None = None

    def __init__(self, array: Any, dtype: Any = None, counts: Array | None = None) -> None:
        """``dtype`` is how the host reads the same bytes. ``counts`` are the rows with each code, if known."""
        super().__init__(int(array.size), array.dtype if dtype is None else dtype)
        self.array, self._counts = array, counts

    @classmethod
    def of(cls, values: Any) -> CudaVector:
        """Values in host memory are uploaded, and will not be fetched back."""
        if isinstance(values, CudaVector):
            return values
        vector = cls(upload(values.view(_stored_as(values.dtype))), values.dtype)
        vector._on_host = values
        return vector

    @cached_property
    def _summary(self) -> Array:
        summarise(self.array, found := allocate((summarise.blocks, _KINDS + 2)))
        return download(found)

    @property
    def extremes(self) -> Array:
        if self._counts is not None:
            return np.flatnonzero(self._counts).astype(np.float64)
        return self._summary[:, :_KINDS].ravel()

    @property
    def total_and_count(self) -> tuple[float, int]:
        with np.errstate(over="ignore", invalid="ignore"):
            total, count = self._summary[:, _KINDS:].sum(axis=0)
        return float(total), int(count)

    def distinct(self) -> tuple[Array, CudaVector] | None:
        few = self.extremes
        if not np.abs(few).max() < _LARGEST_LABEL or (few != np.rint(few)).any() or np.ptp(few) >= _MOST_LABELS:
            return None
        first = int(few.min())
        counts = self._totals(first, int(np.ptp(few)) + 1, None)[1]
        used = np.flatnonzero(counts)
        # The codes are stored as a fit's outcomes are, so that most fits can use them as they are.
        stored, dtype = (np.uint8, np.int8) if used.size <= 2 else (np.int32, np.int32)
        codes = self._recoded(first, (np.cumsum(counts > 0) - 1).astype(stored))
        return (first + used).astype(self.dtype), CudaVector(codes, dtype, counts[used])

    def looked_up(self, table: Array) -> CudaVector:
        is_same = self.array.dtype == _stored_as(table.dtype) and np.array_equal(table, np.arange(table.size))
        counts = None
        if self._counts is not None and table.dtype.kind in "bi":
            counts = np.bincount(table, self._counts).astype(np.int64)
        return CudaVector(self.array if is_same else self._recoded(0, table), table.dtype, counts)

    def class_totals(self, weight: Any, n_classes: int) -> tuple[Array, Array]:
        if weight is None and self._counts is not None and self._counts.size == n_classes:
            return self._counts.astype(np.float64), self._counts
        return self._totals(0, n_classes, weight)

    def drawn(self, weight: Any, plan: SamplePlan, run: int) -> tuple[CudaVector, CudaVector]:
        chosen, stands_for = draw(self.array, floats(weight), plan, run)
        return CudaVector(chosen), CudaVector(stands_for)

    def scaled(self, factors: DeviceVector | float = 1.0, divisor: float = 1.0) -> CudaVector:
        each, factor = (floats(factors), 1.0) if isinstance(factors, DeviceVector) else (nothing(), float(factors))
        if not each.size and factor == divisor == 1 and self.dtype == np.float64 and self.array.strides == (8,):
            return self
        if each.size not in (0, self.size):
            raise ValueError(f"vectors of {self.size} and {each.size} values cannot be multiplied")
        scale(self.array, each, factor, divisor, out := allocate(self.shape))
        return CudaVector(out)

    def _taken(self, rows: DeviceVector) -> CudaVector:
        look_up(CudaVector.of(rows).array, 0, self.array, out := allocate(rows.shape, self.array.dtype))
        return CudaVector(out, self.dtype)

    def _fetch(self) -> Array:
        if self._on_host is not None:
            return self._on_host
        if self.array.strides != (self.dtype.itemsize,):
            look_up(nothing(np.int64), 0, self.array, out := allocate(self.shape, self.array.dtype))
            return download(out).view(self.dtype)
        return download(self.array).view(self.dtype)

    def _recoded(self, first: int, table: Array) -> Any:
        placed = CudaVector.of(table).array
        look_up(self.array, first, placed, out := allocate(self.shape, placed.dtype))
        return out

    def _totals(self, first: int, n_classes: int, weight: Any) -> tuple[Array, Array]:
        count_classes(self.array, first, floats(weight), blocks := allocate((count_classes.blocks, 2 * n_classes)))
        with np.errstate(over="ignore"):
            totals = download(blocks).sum(axis=0) if n_classes <= _CLASSES_AT_ONCE else download(summed(blocks))
        return totals[:n_classes], totals[n_classes:].astype(np.int64)


def floats(values: Any) -> Any:
    """On the device, or empty for None. A matrix becomes a vector, row after row."""
    if isinstance(values, CudaVector):
        return values.scaled().array
    return nothing() if values is None else upload(np.asarray(values, np.float64).ravel())


def _stored_as(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """One compiled kernel serves booleans and bytes."""
    return np.dtype(np.uint8) if dtype.kind == "b" else dtype


@helper
def _rank(kind: Any, value: Any) -> Any:
    """Of the values, the one with the greatest rank is the extreme of that kind."""
    size = abs(value)
    if kind == _LEAST_WHOLE:
        fraction = size - int64(size) if size < _LARGEST_LABEL else 0.0
        return fraction * (1.0 - fraction)
    if kind == _MISSING:
        return 1.0 if value != value else 0.0
    if kind == _LEAST_POSITIVE:
        return -value if value > 0 else -math.inf
    return -value if kind == _LEAST else value if kind == _GREATEST else -size


@partial(CudaKernel, resident=1, shared=_LARGE_BLOCK, threads=_LARGE_BLOCK)
def summarise(values: Any, found: Any) -> None:
    """Each block finds an extreme of each kind, then the sum, then the number that are not zero."""
    shared, best = cuda.shared.array(0, float64), cuda.local.array(_KINDS, float64)
    thread, total, count = int64(cuda.threadIdx.x), 0.0, 0.0
    for kind in range(_KINDS):
        best[kind] = float64(values[0])
    for row in range(int64(cuda.grid(1)), values.size, int64(cuda.gridsize(1))):
        value = float64(values[uint64(row)])
        total, count = total + value, count + (1.0 if value != 0 else 0.0)
        for kind in range(_KINDS):
            if _rank(kind, value) > _rank(kind, best[kind]):
                best[kind] = value
    for kind in range(_KINDS):
        shared[thread], half = best[kind], _LARGE_BLOCK
        while half > 1:
            half //= 2
            cuda.syncthreads()
            if thread < half and _rank(kind, shared[thread + half]) > _rank(kind, shared[thread]):
                shared[thread] = shared[thread + half]
        if thread == 0:
            found[cuda.blockIdx.x, kind] = shared[0]
        cuda.syncthreads()
    total = tree_total(shared, total, thread, thread, _LARGE_BLOCK, 1)
    count = tree_total(shared, count, thread, thread, _LARGE_BLOCK, 1)
    if thread == 0:
        found[cuda.blockIdx.x, _KINDS], found[cuda.blockIdx.x, _KINDS + 1] = total, count


@partial(CudaKernel, resident=1, shared=_LARGE_BLOCK, threads=_LARGE_BLOCK)
def count_classes(labels: Any, first: Any, weight: Any, totals: Any) -> None:
    """Each block's weight for each label from ``first`` up, and then its rows that have any weight."""
    shared, sums = cuda.shared.array(0, float64), cuda.local.array(_TOTALS_AT_ONCE, float64)
    thread, n_classes = int64(cuda.threadIdx.x), totals.shape[1] // 2
    for start in range(0, n_classes, _CLASSES_AT_ONCE):
        for place in range(_TOTALS_AT_ONCE):
            sums[place] = 0.0
        for row in range(int64(cuda.grid(1)), labels.size, int64(cuda.gridsize(1))):
            own, row_weight = _whole(labels[uint64(row)]) - first - start, weight[uint64(row)] if weight.size else 1.0
            for place in range(_CLASSES_AT_ONCE):
                sums[2 * place] += row_weight if own == place else 0.0
                sums[2 * place + 1] += 1.0 if own == place and row_weight > 0 else 0.0
        for place in range(_TOTALS_AT_ONCE):
            total = tree_total(shared, sums[place], thread, thread, _LARGE_BLOCK, 1)
            if thread == 0 and start + place // 2 < n_classes:
                totals[cuda.blockIdx.x, place % 2 * n_classes + start + place // 2] = total


@helper
def _whole(value: Any) -> Any:
    return int64(float64(value))  # float16 has no direct way


@CudaKernel
def look_up(places: Any, first: Any, table: Any, out: Any) -> None:
    """``table[places - first]``, or with no places a plain copy."""
    for row in range(int64(cuda.grid(1)), out.size, int64(cuda.gridsize(1))):
        out[uint64(row)] = table[uint64(_whole(places[uint64(row)]) - first if places.size else row)]


@CudaKernel
def scale(values: Any, factors: Any, factor: Any, divisor: Any, out: Any) -> None:
    for row in range(int64(cuda.grid(1)), out.size, int64(cuda.gridsize(1))):
        out[uint64(row)] = float64(values[uint64(row)]) * (factors[uint64(row)] if factors.size else factor) / divisor
