"""A `Target` holds what the Triton kernels need to know about a device."""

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
    capability: int  # CUDA's compute capability, such as 90 for 9.0; 0 on an AMD GPU
    cores: int
    shared_memory: int  # the most bytes that one program may use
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
        """Whether the device has TMA, and can start a launch before the previous one ends."""
        return self.capability >= 90

    @property
    def has_tcgen05(self) -> bool:
        """Whether the device is a data-centre Blackwell. Of our kernels, only Triton's use its tcgen05 instructions."""
        return 100 <= self.capability < 120

    def dot_types(self, problem: Problem) -> tuple[DType, DType] | None:
        """Returns the narrowest types in which `tl.dot` takes A and B without loss, or None if it cannot be used."""
        a, b = problem.a.dtype, problem.b.dtype
        if dtypes.is_exact(problem.accumulator):
            fits = problem.accumulator == dtypes.INT32 and {a, b} <= {dtypes.INT8, dtypes.BOOL}
            has_instruction = self.backend != "cuda" or self.capability >= 80
            return (dtypes.INT8, dtypes.INT8) if fits and has_instruction else None
        if problem.batch_invariant and self.backend == "interpreter":
            return None  # the interpreter's `tl.dot` is NumPy's product, whose rounding depends on a row's position
        if problem.accumulator == dtypes.FLOAT64:
            return dtypes.FLOAT64, dtypes.FLOAT64
        # The interpreter gets float8 and bfloat16 wrong, so there they are widened. Ada has float8 tensor cores, but
        # cannot limit how many terms they sum in reduced precision, so float8 is widened there too.
        compiled = self.backend != "interpreter"
        if {a, b} <= set(dtypes.FLOAT8S) and self.is_hopper_or_later and compiled:
            return a, b
        # An 8-bit operand takes the other operand's type, or float16 if both are 8 bits wide.
        wide = {dtype for dtype in (a, b) if dtype.itemsize > 1} or {dtypes.FLOAT16}
        if wide == {dtypes.FLOAT16} or (wide == {dtypes.BFLOAT16} and compiled):
            (common,) = wide
            return common, common
        return dtypes.FLOAT32, dtypes.FLOAT32
