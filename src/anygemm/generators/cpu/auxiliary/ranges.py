"""The auxiliary kernel that finds how many bits the integers of A and B need, so that a narrower type can be used.

Each element is zigzag-encoded (2x, or -2x - 1 if x is negative) and ORed into one word for its operand. A task scans a
share of the lines of one operand, where the *lines* are the rows or the columns, whichever are better to read along.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from anygemm.core.matrix import Matrix
from anygemm.generators.cpu.ir import elements
from anygemm.generators.cpu.ir.code import I64, WORD, Record, Value, mangled
from anygemm.generators.cpu.isa import CpuDevice
from anygemm.generators.cpu.launch import CpuLaunch, JobReader, RecordHead, Routine, make_record
from anygemm.generators.cpu.loops.blocking import runs_along_k
from anygemm.support import dtypes
from anygemm.support.dtypes import DType

_LANES = 16  # elements read at once
_SHARES = 16  # the number of tasks for each operand


class _Side(NamedTuple):
    """The record's fields for one operand, transposed if need be so that its lines are rows. A's come before B's."""

    too_wide: int  # the scan stops once either operand's word reaches this value
    lines: int  # the rows in the whole batch
    inner_batch: int
    rows: int
    columns: int


@dataclass(frozen=True)
class FindRanges(Routine):
    """Generates a task of the scan. The entry takes (job, task, scratch).

    Even tasks scan A and odd tasks scan B. Every task stops once either operand is known to be too wide.
    """

    types: tuple[DType, DType]
    contiguous: tuple[bool, bool]

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "job task scratch") as code:
            reader, task = JobReader(code.arguments[0]), code.arguments[1]
            found = [(reader.origin(reader.place(2), 0, 0) + WORD * number).pointer().ir for number in (0, 1)]
            for number in (0, 1):
                side = Record(reader.fields(_Side).address + number * WORD * len(_Side._fields), _Side)
                first, last = ((task // 2 + end) * side.lines // _SHARES for end in (0, 1))
                with code.when((task % 2).equals(number)), code.loop(first, last) as line:
                    known = [
                        Value(code, code.builder.load_atomic(at, "monotonic", WORD, typ=I64), False) for at in found
                    ]
                    with code.when((known[0] | known[1]) >= side.too_wide):
                        code.leave()
                    bits = self._bits_of_line(number, reader, side, line)
                    with code.when((bits | known[number]).differs(known[number])):
                        code.builder.atomic_rmw("or", found[number], bits.ir, "monotonic")

    def _bits_of_line(self, number: int, reader: JobReader, side: Record, line: Value) -> Value:
        """Returns the OR of the zigzag encodings of one line's elements, in A (`number` 0) or in B (`number` 1)."""
        code, place, dtype, matrix = line.code, reader.place(number), self.types[number], line // side.rows
        start = (
            reader.origin(place, matrix // side.inner_batch, matrix % side.inner_batch) + line % side.rows * place.row
        )
        wide = dtypes.INT32 if np.can_cast(dtype, np.int32) else dtypes.INT64
        stride = None if self.contiguous[number] else place.column
        bits = code.variable(code.constant(0, elements.vector_type(wide, _LANES)))
        with code.loop(0, side.columns, _LANES) as column:
            loaded = elements.load(start + column * place.column, dtype, _LANES, side.columns - column, stride)
            value = elements.convert(loaded, dtype, wide).with_sign(True)
            bits.set(bits.get() | (value << 1) ^ (value >> 8 * wide.itemsize - 1))
        name = f"llvm.vector.reduce.or.{mangled(bits.get().type)}"
        return code.intrinsic(name, bits.get().element, bits.get()).with_sign(False).resized(I64)


def ranging(device: CpuDevice, a: Matrix, b: Matrix, found: Matrix, too_wide: int) -> CpuLaunch:
    """Returns the launch that ORs the encoded elements of A and of B into the two words of `found`.

    The launch may stop early once a word reaches `too_wide`.
    """
    sides = [each.distinct() if runs_along_k(each) else each.distinct().transposed() for each in (a, b)]
    routine = FindRanges(device.isa, (a.dtype, b.dtype), (sides[0].row_major, sides[1].row_major))
    fields = [
        word
        for outer, inner, rows, columns in (each.shape for each in sides)
        for word in _Side(too_wide, outer * inner * rows, inner, rows, columns)
    ]
    matrices = (*sides, found)
    return CpuLaunch(
        "find the range of the values",
        lambda threads: make_record(RecordHead(routine, 2 * _SHARES, min(threads, 2 * _SHARES)), fields, matrices),
        (a.byte_count + b.byte_count) / 8,
        matrices,
    )
