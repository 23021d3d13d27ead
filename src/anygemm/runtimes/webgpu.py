"""This runtime drives WebGPU adapters through wgpu. A device has one queue, so there are no streams."""

import contextlib
import functools
import struct
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import wgpu
from numpy.typing import NDArray
from wgpu.backends.wgpu_native import lib
from wgpu.backends.wgpu_native.extras import set_instance_extras

from anygemm.generators.gpu import GpuDevice, GpuLaunch, registers_of
from anygemm.runtimes.buffer_pool import BufferPool
from anygemm.runtimes.compile_notice import compiling
from anygemm.runtimes.runtime import Launcher, Memory, Region, Runtime
from anygemm.runtimes.webgpu_bindings import BINDING_SLACK, Binder, with_writable
from anygemm.support import probing
from anygemm.support.errors import UnavailableError
from anygemm.support.sizes import round_up

# WebGPU reports neither a device's size nor its speed, so typical values are assumed for each kind of adapter:
# (cores, bandwidth in bytes a second, memory in bytes). Devices are numbered in this order of kinds.
_TYPICAL = {
    "DiscreteGPU": (128, 1.5e12, 16 << 30),
    "IntegratedGPU": (16, 1.5e11, 4 << 30),
    "Unknown": (16, 1.5e11, 4 << 30),
    "CPU": (4, 2e10, 4 << 30),
}
_MAX_BINDING = 1 << 30  # bytes; keeps every index within WGSL's 32-bit integers
_TRANSFER_BYTES = 32 << 20  # copies go in pieces of this size, which bounds the driver's staging memory
_LLVMPIPE_LOOP_TRIPS = 65535  # Mesa's CPU driver silently ends a thread's loops after this many trips


def discover() -> list[Runtime]:
    # OpenGL is left out: probing it makes Mesa load its LLVM globally, which crashes a later import of Triton.
    with contextlib.suppress(RuntimeError):  # the program has started wgpu already
        set_instance_extras(backends=["Primary"])
    adapters = [each for each in wgpu.gpu.enumerate_adapters_sync() if "OpenGL" not in each.info["backend_type"]]
    if not adapters:
        raise UnavailableError(
            "no WebGPU adapter was found: install your GPU's Vulkan, Metal or Direct3D 12 driver, "
            "or mesa-vulkan-drivers to run on the CPU"
        )
    adapters.sort(key=lambda adapter: list(_TYPICAL).index(_kind_of(adapter)))
    return [WebGpuRuntime(_describe(adapter, index), adapter) for index, adapter in enumerate(adapters)]


def _kind_of(adapter: Any) -> str:
    return adapter.info["adapter_type"] if adapter.info["adapter_type"] in _TYPICAL else "Unknown"


