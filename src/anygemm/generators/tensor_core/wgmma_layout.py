"""Defines a configuration of the Hopper kernel, and derives its threads, registers and shared memory.

*Producer* warps issue the TMA loads. Each *consumer* warpgroup (four warps) multiplies 64 rows of the tile, and each of
its warps stores 16 of those rows in *patches* of `patch_n` columns, through buffers in shared memory.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from anygemm.core import rewrite
from anygemm.core.encoding import BLOCK, LINES, SLAB
from anygemm.core.problem import Problem
from anygemm.generators.gpu import CudaDevice
from anygemm.generators.tensor_core.codes import Scaling, scaling_of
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

BARRIER_BYTES = 1024  # the start of shared memory, which holds the mbarriers: PATCHES_START in the kernel
RESERVED_BYTES = 1024  # the shared memory that the driver keeps for itself in each thread block
TILE_HEIGHTS = (64, 128, 192)  # one, two or three consumer warpgroups
MAX_STAGES = 32  # the kernel has room for this many pairs of mbarriers
MAX_CLUSTER = 8  # the most thread blocks in a cluster that CUDA guarantees
_BOOKKEEPING_REGISTERS = 32  # an allowance for what a consumer thread holds beside its sums and its epilogue
_DECODING_REGISTERS = 40  # a further allowance for decoding quantised weights
_FLOAT64_REGISTERS = 8  # and one for an epilogue in float64
_FEWEST_ROUNDED_ROWS = 129  # with fewer rows, decoding the weights costs less than the launch that rounds the rows
_MOST_SHARED_MEMORY = 227 << 10  # for one thread block, on every Hopper
_FOLDING_COST = 3  # the simple operations for each result that a reduction takes, for each word of its records


@dataclass(frozen=True)
class WgmmaConfig:
    tile_m: int
    tile_n: int
    stages: int
    cluster_m: int = 1  # the thread blocks of a cluster, one above another, that share their loads of B
    cluster_n: int = 1  # the thread blocks of a cluster, side by side, that share their loads of A
    cluster_k: int = 1  # the thread blocks of a cluster that divide K, and add up their sums through shared memory
    split_k: int = 1  # the slices of K, whose partial sums go to the workspace for a second launch to add up
    swap: bool = False  # computes B.T @ A.T, to which the other parameters then refer
    tail: bool = False  # leaves what would be a thin last wave to a second launch, with smaller tiles
    alternate: bool = False  # each warpgroup takes whole tiles, and runs its epilogue while the other multiplies
    whole_rows: bool = False  # the warps store each row of a tile in one pass, instead of TMA storing patches

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n * self.cluster_k


class Inputs(NamedTuple):
    """A problem as the kernel sees it. With `swap` it is the transposed problem, whose A is the caller's B."""

    problem: Problem
    arithmetic: TensorArithmetic
    a: TensorOperand
    b: TensorOperand
    stores_by_tma: bool  # whether the result's rows are contiguous and aligned, as TMA needs
    epilogue_cost: int  # the simple operations for each result, or 0 if the epilogue is trivial
    bufferable: tuple[int, ...]  # the operands that a large tile reads by way of shared memory

    @property
    def has_float64_epilogue(self) -> bool:
        return bool(self.epilogue_cost) and any(node.dtype == dtypes.FLOAT64 for node in self.problem.epilogue.nodes)

    @property
    def rounds_rows(self) -> bool:
        return bool(self.a.lines.coded) and self.arithmetic.a in dtypes.FLOAT8S

    @property
    def rows(self) -> TensorOperand:
        """The caller's A, which is the kernel's B if the two are swapped."""
        return self.a if self.a.name == "A" else self.b

    @property
    def weights(self) -> TensorOperand:
        """The caller's B."""
        return self.b if self.a.name == "A" else self.a

    @property
    def staging_bytes(self) -> int:
        return self.a.staging_bytes + self.b.staging_bytes


def shared_memory_per_block(device: CudaDevice, blocks: int) -> int:
    """Returns the bytes of shared memory that each thread block may use if `blocks` of them share an SM."""
    return device.shared_memory_per_core // blocks - RESERVED_BYTES


def _rounds_rows(swapped: Problem) -> bool:
    """Whether the caller's rows are rounded to float8, so that float8 weights need no decoding."""
    coding = swapped.a.coding
    is_possible = coding and coding.is_float8 and coding.group == BLOCK and not (coding.is_nested or swapped.groups)
    return bool(is_possible) and swapped.precision == "fp8" and swapped.n >= _FEWEST_ROUNDED_ROWS


