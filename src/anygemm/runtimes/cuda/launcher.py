"""Queues one kernel, in as little host time as Python allows."""

import ctypes
import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from anygemm import probing
from anygemm.generators.gpu import CudaDevice, GpuLaunch
from anygemm.runtimes.cuda.arguments import ArgumentBlock
from anygemm.runtimes.cuda.driver import Context, as_argument, call, check, cu, entry_point
from anygemm.runtimes.runtime import Launcher

_STREAM_FIELD = 32  # the offset of hStream in a CUlaunchConfig


def _launch_config(launch: GpuLaunch, grid_x: int, may_start_early: bool) -> Any:
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid_x, *launch.grid[1:]
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.block
    config.sharedMemBytes = launch.shared_memory
    attributes = []
    if launch.cluster > 1:
        cluster = cu.CUlaunchAttribute()
        cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = launch.cluster, 1, 1
        attributes.append(cluster)
    if launch.starts_early and may_start_early:
        early = cu.CUlaunchAttribute()
        early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        attributes.append(early)
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


class _StreamAttribute:
    def __init__(self, config: Any) -> None:
        self._config = config

    value = property(fset=lambda self, stream: setattr(self._config, "hStream", cu.CUstream(stream)))


@functools.cache
def _knows_stream_field() -> bool:
    config = cu.CUlaunchConfig()
    _StreamAttribute(config).value = 0x5EED
    return probing.holds(lambda: ctypes.c_size_t.from_address(config.getPtr() + _STREAM_FIELD).value == 0x5EED)


def _stream_field(config: Any) -> Any:
    """Setting its `value` sets the configuration's stream: in place if it can, which is faster."""
    if _knows_stream_field():
        return ctypes.c_size_t.from_address(config.getPtr() + _STREAM_FIELD)
    return _StreamAttribute(config)


def _resident_blocks(launch: GpuLaunch, function: Any, device: CudaDevice) -> int:
    """How many of the kernel's blocks the device runs at once."""
    if launch.cluster > 1:
        return launch.cluster * call(
            cu.cuOccupancyMaxActiveClusters, function, _launch_config(launch, launch.grid[0], False)
        )
    threads = launch.block[0] * launch.block[1] * launch.block[2]
    return device.cores * call(cu.cuOccupancyMaxActiveBlocksPerMultiprocessor, function, threads, launch.shared_memory)


def launcher(launch: GpuLaunch, function: Any, device: CudaDevice, context: Context) -> Launcher:
    """The device's context must be current."""
    grid_x = launch.grid[0]
    if launch.persistent:
        grid_x = max(launch.cluster, min(grid_x, _resident_blocks(launch, function, device)))
    launch_kernel, get_context = entry_point("cuLaunchKernelEx", may_block=True), entry_point("cuCtxGetCurrent")
    handle, wanted = as_argument(int(function)), context.value
    local = threading.local()

    def new_state(addresses: Sequence[int]) -> tuple[Any, ...]:
        """What one thread rewrites for each launch."""
        config, current = _launch_config(launch, grid_x, device.capability >= 90), ctypes.c_size_t()
        stream_field = _stream_field(config)
        with context:
            block = ArgumentBlock(launch.arguments, addresses)
        arguments = as_argument(config.getPtr()), handle, as_argument(block.table), None
        return block, stream_field, current, ctypes.byref(current), arguments, config

    def enqueue(addresses: Sequence[int], scalars: Sequence[np.generic], stream: int) -> None:
        try:
            block, stream_field, current, to_current, arguments, _ = local.state
        except AttributeError:
            block, stream_field, current, to_current, arguments, _ = local.state = new_state(addresses)
        get_context(to_current)
        if current.value != wanted:
            with context:
                return enqueue(addresses, scalars, stream)
        if scalars or addresses != block.addresses:
            block.update(addresses, scalars)
        stream_field.value = stream
        if status := launch_kernel(*arguments):
            check(status)

    return enqueue
