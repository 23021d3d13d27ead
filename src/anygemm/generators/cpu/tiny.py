"""Batches of tiny matrices: one fully unrolled kernel for each shape.

A matrix of the result is taken as one flat run of elements, cut into vectors whatever its rows are. For each k, the
lanes' factors are picked from A and B by shuffles known at compile time. A 3 x 3 product is three multiply-adds.
A tall matrix with short rows, such as points to be rotated, is taken as a batch of bands that share their B. A band
has a row for each lane, so it may instead be summed a column to a vector, with no shuffle until it is stored.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from llvmlite import ir

from anygemm.generators.cpu import elements, epilogue
from anygemm.generators.cpu.code import CACHE_LINE, Value, concatenate
from anygemm.generators.cpu.isa import CpuDevice
from anygemm.generators.cpu.launch import (
    CYCLES_PER_SECOND,
    CpuLaunch,
    JobReader,
    RecordHead,
    Routine,
    Words,
    make_record,
    with_traffic,
)
from anygemm.generators.cpu.micro import complex_sums
from anygemm.generators.family import Family, NoConfig, Workspace
from anygemm.problem import dtypes, rewrite
from anygemm.problem.axes import OUT
from anygemm.problem.dtypes import DType
from anygemm.problem.expression import Expression
from anygemm.problem.features import Feature
from anygemm.problem.problem import Matrix, Problem
from anygemm.problem.sizes import ceil_div, power_of_two_above, round_up

_MAX_SIZE = 16
_MAX_INSTRUCTIONS = 800  # more would take long to compile
_WORTH_COMPILING = 8  # matrices, or bands
_BYTES_AHEAD = 2048
_MOST_TASK_CYCLES = 1e7  # only between tasks is Ctrl-C noticed


class Compact(NamedTuple):
    """A matrix whose elements fill a run of memory."""

    dtype: DType
    conjugate: bool
    size: int  # elements in the run
    row: int  # strides, in elements
    column: int

    @classmethod
    def of(cls, matrix: Matrix) -> "Compact | None":
        extent = matrix.dtype.itemsize
        for stride, count in sorted(zip(matrix.strides[2:], matrix.shape[2:], strict=True)):
            if stride not in (0, extent):
                return None
            extent *= count if stride else 1
        return cls(matrix.dtype, matrix.conjugate, extent // matrix.dtype.itemsize, *matrix.steps[2:])


class _Picker:
    """Picks elements of one matrix, from as small a window of it as holds them all. Each window is loaded once."""

    def __init__(self, address: Value, matrix: Compact, dtype: DType) -> None:
        self._address, self._matrix, self._dtype = address, matrix, dtype
        self._window = functools.cache(self._load)
        self._shuffled = functools.cache(self._shuffle)

    def pick(self, cells: Iterable[tuple[int, int]]) -> Value:
        return self._shuffled(tuple(row * self._matrix.row + column * self._matrix.column for row, column in cells))

    def _shuffle(self, positions: tuple[int, ...]) -> Value:
        low, high = min(positions), max(positions)
        size = power_of_two_above(high - low + 1)
        start = low // size * size if low // size == high // size else max(0, min(low, self._matrix.size - size))
        picks = [position - start for position in positions]
        return self._window(start, size).shuffle(picks, parts=elements.parts_of(self._dtype))

    def _load(self, start: int, size: int) -> Value:
        dtype, left = self._matrix.dtype, self._matrix.size - start
        value = elements.load(self._address + start * dtype.itemsize, dtype, size, left if left < size else None)
        return elements.convert(elements.conjugate(value) if self._matrix.conjugate else value, dtype, self._dtype)


class _Shares(NamedTuple):
    outer: int
    inner: int
    rows: int
    task_outer: int
    task_inner: int
    task_rows: int
    inner_tasks: int
    row_tasks: int


@dataclass(frozen=True)
class Unrolled(Routine):
    """(job, task, scratch)"""

    sizes: tuple[int, int, int]
    lanes: int
    accumulator: DType
    expression: Expression
    matrices: tuple[Compact, ...]
    is_tall: bool  # the sizes are those of a band of rows
    a_in_columns: bool  # A's entry in `matrices` stands for each of its columns, which are a run-time stride apart
    by_columns: bool = False  # of a band

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "job task scratch") as code:
            reader, task = JobReader(code.arguments[0]), code.arguments[1]
            shares, scalars = reader.fields(_Shares), epilogue.load_scalars(self.expression, reader, self.lanes)
            places = [reader.place(number) for number in range(len(self.matrices))]
            first_row, task = task % shares.row_tasks * shares.task_rows, task // shares.row_tasks
            top, left = task // shares.inner_tasks * shares.task_outer, task % shares.inner_tasks * shares.task_inner
            strides, row_strides = [place.inner for place in places], [place.row for place in places]
            a_column, band = places[0].column, self.sizes[0]
            last_band, stop = shares.rows - band, (first_row + shares.task_rows).at_most(shares.rows)
            with code.loop(top, (top + shares.task_outer).at_most(shares.outer)) as outer:
                origins = [reader.origin(place, outer, 0).pointer() for place in places]
                with code.loop(left, (left + shares.task_inner).at_most(shares.inner)) as inner:
                    corners = [origin + inner * stride for origin, stride in zip(origins, strides, strict=True)]
                    if self.is_tall:
                        with code.loop(first_row, stop, band) as row:
                            start = row.at_most(last_band)  # the last band overlaps the one before
                            bands = [at + start * stride for at, stride in zip(corners, row_strides, strict=True)]
                            self._product([bands[0], corners[1], *bands[2:]], a_column, scalars)
                    else:
                        for corner, matrix in zip(corners, self.matrices, strict=True):
                            for offset in range(0, matrix.size * matrix.dtype.itemsize, CACHE_LINE):
                                (corner + (_BYTES_AHEAD + offset)).prefetch()
                        self._product(corners, a_column, scalars)

    def _product(self, addresses: list[Value], a_column: Value, scalars: dict[int, Value]) -> None:
        (m, n, k), lanes, out = self.sizes, self.lanes, self.matrices[OUT].dtype
        types = [self.accumulator] * 3 + [dtypes.working(operand.dtype) for operand in self.matrices[3:]]
        a, b, _, *operands = map(_Picker, addresses, self.matrices, types)
        a_by_step = [a] * k
        if self.a_in_columns:
            a_by_step = [_Picker(addresses[0] + a_column * step, self.matrices[0], types[0]) for step in range(k)]
        zeros = addresses[0].code.constant(0, elements.vector_type(self.accumulator, lanes))
        parts = elements.parts_of(self.accumulator)

        def sums(cells: list[tuple[int, int]]) -> Value:
            totals = [zeros] * parts  # as the micro-kernel keeps them, for the same bits
            for step, a in enumerate(a_by_step):
                x, y = a.pick((row, step) for row, _ in cells), b.pick((step, column) for _, column in cells)
                factors = [x] if parts == 1 else [x.shuffle(sorted(2 * [*range(p, x.lanes, 2)])) for p in (0, 1)]
                totals = [factor.multiply_add(y, total) for factor, total in zip(factors, totals, strict=True)]
            return totals[0] if parts == 1 else complex_sums(*totals)

        if self.by_columns:
            columns = [sums([(row, column) for row in range(m)]) for column in range(n)]
            band = concatenate(columns + [zeros] * (power_of_two_above(n) - n))
        for first in range(0, m * n, lanes):
            cells = [divmod(min(first + lane, m * n - 1), n) for lane in range(lanes)]
            places = [column * m + row for row, column in cells]
            total = band.shuffle(places, parts=parts) if self.by_columns else sums(cells)
            result = epilogue.evaluate(self.expression, total, [each.pick(cells) for each in operands], scalars, lanes)
            count = m * n - first if first + lanes > m * n else None
            address = addresses[OUT] + first * out.itemsize
            elements.store(address, elements.convert(result, self.expression.dtype, out), out, count)


def _oriented(problem: Problem) -> Problem:
    """One long row is the same as one long column."""
    return rewrite.transposed(problem) if problem.m == 1 and problem.n > _MAX_SIZE else problem


class Tiny(Family[NoConfig]):
    name = "cpu.tiny"
    idea = "batches of tiny matrices, or many short rows: each shape unrolled into shuffles and multiply-adds"
    config_type = NoConfig
    features = frozenset({Feature.COMPLEX, Feature.SYMMETRY, Feature.LOOSE_ELEMENTS})

    def __init__(self, device: CpuDevice) -> None:
        self.isa = device.isa

    def _routine(self, problem: Problem) -> Unrolled | None:
        """None if some matrix, or some band of a tall one, is not compact."""
        lanes, is_tall = self.isa.vector_bytes // problem.accumulator.itemsize, problem.m > _MAX_SIZE
        rows = lanes if is_tall else problem.m
        a_in_columns = is_tall and not problem.a.row_major
        shapes = [(rows, 1 if a_in_columns else problem.k), (problem.k, problem.n)]
        shapes += [(rows, problem.n)] * (1 + len(problem.operands))
        parts = [
            each.window((0, 0, 0, 0), (1, 1, *shape)) for each, shape in zip(problem.matrices, shapes, strict=True)
        ]
        matrices = tuple(filter(None, map(Compact.of, parts)))
        if len(matrices) < len(parts):
            return None
        lanes, sizes = min(lanes, power_of_two_above(rows * problem.n)), (rows, problem.n, problem.k)
        flat = Unrolled(self.isa, sizes, lanes, problem.accumulator, problem.epilogue, matrices, is_tall, a_in_columns)
        may_gain = a_in_columns or (is_tall and problem.n > 2)  # or too few columns share the transposing of A
        return min(flat, replace(flat, by_columns=may_gain), key=_shuffles)

    def limitation(self, problem: Problem) -> str | None:
        problem = _oriented(problem)
        if problem.k > _MAX_SIZE or problem.n > 4 * _MAX_SIZE:
            return f"K must be at most {_MAX_SIZE}, and N at most {4 * _MAX_SIZE}"
        if not (problem.out.row_major and (routine := self._routine(problem))):
            return "each matrix must fill a run of memory, and the result be row-major"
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
            shares = _Shares(outer, inner, problem.m, max(1, share // inner), share, rows, *counts)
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

    if routine.by_columns:
        return k * to_pick(lanes, a.row) * (a.row > 1) + n * to_pick(min(n, lanes), lanes)
    rows = min(m, ceil_div(lanes, n) + (lanes % n > 0 and n % lanes > 0))
    a_picks = _vectors(routine) * max(to_pick(rows, a.row), routine.a_in_columns)
    patterns = min(_vectors(routine), n // math.gcd(n, lanes))  # of B's columns among the lanes
    b_picks = 0 if n % lanes == 0 and b.column == 1 else patterns * to_pick(min(n, lanes), b.column)
    return k * (a_picks + b_picks)


def _product_cycles(routine: Unrolled) -> float:
    per_step = 2.75 if routine.accumulator.kind == "c" else 1  # two multiply-adds, and the parting of A's elements
    return _vectors(routine) * routine.sizes[2] * per_step + _shuffles(routine) / 2


def _cycles(problem: Problem, routine: Unrolled) -> float:
    product, storing = _product_cycles(routine), _vectors(routine) * (len(routine.expression.nodes) - 0.5)
    spilling = product**2 / 2000  # the longer the code, the fewer of its factors stay in registers
    return _repeats(problem, routine) * (4 + product + spilling + storing)
