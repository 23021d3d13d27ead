"""Defines a configuration of the mma.sync kernel, and derives its warps, registers and shared memory."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from anygemm.core.problem import Problem
from anygemm.generators.gpu import CudaDevice
from anygemm.generators.tensor_core.operands import (
    STEP_BYTES,
    TensorArithmetic,
    TensorOperand,
    arithmetic_of,
    operands_of,
    per_problem,
)
from anygemm.generators.tensor_core.schedule import Jobs, is_worth_halving
from anygemm.support import dtypes

# Each thread block tile, with the tile that one of its warps computes if the sums have four bytes.
_WARP_TILES = {
    (16, 64): (16, 16),
    (64, 16): (16, 16),
    (32, 32): (16, 16),
    (64, 32): (16, 32),
    (32, 64): (32, 16),
    (64, 64): (32, 32),
    (128, 64): (64, 32),
    (128, 128): (64, 64),
}
_FEW_STEPS = 4  # empirical: up to this many steps, skipping the instructions past the end of K repays a branch


@dataclass(frozen=True)
class MmaConfig:
    tile_m: int
    tile_n: int
    stages: int
    split_k: int = 1  # the slices of K, whose partial sums go to the workspace for a second launch to add up
    realign: bool = False  # whether to copy first any operand that cannot be read 16 bytes at a time


def is_turing(capability: int) -> bool:
    """Whether the GPU is a Turing (7.5). It lacks cp.async, and runs this kernel for float16 and bytes only."""
    return capability < 80


def mma_arithmetic(problem: Problem, capability: int) -> TensorArithmetic | None:
    """Returns the types in which this kernel computes the problem on such a GPU, or None if it cannot."""
    arithmetic = arithmetic_of(problem)
    # This kernel has no split product, so it multiplies float32 exactly, on the float64 tensor cores.
    if arithmetic and arithmetic.split:
        arithmetic = TensorArithmetic(dtypes.FLOAT32, dtypes.FLOAT32, dtypes.FLOAT64)
    # The data-centre GPUs accept mma.sync on float8 too, but run it as float16.
    if arithmetic and arithmetic.a in dtypes.FLOAT8S and not (capability == 89 or capability >= 120):
        arithmetic = TensorArithmetic(dtypes.FLOAT16, dtypes.FLOAT16, dtypes.FLOAT32)
    # Turing has no AND of bits, and from Blackwell on it is emulated.
    if arithmetic and arithmetic.has_bits and not 80 <= capability < 100:
        return None
    if arithmetic and is_turing(capability) and arithmetic.a != dtypes.FLOAT16 and arithmetic.sum != dtypes.INT32:
        return None
    return arithmetic


def tiles_for(arithmetic: TensorArithmetic) -> list[tuple[int, int]]:
    """Returns the tiles whose sums take at most 64 KiB. No thread block has registers for more beside its fragments."""
    return [tile for tile in _WARP_TILES if math.prod(tile) * arithmetic.sum.itemsize <= 64 << 10]


class MmaInputs(NamedTuple):
    arithmetic: TensorArithmetic
    a: TensorOperand
    b: TensorOperand


@per_problem
def mma_inputs(problem: Problem, capability: int, in_place: bool) -> MmaInputs:
    """Decides how the kernel reads A and B. If `in_place`, unaligned operands are read in small chunks, not copied."""
    arithmetic = mma_arithmetic(problem, capability)
    assert arithmetic is not None
    # The kernel reads one-byte types only if they are K-major and aligned.
    is_wide = arithmetic.a.itemsize > 1
    return MmaInputs(arithmetic, *operands_of(problem, arithmetic, (is_wide, is_wide), is_wide and in_place))


class MmaLayout:
    """The sizes that follow from a problem and a configuration. They must agree with those in `cuda/mma.cu`."""

    def __init__(self, device: CudaDevice, problem: Problem, config: MmaConfig) -> None:
        self.problem, self.config, tile = problem, config, (config.tile_m, config.tile_n)
        # The largest tiles have no registers to spare for the many addresses of small chunks. A scattered operand,
        # though, can only be read in place.
        in_place = not config.realign and (tile[0] <= 64 or bool(problem.a.scatter or problem.b.scatter))
        self.arithmetic, self.a, self.b = arithmetic, a, b = mma_inputs(problem, device.capability, in_place)
        self.is_turing = is_turing(device.capability)
        # Tensor cores keep few bits of a sum of float8 products, so each step is summed in a second set of registers.
        self.sums_steps_apart = arithmetic.a in dtypes.FLOAT8S
        self.parts = 2 if arithmetic.sum.kind == "c" else 1  # the real numbers in one element
        self.is_shallow = arithmetic.steps(problem.k) <= _FEW_STEPS
        # A complex sum's cross terms are added in a different order on each side of the diagonal, so only mirroring
        # makes that result exactly symmetric.
        mirrors = problem.is_symmetric and (self.parts == 2 or is_worth_halving(problem, *tile))
        self.jobs = Jobs(problem, *tile, config.split_k, mirrors=mirrors)

        rows, columns = _WARP_TILES[tile]
        if self.parts == 2:
            # A complex fragment of A takes several instructions to assemble and one of B takes none, so the warp tile
            # is short and wide.
            rows, columns = 16, min(rows * columns // 16, 32)
        elif arithmetic.is_double:
            rows = min(rows, 32)
        elif arithmetic.a.itemsize != 2 or problem.ends or problem.is_scattered or problem.b.coded or self.is_turing:
            columns = min(columns, 32)  # these cases need more registers than a warp tile of 64 columns leaves
        self.warp_m, self.warp_n, self.warps = rows, columns, math.prod(tile) // (rows * columns)
        # Each warp stores through a patch of 16 padded rows, which reuses the stages' memory after the last step.
        patch_bytes = self.warps * 16 * (columns + 2) * arithmetic.sum.itemsize
        self.shared_memory = max(config.stages * sum(tile) * STEP_BYTES, patch_bytes)

        # The rest estimates a thread's registers, to find how many thread blocks fit on an SM. There are two sets of
        # fragments, each with 4 registers for 16 lines, or 8 in float64.
        fragments = (rows * self.parts + columns) // 2 * (1 + arithmetic.is_double)
        # Chunks that cp.async cannot copy are held in registers: all of Turing's, and those of two bytes, which take a
        # whole register each.
        chunks = [(lines, each.chunk) for lines, each in zip(tile, (a, b), strict=True)]
        held = sum(lines * (2 if chunk < 4 else self.is_turing) for lines, chunk in chunks) // self.warps
        has_more_addresses = bool(
            problem.operands or problem.ends or problem.is_scattered or min(a.chunk, b.chunk) < 16
        )
        # One register in each of a warp's 32 lanes holds 128 bytes of sums.
        registers = (1 + self.sums_steps_apart) * rows * columns * arithmetic.sum.itemsize // 128 + fragments + held
        # After Hopper, the float64 instruction runs as four smaller ones.
        in_quarters = arithmetic.is_double and device.capability > 90
        # These allowances for addresses, counters and the decoding of quantised weights are empirical.
        registers += 16 + 24 * (self.parts + has_more_addresses + in_quarters)
        registers += 32 * bool(problem.b.coded)
        # Each chunk of a scattered operand has an address of its own, for which 4 registers are allowed.
        scattered = [(lines, each) for lines, each in zip(tile, (a, b), strict=True) if each.lines.scatter]
        registers += sum(4 * lines * STEP_BYTES // (each.chunk * 32 * self.warps) for lines, each in scattered)
        lacks_registers = (tile[0] > 64 and min(a.chunk, b.chunk) < 16) or registers > 255
        # A scattered operand must be read in place, so this is false if it needs a copy or too many registers.
        self.is_readable = not scattered or not (lacks_registers or any(each.staged for _, each in scattered))
        # The driver keeps 1024 bytes of shared memory for each thread block. An SM has 2048 registers for each lane.
        by_memory = device.shared_memory_per_core // (self.shared_memory + 1024)
        self.resident_blocks = max(1, min(by_memory, 2048 // (self.warps * registers), 4))
