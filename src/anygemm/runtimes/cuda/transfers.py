"""This module copies between pinned host memory and a CUDA device, on separate streams so that kernels run meanwhile.

A *lane* is one such stream, with a pinned buffer in which to stage data that is not pinned already.
"""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.runtimes.cuda.driver import call, cu
from anygemm.runtimes.cuda.runtime import CudaRuntime
from anygemm.support.dtypes import DType

_MOST_PITCH = 2**31 - 1  # the most bytes from one line of a 2D copy to the next


def _lines(array: NDArray[Any]) -> tuple[int, int, int] | None:
    """Describes an array as evenly spaced, contiguous lines, which is what a 2D copy takes.

    Returns the bytes in a line, the number of lines and the bytes from one to the next; or None for any other layout.
    """
    if array.flags.c_contiguous:
        return array.nbytes, 1, array.nbytes
    rows = array.squeeze()
    if rows.ndim > 1 and (first := rows[0]).flags.c_contiguous and first.nbytes <= rows.strides[0] <= _MOST_PITCH:
        return first.nbytes, len(rows), rows.strides[0]
    return None


def _strided_copy(array: NDArray[Any], host_end: str, address: int, device_end: str) -> Any:
    """Describes a 2D copy between a host array that `_lines` accepts and contiguous device memory at `address`.

    One of `host_end` and `device_end` is "src", and the other is "dst".
    """
    lines, copy = _lines(array), cu.CUDA_MEMCPY2D()
    assert lines
    copy.WidthInBytes, copy.Height, spacing = lines
    for end, memory_type, field, start, pitch in (
        (host_end, cu.CUmemorytype.CU_MEMORYTYPE_HOST, "Host", array.ctypes.data, spacing),
        (device_end, cu.CUmemorytype.CU_MEMORYTYPE_DEVICE, "Device", address, copy.WidthInBytes),
    ):
        setattr(copy, f"{end}MemoryType", memory_type)
        setattr(copy, f"{end}{field}", start)
        setattr(copy, f"{end}Pitch", pitch)
    return copy


class Lane:
    """A stream and a pinned buffer, for one thread at a time. Its methods return once the copy is complete."""

    def __init__(self, byte_count: int) -> None:
        self._stream = call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        address = int(call(cu.cuMemHostAlloc, byte_count, 0))
        self._buffer = memoryview((ctypes.c_ubyte * byte_count).from_address(address))

    def staging(self, shape: tuple[int, ...], dtype: DType) -> NDArray[Any]:
        """Returns an array that lies in the lane's pinned buffer."""
        return np.ndarray(shape, dtype, self._buffer)

    def upload(self, address: int, source: NDArray[Any]) -> None:
        if source.flags.c_contiguous:
            call(cu.cuMemcpyHtoDAsync, address, source.ctypes.data, source.nbytes, self._stream)
        else:
            call(cu.cuMemcpy2DAsync, _strided_copy(source, "src", address, "dst"), self._stream)
        call(cu.cuStreamSynchronize, self._stream)

    def download(self, target: NDArray[Any], address: int) -> None:
        if target.flags.c_contiguous:
            call(cu.cuMemcpyDtoHAsync, target.ctypes.data, address, target.nbytes, self._stream)
        else:
            call(cu.cuMemcpy2DAsync, _strided_copy(target, "dst", address, "src"), self._stream)
        call(cu.cuStreamSynchronize, self._stream)


class Lanes:
    """A device's lanes. Pinning memory is slow, so lanes are made as threads need them and then kept."""

    def __init__(self, runtime: CudaRuntime, byte_count: int) -> None:
        self._runtime, self._byte_count = runtime, byte_count
        self._idle: list[Lane] = []
        self._adopted = threading.local()

    def adopt_thread(self) -> None:
        """Leaves the context current in a thread that only copies, which saves a push and a pop for each copy."""
        self._runtime.context.__enter__()
        self._adopted.context = contextlib.nullcontext()

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Lane]:
        with getattr(self._adopted, "context", self._runtime.context):
            try:
                lane = self._idle.pop()
            except IndexError:
                lane = Lane(self._byte_count)
            yield lane
            self._idle.append(lane)  # skipped after an exception, when the lane's copy may still be under way

    def reach(self, array: NDArray[Any]) -> bool:
        """Whether a lane can copy the array without staging: `_lines` accepts it, and one pinned buffer holds it."""
        attributes, address = cu.CUpointer_attribute, array.ctypes.data
        with self._runtime.context:
            status, start = cu.cuPointerGetAttribute(attributes.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, address)
            if status or not (lines := _lines(array)):
                return False
            size = call(cu.cuPointerGetAttribute, attributes.CU_POINTER_ATTRIBUTE_RANGE_SIZE, address)
        length, count, spacing = lines
        return int(start) <= address <= int(start) + size - (count - 1) * spacing - length

    def wait_for_kernels(self) -> None:
        self._runtime.refuse_capture()
        with self._runtime.context:
            call(cu.cuStreamSynchronize, self._runtime.stream)


@functools.cache
def lanes_of(runtime: CudaRuntime, byte_count: int) -> Lanes:
    return Lanes(runtime, byte_count)
