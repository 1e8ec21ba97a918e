"""Keeping freed blocks of memory for the next fit. The driver takes as long to allocate one as a small pass takes."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

#: The most that is kept from other libraries: what a fit of some ten million rows works in.
MOST_IDLE_BYTES = 1 << 29
_MOST_IDLE_BLOCKS = 128  # so that a search among them is quick
_SIZE_BITS = 3  # sizes are rounded up to so many leading bits, so that similar fits can share blocks


@dataclass(frozen=True, eq=False)
class _Allocation:
    memory: Any
    size: int
    user: Hashable


class Pool:
    """It has no lock, since the garbage collector may give a block back in the middle of any other call."""

    def __init__(self, allocate: Callable[[int], Any]) -> None:
        self._allocate = allocate
        self._idle: list[_Allocation] = []  # the oldest first
        # Were a loan alone in holding its block, the collector of a cycle would free the memory before it came back.
        self._lent: set[_Allocation] = set()

    def lend(self, size: int, user: Hashable) -> Loan:
        """A block goes again only to the same ``user``, whose queued work is sure to be done with it in time."""
        step = 1 << max(0, size.bit_length() - _SIZE_BITS)
        size = size if size > MOST_IDLE_BYTES else -(-size // step) * step
        for block in self._idle[::-1]:
            if block.size == size and block.user == user:
                with suppress(ValueError):  # it has just been dropped
                    self._idle.remove(block)
                    break
        else:
            block = _Allocation(self._allocate(size), size, user)
        self._lent.add(block)
        return Loan(self, block)

    def keep(self, block: _Allocation) -> None:
        self._lent.discard(block)
        if block.size <= MOST_IDLE_BYTES:
            self._idle.append(block)
        while len(self._idle) > _MOST_IDLE_BLOCKS or self.idle_bytes > MOST_IDLE_BYTES:
            del self._idle[:1]

    @property
    def idle_bytes(self) -> int:
        return sum([block.size for block in self._idle[:]])

    def clear(self) -> None:
        self._idle.clear()


class Loan:
    """The block goes back to the pool when nothing refers to this any more."""

    def __init__(self, pool: Pool, block: _Allocation) -> None:
        self.memory, self._pool, self._block = block.memory, pool, block

    def __del__(self) -> None:
        self._pool.keep(self._block)
