"""Deciding what a CSV file's text means: numbers, booleans or categories. Doubt is an error, never a guess."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._errors import option
from .arrow import as_dictionary, in_plain_layout, is_number, is_text, with_column
from .batch import GROUPINGS, WEIGHTS, Request
from .columns import LARGEST_WHOLE, MOST_DIGITS, is_mostly_numbers, reads_as_number, time_error
from .csv_layout import MISSING, MISSING_NUMBER

_NUMBER = r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
# A number however it is dressed, as in "$1,234.50" or "12 %". Ranges such as "10-24" are categories.
_QUANTITY = r"^[(+\-−]?\p{Sc}?\s?-?[.,]?\pN[\pN.,'’\pZ]*(e[+-]?\d+)?\pZ?[%\p{Sc})]?$"  # noqa: RUF001
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = rf"^(\d{{1,4}}[-/.]\d\d?[-/.]\d{{1,4}}|\d\d?[- ]{_MONTH}[- ]\d{{2,4}}|{_MONTH} \d\d?, \d{{4}})([t ]\d\d?:.*)?$"
_LONG_ID = rf"^-?\d{{1,{MOST_DIGITS}}}$"
_LETTERED_MISSING = r"^\.[a-z_]$"  # as Stata and SAS write the kinds of missing number


class TextColumns:
    """Converts batch after batch, and holds each column to the kind that its first values showed."""

    def __init__(
        self, request: Request, categorical: Sequence[str], decimal: str | None, na_values: Sequence[str] | None
    ) -> None:
        roles = {**request.optional, **request.named}
        # A column that is also a predictor is read as one.
        predictors = request.predictors or ()
        groupings = {roles[role] for role in GROUPINGS if role in roles} - {*predictors}
        labels = {*categorical, *request.categorical, *groupings}
        labels |= {roles["y"]} if request.has_text_outcome and "y" in roles else set()
        self._sure_numbers = {
            *(request.features or ()),
            *(roles[role] for role in (*WEIGHTS, "offset", "trials") if role in roles),
        }
        self._needed = {*predictors, *roles.values()}
        self._kinds = dict.fromkeys(self._sure_numbers, "number") | dict.fromkeys(labels, "declared")
        self._categorical, self._given_decimal, self._na_values = categorical, decimal, na_values
        self._last_words: dict[str, str] = {}
        self._spellings: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self._surplus_numbers: Counter[str] = Counter()  # in a text column, rows like numbers less the others

    def begin_file(self) -> None:
        self._decimal, self.rows_before = self._given_decimal, 0

    def convert(self, table: Any, delimiter: str | None) -> Any:
        """A file with no delimiter has types of its own."""
        table = self._check_typed(table) if delimiter is None else self._convert_text(table, delimiter)
        self.rows_before += table.num_rows
        return table

    def _check_typed(self, table: Any) -> Any:
        for place, name in enumerate(table.column_names):
            column = in_plain_layout(table[place])
            if is_text(column.type) and self._kinds.get(name) != "declared":
                self._require_no_stray(name, column, "correct it")
            column = _blank_given(column, self._na_values)
            if name in self._categorical and not pa.types.is_dictionary(column.type):
                column = as_dictionary(column)
            elif self._kinds.get(name) == "number" and pa.types.is_dictionary(column.type):
                column = column.cast(column.type.value_type)  # such as the year that a folder's name gives
            kind = "text" if is_text(column.type) or pa.types.is_dictionary(column.type) else "number"
            if column.null_count < len(column) and self._kinds.setdefault(name, kind) not in (kind, "declared"):
                raise ValueError(f"column {name!r} is of kind {kind} here, where {self._kinds[name]} is expected")
            table = with_column(table, place, column)
        return table

    def _convert_text(self, table: Any, delimiter: str) -> Any:
        columns = dict(zip(table.column_names, table.columns, strict=True))
        cells = {name: pc.utf8_trim_whitespace(one) for name, one in columns.items() if one.type == pa.string()}
        for name, column in cells.items():
            if re.fullmatch(r"unnamed \d+", name):
                remedy = f"give it one, or pass {option('ignore', name)}"
                raise ValueError(f"column {name.split()[1]} has no heading; {remedy}")
            if name not in self._kinds and (kind := self._kind(name, column)) is not None:
                self._kinds[name] = kind
        if self._decimal is None and delimiter != ",":
            numeric = {name: one for name, one in cells.items() if self._kinds.get(name) == "number"}
            self._decimal = _decimal_mark(numeric, delimiter)
        return pa.table(columns | {name: self._convert(name, column) for name, column in cells.items()})

    def _blank(self, cells: Any, among_numbers: bool = False) -> Any:
        return _blank_given(_blank_spellings(cells, self._na_values, among_numbers), self._na_values, self._decimal)

    def _kind(self, name: str, cells: Any) -> str | None:
        values, rows = pc.value_counts(cells).flatten()
        present = self._blank(values, among_numbers=True)
        if present.null_count == len(present):
            return "text" if len(self._blank(values).drop_null()) else None
        if _surplus(_matches(present, _DATE), rows) > 0:
            raise time_error(f"column {name!r}")
        telling = pc.if_else(_matches(present, _LETTERED_MISSING), None, present)
        is_number = _matches(telling, f"{_QUANTITY}|^(true|false)$")
        surplus = _surplus(is_number, rows) + 1  # a tie goes to numbers, so that the words are refused
        return "number" if is_mostly_numbers(is_number.true_count, is_number.false_count, surplus) else "text"

    def _convert(self, name: str, cells: Any) -> Any:
        kind = self._kinds.get(name, "number")
        if kind == "number":
            return self._numbers(name, cells)
        labels = pc.utf8_normalize(self._blank(cells), "NFC")
        if kind == "declared":  # a column of codes is written as 1.0, 2.0 once it has had a missing value
            return pc.replace_substring_regex(labels, r"^(-?\d+)\.0$", r"\1").dictionary_encode()
        self._require_no_stray(name, labels, _correct_or_list())
        self._require_one_spelling(name, labels)
        return labels

    def _numbers(self, name: str, cells: Any) -> Any:
        if self._na_values:  # first, as a cast that fails is slow
            cells = _blank_spellings(cells, self._na_values)
        if self._decimal == ",":
            cells = self._with_points(name, _blank_given(cells, self._na_values, ","))
        if (numbers := self._parse(cells)) is not None:
            return numbers
        lower = pc.utf8_lower(_blank_spellings(cells, self._na_values, among_numbers=True))
        lower = pc.replace_substring(lower, "\N{MINUS SIGN}", "-")
        if (numbers := self._parse(lower)) is not None:
            return numbers
        is_boolean = pc.is_in(lower, pa.array(["true", "false", None]))
        if pc.all(is_boolean).as_py():
            return pc.equal(lower, "true")
        self._refuse_stray(name, cells, pc.invert(_matches(lower, _NUMBER)), is_boolean)

    def _with_points(self, name: str, cells: Any) -> Any:
        """Beside decimal commas a point may group thousands, so it must not be read as a decimal mark."""
        if pc.any(points := _matches(cells, r"\d\.|\.\d")).as_py():
            remedy = f"remove the points, or give {option('decimal')}"
            self._refuse(name, cells, points, f"but the file has decimal commas; {remedy}")
        return pc.replace_substring(cells, ",", ".")

    def _refuse_stray(self, name: str, cells: Any, strays: Any, is_boolean: Any) -> NoReturn:
        if pc.any(pc.and_not(strays, is_boolean)).as_py():
            strays = pc.and_not(strays, is_boolean)
        if _matches(cells.filter(strays), _QUANTITY)[0].as_py():
            remedy = f"remove units and thousands separators, or give {option('decimal')} if it is ','"
            self._refuse(name, cells, strays, f"which is not a plain number; {remedy}")
        self._refuse(name, cells, strays, f"among numbers; {_correct_or_list()}{self._other_remedies(name)}")

    def _parse(self, cells: Any) -> Any:
        """Whole numbers stay whole, so that labels read 0 and 1. None if some cell is no number."""
        try:
            numbers = _blank_given(cells.cast(pa.float64()), self._na_values, self._decimal)
        except pa.ArrowInvalid:
            return None
        if not pc.all(pc.equal(pc.floor(numbers), numbers)).as_py():
            return numbers
        if pc.max(pc.abs(numbers)).as_py() < LARGEST_WHOLE:
            return numbers.cast(pa.int64())
        digits = pc.if_else(numbers.is_valid(), cells, None)
        return digits.cast(pa.decimal128(MOST_DIGITS)) if pc.all(_matches(digits, _LONG_ID)).as_py() else numbers

    def _other_remedies(self, name: str) -> str:
        """Only those that are open to the caller: a model's columns and a weight are what they are."""
        if name in self._sure_numbers:
            return ""
        as_id = "" if name in self._needed else f", or leave it out with {option('ignore')} if it is an id"
        return f"; or name the column with {option('categorical')} if its values are categories{as_id}"

    def _require_no_stray(self, name: str, labels: Any, remedy: str) -> None:
        """The numbers and the word may lie in different batches."""
        values, rows = pc.value_counts(labels).flatten()
        is_number = _matches(values, _QUANTITY)
        self._surplus_numbers[name] += _surplus(is_number, rows)
        if is_number.false_count:
            self._last_words[name] = values.filter(pc.invert(is_number))[0].as_py()
        is_numeric = is_mostly_numbers(is_number.true_count, is_number.false_count, self._surplus_numbers[name])
        if is_numeric and name in self._last_words:
            raise ValueError(
                f"column {name!r} has {self._last_words[name]!r} among numbers; {remedy}{self._other_remedies(name)}"
            )

    def _require_one_spelling(self, name: str, labels: Any) -> None:
        for word in pc.unique(labels).drop_null().to_pylist():
            if (earlier := self._spellings[name].setdefault(_essence(word), word)) != word:
                raise ValueError(
                    f"column {name!r} has both {earlier!r} and {word!r}; spell them alike{self._other_remedies(name)}"
                )

    def _refuse(self, name: str, cells: Any, wrong: Any, reason: str) -> NoReturn:
        row = pc.index(wrong, True).as_py()
        raise ValueError(
            f"column {name!r} has {cells[row].as_py()!r} in data row {self.rows_before + row + 1}, {reason}"
        )


