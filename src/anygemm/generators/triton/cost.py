"""This module estimates what a configuration of the Triton kernels costs, in shared memory and in time."""

from anygemm.core import rewrite
from anygemm.core.matrix import Matrix
from anygemm.core.problem import Problem
from anygemm.generators.triton.config import Config, Tiling, TmaConfig, stores_by_tma
from anygemm.generators.triton.target import Target
from anygemm.support import dtypes
from anygemm.support.sizes import ceil_div

# These constants are fitted to float16 timings on an H100. Latencies are in cycles. A name that ends in _PRODUCTS is
# the multiply-adds that one core does in a cycle, and one that ends in _BYTES is the bytes that it moves in a cycle.
WARPGROUP_PRODUCTS = 1610  # with the tensor-core instructions that four warps issue together (wgmma)
WARP_PRODUCTS = 600  # with the tensor-core instructions of a single warp (mma.sync)
WARP_DEPTH_LATENCY = 1.9  # paid for each element of K, as a small tile gives a warp no other work to hide it behind
TMA_BYTES = 69  # loading A and B by TMA
POINTER_BYTES = 50  # loading A and B through pointers
STORE_BYTES = 155  # storing the result
LOAD_LATENCY = 1360  # from asking for a tile of A or B to its arrival
JOB_LATENCY = 3850  # filling the load pipeline and draining it
EXPOSED_SHARE = 0.2  # the share of JOB_LATENCY and of the store that is not hidden when jobs on a core overlap
DESCRIPTOR_LATENCY = 790  # paid once by a launch that uses TMA descriptors
REDUCTION_LATENCY = 2820  # the fixed cost of the kernel that adds split-K's partial sums
REDUCTION_BYTES = 640  # of partial sums read by that kernel; this rate is for the whole device, not for one core
BANDWIDTH_SHARE = 0.85  # the share of the device's memory bandwidth that the kernels reach

TCGEN05_GAIN = 2  # Blackwell's multiply-adds in a cycle, as a multiple of Hopper's, by NVIDIA's data sheets
SCALAR_PRODUCTS = 96  # without tensor cores: three quarters of a core's 128 float32 lanes
REGISTERS = 2**16  # the 32-bit registers of one core
SPARE_REGISTERS = 48  # the registers that a thread needs beside its accumulators
CACHE_LINE = 128  # bytes


def operand_size(target: Target, problem: Problem) -> int:
    """Returns the bytes of an element of A or B, as stored or as multiplied, whichever is widest."""
    multiplied = (target.dot_types(problem) or (problem.accumulator,))[0]
    return max(dtype.itemsize for dtype in (problem.a.dtype, problem.b.dtype, multiplied))


def uses_matrix_cores(target: Target, problem: Problem) -> bool:
    dot_types = target.dot_types(problem)
    if dot_types is None:
        return False
    if dot_types[0] == dtypes.FLOAT32:
        # The interpreter multiplies bfloat16 as float32, but should be given the tiles that a GPU would use.
        return target.rounds_to_tf32(problem) or problem.a.dtype == problem.b.dtype == dtypes.BFLOAT16
    return dot_types[0] != dtypes.FLOAT64


def shared_memory(target: Target, problem: Problem, config: Config) -> int:
    """Returns the bytes that Triton is expected to allocate for one program, erring on the high side."""
    size = operand_size(target, problem)
    stage = (config.tile_m + config.tile_n) * config.tile_k * size
    # Sums and operands pass through shared memory on their way from one layout in registers to another.
    # The allowance for that is 8 bytes for each element of the tile, up to 64 KiB.
    shuffle = min(config.tile_m * config.tile_n * 8, 2**16)
    if target.backend == "hip":
        return max(stage * max(1, config.stages - 1), shuffle)
    # Hopper's tensor cores need operands that are contiguous along K, unless they are 16 bits wide. Tiles that must
    # be transposed or converted first take one more stage's worth of memory.
    is_along_k = problem.a.row_major and problem.b.column_major
    in_place = target.dot_types(problem) == (problem.a.dtype, problem.b.dtype) and (size == 2 or is_along_k)
    pipeline = stage * (config.stages + (not in_place)) + 256  # 256 bytes are allowed for its mbarriers
    if not isinstance(config, TmaConfig):
        return max(pipeline, shuffle)
    store = shuffle
    if stores_by_tma(rewrite.transposed(problem) if config.swap else problem, config):
        # The stored tile, or half of it, is held beside the widest epilogue operand that is a full matrix.
        widths = [operand.dtype.itemsize for operand in problem.operands if all(operand.strides[2:])]
        store = (
            config.tile_m * config.tile_n // (1 + config.halves) * (problem.out.dtype.itemsize + max(widths, default=0))
        )
    # A persistent kernel loads the next tile while it stores this one, so the two cannot share memory.
    return pipeline + store if config.persistent else max(pipeline, store)


