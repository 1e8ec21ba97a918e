"""What the commands write: JSON that any parser accepts, and CSV that is safe to open in a spreadsheet."""

from __future__ import annotations

import csv
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO

import numpy as np

from .._input.batch import Batch, read_batch
from .._input.columns import reads_as_number
from .._input.files import Scan
from .._model.fitted import Fitted
from .._model.model import labels

_MOST_SCORES = 2_000_000  # held at once, so that memory does not grow with a batch's rows times the classes


def score_columns(model: Fitted) -> list[str]:
    chances = [f"probability_{label}" for label in model.family.event_labels(model.classes)]
    return [*(chances or ["probability"]), "prediction"]


def to_json(content: Any) -> str:
    return json.dumps(_strict(content), allow_nan=False)


def _strict(value: Any) -> Any:
    """NaN becomes null, and infinities "inf" and "-inf"."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return _strict(value.tolist())
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


def scored_rows(
    model: Fitted,
    data: Scan,
    keep: Sequence[str],
    threshold: float,
    offset: str | None,
    unseen: str | None,
    missing: str,
) -> Iterator[Iterable[Sequence[Any]]]:
    """The rows of each batch in turn."""
    scorer, seen = model.scorer, []
    batches = data.read(scorer.request_with(offset), read_batch, keep)
    for batch, carried in _shortened(batches, 1 + _MOST_SCORES // model.family.n_predictors):
        scores = scorer.score(batch, unseen)
        # Stop before a wrong score is written.
        if scores.faults or scores.undetermined or unseen == "raise" or not scorer.forgives(scores.unseen):
            scorer.report([scores], unseen, missing)
        seen.append(scores._replace(eta=np.empty(0)))
        chances, predicted = model.family.probabilities(scores.eta).T, labels(model, scores.eta, threshold)
        shown = chances[model.family.events]
        columns = [*(column.to_pylist() for column in carried.columns), *shown.tolist(), predicted.tolist()]
        yield zip(*(map(_cell, column) for column in columns), strict=True)
    scorer.report(seen, unseen, missing)


def table_rows(table: dict[str, Any]) -> Iterable[Sequence[Any]]:
    """A group of several columns is written with their values between slashes."""
    columns = (column.tolist() if isinstance(column, np.ndarray) else column for column in table.values())
    rows = zip(*columns, strict=True)
    return ([_cell(" / ".join(map(str, one)) if isinstance(one, tuple) else one) for one in row] for row in rows)


def _shortened(batches: Iterable[tuple[Batch, Any]], most_rows: int) -> Iterator[tuple[Batch, Any]]:
    for batch, carried in batches:
        if batch.n_rows <= most_rows:
            yield batch, carried
            continue
        runs = np.arange(batch.n_rows) // most_rows
        yield from ((batch.keep(runs == run), carried.slice(run * most_rows, most_rows)) for run in range(runs[-1] + 1))


def write_csv(file: TextIO, header: Sequence[str], batches: Iterator[Iterable[Sequence[Any]]]) -> None:
    first = next(batches)  # most mistakes show here, before anything is written
    # Of carriage return and line feed, the csv module quotes only those that its line terminator has.
    writer = csv.writer(_LineFeeds(file), lineterminator="\r\n")
    writer.writerow(map(_cell, header))
    writer.writerows(first)
    for rows in batches:
        writer.writerows(rows)


class _LineFeeds:
    def __init__(self, file: TextIO) -> None:
        self._file = file

    def write(self, row: str) -> None:
        self._file.write(row[:-2] + "\n")


def _cell(value: Any) -> Any:
    """A leading apostrophe makes a spreadsheet show text that it would otherwise run as a formula."""
    if isinstance(value, str):
        is_formula = value.startswith(("\t", "\r")) or value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula and not (reads_as_number(value) and value[-1].isdigit()) else value
    return None if value != value else value
