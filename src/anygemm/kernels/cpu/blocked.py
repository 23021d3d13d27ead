"""The families that run the blocked loops: the production kernel, and two for products with very few rows."""

import functools
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from anygemm.kernels.cpu import amx, axpy, cost, dot, micro
from anygemm.kernels.cpu.arithmetic import Arithmetic, candidates, plain
from anygemm.kernels.cpu.blocking import DEPTH_UNIT, SHARED_BYTES, Blocking, is_stored_as, runs_along_k, slice_bytes
from anygemm.kernels.cpu.isa import CpuDevice, InstructionSet
from anygemm.kernels.cpu.packers import Panels
from anygemm.kernels.cpu.step import CYCLES_PER_SECOND, CpuStep, ceil_div, round_up, useful_threads
from anygemm.kernels.family import Family, Workspace
from anygemm.problem.problem import Problem

_LEVEL1_BYTES = 32 << 10
_MAX_SLICES = 64


@dataclass(frozen=True)
class DotConfig:
    depth: int  # of a block, in elements
    slices: int = 1  # of K, summed apart
    transposed: bool = False  # computes out.T = b.T @ a.T


@dataclass(frozen=True)
class BlockedConfig(DotConfig):
    columns: int = 256  # of a block, before rounding up to whole panels
    vectors: int = 2  # in a panel of B
    arithmetic: int = 0  # among those that suit the types, from the fastest
    pack_a: bool = True
    pack_b: bool = True


ConfigT = TypeVar("ConfigT", bound=DotConfig)


def _even_blocks(size: int, most: int, unit: int) -> int:
    """A multiple of `unit` that cuts a length into blocks of much the same size, none much over `most`."""
    return round_up(ceil_div(max(size, 1), ceil_div(max(size, 1), max(most, unit))), unit)


