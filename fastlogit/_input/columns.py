"""One column of input, whatever held it: numbers, or a `Factor` of labels, which are counted, ordered and matched."""

from __future__ import annotations

import datetime
import math
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cache
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from .._errors import UnusableColumn, advice, listing, option
from ..backends.arrays import Array, Index
from ..backends.vectors import DeviceVector

_RUN = 1 << 15  # codes counted at once, so that they stay in cache
_FEW_LEVELS = 4  # up to here, a comparison for each level is quicker than `np.bincount`
#: float64 holds every whole number below this.
LARGEST_WHOLE = 2.0**53
#: Those of a decimal column, and so of the longest id that a database exports.
MOST_DIGITS = 38

# Text with this many distinct values a row identifies rows; under _FEW_ROWS nobody could tell.
_ID_SHARE, _FEW_ROWS = 0.9, 20
# Categories such as "1", "2", "3+" and the chromosomes are few. Measurements are many, and have few stray words.
_MANY_VALUES, _FEW_WORDS = 25, 3
# In a file, one stray word is enough to have made text of any column, even of a five-point scale.
_SEVERAL_NUMBERS, _STRAY_WORDS = 5, 2

#: The types of a date, a time or a duration. pandas' own are subclasses of these.
TIME = datetime.date | datetime.time | datetime.timedelta | np.datetime64 | np.timedelta64
_SECONDS_IN_DAY = 86_400
_CLOCK = r"(?P<clock>\d\d:\d\d(?::\d\d)?)(?P<fraction>\.\d+)?"
_FORMS = {
    "instant": re.compile(rf"(?P<date>\d{{4}}-\d\d-\d\d)(?:[T ]{_CLOCK} ?(?P<zone>Z|[+-]\d\d(?::?\d\d)?)?)?"),
    "duration": re.compile(rf"(?P<days>-?\d+) days(?: \+?{_CLOCK})?"),
    "time of day": re.compile(_CLOCK),
}


