"""The auxiliary kernels of `distances` and `nearest`, which recompute chosen distances directly from their two rows.

A search first estimates every distance with a matrix product. These kernels then compute the *measure* of the pairs
that matter, in float64: half the squared distance, 1 - cos, or minus the inner product (see `core/measures.py`).

The problem's A is x and its B is y transposed, so a *column* stands for a row of y. A task takes a few rows of x.
"""

import operator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from anygemm.core.matrix import Matrix
from anygemm.core.measures import KEY_ERROR, LEAST_KEY, NO_BOUND, shrinking_factor
from anygemm.core.problem import Problem
from anygemm.core.reduction import NO_COLUMN
from anygemm.epilogue.expression import Expression
from anygemm.generators.cpu.ir import elements
from anygemm.generators.cpu.ir.code import F32, F64, I32, I64, Code, Operand, Record, Value, vector
from anygemm.generators.cpu.ir.expressions import evaluate
from anygemm.generators.cpu.isa import CpuDevice
from anygemm.generators.cpu.launch import CpuLaunch, JobReader, RecordHead, Routine, make_record
from anygemm.generators.cpu.loops.segments import across_lanes
from anygemm.support import dtypes
from anygemm.support.dtypes import DType
from anygemm.support.sizes import ceil_div

_LANES = 16  # elements taken at once
_ITEM = 16  # the bytes in an item of a heap: a measure and a column's number, both as float64
_MOST_IN_SCRATCH = 1 << 18  # the limit on the items of a heap in the scratch, which is 4 MiB of them
_TASK_CYCLES = 50_000  # the work to aim for in one task
_X, _Y, _OUT, _BEST = range(4)  # the positions of the launch's matrices


class _Sizes(NamedTuple):
    """The fields in the record of either kernel. Only `SelectBest` reads the last three."""

    task_rows: int
    rows: int
    columns: int
    depth: int
    width: int  # the columns in a segment
    length: int  # the number of neighbours to keep for each row
    is_first: int  # whether the lists of neighbours start empty, rather than as an earlier launch left them


@dataclass(frozen=True)
class _Measuring(Routine):
    """The base of both kernels, which generates the measure of one pair. Each entry takes (job, task, scratch)."""

    metric: str
    sides: tuple[tuple[DType, bool], ...]  # for x and for y: its type, and whether its rows are contiguous

    def define_measure(self, module: ir.Module) -> Code:
        """Adds a function of (job, row, column) that returns the pair's measure, as the bits of a float64."""
        with self.helper(module, "measure", "job row column") as code:
            (job, row, column), zeros = code.arguments, code.constant(0, vector(F64, _LANES))
            x, y, depth = (reader := JobReader(job)).place(_X), reader.place(_Y), reader.fields(_Sizes).depth
            lines = (
                (reader.origin(x, 0, 0) + row * x.row, x.column),
                (reader.origin(y, 0, 0) + column * y.column, y.row),
            )

            def sums(scale: float = 1) -> list[Value]:
                totals = [code.variable(zeros) for _ in range(3 if self.metric == "cosine" else 1)]
                for first, stop, is_edge in ((0, depth & -_LANES, False), (depth & -_LANES, depth, True)):
                    with code.loop(first, stop, _LANES) as k:
                        left, right = (
                            _doubles(
                                start + k * step, dtype, depth - k if is_edge else None, None if is_dense else step
                            )
                            for (start, step), (dtype, is_dense) in zip(lines, self.sides, strict=True)
                        )
                        left, right = (left, right) if scale == 1 else (left * scale, right * scale)
                        left, right = (left - right,) * 2 if self.metric == "euclidean" else (left, right)
                        for total, (a, b) in zip(totals, ((left, right), (left, left), (right, right)), strict=False):
                            total.set(a.multiply_add(b, total.get()))
                return [_scalar(across_lanes(each.get(), operator.add)) for each in totals]

            measure = code.variable(self._from_sums(*sums()))
            if self.metric == "inner" and any(dtype.itemsize == 8 for dtype, _ in self.sides):
                # Products of 64-bit elements may have overflowed, so the sum is repeated with both rows scaled down.
                with code.when(_is_not_finite(measure.get())):
                    shrink = shrinking_factor(dtypes.FLOAT64)
                    again = self._from_sums(*sums(shrink)) * (1 / shrink) * (1 / shrink)
                    measure.set(again.equals(again).select(again, measure.get()))
            code.leave(measure.get().cast("bitcast", I64))
        return code

    def _from_sums(self, total: Value, *squares: Value) -> Value:
        """Returns the measure, from the sum of the products or squared differences.

        For the cosine, `squares` holds each row's sum of squares. A row of zeros is at distance 1 from any finite row.
        """
        if self.metric != "cosine":
            return total * (0.5 if self.metric == "euclidean" else -1)
        x, y = squares
        low, high = (x < y).select(x, y), (x < y).select(y, x)  # so that the order of the two rows does not matter
        turned = (1 - total / high * (high.apply("sqrt") / low.apply("sqrt"))).at_least(0).at_most(2)
        return (low.equals(0) & total.equals(total)).select(1, turned)

    @staticmethod
    def rows_of(code: Code, sizes: Record) -> tuple[Value, Value]:
        first = code.arguments[1] * sizes.task_rows
        return first, (first + sizes.task_rows).at_most(sizes.rows)


