"""What a configuration of the Hopper kernel comes to in threads, registers and shared memory."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from anygemm.core import rewrite
from anygemm.core.encoding import BLOCK, LINES
from anygemm.core.problem import Problem
from anygemm.generators.gpu import CudaDevice
from anygemm.generators.tensor_core.codes import is_decoded_in_halves
from anygemm.generators.tensor_core.operands import (
    STEP_BYTES,
    TensorArithmetic,
    TensorOperand,
    arithmetic_of,
    operands_of,
    per_problem,
)
from anygemm.generators.tensor_core.results import access_bytes
from anygemm.generators.tensor_core.schedule import Jobs, is_bound_by_stores, is_worth_halving
from anygemm.support import dtypes
from anygemm.support.sizes import ceil_div, power_of_two_above, round_up

BARRIER_BYTES = 1024
RESERVED_BYTES = 1024  # the shared memory that the driver keeps for itself in each thread block
TILE_HEIGHTS = (64, 128, 192)
MAX_STAGES = 32
MAX_CLUSTER = 8
_BOOKKEEPING_REGISTERS = 32  # what a consumer needs beside its sums and its epilogue
_DECODING_REGISTERS = 40
_FOLDING_COST = 3  # simple operations, for each word of a record


@dataclass(frozen=True)
class WgmmaConfig:
    tile_m: int
    tile_n: int
    stages: int
    cluster_m: int = 1  # blocks, one above another, that share their loads of B
    cluster_n: int = 1  # blocks, side by side, that share their loads of A
    cluster_k: int = 1  # blocks that divide K, and add up their sums through shared memory
    split_k: int = 1  # parts of K whose sums go to a workspace, for a second launch to add up
    swap: bool = False  # computes B.T @ A.T, to which the other parameters then refer
    tail: bool = False  # leaves what would be a thin last wave to a second launch, with smaller tiles
    alternate: bool = False  # each warpgroup takes whole tiles, and runs its epilogue while the other multiplies
    whole_rows: bool = False  # the warps store each row of a tile at once, in place of TMA's patches

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n * self.cluster_k


class Inputs(NamedTuple):
    """A problem as the kernel sees it, with its operands swapped or not."""

    problem: Problem
    arithmetic: TensorArithmetic
    a: TensorOperand
    b: TensorOperand
    stores_by_tma: bool
    epilogue_cost: int  # in simple operations for each result; 0 if it is trivial

    @property
    def staging_bytes(self) -> int:
        return self.a.staging_bytes + self.b.staging_bytes


def share_of(device: CudaDevice, blocks: int) -> int:
    """The shared memory for each of so many blocks on one multiprocessor."""
    return device.shared_memory_per_core // blocks - RESERVED_BYTES


@per_problem
def inputs_of(problem: Problem, swap: bool) -> Inputs:
    out = problem.out
    stores_by_tma = access_bytes(out) == 16 and all(0 <= stride < 2**40 for stride in out.strides)
    problem = rewrite.transposed(problem) if swap else problem
    arithmetic = arithmetic_of(problem)
    assert arithmetic is not None
    halves = arithmetic.a.itemsize == 2
    if problem.a.coded:
        arithmetic = arithmetic._replace(step_bytes=BLOCK * arithmetic.a.itemsize)
    a, b = operands_of(problem, arithmetic, transposes=(halves or arithmetic.is_tf32, halves and not problem.a.coded))
    if swap:
        a, b = replace(a, name="B"), replace(b, name="A")
    cost = 0
    if problem.operands or len(problem.epilogue.nodes) > 4:
        cost = len(problem.epilogue.nodes) + 2 + 16 * sum(all(each.strides[2:]) for each in problem.operands)
    if out.reduction:
        cost += _FOLDING_COST * out.reduction.words
    return Inputs(problem, arithmetic, a, b, stores_by_tma, cost)


def tile_widths(inputs: Inputs, tile_m: int) -> range:
    """The values of tile_n that wgmma takes, up to the widest whose sums may fit in a warpgroup's registers."""
    arithmetic = inputs.arithmetic
    unit = 8 if arithmetic.a.itemsize > 1 and not arithmetic.split else 16
    widest = 200 if tile_m > 128 else 256
    if arithmetic.split:
        widest = 80 if tile_m > 128 else 128
    elif arithmetic.a in dtypes.FLOAT8S and tile_m > 128:
        widest = 160
    return range(unit, widest + 1, unit)


def may_alternate(inputs: Inputs) -> bool:
    """Whether the loop over K is the plain one, and the same length for every tile."""
    arithmetic = inputs.arithmetic
    is_plain = arithmetic.sum == dtypes.INT32 or (arithmetic.a.itemsize == 2 and not arithmetic.split)
    return is_plain and not (inputs.problem.groups or inputs.problem.a.coded)


def layout_of(problem: Problem, config: WgmmaConfig) -> "Layout":
    return Layout(config, inputs_of(problem, config.swap))


