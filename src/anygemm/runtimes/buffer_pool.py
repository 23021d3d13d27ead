"""Recycles the buffers of a device with one in-order queue, where making one costs more than a small product."""

import contextlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from anygemm.runtimes.runtime import Region
from anygemm.support.sizes import round_up

_GRAIN = 16  # bytes; the widest access, and never an empty buffer
_MAX_SPARE_COUNT = 32
_MAX_SPARE_BYTES = 256 << 20


@dataclass(eq=False)
class _Spare:
    size: int
    buffer: Any


class Loan:
    """Work that is still queued on the buffer comes before any work of its next user, so it returns at once."""

    def __init__(self, spare: _Spare, pool: "BufferPool") -> None:
        self.address, self._spare, self._pool = Region(spare.buffer, 0), spare, pool
        pool.lent.add(spare)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # this module's names may be gone by then
            self._pool.take_back(self._spare)


class BufferPool:
    """Takes no lock, since a buffer may return from the garbage collector at any point of any thread."""

    def __init__(self, create: Callable[[int], Any]) -> None:
        self._create = create
        self._spares: list[_Spare] = []
        # Or the collector, finding a loan in a cycle, would also finalise the buffer that is about to be taken back.
        self.lent: set[_Spare] = set()

    def lend(self, byte_count: int) -> Loan:
        size = round_up(max(byte_count, 1), _GRAIN)
        for spare in self._spares[::-1]:
            if spare.size == size:
                with contextlib.suppress(ValueError):  # another thread took it first
                    self._spares.remove(spare)
                    return Loan(spare, self)
        try:
            return Loan(_Spare(size, self._create(size)), self)
        except MemoryError:
            self._spares.clear()
            return Loan(_Spare(size, self._create(size)), self)

    def take_back(self, spare: _Spare) -> None:
        self.lent.discard(spare)
        if spare.size <= _MAX_SPARE_BYTES:
            self._spares.append(spare)
            while len(self._spares) > _MAX_SPARE_COUNT or sum(each.size for each in self._spares) > _MAX_SPARE_BYTES:
                del self._spares[:1]