def _describe(adapter: Any, index: int) -> GpuDevice:
    limits, (cores, bandwidth, memory) = adapter.limits, _TYPICAL[_kind_of(adapter)]
    return GpuDevice(
        kind="webgpu",
        index=index,
        name=adapter.info["device"],
        architecture=adapter.info["backend_type"],
        cores=cores,
        has_float64=False,
        has_int64=False,
        memory=memory,
        shared_memory=limits["max-compute-workgroup-storage-size"],
        max_threads=min(limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"]),
        max_grid=(limits["max-compute-workgroups-per-dimension"],) * 3,
        warp_size=32,  # assumed
        bandwidth=bandwidth,
        clock=1.7e9,  # assumed
        registers=registers_of(adapter.info["vendor_id"]),
        emulated=_kind_of(adapter) == "CPU",
        max_binding=min(limits["max-storage-buffer-binding-size"], _MAX_BINDING) - BINDING_SLACK,
        max_bindings=limits["max-storage-buffers-per-shader-stage"] - 1,  # one is for `_ordering_buffer`
        max_loop_trips=_LLVMPIPE_LOOP_TRIPS if "llvmpipe" in adapter.info["device"] else None,
    )


class _Dispatch(NamedTuple):
    pipeline: Any
    bind_groups: Sequence[Any]
    grid: tuple[int, int, int]


class WebGpuRuntime(Runtime):
    def __init__(self, device: GpuDevice, adapter: Any) -> None:
        self.device: GpuDevice = device
        self._adapter, self._opened = adapter, None
        self._has_timestamps = "timestamp-query" in adapter.features
        self._lock = threading.RLock()
        self._pool = BufferPool(self._create_buffer)
        self._pipeline = functools.lru_cache(maxsize=512)(self._compile)
        # A uniform buffer is never rewritten, so no launch can disturb another's parameters. Launches with equal
        # parameters share a buffer.
        self._uniforms = functools.lru_cache(maxsize=1024)(self._create_uniforms)
        self._held: list[_Dispatch] = []  # the dispatches that have not been submitted yet
        self._timed: list[Any] | None = None  # while `time` runs, a buffer of two timestamps for each submission

    @property
    def gpu(self) -> Any:
        """wgpu's device object, which is opened on first use."""
        with self._lock:
            if self._opened is None:
                self._opened = self._adapter.request_device_sync(
                    required_features=["timestamp-query"] * self._has_timestamps
                )
            return self._opened

    def load(self, launch: GpuLaunch) -> Launcher:
        binder = Binder(launch, max(self.gpu.limits["min-storage-buffer-offset-alignment"], 16), self._placeholder)
        # Compile now for the usual case, in which no input shares a buffer with an output.
        self._pipeline(launch.source, launch.entry, binder.written)

        def enqueue(addresses: Sequence[Region], scalars: Sequence[np.generic], stream: None) -> None:
            ranges, writable, parameters = binder.bind(addresses, scalars)
            pipeline, layout = self._pipeline(launch.source, launch.entry, writable)
            resources = [{"buffer": self._uniforms(parameters)}, *ranges, {"buffer": self._ordering_buffer}]
            entries = [{"binding": binding, "resource": resource} for binding, resource in enumerate(resources)]
            self.dispatch(pipeline, [self.gpu.create_bind_group(layout=layout, entries=entries)], launch.grid)

        return enqueue

    def dispatch(self, pipeline: Any, bind_groups: Sequence[Any], grid: tuple[int, int, int]) -> None:
        """Submits a dispatch, or holds it back while `time` runs."""
        with self._lock:
            self._held.append(_Dispatch(pipeline, bind_groups, grid))
            if self._timed is None:
                self._submit()

    @compiling()
    def _compile(self, source: str, entry: str, writable: tuple[bool, ...]) -> tuple[Any, Any]:
        """Returns a pipeline and the layout of its bind group. `writable` has a flag for each pointer argument.

        Binding 0 holds the parameters, the pointers follow, and the last binding is `_ordering_buffer`.
        """
        kinds = ["uniform", *("storage" if each else "read-only-storage" for each in writable), "storage"]
        source = with_writable(source, writable)
        layout = self.gpu.create_bind_group_layout(
            entries=[
                {"binding": binding, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
                for binding, kind in enumerate(kinds)
            ]
        )
        pipeline = self.gpu.create_compute_pipeline(
            layout=self.gpu.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": self.gpu.create_shader_module(code=source), "entry_point": entry},
        )
        return pipeline, layout

    def _submit(self) -> None:
        """Submits the held dispatches as one compute pass, in which each sees what the earlier ones wrote."""
        with self._lock:
            held, self._held = self._held, []
            if not held:
                return
            encoder, stamps = self.gpu.create_command_encoder(), None
            if self._timed is not None:
                queries = self.gpu.create_query_set(type="timestamp", count=2)
                stamps = {"query_set": queries, "beginning_of_pass_write_index": 0, "end_of_pass_write_index": 1}
            compute = encoder.begin_compute_pass(timestamp_writes=stamps)
            for pipeline, bind_groups, grid in held:
                compute.set_pipeline(pipeline)
                for number, group in enumerate(bind_groups):
                    compute.set_bind_group(number, group)
                compute.dispatch_workgroups(*grid)
            compute.end()
            if self._timed is not None:
                usage = wgpu.BufferUsage.QUERY_RESOLVE | wgpu.BufferUsage.COPY_SRC
                self._timed.append(self.gpu.create_buffer(size=16, usage=usage))  # two 64-bit timestamps
                encoder.resolve_query_set(queries, 0, 2, self._timed[-1], 0)
            self.gpu.queue.submit([encoder.finish()])

    def _create_uniforms(self, content: bytes) -> Any:
        buffer = self.gpu.create_buffer(
            size=round_up(len(content), 16), usage=wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.COPY_DST
        )
        self.gpu.queue.write_buffer(buffer, 0, content)
        return buffer

    @functools.cached_property
    def _placeholder(self) -> Any:
        """A small buffer that is bound in place of an empty matrix, and that `synchronize` reads."""
        return self._create_buffer(16)

    @functools.cached_property
    def _ordering_buffer(self) -> Any:
        """A small buffer that every dispatch binds as writable, which makes dispatches run one after another.

        Independent dispatches would otherwise overlap, and their measured times would be too short.
        """
        return self._create_buffer(16)

    def allocate(self, byte_count: int, stream: None) -> Memory:
        return self._pool.lend(byte_count)

    def _create_buffer(self, size: int) -> Any:
        if size > (limit := self.gpu.limits["max-buffer-size"]):
            raise MemoryError(f"{size} bytes is past max-buffer-size, the {limit} of one buffer on {self.device}")
        usage = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
        try:
            return self.gpu.create_buffer(size=size, usage=usage)
        except wgpu.GPUError as error:  # the request is valid, so memory ran out; the error's class varies by backend
            raise MemoryError(f"{self.device} cannot allocate {size} bytes: {error}") from None

    def upload(self, address: Region, source: NDArray[np.uint8], stream: None) -> None:
        with self._lock:
            self._submit()
            for start in range(0, source.size, _TRANSFER_BYTES):
                if start:
                    self.synchronize()
                piece = source[start : start + _TRANSFER_BYTES]
                words = np.pad(piece, (0, -piece.size % 4)) if piece.size % 4 else piece
                self.gpu.queue.write_buffer(address.buffer, address.offset + start, words)

    def download(self, target: NDArray[np.uint8], address: Region, stream: None) -> None:
        with self._lock:
            self._submit()
            for start in range(0, target.size, _TRANSFER_BYTES):
                piece, skipped = target[start : start + _TRANSFER_BYTES], (address.offset + start) % 4
                size = round_up(skipped + piece.size, 4)
                words = self.gpu.queue.read_buffer(address.buffer, address.offset + start - skipped, size)
                piece[:] = np.frombuffer(words, np.uint8, piece.size, skipped)

    def synchronize(self) -> None:
        if self._opened is not None:  # reading a buffer waits for all the work before it
            self.download(np.empty(4, np.uint8), Region(self._placeholder, 0), None)

    def time(self, work: Callable[[], object]) -> float:
        """Holds launches back and submits them together, so that the host's time to queue them does not count.

        On a device without timestamps, this falls back on the host's clock.
        """
        if not (self._has_timestamps and self._tick_seconds):
            self.synchronize()
            began = time.perf_counter()
            work()
            self.synchronize()
            return time.perf_counter() - began
        timed = self._timed = []
        try:
            work()
        finally:
            with self._lock:
                self._submit()
                self._timed = None
        stamps = [struct.unpack("2Q", self.gpu.queue.read_buffer(buffer)) for buffer in timed]
        return sum(end - start for start, end in stamps) * self._tick_seconds

    @functools.cached_property
    def _tick_seconds(self) -> float:
        """The seconds in one tick of a timestamp, or 0 if unknown. wgpu has no wrapper for the call that tells."""

        def period() -> float:
            return lib.wgpuQueueGetTimestampPeriod(self.gpu.queue._internal)

        return period() * 1e-9 if probing.holds(period) else 0
