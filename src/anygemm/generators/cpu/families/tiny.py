"""Batches of tiny matrices, and tall ones with short rows: which are unrolled, in which form, and at what cost."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from anygemm.core import rewrite
from anygemm.core.features import Feature
from anygemm.core.matrix import Matrix
from anygemm.core.problem import Problem
from anygemm.generators.cpu.families.unrolled import Compact, Lines, Shares, Unrolled
from anygemm.generators.cpu.isa import CpuDevice
from anygemm.generators.cpu.launch import CYCLES_PER_SECOND, CpuLaunch, RecordHead, Words, make_record, with_traffic
from anygemm.generators.family import Family, NoConfig, Workspace
from anygemm.support.sizes import ceil_div, power_of_two_above, round_up

_MAX_SIZE = 16
_MAX_INSTRUCTIONS = 800  # more would take long to compile
_WORTH_COMPILING = 8  # matrices, or bands
_MOST_TASK_CYCLES = 1e7  # only between tasks is Ctrl-C noticed


def _oriented(problem: Problem) -> Problem:
    """One long row is the same as one long column."""
    return rewrite.transposed(problem) if problem.m == 1 and problem.n > _MAX_SIZE else problem


def _lines_apart(a: Matrix) -> Lines:
    return None if Compact.of(a) else "rows" if a.row_major else "columns"


class Tiny(Family[NoConfig]):
    name = "cpu.tiny"
    idea = "batches of tiny matrices, or many short rows: each shape unrolled into shuffles and multiply-adds"
    config_type = NoConfig
    features = frozenset({Feature.COMPLEX, Feature.SYMMETRY, Feature.LOOSE_ELEMENTS})

    def __init__(self, device: CpuDevice) -> None:
        self.isa = device.isa

    def _routine(self, problem: Problem) -> Unrolled | None:
        """None if some matrix, or some band of a tall one, is not compact. Of A, only the lines need be."""
        lanes, is_tall = self.isa.vector_bytes // problem.accumulator.itemsize, problem.m > _MAX_SIZE
        rows = lanes if is_tall else problem.m
        a_lines = _lines_apart(problem.a.window((0, 0, 0, 0), (1, 1, rows, problem.k)))
        shapes = [(1 if a_lines == "rows" else rows, 1 if a_lines == "columns" else problem.k), (problem.k, problem.n)]
        shapes += [(rows, problem.n)] * (1 + len(problem.operands))
        parts = [
            each.window((0, 0, 0, 0), (1, 1, *shape)) for each, shape in zip(problem.matrices, shapes, strict=True)
        ]
        matrices = tuple(filter(None, map(Compact.of, parts)))
        if len(matrices) < len(parts):
            return None
        lanes, sizes = min(lanes, power_of_two_above(rows * problem.n)), (rows, problem.n, problem.k)
        flat = Unrolled(self.isa, sizes, lanes, problem.accumulator, problem.epilogue, matrices, is_tall, a_lines)
        may_gain = is_tall and (a_lines == "columns" or problem.n > 2)  # or too few share the transposing of A
        return min(flat, replace(flat, by_columns=may_gain), key=_shuffles)

    def limitation(self, problem: Problem) -> str | None:
        problem = _oriented(problem)
        if problem.k > _MAX_SIZE or problem.n > 4 * _MAX_SIZE:
            return f"K must be at most {_MAX_SIZE}, and N at most {4 * _MAX_SIZE}"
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
        compiling = 1e-3 * (_repeats(problem, routine) < _WORTH_COMPILING)
        return compiling + _cycles(problem, routine) / CYCLES_PER_SECOND

    def emit(self, problem: Problem, config: NoConfig, workspace: Workspace) -> Sequence[CpuLaunch]:
        problem = _oriented(problem)
        routine, (outer, inner) = self._routine(problem), problem.batch
        assert routine
        cycles, band = _cycles(problem, routine), routine.sizes[0]

        def record(threads: int) -> Words:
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
    return problem.batch_count * ceil_div(problem.m, routine.sizes[0])


def _vectors(routine: Unrolled) -> int:
    """Of the result."""
    return ceil_div(routine.sizes[0] * routine.sizes[1], routine.lanes)


def _shuffles(routine: Unrolled) -> int:
    (m, n, k), lanes, (a, b, *_) = routine.sizes, routine.lanes, routine.matrices

    def to_pick(count: int, stride: int) -> int:
        """One for each vector that the elements lie in. A lone one is broadcast as it is loaded."""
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
    per_step = 2.75 if routine.accumulator.kind == "c" else 1  # two multiply-adds, and the parting of A's elements
    return _vectors(routine) * routine.sizes[2] * per_step + _shuffles(routine) / 2


def _cycles(problem: Problem, routine: Unrolled) -> float:
    product, storing = _product_cycles(routine), _vectors(routine) * (len(routine.expression.nodes) - 0.5)
    spilling = product**2 / 2000  # the longer the code, the fewer of its factors stay in registers
    return _repeats(problem, routine) * (4 + product + spilling + storing)
