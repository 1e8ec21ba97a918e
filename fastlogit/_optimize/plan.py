"""The route of a fit, as a value. `plan` chooses it from the problem's `Shape` alone, and it can change only the speed.

A working set, a sample or a row space is a problem of its own, and gets a plan of its own.
"""

from __future__ import annotations

import logging
import math
from bisect import bisect_left
from collections.abc import Iterator
from typing import Literal, NamedTuple

from ..backends.protocol import DIAGONAL, HESSIAN, Order
from .objective import Goal

#: Says which route each fit takes, and why, at the level DEBUG.
log = logging.getLogger("fastlogit")

# The compiled loop takes a Hessian at most steps. With more columns, that costs more than Python's share of a pass.
_WIDEST_COMPILED = 48
# Rows times columns squared. For one fit alone, threads and samples repay Python past the first figure. In a batch,
# the second keeps one compiled call to about a fifth of a second.
_MOST_COMPILED, _MOST_COMPILED_IN_BATCH = 2_000_000, 100_000_000
_LEAST_COMPILED_DISTANCE = 1e-9  # standard errors; only the general solver copes with a goal lost in rounding

# A dense block with so many columns and cells is looked at, to see if it is mostly zeros.
_FEWEST_COLUMNS_TO_COPY, _FEWEST_CELLS_TO_COPY = 32, 1_000_000
_FEWEST_FITS_TO_TRIM = 4  # a copy of a sparse block takes a few passes, so it waits for a path of so many fits
#: Columns, whose Hessian costs little. A lasso with no more needs no working set.
FIRST_WORKING_SET = 100
# The row space needs so many columns for each row, and this share of the cells stored, as it copies them all.
_LEAST_WIDTH, _LEAST_FILL = 2, 1 / 4
_USUAL_PASSES = 20  # of a wide ridge; a row space that costs more waits until the fit has taken as many as it costs

# A smaller sample leaves its Hessian too loose a bound, and a larger one costs more than it saves.
_SMALLEST_SHARE, _LARGEST_SHARE = 1 / 32, 1 / 4
# What a sample needs for a Hessian that guides steps well. Twice the rows save passes, up to _AMPLE_ROWS: with
# many terms, the sample's own Hessian then costs more than they do.
_ROWS_PER_TERM, _FEWEST_ROWS, _AMPLE_ROWS = 16, 2_000, 8_000
_WORTH_SAMPLING = 400_000  # cells, counting _CELLS_PER_ROW for each row's loss; a pass over fewer is mostly overhead
_CELLS_PER_ROW = 8
# In round trips to a GPU: the Hessian pass that repays a sample, and the one that a sample can have for little.
_TRIPS_WORTH_SAMPLING, _FREE_TRIPS = 5, 0.7
_LEAST_SHARED_STRIDE = 8  # rows for each one sampled; a Hessian that serves several fits repays all its rows sooner

_AFFORDABLE_AT_FIRST = 7.0  # passes; a costlier Hessian waits until the diagonal has shown itself too slow
# The same for a lasso, which is far slower without one, above all where its columns are correlated.
_FOR_SPARSE_LASSO, _FOR_DENSE_LASSO = 20.0, 60.0


class Plan(NamedTuple):
    is_compiled: bool  # the whole fit is tried in the compiled loop first
    #: Of the rows, made once for all the fits, if a look at them shows that it pays: see `reductions/copies.py`.
    copy: Literal["sparse", "trimmed"] | None
    reduction: Literal["working sets", "row space"] | None  # the smaller problems that do most of the work
    stride: int  # a pilot fit takes one row in so many, or there is none if this is 0
    step: Literal["exact", "proximal", "quasi-Newton"]  # the first kind, unless a pilot brings a Hessian
    trial: int = 0  # so many steps are tried on the whole problem before the row space is paid for

    @property
    def order(self) -> Order:
        """How much of the Hessian the first pass brings."""
        return DIAGONAL if self.step == "quasi-Newton" else HESSIAN


def plan(shape: Shape, goal: Goal, *, fits: int = 1, is_steered: bool = False, is_direct: bool = False) -> Plan:
    """For the first of so many ``fits`` along a path.

    One that ``is_steered`` has a start or a limit on its passes. One that ``is_direct`` goes straight to Newton's
    method, as that of a working set does.
    """
    if is_direct:
        return Plan(False, None, None, _stride(shape, goal), _step(shape, goal))
    is_compiled, reduction = not is_steered and _is_compiled(shape, goal), _reduction(shape, is_steered)
    stride = 0 if reduction else _stride(shape, goal)
    is_costly = reduction == "row space" and shape.row_space_cost > _USUAL_PASSES * fits
    trial = int(shape.row_space_cost) if is_costly else 0
    return Plan(is_compiled, _copy(shape, fits), reduction, stride, _step(shape, goal), trial)


