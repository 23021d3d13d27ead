"""The block sizes of `cpu.blocked`: a table for each architecture, and the shapes that depart from it.

The loops multiply a block of B, KC deep and NC wide, by one strip of MR rows of A after another. MR and NR follow from
the number of registers (`microkernels/outer.py`). KC and a block's bytes are given here, and NC follows from those.
A *step* along K is one word: one element, or the 2 or 4 narrow ones that an instruction multiplies at once.

The numbers are empirical.
"""

import math
from typing import NamedTuple

from anygemm.core.problem import INNER, Problem
from anygemm.generators.cpu.families.loop_family import LEVEL1_BYTES
from anygemm.generators.cpu.isa import CpuDevice
from anygemm.generators.cpu.loops import small
from anygemm.generators.cpu.loops.blocking import runs_along_k
from anygemm.generators.cpu.microkernels.arithmetic import Arithmetic

MIB = 1 << 20


class Architecture(NamedTuple):
    steps: int  # KC in steps, for accumulators of 32 bits
    wide_steps: int  # KC in steps, for wider accumulators
    most_block_bytes: int  # a block of B takes half of L2, up to this
    reads_columns: bool  # whether the micro-kernel is quick on a column-major A that has not been packed
    has_small_tiles: bool  # with 16 registers, a tile is too brief to hide a load from memory, and `cpu.dot` is slow


# fmt: off
ARCHITECTURES = {
    #                       steps  wide   block      columns  small tiles
    "generic": Architecture(512,   256,   1 * MIB,   False,   True),
    "avx2":    Architecture(512,   256,   1 * MIB,   False,   True),
    "avx512":  Architecture(512,   256,   1 * MIB,   True,    False),
    "amx":     Architecture(1024,  1024,  64 * MIB,  True,    False),
    "neon":    Architecture(512,   256,   1 * MIB,   False,   False),
}
# fmt: on

LARGE_LEVEL2 = 1 * MIB  # an L2 of this size has room and ways for two blocks of a B that streams by
FEW_STRIPS = 6  # with no more strips of A than this, B is read too few times to repay packing it
_ALIASING_BYTES = 1024  # rows that are a multiple of this apart fall into only a few sets of a cache


def architecture_of(device: CpuDevice, arithmetic: Arithmetic | None = None) -> Architecture:
    """A CPU's row of the table. A CPU with AMX has that row only for the arithmetic that uses its tiles."""
    if arithmetic and arithmetic.unit == "amx":
        return ARCHITECTURES["amx"]
    return ARCHITECTURES[device.architecture.replace("amx", "avx512").partition("_")[0]]


class Blocks(NamedTuple):
    steps: int  # the most steps along K in a block
    byte_count: int  # the most bytes in a block of B
    streams_b: bool = False  # whether B's rows are read from memory a few at a time, for each strip to use at once