def _doubles(address: Value, dtype: DType, count: Value | None, stride: Value | None) -> Value:
    return elements.convert(elements.load(address, dtype, _LANES, count, stride), dtype, dtypes.FLOAT64)


def _is_not_finite(value: Value) -> Value:
    return (abs(value) < np.inf).equals(0)


def _scalar(value: Value) -> Value:
    return value.wrap(value.code.builder.extract_element(value.ir, I32(0)))


@dataclass(frozen=True)
class MeasureDoubts(_Measuring):
    """Generates a task that recomputes each result in doubt: a negative distance, or a non-finite inner product."""

    expression: Expression  # the epilogue that turns a measure into a result
    stored: DType  # the result's type
    is_dense: bool  # whether the result's rows are contiguous

    def _is_in_doubt(self, value: Value) -> Value:
        return _is_not_finite(value) if self.metric == "inner" else value < 0

    def define(self, module: ir.Module) -> None:
        measure = self.define_measure(module)
        with self.entry(module, "job task scratch") as code:
            reader = JobReader(code.arguments[0])
            sizes, out = reader.fields(_Sizes), reader.place(_OUT)
            columns, step = sizes.columns, out.column
            with code.loop(*self.rows_of(code, sizes)) as row, code.loop(0, columns, _LANES) as first:
                start = reader.origin(out, 0, 0) + row * out.row
                held = elements.load(
                    start + first * step, self.stored, _LANES, columns - first, None if self.is_dense else step
                )
                doubts = code.builder.bitcast(self._is_in_doubt(held).ir, ir.IntType(_LANES))
                with (
                    code.when(Value(code, doubts).differs(0)),
                    code.loop(first, (first + _LANES).at_most(columns)) as column,
                ):
                    address = start + column * step
                    with code.when(self._is_in_doubt(_scalar(elements.load(address, self.stored, 1)))):
                        exact = code.call(measure, code.arguments[0], row, column).cast("bitcast", F64).splat(1)
                        elements.store(address, evaluate(self.expression, exact, (), {}, 1), self.stored)
                # Ctrl-C is checked once in 1024 columns.
                with code.when((first % 1024).equals(0)), code.when(reader.is_stopped(code.arguments[2])):
                    code.leave()


