"""The loops around a micro-kernel. They are compiled once, for every type and instruction set.

A task is a block of the result, for a run of the batch or one slice of K. Tasks share nothing and never wait for each
other. Within a task:

    for each block of K
        for each block of columns              pack B's block: it stays in the second cache
            for each chunk of rows             pack A's chunk, the first time round
                for each tile's rows           the micro-kernel runs across the block of columns
                after K's last block, store    epilogue and conversion, unless the sums are the result

A block of a scattered operand is first gathered into the scratch, and then packed or read there.

The order in which a sum is added up depends only on the blocks and slices of K, and so never on the thread count.

Of a symmetric result, the tasks are square. Those above the diagonal do nothing, those on it stop each strip there, and
each mirrors its own block. Sums of bools are settled by their first true term, so the blocks of K start short, and a
tile that is all true is left alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir

from anygemm.core.axes import OUT
from anygemm.core.encoding import BLOCK
from anygemm.generators.cpu.ir.code import I1, I8, I32, I64, Code, Operand, Record, Value
from anygemm.generators.cpu.launch import JobReader, Routine
from anygemm.generators.cpu.loops.epilogue import BlockOfSums
from anygemm.generators.cpu.loops.packers import Packing
from anygemm.generators.cpu.loops.scatter import ShuttledBlock
from anygemm.generators.cpu.microkernels.outer import Strip

IN_RESULT, IN_SCRATCH, IN_SHARED = range(3)  # where the sums are kept
_STRIPS_UNWATCHED = 16  # the longest take a few milliseconds each


class Nest(NamedTuple):
    """The loops' parameters. `Packing`s for A and B follow, then any `words_of_runs`. Distances are in bytes."""

    kernel: Routine
    pack_a: Routine | int  # 0 to read the operand where it lies
    pack_b: Routine | int
    pack_edge: Routine | int  # in place of that, for the last panel alone
    store: Routine | int
    mirror: Routine | int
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
    split_k: int
    row_tasks: int
    column_tasks: int
    block_depth: int
    run: int  # 0, or a length whose multiples no block of K crosses
    first_depth: int  # of the first block. No later one is deeper than all before it.
    settles: int  # whether a sum that is not 0 needs no more terms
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
    tile_panels: int  # a tile's width in steps of `b_panel`, which is one column for some micro-kernels
    a_ahead: int
    b_ahead: int
    b_drift: int
    b_block: int  # from one block of quantised weights to the next
    streams: int  # the strips that share the prefetching of B's next block, or 0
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
    # For scattered matrices: the routines or 0, each one's buffer in the scratch, and the room for `BlockOfSums`.
    gather_a: Routine | int
    gather_b: Routine | int
    a_buffer: int
    b_buffer: int
    a_pitch: int
    b_pitch: int
    room: int


def packing_of(nest: Record, operand: int) -> Value:
    return nest.address + 8 * (len(Nest._fields) + operand * len(Packing._fields))


def _runs_of(nest: Record) -> Value:
    return packing_of(nest, 2)


class _Strips:
    """Generates one task's calls of the micro-kernel, between which it looks out for Ctrl-C."""

    def __init__(self, reader: JobReader, scratch: Value) -> None:
        self._reader, self._scratch, self._nest = reader, scratch, reader.fields(Nest)
        fixed = ("a_row", "a_step", "b_step", "b_panel", "b_drift", "sums_pitch", "width", "far")
        self.strip = scratch.code.record(Strip, b_edge=0, **{name: getattr(self._nest, name) for name in fixed})
        self._count = scratch.code.variable(0)
        self.b_ahead, self.b_share = scratch.code.variable(self._nest.b_ahead), scratch.code.variable(0)

    def packed_b(self, b: Value, columns: Value, depth: Value) -> Value:
        """A block of B, as the micro-kernel is to read it."""
        code, nest, scratch = b.code, self._nest, self._scratch
        with code.when(nest.pack_b.differs(0)):
            code.call(nest.pack_b, packing_of(nest, 1), b, scratch, columns, depth)
        with code.when(nest.pack_edge.differs(0)):
            panels, left = columns // nest.width, columns % nest.width
            with code.when(left > 0):
                code.call(nest.pack_edge, packing_of(nest, 1), b + panels * nest.b_panel, scratch, left, depth)
            self.strip.update(b_edge=scratch)
        return nest.pack_b.differs(0).select(scratch, b)

    def run(self, a: Value, b: Value, sums: Value, rows: Value, columns: Value, diagonal: Value | None = None) -> None:
        """`diagonal` is the first row's last column that is needed, if each row needs one more."""
        code, tile, nest, strip = a.code, a.code.variable(a), self._nest, self.strip

        def multiply(b: Value, sums: Value, columns: Value) -> None:
            strip.update(
                a=tile.get(), a_ahead=nest.a_ahead, b_ahead=self.b_ahead.get(), b=b, sums=sums, columns=columns
            )
            code.call(nest.kernel, strip.address)

        with code.loop(0, rows, nest.tile_rows) as done:
            first, height = sums + done * nest.sums_pitch, (rows - done).at_most(nest.tile_rows)
            strip.update(rows=height)
            if diagonal is None:
                multiply(b, first, columns)
            else:
                width = columns.at_most((diagonal + done + height + 15) & -16)
                with code.either(strip.accumulate.differs(0) & nest.settles.differs(0)) as (may_skip, whole):
                    with may_skip:
                        self._where_unsettled(multiply, b, first, height, width)
                    with whole, code.when(width > 0):
                        multiply(b, first, width)
            tile.add(nest.a_tile)
            self.b_ahead.add(self.b_share.get())
            self._count.add(1)
            is_due = (self._count.get() % _STRIPS_UNWATCHED).equals(0)
            with code.when(is_due), code.when(self._reader.is_stopped(self._scratch)):
                code.leave()

    def _where_unsettled(
        self, multiply: Callable[..., None], b: Value, sums: Value, rows: Value, columns: Value
    ) -> None:
        """Multiplies each run of tiles that hold a zero."""
        code, nest, start = b.code, self._nest, b.code.variable(0)
        with code.loop(0, columns + nest.width, nest.width) as column:
            width = (columns - column).at_most(nest.width)
            with code.when(_has_zero(sums + 4 * column, nest.sums_pitch, rows, width).equals(0)):
                with code.when((count := column.at_most(columns) - start.get()) > 0):
                    panels = start.get() // nest.width * nest.tile_panels
                    multiply(b + panels * nest.b_panel, sums + 4 * start.get(), count)
                start.set(column + nest.width)


