"""`cpu.blocked` is the CPU's general kernel family. This module chooses its micro-kernel, tile and blocks.

The micro-kernel keeps an MR x NR tile of accumulators in registers (`microkernels/outer.py`, or `microkernels/amx.py`).
It multiplies a strip of A by one panel after another of a block of B, which stays in L2:

     a strip of A         a block of B          a strip of the result
                        +----+----+----+
    +------------+      |    |    |    |          +----+----+----+
    |  MR x KC   |  @   | NR | NR | NR | KC  ->   |tile|tile|tile| MR
    +------------+      |    |    |    |          +----+----+----+
                        +----+----+----+
                               NC

A and B are each packed, or read in place. `block_sizes.py` has the rules for that choice and for KC and NC, and
`loops/nest.py` has the loops and divides them among threads. The thresholds in this module are empirical.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from anygemm.core.encoding import Panels
from anygemm.core.features import Feature
from anygemm.core.problem import Problem
from anygemm.generators.cpu.families import cost
from anygemm.generators.cpu.families.block_sizes import FEW_STRIPS, LARGE_LEVEL2, TiledProblem, architecture_of
from anygemm.generators.cpu.families.loop_family import (
    LoopConfig,
    LoopFamily,
    block_depth,
    least_slice_depth,
    orientations,
    slice_count,
)
from anygemm.generators.cpu.isa import InstructionSet
from anygemm.generators.cpu.loops.blocking import DEPTH_UNIT, FEW_STEPS, CacheBlocking, is_stored_as
from anygemm.generators.cpu.microkernels import amx, outer
from anygemm.generators.cpu.microkernels.arithmetic import Arithmetic, candidates
from anygemm.support.sizes import ceil_div, even_blocks, round_up

# The most bytes in one row of a block of B. It limits NC, so that the sums of a chunk of rows fit in the scratch.
_MOST_ROW_BYTES = 16 << 10
_SHALLOW_STRIP_BYTES = 16 << 10  # with `FEW_STEPS`, the most bytes in the sums of a strip, which then stay in L1
_FAR_A_BYTES = 4 << 20  # an A larger than this is assumed to come from main memory


@dataclass(frozen=True)
class BlockedConfig(LoopConfig):
    columns: int = 256  # NC, before it is rounded up to whole panels
    vectors: int = 2  # NR, counted in vectors
    arithmetic: int = 0  # an index into `candidates`, the multiply-adds that suit the types, fastest first
    pack_a: bool = True
    pack_b: bool = True


@functools.cache
def tile_shapes(isa: InstructionSet, arithmetic: Arithmetic) -> dict[int, int]:
    """Maps each width that a tile may have, in vectors, to the tile's rows (MR)."""
    return {2: 2 * amx.TILE} if arithmetic.unit == "amx" else outer.tile_rows(isa, arithmetic)


