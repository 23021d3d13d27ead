"""The cost model of the mma.sync kernel: what a launch demands of the GPU, and the time that each demand takes.

`demands` counts the work, and `MODEL` gives the nanoseconds for one unit of each count. `benchmarks/fit_costs.py`
fitted those rates to timings on an H100 and an H200. `generators/cost_model.py` says how the terms are combined.
"""

from anygemm.core.encoding import LINES
from anygemm.generators.cost_model import CostModel, Demands, partial_sectors, traffic
from anygemm.generators.gpu import CudaDevice
from anygemm.generators.tensor_core.codes import decoding_work
from anygemm.generators.tensor_core.mma_layout import MmaLayout
from anygemm.generators.tensor_core.operands import STEP_BYTES, TensorOperand
from anygemm.generators.tensor_core.results import access_bytes
from anygemm.support.sizes import ceil_div, round_up

MODEL = CostModel(
    {
        "lone_stores": 43.7,
        "unshared_writes": 0.383,
        "partial_sectors": 0.182,
        "first_requests": 0.629,
        "rounding_steps": 141.0,
        "exposed_requests": 0.544,
        "launch": 1400.0,
        "stages": 14.7,
        "copies": 1700.0,
        "copying": 1.03,
        "reduction": 1960.0,
        "slice_sums": 0.988,
    },
    (
        {
            "products": 1.01,
            "small_chunks": 0.79,
            "held_chunks": 1.06,
            "stores": 0.56,
            "warps": 153.0,
            "decoding": 0.545,
        },
        {"requests": 2.32},
        {"reads": 0.958, "writes": 1.04},
        {
            "laps": 511.0,
            "held_steps": 191.0,
            "lone_products": 0.622,
            "lone_chunks": 6.51,
            "lone_decoding": 1.26,
        },
    ),
)

# The tensor cores' multiply-adds per cycle on one SM, for 16-bit and for float64 operands, by compute capability. The
# H100's are measured, and the others are from NVIDIA's data sheets. An unlisted GPU counts as a consumer card. Only on
# a consumer card do float32 sums run at half speed, and `_CONSUMER_RATES` gives that halved rate.
_RATES = {80: (1024, 64), 90: (1200, 128), 100: (1024, 64), 103: (1024, 2)}
_CONSUMER_RATES = (256, 2)
_FLOAT32_RATE = 128  # the multiply-adds per cycle of one SM's ordinary float32 units
# By published measurements, a consumer card's L2 gives an SM about 16 bytes a cycle, not 40.
_CONSUMER_L2_SLOWNESS = 2.5


