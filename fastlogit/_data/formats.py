"""One file as a stream of Arrow tables. DuckDB finds a CSV file's dialect, and leaves its cells as text."""

from __future__ import annotations

import glob
import io
import re
import shutil
import tempfile
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import chain
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

#: In a table. It bounds the memory of a scan, and makes the work on a batch dwarf its overhead.
CELLS = 2_000_000
_MOST_TITLE_ROWS = 30
_PLAIN_CSV: dict[str, Any] = {
    "header": False,  # read as a row, because DuckDB would rename blank and repeated names without a word
    "all_varchar": True,
    "hive_partitioning": False,
    # Left to detection, two apostrophes would quote all the rows between them, and a late quote would be text.
    "quote": '"',
    "escape": '"',
    "comment": "",
}
_OFFLINE_AND_LEAN: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "enable_external_file_cache": False,
    "temp_directory": "",
    "threads": 2,
}


def tables(path: str, dialect: Mapping[str, Any], headings: Sequence[str]) -> Iterator[tuple[Any, str | None]]:
    """At least one table, each with the file's delimiter if it is text. ``headings`` are names that it should have."""
    try:
        with open(path, "rb") as file:
            start = file.read(8)
        if start.startswith((b"PK\x03\x04", b"ARROW1", b"\xd0\xcf\x11\xe0")):
            raise ValueError("it is a workbook, an archive or a Feather file; save it as CSV or Parquet")
        if start.startswith(b"PAR1"):
            yield from ((table, None) for table in _parquet(path, headings))
        else:
            yield from _csv(path, dialect, headings)
    except (duckdb.Error, pa.ArrowException, OSError) as error:
        raise ValueError(f"it cannot be read: {_gist(str(error))}") from None


def _gist(message: str) -> str:
    if "unicode" in message.lower():
        return "it is not UTF-8 text; save it as CSV in UTF-8, or give its encoding, such as cp1252 or utf-16"
    if "sniffing" in message or "state machine" in message:
        return "its lines differ in their number of fields, their quoting or their line ends"
    return " ".join(message.split("Possible")[0].split())[:300]


def _parquet(path: str, headings: Sequence[str]) -> Iterator[Any]:
    with pa.OSFile(path) as source:
        file = pq.ParquetFile(source, buffer_size=1 << 16, pre_buffer=False)
        schema = file.schema_arrow
        # pandas stores its row labels as columns, which it would not show as such.
        row_labels = (schema.pandas_metadata or {}).get("index_columns", [])
        names = [name for name in schema.names if name not in row_labels or name in headings]
        if not file.metadata.num_rows:
            yield schema.empty_table().select(names)
        for batch in file.iter_batches(max(1, CELLS // max(len(names), 4)), columns=names, use_threads=False):
            yield pa.Table.from_batches([batch])


@contextmanager
def _in_utf8(path: str, encoding: str | None) -> Iterator[str]:
    """DuckDB would have to download support for most encodings."""
    if encoding is None:
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="fastlogit-") as folder:
        with (
            io.TextIOWrapper(pa.input_stream(path), encoding) as text,
            open(f"{folder}/text", "w", encoding="utf-8") as copy,
        ):
            shutil.copyfileobj(text, copy)
        yield copy.name


def _csv(path: str, dialect: Mapping[str, Any], headings: Sequence[str]) -> Iterator[tuple[Any, str]]:
    settings = {**_PLAIN_CSV, **dialect}
    with _in_utf8(path, settings.pop("encoding", None)) as path, duckdb.connect(config=_OFFLINE_AND_LEAN) as connection:
        connection.execute("SET enable_progress_bar = false")
        relation = _query(connection, "read_csv", path, settings)
        if len(relation.columns) == 1:  # one short line, even of spaces, makes DuckDB see no delimiter at all
            settings |= {"null_padding": True, "parallel": False}
            relation = _query(connection, "read_csv", path, settings)
        [(delimiter,)] = _query(connection, "sniff_csv", path, settings).select("Delimiter").fetchall()
        reader = relation.to_arrow_reader(max(1, CELLS // max(len(relation.columns), 4)))
        stream: Iterator[Any] = filter(len, (_without_blank_rows(pa.Table.from_batches([batch])) for batch in reader))
        if (first := next(stream, None)) is None:
            raise ValueError("it is empty")
        row, names = _header(first.slice(0, 1 if "skip" in dialect else _MOST_TITLE_ROWS), headings)
        for table in chain([first.slice(row + 1)], stream):
            yield _named(table, names), delimiter


def _query(connection: Any, function: str, path: str, settings: dict[str, Any]) -> Any:
    """Whatever the caller wrote is bound as a value, never put into the query."""
    arguments = ", ".join(f"{name} = ${name}" for name in settings)
    return connection.sql(f"FROM {function}($path, {arguments})", params={"path": glob.escape(path), **settings})


def _header(top: Any, headings: Sequence[str]) -> tuple[int, list[str]]:
    """A spreadsheet pads a title to the table's width, so only the names can tell it from the header."""
    cells = zip(*(column.to_pylist() for column in top.columns), strict=True)
    rows = [[unicodedata.normalize("NFC", cell or "").strip() for cell in row] for row in cells]
    expected = {heading.casefold() for heading in headings}
    found = (
        at for at, row in enumerate(rows) if expected & {*map(str.casefold, row)} and 2 * row.count("") <= len(row)
    )
    row = next(found, 0)
    return row, rows[row]


def _is_filled(column: Any) -> Any:
    return pc.not_equal(pc.utf8_trim_whitespace(column), "").fill_null(False)


def _without_blank_rows(table: Any) -> Any:
    if pc.all(_is_filled(table[0])).as_py():
        return table
    return table.filter(reduce(pc.or_, map(_is_filled, table.columns)))


def _named(table: Any, names: list[str]) -> Any:
    """A column with no heading is dropped if it is empty, as after a trailing separator."""
    kept = [place for place, name in enumerate(names) if name or pc.any(_is_filled(table[place])).as_py()]
    return table.select(kept).rename_columns([names[place] or f"unnamed {place + 1}" for place in kept])


def with_constants(table: Any, values: Mapping[str, str]) -> Any:
    """Add a categorical column for each of a file's ``key=value`` folders."""
    for name, text in values.items():
        if name not in table.column_names:
            value = (
                None
                if text == "__HIVE_DEFAULT_PARTITION__"
                else int(text)
                if re.fullmatch(r"0|-?[1-9]\d{0,17}", text)
                else text
            )
            table = table.append_column(
                name,
                pa.repeat(pa.scalar(value, pa.string() if value is None else None), len(table)).dictionary_encode(),
            )
    return table