class CpuBlocked(LoopFamily[BlockedConfig]):
    name = "cpu.blocked"
    idea = "blocks packed to fit the caches, and a tile of sums held in registers"
    config_type = BlockedConfig
    features = frozenset(
        {
            Feature.GROUPS,
            Feature.GROUPS_OF_K,
            Feature.PANELS,
            Feature.CODES,
            Feature.REDUCTION,
            Feature.SCATTER,
            Feature.BATCH_INVARIANCE,
            Feature.NO_DEPTH,
            Feature.COMPLEX,
            Feature.SYMMETRY,
            Feature.ALGEBRA,
            Feature.COMMON_BITS,
            Feature.LOOSE_ELEMENTS,
        }
    )
    style = "outer"
    rung = 4

    def _reads_a(self, problem: Problem, arithmetic: Arithmetic) -> bool:
        """Whether the micro-kernel can read A in place, without packing."""
        is_even = problem.k % arithmetic.group == 0 and not problem.depth_ends
        whole_words = arithmetic.group == 1 or (problem.a.row_major and is_even)
        return arithmetic.unit != "amx" and is_stored_as(problem.a, arithmetic.a) and whole_words

    def _reads_b(self, problem: Problem, arithmetic: Arithmetic, vectors: int) -> bool:
        """Whether the micro-kernel can read B in place. A B from `anygemm.pack` must have this very tile's panels."""
        b, lanes = problem.b, arithmetic.lanes(self.isa)
        if not is_stored_as(b, arithmetic.b):
            return False
        if b.encoding:
            return b.encoding == Panels(vectors * lanes, arithmetic.group, arithmetic.flips_b)
        return arithmetic.group == 1 and b.row_major

    def _mismatch(self, problem: Problem, config: BlockedConfig) -> str | None:
        choices = candidates(problem, self.isa)
        if not 0 <= config.arithmetic < len(choices):
            return f"arithmetic must be from 0 to {len(choices) - 1} for these types"
        arithmetic = choices[config.arithmetic]
        if config.vectors not in (widths := tile_shapes(self.isa, arithmetic)):
            return f"vectors must be one of {list(widths)}"
        if not 0 < config.columns <= 1 << 20:
            return "columns must be from 1 to 2^20"
        if arithmetic.unit == "amx" and config.depth % DEPTH_UNIT:
            return f"depth must be a multiple of {DEPTH_UNIT} for AMX"
        if not (config.pack_a or self._reads_a(problem, arithmetic)):
            return "an A of this type and layout must be packed"
        if not (config.pack_b or self._reads_b(problem, arithmetic, config.vectors)):
            return "a B of this type and layout must be packed"
        return None

    def _blocking(self, problem: Problem, config: BlockedConfig) -> CacheBlocking:
        arithmetic = candidates(problem, self.isa)[config.arithmetic]
        width = config.vectors * arithmetic.lanes(self.isa)
        panels = problem.b.encoding
        streams = self._streams(problem, config, tile_shapes(self.isa, arithmetic)[config.vectors])
        is_amx = arithmetic.unit == "amx"
        return CacheBlocking(
            problem,
            self.isa,
            arithmetic,
            kernel=amx.TileProducts(self.isa, arithmetic)
            if is_amx
            else outer.OuterProducts(
                self.kernel_isa(problem), arithmetic, streams, self._streams_a(problem, config, width)
            ),
            tile_rows=tile_shapes(self.isa, arithmetic)[config.vectors],
            width=width,
            block_depth=config.depth,
            block_columns=round_up(config.columns, math.lcm(width, panels.width) if panels else width),
            split_k=config.split_k,
            pack_a=config.pack_a,
            pack_b=config.pack_b,
            streams=streams,
        )

    def _streams(self, problem: Problem, config: BlockedConfig, tile_rows: int) -> bool:
        """Whether the next block of B is prefetched into L2 while the current one is multiplied.

        That suits a few strips of A and an unpacked B that is read in several blocks of at most 64 rows. A small L2
        cannot hold both blocks.
        """
        is_shallow = not (config.pack_b or problem.b.encoding) and 4 * config.depth <= min(problem.k, 256)
        return is_shallow and problem.m <= FEW_STRIPS * tile_rows and self.device.level2_bytes >= LARGE_LEVEL2

    def _streams_a(self, problem: Problem, config: BlockedConfig, width: int) -> bool:
        """Whether the next strip of A is prefetched while the current one is multiplied.

        That pays if A comes from main memory and each strip serves only a few small tiles, which cannot hide the wait.
        """
        a, is_narrow = problem.a, problem.n <= 4 * width
        # Rows that are a multiple of 2 KiB apart compete for the same sets of L1, which cannot hold two strips of them.
        is_spread = a.strides[2] % 2048 > 0
        is_far = a.byte_count > _FAR_A_BYTES and a.row_major and not config.pack_a
        return is_far and is_narrow and is_spread and architecture_of(self.device).has_small_tiles

    def _configs(self, problem: Problem) -> Iterator[BlockedConfig]:
        choices = candidates(problem, self.isa)
        # The second arithmetic is considered too, because AMX loses on small problems, and instructions that widen
        # their operands lose on a single row. Later ones never win. With batch invariance, the shape must not decide.
        count = 1 if problem.batch_invariant else min(len(choices), 2)
        # Transposing may also pay if the result is narrow, or if its rows are not contiguous.
        may_gain = problem.n <= 128 or not problem.out.row_major or self._spares_packing_b(problem)
        for transposed, oriented in orientations(problem, may_gain):
            for number, arithmetic in enumerate(choices[:count]):
                widths = list(tile_shapes(self.isa, arithmetic))
                # The tile is the narrowest that covers N, or else the widest. If N takes only a few of the widest, the
                # next narrower tile is considered too, as it may divide N more evenly.
                needed = ceil_div(oriented.n, arithmetic.lanes(self.isa))
                narrowed = [min(max(needed, widths[0]), widths[-1])]
                is_uneven = widths[-1] < needed < 4 * widths[-1] and not problem.b.encoding
                for vectors in widths[-2:] if is_uneven else narrowed:
                    yield self._config(oriented, transposed, number, arithmetic, vectors)

    def _spares_packing_b(self, problem: Problem) -> bool:
        """Whether transposing saves packing a column-major B, such as a layer's weights, for just a few rows of A.

        B then becomes a row-major A, which is read in place. The saving outweighs storing the result with a stride.
        A CPU with 32 vector registers leaves such products to `cpu.dot`, whose tiles are then large enough.
        """
        b = problem.b
        is_read_in_place = b.column_major and b.dtype == problem.accumulator and b.dtype.kind in "fc"
        has_small_tiles = architecture_of(self.device).has_small_tiles
        return has_small_tiles and is_read_in_place and 2 < problem.m <= 32 and problem.k >= 256

    def one_block(self, problem: Problem) -> BlockedConfig:
        """Returns a configuration in which all of B is one block, for the small products of `unplanned.py`.

        It has the widest tile, does not use AMX, and packs only an operand that cannot be read in place.
        """
        number, arithmetic = next(pair for pair in enumerate(candidates(problem, self.isa)) if pair[1].unit != "amx")
        vectors = max(tile_shapes(self.isa, arithmetic))
        pack_a, pack_b = not self._reads_a(problem, arithmetic), not self._reads_b(problem, arithmetic, vectors)
        return BlockedConfig(round_up(problem.k, 16), 1, False, problem.n, vectors, number, pack_a, pack_b)

    def packed_blocks(self, problem: Problem, depth: int, columns: int) -> CacheBlocking:
        """Returns the quickest arithmetic and the widest tile, with both operands packed, for attention's own loops."""
        vectors = max(tile_shapes(self.isa, candidates(problem, self.isa)[0]))
        return self._blocking(problem, BlockedConfig(depth, columns=columns, vectors=vectors))

    def _config(
        self, problem: Problem, transposed: bool, number: int, arithmetic: Arithmetic, vectors: int
    ) -> BlockedConfig:
        """Returns the configuration for tiles `vectors` wide. `number` is the arithmetic's index in `candidates`."""
        width, is_amx = vectors * arithmetic.lanes(self.isa), arithmetic.unit == "amx"
        m, shapes = cost.average_rows(problem), tile_shapes(self.isa, arithmetic)
        strips = {each: ceil_div(m, rows) for each, rows in shapes.items()}
        readable = self._reads_a(problem, arithmetic), self._reads_b(problem, arithmetic, vectors)
        tiling = TiledProblem(problem, self.device, arithmetic, width, strips[vectors], *readable)
        blocks = tiling.blocks()
        if blocks.streams_b and vectors > 2 and strips[vectors - 1] < strips[vectors]:
            # Each strip reads B's streamed rows again, so a narrower, taller tile that needs fewer strips is better.
            return self._config(problem, transposed, number, arithmetic, vectors - 1)

        split_k = slice_count(problem, least_slice_depth(problem), is_amx)
        depth_unit = DEPTH_UNIT if is_amx else 16 if blocks.steps > 8 else 8
        depth = block_depth(problem, split_k, blocks.steps * arithmetic.group, depth_unit)
        row_bytes = min(blocks.byte_count // (depth // arithmetic.group), _MOST_ROW_BYTES)
        is_converted = not (problem.epilogue.is_plain and is_stored_as(problem.out, arithmetic.accumulator))
        if is_converted and depth <= FEW_STEPS * arithmetic.group:
            row_bytes = min(row_bytes, _SHALLOW_STRIP_BYTES // min(m, shapes[vectors]))
        columns = even_blocks(problem.n, row_bytes // tiling.word, width)
        packing = tiling.packs_a, tiling.packs_b(blocks)
        return BlockedConfig(depth, split_k, transposed, columns, vectors, number, *packing)
