"""The family `cpu.tiny`, for batches of tiny matrices and for a tall A with short rows times a tiny B.

This module decides which problems can be unrolled, in which form, and at what cost. `unrolled.py` generates the kernel,
and defines bands and compact matrices.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from anygemm.core import rewrite
from anygemm.core.features import Feature
from anygemm.core.matrix import Matrix
from anygemm.core.problem import Problem
from anygemm.generators.cost_model import CostModel, Demands, ModelledFamily
from anygemm.generators.cpu.families.unrolled import Compact, Lines, Shares, Unrolled
from anygemm.generators.cpu.isa import CpuDevice
from anygemm.generators.cpu.launch import CYCLES_PER_SECOND, CpuLaunch, RecordHead, Words, make_record, with_traffic
from anygemm.generators.family import NoConfig, Workspace
from anygemm.support.sizes import ceil_div, power_of_two_above, round_up

# The nanoseconds for each of `_demands`, which `benchmarks/fit_cpu_costs.py` fits.
MODEL = CostModel({"repeats": 1.38, "product_cycles": 0.349, "spills": 0.000111, "stores": 0.315}, ())

MAX_SIZE = 16  # the largest K. An A with more rows than this counts as tall, and is cut into bands.
_MAX_INSTRUCTIONS = 800  # a longer kernel would take too long to compile
WORTH_COMPILING = 8  # the fewest matrices, or bands, that repay compiling a kernel for their shape
_COPY_CYCLES = 20  # a vector load waits this long for a copy that was stored element by element
_MOST_TASK_CYCLES = 1e7  # Ctrl-C is noticed only between tasks, so each must be brief


def _oriented(problem: Problem) -> Problem:
    """Transposes a problem whose result is one long row, so that it can run as a tall one."""
    return rewrite.transposed(problem) if problem.m == 1 and problem.n > MAX_SIZE else problem


def _lines_apart(a: Matrix) -> Lines:
    """Returns None if A is compact, and otherwise whether to load it as separate rows or as separate columns."""
    return None if Compact.of(a) else "rows" if a.row_major else "columns"


class Tiny(ModelledFamily[NoConfig]):
    name = "cpu.tiny"
    idea = "batches of tiny matrices, or many short rows: each shape unrolled into shuffles and multiply-adds"
    config_type = NoConfig
    model = MODEL
    features = frozenset({Feature.COMPLEX, Feature.SYMMETRY, Feature.LOOSE_ELEMENTS})

    def __init__(self, device: CpuDevice) -> None:
        self.isa = device.isa

    def _routine(self, problem: Problem) -> Unrolled | None:
        """Returns the kernel with the fewest shuffles, or None if a matrix (or a band of a tall one) is not compact.

        For A, it is enough that each of its rows, or each of its columns, is contiguous. If A is tall, B may have any
        strides, as one copy of it serves many bands.
        """
        lanes, is_tall = self.isa.vector_bytes // problem.accumulator.itemsize, problem.m > MAX_SIZE
        rows = lanes if is_tall else problem.m
        a_lines = _lines_apart(problem.a.window((0, 0, 0, 0), (1, 1, rows, problem.k)))
        shapes = [(1 if a_lines == "rows" else rows, 1 if a_lines == "columns" else problem.k), (problem.k, problem.n)]
        shapes += [(rows, problem.n)] * (1 + len(problem.operands))
        parts = [
            each.window((0, 0, 0, 0), (1, 1, *shape)) for each, shape in zip(problem.matrices, shapes, strict=True)
        ]
        if copies_b := is_tall and not Compact.of(b := parts[1]):
            parts[1] = replace(b, strides=(0, 0, problem.n * b.dtype.itemsize, b.dtype.itemsize))
        matrices = tuple(filter(None, map(Compact.of, parts)))
        if len(matrices) < len(parts):
            return None
        lanes, sizes = min(lanes, power_of_two_above(rows * problem.n)), (rows, problem.n, problem.k)
        flat = Unrolled(self.isa, sizes, lanes, problem.accumulator, problem.epilogue, matrices, is_tall, a_lines)
        flat = replace(flat, copies_b=copies_b)
        # Summing by columns has to transpose a row-major band of A, which pays only if over two columns share the work.
        may_gain = is_tall and (a_lines == "columns" or problem.n > 2)
        return min(flat, replace(flat, by_columns=may_gain), key=_shuffles)

    def limitation(self, problem: Problem) -> str | None:
        problem = _oriented(problem)
        if problem.k > MAX_SIZE or problem.n > 4 * MAX_SIZE:
            return f"K must be at most {MAX_SIZE}, and N at most {4 * MAX_SIZE}"
        if not (problem.out.row_major and (routine := self._routine(problem))):
            return "each matrix, or each line of A, must fill a run of memory, and the result be row-major"
        if routine.is_tall and any(operand.strides == problem.out.strides for operand in problem.operands):
            return "some rows of a tall result are computed twice, which an update in place would not survive"
        instructions = _product_cycles(routine) + 4 * _vectors(routine) * len(routine.expression.nodes)
        return "the matrices are too large to unroll" if instructions > _MAX_INSTRUCTIONS else None

    def configs(self, problem: Problem) -> Iterable[NoConfig]:
        return [NoConfig()]

    def estimate(self, problem: Problem, config: NoConfig) -> float:
        problem = _oriented(problem)
        routine = self._routine(problem)
        assert routine
        compiling = 1e-3 * (_repeats(problem, routine) < WORTH_COMPILING)  # a penalty, in seconds
        return compiling + _cycles(problem, routine) / CYCLES_PER_SECOND

    def demands(self, problem: Problem, config: NoConfig) -> Demands:
        routine = self._routine(problem := _oriented(problem))
        assert routine
        return _demands(problem, routine)

    def emit(self, problem: Problem, config: NoConfig, workspace: Workspace) -> Sequence[CpuLaunch]:
        problem = _oriented(problem)
        routine, (outer, inner) = self._routine(problem), problem.batch
        assert routine
        cycles, band = _cycles(problem, routine), routine.sizes[0]

        def record(threads: int) -> Words:
            # A brief product has one task for each thread. A longer one has at least 8, to balance the load.
            pieces = threads * (1 if cycles < 1e6 else 8 + int(cycles / _MOST_TASK_CYCLES))
            share = ceil_div(problem.batch_count, pieces)
            rows = round_up(ceil_div(problem.m, ceil_div(pieces, problem.batch_count)), band)
            counts = ceil_div(inner, share), ceil_div(problem.m, rows)
            shares = Shares(outer, inner, problem.m, max(1, share // inner), share, rows, *counts)
            tasks = ceil_div(outer, shares.task_outer) * shares.inner_tasks * shares.row_tasks
            return make_record(RecordHead(routine, tasks, threads), shares, problem.matrices)

        summary = f"{self.isa.name}, {'x'.join(map(str, routine.sizes))} unrolled"
        return [CpuLaunch(summary, record, with_traffic(cycles, problem), problem.matrices)]


def _repeats(problem: Problem, routine: Unrolled) -> int:
    """Returns how many times the unrolled code runs: once for each matrix, or for each band."""
    return problem.batch_count * ceil_div(problem.m, routine.sizes[0])


def _vectors(routine: Unrolled) -> int:
    """Returns the number of vectors in one matrix, or one band, of the result."""
    return ceil_div(routine.sizes[0] * routine.sizes[1], routine.lanes)


def _shuffles(routine: Unrolled) -> int:
    """Estimates the shuffle instructions in one unrolled product."""
    (m, n, k), lanes, (a, b, *_) = routine.sizes, routine.lanes, routine.matrices

    def to_pick(count: int, stride: int) -> int:
        """Counts the shuffles that gather `count` elements, `stride` apart: one for each vector that they lie in.

        A single element needs none, because its load broadcasts it.
        """
        return min(count, ceil_div((count - 1) * stride + 1, lanes)) if count > 1 else 0

    pitch, joining = (power_of_two_above(k), 2 * m) if routine.a_lines == "rows" else (a.row, 0)
    if routine.by_columns:
        return joining + k * to_pick(lanes, pitch) * (pitch > 1) + n * to_pick(min(n, lanes), lanes)
    rows = min(m, ceil_div(lanes, n) + (lanes % n > 0 and n % lanes > 0))
    a_picks = _vectors(routine) * (to_pick(rows, pitch) + bool(routine.a_lines))
    patterns = min(_vectors(routine), n // math.gcd(n, lanes))  # of B's columns among the lanes
    b_picks = 0 if n % lanes == 0 and b.column == 1 else patterns * to_pick(min(n, lanes), b.column)
    return joining + k * (a_picks + b_picks)


def _product_cycles(routine: Unrolled) -> float:
    # A complex step takes two multiply-adds, and shuffles to separate A's real and imaginary parts.
    per_step = 2.75 if routine.accumulator.kind == "c" else 1
    return _vectors(routine) * routine.sizes[2] * per_step + _shuffles(routine) / 2


def _demands(problem: Problem, routine: Unrolled) -> Demands:
    repeats, product = _repeats(problem, routine), _product_cycles(routine)
    copying = routine.copies_b * problem.batch_count * (_COPY_CYCLES + 2 * problem.k * problem.n)
    return {
        "repeats": repeats,
        "product_cycles": repeats * product + copying,
        "spills": repeats * product**2,  # the longer the code, the fewer of its operands stay in registers
        "stores": repeats * _vectors(routine) * (len(routine.expression.nodes) - 0.5),
    }


def _cycles(problem: Problem, routine: Unrolled) -> float:
    """Estimates one core's cycles for the whole problem."""
    return MODEL.nanoseconds(_demands(problem, routine)) * 1e-9 * CYCLES_PER_SECOND
