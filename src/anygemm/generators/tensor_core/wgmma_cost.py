"""What a launch of the Hopper kernel demands, and the rates that were fitted on an H100 SXM."""

from anygemm.generators.cost_model import CostModel, Demands, traffic
from anygemm.generators.gpu import CudaDevice
from anygemm.generators.tensor_core.codes import decoding_work
from anygemm.generators.tensor_core.operands import STEP_BYTES, TensorOperand
from anygemm.generators.tensor_core.wgmma_layout import Layout, half_of
from anygemm.problem.coding import LINES
from anygemm.problem.sizes import ceil_div

MODEL = CostModel(
    {
        "launch": 2510,
        "tile": 0.0301,
        "exchange": 215,
        "reduction": 2150,
        "multicast": 292,
        "posted_sums": 0.0956,
        "letters": 15.8,
        "decoding_warps": 77.7,
        "copies": 994,
        "copying": 0.9,
    },
    (
        {"stores": 1.04, "products": 0.478, "epilogue": 0.00687, "decoding": 21.6},
        {"unpaired_requests": 1.73, "crowd": 7.76},
        {"own_requests": 0.656},
        {"steps": 88, "lone_decoding": 11.4},
        {"laps": 701},
        {"memory": 0.888, "ragged_writes": 1.56},
    ),
)

# A cluster stays within one group of 16 or 18 multiprocessors, so some sizes leave a few unused. By size, the share of
# the device that clusters fill with one block and with two blocks to a multiprocessor, as an H100's driver reports it.
_FILL = {3: (0.89, 0.9), 4: (0.91, 0.94), 5: (0.83, 0.87), 6: (0.78, 0.89), 7: (0.79, 0.85), 8: (0.91, 0.91)}


def _requests(operand: TensorOperand, tile: int, swizzle: int, k: int) -> float:
    """The cache lines that TMA asks for in one step, on average."""
    if coded := operand.lines.coded:
        return tile / LINES * coded.coding.block_bytes / 128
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
    depths = arithmetic.step_bytes // STEP_BYTES
    b_requests = loads * depths * _requests(b, tile_n, layout.b_swizzle, problem.k) / config.cluster_m

    decoding = steps * (decoding_work(layout.coding, arithmetic.a) - 0.75 * layout.scales_sums)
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
        "copies": 2 if arithmetic.split else copied > 0,
        "copying": copied * 1e9 / device.bandwidth,
        "products": tiles * steps * passes * depths * tile_m * tile_n / 32,  # tensor-core cycles
        "decoding": tiles * decoding * tile_m / 64,
        "lone_decoding": waves * decoding,  # of one warp
        "decoding_warps": bool(layout.coding) * (cluster > 1) * tiles * layout.warps,  # that all end together
        "stores": (tiles - 1) * moved["writes"] / tiles / max(steps / 4, 1),  # that a short K does not hide
        "exchange": config.cluster_k > 1,
        "reduction": config.slices > 1,
        "own_requests": (a_requests + b_requests) * tiles * device.cores / blocks,
        "epilogue": (config.slices == 1) * epilogue_cost * rows * columns * exposed_epilogues / config.cluster_k,
        # For a cache line, and of the whole device: those that the other multiprocessor of a pair does not make too.
        "unpaired_requests": a_requests + b_requests / (2 if cluster == 1 and down > 1 else 1),
        "crowd": max(across * a.crowding, down * b.crowding),  # that queue for a line which holds several rows
        "steps": waves * steps * depths,
        "laps": waves * steps / config.stages,  # of the ring, each at least a memory latency
        "memory": moved["reads"] + moved["writes"],
        "ragged_writes": moved["writes"] * (layout.mirrors or not layout.inputs.stores_by_tma),
    }
