"""The loops around a micro-kernel. They are compiled once, for every type and instruction set.

A task is a block of the result, for a run of the batch or one slice of K. Tasks share nothing and never wait for each
other. Within a task:

    for each block of K
        for each block of columns              pack B's block: it stays in the second cache
            for each chunk of rows             pack A's chunk, the first time round
                for each tile's rows           the micro-kernel runs across the block of columns
                after K's last block, store    epilogue and conversion, unless the sums are the result

The order in which a sum is added up depends only on the blocks and slices of K, and so never on the thread count.
"""

from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir

from anygemm.generators.cpu.code import I8, I32, I64, Code, Operand, Record, Value
from anygemm.generators.cpu.epilogue import OUT, BlockOfSums
from anygemm.generators.cpu.launch import JobReader, Routine
from anygemm.generators.cpu.micro import Strip
from anygemm.generators.cpu.packers import Packing

IN_RESULT, IN_SCRATCH, IN_SHARED = range(3)  # where the sums are kept
_STRIPS_UNWATCHED = 16  # the longest take a few milliseconds each


class Nest(NamedTuple):
    """The loops' parameters. `Packing`s for A and B follow. Distances are in bytes."""

    kernel: Routine
    pack_a: Routine | int  # 0 to read the operand where it lies
    pack_b: Routine | int
    store: Routine | int
    m: int
    n: int
    k: int
    batch: int
    inner_batch: int
    # A task's share, and how many such shares there are.
    task_batch: int
    task_depth: int
    task_rows: int
    task_columns: int
    slices: int
    row_tasks: int
    column_tasks: int
    block_depth: int
    block_columns: int
    chunk_rows: int
    tile_rows: int
    width: int
    far: int
    page_sharers: int  # the tasks, side by side, that write to one page of the result. 0 if that does not matter.
    # The operands as the micro-kernel sees them.
    a_row: int
    a_step: int
    a_tile: int
    b_step: int
    b_panel: int
    a_ahead: int
    b_ahead: int
    # Packed B is at the start of the scratch.
    packed_a: int
    packed_a_chunk: int  # 0 if no chunk is used twice
    sums_in: int
    sums: int
    sums_pitch: int
    sums_row: int  # these two are 0 if each chunk's sums are stored at once
    sums_column: int
    slice_bytes: int
    # For a grouped product, whose ends are the last of the record's matrices.
    groups: int
    ends_size: int
    group_stride: int


def packing_of(nest: Record, operand: int) -> Value:
    return nest.address + 8 * (len(Nest._fields) + operand * len(Packing._fields))


class _Strips:
    """Generates one task's calls of the micro-kernel, between which it looks out for Ctrl-C."""

    def __init__(self, reader: JobReader, scratch: Value) -> None:
        self._reader, self._scratch, self._nest = reader, scratch, reader.fields(Nest)
        fixed = ("a_row", "a_step", "b_step", "b_panel", "b_ahead", "sums_pitch", "width", "far")
        self.strip = scratch.code.record(Strip, **{name: getattr(self._nest, name) for name in fixed})
        self._count = scratch.code.variable(0)

    def run(self, a: Value, b: Value, sums: Value, rows: Value, columns: Value) -> None:
        code, tile, nest, strip = a.code, a.code.variable(a), self._nest, self.strip
        with code.loop(0, rows, nest.tile_rows) as done:
            strip.update(a=tile.get(), a_ahead=nest.a_ahead, b=b, sums=sums + done * nest.sums_pitch)
            strip.update(rows=(rows - done).at_most(nest.tile_rows), columns=columns)
            code.call(nest.kernel, strip.address)
            tile.add(nest.a_tile)
            self._count.add(1)
            is_due = (self._count.get() % _STRIPS_UNWATCHED).equals(0)
            with code.when(is_due), code.when(self._reader.is_stopped(self._scratch)):
                code.leave()


