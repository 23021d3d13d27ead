"""The family `cpu.first_true`, for products of bools that have only a few results, or only a few rows.

Each result is a search along K for a term in which both A and B are true. Most searches end within a few dozen terms,
so the blocked loops would spend longer on setting up each product than on its sums. There are two kernels:

    kernel            a vector holds                     a search ends when
    FirstTrueTerms    many terms of one result           any lane is true
    FirstTrueRows     one term of many results in a row  every lane has been true

The second needs a row-major B, or a column-major A and a transposed product, though either may have short gaps. A task
takes a range of the batch, and reads the operands in place.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir

from anygemm.core import rewrite
from anygemm.core.features import Feature
from anygemm.core.problem import Problem
from anygemm.generators.cpu.families.cost import expected_depth
from anygemm.generators.cpu.ir import elements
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
from anygemm.generators.family import Family, Workspace
from anygemm.support import dtypes
from anygemm.support.sizes import ceil_div, power_of_two_above

# This family is a default only if one product would take at most this long with no search ending early. Beyond that,
# sparse operands need the blocked loops, which reuse what they read and divide a product among threads.
_MOST_PRODUCT_CYCLES = 4e5
_MOST_SHUFFLED_STRIDE = 8  # up to this stride along K, a vector of terms is shuffled out of one wide load
_MOST_ROW_STRIDE = 4  # the most bytes from one element of B's rows to the next, for `FirstTrueRows`
_SEARCH_CYCLES = 4  # the cost of starting a search and storing its result
_TERMS_UNTESTED = 4  # `FirstTrueRows` adds this many terms between its tests of whether every lane is true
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

    def searches(self, problem: Problem) -> int:
        return problem.m * problem.n

    def search_cycles(self, terms: int) -> float:
        if terms <= self.lanes:  # they are tested one by one
            return _SEARCH_CYCLES + 2 * terms
        return _SEARCH_CYCLES + terms / self.lanes * (1 + sum(stride or self.lanes for stride in self.strides) / 2)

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


@dataclass(frozen=True)
class FirstTrueRows(Routine):
    """Generates a task that searches for a vector of results at once. The entry takes (job, task, scratch)."""

    span: int  # the bytes of a row of B that are loaded at once
    stride: int  # the bytes from one element of that row to the next
    is_contiguous: bool  # whether the result's rows are contiguous

    @property
    def lanes(self) -> int:
        """The results in a vector."""
        return self.span // power_of_two_above(self.stride)

    def searches(self, problem: Problem) -> int:
        return problem.m * ceil_div(problem.n, self.lanes)

    def search_cycles(self, terms: int) -> float:
        storing = 0 if self.is_contiguous else 2 * self.lanes
        return 2 * _SEARCH_CYCLES + terms * (1 if self.isa.has_masks else 4) + storing

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "job task scratch") as code:
            reader = JobReader(code.arguments[0])
            sizes, places = reader.fields(_Sizes), [reader.place(number) for number in range(3)]
            m, n, k = sizes.m, sizes.n, sizes.k
            rows, columns = [place.row for place in places], [place.column for place in places]
            with reader.each_product(code.arguments[1], sizes, places) as (a, b, out), code.loop(0, n, self.lanes) as j:
                count = elements.MaskedCount(n - j, dtypes.BOOL, self.lanes)
                with code.loop(0, m) as row:
                    found = self._search((a + row * rows[0], b + j * self.stride), (columns[0], rows[1]), k, count)
                    address, stride = out + row * rows[2] + j * columns[2], None if self.is_contiguous else columns[2]
                    elements.store(address, found, dtypes.BOOL, count, stride)

    def _search(
        self, starts: tuple[Value, Value], strides: tuple[Value, Value], depth: Value, count: elements.MaskedCount
    ) -> Value:
        """Emits the search for `count` results, and returns which of them have a true term."""
        code, lanes = depth.code, self.lanes
        # A byte is not 0 once its result is true. The lanes past `count` start so, to keep no search going.
        k, found = code.variable(0), code.variable(count.mask.select(code.constant(0, vector(I8, lanes)), 1))
        byte_count = elements.MaskedCount((count.at_most(lanes) - 1) * self.stride + 1, dtypes.BOOL, self.span)
        for terms in (_TERMS_UNTESTED, 1):
            with code.repeat() as only_while:
                is_open = code.intrinsic(f"llvm.vector.reduce.or.v{lanes}i1", I1, found.get().equals(0))
                only_while(is_open & (k.get() + terms <= depth))
                for _ in range(terms):
                    a, b = (start + k.get() * stride for start, stride in zip(starts, strides, strict=True))
                    row = elements.load(b, dtypes.UINT8, self.span, byte_count)
                    row = row.shuffle(range(0, lanes * self.stride, self.stride))
                    found.set(found.get() | row.apply("umin", a.load(I8).splat(lanes)))
                    k.add(1)
        return found.get().differs(0)


@dataclass(frozen=True)
class SearchConfig:
    by_rows: bool = False  # whether to run `FirstTrueRows`, rather than `FirstTrueTerms`
    transposed: bool = False  # whether to compute out.T = b.T @ a.T


def _oriented(problem: Problem, config: SearchConfig) -> Problem:
    return rewrite.transposed(problem) if config.transposed else problem


def _row_stride(problem: Problem) -> int:
    return 1 if problem.b.row_major else problem.b.strides[3]


class FirstTrue(Family[SearchConfig]):
    name = "cpu.first_true"
    idea = "a few bools, or a few rows of them: each result is a search along K that ends at the first true term"
    config_type = SearchConfig
    features = frozenset({Feature.SYMMETRY, Feature.LOOSE_ELEMENTS})

    def __init__(self, device: CpuDevice) -> None:
        self.isa = device.isa

    def limitation(self, problem: Problem) -> str | None:
        only_casts = {node.op for node in problem.epilogue.nodes} <= {"sum", "cast"}
        if not (problem.out.dtype == dtypes.BOOL and only_casts and settles_early(problem)):
            return "it multiplies only bools into bools, with no epilogue"
        return None

    def config_refusal(self, problem: Problem, config: SearchConfig) -> str | None:
        is_readable = not config.by_rows or 0 < _row_stride(_oriented(problem, config)) <= _MOST_ROW_STRIDE
        return None if is_readable else "by_rows needs a row-major B, or a column-major A if it is transposed"

    def is_default(self, problem: Problem, config: SearchConfig) -> bool:
        # The blocked loops would gather a B with gaps element by element, which takes about a cycle for each.
        b = _oriented(problem, config).b
        gathering = 0 if b.row_major or b.column_major else min(b.shape[2] * b.shape[3], _MOST_TASK_CYCLES)
        return self._cycles(problem, config, problem.k) <= _MOST_PRODUCT_CYCLES + gathering

    def configs(self, problem: Problem) -> Iterable[SearchConfig]:
        every = SearchConfig(), SearchConfig(by_rows=True), SearchConfig(by_rows=True, transposed=True)
        return [config for config in every if not self.config_refusal(problem, config)]

    def estimate(self, problem: Problem, config: SearchConfig) -> float:
        return problem.batch_count * self._cycles(problem, config, expected_depth(problem)) / CYCLES_PER_SECOND

    def _cycles(self, problem: Problem, config: SearchConfig, terms: int) -> float:
        """Estimates the cycles for one product of the batch, if every search tests `terms` terms."""
        routine = self._routine(problem := _oriented(problem, config), config)
        return routine.searches(problem) * routine.search_cycles(terms)

    def emit(self, problem: Problem, config: SearchConfig, workspace: Workspace) -> Sequence[CpuLaunch]:
        cycles = problem.batch_count * self._cycles(problem, config, problem.k)
        routine, batch = self._routine(problem := _oriented(problem, config), config), problem.batch_count

        def record(threads: int) -> Words:
            share = ceil_div(batch, threads * (1 + int(cycles / _MOST_TASK_CYCLES)))
            sizes = _Sizes(batch, problem.batch[1], share, problem.m, problem.n, problem.k)
            return make_record(RecordHead(routine, ceil_div(batch, share), threads), sizes, problem.matrices)

        may_be_brief = batch * routine.searches(problem) < SETTLED_SUMS_FOR_THREADS
        unit = "results" if config.by_rows else "terms"
        summary = f"{self.isa.name}, searches of {routine.lanes} {unit} at a time"
        return [CpuLaunch(summary, record, cycles, problem.matrices, is_serial=may_be_brief)]

    def _routine(self, problem: Problem, config: SearchConfig) -> FirstTrueTerms | FirstTrueRows:
        """Returns the kernel for a problem that is already oriented."""
        if config.by_rows:
            stride = _row_stride(problem)
            span = min(max(power_of_two_above(problem.n) * power_of_two_above(stride), 16), self.isa.vector_bytes)
            return FirstTrueRows(self.isa, span, stride, problem.out.row_major)
        a, b = (
            stride if 0 < stride <= _MOST_SHUFFLED_STRIDE else None
            for stride in (problem.a.strides[3], problem.b.strides[2])
        )
        # The dearer the terms are to load, the fewer are tested at once. A short K narrows the vector too, down to 8
        # lanes, because the vector loop runs only while more than a whole vector is left.
        most_lanes = 8 if None in (a, b) else 32 if a == b == 1 else 16
        return FirstTrueTerms(self.isa, (a, b), min(most_lanes, max(power_of_two_above(problem.k) // 2, 8)))
