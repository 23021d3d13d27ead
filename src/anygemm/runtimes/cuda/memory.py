"""A device's memory: from a stream-ordered pool where it has those, and never reused while some stream may read it."""

import collections
import contextlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from anygemm.generators.gpu import CudaDevice
from anygemm.runtimes.cuda import streams
from anygemm.runtimes.cuda.driver import Context, call, cu

_POOL_SHARE = 32  # up to this fraction of the device's memory is kept once freed


@dataclass
class _Block:
    address: int
    size: int
    stream: int
    is_exposed: bool = False


class CudaMemory:
    def __init__(self, block: _Block, free: Callable[[_Block], None]) -> None:
        self.address, self._block = block.address, block
        weakref.finalize(self, free, block).atexit = False

    @property
    def is_exposed(self) -> bool:
        return self._block.is_exposed

    def expose(self) -> None:
        self._block.is_exposed = True


class Heap:
    """The context must be current. It takes no lock, as memory may be dropped at any point of any thread.

    A block that other streams may still be using is retired when it is dropped, and freed by a later `sweep`. Waiting
    for all streams would spoil a capture, and a block can be dropped in the middle of any.
    """

    def __init__(self, device: CudaDevice, context: Context, stream: int, is_capturing: Callable[[], bool]) -> None:
        self._context, self._stream, self._is_capturing = context, stream, is_capturing
        self._most_kept = device.memory // _POOL_SHARE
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
