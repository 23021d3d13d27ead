"""The cost model of the Hopper kernel: what a launch demands of the GPU, and the time that each demand takes.

`demands` counts the work, and `MODEL` gives the nanoseconds for one unit of each count. `benchmarks/fit_costs.py`
fitted those rates to timings on an H100 and an H200. `generators/cost_model.py` says how the terms are combined.

A *request* asks L2 for one 128-byte cache line, and a *sector* is 32 bytes of one. A *lap* is one trip round the ring
of stages.
"""

import math
from typing import NamedTuple

from anygemm.core.encoding import LINES
from anygemm.core.problem import Problem
from anygemm.generators.cost_model import CostModel, Demands, groups_in_use, partial_sectors, traffic
from anygemm.generators.gpu import CudaDevice
from anygemm.generators.tensor_core.codes import decoding_work
from anygemm.generators.tensor_core.operands import STEP_BYTES, TensorOperand
from anygemm.generators.tensor_core.schedule import tile_grid
from anygemm.generators.tensor_core.wgmma_layout import RESERVED_BYTES, Layout, WgmmaConfig
from anygemm.support.sizes import ceil_div

MODEL = CostModel(
    {
        "launch": 1740.0,
        "first_requests": 1.18,
        "first_lap": 0.268,
        "later_tiles": 414.0,
        "last_store": 0.0127,
        "whole_row_laps": 509.0,
        "whole_row_tiles": 275.0,
        "half_sectors": 0.652,
        "later_exchanges": 830.0,
        "exchange": 179.0,
        "reduction": 1700.0,
        "slice_sums": 1.18,
        "swap": 127.0,
        "posted_sums": 0.106,
        "letters": 15.5,
        "decoding_warps": 58.4,
        "copies": 1950.0,
        "copying": 0.794,
        "drifting_requests": 0.0536,
    },
    (
        {"power": 0.129, "products": 0.152, "short_ring": 0.951, "epilogue": 0.00734, "decoding": 21.1},
        {"shared_reads": 0.252},
        {"requests": 1.18, "multicast_requests": 1.45, "crowd": 3.0},
        {"straddles": 0.63, "two_way_multicast": 0.0903},
        {"steps": 58.4, "lone_decoding": 27.5, "lone_transposes": 224.0},
        {"divided_rereads": 0.748, "reads": 0.914, "rereads": 0.269, "writes": 0.867, "partial_sectors": 0.672},
    ),
)

# A cluster stays within one GPC, a group of 16 or 18 SMs, so some sizes of cluster leave a few SMs unused. For each
# size, this is the share of the SMs that clusters fill, with one thread block on each SM and with several. The figures
# are those that an H100's driver reports.
_FILL = {3: (0.89, 0.9), 4: (0.91, 0.94), 5: (0.83, 0.87), 6: (0.78, 0.89), 7: (0.79, 0.85), 8: (0.91, 0.91)}
_COPIES_IN_STEP = 6  # empirical, on an H100


def usable_cores(device: CudaDevice, cluster: int, blocks_per_sm: int = 1) -> int:
    """Returns the number of SMs that clusters of `cluster` thread blocks can fill."""
    return int(device.cores * _FILL.get(cluster, (1, 1))[blocks_per_sm > 1])


def handicap(device: CudaDevice, problem: Problem, config: WgmmaConfig) -> float:
    """Returns a factor on the estimate, so that near ties go to the usual kernel.

    The usual kernel has a tile width that is a multiple of 16. It has no cluster for one or two waves, and clusters of
    two for more. Among the many other candidates, the lowest estimate is often just the largest error, and each of them
    is one more kernel to compile. The penalties, of 1.5% to 5.5% in all, are empirical.
    """
    tiles = problem.batch_count * problem.m * problem.n / (config.tile_m * config.tile_n)
    by_multicast = {1: 0.02, 2: 0.0} if tiles > 2 * device.cores else {1: 0.0, 2: 0.015}
    is_odd = config.tile_n > 32 and config.tile_n % 16 > 0
    return 1 + by_multicast.get(config.cluster_m * config.cluster_n, 0.035) + 0.02 * is_odd


