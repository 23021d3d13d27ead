"""What a configuration of the Triton kernels costs, in shared memory and in time."""

from anygemm.kernels.triton.config import Config, Schedule, TmaConfig, ceil_div
from anygemm.kernels.triton.target import Target
from anygemm.problem import dtypes
from anygemm.problem.problem import Problem


def operand_size(target: Target, problem: Problem) -> int:
    """The bytes of an element of A or B, at its widest on the way to the multiplier."""
    multiplied = (target.dot_types(problem) or (problem.accumulator,))[0]
    return max(dtype.itemsize for dtype in (problem.a.dtype, problem.b.dtype, multiplied))


def uses_matrix_cores(target: Target, problem: Problem) -> bool:
    dot_types = target.dot_types(problem)
    if dot_types is None:
        return False
    if dot_types[0] == dtypes.FLOAT32:  # the interpreter takes bfloat16 this way, and should tile it as a GPU would
        return problem.precision == "tf32" or problem.a.dtype == problem.b.dtype == dtypes.BFLOAT16
    return dot_types[0] != dtypes.FLOAT64


def shared_memory(target: Target, problem: Problem, config: Config) -> int:
    """A bound on the bytes that Triton allocates for one program."""
    size = operand_size(target, problem)
    stage = (config.tile_m + config.tile_n) * config.tile_k * size
    if target.backend == "hip":
        return stage * max(1, config.stages - 1)
    # Hopper's tensor cores read types of other widths than 16 bits only along K, so a tile may be laid out again.
    in_place = size == 2 and problem.a.dtype == problem.b.dtype and problem.a.dtype.itemsize == 2
    in_place |= problem.a.row_major and problem.b.column_major and problem.a.dtype == problem.b.dtype
    pipeline = stage * (config.stages + (not in_place)) + 256  # and its barriers
    if not isinstance(config, TmaConfig):
        return pipeline
    stored = config.tile_m * config.tile_n // (1 + config.halves)
    store = stored * (problem.out.dtype if config.split_k == 1 else problem.accumulator).itemsize
    if problem.operands:
        store += min(stored * 4, 2**15)
    return pipeline + store if config.persistent else max(pipeline, store)


def seconds(target: Target, problem: Problem, config: Config) -> float:
    schedule = Schedule.of(problem, config)
    size = operand_size(target, problem)
    rate = 4096 / size if uses_matrix_cores(target, problem) else 64
    step = max(
        config.tile_m * config.tile_n * config.tile_k / (2 * rate),
        (config.tile_m + config.tile_n) * config.tile_k * size / 40,
    )
    cycles = ceil_div(schedule.jobs, target.cores) * (schedule.steps * step + 1000) + 3000 * (schedule.splits > 1)
    return cycles / target.clock * (1 if isinstance(config, TmaConfig) else 1.2)