def _has_zero(sums: Value, pitch: Value, rows: Value, columns: Value) -> Value:
    """Of int32 sums."""
    code = sums.code
    row, found = code.variable(0), code.variable(code.constant(0, I1))
    with code.repeat() as only_while:
        with code.loop(0, columns) as column:
            found.set(found.get() | (sums + row.get() * pitch + 4 * column).load(I32).equals(0))
        row.add(1)
        only_while(found.get().equals(0) & (row.get() < rows))
    return found.get()


@dataclass(frozen=True)
class ShortLoops(Routine):
    """(job, task, scratch): for whole matrices that are one block each, with only B to pack and no store to run."""

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "job task scratch") as code:
            job, task, scratch = code.arguments
            reader = JobReader(job)
            nest, places = reader.fields(Nest), [reader.place(number) for number in range(OUT + 1)]
            strips = _Strips(reader, scratch)
            strips.strip.update(depth=nest.k, accumulate=0)
            with reader.each_product(task, nest, places) as (a, b, out):
                strips.run(a, strips.packed_b(b, nest.n, nest.k), out, nest.m, nest.n)


@dataclass(frozen=True)
class Loops(Routine):
    """(job, task, scratch)"""

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "job task scratch") as code:
            job, task, scratch = code.arguments
            reader = JobReader(job)
            nest, strips = reader.fields(Nest), _Strips(reader, scratch)
            starts = []
            for count in (nest.column_tasks, nest.row_tasks, nest.split_k):
                starts.append(task % count)
                task //= count
            column, row, part = starts[0] * nest.task_columns, starts[1] * nest.task_rows, starts[2]
            columns = column, (column + nest.task_columns).at_most(nest.n)
            last_row = (row + nest.task_rows).at_most(nest.m)
            k = part * nest.task_depth
            last_k = (k + nest.task_depth).at_most(nest.k)
            with code.when(nest.mirror.differs(0) & (column > row)):
                code.leave()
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
                with code.when(nest.sums_in.differs(IN_SHARED)):
                    _mirror(reader, outer.get(), inner.get(), (row, last_row), columns)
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

    def readable(self, matrix: int, row: Value, column: Value, rows: Value, columns: Value) -> Value:
        """The first element of a block of A or B."""
        code, nest, first = self.code, self.nest, self.code.variable(self.element(matrix, row, column))
        sides = (nest.gather_a, nest.a_buffer, nest.a_pitch), (nest.gather_b, nest.b_buffer, nest.b_pitch)
        gather, buffer, pitch = sides[matrix]
        with code.when(gather.differs(0)):
            block = code.record(ShuttledBlock, runs=_runs_of(nest), matrix=matrix, origin=self.element(matrix, 0, 0))
            block.update(row=row, column=column, rows=rows, columns=columns)
            block.update(buffer=self.scratch + buffer, pitch=pitch, lists=self.scratch + nest.room)
            first.set(code.call(gather, block.address))
        return first.get()

    def sums_corner(self, row: Value, column: Value) -> Value:
        nest = self.nest
        shared = self.reader.job.shared + self.part * nest.slice_bytes + row * nest.sums_row + column * nest.sums_column
        private = nest.sums_in.equals(IN_SHARED).select(shared, self.scratch) + nest.sums
        return nest.sums_in.equals(IN_RESULT).select(self.element(OUT, row, column), private)

    def compute(
        self, strips: _Strips, rows: tuple[Value, Value], columns: tuple[Value, Value], depths: tuple[Value, Value]
    ) -> None:
        code, nest, k = self.code, self.nest, self.code.variable(depths[0])
        corner = self.sums_corner(rows[0], columns[0])
        with code.repeat() as only_while:  # once even if K is 0
            done = k.get() - depths[0]
            left = code.variable(depths[1] - k.get())
            with code.when(nest.run.differs(0)):
                left.set(left.get().at_most(nest.run - k.get() % nest.run))
            depth = left.get().at_most(nest.block_depth).at_most(done.at_least(nest.first_depth))
            strips.strip.update(depth=depth, accumulate=done)
            self._add_block(strips, corner, rows, columns, k.get(), depth, is_last=k.get() + depth >= depths[1])
            k.add(depth)
            only_while(k.get() < depths[1])
            height, width = rows[1] - rows[0], columns[1] - columns[0]
            with (
                code.when(nest.settles.differs(0)),
                code.when(_has_zero(corner, nest.sums_pitch, height, width).equals(0)),
            ):
                self._store(corner, rows[0], columns[0], height, width)
                k.set(depths[1])
            only_while(k.get() < depths[1])

    def _add_block(
        self,
        strips: _Strips,
        corner: Value,
        rows: tuple[Value, Value],
        columns: tuple[Value, Value],
        k: Value,
        depth: Value,
        is_last: Value,
    ) -> None:
        code, nest = self.code, self.nest
        with code.loop(*columns, nest.block_columns) as column:
            width = (columns[1] - column).at_most(nest.block_columns)
            shift = self.group * nest.group_stride + k // BLOCK * nest.b_block
            b = strips.packed_b(self.readable(1, k, column, depth, width) + shift, width, depth)
            with code.when(nest.streams.differs(0)):
                is_at_edge = column + width >= columns[1]
                following = self.element(
                    1, is_at_edge.select(k + depth, k), is_at_edge.select(columns[0], column + width)
                )
                strips.b_ahead.set(following - self.element(1, k, column))
                strips.b_share.set(width * self.reader.place(1).column // nest.streams)
            packed_a = code.variable(self.scratch + nest.packed_a)
            with code.loop(*rows, nest.chunk_rows) as row:
                height = (rows[1] - row).at_most(nest.chunk_rows)
                a = code.variable(packed_a.get())
                with code.when(nest.pack_a.equals(0) | column.equals(columns[0])):
                    source = self.readable(0, row, k, height, depth)
                    with code.either(nest.pack_a.differs(0)) as (packed, in_place):
                        with packed:
                            code.call(nest.pack_a, packing_of(nest, 0), source, a.get(), height, depth)
                        with in_place:
                            a.set(source)
                packed_a.add(nest.packed_a_chunk)
                sums = corner + (row - rows[0]) * nest.sums_row + (column - columns[0]) * nest.sums_column
                diagonal = nest.mirror.differs(0).select(row - column, width)
                strips.run(a.get(), b, sums, height, width, diagonal)
                with code.when(nest.sums_in.equals(IN_SCRATCH) & is_last):
                    self._store(sums, row, column, height, width.at_most(diagonal + height).at_least(0))

    def _store(self, sums: Value, row: Value, column: Value, rows: Value, columns: Value) -> None:
        finished = self.code.record(BlockOfSums, first=sums, pitch=self.nest.sums_pitch, split_k=1, slice_bytes=0)
        finished.update(outer=self.outer, inner=self.inner, row=row, column=column, rows=rows, columns=columns)
        finished.update(runs=_runs_of(self.nest), room=self.scratch + self.nest.room)
        self.code.call(self.nest.store, self.reader.job.address, finished.address)


def _mirror(
    reader: JobReader, outer: Operand, inner: Operand, rows: tuple[Operand, Operand], columns: tuple[Operand, Operand]
) -> None:
    mirror, out = reader.fields(Nest).mirror, reader.place(OUT)
    with mirror.code.when(mirror.differs(0)):
        mirror.code.call(mirror, reader.origin(out, outer, inner), out.row, out.column, *rows, *columns)


@dataclass(frozen=True)
class AddSlices(Routine):
    """(job): adds up the slices of K, in order, and stores the result. A sliced product has no batch."""

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "job") as code:
            reader = JobReader(code.arguments[0])
            nest = reader.fields(Nest)
            sums = code.record(BlockOfSums, outer=0, inner=0, row=0, column=0, rows=nest.m, columns=nest.n)
            sums.update(first=reader.job.shared + nest.sums, pitch=nest.sums_pitch)
            sums.update(split_k=nest.split_k, slice_bytes=nest.slice_bytes)
            sums.update(runs=_runs_of(nest), room=reader.job.shared + nest.room)
            code.call(nest.store, reader.job.address, sums.address)
            _mirror(reader, 0, 0, (0, nest.m), (0, nest.n))
