"""This runtime drives AMD GPUs through PyTorch, whose memory and streams it uses. All its kernels are Triton's."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from anygemm.generators.gpu import GpuDevice
from anygemm.runtimes.runtime import Address, Launcher, Runtime, Stream
from anygemm.support.errors import UnavailableError

# Not every release of PyTorch reports a GPU's clock and bandwidth. These are an MI300X's; only cost models read them.
_CLOCK = 2.1e9  # cycles a second
_BANDWIDTH = 5.3e12  # bytes a second
_SHARED_MEMORY = 64 * 1024  # bytes: the least of any AMD GPU that Triton supports


def discover() -> list[Runtime]:
    if torch.version.hip is None or not torch.cuda.is_available():
        raise UnavailableError("device 'rocm' needs an AMD GPU and PyTorch's ROCm build, which includes Triton")
    return [RocmRuntime(describe(index)) for index in range(torch.cuda.device_count())]


def describe(index: int) -> GpuDevice:
    properties = torch.cuda.get_device_properties(index)
    return GpuDevice(
        kind="rocm",
        index=index,
        name=properties.name,
        architecture=properties.gcnArchName.partition(":")[0],
        cores=properties.multi_processor_count,
        memory=properties.total_memory,
        shared_memory=_SHARED_MEMORY,
        max_threads=1024,
        max_grid=(2**31 - 1, 65535, 65535),
        warp_size=properties.warp_size,
        bandwidth=_BANDWIDTH,
        clock=_CLOCK,
    )


class _Memory(NamedTuple):
    address: int
    owner: Any  # the tensor that keeps the memory allocated


class _Bytes:
    """Device memory at an address, in the form that `torch.as_tensor` wraps without a copy."""

    def __init__(self, address: int, count: int) -> None:
        self.__cuda_array_interface__ = {"shape": (count,), "typestr": "|u1", "data": (address, False), "version": 2}


class RocmRuntime(Runtime):
    stream = 0  # the default stream

    def __init__(self, device: GpuDevice) -> None:
        self.device = device
        self._place = torch.device("cuda", device.index)

    def load(self, launch: Any) -> Launcher:
        from anygemm.runtimes import triton

        return triton.load(self, launch)

    def allocate(self, byte_count: int, stream: Stream) -> _Memory:
        try:
            with self._on(stream):
                owner = torch.empty(byte_count, dtype=torch.uint8, device=self._place)
        except torch.OutOfMemoryError as error:
            raise MemoryError(f"{self.device} cannot allocate {byte_count} bytes") from error
        return _Memory(owner.data_ptr(), owner)

    def upload(self, address: Address, source: NDArray[np.uint8], stream: Stream) -> None:
        if source.size:
            host = torch.from_numpy(np.require(source.reshape(-1), requirements="W"))  # PyTorch has no read-only memory
            with self._on(stream):
                torch.as_tensor(_Bytes(address, source.size)).copy_(host)

    def download(self, target: NDArray[np.uint8], address: Address, stream: Stream) -> None:
        if target.size:
            with self._on(stream):
                torch.from_numpy(target.reshape(-1)).copy_(torch.as_tensor(_Bytes(address, target.size)))

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._place)

    def time(self, work: Callable[[], object]) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with self._on(self.stream):
            start.record()
            work()
            end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    def order(self, first: Stream, then: Stream) -> None:
        if first != then and not torch.cuda.is_current_stream_capturing():  # a graph cannot wait for work outside it
            self._stream(then).wait_stream(self._stream(first))

    def current_stream(self, used: Sequence[object] = ()) -> Stream:
        if used and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a graph cannot hold a product of anygemm.Arrays on ROCm; pass tensors")
        return self.stream

    def follow_all(self, stream: Stream) -> None:
        """Makes `stream` wait for PyTorch's current stream, as PyTorch is the only other library on this device."""
        self.order(torch.cuda.current_stream(self._place).cuda_stream, stream)

    def lead_all(self, stream: Stream) -> None:
        self.order(stream, torch.cuda.current_stream(self._place).cuda_stream)

    def _stream(self, stream: Stream) -> Any:
        return torch.cuda.ExternalStream(stream, self._place) if stream else torch.cuda.default_stream(self._place)

    def _on(self, stream: Stream) -> Any:
        return torch.cuda.stream(self._stream(stream))
