"""`Origin`: where a batch's rows came from, for a message to point at one."""

from __future__ import annotations

from typing import NamedTuple

from ..backends.arrays import Array, Index


class Origin(NamedTuple):
    first: int = 0  # the rows before the batch, in its file or table
    path: str | None = None
    partition: int | None = None  # of a Dask collection
    kept: Array | None = None  # the rows that are left, counted from `first`, if any were left out

    def take(self, rows: Index) -> Origin:
        if self.kept is not None:
            return self._replace(kept=self.kept[rows])
        return self._replace(first=self.first + rows.start) if isinstance(rows, slice) else self._replace(kept=rows)

    def row(self, place: int) -> str:
        """A file's rows count from 1, below its header. Others count from 0, as Python does."""
        number = self.first + (place if self.kept is None else int(self.kept[place]))
        if self.path is not None:
            return f"data row {number + 1}"
        return f"row {number}" if self.partition is None else f"row {number} of partition {self.partition}"

    def describe(self, place: int) -> str:
        """As `row`, and with the name of any file."""
        return self.row(place) if self.path is None else f"{self.row(place)} of {self.path}"
