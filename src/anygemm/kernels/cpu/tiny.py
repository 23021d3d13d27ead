"""Batches of tiny matrices: one fully unrolled kernel for each shape.

A matrix of the result is taken as one flat run of elements, cut into vectors whatever its rows are. For each k, the
lanes' factors are picked from A and B by shuffles known at compile time. A 3 x 3 product is three multiply-adds.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir

from anygemm.kernels.cpu import elements, epilogue
from anygemm.kernels.cpu.code import CACHE_LINE, Value
from anygemm.kernels.cpu.isa import CpuDevice
from anygemm.kernels.cpu.step import (
    CYCLES_PER_SECOND,
    CpuStep,
    JobReader,
    Routine,
    Schedule,
    Words,
    ceil_div,
    make_record,
    useful_threads,
)
from anygemm.kernels.family import Family, NoConfig, Workspace
from anygemm.problem import dtypes
from anygemm.problem.dtypes import DType
from anygemm.problem.expression import Expression
from anygemm.problem.problem import Matrix, Problem

_MAX_SIZE = 16
_MAX_MULTIPLY_ADDS = 300  # of vectors: more would take long to compile
_WORTH_COMPILING = 8  # matrices
_BYTES_AHEAD = 2048


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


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
        size = _power_of_two(high - low + 1)
        start = low // size * size if low // size == high // size else max(0, min(low, self._matrix.size - size))
        picks = [position - start for position in positions]
        return self._window(start, size).shuffle(picks, parts=elements.parts_of(self._dtype))

    def _load(self, start: int, size: int) -> Value:
        dtype, left = self._matrix.dtype, self._matrix.size - start
        value = elements.load(self._address + start * dtype.itemsize, dtype, size, left if left < size else None)
        return elements.convert(elements.conjugate(value) if self._matrix.conjugate else value, dtype, self._dtype)


class _Batch(NamedTuple):
    outer: int
    inner: int
    task_outer: int
    task_inner: int
    inner_tasks: int


@dataclass(frozen=True)
class Unrolled(Routine):
    """(job, task, scratch)"""

    sizes: tuple[int, int, int]
    lanes: int
    accumulator: DType
    expression: Expression
    matrices: tuple[Compact, ...]

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "job task scratch") as code:
            reader, task = JobReader(code.arguments[0]), code.arguments[1]
            batch, scalars = reader.fields(_Batch), epilogue.load_scalars(self.expression, reader, self.lanes)
            places = [reader.place(number) for number in range(len(self.matrices))]
            top, left = task // batch.inner_tasks * batch.task_outer, task % batch.inner_tasks * batch.task_inner
            strides = [place.inner for place in places]
            with code.loop(top, (top + batch.task_outer).at_most(batch.outer)) as outer:
                origins = [reader.origin(place, outer, 0).pointer() for place in places]
                with code.loop(left, (left + batch.task_inner).at_most(batch.inner)) as inner:
                    addresses = [origin + inner * stride for origin, stride in zip(origins, strides, strict=True)]
                    for address, matrix in zip(addresses, self.matrices, strict=True):
                        for offset in range(0, matrix.size * matrix.dtype.itemsize, CACHE_LINE):
                            (address + (_BYTES_AHEAD + offset)).prefetch()
                    self._product(addresses, scalars)

    def _product(self, addresses: list[Value], scalars: dict[int, Value]) -> None:
        (m, n, k), lanes, out = self.sizes, self.lanes, self.matrices[epilogue.OUT].dtype
        types = [self.accumulator] * 3 + [dtypes.working(operand.dtype) for operand in self.matrices[3:]]
        a, b, _, *operands = map(_Picker, addresses, self.matrices, types)
        for first in range(0, m * n, lanes):
            cells = [divmod(min(first + lane, m * n - 1), n) for lane in range(lanes)]
            total = addresses[0].code.constant(0, elements.vector_type(self.accumulator, lanes))
            for step in range(k):
                x, y = a.pick((row, step) for row, _ in cells), b.pick((step, column) for _, column in cells)
                is_complex = self.accumulator.kind == "c"
                total = total + epilogue.complex_multiply(x, y) if is_complex else x.multiply_add(y, total)
            result = epilogue.evaluate(self.expression, total, [each.pick(cells) for each in operands], scalars, lanes)
            count = m * n - first if first + lanes > m * n else None
            address = addresses[epilogue.OUT] + first * out.itemsize
            elements.store(address, elements.convert(result, self.expression.dtype, out), out, count)


class Tiny(Family[NoConfig]):
    name = "cpu.tiny"
    idea = "batches of tiny matrices: each shape unrolled into shuffles and multiply-adds"
    config_type = NoConfig

    def __init__(self, device: CpuDevice) -> None:
        self.isa = device.isa

    def _lanes(self, problem: Problem) -> int:
        return min(self.isa.vector_bytes // problem.accumulator.itemsize, _power_of_two(problem.m * problem.n))

    def _multiply_adds(self, problem: Problem) -> int:
        vectors = ceil_div(problem.m * problem.n, self._lanes(problem))
        return vectors * (problem.k * elements.parts_of(problem.accumulator) ** 3 + 2 * len(problem.epilogue.nodes))

    def refusal(self, problem: Problem) -> str | None:
        if problem.groups or problem.b.packing or problem.batch_invariant:
            return "it takes no grouped, packed or batch-invariant product"
        if max(problem.m, problem.n, problem.k) > _MAX_SIZE or self._multiply_adds(problem) > _MAX_MULTIPLY_ADDS:
            return "the matrices are too large to unroll"
        if not (problem.k and problem.out.row_major and all(map(Compact.of, problem.matrices))):
            return "each matrix must fill a run of memory, and the result be row-major"
        return None

    def configs(self, problem: Problem) -> Iterable[NoConfig]:
        return [NoConfig()]

    def _cycles(self, problem: Problem) -> float:
        return problem.batch_count * (6 + 1.2 * self._multiply_adds(problem))

    def estimate(self, problem: Problem, config: NoConfig) -> float:
        compiling = 1e-3 * (problem.batch_count < _WORTH_COMPILING)
        return compiling + self._cycles(problem) / CYCLES_PER_SECOND

    def emit(self, problem: Problem, config: NoConfig, workspace: Workspace) -> Sequence[CpuStep]:
        matrices = tuple(filter(None, map(Compact.of, problem.matrices)))
        sizes, (outer, inner) = (problem.m, problem.n, problem.k), problem.batch
        routine = Unrolled(self.isa, sizes, self._lanes(problem), problem.accumulator, problem.epilogue, matrices)

        def record(threads: int) -> Words:
            share = ceil_div(problem.batch_count, threads * (1 if self._cycles(problem) < 1e6 else 8))
            batch = _Batch(outer, inner, max(1, share // inner), share, ceil_div(inner, share))
            tasks = ceil_div(outer, batch.task_outer) * batch.inner_tasks
            return make_record(Schedule(routine, tasks, threads), batch, problem.matrices)

        summary = f"{self.isa.name}, {'x'.join(map(str, sizes))} unrolled"
        return [CpuStep(summary, record, useful_threads(self._cycles(problem)))]
