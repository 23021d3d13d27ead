"""What a configuration of the Triton kernels costs, in shared memory and in time."""

from anygemm.core import rewrite
from anygemm.core.matrix import Matrix
from anygemm.core.problem import Problem
from anygemm.generators.triton.config import Config, Tiling, TmaConfig, stores_blocks
from anygemm.generators.triton.target import Target
from anygemm.support import dtypes
from anygemm.support.sizes import ceil_div

# Fitted to an H100's times for float16. Latencies are in cycles; bytes and products are for one core in one cycle.
GROUP_PRODUCTS = 1610
WARP_PRODUCTS = 600
WARP_DEPTH_LATENCY = 1.9  # for each term of a sum, as small tiles give a warp no other work meanwhile
TMA_BYTES = 69
POINTER_BYTES = 50
STORE_BYTES = 155
LOAD_LATENCY = 1360
JOB_LATENCY = 3850  # filling the pipeline and draining it
EXPOSED_SHARE = 0.2  # of that, when another job on the core can work meanwhile
DESCRIPTOR_LATENCY = 790
REDUCTION_LATENCY = 2820
REDUCTION_BYTES = 640  # for the whole device
BANDWIDTH_SHARE = 0.85

TCGEN05_GAIN = 2  # over Hopper's tensor cores, in one cycle, by NVIDIA's data sheets
SCALAR_PRODUCTS = 96  # three quarters of a core's float32 lanes
REGISTERS = 2**16
SPARE_REGISTERS = 48  # what a thread needs beside its sums
CACHE_LINE = 128


def operand_size(target: Target, problem: Problem) -> int:
    """The bytes of an element of A or B, at its widest on the way to the multiplier."""
    multiplied = (target.dot_types(problem) or (problem.accumulator,))[0]
    return max(dtype.itemsize for dtype in (problem.a.dtype, problem.b.dtype, multiplied))


def uses_matrix_cores(target: Target, problem: Problem) -> bool:
    dot_types = target.dot_types(problem)
    if dot_types is None:
        return False
    if dot_types[0] == dtypes.FLOAT32:  # the interpreter takes bfloat16 this way, and should tile it as a GPU would
        return target.rounds_to_tf32(problem) or problem.a.dtype == problem.b.dtype == dtypes.BFLOAT16
    return dot_types[0] != dtypes.FLOAT64


def shared_memory(target: Target, problem: Problem, config: Config) -> int:
    """The bytes that Triton is expected to allocate for one program, erring on the high side."""
    size = operand_size(target, problem)
    stage = (config.tile_m + config.tile_n) * config.tile_k * size
    # Sums and operands pass through shared memory on their way from one layout in registers to another.
    shuffle = min(config.tile_m * config.tile_n * 8, 2**16)
    if target.backend == "hip":
        return max(stage * max(1, config.stages - 1), shuffle)
    # Hopper's tensor cores read types of other widths than 16 bits only along K, so a tile may be laid out again.
    is_along_k = problem.a.row_major and problem.b.column_major
    in_place = target.dot_types(problem) == (problem.a.dtype, problem.b.dtype) and (size == 2 or is_along_k)
    pipeline = stage * (config.stages + (not in_place)) + 256  # and its barriers
    if not isinstance(config, TmaConfig):
        return max(pipeline, shuffle)
    store = shuffle
    if stores_blocks(rewrite.transposed(problem) if config.swap else problem, config):
        widths = [operand.dtype.itemsize for operand in problem.operands if all(operand.strides[2:])]
        store = (
            config.tile_m * config.tile_n // (1 + config.halves) * (problem.out.dtype.itemsize + max(widths, default=0))
        )
    return pipeline + store if config.persistent else max(pipeline, store)


def seconds(target: Target, problem: Problem, config: Config) -> float:
    """A core's time for its jobs, or the memory's for the bytes, whichever is longer, and then the reduction's."""
    tiling = Tiling.of(problem, config)
    oriented = rewrite.transposed(problem) if config.swap else problem
    tile_elements = config.tile_m * config.tile_n
    is_persistent = isinstance(config, TmaConfig) and config.persistent
    jobs = ceil_div(tiling.jobs, target.cores)  # of the busiest core
    registers = tile_elements * problem.accumulator.itemsize // 4 + config.warps * 32 * SPARE_REGISTERS
    room = min(target.shared_memory // shared_memory(target, problem, config), REGISTERS // registers)
    resident = 1 if is_persistent else max(1, min(room, jobs))

    loaded = _tile_bytes(oriented.a, config.tile_m, config.tile_k) + _tile_bytes(
        oriented.b, config.tile_k, config.tile_n
    )
    step = _soft_maximum(
        4,
        _multiply_cycles(target, problem, config),
        loaded / (TMA_BYTES if isinstance(config, TmaConfig) else POINTER_BYTES),
        LOAD_LATENCY / (max(1, config.stages - 1) * resident),
    )
    stored = min(config.tile_m, oriented.m) * min(config.tile_n, oriented.n) * problem.out.dtype.itemsize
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
    products = config.tile_m * config.tile_n * config.tile_k
    size = operand_size(target, problem)
    if not uses_matrix_cores(target, problem):
        return products * max(size, 4) / 4 / SCALAR_PRODUCTS
    if config.tile_m >= 64:  # Hopper's instructions for four warps at once need this many rows
        return products * size / 2 / GROUP_PRODUCTS / (TCGEN05_GAIN if target.has_tcgen05 else 1)
    return (products / WARP_PRODUCTS + config.tile_k * WARP_DEPTH_LATENCY) * size / 2


def _tile_bytes(matrix: Matrix, rows: int, columns: int) -> int:
    """Each row or column that does not start on a cache line straddles one more."""
    lines, pitch = (rows, matrix.strides[2]) if matrix.row_major else (columns, matrix.strides[3])
    return rows * columns * matrix.dtype.itemsize + lines * CACHE_LINE * (
        pitch > CACHE_LINE and pitch % CACHE_LINE != 0
    )


def _soft_maximum(sharpness: int, *times: float) -> float:
    """Activities that overlap, but never perfectly."""
    return sum(time**sharpness for time in times) ** (1 / sharpness)