class TiledProblem:
    """A problem with its micro-kernel's tile, from which the blocks and the packing are decided."""

    def __init__(
        self,
        problem: Problem,
        device: CpuDevice,
        arithmetic: Arithmetic,
        width: int,  # NR
        strips: int,  # how many strips of MR rows are multiplied by each block of B
        can_read_a: bool,  # whether the micro-kernel could read A where it lies
        can_read_b: bool,
    ) -> None:
        self.problem, self.device, self.arithmetic = problem, device, arithmetic
        self.width, self.strips, self.can_read_b = width, strips, can_read_b
        self.word, table = arithmetic.accumulator.itemsize, architecture_of(device, arithmetic)
        self.b_bytes = problem.n * problem.k * self.word
        self.packs_a = not (can_read_a and self._is_a_quick_unpacked(table))
        steps = table.steps if self.word <= 4 else table.wide_steps
        self._usual = Blocks(steps, min(device.level2_bytes // 2, table.most_block_bytes))

    def _is_a_quick_unpacked(self, table: Architecture) -> bool:
        """An A that is read down its columns depends on prefetching, and is fetched again for each block of B."""
        a, problem, level2 = self.problem.a, self.problem, self.device.level2_bytes
        a_bytes = problem.m * problem.k * self.word
        if a.row_major or a_bytes <= level2 // 4:
            return True
        is_fetched_rarely = bool(a.strides[3] % _ALIASING_BYTES) and (problem.n <= 256 or a_bytes <= 8 * level2)
        return a.column_major and table.reads_columns and is_fetched_rarely

    def packs_b(self, blocks: Blocks) -> bool:
        """A B that is larger than L1 is packed if many strips read it, or if its blocks would not stay in L2."""
        if not self.can_read_b:
            return True
        is_large = not self.problem.b.encoding and self.b_bytes > LEVEL1_BYTES
        return is_large and (self.strips > 24 or not (blocks.streams_b or self._b_stays_cached))

    def blocks(self) -> Blocks:
        """The first case that applies. Only NC may depend on the shape if a row's bits must not."""
        problem, usual = self.problem, self._usual
        if small.has_fixed_order(problem, self.device.isa):
            return usual._replace(steps=small.MOST_SIDE)  # K is one block
        if problem.batch_invariant or self.arithmetic.unit == "amx":
            return usual
        if self._packs_b_once:
            return usual
        if not self.can_read_b and self.strips <= 2 and self._is_b_along_k:
            return Blocks(usual.steps // 4, LEVEL1_BYTES)  # a packed block that is used so briefly need not leave L1
        if not self.packs_a and problem.a.row_major and self._has_one_large_operand:
            # The large operand is read once, and the longer its runs, the better.
            return usual._replace(steps=min(usual.byte_count // (self.width * self.word), 4096))
        if self._has_few_strips and not self._b_stays_cached and not self._is_b_along_k:
            return Blocks(self._streamed_rows, 4 * LEVEL1_BYTES, streams_b=True)
        if self.packs_a and not runs_along_k(problem.a):
            # Packed A comes back from L3 for each block of B, so the blocks are wide and few, at some cost in depth.
            return Blocks(128 if problem.n <= 256 else 256, MIB)
        return usual

    @property
    def _packs_b_once(self) -> bool:
        """Whether a batch of a few strips each shares a B that fits in one block, which a task then packs only once."""
        problem, group = self.problem, self.arithmetic.group
        is_shared = problem.batch[1] > 1 and not problem.b.strides[INNER]
        fits = problem.k <= self._usual.steps * group and self.b_bytes <= self._usual.byte_count * group
        return is_shared and fits and self._has_few_strips and not self.can_read_b

    @property
    def _is_b_along_k(self) -> bool:
        """Whether B is best read down its columns, as panels and column-major matrices are."""
        return bool(self.problem.b.encoding) or runs_along_k(self.problem.b.transposed())

    @property
    def _has_one_large_operand(self) -> bool:
        """Whether B is a single panel, or is packed already and meets only a few strips."""
        return self.problem.n <= self.width or (bool(self.problem.b.encoding) and self.strips <= 4)

    @property
    def _has_few_strips(self) -> bool:
        return self.strips <= (FEW_STRIPS if self.device.level2_bytes >= LARGE_LEVEL2 else FEW_STRIPS // 2)

    @property
    def _b_stays_cached(self) -> bool:
        """Whether a usual block of B, unpacked, arrives fast enough and then stays in L2 for all the strips."""
        problem, level2, pitch = self.problem, self.device.level2_bytes, abs(self.problem.b.strides[2])
        is_spread = bool(pitch % _ALIASING_BYTES) and self.strips <= 16
        fits_whole_rows = min(problem.k, self._usual.steps) * pitch <= level2
        # From memory, only short rows arrive fast enough when they are read a panel at a time.
        is_near = pitch <= 1024 or problem.batch_count * self.b_bytes <= 8 * level2
        return (is_spread or fits_whole_rows) and is_near

    @property
    def _streamed_rows(self) -> int:
        """How many of B's long rows are read at once: few enough to share L2's sets, and enough to fill half of L1."""
        level2 = self.device.level2_bytes
        unaliased_rows = level2 // math.gcd(abs(self.problem.b.strides[2]), level2)
        fewest = 16 if not self.can_read_b or level2 >= LARGE_LEVEL2 else 8  # a small L2 has only 8 ways
        return max(min(unaliased_rows // 4, 64), fewest, LEVEL1_BYTES // 2 // (self.problem.n * self.word))
