"""What the Triton kernels need to know about a device."""

from dataclasses import dataclass
from typing import Literal

from anygemm.core.problem import Problem
from anygemm.generators.family import Device
from anygemm.generators.gpu import CudaDevice, GpuDevice
from anygemm.support import dtypes
from anygemm.support.dtypes import DType


@dataclass(frozen=True)
class Target:
    backend: Literal["cuda", "hip", "interpreter"]
    capability: int  # CUDA's compute capability, else 0
    cores: int
    shared_memory: int  # bytes
    warp_size: int
    clock: float  # cycles a second
    bandwidth: float  # bytes a second
    has_tf32: bool = True

    @classmethod
    def of(cls, device: Device) -> "Target":
        if not isinstance(device, GpuDevice):  # the interpreter stands in for a Hopper with very few cores
            return cls("interpreter", 90, 4, 227 * 1024, 32, 2e9, 1e11)
        limits = (device.cores, device.shared_memory, device.warp_size, device.clock, device.bandwidth)
        if isinstance(device, CudaDevice):
            return cls("cuda", device.capability, *limits, has_tf32=device.capability >= 80)
        return cls("hip", 0, *limits, has_tf32=device.architecture == "gfx942")

    def rounds_to_tf32(self, problem: Problem) -> bool:
        return self.has_tf32 and problem.precision == "tf32"

    @property
    def is_hopper_or_later(self) -> bool:
        """Such a device has the tensor memory accelerator, and may start a launch before the one ahead of it ends."""
        return self.capability >= 90

    @property
    def has_tcgen05(self) -> bool:
        """Whether it is a data-centre Blackwell, whose fastest instructions only our Triton kernels reach."""
        return 100 <= self.capability < 120

    def dot_types(self, problem: Problem) -> tuple[DType, DType] | None:
        """The narrowest types in which `tl.dot` takes A and B without loss, or None if it has none."""
        a, b = problem.a.dtype, problem.b.dtype
        if dtypes.is_exact(problem.accumulator):
            fits = problem.accumulator == dtypes.INT32 and {a, b} <= {dtypes.INT8, dtypes.BOOL}
            has_instruction = self.backend != "cuda" or self.capability >= 80
            return (dtypes.INT8, dtypes.INT8) if fits and has_instruction else None
        if problem.batch_invariant and self.backend == "interpreter":
            return None  # its `tl.dot` is NumPy's, whose bits depend on a row's position
        if problem.accumulator == dtypes.FLOAT64:
            return dtypes.FLOAT64, dtypes.FLOAT64
        # The interpreter gets float8 and bfloat16 wrong, and Ada cannot bound the terms of a narrow float8 sum.
        compiled = self.backend != "interpreter"
        if {a, b} <= set(dtypes.FLOAT8S) and self.is_hopper_or_later and compiled:
            return a, b
        wide = {dtype for dtype in (a, b) if dtype.itemsize > 1} or {dtypes.FLOAT16}
        if wide == {dtypes.FLOAT16} or (wide == {dtypes.BFLOAT16} and compiled):
            (common,) = wide
            return common, common
        return dtypes.FLOAT32, dtypes.FLOAT32
