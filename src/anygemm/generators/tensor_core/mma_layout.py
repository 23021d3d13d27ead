"""What a configuration of the mma.sync kernel comes to in warps, registers and shared memory."""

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

# Each tile's part for one warp, with sums of four bytes.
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
_FEW_STEPS = 4


@dataclass(frozen=True)
class MmaConfig:
    tile_m: int
    tile_n: int
    stages: int
    split_k: int = 1  # parts of K whose sums go to a workspace, for a second launch to add up
    realign: bool = False  # first copies the operands that cannot be read 16 bytes at a time


def is_turing(capability: int) -> bool:
    """Whether the GPU has the first tensor cores that `mma.sync` reaches well, with no cp.async to feed them."""
    return capability < 80


def mma_arithmetic(problem: Problem, capability: int) -> TensorArithmetic | None:
    arithmetic = arithmetic_of(problem)
    if arithmetic and arithmetic.split:
        arithmetic = TensorArithmetic(dtypes.FLOAT32, dtypes.FLOAT32, dtypes.FLOAT64)
    # The data-centre GPUs accept mma.sync on float8 too, but run it as float16.
    if arithmetic and arithmetic.a in dtypes.FLOAT8S and not (capability == 89 or capability >= 120):
        arithmetic = TensorArithmetic(dtypes.FLOAT16, dtypes.FLOAT16, dtypes.FLOAT32)
    if arithmetic and is_turing(capability) and arithmetic.a != dtypes.FLOAT16 and arithmetic.sum != dtypes.INT32:
        return None
    return arithmetic


def tiles_for(arithmetic: TensorArithmetic) -> list[tuple[int, int]]:
    """No block has registers for more than 64 KiB of sums, with their fragments."""
    return [tile for tile in _WARP_TILES if math.prod(tile) * arithmetic.sum.itemsize <= 64 << 10]


class MmaInputs(NamedTuple):
    arithmetic: TensorArithmetic
    a: TensorOperand
    b: TensorOperand


@per_problem
def mma_inputs(problem: Problem, capability: int, in_place: bool) -> MmaInputs:
    arithmetic = mma_arithmetic(problem, capability)
    assert arithmetic is not None
    is_wide = arithmetic.a.itemsize > 1
    return MmaInputs(arithmetic, *operands_of(problem, arithmetic, (is_wide, is_wide), is_wide and in_place))


class MmaLayout:
    """Mirrors the constants of `cuda/mma.cu`."""

    def __init__(self, device: CudaDevice, problem: Problem, config: MmaConfig) -> None:
        self.problem, self.config, tile = problem, config, (config.tile_m, config.tile_n)
        # The largest tiles have no registers for the many addresses of small chunks.
        in_place = not config.realign and (tile[0] <= 64 or bool(problem.a.scatter or problem.b.scatter))
        self.arithmetic, self.a, self.b = arithmetic, a, b = mma_inputs(problem, device.capability, in_place)
        self.is_turing = is_turing(device.capability)
        self.sums_steps_apart = arithmetic.a in dtypes.FLOAT8S
        self.parts = 2 if arithmetic.sum.kind == "c" else 1
        self.is_shallow = arithmetic.steps(problem.k) <= _FEW_STEPS  # so that skipping what lies past K repays a branch
        # A complex sum's cross terms are added in another order on each side of the diagonal.
        mirrors = problem.is_symmetric and (self.parts == 2 or is_worth_halving(problem, *tile))
        self.jobs = Jobs(problem, *tile, config.split_k, mirrors=mirrors)

        rows, columns = _WARP_TILES[tile]
        if self.parts == 2:  # a fragment of A takes several instructions to assemble, and one of B none
            rows, columns = 16, min(rows * columns // 16, 32)
        elif arithmetic.is_double:
            rows = min(rows, 32)
        elif arithmetic.a.itemsize != 2 or problem.groups or problem.is_scattered or problem.b.coded or self.is_turing:
            columns = min(columns, 32)  # these need more registers than the widest part leaves
        self.warp_m, self.warp_n, self.warps = rows, columns, math.prod(tile) // (rows * columns)
        patch_bytes = self.warps * 16 * (columns + 2) * arithmetic.sum.itemsize  # they take over the stages
        self.shared_memory = max(config.stages * sum(tile) * STEP_BYTES, patch_bytes)

        fragments = (rows * self.parts + columns) // 2 * (1 + arithmetic.is_double)
        # A chunk of two bytes takes a whole register, and is too small for cp.async.
        chunks = [(lines, each.chunk) for lines, each in zip(tile, (a, b), strict=True)]
        held = sum(lines * (2 if chunk < 4 else self.is_turing) for lines, chunk in chunks) // self.warps
        has_more_addresses = bool(
            problem.operands or problem.groups or problem.is_scattered or min(a.chunk, b.chunk) < 16
        )
        registers = (1 + self.sums_steps_apart) * rows * columns * arithmetic.sum.itemsize // 128 + fragments + held
        in_quarters = arithmetic.is_double and device.capability > 90  # its instruction is then four smaller ones
        registers += 16 + 24 * (self.parts + has_more_addresses + in_quarters)
        registers += 32 * bool(problem.b.coded)
        # Each chunk of a scattered operand has an address of its own.
        scattered = [(lines, each) for lines, each in zip(tile, (a, b), strict=True) if each.lines.scatter]
        registers += sum(4 * lines * STEP_BYTES // (each.chunk * 32 * self.warps) for lines, each in scattered)
        is_narrow = (tile[0] > 64 and min(a.chunk, b.chunk) < 16) or registers > 255
        self.is_readable = not scattered or not (is_narrow or any(each.staged for _, each in scattered))
        by_memory = device.shared_memory_per_core // (self.shared_memory + 1024)
        self.resident_blocks = max(1, min(by_memory, 2048 // (self.warps * registers), 4))
