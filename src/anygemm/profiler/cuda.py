"""This module measures on CUDA, with the help of the small kernels in `probes.cu`.

`CudaPool` fills operands and computes reference sums on the device. `GraphClock` captures calls in a CUDA graph, and
times its replays with events.
"""

import contextlib
import functools
import math
import statistics
import sys
import weakref
from collections.abc import Callable
from importlib import resources
from typing import Any, cast

import numpy as np

from anygemm.core.views import View
from anygemm.frameworks.array import Array
from anygemm.generators.gpu import CudaDevice, GpuLaunch, Pointer, Scalar
from anygemm.profiler.check import Positions, Sums, Values
from anygemm.profiler.clock import Clock, Timer, Work
from anygemm.profiler.data import Distribution
from anygemm.profiler.pools import POISON, OperandPool
from anygemm.runtimes.cuda.driver import call, cu
from anygemm.runtimes.cuda.runtime import CudaRuntime
from anygemm.runtimes.runtime import Memory, Runtime
from anygemm.support import dtypes
from anygemm.support.dtypes import DType
from anygemm.support.sizes import round_up

LONGEST_SERIES = 128  # the most calls in one graph, and therefore the most copies that an operand needs

# These two mirror `enum Encoding` (after its two table entries) and `struct Sums` in probes.cu.
_WIDE_ENCODINGS = ("int32", "uint32", "int64", "uint64", "float32", "float64", "complex64", "complex128")
_SUMS = np.dtype([("complex", complex), ("whole", np.int64), ("magnitude", float)])


def _rotation_bytes(runtime: Runtime) -> int:
    """Returns how many bytes must be read to push earlier data out of L2: twice the size of that cache."""
    return 2 * cast(CudaDevice, runtime.device).l2_cache


@functools.cache
def _probe(runtime: Runtime, entry: str, pointers: int, numbers: int, blocks: int) -> Callable[..., None]:
    """Loads the kernel `entry` of probes.cu, which takes `pointers` addresses and then `numbers` 64-bit integers.

    If `blocks` is 0, the grid has 8 thread blocks of 256 threads for each SM.
    """
    source = resources.files(__package__).joinpath("probes.cu").read_text()
    arguments: tuple[Any, ...] = (
        *map(Pointer, range(pointers)),
        *(Scalar(index, dtypes.UINT64) for index in range(numbers)),
    )
    grid = (blocks or 8 * runtime.device.cores, 1, 1)
    launch = GpuLaunch(summary=entry, source=source, entry=entry, grid=grid, block=(256, 1, 1), arguments=arguments)
    return runtime.load(launch)


def _launch(runtime: Runtime, entry: str, addresses: list[int], *numbers: int, blocks: int = 0) -> None:
    probe = _probe(runtime, entry, len(addresses), len(numbers), blocks)
    probe(addresses, list(map(np.uint64, numbers)), runtime.stream)


def _upload(runtime: Runtime, values: Values) -> Memory:
    memory = runtime.allocate(values.nbytes, runtime.stream)
    runtime.upload(memory.address, values.ravel().view(np.uint8), runtime.stream)
    return memory


def _download(runtime: Runtime, memory: Memory, count: int, dtype: DType) -> Values:
    values = np.empty(count, dtype)
    runtime.download(values.view(np.uint8), memory.address, runtime.stream)
    return values


