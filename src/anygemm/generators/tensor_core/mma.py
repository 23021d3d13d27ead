"""The family for every GPU from Ampere on: mma.sync fed by cp.async. The kernel is `cuda/mma.cu`."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from anygemm.generators.family import Family, Workspace
from anygemm.generators.gpu import CudaDevice, GpuLaunch
from anygemm.generators.tensor_core import results, staging
from anygemm.generators.tensor_core.operands import (
    STEP_BYTES,
    TensorArithmetic,
    TensorOperand,
    arithmetic_of,
    operands_of,
    per_problem,
    size_refusal,
    type_refusal,
)
from anygemm.generators.tensor_core.schedule import Jobs, is_worth_halving
from anygemm.generators.tensor_core.source import assemble, ints, read, render, view
from anygemm.problem import dtypes
from anygemm.problem.features import Feature
from anygemm.problem.problem import Problem
from anygemm.problem.sizes import ceil_div, round_up

# Each tile's part for one warp, at most.
_WARP_TILES = {
    (16, 64): (16, 16),
    (64, 16): (16, 16),
    (32, 32): (16, 16),
    (32, 64): (32, 16),
    (64, 32): (16, 32),
    (64, 64): (32, 32),
    (128, 64): (64, 32),
    (128, 128): (64, 64),
}

# Multiply-adds a cycle on one multiprocessor, for 16-bit and for float64 operands, by compute capability. The H100's
# are measured; the others are from NVIDIA's data sheets, and an unlisted GPU counts as a consumer card.
_RATES = {80: (1024, 64), 90: (1200, 128), 100: (1024, 64)}
_CONSUMER_RATES = (256, 2)
_FLOAT32_RATE = 128
_FEW_STEPS = 4  # with so few, skipping the padding of the last one is worth a branch in each


@dataclass(frozen=True)
class MmaConfig:
    tile_m: int
    tile_n: int
    stages: int
    slices: int = 1  # parts of K whose sums go to a workspace, for a second launch to add up
    realign: bool = False  # first copies the operands that cannot be read 16 bytes at a time


def _arithmetic(problem: Problem) -> TensorArithmetic | None:
    arithmetic = arithmetic_of(problem)
    if arithmetic and arithmetic.split:
        return TensorArithmetic(dtypes.FLOAT32, dtypes.FLOAT32, dtypes.FLOAT64)
    if arithmetic and arithmetic.a in dtypes.FLOAT8S:
        return TensorArithmetic(dtypes.FLOAT16, dtypes.FLOAT16, dtypes.FLOAT32)
    return arithmetic


def _tiles(arithmetic: TensorArithmetic) -> list[tuple[int, int]]:
    """No block has registers for more than 64 KiB of sums, with their fragments."""
    return [tile for tile in _WARP_TILES if math.prod(tile) * arithmetic.sum.itemsize <= 64 << 10]


def _shared_memory(problem: Problem, config: MmaConfig) -> int:
    """The stages, which later hold each warp's patch of sums."""
    arithmetic = _inputs(problem, False)[0]
    rows, columns = _warp_tile(problem, arithmetic, config)
    patches = config.tile_m * config.tile_n // (rows * columns) * 16 * (columns + 2) * arithmetic.sum.itemsize
    return max(config.stages * (config.tile_m + config.tile_n) * STEP_BYTES, patches)


def _warp_tile(problem: Problem, arithmetic: TensorArithmetic, config: MmaConfig) -> tuple[int, int]:
    rows, columns = _WARP_TILES[config.tile_m, config.tile_n]
    if arithmetic.sum == dtypes.COMPLEX128:
        return (32, 16) if columns == 32 else (rows, columns)
    if arithmetic.is_double:
        rows = min(rows, 32)
    is_lean = arithmetic.a.itemsize == 2 and not problem.groups  # others need more registers than the widest leaves
    return rows, columns if is_lean else min(columns, 32)


@per_problem
def _inputs(problem: Problem, in_place: bool) -> tuple[TensorArithmetic, TensorOperand, TensorOperand]:
    arithmetic = _arithmetic(problem)
    assert arithmetic is not None
    is_wide = arithmetic.a.itemsize > 1
    return arithmetic, *operands_of(problem, arithmetic, (is_wide, is_wide), any_strides=is_wide and in_place)


def _inputs_for(problem: Problem, config: MmaConfig) -> tuple[TensorArithmetic, TensorOperand, TensorOperand]:
    """The largest tiles have no registers for the many addresses of small chunks."""
    return _inputs(problem, not config.realign and config.tile_m <= 64)


