"""`Runtime` is the interface through which the planner uses a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from anygemm.generators.family import Device


class Region(NamedTuple):
    """An address on a device whose API has buffer objects in place of pointers: OpenCL or WebGPU."""

    buffer: Any
    offset: int  # bytes


# The place of an array's first element: an int on the CPU, CUDA and ROCm, and a Region on OpenCL and WebGPU.
Address = Any
# Where work is queued: a stream's handle, as an int, on CUDA and ROCm; a command queue on OpenCL; None on WebGPU.
# On the CPU it is None, or the path of a library whose OpenMP threads are to be borrowed.
Stream = Any
# A function that queues one launch. It takes the address for each slot (see `core.slots`), the epilogue's scalars in
# order, each already converted to its type, and the stream.
Launcher = Callable[[Sequence[Address], Sequence[np.generic], Stream], None]


def shifted(address: Address, byte_count: int) -> Address:
    return Region(address.buffer, address.offset + byte_count) if type(address) is Region else address + byte_count


def distance(start: Address, end: Address) -> int | None:
    """Returns the bytes from one address to another, or None if they are in different buffers."""
    if type(start) is Region:
        return end.offset - start.offset if start.buffer == end.buffer else None
    return end - start


class Memory(Protocol):
    """Device memory. Dropping the last reference frees it, once the work already queued on its stream is done.

    The object may also have an attribute `is_exposed`. If that is true, another library has been given the memory, and
    may use it on streams that we know nothing of.
    """

    @property
    def address(self) -> Address: ...


class Runtime(ABC):
    """Runs kernels on one device, and manages its memory.

    Each runtime's module has `discover() -> list[Runtime]`, which raises UnavailableError if it finds no device.

    Every method may be called from any thread. Running out of memory raises MemoryError.
    """

    device: Device
    stream: Stream = None  # the runtime's own stream, for arrays whose library has no current stream

    @abstractmethod
    def load(self, launch: Any) -> Launcher:
        """Compiles a launch, or takes it from a cache, and returns the function that queues it."""

    def compilation(self, launch: Any) -> Callable[[], object] | None:
        """Returns a function that compiles the launch ahead of time, in any thread, so that `load` will be quick.

        Returns None if there is nothing to do that is worth a thread.
        """
        return None

    @abstractmethod
    def allocate(self, byte_count: int, stream: Stream) -> Memory:
        """Returns uninitialised memory. `byte_count` may be 0."""

    @abstractmethod
    def upload(self, address: Address, source: NDArray[np.uint8], stream: Stream) -> None:
        """Copies contiguous bytes to the start of an allocation. The source may change as soon as this returns."""

    @abstractmethod
    def download(self, target: NDArray[np.uint8], address: Address, stream: Stream) -> None:
        """Copies contiguous bytes from the start of an allocation into `target`, after the stream's earlier work."""

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for all work on the device."""

    @abstractmethod
    def time(self, work: Callable[[], object]) -> float:
        """Returns the seconds that the device spends on what `work` queues on `self.stream`, by the device's clock."""

    def order(self, first: Stream, then: Stream) -> None:  # noqa: B027
        """Makes later work on `then` wait for the work now on `first`. A device with one stream has nothing to do."""

    def follow_all(self, stream: Stream) -> None:  # noqa: B027
        """Makes later work on `stream` wait for the work now on every other library's streams."""

    def lead_all(self, stream: Stream) -> None:  # noqa: B027
        """Makes later work on every other library's streams wait for the work now on `stream`."""

    def expose(self, memory: object) -> None:  # noqa: B027
        """Records that another library has been given an allocation: see `Memory`."""

    def current_stream(self, used: Sequence[object] = ()) -> Stream:
        """Returns the stream for arrays whose library has no current stream.

        That is `self.stream`, unless the caller is capturing a graph. It is then the capturing stream, and the graph
        keeps the allocations in `used` alive.
        """
        return self.stream
