"""This module allocates a CUDA device's memory, from a stream-ordered pool if the device supports pools.

Memory is never reused while some stream may still read it. A block is *exposed* once another library or a graph has
been given it, since it may then be in use on any stream.
"""

import collections
import contextlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from anygemm.generators.gpu import CudaDevice
from anygemm.runtimes.cuda import streams
from anygemm.runtimes.cuda.driver import Context, call, cu

_KEPT_DIVISOR = 32  # freed memory is kept for reuse, up to the device's memory divided by this


@dataclass
class _Block:
    address: int
    size: int
    stream: int  # the stream on which the block was allocated
    is_exposed: bool = False


class CudaMemory:
    """One allocation, which goes back to its heap when the last reference is dropped."""

    def __init__(self, block: _Block, free: Callable[[_Block], None]) -> None:
        self.address, self._block = block.address, block
        weakref.finalize(self, free, block).atexit = False

    @property
    def is_exposed(self) -> bool:
        return self._block.is_exposed

    def expose(self) -> None:
        self._block.is_exposed = True


class Heap:
    """Allocates and frees one device's memory. Callers must make the device's context current.

    The heap takes no lock, as memory may be dropped at any point in any thread.

    A dropped block that other streams may still be using is *retired*: it is put on a list, and freed by a later
    `sweep`. Freeing it means waiting for all streams, which would invalidate a graph capture, and a block may be
    dropped in the middle of a capture.
    """

    def __init__(self, device: CudaDevice, context: Context, stream: int, is_capturing: Callable[[], bool]) -> None:
        self._context, self._stream, self._is_capturing = context, stream, is_capturing
        self._most_kept = device.memory // _KEPT_DIVISOR
        self._pool = self._new_pool(device.index) if device.has_memory_pools else None
        self._retired: collections.deque[_Block] = collections.deque()

    def _new_pool(self, index: int) -> Any:
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = index
        pool, kept = call(cu.cuMemPoolCreate, properties), cu.cuuint64_t(self._most_kept)
        call(cu.cuMemPoolSetAttribute, pool, cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, kept)
        return pool

    def allocate(self, byte_count: int, stream: int) -> CudaMemory:
        self.sweep()
        size = max(byte_count, 1)
        if self._pool is None:
            address = call(cu.cuMemAlloc, size)
        else:
            address = call(cu.cuMemAllocFromPoolAsync, size, self._pool, stream)
        return CudaMemory(_Block(int(address), size, stream), self._drop)

    def _drop(self, block: _Block) -> None:
        with self._context:
            if self._pool is not None and not block.is_exposed and not streams.is_capturing(block.stream):
                cu.cuMemFreeAsync(block.address, block.stream)
                return
            self._retired.append(block)
            if sum(each.size for each in list(self._retired)) > self._most_kept:
                self.sweep()

    def sweep(self) -> None:
        """Frees the retired blocks after the work now on all streams. During a graph capture it does nothing."""
        if not self._retired or self._is_capturing():
            return
        blocks = []
        with contextlib.suppress(IndexError):
            while True:
                blocks.append(self._retired.popleft())
        if self._pool is None:
            call(cu.cuCtxSynchronize)
        else:
            streams.follow_all(self._stream)
        for block in blocks:
            cu.cuMemFree(block.address) if self._pool is None else cu.cuMemFreeAsync(block.address, self._stream)
