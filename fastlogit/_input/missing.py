"""What a file writes for a missing value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .arrow import is_number, is_text
from .columns import reads_as_number

_USUAL = ["", "na", "n/a", "#n/a", "nan", "null", "<na>"]
USUAL_FOR_NUMBERS = [*_USUAL, "none", ".", "?", "-"]  # among words, the last four could be categories
NUMBER = r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"


class Missing:
    """The usual spellings, or the caller's. A code such as -99 goes by its value, so it matches -99.0 too."""

    def __init__(self, na_values: Sequence[str] | None) -> None:
        self.is_usual = na_values is None
        self._given = [value.strip().lower() for value in na_values or ()]

    def blank_spellings(self, cells: Any, among_numbers: bool = False) -> Any:
        """CSV text with nulls for what is spelled as a missing value."""
        usual = USUAL_FOR_NUMBERS if among_numbers else _USUAL
        return _blank(cells, _is_spelled(cells, usual if self.is_usual else ["", *self._given]))

    def blank_numbers(self, numbers: Any, decimal: str | None) -> Any:
        return _blank(numbers, self._is_code(numbers, decimal)) if self._codes(decimal) else numbers

    def blank_text(self, cells: Any, decimal: str | None, among_numbers: bool = False) -> Any:
        """CSV text with nulls for both spellings and codes."""
        cells = self.blank_spellings(cells, among_numbers)
        return _blank(cells, self._spells_code(cells, decimal)) if self._codes(decimal) else cells

    def blank_typed(self, values: Any) -> Any:
        """A Parquet column has nulls of its own, so only the caller's values count."""
        if not self._given:
            return values
        kind = values.type.value_type if pa.types.is_dictionary(values.type) else values.type
        if is_text(kind):
            text = values.cast(kind)
            wrong = pc.or_(_is_spelled(text, self._given), self._spells_code(text, None))
        elif is_number(kind):
            wrong = self._is_code(values.cast(kind), None)
        else:
            return values
        return values.take(pa.array(np.arange(len(values)), mask=np.asarray(wrong)))

    def _codes(self, decimal: str | None) -> list[float]:
        written = (value.replace(",", ".") if decimal == "," else value for value in self._given)
        return [float(value) for value in written if reads_as_number(value)]

    def _is_code(self, numbers: Any, decimal: str | None) -> Any:
        precision = pa.float32() if numbers.type == pa.float32() else pa.float64()
        values, codes = numbers.cast(precision, safe=False), pa.array(self._codes(decimal), precision)
        return pc.is_in(values, codes)

    def _spells_code(self, cells: Any, decimal: str | None) -> Any:
        cells = pc.replace_substring(cells, ",", ".") if decimal == "," else cells
        numbers = pc.if_else(pc.match_substring_regex(cells, NUMBER, ignore_case=True), cells, None)
        return self._is_code(pc.utf8_ltrim(numbers, "+").cast(pa.float64()), decimal)


def _is_spelled(cells: Any, spellings: list[str]) -> Any:
    return pc.is_in(pc.utf8_lower(cells), pa.array(spellings, cells.type))


def _blank(values: Any, is_missing: Any) -> Any:
    return pc.if_else(is_missing, None, values)
