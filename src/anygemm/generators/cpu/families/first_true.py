"""The family `cpu.first_true`, for batches of products of bools that have only a few results each.

Each result is a search along K for a term in which both A and B are true, a vector of terms at a time. A task takes a
range of the batch, and reads the operands in place. Most searches end within their first vector, so the blocked loops
would spend longer on setting up each product than on its sums.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir

from anygemm.core.features import Feature
from anygemm.core.problem import Problem
from anygemm.generators.cpu.ir.code import I1, I8, Value, concatenate, vector
from anygemm.generators.cpu.isa import CpuDevice
from anygemm.generators.cpu.launch import (
    CYCLES_PER_SECOND,
    CpuLaunch,
    JobReader,
    RecordHead,
    Routine,
    Words,
    make_record,
)
from anygemm.generators.cpu.loops.blocking import SETTLED_SUMS_FOR_THREADS, settles_early
from anygemm.generators.family import Family, NoConfig, Workspace
from anygemm.support import dtypes
from anygemm.support.sizes import ceil_div, power_of_two_above

# The largest M * N for which this family is a default. With more results, the blocked loops gain by reading each
# element once for many of them.
_MOST_RESULTS = 16
_LEAST_BATCH = 8  # the smallest batch for which this family is a default
_MOST_SHUFFLED_STRIDE = 8  # up to this stride along K, a vector of terms is shuffled out of one wide load
_SEARCH_CYCLES = 5  # the cost of starting a search and storing its result
_EXPECTED_TERMS = 256  # the terms that a search tests on average, if a sixteenth of each operand is true
_MOST_TASK_CYCLES = 1e7  # Ctrl-C is noticed only between tasks, so each must be brief


class _Sizes(NamedTuple):
    batch: int
    inner_batch: int
    task_batch: int
    m: int
    n: int
    k: int


@dataclass(frozen=True)
class FirstTrueTerms(Routine):
    """Generates a task that runs the searches of a range of the batch. The entry takes (job, task, scratch)."""

    strides: tuple[int | None, int | None]  # A's and B's strides along K; None for one that is read at run time
    lanes: int  # the terms that are tested at once

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "job task scratch") as code:
            reader = JobReader(code.arguments[0])
            sizes, places = reader.fields(_Sizes), [reader.place(number) for number in range(3)]
            m, n, k = sizes.m, sizes.n, sizes.k
            rows, columns = [place.row for place in places], [place.column for place in places]
            with (
                reader.each_product(code.arguments[1], sizes, places) as (a, b, out),
                code.loop(0, m) as row,
                code.loop(0, n) as column,
            ):
                found = self._search((a + row * rows[0], b + column * columns[1]), (columns[0], rows[1]), k)
                (out + row * rows[2] + column * columns[2]).store(found.with_sign(False).resized(I8))

    def _search(self, starts: tuple[Value, Value], strides: tuple[Value, Value], depth: Value) -> Value:
        """Emits one search, first by vectors and then term by term, and returns whether it found a true term."""
        code, lanes = depth.code, self.lanes
        k, found = code.variable(0), code.variable(code.constant(0, I1))
        # A wide load also reads the gap after its last term, so K's last term is always left to the second loop.
        with code.repeat() as only_while:
            only_while(k.get() + lanes < depth)
            a, b = (
                self._truths(start + k.get() * stride, stride, known)
                for start, stride, known in zip(starts, strides, self.strides, strict=True)
            )
            found.set(code.intrinsic(f"llvm.vector.reduce.or.v{lanes}i1", I1, a & b))
            only_while(found.get().equals(0))
            k.add(lanes)
        with code.repeat() as only_while:
            only_while(found.get().equals(0) & (k.get() < depth))
            a, b = (
                (start + k.get() * stride).load(I8).differs(0) for start, stride in zip(starts, strides, strict=True)
            )
            found.set(a & b)
            k.add(1)
        return found.get()

    def _truths(self, first: Value, stride: Value, known_stride: int | None) -> Value:
        """Returns whether each of `lanes` bytes, `stride` apart, is non-zero."""
        if known_stride:
            span = self.lanes * known_stride
            return first.load(vector(I8, span)).shuffle(range(0, span, known_stride)).differs(0)
        return concatenate([(first + lane * stride).load(vector(I8, 1)) for lane in range(self.lanes)]).differs(0)


class FirstTrue(Family[NoConfig]):
    name = "cpu.first_true"
    idea = "batches of a few bools: each result is a search along K that ends at the first true term"
    config_type = NoConfig
    features = frozenset({Feature.SYMMETRY, Feature.LOOSE_ELEMENTS})

    def __init__(self, device: CpuDevice) -> None:
        self.isa = device.isa

    def limitation(self, problem: Problem) -> str | None:
        only_casts = {node.op for node in problem.epilogue.nodes} <= {"sum", "cast"}
        if not (problem.out.dtype == dtypes.BOOL and only_casts and settles_early(problem)):
            return "it multiplies only bools into bools, with no epilogue"
        return None

    def is_default(self, problem: Problem, config: NoConfig) -> bool:
        return problem.m * problem.n <= _MOST_RESULTS and problem.batch_count >= _LEAST_BATCH

    def configs(self, problem: Problem) -> Iterable[NoConfig]:
        return [NoConfig()]

    def estimate(self, problem: Problem, config: NoConfig) -> float:
        return self._cycles(problem, min(problem.k, _EXPECTED_TERMS)) / CYCLES_PER_SECOND

    def _cycles(self, problem: Problem, terms: int) -> float:
        """Estimates one core's cycles if every search tests `terms` terms."""
        routine = self._routine(problem)
        vector_cycles = 1 + sum(stride or routine.lanes for stride in routine.strides) / 2
        return problem.batch_count * problem.m * problem.n * (_SEARCH_CYCLES + terms / routine.lanes * vector_cycles)

    def emit(self, problem: Problem, config: NoConfig, workspace: Workspace) -> Sequence[CpuLaunch]:
        routine, batch = self._routine(problem), problem.batch_count
        cycles = self._cycles(problem, problem.k)

        def record(threads: int) -> Words:
            share = ceil_div(batch, threads * (1 + int(cycles / _MOST_TASK_CYCLES)))
            sizes = _Sizes(batch, problem.batch[1], share, problem.m, problem.n, problem.k)
            return make_record(RecordHead(routine, ceil_div(batch, share), threads), sizes, problem.matrices)

        may_be_brief = batch * problem.m * problem.n < SETTLED_SUMS_FOR_THREADS
        summary = f"{self.isa.name}, searches of {routine.lanes} terms at a time"
        return [CpuLaunch(summary, record, cycles, problem.matrices, is_serial=may_be_brief)]

    def _routine(self, problem: Problem) -> FirstTrueTerms:
        a, b = (
            stride if 0 < stride <= _MOST_SHUFFLED_STRIDE else None
            for stride in (problem.a.strides[3], problem.b.strides[2])
        )
        # The dearer the terms are to load, the fewer are tested at once. A short K narrows the vector too, down to 8
        # lanes, because the vector loop runs only while more than a whole vector is left.
        most_lanes = 8 if None in (a, b) else 32 if a == b == 1 else 16
        return FirstTrueTerms(self.isa, (a, b), min(most_lanes, max(power_of_two_above(problem.k) // 2, 8)))