class _Work(NamedTuple):
    """How the product is spread over the device."""

    down: int  # the rows of jobs in one matrix
    across: int  # the columns of jobs in one matrix
    rows: int  # the rows of a tile that lie within the result
    columns: int  # the columns of a tile that lie within the result
    blocks: int  # the thread blocks in all, counting one for each tile
    tiles: int  # the tiles that the busiest SM computes
    waves: int
    steps: int  # the steps along K of one thread block's tile


class _Loads(NamedTuple):
    """What TMA loads for one step of an operand's tile, on average."""

    rows: float  # contiguous rows of up to 128 bytes
    straddles: float  # rows that reach into a second cache line
    half_sectors: float  # rows that start in the middle of a 32-byte sector

    @property
    def lines(self) -> float:
        """The cache lines that the rows touch."""
        return self.rows + self.straddles


def demands(device: CudaDevice, layout: Layout, skipped_jobs: int = 0) -> Demands:
    """Returns the counts that `MODEL` prices, by name.

    Requests to L2 are averaged over the SMs, and memory traffic is the whole GPU's. Other work is the busiest SM's.
    """
    work = _work(device, layout, skipped_jobs)
    return {
        **traffic(device, layout.inputs.problem),
        "launch": 1,
        "later_tiles": work.waves - 1,
        **_loading(device, layout, work),
        **_multiplying(device, layout, work),
        **_adding_parts(device, layout, work),
        **_storing(device, layout, work),
    }


def _work(device: CudaDevice, layout: Layout, skipped_jobs: int) -> _Work:
    config, (problem, arithmetic, *_) = layout.config, layout.inputs
    m, (down, across) = problem.m, layout.jobs().grid
    jobs = problem.batch_count * down * across
    if problem.groups:
        (rows, columns), used = tile_grid(problem, layout.height, layout.width), groups_in_use(problem)
        jobs = math.ceil(rows * columns)
        # `down`, `across` and `m` are those of one group.
        if config.swap:
            down, across = round(rows), max(round(columns / used), 1)
        else:
            down, m = max(round(rows / used), 1), math.ceil(m / used)
    blocks = (jobs * config.split_k - skipped_jobs) * config.cluster
    blocks_per_sm = device.shared_memory_per_core // (layout.shared_memory(device.shared_memory) + RESERVED_BYTES)
    cores = usable_cores(device, config.cluster, blocks_per_sm := min(blocks_per_sm, layout.resident_blocks))
    tiles, waves = ceil_div(blocks, cores), ceil_div(blocks, cores * blocks_per_sm)
    if blocks > usable_cores(device, config.cluster):  # too many for one on each SM, however well they pack in pairs
        tiles = max(tiles, 2)
    depth = ceil_div(problem.k, problem.batch_count) if problem.depth_ends else problem.k
    steps = ceil_div(arithmetic.steps(depth), config.cluster_k * config.split_k)
    return _Work(down, across, min(config.tile_m, m), min(config.tile_n, problem.n), blocks, tiles, waves, steps)


def _loads(operand: TensorOperand, tile: int, swizzle: int, k: int, depths: int = 1) -> _Loads:
    """Returns the loads for one step of `tile` lines. The step covers `depths` times 128 bytes of each line."""
    if coded := operand.lines.coded:
        return _Loads(tile / LINES * coded.coding.block_bytes / 128, 0, 0)
    itemsize, alignment, lines = operand.dtype.itemsize, operand.alignment, operand.lines.shape[2]
    steps = ceil_div(k * itemsize, STEP_BYTES)
    if operand.k_major:
        rows, row_bytes = float(depths * min(tile, lines)), k * itemsize / steps
    else:
        panels = ceil_div(min(tile, lines) * itemsize, swizzle)
        rows, row_bytes = k / steps * panels, min(swizzle, lines * itemsize)
        alignment = math.gcd(alignment, tile * itemsize) if tile < lines else alignment
    # If rows are aligned only to 16 bytes, every other one starts in the middle of a sector.
    return _Loads(rows, rows * max(row_bytes - alignment, 0) / 128, rows * (alignment < 32) / 2)


