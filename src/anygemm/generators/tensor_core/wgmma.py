"""Hopper's family: wgmma fed by TMA. The kernel is `cuda/wgmma.cu`."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from anygemm.generators.cost_model import Demands, ModelledFamily
from anygemm.generators.family import Workspace
from anygemm.generators.gpu import Argument, CudaDevice, GpuLaunch, Pointer, TensorMap
from anygemm.generators.tensor_core import results, staging, wgmma_cost
from anygemm.generators.tensor_core.codes import decoder_parameters, decoder_source
from anygemm.generators.tensor_core.operands import STEP_BYTES, TensorOperand, arithmetic_of, size_refusal, type_refusal
from anygemm.generators.tensor_core.schedule import Jobs
from anygemm.generators.tensor_core.source import assemble, divisor, ints, read, render, view
from anygemm.generators.tensor_core.wgmma_choices import choices
from anygemm.generators.tensor_core.wgmma_layout import (
    MAX_CLUSTER,
    MAX_STAGES,
    Layout,
    WgmmaConfig,
    inputs_of,
    layout_of,
    may_alternate,
)
from anygemm.generators.tensor_core.wgmma_tail import cut_tail
from anygemm.problem import dtypes, rewrite
from anygemm.problem.coding import LINES, Coded
from anygemm.problem.features import Feature
from anygemm.problem.problem import Matrix, Problem
from anygemm.problem.sizes import ceil_div

_WARM_STEPS = 4


class Wgmma(ModelledFamily[WgmmaConfig]):
    name = "cuda.wgmma"
    idea = "persistent warpgroups multiply on Hopper's tensor cores while TMA feeds them"
    config_type = WgmmaConfig
    features = frozenset({Feature.GROUPS, Feature.CODES, Feature.REDUCTION, Feature.BATCH_INVARIANCE, Feature.SYMMETRY})
    model = wgmma_cost.MODEL

    def __init__(self, device: CudaDevice) -> None:
        self.device = device

    def limitation(self, problem: Problem) -> str | None:
        arithmetic = arithmetic_of(problem)
        if arithmetic is None or arithmetic.is_double:
            return type_refusal(problem)
        if problem.b.coded and (problem.batch_invariant or not inputs_of(problem, False).stores_by_tma):
            return "quantised weights need a result with aligned rows, and no batch invariance"
        if problem.out.reduction and not self._valid(problem, choices(self.device, problem)):
            return "none of its tiles holds whole segments of these sums"
        return size_refusal(problem)

    def config_refusal(self, problem: Problem, config: WgmmaConfig) -> str | None:
        if config.tile_m not in (64, 128, 192) or config.tile_n not in (16, 48, *range(32, 257, 32)):
            return "tile_m must be 64, 128 or 192, and tile_n 16, 48 or a multiple of 32 up to 256"
        if not 2 <= config.stages <= MAX_STAGES:
            return f"stages must be from 2 to {MAX_STAGES}"
        if not {config.cluster_m, config.cluster_n} <= {1, 2, 4} or not 1 <= config.cluster <= MAX_CLUSTER:
            return f"cluster_m and cluster_n must be 1, 2 or 4, and a cluster from 1 to {MAX_CLUSTER} blocks"
        if config.cluster_k not in (1, config.cluster) or config.slices < 1:
            return "a cluster either shares loads or divides K, and there is at least one slice"
        if problem.b.coded and (not config.swap or config.cluster > config.cluster_k or config.tail):
            return "quantised weights need swap, and neither shared loads nor tail"
        if problem.out.reduction and (config.swap or config.tail or config.alternate):
            return "a reduced product takes no swap, tail or alternate"
        if refusal := results.segment_refusal(problem, config.tile_n):
            return refusal
        if config.swap and (problem.groups or not layout_of(problem, config).stores_by_tma):
            return "swap needs a result with aligned rows, and no groups"
        layout = layout_of(problem, config)
        arithmetic = layout.inputs.arithmetic
        if config.alternate and not (
            may_alternate(layout.inputs) and config.tile_m == 128 and config.cluster_k * config.slices == 1
        ):
            return "alternate needs tile_m=128, an undivided K, no groups, and 16-bit or integer operands"
        if layout.inputs.b.k_major and config.tile_n % (8 * config.cluster_m):
            return "each block that shares B must load a multiple of 8 of its columns"
        if layout.spare_registers < 8 or (arithmetic.split and config.tile_n > 128):
            return "the tile's sums do not fit in registers"
        if (needed := layout.shared_memory(self.device.shared_memory)) > self.device.shared_memory:
            return f"it needs {needed} bytes of shared memory and the device has {self.device.shared_memory}"
        return results.slices_refusal(problem, config.cluster_k * config.slices, arithmetic.steps(problem.k))

    def configs(self, problem: Problem) -> Iterable[WgmmaConfig]:
        configs = self._valid(problem, choices(self.device, problem))
        largest = max(configs, key=lambda config: (config.tile_n, config.tile_m, config.cluster_m))
        is_large = largest.tile_m * largest.tile_n >= 128 * 128
        if is_large and not (problem.b.coded or problem.out.reduction) and cut_tail(self.device, problem, largest):
            configs.append(replace(largest, tail=True))
        return configs

    def _valid(self, problem: Problem, configs: Iterable[WgmmaConfig]) -> list[WgmmaConfig]:
        return [config for config in configs if self.config_refusal(problem, config) is None]

    def _parts(self, problem: Problem, config: WgmmaConfig) -> list[tuple[Problem, WgmmaConfig, int]]:
        """The problem whole, or its body and its tail, each with the number of jobs to skip."""
        if not config.tail or not (cut := cut_tail(self.device, problem, config)):
            return [(problem, config, 0)]
        options = self._valid(cut.tail, choices(self.device, cut.tail, common_only=True))
        best = min(options, key=lambda option: self.estimate(cut.tail, option))
        return [(cut.body, config, cut.skipped_jobs), (cut.tail, best, 0)]

    def demands(self, problem: Problem, config: WgmmaConfig, skipped_jobs: int = 0) -> Demands:
        """Of one launch, so with no tail."""
        return wgmma_cost.demands(self.device, layout_of(problem, config), skipped_jobs)

    def estimate(self, problem: Problem, config: WgmmaConfig) -> float:
        return sum(self.model.nanoseconds(self.demands(*part)) for part in self._parts(problem, config)) * 1e-9

    def emit(self, problem: Problem, config: WgmmaConfig, workspace: Workspace) -> Sequence[GpuLaunch]:
        return [launch for part in self._parts(problem, config) for launch in self._launches(*part, workspace)]

    def _launches(self, problem: Problem, config: WgmmaConfig, skipped: int, workspace: Workspace) -> list[GpuLaunch]:
        layout = layout_of(problem, config)
        oriented, arithmetic, a, b, *_ = layout.inputs
        step = STEP_BYTES // arithmetic.a.itemsize
        a_box = (step, (layout.a_rows if a.k_major else step) // config.cluster_n)
        b_box = (layout.b_swizzle // arithmetic.b.itemsize, (config.tile_n if b.k_major else step) // config.cluster_m)

        landing_bytes = 0
        if layout.coding:
            b_box = (step, min(config.tile_n, oriented.n))
            landing_bytes = config.tile_m // LINES * layout.coding.block_bytes + b_box[1] * arithmetic.step_bytes

        def maps(a_matrix: Matrix, b_matrix: Matrix) -> tuple[TensorMap, TensorMap]:
            b_map = _tensor_map(b_matrix, b_box, arithmetic.is_tf32)
            if a_matrix.coded:
                return _map_of_blocks(a_matrix, a_matrix.coded, config.tile_m), b_map
            return _tensor_map(a_matrix, a_box, arithmetic.is_tf32), b_map

        unsplit: tuple[Argument, ...] = ()
        if arithmetic.split:
            a_halves, b_halves = staging.split(a, workspace), staging.split(b, workspace)
            matrices, before = [a_halves.high, b_halves.high], [a_halves.launch, b_halves.launch]
            views = (view(matrix) for matrix in (a.lines, b.lines, a_halves.scales, b_halves.scales))
            unsplit = ((*maps(a_halves.low, b_halves.low), *views, *ints(problem.k)),)
        else:
            matrices, before = staging.stage((a, b), problem.is_gram, workspace, early=True)
        stored, after = results.in_slices(problem, arithmetic.sum, config.slices, workspace, early=True)

        a_map, b_map = maps(*matrices)
        patch = (16, layout.patch_n) if config.swap else (layout.patch_n, 16)
        out_map = _tensor_map(stored.out, patch) if layout.stores_by_tma else a_map
        stored = rewrite.transposed(stored) if config.swap else stored
        # Warming L2 takes TMA as long as loading does, which only pays where stages are small and latency rules.
        warm_steps = _WARM_STEPS if layout.stage_bytes <= 20 * 1024 and not before else 0
        jobs = layout.jobs(skipped)
        pipeline = (
            *ints(config.stages, layout.a_bytes, landing_bytes),
            self._feed(a, config.cluster_n, a_box, readers=ceil_div(oriented.n, jobs.width) * oriented.batch_count),
            self._feed(b, config.cluster_m, b_box, readers=ceil_div(oriented.m, jobs.height) * oriented.batch_count),
            *ints(warm_steps, 1 if problem.batch_invariant or (problem.is_symmetric and not jobs.mirrors) else -1),
        )
        arguments = (
            *(a_map, b_map, out_map, *unsplit),
            *(jobs.argument(arithmetic.steps(problem.k)), pipeline),
            *(divisor(config.cluster_k), divisor(config.cluster_m), results.result_argument(stored)),
        )
        launch = GpuLaunch(
            summary=_summary(layout),
            source=self._source(stored, layout, jobs),
            entry="wgmma",
            grid=(jobs.count * config.cluster, 1, 1),
            block=(32 * (layout.warps + layout.producer_warps), 1, 1),
            arguments=(arguments,),
            shared_memory=layout.shared_memory(self.device.shared_memory),
            cluster=config.cluster,
            persistent=config.cluster_k == 1,  # adding up the parts takes over the stages, so such a block has one tile
            starts_early=True,
        )
        return [*before, launch, *after]

    def _feed(self, operand: TensorOperand, sharers: int, box: tuple[int, int], readers: int) -> Argument:
        """`readers` counts the jobs, over the whole batch, that load a given tile's place in the operand."""
        is_read_once = readers <= math.prod(operand.lines.shape[:2])
        size = operand.lines.byte_count if operand.lines.coded else operand.count * operand.dtype.itemsize
        streams = is_read_once and 4 * size > self.device.l2_cache
        return ints(sharers, box[1], *(size > 1 for size in operand.lines.shape[:2]), streams)

    def _source(self, stored: Problem, layout: Layout, jobs: Jobs) -> str:
        _, arithmetic, a, b, *_ = layout.inputs
        parameters = {
            **results.result_parameters(stored, arithmetic.sum),
            **jobs.parameters,
            **decoder_parameters(layout.coding, arithmetic.a),
            "TILE_M": layout.config.tile_m,
            "TILE_N": layout.config.tile_n,
            "PARTIAL_N": layout.partial_n,
            "ITEM_BYTES": arithmetic.a.itemsize,
            "SPLIT": arithmetic.split,
            "A_K_MAJOR": a.k_major,
            "B_K_MAJOR": b.k_major,
            "B_SWIZZLE": layout.b_swizzle,
            "PATCH_N": layout.patch_n,
            "PATCH_BUFFERS": layout.patch_buffers(self.device.shared_memory),
            "STORES_BY_TMA": layout.stores_by_tma,
            "ALTERNATE": layout.config.alternate,
            "SWAPPED": layout.config.swap,
            "HELD_PATCHES": layout.held_patches,
            "HOLDS_FINISHED": layout.holds_finished,
            "A_IN_REGISTERS": layout.a_in_registers,
            "SCALES_SUMS": layout.scales_sums,
            "MAY_DIVIDE_K": layout.may_divide_k,
            "RESIDENT_BLOCKS": layout.resident_blocks,
            "PRODUCER_WARPS": layout.producer_warps,
            "PRODUCER_REGISTERS": layout.producer_registers,
            "CONSUMER_REGISTERS": layout.consumer_registers,
        }
        # After the descriptors come the signs of A and B, for floats, and whether each is transposed, for halves.
        modifiers = [1, 1] if arithmetic.sum == dtypes.FLOAT32 else []
        modifiers += [int(not a.k_major), int(not b.k_major)][layout.a_in_registers :] * (arithmetic.a.itemsize == 2)
        instruction = render(
            "wgmma_instruction.cuh.j2",
            columns=layout.partial_n or layout.config.tile_n,
            a_in_registers=layout.a_in_registers,
            depth=32 // arithmetic.a.itemsize,
            types=arithmetic.ptx,
            modifiers="".join(f", {modifier}" for modifier in modifiers),
            constraint="f" if arithmetic.sum == dtypes.FLOAT32 else "r",
        )
        files = ["schedule.cuh", "hopper.cuh", "wgmma_pipeline.cuh", "wgmma_store.cuh", "wgmma_sum.cuh"]
        files += ["wgmma_split.cuh"] * arithmetic.split + ["wgmma.cu"]
        decoder = decoder_source(layout.coding)
        return assemble(parameters, results.result_source(stored), instruction, decoder, *map(read, files))


