"""Auxiliary kernels for quantised weights: one decodes them to floats, and one reorders a matrix's columns.

Weights may be stored in another order along K, and the reordering makes A's columns match that order or restores the
decoded weights' own. `core/encoding.py` defines lines, panels and slabs. A decoding task takes a few panels of lines,
and a reordering task takes one row.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from llvmlite import ir

from anygemm.core.encoding import LINES
from anygemm.core.matrix import Matrix
from anygemm.generators.cpu.ir import elements
from anygemm.generators.cpu.ir.code import I32, I64, WORD, Value
from anygemm.generators.cpu.isa import GENERIC, CpuDevice
from anygemm.generators.cpu.launch import CpuLaunch, JobReader, RecordHead, Routine, make_record
from anygemm.generators.cpu.loops.packers import Packer, Packing
from anygemm.generators.cpu.loops.rows import RowSizes, by_rows, position_of
from anygemm.support.dtypes import DType
from anygemm.support.sizes import ceil_div

_LINES_IN_TASK = 4 * LINES


def _rows_of(reader: JobReader, task: Value, count: int) -> list[Value]:
    """Returns the address of the task's row in each of the launch's first `count` matrices."""
    outer, inner, row = position_of(task, reader.fields(RowSizes))
    return [reader.origin(place, outer, inner) + row * place.row for place in map(reader.place, range(count))]


class _Decoding(NamedTuple):
    """The fields in the record of `DecodeLines`. The packer's `Packing` follows them."""

    packer: Routine
    lines: int
    depth: int


@dataclass(frozen=True)
class DecodeLines(Routine):
    """Generates a task that decodes `_LINES_IN_TASK` lines by calling a packer. The entry takes (job, task, scratch).

    The packer treats the lines as one panel, and each step of that panel is a column of the column-major target.
    """

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "job task scratch") as code:
            reader, first = JobReader(code.arguments[0]), code.arguments[1] * _LINES_IN_TASK
            fields = reader.fields(_Decoding)
            source, target = (reader.origin(place, 0, 0) + first * place.row for place in map(reader.place, (0, 1)))
            packing = fields.address + WORD * len(_Decoding._fields)
            code.call(
                fields.packer, packing, source, target, (fields.lines - first).at_most(_LINES_IN_TASK), fields.depth
            )


def decoding(device: CpuDevice, lines: Matrix, target: Matrix) -> CpuLaunch:
    """Returns the launch that decodes `lines` into `target`.

    The target must be column-major, with room for whole panels of lines and whole slabs along K.
    """
    (count, depth), lanes = lines.shape[2:], device.isa.vector_bytes // max(target.dtype.itemsize, 4)
    packer = Packer(
        device.isa,
        lines.dtype,
        False,
        False,
        False,
        target.dtype,
        1,
        False,
        lanes,
        0,
        encoding=lines.coding,
    )
    step = ceil_div(count, LINES) * LINES * target.dtype.itemsize
    fields = *_Decoding(packer, count, depth), *Packing(lines.strides[2], 0, _LINES_IN_TASK, step, 0)
    tasks, matrices = ceil_div(count, _LINES_IN_TASK), (lines, target)
    return CpuLaunch(
        "decode the quantised weights",
        lambda threads: make_record(RecordHead(DecodeLines(GENERIC), tasks, min(threads, tasks)), fields, matrices),
        count * depth / 2,
        matrices,
    )


@dataclass(frozen=True)
class GatherRow(Routine):
    """Generates a task that gathers one row. The entry takes (job, task, scratch).

    `RowSizes.depth` holds the number of the source's columns.
    """

    dtype: DType

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "job task scratch") as code:
            reader = JobReader(code.arguments[0])
            (source, target, picks), stride = _rows_of(reader, code.arguments[1], 3), reader.place(0).column
            with code.loop(0, reader.fields(RowSizes).columns) as column:
                # The comparison is unsigned, so a negative pick is out of range too.
                pick = (picks + 4 * column).load(I32).resized(I64).with_sign(False)
                value = code.variable(code.constant(0, elements.vector_type(self.dtype, 1)))
                with code.when(pick < reader.fields(RowSizes).depth):
                    value.set(elements.load(source + pick * stride, self.dtype, 1))
                (target + column * self.dtype.itemsize).store(value.get())


def gathering(device: CpuDevice, source: Matrix, picks: Matrix, target: Matrix) -> CpuLaunch:
    """Returns the launch that copies column `picks[j]` of `source` to column j of `target`, or zeros if none exists."""
    launch = by_rows(
        "gather columns", GatherRow(GENERIC, source.dtype), target, (source, target, picks), source.shape[3]
    )
    return replace(launch, cycles=2 * target.byte_count / target.dtype.itemsize)
