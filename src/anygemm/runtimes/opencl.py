"""This runtime drives OpenCL devices through PyOpenCL.

A stream is a command queue. Compiled programs are kept between processes by the driver's own cache.
"""

import collections
import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from anygemm.generators.gpu import GpuDevice, GpuLaunch, Pointer, Scalar, registers_of
from anygemm.runtimes.buffer_pool import BufferPool
from anygemm.runtimes.compile_notice import compiling
from anygemm.runtimes.runtime import Launcher, Memory, Region, Runtime
from anygemm.support.errors import UnavailableError, UnsupportedError

# OpenCL does not report memory bandwidth. GPUs have about this many bytes of it for each compute unit and cycle.
_BYTES_PER_CORE_CYCLE = 12
_GATE_SECONDS = 0.05  # the longest that `time` blocks the queue, or work that waits for the device would hang
_MAX_WATCHED_QUEUES = 16  # how many of the callers' queues a runtime remembers
_MAX_GUEST_CONTEXTS = 16  # how many of the callers' contexts keep a runtime of their own


def discover() -> list[Runtime]:
    found = []
    with contextlib.suppress(cl.Error):  # the loader raises this if there is no driver
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):  # a driver raises this if it has no device
                found += [device for device in platform.get_devices() if device.available and device.compiler_available]
    if not found:
        raise UnavailableError(
            "no OpenCL device was found: install your GPU's OpenCL driver, or pocl-opencl-icd to run on the CPU"
        )
    usable = [device for device in found if not _miscompiles(device)]
    if not usable:
        raise UnavailableError(
            f"PoCL {found[0].driver_version} compiles kernels with barriers to wrong results: "
            "install PoCL 7.1 or your GPU's OpenCL driver, or use device 'cpu'"
        )
    # GPUs come first, and discrete ones before those that share the host's memory.
    usable.sort(key=lambda device: (not device.type & cl.device_type.GPU, bool(device.host_unified_memory)))
    return [OpenClRuntime(_describe(device, index), device) for index, device in enumerate(usable)]


def _miscompiles(device: Any) -> bool:
    """Whether the device is the CPU under PoCL 5 or 6.

    After a loop with barriers, those versions may store only the first work-item's results. No build option helps.
    """
    is_pocl = device.platform.name == "Portable Computing Language" and bool(device.type & cl.device_type.CPU)
    return is_pocl and device.driver_version.startswith(("5.", "6."))


def _describe(device: Any, index: int) -> GpuDevice:
    clock = max(device.max_clock_frequency, 100) * 1e6  # reported in MHz; the floor keeps estimates finite
    return GpuDevice(
        kind="opencl",
        index=index,
        name=device.name.strip(),
        architecture=device.vendor.strip(),
        cores=device.max_compute_units,
        has_float64="cl_khr_fp64" in device.extensions,
        has_int64=device.profile == "FULL_PROFILE" or "cles_khr_int64" in device.extensions,
        memory=device.global_mem_size,
        shared_memory=device.local_mem_size,
        max_threads=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        max_grid=(2**31 - 1, 1, 1),
        warp_size=32,  # assumed
        bandwidth=device.max_compute_units * clock * _BYTES_PER_CORE_CYCLE,
        clock=clock,
        registers=registers_of(device.vendor_id),
        max_binding=device.max_mem_alloc_size,
        emulated=bool(device.type & cl.device_type.CPU),
    )


@contextlib.contextmanager
def memory_errors() -> Iterator[None]:
    """Turns OpenCL's out-of-memory errors into MemoryError.

    A driver may put off allocating a buffer until its first use, so any command can run out of memory.
    """
    try:
        yield
    except cl.Error as error:
        if isinstance(error, cl.MemoryError) or error.code == cl.status_code.INVALID_BUFFER_SIZE:
            raise MemoryError(f"the OpenCL device is out of memory: {error}") from None
        raise


