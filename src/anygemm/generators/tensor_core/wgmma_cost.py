"""How long a launch of the Hopper kernel takes. `benchmarks/fit_wgmma_cost.py` fits the rates to measurements."""

import math
from typing import NamedTuple

from anygemm.generators.gpu import CudaDevice
from anygemm.generators.tensor_core.operands import STEP_BYTES
from anygemm.generators.tensor_core.schedule import band_height
from anygemm.generators.tensor_core.wgmma_layout import Layout, half_of
from anygemm.problem.sizes import ceil_div


class Demands(NamedTuple):
    """What a launch asks of each resource. All but the totals are for the busiest multiprocessor."""

    products: float  # tensor-core cycles
    busy: float  # the share of the device's tensor cores at work, which lowers its clock
    shared_bytes: float  # read from and written to the stages
    requests: float  # for a cache line, by TMA
    arrivals: float  # of cache lines, whichever block of the cluster asked for them
    steps: float  # that run one after another
    laps: float  # of the ring of stages, each at least a memory latency
    a_requests: float  # in total, over the number of multiprocessors
    b_requests: float
    distinct_requests: float  # those of them that no nearby multiprocessor makes as well
    unpaired_requests: float  # those that the other multiprocessor of a pair does not make as well
    split_requests: float  # those of them that start half way through a sector
    straddling_multicasts: float  # arrivals of shared rows that do not start on a cache line
    crowded_requests: float  # those for a line that holds several rows, which L2 serves one by one
    crowd: float  # requests that queue for one such line
    streaming: float  # seconds to move every operand and result once
    tiles: float
    last_store: float  # lines of the last tile's result
    other_stores: float  # lines of the other tiles' that the next tile's products do not hide
    hidden_stores: float
    epilogue: float  # operations that are not hidden
    alone: float  # 1 if a block of the next launch cannot start beside this one's
    multicast: float  # 1 or 0
    wide_steps: float  # that wait for more than one other block
    exchange: float  # 1 or 0, for a cluster that divides K
    posted_sums: float
    letters: float  # that one warp adds up
    reduction: float  # 1 or 0, for slices
    slice_sums: float
    copies: float  # launches that stage operands
    copying: float  # seconds to move their bytes


class Rates(NamedTuple):
    """Nanoseconds for one unit of each demand, or a factor for those in seconds. Fitted on an H100 SXM."""

    products: float = 0.534
    busy: float = 0.0559
    shared_bytes: float = 0.000347
    requests: float = 0.272
    arrivals: float = 0.0888
    steps: float = 84.3
    laps: float = 785
    a_requests: float = 0.478
    b_requests: float = 0.445
    distinct_requests: float = 0.896
    unpaired_requests: float = 0.423
    split_requests: float = 0.331
    straddling_multicasts: float = 0.0147
    crowded_requests: float = 1.09
    crowd: float = 3.41
    streaming: float = 0.931
    tiles: float = 46.4
    last_store: float = 0.898
    other_stores: float = 1.42
    hidden_stores: float = 0.273
    epilogue: float = 0.0055
    alone: float = 219
    multicast: float = 196
    wide_steps: float = 0.518
    exchange: float = 66
    posted_sums: float = 0.169
    letters: float = 2.72
    reduction: float = 750
    slice_sums: float = 0.00148
    copies: float = 1630
    copying: float = 1.26
    launch: float = 1600
    sharpness: float = 2.53  # of the maximum over resources that work side by side


