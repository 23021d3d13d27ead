"""The production tiled kernel, templates/warptile.c, on plain values and on packed bytes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from anygemm.kernels.gpu import GpuDevice, Launch
from anygemm.kernels.simt.base import LATENCY_CYCLES, SimtFamily, k_share, multiply_add_slots
from anygemm.kernels.simt.limits import GroupRange, workgroup_refusal
from anygemm.kernels.simt.source import Kernel, ceil_div
from anygemm.kernels.simt.views import Shape, runs_along_rows, widest_chunk
from anygemm.problem import dtypes
from anygemm.problem.problem import Matrix, Problem, alignment_of

_MAX_SUM_REGISTERS = 128
_MAX_STAGED_TERMS = 64  # for each thread


@dataclass(frozen=True)
class Tile:
    tile_m: int
    tile_n: int
    tile_k: int
    thread_m: int
    thread_n: int
    splits: int = 1

    @property
    def threads(self) -> int:
        return self.tile_m // self.thread_m * (self.tile_n // self.thread_n)


class Staging(NamedTuple):
    """How a workgroup's threads share the loading of one tile. A thread loads whole quads of rows, in runs along K."""

    along_k: bool  # whether neighbouring threads are neighbours along K
    run: int
    k_lanes: int
    quad_lanes: int
    rows: int  # of each thread's patch
    columns: int

    @classmethod
    def of(cls, matrix: Matrix, run: int, tile_rows: int, tile: Tile) -> "Staging":
        quads, runs, along_k = tile_rows // 4, tile.tile_k // run, runs_along_rows(matrix)
        # Eight lanes cover a 32-byte sector. More would need more rows' addresses in registers.
        k_lanes = min(runs, max(tile.threads // quads, max(8, runs // 2) if along_k else 1), tile.threads)
        quad_lanes = min(quads, tile.threads // k_lanes)
        return cls(along_k, run, k_lanes, quad_lanes, tile_rows // quad_lanes, tile.tile_k // k_lanes)

    @property
    def threads(self) -> int:
        return self.k_lanes * self.quad_lanes


class Blocked(SimtFamily[Tile]):
    idea = "double-buffered tiles in workgroup memory, warp tiles and register tiles, with split-K for deep products"
    config_type = Tile
    k_per_term = 1
    tiles: tuple[Tile, ...] = (
        Tile(128, 128, 8, 16, 8),
        Tile(128, 64, 8, 8, 8),
        Tile(64, 64, 16, 8, 4),
        Tile(128, 16, 32, 4, 4),
        Tile(16, 128, 32, 4, 4),
        Tile(32, 32, 16, 4, 4),
        Tile(32, 32, 8, 4, 4),
    )
    emulated_tile = Tile(32, 32, 8, 4, 4)  # a CPU runs larger ones no faster, and takes seconds to compile them

    def __init__(self, device: GpuDevice, name: str = "blocked") -> None:
        super().__init__(device, name)

    def refusal(self, problem: Problem) -> str | None:
        if refusal := super().refusal(problem):
            return refusal
        return None if any(self.configs(problem)) else self.config_refusal(problem, self.tiles[-1])

    def config_refusal(self, problem: Problem, config: Tile) -> str | None:
        sides = (config.tile_m, config.tile_n, config.tile_k, config.thread_m, config.thread_n)
        if any(side < 4 or side > 512 or side & (side - 1) for side in sides):
            return "every side of a tile must be a power of two from 4 to 512"
        if config.tile_m < 2 * config.thread_m or config.tile_n < config.thread_n:
            return "a tile must be at least two threads high and one wide"
        depth, words = config.tile_k // self.k_per_term, problem.accumulator.itemsize // 4
        if not 2 <= depth <= 64:
            return f"tile_k must be from {2 * self.k_per_term} to {64 * self.k_per_term}"
        if config.thread_m * config.thread_n * words > _MAX_SUM_REGISTERS:
            return f"{config.thread_m} x {config.thread_n} sums of {problem.accumulator} do not fit in registers"
        if (config.tile_m + config.tile_n) * depth * words > _MAX_STAGED_TERMS * config.threads:
            return f"{config.threads} threads have too few registers to load tiles of this size"
        if config.threads * (config.thread_m * config.thread_n * words + 32) > 65536:
            return f"the sums of {config.threads} threads do not fit in one core's registers"
        return workgroup_refusal(self.device, config.threads, self._shared_memory(problem, config)) or (
            self.split_refusal(problem, config.splits, config.tile_k)
        )

    def configs(self, problem: Problem) -> Iterator[Tile]:
        for tile in (self.emulated_tile,) if self.device.emulated else self.tiles:
            for splits in sorted(self.splits_to_try(problem, self._tile_count(problem, tile), tile.tile_k)):
                if not self.config_refusal(problem, config := replace(tile, splits=splits)):
                    yield config

    def estimate(self, problem: Problem, config: Tile) -> float:
        depth, words = config.tile_k // self.k_per_term, problem.accumulator.itemsize // 4
        sums, warps = config.thread_m * config.thread_n, ceil_div(config.threads, 32)
        staged = (config.tile_m + config.tile_n) * depth / config.threads
        reads = depth * (config.thread_m + config.thread_n) / 4 * words
        # One step of one warp: its issue slots, or its share of the workgroup memory that four schedulers use.
        slots = max(
            1.1 * depth * sums * multiply_add_slots(problem) + 2 * reads + 4 * staged + 20, 8 * reads + 12 * staged
        )
        registers = (sums + 2 * (config.thread_m + config.thread_n) + staged) * words + 40
        by_memory = self.device.shared_memory // self._shared_memory(problem, config)
        resident = max(
            min(65536 // (registers * config.threads), by_memory * (1 + (self.device.kind != "cuda") * 3)), 1
        )
        per_core = ceil_div(self._tile_count(problem, config) * config.splits, self.device.cores)
        steps = max(ceil_div(k_share(problem, config.splits), config.tile_k), 1)
        work = steps * slots + sums * (6 + 2 * len(problem.epilogue.nodes))
        issuing = ceil_div(per_core * warps, 4) * work
        waiting = ceil_div(per_core, int(resident)) * (1.15 * work + (steps + 2) * max(LATENCY_CYCLES - slots, 100))
        return self.seconds(problem, config.splits, max(issuing, waiting) + 2 * LATENCY_CYCLES)

    def launch(self, kernel: Kernel, config: Tile) -> Launch:
        problem, dtype = kernel.problem, kernel.problem.accumulator
        a, b, b_span, row_limit = problem.a, problem.b.transposed(), None, 4
        if problem.groups:
            groups = GroupRange.of(problem.groups)
            b, b_span = replace(b, alignment=alignment_of(b.alignment, groups.b_stride)), groups.span(b)
            row_limit = 1  # a group may start at any row
            self._bind_groups(kernel, groups)
        a_view = kernel.bind("a", a, dtype, self._chunk_limit(a, row_limit))
        b_view = kernel.bind("b", b, dtype, self._chunk_limit(b, 4), b_span)
        kernel.bind_result((row_limit, 4))
        threads_m, threads_n = config.tile_m // config.thread_m, config.tile_n // config.thread_n
        lanes_n = min(threads_n, max(8, 32 // threads_m))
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
            a_staging=Staging.of(a, max(a_view.chunk[1], self.k_per_term), config.tile_m, config),
            b_staging=Staging.of(b, max(b_view.chunk[1], self.k_per_term), config.tile_n, config),
            packed=self.k_per_term > 1,
            grouped=problem.groups is not None,
            wide_ends=problem.groups is not None and problem.groups.ends.dtype == dtypes.INT64,
        )

    def _chunk_limit(self, matrix: Matrix, rows: int) -> Shape:
        """One word along K: more would have to be shuffled between registers to make quads."""
        return rows, max(4 // matrix.dtype.itemsize, 1)

    def _shared_memory(self, problem: Problem, tile: Tile) -> int:
        return 2 * tile.tile_k // self.k_per_term * (tile.tile_m + tile.tile_n + 8) * problem.accumulator.itemsize

    @staticmethod
    def _tile_count(problem: Problem, tile: Tile) -> int:
        row_tiles = ceil_div(problem.m, tile.tile_m) + (problem.groups.count if problem.groups else 0)
        return problem.batch_count * row_tiles * ceil_div(problem.n, tile.tile_n)

    @staticmethod
    def _bind_groups(kernel: Kernel, groups: GroupRange) -> None:
        words = groups.ends.dtype.itemsize // 4
        strides = (0, 0, 4, groups.ends.strides[3])
        ends = replace(groups.ends, dtype=dtypes.INT32, shape=(1, 1, words, groups.count), strides=strides)
        kernel.bind("ends", ends, dtypes.INT32, None)
        kernel.sizes |= {
            "part_count": groups.count,
            "first_part": groups.first,
            "last_part": groups.last,
            "rows_skipped": groups.rows_skipped,
            "b_part_step": groups.b_stride // kernel.problem.b.dtype.itemsize,
        }


class Dot4(Blocked):
    idea = "the blocked kernel on 8-bit integers, four products to an instruction"
    k_per_term = 4
    tiles = (Tile(128, 128, 32, 16, 8), Tile(128, 64, 32, 8, 8), Tile(64, 64, 64, 8, 4), Tile(32, 32, 128, 4, 4))
    emulated_tile = Tile(32, 32, 16, 4, 4)

    def __init__(self, device: GpuDevice) -> None:
        super().__init__(device, "dot4")

    def refusal(self, problem: Problem) -> str | None:
        if any(matrix.dtype not in (dtypes.INT8, dtypes.UINT8) for matrix in (problem.a, problem.b)):
            return "it multiplies only int8 and uint8"
        if problem.accumulator not in (dtypes.INT32, dtypes.UINT32):
            return f"it sums in 32-bit integers, and this product needs {problem.accumulator}"
        if getattr(self.device, "capability", 61) < 61:
            return "dp4a needs compute capability 6.1"
        return super().refusal(problem)

    def _chunk_limit(self, matrix: Matrix, rows: int) -> Shape:
        return rows, 4 if widest_chunk(matrix, (1, 4)) == (1, 4) else 1
