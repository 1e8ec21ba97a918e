"""A value for each row that stays on a GPU: labels, weights or offsets."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from .arrays import Array
from .caching import cached_property


class SamplePlan(NamedTuple):
    stride: int  # one row in this many is taken
    rare_stride: int  # the same for rows in the rarest class
    rare_class: int
    heavy: float  # a row with more weight than this is always taken


class DeviceVector(NDArrayOperatorsMixin, ABC):
    """It stands in for a NumPy array that nothing writes to.

    What a usual fit asks of it is answered on the card: the methods here, ``*`` by a number or another such vector,
    ``/`` by a number, and indexing by another such vector. For anything else the values are fetched, once.
    """

    ndim = 1

    def __init__(self, size: int, dtype: Any) -> None:
        self.size, self.shape, self.dtype = size, (size,), np.dtype(dtype)

    @property
    @abstractmethod
    def extremes(self) -> Array:
        """A few of the values, in float64, with any NaN and the one that is furthest from a whole number.

        The least, the greatest, the least in size and the least above zero are among them too.
        """

    @property
    @abstractmethod
    def total_and_count(self) -> tuple[float, int]:
        """The sum, and the number of values that are not zero."""

    @abstractmethod
    def distinct(self) -> tuple[Array, Any] | None:
        """The sorted labels, and on the card each row's *code*: its place among them. None if they are not few."""

    @abstractmethod
    def looked_up(self, table: Array) -> Any:
        """``table[self]``, for codes."""

    @abstractmethod
    def class_totals(self, weight: Any, n_classes: int) -> tuple[Array, Array]:
        """For codes: the weight of each, and the rows that have any."""

    @abstractmethod
    def drawn(self, weight: Any, plan: SamplePlan, run: int) -> tuple[Any, Any]:
        """For codes: a sample of the rows, mostly in runs of neighbours, and how many rows each stands for."""

    @abstractmethod
    def scaled(self, factors: DeviceVector | float = 1.0, divisor: float = 1.0) -> Any:
        """In contiguous float64."""

    @abstractmethod
    def _taken(self, rows: DeviceVector) -> Any: ...

    @abstractmethod
    def _fetch(self) -> Array: ...

    @cached_property
    def _values(self) -> Array:
        values = self._fetch().view()
        values.flags.writeable = False  # the card would not see a change
        return values

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values)

    def __getitem__(self, rows: Any) -> Any:
        return self._taken(rows) if isinstance(rows, DeviceVector) and rows.dtype == np.int64 else self._values[rows]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self._values, name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._values, dtype, copy=copy)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self._values,)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__" and not options and all(map(_is_float_on_device_or_number, inputs)):
            if ufunc is np.multiply:
                return self.scaled(inputs[1] if inputs[0] is self else inputs[0])
            if ufunc is np.divide and isinstance(inputs[1], Real):
                return self.scaled(divisor=float(inputs[1]))
        options = {name: tuple(map(fetched, one)) if name == "out" else fetched(one) for name, one in options.items()}
        return getattr(ufunc, method)(*map(fetched, inputs), **options)


def _is_float_on_device_or_number(value: Any) -> bool:
    return value.dtype == np.float64 if isinstance(value, DeviceVector) else isinstance(value, Real)


def fetched(values: Any) -> Any:
    """A `DeviceVector` as a NumPy array, and anything else as it is."""
    return np.asarray(values) if isinstance(values, DeviceVector) else values


def extremes(values: Array) -> Array:
    """Enough of the values to show if any is NaN, infinite, negative, zero or not whole. On the host, that is all."""
    return values.extremes if isinstance(values, DeviceVector) else values


def looked_up(table: Array, codes: Array) -> Any:
    """``table[codes]``, where the codes are."""
    return codes.looked_up(table) if isinstance(codes, DeviceVector) else table[codes]
