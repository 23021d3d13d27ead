"""Helpers for launches in which each task is one row of a matrix, and the simplest such launch: a strided copy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir

from anygemm.core.encoding import Coded, Panels
from anygemm.core.matrix import Matrix
from anygemm.generators.cpu.ir import elements
from anygemm.generators.cpu.ir.code import Record, Value
from anygemm.generators.cpu.isa import GENERIC
from anygemm.generators.cpu.launch import (
    CpuLaunch,
    JobReader,
    RecordHead,
    Routine,
    make_record,
)
from anygemm.support.dtypes import DType


class RowSizes(NamedTuple):
    """The fields in the record of a launch that `by_rows` makes."""

    inner_batch: int
    rows: int
    columns: int
    depth: int  # K in a product; other routines may give it a meaning of their own
    store: Routine | int  # an `epilogue.Store`, or 0


class Source(NamedTuple):
    """The properties of an operand that are compiled into the code that reads it."""

    dtype: DType
    conjugate: bool
    panels: Panels | None

    @classmethod
    def of(cls, matrix: Matrix) -> "Source":
        assert not isinstance(matrix.encoding, Coded)
        return cls(matrix.dtype, matrix.conjugate, matrix.encoding)

    def offset(self, row: Value, column: Value, row_stride: Value, column_stride: Value) -> Value:
        """Returns an element's distance in bytes from the first element, allowing for any panels."""
        if not self.panels:
            return row * row_stride + column * column_stride
        member, within = row % self.panels.interleave, column % self.panels.width
        corner = (row - member) * row_stride + (column - within) * column_stride
        return corner + (within * self.panels.interleave + member) * self.dtype.itemsize

    def read(self, address: Value, dtype: DType, lanes: int = 1, count: Value | None = None) -> Value:
        value = elements.load(address, self.dtype, lanes, count)
        value = value ^ 0x80 if self.panels and self.panels.flipped else value
        return elements.convert(elements.conjugate(value) if self.conjugate else value, self.dtype, dtype)


def position_of(task: Value, sizes: Record) -> tuple[Value, Value, Value]:
    """Returns the outer batch index, the inner batch index and the row that a task's number stands for."""
    item = task // sizes.rows
    return item // sizes.inner_batch, item % sizes.inner_batch, task % sizes.rows


@dataclass(frozen=True)
class CopyRow(Routine):
    """Generates a task that copies one row of a matrix to a matrix of any strides, converting it to `dtype`.

    The entry takes (job, task, scratch).
    """

    source: Source
    dtype: DType

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "job task scratch") as code:
            reader = JobReader(code.arguments[0])
            sizes, source, target = reader.fields(RowSizes), reader.place(0), reader.place(1)
            outer, inner, row = position_of(code.arguments[1], sizes)
            start, target_row = (
                reader.origin(source, outer, inner),
                reader.origin(target, outer, inner) + row * target.row,
            )
            with code.loop(0, sizes.columns) as column:
                value = self.source.read(start + self.source.offset(row, column, source.row, source.column), self.dtype)
                elements.store(target_row + column * target.column, value, self.dtype)


def copying(source: Matrix, target: Matrix) -> CpuLaunch:
    routine = CopyRow(GENERIC, Source.of(source), target.dtype)
    return by_rows("copy an operand to another layout", routine, target, (source, target))


def by_rows(
    summary: str, task: Routine, result: Matrix, matrices: Sequence[Matrix], depth: int = 1, store: Routine | int = 0
) -> CpuLaunch:
    """Returns a launch that runs `task` once for each row of `result`."""
    outer, inner, rows, columns = result.shape
    sizes, tasks = RowSizes(inner, rows, columns, depth, store), outer * inner * rows
    cycles = tasks * columns * depth
    return CpuLaunch(
        summary, lambda count: make_record(RecordHead(task, tasks, count), sizes, matrices), cycles, matrices
    )
