"""One CSV or Parquet file as a stream of Arrow tables, with a CSV file's cells left as text. Others are refused."""

from __future__ import annotations

import base64
import csv
import io
import lzma
import os
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import reduce
from itertools import chain, compress, islice
from statistics import median_low
from typing import Any, NamedTuple, TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from .._errors import UnusableColumn, option
from .arrow import as_dictionary, lost_orders, with_column, with_pandas_categories
from .csv_layout import MOST_TITLE_ROWS, SPACES, Dialect, find_layout, split, stand_in, with_stand_in
from .paths import compression, suffix

#: The cells in a table. It bounds the memory of a scan, and makes the work on a batch dwarf its overhead.
CELLS = 2_000_000
_SAMPLE = 1 << 13  # characters below any title: enough rows to show a CSV file's layout
# The bytes at the start of a file that tell its format. An SPSS portable file's mark comes last, at byte 40.
_SIGNATURE_BYTES = 64
_GZIP, _PARQUET = b"\x1f\x8b", b"PAR1"
_CODECS = {"": None, ".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}  # Arrow has none for .xz
_UNREADABLE = (OSError, pa.ArrowException, lzma.LZMAError, EOFError)
_QUICK_TO_CHECK = 1 << 28  # bytes of gzip: a few seconds, which a mistyped name can be made to wait
_BUFFER = 1 << 20  # bytes read at once, so that the calls cost next to nothing
_COLUMN_BUFFER = 1 << 16  # the same for Parquet, and smaller, as each column has its own
_LEAST_WIDTH = 4  # a row costs about this many cells, however few it has
_MOST_TEXT = 1 << 25  # characters in a table, which bounds its memory however long its cells

_LONGEST_ROW = 1 << 24  # bytes: room for a long document, yet an unclosed quote cannot take a whole file into memory
_REMEDY = "correct it, and put quotes around any cell that holds the delimiter"
_SPACED_REMEDY = (
    "as spaces separate the cells, put quotes around any that holds a space, and write NA in any that is empty; "
    "or give {} if each single space starts a new cell"
)
_LONE_RETURN = re.compile(rb"\r(?!\n)")


class _Format(NamedTuple):
    name: str
    signature: bytes  # a regular expression
    suffixes: str
    remedy: str


def _load_with(reader: str) -> str:
    return f"save it as CSV or Parquet, or load it with {reader} and pass the table"


_UNPACK = "decompress it, or end its name in"
# A format that is stored inside another, as a workbook is inside a zip archive, comes before that one.
_FORMATS = (
    _Format("a Stata file", rb"<stata_dta>|[\x66-\x73][\x00-\x02]\x01\x00", "dta", _load_with("pandas.read_stata")),
    _Format("an SPSS file", rb"\$FL[23]@", "sav zsav", _load_with("pandas.read_spss")),
    _Format("an SPSS portable file", rb".*SPSS PORT FILE", "por", _load_with("pyreadstat.read_por")),
    _Format("a SAS file", rb"\x00{12}\xc2\xea\x81", "sas7bdat", _load_with("pandas.read_sas")),
    _Format("a SAS transport file", rb"HEADER RECORD\*{7}LIB", "xpt xport", _load_with("pandas.read_sas")),
    _Format("a SAS CPORT file", rb"\*\*COMPRESSED\*\*", "cpt stc", "restore it with PROC CIMPORT, and save it as CSV"),
    _Format("an R data file", rb"RD[ABX][23]\n|X\n\x00\x00\x00", "rds rda rdata", "save it from R with write.csv"),
    _Format("an Excel workbook", rb"\xd0\xcf\x11\xe0", "xls xlsx xlsm xlsb ods", _load_with("pandas.read_excel")),
    _Format("a Feather or Arrow file", rb"ARROW1\x00|FEA1", "feather arrow", _load_with("pandas.read_feather")),
    _Format("an ORC file", rb"ORC[\x00-\x08\x11]", "orc", _load_with("pandas.read_orc")),
    _Format("an Avro file", rb"Obj\x01", "avro", _load_with("polars.read_avro")),
    _Format("an SQLite database", rb"SQLite format 3\x00", "sqlite", _load_with("pandas.read_sql")),
    _Format("a JSON file", rb'\s*(\[\s*)?\{\s*"', "json jsonl ndjson", _load_with("pandas.read_json")),
    _Format("a zip archive or a workbook", rb"PK\x03\x04", "zip", "unpack it, or save it as CSV or Parquet"),
    _Format("an archive", rb"7z\xbc\xaf|Rar!\x1a", "7z rar tar tgz", "unpack it"),
    _Format("compressed with gzip", rb"\x1f\x8b", "", f"{_UNPACK} .gz"),
    _Format("compressed with bzip2", rb"BZh\d1AY&SY", "", f"{_UNPACK} .bz2"),
    _Format("compressed with xz", rb"\xfd7zXZ", "", f"{_UNPACK} .xz"),
    _Format("compressed with Zstandard", rb"\x28\xb5\x2f\xfd", "", f"{_UNPACK} .zst"),
)


def tables(
    path: str, dialect: Dialect, headings: Sequence[str], wanted: Container[str] | None
) -> Iterator[tuple[Any, str | None]]:
    """At least one table, each with the file's delimiter if it is text. ``headings`` are names that it should have.

    A Parquet file's columns are left unread, as nulls, unless their names in lower case are ``wanted``. None wants all.
    """
    if _is_parquet(path):
        return ((table, None) for table in _parquet(path, headings, wanted))
    with _uncompressed(path) as stream:
        start = stream.read(_SIGNATURE_BYTES)
    if start.startswith(_PARQUET):
        raise ValueError("it is a Parquet file that was compressed again; decompress it")
    _require_readable(start, suffix(path))
    return _csv(path, dialect, headings)


def _require_readable(start: bytes, suffix: str) -> None:
    """``start`` is how the content begins. A suffix counts only if that is binary, as exports are often misnamed."""
    is_binary = re.search(rb"[\x00-\x08\x80-\xff]", start) and not start.startswith((b"\xef\xbb\xbf", b"\xff\xfe"))
    for one in _FORMATS:
        if re.match(one.signature, start, re.DOTALL) or (is_binary and suffix[1:] in one.suffixes.split()):
            raise ValueError(f"it is {one.name}; {one.remedy}")


def orders_lost_in(path: str) -> dict[str, bool]:
    """A file's ordered categoricals whose order it did not keep, and whether each may be text."""
    if not _is_parquet(path):
        return {}
    with pa.OSFile(path) as source:
        file = pq.ParquetFile(source)
        return lost_orders(file.schema_arrow, _categories_in_no_order(file)) if file.metadata.num_rows else {}


@contextmanager
def blaming(path: str, encoding: str | None) -> Iterator[None]:
    """Whatever is wrong with a file or its rows becomes a `ValueError` that names it."""
    try:
        yield
    except (ValueError, *_UNREADABLE) as error:
        raise ValueError(f"{path}: {_damage(path) or _reason(error, encoding or 'UTF-8')}") from None


def _reason(error: Exception, encoding: str) -> str:
    if isinstance(error, UnicodeError):
        remedy = f"save it as CSV in UTF-8, or give {option('encoding')}, such as cp1252 or utf-16"
        return f"it is not {encoding} text; {remedy}"
    if isinstance(error, UnusableColumn):
        return f"{error.args[0]}, or leave it out with {option('ignore')}"
    if isinstance(error, _UNREADABLE):
        return f"it cannot be read: {' '.join(str(error).split())}"
    return str(error)


def _start(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(8)


def _is_parquet(path: str) -> bool:
    return _start(path).startswith(_PARQUET)


def _uncompressed(path: str) -> Any:
    ending = compression(path)
    return lzma.open(path) if ending == ".xz" else pa.input_stream(path, _CODECS[ending], _BUFFER)


def _damage(path: str) -> str | None:
    """What is wrong with a gzipped file. Its checksum comes last, so damage can first show as any other error."""
    if not os.access(path, os.R_OK) or os.path.getsize(path) > _QUICK_TO_CHECK or not _start(path).startswith(_GZIP):
        return None
    try:
        with _uncompressed(path) as stream:
            while stream.read(_BUFFER):
                pass
    except OSError as error:
        return f"it is not a whole gzip file, but corrupt or cut short ({error}); copy or compress it again"
    return None


def _rows_in_table(width: int) -> int:
    return max(1, CELLS // max(width, _LEAST_WIDTH))


def _parquet(path: str, headings: Sequence[str], wanted: Container[str] | None) -> Iterator[Any]:
    with pa.OSFile(path) as source:
        file = pq.ParquetFile(source, buffer_size=_COLUMN_BUFFER, pre_buffer=False, page_checksum_verification=True)
        schema = file.schema_arrow
        # pandas stores its row labels as columns, which it would not show as such.
        row_labels = (schema.pandas_metadata or {}).get("index_columns", [])
        names = [name for name in schema.names if name not in row_labels or name in headings]
        if not file.metadata.num_rows:
            yield schema.empty_table().select(names)
        unordered = _categories_in_no_order(file)
        is_read = [wanted is None or name.casefold() in wanted for name in names]
        read = list(compress(names, is_read))
        for batch in file.iter_batches(_rows_in_table(len(names)), columns=read, use_threads=False):
            table = with_pandas_categories(pa.Table.from_batches([batch]).replace_schema_metadata(schema.metadata))
            for place, name in enumerate(table.column_names):
                if name in unordered:
                    table = with_column(table, place, as_dictionary(table[place]))
                elif _is_undefined_pandas_type(table.field(place)):
                    table = with_column(table, place, pa.array(table.select([place]).to_pandas()[name]))
            columns, blank = iter(table.columns), pa.nulls(batch.num_rows)
            yield pa.table([next(columns) if is_there else blank for is_there in is_read], names=names)


def _is_undefined_pandas_type(field: Any) -> bool:
    """Whether it holds periods or intervals that Arrow reads as bare numbers, since pandas has yet to define them."""
    return bool((field.metadata or {}).get(b"ARROW:extension:name", b"").startswith(b"pandas."))


def _categories_in_no_order(file: Any) -> set[str]:
    """Columns that were categories when written, but whose list of categories the file does not hold."""
    written = (file.metadata.metadata or {}).get(b"ARROW:schema")
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(written))) if written else ()
    coded = {field.name for field in schema if pa.types.is_dictionary(field.type)}
    chunks = map(file.metadata.row_group(0).column, range(file.metadata.num_columns)) if file.num_row_groups else ()
    return coded - {
        one.path_in_schema for one in chunks if one.has_dictionary_page and one.physical_type == "BYTE_ARRAY"
    }


def _csv(path: str, dialect: Dialect, headings: Sequence[str]) -> Iterator[tuple[Any, str]]:
    """Arrow's stream undoes the compression, and checks it."""
    with io.TextIOWrapper(_uncompressed(path), dialect.encoding or "utf-8", newline="") as text:
        skip = dialect.skip or 0
        first_line = text.readline().removeprefix("\ufeff")
        top = islice(text, skip + 2 * MOST_TITLE_ROWS)  # twice, so that the table's rows outnumber a title's
        head = [first_line, *top, *text.readlines(_SAMPLE)][skip:]
        layout = find_layout("".join(head), dialect, headings)
        delimiter, start, names = layout.delimiter, layout.start, layout.names
        width = len(names) + layout.has_row_names
        if layout.has_row_names or (delimiter == SPACES and dialect.header is not False):
            # The parser reads the header as a row, and this one may have a field fewer, or a # more.
            head[start] = (" " if delimiter == SPACES else delimiter).join(["heading"] * width) + "\n"
        size = _rows_in_table(len(names)) * median_low(len(line) for line in head[start:] if line.strip())
        parser = _Parser(skip + start, delimiter, width)
        stream = parser.tables("".join(head[start:]), text, min(size, _MOST_TEXT))
        first = next(stream).slice(0 if dialect.header is False else 1)
        for table in chain([first], filter(len, stream)):
            yield _named(table.remove_column(0) if layout.has_row_names else table, names), delimiter


class _Parser:
    """A CSV file's lines as Arrow tables of text.

    Arrow's parser is fast, but it cannot pad a short line or skip spaces before a quote, and it lets an unclosed quote
    swallow rows. So the quotes are checked first, and the csv module rewrites any block of lines that is not regular.

    Any mix of line ends is read, and so are padding around quotes and lines of spaces. A blank line is no row, except
    in a file of one column, where that is how a missing value is written.
    """

    def __init__(self, lines_above: int, delimiter: str, width: int) -> None:
        self._done = lines_above
        self._written, self._delimiter = delimiter, stand_in(delimiter)
        self._names = [str(place) for place in range(width)]
        #: Excel leaves off a row's last cells if they are empty. Where the first block has no such row, one is damage.
        self._is_ragged: bool | None = False if delimiter == SPACES else None

    def tables(self, head: str, text: TextIO, size: int) -> Iterator[Any]:
        """Blocks of about ``size`` characters. ``head`` holds the lines that were read from the text already."""
        lines, rest = head + _whole_lines(text, max(0, size - len(head))), b""
        while block := rest + with_stand_in(self._with_single_returns(lines), self._written):
            irregular = _after_rows(block, self._delimiter, padded=False)
            rest = _after_rows(irregular, self._delimiter, padded=True)  # the block may end inside a quoted cell
            if rows := block[: len(block) - len(rest)]:
                yield self._as_written(self._table(rows, has_padded_quote=irregular != rest))
            elif not lines or len(rest) > _LONGEST_ROW:
                raise ValueError(
                    f"line {self._done + 1} opens a quote that is not closed at the end of its cell; "
                    'close or remove it, and write a quote inside a quoted cell as ""'
                )
            self._done += rows.count(b"\n") + (len(_LONE_RETURN.findall(rows)) if b"\r" in rows else 0)
            self._is_ragged = bool(self._is_ragged)
            lines = _whole_lines(text, size)

    def _with_single_returns(self, lines: str) -> str:
        """Python's csv module doubles them on Windows, unless it is told not to."""
        return lines.replace("\r\r\n", "\r\n") if len(self._names) == 1 else lines

    def _as_written(self, table: Any) -> Any:
        if self._written in (self._delimiter, SPACES):
            return table
        columns = [pc.replace_substring(column, self._delimiter, self._written) for column in table.columns]
        return pa.table(columns, self._names)

    def _table(self, rows: bytes, has_padded_quote: bool) -> Any:
        if not has_padded_quote:
            with suppress(pa.ArrowInvalid):  # some line has another number of fields
                return self._parse(rows)
        regular = io.StringIO()
        lines = split(rows.decode(), self._delimiter)
        cells = (self._to_width(*row) for row in lines if len(self._names) == 1 or not _is_blank(row.cells))
        csv.writer(regular, delimiter=self._delimiter).writerows(cells)
        return self._parse(regular.getvalue().encode())

    def _parse(self, rows: bytes) -> Any:
        if not rows:
            return pa.table([pa.array([], pa.string())] * len(self._names), self._names)
        return pyarrow.csv.read_csv(
            pa.BufferReader(rows),
            pyarrow.csv.ReadOptions(column_names=self._names, use_threads=False, block_size=len(rows)),
            pyarrow.csv.ParseOptions(
                delimiter=self._delimiter, newlines_in_values=b'"' in rows, ignore_empty_lines=len(self._names) > 1
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(self._names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )

    def _to_width(self, lines_above: int, cells: list[str]) -> list[str]:
        width = len(self._names)
        is_short = len(cells) < width and any(map(str.strip, cells))
        if any(map(str.strip, cells[width:])) or (is_short and self._is_ragged is False):
            remedy = _SPACED_REMEDY.format(option("delimiter", " ")) if self._written == SPACES else _REMEDY
            raise ValueError(
                f"line {self._done + lines_above + 1} has {len(cells)} fields where {width} are expected; {remedy}"
            )
        if is_short:
            self._is_ragged = True
        return cells[:width] + [""] * (width - len(cells))


def _whole_lines(text: TextIO, size: int) -> str:
    lines = text.read(size) + text.readline()
    return lines + text.readline() if lines.endswith("\r") else lines  # the line end may go on, as a doubled one does


def _is_blank(cells: list[str]) -> bool:
    """Whether a line has nothing but spaces. One with only delimiters is a row of missing values."""
    return len(cells) <= 1 and not any(map(str.strip, cells))


def _after_rows(block: bytes, delimiter: str, padded: bool) -> bytes:
    """What follows the leading rows in which every quote that opens a cell also closes it.

    A quote inside a bare cell, as in 5'11", is text. ``padded`` allows spaces around a quoted cell.
    """
    if b'"' not in block:
        return b""
    mark = f"\\x{ord(delimiter):02x}"
    spaces = "" if delimiter == " " else " *"
    padding = spaces if padded else ""
    cell = rf'(?:{padding}"[^"]*(?:""[^"]*)*"{padding}|{spaces}(?:[^" {mark}\r\n][^{mark}\r\n]*)?)'
    rows = rf"^(?:{cell}(?:{mark}{cell})*(?:[\r\n]|$))*"
    return bytes(pc.replace_substring_regex(pa.scalar(block, pa.large_binary()), rows, "").as_py())


def _named(table: Any, names: list[str]) -> Any:
    """A column with no heading is dropped if it is empty, as after a trailing separator."""
    kept = [place for place, name in enumerate(names) if name or pc.any(_is_filled(table[place])).as_py()]
    return table.select(kept).rename_columns([names[place] or f"unnamed {place + 1}" for place in kept])


def _is_filled(column: Any) -> Any:
    return pc.not_equal(pc.utf8_trim_whitespace(column), "").fill_null(False)


def without_empty_rows(table: Any) -> Any:
    if not table.num_columns or pc.all(_is_filled(table[0])).as_py():
        return table
    return table.filter(reduce(pc.or_, map(_is_filled, table.columns)))


def with_constants(table: Any, values: Mapping[str, str]) -> Any:
    """Add a categorical column for each of a file's ``key=value`` folders."""
    for name, text in values.items():
        if name not in table.column_names:
            table = table.append_column(name, pa.repeat(_folder_value(text), len(table)).dictionary_encode())
    return table


def _folder_value(text: str) -> Any:
    if text == "__HIVE_DEFAULT_PARTITION__":
        return pa.scalar(None, pa.string())
    return pa.scalar(int(text) if re.fullmatch(r"0|-?[1-9]\d{0,17}", text) else text)  # 18 digits fit in int64
