"""The `cuda.wgmma` family, for Hopper: warpgroups multiply with wgmma while TMA loads their tiles.

The kernel is `cuda/wgmma.cu`. These modules support it:

    wgmma_layout.py       a configuration, and the threads, registers and shared memory that follow from it
    wgmma_choices.py      the candidate configurations for a problem, most of them from `wgmma_tiles.py`
    wgmma_cost.py         the cost model that ranks the candidates
    wgmma_fusion.py       the limits on picked rows, gates, norms, second results and weights in several arrays
    wgmma_tail.py         cutting off a thin last wave of tiles for a second launch
    wgmma_transfers.py    the arguments for TMA and for the prefetches
"""

import math
from collections.abc import Iterable, Sequence, Set
from dataclasses import replace

from anygemm.core import rewrite
from anygemm.core.features import Feature
from anygemm.core.problem import Problem
from anygemm.generators.cost_model import Demands, ModelledFamily
from anygemm.generators.family import Workspace
from anygemm.generators.gpu import Argument, CudaDevice, GpuLaunch, Pointer
from anygemm.generators.tensor_core import results, staging, wgmma_cost, wgmma_fusion, wgmma_transfers
from anygemm.generators.tensor_core.codes import decoder_parameters, decoder_source
from anygemm.generators.tensor_core.operands import (
    TensorOperand,
    arithmetic_of,
    depth_refusal,
    size_refusal,
    type_refusal,
)
from anygemm.generators.tensor_core.schedule import Jobs
from anygemm.generators.tensor_core.source import assemble, divisor, ints, read, render, view
from anygemm.generators.tensor_core.wgmma_choices import choices, common_choices, needs_swap
from anygemm.generators.tensor_core.wgmma_layout import (
    MAX_CLUSTER,
    MAX_STAGES,
    TILE_HEIGHTS,
    Layout,
    WgmmaConfig,
    inputs_of,
    layout_of,
    may_alternate,
    tile_widths,
)
from anygemm.generators.tensor_core.wgmma_tail import cut_tail
from anygemm.support import dtypes
from anygemm.support.sizes import ceil_div

_MOST_CLUSTERS = 65535  # CUDA's limit on a grid's z dimension, which counts the clusters


