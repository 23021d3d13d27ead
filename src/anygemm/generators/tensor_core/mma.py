"""The `cuda.mma` family, for every GPU from Turing on: mma.sync fed by cp.async.

The kernel is `cuda/mma.cu`. `mma_layout.py` derives its sizes from a configuration, and `mma_cost.py` is its cost
model.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from anygemm.core.features import Feature
from anygemm.core.problem import MARKED_SIDE, Problem
from anygemm.generators.cost_model import Demands, ModelledFamily
from anygemm.generators.family import Workspace
from anygemm.generators.gpu import CudaDevice, GpuLaunch
from anygemm.generators.tensor_core import mma_cost, results, staging
from anygemm.generators.tensor_core.codes import decoder_parameters, decoder_source
from anygemm.generators.tensor_core.mma_layout import (
    MmaConfig,
    MmaLayout,
    is_turing,
    mma_arithmetic,
    mma_inputs,
    tiles_for,
)
from anygemm.generators.tensor_core.operands import STEP_BYTES, depth_refusal, from_any_row, size_refusal, type_refusal
from anygemm.generators.tensor_core.source import assemble, ints, read, render, run_counts, view
from anygemm.support import dtypes
from anygemm.support.sizes import round_up

_LONG_RING_BYTES = 64 << 10  # the shared memory of the longer ring of stages that the smallest tiles may have


class Mma(ModelledFamily[MmaConfig]):
    name = "cuda.mma"
    idea = "warps multiply on tensor cores with mma.sync, from a ring of stages that cp.async fills"
    config_type = MmaConfig
    features = frozenset(
        {
            Feature.GROUPS,
            Feature.GROUPS_OF_K,
            Feature.CODES,
            Feature.REDUCTION,
            Feature.MARKS,
            Feature.SCATTER,
            Feature.BATCH_INVARIANCE,
            Feature.COMPLEX,
            Feature.SYMMETRY,
            Feature.COMMON_BITS,
        }
    )
    model = mma_cost.MODEL

    def __init__(self, device: CudaDevice) -> None:
        self.device = device

    def limitation(self, problem: Problem) -> str | None:
        arithmetic = mma_arithmetic(problem, self.device.capability)
        if arithmetic is None:
            return type_refusal(problem)
        # An SM's ordinary float32 units do 128 multiply-adds a cycle.
        if arithmetic.is_double and arithmetic.sum != problem.accumulator and mma_cost.peak_rates(self.device)[1] < 128:
            return "exact float32 products need float64 tensor cores, which are slower here than ordinary ones"
        if problem.is_scattered and not any(self.configs(problem)):
            return "it reads a scattered operand only in place, so not one of bytes, of another type or with odd runs"
        if problem.out.reduction and not any(self.configs(problem)):
            return results.segment_refusal(problem, 16)  # the width of the narrowest warp tile
        return depth_refusal(problem, mma_inputs(problem, self.device.capability, False)[1:]) or size_refusal(problem)

    def config_refusal(self, problem: Problem, config: MmaConfig) -> str | None:
        arithmetic = mma_inputs(problem, self.device.capability, False).arithmetic
        if (config.tile_m, config.tile_n) not in (tiles := tiles_for(arithmetic)):
            return "for these types the tile must be one of " + ", ".join(
                f"{rows}x{columns}" for rows, columns in tiles
            )
        if config.stages < 2 or config.split_k < 1:
            return "it needs at least two stages and one slice"
        if not (layout := MmaLayout(self.device, problem, config)).is_readable:
            return "this tile cannot read a scattered operand in place"
        if refusal := depth_refusal(problem, (layout.a, layout.b)):
            return refusal
        if (needed := layout.shared_memory) > self.device.shared_memory:
            return f"it needs {needed} bytes of shared memory and the device has {self.device.shared_memory}"
        return results.segment_refusal(problem, layout.warp_n) or results.slices_refusal(
            problem, config.split_k, arithmetic.steps(problem.k)
        )

    def configs(self, problem: Problem) -> Iterable[MmaConfig]:
        capability = self.device.capability
        (arithmetic, *aligned), (_, *in_place) = (mma_inputs(problem, capability, flag) for flag in (False, True))
        # `realign` matters only if it would copy an operand that could also be read in place.
        may_realign = [each.staged for each in aligned] != [each.staged for each in in_place]
        may_realign &= not (problem.a.scatter or problem.b.scatter or problem.depth_ends)
        steps, tiles, cores = arithmetic.steps(problem.k), tiles_for(arithmetic), self.device.cores
        areas = [round_up(problem.m, rows) * round_up(problem.n, columns) for rows, columns in tiles]
        for (tile_m, tile_n), area in zip(tiles, areas, strict=True):
            if area > 2 * min(areas):  # this tile would compute mostly padding
                continue
            stages = 2 if is_turing(capability) else 3 if tile_m == 128 and not arithmetic.is_double else 4
            whole = MmaConfig(tile_m, tile_n, stages)
            layout = MmaLayout(self.device, problem, whole)
            # For complex types, two smaller thread blocks on an SM hide each other's waits at barriers.
            if layout.parts == 2 and tile_m * tile_n > 64 * 32:
                continue
            if not layout.is_readable or results.segment_refusal(problem, layout.warp_n):
                continue
            count, resident = layout.jobs.count, layout.resident_blocks
            # `filling` holds the values of split_k that give each SM one thread block, as many as it holds, or twice
            # that, while each slice keeps at least 4 steps.
            filling = {min(per_sm * cores // count, steps // 4) for per_sm in (1, resident, 2 * resident)}
            # With between 1/4 and 4 tiles for each SM and a deep K, a small split may fill the last wave better.
            balancing = {2, 3, 4} if count < 4 * cores < 16 * count and steps >= 32 else set()
            for split_k in sorted({1, *filling, *balancing} - {0}):
                if results.slices_refusal(problem, split_k, steps) is None:
                    for realign in (False, True)[: 1 + (may_realign and tile_m <= 64)]:
                        yield from self._with_rings(problem, replace(whole, split_k=split_k, realign=realign))

    def _with_rings(self, problem: Problem, config: MmaConfig) -> Iterable[MmaConfig]:
        """Yields the configuration, and again with more stages if it would otherwise wait for its loads.

        A small tile takes little time for a step, so a few thread blocks on an SM cannot hide the latency of memory.
        """
        yield config
        stages = _LONG_RING_BYTES // ((config.tile_m + config.tile_n) * STEP_BYTES)
        if stages > config.stages + 1 and not is_turing(self.device.capability):
            layout = MmaLayout(self.device, problem, config)
            is_deep = layout.arithmetic.steps(problem.k) > config.split_k * config.stages
            if is_deep and layout.jobs.count <= 2 * self.device.cores and min(layout.a.chunk, layout.b.chunk) >= 4:
                yield replace(config, stages=stages)

    def demands(self, problem: Problem, config: MmaConfig) -> Demands:
        return mma_cost.demands(self.device, MmaLayout(self.device, problem, config))

    def emit(self, problem: Problem, config: MmaConfig, workspace: Workspace) -> Sequence[GpuLaunch]:
        # From compute capability 9.0, a launch may start `early`, before the one ahead of it ends.
        layout, early = MmaLayout(self.device, problem, config), self.device.capability >= 90
        arithmetic, a, b, jobs = layout.arithmetic, layout.a, layout.b, layout.jobs
        matrices, before = staging.stage((a, b), problem.is_gram, workspace, early)
        matrices = list(map(from_any_row, matrices)) if problem.depth_ends else matrices
        stored, after = results.in_slices(problem, arithmetic.sum, config.split_k, workspace, early)
        coding = problem.b.coding
        parameters = {
            **results.result_parameters(stored, arithmetic.sum),
            **jobs.parameters(arithmetic.step),
            **decoder_parameters(coding, arithmetic.b),
            **run_counts("A", matrices[0]),
            **run_counts("B", matrices[1]),
            "Item": arithmetic.a,
            "Part": dtypes.part_of(arithmetic.a),
            "PartSum": dtypes.part_of(arithmetic.sum),
            "TILE_M": config.tile_m,
            "TILE_N": config.tile_n,
            "WARP_M": layout.warp_m,
            "WARP_N": layout.warp_n,
            "STAGES": config.stages,
            "A_K_MAJOR": a.k_major,
            "B_K_MAJOR": b.k_major,
            "RESIDENT_BLOCKS": layout.resident_blocks,
            "TURING": layout.is_turing,
            "SUMS_STEPS_APART": layout.sums_steps_apart,
            "SHALLOW": layout.is_shallow,
            "A_CHUNK": a.chunk,
            "B_CHUNK": b.chunk,
            "A_RAGGED": a.is_ragged,
            "B_RAGGED": b.is_ragged,
            "A_CONJUGATE": a.lines.conjugate,
            "B_CONJUGATE": b.lines.conjugate,
            "MARKED_SIDE": MARKED_SIDE if problem.marks else 0,
            "ROUNDS_TO_TF32": arithmetic.is_tf32,
        }
        instruction = render(
            "mma_instruction.cuh.j2",
            **arithmetic.instruction,
            is_turing=layout.is_turing,
            constraint="f" if arithmetic.sum == dtypes.FLOAT32 else "r",
        )
        parts = results.result_source(stored), instruction, decoder_source(coding), read("schedule.cuh"), read("mma.cu")
        launch = GpuLaunch(
            summary=f"mma.sync on {arithmetic.ptx.partition('.')[2]} in {config.tile_m}x{config.tile_n} tiles, "
            f"{config.stages} stages{', one triangle, mirrored' * jobs.mirrors}",
            source=assemble(parameters, *parts),
            entry="mma",
            grid=(jobs.count, 1, 1),
            block=(32 * layout.warps, 1, 1),
            arguments=(
                *map(view, matrices),
                *ints(problem.k),
                jobs.argument(arithmetic.steps(problem.k)),
                results.result_argument(stored),
                view(problem.marks or problem.out),  # without marks, a placeholder that is never read
            ),
            shared_memory=layout.shared_memory,
            signals_early=True,
        )
        return [*before, launch, *after]