def seconds(target: Target, problem: Problem, config: Config) -> float:
    """Estimates the time of the product, and of the reduction if K is split.

    The product takes about as long as the slower of two things: the busiest core working through its jobs, and device
    memory moving A, B and the result once.
    """
    tiling = Tiling.of(problem, config)
    oriented = rewrite.transposed(problem) if config.swap else problem
    tile_elements = config.tile_m * config.tile_n
    is_persistent = isinstance(config, TmaConfig) and config.persistent
    jobs = ceil_div(tiling.jobs, target.cores)  # the jobs of the busiest core
    registers = tile_elements * problem.accumulator.itemsize // 4 + config.warps * 32 * SPARE_REGISTERS
    room = min(target.shared_memory // shared_memory(target, problem, config), REGISTERS // registers)
    resident = 1 if is_persistent else max(1, min(room, jobs))  # the programs that run on one core at once

    loaded = _tile_bytes(oriented.a, config.tile_m, config.tile_k) + _tile_bytes(
        oriented.b, config.tile_k, config.tile_n
    )
    # A trip of the main loop is bound by its arithmetic, by its loads' throughput, or by their latency.
    step = _soft_maximum(
        4,
        _multiply_cycles(target, problem, config),
        loaded / (TMA_BYTES if isinstance(config, TmaConfig) else POINTER_BYTES),
        LOAD_LATENCY / (max(1, config.stages - 1) * resident),
    )
    stored = min(config.tile_m, oriented.m) * min(config.tile_n, oriented.n) * problem.out.dtype.itemsize
    # One job's start and store are paid in full. The other jobs' are mostly hidden, if jobs overlap on the core.
    exposed_ends = 1 + (jobs - 1) * (EXPOSED_SHARE if is_persistent or resident > 1 else 1)
    core = jobs * tiling.steps * step + exposed_ends * (JOB_LATENCY + stored / STORE_BYTES)

    m, n, k = problem.m, problem.n, problem.k
    moved = m * k * problem.a.dtype.itemsize + k * n * problem.b.dtype.itemsize + m * n * problem.out.dtype.itemsize
    memory = problem.batch_count * moved / (BANDWIDTH_SHARE * target.bandwidth / target.clock)
    cycles = _soft_maximum(2, core, memory) + DESCRIPTOR_LATENCY * isinstance(config, TmaConfig)
    if tiling.splits > 1:
        partials = tiling.splits * problem.batch_count * m * n * problem.accumulator.itemsize
        cycles += REDUCTION_LATENCY + partials / REDUCTION_BYTES
    return cycles / target.clock


def _multiply_cycles(target: Target, problem: Problem, config: Config) -> float:
    """Returns the cycles of arithmetic in one trip of the main loop.

    Time grows with an element's width. The rates are for 2-byte elements on tensor cores, and 4-byte ones elsewhere.
    """
    products = config.tile_m * config.tile_n * config.tile_k
    size = operand_size(target, problem)
    if not uses_matrix_cores(target, problem):
        return products * max(size, 4) / 4 / SCALAR_PRODUCTS
    if config.tile_m >= 64:  # Hopper's warpgroup instructions need 64 rows
        return products * size / 2 / WARPGROUP_PRODUCTS / (TCGEN05_GAIN if target.has_tcgen05 else 1)
    return (products / WARP_PRODUCTS + config.tile_k * WARP_DEPTH_LATENCY) * size / 2


def _tile_bytes(matrix: Matrix, rows: int, columns: int) -> int:
    """Returns the bytes fetched for one tile. A row or column that does not start on a cache line touches one more."""
    lines, pitch = (rows, matrix.strides[2]) if matrix.row_major else (columns, matrix.strides[3])
    return rows * columns * matrix.dtype.itemsize + lines * CACHE_LINE * (
        pitch > CACHE_LINE and pitch % CACHE_LINE != 0
    )


def _soft_maximum(sharpness: int, *times: float) -> float:
    """Returns the time of activities that overlap, but never perfectly: somewhat more than the longest of them.

    This is a p-norm. The greater the sharpness, which is empirical, the nearer it comes to the plain maximum.
    """
    return sum(time**sharpness for time in times) ** (1 / sharpness)