@per_problem
def inputs_of(problem: Problem, swap: bool) -> Inputs:
    out = problem.out
    # A tensor map's strides must be under 2**40.
    stores_by_tma = access_bytes(out.gated) == 16 and all(0 <= stride < 2**40 for stride in out.strides)
    problem = rewrite.transposed(problem) if swap else problem
    arithmetic = arithmetic_of(problem)
    assert arithmetic is not None
    if _rounds_rows(problem):
        arithmetic = TensorArithmetic(dtypes.FLOAT8_E4M3, dtypes.FLOAT8_E4M3, dtypes.FLOAT32)
    is_16_bit = arithmetic.a.itemsize == 2
    if problem.a.coded:
        # A step then covers a whole block of quantised weights.
        arithmetic = arithmetic._replace(step_bytes=BLOCK * arithmetic.a.itemsize)
    # wgmma transposes only 16-bit operands. The kernel transposes a tf32 A itself, through registers.
    a, b = operands_of(
        problem, arithmetic, transposes=(is_16_bit or arithmetic.is_tf32, is_16_bit and not problem.a.coded)
    )
    if swap:
        a, b = replace(a, name="B"), replace(b, name="A")
    cost = 0
    # The costs below are empirical. Up to 4 nodes with no operand count as free, and an operand that varies along both
    # rows and columns costs 16 operations to load, or 4 by way of shared memory.
    bufferable = () if swap else _bufferable(problem)
    if problem.operands or len(problem.epilogue.nodes) > 4:
        matrices = sum(all(each.strides[2:]) for each in problem.operands) - bool(problem.second_epilogue)
        cost = len(problem.epilogue.nodes) + 2 + 16 * matrices - 12 * len(bufferable)
    if problem.second_epilogue:
        cost += 4 + max(0, len(problem.second_epilogue.nodes) - len(problem.epilogue.nodes))  # most nodes are shared
    if reduction := (problem.records or out).reduction:
        cost += _FOLDING_COST * reduction.words
    if out.gate:
        cost += len(out.gate.expression(dtypes.FLOAT32).nodes) // 2
    return Inputs(problem, arithmetic, a, b, stores_by_tma, cost, bufferable)


def _bufferable(problem: Problem) -> tuple[int, ...]:
    """Numbers the first two operands of the epilogue that are aligned matrices of 16-bit floats."""
    if problem.ends or problem.out.reduction or problem.n % 8 or problem.m <= 64 or problem.a.dtype.itemsize != 2:
        return ()
    read = enumerate(problem.operands[: -1 if problem.second_epilogue else None])
    halves = ((number, each) for number, each in read if each.dtype in (dtypes.FLOAT16, dtypes.BFLOAT16))
    return tuple(number for number, each in halves if all(each.strides[2:]) and each.has_aligned_rows)[:2]


def tile_widths(inputs: Inputs, tile_m: int) -> range:
    """Returns the values of tile_n that the kernel takes, up to the widest whose sums may fit in registers."""
    arithmetic = inputs.arithmetic
    unit = 8 if arithmetic.a.itemsize > 1 and not arithmetic.split else 16
    # The widest wgmma has 256 columns. Three consumer warpgroups have fewer registers each, and split and float8
    # products hold more than one set of sums.
    widest = 200 if tile_m > 128 else 256
    if arithmetic.split:
        widest = 80 if tile_m > 128 else 128
    elif arithmetic.a in dtypes.FLOAT8S and tile_m > 128:
        widest = 160
    return range(unit, widest + 1, unit)


def may_alternate(inputs: Inputs) -> bool:
    """Whether `alternate` can run the problem: it needs the plain loop over K, of the same length for every tile."""
    arithmetic = inputs.arithmetic
    is_plain = arithmetic.sum == dtypes.INT32 or (arithmetic.a.itemsize == 2 and not arithmetic.split)
    return is_plain and not (inputs.problem.ends or inputs.problem.a.coded)


def layout_of(problem: Problem, config: WgmmaConfig) -> "Layout":
    """Returns the layout. If the stages leave no room for the operands' buffers, the lanes load the operands."""
    layout = Layout(config, inputs := inputs_of(problem, config.swap))
    if layout.buffered and layout.shared_memory(_MOST_SHARED_MEMORY) > _MOST_SHARED_MEMORY:
        return Layout(config, inputs._replace(bufferable=()))
    return layout


