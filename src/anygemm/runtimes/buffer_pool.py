"""A `BufferPool` recycles OpenCL or WebGPU buffers, since creating one costs more than a small product does.

The device must have one in-order queue. Work that is still queued on a buffer then runs before any work of the buffer's
next user, so a buffer can be reused as soon as it is dropped.
"""

import contextlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from anygemm.runtimes.runtime import Region
from anygemm.support.sizes import round_up

_GRAIN = 16  # sizes are rounded up to this many bytes, the widest access that a kernel makes; no buffer is empty
# The limits on idle buffers. Past either, the oldest are released.
_MAX_SPARE_COUNT = 32
_MAX_SPARE_BYTES = 256 << 20


@dataclass(eq=False)
class _Spare:
    """A buffer that the pool has created, whether idle or lent."""

    size: int
    buffer: Any


class Loan:
    """The `Memory` that a pool hands out. Dropping the last reference returns its buffer to the pool at once."""

    def __init__(self, spare: _Spare, pool: "BufferPool") -> None:
        self.address, self._spare, self._pool = Region(spare.buffer, 0), spare, pool
        pool.lent.add(spare)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # while the interpreter shuts down, this module's globals may be gone
            self._pool.take_back(self._spare)


class BufferPool:
    """Lends buffers, reusing an idle one of the same size where it can.

    The pool takes no lock, since the garbage collector may return a buffer at any point in any thread.
    """

    def __init__(self, create: Callable[[int], Any]) -> None:
        self._create = create
        self._spares: list[_Spare] = []
        # This set keeps lent buffers reachable. Without it, the garbage collector, on finding a loan in a reference
        # cycle, would also finalise the buffer that the pool is about to take back.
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
