"""A CSV file's lines as Arrow tables of text.

Arrow's parser is fast, but cannot pad a short line and lets an unclosed quote swallow rows. So a block of lines
that is not regular is first checked and rewritten, row by row.
"""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

#: In characters. Python's own limit would refuse a cell that holds a long document.
_LONGEST_CELL = 1 << 24
csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
_LINES_IN_CELL = 1_000  # beyond this, an odd quote is more likely an inch mark or a mistake
_LONE_RETURN = re.compile(rb"\r(?!\n)")


class Parser:
    """Any mix of line ends is read, and so are padding around quotes and lines of spaces."""

    def __init__(self, text: TextIO, lines_above: int, delimiter: str, width: int) -> None:
        self._text, self._done = text, lines_above
        self._written, self._delimiter = delimiter, _stand_in(delimiter)
        self._names = [str(place) for place in range(width)]
        #: Excel leaves off a row's last cells if they are empty. Where the first block has no such row, one is damage.
        self._is_ragged: bool | None = None
        self._regular = _grammar(self._delimiter, pads_quotes=False)
        self._well_quoted = re.compile(_grammar(self._delimiter, pads_quotes=True))

    def tables(self, head: str, size: int) -> Iterator[Any]:
        """Blocks of about ``size`` characters. ``head`` holds the lines that were read from the text already."""
        block = self._to_row_end(head + self._text.read(max(0, size - len(head))))
        while block:
            yield self._as_written(self._table(block.replace(self._written, self._delimiter)))
            self._is_ragged = bool(self._is_ragged)
            block = self._to_row_end(self._text.read(size))

    def _to_row_end(self, start: str) -> str:
        """An odd number of quotes most likely means a cell of several lines. A wrong guess only costs time."""
        lines = [start, self._text.readline()]
        quotes = sum(line.count('"') for line in lines if '"' in line)
        while quotes % 2 and len(lines) < _LINES_IN_CELL:
            lines.append(self._text.readline())
            quotes += lines[-1].count('"')
        return "".join(lines)

    def _as_written(self, table: Any) -> Any:
        if self._written == self._delimiter:
            return table
        return pa.table(
            [pc.replace_substring(one, self._delimiter, self._written) for one in table.columns], self._names
        )

    def _table(self, block: str) -> Any:
        text = block.encode()
        if b'"' not in text or pc.match_substring_regex(pa.scalar(text, pa.large_binary()), self._regular).as_py():
            with suppress(pa.ArrowInvalid):  # some line has another number of fields
                table = self._parse(text)
                self._done += text.count(b"\n") + (len(_LONE_RETURN.findall(text)) if b"\r" in text else 0)
                return table
        return self._parse(self._made_regular(block).encode())

    def _parse(self, text: bytes) -> Any:
        return pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(column_names=self._names, use_threads=False, block_size=len(text)),
            pyarrow.csv.ParseOptions(delimiter=self._delimiter, newlines_in_values=b'"' in text),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(self._names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )

    def _made_regular(self, block: str) -> str:
        """It reads on past the block if that ends inside a quoted cell."""
        lines = io.StringIO(block, newline="").readlines()
        beyond = (line.replace(self._written, self._delimiter) for line in self._text)
        rows, end, records = [], self._done + len(lines), self._records(chain(lines, beyond))
        while self._done < end:
            cells, n_lines, has_quote = next(records)
            cells = cells if len(cells) == len(self._names) else self._to_width(cells)
            rows.append(self._delimiter.join(map(_quoted, cells) if has_quote else cells))
            self._done += n_lines
        return "\n".join(rows) + "\n"

    def _records(self, lines: Iterator[str]) -> Iterator[tuple[list[str], int, bool]]:
        """Each row's cells, the number of lines that it took, and whether they hold a quote."""
        taken: list[str] = []

        def noted() -> Iterator[str]:
            for line in lines:
                taken.append(line)
                yield line

        try:
            for cells in split(noted(), self._delimiter):
                if (has_quote := '"' in taken[0]) and not self._well_quoted.match("".join(taken)):
                    raise self._quote_error()
                yield cells, len(taken), has_quote
                taken.clear()
        except csv.Error:  # the cell grew past the limit
            raise self._quote_error() from None

    def _quote_error(self) -> ValueError:
        return ValueError(
            f"line {self._done + 1} opens a quote that is not closed at the end of its cell; "
            'close or remove it, and write a quote inside a quoted cell as ""'
        )

    def _to_width(self, cells: list[str]) -> list[str]:
        width = len(self._names)
        if not "".join(cells).strip():
            return [""] * width
        if any(map(str.strip, cells[width:])) or (len(cells) < width and self._is_ragged is False):
            raise ValueError(
                f"line {self._done + 1} has {len(cells)} fields where {width} are expected; "
                "correct it, and put quotes around any cell that holds the delimiter"
            )
        if len(cells) < width:
            self._is_ragged = True
        return cells[:width] + [""] * (width - len(cells))


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def split(lines: Iterable[str], delimiter: str) -> Any:
    """A `csv.reader` that allows spaces before a quote."""
    mark = _stand_in(delimiter)
    lines = lines if mark == delimiter else (line.replace(delimiter, mark) for line in lines)
    return csv.reader(lines, delimiter=mark, skipinitialspace=mark != " ")


def _stand_in(delimiter: str) -> str:
    """The parsers take one ASCII character. ASCII's own unit separator stands in for any other delimiter."""
    return delimiter if len(delimiter) == 1 and delimiter.isascii() else "\x1f"


def _grammar(delimiter: str, pads_quotes: bool) -> str:
    """Rows in which every quote that opens a cell also closes it. A quote inside a bare cell, as in 5'11", is text."""
    mark = f"\\x{ord(delimiter):02x}"
    spaces = "" if delimiter == " " else " *"
    padding = spaces if pads_quotes else ""
    quoted = rf'{padding}"[^"]*(?:""[^"]*)*"{padding}'
    bare = rf'{spaces}(?:[^" {mark}\r\n][^{mark}\r\n]*)?'
    return rf"^(?:{quoted}|{bare})(?:[{mark}\r\n](?:{quoted}|{bare}))*$"