class Layout:
    """The sizes that follow from a problem and a configuration.

    They must agree with those in `cuda/wgmma_pipeline.cuh` and `cuda/wgmma_store.cuh`.
    """

    def __init__(self, config: WgmmaConfig, inputs: Inputs) -> None:
        self.config, self.inputs = config, inputs
        problem, arithmetic, a, b, _, epilogue_cost, bufferable = inputs
        tile_m, tile_n = config.tile_m, config.tile_n
        out_bytes = problem.out.dtype.itemsize
        if config.split_k > 1:
            out_bytes, epilogue_cost = 4, 0  # the kernel stores 32-bit partial sums, with no epilogue
        self.warps = tile_m // 16  # the consumer warps
        self.height, self.width = tile_m * config.cluster_m, tile_n * config.cluster_n  # the size of a cluster's job
        # A split product's cross terms, and a cluster's partial sums, are added in an order that depends on the
        # result's position. Only mirroring then makes a symmetric result exactly symmetric.
        is_uneven = arithmetic.split or config.cluster_k > 1
        self.mirrors = problem.is_symmetric and (is_uneven or is_worth_halving(problem, self.height, self.width))
        self.stores_by_tma = (inputs.stores_by_tma or config.split_k > 1) and not config.whole_rows
        self.divides_k = config.cluster_k > 1

        # Float8 and split products sum each step from zero in a second set of registers, `partial_n` columns at a time.
        # A split product needs a third set, for its cross terms.
        self.partial_n = 0
        if arithmetic.split or arithmetic.a in dtypes.FLOAT8S:
            self.partial_n = tile_n if tile_n <= 128 else tile_n // 2
        self.coding = a.lines.coding
        self.decodes = bool(self.coding) and not inputs.rounds_rows
        self.scaling = scaling_of(self.coding, arithmetic.a, tile_n) if self.coding and self.decodes else None
        self.a_in_registers = bool(self.coding) or (arithmetic.is_tf32 and not a.k_major)
        sum_columns = tile_n * (1 + config.alternate) + self.partial_n * (1 + arithmetic.split)
        # A warpgroup's 128 threads hold 64 rows, so each holds half a sum per column. A step of A takes 16 registers.
        sum_registers = sum_columns // 2 + 16 * self.a_in_registers
        # Thread blocks with few enough sums may share an SM. The limits are the registers for sums, by tile_m.
        self.resident_blocks = 2 if sum_registers <= {64: 64, 128: 32}.get(tile_m, 0) else 1
        is_lean = self.scaling == Scaling.BY_NESTED_HALF or (
            self.coding and self.scaling == Scaling.ON_SUMS and self.coding.group > SLAB
        )
        if is_lean and (tile_m, tile_n) == (64, 8) and not epilogue_cost:
            self.resident_blocks = 4
        # Only two producer warps work, but it takes a whole warpgroup to hand registers to the consumers (setmaxnreg).
        # The counts for each thread then divide an SM's 65536 registers among three warpgroups, or four.
        self.producer_warps = 4 if tile_m > 64 and self.resident_blocks == 1 else 2
        self.producer_registers, self.consumer_registers = (40, 232) if tile_m <= 128 else (32, 160)
        decoding_registers = _DECODING_REGISTERS * self.decodes
        if inputs.rounds_rows and tile_m <= 128:  # the widest tile needs every register, and has no margin
            self.producer_registers, self.consumer_registers, decoding_registers = 24, 240, -8
        self.spare_registers = self.consumer_registers - _BOOKKEEPING_REGISTERS - sum_registers - decoding_registers
        self.spare_registers -= _FLOAT64_REGISTERS * inputs.has_float64_epilogue

        # The bytes in one swizzled row of B in shared memory, which TMA allows to be 32, 64 or 128.
        self.b_swizzle = (
            STEP_BYTES if b.k_major else min(128, max(32, power_of_two_above(tile_n * arithmetic.b.itemsize)))
        )
        self.b_lines = tile_n if b.k_major else round_up(tile_n, self.b_swizzle // arithmetic.b.itemsize)
        # Normalised rows lie outside the stages, in chunks of 16 bytes, with the norm's vectors after them.
        self.normed_chunks = self.normed_bytes = 0
        if problem.norm:
            self.b_lines, self.normed_chunks = 0, arithmetic.steps(problem.k) * arithmetic.step_bytes // 16
            self.normed_bytes = round_up(16 * self.normed_chunks * (problem.n + len(problem.norm.vectors)), 1024)
        # If M is under tile_m, a stage holds only the rows of A that exist, rounded up to the swizzle's period of 8.
        self.a_rows = tile_m
        if a.k_major and not arithmetic.split:
            self.a_rows = min(tile_m, round_up(problem.m, 8))
        self.a_bytes = self.a_rows * STEP_BYTES
        if self.coding:
            # Any ratios of rounded rows come between A and B, whose swizzle needs 1024-byte alignment.
            ratio_bytes = round_up(4 * tile_n, 128) * inputs.rounds_rows
            self.a_bytes = round_up(tile_m // LINES * self.coding.block_bytes + ratio_bytes, 1024)
        self.stage_bytes = (1 + arithmetic.split) * (self.a_bytes + self.b_lines * arithmetic.step_bytes)
        # wgmma reads all tile_m rows of a shortened A, which in the last stage may run this far past the end.
        self.overrun = 0 if self.coding else max(0, tile_m * STEP_BYTES - self.stage_bytes)

        # A patch's epilogue operands are all loaded into registers at once, so large ones call for a narrower patch. A
        # row of a patch is also at most 128 bytes, the widest swizzle.
        operand_bytes = sum(each.dtype.itemsize for each in problem.operands if each.strides[3] and config.split_k == 1)
        widest = 32 if operand_bytes > (2 if config.alternate else 4) else 64
        is_large = self.resident_blocks == 1 and tile_m > 64 and config.cluster_k * config.split_k == 1
        self.buffered = bufferable if is_large else ()
        if self.buffered and tile_m * tile_n * len(self.buffered) > 128 * 192:
            widest = 32  # smaller buffers leave more shared memory for the stages
        self.patch_n = min(power_of_two_above(max(tile_n, 16)), widest, 128 // out_bytes)
        self.patches = ceil_div(tile_n, self.patch_n)
        # The warps that share a patch buffer. With `swap`, one warp's 16 results of two bytes make too short a TMA row.
        self.store_warps = 4 if config.swap and out_bytes == 2 and not (self.divides_k or self.mirrors) else 1
        self.buffer_bytes = self.warps * 16 * self.patch_n * out_bytes  # one patch buffer for every warp
        self.operand_bytes = self.warps * len(self.buffered) * 2 * 16 * self.patch_n * 2  # two buffers for each
        self.fixed_bytes = BARRIER_BYTES + self.operand_bytes + self.normed_bytes  # all but patch buffers and stages

        # Spare registers hold the last `held_patches` patches of a tile, to be stored during the next tile's steps.
        # Two-byte results are held after the epilogue, which halves their size, and others as sums.
        self.holds_finished = out_bytes == 2
        self.held_patches = 0
        is_busy = self.partial_n or self.divides_k or config.alternate or epilogue_cost or problem.ends
        if self.resident_blocks == 1 and not (is_busy or config.whole_rows or is_bound_by_stores(problem)):
            # The 40 and the 24 are allowances for storing without TMA and for reading A into registers.
            room = max(0, self.spare_registers - 40 * (not self.stores_by_tma) - 24 * self.a_in_registers)
            self.held_patches = min(self.patches, room // (self.patch_n // (4 if self.holds_finished else 2)))

    def jobs(self, skipped: int = 0) -> Jobs:
        config, problem = self.config, self.inputs.problem
        if problem.groups and config.swap:
            return Jobs(rewrite.transposed(problem), self.width, self.height, parts=config.cluster_k, is_swapped=True)
        return Jobs(problem, self.height, self.width, config.split_k, config.cluster_k, skipped, self.mirrors)

    def _stages_bytes(self) -> int:
        """Returns the stages' size, enlarged if need be for the partial sums that other blocks send with cluster_k."""
        config = self.config
        received_patches = ceil_div(self.warps * self.patches, config.cluster_k) * (config.cluster_k - 1)
        return max(config.stages * self.stage_bytes + self.overrun, received_patches * 16 * self.patch_n * 4)

    def patch_buffers(self, limit: int) -> int:
        """Returns each warp's number of patch buffers: one per patch with `whole_rows`, else two if `limit` allows."""
        if self.config.whole_rows:
            return self.patches
        patches = self.patches * (2 if self.inputs.problem.second_epilogue else 1)
        return max(1, min(patches, 2, (limit - self.fixed_bytes - self._stages_bytes()) // self.buffer_bytes))

    def shared_memory(self, limit: int) -> int:
        return self.fixed_bytes + self.patch_buffers(limit) * self.buffer_bytes + self._stages_bytes()

    def most_stages(self, limit: int) -> int:
        """Returns how many stages fit in `limit` bytes. A fourth stage is worth more than a second patch buffer."""
        # The stages that fit beside one patch buffer for each warp, and beside two.
        one, two = (
            (limit - self.fixed_bytes - buffers * self.buffer_bytes - self.overrun) // self.stage_bytes
            for buffers in ((self.patches,) * 2 if self.config.whole_rows else (1, min(2, self.patches)))
        )
        return min(MAX_STAGES, max(two, min(one, 4) if self.resident_blocks == 1 else 0))