class Wgmma(ModelledFamily[WgmmaConfig]):
    name = "cuda.wgmma"
    idea = "persistent warpgroups multiply on Hopper's tensor cores while TMA feeds them"
    config_type = WgmmaConfig
    features = frozenset(
        {
            Feature.GROUPS,
            Feature.GROUPS_OF_K,
            Feature.PICKS,
            Feature.GATE,
            Feature.PARTS,
            Feature.SECOND_RESULT,
            Feature.NORM,
            Feature.RECORDS,
            Feature.CODES,
            Feature.REDUCTION,
            Feature.BATCH_INVARIANCE,
            Feature.SYMMETRY,
            Feature.COMMON_BITS,
            Feature.SQUARES,
        }
    )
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
        inputs = inputs_of(problem, needs_swap(problem))
        is_16_bit = arithmetic.b.itemsize == problem.b.dtype.itemsize == 2
        if problem.fills_squares and not (problem.out.reduction and is_16_bit and inputs.b.k_major):
            return "it sums squares only in a reduced product, whose B has contiguous columns of 16-bit floats"
        refusal = wgmma_fusion.problem_refusal(problem, inputs) or depth_refusal(problem, inputs[2:4])
        is_restricted = problem.b_parts or problem.norm or problem.records
        if not refusal and is_restricted and not self._valid(problem, choices(self.device, problem)):
            return "none of its tiles suits these arrays of weights, this norm or these records"
        return refusal or size_refusal(problem)

    def config_refusal(self, problem: Problem, config: WgmmaConfig) -> str | None:
        if config.tile_m not in TILE_HEIGHTS or config.tile_n not in range(8, 257, 8):
            return "tile_m must be 64, 128 or 192, and tile_n a multiple of 8 up to 256"
        if not 2 <= config.stages <= MAX_STAGES:
            return f"stages must be from 2 to {MAX_STAGES}"
        if not {config.cluster_m, config.cluster_n} <= {1, 2, 4, 8} or not 1 <= config.cluster <= MAX_CLUSTER:
            return f"cluster_m and cluster_n must be 1, 2, 4 or 8, and a cluster from 1 to {MAX_CLUSTER} blocks"
        if config.cluster_k not in (1, config.cluster) or config.split_k < 1:
            return "a cluster either shares loads or divides K, and there is at least one slice"
        if needs_swap(problem) and (not config.swap or config.cluster > config.cluster_k or config.tail):
            return "quantised weights, a norm and a gate of two arrays need swap, and neither shared loads nor tail"
        if problem.out.reduction and (config.swap or config.tail or config.alternate):
            return "a reduced product takes no swap, tail or alternate"
        if config.whole_rows and (config.swap or config.cluster_k > 1 or problem.is_symmetric or problem.out.reduction):
            return "whole_rows takes no swap or cluster_k, and no symmetric or reduced product"
        if refusal := results.segment_refusal(problem, config.tile_n):
            return refusal
        if config.swap and ((problem.groups and not problem.b.coded) or not layout_of(problem, config).stores_by_tma):
            return "swap needs a result with aligned rows, and no groups unless the weights are quantised"
        layout = layout_of(problem, config)
        if refusal := wgmma_fusion.config_refusal(problem, layout):
            return refusal
        arithmetic = layout.inputs.arithmetic
        if config.alternate and not (
            may_alternate(layout.inputs) and config.tile_m == 128 and config.cluster_k * config.split_k == 1
        ):
            return "alternate needs tile_m=128, an undivided K, no groups, and 16-bit or integer operands"
        if config.tile_n % (widths := tile_widths(layout.inputs, config.tile_m)).step:
            return f"for these types tile_n must be a multiple of {widths.step}"
        if layout.spare_registers < 8 or config.tile_n not in widths:  # 8 is a margin against spills
            return "the tile's sums do not fit in registers"
        if (needed := layout.shared_memory(self.device.shared_memory)) > self.device.shared_memory:
            return f"it needs {needed} bytes of shared memory and the device has {self.device.shared_memory}"
        if layout.divides_k and layout.jobs().count > _MOST_CLUSTERS:
            return f"clusters divide K for at most {_MOST_CLUSTERS} tiles"
        parts, steps = config.cluster_k * config.split_k, arithmetic.steps(problem.k)
        return results.slices_refusal(problem, parts, steps, in_cluster=config.split_k == 1 and bool(problem.b.coded))

    def completed(self, problem: Problem, config: WgmmaConfig, named: Set[str]) -> WgmmaConfig:
        """Lowers the number of stages to what fits in shared memory, unless the user named it."""
        if "stages" in named or self.config_refusal(problem, replace(config, stages=2)):
            return config
        most = layout_of(problem, replace(config, stages=2)).most_stages(self.device.shared_memory)
        return replace(config, stages=max(2, min(config.stages, most)))

    def configs(self, problem: Problem) -> Iterable[WgmmaConfig]:
        configs = self._valid(problem, choices(self.device, problem))
        # Only one candidate is also tried with a tail: the largest tile among those whose clusters of two share loads.
        paired = [config for config in configs if config.cluster_m * config.cluster_n == config.cluster == 2]
        largest = max(paired, key=lambda config: (config.tile_n, config.tile_m, config.cluster_m), default=None)
        if largest and self._may_leave_a_tail(problem, largest):
            configs.append(replace(largest, tail=True))
        return configs

    def _may_leave_a_tail(self, problem: Problem, config: WgmmaConfig) -> bool:
        """Whether the tile is large enough that smaller ones could share out its last wave, and that wave is thin."""
        is_plain = not (config.alternate or config.whole_rows or problem.out.reduction)
        return is_plain and config.tile_m * config.tile_n >= 128 * 128 and bool(cut_tail(self.device, problem, config))

    def _valid(self, problem: Problem, configs: Iterable[WgmmaConfig]) -> list[WgmmaConfig]:
        return [config for config in configs if self.config_refusal(problem, config) is None]

    def _parts(self, problem: Problem, config: WgmmaConfig) -> list[tuple[Problem, WgmmaConfig, int]]:
        """Returns the whole problem, or its body and its tail, each with its configuration and the jobs to skip."""
        if not config.tail or not (cut := cut_tail(self.device, problem, config)):
            return [(problem, config, 0)]
        options = self._valid(cut.tail, common_choices(self.device, cut.tail))
        best = min(options, key=lambda option: self.estimate(cut.tail, option))
        return [(cut.body, config, cut.skipped_jobs), (cut.tail, best, 0)]

    def demands(self, problem: Problem, config: WgmmaConfig, skipped_jobs: int = 0) -> Demands:
        """Returns the demands of a single launch of the kernel, ignoring `config.tail`."""
        return wgmma_cost.demands(self.device, layout_of(problem, config), skipped_jobs)

    def estimate(self, problem: Problem, config: WgmmaConfig) -> float:
        nanoseconds = sum(self.model.nanoseconds(self.demands(*part)) for part in self._parts(problem, config))
        return nanoseconds * 1e-9 * wgmma_cost.handicap(self.device, problem, config)

    def emit(self, problem: Problem, config: WgmmaConfig, workspace: Workspace) -> Sequence[GpuLaunch]:
        return [launch for part in self._parts(problem, config) for launch in self._launches(*part, workspace)]

    def _launches(self, problem: Problem, config: WgmmaConfig, skipped: int, workspace: Workspace) -> list[GpuLaunch]:
        """Returns the launches for one of the `_parts`: any copies, the main kernel, and any split-K reduction."""
        layout = layout_of(problem, config)
        _, arithmetic, a, b, *_ = layout.inputs
        extra: tuple[Argument, ...] = ()  # the kernel's last argument, for split, rounded, picked or normed rows
        if arithmetic.split:
            a_halves, b_halves = staging.split(a, workspace), staging.split(b, workspace)
            matrices, before = [a_halves.high, b_halves.high], [a_halves.launch, b_halves.launch]
            views = (view(matrix) for matrix in (a.lines, b.lines, a_halves.scales, b_halves.scales))
            extra = ((*views, *ints(problem.k)),)
        elif layout.inputs.rounds_rows:
            rounded = staging.round_rows(b, workspace)
            matrices, before, extra = [a.stored, rounded.values], [rounded.launch], (view(rounded.scales),)
        else:
            matrices, before = staging.stage((a, b), problem.is_gram, workspace, early=True)
        if picks := problem.a.picks:
            extra = ((Pointer.to(problem.a), Pointer.to(picks), *ints(problem.a.strides[2], 2 * problem.k)),)
        if problem.norm:
            extra = (wgmma_transfers.raw_rows(problem.a, problem.norm),)
        stored, after = results.in_slices(problem, arithmetic.sum, config.split_k, workspace, early=True)

        halves = [matrices] + ([[a_halves.low, b_halves.low]] if arithmetic.split else [])
        maps = tuple(zip(*(wgmma_transfers.operand_maps(layout, *each) for each in halves), strict=True))
        if layout.inputs.rounds_rows:
            maps = maps[0], (*maps[1], wgmma_transfers.ratios_map(layout, rounded.ratios))
        outs = (stored.out, stored.operands[-1]) if stored.second_epilogue else (stored.out,)
        out_maps = tuple(wgmma_transfers.result_maps(layout, out, stand_in=maps[0][0]) for out in outs)
        stored = rewrite.transposed(stored) if config.swap else stored
        jobs = layout.jobs(skipped)
        # With -1, every other tile of a thread block runs through K backwards. That changes the order of the additions,
        # so it is not allowed where results in different tiles must have the same bits. Normalised rows are
        # read only forwards.
        keeps_order = problem.batch_invariant or (problem.is_symmetric and not jobs.mirrors)
        turn = 1 if keeps_order or problem.norm else -1
        pipeline = (*ints(config.stages, layout.stage_bytes, layout.a_bytes, turn), *wgmma_transfers.feeds(layout))
        lookaheads = wgmma_transfers.lookaheads(layout, matrices, min(jobs.count * config.cluster, self.device.cores))
        arguments = (
            *(*maps, out_maps, *wgmma_transfers.parts_argument(layout), pipeline, lookaheads),
            jobs.argument(arithmetic.steps(problem.k)),
            *(divisor(config.cluster_k), results.result_argument(stored), *extra),
        )
        cluster = config.cluster_m * config.cluster_k, config.cluster_n
        launch = GpuLaunch(
            summary=_summary(layout),
            source=self._source(stored, layout, jobs),
            entry="wgmma",
            grid=(*cluster, min(jobs.count, _MOST_CLUSTERS)),
            block=(32 * (layout.warps + layout.producer_warps), 1, 1),
            arguments=(arguments,),
            shared_memory=layout.shared_memory(self.device.shared_memory),
            cluster=cluster,
            # Blocks that divide K exchange their partial sums through the stages' memory, so each computes one tile.
            persistent=config.cluster_k == 1,
            starts_early=True,
        )
        return [*before, launch, *after]

    def _streams(self, operand: TensorOperand, readers: int) -> bool:
        """Whether an operand is read only once and is over a quarter of L2, so that L2 should evict it first.

        `readers` is the number of tiles along the result's other side, times the products in the batch.
        """
        is_read_once = readers <= math.prod(operand.lines.shape[:2])
        size = operand.lines.byte_count if operand.lines.coded else operand.count * operand.dtype.itemsize
        return is_read_once and 4 * size > self.device.l2_cache

    def _source(self, stored: Problem, layout: Layout, jobs: Jobs) -> str:
        """Returns the kernel's source. `stored` is the problem as the kernel stores it, after any split-K and swap."""
        _, arithmetic, a, b, *_ = layout.inputs
        is_picked = bool(layout.inputs.rows.lines.picks)
        parameters = {
            **results.result_parameters(stored, arithmetic.sum),
            **jobs.parameters(arithmetic.step),
            "PICKED": is_picked,
            "PARTS": len(stored.b_parts) or 1,
            "BUFFERED": len(layout.buffered),
            "OPERAND_BYTES": layout.operand_bytes,
            "NORMED_ROWS": stored.n if stored.norm else 0,
            "NORMED_CHUNKS": layout.normed_chunks,
            "NORMED_BYTES": layout.normed_bytes,
            **({"IS_CENTRED": norm.is_centred, "NORM_VECTORS": len(norm.vectors)} if (norm := stored.norm) else {}),
            "SQUARES": stored.fills_squares,
            "Item": arithmetic.b,
            "SETTLED": bool(stored.groups and stored.groups.is_settled and stored.a.coded),
            "CONCATENATED": 1,  # a value of GATE, whose other values are 0 for none and 2 for interleaved columns
            "GATE": 1 + gate.is_interleaved if (gate := stored.out.gate) else 0,
            **decoder_parameters(layout.coding, b.lines.dtype, layout.config.tile_n),
            "MAX_STAGES": MAX_STAGES,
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
            "ROUNDS_ROWS": layout.inputs.rounds_rows,
            "CLUSTER_M": layout.config.cluster_m,
            "CLUSTER_N": layout.config.cluster_n,
            "STREAMS_A": self._streams(a, ceil_div(stored.n, layout.config.tile_n) * layout.inputs.problem.batch_count),
            "STREAMS_B": self._streams(b, ceil_div(stored.m, layout.config.tile_m) * layout.inputs.problem.batch_count),
            "STORE_WARPS": layout.store_warps,
            "WHOLE_ROWS": layout.config.whole_rows,
            "RESIDENT_BLOCKS": layout.resident_blocks,
            "PRODUCER_WARPS": layout.producer_warps,
            "PRODUCER_REGISTERS": layout.producer_registers,
            "CONSUMER_REGISTERS": layout.consumer_registers,
        }
        # The instruction's last operands are the signs of A and B, for floats, and then, for 16-bit types, whether each
        # operand in shared memory is transposed.
        modifiers = [1, 1] if arithmetic.sum == dtypes.FLOAT32 else []
        modifiers += [int(not a.k_major), int(not b.k_major)][layout.a_in_registers :] * (arithmetic.a.itemsize == 2)
        instruction = render(
            "wgmma_instruction.cuh.j2",
            columns=layout.partial_n or layout.config.tile_n,
            a_in_registers=layout.a_in_registers,
            **arithmetic.instruction,
            modifiers="".join(f", {modifier}" for modifier in modifiers),
            constraint="f" if arithmetic.sum == dtypes.FLOAT32 else "r",
        )
        files = ["schedule.cuh", "hopper.cuh", "wgmma_pipeline.cuh", "wgmma_operands.cuh"]
        files += ["wgmma_store.cuh", "wgmma_sum.cuh"] + ["wgmma_split.cuh"] * arithmetic.split
        files += ["wgmma_gather.cuh"] * is_picked + ["wgmma_norm.cuh"] * bool(stored.norm) + ["wgmma.cu"]
        decoder = decoder_source(layout.coding)
        return assemble(
            parameters, results.result_source(stored, layout.buffered), instruction, decoder, *map(read, files)
        )


def _summary(layout: Layout) -> str:
    config, arithmetic = layout.config, layout.inputs.arithmetic
    parts = [f"wgmma on {arithmetic.ptx.partition('.')[2]} in {config.tile_m}x{config.tile_n} tiles"]
    parts.append(f"{config.stages} stages")
    if config.cluster_k > 1:
        parts.append(f"clusters of {config.cluster_k} that divide K")
    elif config.cluster > 1:
        parts.append(f"{config.cluster_m}x{config.cluster_n} clusters that share loads")
    problem = layout.inputs.problem
    parts += ["gathering A"] * bool(layout.inputs.rows.lines.picks) + ["normalising A"] * bool(problem.norm)
    parts += [f"B in {len(problem.b_parts)} arrays"] * bool(problem.b_parts) + ["gated"] * bool(problem.out.gate)
    parts += ["two results"] * bool(problem.second_epilogue) + ["with records"] * bool(problem.records)
    return ", ".join(parts + ["A and B swapped"] * config.swap + ["one triangle, mirrored"] * layout.mirrors)
