"""The auxiliary kernel that finds the rows of y that a search can ignore, because enough equal rows come before them.

A task takes a range of rows, and keeps a hash table in its scratch. An entry is the number of a row, and how many rows
have been equal to it. A row that differs from its entry's row replaces it. So a repeat may be missed, which only costs
time, but no row is ever wrongly taken for one.
"""

import operator
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir

from anygemm.core.matrix import Matrix
from anygemm.generators.cpu.auxiliary.lines import LANES, Line, is_any, is_fraction, vectors_of
from anygemm.generators.cpu.ir.code import I1, I8, I32, I64, Value, vector
from anygemm.generators.cpu.isa import CpuDevice
from anygemm.generators.cpu.launch import CpuLaunch, JobReader, RecordHead, Routine, make_record
from anygemm.generators.cpu.loops.segments import across_lanes
from anygemm.support.dtypes import DType
from anygemm.support.sizes import ceil_div, power_of_two_above

_ROWS, _REPEATS, _FRACTIONS = range(3)  # the positions of the launch's matrices
_LEAST_TASK_ROWS, _MOST_TASK_ROWS = 1 << 12, 1 << 17
_MIXER = -1640531535  # 2^32 divided by the golden ratio, as an int32: multiplying by it mixes a hash's bits


class _Sizes(NamedTuple):
    task_rows: int
    rows: int
    depth: int
    needed: int  # how many equal rows a search may need
    entries: int  # the size of the hash table: a power of two


@dataclass(frozen=True)
class FindRepeats(Routine):
    """Generates one task. The entry takes (job, task, scratch)."""

    dtype: DType
    is_dense: bool  # whether the rows are contiguous

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "job task scratch") as code:
            (job, task, table), false = code.arguments, code.constant(0, vector(I1, LANES))
            reader = JobReader(job)
            sizes, rows, fractions = reader.fields(_Sizes), reader.place(_ROWS), code.variable(false)
            depth, first = sizes.depth, task * sizes.task_rows

            def line(row: Value) -> Line:
                start = reader.origin(rows, 0, 0) + row * rows.row
                return Line(start, self.dtype, None if self.is_dense else rows.column)

            with code.loop(0, sizes.entries) as place:
                (table + 16 * place + 8).store(0)
            with code.loop(first, (first + sizes.task_rows).at_most(sizes.rows)) as row:
                mixed = code.variable(code.constant(list(range(2 * LANES)), vector(I32, 2 * LANES)))
                for (values,) in vectors_of([line(row)], depth):
                    mixed.set(_mixed(mixed.get() + _bits(values).viewed(I32)))
                    fractions.set(fractions.get() | is_fraction(values))
                digest = across_lanes(_mixed(mixed.get()), operator.add)
                digest = digest.wrap(code.builder.extract_element(digest.ir, I32(0))).resized(I64)
                entry, differs = table + 16 * (digest & (sizes.entries - 1)), code.variable(false)
                with code.when((seen := (entry + 8).load()) > 0):
                    for own, other in vectors_of([line(row), line(entry.load())], depth):
                        differs.set(differs.get() | _bits(own).differs(_bits(other)))
                earlier = is_any(differs.get()).select(0, seen)
                entry.store(earlier.equals(0).select(row, entry.load()))
                (entry + 8).store(earlier + 1)
                (reader.origin(reader.place(_REPEATS), 0, 0) + row).store((earlier >= sizes.needed).cast("zext", I8))
            with code.when(is_any(fractions.get())):
                reader.origin(reader.place(_FRACTIONS), 0, 0).store(code.constant(1, I32))


def _bits(values: Value) -> Value:
    """Returns bits that are equal for equal values, and for a repeated NaN. Adding zero turns -0 into 0."""
    return (values + 0.0).viewed(I64)


def _mixed(words: Value) -> Value:
    return (words ^ (words.with_sign(False) >> 17)) * _MIXER


def finding_repeats(device: CpuDevice, rows: Matrix, count: int, repeats: Matrix, fractions: Matrix) -> CpuLaunch:
    """Returns the launch that `generators.auxiliary.HostKernels.finding_repeats` describes."""
    (*_, total, depth), matrices = rows.shape, (rows, repeats, fractions)
    # A task sees only its own rows, and so spares the first `count` copies among them. Few tasks spare few copies.
    task_rows = min(max(ceil_div(total, device.cores), _LEAST_TASK_ROWS), _MOST_TASK_ROWS)
    sizes = _Sizes(task_rows, total, depth, count, power_of_two_above(4 * min(task_rows, total)))
    routine, tasks = FindRepeats(device.isa, rows.dtype, rows.row_major), ceil_div(total, task_rows)
    return CpuLaunch(
        "find the rows that repeat earlier ones",
        lambda threads: make_record(RecordHead(routine, tasks, min(threads, tasks)), sizes, matrices),
        total * (depth + 40),
        matrices,
    )
