"""A CSV file's delimiter and header, found from its first lines."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from .csv_rows import split
from .missing import USUAL_FOR_NUMBERS

_DELIMITERS = "\t;|,"  # a tie goes to the earlier, as commas also occur in numbers and text
MOST_TITLE_ROWS = 30
_NUMBER = re.compile(r"[+-]?[.,]?\d[\d.,]*(e[+-]?\d+)?", re.IGNORECASE)


class Layout(NamedTuple):
    delimiter: str
    start: int  # the lines above the header, or above the first row if there is no header
    names: list[str]  # blank where a column has no heading


class _Row(NamedTuple):
    start: int  # the lines above it
    cells: list[str]

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")


def find_layout(
    lines: Sequence[str], delimiter: str | None, header: bool | None, may_have_title: bool, headings: Sequence[str]
) -> Layout:
    """``headings`` are names that the file should have. With ``header=None``, a file that has none is refused."""
    expected = {heading.casefold() for heading in headings}
    delimiter = delimiter or _find_delimiter(lines, expected)
    if not (rows := _rows(lines, delimiter)):
        raise ValueError("it is empty")
    if header is False:
        width = max(_usual_width(rows), len(rows[0].cells))
        return Layout(delimiter, rows[0].start, [f"x{place}" for place in range(width)])
    at = _find_header(rows, expected, header) if may_have_title else 0
    if header is None and _is_data(rows[at:], expected):
        raise ValueError(
            f"it seems to have no header, as it starts with the values {', '.join(rows[at].cells[:3])}; pass "
            "header=False to name the columns x0, x1 and so on, or header=True if those are the headings"
        )
    return Layout(delimiter, rows[at].start, _names(rows[at:]))


def _find_delimiter(lines: Sequence[str], expected: set[str]) -> str:
    splits = {mark: _rows(lines, mark) for mark in _DELIMITERS if any(mark in line for line in lines)}
    merits = {mark: (_has_heading(rows, expected), _regular_rows(rows)) for mark, rows in splits.items()}
    return max(merits, key=merits.__getitem__, default=",")


def _rows(lines: Sequence[str], delimiter: str) -> list[_Row]:
    """The rows that are not blank, with their cells trimmed."""
    reader, rows, start = split(lines, delimiter), [], 0
    for cells in reader:
        rows.append(_Row(start, [*map(str.strip, cells)]))
        start = reader.line_num
    return [row for row in rows if row.filled]


def _usual_width(rows: list[_Row]) -> int:
    widths = Counter(len(row.cells) for row in rows)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _regular_rows(rows: list[_Row]) -> int:
    """How many rows this delimiter splits into the same number of cells."""
    return max(Counter(len(row.cells) for row in rows if len(row.cells) > 1).values(), default=0)


def _is_expected(cell: str, expected: set[str]) -> bool:
    return unicodedata.normalize("NFC", cell).casefold() in expected


def _has_heading(rows: list[_Row], expected: set[str]) -> bool:
    top = (row for row in rows[:MOST_TITLE_ROWS] if len(row.cells) > 1)
    return any(_is_expected(cell, expected) and not _NUMBER.fullmatch(cell) for row in top for cell in row.cells)


def _find_header(rows: list[_Row], expected: set[str], header: bool | None) -> int:
    """A spreadsheet pads a title to the table's width, so only the names can tell it from the header."""
    width = _usual_width(rows)
    full = [
        at
        for at, row in enumerate(rows[:MOST_TITLE_ROWS])
        if 2 * row.filled >= width and (len(row.cells) >= width or row.filled >= max(2, width - 1))
    ]
    named = (at for at in full if any(_is_expected(cell, expected) for cell in rows[at].cells))
    return next((at for at in named if header or not _is_data(rows[at:], expected)), full[0] if full else 0)


def _is_data(rows: list[_Row], expected: set[str]) -> bool:
    """Whether the first of these rows is like the rest: numbers, and words that come again in their columns."""
    first, rest = rows[0].cells, [row.cells for row in rows[1:] if row.cells != rows[0].cells]
    numbers, again, others = 0, 0, 0
    for place, cell in enumerate(first):
        below = {cells[place] for cells in rest if place < len(cells)} - {""}
        if _NUMBER.fullmatch(cell) or cell in below:
            numbers, again = numbers + bool(_NUMBER.fullmatch(cell)), again + (cell in below)
        elif cell.lower() not in USUAL_FOR_NUMBERS:
            if _is_expected(cell, expected) or len(below) <= 2 or all(map(_is_number_or_missing, below)):
                return False
            others += 1
    named = first[1:] if first[0] == "" else first  # pandas numbers its columns, and leaves its index blank
    is_numbered = named == [*map(str, range(len(named)))] and again < len(named)
    return not is_numbered and (numbers > 0 or again > others)


def _is_number_or_missing(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell)) or cell.lower() in USUAL_FOR_NUMBERS


def _names(rows: list[_Row]) -> list[str]:
    """The header's cells, and a blank for each separator that only the rows below end in."""
    names = [unicodedata.normalize("NFC", cell) for cell in rows[0].cells]
    beyond = rows[1].cells[len(names) :] if len(rows) > 1 else []
    return names if any(beyond) else names + beyond