def _tensor_map(matrix: Matrix, box: tuple[int, int], rounds_to_tf32: bool = False) -> TensorMap:
    """Describes a matrix with contiguous, aligned rows, swizzled by the width of the box."""
    row_bytes = box[0] * matrix.dtype.itemsize
    unused = 16 * math.ceil(matrix.shape[3] * matrix.dtype.itemsize / 16)  # an axis of length 1 still needs a stride
    return TensorMap(
        base=Pointer.to(matrix),
        itemsize=matrix.dtype.itemsize,
        shape=matrix.shape[::-1],
        strides=tuple(stride or unused for stride in matrix.strides[2::-1]),
        box=(*box, 1, 1),
        swizzle=row_bytes if row_bytes > 16 else 0,
        rounds_to_tf32=rounds_to_tf32,
    )


def _map_of_blocks(lines: Matrix, coded: Coded, tile: int) -> TensorMap:
    """Its rows are the halves of blocks."""
    half, panels = coded.coding.block_bytes // 2, ceil_div(lines.shape[2], LINES)
    shape, strides = (half // 8, coded.panel_bytes // half, panels, 1), (half, coded.panel_bytes, coded.panel_bytes)
    return TensorMap(Pointer.to(lines), 8, shape, strides, box=(half // 8, 2, tile // LINES, 1), swizzle=0)


def _summary(layout: Layout) -> str:
    config, arithmetic = layout.config, layout.inputs.arithmetic
    parts = [f"wgmma on {arithmetic.ptx.partition('.')[2]} in {config.tile_m}x{config.tile_n} tiles"]
    parts.append(f"{config.stages} stages")
    if config.cluster_k > 1:
        parts.append(f"clusters of {config.cluster_k} that divide K")
    elif config.cluster > 1:
        parts.append(f"{config.cluster_m}x{config.cluster_n} clusters that share loads")
    return ", ".join(parts + ["A and B swapped"] * config.swap + ["one triangle, mirrored"] * layout.mirrors)
