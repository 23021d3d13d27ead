"""What a launch of the Hopper kernel demands, and the rates that were fitted on an H100 SXM."""

from anygemm.generators.cost_model import CostModel, Demands, traffic
from anygemm.generators.gpu import CudaDevice
from anygemm.generators.tensor_core.operands import STEP_BYTES, TensorOperand
from anygemm.generators.tensor_core.schedule import band_height
from anygemm.generators.tensor_core.wgmma_layout import Layout, half_of
from anygemm.problem.sizes import ceil_div

MODEL = CostModel(
    {
        "launch": 2290,
        "tile": 0.0523,
        "wide_steps": 0.364,
        "multicast_steps": 2.08,
        "exchange": 310,
        "reduction": 1260,
        "alone": 146,
        "ragged": 378,
        "multicast": 261,
        "posted_sums": 0.0731,
        "letters": 17.2,
        "slice_sums": 0.00322,
        "copies": 877,
        "copying": 0.992,
    },
    (
        {"stores": 0.845, "products": 0.481, "tiles": 457, "epilogue": 0.00747},
        {"unpaired_requests": 1.18, "distinct_requests": 1.07, "crowd": 4.34},
        {"own_requests": 0.454},
        {"steps": 84.2},
        {"laps": 776},
        {"memory": 0.836, "ragged_writes": 1.09},
    ),
)

# A cluster stays within one group of 16 or 18 multiprocessors, so some sizes leave a few unused. By size, the share of
# the device that clusters fill with one block and with two blocks to a multiprocessor, as an H100's driver reports it.
_FILL = {3: (0.89, 0.9), 4: (0.91, 0.94), 5: (0.83, 0.87), 6: (0.78, 0.89), 7: (0.79, 0.85), 8: (0.91, 0.91)}
_NEIGHBOURS = 16  # multiprocessors whose requests for one cache line are merged on the way to L2


def _requests(operand: TensorOperand, tile: int, swizzle: int, k: int) -> float:
    """The cache lines that TMA asks for in one step, on average."""
    itemsize = operand.dtype.itemsize
    rows = (
        min(tile, operand.lines.shape[2])
        if operand.k_major
        else min(STEP_BYTES // itemsize, k) * tile * itemsize // swizzle
    )
    return rows * (1 + (swizzle - min(operand.alignment, swizzle)) / 128)


def demands(device: CudaDevice, layout: Layout, skipped_jobs: int = 0) -> Demands:
    """All but the requests and the traffic are those of the busiest multiprocessor."""
    config, (problem, arithmetic, a, b, _, epilogue_cost) = layout.config, layout.inputs
    tile_m, tile_n, cluster = config.tile_m, config.tile_n, config.cluster
    m, matrices, (down, across) = problem.m, problem.batch_count, layout.jobs().grid
    if problem.groups:  # taken to be of equal size
        matrices = min(problem.groups.count, m)
        down = ceil_div(m := ceil_div(m, matrices), layout.height)
    blocks = (matrices * down * across * config.slices - skipped_jobs) * cluster
    paired = layout.resident_blocks == 2 and layout.shared_memory(device.shared_memory) <= half_of(device)
    cores = int(device.cores * _FILL.get(cluster, (1, 1))[paired])
    tiles, waves = ceil_div(blocks, cores), ceil_div(blocks, cores * (1 + paired))
    steps = ceil_div(arithmetic.steps(problem.k), config.cluster_k * config.slices)
    rows, columns = min(tile_m, m), min(tile_n, problem.n)

    halves, passes = (2, 3) if arithmetic.split else (1, 1)
    loads = halves * blocks * steps / device.cores
    a_requests = loads * _requests(a, rows if a.k_major else tile_m, 128, problem.k) / config.cluster_n
    b_requests = loads * _requests(b, tile_n, layout.b_swizzle, problem.k) / config.cluster_m
    down_at_once = band_height(down, layout.height)
    across_at_once = min(across, max(1, cores // cluster // down_at_once))
    a_share, b_share = (
        1 / (1 + _NEIGHBOURS / (side * cluster * config.slices)) for side in (down_at_once, across_at_once)
    )

    moved = traffic(device, problem)
    copied = 12 * (a.count + b.count) if arithmetic.split else layout.inputs.staging_bytes
    # A lone warpgroup's epilogue is slow, and a short K hides only part of it.
    exposed_epilogues = 1 + tiles * 4 / max(steps, 4) if config.alternate else tiles
    return {
        "launch": 1,
        "tile": tile_m * tile_n,  # the last one's store, which nothing hides
        "multicast": cluster > config.cluster_k,
        # Where a cluster divides K: the sums that a block posts, and the letters that one warp adds up.
        "posted_sums": tiles * ceil_div(rows, 16) * 16 * tile_n * (1 - 1 / config.cluster_k),
        "letters": waves * (config.cluster_k - 1) * ceil_div(layout.patches, config.cluster_k) * layout.patch_n / 8,
        "slice_sums": (config.slices > 1) * config.slices * problem.batch_count * problem.m * problem.n,
        "copies": 2 if arithmetic.split else copied > 0,
        "copying": copied * 1e9 / device.bandwidth,
        "products": tiles * steps * passes * tile_m * tile_n / 32,  # tensor-core cycles
        "tiles": tiles - 1,
        "stores": (tiles - 1) * moved["writes"] / tiles / max(steps / 4, 1),
        "wide_steps": tiles * steps * (cluster > 2 * config.cluster_k),
        "multicast_steps": tiles * steps * (cluster > config.cluster_k),
        "exchange": config.cluster_k > 1,
        "reduction": config.slices > 1,
        "alone": not paired or tiles > 1,
        "ragged": not layout.inputs.stores_by_tma,
        "own_requests": (a_requests + b_requests) * tiles * device.cores / blocks,
        "epilogue": (config.slices == 1) * epilogue_cost * rows * columns * exposed_epilogues / config.cluster_k,
        # Requests that the other multiprocessor of a pair, or any nearby one, does not make as well.
        "unpaired_requests": a_requests + b_requests / (2 if cluster == 1 and down > 1 else 1),
        "distinct_requests": a_requests * a_share + b_requests * b_share,
        "crowd": max(across * a.crowding, down * b.crowding),  # that queue for a line which holds several rows
        "steps": waves * steps,
        "laps": waves * steps / config.stages,  # of the ring, each at least a memory latency
        "memory": moved["reads"] + moved["writes"],
        "ragged_writes": moved["writes"] * (layout.mirrors or not layout.inputs.stores_by_tma),
    }