def nanoseconds(demands: Demands, rates: Rates) -> float:
    """Plain arithmetic, so that the fit can pass arrays."""
    d, r = demands, rates
    between_tiles = d.tiles * r.tiles + d.other_stores * r.other_stores + d.hidden_stores * r.hidden_stores
    between_tiles += d.epilogue * r.epilogue
    requests = d.a_requests * r.a_requests + d.b_requests * r.b_requests + d.split_requests * r.split_requests
    requests += d.unpaired_requests * r.unpaired_requests + d.straddling_multicasts * r.straddling_multicasts
    requests += d.distinct_requests * r.distinct_requests + d.crowded_requests * r.crowded_requests + d.crowd * r.crowd
    side_by_side = (
        d.products * r.products * (1 + d.busy * r.busy) + between_tiles,
        d.shared_bytes * r.shared_bytes + between_tiles,
        d.requests * r.requests,
        d.arrivals * r.arrivals,
        requests,
        d.steps * r.steps,
        d.laps * r.laps,
        1e9 * d.streaming * r.streaming,
    )
    overlapped = sum(time**r.sharpness for time in side_by_side) ** (1 / r.sharpness)
    start = r.launch + d.alone * r.alone + d.multicast * r.multicast + d.wide_steps * r.wide_steps
    end = d.last_store * r.last_store + d.exchange * r.exchange + d.posted_sums * r.posted_sums + d.letters * r.letters
    other_launches = d.reduction * r.reduction + d.slice_sums * r.slice_sums + d.copies * r.copies
    return start + overlapped + end + other_launches + 1e9 * d.copying * r.copying


# A cluster stays within one group of 16 or 18 multiprocessors, so some sizes leave a few unused. By size, the share of
# the device that clusters fill with one block and with two blocks to a multiprocessor, as an H100's driver reports it.
_FILL = {3: (0.89, 0.9), 4: (0.91, 0.94), 5: (0.83, 0.87), 6: (0.78, 0.89), 7: (0.79, 0.85), 8: (0.91, 0.91)}


_NEIGHBOURS = 16  # multiprocessors whose requests for one cache line are merged on the way to L2


def _lines_touched(alignment: int, row_bytes: int) -> float:
    """How many cache lines a row of a box meets, on average."""
    return 1 + (row_bytes - min(alignment, row_bytes)) / 128