@functools.lru_cache(maxsize=16)
def _pattern(runtime: Runtime, distribution: Distribution, dtype: DType, role: int) -> tuple[Memory, int]:
    """Uploads a distribution's pattern, repeated until it fills a whole number of 16-byte words.

    Returns the device memory and the number of words.
    """
    period = distribution.pattern(dtype, role)
    return _upload(runtime, np.tile(period, 16 // dtype.itemsize)), len(period)


@functools.cache
def _decoder(runtime: Runtime, dtype: DType) -> tuple[int, Memory]:
    """Returns the `Encoding` value and the lookup table with which the reference kernel reads a type.

    The table of a 1-byte or 2-byte type holds the value of every bit pattern. A wider type gets a dummy table.
    """
    if dtype.itemsize > 2:
        return 2 + _WIDE_ENCODINGS.index(dtype.name), _upload(runtime, np.zeros(1))
    with np.errstate(invalid="ignore"):
        table = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype).astype(float)
    return dtype.itemsize - 1, _upload(runtime, table)


class CudaPool(OperandPool):
    """A pool whose copies share one allocation, `pitch` bytes apart. Checking a product downloads only a sample."""

    def __init__(self, runtime: Runtime, view: View) -> None:
        super().__init__(runtime, view)
        self.pitch = round_up(self.byte_count, 256)
        self.copies = self._copies_to_fill(_rotation_bytes(runtime), LONGEST_SERIES)
        self._memory = runtime.allocate(self.copies * self.pitch, runtime.stream)

    def address(self, turn: int) -> int:
        return int(self._memory.address) + turn % self.copies * self.pitch

    @property
    def arrays(self) -> list[Any]:
        return [Array(self.runtime, self._memory, self.address(turn), self.view) for turn in range(self.copies)]

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Exposes the pool to other libraries as a matrix of bytes, with one row for each copy."""
        return {"version": 2, "typestr": "|u1", "shape": (self.copies, self.pitch), "data": (self.address(0), False)}

    def fill(self, distribution: Distribution, role: int) -> None:
        if distribution.is_periodic:
            pattern, words = _pattern(self.runtime, distribution, self.dtype, role)
        else:
            content = distribution.memory(self.view, role)
            pattern, words = _upload(self.runtime, np.resize(content, self.pitch)), self.pitch // 16
        _launch(self.runtime, "repeat", [self.address(0), pattern.address], self.copies * self.pitch // 16, words)

    def poison(self) -> None:
        word = _upload(self.runtime, np.full(16, POISON, np.uint8))
        _launch(self.runtime, "repeat", [self.address(0), word.address], self.pitch // 16, 1)

    def numpy(self) -> Values:
        return self._shaped(_download(self.runtime, self._memory, self.byte_count, dtypes.UINT8))

    def _offsets(self, *indices: Any) -> Values:
        """Returns the byte offsets of the elements at these indices. Missing axes and axes of length 1 broadcast."""
        axes = zip(indices[-len(self.shape) :], self.shape, self.strides, strict=True)
        return np.asarray(sum(index % size * stride for index, size, stride in axes), np.uint64)

    def take(self, positions: Positions) -> Values:
        count, size = len(positions[0]), self.dtype.itemsize
        offsets = _upload(self.runtime, self._offsets(*positions))
        taken = self.runtime.allocate(count * size, self.runtime.stream)
        _launch(self.runtime, "gather", [taken.address, self.address(0), offsets.address], count, size)
        return _download(self.runtime, taken, count, self.dtype)

    def sums(self, b: OperandPool, positions: Positions | None) -> Sums:
        assert isinstance(b, CudaPool) and positions is not None
        runtime, (*batch, rows, columns), k = self.runtime, positions, self.shape[-1]
        # Each sample's sum is split among `stretches` warps, so that no warp adds more than 8192 terms.
        count, stretches = len(rows), math.ceil(k / 8192)
        offsets = _upload(runtime, np.stack([self._offsets(*batch, rows, 0), b._offsets(*batch, 0, columns)]))
        partial = runtime.allocate(count * stretches * _SUMS.itemsize, runtime.stream)
        (a_code, a_table), (b_code, b_table) = _decoder(runtime, self.dtype), _decoder(runtime, b.dtype)
        addresses = [partial.address, offsets.address, self.address(0), b.address(0), a_table.address, b_table.address]
        _launch(runtime, "reference", addresses, a_code, b_code, self.strides[-1], b.strides[-2], count, stretches, k)
        parts = _download(runtime, partial, count * stretches, _SUMS).reshape(count, stretches)
        rank = max(dtypes.rank(self.dtype), dtypes.rank(b.dtype))
        total = (parts["whole"], parts["whole"], parts["complex"].real, parts["complex"])[rank]
        with np.errstate(all="ignore"):
            return Sums(total.sum(axis=1), parts["magnitude"].sum(axis=1), k, (self.dtype, b.dtype))


class GraphClock(Clock):
    """Times replays of a CUDA graph, which leaves out the host's overhead. L2 is flushed before each replay.

    A tiny separator kernel runs before each call, as some other kernel would in a real program, so that no call starts
    while the previous one is finishing. The time that the separators take on their own is subtracted.
    """

    runtime: CudaRuntime
    default_duration = 0.012  # seconds
    longest_series = LONGEST_SERIES

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._scratch = runtime.allocate(_rotation_bytes(runtime), runtime.stream)  # read in order to flush L2
        self._events: list[tuple[Any, Any]] = []
        self._separator_seconds: dict[int, float] = {}  # one separator's time, keyed by the calls in a graph

    def _torch_stream(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context in which PyTorch, if it is using CUDA, launches on the runtime's stream."""
        torch = sys.modules.get("torch")
        if torch is None or not torch.cuda.is_initialized():
            return contextlib.nullcontext()
        return torch.cuda.stream(torch.cuda.ExternalStream(self.runtime.stream, self.runtime.device.index))

    def run(self, work: Work, calls: int = 1) -> None:
        self.runtime.synchronize()  # the caller may have made the inputs on another stream
        with self._torch_stream():
            super().run(work, calls)

    def timer(self, work: Work, calls: int, back_to_back: bool = False) -> Timer:
        if back_to_back:
            return self._graph_timer(work, calls)
        if calls not in self._separator_seconds:
            self.run(self._separator)
            alone = self._graph_timer(self._separator, calls)
            self._separator_seconds[calls] = statistics.median(alone(1) for _ in range(5))

        def after_separator(turn: int) -> None:
            self._separator(turn)
            work(turn)

        both = self._graph_timer(after_separator, calls)
        return lambda repeats: both(repeats) - self._separator_seconds[calls]

    def _separator(self, turn: int) -> None:
        """Launches a kernel that does almost nothing: one thread block, which reads 16 bytes."""
        _launch(self.runtime, "evict", [self._scratch.address], 1, blocks=1)

    def _graph_timer(self, work: Work, calls: int) -> Timer:
        graph = self._capture(work, calls)

        def replay(repeats: int) -> float:
            return self._replay(graph, repeats) / calls

        weakref.finalize(replay, cu.cuGraphExecDestroy, graph).atexit = False
        return replay

    def _capture(self, work: Work, calls: int) -> Any:
        stream = self.runtime.stream
        with self._torch_stream(), self.runtime.context:
            call(cu.cuStreamBeginCapture, stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                for turn in range(calls):
                    work(turn)
            except BaseException:
                cu.cuStreamEndCapture(stream)
                raise
            recording = call(cu.cuStreamEndCapture, stream)
            graph = call(cu.cuGraphInstantiate, recording, 0)
            call(cu.cuGraphDestroy, recording)
            call(cu.cuGraphUpload, graph, stream)
        return graph

    def _replay(self, graph: Any, repeats: int) -> float:
        """Replays a graph `repeats` times, and returns the mean seconds of a replay.

        The kernels that flush L2 also keep the device busy while the host queues the graph.
        """
        stream = self.runtime.stream
        with self.runtime.context:
            while len(self._events) < repeats:
                self._events.append((call(cu.cuEventCreate, 0), call(cu.cuEventCreate, 0)))
            events = self._events[:repeats]
            for start, end in events:
                for _ in range(2):
                    _launch(self.runtime, "evict", [self._scratch.address], _rotation_bytes(self.runtime) // 16)
                call(cu.cuEventRecord, start, stream)
                call(cu.cuGraphLaunch, graph, stream)
                call(cu.cuEventRecord, end, stream)
            call(cu.cuStreamSynchronize, stream)
            return sum(call(cu.cuEventElapsedTime, start, end) for start, end in events) / 1000 / repeats