def logged(route: Plan, shape: Shape) -> Plan:
    if log.isEnabledFor(logging.DEBUG):
        log.debug("%s: %s", shape, "; ".join(_reasons(shape, route)))
    return route


def compiled_rows(family: str, backend: str, n_columns: int, in_batch: bool = False) -> int:
    """The most rows of a plain fit, with so many columns beside the ones, that the compiled loop takes. It may be 0."""
    if (family, backend) != ("binomial", "numba") or not 0 < n_columns <= _WIDEST_COMPILED:
        return 0
    return (_MOST_COMPILED_IN_BATCH if in_batch else _MOST_COMPILED) // (1 + n_columns) ** 2


def _is_compiled(shape: Shape, goal: Goal) -> bool:
    is_plain = shape.penalty == "none" and shape.size == shape.width and shape.is_one_part
    is_small = shape.n_rows <= compiled_rows(shape.family, shape.backend, shape.width - 1)
    return is_plain and is_small and goal.distance >= _LEAST_COMPILED_DISTANCE


def _copy(shape: Shape, fits: int) -> Literal["sparse", "trimmed"] | None:
    if shape.penalty == "none":
        return None
    dense_cells = shape.n_rows * shape.n_dense
    if fits >= _FEWEST_FITS_TO_TRIM and 2 * dense_cells < shape.stored:
        return "trimmed"
    is_large = shape.n_dense >= _FEWEST_COLUMNS_TO_COPY and dense_cells >= _FEWEST_CELLS_TO_COPY
    return "sparse" if is_large and not shape.round_trip else None


def _reduction(shape: Shape, is_steered: bool) -> Literal["working sets", "row space"] | None:
    if shape.penalty == "lasso" and shape.size > FIRST_WORKING_SET:
        return "working sets"
    if shape.penalty != "ridge" or not shape.is_one_part or is_steered:
        return None
    is_wide = shape.n_columns >= _LEAST_WIDTH * shape.n_rows
    is_full = shape.stored >= _LEAST_FILL * shape.n_rows * shape.width
    return "row space" if is_wide and is_full else None


def _stride(shape: Shape, goal: Goal) -> int:
    if shape.stored + _CELLS_PER_ROW * shape.n_rows < _WORTH_SAMPLING:
        return 0
    if shape.hessian_cost == math.inf or shape.has_bulky_hessian:
        return 0
    terms = shape.size // (2 if shape.penalty == "lasso" else 1)  # half of a working set stays zero
    enough = max(_FEWEST_ROWS, _ROWS_PER_TERM * terms)
    ample = min(2 * _ROWS_PER_TERM * terms, _AMPLE_ROWS, _LARGEST_SHARE * shape.n_rows)
    share = max(_SMALLEST_SHARE, max(enough, ample) / shape.n_rows)
    if shape.round_trip:
        if (trips := (shape.gradient_cost + shape.hessian_sums_cost) / shape.round_trip) < _TRIPS_WORTH_SAMPLING:
            return 0
        share = max(share, _FREE_TRIPS / trips)
    return 0 if share > (1 / _LEAST_SHARED_STRIDE if goal.sharers > 1 else _LARGEST_SHARE) else round(1 / share)


def _step(shape: Shape, goal: Goal) -> Literal["exact", "proximal", "quasi-Newton"]:
    price = shape.hessian_cost / (1 if shape.has_bulky_hessian else goal.sharers)
    if shape.penalty == "lasso":
        return "proximal" if price < (_FOR_SPARSE_LASSO if shape.is_sparse else _FOR_DENSE_LASSO) else "quasi-Newton"
    return "exact" if price < _AFFORDABLE_AT_FIRST else "quasi-Newton"


def _reasons(shape: Shape, route: Plan) -> Iterator[str]:
    if route.is_compiled:
        yield "the compiled loop, as the fit is small and plain"
    elif route.reduction == "working sets":
        yield f"working sets, as the lasso has over {FIRST_WORKING_SET} coefficients"
    elif route.reduction:
        yield f"a start from the row space, which costs {shape.row_space_cost:.3g} passes"
        if route.trial:
            yield "but only if as many steps without it fall short"
    else:
        if route.stride:
            yield f"a start from 1 row in {route.stride}, which is enough for a Hessian"
        yield f"{route.step} steps, with a Hessian at {shape.hessian_cost:.3g} passes"


# The cost model: what a pass, a Hessian and each way round them cost on a problem of some `Shape`.
#
# Costs are in reads of a dense cell, or in passes. They are rough figures for the Numba kernels, and steer only the
# speed. The price of the sums over rows comes from the design and the family.

#: The most coefficients for which a Hessian is ever formed. One then takes 0.5 GB, and a fit several.
WIDEST_HESSIAN = 8192
_SMALL_HESSIAN = 1024**2  # cells, or 8 MB
# Python's share of a pass, the handling of each cell of a Hessian, and Cholesky's method for each cube of its size.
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
    n_predictors: int = 1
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
