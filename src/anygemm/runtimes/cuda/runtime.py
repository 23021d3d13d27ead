"""One CUDA device: its description, its memory, its streams and its loaded kernels."""

import collections
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from anygemm.errors import UnavailableError
from anygemm.kernels.gpu import CudaDevice, Launch
from anygemm.runtimes.cuda.compiler import compile_cubin
from anygemm.runtimes.cuda.driver import Context, call, cu
from anygemm.runtimes.cuda.launcher import launcher
from anygemm.runtimes.registry import runtimes_of
from anygemm.runtimes.runtime import Launcher, Runtime

_POOL_SHARE = 32  # up to this fraction of the device's memory is kept for reuse once freed


def discover() -> list[Runtime]:
    try:
        call(cu.cuInit, 0)
        count = call(cu.cuDeviceGetCount)
    except RuntimeError as error:
        raise UnavailableError(
            f"device 'cuda' needs an NVIDIA GPU: install the NVIDIA driver ({str(error).splitlines()[0]})"
        ) from error
    return [CudaRuntime(index) for index in range(count)]


def runtime_owning(address: int) -> "CudaRuntime":
    """The device that holds the memory at an address. An empty array's null address counts as the first device's."""
    runtimes = runtimes_of("cuda")
    index = 0
    if address:
        status, index = cu.cuPointerGetAttribute(cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
        if status:
            raise ValueError(f"the address {address:#x} is not in a CUDA device's memory")
    return cast(CudaRuntime, runtimes[index])


def _describe(index: int) -> CudaDevice:
    def attribute(name: str) -> int:
        return call(cu.cuDeviceGetAttribute, getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), index)

    capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    # Two transfers a cycle, of which a copy reaches about nine tenths.
    bandwidth = 0.9 * 2e3 * attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
    return CudaDevice(
        kind="cuda",
        index=index,
        name=call(cu.cuDeviceGetName, 256, index).partition(b"\0")[0].decode(),
        architecture=f"sm_{capability}",
        capability=capability,
        cores=attribute("MULTIPROCESSOR_COUNT"),
        memory=call(cu.cuDeviceTotalMem, index),
        shared_memory=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        shared_memory_per_core=attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        l2_cache=attribute("L2_CACHE_SIZE"),
        max_threads=attribute("MAX_THREADS_PER_BLOCK"),
        max_grid=(attribute("MAX_GRID_DIM_X"), attribute("MAX_GRID_DIM_Y"), attribute("MAX_GRID_DIM_Z")),
        warp_size=attribute("WARP_SIZE"),
        bandwidth=bandwidth or 100e9,  # an integrated GPU reports no memory clock
        clock=1e3 * attribute("CLOCK_RATE"),
    )


class _Resources(NamedTuple):
    context: Context
    stream: int
    pool: Any


class _Memory:
    def __init__(self, context: Context, address: int, stream: int) -> None:
        self.address = address
        weakref.finalize(self, self._free, context, address, stream).atexit = False

    @staticmethod
    def _free(context: Context, address: int, stream: int) -> None:
        with context:
            cu.cuMemFreeAsync(address, stream)