@dataclass(frozen=True)
class Factor:
    levels: list[Any]
    codes: Array  # each row's position in `levels`, or -1 where the value is missing
    declared: bool = False  # the levels and their order come from a categorical dtype

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Index) -> Factor:
        return replace(self, codes=self.codes[rows])

    def is_level(self, level: Any) -> Array:
        return np.asarray(self.codes == self.levels.index(level)) if level in self.levels else np.zeros(len(self), bool)

    def counts(self) -> Array:
        """The rows at each level."""
        if isinstance(self.codes, DeviceVector):
            return self.codes.class_totals(None, len(self.levels))[1]
        if len(self.levels) <= _FEW_LEVELS:
            return np.array([np.count_nonzero(self.codes == code) for code in range(len(self.levels))], int)
        # Each run makes an array of counts, so it must be several times as long as that.
        runs = np.array_split(self.codes, 1 + len(self) // (_RUN + 8 * len(self.levels)))
        counts = (np.bincount(np.add(run, 1, dtype=np.intp), minlength=len(self.levels) + 1) for run in runs)
        return np.asarray(sum(counts))[1:]


Column: TypeAlias = Array | Factor


def is_missing(column: Column) -> Array:
    return column.codes < 0 if isinstance(column, Factor) else np.isnan(column)


def is_zero_or_one(column: Column) -> bool:
    """Whether every value that is not missing is 0 or 1. For most columns the first value settles it."""
    if isinstance(column, Factor):
        return all(level in (0, 1) for level in column.levels)
    if column.size and (first := column.item(0)) not in (0, 1) and first == first:
        return False
    if column.dtype.kind != "f":
        return column.min(initial=0) == 0 and column.max(initial=0) <= 1
    others = column.size - np.count_nonzero(column == 0) - np.count_nonzero(column == 1)
    return bool(not others or others == np.count_nonzero(np.isnan(column)))


def factor_from(values: list[Any], codes: Array, *, sort: bool = False, declared: bool = False) -> Factor:
    """``codes`` are positions in ``values``, or -1. The values may repeat, or stand for a missing one."""
    labels = [None if stands_for_missing(value) else plain(value) for value in values]
    levels = [label for label in dict.fromkeys(labels) if label is not None]
    levels = _natural_order(levels) if sort else levels
    places = {level: place for place, level in enumerate(levels)}
    return Factor(levels, np.array([*(places.get(label, -1) for label in labels), -1], np.int32)[codes], declared)


def factor_of_objects(values: list[Any], as_labels: bool = True) -> Factor:
    positions: dict[Any, int] = {}
    codes = np.array([positions.setdefault(value, len(positions)) for value in values], np.int32)
    return factor_from(list(positions) if as_labels else rounded_decimals(list(positions)), codes)


def label_array(labels: Sequence[Any]) -> Array:
    """NumPy would make text of numbers beside text, and floats of whole numbers on both sides of 2**63."""
    array, types = np.array(labels), {*map(type, labels)}
    return np.array(labels, object) if len(types) > 1 or (types == {int} and array.dtype.kind == "f") else array


def stands_for_missing(value: Any) -> bool:
    if value is None or ("pandas" in sys.modules and value is sys.modules["pandas"].NA):
        return True
    return bool(value != value)  # NaN


def plain(level: Any) -> Any:
    """A level as a value that JSON can hold, and that no other level shares. Periods and the like go by their text."""
    if type(level) in (str, int, bool):
        return level
    if isinstance(level, np.generic) and level.dtype.kind in "biufU":
        return level.item()
    if isinstance(level, bytes):
        text = level.decode(errors="surrogateescape")
        return text if text.isprintable() else f"0x{level.hex()}"  # binary keys go by their hexadecimal digits
    if isinstance(level, Decimal):
        return _exact(level)
    if isinstance(level, TIME):
        return _time_text(level)
    return level if type(level) is float and not math.isinf(level) else str(level)


def _exact(number: Decimal) -> int | float | str:
    """A fraction with more digits than a float holds becomes text."""
    if not number.is_finite() or math.isinf(nearest := float(number)):
        return str(number)
    if number == number.to_integral_value():
        return int(number)
    return nearest if Decimal(repr(nearest)) == number else f"{number:f}".rstrip("0")


def _time_text(time: Any) -> str:
    """ISO text, in UTC if there is a time zone. A duration is written as pandas writes it."""
    if isinstance(time, datetime.time):
        return time.isoformat()
    if isinstance(time, datetime.datetime) and time.tzinfo is not None:
        time = time.astimezone(datetime.UTC).replace(tzinfo=None)
    time = time.to_numpy() if hasattr(time, "to_numpy") else time  # pandas' types have nanoseconds
    if isinstance(time, datetime.timedelta | np.timedelta64):
        days, rest = divmod(np.timedelta64(time), np.timedelta64(1, "D"))
        clock = np.datetime_as_string(np.datetime64(0, "ns") + rest).partition("T")[2]
        return f"{days} days {clock.rstrip('0').rstrip('.')}"
    return str(np.datetime_as_string(np.datetime64(time), "auto"))


def rounded_decimals(values: list[Any]) -> list[Any]:
    """For values that are measurements, which need no more digits than a float has."""
    return [float(value) if isinstance(value, Decimal) else value for value in values]


def trim(level: Any) -> Any:
    """Text without the spaces around it, and with its accents composed, as a CSV file's cells are read."""
    return unicodedata.normalize("NFC", level.strip()) if isinstance(level, str) else level


def trimmed(factor: Factor) -> Factor:
    levels = [*map(trim, factor.levels)]
    return factor if levels == factor.levels else factor_from(levels, factor.codes, declared=factor.declared)


def label_column(column: Column, name: str) -> Factor:
    """A column whose values only tell rows apart. Floats do not, if they lie as close together as floats can."""
    factor = as_factor(column)
    if not isinstance(column, Factor) and column.dtype.kind == "f":
        levels = np.sort(np.array(factor.levels, column.dtype))
        large = levels[np.isfinite(levels) & (np.abs(levels) >= 2 / np.finfo(column.dtype).eps)]
        if (np.nextafter(large[:-1], large[1:]) == large[1:]).any():
            raise ValueError(
                f"{name} holds ids such as {large[-1]:.0f}, which have too many digits for {column.dtype}, so "
                "different ids may have become one; load them again as text, or as an integer type such as 'Int64'"
            )
    return trimmed(factor) if isinstance(column, Factor) else factor


def as_factor(column: Column) -> Factor:
    if isinstance(column, Factor):
        return column
    levels, codes = distinct(column)
    if levels.size and levels[-1] != levels[-1]:  # NaN sorts last
        levels, codes = levels[:-1], np.where(codes == levels.size - 1, -1, codes)
    return Factor(levels.tolist(), codes)


def distinct(values: Array) -> tuple[Array, Array]:
    """``np.unique`` with its inverse, but with no sort for just two values, or for many small whole numbers."""
    if isinstance(values, DeviceVector):
        return values.distinct() or distinct(np.asarray(values))
    if values.size:
        differs = values != values[0]
        other = differs.argmax()
        if differs[other] and np.count_nonzero(values == values[other]) == np.count_nonzero(differs):
            return values[[0, other]], differs.view(np.int8)
    if values.size > _RUN and values.dtype.kind in "iuf" and (counted := _distinct_codes(values)):
        return counted
    return np.unique(values, return_inverse=True)


def _distinct_codes(values: Array) -> tuple[Array, Array] | None:
    """`distinct` by a lookup table. None unless all are whole, and smaller in size than the number of values."""
    least, most = float(values.min()), float(values.max())
    is_small = -values.size < least <= most < values.size
    if not is_small or (values.dtype.kind == "f" and (values != np.rint(values)).any()):
        return None
    codes, is_present = np.empty(values.size, np.int32), np.zeros(int(most - least) + 1, bool)
    runs = [slice(start, start + _RUN) for start in range(0, values.size, _RUN)]
    for run in runs:
        is_present[values[run].astype(np.intp) - int(least)] = True
    places = np.cumsum(is_present, dtype=np.int32) - 1
    for run in runs:
        codes[run] = places.take(values[run].astype(np.intp) - int(least))
    levels = (np.flatnonzero(is_present) + int(least)).astype(values.dtype)
    return levels, codes


def times_as_labels(times: Array) -> Factor:
    """Dates, times and durations can be labels, though they cannot be numbers."""
    levels, codes = np.unique(times, return_inverse=True)
    texts = np.datetime_as_string(levels, "auto").tolist() if times.dtype.kind == "M" else levels
    labels = [None if is_gap else text for text, is_gap in zip(texts, np.isnat(levels), strict=True)]
    return factor_from(labels, codes, declared=True)  # as text, 10 days would come before 2


def as_numbers(column: Column, name: str) -> Array:
    """float64, with NaN where a value is missing."""
    if not isinstance(column, Factor):
        return column.scaled() if isinstance(column, DeviceVector) else np.ascontiguousarray(column, np.float64)
    used = [level for level, count in zip(column.levels, column.counts(), strict=True) if count]
    if words := [level for level in used if not isinstance(level, Real)]:
        strays = [word for word in words if not reads_as_number(word)] or words
        raise ValueError(f"{name} must be numeric, but holds text: {listing(map(repr, strays), 3)}")
    numbers = [level if isinstance(level, Real) else np.nan for level in column.levels]
    return np.array([*numbers, np.nan], np.float64)[column.codes]


def time_error(name: str) -> UnusableColumn:
    return UnusableColumn(f"{name} holds dates or times; turn it into a number (days since a start, say)")


def reads_as_number(text: Any) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return "_" not in str(text)  # Python alone reads the age band 18_24 as a number


def match(labels: Sequence[Any], known: Sequence[Any]) -> list[int]:
    """Each label's position among the known ones, or -1.

    Since files and command lines have only text, a label that is not known as it stands matches the one known label
    that means the same. But codes such as "07" and "7", or "1.1" and "1.10", are different text.
    """
    places = {label: place for place, label in enumerate(known)}
    if places.keys() >= set(labels) and not any(map(_is_rounded, labels)):
        return [places[label] for label in labels]
    texts = _grouped((label for label in places if isinstance(label, str)), _meaning)
    rounded = cache(lambda: _grouped(places, _nearest_float))

    def alike(label: Any) -> list[Any]:
        if label in places and not _is_rounded(label):
            return [label]
        if _is_rounded(meaning := _meaning(label)):
            return rounded().get(_nearest_float(meaning), [])
        if spelled := texts.get(meaning):
            same = [text for text in spelled if trim(text) == trim(str(label))]
            if same or not (isinstance(label, str) and isinstance(meaning, int | float)):
                return same or spelled
        if meaning in places:
            return [meaning]
        if isinstance(meaning, float | Decimal):  # a float may have been written with more digits, or fewer
            return [one for one in rounded().get(_nearest_float(meaning), []) if float in (type(one), type(label))]
        return []

    return [places[found[0]] if len(found) == 1 else -1 for found in map(alike, labels)]


def _grouped(labels: Iterable[Any], key: Callable[[Any], Any]) -> dict[Any, list[Any]]:
    groups: dict[Any, list[Any]] = {}
    for label in labels:
        groups.setdefault(key(label), []).append(label)
    return groups


def _is_rounded(label: Any) -> bool:
    """Whether this is a float that stands for several whole numbers."""
    return isinstance(label, float) and abs(label) >= LARGEST_WHOLE


def _nearest_float(label: Any) -> float | None:
    """A fraction that came from float32 is given as it would be written: 0.1, and not 0.10000000149."""
    if not reads_as_number(str(label)):
        return None
    number = float(str(label))
    is_single = abs(number) < LARGEST_WHOLE and not number.is_integer() and float(np.float32(number)) == number
    return float(str(np.float32(number))) if is_single else number


def _meaning(label: Any) -> Any:
    """The number, boolean or time that a text spells, with no digit lost. Any other label means itself."""
    if not isinstance(label, str):
        return label
    if label.isdecimal() and len(label) <= MOST_DIGITS:
        return int(label)
    if not reads_as_number(label):
        text = trim(label)
        return {"true": True, "false": False}.get(text.lower(), _time_meaning(text) or text)
    if not math.isfinite(nearest := float(label)) or "e" in label.lower():  # as only a float is written
        return nearest
    exact = _exact(Decimal(label))
    return Decimal(exact) if isinstance(exact, str) else exact


def _time_meaning(text: str) -> tuple[str, Decimal] | None:
    """The kind of time that a text spells, and its value in seconds. Libraries write one time in many ways."""
    for kind, form in _FORMS.items():
        if found := form.fullmatch(text):
            parts = {name: part for name, part in found.groupdict().items() if part}
            try:
                return kind, _seconds(**parts)
            except ValueError:  # such as a 13th month
                return None
    return None


def _seconds(
    date: str = "1970-01-01", days: str = "0", clock: str = "00:00", fraction: str = "0", zone: str = "Z"
) -> Decimal:
    whole = int(datetime.datetime.fromisoformat(f"{date}T{clock}{zone}").timestamp())
    return whole + int(days) * _SECONDS_IN_DAY + Decimal(fraction)


def _natural_order(levels: list[Any]) -> list[Any]:
    """Sorted, and by value if they all spell numbers, or all spell times."""
    is_by_value = all(map(reads_as_number, levels)) or all(isinstance(_meaning(level), tuple) for level in levels)
    return sorted(levels, key=_meaning if is_by_value else lambda level: str(level).strip())


def is_mostly_numbers(numbers: int, words: int, surplus_in_file: int | None = None) -> bool:
    """Whether text with so many distinct numbers and words is a numeric column, and so not to become a factor.

    For a file, give its rows of numbers less its rows of words. A table's text was typed by its owner, so it gets the
    benefit of the doubt.
    """
    if surplus_in_file is None:
        return words <= _FEW_WORDS and numbers + words >= _MANY_VALUES
    return (words <= _STRAY_WORDS and numbers >= _SEVERAL_NUMBERS) or (numbers > 0 and surplus_in_file > 0)


@dataclass
class Levels:
    """The rows at each level, in declared order if there is one."""

    rows: Counter[Any]
    declared: bool
    is_in_order: bool = True

    @classmethod
    def of(cls, factor: Factor) -> Levels:
        return cls(Counter(dict(zip(factor.levels, factor.counts().tolist(), strict=True))), factor.declared)

    def add(self, other: Levels) -> Levels:
        """In place. Batches that declare their levels agree on an order only if one lists all the others' in it."""
        if other.rows and self.rows:
            if other.declared and len(other.rows) > len(self.rows) and _lies_within(self.rows, other.rows):
                self.rows = Counter({level: self.rows[level] for level in other.rows})
                self.is_in_order = other.is_in_order
            else:
                self.is_in_order &= other.declared and _lies_within(other.rows, self.rows)
        self.declared |= other.declared
        self.rows.update(other.rows)
        return self

    def in_order(self) -> list[Any]:
        used = [level for level, count in self.rows.items() if count]
        if self.declared:
            return used if self.is_in_order else _natural_order(used)
        return sorted(used, key=lambda level: (isinstance(level, str), trim(level), level))

    def require_categories(self, name: str, n_rows: int) -> None:
        used = [level for level, count in self.rows.items() if count]
        words = [level for level in used if not reads_as_number(level)]
        if words and is_mostly_numbers(len(used) - len(words), len(words)):
            raise ValueError(
                f"column {name!r} looks numeric except for {listing(map(repr, words))}; "
                "convert it to numbers, or to a categorical dtype if its values are categories"
            )
        if n_rows >= _FEW_ROWS and len(used) > _ID_SHARE * n_rows:
            remedy = advice("id", f"leave it out with {option('ignore')} if it is in a file, or else drop it")
            raise ValueError(
                f"column {name!r} is text with {len(used):,} different values in {n_rows:,} rows, like an id; "
                f"{remedy}. If it holds measurements, convert it to numbers"
            )


def _lies_within(some: Iterable[Any], levels: Iterable[Any]) -> bool:
    """Whether the levels have all of these, and in this order."""
    rest = iter(levels)
    return all(level in rest for level in some)
