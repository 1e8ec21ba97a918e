"""The Numba backend: serial, vectorised kernels over fixed blocks of rows, on our own threads."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import threads
from ..arrays import ALL, Array, flat, take
from ..caching import cached_property
from ..protocol import DIAGONAL, GRADIENT, HESSIAN, Backend, Descent, Order, Sums
from ..rows import Design, Rows
from . import kernels
from .layout import NO_LABELS, NO_VALUES, KernelLayout, Span, add_in_place, floats, response_of
from .simd import LANES
from .sparse import LEDGER, selected

if TYPE_CHECKING:
    from .class_passes import ClassPasses

_NO_RESPONSE = (NO_LABELS, NO_VALUES, NO_VALUES, NO_VALUES)
# The most cells that one compiled descent reads before Python can notice Ctrl-C: about 0.1 s.
_CELLS_BETWEEN_INTERRUPTS = 50_000_000
_GOALS = {GRADIENT: kernels.GRADIENT, DIAGONAL: kernels.DIAGONAL, HESSIAN: kernels.HESSIAN}


class NumbaBackend(Backend):
    def __init__(self, rows: Rows, threads: int | None = None, layout: KernelLayout | None = None) -> None:
        super().__init__(rows, threads)
        self._layout = layout or KernelLayout(rows.design)
        self._class_passes: dict[int, ClassPasses] = {}

    @cached_property
    def _response(self) -> tuple[Array, Array, Array, Array]:
        return response_of(self.rows.outcome, self.rows.weight, self.rows.offset)

    @cached_property
    def _class_response(self) -> tuple[Array, Array, Array]:
        """For many classes: (classes, weights, offsets)."""
        return flat(self.rows.outcome, np.int32), floats(self.rows.weight), floats(self.rows.offset).ravel()

    def evaluate(self, theta: Array, centre: Array, order: Order = GRADIENT) -> Sums:
        if order == GRADIENT and self._layout.epoch_spans:
            return self._epoch(floats(theta), floats(centre))
        return self._sums(self._response, theta, centre, order, is_gram=False)

    def _epoch(self, theta: Array, centre: Array) -> Sums:
        """The loss and gradient by `kernels.epoch`. The general sweep takes the rows that fill no tile."""
        layout, response, has_centre = self._layout, self._response, bool(centre.any())
        spans, kind, constants = layout.epoch_spans, (layout.kind, has_centre), (theta, centre if has_centre else None)

        def run(span: Span) -> tuple[float, Array]:
            dense, _ = layout.blocks(span[2])
            sums, scratch = np.zeros(theta.size + LANES), np.zeros(3 * span[2] + LANES)
            return kernels.epoch(kind, dense, response, span, layout.streams, *constants, scratch, sums), sums

        total = threads.fold(run, spans, add_in_place, self.threads)
        _, done, tile = spans[-1]
        if done < self.rows.design.n_rows:
            rest, task = [(done, self.rows.design.n_rows, tile)], (kernels.GRADIENT, False, kernels.NO_PLACES)
            total = add_in_place(total, self._sweep(rest, response, theta, centre, task, 1))
        return Sums(total[0], total[1][: theta.size])

    def gram(self, weights: Array | None, centre: Array, order: Order = HESSIAN) -> Array:
        response, zeros = (NO_LABELS, NO_VALUES, floats(weights), NO_VALUES), np.zeros(self.rows.design.width)
        return np.asarray(self._sums(response, zeros, centre, order, is_gram=True).hessian)

    def gram_times(self, weights: Array | None, centre: Array, vector: Array) -> Array:
        response = NO_LABELS, NO_VALUES, floats(weights), NO_VALUES
        return self._sums(response, vector, centre, GRADIENT, is_gram=True).gradient

    def border(self, weights: Array, centre: Array, columns: Array) -> Array:
        design, zeros = self.rows.design, self._padded(np.zeros(self.rows.design.width))
        n_dense, size, pitch = design.n_dense, design.n_dense + columns.size, zeros.size + LANES
        places = np.full(zeros.size - 1 - n_dense, -1, np.int32)
        places[columns - 1 - n_dense] = np.arange(columns.size)
        response, spans = (NO_LABELS, NO_VALUES, floats(weights), NO_VALUES), self._layout.border_spans(size)
        sums = self._sweep(spans, response, zeros, centre, (kernels.BORDER, True, places), 2 + size + LANES)[1]
        border, first_row = np.empty((design.width, 1 + size)), sums[pitch : pitch + design.width]
        border[:, 0], border[0, 1:] = first_row, first_row[np.r_[1 : 1 + n_dense, columns]]
        border[1:, 1:] = sums[2 * pitch :].reshape(pitch, -1)[: design.width - 1, 1 : 1 + size]
        corner = border[1 : 1 + n_dense, 1 : 1 + n_dense]
        corner[:] = np.where(np.tri(n_dense, dtype=bool), corner, corner.T)
        border[1 : 1 + n_dense, 1 + n_dense :] = border[columns, 1 : 1 + n_dense].T
        return border

    def _sums(self, response: Any, theta: Array, centre: Array, order: Order, is_gram: bool) -> Sums:
        width, theta, task = theta.size, self._padded(theta), (_GOALS[order], is_gram, kernels.NO_PLACES)
        lines = {GRADIENT: 1, DIAGONAL: 3, HESSIAN: 1 + theta.size + LANES}[order]
        loss, sums = self._sweep(self._layout.spans(order), response, theta, centre, task, lines)
        if order == GRADIENT:
            return Sums(loss, sums[:width])
        table = sums.reshape(lines, -1)
        if order == DIAGONAL:
            table[2, 0] = table[1, 0]
            return Sums(loss, sums[:width], table[1:, :width])
        return Sums(loss, sums[:width].copy(), _symmetric(table[1 : 1 + width, :width], 1 + centre.size))

    def _sweep(
        self, spans: list[Span], response: Any, theta: Array, centre: Array, task: tuple[int, bool, Array], lines: int
    ) -> tuple[float, Array]:
        """The loss, and so many lines of sums."""
        centre, size = floats(centre), lines * (theta.size + LANES)

        def sweep(span: Span) -> tuple[float, Array]:
            sums, scratch = np.zeros(size), self._scratch(span, task[0])
            return kernels.sweep(*self._data(span, response), theta, centre, *scratch, *task, sums), sums

        return threads.fold(sweep, spans, add_in_place, self.threads)

    def margins(self, theta: Array, centre: Array) -> Array:
        theta, centre, out = self._padded(theta), floats(centre), np.empty(self.rows.design.n_rows)

        def sweep(span: Span) -> None:
            task = (kernels.ETA, False, kernels.NO_PLACES)
            kernels.sweep(*self._data(span, _NO_RESPONSE), theta, centre, *self._scratch(span, kernels.ETA), *task, out)

        threads.each(sweep, self._layout.spans(GRADIENT), self.threads)
        return out

    def softmax(self, theta: Array, centre: Array, order: Order = GRADIENT) -> Sums:
        return self._passes_for(theta.shape[1]).softmax(self._class_response, theta, floats(centre), order)

    def class_margins(self, theta: Array, centre: Array, run: slice) -> Array:
        return self._passes_for(theta.shape[1]).margins(theta, floats(centre), run)

    def class_sums(self, values: Array, centre: Array, run: slice) -> Array:
        return self._passes_for(values.shape[1]).sums(floats(values), floats(centre), run)

    def _passes_for(self, n_classes: int) -> ClassPasses:
        if n_classes not in self._class_passes:
            from .class_passes import ClassPasses  # not before, so that two classes do not wait for it

            self._class_passes[n_classes] = ClassPasses(self.rows.design, self._layout, n_classes, self.threads)
        return self._class_passes[n_classes]

    def select(self, columns: Array) -> Design:
        design, entries = self.rows.design, self._layout.entries
        if entries is None:
            return design.select(columns)
        first, spans = design.centrable.stop, self._layout.spans(GRADIENT)
        chosen = selected(entries, design.width - first, columns[columns >= first] - first, spans, self.threads)
        return Design(take(design.dense, ALL, design.by_block(columns)[0]), blocks=[chosen])

    def rebind(self, rows: Rows) -> Backend:
        return NumbaBackend(rows, self.threads, self._layout) if type(self) is NumbaBackend else super().rebind(rows)

    def descend(self, theta: Array, descent: Descent, epochs: int) -> tuple[Array, Array]:
        design, (span, *others) = self.rows.design, self._layout.spans(GRADIENT)
        if others:  # threads must meet every epoch, and beside so many rows Python costs nothing
            return super().descend(theta, descent, epochs)
        theta, history = self._padded(theta).copy(), np.empty(epochs)
        state = (theta, np.zeros(design.n_dense), *self._scratch(span, kernels.GRADIENT), np.zeros(theta.size + LANES))
        constants = (*map(self._padded, descent[:3]), float(descent.total_weight))
        batch = max(1, int(_CELLS_BETWEEN_INTERRUPTS / (design.costs[0] + design.width)))
        for first in range(0, epochs, batch):
            kernels.descend(*self._data(span, self._response), *state, constants, history[first : first + batch])
        return theta[: design.width], history

    def _data(self, span: Span, response: Any) -> tuple[Any, ...]:
        return self._layout.kind, *self._layout.blocks(span[2]), response, span

    def _scratch(self, span: Span, goal: int) -> tuple[Array, Array]:
        """Room for a tile's rows and panels, and for the sparse columns' ledger."""
        design, is_first_order = self.rows.design, goal in (kernels.ETA, kernels.GRADIENT)
        for_tile = span[2] * (3 + LANES + (0 if is_first_order else design.n_dense)) + LANES
        if self._layout.entries is None or is_first_order:
            return np.empty(for_tile), NO_VALUES
        return np.empty(for_tile), np.empty(LEDGER * (design.width - design.n_dense) + 2 * LANES)

    def _padded(self, values: Array) -> Array:
        return np.append(values, 0.0) if self._layout.spare_columns else floats(values)


def _symmetric(sums: Array, first_sparse: int) -> Array:
    """The Hessian, from its first row and its lower triangle. Two sparse columns' sum is split over both triangles."""
    sums[1:, 0] = sums[0, 1:]
    if first_sparse == len(sums):
        return np.where(_lower_triangle(len(sums)), sums, sums.T)
    dense = sums[:first_sparse]
    dense[:] = np.tril(dense)
    hessian: Array = sums + sums.T
    np.fill_diagonal(hessian, sums.diagonal())
    return hessian


@lru_cache(maxsize=1)
def _lower_triangle(width: int) -> Array:
    return np.tri(width, dtype=bool)