def _jobs(problem: Problem, config: MmaConfig) -> Jobs:
    """A complex sum's cross terms are added in another order on each side of the diagonal."""
    tile = config.tile_m, config.tile_n
    mirrors = problem.is_symmetric and (problem.accumulator.kind == "c" or is_worth_halving(problem, *tile))
    return Jobs(problem, *tile, config.slices, mirrors=mirrors)


class Mma(Family[MmaConfig]):
    name = "cuda.mma"
    idea = "warps multiply on tensor cores with mma.sync, from a ring of stages that cp.async fills"
    config_type = MmaConfig
    features = frozenset({Feature.GROUPS, Feature.BATCH_INVARIANCE, Feature.COMPLEX, Feature.SYMMETRY})

    def __init__(self, device: CudaDevice) -> None:
        self.device = device
        self.half_rate, self.double_rate = _RATES.get(device.capability, _CONSUMER_RATES)
        if device.float64_ratio > 2:  # an H20 or an H800 has an H100's architecture, with its float64 units cut down
            self.double_rate = min(self.double_rate, max(_FLOAT32_RATE // device.float64_ratio, 1))

    def limitation(self, problem: Problem) -> str | None:
        arithmetic = _arithmetic(problem)
        if arithmetic is None:
            return type_refusal(problem)
        if arithmetic.is_double and arithmetic.sum != problem.accumulator and self.double_rate < 128:
            return "exact float32 products need float64 tensor cores, which are slower here than ordinary ones"
        return size_refusal(problem)

    def config_refusal(self, problem: Problem, config: MmaConfig) -> str | None:
        arithmetic = _inputs(problem, False)[0]
        if (config.tile_m, config.tile_n) not in (tiles := _tiles(arithmetic)):
            return "for these types the tile must be one of " + ", ".join(
                f"{rows}x{columns}" for rows, columns in tiles
            )
        if config.stages < 2 or config.slices < 1:
            return "it needs at least two stages and one slice"
        if (needed := _shared_memory(problem, config)) > self.device.shared_memory:
            return f"it needs {needed} bytes of shared memory and the device has {self.device.shared_memory}"
        return results.slices_refusal(problem, config.slices, arithmetic.steps(problem.k))

    def configs(self, problem: Problem) -> Iterable[MmaConfig]:
        arithmetic, *operands = _inputs(problem, False)
        may_choose = [each.staged for each in operands] != [each.staged for each in _inputs(problem, True)[1:]]
        steps, tiles = arithmetic.steps(problem.k), _tiles(arithmetic)
        areas = [round_up(problem.m, rows) * round_up(problem.n, columns) for rows, columns in tiles]
        for (tile_m, tile_n), area in zip(tiles, areas, strict=True):
            if area > 2 * min(areas):  # mostly padding
                continue
            whole = MmaConfig(tile_m, tile_n, stages=3 if tile_m == 128 and not arithmetic.is_double else 4)
            count = _jobs(problem, whole).count
            resident = self._resident_blocks(problem, whole)
            filling = {min(depth * self.device.cores // count, steps // 4) for depth in (1, resident, 2 * resident)}
            evening = {2, 3, 4} if count < 4 * self.device.cores < 16 * count and steps >= 32 else set()  # a last wave
            for slices in sorted({1, *filling, *evening} - {0}):
                if results.slices_refusal(problem, slices, steps) is None:
                    for realign in (False, True)[: 1 + (may_choose and tile_m <= 64)]:
                        yield replace(whole, slices=slices, realign=realign)

    def estimate(self, problem: Problem, config: MmaConfig) -> float:
        device = self.device
        arithmetic, a, b = _inputs_for(problem, config)
        step = STEP_BYTES // arithmetic.a.itemsize
        products = config.tile_m * config.tile_n * step
        products *= 4 if arithmetic.sum == dtypes.COMPLEX128 else 1
        if arithmetic.is_double:  # slow enough to hide the loads, and to run at the full clock
            step_cycles = products / self.double_rate * 1.04 + 24
        else:
            rate = self.half_rate * 2 / arithmetic.a.itemsize
            lines = config.tile_m * (1 + (a.alignment < 128)) + config.tile_n * (1 + (b.alignment < 128))
            step_cycles = max(products / rate * 1.05 + (config.tile_m + config.tile_n) * 1.25, 4 * lines)
        steps = ceil_div(arithmetic.steps(problem.k), config.slices)
        waves = ceil_div(_jobs(problem, config).count, device.cores)
        cycles = max(waves * step_cycles, 450) * steps + waves * config.tile_m * config.tile_n / 6
        results_count = problem.batch_count * problem.m * problem.n
        traffic = (a.count + b.count) * arithmetic.a.itemsize + results_count * problem.out.dtype.itemsize
        extra_traffic = a.staging_bytes + b.staging_bytes + (config.slices > 1) * config.slices * results_count * 8
        launches = 1 + (a.staged or b.staged) + (config.slices > 1)
        bandwidth = 0.85 * device.bandwidth
        return 2.5e-6 * launches + extra_traffic / bandwidth + max(cycles / device.clock, traffic / bandwidth)

    def _resident_blocks(self, problem: Problem, config: MmaConfig) -> int:
        arithmetic, a, b = _inputs_for(problem, config)
        rows, columns = _warp_tile(problem, arithmetic, config)
        threads = 32 * config.tile_m * config.tile_n // (rows * columns)
        fragments = (rows + columns * (1 + (arithmetic.sum.kind == "c"))) // 2 * (1 + arithmetic.is_double)
        held = (config.tile_m * (a.chunk < 4) + config.tile_n * (b.chunk < 4)) * 64 // threads
        others = 40 + 24 * bool(problem.operands or problem.groups or min(a.chunk, b.chunk) < 16)
        others += 24 * (arithmetic.sum.kind == "c")
        registers = rows * columns * arithmetic.sum.itemsize // 128 + fragments + held + others
        by_memory = self.device.shared_memory_per_core // (_shared_memory(problem, config) + 1024)
        return max(1, min(by_memory, 65536 // (threads * registers), 4))

    def emit(self, problem: Problem, config: MmaConfig, workspace: Workspace) -> Sequence[GpuLaunch]:
        arithmetic, a, b = _inputs_for(problem, config)
        early = self.device.capability >= 90
        matrices, before = staging.stage((a, b), workspace, early)
        stored, after = results.in_slices(problem, arithmetic.sum, config.slices, workspace, early)
        jobs, (warp_m, warp_n) = _jobs(problem, config), _warp_tile(problem, arithmetic, config)
        parameters = {
            **results.result_parameters(stored, arithmetic.sum),
            **jobs.parameters,
            "Item": arithmetic.a,
            "Part": dtypes.part_of(arithmetic.a),
            "PartSum": dtypes.part_of(arithmetic.sum),
            "TILE_M": config.tile_m,
            "TILE_N": config.tile_n,
            "WARP_M": warp_m,
            "WARP_N": warp_n,
            "STAGES": config.stages,
            "A_K_MAJOR": a.k_major,
            "B_K_MAJOR": b.k_major,
            "RESIDENT_BLOCKS": self._resident_blocks(problem, config),
            "STOPS_AT_K": arithmetic.is_double and arithmetic.steps(problem.k) <= _FEW_STEPS,
            "A_CHUNK": a.chunk,
            "B_CHUNK": b.chunk,
            "A_CONJUGATE": a.lines.conjugate,
            "B_CONJUGATE": b.lines.conjugate,
            "ROUNDS_TO_TF32": arithmetic.is_tf32,
        }
        instruction = render(
            "mma_instruction.cuh.j2",
            depth=32 // arithmetic.a.itemsize,
            types=arithmetic.ptx,
            constraint="f" if arithmetic.sum == dtypes.FLOAT32 else "r",
        )
        source = assemble(parameters, results.result_source(stored), instruction, read("schedule.cuh"), read("mma.cu"))
        launch = GpuLaunch(
            summary=f"mma.sync on {arithmetic.ptx.partition('.')[2]} in {config.tile_m}x{config.tile_n} tiles, "
            f"{config.stages} stages{', one triangle, mirrored' * jobs.mirrors}",
            source=source,
            entry="mma",
            grid=(jobs.count, 1, 1),
            block=(32 * (config.tile_m // warp_m) * (config.tile_n // warp_n), 1, 1),
            arguments=(
                *map(view, matrices),
                *ints(problem.k),
                jobs.argument(arithmetic.steps(problem.k)),
                results.result_argument(stored),
            ),
            shared_memory=_shared_memory(problem, config),
            starts_early=early and (bool(before) or bool(__import__("os").environ.get("MMA_EARLY"))),
        )
        return [*before, launch, *after]
