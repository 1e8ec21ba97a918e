"""The Numba backend: serial, vectorised kernels over fixed blocks of rows, on our own threads."""

from __future__ import annotations

import numpy as np

from .. import threads
from ..protocol import Backend, Descent, Order, Sums
from ..rows import Array, Rows
from . import kernels
from .layout import Layout
from .simd import LANES

_NONE, _NO_LABELS = np.empty(0), np.empty(0, np.uint8)
# The most cells that one compiled descent reads before Python can notice Ctrl-C: about 0.1 s.
_CELLS_BETWEEN_INTERRUPTS = 50_000_000


class NumbaBackend(Backend):
    def __init__(self, rows: Rows, threads: int | None = None) -> None:
        super().__init__(rows, threads)
        self._layout = Layout(rows.design)
        labelled = rows.outcome.dtype == bool
        response = (
            np.ascontiguousarray(rows.outcome).view(np.uint8) if labelled else _NO_LABELS,
            _NONE if labelled else _floats(rows.outcome),
            _floats(rows.weight),
            _floats(rows.offset),
        )
        self._data = (self._layout.kind, *self._layout.blocks, response)

    def evaluate(self, theta: Array, centre: Array, order: Order = "gradient") -> Sums:
        theta, centre = _floats(theta), _floats(centre)
        width, pitch = theta.size, theta.size + LANES
        lines = 1 if order == "gradient" else 3 if order == "outline" else 1 + pitch

        def sweep(span: tuple[int, int, int]) -> tuple[float, Array]:
            sums = np.zeros(lines * pitch)
            if order == "gradient":
                return kernels.first_order(*self._data, span, theta, centre, _scratch(span), sums), sums
            scratch = _scratch(span, centre.size)
            return kernels.second_order(*self._data, span, theta, centre, scratch, sums, order == "hessian"), sums

        loss, sums = threads.fold(sweep, self._layout.spans(order), _add, self.threads)
        if order == "gradient":
            return Sums(loss, sums[:width])
        if order == "outline":
            sums[2 * pitch] = sums[pitch]
            return Sums(loss, sums[:width], sums.reshape(3, pitch)[1:, :width])
        hessian = np.empty(width * width)
        kernels.unfold("", sums, width, hessian)
        return Sums(loss, sums[:width].copy(), hessian.reshape(width, width))

    def margins(self, theta: Array, centre: Array) -> Array:
        theta, centre, out = _floats(theta), _floats(centre), np.empty(self.rows.design.n_rows)

        def sweep(span: tuple[int, int, int]) -> None:
            kernels.margins_of(*self._data[:-1], span, theta, centre, _scratch(span), out)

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
            kernels.descend(*self._data, spans[0], *state, constants, history[first : first + batch])
        return theta, history


def _floats(values: Array | None) -> Array:
    return _NONE if values is None else np.ascontiguousarray(values, np.float64)


def _scratch(span: tuple[int, int, int], packed_columns: int = 0) -> Array:
    return np.empty(span[2] * (3 + packed_columns + LANES) + LANES)


def _add(total: tuple[float, Array], part: tuple[float, Array]) -> tuple[float, Array]:
    return total[0] + part[0], np.add(total[1], part[1], out=total[1])