class CudaRuntime(Runtime):
    device: CudaDevice

    def __init__(self, index: int) -> None:
        self.device = _describe(index)
        self._lock = threading.Lock()
        self._started: _Resources | None = None
        self._borrowed: collections.deque[tuple[Any, object]] = collections.deque()
        self._functions: dict[tuple[str, str], Any] = {}

    @property
    def _resources(self) -> _Resources:
        """Made on first use: a context takes memory, and a process may have several GPUs and use one."""
        if self._started is None:
            with self._lock:
                self._started = self._started or self._start()
        return self._started

    def _start(self) -> _Resources:
        context = Context(self.device.index)
        with context:
            properties = cu.CUmemPoolProps()
            properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
            properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            properties.location.id = self.device.index
            pool = call(cu.cuMemPoolCreate, properties)
            kept = cu.cuuint64_t(self.device.memory // _POOL_SHARE)
            call(cu.cuMemPoolSetAttribute, pool, cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, kept)
            # A blocking stream: it keeps order with the default stream, and unlike that one it can be captured.
            return _Resources(context, int(call(cu.cuStreamCreate, 0)), pool)

    @property
    def context(self) -> Context:
        return self._resources.context

    @functools.cached_property
    def stream(self) -> int:
        return self._resources.stream

    def load(self, step: Launch) -> Launcher:
        key = step.source, step.entry
        if key not in self._functions:
            # Never unloaded, as a captured graph may still refer to it.
            self._functions[key] = self._load_function(*key)
        with self.context:
            return launcher(step, self._functions[key], self.device, self.context)

    def _load_function(self, source: str, entry: str) -> Any:
        image = compile_cubin(source, self.device.capability)
        with self.context:
            function = call(cu.cuModuleGetFunction, call(cu.cuModuleLoadData, image + b"\0"), entry.encode())
            attributes = cu.CUfunction_attribute
            static = call(cu.cuFuncGetAttribute, attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
            dynamic = self.device.shared_memory - static
            call(cu.cuFuncSetAttribute, function, attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic)
        return function

    def allocate(self, byte_count: int, stream: int) -> _Memory:
        if byte_count > self.device.memory:
            raise MemoryError(f"{byte_count} bytes do not fit in the {self.device.memory} of {self.device}")
        with self.context:
            address = call(cu.cuMemAllocFromPoolAsync, max(byte_count, 1), self._resources.pool, stream)
        return _Memory(self.context, int(address), stream)

    def upload(self, address: int, source: NDArray[np.uint8], stream: int) -> None:
        with self.context:
            call(cu.cuMemcpyHtoDAsync, address, source.ctypes.data, source.nbytes, stream)
            call(cu.cuStreamSynchronize, stream)  # pinned memory would otherwise be read after we return

    def download(self, target: NDArray[np.uint8], address: int, stream: int) -> None:
        with self.context:
            call(cu.cuMemcpyDtoHAsync, target.ctypes.data, address, target.nbytes, stream)
            call(cu.cuStreamSynchronize, stream)

    def synchronize(self) -> None:
        with self.context:
            call(cu.cuCtxSynchronize)
            self._return_borrowed()

    def time(self, work: Callable[[], object]) -> float:
        with self.context:
            start, end = (call(cu.cuEventCreate, 0) for _ in range(2))
            try:
                call(cu.cuEventRecord, start, self.stream)
                work()
                call(cu.cuEventRecord, end, self.stream)
                call(cu.cuEventSynchronize, end)
                return call(cu.cuEventElapsedTime, start, end) / 1e3
            finally:
                cu.cuEventDestroy(start)
                cu.cuEventDestroy(end)

    def order(self, first: int, then: int) -> None:
        with self.context:
            # A graph cannot wait for work outside it. Whoever captures one has synchronised beforehand.
            if first != then and not self._is_capturing(first) and not self._is_capturing(then):
                event = self._mark(first)
                call(cu.cuStreamWaitEvent, then, event, 0)
                cu.cuEventDestroy(event)

    def keep_until_done(self, owner: object) -> None:
        """Keeps another library's memory alive until the work now on our stream is done."""
        with self.context:
            self._return_borrowed()
            self._borrowed.append((self._mark(self.stream), owner))

    def _return_borrowed(self) -> None:
        with self._lock:
            while self._borrowed and not cu.cuEventQuery(self._borrowed[0][0])[0]:
                cu.cuEventDestroy(self._borrowed.popleft()[0])

    @staticmethod
    def _mark(stream: int) -> Any:
        event = call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        call(cu.cuEventRecord, event, stream)
        return event

    @staticmethod
    def _is_capturing(stream: int) -> bool:
        return bool(call(cu.cuStreamIsCapturing, stream))