def _loading(device: CudaDevice, layout: Layout, work: _Work) -> Demands:
    """Returns the demands of staging the operands and loading their tiles."""
    config, (problem, arithmetic, a, b, *_) = layout.config, layout.inputs
    of_a = _loads(a, work.rows if a.k_major else config.tile_m, 128, problem.k)
    of_b = _loads(b, config.tile_n, layout.b_swizzle, problem.k, depths=arithmetic.step_bytes // STEP_BYTES)
    stages_filled = (1 + arithmetic.split) * work.steps
    busiest, average = work.tiles * stages_filled, work.blocks * stages_filled / device.cores

    # SMs come in pairs. The two of a pair take neighbouring thread blocks, and one request to L2 can serve both.
    pair_shares_b = config.cluster_m > 1 or (config.cluster == 1 and work.down > 1)
    pair_shares_a = not pair_shares_b and config.cluster_k == 1 and work.across * config.cluster_n > 1
    requests = multicast_requests = rereads = 0.0
    for operand, loads, sharers, is_paired, readers in (
        (a, of_a, config.cluster_n, pair_shares_a, work.across),
        (b, of_b, config.cluster_m, pair_shares_b, work.down),
    ):
        requests += (sharers == 1) * loads.lines / (1 + is_paired)
        multicast_requests += (sharers > 1) * loads.lines / sharers
        rereads += operand.lines.byte_count * (1 - 1 / max(readers / (1 + (is_paired and config.cluster == 1)), 1))

    # Splitting a float32 operand moves 12 bytes for each element: it reads it twice and writes two float16s.
    copied = 12 * (a.count + b.count) if arithmetic.split else layout.inputs.staging_bytes
    return {
        "copies": 2 if arithmetic.split else copied > 0,
        "copying": copied * 1e9 / device.bandwidth,
        # The first wgmma waits for the first stage, whose loads compete with those of later stages.
        "first_requests": of_a.lines / config.cluster_n + of_b.lines / config.cluster_m,
        "first_lap": (of_a.rows + of_b.rows) * min(config.stages, work.steps),
        "requests": average * requests,
        "multicast_requests": average * multicast_requests,
        # Outside a cluster, the blocks of a pair drift apart after their first tile, and stop sharing requests.
        "drifting_requests": average * requests * (config.cluster == 1) * (1 - 1 / work.tiles),
        # Where several rows of an operand share a cache line, the jobs that read it queue for that line.
        "crowd": max(work.across * a.crowding, work.down * b.crowding),
        "half_sectors": busiest * (of_a.half_sectors + of_b.half_sectors) * (config.cluster == config.cluster_k),
        "straddles": busiest * (of_a.straddles + of_b.straddles),
        "two_way_multicast": busiest * (of_a.lines + of_b.lines) * (min(config.cluster_m, config.cluster_n) > 1),
        # Bytes that several thread blocks read have to cross between the two halves of L2.
        "rereads": rereads * 1e9 / device.bandwidth,
        "divided_rereads": rereads * 1e9 / device.bandwidth * (config.cluster_k > 1),
    }


def _multiplying(device: CudaDevice, layout: Layout, work: _Work) -> Demands:
    """Returns the demands on the tensor cores and shared memory, and of decoding quantised weights."""
    config, arithmetic = layout.config, layout.inputs.arithmetic
    tile_m, tile_n, passes = config.tile_m, config.tile_n, 3 if arithmetic.split else 1
    depth = work.steps * arithmetic.step_bytes // STEP_BYTES  # a tile's K, in units of 128 bytes
    # `products` counts cycles of the tensor cores, which take one cycle for 32 results over 128 bytes of K.
    products = work.tiles * depth * passes * tile_m * tile_n / 32
    # Each warpgroup reads its 64 lines of A and all of B from shared memory. TMA also writes each line there once.
    lines_read = passes * tile_m / 64 * (64 * (not layout.a_in_registers) + tile_n)
    shared_reads = work.tiles * depth * (lines_read + tile_m + tile_n)
    decoding = work.steps * decoding_work(layout.coding, arithmetic.a, tile_n) if layout.decodes else 0
    # A warp that gathers issues one copy for each four lines, and _COPIES_IN_STEP of those take as long as a step does.
    picked = (tile_n if config.swap else tile_m) * bool(layout.inputs.rows.lines.picks)
    gathering = picked / (4 * (layout.producer_warps - 1) * _COPIES_IN_STEP)
    return {
        "products": products,
        "short_ring": products / config.stages,  # the fewer the stages, the more often the products wait for one
        "shared_reads": shared_reads,
        "power": shared_reads * min(1, work.blocks / device.cores),  # the clock falls as more SMs work
        "steps": work.waves * depth * (1 + gathering),
        # A column-major A of TF32 passes through registers, whose loads each step waits for.
        "lone_transposes": work.waves * depth * (layout.a_in_registers and not layout.coding),
        "decoding": work.tiles * decoding * tile_m / 64,
        "lone_decoding": work.waves * decoding,  # the latency of one warp's decoding in each wave
    }


def _adding_parts(device: CudaDevice, layout: Layout, work: _Work) -> Demands:
    """Returns the demands of adding up partial sums: within a cluster (cluster_k), or in a second launch (split_k)."""
    config, problem, parts = layout.config, layout.inputs.problem, layout.config.cluster_k
    slice_bytes = 4 * problem.batch_count * problem.m * problem.n
    return {
        "exchange": parts > 1,
        "later_exchanges": (parts > 1) * (work.waves - 1),  # blocks that divide K are not persistent
        # The partial sums that a thread block sends to the others of its cluster.
        "posted_sums": work.tiles * ceil_div(work.rows, 16) * 16 * config.tile_n * (1 - 1 / parts),
        # The partial sums that one warp receives and adds up, in units of 8 columns.
        "letters": work.waves * (parts - 1) * ceil_div(layout.patches, parts) * layout.patch_n / 8,
        # Warps that decode quantised weights and then exchange sums all finish at the same time.
        "decoding_warps": layout.decodes * (parts > 1) * work.tiles * layout.warps,
        "reduction": config.split_k > 1,
        "slice_sums": (config.split_k > 1) * config.split_k * slice_bytes * 1e9 / device.bandwidth,
    }


def _storing(device: CudaDevice, layout: Layout, work: _Work) -> Demands:
    """Returns the demands of the epilogue and of storing the result."""
    config, problem = layout.config, layout.inputs.problem
    out = problem.out.transposed() if config.swap else problem.out
    itemsize, results = 4 if config.split_k > 1 else out.dtype.itemsize, work.rows * work.columns / config.cluster_k
    # `run` is the number of neighbouring results that are stored together.
    run = 16 * layout.store_warps if config.swap else config.tile_n if config.whole_rows else layout.patch_n
    tile_bytes = 0 if config.swap or work.across * config.cluster_n == 1 else config.tile_n * itemsize
    # With `alternate`, the other warpgroup's products hide each epilogue but the last. One warpgroup is slow to run an
    # epilogue alone, though, so a short K hides only part of it: the model leaves 4 / steps of each exposed.
    exposed_epilogues = 1 + work.tiles * 4 / max(work.steps, 4) if config.alternate else work.tiles
    return {
        "swap": config.swap,
        "last_store": results * itemsize * (not out.reduction),
        "epilogue": (config.split_k == 1) * layout.inputs.epilogue_cost * results * exposed_epilogues,
        "partial_sectors": partial_sectors(device, out, min(run, out.shape[3]) * itemsize, tile_bytes),
        # Whole rows take shared memory from the stages, and the tensor cores idle while the warps store them.
        "whole_row_laps": config.whole_rows * work.waves * work.steps / config.stages,
        "whole_row_tiles": config.whole_rows * (work.waves - 1),
    }
