"""The families of the production tiled kernel, templates/warptile.c, which opens with a diagram of its tiling.

A workgroup computes a tile_m x tile_n tile of the result, and each thread keeps thread_m x thread_n sums in registers.
Each *step* multiplies tile_k elements of K, from tiles of A and B that are double-buffered in workgroup memory.

A *term* is one input of a multiply-add instruction. For `GpuBlocked` it is one element, and for `Dot4` it is four 8-bit
elements of K in one word. A *quad* is a vector of four terms, from neighbouring rows of A or columns of B.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from anygemm.core.features import Feature
from anygemm.core.matrix import Matrix, alignment_of
from anygemm.core.problem import Problem
from anygemm.generators.cost_model import Demands, partial_sectors
from anygemm.generators.gpu import GpuDevice, GpuLaunch
from anygemm.generators.simt.base import CORE_REGISTERS, SimtFamily, k_share
from anygemm.generators.simt.limits import workgroup_refusal
from anygemm.generators.simt.source import Kernel
from anygemm.generators.simt.views import KernelView, runs_along_rows, widest_chunk
from anygemm.support import dtypes
from anygemm.support.dtypes import DType
from anygemm.support.sizes import ceil_div

_MAX_REGISTERS = 255  # for one thread of an NVIDIA GPU
_DECODING_SLOTS = 50  # estimated issue slots to decode one quantised weight, with the addresses of its words
_CORE_SHARED_MEMORY = 192 << 10  # the bytes of workgroup memory that the cost model assumes in a core


@dataclass(frozen=True)
class Tile:
    """A configuration of the tiled kernel."""

    tile_m: int
    tile_n: int
    tile_k: int
    thread_m: int
    thread_n: int
    split_k: int = 1

    @property
    def threads(self) -> int:
        return self.tile_m // self.thread_m * (self.tile_n // self.thread_n)


class Footprint(NamedTuple):
    """The estimated resources that one workgroup takes from a core."""

    registers: int  # for each thread
    shared_memory: int  # in bytes
    slots: float  # the cycles for which one step of one warp keeps its scheduler busy


@functools.lru_cache(maxsize=1024)
def _footprint(tile: Tile, k_per_term: int, accumulator: DType, cost: int = 1) -> Footprint:
    """Estimates a tile's footprint. `cost` is the issue slots of one multiply-add.

    The coefficients of `slots` are empirical, as are the two allowances of 16 registers for the epilogue and addresses.
    """
    depth, words = tile.tile_k // k_per_term, accumulator.itemsize // 4
    sums, fragments = tile.thread_m * tile.thread_n, tile.thread_m + tile.thread_n
    staged = ceil_div((tile.tile_m + tile.tile_n) * depth, tile.threads)  # terms that a thread copies in a step
    reads = depth * fragments / 4 * words  # a thread's 16-byte reads of workgroup memory in a step
    issuing = (depth * sums * cost + (2.7 * reads + 2 * staged + 4 * depth + 48) / cost) * (1 + 1 / sums)
    return Footprint(
        registers=(sums + 2 * fragments + staged + 16) * words + 16,  # fragments are double-buffered
        # There are two stages, and each line of both tiles is padded by a quad.
        shared_memory=2 * depth * (tile.tile_m + tile.tile_n + 8) * accumulator.itemsize,
        slots=max(issuing, 12 * reads + 8 * staged),  # workgroup memory, shared by four schedulers, may be the limit
    )


class Staging(NamedTuple):
    """Describes how a workgroup's threads share the loading of one tile of A, or of the transpose of B.

    The tile is divided into blocks of `height` rows by `run` elements of K. A grid of `row_lanes` x `k_lanes` threads
    takes one block each, and that grid repeats until it covers the tile.
    """

    along_k: bool  # whether neighbouring threads are neighbours along K
    height: int
    run: int
    k_lanes: int
    row_lanes: int
    rows: int  # a thread loads rows x columns elements in all
    columns: int

    @classmethod
    def of(cls, matrix: Matrix, view: KernelView, k_per_term: int, tile_rows: int, tile: Tile) -> "Staging":
        run, along_k = max(view.chunk[1], k_per_term), runs_along_rows(matrix)
        # A vector of 32-bit elements along K is stored to workgroup memory one element at a time. Otherwise a thread
        # loads four rows, and stores them as quads.
        height = 1 if view.chunk[1] > 1 and view.dtype.itemsize == 4 else 4
        blocks, runs = tile_rows // height, tile.tile_k // run
        # Eight threads along K cover a 32-byte sector. With more of them, each thread would load from more rows, and
        # need more registers for their addresses.
        k_lanes = min(runs, max(tile.threads // blocks, max(8, runs // 2) if along_k else 1), tile.threads)
        row_lanes = min(blocks, tile.threads // k_lanes)
        return cls(along_k, height, run, k_lanes, row_lanes, tile_rows // row_lanes, tile.tile_k // k_lanes)

    @property
    def threads(self) -> int:
        return self.k_lanes * self.row_lanes


class GpuBlocked(SimtFamily[Tile]):
    idea = "double-buffered tiles in workgroup memory, warp tiles and register tiles, with split-K for deep products"
    config_type = Tile
    features = frozenset(
        {
            Feature.GROUPS,
            Feature.SOME_GROUPS,
            Feature.GROUPS_OF_K,
            Feature.CODES,
            Feature.SCATTER,
            Feature.BATCH_INVARIANCE,
            Feature.NO_DEPTH,
            Feature.COMPLEX,
            Feature.SYMMETRY,
            Feature.ALGEBRA,
            Feature.COMMON_BITS,
        }
    )
    k_per_term = 1  # the elements of K in one term
    # The candidates. The last is the smallest, and is kept when the others need too many registers.
    tiles: tuple[Tile, ...] = (
        Tile(128, 256, 8, 8, 16),
        Tile(64, 128, 16, 8, 8),
        Tile(128, 64, 8, 8, 8),
        Tile(64, 64, 16, 8, 4),
        Tile(128, 16, 32, 4, 4),
        Tile(16, 128, 32, 4, 4),
        Tile(32, 32, 16, 4, 4),
        Tile(32, 32, 8, 4, 4),
    )
    emulated_tile = Tile(32, 32, 8, 4, 4)  # a CPU runs larger tiles no faster, and takes seconds to compile them

    def __init__(self, device: GpuDevice, name: str = "blocked") -> None:
        super().__init__(device, name)
        self._suitable_tiles = functools.cache(self._find_suitable_tiles)

    def limitation(self, problem: Problem) -> str | None:
        if refusal := super().limitation(problem):
            return refusal
        if not (problem.k or problem.algebra.pads_with_zeros):
            return "it takes at least one step, and has no term to repeat in it"
        return None if any(self.configs(problem)) else self.config_refusal(problem, self.tiles[-1])

    def config_refusal(self, problem: Problem, config: Tile) -> str | None:
        sides = (config.tile_m, config.tile_n, config.tile_k, config.thread_m, config.thread_n)
        if any(side < 4 or side > 512 or side & (side - 1) for side in sides):
            return "every side of a tile must be a power of two from 4 to 512"
        if config.tile_m < 2 * config.thread_m or config.tile_n < config.thread_n:
            return "a tile must be at least two threads high and one wide"
        if not 2 <= config.tile_k // self.k_per_term <= 64:
            return f"tile_k must be from {2 * self.k_per_term} to {64 * self.k_per_term}"
        return self._size_refusal(config, problem.accumulator) or self.split_refusal(
            problem, config.split_k, config.tile_k
        )

    def configs(self, problem: Problem) -> Iterator[Tile]:
        tiles = self._tiles_for(problem)
        areas = [self._tile_count(problem, tile) * tile.tile_m * tile.tile_n for tile in tiles]
        for tile, area in zip(tiles, areas, strict=True):
            if area <= 2 * min(areas):  # skip a tile whose padding more than doubles the work
                for splits in self.splits_to_try(problem, area // (tile.tile_m * tile.tile_n), tile.tile_k):
                    yield Tile(tile.tile_m, tile.tile_n, tile.tile_k, tile.thread_m, tile.thread_n, splits)

    def work(self, problem: Problem, config: Tile) -> Demands:
        """Returns the busiest core's demands, which `MODEL` in base.py describes. The constants are empirical."""
        if self.device.emulated:  # a CPU pays for barriers and gains nothing by workgroup memory
            return self.emulated_work(problem, self._tile_count(problem, config) * config.split_k, 2)
        cost = self.multiply_add_slots(problem)
        registers, shared_memory, slots = _footprint(config, self.k_per_term, problem.accumulator, cost)
        slots += bool(problem.b.coded) * _DECODING_SLOTS * config.tile_n * config.tile_k // config.threads
        # `ending` is a warp's issue slots for the epilogue and the stores.
        ending = config.thread_m * config.thread_n * (6 + 2 * len(problem.epilogue.nodes))
        steps = max(ceil_div(k_share(problem, config.split_k), config.tile_k), 1)
        per_core = ceil_div(self._tile_count(problem, config) * config.split_k, self.device.cores)
        resident = min(CORE_REGISTERS // (registers * config.threads), _CORE_SHARED_MEMORY // shared_memory)
        cycle, lone_steps = 1e9 / self.device.clock, ceil_div(per_core, resident) * steps
        run_bytes = 32 * problem.out.dtype.itemsize  # a warp stores about 32 neighbouring results together
        each_scheduler = per_core * ceil_div(config.threads, 32) / 4 * cycle
        return {
            "tiles": 1,
            "code": slots * cycle,  # the first step has to fetch the loop's instructions
            "first_ending": ending * cycle,
            "narrow_stores": (config.split_k == 1) * self._narrow_stores(problem),
            "partial_sectors": (config.split_k == 1) * partial_sectors(self.device, problem.out, run_bytes),
            "issue": each_scheduler * steps * slots,
            "ending": each_scheduler * ending,
            "steps": lone_steps,
            "lone_issue": lone_steps * slots * cycle / 2,  # halved, as the warp's loads are in flight meanwhile
        }

    def _narrow_stores(self, problem: Problem) -> float:
        """Estimates the extra nanoseconds if poor alignment splits the store of four neighbouring results into pieces.

        Each piece writes only part of a sector. Every extra piece is charged as two more passes over the result.
        """
        out = problem.out
        pieces = 4 * out.dtype.itemsize // max(out.line_alignment, out.dtype.itemsize) if problem.n > 4 else 1
        out_bytes = problem.batch_count * problem.m * problem.n * out.dtype.itemsize
        return max(pieces - 1, 0) * 2e9 * out_bytes / self.device.bandwidth

    def launch(self, kernel: Kernel, config: Tile) -> GpuLaunch:
        problem, dtype = kernel.problem, kernel.problem.accumulator
        a, b, row_limit = problem.a, problem.b.transposed(), 4
        if problem.ends:
            kernel.bind_ends(problem.ends)
        if groups := problem.groups:
            b = replace(b, alignment=alignment_of(b.alignment, groups.stride))
            row_limit = 1  # a group may start at any row, so no vector can span rows
            kernel.sizes |= {"first_part": groups.first, "last_part": groups.last, "rows_skipped": groups.rows_skipped}
        # A group of K may start at any element, so such a product reads no vector along K.
        a_run, b_run = (1 if problem.depth_ends else self._k_run(matrix, config) for matrix in (a, b))
        a_view, b_view = kernel.bind("a", a, dtype, (row_limit, a_run)), kernel.bind("b", b, dtype, (4, b_run))
        kernel.bind_result((row_limit, 4))
        threads_m, threads_n = config.tile_m // config.thread_m, config.tile_n // config.thread_n
        lanes_n = min(threads_n, max(8, 32 // threads_m))  # a warp is 4 x 8 threads, if the tile allows
        group_count = self._tile_count(problem, config)
        return kernel.launch(
            "warptile.c",
            f"{group_count} tiles of {config.tile_m}x{config.tile_n}x{config.tile_k}, {config.threads} threads each",
            group_count,
            config.threads,
            tile_m=config.tile_m,
            tile_n=config.tile_n,
            tile_k=config.tile_k,
            thread_m=config.thread_m,
            thread_n=config.thread_n,
            lanes_m=min(threads_m, 32 // lanes_n),
            lanes_n=lanes_n,
            a_staging=Staging.of(a, a_view, self.k_per_term, config.tile_m, config),
            b_staging=Staging.of(b, b_view, self.k_per_term, config.tile_n, config),
            # The next tiles' loads are issued last in a step, after the barrier. Vulkan's compiler would delay such
            # loads until their use, so WebGPU issues them before the barrier.
            loads_last=self.device.kind != "webgpu",
            # On WebGPU a shallow tile takes two steps in each trip of the loop: see warptile.c.
            in_pairs=self.device.kind == "webgpu" and config.tile_k <= 16 * self.k_per_term,
            packed=self.k_per_term > 1,
        )

    def _k_run(self, matrix: Matrix, tile: Tile) -> int:
        """Returns the most elements along K that one load may move.

        The limit is usually one 32-bit word, since building quads from longer vectors would mean shuffling registers.
        CUDA gains by loading whole vectors of 32-bit elements and storing each element singly, except in a deep tile,
        where those stores would have bank conflicts.
        """
        if self.device.kind == "cuda" and matrix.dtype.itemsize == 4 and tile.tile_k <= 16:
            return _whole_run(matrix)
        return max(4 // matrix.dtype.itemsize, 1)

    def _tiles_for(self, problem: Problem) -> list[Tile]:
        """An algebra's step needs registers for its terms, so with the most sums a thread would spill."""
        tiles = self._suitable_tiles(problem.accumulator)
        return [tile for tile in tiles if not problem.algebra or tile.thread_m * tile.thread_n <= 64]

    def _size_refusal(self, tile: Tile, accumulator: DType) -> str | None:
        registers, shared_memory, _ = _footprint(tile, self.k_per_term, accumulator)
        if refusal := workgroup_refusal(self.device, tile.threads, shared_memory):
            return refusal
        if registers > min(_MAX_REGISTERS, CORE_REGISTERS // tile.threads):
            return f"each of its {tile.threads} threads would need {registers} registers for {accumulator}"
        return None

    def _find_suitable_tiles(self, accumulator: DType) -> list[Tile]:
        """Returns the candidate tiles that the device can hold, and run at full speed, with sums of this type."""
        *larger, smallest = (self.emulated_tile,) if self.device.emulated else self.tiles
        if self.device.kind == "webgpu":  # a large register tile that is also deep runs at half speed there
            larger = [tile for tile in larger if tile.thread_n < 8 or tile.tile_k <= 8 * self.k_per_term]
        quick = [each for each in larger if _footprint(each, self.k_per_term, accumulator)[0] <= self.device.registers]
        return [tile for tile in (*quick, smallest) if not self._size_refusal(tile, accumulator)]

    @staticmethod
    def _tile_count(problem: Problem, tile: Tile) -> int:
        """Returns the workgroups for one split of K. Each group of rows may add one partial row of tiles."""
        row_tiles = ceil_div(problem.m, tile.tile_m) + (problem.groups.count if problem.groups else 0)
        return problem.batch_count * row_tiles * ceil_div(problem.n, tile.tile_n)


class Dot4(GpuBlocked):
    """The tiled kernel for int8 and uint8, whose multiply-add is a dot product of four bytes (dp4a on NVIDIA)."""

    idea = "the blocked kernel on 8-bit integers, four products to an instruction"
    features = GpuBlocked.features - {Feature.GROUPS_OF_K}
    k_per_term = 4
    tiles = (
        Tile(128, 128, 32, 8, 16),
        Tile(128, 64, 32, 8, 8),
        Tile(64, 64, 64, 8, 4),
        Tile(32, 32, 128, 4, 4),
        Tile(32, 32, 32, 4, 4),
    )
    emulated_tile = Tile(32, 32, 16, 4, 4)

    def __init__(self, device: GpuDevice) -> None:
        super().__init__(device, "dot4")

    def limitation(self, problem: Problem) -> str | None:
        if any(matrix.dtype not in (dtypes.INT8, dtypes.UINT8) for matrix in (problem.a, problem.b)):
            return "it multiplies only int8 and uint8"
        if problem.algebra and not problem.algebra.counts_bits:
            return "it pairs four bytes at once, which suits only products and counts of bits"
        if problem.accumulator not in (dtypes.INT32, dtypes.UINT32):
            return f"it sums in 32-bit integers, and this product needs {problem.accumulator}"
        if getattr(self.device, "capability", 61) < 61:
            return "dp4a needs compute capability 6.1"
        return super().limitation(problem)

    def _tiles_for(self, problem: Problem) -> list[Tile]:
        """Leaves out the tiles that would spill because a factor has to be loaded one byte at a time.

        Each such byte in flight takes a register, and some need addresses too, so the estimate is 1.25 registers a
        byte.
        """
        a_bytewise, b_bytewise = (
            _whole_run(matrix) == 1 and widest_chunk(matrix, (4, 1)) != (4, 1)
            for matrix in (problem.a, problem.b.transposed())
        )

        def registers(tile: Tile) -> float:
            byte_count = (tile.tile_m * a_bytewise + tile.tile_n * b_bytewise) * tile.tile_k / tile.threads
            return _footprint(tile, self.k_per_term, problem.accumulator).registers + 1.25 * byte_count

        tiles = super()._tiles_for(problem)
        return [tile for tile in tiles if registers(tile) <= self.device.registers] or tiles[-1:]

    def _k_run(self, matrix: Matrix, tile: Tile) -> int:
        return _whole_run(matrix)


def _whole_run(matrix: Matrix) -> int:
    """Returns 4 if four elements along K can be loaded as one vector, and otherwise 1."""
    return 4 if widest_chunk(matrix, (1, 4)) == (1, 4) else 1