class OpenClRuntime(Runtime):
    """Runs one device in one context. Buffers and programs belong to a context, so each context has a runtime."""

    def __init__(self, device: GpuDevice, handle: Any, context: Any = None) -> None:
        self.device: GpuDevice = device
        self.handle, self._given_context = handle, context
        self._lock = threading.RLock()
        self._queue: Any = None
        self._pool = BufferPool(self._create_buffer)
        self._guests: dict[Any, OpenClRuntime] = {}  # this device's runtime in each of the callers' contexts
        self._last_events: dict[Any, Any] = {}  # for each of the callers' queues, the latest event from `mark`
        # The callers' queues that `order` has waited for. `follow_all` and `lead_all` take these to be all the others.
        self._callers_queues: collections.deque[Any] = collections.deque(maxlen=_MAX_WATCHED_QUEUES)
        self._program = functools.lru_cache(maxsize=512)(self._build)

    @property
    def stream(self) -> Any:
        """The runtime's own queue. It is made on first use, since its context takes device memory."""
        with self._lock:
            if self._queue is None:
                context = self._given_context or cl.Context([self.handle])
                self._queue = cl.CommandQueue(context, self.handle, cl.command_queue_properties.PROFILING_ENABLE)
            return self._queue

    def in_context(self, context: Any) -> "OpenClRuntime":
        """Returns the runtime for this device in the given context, such as that of a caller's PyOpenCL array."""
        with self._lock:
            if self._queue is not None and context == self._queue.context:
                return self
            if context not in self._guests:
                if len(self._guests) == _MAX_GUEST_CONTEXTS:  # drop the oldest, as it keeps its context alive
                    del self._guests[next(iter(self._guests))]
                self._guests[context] = OpenClRuntime(self.device, self.handle, context)
            return self._guests[context]

    def load(self, launch: GpuLaunch) -> Launcher:
        with self._lock:
            kernel = cl.Kernel(self._program(launch.source), launch.entry)
        # Setting an argument is slow, so each launcher has its own kernel object and sets only what has changed.
        pointers: list[tuple[int, Pointer]] = []
        numbers: list[tuple[int, int]] = []
        for index, argument in enumerate(launch.arguments):
            position = index + len(pointers)  # each pointer takes two kernel parameters: a buffer and an offset
            if type(argument) is Pointer:
                pointers.append((position, argument))
            elif type(argument) is Scalar:
                numbers.append((position, argument.index))
            else:
                kernel.set_arg(position, argument)
        offsets: dict[int, int] = {}
        offset_type = np.uint64 if self.device.has_int64 else np.uint32
        global_size, lock = (launch.grid[0] * launch.block[0], 1, 1), threading.Lock()

        def enqueue(addresses: Sequence[Region], scalars: Sequence[np.generic], queue: Any) -> None:
            with lock, memory_errors():  # no other thread may set the kernel's arguments until it is queued
                for position, pointer in pointers:
                    buffer, offset = addresses[pointer.slot]
                    kernel.set_arg(position, buffer)
                    if offsets.get(position) != offset:
                        kernel.set_arg(position + 1, offset_type(offset + pointer.offset))
                        offsets[position] = offset
                for position, number in numbers:
                    kernel.set_arg(position, scalars[number])
                if queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
                    cl.enqueue_barrier(queue)
                try:
                    cl.enqueue_nd_range_kernel(queue, kernel, global_size, launch.block)
                except cl.Error as error:
                    if error.code in (cl.status_code.INVALID_WORK_GROUP_SIZE, cl.status_code.OUT_OF_RESOURCES):
                        raise UnsupportedError(f"{self.device} cannot hold {launch.summary}: {error}") from None
                    raise

        return enqueue

    def _build(self, source: str) -> Any:
        options = ["-w"]
        if self.handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        if "cl_nv_device_attribute_query" in self.handle.extensions:
            capability = 10 * self.handle.compute_capability_major_nv + self.handle.compute_capability_minor_nv
            options.append(f"-DNVIDIA_CAPABILITY={capability}")
        if "cl_khr_integer_dot_product" in self.handle.extensions and self.handle.version.startswith("OpenCL 3"):
            options.append("-cl-std=CL3.0")
        # Some drivers warn about every program.
        with compiling(), warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            return cl.Program(self.stream.context, source).build(options, [self.handle])

    def allocate(self, byte_count: int, stream: Any) -> Memory:
        return self._pool.lend(byte_count)

    def _create_buffer(self, size: int) -> Any:
        if size > (limit := self.handle.max_mem_alloc_size):
            raise MemoryError(f"{size} bytes is past the {limit} that one buffer on {self.device} may hold")
        with memory_errors():
            return cl.Buffer(self.stream.context, cl.mem_flags.READ_WRITE, size)

    def upload(self, address: Region, source: NDArray[np.uint8], stream: Any) -> None:
        with memory_errors():
            cl.enqueue_copy(stream, address.buffer, source, dst_offset=address.offset, is_blocking=True)

    def download(self, target: NDArray[np.uint8], address: Region, stream: Any) -> None:
        with memory_errors():
            cl.enqueue_copy(stream, target, address.buffer, src_offset=address.offset, is_blocking=True)

    def follow_all(self, stream: Any) -> None:
        for queue in list(self._callers_queues):
            self.order(queue, stream)

    def lead_all(self, stream: Any) -> None:
        for queue in list(self._callers_queues):
            self.order(stream, queue)

    def order(self, first: Any, then: Any) -> None:
        if first != then:
            if first != self._queue and first not in list(self._callers_queues):
                self._callers_queues.append(first)
            done = cl.enqueue_marker(first)
            first.flush()
            cl.enqueue_barrier(then, wait_for=[done])

    def mark(self, queue: Any) -> Any:
        """Returns an event for all the work now on a caller's queue. `synchronize` will wait for that event too."""
        done = cl.enqueue_marker(queue)
        queue.flush()
        with self._lock:
            self._last_events[queue] = done
            if len(self._last_events) > _MAX_WATCHED_QUEUES:
                self._last_events = {key: each for key, each in self._last_events.items() if is_pending(each)}
        return done

    def synchronize(self) -> None:
        with self._lock:
            events, guests = list(self._last_events.values()), list(self._guests.values())
        for event in events:
            event.wait()
        for guest in guests:
            guest.synchronize()
        if self._queue is not None:
            self._queue.finish()

    def time(self, work: Callable[[], object]) -> float:
        """Times the work between two empty kernels.

        A user event blocks the queue until all the work is on it, so that the host's time to queue it does not count.
        """
        queue, kernel = self.stream, cl.Kernel(self._program("__kernel void tick() {}"), "tick")
        gate, once = cl.UserEvent(queue.context), threading.Lock()

        def release() -> None:
            if once.acquire(blocking=False):
                gate.set_status(cl.command_execution_status.COMPLETE)

        timer = threading.Timer(_GATE_SECONDS, release)
        timer.start()
        try:
            start = cl.enqueue_nd_range_kernel(queue, kernel, (1,), None, wait_for=[gate])
            work()
            end = cl.enqueue_nd_range_kernel(queue, kernel, (1,), None)
        finally:
            timer.cancel()
            release()
        end.wait()
        return (end.profile.start - start.profile.end) * 1e-9


def is_pending(event: Any) -> bool:
    return event.command_execution_status > cl.command_execution_status.COMPLETE
