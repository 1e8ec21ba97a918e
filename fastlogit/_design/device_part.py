"""Parts on the CUDA backend. A pass is cheap there and a round trip is dear, so work for each row stays on the card."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

import numpy as np

from ..backends.arrays import Array
from ..backends.protocol import HESSIAN, Order, Sums
from ..backends.vectors import DeviceVector
from . import class_hessian
from .free import Free
from .part import Costs, Part
from .softmax_part import SoftmaxPart

if TYPE_CHECKING:
    from ..backends.numba_cuda.backend import CudaBackend

# How many times as fast as the host a data-centre card reads cells, multiplies dense ones, and multiplies sparse ones.
# These and the next are estimates, from an H200's rates. They steer only the speed.
_READING, _DENSE_PRODUCTS, _SPARSE_PRODUCTS = 100, 300, 10
_ROUND_TRIP = 800_000  # in the host's reads of a dense cell: a pass's launches and copies, or 0.2 ms


class DevicePart(Part):
    @property
    def _card(self) -> CudaBackend:
        return cast("CudaBackend", self.backend)

    @property
    def costs(self) -> Costs:
        (gradient, gram, _), design = super().costs, self.rows.design
        reading = design.costs[0]
        products = (gram - reading) / (_SPARSE_PRODUCTS if design.blocks[1:] else _DENSE_PRODUCTS)
        return Costs(gradient / _READING, reading / _READING + products, _ROUND_TRIP)

    def class_totals(self) -> tuple[Array, Array]:
        if not isinstance(outcome := self.rows.outcome, DeviceVector):
            return super().class_totals()
        return outcome.class_totals(self.rows.weight, max(2, self.family.depth))

    def residuals(self, theta: Array) -> Array:
        if not self.family.is_fused:
            return super().residuals(theta)
        return cast(Array, self._card.residuals(theta, self._dense_centre))


class DeviceSoftmaxPart(DevicePart, SoftmaxPart):
    def evaluate(self, theta: Array, order: Order, free: Free | None = None) -> Sums:
        sums = self._by_pairs(theta, free) if order == HESSIAN else None
        return super().evaluate(theta, order, free) if sums is None else sums

    def hessian(self, theta: Array, free: Free | None) -> Array:
        sums = self._by_pairs(theta, free)
        return super().hessian(theta, free) if sums is None else np.asarray(sums.hessian)

    def hessian_times(self, theta: Array, direction: Array) -> Array:
        by_class = self._by_class
        return self._card.class_hessian_times(by_class(theta), self._dense_centre, by_class(direction)).ravel()

    def largest_move(self, step: Array, start: Array | None) -> float:
        theta = None if start is None else self._by_class(start)
        return self._card.class_largest_move(self._by_class(step), self._dense_centre, theta)

    def _by_pairs(self, theta: Array, free: Free | None) -> Sums | None:
        """With the Hessian summed on the card. None if that cannot be, or if the host would be quicker."""
        design = self.rows.design
        free = free or Free.of_columns(np.arange(design.width), design.width, self.family.depth)
        on_host = min(class_hessian.costs(free, design.n_rows, design.stored, self.costs.gram))
        if not free.size or class_hessian.cost_on_card(free, design.centrable, self.costs.gram) > on_host:
            return None
        dense = np.setdiff1d(free.by_column.columns, 0) - 1
        loss, gradient, grams = self._card.softmax_with_pairs(self._by_class(theta), self._dense_centre, dense)
        return Sums(loss, gradient.ravel(), class_hessian.of_pair_grams(np.asarray(grams), free.compacted()))
