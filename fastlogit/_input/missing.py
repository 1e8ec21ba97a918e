"""Nulls for what a file writes as a missing value. ``na_values`` are the caller's spellings, in lower case."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from .arrow import is_number, is_text
from .columns import reads_as_number
from .csv_layout import MISSING, MISSING_NUMBER

NUMBER = r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"


def blank_spellings(cells: Any, na_values: Sequence[str] | None, among_numbers: bool = False) -> Any:
    """For CSV text, where the usual spellings count unless the caller gave others."""
    usual = MISSING_NUMBER if among_numbers else MISSING
    return pc.if_else(_is_spelled(cells, usual if na_values is None else ["", *na_values]), None, cells)


def blank_given(values: Any, na_values: Sequence[str] | None, decimal: str | None = None) -> Any:
    """For a column of any type. A code such as -99 goes by its value, so it matches -99.0 too."""
    kind = values.type.value_type if pa.types.is_dictionary(values.type) else values.type
    if not na_values or not (is_text(kind) or is_number(kind)):
        return values
    decoded = values.cast(kind)
    if is_number(kind):
        return pc.if_else(_is_code(decoded, na_values, decimal), None, values)
    text = pc.replace_substring(decoded, decimal or ".", ".")
    numbers = pc.if_else(pc.match_substring_regex(text, NUMBER, ignore_case=True), text, None)
    return pc.if_else(pc.or_(_is_spelled(decoded, na_values), _is_code(numbers, na_values, decimal)), None, values)


def _is_spelled(cells: Any, spellings: Sequence[str]) -> Any:
    return pc.is_in(pc.utf8_lower(cells), pa.array(spellings, cells.type))


def _is_code(numbers: Any, na_values: Sequence[str], decimal: str | None) -> Any:
    written = (value.replace(decimal or ".", ".") for value in na_values)
    precision = pa.float32() if numbers.type == pa.float32() else pa.float64()
    codes = pa.array([float(value) for value in written if reads_as_number(value)], precision)
    return pc.is_in(numbers.cast(precision, safe=False), codes)
