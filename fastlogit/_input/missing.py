"""Nulls for what a file writes as a missing value. ``na_values`` are the caller's spellings, in lower case."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .arrow import is_number, is_text
from .columns import reads_as_number
from .csv_layout import MISSING, MISSING_NUMBER

NUMBER = r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"


def blank_spellings(cells: Any, na_values: Sequence[str] | None, among_numbers: bool = False) -> Any:
    """For CSV text, where the usual spellings count unless the caller gave others."""
    usual = MISSING_NUMBER if among_numbers else MISSING
    return _blank(cells, _is_spelled(cells, usual if na_values is None else ["", *na_values]))


def blank_given(values: Any, na_values: Sequence[str] | None, decimal: str | None = None) -> Any:
    """For a column of any type. A code such as -99 goes by its value, so it matches -99.0 too."""
    if not na_values:
        return values
    kind = values.type.value_type if pa.types.is_dictionary(values.type) else values.type
    written = (value.replace(decimal or ".", ".") for value in na_values)
    codes = [float(value) for value in written if reads_as_number(value)]
    if is_number(kind) and codes:
        return _blank(values, _is_code(values.cast(kind), codes))
    if not is_text(kind):
        return values
    decoded = values.cast(kind)
    is_missing = _is_spelled(decoded, na_values)
    if codes:
        text = pc.replace_substring(decoded, ",", ".") if decimal == "," else decoded
        numbers = pc.if_else(pc.match_substring_regex(text, NUMBER, ignore_case=True), text, None)
        is_missing = pc.or_(is_missing, _is_code(numbers, codes))
    return _blank(values, is_missing)


def _blank(values: Any, is_missing: Any) -> Any:
    if pa.types.is_dictionary(values.type):  # `if_else` would forget that it is ordered
        return values.take(pa.array(np.arange(len(values)), mask=np.asarray(is_missing)))
    return pc.if_else(is_missing, None, values)


def _is_spelled(cells: Any, spellings: Sequence[str]) -> Any:
    return pc.is_in(pc.utf8_lower(cells), pa.array(spellings, cells.type))


def _is_code(numbers: Any, codes: list[float]) -> Any:
    precision = pa.float32() if numbers.type == pa.float32() else pa.float64()
    return pc.is_in(numbers.cast(precision, safe=False), pa.array(codes, precision))
