"""The Numba backend: serial, vectorised kernels over fixed blocks of rows, on our own threads."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from .. import threads
from ..arrays import Array, flat
from ..protocol import DIAGONAL, GRADIENT, HESSIAN, Backend, Descent, Order, Sums
from ..rows import Rows
from . import kernels
from .layout import Layout
from .simd import LANES

_NONE, _NO_LABELS = np.empty(0), np.empty(0, np.uint8)
# The most cells that one compiled descent reads before Python can notice Ctrl-C: about 0.1 s.
_CELLS_BETWEEN_INTERRUPTS = 50_000_000
_GOALS = {GRADIENT: kernels.GRADIENT, DIAGONAL: kernels.DIAGONAL, HESSIAN: kernels.HESSIAN}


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

    def evaluate(self, theta: Array, centre: Array, order: Order = GRADIENT) -> Sums:
        return self._sums(self._response, theta, centre, order, is_gram=False)

    def gram(self, weights: Array | None, centre: Array, order: Order = HESSIAN) -> Array:
        response, zeros = (_NO_LABELS, _NONE, _floats(weights), _NONE), np.zeros(self.rows.design.width)
        return np.asarray(self._sums(response, zeros, centre, order, is_gram=True).hessian)

    def _sums(self, response: Any, theta: Array, centre: Array, order: Order, is_gram: bool) -> Sums:
        width, theta, centre = theta.size, self._padded(theta), _floats(centre)
        pitch = theta.size + LANES
        lines = {GRADIENT: 1, DIAGONAL: 3, HESSIAN: 1 + pitch}[order]

        def sweep(span: tuple[int, int, int]) -> tuple[float, Array]:
            sums, scratch = np.zeros(lines * pitch), _scratch(span, 0 if order == GRADIENT else centre.size)
            data = self._data(span, response)
            return kernels.sweep(*data, theta, centre, scratch, _GOALS[order], is_gram, sums), sums

        loss, sums = threads.fold(sweep, self._layout.spans(order), _add, self.threads)
        if order == GRADIENT:
            return Sums(loss, sums[:width])
        table = sums.reshape(lines, pitch)
        if order == DIAGONAL:
            table[2, 0] = table[1, 0]
            return Sums(loss, sums[:width], table[1:, :width])
        lower = table[1 : 1 + width, :width]
        lower[1:, 0] = lower[0, 1:]
        return Sums(loss, sums[:width].copy(), np.where(_lower_triangle(width), lower, lower.T))

    def margins(self, theta: Array, centre: Array) -> Array:
        theta, centre, out = self._padded(theta), _floats(centre), np.empty(self.rows.design.n_rows)

        def sweep(span: tuple[int, int, int]) -> None:
            kernels.sweep(*self._data(span, self._response), theta, centre, _scratch(span), kernels.ETA, False, out)

        threads.each(sweep, self._layout.spans(GRADIENT), self.threads)
        return out

    def descend(self, theta: Array, descent: Descent, epochs: int) -> tuple[Array, Array]:
        design, (span, *others) = self.rows.design, self._layout.spans(GRADIENT)
        if others:  # threads must meet every epoch, and beside so many rows Python costs nothing
            return super().descend(theta, descent, epochs)
        theta, history = self._padded(theta).copy(), np.empty(epochs)
        state = (theta, np.zeros(design.n_dense), _scratch(span), np.zeros(theta.size + LANES))
        constants = (*map(self._padded, descent[:3]), float(descent.total_weight))
        batch = max(1, int(_CELLS_BETWEEN_INTERRUPTS / (design.costs[0] + design.width)))
        for first in range(0, epochs, batch):
            kernels.descend(*self._data(span, self._response), *state, constants, history[first : first + batch])
        return theta[: design.width], history

    def _data(self, span: tuple[int, int, int], response: Any) -> tuple[Any, ...]:
        return self._layout.kind, *self._layout.blocks(span[2]), response, span

    def _padded(self, values: Array) -> Array:
        return np.append(values, 0.0) if self._layout.spare_columns else _floats(values)


def _floats(values: Array | None) -> Array:
    return _NONE if values is None else flat(values, np.float64)


def _scratch(span: tuple[int, int, int], packed_columns: int = 0) -> Array:
    return np.empty(span[2] * (3 + packed_columns + LANES) + LANES)


def _add(total: tuple[float, Array], part: tuple[float, Array]) -> tuple[float, Array]:
    return total[0] + part[0], np.add(total[1], part[1], out=total[1])


@lru_cache(maxsize=1)
def _lower_triangle(width: int) -> Array:
    return np.tri(width, dtype=bool)
