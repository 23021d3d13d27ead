"""Queues one kernel, in as little host time as Python allows."""

import ctypes
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from anygemm.kernels.gpu import CudaDevice, Launch
from anygemm.runtimes.cuda.arguments import ArgumentBlock
from anygemm.runtimes.cuda.driver import Context, call, check, cu, entry_point

_STREAM_FIELD = 32  # the offset of hStream in a CUlaunchConfig


def _launch_config(step: Launch, grid_x: int, may_start_early: bool) -> Any:
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid_x, *step.grid[1:]
    config.blockDimX, config.blockDimY, config.blockDimZ = step.block
    config.sharedMemBytes = step.shared_memory
    attributes = []
    if step.cluster > 1:
        cluster = cu.CUlaunchAttribute()
        cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = step.cluster, 1, 1
        attributes.append(cluster)
    if step.starts_early and may_start_early:
        early = cu.CUlaunchAttribute()
        early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        attributes.append(early)
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def _resident_blocks(step: Launch, function: Any, device: CudaDevice) -> int:
    """How many of the kernel's blocks the device runs at once."""
    if step.cluster > 1:
        return step.cluster * call(cu.cuOccupancyMaxActiveClusters, function, _launch_config(step, step.grid[0], False))
    threads = step.block[0] * step.block[1] * step.block[2]
    return device.cores * call(cu.cuOccupancyMaxActiveBlocksPerMultiprocessor, function, threads, step.shared_memory)


class KernelLauncher:
    def __init__(self, step: Launch, function: Any, device: CudaDevice, context: Context) -> None:
        self._step, self._function, self._context = step, int(function), context
        self._may_start_early = device.capability >= 90
        self._grid_x = step.grid[0]
        if step.persistent:
            self._grid_x = max(step.cluster, min(self._grid_x, _resident_blocks(step, function, device)))
        self._launch = entry_point("cuLaunchKernelEx", *[ctypes.c_size_t] * 4)
        self._local = threading.local()

    def launch(self, addresses: Sequence[int], scalars: Sequence[np.generic], stream: int) -> None:
        if not self._context.is_current():
            with self._context:
                return self.launch(addresses, scalars, stream)
        try:
            block, config_address, stream_field, _ = self._local.state
        except AttributeError:
            block, config_address, stream_field, _ = self._local.state = self._new_state(addresses)
        block.update(addresses, scalars)
        stream_field.value = stream
        if status := self._launch(config_address, self._function, block.table, 0):
            check(status)

    def _new_state(self, addresses: Sequence[int]) -> tuple[ArgumentBlock, int, ctypes.c_size_t, Any]:
        config = _launch_config(self._step, self._grid_x, self._may_start_early)
        stream_field = ctypes.c_size_t.from_address(config.getPtr() + _STREAM_FIELD)
        return ArgumentBlock(self._step.arguments, addresses), config.getPtr(), stream_field, config
