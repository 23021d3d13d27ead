"""The production kernel: chooses the micro-kernel, the blocks and what to pack."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from anygemm.core.encoding import Panels
from anygemm.core.features import Feature
from anygemm.core.problem import Problem
from anygemm.generators.cpu.families import cost
from anygemm.generators.cpu.families.block_sizes import FEW_STRIPS, LARGE_LEVEL2, Tiling, architecture_of
from anygemm.generators.cpu.families.loop_family import (
    LoopConfig,
    LoopFamily,
    block_depth,
    least_slice_depth,
    orientations,
    slice_count,
)
from anygemm.generators.cpu.isa import InstructionSet
from anygemm.generators.cpu.loops.blocking import DEPTH_UNIT, CacheBlocking, is_stored_as
from anygemm.generators.cpu.microkernels import amx, outer
from anygemm.generators.cpu.microkernels.arithmetic import Arithmetic, candidates
from anygemm.support.sizes import ceil_div, even_blocks, round_up

_MOST_ROW_BYTES = 16 << 10  # of a block, so that the sums of a chunk of rows fit in the scratch
_FAR_A_BYTES = 4 << 20


@dataclass(frozen=True)
class BlockedConfig(LoopConfig):
    columns: int = 256  # of a block, before rounding up to whole panels
    vectors: int = 2  # in a panel of B
    arithmetic: int = 0  # among those that suit the types, from the fastest
    pack_a: bool = True
    pack_b: bool = True


@functools.cache
def tile_shapes(isa: InstructionSet, arithmetic: Arithmetic) -> dict[int, int]:
    """The rows of a tile, by its width in vectors."""
    return {2: 2 * amx.TILE} if arithmetic.unit == "amx" else outer.tile_rows(isa, arithmetic)


class CpuBlocked(LoopFamily[BlockedConfig]):
    name = "cpu.blocked"
    idea = "blocks packed to fit the caches, and a tile of sums held in registers"
    config_type = BlockedConfig
    features = frozenset(
        {
            Feature.GROUPS,
            Feature.PANELS,
            Feature.CODES,
            Feature.REDUCTION,
            Feature.SCATTER,
            Feature.BATCH_INVARIANCE,
            Feature.NO_DEPTH,
            Feature.COMPLEX,
            Feature.SYMMETRY,
            Feature.LOOSE_ELEMENTS,
        }
    )
    style = "outer"
    rung = 4

    def _reads_a(self, problem: Problem, arithmetic: Arithmetic) -> bool:
        """Whether the micro-kernel can read A where it lies."""
        whole_words = arithmetic.group == 1 or (problem.a.row_major and problem.k % arithmetic.group == 0)
        return arithmetic.unit != "amx" and is_stored_as(problem.a, arithmetic.a) and whole_words

    def _reads_b(self, problem: Problem, arithmetic: Arithmetic, vectors: int) -> bool:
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
            else outer.OuterProducts(self.isa, arithmetic, streams, self._streams_a(problem, config, width)),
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
        """Whether each block of B is asked for during the one before. A small second cache cannot hold both."""
        is_shallow = not (config.pack_b or problem.b.encoding) and 4 * config.depth <= min(problem.k, 256)
        return is_shallow and problem.m <= FEW_STRIPS * tile_rows and self.device.level2_bytes >= LARGE_LEVEL2

    def _streams_a(self, problem: Problem, config: BlockedConfig, width: int) -> bool:
        """Whether A comes from memory for so few tiles that the wait costs more than asking for it ahead."""
        a, is_narrow = problem.a, problem.n <= 4 * width
        is_spread = a.strides[2] % 2048 > 0  # or two strips' rows would not fit in the same sets of the first cache
        is_far = a.byte_count > _FAR_A_BYTES and a.row_major and not config.pack_a
        return is_far and is_narrow and is_spread and architecture_of(self.device).has_small_tiles

    def _configs(self, problem: Problem) -> Iterator[BlockedConfig]:
        choices = candidates(problem, self.isa)
        # AMX loses on small problems, and widening instructions on a lone row; the others are never better.
        count = 1 if problem.batch_invariant else min(len(choices), 2)
        may_gain = problem.n <= 128 or not problem.out.row_major or self._spares_packing_b(problem)
        for transposed, oriented in orientations(problem, may_gain):
            for number, arithmetic in enumerate(choices[:count]):
                widths = list(tile_shapes(self.isa, arithmetic))
                needed = ceil_div(oriented.n, arithmetic.lanes(self.isa))
                narrowed = [min(max(needed, widths[0]), widths[-1])]
                is_uneven = widths[-1] < needed < 4 * widths[-1] and not problem.b.encoding
                for vectors in widths[-2:] if is_uneven else narrowed:
                    yield self._config(oriented, transposed, number, arithmetic, vectors)

    def _spares_packing_b(self, problem: Problem) -> bool:
        """Whether, once transposed, a few rows would read a layer's weights in place, which repays a strided store.

        With 32 registers, the tiles of `cpu.dot` are large enough for that job.
        """
        b = problem.b
        is_read_in_place = b.column_major and b.dtype == problem.accumulator and b.dtype.kind in "fc"
        has_small_tiles = architecture_of(self.device).has_small_tiles
        return has_small_tiles and is_read_in_place and 2 < problem.m <= 32 and problem.k >= 256

    def one_block(self, problem: Problem) -> BlockedConfig:
        """The widest tiles, with no cut along N or K, and nothing packed that can be read where it lies."""
        number, arithmetic = next(pair for pair in enumerate(candidates(problem, self.isa)) if pair[1].unit != "amx")
        vectors = max(tile_shapes(self.isa, arithmetic))
        pack_a, pack_b = not self._reads_a(problem, arithmetic), not self._reads_b(problem, arithmetic, vectors)
        return BlockedConfig(round_up(problem.k, 16), 1, False, problem.n, vectors, number, pack_a, pack_b)

    def _config(
        self, problem: Problem, transposed: bool, number: int, arithmetic: Arithmetic, vectors: int
    ) -> BlockedConfig:
        """The configuration for tiles that are `vectors` wide, with the `number`th arithmetic that suits the types."""
        width, is_amx = vectors * arithmetic.lanes(self.isa), arithmetic.unit == "amx"
        m, shapes = cost.average_rows(problem), tile_shapes(self.isa, arithmetic)
        strips = {each: ceil_div(m, rows) for each, rows in shapes.items()}
        readable = self._reads_a(problem, arithmetic), self._reads_b(problem, arithmetic, vectors)
        tiling = Tiling(problem, self.device, arithmetic, width, strips[vectors], *readable)
        blocks = tiling.blocks()
        if blocks.streams_b and vectors > 2 and strips[vectors - 1] < strips[vectors]:
            # Each strip reads the streamed rows again, so taller and narrower tiles are better.
            return self._config(problem, transposed, number, arithmetic, vectors - 1)

        split_k = slice_count(problem, least_slice_depth(problem), is_amx)
        depth_unit = DEPTH_UNIT if is_amx else 16 if blocks.steps > 8 else 8
        depth = block_depth(problem, split_k, blocks.steps * arithmetic.group, depth_unit)
        row_bytes = min(blocks.byte_count // (depth // arithmetic.group), _MOST_ROW_BYTES)
        columns = even_blocks(problem.n, row_bytes // tiling.word, width)
        packing = tiling.packs_a, tiling.packs_b(blocks)
        return BlockedConfig(depth, split_k, transposed, columns, vectors, number, *packing)
