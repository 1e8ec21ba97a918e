"""Deciding what a CSV file's text means: numbers, booleans or categories. Doubt is an error, never a guess."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NoReturn

import pyarrow as pa
import pyarrow.compute as pc

from .batch import Request

_MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "<na>"]
_MISSING_NUMBER = [*_MISSING, "none", ".", "?", "-"]  # among words, these could be categories
_NUMBER = r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
# A number however it is dressed, as in "$1,234.50" or "12 %". Ranges such as "10-24" are categories.
_QUANTITY = r"^[(+\-−]?\p{Sc}?\s?-?[.,]?\pN[\pN.,'’\pZ]*(e[+-]?\d+)?\pZ?[%\p{Sc})]?$"  # noqa: RUF001
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = rf"^(\d{{1,4}}[-/.]\d\d?[-/.]\d{{1,4}}|\d\d?[- ]{_MONTH}[- ]\d{{2,4}}|{_MONTH} \d\d?, \d{{4}})([t ]\d\d?:.*)?$"
_DECIMAL_COMMA, _THOUSANDS = r"^[+-]?\d*,\d+(e[+-]?\d+)?$", r"^[+-]?[1-9]\d{0,2},\d{3}$"
_AS_CATEGORIES = "or name the column as categorical if its values are categories"


class TextColumns:
    """Converts batch after batch, and holds each column to the kind that its first values showed."""

    def __init__(self, request: Request, categorical: Sequence[str], decimal: str | None) -> None:
        roles = {**request.optional, **request.named}
        labels = {*categorical, *request.categorical, *(roles[role] for role in ("cluster", "groups") if role in roles)}
        numbers = [
            *(request.features or ()),
            *(roles[role] for role in ("sample_weight", "offset", "trials") if role in roles),
        ]
        self._kinds = dict.fromkeys(numbers, "number") | dict.fromkeys(labels, "declared")
        self._categorical, self._given_decimal = categorical, decimal
        self._spellings: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self._surplus_numbers: Counter[str] = Counter()  # in a text column, rows like numbers less the others

    def begin_file(self) -> None:
        self._decimal, self._rows_before = self._given_decimal, 0

    def declare(self, table: Any) -> Any:
        """For a typed table, only mark the categorical columns."""
        pairs = zip(table.column_names, table.columns, strict=True)
        return pa.table(
            {name: _as_categories(column) if name in self._categorical else column for name, column in pairs}
        )

    def convert(self, table: Any) -> Any:
        cells = {name: pc.utf8_trim_whitespace(table[name]).combine_chunks() for name in table.column_names}
        if self._decimal is None and any(map(self._shows_decimal_commas, cells.keys(), cells.values())):
            self._decimal = ","
        converted = pa.table({name: self._convert(name, column) for name, column in cells.items()})
        self._rows_before += table.num_rows
        return converted

    def _shows_decimal_commas(self, name: str, cells: Any) -> bool:
        if self._kinds.get(name) in ("declared", "text") or not pc.any(pc.match_substring(cells, ",")).as_py():
            return False
        return bool(pc.any(pc.and_not(_matches(cells, _DECIMAL_COMMA), _matches(cells, _THOUSANDS))).as_py())

    def _convert(self, name: str, cells: Any) -> Any:
        if re.fullmatch(r"unnamed \d+", name):
            raise ValueError(f"column {name.split()[1]} has no heading; give it one, or ignore {name!r}")
        if name not in self._kinds and (kind := _kind(name, cells)) is not None:
            self._kinds[name] = kind
        kind = self._kinds.get(name, "number")
        if kind == "number":
            return self._numbers(name, cells)
        labels = pc.utf8_normalize(_with_nulls(cells, _MISSING), "NFC")
        if kind == "declared":
            return _as_categories(labels)
        self._require_words(name, labels)
        return labels

    def _numbers(self, name: str, cells: Any) -> Any:
        if self._decimal == ",":  # a point may then group thousands, so it must not be read as a decimal mark
            if pc.any(points := _matches(cells, r"\d\.|\.\d")).as_py():
                self._refuse(name, cells, points, "but the file has decimal commas; remove the points, or give decimal")
            cells = pc.replace_substring(cells, ",", ".")
        if (numbers := _parse(cells)) is not None:
            return numbers
        lower = pc.utf8_lower(_with_nulls(cells, _MISSING_NUMBER))
        is_boolean = pc.is_in(lower, pa.array(["true", "false", None]))
        if pc.all(is_boolean).as_py() and lower.null_count < len(lower):
            return pc.equal(lower, "true")
        if (numbers := _parse(pc.replace_substring_regex(lower, r"^\+", ""))) is not None:
            return numbers
        strays = pc.invert(_matches(lower, _NUMBER))
        if pc.any(pc.and_not(strays, is_boolean)).as_py():
            strays = pc.and_not(strays, is_boolean)
        if _matches(cells.filter(strays), _QUANTITY)[0].as_py():
            advice = "which is not a plain number; remove units and thousands separators, or give decimal if it is ','"
            self._refuse(name, cells, strays, advice)
        self._refuse(name, cells, strays, f"among numbers; correct it, {_AS_CATEGORIES}")

    def _require_words(self, name: str, labels: Any) -> None:
        words, counts = pc.value_counts(labels.drop_null()).flatten()
        like_numbers = _matches(words, _QUANTITY)
        self._surplus_numbers[name] += pc.sum(pc.if_else(like_numbers, counts, pc.negate(counts))).as_py() or 0
        others = words.filter(pc.invert(like_numbers))
        if self._surplus_numbers[name] > 0 or (len(others) <= 2 and len(words) - len(others) >= 5):
            word = others[0].as_py() if len(others) else next(iter(self._spellings[name].values()))
            raise ValueError(f"column {name!r} has {word!r} among numbers; correct it, {_AS_CATEGORIES}")
        for word in words.to_pylist():
            if (earlier := self._spellings[name].setdefault(_essence(word), word)) != word:
                raise ValueError(
                    f"column {name!r} has both {earlier!r} and {word!r}; spell them alike, "
                    "or name the column as categorical if they are different categories"
                )

    def _refuse(self, name: str, cells: Any, wrong: Any, reason: str) -> NoReturn:
        row = pc.index(wrong, True).as_py()
        raise ValueError(
            f"column {name!r} has {cells[row].as_py()!r} in data row {self._rows_before + row + 1}, {reason}"
        )


def _essence(word: str) -> str:
    """What is left of a label without its case, its width and a closing full stop."""
    return " ".join(unicodedata.normalize("NFKC", word).casefold().split()).removesuffix(".")


def _kind(name: str, cells: Any) -> str | None:
    present = _with_nulls(cells, _MISSING_NUMBER).drop_null()
    if not len(present):
        return None
    if 2 * pc.sum(_matches(present, _DATE)).as_py() > len(present):
        raise ValueError(f"column {name!r} holds dates; turn it into a number (days since a start, say) or ignore it")
    return "number" if 2 * pc.sum(_matches(present, f"{_QUANTITY}|^(true|false)$")).as_py() >= len(present) else "text"


def _matches(cells: Any, pattern: str) -> Any:
    return pc.match_substring_regex(cells, pattern, ignore_case=True)


def _with_nulls(cells: Any, spellings: list[str]) -> Any:
    return pc.if_else(pc.is_in(pc.utf8_lower(cells), pa.array(spellings)), None, cells)


def _parse(cells: Any) -> Any:
    """Whole numbers stay whole, so that labels read 0 and 1. None if some cell is no number."""
    try:
        numbers = cells.cast(pa.float64())
    except pa.ArrowInvalid:
        return None
    is_whole = pc.all(pc.and_(pc.equal(pc.floor(numbers), numbers), pc.less(pc.abs(numbers), 2.0**53))).as_py()
    return numbers.cast(pa.int64()) if is_whole else numbers


def _as_categories(column: Any) -> Any:
    if pa.types.is_dictionary(column.type):
        return column
    levels = pc.unique(column).drop_null().sort()
    codes = pc.index_in(column, levels)
    return pa.DictionaryArray.from_arrays(
        codes.combine_chunks() if isinstance(codes, pa.ChunkedArray) else codes, levels
    )
