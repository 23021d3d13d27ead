"""Generates the *store*, which applies the epilogue to a block of sums.

The store goes along each row a vector at a time. It adds up any split-K slices, evaluates the epilogue, converts to the
result's type and writes the result. A scattered result or operand is staged through a small contiguous buffer.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from llvmlite import ir

from anygemm.core.algebra import Algebra
from anygemm.core.axes import OUT
from anygemm.core.matrix import Matrix
from anygemm.core.problem import Problem
from anygemm.epilogue.expression import Expression
from anygemm.generators.cpu.ir import elements
from anygemm.generators.cpu.ir.code import I1, Code, Operand, Record, Value, concatenate
from anygemm.generators.cpu.ir.expressions import evaluate, merged
from anygemm.generators.cpu.isa import InstructionSet
from anygemm.generators.cpu.launch import SCALAR_BYTES, JobReader, Routine
from anygemm.generators.cpu.loops.scatter import LIST_BYTES, Shuttle, ShuttledBlock
from anygemm.support import dtypes
from anygemm.support.dtypes import DType

STAGED_BYTES = 1 << 15  # the size of the staging buffer of each scattered result or epilogue operand
_STAGED_COLUMNS = 256  # the most columns that are staged at once
_CACHED_BYTES = 2 << 20  # a larger result is assumed to lie outside L2


def broadcast(address: Value, dtype: DType, lanes: int) -> Value:
    """Loads one element into every lane of a vector."""
    return elements.load(address, dtype, 1).shuffle([0] * lanes, parts=elements.parts_of(dtype))


def load_scalars(expression: Expression, reader: JobReader, lanes: int) -> dict[int, Value]:
    first = reader.job.scalars
    return {n: broadcast(first + n * SCALAR_BYTES, dtype, lanes) for n, dtype in expression.scalars.items()}


class Access(NamedTuple):
    """How the store reads or writes the elements along a row of the result or of an epilogue operand."""

    dtype: DType
    pattern: Literal["contiguous", "constant", "strided"]
    shuttle: Shuttle | None = None  # if the matrix is scattered, moves it to or from its staging buffer

    @classmethod
    def of(cls, matrix: Matrix, isa: InstructionSet, is_read: bool) -> "Access":
        if matrix.scatter:
            return cls(matrix.dtype, "contiguous", Shuttle.of(matrix, isa, in_rows=True, gathers=is_read))
        return cls(matrix.dtype, "contiguous" if matrix.row_major else "strided" if matrix.strides[3] else "constant")


class BlockOfSums(NamedTuple):
    """The store's argument: a block of sums and its position in the result. Distances are in bytes."""

    first: int  # the address of the first sum
    pitch: int  # from one row of sums to the next
    split_k: int  # the number of partial sums to add up for each element
    slice_bytes: int  # from one of those partial sums to the next
    outer: int  # this and the next three fields are the index in the result of the block's first element
    inner: int
    row: int
    column: int
    rows: int
    columns: int
    # The addresses `runs` and `room` are read only if a matrix is scattered.
    runs: int  # the record's `words_of_runs`
    room: int  # LIST_BYTES for a `Shuttle`'s lists of moves, and then STAGED_BYTES for each of the store's matrices


class _Corner(NamedTuple):
    """The address of a block's first element, with the strides of its rows and columns."""

    address: Value
    row: Value  # strides
    column: Value