class _Heap:
    """Generates operations on a binary max-heap of (value, column) items in memory, whose root is the worst item.

    An empty place holds NaN, which ranks after every number. Ties go to the lower column.
    """

    def __init__(self, sift: Code, address: Value, length: Value) -> None:
        self._sift, self._address, self._length, self.code = sift, address, length, address.code

    @staticmethod
    def precedes(item: tuple[Value, Value], other: tuple[Value, Value]) -> Value:
        (value, column), (rival, rival_column) = item, other
        ties = value.equals(rival) | (value.differs(value) & rival.differs(rival))
        return (value < rival) | (rival.differs(rival) & value.equals(value)) | (ties & (column < rival_column))

    @classmethod
    def define_sift(cls, code: Code) -> None:
        """Emits a function of (address, length, value, column) that puts an item at the root and sifts it down."""
        address, length, *bits = code.arguments
        heap, hole = cls(code, address, length), code.variable(0)
        item = bits[0].cast("bitcast", F64), bits[1].cast("bitcast", F64)
        with code.repeat() as only_while:
            left = 2 * hole.get() + 1
            only_while(left < length)
            right = (left + 1).at_most(length - 1)
            child = cls.precedes(heap[left], heap[right]).select(right, left)
            only_while(cls.precedes(item, heap[child]))
            heap[hole.get()] = heap[child]
            hole.set(child)
        heap[hole.get()] = item

    def __getitem__(self, at: Operand) -> tuple[Value, Value]:
        return (self._address + at * _ITEM).load(F64), (self._address + (at * _ITEM + 8)).load(F64)

    def __setitem__(self, at: Operand, item: tuple[Value, Value]) -> None:
        (self._address + at * _ITEM).store(item[0])
        (self._address + (at * _ITEM + 8)).store(item[1])

    def clear(self) -> None:
        with self.code.loop(0, self._length) as at:
            self[at] = self.code.constant(np.nan, F64), self.code.constant(NO_COLUMN, F64)

    def offer(self, value: Value, column: Value) -> None:
        """Replaces the worst item with this one, if this one is better."""
        with self.code.when(self.precedes(item := (value, column.cast("sitofp", F64)), self[0])):
            self._replace_worst(item, self._length)

    def sort(self) -> None:
        """Heapsorts the items, which leaves the best one first."""
        with self.code.loop(1, self._length) as done:
            last, self[self._length - done] = self[self._length - done], self[0]
            self._replace_worst(last, self._length - done)

    def unsort(self) -> None:
        """Turns a sorted list back into a heap by reversing it: a descending list is a max-heap."""
        with self.code.loop(0, self._length // 2) as at:
            self[at], self[self._length - 1 - at] = self[self._length - 1 - at], self[at]

    def _replace_worst(self, item: tuple[Value, Value], length: Value) -> None:
        self.code.call(self._sift, self._address, length, *(each.cast("bitcast", I64) for each in item))


@dataclass(frozen=True)
class SelectBest(_Measuring):
    """Generates a task that finds each row's nearest columns, while measuring as few as it can.

    The product has left a `least_two` record for each segment of a row (see `core/reduction.py`). Its two keys are
    lower bounds on the measures of the segment's best column and of all its other columns. For each row, the task:

        1. finds `cut`, the k-th least of the segments' first keys, where k is the number of neighbours wanted;
        2. measures the best column of each segment up to that key, which gives a tight threshold early;
        3. measures every other column whose bound may still beat the worst neighbour so far.
    """

    def define(self, module: ir.Module) -> None:
        measure = self.define_measure(module)
        with self.helper(module, "sift", "address length value column") as sift:
            _Heap.define_sift(sift)
        with self.entry(module, "job task scratch") as code:
            reader = JobReader(code.arguments[0])
            with code.loop(*self.rows_of(code, reader.fields(_Sizes))) as row:
                self._select(code, reader, row, measure, sift)

    def _select(self, code: Code, reader: JobReader, row: Value, measure: Code, sift: Code) -> None:
        (job, _, scratch), sizes = code.arguments, reader.fields(_Sizes)
        records, kept = (reader.origin(place, 0, 0) + row * place.row for place in map(reader.place, (_OUT, _BEST)))
        columns, width, length = sizes.columns, sizes.width, sizes.length
        segments, best = (columns + width - 1) // width, _Heap(sift, kept, length)
        with code.either(sizes.is_first.differs(0)) as (is_new, is_resumed):
            with is_new:
                best.clear()
            with is_resumed:
                best.unsort()

        def key(segment: Value, which: int = 0) -> Value:
            return (records + (8 * segment + 4 * which)).load(F32).cast("fpext", F64)

        def best_column(segment: Value) -> Value:
            return segment * width + ((records + 8 * segment).load(I32).resized(I64) & (width - 1))

        def may_beat(key: Value) -> Value:
            """Whether a column with this key may be as good as the worst neighbour, allowing for the key's error."""
            return (key < NO_BOUND) | (key - abs(key) * KEY_ERROR - LEAST_KEY > best[0][0]).equals(0)

        def offer(column: Value) -> None:
            best.offer(code.call(measure, job, row, column).cast("bitcast", F64), column)

        cut = code.variable(code.constant(np.inf, F64))
        with code.when(length < segments.at_most(_MOST_IN_SCRATCH)):
            (keys := _Heap(sift, scratch, length)).clear()
            with code.loop(0, segments) as segment, code.when((key(segment) > keys[0][0]).equals(0)):
                keys.offer(key(segment), segment)
            cut.set(keys[0][0])
        with code.loop(0, segments) as segment, code.when(key(segment) <= cut.get()), code.when(may_beat(key(segment))):
            offer(best_column(segment))
        with code.loop(0, segments) as segment, code.when(may_beat(key(segment))):
            with code.when(key(segment) > cut.get()):
                offer(best_column(segment))
            with code.when(may_beat(key(segment, 1))):
                stop = ((segment + 1) * width).at_most(columns)
                with code.loop(segment * width, stop) as column, code.when(column.differs(best_column(segment))):
                    offer(column)
                with code.when(reader.is_stopped(scratch)):
                    code.leave()
        best.sort()


def _sides(problem: Problem) -> tuple[tuple[DType, bool], ...]:
    return (problem.a.dtype, problem.a.row_major), (problem.b.dtype, problem.b.column_major)


def _launch(
    summary: str, routine: Routine, problem: Problem, row_cycles: float, *best: Matrix, is_first: bool = False
) -> CpuLaunch:
    task_rows, matrices = max(int(_TASK_CYCLES / row_cycles), 1), (problem.a, problem.b, problem.out, *best)
    width, length = (
        problem.out.reduction.width if problem.out.reduction else 0,
        sum(each.shape[3] // 2 for each in best),
    )
    sizes, tasks = (
        _Sizes(task_rows, problem.m, problem.n, problem.k, width, length, is_first),
        ceil_div(problem.m, task_rows),
    )
    return CpuLaunch(
        summary,
        lambda threads: make_record(RecordHead(routine, tasks, min(threads, tasks)), sizes, matrices),
        problem.m * row_cycles,
        matrices,
    )


def measuring(device: CpuDevice, problem: Problem, metric: str) -> CpuLaunch:
    """Returns the launch that measures each result that is in doubt, and stores it through the epilogue."""
    out = problem.out
    routine = MeasureDoubts(device.isa, metric, _sides(problem), problem.epilogue, out.dtype, out.row_major)
    return _launch("measure the distances that are in doubt", routine, problem, problem.n + problem.k)


def selecting(
    device: CpuDevice, problem: Problem, metric: str, best: Matrix, stored: DType, is_first: bool
) -> CpuLaunch:
    """Returns the launch that measures the candidates in the records of `problem.out`, and merges them into `best`.

    Each row of `best` is a sorted list of (measure, column) pairs. The CPU always measures in float64, so it ignores
    `stored`, the type in which the distances will be returned.
    """
    # This rough estimate is for scanning the records, and for measuring about two candidates for each neighbour.
    row_cycles = 4 * problem.out.records.shape[3] + best.shape[3] * (problem.k + 100)
    routine = SelectBest(device.isa, metric, _sides(problem))
    return _launch("measure the candidates, and keep the best", routine, problem, row_cycles, best, is_first=is_first)


def most_selected(device: CpuDevice, depth: int, count: int) -> float:
    """Returns the most columns that one `selecting` launch may choose among. The CPU has no limit."""
    return np.inf
