"""Passes for many classes: the arrays that their kernel needs, and its spans shared among threads."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import threads
from ..arrays import Array, flat
from ..protocol import GRADIENT, Order, Sums
from ..rows import Design
from . import class_kernels
from .class_kernels import plan_for, spans_for
from .layout import KernelLayout, add_in_place

_NONE, _NO_LABELS = np.empty(0), np.empty(0, np.int32)


class ClassPasses:
    """For one design and one number of classes."""

    def __init__(self, design: Design, layout: KernelLayout, n_classes: int, n_threads: int | None) -> None:
        self._design, self._threads, self._blocks = design, n_threads, (layout.plain_dense(), layout.entries)
        dense = self._blocks[0]
        self._kind: Any = (type(dense), None if dense is None else dense.values.dtype, layout.kind[1])
        self._plan = plan = plan_for(design, layout, n_classes)
        self._height = design.width + layout.spare_columns
        self._scratch_size = class_kernels.scratch_size(plan)
        self._all_spans = spans_for(design, plan, 0, design.n_rows)
        #: Spans' gradients that have been added up. The page faults of new ones can double a wide sparse pass.
        self._spares: list[Array] = []

    def softmax(self, response: Any, theta: Array, centre: Array, order: Order) -> Sums:
        goal = class_kernels.GRADIENT if order == GRADIENT else class_kernels.DIAGONAL
        loss, sums = self._add_up(self._all_spans, response, goal, self._padded(theta), centre)
        lines = self._unpadded(sums)
        return Sums(loss, lines[0], None if order == GRADIENT else lines[1:])

    def margins(self, theta: Array, centre: Array, run: slice) -> Array:
        start, stop, _ = run.indices(self._design.n_rows)
        theta, out = self._padded(theta), np.empty((max(0, stop - start), self._plan.n_classes))

        def sweep(span: tuple[int, int]) -> None:
            rest = out[span[0] - start :].ravel()
            self._sweep(span, (_NO_LABELS, _NONE, _NONE), class_kernels.MARGINS, theta, centre, rest)

        threads.each(sweep, spans_for(self._design, self._plan, start, stop), self._threads)
        return out

    def sums(self, values: Array, centre: Array, run: slice) -> Array:
        spans = spans_for(self._design, self._plan, *run.indices(self._design.n_rows)[:2])
        _, sums = self._add_up(spans, (_NO_LABELS, _NONE, values.ravel()), class_kernels.SUMS, _NONE, centre)
        return np.asarray(self._unpadded(sums)[0])

    def _add_up(
        self, spans: list[tuple[int, int]], response: Any, goal: int, theta: Array, centre: Array
    ) -> tuple[float, Array]:
        """The loss, and the sums as the kernel lays them out."""
        (labels, weights, offsets), plan = response, self._plan
        lines = 3 if goal == class_kernels.DIAGONAL else 1
        spares = self._spares if lines == 1 else []

        def sweep(span: tuple[int, int]) -> tuple[float, Array]:
            sums = _zeros((lines, self._height * plan.pitch), [] if span is spans[0] else spares)
            own_offsets = offsets[(span[0] - spans[0][0]) * plan.n_classes :]
            return self._sweep(span, (labels, weights, own_offsets), goal, theta, centre, sums.ravel()), sums

        def add(total: tuple[float, Array], part: tuple[float, Array]) -> tuple[float, Array]:
            total = add_in_place(total, part)
            spares.append(part[1])
            return total

        return threads.fold(sweep, spans, add, self._threads)

    def _sweep(self, span: tuple[int, int], response: Any, goal: int, theta: Array, centre: Array, out: Array) -> Any:
        task = (response, span, self._plan, goal)
        return class_kernels.sweep(self._kind, *self._blocks, *task, theta, centre, np.zeros(self._scratch_size), out)

    def _padded(self, theta: Array) -> Array:
        if theta.shape == (self._height, self._plan.pitch):
            return flat(theta, np.float64).ravel()
        padded = np.zeros((self._height, self._plan.pitch))
        padded[: len(theta), : theta.shape[1]] = theta
        return padded.ravel()

    def _unpadded(self, sums: Array) -> Array:
        lines = sums.reshape(len(sums), self._height, -1)
        return np.ascontiguousarray(lines[:, : self._design.width, : self._plan.n_classes])


def _zeros(shape: tuple[int, int], spares: list[Array]) -> Array:
    try:
        spare = spares.pop()
    except IndexError:
        return np.zeros(shape)
    spare.fill(0.0)
    return spare
