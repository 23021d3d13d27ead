"""A `CudaLauncher` queues one kernel, in as little host time as Python allows.

Hopper and later GPUs have programmatic dependent launch. A kernel *signals early* if it lets the next kernel in its
stream start before it has ended. A kernel *starts early* if it is launched with permission to take up that offer.
"""

import ctypes
import functools
import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from anygemm.generators.gpu import CudaDevice, GpuLaunch
from anygemm.runtimes.cuda.arguments import ArgumentBlock
from anygemm.runtimes.cuda.driver import CONFIG_BYTES, STREAM_FIELD, Context, as_argument, call, check, cu, entry_point
from anygemm.runtimes.cuda.streams import is_capturing, latest_nodes
from anygemm.support import probing


def _launch_config(launch: GpuLaunch, grid_z: int, may_start_early: bool) -> Any:
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = *launch.grid[:2], grid_z
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.block
    config.sharedMemBytes = launch.shared_memory
    attributes = []
    if launch.cluster != (1, 1):
        cluster = cu.CUlaunchAttribute()
        cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = *launch.cluster, 1
        attributes.append(cluster)
    if launch.starts_early and may_start_early:
        early = cu.CUlaunchAttribute()
        early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        attributes.append(early)
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


class _StreamAttribute:
    """Sets a launch configuration's stream through the bindings, when `value` is assigned."""

    def __init__(self, config: Any) -> None:
        self._config = config

    value = property(fset=lambda self, stream: setattr(self._config, "hStream", cu.CUstream(stream)))


@functools.cache
def _knows_stream_field() -> bool:
    """Whether STREAM_FIELD is right for these bindings. The test sets an arbitrary stream and looks for it there."""
    config = cu.CUlaunchConfig()
    _StreamAttribute(config).value = 0x5EED
    return probing.holds(lambda: ctypes.c_size_t.from_address(config.getPtr() + STREAM_FIELD).value == 0x5EED)


def _stream_field(config: Any) -> Any:
    """Returns an object whose `value` sets the configuration's stream: directly in memory if possible, for speed."""
    if _knows_stream_field():
        return ctypes.c_size_t.from_address(config.getPtr() + STREAM_FIELD)
    return _StreamAttribute(config)


def _resident_blocks(launch: GpuLaunch, function: Any, device: CudaDevice) -> int:
    """Returns how many of the kernel's thread blocks the device runs at once."""
    if launch.cluster != (1, 1):
        return math.prod(launch.cluster) * call(
            cu.cuOccupancyMaxActiveClusters, function, _launch_config(launch, 1, False)
        )
    threads = launch.block[0] * launch.block[1] * launch.block[2]
    return device.cores * call(cu.cuOccupancyMaxActiveBlocksPerMultiprocessor, function, threads, launch.shared_memory)


class _Signalling(threading.local):
    # What `latest_nodes` returned just after this thread last captured a kernel that signals early. While it returns
    # the same, that kernel is still the last in the graph.
    nodes: tuple[int, ...] = ()


_signalling = _Signalling()


class CudaLauncher:
    def __init__(self, launch: GpuLaunch, function: Any, device: CudaDevice, context: Context) -> None:
        """Prepares the launch. The device's context must be current."""
        *layer, grid_z = launch.grid
        if launch.persistent:
            grid_z = max(1, min(grid_z, _resident_blocks(launch, function, device) // math.prod(layer)))
        self._new_config = functools.partial(_launch_config, launch, grid_z, device.capability >= 90)
        self._arguments, self._function, self._context = launch.arguments, int(function), context
        self._launch_kernel = entry_point("cuLaunchKernelEx", may_block=True)
        self._get_context = entry_point("cuCtxGetCurrent")
        self._signals_early = device.capability >= 90 and (launch.starts_early or launch.signals_early)
        self._waiting_config = functools.partial(_launch_config, launch, grid_z, False)  # never starts early
        self._local = threading.local()
        self._latest: ArgumentBlock | None = None  # the newest of the threads' blocks, which `native` copies

    def _new_state(self, addresses: Sequence[int]) -> tuple[Any, ...]:
        """Returns one thread's own argument block and launch configuration, which it rewrites for each launch."""
        config, current = self._new_config(), ctypes.c_size_t()
        with self._context:
            block = ArgumentBlock(self._arguments, addresses)
        self._latest = block
        arguments = as_argument(config.getPtr()), as_argument(self._function), as_argument(block.table), None
        return block, _stream_field(config), current, ctypes.byref(current), arguments, config

    def __call__(self, addresses: Sequence[int], scalars: Sequence[np.generic], stream: int) -> None:
        try:
            block, stream_field, current, to_current, arguments, _ = self._local.state
        except AttributeError:
            block, stream_field, current, to_current, arguments, _ = self._local.state = self._new_state(addresses)
        self._get_context(to_current)
        if current.value != self._context.value:
            with self._context:
                return self(addresses, scalars, stream)
        if scalars or addresses != block.addresses:
            block.update(addresses, scalars)
        stream_field.value = stream
        if self._signals_early and is_capturing(stream):
            self._add_to_graph(arguments, stream)
        elif status := self._launch_kernel(*arguments):
            check(status)

    def _add_to_graph(self, arguments: tuple[Any, ...], stream: int) -> None:
        """Launches into a graph's capture, starting early only if the previous node is our kernel and signals early.

        In a graph, permission to start early gains time after such a kernel, but costs 0.3 us after any other.
        """
        if _signalling.nodes != latest_nodes(stream):
            config = self._waiting_config()
            config.hStream = cu.CUstream(stream)
            arguments = as_argument(config.getPtr()), *arguments[1:]
        check(self._launch_kernel(*arguments))
        _signalling.nodes = latest_nodes(stream)

    def native(self) -> bytes | None:
        """Returns a record from which generated host code can make this launch: see `runtimes.cuda.native`.

        The record is valid for as long as the launcher lives. The result is None until the launcher has been called
        once, and for a launch that the generated code cannot make.
        """
        if not (self._latest and _knows_stream_field()):
            return None
        from anygemm.runtimes.cuda.native import native_launch

        config = ctypes.string_at(self._shared_config.getPtr(), CONFIG_BYTES)
        return native_launch(self._context.value, self._function, config, self._latest)

    @functools.cached_property
    def _shared_config(self) -> Any:
        """The configuration that `native` copies. It is kept because the copy points to its attributes."""
        return self._new_config()
