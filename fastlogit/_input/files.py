"""`scan`: CSV and Parquet files as a stream of tables."""

from __future__ import annotations

import codecs
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

from .._errors import listing, option
from .._options import require_choice, require_count
from .._progress import Progress
from .batch import Batch, Origin, Reader, Request, read_batch
from .csv_layout import Dialect
from .paths import expand

FilePath = str | os.PathLike[str]


def scan(
    path_or_glob: FilePath | Iterable[FilePath],
    *,
    columns: Sequence[str] | None = None,
    ignore: Sequence[str] = (),
    categorical: Sequence[str] = (),
    delimiter: str | None = None,
    decimal: str | None = None,
    skip: int | None = None,
    header: bool | None = None,
    encoding: str | None = None,
    na_values: Sequence[str | float] | None = None,
) -> Scan:
    r"""Local CSV or Parquet files, to pass as ``X`` in bounded memory. Nothing is read until then.

    Args:
        path_or_glob: A file, a folder or a pattern such as ``"data/*.parquet"``, or several of these.
        columns: The predictors, even if they have another role too. By default, every column that has none.
        ignore: Columns that are no predictors, such as ids and dates.
        categorical: Columns whose values are categories, however much they look like numbers.
        delimiter: A CSV file's separator, if it is detected wrongly. ``r"\s+"`` is any run of spaces and tabs.
        decimal: "." or ",", for a CSV file that leaves it in doubt.
        skip: The lines above a CSV file's header, if they are detected wrongly.
        header: False for a CSV file with no header, whose columns are then x0, x1 and so on. True for one
            whose headings look like values. By default a header is expected, and values in its place are an error.
        encoding: Such as "cp1252" or "utf-16", for a CSV file that is not in UTF-8.
        na_values: What the files write for a missing value, beside an empty cell, in place of the usual spellings.
            A number matches however it is written.
    """
    dialect = _checked(Dialect("\t" if delimiter == r"\t" else delimiter, skip, header, encoding))
    require_choice("decimal", decimal, (None, ".", ","))
    patterns = [path_or_glob] if isinstance(path_or_glob, str | os.PathLike) else list(path_or_glob)
    paths = {
        os.path.realpath(path): os.path.abspath(path) for pattern in patterns for path in expand(os.fspath(pattern))
    }
    if not paths:
        raise ValueError("path_or_glob names no files")
    chosen = None if columns is None else _names(columns)
    if both := [name for name in _names(ignore) if name in (chosen or ())]:
        raise ValueError(f"{listing(map(repr, both))} cannot be both listed as a predictor and ignored")
    spellings = None if na_values is None else tuple(value.strip().lower() for value in _names(na_values))
    return Scan(tuple(paths.values()), chosen, _names(ignore), _names(categorical), decimal, spellings, dialect)


def _checked(dialect: Dialect) -> Dialect:
    delimiter, skip, header, encoding = dialect
    try:
        codecs.lookup(encoding or "utf-8")
    except LookupError:
        raise ValueError(f"{option('encoding', encoding)} is unknown") from None
    if not isinstance(header, bool | None):
        raise ValueError(f"header must be True, False or None, not {header!r}; skip counts the lines above it")
    if delimiter is not None and (not delimiter or {*delimiter} & {*'"\r\n'}):
        raise ValueError(f"{option('delimiter', delimiter)} cannot separate cells")
    if skip is not None:
        require_count("skip", skip, 0)
    return dialect


def _names(names: Iterable[str | float] | float) -> tuple[str, ...]:
    return tuple(map(str, names)) if isinstance(names, Iterable) and not isinstance(names, str) else (str(names),)