def _slices(problem: Problem, least_depth: int, is_amx: bool = False) -> int:
    """A small result with a deep K is shared out by cutting K. The cut ignores the thread count, so the bits do too."""
    if problem.batch_count > 1 or problem.batch_invariant or problem.groups:
        return 1
    deep_enough = max(least_depth, (1 << 17) // (problem.m + problem.n))
    most = min(problem.k // deep_enough, SHARED_BYTES // slice_bytes(problem, is_amx), _MAX_SLICES)
    return 1 << max(most.bit_length() - 1, 0)


class _BlockedFamily(Family[ConfigT]):
    def __init__(self, device: CpuDevice) -> None:
        self.device, self.isa = device, device.isa

    @abstractmethod
    def _blocking(self, problem: Problem, config: ConfigT) -> Blocking:
        """For a problem that is already transposed if the configuration says so."""

    @abstractmethod
    def _mismatch(self, problem: Problem, config: ConfigT) -> str | None:
        """The family's own part of `config_refusal`, for a problem likewise."""

    @staticmethod
    def _orientations(problem: Problem) -> Iterator[tuple[bool, Problem]]:
        yield False, problem
        if not (problem.groups or problem.b.packing or problem.batch_invariant):
            yield True, problem.transposed()

    def config_refusal(self, problem: Problem, config: ConfigT) -> str | None:
        oriented = dict(self._orientations(problem)).get(config.transposed)
        if oriented is None:
            return "a grouped, packed or batch-invariant product cannot be transposed"
        if not 0 < config.depth <= 1 << 20 or config.depth % 4:
            return "depth must be a multiple of 4, up to 2^20"
        if not 0 < config.slices <= _MAX_SLICES:
            return f"slices must be from 1 to {_MAX_SLICES}"
        if config.slices > 1 and (problem.batch_count > 1 or problem.batch_invariant or problem.groups):
            return "a batched, grouped or batch-invariant product cannot be sliced"
        return self._mismatch(oriented, config) or self._blocking(oriented, config).overflow()

    def _oriented_blocking(self, problem: Problem, config: ConfigT) -> Blocking:
        return self._blocking(problem.transposed() if config.transposed else problem, config)

    def estimate(self, problem: Problem, config: ConfigT) -> float:
        return cost.cycles(self._oriented_blocking(problem, config)) / CYCLES_PER_SECOND

    def emit(self, problem: Problem, config: ConfigT, workspace: Workspace) -> Sequence[CpuStep]:
        blocking = self._oriented_blocking(problem, config)
        arithmetic = blocking.arithmetic
        unit = arithmetic.accumulator.name if arithmetic.unit == "plain" else arithmetic.unit
        packed = " and ".join(name for name, packs in (("A", blocking.pack_a), ("B", blocking.pack_b)) if packs)
        summary = (
            f"{self.isa.name} {unit}, {blocking.tile_rows} x {blocking.width} tiles, packing {packed or 'nothing'}"
        )
        return [CpuStep(summary, blocking.record, useful_threads(cost.cycles(blocking)))]


@functools.cache
def tile_shapes(isa: InstructionSet, arithmetic: Arithmetic) -> dict[int, int]:
    """The rows of a tile, by its width in vectors."""
    return {2: 2 * amx.TILE} if arithmetic.unit == "amx" else micro.tile_rows(isa, arithmetic)


class Blocked(_BlockedFamily[BlockedConfig]):
    name = "cpu.blocked"
    idea = "blocks packed to fit the caches, and a tile of sums held in registers"
    config_type = BlockedConfig
    rung = 4

    def refusal(self, problem: Problem) -> str | None:
        return None

    def _reads_a(self, problem: Problem, arithmetic: Arithmetic) -> bool:
        """Whether the micro-kernel can read A where it lies."""
        whole_words = arithmetic.group == 1 or (problem.a.row_major and problem.k % arithmetic.group == 0)
        return arithmetic.unit != "amx" and is_stored_as(problem.a, arithmetic.a) and whole_words

    def _reads_b(self, problem: Problem, arithmetic: Arithmetic, vectors: int) -> bool:
        b, lanes = problem.b, arithmetic.lanes(self.isa)
        if not is_stored_as(b, arithmetic.b):
            return False
        if b.packing:
            return b.packing == Panels(vectors * lanes, arithmetic.group, arithmetic.flips_b)
        return arithmetic.group == 1 and b.row_major and (self.isa.has_masks or problem.n % lanes == 0)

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

    def _blocking(self, problem: Problem, config: BlockedConfig) -> Blocking:
        arithmetic = candidates(problem, self.isa)[config.arithmetic]
        width = config.vectors * arithmetic.lanes(self.isa)
        panels = problem.b.packing
        return Blocking(
            problem,
            self.isa,
            arithmetic,
            kernel=(amx.TileProducts if arithmetic.unit == "amx" else micro.OuterProducts)(self.isa, arithmetic),
            tile_rows=tile_shapes(self.isa, arithmetic)[config.vectors],
            width=width,
            block_depth=config.depth,
            block_columns=round_up(
                config.columns, math.lcm(width, panels.width) if isinstance(panels, Panels) else width
            ),
            slices=config.slices,
            pack_a=config.pack_a,
            pack_b=config.pack_b,
        )

    def configs(self, problem: Problem) -> Iterator[BlockedConfig]:
        choices = candidates(problem, self.isa)
        # AMX loses on small problems, and widening instructions on a lone row; the others are never better.
        count = 1 if problem.batch_invariant else min(len(choices), 2)
        for transposed, oriented in self._orientations(problem):
            for number, arithmetic in enumerate(choices[:count]):
                widths = list(tile_shapes(self.isa, arithmetic))
                needed = ceil_div(oriented.n, arithmetic.lanes(self.isa))
                narrowed = [min(max(needed, widths[0]), widths[-1])]
                is_uneven = widths[-1] < needed < 4 * widths[-1] and not problem.b.packing
                for vectors in widths[-2:] if is_uneven else narrowed:
                    yield self._config(oriented, transposed, number, arithmetic, vectors)

    def _config(
        self, problem: Problem, transposed: bool, number: int, arithmetic: Arithmetic, vectors: int
    ) -> BlockedConfig:
        a, b, word, is_amx = problem.a, problem.b, arithmetic.accumulator.itemsize, arithmetic.unit == "amx"
        width, level2 = vectors * arithmetic.lanes(self.isa), self.device.level2_bytes
        slices = _slices(problem, max(4 * max(problem.m, problem.n), 512), is_amx)
        strips = ceil_div(cost.average_rows(problem), tile_shapes(self.isa, arithmetic)[vectors])
        # Read across its rows, A depends on the micro-kernel's prefetching, and is fetched again for each block of B.
        a_bytes = problem.m * problem.k * word
        is_brief = problem.n <= 256 or (a.strides[3] % 1024 and a_bytes <= 8 * level2)
        is_handy = a.row_major or a_bytes <= level2 // 4 or (a.column_major and self.isa.has_masks and is_brief)
        pack_a = not (self._reads_a(problem, arithmetic) and is_handy)
        pack_b = not self._reads_b(problem, arithmetic, vectors)

        # A block of B takes half of the second cache. Only the columns may change if the rows' bits must not.
        room, steps = level2 // 2, 1024 if is_amx else max(2048 // word, 256)
        b_bytes, pitch = problem.n * problem.k * word, abs(b.strides[2])
        # Rows a large power of two apart share too few of the cache's sets for a block to stay there unpacked.
        stays_cached = min(problem.k, steps) * pitch <= level2 or (pitch % 1024 and b_bytes <= 8 * level2)
        if not (problem.batch_invariant or is_amx):
            if not pack_a and a.row_major and (problem.n <= width or (b.packing and strips <= 4)):
                steps = min(room // (width * word), 4096)  # the longer the runs of the large operand, the better
            elif (
                b_bytes > room
                and strips <= (1 if stays_cached else 4)
                and not (b.packing or runs_along_k(b.transposed()))
            ):
                # B streams by in long rows, a few at a time.
                steps, room, stays_cached = max(16, _LEVEL1_BYTES // 2 // (problem.n * word)), level2 // 4, True
        if not b.packing and b_bytes > _LEVEL1_BYTES:
            pack_b |= strips > 24 or not stays_cached

        depth = _even_blocks(ceil_div(problem.k, slices), steps * arithmetic.group, DEPTH_UNIT if is_amx else 16)
        columns = _even_blocks(problem.n, min(room // (depth // arithmetic.group * word), 4096), width)
        return BlockedConfig(depth, slices, transposed, columns, vectors, number, pack_a, pack_b)


class Dot(_BlockedFamily[DotConfig]):
    name = "cpu.dot"
    idea = "few rows or columns: dot products along K, with the large operand read once where it lies"
    config_type = DotConfig

    def refusal(self, problem: Problem) -> str | None:
        if problem.batch_invariant:
            return "it adds in another order than the kernel for many rows, so it is not batch-invariant"
        return "it cannot read a packed B" if problem.b.packing else None

    def _mismatch(self, problem: Problem, config: DotConfig) -> str | None:
        return None

    def _blocking(self, problem: Problem, config: DotConfig) -> Blocking:
        choices = candidates(problem, self.isa)
        arithmetic = next(each for each in choices if each.unit not in ("amx", "int8 quads"))
        b, rows = problem.b, dot.tile_rows(self.isa, arithmetic)
        # With one strip of rows B is only read once. Else a block of it waits in the cache for the next strip.
        room = self.device.level2_bytes // 8 if problem.m > rows else 1 << 30
        columns = min(room // (min(config.depth, max(problem.k, 1)) * b.dtype.itemsize), 2048)
        return Blocking(
            problem,
            self.isa,
            arithmetic,
            kernel=dot.DotProducts(self.isa, arithmetic, b.dtype, b.conjugate, b.column_major),
            tile_rows=rows,
            width=dot.WIDTH,
            block_depth=config.depth,
            block_columns=round_up(max(columns, 1), 16),
            slices=config.slices,
            pack_a=not (is_stored_as(problem.a, arithmetic.a) and problem.a.row_major),
            pack_b=False,
            style="dot",
        )

    def configs(self, problem: Problem) -> Iterator[DotConfig]:
        for transposed, oriented in self._orientations(problem):
            if not transposed or oriented.m <= 64:
                slices = _slices(oriented, max(4 * max(problem.m, problem.n), 512))
                most = _LEVEL1_BYTES // (min(oriented.m, 4) * oriented.accumulator.itemsize)
                yield DotConfig(_even_blocks(ceil_div(problem.k, slices), most, DEPTH_UNIT), slices, transposed)


class Axpy(Dot):
    name = "cpu.axpy"
    idea = "one or two rows or columns: multiples of the large operand's rows are added up as it streams by"

    def refusal(self, problem: Problem) -> str | None:
        if not any(oriented.b.row_major for _, oriented in self._orientations(problem)):
            return "it needs B's rows, or A's columns, to be contiguous"
        return super().refusal(problem)

    def _mismatch(self, problem: Problem, config: DotConfig) -> str | None:
        return None if problem.b.row_major else "the rows that stream by must be contiguous"

    def _blocking(self, problem: Problem, config: DotConfig) -> Blocking:
        arithmetic, rows = plain(problem.accumulator), axpy.tile_rows(self.isa)
        return Blocking(
            problem,
            self.isa,
            arithmetic,
            kernel=axpy.ScaledRows(self.isa, arithmetic, problem.b.dtype, problem.b.conjugate),
            tile_rows=rows,
            width=arithmetic.lanes(self.isa),
            block_depth=config.depth,
            block_columns=_even_blocks(problem.n, _LEVEL1_BYTES // (min(problem.m, rows) * arithmetic.a.itemsize), 16),
            slices=config.slices,
            pack_a=not (is_stored_as(problem.a, arithmetic.a) and problem.a.row_major),
            pack_b=False,
            style="axpy",
        )

    def configs(self, problem: Problem) -> Iterator[DotConfig]:
        for transposed, oriented in self._orientations(problem):
            if oriented.b.row_major:
                # Threads take slices of K, so that each still reads long runs.
                slices = _slices(oriented, max(256, 64 * oriented.m))
                most = 4096 if cost.average_rows(oriented) <= axpy.tile_rows(self.isa) else 16
                yield DotConfig(_even_blocks(ceil_div(problem.k, slices), most, 16), slices, transposed)
