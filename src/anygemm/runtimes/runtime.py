"""The interface between the planner and a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from anygemm.generators.family import Device


class Region(NamedTuple):
    """An address on a device whose API has buffer objects in place of pointers."""

    buffer: Any
    offset: int  # bytes


# Where an array's first element is: an int on the CPU and on CUDA, a Region elsewhere.
Address = Any
# Where work is queued: a CUstream's value on CUDA, the runtime's own object on other GPUs. On the CPU it is None, or
# the path of a library whose OpenMP threads are to be borrowed.
Stream = Any
# Queues one launch, given an address for each slot and the epilogue's scalars by number, each already of its type.
Launcher = Callable[[Sequence[Address], Sequence[np.generic], Stream], None]


def shifted(address: Address, byte_count: int) -> Address:
    return Region(address.buffer, address.offset + byte_count) if type(address) is Region else address + byte_count


def distance(start: Address, end: Address) -> int | None:
    """The bytes from one address to another, or None if they are in different buffers."""
    if type(start) is Region:
        return end.offset - start.offset if start.buffer == end.buffer else None
    return end - start


class Memory(Protocol):
    """Device memory. Dropping the last reference frees it, once the work already queued on its stream is done.

    It may have a true `is_exposed`: other libraries can then reach it, on streams that nothing tells us of.
    """

    @property
    def address(self) -> Address: ...


class Runtime(ABC):
    """One device. Its module has `discover() -> list[Runtime]`, which raises UnavailableError if it finds none.

    Every method may be called from any thread. Running out of memory raises MemoryError.
    """

    device: Device
    stream: Stream = None  # for arrays that bring none of their own

    @abstractmethod
    def load(self, launch: Any) -> Launcher:
        """Compiles a launch, or takes it from a cache."""

    def compilation(self, launch: Any) -> Callable[[], object] | None:
        """What any thread can do now to make `load` quick, if that is worth a thread."""
        return None

    @abstractmethod
    def allocate(self, byte_count: int, stream: Stream) -> Memory:
        """Uninitialised memory. `byte_count` may be 0."""

    @abstractmethod
    def upload(self, address: Address, source: NDArray[np.uint8], stream: Stream) -> None:
        """Copies contiguous bytes to the start of an allocation. The source may change as soon as this returns."""

    @abstractmethod
    def download(self, target: NDArray[np.uint8], address: Address, stream: Stream) -> None:
        """Fills contiguous bytes from the start of an allocation, after the stream's earlier work."""

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for all work on the device."""

    @abstractmethod
    def time(self, work: Callable[[], object]) -> float:
        """The seconds that the device spends on what `work` queues on `self.stream`, by the device's clock."""

    def order(self, first: Stream, then: Stream) -> None:  # noqa: B027
        """Makes later work on `then` wait for the work now on `first`. A device with one stream has nothing to do."""

    def follow_all(self, stream: Stream) -> None:  # noqa: B027
        """Makes later work on `stream` wait for the work now on every other library's streams."""

    def lead_all(self, stream: Stream) -> None:  # noqa: B027
        """Makes later work on every other library's streams wait for the work now on `stream`."""

    def expose(self, memory: object) -> None:  # noqa: B027
        """Notes that another library has been given an allocation."""

    def current_stream(self, used: Sequence[object] = ()) -> Stream:
        """For arrays that bring none of their own. If it is recording a graph, that keeps the `used` memory alive."""
        return self.stream
