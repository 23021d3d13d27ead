"""What GPU generators and GPU runtimes tell each other: a device's limits one way, launches the other."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from anygemm.core.matrix import Matrix
from anygemm.generators.family import Device
from anygemm.support.dtypes import DType


@dataclass(frozen=True, kw_only=True)
class GpuDevice(Device):
    memory: int  # bytes
    shared_memory: int  # the most bytes that one workgroup may use
    max_threads: int  # in one workgroup
    max_grid: tuple[int, int, int]  # workgroups along each dimension
    warp_size: int
    clock: float  # cycles a second. Like `bandwidth`, it is an estimate where the driver does not say.
    transaction_bytes: int = 32  # a sector of L2
    launch_seconds: float = 4e-6  # the host's time to queue a launch, and about the least that a kernel takes
    registers: int = 255  # 32-bit ones that a thread can use at full speed
    emulated: bool = False  # the "GPU" is a driver that runs kernels on the CPU
    max_binding: int | None = None  # the most bytes of one buffer that a launch may reach
    max_bindings: int | None = None  # buffers in one launch
    max_loop_trips: int | None = None  # the driver silently ends a thread's loops after this many, all counted together


def registers_of(vendor_id: int) -> int:
    """No portable interface tells. NVIDIA's threads have 255; this many suit the others."""
    return 255 if vendor_id == 0x10DE else 160


@dataclass(frozen=True, kw_only=True)
class CudaDevice(GpuDevice):
    capability: int  # 90 for compute capability 9.0
    shared_memory_per_core: int
    l2_cache: int  # bytes
    float64_ratio: int = 2  # how many times as fast as float64 its float32 is
    has_memory_pools: bool = True  # many virtual GPUs lack stream-ordered allocation

    @property
    def has_quick_int8(self) -> bool:
        return self.capability >= 80


@dataclass(frozen=True)
class Pointer:
    """The address that a launch is given for `slot`, plus `offset` bytes."""

    slot: int
    offset: int = 0
    # WebGPU only, which binds ranges:
    span: tuple[int, int] = (0, 0)  # the bytes reached, around the address
    written: bool = False

    @classmethod
    def to(cls, matrix: Matrix) -> "Pointer":
        return cls(matrix.slot, matrix.offset)


@dataclass(frozen=True)
class Scalar:
    """One of the epilogue's run-time scalars."""

    index: int
    dtype: DType


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor, passed by value. Axes run from the contiguous one outwards; reads out of bounds give 0."""

    base: Pointer
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, for every axis but the first
    box: tuple[int, ...]
    swizzle: int  # 0, 32, 64 or 128 bytes
    l2_promotion: int = 128  # 0, 64, 128 or 256 bytes
    rounds_to_tf32: bool = False  # float32 elements are rounded as they are copied; wgmma alone would truncate them


# A NumPy scalar is passed as it is. A tuple is one struct of its items, laid out as C would.
Argument: TypeAlias = "Pointer | Scalar | TensorMap | np.generic | tuple[Argument, ...]"


@dataclass(frozen=True, kw_only=True)
class GpuLaunch:
    summary: str
    source: str  # complete: it includes no file
    entry: str  # the kernel's unmangled name
    grid: tuple[int, int, int]  # in workgroups
    block: tuple[int, int, int]
    arguments: tuple[Argument, ...]
    # CUDA only:
    shared_memory: int = 0  # dynamic, in bytes
    cluster: tuple[int, int] = (1, 1)  # blocks to a cluster, along x and y
    persistent: bool = False  # the kernel strides by its grid's z, so the runtime may cut z to what fits at once
    starts_early: bool = False  # may start before the launch ahead of it ends; it runs griddepcontrol.wait itself
    signals_early: bool = False  # lets the next launch start before it ends. One that starts early does so too.
