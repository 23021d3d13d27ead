"""A `CudaRuntime` holds one CUDA device's description, memory, stream and loaded kernels."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anygemm.generators.family import Launch
from anygemm.generators.gpu import CudaDevice, GpuLaunch
from anygemm.runtimes.cuda import streams
from anygemm.runtimes.cuda.compiler import check_driver, compile_cubin, is_compiled
from anygemm.runtimes.cuda.driver import Context, call, cu
from anygemm.runtimes.cuda.launcher import CudaLauncher
from anygemm.runtimes.cuda.memory import CudaMemory, Heap
from anygemm.runtimes.runtime import Launcher, Runtime
from anygemm.support.errors import UnavailableError


def discover() -> list[Runtime]:
    try:
        check_driver(call(cu.cuDriverGetVersion))
        call(cu.cuInit, 0)
        count = call(cu.cuDeviceGetCount)
    except UnavailableError:
        raise
    except RuntimeError as error:
        raise UnavailableError(
            f"device 'cuda' needs an NVIDIA GPU: install the NVIDIA driver ({str(error).splitlines()[0]})"
        ) from error
    return [CudaRuntime(index) for index in range(count)]


def index_owning(address: int) -> int:
    """Returns the index of the device that holds an address. An empty array's null address counts as device 0's."""
    if not address:
        return 0
    status, index = cu.cuPointerGetAttribute(cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
    if status:
        raise ValueError(f"the address {address:#x} is not in a CUDA device's memory")
    return index


def _describe(index: int) -> CudaDevice:
    def attribute(name: str) -> int:
        return call(cu.cuDeviceGetAttribute, getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), index)

    capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    # The memory clock is in kHz, with two transfers a cycle, and the bus width is in bits. A copy reaches about nine
    # tenths of the peak that these give.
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
        float64_ratio=attribute("SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO"),
        has_memory_pools=bool(attribute("MEMORY_POOLS_SUPPORTED")),
        max_threads=attribute("MAX_THREADS_PER_BLOCK"),
        max_grid=(attribute("MAX_GRID_DIM_X"), attribute("MAX_GRID_DIM_Y"), attribute("MAX_GRID_DIM_Z")),
        warp_size=attribute("WARP_SIZE"),
        bandwidth=bandwidth or 100e9,  # an integrated GPU reports no memory clock
        clock=1e3 * attribute("CLOCK_RATE"),  # reported in kHz
    )


class _Resources(NamedTuple):
    context: Context
    stream: int
    heap: Heap


class CudaRuntime(Runtime):
    device: CudaDevice

    def __init__(self, index: int) -> None:
        self.device = _describe(index)
        self._lock = threading.Lock()
        self._started: _Resources | None = None
        self._loans: list[streams.GraphLoan] = []
        # The list is never freed: the driver writes to a loan when its graph is destroyed, which may be during exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._loans))
        self._functions: dict[tuple[str, str], Any] = {}  # the loaded kernels, keyed by source and entry

    @property
    def _resources(self) -> _Resources:
        """The context, stream and heap. They are made on first use, so that an unused GPU loses no memory to them."""
        if self._started is None:
            with self._lock:
                self._started = self._started or self._start()
        return self._started

    def _start(self) -> _Resources:
        context = Context(self.device.index)
        with context:
            # Flags of 0 make a blocking stream, which keeps order with the default stream. Unlike the default stream,
            # it can be captured.
            stream = int(call(cu.cuStreamCreate, 0))
            return _Resources(context, stream, Heap(self.device, context, stream, self._is_any_capturing))

    @property
    def context(self) -> Context:
        return self._resources.context

    @functools.cached_property
    def stream(self) -> int:
        return self._resources.stream

    def load(self, launch: GpuLaunch) -> Launcher:
        key = launch.source, launch.entry
        if key not in self._functions:
            # A kernel is never unloaded, as a captured graph may still refer to it.
            self._functions[key] = self.function_in(compile_cubin(launch.source, self.device.capability), launch.entry)
        with self.context:
            return CudaLauncher(launch, self._functions[key], self.device, self.context)

    def compilation(self, launch: Launch) -> Callable[[], object] | None:
        if not isinstance(launch, GpuLaunch) or (launch.source, launch.entry) in self._functions:
            return None
        arguments = launch.source, self.device.capability
        return None if is_compiled(*arguments) else functools.partial(compile_cubin, *arguments)

    def function_in(self, image: bytes, entry: str) -> Any:
        """Loads compiled code, and returns one of its kernels, which may use all of the device's shared memory."""
        with self.context:
            function = call(cu.cuModuleGetFunction, call(cu.cuModuleLoadData, image + b"\0"), entry.encode())
            attributes = cu.CUfunction_attribute
            static = call(cu.cuFuncGetAttribute, attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
            dynamic = self.device.shared_memory - static
            call(cu.cuFuncSetAttribute, function, attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic)
        return function

    def allocate(self, byte_count: int, stream: int) -> CudaMemory:
        if byte_count > self.device.memory:
            raise MemoryError(f"{byte_count} bytes do not fit in the {self.device.memory} of {self.device}")
        with self.context:
            if self._loans:
                self._end_loans()
            memory = self._resources.heap.allocate(byte_count, stream)
        self.current_stream([memory])  # if a graph is being captured, this makes the graph keep the memory alive
        return memory

    def upload(self, address: int, source: NDArray[np.uint8], stream: int) -> None:
        with self.context:
            call(cu.cuMemcpyHtoDAsync, address, source.ctypes.data, source.nbytes, stream)
            call(cu.cuStreamSynchronize, stream)  # pinned memory would otherwise be read after we return

    def download(self, target: NDArray[np.uint8], address: int, stream: int) -> None:
        self.refuse_capture()
        with self.context:
            call(cu.cuMemcpyDtoHAsync, target.ctypes.data, address, target.nbytes, stream)
            call(cu.cuStreamSynchronize, stream)

    def synchronize(self) -> None:
        with self.context:
            call(cu.cuCtxSynchronize)
            self._end_loans()
            self._resources.heap.sweep()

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
            # A graph cannot wait for work outside it. Whoever starts a capture has synchronised beforehand.
            if first != then and not streams.is_capturing(first) and not streams.is_capturing(then):
                streams.order(first, then)

    def follow_all(self, stream: int) -> None:
        with self.context:
            if not self._is_any_capturing():
                streams.follow_all(stream)

    def lead_all(self, stream: int) -> None:
        with self.context:
            if not self._is_any_capturing():
                streams.lead_all(stream)

    def expose(self, memory: object) -> None:
        if isinstance(memory, CudaMemory):
            memory.expose()

    def current_stream(self, used: Sequence[object] = ()) -> int:
        # A capture on our own stream needs no loan: only the profiler starts one.
        if (captured := self._callers_capture()) is None or captured == self.stream:
            return self.stream
        if used:
            with self.context:
                self._loans.append(streams.GraphLoan(captured, used))
                call(cu.cuStreamSynchronize, self.stream)  # the graph's memory and inputs are ready before any replay
            for memory in used:
                self.expose(memory)
        return captured

    def refuse_capture(self) -> None:
        """Raises if the caller is capturing a graph. Call this before work that the host must wait for."""
        if self._callers_capture() is not None:
            raise RuntimeError(
                "the graph being captured cannot hold a copy to the host; keep operands and result on the GPU"
            )

    def _callers_capture(self) -> int | None:
        """Returns the stream on which PyTorch or CuPy is capturing a graph in this thread, or None."""
        if found := streams.callers_streams(self.device.index):
            with self.context:
                return next(filter(streams.is_capturing, found), None)
        return None

    def _is_any_capturing(self) -> bool:
        return streams.is_capturing(self.stream) or self._callers_capture() is not None

    def _end_loans(self) -> None:
        """Lets go of the memory that was kept for graphs which have since been destroyed."""
        for loan in [loan for loan in self._loans if loan.is_over]:
            with contextlib.suppress(ValueError):  # another thread removed it first
                self._loans.remove(loan)