def demands(device: CudaDevice, layout: Layout, skipped_jobs: int = 0) -> Demands:
    config, (problem, arithmetic, a, b, _, epilogue_cost) = layout.config, layout.inputs
    tile_m, tile_n, cluster, parts = config.tile_m, config.tile_n, config.cluster, config.cluster_k * config.slices
    m, n, matrices = problem.m, problem.n, problem.batch_count
    if problem.groups:  # taken to be of equal size
        matrices = min(problem.groups.count, m)
        m = ceil_div(m, matrices)
    down, across = ceil_div(m, tile_m * config.cluster_m), ceil_div(n, tile_n * config.cluster_n)
    if layout.mirrors:
        down, across = layout.jobs().grid
    blocks = (matrices * down * across * config.slices - skipped_jobs) * cluster
    paired = layout.resident_blocks == 2 and layout.shared_memory(device.shared_memory) <= half_of(device)
    cores = int(device.cores * _FILL.get(cluster, (1, 1))[paired])
    tiles, waves = ceil_div(blocks, cores), ceil_div(blocks, cores * (1 + paired))
    steps = ceil_div(arithmetic.steps(problem.k), parts)

    halves, passes = (2, 3) if arithmetic.split else (1, 1)
    depth = min(STEP_BYTES // arithmetic.a.itemsize, problem.k)
    rows, columns = min(tile_m, m), min(tile_n, n)
    a_panels = 1 if a.k_major else tile_m * arithmetic.a.itemsize // 128
    b_panels = 1 if b.k_major else tile_n * arithmetic.b.itemsize // layout.b_swizzle
    a_requests = halves * (rows if a.k_major else depth * a_panels) * _lines_touched(a.alignment, 128)
    b_requests = halves * (columns if b.k_major else depth * b_panels) * _lines_touched(b.alignment, layout.b_swizzle)
    arrivals = a_requests + b_requests
    straddling = a_requests * (a.alignment < 128 and config.cluster_n > 1)
    straddling += b_requests * (b.alignment < layout.b_swizzle and config.cluster_m > 1)
    a_requests, b_requests = a_requests / config.cluster_n, b_requests / config.cluster_m
    down_at_once = band_height(down, tile_m * config.cluster_m)
    across_at_once = min(across, max(1, cores // cluster // down_at_once))
    distinct_requests = a_requests / (1 + _NEIGHBOURS / (down_at_once * cluster * config.slices))
    distinct_requests += b_requests / (1 + _NEIGHBOURS / (across_at_once * cluster * config.slices))
    unpaired_requests = a_requests + b_requests / (2 if cluster == 1 and down > 1 else 1)
    split_requests = a_requests * (a.alignment == 16) + b_requests * (b.alignment == 16)
    crowded_requests = a_requests * a.crowding + b_requests * b.crowding
    crowd = max(across * a.crowding, down * b.crowding)
    read_bytes = passes * tile_m * (64 + (layout.partial_n or tile_n)) * 2 * tile_n / (layout.partial_n or tile_n)

    out = problem.out
    out_bytes = 4 if config.slices > 1 else out.dtype.itemsize
    line_bytes = (16 if config.swap else layout.patch_n) * out_bytes
    stores = rows * columns * out_bytes / line_bytes / config.cluster_k
    if config.slices == 1:
        stores *= _lines_touched(math.gcd(128, max(out.strides[2:])), line_bytes) if layout.stores_by_tma else 3
        stores *= 1.3 if max(problem.out.strides[2:]) % 32 else 1
    stores *= 1 + 4 * layout.mirrors
    hidden = config.alternate or min(layout.held_patches, steps) / layout.patches
    results = problem.batch_count * problem.m * n
    moved = (a.count + b.count) * arithmetic.a.itemsize * halves + results * out.dtype.itemsize
    # A lone warpgroup's epilogue is slow, and a short K hides only part of it.
    exposed_epilogues = 1 + tiles * 4 / max(steps, 4) if config.alternate else tiles
    letters = (config.cluster_k - 1) * ceil_div(layout.patches, config.cluster_k)
    copied = 12 * (a.count + b.count) if arithmetic.split else layout.inputs.staging_bytes
    return Demands(
        tiles * steps * passes * tile_m * tile_n / 32,
        min(1, matrices * m * n * parts / (tiles * device.cores * tile_m * tile_n)),
        tiles * steps * (read_bytes + layout.stage_bytes),
        tiles * steps * (a_requests + b_requests),
        tiles * steps * arrivals,
        waves * steps,
        waves * steps / config.stages,
        blocks * steps * a_requests / device.cores,
        blocks * steps * b_requests / device.cores,
        blocks * steps * distinct_requests / device.cores,
        blocks * steps * unpaired_requests / device.cores,
        blocks * steps * split_requests / device.cores,
        blocks * steps * straddling / device.cores,
        blocks * steps * crowded_requests / device.cores,
        crowd,
        moved / device.bandwidth,
        tiles - 1,
        stores,
        (tiles - 1) * stores * (1 - hidden),
        (tiles - 1) * stores * hidden,
        (config.slices == 1) * epilogue_cost * rows * columns * exposed_epilogues / config.cluster_k,
        not paired or tiles > 1,
        cluster > config.cluster_k,
        tiles * steps * (cluster > 2 * config.cluster_k),
        waves * (config.cluster_k > 1),
        tiles * ceil_div(rows, 16) * 16 * tile_n * (1 - 1 / config.cluster_k),
        waves * letters * layout.patch_n / 8,
        config.slices > 1,
        (config.slices > 1) * config.slices * results,
        2 if arithmetic.split else copied > 0,
        copied / device.bandwidth,
    )


_RATES = Rates()


def seconds(device: CudaDevice, layout: Layout, skipped_jobs: int) -> float:
    return nanoseconds(demands(device, layout, skipped_jobs), _RATES) * 1e-9