class Layout:
    """Mirrors the constants of `cuda/wgmma_pipeline.cuh` and `cuda/wgmma_store.cuh`."""

    def __init__(self, config: WgmmaConfig, inputs: Inputs) -> None:
        self.config, self.inputs = config, inputs
        problem, arithmetic, a, b, _, epilogue_cost = inputs
        tile_m, tile_n = config.tile_m, config.tile_n
        out_bytes = problem.out.dtype.itemsize
        if config.split_k > 1:
            out_bytes, epilogue_cost = 4, 0
        self.warps = tile_m // 16
        self.height, self.width = tile_m * config.cluster_m, tile_n * config.cluster_n  # of a job
        # A split product's cross terms, and a cluster's parts of K, are added in an order that depends on the place.
        is_uneven = arithmetic.split or config.cluster_k > 1
        self.mirrors = problem.is_symmetric and (is_uneven or is_worth_halving(problem, self.height, self.width))
        self.stores_by_tma = (inputs.stores_by_tma or config.split_k > 1) and not config.whole_rows
        self.divides_k = config.cluster_k > 1

        # Sums that are added up step by step need a second set of registers, and a split product a third.
        self.partial_n = 0
        if arithmetic.split or arithmetic.a in dtypes.FLOAT8S:
            self.partial_n = tile_n if tile_n <= 128 else tile_n // 2
        self.coding = a.lines.coding
        is_in_halves = (
            self.coding and self.coding.group >= BLOCK // 2 and is_decoded_in_halves(self.coding, arithmetic.a)
        )
        self.scales_sums = bool(is_in_halves) and tile_n <= 16
        self.a_in_registers = bool(self.coding) or (arithmetic.is_tf32 and not a.k_major)
        sum_columns = tile_n * (1 + config.alternate) + self.partial_n * (1 + arithmetic.split)
        sum_registers = sum_columns // 2 + 16 * self.a_in_registers
        self.resident_blocks = 2 if sum_registers <= {64: 64, 128: 32}.get(tile_m, 0) else 1
        if self.scales_sums and (tile_m, tile_n) == (64, 8) and not epilogue_cost:
            self.resident_blocks = 4
        self.producer_warps = 4 if tile_m > 64 and self.resident_blocks == 1 else 2
        self.producer_registers, self.consumer_registers = (40, 232) if tile_m <= 128 else (32, 160)
        decoding_registers = _DECODING_REGISTERS * bool(self.coding)
        self.spare_registers = self.consumer_registers - _BOOKKEEPING_REGISTERS - sum_registers - decoding_registers

        self.b_swizzle = (
            STEP_BYTES if b.k_major else min(128, max(32, power_of_two_above(tile_n * arithmetic.b.itemsize)))
        )
        self.b_lines = tile_n if b.k_major else round_up(tile_n, self.b_swizzle // arithmetic.b.itemsize)
        self.a_rows = tile_m
        if a.k_major and not arithmetic.split:
            self.a_rows = min(tile_m, round_up(problem.m, 8))
        self.a_bytes = self.a_rows * STEP_BYTES
        if self.coding:
            self.a_bytes = round_up(tile_m // LINES * self.coding.block_bytes, 1024)
        self.stage_bytes = (1 + arithmetic.split) * (self.a_bytes + self.b_lines * arithmetic.step_bytes)
        # What is read past a shortened A in the last stage.
        self.overrun = 0 if self.coding else max(0, tile_m * STEP_BYTES - self.stage_bytes)

        # A patch's operands are all loaded at once.
        operand_bytes = sum(each.dtype.itemsize for each in problem.operands if each.strides[3] and config.split_k == 1)
        widest = 32 if operand_bytes > (2 if config.alternate else 4) else 64
        self.patch_n = min(power_of_two_above(max(tile_n, 16)), widest, 128 // out_bytes)
        self.patches = ceil_div(tile_n, self.patch_n)
        self.store_warps = 4 if config.swap and out_bytes == 2 and not (self.divides_k or self.mirrors) else 1
        self.buffer_bytes = self.warps * 16 * self.patch_n * out_bytes  # of one patch for each warp

        self.holds_finished = out_bytes == 2
        self.held_patches = 0
        is_busy = self.partial_n or self.divides_k or config.alternate or epilogue_cost or problem.groups
        if self.resident_blocks == 1 and not (is_busy or config.whole_rows or is_bound_by_stores(problem)):
            room = max(0, self.spare_registers - 40 * (not self.stores_by_tma) - 24 * self.a_in_registers)
            self.held_patches = min(self.patches, room // (self.patch_n // (4 if self.holds_finished else 2)))

    def jobs(self, skipped: int = 0) -> Jobs:
        config = self.config
        return Jobs(
            self.inputs.problem, self.height, self.width, config.split_k, config.cluster_k, skipped, self.mirrors
        )

    def _stages_bytes(self) -> int:
        """With room for the sums that other blocks post."""
        config = self.config
        letters = ceil_div(self.warps * self.patches, config.cluster_k) * (config.cluster_k - 1)
        return max(config.stages * self.stage_bytes + self.overrun, letters * 16 * self.patch_n * 4)

    def patch_buffers(self, limit: int) -> int:
        """How many patch buffers each warp has: one for every patch with `whole_rows`, and else two if they fit."""
        if self.config.whole_rows:
            return self.patches
        return max(1, min(self.patches, 2, (limit - BARRIER_BYTES - self._stages_bytes()) // self.buffer_bytes))

    def shared_memory(self, limit: int) -> int:
        return BARRIER_BYTES + self.patch_buffers(limit) * self.buffer_bytes + self._stages_bytes()

    def most_stages(self, limit: int) -> int:
        """How many fit in `limit` bytes. A fourth stage is worth more than a second patch buffer."""
        one, two = (
            (limit - BARRIER_BYTES - buffers * self.buffer_bytes - self.overrun) // self.stage_bytes
            for buffers in ((self.patches,) * 2 if self.config.whole_rows else (1, min(2, self.patches)))
        )
        return min(MAX_STAGES, max(two, min(one, 4) if self.resident_blocks == 1 else 0))
