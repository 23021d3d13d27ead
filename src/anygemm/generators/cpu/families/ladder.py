"""The lower rungs of the CPU's teaching ladder. Each adds one idea to the rung below; `cpu.blocked` is the top.

All four kernels compute one dot product for each element of the result, and each task is one row of the result.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from llvmlite import ir

from anygemm.core.features import Feature
from anygemm.core.problem import Problem
from anygemm.generators.cpu.ir import elements
from anygemm.generators.cpu.ir.code import Value
from anygemm.generators.cpu.ir.expressions import complex_multiply
from anygemm.generators.cpu.isa import CpuDevice
from anygemm.generators.cpu.launch import (
    CYCLES_PER_SECOND,
    CpuLaunch,
    JobReader,
    Routine,
)
from anygemm.generators.cpu.loops.epilogue import BlockOfSums, Store
from anygemm.generators.cpu.loops.rows import RowSizes, Source, by_rows, copying, position_of
from anygemm.generators.family import Family, NoConfig, Workspace
from anygemm.support.dtypes import DType

_COLUMNS_AT_ONCE = 1024  # the sums that are collected in the scratch for each call of the store


@dataclass(frozen=True)
class RowOfDots(Routine):
    """Generates a task that computes one row of the result. The entry takes (job, task, scratch).

    With more than one lane, both operands must be contiguous along K.
    """

    a: Source
    b: Source
    accumulator: DType
    lanes: int

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "job task scratch") as code:
            job, task, scratch = code.arguments
            reader = JobReader(job)
            sizes, a, b = reader.fields(RowSizes), reader.place(0), reader.place(1)
            outer, inner, row = position_of(task, sizes)
            a_row, b_start = reader.origin(a, outer, inner) + row * a.row, reader.origin(b, outer, inner)
            with code.loop(0, sizes.columns, _COLUMNS_AT_ONCE) as first:
                count = (sizes.columns - first).at_most(_COLUMNS_AT_ONCE)
                with code.loop(0, count) as index:
                    with code.when(reader.is_stopped(scratch)):
                        code.leave()
                    total = self._dot(a_row, a.column, b_start, (b.row, b.column), first + index, sizes.depth)
                    elements.store(scratch + index * self.accumulator.itemsize, total, self.accumulator)
                sums = code.record(BlockOfSums, first=scratch, pitch=0, split_k=1, slice_bytes=0, rows=1, columns=count)
                sums.update(outer=outer, inner=inner, row=row, column=first)
                code.call(sizes.store, job, sums.address)

    def _dot(
        self, a: Value, a_step: Value, b: Value, b_strides: tuple[Value, Value], column: Value, depth: Value
    ) -> Value:
        code, dtype, lanes, parts = a.code, self.accumulator, self.lanes, elements.parts_of(self.accumulator)
        total = code.variable(code.constant(0, elements.vector_type(dtype, lanes)))
        with code.loop(0, depth, lanes) as k:
            count = depth - k if lanes > 1 else None
            x = self.a.read(a.pointer() + k * a_step, dtype, lanes, count)
            y = self.b.read(b.pointer() + self.b.offset(k, column, *b_strides), dtype, lanes, count)
            total.set(total.get() + complex_multiply(x, y) if parts == 2 else x.multiply_add(y, total.get()))
        result = total.get()
        while (lanes := lanes // 2) > 0:
            result = result.shuffle(range(lanes), parts=parts) + result.shuffle(range(lanes, 2 * lanes), parts=parts)
        return result


class Naive(Family[NoConfig]):
    name = "cpu.naive"
    idea = "three nested loops on one core"
    config_type = NoConfig
    features = frozenset(
        {
            Feature.PANELS,
            Feature.BATCH_INVARIANCE,
            Feature.NO_DEPTH,
            Feature.COMPLEX,
            Feature.SYMMETRY,
            Feature.LOOSE_ELEMENTS,
        }
    )
    automatic = False
    rung = 0

    def __init__(self, device: CpuDevice) -> None:
        self.isa = device.isa

    def configs(self, problem: Problem) -> Iterable[NoConfig]:
        return [NoConfig()]

    def estimate(self, problem: Problem, config: NoConfig) -> float:
        # This nominal figure is 8 cycles for each flop on the lowest rung, and a third as many on each rung above.
        return 8 * problem.flops / 3 ** (self.rung or 0) / CYCLES_PER_SECOND

    def emit(self, problem: Problem, config: NoConfig, workspace: Workspace) -> Sequence[CpuLaunch]:
        return [replace(self._dots(problem, lanes=1), is_serial=True)]

    def _dots(self, problem: Problem, lanes: int) -> CpuLaunch:
        routine = RowOfDots(self.isa, Source.of(problem.a), Source.of(problem.b), problem.accumulator, lanes)
        return by_rows(self.idea, routine, problem.out, problem.matrices, problem.k, Store.of(problem, self.isa))


class Threads(Naive):
    name = "cpu.threads"
    idea = "the rows are shared between the cores"
    rung = 1

    def emit(self, problem: Problem, config: NoConfig, workspace: Workspace) -> Sequence[CpuLaunch]:
        return [self._dots(problem, lanes=1)]


class Transposed(Naive):
    name = "cpu.transposed"
    idea = "B is transposed first, so that both operands are read in order"
    rung = 2

    def emit(self, problem: Problem, config: NoConfig, workspace: Workspace) -> Sequence[CpuLaunch]:
        b = workspace.room_for(problem.b.transposed(), problem.accumulator).transposed()
        return [copying(problem.b, b), self._dots(replace(problem, b=b), lanes=1)]


class Simd(Naive):
    name = "cpu.simd"
    idea = "each dot product takes a vector of terms at a time"
    rung = 3

    def emit(self, problem: Problem, config: NoConfig, workspace: Workspace) -> Sequence[CpuLaunch]:
        a, b = problem.a, workspace.room_for(problem.b.transposed(), problem.accumulator).transposed()
        launches = [copying(problem.b, b)]
        if not a.row_major:
            a = workspace.room_for(a, problem.accumulator)
            launches.append(copying(problem.a, a))
        lanes = self.isa.vector_bytes // problem.accumulator.itemsize
        return [*launches, self._dots(replace(problem, a=a, b=b), lanes)]