@dataclass(frozen=True)
class Store(Routine):
    """Generates the store, which applies the epilogue to sums that are still in cache and writes the result.

    The entry takes the job and the address of a `BlockOfSums`.
    """

    accumulator: DType
    expression: Expression
    accesses: tuple[Access, ...]  # the result, then the operands
    algebra: Algebra  # folds the slices of split-K
    # Whether to prefetch the result's next block of rows, whose lines then arrive while its sums are computed.
    prefetches: bool = field(default=False, kw_only=True)

    @classmethod
    def of(cls, problem: Problem, isa: InstructionSet) -> "Store":
        accesses = (Access.of(matrix, isa, number > 0) for number, matrix in enumerate(problem.matrices[OUT:]))
        out = problem.out
        is_far = out.row_major and not (out.scatter or out.reduction) and out.byte_count > _CACHED_BYTES
        return cls(isa, problem.accumulator, problem.epilogue, tuple(accesses), problem.algebra, prefetches=is_far)

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "job sums") as code:
            reader, sums = JobReader(code.arguments[0]), Record(code.arguments[1], BlockOfSums)
            if not any(access.shuttle for access in self.accesses):
                corners = [self.corner(reader, sums, number, 0, 0) for number in range(len(self.accesses))]
                return self._finish_rows(reader, sums, sums.first, corners, sums.rows, sums.columns)
            with code.either(sums.split_k.equals(1) & self._is_copy(code)) as (as_they_are, in_parts):
                with as_they_are:
                    self._move(reader, sums, 0, (0, 0, sums.rows, sums.columns), sums.first, sums.pitch)
                with in_parts:
                    self._finish_in_parts(reader, sums)

    def _is_copy(self, code: Code) -> Value:
        return code.constant(self.expression.is_plain and self.accesses[0].dtype == self.accumulator, I1)

    def corner(self, reader: JobReader, sums: Record, number: int, row: Operand, column: Operand) -> _Corner:
        place = reader.place(OUT + number)
        offset = (sums.row + row) * place.row + (sums.column + column) * place.column
        return _Corner(reader.origin(place, sums.outer, sums.inner) + offset, place.row, place.column)

    def _move(
        self, reader: JobReader, sums: Record, number: int, part: Sequence[Operand], buffer: Value, pitch: Value
    ) -> None:
        """Moves part of matrix `number` of `accesses` to or from `buffer`, if that matrix is scattered.

        `part` is (first row, first column, rows, columns) within the block of sums.
        """
        if shuttle := self.accesses[number].shuttle:
            block = buffer.code.record(ShuttledBlock, runs=sums.runs, matrix=OUT + number, lists=sums.room)
            block.update(origin=reader.origin(reader.place(OUT + number), sums.outer, sums.inner), buffer=buffer)
            block.update(
                row=sums.row + part[0], column=sums.column + part[1], rows=part[2], columns=part[3], pitch=pitch
            )
            shuttle.move(block)

    def _finish_in_parts(self, reader: JobReader, sums: Record) -> None:
        """Emits the store for scattered matrices, in parts that fit the staging buffers."""
        code, itemsize = sums.address.code, max(access.dtype.itemsize for access in self.accesses)
        pitch = sums.columns.at_most(_STAGED_COLUMNS) * itemsize
        height = code.integer(STAGED_BYTES) // pitch.at_least(1)
        with code.loop(0, sums.rows, height) as row, code.loop(0, sums.columns, _STAGED_COLUMNS) as column:
            rows, columns = (sums.rows - row).at_most(height), (sums.columns - column).at_most(_STAGED_COLUMNS)
            corners = [
                _Corner(sums.room + (LIST_BYTES + number * STAGED_BYTES), pitch, code.integer(access.dtype.itemsize))
                if access.shuttle
                else self.corner(reader, sums, number, row, column)
                for number, access in enumerate(self.accesses)
            ]
            for number in range(1, len(corners)):
                self._move(reader, sums, number, (row, column, rows, columns), corners[number].address, pitch)
            first = sums.first + row * sums.pitch + column * self.accumulator.itemsize
            self._finish_rows(reader, sums, first, corners, rows, columns)
            self._move(reader, sums, 0, (row, column, rows, columns), corners[0].address, pitch)

    def _finish_rows(
        self, reader: JobReader, sums: Record, first_sum: Value, corners: list[_Corner], rows: Value, columns: Value
    ) -> None:
        code, lanes = rows.code, self.isa.vector_bytes // self.accumulator.itemsize
        scalars, (dtype, pattern, _) = load_scalars(self.expression, reader, lanes), self.accesses[0]
        strides = [
            code.integer(access.dtype.itemsize) if access.pattern == "contiguous" else corner.column
            for access, corner in zip(self.accesses, corners, strict=True)
        ]
        split_k, slice_bytes, next_block = sums.split_k, sums.slice_bytes, rows * corners[0].row
        with code.loop(0, rows) as row:
            source = (first_sum + row * sums.pitch).pointer()
            starts = [(corner.address + row * corner.row).pointer() for corner in corners]

            def load_sums(column: Value, offset: Operand = 0) -> Value:
                # Rows of sums are padded to whole vectors, so this load needs no mask.
                return elements.load(source + column * self.accumulator.itemsize + offset, self.accumulator, lanes)

            def finished(total: Value, column: Value, count: Value | None) -> Value:
                addresses = [start + column * stride for start, stride in zip(starts, strides, strict=True)]
                return self.evaluate(total, addresses, strides, scalars, lanes, count)[0]

            def write(value: Value, column: Value, count: Value | None) -> None:
                address = starts[0] + column * strides[0]
                if self.prefetches:
                    (address + next_block).prefetch()
                result = elements.convert(value, self.expression.dtype, dtype)
                elements.store(address, result, dtype, count, None if pattern == "contiguous" else strides[0])

            whole = code.integer(0)
            # In a very short epilogue, masks and split-K would be most of the work, so there is a loop without either.
            # Two vectors of sums fill one vector of a 16-bit result, so they are converted and stored together.
            if len(self.expression.nodes) < 4:
                together = lanes * (2 if pattern == "contiguous" and dtype.itemsize == 2 else 1)
                whole = split_k.equals(1).select(columns & -together, 0)
                with code.loop(0, whole, together) as column:
                    firsts = [column + offset for offset in range(0, together, lanes)]
                    write(concatenate([finished(load_sums(first), first, None) for first in firsts]), column, None)
            with code.loop(whole, columns, lanes) as column:
                total = code.variable(load_sums(column))
                with code.loop(1, split_k) as part:
                    other = load_sums(column, part * slice_bytes)
                    total.set(merged(self.algebra, self.accumulator, total.get(), other))
                write(finished(total.get(), column, columns - column), column, columns - column)

    def evaluate(
        self,
        total: Value,
        addresses: list[Value],
        strides: list[Value],
        scalars: dict[int, Value],
        lanes: int,
        count: Value | None,
    ) -> tuple[Value, list[Value]]:
        """Loads a vector of each epilogue operand, and returns the epilogue's value with those operands."""
        operands = []
        for (dtype, pattern, _), address, stride in list(zip(self.accesses, addresses, strides, strict=True))[1:]:
            if pattern == "constant":
                value = broadcast(address, dtype, lanes)
            else:
                value = elements.load(address, dtype, lanes, count, stride if pattern == "strided" else None)
            operands.append(elements.convert(value, dtype, dtypes.working(dtype)))
        return evaluate(self.expression, total, operands, scalars, lanes), operands
