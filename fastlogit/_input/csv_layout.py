"""How a CSV file is written: its delimiter and header, found from its first lines.

`csv.Sniffer` will not do, as a title, padding or decimal commas mislead it.
"""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .. import _forks
from .._errors import option

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "<na>")
MISSING_NUMBER = (*MISSING, "none", ".", "?", "-")  # among words, the last four could be categories
MOST_TITLE_ROWS = 30  # more than a report's preamble takes; beyond it, the caller gives `skip`
#: The delimiter of a file whose cells are separated by any run of spaces and tabs, as pandas spells it.
SPACES = r"\s+"
_SPACED_CELL = re.compile(rb'"(?:\\"|""|[^"])*"(?!\S)|\S+')
_DELIMITERS = "\t;|,"  # a tie goes to the earlier, as commas also occur in numbers and text
_FEW_LABELS = 2  # a word above a column with no more labels than this, and not among them, is its heading
_NO_LIMIT = 2**31 - 1  # characters in a cell: the most that the csv module accepts on every platform
_NUMBER = re.compile(r"[+-]?[.,]?\d[\d.,]*(e[+-]?\d+)?", re.IGNORECASE)


class Dialect(NamedTuple):
    """What the caller said. None leaves it to detection, or for the encoding means UTF-8."""

    delimiter: str | None
    skip: int | None
    header: bool | None
    encoding: str | None


class CsvLayout(NamedTuple):
    delimiter: str
    start: int  # the lines above the header, or above the first row if there is no header
    names: list[str]  # blank where a column has no heading
    has_row_names: bool = False  # in a first column that the header leaves out, as R's write.table writes them


class Row(NamedTuple):
    start: int  # the lines above it
    cells: list[str]

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")


def split(text: str, delimiter: str) -> Iterator[Row]:
    """Spaces may come before a quote."""
    mark, start = stand_in(delimiter), 0
    lines = io.StringIO(with_stand_in(text, delimiter).decode(), newline="")
    reader = csv.reader(lines, delimiter=mark, skipinitialspace=mark != " ")
    while (cells := _next_row(reader)) is not None:
        yield Row(start, cells)
        start = reader.line_num


def _next_row(reader: Iterator[list[str]]) -> list[str] | None:
    """The csv module's limit would refuse a long cell. It is the whole process's, so it is lifted only for a moment."""
    with _forks.configuring:
        limit = csv.field_size_limit(_NO_LIMIT)
        try:
            return next(reader, None)
        finally:
            csv.field_size_limit(limit)


def stand_in(delimiter: str) -> str:
    """The parsers take one ASCII character. ASCII's own unit separator stands in for any other delimiter."""
    return delimiter if len(delimiter) == 1 and delimiter.isascii() else "\x1f"


def with_stand_in(text: str, delimiter: str) -> bytes:
    mark = stand_in(delimiter)
    if delimiter != SPACES:
        return text.replace(delimiter, mark).encode()
    cells = _quoted_cells if '"' in text else bytes.split
    return b"".join([mark.encode().join(cells(line)) + b"\n" for line in text.encode().splitlines()])


def _quoted_cells(line: bytes) -> list[bytes]:
    """R writes a quote inside a quoted cell with a backslash."""
    cells = _SPACED_CELL.findall(line)
    if b'\\"' not in line:
        return cells
    return [cell[:-1].replace(b'\\"', b'""') + cell[-1:] if cell.startswith(b'"') else cell for cell in cells]


def find_layout(head: str, dialect: Dialect, headings: Sequence[str]) -> CsvLayout:
    """``headings`` are names that the file should have. With ``header=None``, a file that has none is refused."""
    expected, header = {heading.casefold() for heading in headings}, dialect.header
    delimiter = dialect.delimiter or _find_delimiter(head, expected)
    if not (rows := _rows(head, delimiter)):
        raise ValueError("it is empty")
    if header is False:
        width = max(_usual_width(rows), len(rows[0].cells))
        return CsvLayout(delimiter, 0, [f"x{place}" for place in range(width)])
    at = _find_header(rows, expected, header) if dialect.skip is None else 0
    if header is None and _is_data(rows[at:], expected):
        raise ValueError(
            f"it seems to have no header, as it starts with the values {', '.join(rows[at].cells[:3])}; pass "
            f"{option('header', False)} to name the columns x0, x1 and so on, "
            f"or {option('header', True)} if those are the headings"
        )
    header_row, below = rows[at], rows[at + 1 :]
    if delimiter == SPACES and header_row.cells[0] == "#":  # as NumPy's savetxt starts its header
        header_row = header_row._replace(cells=header_row.cells[1:])
    # Elsewhere only R's quotes tell row names from a last column that lacks its heading.
    may_have_row_names = delimiter == SPACES or head.rstrip().rpartition("\n")[2].startswith('"')
    if may_have_row_names and _has_row_names(len(header_row.cells), below):
        return CsvLayout(delimiter, header_row.start, _names([header_row]), has_row_names=True)
    return CsvLayout(delimiter, header_row.start, _names([header_row, *below]))


