"""Which sweeps a pass with one linear predictor launches, and the memory that they work in."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array
from ..caching import cached_property
from .cross_products import partial_grams
from .kernels import add_rows, both_summed
from .matrix import DeviceMatrix
from .memory import allocate, download, nothing
from .sparse import DeviceSparse
from .sweep import ETA, FUSED, LEADING, SQUARES, SUMS, Tiling, sweep_kernel, widest_panel


class Response(NamedTuple):
    """Device vectors. The weights and the offsets are empty if there are none."""

    outcome: Any
    weight: Any
    offset: Any


class Passes:
    """Arguments and results are on the device, and the next pass overwrites a result.

    The first panel of the dense block is read once. Further panels and other blocks are read twice: once to
    add to a vector of linear predictors, and once to multiply a vector of residuals.
    """

    def __init__(self, dense: DeviceMatrix, sparse: DeviceSparse | None, width: int) -> None:
        self._dense, self._sparse, self._width, n_dense = dense, sparse, width, dense.shape[1]
        step = min(max(n_dense, 1), widest_panel(dense.by_rows))
        self._panels = range(0, max(n_dense, 1), step)
        self._tiling = Tiling.of(min(step, n_dense), dense.by_rows, dense.dtype.itemsize)

    def gradient(self, theta: Any, centre: Any, response: Response, curvatures: Any) -> Any:
        """The loss and then the gradient. ``curvatures`` takes the rows' own, unless it is empty."""
        residuals = self._per_row if self._panels[1:] or self._sparse is not None else nothing()
        self._first_panel(theta, centre, response, curvatures, residuals)
        return self._sum_columns(SUMS, self._panels[1:], centre, residuals)

    def with_hessian(self, theta: Any, centre: Any, response: Response) -> tuple[Array, Array]:
        """The same and the Hessian's cells, on the host. There must be no sparse block."""
        residuals = self._per_row if self._panels[1:] else nothing()
        self._first_panel(theta, centre, response, self.spare, residuals)
        self._sweep_columns(SUMS, self._panels[1:], centre, residuals)
        return both_summed(self._partial, partial_grams(self._dense, centre, self.spare))

    def residuals(self, theta: Any, centre: Any, response: Response) -> Any:
        """In a vector of their own."""
        self._first_panel(theta, centre, response, nothing(), out := allocate((self._dense.shape[0],)))
        return out

    def margins(self, theta: Any, centre: Any, offset: Any, out: Any = None) -> Any:
        return self._add_eta(theta, centre, offset, self._panels, self._per_row if out is None else out)

    def sums(self, factors: Any, centre: Any, mode: int = SUMS) -> Array:
        """Of each column, times the rows' factors, on the host."""
        return download(self._sum_columns(mode, self._panels, centre, factors))[1:]

    def outline(self, weights: Any, centre: Any) -> Array:
        return np.array([self.sums(weights, centre, mode) for mode in (SUMS, SQUARES)])

    def _first_panel(self, theta: Any, centre: Any, response: Response, curvatures: Any, residuals: Any) -> None:
        earlier = self._add_eta(theta, centre, response.offset, self._panels[1:], residuals)
        self._sweep(FUSED, 0, theta, centre, earlier, response.outcome, response.weight, residuals, curvatures)

    def _add_eta(self, theta: Any, centre: Any, earlier: Any, panels: range, out: Any) -> Any:
        if self._sparse is not None:
            self._sparse.add_eta(theta, 1 + self._dense.shape[1], earlier, out)
            earlier = out
        for first in panels:
            self._sweep(ETA, first, theta, centre, earlier, nothing(np.uint8), nothing(), out, nothing())
            earlier = out
        return earlier

    def _sweep_columns(self, mode: int, panels: range, centre: Any, factors: Any) -> None:
        for first in panels:
            self._sweep(mode, first, nothing(), centre, factors, nothing(np.uint8), nothing(), nothing(), nothing())

    def _sum_columns(self, mode: int, panels: range, centre: Any, factors: Any) -> Any:
        self._sweep_columns(mode, panels, centre, factors)
        add_rows(self._partial, nothing(ndim=2), self._sums)
        if self._sparse is not None:
            self._sparse.columns.sums(factors, mode == SQUARES, self._sums, LEADING + self._dense.shape[1])
        return self._sums

    def _sweep(self, mode: int, first: int, *vectors: Any) -> None:
        n_rows, n_dense = self._dense.shape
        stop = min(n_dense, first + self._panels.step)
        kernel = sweep_kernel(self._tiling.narrowed(stop - first), mode)
        kernel(self._dense.array, n_rows, first, stop, *vectors, self._partial)

    @cached_property
    def _partial(self) -> Any:
        return allocate((sweep_kernel(self._tiling, FUSED).blocks, LEADING + self._dense.shape[1]))

    @cached_property
    def _sums(self) -> Any:
        return allocate((1 + self._width,))

    @cached_property
    def _per_row(self) -> Any:
        return allocate((self._dense.shape[0],))

    @cached_property
    def spare(self) -> Any:
        """A second vector of the rows, which no pass touches unless it is handed it."""
        return allocate((self._dense.shape[0],))