@dataclass(frozen=True)
class ShortLoops(Routine):
    """(job, task, scratch): for whole matrices that are one block each, with only B to pack and no store to run."""

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "job task scratch") as code:
            job, task, scratch = code.arguments
            reader = JobReader(job)
            nest, places = reader.fields(Nest), [reader.place(number) for number in range(OUT + 1)]
            strips, item = _Strips(reader, scratch), code.variable(task * nest.task_batch)
            strips.strip.update(depth=nest.k, accumulate=0)
            stop = (item.get() + nest.task_batch).at_most(nest.batch)
            with code.repeat() as only_while:
                outer, first = item.get() // nest.inner_batch, item.get() % nest.inner_batch
                count = (nest.inner_batch - first).at_most(stop - item.get())
                origins = [reader.origin(place, outer, first) for place in places]
                with code.loop(0, count) as index:
                    a, b, out = (origin + index * place.inner for origin, place in zip(origins, places, strict=True))
                    with code.when(nest.pack_b.differs(0)):
                        code.call(nest.pack_b, packing_of(nest, 1), b, scratch, nest.n, nest.k)
                    strips.run(a, nest.pack_b.differs(0).select(scratch, b), out, nest.m, nest.n)
                item.add(count)
                only_while(item.get() < stop)


@dataclass(frozen=True)
class Loops(Routine):
    """(job, task, scratch)"""

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "job task scratch") as code:
            job, task, scratch = code.arguments
            reader = JobReader(job)
            nest, strips = reader.fields(Nest), _Strips(reader, scratch)
            starts = []
            for count in (nest.column_tasks, nest.row_tasks, nest.slices):
                starts.append(task % count)
                task //= count
            column, row, part = starts[0] * nest.task_columns, starts[1] * nest.task_rows, starts[2]
            columns = column, (column + nest.task_columns).at_most(nest.n)
            last_row = (row + nest.task_rows).at_most(nest.m)
            k = part * nest.task_depth
            last_k = (k + nest.task_depth).at_most(nest.k)
            first_item = task * nest.task_batch
            outer, inner = code.variable(first_item // nest.inner_batch), code.variable(first_item % nest.inner_batch)
            with code.loop(first_item, (first_item + nest.task_batch).at_most(nest.batch)):
                self._touch_pages(reader, outer.get(), inner.get(), (row, last_row), column)
                # An ordinary product is the one group that follows the last end.
                start = code.variable(row)
                with code.loop(0, nest.groups + 1) as group:
                    stop = self._end(code, reader, group).at_most(last_row)
                    with code.when(stop > start.get()):
                        is_padding = group.equals(nest.groups) & (group > 0)
                        depths = k, is_padding.select(k, last_k)
                        block = _Block(code, reader, scratch, outer.get(), inner.get(), part, group)
                        block.compute(strips, (start.get(), stop), columns, depths)
                        start.set(stop)
                inner.add(1)
                with code.when(inner.get().equals(nest.inner_batch)):
                    inner.set(0)
                    outer.add(1)

    @staticmethod
    def _touch_pages(reader: JobReader, outer: Value, inner: Value, rows: tuple[Value, Value], column: Value) -> None:
        """A new result's pages are mapped on first use. Tasks that share them divide that, or each waits for all."""
        code, nest, out = column.code, reader.fields(Nest), reader.place(OUT)
        with code.when(nest.page_sharers > 1):
            zero = code.integer(0).opaque().resized(I8)  # so that it stays a write
            corner, turn = reader.origin(out, outer, inner) + column * out.column, column // nest.task_columns
            with code.loop(rows[0] + turn % nest.page_sharers, rows[1], nest.page_sharers) as row:
                code.builder.atomic_rmw("xor", (corner + row * out.row).pointer().ir, zero.ir, "monotonic")

    @staticmethod
    def _end(code: Code, reader: JobReader, group: Value) -> Value:
        nest = reader.fields(Nest)
        end = code.variable(nest.m)
        with code.when(group < nest.groups):
            place = reader.place(OUT + 1)
            address = reader.origin(place, 0, 0) + group * place.column
            with code.either(nest.ends_size.equals(8)) as (wide, narrow):
                with wide:
                    end.set(address.load(I64))
                with narrow:
                    end.set(address.load(I32).resized(I64))
        return end.get()


class _Block:
    def __init__(
        self, code: Code, reader: JobReader, scratch: Value, outer: Value, inner: Value, part: Value, group: Value
    ) -> None:
        self.code, self.reader, self.scratch = code, reader, scratch
        self.outer, self.inner, self.part, self.group = outer, inner, part, group
        self.nest = reader.fields(Nest)

    def element(self, matrix: int, row: Operand, column: Operand) -> Value:
        place = self.reader.place(matrix)
        return self.reader.origin(place, self.outer, self.inner) + place.row * row + place.column * column

    def sums_corner(self, row: Value, column: Value) -> Value:
        nest = self.nest
        shared = self.reader.job.shared + self.part * nest.slice_bytes + row * nest.sums_row + column * nest.sums_column
        private = nest.sums_in.equals(IN_SHARED).select(shared, self.scratch) + nest.sums
        return nest.sums_in.equals(IN_RESULT).select(self.element(OUT, row, column), private)

    def compute(
        self, strips: _Strips, rows: tuple[Value, Value], columns: tuple[Value, Value], depths: tuple[Value, Value]
    ) -> None:
        code, nest = self.code, self.nest
        corner = self.sums_corner(rows[0], columns[0])
        with code.loop(depths[0], depths[1].at_least(depths[0] + 1), nest.block_depth) as k:  # once even if K is 0
            depth = (depths[1] - k).at_most(nest.block_depth)
            strips.strip.update(depth=depth, accumulate=k - depths[0])
            with code.loop(*columns, nest.block_columns) as column:
                width = (columns[1] - column).at_most(nest.block_columns)
                b = code.variable(self.element(1, k, column) + self.group * nest.group_stride)
                with code.when(nest.pack_b.differs(0)):
                    code.call(nest.pack_b, packing_of(nest, 1), b.get(), self.scratch, width, depth)
                    b.set(self.scratch)
                packed_a = code.variable(self.scratch + nest.packed_a)
                with code.loop(*rows, nest.chunk_rows) as row:
                    height = (rows[1] - row).at_most(nest.chunk_rows)
                    a = code.variable(self.element(0, row, k))
                    with code.when(nest.pack_a.differs(0)):
                        with code.when(column.equals(columns[0])):
                            code.call(nest.pack_a, packing_of(nest, 0), a.get(), packed_a.get(), height, depth)
                        a.set(packed_a.get())
                        packed_a.add(nest.packed_a_chunk)
                    sums = corner + (row - rows[0]) * nest.sums_row + (column - columns[0]) * nest.sums_column
                    strips.run(a.get(), b.get(), sums, height, width)
                    with code.when(nest.sums_in.equals(IN_SCRATCH) & (k + depth >= depths[1])):
                        where = {"outer": self.outer, "inner": self.inner, "row": row, "column": column}
                        finished = code.record(BlockOfSums, first=sums, pitch=nest.sums_pitch, slices=1, slice_bytes=0)
                        finished.update(rows=height, columns=width, **where)
                        code.call(nest.store, self.reader.job.address, finished.address)


@dataclass(frozen=True)
class AddSlices(Routine):
    """(job): adds up the slices of K, in order, and stores the result. A sliced product has no batch."""

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "job") as code:
            reader = JobReader(code.arguments[0])
            nest = reader.fields(Nest)
            sums = code.record(BlockOfSums, outer=0, inner=0, row=0, column=0, rows=nest.m, columns=nest.n)
            sums.update(first=reader.job.shared + nest.sums, pitch=nest.sums_pitch)
            sums.update(slices=nest.slices, slice_bytes=nest.slice_bytes)
            code.call(nest.store, reader.job.address, sums.address)
