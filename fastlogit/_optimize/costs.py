"""The cost model: what a pass, a Hessian and each way round them cost on a problem of some `Shape`.

Costs are in reads of a dense cell, or in passes. They are rough figures for the Numba kernels, and steer only the
speed. The price of the sums over rows comes from the design and the family.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from typing import Literal, NamedTuple

#: The most coefficients for which a Hessian is ever formed. One then takes 0.5 GB, and a fit several.
WIDEST_HESSIAN = 8192
#: In passes. A Hessian that costs less is taken at every step.
CHEAP_HESSIAN = 2
_SMALL_HESSIAN = 1024**2  # cells, or 8 MB
# Rough costs, in reads of a dense cell: Python's share of a pass, the handling of each cell of a Hessian,
# and Cholesky's method for each cube of its size.
_PASS_OVERHEAD, _HESSIAN_CELL_COST, _CHOLESKY_COST = 200_000, 20, 1 / 20
_PENALISED_PASS_OVERHEAD = 600_000  # its steps, with their preconditioners or active sets, take Python longer
# The row space: a product of two cells, and a cube of the rows.
_ROW_PRODUCT_COST, _ROW_FACTOR_COST = 1 / 24, 1 / 10
_SPENT = 0.5  # on a preconditioner, of the cost of the steps that are left
_SMALLEST_BORDER, _LARGEST_BORDER = 16, 512  # columns: fewer hardly help, and more approach a Hessian's cost
_FEWEST_ROWS_PER_TERM, _MOST_ROWS_PER_TERM = 1, 8  # of a sketch; more rows save few passes
# A border: each row's curvature, each product of two entries or of a dense cell,
# each of its own cells once and at each step, and each product as it is whitened.
_ROW_COST, _ENTRY_PRODUCT_COST, _DENSE_PRODUCT_COST = 30, 4, 1 / 3
_BORDER_CELL_COST, _BORDER_STEP_COST, _WHITENING_COST = 20, 2.5, 1 / 2
# A sketch: each cell that it copies, each product of two, each cube of its size, and each of its own cells.
_COPY_COST, _PRODUCT_COST, _FACTOR_COST, _SKETCH_CELL_COST = 5, 1 / 50, 1 / 57, 8


class Shape(NamedTuple):
    """All that a plan may know of a problem."""

    n_rows: int
    width: int  # of the design, with its ones
    n_dense: int
    stored: int  # cells
    n_columns: int  # that have a free coefficient
    size: int  # the free coefficients
    gradient_cost: float  # of the sums over rows, as is the next
    hessian_sums_cost: float
    penalty: Literal["none", "ridge", "other smooth", "lasso"] = "none"  # a "ridge" spares only the intercepts
    depth: int = 1
    family: str = "binomial"
    backend: str = "numba"
    is_one_part: bool = True
    round_trip: float = 0.0  # what any pass adds, if the rows are on a GPU

    def __str__(self) -> str:
        size = f"{self.n_rows:,} rows, {self.size:,} coefficients"
        return f"{size}, {self.family}, penalty {self.penalty}, on {self.backend}"

    @property
    def is_sparse(self) -> bool:
        """Whether most of the columns are."""
        return 2 * (1 + self.n_dense) < self.width

    @property
    def pass_cost(self) -> float:
        overhead = _PASS_OVERHEAD if self.penalty == "none" else _PENALISED_PASS_OVERHEAD
        return overhead + self.round_trip + self.gradient_cost

    @property
    def hessian_cost(self) -> float:
        """Of forming and factorising one, in passes. Infinite if there is no room for it."""
        if (side := max(self.width, self.size)) > WIDEST_HESSIAN:
            return math.inf
        sums = self.hessian_sums_cost + self.round_trip
        return 1 + (sums + _HESSIAN_CELL_COST * side**2 + _CHOLESKY_COST * self.size**3) / self.pass_cost

    @property
    def has_bulky_hessian(self) -> bool:
        """Whether one would take more memory than the data, and the fit could do without."""
        return self.penalty != "none" and max(self.width, self.size) ** 2 > max(_SMALL_HESSIAN, self.stored)

    @property
    def row_space_cost(self) -> float:
        """In passes."""
        return self.n_rows**2 * (_ROW_PRODUCT_COST * self.width + _ROW_FACTOR_COST * self.n_rows) / self.pass_cost

    def border_size(self, ahead: float, pass_cost: float) -> int:
        """The columns of the widest border that so many passes ahead repay, or 0.

        The whole dense block is summed in any case. Long rows, as in text, gain only from a border as long.
        """
        n_dense, per_row = self.n_dense, self.stored / self.n_rows - self.n_dense

        def is_too_costly(size: int) -> bool:
            products = _ENTRY_PRODUCT_COST * per_row * min(size, per_row)
            products += _DENSE_PRODUCT_COST * n_dense * (per_row + n_dense)
            cells = _BORDER_CELL_COST * (size + n_dense) + (_BORDER_STEP_COST * ahead + _WHITENING_COST * size) * size
            return self.n_rows * (_ROW_COST + products) + self.width * cells > (_SPENT * ahead - 1) * pass_cost

        size = bisect_left(range(1, _LARGEST_BORDER + 1), True, key=is_too_costly)
        return size if size >= max(_SMALLEST_BORDER, per_row / 2) else 0

    def sketch_rows(self, ahead: float) -> int:
        """The same for the rows of a sketch, which takes no more memory than the data does."""
        if self.penalty == "lasso" or 2 * self.stored < (width := self.width) ** 2:
            return 0
        left = _SPENT * ahead * self.pass_cost - width**2 * (_SKETCH_CELL_COST + _FACTOR_COST * width)
        n_rows = min(left / (width * (_COPY_COST + _PRODUCT_COST * width)), _MOST_ROWS_PER_TERM * width)
        return int(n_rows) if n_rows >= _FEWEST_ROWS_PER_TERM * width else 0