@dataclass(frozen=True)
class Scan:
    paths: tuple[str, ...]
    columns: tuple[str, ...] | None
    ignore: tuple[str, ...]
    categorical: tuple[str, ...]
    decimal: str | None
    na_values: tuple[str, ...] | None
    dialect: Dialect

    def watch(self) -> Callable[[], None]:
        """A function that raises if any file has changed since this call."""
        before = [_stamp(path) for path in self.paths]

        def require_unchanged() -> None:
            for path, stamp in zip(self.paths, before, strict=True):
                if _stamp(path) != stamp:
                    raise ValueError(f"{path} changed while it was in use; try again once it is complete")

        return require_unchanged

    def batches(self, given: Mapping[str, Any], request: Request, read: Reader) -> Iterator[Batch]:
        for role in given:
            raise ValueError(f"with scanned files, {role} must be the name of a column")
        return (batch for batch, _ in self.read(request, read))

    def read(self, request: Request, read: Reader, carry: Sequence[str] = ()) -> Iterator[tuple[Batch, Any]]:
        """Each batch, and beside it an Arrow table of the ``carry`` columns just as they are written."""
        formats = _formats()
        from .text import TextColumns

        request = self._with_listed(request)
        require_unchanged, selection = self.watch(), _Selection(self, request, carry)
        text = TextColumns(request, self.categorical, self.decimal, self.na_values)
        # Spreadsheets pad a table with empty rows, which need not stop a fit. But each row has its prediction.
        skips_empty_rows = request.missing == "raise" and (read is not read_batch or "y" in request.named)
        with Progress(request.progress, "reading", "rows") as progress:
            for path, constants in zip(self.paths, _partition_values(self.paths, selection.needed), strict=True):
                text.begin_file()
                with formats.blaming(path, self.dialect.encoding):
                    request.require_order(selection.among_used(formats.orders_lost_in(path)))
                    for table, delimiter in formats.tables(path, self.dialect, selection.needed, selection.wanted):
                        table = formats.without_empty_rows(table) if delimiter and skips_empty_rows else table
                        table = selection.renamed(formats.with_constants(table, constants))
                        here = replace(request, origin=Origin(text.rows_before, path))
                        used = text.convert(table.select(selection.used(table.column_names)), delimiter)
                        yield read(used, {}, here), table.select(list(carry))
                        progress.advance(table.num_rows)
        require_unchanged()

    def column_names(self, expected: Sequence[str]) -> tuple[list[str], list[str]]:
        """The first file's, spelled as expected; and those that ``columns`` and ``ignore`` leave as predictors."""
        formats, path, expected = _formats(), self.paths[0], [*expected, *self.ignore, *(self.columns or ())]
        with formats.blaming(path, self.dialect.encoding):
            table, _ = next(formats.tables(path, self.dialect, expected, wanted=set()))
        found = dict.fromkeys([*table.column_names, *_partition_values(self.paths, expected)[0]])
        names = _respelled(list(found), expected)
        return names, [name for name in names if name in (self.columns or names) and name not in self.ignore]

    def _with_listed(self, request: Request) -> Request:
        if both := [name for name in self.ignore if name in (request.listed or ())]:
            raise ValueError(f"{listing(map(repr, both))} cannot be both in the formula and ignored")
        if request.predictors is not None or self.columns is None:
            return request
        if (outcome := request.named.get("y")) in self.columns:
            raise ValueError(f"column {outcome!r} is the outcome, so it cannot also be listed as a predictor")
        return replace(request, listed=self.columns)


def _formats() -> Any:
    try:
        from . import formats
    except ImportError as error:
        raise ImportError(f"reading files needs {error.name}; install fastlogit with its 'cli' extra") from error
    return formats


def _respelled(names: list[str], known: Sequence[str]) -> list[str]:
    """A name that differs only in case takes the spelling that the caller, the model or the first file gave it."""
    spellings = {name.casefold(): name for name in known if name not in names}
    return [name if name in known else spellings.get(name.casefold(), name) for name in names]


def _partition_values(paths: Sequence[str], needed: Sequence[str]) -> list[dict[str, str]]:
    """Hive-style ``key=value`` folders stand for columns. One that all files share counts only if asked for."""
    folders = [(part.partition("=") for part in os.path.dirname(path).split(os.sep)) for path in paths]
    found = [{unquote(key): unquote(value) for key, sign, value in parts if sign} for parts in folders]
    shared = set.intersection(*({*values.items()} for values in found))
    return [
        {key: value for key, value in values.items() if (key, value) not in shared or key in needed} for values in found
    ]


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


class _Selection:
    """Which of a file's columns are read, and under what names."""

    def __init__(self, source: Scan, request: Request, carry: Sequence[str]) -> None:
        self._source = source
        self._predictors = request.predictors
        self._roles = [*request.named.values(), *request.optional.values()]
        settings = [*source.ignore, *source.categorical] if request.features is None else []
        self.needed = list(dict.fromkeys([*request.named.values(), *(self._predictors or ()), *settings, *carry]))
        self._first: list[str] | None = None
        #: In lower case, or None for all.
        self.wanted = None if self._predictors is None else {name.casefold() for name in self.needed + self._roles}

    def renamed(self, table: Any) -> Any:
        names = _respelled(table.column_names, [*(self._first or ()), *self._roles, *self.needed])
        if absent := [name for name in self.needed if name not in names]:
            raise ValueError(
                f"there is no column {listing(map(repr, absent))} among {listing(map(repr, names), 30)}; "
                f"if those are not the headings, give the lines above them with {option('skip')}, "
                f"or give {option('delimiter')}, or {option('header', False)} if there are none"
            )
        used = self.used(names)
        if repeated := [name for name in {*used, *self.needed} if names.count(name) > 1]:
            raise ValueError(f"there are duplicate column names: {listing(map(repr, sorted(repeated)))}")
        self._first = used if self._first is None else self._first
        if different := sorted({*used} ^ {*self._first}):
            raise ValueError(f"it and {self._source.paths[0]} disagree on columns: {listing(map(repr, different))}")
        return table.rename_columns(names)

    def used(self, names: list[str]) -> list[str]:
        wanted = {*(names if self._predictors is None else self._predictors)} - {*self._source.ignore}
        return [name for name in names if name in wanted or name in self._roles]

    def among_used(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        """The entries of the columns that are read, under the names that those get."""
        renamed = dict(zip(_respelled(list(columns), self.needed), columns.values(), strict=True))
        return {name: renamed[name] for name in self.used(list(renamed))}
