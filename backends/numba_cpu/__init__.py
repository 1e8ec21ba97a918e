"""The Numba backend: serial, vectorised kernels over fixed blocks of rows, on our own threads."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from .. import threads
from ..protocol import Backend, Descent, Order, Sums
from ..rows import Array, Rows
from . import kernels
from .kernels import GRADIENT, HESSIAN, MARGINS, OUTLINE
from .layout import Layout, flat
from .simd import LANES

_NONE, _NO_LABELS = np.empty(0), np.empty(0, np.uint8)
# The most cells that one compiled descent reads before Python can notice Ctrl-C: about 0.1 s.
_CELLS_BETWEEN_INTERRUPTS = 50_000_000


class NumbaBackend(Backend):
    def __init__(self, rows: Rows, threads: int | None = None) -> None:
        super().__init__(rows, threads)
        self._layout = Layout(rows.design)
        labelled = rows.outcome.dtype == bool
        self._response = (
            flat(rows.outcome).view(np.uint8) if labelled else _NO_LABELS,
            _NONE if labelled else _floats(rows.outcome),
            _floats(rows.weight),
            _floats(rows.offset),
        )

    def evaluate(self, theta: Array, centre: Array, order: Order = "gradient") -> Sums:
        theta, centre = _floats(theta), _floats(centre)
        width, pitch = theta.size, theta.size + LANES
        goal, lines = {"gradient": (GRADIENT, 1), "outline": (OUTLINE, 3), "hessian": (HESSIAN, 1 + pitch)}[order]

        def sweep(span: tuple[int, int, int]) -> tuple[float, Array]:
            sums, scratch = np.zeros(lines * pitch), _scratch(span, 0 if goal == GRADIENT else centre.size)
            return kernels.sweep(*self._data(span), theta, centre, scratch, goal, sums), sums

        loss, sums = threads.fold(sweep, self._layout.spans(order), _add, self.threads)
        if order == "gradient":
            return Sums(loss, sums[:width])
        table = sums.reshape(lines, pitch)
        if order == "outline":
            table[2, 0] = table[1, 0]
            return Sums(loss, sums[:width], table[1:, :width])
        lower = table[1 : 1 + width, :width]
        lower[1:, 0] = lower[0, 1:]
        return Sums(loss, sums[:width].copy(), np.where(_lower_triangle(width), lower, lower.T))

    def margins(self, theta: Array, centre: Array) -> Array:
        theta, centre, out = _floats(theta), _floats(centre), np.empty(self.rows.design.n_rows)

        def sweep(span: tuple[int, int, int]) -> None:
            kernels.sweep(*self._data(span), theta, centre, _scratch(span), MARGINS, out)

        threads.each(sweep, self._layout.spans("gradient"), self.threads)
        return out

    def descend(self, theta: Array, descent: Descent, epochs: int) -> tuple[Array, Array]:
        design, spans = self.rows.design, self._layout.spans("gradient")
        if len(spans) > 1:  # threads must meet every epoch, and beside so many rows Python costs nothing
            return super().descend(theta, descent, epochs)
        theta, history = np.array(theta, np.float64), np.empty(epochs)
        state = (theta, np.zeros(design.n_dense), _scratch(spans[0]), np.zeros(theta.size + LANES))
        constants = (*map(_floats, descent[:3]), float(descent.total_weight))
        batch = max(1, _CELLS_BETWEEN_INTERRUPTS // (design.stored + design.width + 8 * design.n_rows))
        for first in range(0, epochs, batch):
            kernels.descend(*self._data(spans[0]), *state, constants, history[first : first + batch])
        return theta, history

    def _data(self, span: tuple[int, int, int]) -> tuple[Any, ...]:
        return self._layout.kind, *self._layout.blocks(span[2]), self._response, span


def _floats(values: Array | None) -> Array:
    return _NONE if values is None else flat(values, np.float64)


def _scratch(span: tuple[int, int, int], packed_columns: int = 0) -> Array:
    return np.empty(span[2] * (3 + packed_columns + LANES) + LANES)


def _add(total: tuple[float, Array], part: tuple[float, Array]) -> tuple[float, Array]:
    return total[0] + part[0], np.add(total[1], part[1], out=total[1])


@lru_cache(maxsize=1)
def _lower_triangle(width: int) -> Array:
    return np.tri(width, dtype=bool)