def _has_row_names(n_headings: int, rows: list[Row]) -> bool:
    """R's rule: every row has one field more than the header, and no two start alike."""
    is_longer = {len(row.cells) for row in rows} == {n_headings + 1} and any(row.cells[-1] for row in rows)
    return is_longer and len({row.cells[0] for row in rows}) == len(rows)


def _find_delimiter(head: str, expected: set[str]) -> str:
    """Spaces also occur in text and as padding, so they must do far better than any other mark."""
    merits = {mark: _merit(_rows(head, mark), expected) for mark in _DELIMITERS if mark in head}
    mark = max(merits, key=merits.__getitem__, default=",")
    has_heading, n_alike = merits.get(mark, (False, 0))
    if any(_is_expected(line.strip().strip('"'), expected) for line in head.splitlines()[:MOST_TITLE_ROWS]):
        return mark  # one column, or a title
    spaced = _rows(head, SPACES)
    spaces_have_heading, n_spaced = _merit(spaced, expected)
    is_aligned_by_tabs = mark == "\t" and n_alike < n_spaced == len(spaced)
    is_better = 2 * n_spaced > len(spaced) and (2 * n_alike < n_spaced or is_aligned_by_tabs)
    if not (is_better if spaces_have_heading == has_heading else spaces_have_heading):
        return mark
    # Where exactly one space separates the cells, two in a row have an empty cell between them.
    single = _rows(head, " ")
    return " " if n_spaced < _merit(single, expected)[1] == len(single) and all(single[0].cells[1:]) else SPACES


def _merit(rows: list[Row], expected: set[str]) -> tuple[bool, int]:
    """Whether a delimiter cuts out an expected heading, and how many rows it splits into the same number of cells."""
    top = (cell for row in rows[:MOST_TITLE_ROWS] if len(row.cells) > 1 for cell in row.cells)
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    has_heading = any(_is_expected(cell, expected) and not _NUMBER.fullmatch(cell) for cell in top)
    return has_heading, max(widths.values(), default=0)


def _rows(head: str, delimiter: str) -> list[Row]:
    """The rows that are not blank, with their cells trimmed."""
    rows = (Row(start, [*map(str.strip, cells)]) for start, cells in split(head, delimiter))
    return [row for row in rows if row.filled]


def _usual_width(rows: list[Row]) -> int:
    widths = Counter(len(row.cells) for row in rows)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _is_expected(cell: str, expected: set[str]) -> bool:
    return unicodedata.normalize("NFC", cell).casefold() in expected


def _find_header(rows: list[Row], expected: set[str], header: bool | None) -> int:
    """A spreadsheet pads a title to the table's width, so only the names can tell it from the header."""
    width = _usual_width(rows)
    full = [
        at
        for at, row in enumerate(rows[:MOST_TITLE_ROWS])
        if 2 * row.filled >= width and (len(row.cells) >= width or row.filled >= max(2, width - 1))
    ]
    named = [at for at in full if any(_is_expected(cell, expected) for cell in rows[at].cells)]
    named.sort(key=lambda at: len(rows[at].cells) != width)  # where spaces split a title, it may hold a name too
    return next((at for at in named if header or not _is_data(rows[at:], expected)), full[0] if full else 0)


def _is_data(rows: list[Row], expected: set[str]) -> bool:
    """Whether the first of these rows is like the rest: numbers, and words that come again in their columns."""
    first, rest = rows[0].cells, [row.cells for row in rows[1:] if row.cells != rows[0].cells]
    numbers, again, others = 0, 0, 0
    for place, cell in enumerate(first):
        below = {cells[place] for cells in rest if place < len(cells)} - {""}
        if _NUMBER.fullmatch(cell) or cell in below:
            numbers, again = numbers + bool(_NUMBER.fullmatch(cell)), again + (cell in below)
        elif cell.lower() not in MISSING_NUMBER:
            if _is_expected(cell, expected) or len(below) <= _FEW_LABELS or all(map(_is_number_or_missing, below)):
                return False
            others += 1
    named = first[1:] if first[0] == "" else first  # pandas numbers its columns, and leaves its index blank
    is_numbered = named == [*map(str, range(len(named)))] and again < len(named)
    return not is_numbered and (numbers > 0 or again > others)


def _is_number_or_missing(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell)) or cell.lower() in MISSING_NUMBER


def _names(rows: list[Row]) -> list[str]:
    """The header's cells, and a blank for each separator that only the rows below end in."""
    names = [unicodedata.normalize("NFC", cell) for cell in rows[0].cells]
    beyond = rows[1].cells[len(names) :] if len(rows) > 1 else []
    return names if any(beyond) else names + beyond
