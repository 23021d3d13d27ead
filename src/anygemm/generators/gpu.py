"""GPU generators and GPU runtimes communicate through these types.

A runtime describes its device's limits with a `GpuDevice`. A generator returns a `GpuLaunch`, whose arguments are
placeholders that the runtime fills in for each call. A *workgroup* is what CUDA calls a thread block.
"""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from anygemm.core.matrix import Matrix
from anygemm.generators.family import Device
from anygemm.support.dtypes import DType


@dataclass(frozen=True, kw_only=True)
class GpuDevice(Device):
    memory: int  # the bytes of device memory
    shared_memory: int  # the most bytes of shared memory that one workgroup may use
    max_threads: int  # the most threads in one workgroup
    max_grid: tuple[int, int, int]  # the most workgroups along each dimension of a grid
    warp_size: int
    clock: float  # in cycles per second. Like `bandwidth`, it is an estimate if the driver does not report it.
    transaction_bytes: int = 32  # one sector of an L2 cache line
    launch_seconds: float = 4e-6  # the host's time to queue a launch, and about the least that a kernel takes
    registers: int = 255  # the 32-bit registers that a thread can use at full speed
    emulated: bool = False  # whether the "GPU" is really a driver that runs kernels on the CPU
    max_binding: int | None = None  # the most bytes of one buffer that a launch may reach
    max_bindings: int | None = None  # the most buffers in one launch
    # The driver silently ends a thread's loops after this many iterations, counted over all of its loops together.
    max_loop_trips: int | None = None


def registers_of(vendor_id: int) -> int:
    """Returns the registers that a thread can use at full speed, given the PCI ID of the GPU's maker.

    Neither OpenCL nor WebGPU reports this. NVIDIA (0x10DE) allows 255, and 160 is used for all other makers.
    """
    return 255 if vendor_id == 0x10DE else 160


@dataclass(frozen=True, kw_only=True)
class CudaDevice(GpuDevice):
    capability: int  # 90 for compute capability 9.0
    shared_memory_per_core: int  # the bytes of shared memory in one SM
    l2_cache: int  # the size of L2, in bytes
    float64_ratio: int = 2  # the throughput of float32 divided by that of float64
    has_memory_pools: bool = True  # whether the device has stream-ordered allocation, which many virtual GPUs lack

    @property
    def has_quick_int8(self) -> bool:
        return self.capability >= 80

    @property
    def has_quick_common_bits(self) -> bool:
        return 80 <= self.capability < 100  # see `mma_arithmetic`


@dataclass(frozen=True)
class Pointer:
    """A kernel argument that is the address in `slot`, plus `offset` bytes."""

    slot: int
    offset: int = 0
    # Only WebGPU needs these two, because it binds ranges of buffers and has no pointers.
    span: tuple[int, int] = (0, 0)  # the bytes that the kernel reaches, as a half-open range around the address
    written: bool = False  # whether the kernel writes to those bytes

    @classmethod
    def to(cls, matrix: Matrix) -> "Pointer":
        return cls(matrix.slot, matrix.offset)


@dataclass(frozen=True)
class Scalar:
    """A kernel argument that is one of the epilogue's scalars, such as alpha, whose value comes with each call."""

    index: int
    dtype: DType


@dataclass(frozen=True)
class TensorMap:
    """A kernel argument that is a TMA descriptor, passed by value.

    The contiguous axis comes first in each tuple. Elements that are read out of bounds are 0.
    """

    base: Pointer
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, for every axis but the first
    box: tuple[int, ...]  # the shape of the tile that one TMA instruction copies
    swizzle: int  # the width of the swizzle in shared memory: 0 (none), 32, 64 or 128 bytes
    l2_promotion: int = 128  # the size of the requests that fill L2: 0 (no promotion), 64, 128 or 256 bytes
    rounds_to_tf32: bool = False  # whether the copy rounds float32 to TF32. wgmma alone would truncate.


# A NumPy scalar is passed unchanged. A tuple is passed as one struct of its items, laid out as in C.
Argument: TypeAlias = "Pointer | Scalar | TensorMap | np.generic | tuple[Argument, ...]"


@dataclass(frozen=True, kw_only=True)
class GpuLaunch:
    """A `Launch` on a GPU: the kernel's source, its grid and its arguments."""

    summary: str
    source: str  # the complete source, which includes no other file
    entry: str  # the kernel's unmangled name
    grid: tuple[int, int, int]  # the workgroups along each dimension
    block: tuple[int, int, int]  # the threads of a workgroup along each dimension
    arguments: tuple[Argument, ...]
    # The remaining fields are for CUDA only.
    shared_memory: int = 0  # the bytes of dynamic shared memory
    cluster: tuple[int, int] = (1, 1)  # the thread blocks in a cluster, along x and y
    # Whether the kernel loops over its work in steps of the grid's z. The runtime may then reduce z to the number of
    # blocks that can be resident at once.
    persistent: bool = False
    # Whether the launch may start before the previous launch ends (programmatic dependent launch). The kernel must then
    # run griddepcontrol.wait itself.
    starts_early: bool = False
    # Whether the kernel lets the next launch start before this one ends. `starts_early` implies this.
    signals_early: bool = False