def peak_rates(device: CudaDevice) -> tuple[int, int]:
    """Returns the tensor cores' multiply-adds per cycle on one SM, for 16-bit and for float64 operands."""
    half_rate, double_rate = _RATES.get(device.capability, _CONSUMER_RATES)
    if device.float64_ratio > 2:  # an H20 or an H800 has an H100's architecture, with its float64 units cut down
        double_rate = min(double_rate, max(_FLOAT32_RATE // device.float64_ratio, 1))
    return half_rate, double_rate


def _requests(operand: TensorOperand, tile: int) -> float:
    """Returns the average number of 128-byte cache lines that one step reads, for `tile` lines of an operand."""
    itemsize, (*_, lines, k) = operand.dtype.itemsize, operand.lines.shape
    if coded := operand.lines.coded:
        # For each panel of quantised weights, a step reads half of a block's codes and all of its other fields.
        return tile / LINES * (coded.coding.block_bytes - coded.coding.code_bytes / 2) / 128
    lines, depth = min(tile, lines), min(STEP_BYTES // itemsize, k)
    rows, length = (lines, depth) if operand.k_major else (depth, lines)
    row_bytes = length * (itemsize if operand.staged else min(max(abs(operand.stored.strides[3]), itemsize), 128))
    # Each contiguous run of a scattered row starts in another cache line. An unaligned run may straddle one more.
    run_bytes = min(row_bytes, operand.stored.runs(3)[0].size * row_bytes // length)
    lines_in_run = ceil_div(run_bytes, 128) + max(min(run_bytes, 128) - operand.alignment, 0) / 128
    return rows * row_bytes / run_bytes * lines_in_run


def demands(device: CudaDevice, layout: MmaLayout) -> Demands:
    """Returns the counts that `MODEL` prices, by name.

    Work within an SM is counted for the SM that gets the most thread blocks. A demand named `lone_...` measures
    latency, not throughput: it counts the work of one warp in each wave, which no other warp can hide.
    """
    problem, config, arithmetic, a, b = layout.problem, layout.config, layout.arithmetic, layout.a, layout.b
    blocks, cycle, area = ceil_div(layout.jobs.count, device.cores), 1e9 / device.clock, config.tile_m * config.tile_n
    waves, steps = ceil_div(blocks, layout.resident_blocks), ceil_div(arithmetic.steps(problem.k), config.split_k)
    # `busiest` turns one thread block's cycles into nanoseconds on the busiest SM, and `lone` for one warp a wave.
    busiest, lone = blocks * cycle, waves * cycle / layout.warps

    step, (half_rate, double_rate) = STEP_BYTES // arithmetic.a.itemsize, peak_rates(device)
    # A complex multiply-add is four real ones. The other types' rates go inversely with their size.
    rate = double_rate / layout.parts**2 if arithmetic.is_double else half_rate * 2 / arithmetic.a.itemsize
    is_consumer = device.capability not in _RATES
    rate *= 2 if arithmetic.sum.kind == "i" and is_consumer else 1  # integer sums do not run at half speed
    # A shallow kernel rounds K up only to one instruction's depth. The others multiply whole steps.
    depth = round_up(problem.k, max(step // 4, 8 // layout.parts)) if layout.is_shallow else steps * step
    products = area * depth / rate
    # Each warp decodes its own fragments of B, 64 weights at a time: a pair in each lane.
    decoded = config.tile_m // layout.warp_m * config.tile_n * depth / 64
    decoding = decoded * decoding_work(problem.b.coding, arithmetic.b)
    # For A and for B: the warp-wide load instructions in one step (128 bytes a line over 32 lanes), and the chunk size.
    # Chunks of 2 bytes are `held` in registers, and those of 4 or 8 are `small` ones for cp.async.
    chunks = [(4 * lines / each.chunk, each.chunk) for lines, each in ((config.tile_m, a), (config.tile_n, b))]
    held, small = (sum(count for count, size in chunks if size in sizes) for sizes in ((2,), (4, 8)))
    in_pairs = config.split_k > 1 or access_bytes(problem.out) > problem.out.dtype.itemsize
    stores = area / 32 * (2 if layout.jobs.mirrors else 0.5 if in_pairs else 1)  # warp-wide store instructions
    slice_bytes = config.split_k * problem.batch_count * problem.m * problem.n * arithmetic.sum.itemsize
    requests = busiest * steps * (_requests(a, config.tile_m) + _requests(b, config.tile_n))
    requests *= _CONSUMER_L2_SLOWNESS if is_consumer else 1
    moved, run_bytes = traffic(device, problem), min(layout.warp_n, problem.n) * problem.out.dtype.itemsize
    return {
        **moved,
        # The writes that are not hidden behind the products of another thread block on the same SM.
        "unshared_writes": moved["writes"] / layout.resident_blocks**2,
        "partial_sectors": (config.split_k == 1) * partial_sectors(device, problem.out, run_bytes),
        "launch": 1,
        "stages": waves * config.stages,  # each thread block starts by filling its ring
        "copies": a.staged or b.staged,
        "copying": (a.staging_bytes + b.staging_bytes) * 1e9 / device.bandwidth,
        "reduction": config.split_k > 1,
        "slice_sums": (config.split_k > 1) * slice_bytes * 1e9 / device.bandwidth,
        "products": busiest * products,
        "decoding": busiest * decoding,
        "lone_decoding": lone * decoding,
        # Loads run ahead of the loop over K: by all stages but one with cp.async, and by 1 step through registers.
        "small_chunks": busiest * (steps + config.stages - 1) * small,
        "held_chunks": busiest * (steps + 1) * held,
        "stores": busiest * stores,
        "warps": busiest * layout.warps,
        "requests": requests,
        "exposed_requests": requests * (not arithmetic.is_double),  # float64 products are slow enough to hide them
        "first_requests": requests * min(3 / max(steps, 1), 1) * (not arithmetic.is_double),  # before any product
        "rounding_steps": waves * steps * arithmetic.is_tf32,  # each fragment is rounded between its load and its use
        "laps": waves * steps / (config.stages - 1),  # a load has one trip round the ring in which to arrive
        "held_steps": waves * steps * (held > 0),
        "lone_products": lone * 4 * products,  # a warp uses only one of the SM's four tensor cores
        "lone_chunks": lone * (steps + config.stages - 1) * sum(count for count, _ in chunks),
        "lone_stores": lone * stores,
    }
