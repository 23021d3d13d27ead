"""The auxiliary kernels of `distances` and `nearest`, which recompute chosen distances directly from their two rows.

A search first estimates every distance with a matrix product. These kernels then compute the *measure* of the pairs
that matter, in float64. `core/measures.py` defines measures, keys and grids.

The problem's A is x and its B is y transposed, so a *column* stands for a row of y. A task takes a few rows of x.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from anygemm.core.matrix import Matrix
from anygemm.core.measures import BIT_MEASURES, GRIDS, KEY_ERROR, LEAST_KEY, NO_BOUND, real_for, shrinking_factor
from anygemm.core.problem import Problem
from anygemm.core.reduction import LARGEST_KEY
from anygemm.epilogue.expression import Expression
from anygemm.generators.cpu.auxiliary.heap import NeighbourHeap
from anygemm.generators.cpu.auxiliary.lines import LANES, Line, folded_each, is_any, is_fraction, vectors_of
from anygemm.generators.cpu.ir import elements
from anygemm.generators.cpu.ir.code import F32, F64, I1, I32, I64, Code, Record, Value, vector
from anygemm.generators.cpu.ir.expressions import OPERATIONS, bit_count, evaluate
from anygemm.generators.cpu.isa import CpuDevice, InstructionSet
from anygemm.generators.cpu.launch import CpuLaunch, JobReader, RecordHead, Routine, make_record
from anygemm.generators.cpu.loops.segments import Fold, across_lanes
from anygemm.support import dtypes
from anygemm.support.dtypes import DType
from anygemm.support.sizes import ceil_div

_MOST_IN_SCRATCH = 1 << 18  # the limit on the items of a heap in the scratch, which is 4 MiB of them
_TASK_CYCLES = 50_000  # the work to aim for in one task
_STREAMS = 8  # the rows of y whose lower bounds `SearchAll` sums at once (empirical)
_OF_DIFFERENCES = ("euclidean", "manhattan", "chebyshev")  # the measures whose terms are made from x - y
_X, _Y, _OUT, _BEST, _FRACTIONS = range(5)  # the positions of the launch's matrices


class _Sizes(NamedTuple):
    """The fields in the record of each kernel. `MeasureDoubts` does not read the last three."""

    task_rows: int
    rows: int
    columns: int
    depth: int
    width: int  # the columns in a segment
    length: int  # the number of neighbours to keep for each row
    is_first: int  # whether the lists of neighbours start empty, rather than as an earlier launch left them


@dataclass(frozen=True)
class _Measuring(Routine):
    """The base of the kernels, which generates the measure of one pair. Each entry takes (job, task, scratch)."""

    metric: str
    sides: tuple[tuple[DType, bool], ...]  # for x and for y: its type, and whether its rows are contiguous

    def define_measure(self, module: ir.Module) -> Code:
        """Adds a function of (job, row, column) that returns the pair's measure, as the bits of a float64."""
        with self.helper(module, "measure", "job row column") as code:
            job, row, column = code.arguments
            reader = JobReader(job)
            measure = self.measure(
                self.line(reader, _X, row), self.line(reader, _Y, column), reader.fields(_Sizes).depth
            )
            code.leave(measure.cast("bitcast", I64))
        return code

    def line(self, reader: JobReader, side: int, number: Value) -> Line:
        """Returns a row of x or of y."""
        place, (dtype, is_dense) = reader.place(side), self.sides[side]
        across, along = (place.row, place.column) if side == _X else (place.column, place.row)
        return Line(reader.origin(place, 0, 0) + number * across, dtype, None if is_dense else along)

    def measure(self, x: Line, y: Line, depth: Value) -> Value:
        """Emits the measure of two rows."""
        if self.metric in BIT_MEASURES:
            return self._of_bits(x, y, depth)
        measure = depth.code.variable(self._from_sums(*self._sums(x, y, depth)))
        if self.metric == "inner" and any(dtype.itemsize == 8 for dtype, _ in self.sides):
            # Products of 64-bit elements may have overflowed, so the sum is repeated with both rows scaled down.
            with depth.code.when(_is_not_finite(measure.get())):
                shrink = shrinking_factor(dtypes.FLOAT64)
                again = self._from_sums(*self._sums(x, y, depth, shrink)) * (1 / shrink) * (1 / shrink)
                measure.set(again.equals(again).select(again, measure.get()))
        return measure.get()

    @property
    def _fold(self) -> Fold:
        return OPERATIONS["maximum" if self.metric == "chebyshev" else "add"]

    def _with_difference(self, total: Value, difference: Value) -> Value:
        """Folds one more term into the total of a Euclidean, Manhattan or Chebyshev distance."""
        if self.metric == "euclidean":
            return difference.multiply_add(difference, total)
        return self._fold(total, abs(difference))

    def _sums(self, x: Line, y: Line, depth: Value, scale: float = 1) -> list[Value]:
        """Emits the fold of the rows' terms and, for the cosine, the sum of each row's squares."""
        code = depth.code
        totals = [code.variable(code.constant(0, vector(F64, LANES))) for _ in range(1 + 2 * (self.metric == "cosine"))]
        for left, right in vectors_of((x, y), depth):
            left, right = (left, right) if scale == 1 else (left * scale, right * scale)
            if self.metric in _OF_DIFFERENCES:
                totals[0].set(self._with_difference(totals[0].get(), left - right))
                continue
            for total, (a, b) in zip(totals, ((left, right), (left, left), (right, right)), strict=False):
                total.set(a.multiply_add(b, total.get()))
        return [_scalar(across_lanes(each.get(), self._fold)) for each in totals]

    def _of_bits(self, x: Line, y: Line, depth: Value) -> Value:
        code, size = depth.code, self.isa.vector_bytes
        counts = [code.variable(code.constant(0, vector(I32, size // 4))) for _ in range(2)]
        for left, right in vectors_of((x, y), depth, dtypes.UINT8, size):
            for count, bits in zip(counts, (left ^ right, left | right), strict=True):
                count.add(bit_count(bits.viewed(I32)))
        differing, either = (_scalar(across_lanes(each.get(), operator.add)).cast("sitofp", F64) for each in counts)
        return differing if self.metric == "hamming" else differing / either.at_least(1)

    def _from_sums(self, total: Value, *squares: Value) -> Value:
        """Returns the measure, from the fold of the rows' terms.

        For the cosine, `squares` holds each row's sum of squares. A row of zeros is at distance 1 from any finite row.
        """
        if self.metric != "cosine":
            return total * {"euclidean": 0.5, "inner": -1}.get(self.metric, 1)
        x, y = squares
        low, high = (x < y).select(x, y), (x < y).select(y, x)  # so that the order of the two rows does not matter
        turned = (1 - total / high * (high.apply("sqrt") / low.apply("sqrt"))).at_least(0).at_most(2)
        return (low.equals(0) & total.equals(total)).select(1, turned)

    @staticmethod
    def rows_of(code: Code, sizes: Record) -> tuple[Value, Value]:
        first = code.arguments[1] * sizes.task_rows
        return first, (first + sizes.task_rows).at_most(sizes.rows)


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
            with code.loop(*self.rows_of(code, sizes)) as row, code.loop(0, columns, LANES) as first:
                start = reader.origin(out, 0, 0) + row * out.row
                held = elements.load(
                    start + first * step, self.stored, LANES, columns - first, None if self.is_dense else step
                )
                with (
                    code.when(is_any(self._is_in_doubt(held))),
                    code.loop(first, (first + LANES).at_most(columns)) as column,
                ):
                    address = start + column * step
                    with code.when(self._is_in_doubt(_scalar(elements.load(address, self.stored, 1)))):
                        exact = code.call(measure, code.arguments[0], row, column).cast("bitcast", F64).splat(1)
                        elements.store(address, evaluate(self.expression, exact, (), {}, 1), self.stored)
                # Ctrl-C is checked once in 1024 columns.
                with code.when((first % 1024).equals(0)), code.when(reader.is_stopped(code.arguments[2])):
                    code.leave()


@dataclass(frozen=True)
class SelectBest(_Measuring):
    """Generates a task that finds each row's nearest columns, while measuring as few as it can.

    The product has left a `least_two` record for each segment of a row (see `core/reduction.py`). Its two keys are
    lower bounds on the measures of the segment's best column and of all its other columns. For each row, the task:

        1. finds `cut`, the k-th least of the segments' first keys, where k is the number of neighbours wanted;
        2. measures the best column of each segment up to that key, which gives a tight threshold early;
        3. measures every other column whose bound may still beat the worst neighbour so far.
    """

    has_fraction_flag: bool  # whether the launch has the flag that says if any row of y holds a fraction

    def _grid_and_floor(self, reader: JobReader, row: Value) -> tuple[Value, Value]:
        """Emits the grid of a query's measures, which is 0 if they have none, and a number that none is less than."""
        code, false = row.code, row.code.constant(0, I1)
        is_nonzero, has_fraction = code.variable(false), code.variable(false)
        for (values,) in vectors_of([self.line(reader, _X, row)], reader.fields(_Sizes).depth):
            is_nonzero.set(is_nonzero.get() | is_any(values.differs(0)))
            has_fraction.set(has_fraction.get() | is_any(is_fraction(values)))
        if self.has_fraction_flag:
            has_fraction.set(has_fraction.get() | reader.origin(reader.place(_FRACTIONS), 0, 0).load(I32).differs(0))
        is_known = self.has_fraction_flag or dtypes.is_exact(self.sides[_Y][0])
        grid = has_fraction.get().select(0, code.constant(GRIDS.get(self.metric, 0) * is_known, F64))
        # A query of zeros has the same cosine, or inner product, with every finite row.
        usual, for_zeros = {"cosine": (0, 1), "inner": (-np.inf, 0)}.get(self.metric, (0, 0))
        return grid, is_nonzero.get().select(code.constant(usual, F64), for_zeros)

    def define(self, module: ir.Module) -> None:
        measure = self.define_measure(module)
        with self.helper(module, "sift", "address length value column") as sift:
            NeighbourHeap.define_sift(sift)
        with self.entry(module, "job task scratch") as code:
            reader = JobReader(code.arguments[0])
            with code.loop(*self.rows_of(code, reader.fields(_Sizes))) as row:
                self._select(code, reader, row, measure, sift)

    def _select(self, code: Code, reader: JobReader, row: Value, measure: Code, sift: Code) -> None:
        (job, _, scratch), sizes = code.arguments, reader.fields(_Sizes)
        records, kept = (reader.origin(place, 0, 0) + row * place.row for place in map(reader.place, (_OUT, _BEST)))
        columns, width, length = sizes.columns, sizes.width, sizes.length
        segments, best = (columns + width - 1) // width, NeighbourHeap(sift, kept, length)
        with code.either(sizes.is_first.differs(0)) as (is_new, is_resumed):
            with is_new:
                best.clear()
            with is_resumed:
                best.unsort()

        def key(segment: Value, which: int = 0) -> Value:
            return (records + (8 * segment + 4 * which)).load(F32).cast("fpext", F64)

        def best_column(segment: Value) -> Value:
            return segment * width + ((records + 8 * segment).load(I32).resized(I64) & (width - 1))

        grid, floor = self._grid_and_floor(reader, row)

        def may_beat(key: Value, segment: Value) -> Value:
            """Whether a column of this segment with this key may beat the worst neighbour, given the key's error."""
            worst, worst_column = best[0]
            bound = (key < NO_BOUND).select(-np.inf, key - abs(key) * KEY_ERROR - LEAST_KEY)
            # The worst neighbour may be off the grid, if it comes from an earlier block that holds fractions.
            at_best_ties = (worst <= floor) | ((bound > worst - grid) & is_fraction(worst / grid).equals(0))
            return ((bound > worst) | (at_best_ties & ((segment * width).cast("sitofp", F64) > worst_column))).equals(0)

        def offer(column: Value) -> None:
            best.offer(code.call(measure, job, row, column).cast("bitcast", F64), column)

        cut = code.variable(code.constant(np.inf, F64))
        with code.when(length < segments.at_most(_MOST_IN_SCRATCH)):
            (keys := NeighbourHeap(sift, scratch, length)).clear()
            with code.loop(0, segments) as segment, code.when((key(segment) > keys[0][0]).equals(0)):
                keys.offer(key(segment), segment)
            cut.set(keys[0][0])
        with (
            code.loop(0, segments) as segment,
            code.when(key(segment) <= cut.get()),
            code.when(may_beat(key(segment), segment)),
        ):
            offer(best_column(segment))
        with code.loop(0, segments) as segment, code.when(may_beat(key(segment), segment)):
            with code.when(key(segment) > cut.get()):
                offer(best_column(segment))
            with code.when(may_beat(key(segment, 1), segment)):
                stop = ((segment + 1) * width).at_most(columns)
                with code.loop(segment * width, stop) as column, code.when(column.differs(best_column(segment))):
                    offer(column)
                with code.when(reader.is_stopped(scratch)):
                    code.leave()
        best.sort()


@dataclass(frozen=True)
class SearchAll(_Measuring):
    """Generates a task that measures every column for each of its rows, and stores the best distances and indices.

    The launch's matrices are x, y, the distances and the indices. The rows of the last two are contiguous.
    """

    expression: Expression  # the epilogue that turns a measure into a distance
    stored: DType  # the distances' type

    @property
    def _has_bounds(self) -> bool:
        return self.metric in _OF_DIFFERENCES and real_for(*(dtype for dtype, _ in self.sides)) == dtypes.FLOAT32

    def _lower_bounds(self, x: Line, ys: list[Line], depth: Value) -> Value:
        """Emits a vector with a lower bound on the measure of each of `ys`, which costs far less than measuring them.

        The terms are not negative, so a float32 sum's error is a small share of it, unless it overflows.
        """
        code, lanes = depth.code, self.isa.vector_bytes // 4
        totals = [code.variable(code.constant(0, vector(F32, lanes))) for _ in ys]
        for left, *rights in vectors_of((x, *ys), depth, dtypes.FLOAT32, lanes):
            for total, right in zip(totals, rights, strict=True):
                total.set(self._with_difference(total.get(), left - right))
        sums = folded_each([total.get() for total in totals], self._fold).at_most(LARGEST_KEY).cast("fpext", F64)
        return self._from_sums(sums) * (1 - (depth + 8).cast("sitofp", F64) * 2.0**-24).splat(len(ys)) - LEAST_KEY

    def _candidates(
        self, x: Line, y_row: Callable[[Value], Line], sizes: Record, best: NeighbourHeap
    ) -> Iterator[Value]:
        """Yields each column that may beat the worst neighbour so far, in a generated loop.

        The bounds take one row from each of several equal parts of y, because a CPU prefetches several sequential
        streams faster than one. The parts have an odd length, which spreads them over the cache's sets.
        """
        code, columns, depth = best.code, sizes.columns, sizes.depth
        if not self._has_bounds:
            with code.loop(0, columns) as column:
                yield column
            return
        streams = _STREAMS if self.sides[_Y][1] else 1  # strided rows gain nothing, and take long to compile
        part, kept = (columns + streams - 1) // streams | 1, code.reserve(vector(F64, streams))
        with code.loop(0, part) as first:
            rows = [y_row((first + number * part).at_most(columns - 1)) for number in range(streams)]
            kept.store(bounds := self._lower_bounds(x, rows, depth))
            with (
                code.when(is_any((bounds > best[0][0].splat(streams)).equals(0))),
                code.loop(0, streams) as number,
                code.when((column := first + number * part) < columns),
                code.when(((kept + 8 * number).load(F64) > best[0][0]).equals(0)),
            ):
                yield column

    def define(self, module: ir.Module) -> None:
        with self.helper(module, "sift", "address length value column") as sift:
            NeighbourHeap.define_sift(sift)
        with self.entry(module, "job task scratch") as code:
            reader = JobReader(code.arguments[0])
            sizes = reader.fields(_Sizes)
            best, depth = NeighbourHeap(sift, code.arguments[2], sizes.length), sizes.depth
            y, pitch = self.line(reader, _Y, code.integer(0)), reader.place(_Y).column

            def y_row(column: Value) -> Line:
                return y._replace(start=y.start + column * pitch)

            with code.loop(*self.rows_of(code, sizes)) as row:
                x = self.line(reader, _X, row)
                best.clear()
                for column in self._candidates(x, y_row, sizes, best):
                    best.offer(self.measure(x, y_row(column), depth), column)
                best.sort()
                found, indices = (reader.origin(at, 0, 0) + row * at.row for at in map(reader.place, (_OUT, _BEST)))
                with code.loop(0, sizes.length) as rank:
                    distance = evaluate(self.expression, best[rank][0].splat(1), (), {}, 1)
                    elements.store(found + rank * self.stored.itemsize, distance, self.stored)
                    (indices + rank * 8).store(best[rank][1].cast("fptosi", I64))


def _isa_for(device: CpuDevice, metric: str) -> InstructionSet:
    return device.bit_counting_isa if metric in BIT_MEASURES else device.isa


def _sides(problem: Problem) -> tuple[tuple[DType, bool], ...]:
    return (problem.a.dtype, problem.a.row_major), (problem.b.dtype, problem.b.column_major)


def _launch(
    summary: str,
    routine: Routine,
    problem: Problem,
    row_cycles: float,
    *others: Matrix,
    length: int = 0,
    is_first: bool = False,
) -> CpuLaunch:
    """Returns a launch whose matrices are x, y and `others`."""
    task_rows, matrices = max(int(_TASK_CYCLES / row_cycles), 1), (problem.a, problem.b, *others)
    width, tasks = problem.out.reduction.width if problem.out.reduction else 0, ceil_div(problem.m, task_rows)
    sizes = _Sizes(task_rows, problem.m, problem.n, problem.k, width, length, is_first)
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
    return _launch("measure the distances that are in doubt", routine, problem, problem.n + problem.k, out)


def selecting(
    device: CpuDevice, problem: Problem, metric: str, best: Matrix, stored: DType, is_first: bool
) -> CpuLaunch:
    """Returns the launch that measures the candidates in the records of `problem.out`, and merges them into `best`.

    Each row of `best` is a sorted list of (measure, column) pairs. The CPU always measures in float64, so it ignores
    `stored`, the type in which the distances will be returned.
    """
    # This rough estimate is for scanning the records, and for measuring about two candidates for each neighbour.
    row_cycles = 4 * problem.out.records.shape[3] + best.shape[3] * (problem.k + 100)
    routine = SelectBest(_isa_for(device, metric), metric, _sides(problem), bool(problem.operands))
    summary, matrices = "measure the candidates, and keep the best", (problem.out, best, *problem.operands)
    return _launch(summary, routine, problem, row_cycles, *matrices, length=best.shape[3] // 2, is_first=is_first)


def searching(device: CpuDevice, problem: Problem, metric: str, found: Matrix, indices: Matrix) -> CpuLaunch:
    """Returns the launch that does a whole, small search. Each query's heap lies in the thread's scratch."""
    routine = SearchAll(_isa_for(device, metric), metric, _sides(problem), problem.epilogue, found.dtype)
    summary, row_cycles = "measure every pair, and keep the best", problem.n * (problem.k / 4 + 16)
    return _launch(summary, routine, problem, row_cycles, found, indices, length=indices.shape[3])


def most_selected(device: CpuDevice, depth: int, count: int) -> float:
    """Returns the most columns that one `selecting` launch may choose among. The CPU has no limit."""
    return np.inf
