"""Tile loops for a sparse block: (values, columns, row_starts) of a CSR array.

Both index arrays are viewed as unsigned, which spares Numba's test for negative indices.
"""

from __future__ import annotations

from typing import Any

from ..rows import Array
from .compiler import helper
from .simd import LANES, item, load, store


@helper
def add_margins(block: Any, first: int, count: int, slopes: Array, margins: Array) -> None:
    values, columns, row_starts = block
    for row in range(count):
        margin = 0.0
        for entry in range(item(row_starts, first + row), item(row_starts, first + row + 1)):
            margin += values[entry] * slopes[columns[entry]]
        margins[row] += margin


@helper
def add_gradient(block: Any, first: int, count: int, residuals: Array, gradient: Array) -> None:
    values, columns, row_starts = block
    for row in range(count):
        residual = residuals[row]
        for entry in range(item(row_starts, first + row), item(row_starts, first + row + 1)):
            gradient[columns[entry]] += values[entry] * residual


@helper
def add_squares(block: Any, first: int, count: int, curvatures: Array, diagonal: Array) -> None:
    values, columns, row_starts = block
    for row in range(count):
        curvature = curvatures[row]
        for entry in range(item(row_starts, first + row), item(row_starts, first + row + 1)):
            diagonal[columns[entry]] += values[entry] * curvature * values[entry]


@helper
def add_products(
    block: Any,
    first: int,
    count: int,
    scales: Array,
    panels: Array,
    panel_size: int,
    n_dense: int,
    hessian: Array,
    pitch: int,
) -> None:
    """Add to the sparse columns' rows of the lower triangle: products with the dense panels, then with each other."""
    values, columns, row_starts = block
    for row in range(count):
        begin, end = item(row_starts, first + row), item(row_starts, first + row + 1)
        for entry in range(begin, end):
            line, scaled = (n_dense + int(columns[entry])) * pitch, values[entry] * scales[row]
            for column in range(0, n_dense, LANES):
                dense = load(panels, column // LANES * panel_size + row * LANES, LANES)
                store(hessian, line + column, load(hessian, line + column, LANES) + dense * scaled)
        for entry in range(begin, end):
            products = hessian[(n_dense + int(columns[entry])) * pitch + n_dense :]
            weighted = values[entry] * scales[row] * scales[row]
            products[columns[entry]] += values[entry] * weighted
            for earlier in range(begin, entry):
                products[columns[earlier]] += values[earlier] * weighted