def _blank_spellings(cells: Any, na_values: Sequence[str] | None, among_numbers: bool = False) -> Any:
    """For CSV text, where the usual spellings count unless the caller gave others."""
    usual = MISSING_NUMBER if among_numbers else MISSING
    return _blank(cells, _is_spelled(cells, usual if na_values is None else ["", *na_values]))


def _blank_given(values: Any, na_values: Sequence[str] | None, decimal: str | None = None) -> Any:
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
        numbers = pc.if_else(pc.match_substring_regex(text, _NUMBER, ignore_case=True), text, None)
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


def _correct_or_list() -> str:
    return f"correct it, or list it with {option('na_values')} if it marks a missing value"


def _surplus(is_chosen: Any, rows: Any) -> int:
    """The rows at the chosen values less those at the others. A null is neither."""
    return int(pc.sum(pc.if_else(is_chosen, rows, pc.negate(rows)), min_count=0).as_py())


def _essence(word: str) -> str:
    """What is left of a label without its case, its width, its invisible characters and a closing full stop."""
    spaced = " ".join(unicodedata.normalize("NFKC", word).casefold().split())
    visible = spaced if spaced.isprintable() else "".join(filter(str.isprintable, spaced))
    return visible.removesuffix(".")


def _decimal_mark(columns: dict[str, Any], delimiter: str) -> str | None:
    """Where commas do not separate fields they may be decimal marks. "1,234" and "1.234" show nothing either way."""
    doubtful = None
    for mark in ",.":
        for name, cells in columns.items():
            marked = cells.filter(pc.match_substring(cells, mark))
            fractions = marked.filter(_matches(marked, rf"^[+-]?\d*[{mark}]\d+(e[+-]?\d+)?$"))
            if not pc.all(_matches(fractions, rf"^[+-]?[1-9]\d{{0,2}}[{mark}]\d{{3}}$"), min_count=0).as_py():
                return mark
            if len(fractions) and delimiter == ";":
                doubtful = f"column {name!r} has {fractions[0].as_py()!r}"
    if doubtful:
        raise ValueError(f"{doubtful}, where the mark could be for decimals or thousands; give {option('decimal')}")
    return None


def _matches(cells: Any, pattern: str) -> Any:
    return pc.match_substring_regex(cells, pattern, ignore_case=True)
